"""The reduction of a scalar loss is inferred from its graph, or given as `loss_reduction`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from tests import oracle
from tests.model_cases import Net
from tests.oracle import assert_close


def compute_errors_sq(u, y):
    return (u - y).square()


def compute_masked_mean(u, y):
    mask = (y > -9).double()
    return (compute_errors_sq(u, y) * mask).sum() / mask.sum().clamp_min(1)


def compute_prescaled_masked_mean(u, y):
    mask = (y > -9).double()
    return (compute_errors_sq(u, y) * mask / mask.sum()).sum()


INFERABLE_LOSSES = {
    "torch mean": F.mse_loss,
    "torch sum": lambda u, y: F.mse_loss(u, y, reduction="sum"),
    "smoothed sum": lambda u, y: F.cross_entropy(
        u, y.argmax(1), reduction="sum", label_smoothing=0.1
    ),
    "batchmean": lambda u, y: F.kl_div(u, y.softmax(1), reduction="batchmean"),
    "mean of sums": lambda u, y: compute_errors_sq(u, y).sum(1).mean(),
    "sum of means": lambda u, y: compute_errors_sq(u, y).mean(1).sum(),
    "batch mean first": lambda u, y: compute_errors_sq(u, y).mean(0).sum(),
    "batch sum first": lambda u, y: compute_errors_sq(u, y).sum(0).mean(),
    "transposed": lambda u, y: compute_errors_sq(u, y).T.sum(1).mean(),
    "sum over length": lambda u, y: compute_errors_sq(u, y).sum() / len(u),
    "sum over numel": lambda u, y: compute_errors_sq(u, y).sum() / u.numel(),
    "scaled mean": lambda u, y: 0.3 * compute_errors_sq(u, y).mean(),
    "negated sum": lambda u, y: -(0.5 * compute_errors_sq(u, y)).sum(),
    "weighted sums": lambda u, y: compute_errors_sq(u, y).sum() - 0.7 * u.sin().sum(),
    "stacked means": lambda u, y: torch.stack([F.mse_loss(u, y), u.sin().mean()]).sum(),
    "masked mean": compute_masked_mean,
    "prescaled masked mean": compute_prescaled_masked_mean,
    "loop mean": lambda u, y: torch.stack([row.sum() for row in compute_errors_sq(u, y)]).mean(),
    "loop sum": lambda u, y: torch.stack([row.mean() for row in compute_errors_sq(u, y)]).sum(),
}
# Each loss with its intended reduction.
AMBIGUOUS_LOSSES = {
    "scaled sum": (lambda u, y: 0.3 * compute_errors_sq(u, y).sum(), "sum"),
    "mean times length": (lambda u, y: compute_errors_sq(u, y).mean() * len(u), "sum"),
    "prescaled sum": (lambda u, y: (compute_errors_sq(u, y) / len(u)).sum(), "mean"),
    "python sum": (lambda u, y: sum(row.mean() for row in compute_errors_sq(u, y)), "sum"),
    "norm": (lambda u, y: (u - y).norm() ** 2, "sum"),
    "dot": (
        lambda u, y: compute_errors_sq(u, y).sum(1) @ torch.ones_like(y[:, 0]) / len(u),
        "mean",
    ),
}


def make_problem(batch_size):
    x, y = torch.randn(batch_size, 4).double(), torch.randn(batch_size, 3).double()
    return ineq.MLP([4, 5, 3], "tanh").double(), x, y


def compute_with_penalty(model, x, y, f, **options):
    return ineq.penalty(model, x, y, f=f, **options)


def compute_with_regularized(model, x, y, f, **options):
    objective = ineq.Regularized(model, f, input=1.0, **options)
    objective(x, y)
    return objective.parts["input"]


def compute_with_record(model, x, y, f, **options):
    with ineq.record(model) as step:
        loss = f(model(x), y)
    return step.penalty(loss, **options)


def compute_with_model_loss(model, x, y, f, **options):
    loss_model = Net(lambda m, x, y: f(m.net(x), y), net=model)
    return ineq.penalty(loss_model, (x, y), f=lambda loss: loss, wrt=0, **options)


PENALTY_INTERFACES = [
    compute_with_penalty,
    compute_with_regularized,
    compute_with_record,
    compute_with_model_loss,
]


@pytest.mark.parametrize("name", INFERABLE_LOSSES)
@pytest.mark.parametrize("batch_size", [1, 2, 3, 12])
@pytest.mark.covering
def test_common_losses_need_no_option(name, batch_size):
    (model, x, y), f = make_problem(batch_size), INFERABLE_LOSSES[name]
    expected = oracle.compute_per_sample(model, x, y, f).input_grad_sq
    for compute in PENALTY_INTERFACES:
        assert_close(compute(model, x, y, f).detach(), expected.mean())
    assert_close(ineq.gradient_norms(model, x, y, f=f).input_grad_sq, expected)
    loss_model = Net(lambda m, x, y: f(m.net(x), y), net=model)
    norms = ineq.gradient_norms(loss_model, (x, y), f=lambda loss: loss, wrt=0)
    assert_close(norms.input_grad_sq, expected)


@pytest.mark.parametrize("name", AMBIGUOUS_LOSSES)
@pytest.mark.parametrize("compute", PENALTY_INTERFACES)
def test_ambiguous_reduction_is_requested_and_then_used(name, compute):
    (model, x, y), (f, reduction) = make_problem(5), AMBIGUOUS_LOSSES[name]
    with pytest.raises(ineq.IneqError, match="loss_reduction="):
        compute(model, x, y, f)
    expected = oracle.compute_per_sample(model, x, y, f).input_grad_sq
    assert_close(compute(model, x, y, f, loss_reduction=reduction).detach(), expected.mean())
    assert_close(ineq.gradient_norms(model, x, y, f=f).input_grad_sq, expected)


def test_normalized_weights_are_not_inferred_as_sum():
    def f(u, y):
        return (compute_errors_sq(u, y).sum(1) * y[:, 0].softmax(0)).sum()

    with pytest.raises(ineq.IneqError, match="loss_reduction="):
        compute_with_penalty(*make_problem(5), f)


@pytest.mark.parametrize("batch_size", [2, 300])
def test_check_evaluates_mean_plus_sum_per_sample(batch_size):
    def f(u, y):
        return F.mse_loss(u, y) + 1e-3 * u.square().sum()

    model, x, y = make_problem(batch_size)
    actual = ineq.check(model, x, y, f=f).input_grad_sq[:2]
    assert_close(actual, oracle.compute_per_sample(model, x[:2], y[:2], f).input_grad_sq)
    with pytest.raises(ineq.IneqError, match="adds a mean to a sum"):
        compute_with_record(model, x, y, f)


@pytest.mark.parametrize(
    "f",
    [
        lambda u, y: (u[:, 0] * (y[:, 0] - y[:, 0].mean())).mean(),
        lambda u, y: (u - u.mean(0).detach()).square().mean(),
        lambda u, y: u[:, 0].topk(-(-len(u) // 2)).values.mean(),
    ],
)
def test_check_rejects_non_separable_loss(f):
    model, x, y = make_problem(12)
    with pytest.raises(ineq.IneqError, match="couples samples"):
        ineq.check(model, x, y, f=f)


def test_model_loss_may_change_reduction_between_steps():
    net, x, y = make_problem(6)
    model = Net(lambda m, x, y: F.mse_loss(m.net(x), y, reduction=m.reduction), net=net)
    for model.reduction in "mean", "sum", "mean":
        expected = oracle.compute_per_sample(net, x, y, nn.MSELoss(reduction=model.reduction))
        actual = ineq.penalty(model, (x, y), f=lambda loss: loss, wrt=0)
        assert_close(actual.detach(), expected.input_grad_sq.mean())


@pytest.mark.parametrize("f", [F.mse_loss, lambda u, y: compute_errors_sq(u, y).mean(), None])
def test_residual_near_float32_rounding_is_measured_in_float64(f):
    model, x = ineq.MLP([4, 5, 1], "tanh"), torch.randn(8, 4)
    model[2].bias.data += 1e4
    y = (model(x) + 0.01 * torch.randn(8, 1)).detach()
    if f is None:
        loss_model = Net(lambda m, x, y: (m.net(x) - y).square().mean(), net=model)
        actual = ineq.gradient_norms(loss_model, (x, y), f=lambda loss: loss, wrt=0)
    else:
        actual = ineq.gradient_norms(model, x, y, f=f)
    expected = oracle.compute_per_sample(model.double(), x.double(), y.double(), F.mse_loss)
    assert_close(actual.input_grad_sq, expected.input_grad_sq, 1e-7)


@pytest.mark.parametrize("measure", [ineq.check, ineq.gradient_norms, ineq.penalty])
def test_invalid_loss_reduction_is_rejected(measure):
    model, x, _ = make_problem(3)
    with pytest.raises(ineq.IneqError, match="loss_reduction='none' is unknown"):
        measure(model, x, f=torch.sum, loss_reduction="none")
    with pytest.raises(ineq.IneqError, match="there is none"):
        measure(model, x, loss_reduction="sum")


def test_half_sum_of_two_samples_is_not_inferred_as_mean():
    model, x, y = make_problem(2)
    with pytest.raises(ineq.IneqError, match="loss_reduction="), ineq.record(model) as step:
        step.penalty(0.5 * compute_errors_sq(model(x), y).sum())
