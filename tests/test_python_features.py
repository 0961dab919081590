"""Models and functions that use recent features of Python and torch."""

import sys
from functools import partial
from types import MappingProxyType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ineq
from tests import oracle
from tests.model_cases import Net
from tests.oracle import assert_close
from tests.penalty_reference import (
    PENALTY_KINDS,
    assert_value_and_gradients_close,
    get_trainable_parameters,
)

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.fixture
def model():
    return ineq.MLP([4, 5, 3], "tanh").double()


@pytest.fixture
def x():
    return torch.randn(6, 4, dtype=torch.float64)


@pytest.fixture(params=["frozendict", "mappingproxy"])
def immutable_mapping(request):
    return frozendict if request.param == "frozendict" else MappingProxyType  # noqa: F821


def test_selective_checkpointing_changes_no_result(model, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    wrapper_model = Net(
        lambda m, x: checkpoint(m.net, x, use_reentrant=False, context_fn=contexts), net=model
    )
    assert_close(ineq.check(wrapper_model, x).rhs, oracle.compute_per_sample(model, x).rhs)
    for kind in PENALTY_KINDS:
        actual, expected = (ineq.penalty(net, x, kind=kind) for net in (wrapper_model, model))
        assert_value_and_gradients_close(actual, expected, get_trainable_parameters(model))


def test_annotations_are_not_evaluated(model, x):
    class Annotated(nn.Module):
        def forward(self, x: Undefined):  # noqa: F821
            return model(x)

    def f(output: Undefined, y: Undefined):  # noqa: F821
        return F.cross_entropy(output, y)

    y = torch.arange(6) % 3
    objective = ineq.Regularized(model, F.cross_entropy, input=1.0, f=f)
    objective(x, y)
    assert_close(
        objective.parts["input"], oracle.compute_per_sample(model, x, y, f).input_grad_sq.mean()
    )
    assert torch.equal(ineq.Regularized(Annotated(), torch.sum)({"x": x}), model(x).sum())


def test_immutable_mapping_works_as_input_output_and_target(model, x, immutable_mapping):
    wrapper_model = Net(
        lambda m, batch: immutable_mapping({"logits": m.net(batch["x"])}), net=model
    )
    y = torch.arange(6) % 3
    arguments = wrapper_model, (immutable_mapping({"x": x}),), immutable_mapping({"labels": y})

    def f(output, y):
        return F.cross_entropy(output["logits"], y["labels"])

    expected = oracle.compute_per_sample(model, x, y, F.cross_entropy).input_grad_sq
    assert_close(ineq.check(*arguments, f=f).input_grad_sq, expected)
    assert_close(ineq.penalty(*arguments, f=f).detach(), expected.mean())


def test_check_reverts_writes_inside_an_immutable_mapping(model, x, immutable_mapping):
    def forward(m, x):
        m.log["calls"].append(1)
        m.log["count"].add_(1)
        return m.net(x)

    log = immutable_mapping({"calls": [], "count": torch.zeros(())})
    ineq.check(Net(forward, net=model, log=log), x)
    assert dict(log) == {"calls": [], "count": 0}
