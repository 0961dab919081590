"""Compare the circuit derivation with torch, and test the valid rules on the counterexamples."""

import pytest
import torch
import torch.nn.functional as F
from sympy import Rational, Symbol, diag, solve
from torch import nn

import ineq
from proofs.chapters import circuit, gradients, small_circuits
from proofs.chapters.counterexamples import b, b1, b2, w, w1, w2, x
from proofs.expressions import evaluate_expr


class Bridge(nn.Module):
    def __init__(self, width, g):
        super().__init__()
        self.layers, self.g = nn.ModuleList(nn.Linear(width, width) for _ in range(5)), g

    def run_layers(self, x):
        """Return the inputs and the outputs of the five layers."""
        p = self.g(self.layers[0](x))
        q = self.g(self.layers[1](x) + self.layers[2](p))
        inputs = (x, x, p, p, q)
        return inputs, tuple(layer(h) for layer, h in zip(self.layers, inputs, strict=True))

    def forward(self, x):
        _, outputs = self.run_layers(x)
        return outputs[3] + outputs[4]

    def compute_effective_resistance(self, x):
        jacobians = torch.autograd.functional.jacobian(lambda x: self.run_layers(x)[1], x)
        resistances = [
            ((1 + h @ h) / torch.linalg.matrix_norm(jacobian, 2) ** 2).item()
            for h, jacobian in zip(self.run_layers(x)[0], jacobians, strict=True)
        ]
        potentials = Symbol("p"), Symbol("q")
        voltages = small_circuits.compute_bridge_voltages(*potentials)
        point = {circuit.R: resistances, circuit.voltage: voltages, circuit.e.upper: len(voltages)}
        conductance = 1 / evaluate_expr(circuit.CONSTANT, point)
        return float(
            1
            / conductance.subs(
                solve([conductance.diff(potential) for potential in potentials], potentials)
            )
        )


def test_gram_identity_matches_autograd_for_two_calls():
    torch.manual_seed(0)
    layer, x = nn.Linear(3, 3).double(), torch.randn(2, 3, dtype=torch.float64)
    first = layer(x)
    second = layer(first.tanh())
    f = F.softplus(second).prod()
    *deltas, weight, bias = torch.autograd.grad(f, [first, second, *layer.parameters()])
    point = {circuit.H: [*x.tolist(), *first.tanh().tolist()], circuit.a.upper: 4}
    point |= {circuit.Delta: torch.cat(deltas).tolist(), gradients.j.upper: 3, gradients.k.upper: 3}
    expected = (weight.square().sum() + bias.square().sum()).item()
    assert float(evaluate_expr(circuit.GRAM_IDENTITY.rhs, point)) == pytest.approx(
        expected, rel=1e-10
    )


def test_documented_bridge_values_match_torch():
    model = Bridge(1, torch.square).double()
    for layer, weight in zip(model.layers, small_circuits.WEIGHTS, strict=True):
        nn.init.constant_(layer.weight, float(small_circuits.POINT[weight]))
        nn.init.zeros_(layer.bias)
    sample = torch.ones(1, 1, dtype=torch.float64)
    assert model.compute_effective_resistance(sample[0]) == pytest.approx(34 / 15)
    report = ineq.check(model, sample, constant="optimal")
    assert (report.constant.item(), report.rhs.item()) == pytest.approx((38 / 16, 38))
    assert ineq.check(model, sample, constant="circuit").constant.item() == pytest.approx(34 / 15)


@pytest.mark.parametrize(
    "width", [2, *(pytest.param(width, marks=pytest.mark.exhaustive) for width in (1, 3))]
)
def test_bridge_resistance_matches_check_and_is_at_most_optimal_constant(width):
    torch.manual_seed(width)
    model, samples = Bridge(width, torch.tanh).double(), torch.randn(4, width, dtype=torch.float64)
    report = ineq.check(model, samples, constant="optimal")
    expected = torch.tensor(
        list(map(model.compute_effective_resistance, samples)), dtype=torch.float64
    )
    assert ((expected > 0) & (expected <= report.constant)).all()
    actual = ineq.check(model, samples, constant="circuit").constant
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=0)


def test_valid_rules_are_tight_on_the_counterexamples():
    half = Rational(1, 2)
    point = {w1: 1, w2: 1, b1: 0, b2: 0, x: 0}
    model = small_circuits.build_parallel_model(lambda left, right: 1 / (1 / left + 1 / right))
    assert (
        model.compute_lhs(point) == model.compute_mean_gradient_sq(model.parameters, [point]) == 2
    )

    model = small_circuits.build_moved_resistor_model(diag(half, half))
    assert (
        model.compute_lhs(point)
        == model.compute_mean_gradient_sq(model.parameters, [point])
        == half
    )

    point = {w: -1, b: 0, x: half}
    model = small_circuits.build_shared_layer_model(lambda gram: min(gram.subs(point).eigenvals()))
    assert (
        model.compute_lhs(point) == model.compute_mean_gradient_sq(model.parameters, [point]) == 1
    )
