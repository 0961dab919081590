"""Every model case has the exact right side, and only valid terms on the left side."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from tests import oracle, solver_overrides
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close

parametrize_case = pytest.mark.parametrize("name", CASES)


def assert_gradient_norms_close(report, expected, rtol=1e-9):
    assert_close(report.input_grad_sq, expected.input_grad_sq, rtol)
    assert_close(report.rhs, expected.rhs, rtol)


def compute_expected_terms(term_spec, norms, input_grad_sq, constant):
    gain = (
        norms.weight_norm * norms.jacobian_norm if constant == "published" else norms.product_norm
    )
    bias_term = torch.where(gain > 0, input_grad_sq / gain**2, 0)
    weight_term = bias_term * norms.input_norm**2
    return weight_term if "w" in term_spec else 0, bias_term if "b" in term_spec else 0


@parametrize_case
@pytest.mark.parametrize("constant", ["published", "layerwise"])
@pytest.mark.parametrize("method", ["exact", "iterative"])
@pytest.mark.covering
def test_sides_terms_and_exclusion_reasons_match_oracle(name, constant, method):
    case = build_case(name)
    x = case.make_inputs()
    with solver_overrides.override_options(method=method):
        report = ineq.check(case.model, x, f=case.f, constant=constant)
    expected = oracle.compute_per_sample(case.model, x, f=case.f, layers=True)
    assert_gradient_norms_close(report, expected)

    term_specs = case.terms.split()
    layers, norms = report.layers, expected.layers
    if term_specs[0] == "...":  # The number of leading matmuls depends on torch's kernels.
        term_specs = term_specs[1:]
        assert all(layer.excluded for layer in layers[: len(layers) - len(term_specs)])
        layers, norms = (
            layers[len(layers) - len(term_specs) :],
            norms[len(norms) - len(term_specs) :],
        )
    elif term_specs[-1] == "...":
        term_specs = term_specs[:-1]
        assert not any(layer.lhs.any() for layer in layers[len(term_specs) :])
        layers, norms = layers[: len(term_specs)], norms[: len(term_specs)]
    lhs = 0
    for term_spec, layer, layer_norms in zip(term_specs, layers, norms, strict=True):
        assert (layer.excluded is not None) == term_spec.endswith("!")
        assert layer.excluded is None or case.reason in layer.excluded
        terms = compute_expected_terms(term_spec, layer_norms, expected.input_grad_sq, constant)
        assert_close(layer.weight_term, terms[0], 5e-9)
        assert_close(layer.bias_term, terms[1], 5e-9)
        if layer.jacobian_norm is not None:
            assert_close(layer.jacobian_norm, layer_norms.jacobian_norm)
        lhs = lhs + terms[0] + terms[1]
    assert_close(report.lhs, lhs, 5e-9)
    assert report.verdict == ("holds" if {"w", "b"} & set(case.terms) else "vacuous")


@parametrize_case
@pytest.mark.parametrize("batch_size", [1, 5, 20])
@pytest.mark.parametrize("has_f", [True, False])
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_every_parameter_gradient_matches_oracle(name, batch_size, has_f):
    case = build_case(name)
    x, f = case.make_inputs(batch_size), case.f if has_f else None
    norms = ineq.gradient_norms(case.model, x, f=f)
    expected = oracle.compute_per_sample(case.model, x, f=f)
    assert list(norms.by_parameter) == list(expected.by_parameter)
    for parameter, expected_sq in expected.by_parameter.items():
        assert_close(norms.by_parameter[parameter], expected_sq)
    assert_close(norms.input_grad_sq, expected.input_grad_sq)
    assert_close(norms.parameter_grad_sq, expected.rhs)


@parametrize_case
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_float32_models_match_their_float64_copies(name):
    float32_case, float64_case = build_case(name, torch.float32), build_case(name)
    report = ineq.check(float32_case.model, float32_case.make_inputs(), f=float32_case.f)
    expected = ineq.check(float64_case.model, float64_case.make_inputs(), f=float64_case.f)
    assert_gradient_norms_close(report, expected, 1e-4)
    assert_close(report.lhs, expected.lhs, 1e-4)


@parametrize_case
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_assume_chain_includes_more_terms_and_changes_no_gradient(name):
    case = build_case(name)
    default_report = ineq.check(case.model, case.make_inputs(), f=case.f)
    chain_report = ineq.check(case.model, case.make_inputs(), f=case.f, assume_chain=True)
    assert_gradient_norms_close(chain_report, default_report)
    assert (chain_report.lhs >= default_report.lhs * (1 - 1e-8)).all()


@pytest.mark.parametrize("name", ["residual_blocks", "gated", "called_twice", "weight_norm"])
def test_assume_chain_matches_published_formula(name):
    case = build_case(name)
    chain_report = ineq.check(case.model, case.make_inputs(), f=case.f, assume_chain=True)
    expected = oracle.compute_per_sample(case.model, case.make_inputs(), f=case.f, layers=True)
    terms = [
        compute_expected_terms("wb", t, expected.input_grad_sq, "published")
        for t in expected.layers
    ]
    assert_close(chain_report.lhs, sum(weight + bias for weight, bias in terms))


def make_scalar_layer(w, bias=True):
    layer = nn.Linear(1, 1, bias, dtype=torch.float64)
    layer.weight.data.fill_(w)
    if bias:
        layer.bias.data.zero_()
    return layer


def make_weight_norm_layer():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1, False, dtype=torch.float64))
    layer.parametrizations.weight.original0.data.fill_(1)
    layer.parametrizations.weight.original1.data = torch.tensor([[2.0, 0.0]], dtype=torch.float64)
    return layer


def subtract_positions(m, x):
    z = m.a(x[:, :, None])
    return z[:, 0] - z[:, 1]


COUNTEREXAMPLES = {
    "skip": (
        lambda: Net(lambda m, x: x + m.b(m.a(x)), a=make_scalar_layer(1), b=make_scalar_layer(1)),
        [1.0],
        16,
        4,
    ),
    "used twice": (lambda: Net(lambda m, x: m.a(m.a(x)), a=make_scalar_layer(-1)), [0.0], 2, 0),
    "weight norm": (make_weight_norm_layer, [0.0, 1.0], 1, 0.25),
    "two positions": (lambda: Net(subtract_positions, a=make_scalar_layer(1)), [1.0, 1.0], 6, 0),
}


@pytest.mark.parametrize("name", COUNTEREXAMPLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_counterexamples_violate_only_when_a_chain_is_assumed(name, dtype):
    build_model, x, expected_lhs, expected_rhs = COUNTEREXAMPLES[name]
    model, x = build_model().to(dtype), torch.tensor([x])
    chain_report = ineq.check(model, x, assume_chain=True)
    assert chain_report.verdict == "violated" and not chain_report.holds and not chain_report
    assert_close(chain_report.lhs, expected_lhs)
    assert_close(chain_report.rhs, expected_rhs)
    default_report = ineq.check(model, x)
    assert default_report.verdict == "vacuous" and not default_report.holds
    assert_close(default_report.rhs, expected_rhs)


def test_missing_bias_has_no_term_under_assume_chain():
    report = ineq.check(make_scalar_layer(1, bias=False), torch.ones(1, 1), assume_chain=True)
    assert report.holds and report.lhs.item() == report.rhs.item() == 1
    assert report.layers[0].bias_grad_sq is None


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum, lambda values: values])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weight_used_by_f_is_excluded(reduce, dtype):
    case = build_case("plain", dtype)
    weight = case.model[2].weight

    def f(u):
        return reduce(case.f(u)) + weight.square().sum()

    report = ineq.check(case.model, case.make_inputs(), f=f)
    rtol = 1e-9 if dtype == torch.float64 else 1e-5
    assert_gradient_norms_close(
        report, oracle.compute_per_sample(case.model, case.make_inputs(), f=f), rtol
    )
    assert "f reads its weight 2.weight" in report.layers[1].excluded
    assert not report.layers[1].weight_term.any() and report.layers[1].bias_term.all()


def test_layers_have_module_names_in_execution_order():
    def get_layer_names(name):
        case = build_case(name)
        return [layer.name for layer in ineq.check(case.model, case.make_inputs(), f=case.f).layers]

    assert get_layer_names("pre_norm_residual") == ["a", "b", "c", "d"]
    assert get_layer_names("tied_weights") == ["0", "1", "3", "5"]
    assert get_layer_names("called_twice") == ["0", "1", "1#2", "5"]
    assert get_layer_names("weight_norm") == ["0", "1", "3"]
    assert get_layer_names("functional") == ["w1", "w2", "w3", "w4", "w5"]


def test_parameter_subset_restricts_both_sides():
    case = build_case("plain")
    report = ineq.check(case.model, case.make_inputs(), f=case.f, parameters=["0.weight", "4.bias"])
    expected = oracle.compute_per_sample(case.model, case.make_inputs(), f=case.f, layers=True)
    first, _, last = expected.layers
    weight_term, _ = compute_expected_terms("w", first, expected.input_grad_sq, "published")
    _, bias_term = compute_expected_terms("b", last, expected.input_grad_sq, "published")
    assert_close(report.lhs, weight_term + bias_term)
    assert_close(report.rhs, expected.by_parameter["0.weight"] + expected.by_parameter["4.bias"])
    assert all("chosen parameters" in layer.excluded for layer in report.layers)


def test_alignments_multiply_to_the_tightness_of_each_term():
    case = build_case("layer_norm")
    for layer in ineq.check(case.model, case.make_inputs(), f=case.f).layers:
        product = layer.weight_alignment * layer.jacobian_alignment
        assert_close(product, layer.weight_term / layer.weight_grad_sq)
        assert_close(product, layer.bias_term / layer.bias_grad_sq)


def test_weight_alignment_matches_closed_form():
    layer = nn.Linear(2, 2, dtype=torch.float64)
    layer.weight.data = torch.tensor([[3.0, 0], [0, 1]], dtype=torch.float64)
    (layer_result,) = ineq.check(layer, torch.randn(3, 2), f=lambda u: u[:, 1]).layers
    assert_close(layer_result.weight_alignment, 1 / 9)
    assert_close(layer_result.jacobian_alignment, 1)


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.flip(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient.flip(-1)


def test_jacobian_includes_once_differentiable_function():
    def forward(m, x):
        z = m.a(x)
        return m.b(z + OnceDifferentiable.apply(z))

    model, x = (
        Net(forward, a=nn.Linear(4, 5), b=nn.Linear(5, 3)).double(),
        torch.randn(3, 4).double(),
    )
    expected = oracle.compute_per_sample(model, x, layers=True).layers[1].jacobian_norm
    assert_close(ineq.check(model, x).layers[1].jacobian_norm, expected)


def test_attention_layers_are_excluded_and_head_matches_oracle():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(block, nn.Flatten(), nn.Linear(12, 2)).double().eval()
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    report, expected = ineq.check(model, x), oracle.compute_per_sample(model, x, layers=True)
    assert_gradient_norms_close(report, expected)
    assert_close(report.layers[-1].jacobian_norm, expected.layers[-1].jacobian_norm)
    assert all(layer.excluded for layer in report.layers[:-1])


def test_distribution_output_matches_oracle():
    def forward(m, x):
        h = m.trunk(x).tanh()
        return torch.distributions.Normal(m.mean(h), m.log_std.exp()), m.value(h)

    layers = {"trunk": nn.Linear(4, 5), "mean": nn.Linear(5, 2), "value": nn.Linear(5, 1)}
    model = Net(forward, log_std=torch.randn(2), **layers).double()
    x, actions = torch.randn(7, 4).double(), torch.randn(7, 2).double()

    def f(output, actions):
        return -output[0].log_prob(actions).sum(1).mean()

    report = ineq.check(model, x, actions, f=f)
    assert_gradient_norms_close(report, oracle.compute_per_sample(model, x, actions, f))
    assert [layer.excluded is None for layer in report.layers] == [True, True, False]


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "no_bias",
        "layer_norm",
        "image_input",
        "two_inputs",
        "convolutional_stem",
        "batch_norm",
        "prelu",
    ],
)
@pytest.mark.parametrize("has_f", [True, False])
def test_reference_agrees_on_chains(name, has_f):
    case = build_case(name)
    arguments = (case.model, case.make_inputs(), torch.arange(6) % 3 if has_f else None)
    f = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5])) if has_f else None
    report, reference_report = ineq.check(*arguments, f=f), ineq.reference.check(*arguments, f=f)
    for field in "lhs", "rhs", "constant", "input_grad_sq", "tightness":
        assert_close(getattr(report, field), getattr(reference_report, field))
    for actual, expected in zip(report.layers, reference_report.layers, strict=True):
        assert actual.name == expected.name
        for field in "weight_norm", "input_norm", "jacobian_norm", "weight_grad_sq", "bias_term":
            assert_close(getattr(actual, field), getattr(expected, field))


def test_reference_includes_all_layers_by_default():
    model, x = COUNTEREXAMPLES["skip"][0](), torch.ones(1, 1)
    chain_report = ineq.reference.check(model, x)
    assert (chain_report.verdict, chain_report.lhs.item(), chain_report.rhs.item()) == (
        "violated",
        16,
        4,
    )
    case = build_case("residual_blocks")
    y = torch.arange(6) % 3
    subset_report = ineq.reference.check(
        case.model, case.make_inputs(), y, f=F.cross_entropy, layers=["0", "4"]
    )
    assert_close(
        subset_report.lhs, ineq.check(case.model, case.make_inputs(), y, f=F.cross_entropy).lhs
    )
    with pytest.raises(ineq.IneqError, match="'nope'"):
        ineq.reference.check(case.model, case.make_inputs(), layers=["nope"])


def test_padding_index_has_no_gradient():
    case = build_case("categorical_input")
    case.model.table.padding_idx = 0
    report = ineq.check(case.model, case.make_inputs(), f=case.f)
    assert_gradient_norms_close(
        report, oracle.compute_per_sample(case.model, case.make_inputs(), f=case.f)
    )
