"""The symbolic expressions, evaluated numerically, against `ineq.check` and torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sympy import lambdify

import ineq
from proofs.chapters import batchnorm, gradients, networks, summation, terms
from proofs.expressions import evaluate_expr

# f(u) = Σ sin((k + 1) u_k), with tanh between the layers.
FUNCTIONS = {
    "activation": lambda z, layer_index: np.tanh(z),
    "activation_derivative": lambda z, layer_index: np.cosh(z) ** -2,
    "objective_derivative": lambda k, *u: (k + 1) * np.cos((k + 1) * u[k]),
}


def compute_objective(u):
    return torch.sin(u * torch.arange(1, u.shape[1] + 1)).sum(dim=1)


def make_random_case(widths):
    """Return a torch model, a sample, and a function that evaluates a symbolic matrix at them."""
    generator = torch.Generator().manual_seed(0)
    layers = networks.NETWORKS[widths]
    model = ineq.MLP(widths, activation="tanh").double()
    x = torch.randn(1, widths[0], generator=generator, dtype=torch.float64)
    point = dict(zip(layers[0].h, x[0].tolist(), strict=True))
    matrices = [matrix for layer in layers for matrix in (layer.weight, layer.bias)]
    for matrix, parameter in zip(matrices, model.parameters(), strict=True):
        parameter.data.normal_(generator=generator)
        point.update(zip(matrix, parameter.flatten().tolist(), strict=True))

    def evaluate_matrix(matrix):
        return lambdify([], matrix.xreplace(point), [FUNCTIONS, "numpy"])().astype(float)

    return model, x, evaluate_matrix


@pytest.mark.parametrize(
    "widths",
    [*networks.WIDTHS[:-1], pytest.param(networks.WIDTHS[-1], marks=pytest.mark.exhaustive)],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "formula"),
    [("published", summation.PUBLISHED_CONSTANT), ("layerwise", summation.LAYERWISE_CONSTANT)],
)
def test_symbolic_network_matches_check(widths, name, formula):
    model, x, evaluate_matrix = make_random_case(widths)
    report = ineq.check(model, x, f=compute_objective, constant=name)
    layers = networks.NETWORKS[widths]

    def compute_norms(get_matrix, order=None):
        return np.array(
            [np.linalg.norm(evaluate_matrix(get_matrix(layer)), order) for layer in layers]
        )

    measured = {
        gradients.H_NORM: compute_norms(lambda layer: layer.h),
        gradients.WEIGHT_GRAD_NORM: compute_norms(lambda layer: layer.weight_grad),
        gradients.BIAS_GRAD_NORM: compute_norms(lambda layer: layer.bias_grad),
        terms.W_NORM: compute_norms(lambda layer: layer.weight, 2),
        terms.J_NORM: compute_norms(lambda layer: layer.jacobian, 2),
        terms.WJ_NORM: compute_norms(lambda layer: layer.weight * layer.jacobian, 2),
    }
    point = {summation.PER_LAYER_NORMS[quantity]: values for quantity, values in measured.items()}
    point |= {summation.t.upper: len(layers), summation.OTHER_GRAD_SQ: 0}
    constant = float(evaluate_expr(formula, point))
    input_grad_sq = compute_norms(lambda layer: layer.input_grad)[0] ** 2

    def assert_close(actual, expected):
        np.testing.assert_allclose(np.array(actual).ravel(), expected, rtol=1e-8)

    assert report.holds
    assert_close(report.constant.item(), constant)
    assert_close(report.lhs.item(), constant * input_grad_sq)
    assert_close(report.rhs.item(), float(evaluate_expr(summation.PARAMETER_GRAD_SQ, point)))
    for field, expected in {
        "input_norm": measured[gradients.H_NORM],
        "weight_grad_sq": measured[gradients.WEIGHT_GRAD_NORM] ** 2,
        "bias_grad_sq": measured[gradients.BIAS_GRAD_NORM] ** 2,
    }.items():
        assert_close([getattr(layer, field).item() for layer in report.layers], expected)


def test_batchnorm_gradient_matches_autograd():
    y_values, g_values, gamma, eps = (
        [0.3, -1.2, 2.0, 0.7, 0.1],
        [1.0, 0.4, -0.8, 2.5, -0.3],
        -1.5,
        0.25,
    )
    y = torch.tensor(y_values, dtype=torch.float64, requires_grad=True)
    z = gamma * F.batch_norm(y[:, None], None, None, training=True, eps=eps)[:, 0]
    (expected,) = torch.autograd.grad(z, y, y.new_tensor(g_values))
    point = {batchnorm.y: y_values, batchnorm.g: g_values, batchnorm.m: len(y_values)}
    point |= {batchnorm.gamma: gamma, batchnorm.eps: eps}
    entry = batchnorm.d(batchnorm.i)
    actual = [
        float(evaluate_expr(entry, point | {batchnorm.i: n + 1})) for n in range(len(y_values))
    ]
    assert actual == pytest.approx(expected.tolist(), rel=1e-10)
