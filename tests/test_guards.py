"""A model is rejected if and only if its per-sample gradients would be wrong."""

import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ineq
from ineq.api import entry_point
from ineq.op_rules import RULES_BY_TYPE, UNKNOWN, table
from tests import oracle, solver_overrides
from tests.model_cases import Net
from tests.oracle import assert_close
from tests.penalty_reference import (
    PENALTY_KINDS,
    assert_value_and_gradients_close,
    compute_reference_penalty,
    get_trainable_parameters,
)


def build_net(forward, **attributes):
    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), **attributes).double()


@pytest.fixture
def x():
    return torch.randn(8, 4, dtype=torch.float64)


CROSS_SAMPLE_FORWARDS = {
    "before the first layer": lambda m, x: m.b(m.a(x - x.mean(0)).tanh()),
    "minibatch statistics": lambda m, x: m.b((h := m.a(x).tanh()) + h.std(0)),
    "neighbours in a graph": lambda m, x: m.b((h := m.a(x).tanh()) + h.roll(1, 0)),
}


@pytest.mark.parametrize("name", CROSS_SAMPLE_FORWARDS)
def test_cross_sample_model_supports_only_input_and_batch_penalties(name, x):
    model = build_net(CROSS_SAMPLE_FORWARDS[name])
    for kind in "parameter", "bound":
        with pytest.raises(ineq.IneqError, match="mixes samples"):
            ineq.penalty(model, x, f=torch.sum, kind=kind)
    input_gradient, *parameter_gradients = torch.autograd.grad(
        model(x.requires_grad_()).sum(), [x, *get_trainable_parameters(model)]
    )
    assert_close(ineq.penalty(model, x, f=torch.sum).detach(), input_gradient.square().sum() / 8)
    expected = sum(g.square().sum() for g in parameter_gradients) / 64
    assert_close(ineq.penalty(model, x, f=torch.sum, kind="batch").detach(), expected)


def test_cross_sample_dependency_is_detected_from_token_ids():
    model = build_net(
        lambda m, ids: m.b((h := m.table(ids + 1).sum(1)) - h.mean(0)), table=nn.Embedding(9, 4)
    )
    with pytest.raises(ineq.IneqError, match="mixes samples"):
        ineq.penalty(model, torch.randint(8, (4, 4)), kind="parameter")


def test_position_table_of_batch_length_is_accepted():
    def forward(m, ids):
        return m.b(m.table(ids) + m.table(torch.arange(ids.shape[1]))).tanh().sum(1)

    model, ids = build_net(forward, table=nn.Embedding(9, 4)), torch.randint(9, (4, 4))
    actual = ineq.penalty(model, ids, kind="parameter")
    assert_value_and_gradients_close(
        actual,
        compute_reference_penalty(model, ids, None, "parameter"),
        get_trainable_parameters(model),
    )


def test_parameter_penalty_accepts_non_differentiable_stem(x):
    model = build_net(lambda m, x: m.b(m.a(torch.from_numpy(x.numpy() ** 2)).tanh()))
    expected = compute_reference_penalty(
        build_net(lambda m, x: model.b(model.a(x).tanh()), inner=model), x**2, None, "parameter"
    )
    assert_close(ineq.penalty(model, x, kind="parameter").detach(), expected.detach())


@pytest.mark.parametrize("step_count", [3, 6, 12])
@pytest.mark.parametrize("measure", [*PENALTY_KINDS, "check"])
@pytest.mark.parametrize(
    "make_layer",
    [lambda: nn.GRU(4, 4), lambda: nn.RNN(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 4)],
)
@pytest.mark.covering
def test_sequence_layer_over_batch_dimension_is_rejected(make_layer, measure, step_count):
    model = build_net(lambda m, x: m.b(oracle.tree_leaves(m.seq(x))[0]).sum(1), seq=make_layer())
    x = torch.randn(6, step_count, 4)
    with pytest.raises(ineq.IneqError, match=r"Layer 'seq.*6 samples.*Set batch_first=True"):
        ineq.check(model, x) if measure == "check" else ineq.penalty(model, x, kind=measure)


