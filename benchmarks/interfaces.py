"""Time `record`, `at=`, the circuit constant, `jacobian_norms` and `to_frame`."""

from functools import partial

import pandas
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jacfwd, jacrev, vmap

import ineq
from benchmarks import baselines
from benchmarks.checks import make_mnist_problem, make_untrained_problem
from benchmarks.penalties import compute_manual_input_loss, time_training_steps
from benchmarks.sequences import make_transformer_problem
from benchmarks.timing import (
    BenchmarkResult,
    assert_close,
    move_problem,
    time_interleaved,
)


class BlockStack(nn.Module):
    """A stack of gated blocks if `is_gated`, and of residual blocks otherwise."""

    def __init__(self, width, depth, is_gated):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, 10)
        self.is_gated = is_gated
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width) for _ in range(2 + is_gated))
            for _ in range(depth)
        )

    def compute_resistors(self, x):
        """Return (layer input, resistor tensor) for each layer that is a resistor."""
        resistors = [(x, h := self.first(x))]
        for *input_layers, down in self.blocks:
            if self.is_gated:
                resistors += [(h, gate := input_layers[0](h)), (h, value := input_layers[1](h))]
                resistors.append((inner := F.silu(gate) * value, h := down(inner)))
            else:
                resistors.append((inner := F.gelu(input_layers[0](h)), h := h + down(inner)))
        return [*resistors, (h, self.last(h))]

    def forward(self, x):
        return self.compute_resistors(x)[-1][1]


@torch.no_grad()
def compute_dense_circuit_lhs(model, x, y, f, jacobian_fn):
    jacobians = vmap(jacobian_fn(lambda x: [s for _, s in model.compute_resistors(x)]))(x)
    pairs = zip(model.compute_resistors(x), jacobians, strict=True)
    R = [(1 + h.square().sum(1)) / torch.linalg.matrix_norm(J, 2) ** 2 for (h, _), J in pairs]
    if model.is_gated:
        R = [
            R[0],
            *R[3::3],
            R[-1],
            *(1 / (1 / a + 1 / b) for a, b in zip(R[1:-1:3], R[2::3], strict=True)),
        ]
    return sum(R) * baselines.compute_gradient_norms_sq(model, x, y, f)[0]


def iter_circuit_results():
    for width, depth, is_gated, sample_count in (
        (256, 2, True, 256),
        (256, 3, False, 256),
        (512, 3, True, 128),
    ):
        data = torch.randn(sample_count, width), torch.arange(sample_count) % 10
        model, x, y, _ = move_problem(BlockStack(width, depth, is_gated), *data, None)
        run_ineq = partial(ineq.check, model, x, y, f=F.cross_entropy, constant="circuit")
        baseline_fns = [
            partial(compute_dense_circuit_lhs, model, x[:8], y[:8], F.cross_entropy, jacobian_fn)
            for jacobian_fn in (jacfwd, jacrev)
        ]
        assert_close(run_ineq().lhs[:8], baseline_fns[0]().double(), rtol=1e-3, atol=0)
        ineq_seconds, *baseline_seconds = time_interleaved(run_ineq, *baseline_fns)
        block_type = "gated" if is_gated else "residual"
        name = f"check, circuit, {depth} {block_type} blocks of {width}, {sample_count}"
        yield BenchmarkResult(
            name,
            "dense torch.func Jacobians",
            ineq_seconds,
            min(baseline_seconds) * sample_count / 8,
        )
    for name, (model, x, y, f) in (
        ("trained, 512", make_mnist_problem(512)),
        ("20-50-50-2, 32", make_untrained_problem([20, 50, 50, 2], "relu", 32)),
    ):
        run_checks = (
            partial(ineq.check, model, x, y, f=f, constant=c) for c in ("circuit", "layerwise")
        )
        yield BenchmarkResult(
            f"check, circuit, {name}", "ineq's layerwise constant", *time_interleaved(*run_checks)
        )


def compute_recorded_loss(model, x, y, f, at=None):
    with ineq.record(model, at=at) as step:
        loss = f(model(x), y)
    return loss + 0.1 * step.penalty(loss)


def compute_manual_embedding_loss(model, x, y, f):
    embeddings = []
    with (
        model.body[0].register_forward_hook(lambda *call: embeddings.append(call[2])),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        loss = f(model(x), y)
    (embedding_grad,) = torch.autograd.grad(loss, embeddings, create_graph=True)
    return loss + 0.1 * len(x) * embedding_grad.square().sum()


def build_frame_manually(report):
    columns = "lhs", "rhs", "tightness", "input_norm", "jacobian_norm", "weight_term", "bias_term"
    tables = {t.name: pandas.DataFrame({k: getattr(t, k) for k in columns}) for t in report.layers}
    return pandas.concat(tables, names=["layer", "sample"]).swaplevel().sort_index().reset_index()


def iter_results():
    torch.manual_seed(0)
    yield from iter_circuit_results()
    manual_baseline = "manual double backward"
    for widths, sample_count in ([20, 50, 50, 2], 32), ([500, 700, 300, 5], 200):
        problem = make_untrained_problem(widths, "gelu", sample_count)
        name = f"{'-'.join(map(str, widths))} GELU, {sample_count}"
        yield BenchmarkResult(
            f"record, input step, {name}",
            manual_baseline,
            *time_training_steps(problem, compute_recorded_loss, compute_manual_input_loss),
        )
    for sample_count, token_count, width in (4, 16, 32), (16, 48, 192):
        problem = make_transformer_problem(sample_count, token_count, width, 2)
        name = f"2 blocks of {width}, {sample_count} × {token_count} tokens"
        times = time_training_steps(
            problem, partial(compute_recorded_loss, at="body.0"), compute_manual_embedding_loss
        )
        yield BenchmarkResult(f"record at the embeddings, {name}", manual_baseline, *times)
    for widths, sample_count in (
        ([20, 50, 50, 2], 32),
        ([784, 512, 512, 10], 512),
        ([200, 400, 400, 200], 256),
    ):
        model, x, *_ = make_untrained_problem(widths, "tanh", sample_count)
        compute_dense_norms = torch.no_grad()(
            lambda x, jacobian_fn, model=model: torch.linalg.matrix_norm(
                vmap(jacobian_fn(model))(x), 2
            )
        )
        run_ineq, x_subset = partial(ineq.jacobian_norms, model, x), x[:64]
        assert_close(
            run_ineq()[:64], compute_dense_norms(x_subset, jacrev).double(), rtol=1e-4, atol=0
        )
        ineq_seconds, *baseline_seconds = time_interleaved(
            run_ineq,
            partial(compute_dense_norms, x_subset, jacrev),
            partial(compute_dense_norms, x_subset, jacfwd),
        )
        name = f"jacobian_norms, {'-'.join(map(str, widths))} tanh, {sample_count}"
        yield BenchmarkResult(
            name,
            "dense torch.func Jacobians",
            ineq_seconds,
            min(baseline_seconds) * sample_count / len(x_subset),
        )
    for sample_count in 32, 50_000:
        report = ineq.check(*make_untrained_problem([8, *[8] * 9, 2], "tanh", sample_count)[:2])
        times = time_interleaved(
            partial(report.to_frame, "layer"), partial(build_frame_manually, report)
        )
        yield BenchmarkResult(
            f"to_frame by layer, 10 layers, {sample_count:,}",
            "pandas.concat of one table per layer",
            *times,
        )
