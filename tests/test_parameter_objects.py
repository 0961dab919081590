"""`parameters=` with `nn.Parameter` objects, on a model with LoRA adapters."""

import copy

import pytest
import torch
from torch import nn

import ineq
from ineq.testing import assert_bound_holds
from tests import oracle
from tests.oracle import assert_close

ADAPTER_NAMES = ["0.down", "0.up", "2.down", "2.up"]
SELECTORS = {
    "list": lambda model: [p for p in model.parameters() if p.requires_grad],
    "generator": lambda model: (p for p in model.parameters() if p.requires_grad),
    "filter": lambda model: filter(lambda p: p.requires_grad, model.parameters()),
    "with names": lambda model: [model[0].down, "0.up", model[2].down, "2.up", model[0].up],
}


class LoraLinear(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.base = nn.Linear(in_features, out_features).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, in_features) / 3)
        self.up = nn.Parameter(torch.randn(out_features, 2) / 3)

    def forward(self, h):
        return self.base(h) + h @ self.down.T @ self.up.T


@pytest.fixture
def model():
    return nn.Sequential(LoraLinear(4, 5), nn.Tanh(), LoraLinear(5, 3)).double()


@pytest.fixture
def x():
    return torch.randn(6, 4, dtype=torch.float64)


def compute_loss(output):
    return output.sin().sum(1)


def compute_expected_rhs(model, x, names):
    by_parameter = oracle.compute_per_sample(model, x, f=compute_loss).by_parameter
    return sum(by_parameter[name] for name in names)


@pytest.mark.parametrize("select", SELECTORS.values(), ids=SELECTORS)
def test_lora_model_is_measured_over_its_adapters(model, x, select):
    expected = compute_expected_rhs(model, x, ADAPTER_NAMES)
    for measure, constant in (ineq.check, "circuit"), (assert_bound_holds, "optimal"):
        report = measure(model, x, f=compute_loss, constant=constant, parameters=select(model))
        assert report.holds
        assert_close(report.rhs, expected)
    norms = ineq.gradient_norms(model, x, f=compute_loss, parameters=select(model))
    assert list(norms.by_parameter) == ADAPTER_NAMES
    assert_close(norms.parameter_grad_sq, expected)


@pytest.mark.parametrize(
    ("select", "names"),
    [
        (lambda model: model[2].up, ["2.up"]),
        (lambda model: [model[0].up, model[2].down], ["0.up", "2.down"]),
        (lambda model: model[0].parameters(), ["0.down", "0.up"]),  # Frozen ones are not trained.
    ],
    ids=["single", "list", "generator"],
)
def test_penalties_use_the_selected_parameters(model, x, select, names):
    expected = compute_expected_rhs(model, x, names).mean()
    actual = ineq.penalty(model, x, f=compute_loss, kind="parameter", parameters=select(model))
    assert_close(actual, expected)

    with ineq.record(model) as step:
        loss = compute_loss(model(x))
    assert_close(step.penalty(loss, kind="parameter", parameters=select(model)), expected)

    objective = ineq.Regularized(
        model, lambda output: compute_loss(output).mean(), parameter=1.0, parameters=select(model)
    )
    for _ in range(2):
        objective(x)
        assert_close(objective.parts["parameter"], expected)
    assert len(objective.state_dict()) == len(model.state_dict())


def test_tied_parameter_is_counted_once(x):
    model = ineq.MLP([4, 4, 4], "tanh").double()
    model[2].weight = model[0].weight
    norms = ineq.gradient_norms(model, x, f=compute_loss, parameters=model[2].weight)
    assert_close(norms.parameter_grad_sq, compute_expected_rhs(model, x, ["0.weight"]))


@pytest.mark.parametrize("measure", [ineq.check, ineq.penalty, assert_bound_holds])
def test_foreign_tensor_is_refused_with_its_index_and_shape(model, x, measure):
    foreign = copy.deepcopy(model)[0].up
    with pytest.raises(ineq.IneqError, match=r"a Parameter of shape \[5, 2\] at index 1, which"):
        measure(model, x, parameters=[model[0].down, foreign])
    with pytest.raises(ineq.IneqError, match=r"a Tensor of shape \[5, 2\] at index 0, which"):
        measure(model, x, parameters=model[0].up.detach())


def test_exhausted_generator_is_refused(model, x):
    parameters = model.parameters()
    ineq.gradient_norms(model, x, parameters=parameters)
    with pytest.raises(ineq.IneqError, match="has nothing, and an iterator can be read only once"):
        ineq.gradient_norms(model, x, parameters=parameters)


class MergingLoraLinear(LoraLinear):
    """As in loralib, `eval()` adds the adapter to the base weight."""

    def train(self, mode=True):
        if mode != self.training:
            self.base.weight.data += (-1 if mode else 1) * self.up.data @ self.down.data
        return super().train(mode)


@pytest.mark.parametrize("select", [*SELECTORS.values(), lambda model: ADAPTER_NAMES])
def test_selection_is_correct_if_the_model_overrides_train(x, select):
    model = nn.Sequential(MergingLoraLinear(4, 5), nn.Tanh(), MergingLoraLinear(5, 3)).double()
    state = copy.deepcopy(model.state_dict())
    expected = compute_expected_rhs(copy.deepcopy(model).eval(), x, ADAPTER_NAMES)
    norms = ineq.gradient_norms(model, x, f=compute_loss, parameters=select(model))
    assert_close(norms.parameter_grad_sq, expected)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
