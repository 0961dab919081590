"""`Plan`: what it contains, and when it is shared between calls."""

import dataclasses
import gc
from functools import cached_property
from types import FunctionType, ModuleType
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from ineq.analysis.plan import Plan, PlanOptions
from ineq.analysis.terms import ChainClassifier, CircuitClassifier
from ineq.capture.batch import make_batch
from ineq.capture.forward_pass import run_training_forward
from ineq.capture.model_info import inspect_model
from ineq.execution.context import get_plan
from ineq.validation import derivatives, separability
from tests.model_cases import Net


def build_plan(model, x, classifier=ChainClassifier):
    forward_pass = run_training_forward(inspect_model(model), make_batch(x, None), needs_x=True)
    graph = forward_pass.capture_graph(list(forward_pass.batched_outputs))
    return get_plan(graph, PlanOptions(tuple(forward_pass.parameters), classifier=classifier))


def build_net(forward, **members):
    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **members)


def build_residual_net():
    return build_net(lambda m, x: m.b(x + m.a(x).tanh()))


def get_included_names(plan):
    terms = (term for call in plan.calls for term in (call.weight, call.bias))
    return [term.names[0] for term in terms if term.is_included]


def iter_reachable(root):
    pending, visited = [root], set()
    while pending:
        value = pending.pop()
        if id(value) not in visited and not isinstance(value, type | FunctionType | ModuleType):
            visited.add(id(value))
            pending += gc.get_referents(value)
            yield value


def test_plan_refers_to_no_tensor_module_or_autograd_node():
    plan = build_plan(build_residual_net(), torch.randn(3, 4), CircuitClassifier)
    for name, member in vars(Plan).items():
        if isinstance(member, cached_property):
            getattr(plan, name)
    reachable = list(iter_reachable(plan))
    assert any(value is plan.calls[0] for value in reachable)
    forbidden = torch.Tensor, nn.Module, torch.autograd.graph.Node
    assert [value for value in reachable if isinstance(value, forbidden)] == []


def test_plan_is_frozen():
    plan = build_plan(build_residual_net(), torch.randn(3, 4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.options = PlanOptions()


def test_equal_structures_share_one_plan():
    first, second = (build_plan(build_residual_net(), torch.randn(3, 4)) for _ in range(2))
    assert first is second
    assert build_plan(build_residual_net(), torch.randn(5, 4)) is not first


def test_saved_scalar_is_part_of_the_cache_key():
    def get_names(alpha):
        model = build_net(lambda m, x: m.b(torch.addmm(m.a.bias, x, m.a.weight.T, alpha=alpha)))
        return get_included_names(build_plan(model, torch.randn(3, 4)))

    assert get_names(1) == ["a.weight", "a.bias", "b.weight", "b.bias"]
    assert get_names(2) == ["b.weight", "b.bias"]


def test_parameter_aliasing_is_part_of_the_cache_key():
    model, x = build_net(lambda m, x: m.b(m.a(x).tanh())), torch.randn(3, 4)
    assert len(get_included_names(build_plan(model, x))) == 4
    model.b.weight = model.a.weight
    assert get_included_names(build_plan(model, x)) == ["a.bias", "b.bias"]


def test_chain_excludes_bypassed_layer_and_circuit_moves_it_to_the_merge():
    model, x = build_residual_net(), torch.randn(3, 4)
    chain, circuit = (build_plan(model, x, c) for c in (ChainClassifier, CircuitClassifier))
    assert get_included_names(chain) == ["b.weight", "b.bias"]
    assert "bypasses it" in chain.calls[0].exclusion_reason
    assert chain.has_larger_circuit
    assert len(get_included_names(circuit)) == 4
    assert [len(path) for path in circuit.circuit.merge_paths.values()] == [2]  # tanh, then add.


def test_gradient_method_follows_from_the_use_of_each_parameter():
    def forward(m, x):
        h = F.linear(m.a(x), m.b.weight.exp(), m.b.bias)
        return torch.atan2(h, m.angle)

    gradients = build_plan(build_net(forward, angle=torch.ones(4)), torch.randn(3, 4)).gradients
    assert set(gradients.closed_form) == {"a.weight", "a.bias", "b.bias"}
    assert (gradients.reparametrized, gradients.fallback) == (["b.weight"], ["angle"])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.new_tensor(2.0))
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.saved_tensors[1]


def test_guards_run_once_in_a_training_loop():
    model = build_net(lambda m, x: m.b(Square.apply(m.a(x))))
    objective = ineq.Regularized(model, lambda u: u.sin().mean(), input=1.0, parameter=1.0)
    guards = (separability, "_probe_function"), (derivatives, "_compare_with_finite_differences")
    spies = [patch.object(m, name, wraps=getattr(m, name)) for m, name in guards]
    with spies[0] as probe, spies[1] as comparison:
        for _ in range(3):
            objective(torch.randn(6, 4)).backward()
    assert (probe.call_count, comparison.call_count) == (1, 1)
