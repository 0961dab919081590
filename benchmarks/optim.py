"""Time the overhead of centralisation per step, against pytorch_optimizer's function."""

from collections.abc import Iterator

import torch
from pytorch_optimizer import centralize_gradient
from torch import nn

from benchmarks.timing import BenchmarkResult, time_interleaved
from ineq.optim import centralize

Shape = tuple[int, ...]


def _make_linear_shapes(*widths: int) -> list[Shape]:
    return list(zip(widths[1:], widths, strict=False))


def _make_conv_shapes(*channels: int) -> list[Shape]:
    return [(*shape, 3, 3) for shape in _make_linear_shapes(*channels)]


WEIGHT_SHAPES = {
    "MLP, 8 layers of width 64": _make_linear_shapes(*[64] * 9),
    "MLP 784-256-256-10": _make_linear_shapes(784, 256, 256, 10),
    "19 convolutions, 0.27M weights": _make_conv_shapes(3, *[16] * 7, *[32] * 6, *[64] * 6),
    "17 convolutions, 11M weights": _make_conv_shapes(
        3, *[64] * 5, *[128] * 4, *[256] * 4, *[512] * 4
    ),
    "MLP, 6 blocks 768-3072-768": _make_linear_shapes(768, *[3072, 768] * 6),
}


class NoOpOptimizer(torch.optim.Optimizer):
    """An optimizer that runs hooks but no update, whose timing noise would hide the overhead."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def _compare_overhead(
    name: str, weight_shapes: list[Shape], weight_decay: float = 0.0
) -> BenchmarkResult:
    generator = torch.Generator().manual_seed(0)
    shapes = [shape for weight in weight_shapes for shape in (weight, weight[:1])]  # With biases.
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator)
    plain_optimizer = NoOpOptimizer(parameters, {})
    centralized_optimizer = centralize(
        NoOpOptimizer(parameters, {"weight_decay": weight_decay}), decay="coupled"
    )

    def run_baseline_step() -> None:
        for parameter in parameters:
            centralize_gradient(parameter.grad)
        plain_optimizer.step()

    # A pass over large gradients evicts torch's code from the CPU cache. An uncentralised step
    # before each timed call gives all three the same cache state.
    _, plain_seconds, ineq_seconds, _, baseline_seconds = time_interleaved(
        plain_optimizer.step,
        plain_optimizer.step,
        centralized_optimizer.step,
        plain_optimizer.step,
        run_baseline_step,
    )
    return BenchmarkResult(
        f"Time added by centralisation: {name}",
        "pytorch_optimizer's centralize_gradient in a loop",
        ineq_seconds - plain_seconds,
        baseline_seconds - plain_seconds,
    )


def iter_results() -> Iterator[BenchmarkResult]:
    for name, weight_shapes in WEIGHT_SHAPES.items():
        yield _compare_overhead(name, weight_shapes)
    name = "17 convolutions, 11M weights"
    yield _compare_overhead(f"{name}, coupled decay", WEIGHT_SHAPES[name], weight_decay=5e-4)
