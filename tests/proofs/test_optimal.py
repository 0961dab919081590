"""Compare the derivation's optimal constant with `ineq.check`."""

import pytest
import torch
from torch import nn

import ineq
from proofs.chapters import optimal
from proofs.expressions import evaluate_expr


@pytest.mark.parametrize(
    "last_layer", [nn.Identity(), nn.Softmax(dim=1)], ids=["logits", "softmax"]
)
def test_derived_constant_matches_check_and_derived_f_attains_it(last_layer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3), last_layer).double()
    x = torch.randn(1, 3, dtype=torch.float64)

    def compute_jacobian(start):
        return torch.autograd.functional.jacobian(model[start:], model[:start](x))[0, :, 0]

    A = compute_jacobian(0)
    K = sum(
        (1 + model[:t](x).detach().square().sum())
        * compute_jacobian(t + 1)
        @ compute_jacobian(t + 1).T
        for t in (0, 2)
    )
    Z = torch.linalg.pinv(K, rtol=1e-12) @ A
    eigenvalues, eigenvectors = torch.linalg.eigh(A.T @ Z)
    constant = float(
        evaluate_expr(optimal.CONSTANT, {optimal.X_NORM: eigenvalues[-1].sqrt().item()})
    )
    v = Z @ eigenvectors[:, -1]

    report = ineq.check(model, x, f=lambda u: u @ v, constant="optimal")
    assert report.constant.item() == pytest.approx(constant, rel=1e-8)
    assert report.lhs.item() == pytest.approx(report.rhs.item(), rel=1e-8)


def test_constant_is_zero_on_pseudo_inverse_counterexample():
    class LinearConcatInput(nn.Linear):
        def forward(self, x):
            return torch.cat([super().forward(x), x], dim=1)

    model = LinearConcatInput(1, 1, bias=False)
    nn.init.ones_(model.weight)
    report = ineq.check(model, torch.ones(1, 1), f=lambda u: u.sum(dim=1), constant="optimal")
    assert (report.constant.item(), report.rhs.item()) == (0, 1)


def test_optimal_constant_is_below_layerwise_when_input_jacobian_is_zero():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    nn.init.ones_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    constants = [
        ineq.check(model, -torch.ones(1, 1), constant=name).constant.item()
        for name in ("layerwise", "optimal")
    ]
    assert constants == pytest.approx([2, 0])
