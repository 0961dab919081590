"""Outputs and losses whose batch dimension is ambiguous or missing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import AffineTransform, MultivariateNormal, Normal, TransformedDistribution

import ineq
from tests import oracle
from tests.model_cases import Net
from tests.oracle import assert_close

KINDS = ["input", "parameter", "batch", "bound"]


def compute_gaussian_loss(output, y):
    mean, log_std = output
    return (((mean - y) / log_std.exp()) ** 2 / 2 + log_std).sum(1).mean()


@pytest.mark.parametrize("output_count", [2, 3, 6])
def test_parameter_in_output_is_not_treated_as_batched(output_count):
    model = Net(
        lambda m, x: (m.a(x), m.log_std),
        a=nn.Linear(4, output_count),
        log_std=torch.randn(output_count),
    ).double()
    x, y = torch.randn(6, 4).double(), torch.randn(6, output_count).double()
    expected = oracle.compute_per_sample(model, x, y, compute_gaussian_loss).rhs
    for constant in "published", "optimal":
        assert_close(
            ineq.check(model, x, y, f=compute_gaussian_loss, constant=constant).rhs, expected
        )
    value = ineq.penalty(model, x, y, f=compute_gaussian_loss, kind="parameter")
    assert_close(value.detach(), expected.mean())


@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda u: MultivariateNormal(u, torch.eye(3).double() / 2),
        lambda u: TransformedDistribution(Normal(u, 1.0), [AffineTransform(u.sin(), u.exp())]),
    ],
)
def test_distributions_with_shared_or_nested_parameters_match_oracle(make_distribution):
    def f(distribution, y):
        return -distribution.log_prob(y).sum()

    model = Net(lambda m, x: make_distribution(m.a(x)), a=nn.Linear(4, 3)).double()
    x, y = torch.randn(7, 4).double(), torch.randn(7, 3).double()
    assert_close(ineq.check(model, x, y, f=f).rhs, oracle.compute_per_sample(model, x, y, f).rhs)


@pytest.mark.parametrize("kind", KINDS)
def test_output_without_batch_dimension_is_rejected(kind):
    model, x = Net(lambda m, x: m.a(x).T @ m.a(x), a=nn.Linear(4, 3)), torch.randn(6, 4)
    for measure in ineq.check, lambda *a, f: ineq.penalty(*a, f=f, kind=kind):
        with pytest.raises(ineq.IneqError, match="no batch dimension"):
            measure(model, x, f=torch.mean)


def test_loss_may_change_reduction_between_steps():
    reductions = ["mean"]
    model, x, y = ineq.MLP([4, 5, 3]).double(), torch.randn(8, 4).double(), torch.arange(8) % 3
    objective = ineq.Regularized(
        model, lambda u, y: F.cross_entropy(u, y, reduction=reductions[-1]), input=1.0
    )
    expected = oracle.compute_per_sample(model, x, y, F.cross_entropy).input_grad_sq.mean()
    for reduction in "mean", "sum", "none", "mean":
        reductions.append(reduction)
        objective(x, y)
        assert_close(objective.parts["input"], expected)


def test_additive_mask_may_be_infinite_outside_wrt():
    model = Net(lambda m, x, mask: m.a(x) + mask, a=nn.Linear(4, 3)).double()
    x, y = torch.randn(6, 4).double(), torch.arange(6) % 2
    mask = torch.tensor([0, 0, -torch.inf]).expand(6, 3)
    expected = oracle.compute_per_sample(model.a, x, y, lambda u, y: F.cross_entropy(u[:, :2], y))
    assert_close(ineq.check(model, (x, mask), y, f=F.cross_entropy, wrt=0).rhs, expected.rhs)


def test_focal_loss_on_confident_samples_matches_float64():
    def compute_focal_loss(log_p, y):
        target_log_p = log_p.gather(1, y[:, None])
        return -target_log_p.expm1().square() * target_log_p

    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.LogSoftmax(1))
    model[0].weight.data = torch.eye(2)
    x, y = torch.tensor([[10.0, 0], [15, 0], [20, 0]]), torch.zeros(3).long()
    report = ineq.check(model, x, y, f=compute_focal_loss)
    assert_close(
        report.rhs,
        oracle.compute_per_sample(model.double(), x.double(), y, compute_focal_loss).rhs,
        1e-4,
        0,
    )
