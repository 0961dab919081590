"""Each mutation of the library must fail a property within MUTATION_EXAMPLE_COUNT examples."""

import pytest
import torch
from hypothesis import Phase, given, settings
from torch import nn

import ineq
from tests.model_cases import Net
from tests.oracle import assert_close
from tests.properties import patches
from tests.properties.assertions import (
    CHAIN_CASES,
    EXCLUSION_CASES,
    GRAPH_CASES,
    MUTATION_EXAMPLE_COUNT,
    assert_matches_dense_circuit,
    assert_matches_reference,
    assert_only_valid_terms_included,
)
from tests.properties.cases import Case, any_cases, cases
from tests.properties.comparison import ReportFields, assert_fields_close, extract_fields

MUTATIONS = {
    patches.drop_bias_contribution: (CHAIN_CASES, assert_matches_reference, "exact"),
    patches.use_frobenius_norm: (CHAIN_CASES, assert_matches_reference, "exact"),
    patches.rotate_layer_input_norms: (CHAIN_CASES, assert_matches_reference, "exact"),
    patches.truncate_lanczos: (CHAIN_CASES, assert_matches_reference, "iterative"),
    patches.include_bypassed_layers: (EXCLUSION_CASES, assert_only_valid_terms_included, "exact"),
    patches.sum_parallel_resistances: (GRAPH_CASES, assert_matches_dense_circuit, "exact"),
    patches.use_mean_eigenvalue: (GRAPH_CASES, assert_matches_dense_circuit, "exact"),
    patches.treat_layer_norm_as_elementwise: (GRAPH_CASES, assert_matches_dense_circuit, "exact"),
}


@pytest.mark.exhaustive  # It tests the properties, not the library.
@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_mutation_is_detected(mutation):
    strategy, assert_property, path = MUTATIONS[mutation]
    tried = []

    # Hypothesis derives the seed from the source of `run`, so editing it changes the examples.
    @settings(
        settings.get_profile("quick"),
        max_examples=MUTATION_EXAMPLE_COUNT,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    @given(strategy)
    def run(case):
        tried.append(case)
        assert_property(case, path)

    with mutation(), pytest.raises(AssertionError, match="rounding explains"):
        run()
    assert_property(tried[-1], path)  # The same case passes without the mutation.


@given(any_cases() | cases(biases="saturated", activations=["tanh", "sigmoid", "gelu"]))
def test_inflated_constant_is_reported_as_violation(case):
    original = case.check()
    with patches.scale_constant(1000):
        mutated = case.check()
    is_detectable = ~original.unresolved & (original.tightness > 0.01)
    assert mutated.verdict == "violated" or not is_detectable.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shift", [0, 4, 12])
def test_bypassed_layer_is_reported_as_violation_under_saturation(shift, dtype):
    model = Net(lambda m, x: (x + m.a(x) + shift).tanh(), a=nn.Linear(1, 1)).to(dtype)
    model.a.weight.data.fill_(0.1)
    with patches.include_bypassed_layers():
        report = ineq.check(model, torch.zeros(3, 1))
    assert report.verdict == "violated"
    assert_close(report.tightness, (1.1 / 0.1) ** 2, 1e-6)


@pytest.mark.parametrize("shift", [0, 8])
def test_term_above_its_parameter_gradient_is_reported_as_violation(shift):
    model, x = ineq.MLP([3, 1, 40, 40, 2], "tanh"), torch.randn(5, 3)
    model[0].weight.data *= 0.1
    model[0].bias.data += shift
    model[2].weight.data *= 0.1
    with patches.scale_first_weight_norm_sq(1 / 4):
        report, chain_report = ineq.check(model, x), ineq.check(model, x, assume_chain=True)
    assert_close(report.layers[0].tightness, 4, 1e-6)
    assert report.tightness.max() < 1 and chain_report.holds
    assert report.verdict == "violated" and "a term of 0 is 4 times its own" in str(report)


def test_comparison_rejects_noisy_value_marked_as_resolved():
    layers = nn.Linear(1, 2, bias=False), nn.LayerNorm(2, eps=0), nn.Linear(2, 1)
    case = Case(nn.Sequential(*layers).double(), torch.randn(8, 1).double(), None)

    def measure(case):
        return extract_fields(case.check())

    original = measure(case)
    mutated = ReportFields(original | {"lhs": original["lhs"] + 1e6}, ~original.unresolved)
    assert original.unresolved.all()
    with pytest.raises(AssertionError, match="lhs is"):
        assert_fields_close(mutated, original, case, measure)
