"""Edge cases of the circuit constant, and the models of `examples/circuits.py`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import ineq
from examples import circuits
from examples.circuits import Block, SwiGLU, build_mlp
from ineq.mlp import Residual
from ineq.testing import assert_bound_holds
from tests import circuit_cases, language_models, model_cases
from tests.circuit_cases import WEIGHT, connect_parallel, make_layers
from tests.circuit_helpers import (
    RTOL,
    SOLVER_CONTEXTS,
    assert_circuit_matches,
    compute_expected_circuit,
    select_samples,
    to_float64,
)
from tests.dense_circuit import Edge, connect_series
from tests.model_cases import Net
from tests.oracle import assert_close


def check_circuit(model, x, y=None, **options):
    return ineq.check(model, x, y, constant="circuit", **options)


def _make_mixer_edges(block):
    tokens = Edge(f"{block}.tokens.2", join=f"{block}.channels<")
    return [tokens, Edge(f"{block}.channels.branch.2", join=block)]


def _run_actor_critic(m, x):
    h = m.body(x)
    return torch.distributions.Categorical(logits=m.actor(h)), m.critic(h).squeeze(-1)


def _make_adapter_edges(name, start, end):
    return [
        Edge(f"{name}.base", start, end),
        *connect_series(f"{name}.A", f"{name}.B", start=start, end=end),
    ]


_ADAPTER_EDGES = _make_adapter_edges("0", "x", "p") + _make_adapter_edges("2", "p", "out")
EXAMPLE_EDGES = {
    "SwiGLU": [*connect_parallel("gate", "up", end="p"), Edge("down", "p", "out")],
    "GPT-2 block": [Edge("branch.c_proj", join="."), Edge("skip", "x", "out", roles=())],
    "residual MLP": connect_series("0", "4")
    + [Edge(f"{i}.branch.2", join=f"{i}") for i in (1, 2, 3)],
    "MLP-Mixer": connect_series("patches", "head")
    + _make_mixer_edges("blocks.0")
    + _make_mixer_edges("blocks.1"),
    # The directions are part of x, so their path into `colour` connects to the source.
    "NeRF": [
        *connect_series("late.0", "late.2", end="h"),
        Edge("feature", "h", "x"),
        Edge("density", "h", "out"),
        *connect_series("colour.0", "colour.2"),
    ],
    "DeepONet": [
        *connect_series("branch.0", "branch.2", end="p"),
        *connect_series("trunk.0", "trunk.2", end="p"),
        Edge("offset", "p", "out", shifts="."),
    ],
    "LoRA": _ADAPTER_EDGES,
    "LoRA with B = 0": _ADAPTER_EDGES,
    "actor-critic": connect_series("body.0", "body.2", end="p")
    + connect_parallel("actor", "critic", start="p"),
    "physics-informed": [Edge("net.4", join="."), Edge("t", "x", "out", roles=())],
}


@pytest.mark.parametrize("name", EXAMPLE_EDGES)
@pytest.mark.covering(name=["DeepONet", "actor-critic", "physics-informed"])
def test_examples_match_dense_computation(name):
    model, x, y, loss = circuits.PROBLEMS[name]()
    # Use mismatched targets: a penalty computes the loss in float32, where 1 - p cancels.
    x, y = select_samples(x, slice(10, 14)), None if y is None else y[15:19]
    model.requires_grad_(True)
    if name == "actor-critic":  # It casts to float32, and has no output to sum without f.
        model = Net(_run_actor_critic, **dict(model.named_children()))
    objectives = [(y, loss)] + [(None, None)] * (name != "actor-critic" and loss is not None)
    for targets, f in objectives:
        float64_targets = to_float64(targets)
        expected = compute_expected_circuit(model, x, targets, f, EXAMPLE_EDGES[name])
        for dtype, rtol in RTOL.items():
            is_float64 = dtype == torch.float64
            data = (to_float64(x), float64_targets) if is_float64 else (x, targets)
            for solver_context in SOLVER_CONTEXTS.values():
                with solver_context():
                    report = check_circuit(model.to(dtype), *data, f=f)
                assert_circuit_matches(report, expected, rtol)
                assert (report.lhs > 0).all()
            for batch_size in 1, 4:
                batch = [None if t is None else select_samples(t, slice(batch_size)) for t in data]
                value = ineq.penalty(model, *batch, f=f, kind="bound", constant="circuit")
                assert_close(value.detach(), report.lhs[:batch_size].mean(), rtol)


@pytest.mark.parametrize("name", EXAMPLE_EDGES)
def test_examples_include_only_layers_in_their_circuit(name):
    model, x, y, loss = circuits.PROBLEMS[name]()
    report = check_circuit(
        model, select_samples(x, slice(10, 12)), None if y is None else y[15:17], f=loss
    )
    included = {layer.name for layer in report.layers if not layer.excluded}
    assert report.holds and (report.lhs > 0).all()
    assert included and included <= {edge.name for edge in EXAMPLE_EDGES[name]}


def test_example_script_runs(capsys):
    circuits.main(["SwiGLU"])
    assert "3 of 3" in capsys.readouterr().out


def _check_gpt2_circuit(model, batch):
    return check_circuit(model, batch, f=lambda output: output.loss, at="transformer.wte")


def test_gpt2_model_loss_matches_dense_computation_with_any_padding():
    model, lengths = language_models.build_model("gpt2"), [5, 3, 4]
    batch = language_models.make_batch("gpt2", lengths)
    branch_edges = [
        edge
        for block in ("lm.transformer.h.0", "lm.transformer.h.1")
        for edge in (
            Edge(f"{block}.attn.c_proj", join=f"{block}.ln_2<"),
            Edge(f"{block}.mlp.c_proj", join=block),
        )
    ]
    edges = connect_series(Edge("wpe", shifts="lm.transformer.drop<")) + branch_edges
    embedding_input_model = Net(lambda m, x: m.lm(inputs_embeds=x).logits, lm=model)
    expected = [
        compute_expected_circuit(
            embedding_input_model,
            model.transformer.wte(ids[None, :length]).detach(),
            ids[None, :length],
            lambda logits, y: F.cross_entropy(logits[0, :-1], y[0, 1:]),
            edges,
        ).constant
        for ids, length in zip(batch["input_ids"], lengths, strict=True)
    ]
    for width in 5, 8:
        report = _check_gpt2_circuit(model, language_models.make_batch("gpt2", lengths, width))
        assert report.holds and "more than once" in report.layer("lm_head").excluded
        assert_close(report.constant, torch.cat(expected), 5e-9)


@pytest.mark.slow
@pytest.mark.exhaustive  # The test above covers the same architecture at a smaller size.
def test_distilgpt2_includes_position_embedding_and_branch_outputs():
    model, batch, *_ = circuits.build_distilgpt2_problem()
    report = _check_gpt2_circuit(model, {key: ids[1:2, :3] for key, ids in batch.items()})
    included = [layer.name for layer in report.layers if not layer.excluded]
    assert report.holds and len(included) == 13
    assert all(name.endswith(("wpe", "c_proj")) for name in included)
    assert_close(report.layer("transformer.wpe").tightness, 1, 1e-5)


@pytest.mark.parametrize("name", model_cases.CASES)
@pytest.mark.covering(name=model_cases.REPRESENTATIVE_NAMES)
def test_model_cases_lie_between_layerwise_and_optimal(name):
    case = model_cases.build_case(name)
    layerwise, circuit, optimal = (
        ineq.check(case.model, case.make_inputs(), constant=constant)
        for constant in ("layerwise", "circuit", "optimal")
    )
    assert circuit.verdict != "violated"
    assert (layerwise.lhs <= circuit.lhs * (1 + 1e-8)).all()
    assert (circuit.lhs <= optimal.lhs * (1 + 1e-8)).all()


def test_parameter_used_by_f_is_excluded():
    model, x = build_mlp(3, 4, 3).double(), torch.randn(3, 3, 3).double()

    def f(u):
        return (u - model[2].bias).square().sum((1, 2))

    report = check_circuit(model, x, f=f)
    assert "f reads its bias" in report.layer("2").excluded
    assert_circuit_matches(
        report,
        compute_expected_circuit(model, x, None, f, connect_series("0", Edge("2", roles=WEIGHT))),
        5e-9,
    )


def test_shift_used_by_f_is_excluded():
    case, x = circuit_cases.build_case("position_embedding", torch.float64)

    def f(u):
        return case.f(u) - case.model.p.sum()

    assert_circuit_matches(
        check_circuit(case.model, x, f=f),
        compute_expected_circuit(case.model, x, None, f, connect_series("head")),
        5e-9,
    )


def test_embedding_is_included_where_active_ids_are_distinct():
    model = Net(lambda m, x, ids: (x + m.p(ids))[:, :2], p=nn.Embedding(4, 3))
    ids = torch.tensor([[0, 1, 1], [2, 2, 3], [3, 0, 3]])
    for solver_context in SOLVER_CONTEXTS.values():
        with solver_context():
            assert_close(
                check_circuit(model, (torch.randn(3, 3, 3), ids)).constant, [1, 0, 1], 1e-6
            )
    single_sample_penalty = ineq.penalty(
        model, (torch.randn(1, 3, 3), ids[:1]), kind="bound", constant="circuit"
    )
    assert_close(single_sample_penalty.detach(), 6, 1e-6)


def test_training_dropout_excludes_branch_only_on_samples_with_dropped_units():
    model = Residual(nn.Linear(3, 3), nn.Dropout(0.3)).double().train()
    x, masks = torch.randn(32, 3).double(), []
    model[1].register_forward_hook(lambda _, z, out: masks.append((out / z[0]).detach()))
    v = torch.randn(3).double()
    options = {"kind": "bound", "constant": "circuit", "reduction": "none"}
    values = ineq.penalty(model, x, f=lambda u: u @ v, **options).detach()
    (D,) = masks
    J, is_undropped = torch.eye(3) + D[..., None] * model[0].weight.detach(), D.all(1)
    R = (1 + x.square().sum(1)) / torch.linalg.matrix_norm(0.7 * J, 2) ** 2
    assert 0 < is_undropped.sum() < 32
    assert_close(values, is_undropped * R * (v @ J).square().sum(1))


def test_gate_of_equal_scalars_is_tight():
    model = Net(lambda m, x: m.c(m.a(x) * m.b(x)), **make_layers("abc", 1, 1)).double()
    model.b.load_state_dict(model.a.state_dict())
    assert_close(check_circuit(model, torch.randn(5, 1).double()).tightness, 1)


@pytest.mark.parametrize("dtype", RTOL)
@pytest.mark.parametrize("gap", [1, 1e-2, 2e-4])
def test_nearly_equal_positions_keep_precision(gap, dtype):
    model = nn.Linear(3, 1).to(dtype)
    x = (torch.randn(20, 1, 3) + gap * torch.eye(2, 3)).to(dtype)
    U, values, _ = torch.linalg.svd(F.pad(x.double(), (0, 1), value=1))
    report = check_circuit(model, x)
    gain_sq = model.weight.detach().double().square().sum()
    assert_close(report.constant, values[:, 1].square() / gain_sq, RTOL[dtype] / 10)
    worst_case = check_circuit(
        model.double(), x.double(), U[..., 1], f=lambda u, v: (u[..., 0] * v).sum(1)
    )
    assert worst_case.holds
    assert_close(worst_case.tightness, 1, 5e-9)


@pytest.mark.parametrize("dtype", RTOL)
@pytest.mark.parametrize("order", ["abcde", "edcba", "caebd", "bdaec"])
def test_bridge_is_accurate_over_twenty_orders_of_magnitude(order, dtype):
    case, x = circuit_cases.build_case("bridge", dtype)
    for name, scale in zip(order, (1e-12, 1e-6, 1, 1e-9, 1e-3), strict=True):
        getattr(case.model, name).weight.data *= scale
    expected = compute_expected_circuit(case.model, x, None, case.f, case.edges)
    resistances = torch.stack(list(expected.resistance.values()))
    report = check_circuit(case.model, x, f=case.f)
    assert report.holds and (resistances.amax(0) / resistances.amin(0) > 1e20).all()
    assert_close(report.constant, expected.constant, RTOL[dtype])


def _measure_max_allocation(token_count, width):
    model, x = Block(width, SwiGLU(width, 2 * width)), torch.randn(2, token_count, width)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        assert check_circuit(model, x, f=lambda u: u.square().sum((1, 2))).lhs.all()
    return max(event.self_cpu_memory_usage for event in profiler.events())


def test_memory_is_subquadratic_in_tokens_times_width():
    small, large = _measure_max_allocation(16, 64), _measure_max_allocation(64, 256)
    assert large <= 2 * 16 * small  # Quadratic growth would give a factor of 256.
    assert large < 4 * (64 * 256) ** 2 / 20


def test_require_all_layers_accepts_gate_and_names_excluded_layers():
    options = {"constant": "circuit", "require_all_layers": True}
    x = torch.randn(3, 3, 3)
    assert assert_bound_holds(SwiGLU(3, 4), x, **options).holds
    with pytest.raises(AssertionError, match=r"Layer 'branch.gate': a path .* shorts it"):
        assert_bound_holds(Block(3, SwiGLU(3, 4)), x, **options)
    x[2, 1] = x[2, 0]
    with pytest.raises(AssertionError, match="Layer 'gate': it is a wire on sample 2"):
        assert_bound_holds(SwiGLU(3, 4), x, **options)
    with pytest.raises(AssertionError, match=r"vacuous.* Layer 'gate': its inputs are"):
        assert_bound_holds(SwiGLU(3, 4), torch.randn(2, 9, 3), constant="circuit")
