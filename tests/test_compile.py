"""`torch.compile` of `Regularized` compiles, and changes no gradient."""

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn

import ineq
from tests.compile_helpers import CountingBackend, assert_steps_agree, make_batches
from tests.model_cases import CASES, Net, build_case
from tests.oracle import assert_close

KINDS = ["input", "parameter", "batch"]


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch.compiler.reset()


# These store a computed weight on a module, or use operations that dynamo cannot capture.
UNCOMPILED_NAMES = {
    "old_weight_norm",
    "old_spectral_norm",
    "pruned",
    "checkpointed",
    "custom_function",
}
UNCOMPILED_NAMES |= {"recurrent_stem", "recurrent_stem_under_a_zero_head", "lstm_stem"}
UNCOMPILED_NAMES |= {"force_field", "routed_experts"}
# One model for each structure of inputs, outputs and parameters, and for each reason above.
QUICK_NAMES = {"in_place", "tied_lookup", "dict_output_with_one_head_read", "weight_norm"}
QUICK_NAMES |= {"frozen_parameters", "unused_parameters", "old_spectral_norm", "checkpointed"}
QUICK_NAMES |= {"custom_function", "lstm_stem", "force_field", "routed_experts"}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering(name=QUICK_NAMES)
def test_compiled_model_cases_match_eager(name):
    cases, backend = [build_case(name), build_case(name)], CountingBackend()
    weights, case = {"input": 0.1, "parameter": 0.2, "batch": 0.3}, cases[0]
    objective, eager_objective = (
        ineq.Regularized(c.model, lambda u: case.f(u).mean(), **weights) for c in cases
    )
    second_batch = ineq.pytree.map_tensors(lambda t: t.flip(0), case.make_inputs())
    assert_steps_agree(
        objective, [[case.make_inputs()], [second_batch]], backend, eager_objective=eager_objective
    )
    assert (backend.graph_count, backend.call_count) == (
        (0, 0) if name in UNCOMPILED_NAMES else (1, 2)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", ["layer", "batch"])
@pytest.mark.covering(kind=["input", "parameter"], norm=["batch"])
def test_compiled_dropout_and_normalisation_match_eager(kind, norm):
    model = ineq.MLP([4, 6, 6, 3], "tanh", norm=norm, dropout=0.3).double()
    objective = ineq.Regularized(model, nn.CrossEntropyLoss(torch.rand(3).double()), **{kind: 0.5})
    if (kind, norm) == ("parameter", "batch"):
        with pytest.raises(ineq.IneqError, match="normalises over the batch"):
            torch.compile(objective, backend="aot_eager")(*make_batches(1)[0])
    else:
        assert_steps_agree(objective, make_batches(3), backend := CountingBackend("aot_eager"))
        assert backend.call_count == 3


@pytest.mark.exhaustive
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_inductor_matches_eager_on_one_large_float32_layer():
    """With `vec_isa_ok=False`, inductor skips its instruction set probes and vector headers."""
    objective = ineq.Regularized(nn.Linear(256, 256), lambda u: u.square().mean(), input=0.1)
    inputs = [[x] for x in torch.randn(2, 130, 256)]
    assert_steps_agree(objective, inputs, backend := CountingBackend("inductor"), rtol=1e-4)
    assert (backend.graph_count, backend.call_count) == (1, 2)


@pytest.mark.exhaustive
def test_inductor_matches_eager_on_large_float32_layers():
    model = ineq.MLP([256, 256, 3], "gelu", norm="layer")
    objective = ineq.Regularized(model, F.cross_entropy, input=0.1, parameter=0.01)
    assert_steps_agree(
        objective, make_batches(2, 130, 256), backend := CountingBackend("inductor"), rtol=1e-4
    )
    assert (backend.graph_count, backend.call_count) == (1, 2)


def test_failing_backend_warns_once_and_falls_back_to_eager():
    def failing_backend(graph, _):
        raise RuntimeError("no C++ compiler")

    objective = ineq.Regularized(ineq.MLP([4, 6, 3]).double(), F.cross_entropy, input=1.0)
    with pytest.warns(UserWarning, match="uncompiled.*no C.. compiler") as caught_warnings:
        assert_steps_agree(objective, make_batches(3), failing_backend)
    assert sum("uncompiled" in str(warning.message) for warning in caught_warnings) == 1


def test_weight_schedule_compiles_one_graph_with_and_one_without_penalty():
    objective, backend = (
        ineq.Regularized(ineq.MLP([4, 6, 3]).double(), F.cross_entropy),
        CountingBackend(),
    )
    schedule = [0, 0.1, 0.2, 0, 0.3, 0.4, 0.5]
    assert_steps_agree(
        objective, make_batches(7), backend, lambda o, i: setattr(o, "input", schedule[i])
    )
    assert (backend.graph_count, backend.call_count) == (2, 7)


def test_compiled_step_reflects_model_and_loss_changes():
    class Loss(nn.Module):
        def forward(self, u, y):
            return F.cross_entropy(u, y, reduction=self.reduction)

    def update_objective(objective, i):
        objective.model.temperature, objective.loss.reduction = (
            1 + i % 2,
            ["mean", "sum"][i // 2 % 2],
        )
        objective.train(i < 5)

    model = Net(
        lambda m, x: m.net(x) / m.temperature, net=ineq.MLP([4, 6, 3], dropout=0.5)
    ).double()
    backend = CountingBackend()
    assert_steps_agree(
        ineq.Regularized(model, Loss(), parameter=1.0), make_batches(6), backend, update_objective
    )
    assert backend.call_count == 6


def test_data_dependent_branch_falls_back_to_eager():
    def forward(m, x):
        rows, output = (x[:, 0] > 0).nonzero()[:, 0], m.a(x)
        return output.index_add(0, rows, m.b(x[rows])) if len(rows) else output

    model, backend = Net(forward, a=nn.Linear(4, 3), b=nn.Linear(4, 3)).double(), CountingBackend()
    assert_steps_agree(
        ineq.Regularized(model, F.cross_entropy, input=1.0), make_batches(2), backend
    )
    assert backend.graph_count == 0


def test_batch_sizes_beyond_recompile_limit_fall_back_to_eager():
    objective, backend = (
        ineq.Regularized(ineq.MLP([4, 6, 3]).double(), F.cross_entropy, input=1.0),
        CountingBackend(),
    )
    assert_steps_agree(
        objective, [make_batches(1, batch_size)[0] for batch_size in (*range(2, 13), 2)], backend
    )
    assert (backend.graph_count, backend.call_count) == (6, 7)


def test_gradient_propagates_through_x():
    critic, x = ineq.MLP([4, 6, 1], "tanh").double(), torch.randn(5, 4).double().requires_grad_()
    objective, backend = (
        ineq.Regularized(critic, torch.mean, input=2.0, f=torch.sum, target=1.0),
        CountingBackend(),
    )
    actual, expected = (
        torch.autograd.grad(o(2 * x), x)
        for o in (torch.compile(objective, backend=backend), objective)
    )
    assert_close(actual[0], expected[0])
    assert backend.call_count == 1


def test_tensor_stored_on_model_keeps_grad_fn():
    def forward(m, x):
        m.stored_output = m.a(x)
        return m.stored_output

    model = Net(forward, a=nn.Linear(4, 3))
    torch.compile(ineq.Regularized(model, F.cross_entropy, input=1.0), backend=CountingBackend())(
        *make_batches(1)[0]
    )
    assert model.stored_output.grad_fn is not None


def test_double_backward_through_compiled_step_is_rejected():
    objective = ineq.Regularized(ineq.MLP([4, 3]), F.cross_entropy, input=1.0)
    loss = torch.compile(objective, backend=CountingBackend())(*make_batches(1)[0])
    with pytest.raises(ineq.IneqError, match="no double backward"):
        torch.autograd.grad(loss, objective.model[0].weight, create_graph=True)
