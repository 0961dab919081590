"""Later steps of `Regularized` skip the capture, and give what its first step gives."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from ineq.execution import direct_step
from tests.oracle import assert_close
from tests.penalty_reference import assert_value_and_gradients_close


def make_batch(sample_count=6):
    return torch.randn(sample_count, 4, dtype=torch.float64), torch.randint(3, (sample_count,))


def build_objective(**options):
    layers = nn.ReLU(inplace=True), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)
    model = nn.Sequential(*layers).double()
    objective = ineq.Regularized(model, nn.CrossEntropyLoss(), input=0.3, **options)
    objective(*make_batch())
    return objective


def spy_on_direct_step():
    return patch.object(direct_step, "run_direct_step", wraps=direct_step.run_direct_step)


@pytest.mark.parametrize("target", [None, 0.2])
def test_direct_step_matches_double_backward(target):
    objective, (x, y) = build_objective(target=target), make_batch(9)
    original = x.clone()
    with spy_on_direct_step() as spy:
        actual = objective(x, y)
    assert spy.call_count == 1 and torch.equal(x, original)
    loss = F.cross_entropy(output := objective.model(x.requires_grad_() + 0), y)
    norms = torch.autograd.grad(len(x) * loss, x, create_graph=True)[0].norm(dim=1)
    penalty = (norms - (target or 0)).square().mean()
    assert_value_and_gradients_close(actual, loss + 0.3 * penalty, [*objective.parameters()])
    assert_close(objective.parts["input"], penalty.detach())
    assert_close(objective.output, output.detach())


def double_gradient(module, arguments, output):
    output.register_hook(lambda gradient: 2 * gradient if torch.is_grad_enabled() else gradient)


CHANGES = {
    "layer with no second derivative": lambda o: o.model.insert(2, nn.Hardsigmoid()),
    "gradient hook": lambda o: o.model[1].register_forward_hook(double_gradient),
    "dtype": lambda o: o.model.float(),
    "reduction": lambda o: setattr(o.loss, "reduction", "sum"),
    "loss": lambda o: setattr(o, "loss", nn.MultiMarginLoss()),
    "f": lambda o: setattr(o, "f", lambda u: u[:, 0]),
    "kind": lambda o: setattr(o, "batch", 0.5),
    "at": lambda o: setattr(o, "at", ["1"]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_after_the_first_step_takes_the_general_step(name):
    objective, batch = build_objective(), make_batch()
    CHANGES[name](objective)
    options = {"f": objective.f, "batch": objective.batch, "at": objective.at}
    fresh = ineq.Regularized(copy.deepcopy(objective.model), objective.loss, input=0.3, **options)
    with spy_on_direct_step() as spy:
        actual = objective(*batch)
    assert spy.call_count == 0 and actual == fresh(*batch)


def test_input_with_a_history_gets_its_gradient():
    objective, (x, y) = build_objective(), make_batch()
    objective(x.requires_grad_(), y).backward()
    assert x.grad.any()


def test_step_under_no_grad_has_the_same_value_and_no_graph():
    objective, batch = build_objective(), make_batch()
    with torch.no_grad():
        actual = objective(*batch)
    assert not actual.requires_grad
    assert_close(actual, objective(*batch).detach())
