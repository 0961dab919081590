"""Transformations of a case that preserve its results, or scale them by a known factor."""

import copy
from dataclasses import replace
from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.properties import patches
from tests.properties.cases import CONSTANTS, any_cases, cases
from tests.properties.comparison import ReportFields, assert_fields_close, extract_fields
from tests.properties.expected_values import compute_optimal_rtol

# Pairs of a constant and a solver method for spectral norms.
configurations = st.sampled_from(
    [(constant, method) for constant in CONSTANTS[:3] for method in ("exact", "iterative")]
    + [("optimal", None)]
)


def measure_fields(case, configuration):
    constant, method = configuration
    with patches.force_solver_method(method):
        return extract_fields(case.check(constant=constant))


def assert_unchanged(actual, case, configuration):
    expected = measure_fields(case, configuration)
    assert actual.keys() == expected.keys()
    extra_rtol = compute_optimal_rtol(case) if configuration[0] == "optimal" else 0.0
    actual = ReportFields(actual, expected.unresolved)
    assert_fields_close(
        actual, expected, case, lambda case: measure_fields(case, configuration), extra_rtol, 2
    )


@given(any_cases(samples=(2, 6)), configurations, st.data())
def test_results_are_invariant_to_sample_order(case, configuration, data):
    order = torch.tensor(data.draw(st.permutations(range(len(case.x)))))
    shuffled = measure_fields(replace(case, x=case.x[order]), configuration)
    assert_unchanged(
        {k: values[order.argsort()] for k, values in shuffled.items()}, case, configuration
    )


@given(any_cases(samples=(2, 6)), configurations, st.integers(1, 5))
def test_results_are_invariant_to_batch_size(case, configuration, split_index):
    split_index = min(split_index, len(case.x) - 1)
    head, tail = (
        measure_fields(replace(case, x=x), configuration)
        for x in (case.x[:split_index], case.x[split_index:])
    )
    assert_unchanged(
        {name: torch.cat([head[name], tail[name]]) for name in head}, case, configuration
    )


@given(any_cases(samples=(4, 7)), configurations, st.integers(1, 7), st.integers(2, 3))
def test_results_are_invariant_to_chunking_and_data_loaders(
    case, configuration, batch_size, chunk_size
):
    with patches.force_chunk_size(chunk_size):
        chunked = measure_fields(replace(case, x=DataLoader(case.x, batch_size)), configuration)
    assert_unchanged(chunked, case, configuration)


@given(any_cases(needs_f=True), configurations, st.sampled_from([-1.0, 3.0, -0.7, 1e-6, 1e6]))
def test_scaling_f_scales_both_sides_quadratically(case, configuration, scale):
    scaled = measure_fields(replace(case, f=lambda output: scale * case.f(output)), configuration)
    scaled_suffixes = ("lhs", "rhs", "_grad_sq", "_term")
    restored = {
        k: values / scale**2 if k.endswith(scaled_suffixes) else values
        for k, values in scaled.items()
    }
    assert_unchanged(restored, case, configuration)


@given(cases(min_depth=2), configurations, st.data())
def test_results_are_invariant_to_hidden_unit_permutation(case, configuration, data):
    permuted = replace(case, model=copy.deepcopy(case.model))
    linears = permuted.get_linear_layers()
    for layer, next_layer in pairwise(linears):
        order = data.draw(st.permutations(range(layer.out_features)))
        for parameter in layer.parameters():
            parameter.data = parameter.data[order]
        next_layer.weight.data = next_layer.weight.data[:, order]
    assert_unchanged(measure_fields(permuted, configuration), case, configuration)
