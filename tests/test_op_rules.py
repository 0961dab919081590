"""Compare every `OpRule` with plain autograd, up to second derivatives."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import ineq
from ineq import op_rules
from ineq.autograd_nodes import find_ancestor_nodes, get_node_type, to_node_type
from ineq.capture import captured_graph
from ineq.execution.jacobians import Jacobians
from tests.op_cases import CASES, REFERENCE_FORMS, WITHOUT_DOUBLE_BACKWARD, OpModel


def make_problem(apply_op):
    return OpModel(apply_op).double(), torch.randn(4, 3).double()


def compute_loss(output):
    return output.sin().sum(1)


def compute_norms_sq(model, x, create_graph=False):
    """`[batch_size, 1 + parameter_count]`: squared gradient norms at x and at each parameter."""
    rows = []
    for sample in x:
        sample = sample.clone().requires_grad_()
        loss = compute_loss(model(torch.stack([sample, sample])))[0]
        gradients = torch.autograd.grad(
            loss, [sample, *model.parameters()], create_graph=create_graph
        )
        rows.append(torch.stack([gradient.square().sum() for gradient in gradients]))
    return torch.stack(rows)


def compute_directional_derivative(value, model, direction):
    gradients = torch.autograd.grad(value, [*model.parameters()], retain_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients]) @ direction


def compute_central_difference(function, model, direction, step=1e-6):
    theta, values = parameters_to_vector(model.parameters()).detach(), []
    for point in theta + step * direction, theta - step * direction, theta:
        vector_to_parameters(point, model.parameters())
        values.append(function())
    return (values[0] - values[1]) / (2 * step)


@pytest.mark.parametrize("name", CASES)
def test_first_derivatives_match_autograd(name):
    model, x = make_problem(CASES[name])
    norms = ineq.gradient_norms(model, x, f=compute_loss)
    jacobian_norms = ineq.jacobian_norms(model, x)
    model.apply_op = REFERENCE_FORMS.get(name, model.apply_op)
    actual = torch.stack([norms.input_grad_sq, *norms.by_parameter.values()], 1)
    torch.testing.assert_close(actual, compute_norms_sq(model, x), rtol=1e-9, atol=1e-20)
    jacobians = torch.autograd.functional.jacobian(lambda x: model(x).sum(0), x).transpose(0, 1)
    expected = torch.linalg.matrix_norm(jacobians, 2)
    torch.testing.assert_close(jacobian_norms, expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_penalty_gradients_match_autograd(name):
    model, x = make_problem(CASES[name])
    direction = torch.randn_like(parameters_to_vector(model.parameters()))
    penalties = [ineq.penalty(model, x, f=compute_loss, kind=k) for k in ("input", "parameter")]
    actual = [compute_directional_derivative(penalty, model, direction) for penalty in penalties]
    model.apply_op = REFERENCE_FORMS.get(name, model.apply_op)

    def compute_penalties(create_graph=False):
        means = compute_norms_sq(model, x, create_graph).mean(0)
        return torch.stack([means[0], means[1:].sum()])

    if name in WITHOUT_DOUBLE_BACKWARD:
        expected, rtol = compute_central_difference(compute_penalties, model, direction), 1e-6
    else:
        expected = [
            compute_directional_derivative(p, model, direction) for p in compute_penalties(True)
        ]
        rtol = 1e-9
    torch.testing.assert_close(actual, list(expected), rtol=rtol, atol=1e-14)


def test_every_rule_has_a_case():
    covered = set()
    for apply_op in CASES.values():
        model, x = make_problem(apply_op)
        covered.update(map(get_node_type, find_ancestor_nodes([model(x)])))
    untested = [
        r
        for r in op_rules.RULES
        if r.operators and covered.isdisjoint(map(to_node_type, r.operators.split()))
    ]
    # Rules that only refuse a node are tested in test_higher_derivatives.py.
    assert [r.operators for r in untested if r.decompose or r.wrong_order > 2] == []


@pytest.mark.parametrize(
    "name", ["flip", "flip of two dimensions", "roll", "roll of two dimensions"]
)
def test_permutation_needs_no_probe_and_no_autograd_jacobian(name):
    with (
        patch.object(captured_graph, "ScalingProbe") as probe,
        patch.object(Jacobians, "_build_with_autograd") as build,
    ):
        assert ineq.check(*make_problem(CASES[name])).holds
    assert (probe.call_count, build.call_count) == (0, 0)


@pytest.mark.parametrize(
    "apply_op",
    [
        lambda h, p: h.flip(0) * p + h,
        lambda h, p: h.flip(-3, 2) * p,
        lambda h, p: h.roll(1, 0) * p + h,
        lambda h, p: h.roll(1) * p,
        lambda h, p: h.view(-1, 4).roll(1, 0).view_as(h) * p,
    ],
)
@pytest.mark.parametrize("measure", [ineq.check, lambda *a: ineq.penalty(*a, kind="parameter")])
def test_permutation_across_samples_is_rejected(measure, apply_op):
    with pytest.raises(ineq.IneqError, match="mixes samples"):
        measure(*make_problem(apply_op))