@pytest.mark.parametrize(
    "get_capacity", [lambda batch_size: 8, lambda batch_size: batch_size // 4 + 2]
)
@pytest.mark.parametrize("max_chunk_elements", [2**24, 3000])
def test_expert_with_capacity_limit_is_rejected(get_capacity, max_chunk_elements):
    def forward(m, x):
        is_routed = x[:, 0] > 0
        return m.b(
            x + (is_routed & (is_routed.cumsum(0) <= get_capacity(len(x))))[:, None] * m.a(x)
        )

    x = torch.randn(400, 4)
    x[:200, 0] = x[-1, 0] = -1  # The first chunk and the last sample are not routed.
    with (
        solver_overrides.override_options(max_chunk_elements=max_chunk_elements),
        pytest.raises(ineq.IneqError, match="mixes"),
    ):
        ineq.check(build_net(forward), x)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
def test_output_that_depends_on_batch_size_is_rejected(x, batch_size):
    with pytest.raises(ineq.IneqError, match="mixes"):
        ineq.check(build_net(lambda m, x: m.b(m.a(x) / len(x))), x[:batch_size])


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x).gather(1, (100 * x + torch.rand_like(x) / 1e6).argmax(1, True)),
        lambda m, x: m.a(x).gather(1, torch.multinomial((1e4 * x).softmax(1), 1)),
        lambda m, x: m.a(x) * random.random(),
    ],
)
def test_random_draw_is_rejected_even_if_output_rarely_changes(forward, x):
    model, initial_rng_state = build_net(forward), torch.get_rng_state()
    with pytest.raises(ineq.IneqError, match="random"):
        ineq.check(model, x)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


def test_random_draw_unused_by_f_is_accepted(x):
    model = build_net(lambda m, x: (u := m.a(x), torch.normal(u, 1), torch.rand(()) < 0.5))
    assert_close(ineq.check(model, x, f=lambda out: out[0].sum(1)).rhs, 4 * (1 + x.square().sum(1)))


def solve_fixed_point(m, x):
    z = torch.zeros_like(x)
    with torch.no_grad():
        for _ in range(60):
            z = 0.5 * z + m.a(x).sin()
    z = 0.5 * z + m.a(x).sin()
    if m.on_node:
        z.grad_fn.register_prehook(lambda gradients: (2 * gradients[0],))
    else:
        z.register_hook(lambda gradient: 2 * gradient)
    return m.b(z)


@pytest.mark.parametrize("on_node", [False, True])
@pytest.mark.parametrize("measure", [ineq.check, ineq.gradient_norms, ineq.penalty])
def test_derivative_defined_by_hook_is_rejected(measure, on_node, x):
    model = build_net(solve_fixed_point, on_node=on_node)
    model.b.weight.data.zero_()
    for _ in range(2):
        with pytest.raises(ineq.IneqError, match="gradient hook"):
            measure(model, x)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z.cos())
        return z.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_missing_second_derivative_is_rejected_in_model_and_f(kind, x):
    model = build_net(lambda m, x: m.b(Sine.apply(m.a(x))))
    with pytest.raises(ineq.IneqError, match="custom function Sine"):
        ineq.penalty(model, x, kind=kind)
    with pytest.raises(ineq.IneqError, match="custom function Sine"):
        ineq.penalty(model.a, x, f=lambda u: Sine.apply(u).sum(1), kind=kind)
    assert_close(ineq.check(model, x).rhs, oracle.compute_per_sample(model, x).rhs)


