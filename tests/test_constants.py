"""The layerwise and optimal constants."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from ineq.testing.recipes import LayerRecipe, Recipe
from tests import oracle
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close


def compute_worst_direction(A, B):
    """Return the minimum of ‖Bᵀv‖² / ‖Aᵀv‖² and its v, from SVDs of the Jacobians."""
    U, s, _ = torch.linalg.svd(B, full_matrices=False)
    whiten = (U / s)[:, s > 1e-10 * s[0]]
    directions, gains, _ = torch.linalg.svd(whiten.T @ A)
    return (gains[0] ** -2 if gains[0] > 0 else gains[0]), whiten @ directions[:, 0]


def compute_expected_optimal(model, x, select_output=oracle.flatten_output):
    model.requires_grad_()
    jacobians = [
        oracle.compute_output_jacobians(model, x, i, select_output)
        for i in range(oracle.count_samples(x))
    ]
    constants, directions = zip(
        *(compute_worst_direction(*pair) for pair in jacobians), strict=True
    )
    return torch.stack(constants), torch.stack(directions)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-7), (torch.float32, 1e-4)])
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_optimal_matches_full_jacobians(name, dtype, rtol):
    case, float64_case = build_case(name, dtype), build_case(name)
    report = ineq.check(case.model, case.make_inputs(), f=case.f, constant="optimal")
    assert report.holds
    assert_close(
        report.constant,
        compute_expected_optimal(
            float64_case.model, float64_case.make_inputs(), float64_case.select_output
        )[0],
        rtol,
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("has_f", [True, False])
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_lhs_is_ordered_by_constant(name, has_f):
    case = build_case(name)
    published, layerwise, optimal = (
        ineq.check(case.model, case.make_inputs(), f=case.f if has_f else None, constant=constant)
        for constant in ("published", "layerwise", "optimal")
    )
    ordered_values = torch.stack([published.lhs, layerwise.lhs, optimal.lhs, optimal.rhs])
    assert (ordered_values[:-1] <= ordered_values[1:] * (1 + 1e-8)).all()


@pytest.mark.parametrize(
    "name", ["plain", "skip_over_everything", "gated", "tied_weights", "softmax_output"]
)
def test_worst_case_f_attains_optimal_constant(name):
    case = build_case(name)
    _, directions = compute_expected_optimal(case.model, case.make_inputs())
    report = ineq.check(
        case.model,
        case.make_inputs(),
        directions,
        f=lambda u, v: (u * v).sum(1),
        constant="optimal",
    )
    assert report.holds
    assert_close(report.tightness, 1, 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("logit_scale", [1, 30, 200])
def test_softmax_output_has_constant_of_logit_differences(dtype, logit_scale):
    logits, x = ineq.MLP([4, 8, 5], "tanh").to(dtype), torch.randn(20, 4)
    logits[2].weight.data *= logit_scale
    report = ineq.check(nn.Sequential(logits, nn.Softmax(1)), x, constant="optimal")
    expected, _ = compute_expected_optimal(
        logits.double(), x.double(), lambda u: u[:, 1:] - u[:, :1]
    )
    assert report.holds
    assert_close(report.constant, expected, 1e-6)


@pytest.mark.parametrize("head", [nn.Softmax(1), nn.LayerNorm(5, eps=0, elementwise_affine=False)])
def test_f_in_null_space_is_vacuous(head):
    model = nn.Sequential(ineq.MLP([4, 8, 5], "tanh"), head).double()
    report = ineq.check(model, torch.randn(200, 4), f=lambda u: u.sum(1), constant="optimal")
    assert report.verdict == "vacuous" and report.unresolved.all()


def test_optimal_ignores_linearly_dependent_outputs():
    def forward(m, x):
        u = m.net(x)
        return torch.cat([u, 2 * u[:, :1] - u[:, 1:2], 0 * u[:, :1]], 1)

    net, x = ineq.MLP([6, 1, 3], "tanh").double(), torch.randn(5, 6).double()
    report = ineq.check(Net(forward, net=net), x, constant="optimal")
    assert_close(report.constant, compute_expected_optimal(net, x)[0], 1e-8)


def test_optimal_is_zero_if_an_output_direction_depends_only_on_x():
    model = Net(lambda m, x: torch.cat([m.a(x), m.a(x) + x[:, :1]], 1), a=nn.Linear(3, 1))
    report = ineq.check(model, torch.randn(5, 3), constant="optimal")
    assert not report.constant.any() and "only because the left side is 0" in str(report)


def test_optimal_is_vacuous_if_f_depends_on_no_parameter():
    case = build_case("unused_parameters")
    report = ineq.check(case.model, case.make_inputs(), constant="optimal", parameters=["lone"])
    assert report.verdict == "vacuous"


def test_optimal_is_tight_for_one_output():
    model, x = ineq.MLP([4, 8, 8, 1], residual=True), torch.randn(50, 4)
    report = ineq.check(model, x, torch.randn(50, 1), f=F.mse_loss, constant="optimal")
    assert report.holds
    assert_close(report.tightness, 1, 1e-12)


def test_too_many_outputs_are_rejected():
    with pytest.raises(ineq.IneqError, match=r"1,025 components.*1,024.*circuit"):
        ineq.check(nn.Linear(4, 1025), torch.randn(10_000, 4), constant="optimal")


def test_input_gradient_at_rounding_level_is_unresolved():
    layers = nn.Linear(1, 2, bias=False), nn.LayerNorm(2, eps=0), nn.Linear(2, 3)
    model = nn.Sequential(*layers).double()
    report = ineq.check(model, torch.randn(500, 1), f=lambda u: u.sum(1), constant="optimal")
    assert report.verdict == "vacuous" and report.unresolved.all()
    assert 0 < report.input_grad_sq.max() < 1e-20


def test_constant_below_float64_resolution_is_unresolved():
    first = LayerRecipe(2, "orthogonal", 3.0, "zero", "leaky_relu", twin="product")
    model = Recipe(2, (first, LayerRecipe(5, "identity", 3.0)), seed=272491, positions=3).build()
    x = torch.tensor(
        [[[-7.6888e-4, -4.3775e-4], [1.58492e-3, -1.58774e-3], [4.6013e-4, -1.56762e-3]]]
    )
    report = ineq.check(model, x, constant="optimal")
    assert compute_expected_optimal(model.double(), x.double())[0] > 1e-4
    assert report.unresolved.all() and report.verdict == "vacuous"


@pytest.mark.parametrize(
    ("forward", "shape", "advice"),
    [
        (lambda m, x: x + m.a(x).tanh().flip(1), (3, 4), "optimal"),
        (lambda m, x: x + m.a(x).softmax(1), (3, 4), None),  # The sum is constant in θ.
        (lambda m, x: m.a(x), (3, 20, 4), None),  # Too many positions to vary independently.
    ],
)
def test_vacuous_report_suggests_optimal_only_if_nonzero(forward, shape, advice):
    model, x = Net(forward, a=nn.Linear(4, 4)), torch.randn(shape)
    report = ineq.check(model, x)
    assert (report.verdict, report.advice) == ("vacuous", advice)
    assert ineq.check(model, x, constant="optimal").constant.any() == bool(advice)


def test_bound_penalty_suggests_circuit_for_convolutions():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh()), torch.randn(3, 1, 4, 4)
    with pytest.raises(ineq.IneqError, match="Use constant='circuit'"):
        ineq.penalty(model, x, f=torch.sum, kind="bound")
    assert ineq.penalty(model, x, f=torch.sum, kind="bound", constant="circuit") > 0
