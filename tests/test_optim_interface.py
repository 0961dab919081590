"""Parameter selection, argument validation and `ineq.optim.check`."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import ineq.optim
from ineq.errors import IneqError, OutOfRangeError
from ineq.optim import centralize, centralized_tensors, check
from tests.optim_reference import (
    TOLERANCES,
    compute_expected_preset_weights,
    compute_expected_weights,
    compute_momentum_direction,
    make_weights,
    take_steps,
)


@pytest.fixture
def model():
    return nn.ModuleDict(
        {"conv": nn.Conv2d(2, 3, 2), "column": nn.Linear(1, 4), "head": nn.Linear(4, 2)}
    )


def test_selection_follows_conv_only_only_and_exclude(model):
    def get_centered_names(**options):
        return list(centralized_tensors(centralize(SGD(model.parameters()), **options), model))

    assert get_centered_names() == ["conv.weight", "head.weight"]
    assert (
        get_centered_names(conv_only=True)
        == get_centered_names(exclude=model.head.weight)
        == ["conv.weight"]
    )
    assert get_centered_names(only=model.head.parameters()) == ["head.weight"]
    assert get_centered_names(only=model.parameters(), exclude=[model.conv.weight]) == [
        "head.weight"
    ]
    assert centralized_tensors(SGD(model.parameters()), model) == {}


def test_names_come_from_optimizer_if_model_is_omitted(model):
    named = centralized_tensors(ineq.optim.SGD_GCC(model.named_parameters()))
    assert list(named) == ["conv.weight"]
    assert named["conv.weight"] is model.conv.weight
    unnamed = centralized_tensors(ineq.optim.SGD_GCC(model.parameters()))
    assert list(unnamed) == ["param_groups[0]['params'][0]"]


def test_duplicate_parameter_names_raise(model):
    optimizer = ineq.optim.SGD_GC([*model.conv.named_parameters(), *model.head.named_parameters()])
    with pytest.raises(IneqError, match="same name 'weight'"):
        centralized_tensors(optimizer)
    assert len(centralized_tensors(optimizer, model)) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: centralize(SGD), "optimizer is a type"),
        (lambda m: centralize(m), "optimizer is a ModuleDict"),
        (lambda m: centralize(SGD(m.parameters()), on="grad"), "on='grad'"),
        (lambda m: centralize(SGD(m.parameters()), decay=0.1), "decay=0.1"),
        (lambda m: centralize(SGD(m.parameters()), decay="decoupled"), "contradicts SGD"),
        (lambda m: centralize(SGD(m.parameters()), only=[]), "after applying only= and exclude="),
        (lambda m: centralize(SGD(m.parameters()), only="head.weight"), "only= contains a str"),
        (lambda m: centralize(SGD(m.parameters()), exclude=m.head), "exclude= contains a Linear"),
        (lambda m: centralize(SGD(m.parameters()), exclude=m.head.weight.data), r"shape \(2, 4\)"),
        (lambda m: centralize(SGD(m.parameters(), differentiable=True)), "differentiable=True"),
        (lambda m: centralize(SGD(m.column.parameters())), "fan-in above 1"),
        (lambda m: centralize(SGD(nn.LazyLinear(2).parameters())), "Run a forward pass"),
        (lambda m: ineq.optim.Adam_GCC(m.head.parameters()), "Adam_GCC .* a _GC preset"),
        (lambda m: check(SGD(m.parameters())), "model is a SGD"),
        (lambda m: check(m), "backward"),
        (lambda m: check(m.head, conv_only=True), "conv_only=False"),
    ],
)
def test_invalid_argument_raises_with_its_name(model, call, message):
    with pytest.raises(IneqError, match=message):
        call(model)


def test_failed_centralize_call_keeps_previous_settings():
    optimizer = ineq.optim.SGD_GC(make_weights(), lr=0.05, momentum=0.9)
    with pytest.raises(IneqError):
        centralize(optimizer, on="update", only=[])
    assert_close(take_steps(optimizer), compute_expected_preset_weights("SGD_GC", 0), **TOLERANCES)


def test_wrapper_without_step_hooks_raises(model):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    with pytest.raises(IneqError, match="pass the wrapped optimizer"):
        centralize(LightningOptimizer(SGD(model.parameters())))


class CustomOptimizer(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= 0.05 * (weight.grad + group["weight_decay"] * weight)


@pytest.mark.parametrize("decay", ["coupled", "decoupled"])
def test_custom_optimizer_requires_decay_argument(decay):
    optimizer = CustomOptimizer(make_weights(), {"weight_decay": 0.1})
    with pytest.raises(IneqError, match=r"CustomOptimizer has weight_decay=0\.1"):
        centralize(optimizer)
    expected = compute_expected_weights(lambda g, *_: g, **{decay: 0.1})
    assert_close(take_steps(centralize(optimizer, decay=decay)), expected, **TOLERANCES)


def test_custom_optimizer_raises_if_weight_decay_is_enabled_later():
    optimizer = centralize(CustomOptimizer(make_weights(), {"weight_decay": 0}))
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(IneqError, match="decay='coupled'"):
        take_steps(optimizer)


def test_decoupled_weight_decay_key_is_ignored_for_sgd():
    groups = [{"params": make_weights(), "decoupled_weight_decay": True}]
    weights = take_steps(ineq.optim.SGD_GC(groups, lr=0.05, momentum=0.9, weight_decay=0.1))
    assert_close(
        weights, compute_expected_weights(compute_momentum_direction, coupled=0.1), **TOLERANCES
    )


@pytest.mark.parametrize("on", ["gradient", "update"])
@pytest.mark.parametrize("in_closure", [False, True])
def test_sparse_gradient_raises_before_any_state_changes(on, in_closure):
    model = nn.ModuleDict({"head": nn.Linear(3, 2), "table": nn.Embedding(5, 3, sparse=True)})
    optimizer = centralize(SGD(model.named_parameters(), lr=0.1, momentum=0.9), on=on)
    initial_state = copy.deepcopy(model.state_dict())

    def run_backward():
        model.head(model.table(torch.tensor([1]))).sum().backward()

    with pytest.raises(IneqError, match=r"table\.weight is sparse.*exclude="):
        optimizer.step(run_backward if in_closure else run_backward())
    assert_close(model.state_dict(), initial_state, rtol=0, atol=0)
    assert torch.equal(model.head.weight.grad, initial_state["table.weight"][[1, 1]])
    assert not optimizer.state
    with pytest.raises(IneqError, match=r"table\.weight is sparse"):
        check(model)

    centralize(optimizer, on=on, exclude=model.table.weight).step()
    assert_close(
        model.table.weight[1],
        initial_state["table.weight"][1] - 0.1 * initial_state["head.weight"].sum(0),
    )


def make_layer_with_gradient(rows):
    layer = nn.Linear(len(rows[0]), len(rows), dtype=torch.float64)
    layer.weight.grad = torch.tensor(rows, dtype=torch.float64)
    return layer


def test_check_is_exact_for_generic_constant_centered_and_zero_rows():
    rows = [[1, 2, 6], [2, 2, 2], [1, 0, -1], [0, 0, 0]]
    layer = make_layer_with_gradient(rows)
    report = check(layer)
    assert report.holds
    assert report.lhs["weight"].tolist() == pytest.approx([14, 0, 2, 0])
    assert report.rhs["weight"].tolist() == [41, 12, 2, 0]
    assert report.removed_sq["weight"].tolist() == pytest.approx([27, 12, 0, 0])
    assert f"{39 / 55:.1%}" in str(report)
    assert layer.weight.grad.tolist() == rows


def test_check_prints_zero_percent_for_zero_gradient():
    assert str(check(make_layer_with_gradient([[0, 0]]))).endswith(" 0.0%")


def test_check_detects_projection_along_wrong_dimension(monkeypatch):
    monkeypatch.setattr("ineq.optim.projection.center_", lambda g: g.sub_(g.mean(0)))
    report = check(make_layer_with_gradient([[1, 2, 6], [2, 2, 2]]))
    assert not report.holds
    assert str(report).endswith("violated")


@pytest.mark.parametrize(
    ("value", "error_type"),
    [
        (torch.nan, IneqError),
        (torch.inf, IneqError),
        (1e200, OutOfRangeError),
        (1e-200, OutOfRangeError),
    ],
)
def test_check_raises_on_non_finite_or_out_of_range_gradient(value, error_type):
    with pytest.raises(error_type, match="gradient of weight"):
        check(make_layer_with_gradient([[1, 2], [value, 0]]))