def test_intentional_surrogate_gradients_are_accepted(x):
    def forward(m, x):
        h = StraightThrough.apply(3 * m.a(x)).tanh()
        h.register_hook(lambda gradient: gradient.clamp(-m.clip, m.clip))
        return m.b(h * h.detach())

    model = build_net(forward, clip=1e9)
    expected = compute_reference_penalty(model, x, None, "input").detach()
    model.clip = 1e-3
    assert_close(ineq.penalty(model, x).detach(), expected)
    assert_close(ineq.check(model, x).input_grad_sq.mean(), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("make_layer", [lambda: nn.Linear(4, 4), lambda: nn.GRUCell(4, 4)])
@pytest.mark.parametrize("measure", [ineq.check, ineq.penalty])
def test_quantised_branch_is_rejected(measure, make_layer, dtype):
    model = build_net(lambda m, x: m.b((h := m.a(x)) + m.branch(h)), branch=make_layer()).float()
    model = torch.ao.quantization.quantize_dynamic(model, {"branch"}, dtype)
    with pytest.raises(ineq.IneqError, match="quantised"):
        measure(model, torch.randn(5, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_gradient_hooks_run_only_in_user_backward(kind, x):
    def forward(m, x):
        m.stored_output = m.a(x)
        m.stored_output.retain_grad()
        return m.b(m.act(m.stored_output) * m.g.exp())

    model, hook_calls = build_net(forward, act=nn.Tanh(), g=torch.randn(4)), []
    expected = ineq.penalty(model, x, kind=kind).detach()
    for parameter in model.parameters():
        parameter.register_hook(lambda g: hook_calls.append("tensor") or 0 * g)
    model.act.register_full_backward_hook(
        lambda _, g, __: hook_calls.append("after") or (2 * g[0],)
    )
    model.b.register_full_backward_pre_hook(lambda _, g: hook_calls.append("before") or (3 * g[0],))
    value = ineq.penalty(model, x, kind=kind)
    assert_close(value.detach(), expected)
    assert not hook_calls and model.stored_output.grad is None
    (value + model(x).sum()).backward()
    assert set(hook_calls) == {"tensor", "after", "before"} and not model.a.weight.grad.any()


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_checkpointing_changes_neither_gradients_nor_statistics(kind):
    norm = nn.BatchNorm1d(3).train(kind in ("input", "batch"))
    block = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), norm)
    model = build_net(lambda m, x: m.b(m.block(x)[:, 0]), block=block)
    x = torch.randn(5, 3, 4).double()
    expected = ineq.penalty(model, x, kind=kind)
    model.function = lambda m, x: m.b(checkpoint(m.block, x, use_reentrant=False)[:, 0])
    assert_value_and_gradients_close(
        ineq.penalty(model, x, kind=kind), expected, get_trainable_parameters(model)
    )
    assert norm.num_batches_tracked == 2 * norm.training


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (m.a(x)[:, :1, None] * x.new_ones(2**17, 1) * x.new_ones(2**17)).sum((1, 2)),
        lambda m, x: F.interpolate(m.a(x)[:, None], size=2**36).sum(2),
        lambda m, x: m.a(x).repeat(1, 2**34).sum(1),
    ],
)
def test_oversized_sample_is_rejected_before_allocation(forward, x):
    with pytest.raises(ineq.IneqError, match="limit is 268,435,456"):
        ineq.check(build_net(forward), x)


def test_materialized_gradient_limit_counts_every_output(x):
    model = build_net(lambda m, x: F.linear(x, m.w.sum(2)), w=torch.randn(4, 4, 300))
    with solver_overrides.override_options(max_sample_elements=10_000):
        assert ineq.gradient_norms(model, x).parameter_grad_sq.all()
        with pytest.raises(ineq.IneqError, match=r"'w' and the like.*19,200"):
            ineq.check(model, x, constant="optimal")


@pytest.mark.parametrize("measure", [ineq.check, ineq.penalty])
@pytest.mark.parametrize("in_backward", [False, True])
def test_out_of_memory_error_propagates_unchanged(measure, in_backward, x):
    def raise_out_of_memory(*_):
        raise RuntimeError(
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"
        )

    methods = {
        "forward": (lambda ctx, z: z + 0) if in_backward else raise_out_of_memory,
        "backward": raise_out_of_memory,
    }
    function = type(
        "OutOfMemory", (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()}
    )
    with pytest.raises(RuntimeError, match="allocate memory"):
        measure(build_net(lambda m, x: function.apply(m.a(x))), x)


def patch_saved_field(name, read):
    get_saved = table.get_saved
    return patch.object(table, "get_saved", lambda n, k: read(n) if k == name else get_saved(n, k))


def test_installed_torch_passes_self_test():
    entry_point._check_torch_compatibility(f"untested {torch.__version__}")


@pytest.mark.parametrize(
    "change",
    [
        lambda: patch_saved_field("alpha", lambda node: 1),
        lambda: patch_saved_field("beta", lambda node: node._saved_renamed),
        lambda: patch.dict(RULES_BY_TYPE, RenamedBackward0=UNKNOWN),
        lambda: patch.dict(RULES_BY_TYPE, AddmmBackward0=UNKNOWN),
    ],
)
@pytest.mark.parametrize("measure", [ineq.check, ineq.penalty])
def test_incompatible_untested_torch_is_rejected(measure, change, x, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with change(), pytest.raises(ineq.IneqError, match=r"torch 9\.0\.0 differs"):
        measure(nn.Linear(4, 1), x)


@pytest.mark.parametrize(
    ("separable", "coupled"),
    [
        (lambda u: u.softmax(1).square().mean(), lambda u: u.softmax(0).square().mean()),
        (lambda u: (u - 1).square().mean(), lambda u: (u - u.detach().mean(0)).square().mean()),
    ],
)
def test_coupled_f_is_rejected_after_a_similar_separable_f(separable, coupled, x):
    model = nn.Linear(4, 3).to(x.dtype)
    ineq.penalty(model, x, f=separable, kind="parameter")
    with pytest.raises(ineq.IneqError, match="couples samples"):
        ineq.penalty(model, x, f=coupled, kind="parameter")


def test_dependence_on_batch_size_is_rejected_after_an_accepted_call(x):
    model = build_net(lambda m, x: m.a(x).tanh() / (len(x) if m.divides_by_size else 2))
    model.divides_by_size = False
    assert ineq.check(model, x).holds
    model.divides_by_size = True
    with pytest.raises(ineq.IneqError, match="mixes samples"):
        ineq.check(model, x)


def test_output_axis_is_derived_again_after_a_permutation_changes():
    model, x = build_net(lambda m, x: m.a(x).tanh().permute(m.order)), torch.randn(4, 4)
    model.order = 0, 1
    expected = ineq.check(model, x, f=lambda u: u.square().sum()).rhs
    model.order = 1, 0
    assert_close(ineq.check(model, x, f=lambda u: u.square().sum()).rhs, expected)


class ExpWithUntrackedSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.exp()
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


def test_untracked_slope_is_rejected_when_all_its_elements_are_one(x):
    model = build_net(lambda m, x: ExpWithUntrackedSlope.apply(m.a(x)))
    for parameter in model.a.parameters():
        nn.init.zeros_(parameter)
    with pytest.raises(ineq.IneqError, match="ExpWithUntrackedSlope"):
        ineq.penalty(model, x, f=lambda u: u.square().mean())


def test_invalid_target_is_rejected_after_assignment(x):
    objective = ineq.Regularized(nn.Linear(4, 1), torch.mean, input=1.0, target=1.0)
    objective.target = -1.0
    with pytest.raises(ineq.IneqError, match=r"target is -1\.0"):
        objective(x)


def test_reference_rejects_mapping(x):
    with pytest.raises(ineq.IneqError, match="flat tuple"):
        ineq.reference.check(nn.Linear(4, 1), {"input": x})
