"""Time `check` against a `torch.func` implementation and against SciPy's `svds`."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jacfwd, jacrev

import ineq
from benchmarks import baselines
from benchmarks.timing import (
    IS_GPU,
    BenchmarkResult,
    assert_close,
    move_problem,
    time_interleaved,
)
from examples.common import load_mnist
from examples.constants import train_model


@cache
def get_trained_mnist_model():
    torch.manual_seed(0)
    data = load_mnist(validation=0)
    return train_model(ineq.MLP([784, 512, 512, 512, 10]), data.train, epoch_count=10), *data.test


def make_mnist_problem(sample_count):
    model, x, y = get_trained_mnist_model()
    return move_problem(model, x[:sample_count], y[:sample_count], F.cross_entropy)


def make_untrained_problem(widths, activation, sample_count, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = ineq.MLP(widths, activation, **options).to(dtype)
    x = (
        get_trained_mnist_model()[1][:sample_count].to(dtype)
        if widths[0] == 784
        else torch.randn(sample_count, widths[0], dtype=dtype)
    )
    if widths[-1] == 1:
        return move_problem(model, x, torch.randn(sample_count, 1, dtype=dtype), F.mse_loss)
    return move_problem(model, x, torch.randint(widths[-1], (sample_count,)), F.cross_entropy)


def make_problem_with_input_activation(activation, widths, sample_count):
    model, *other_arguments = make_untrained_problem(widths, "relu", sample_count)
    return nn.Sequential(activation, *model), *other_arguments


# Each value is (problem factory, batch size of the `torch.func` baseline).
MAIN_PROBLEMS = {
    "784-512-512-512-10 ReLU, trained, 512": (partial(make_mnist_problem, 512), 8),
    "784-512-512-512-10 tanh, untrained, 512": (
        partial(make_untrained_problem, [784, 512, 512, 512, 10], "tanh", 512),
        8,
    ),
    "64, twelve GELU layers of 128, 10, 512": (
        partial(make_untrained_problem, [64, *[128] * 12, 10], "gelu", 512),
        32,
    ),
    "3-64-64-64-64-1 tanh, 8,192": (
        partial(make_untrained_problem, [3, 64, 64, 64, 64, 1], "tanh", 8192),
        512,
    ),
}
_make_irregular_problem = partial(make_untrained_problem, [300, 200, 400, 100, 7], "silu", 700)
_make_orthogonal_problem = partial(make_untrained_problem, sample_count=128, init="orthogonal")
OTHER_PROBLEMS = {
    "4-8-8-1 tanh, 4": (partial(make_untrained_problem, [4, 8, 8, 1], "tanh", 4), 4),
    "784-512-512-512-10 ReLU, trained, 8": (partial(make_mnist_problem, 8), 8),
    "300-200-400-100-7 SiLU, 700": (_make_irregular_problem, 16),
    "the same in float64": (partial(_make_irregular_problem, torch.float64), 16),
    "the same with LayerNorm": (partial(_make_irregular_problem, norm="layer"), 16),
    "100, four residual layers of 256, 10, 700": (
        partial(make_untrained_problem, [100, *[256] * 5, 10], "relu", 700, residual=True),
        16,
    ),
    "20-50-50-2 ReLU, 3,000": (partial(make_untrained_problem, [20, 50, 50, 2], "relu", 3000), 512),
    "256-256-256-10 ReLU, orthogonal, 128": (
        partial(_make_orthogonal_problem, [256, 256, 256, 10], "relu"),
        16,
    ),
    "376-256-256-17 tanh, orthogonal, 128": (
        partial(_make_orthogonal_problem, [376, 256, 256, 17], "tanh"),
        16,
    ),
}


def compare_with_torch_func(name, problem, chunk_size, constant="published"):
    """Time one problem. The weight norms are timed separately and counted once, as in ineq."""
    model, x, y, f = problem
    chunk_size = min(8 * chunk_size, len(x)) if IS_GPU else chunk_size
    chunk_problem, sample_count = (model, x[:chunk_size], y[:chunk_size], f), len(x)
    run_ineq = partial(ineq.check, model, x, y, f=f, constant=constant)
    W_norms = baselines.compute_weight_norms(model)
    baseline_fns = [
        partial(
            baselines.compute_bound_sides,
            *chunk_problem,
            jacobian_fn,
            W_norms,
            layerwise=constant == "layerwise",
        )
        for jacobian_fn in (jacfwd, jacrev)
    ]
    assert_close(run_ineq().lhs[:chunk_size], baseline_fns[0]()[0].double(), rtol=1e-3, atol=1e-4)
    ineq_seconds, weight_norm_seconds, *jacobian_mode_seconds = time_interleaved(
        run_ineq, partial(baselines.compute_weight_norms, model), *baseline_fns, total_seconds=3
    )
    return BenchmarkResult(
        f"check, {name}",
        "torch.func",
        ineq_seconds,
        weight_norm_seconds + min(jacobian_mode_seconds) * sample_count / chunk_size,
    )


def compare_with_svds(name, problem):
    model, x, y, f = problem
    W_norms, sample_count = baselines.compute_weight_norms(model), len(x)
    run_ineq = partial(ineq.check, model, x, y, f=f)
    run_baseline = partial(
        baselines.compute_bound_sides_with_svds, model, x[:32], y[:32], f, W_norms
    )
    assert_close(run_ineq().lhs[:32], run_baseline()[0].double(), rtol=1e-3, atol=1e-4)
    ineq_seconds, weight_norm_seconds, baseline_seconds = time_interleaved(
        run_ineq, partial(baselines.compute_weight_norms, model), run_baseline
    )
    return BenchmarkResult(
        f"check, {name}",
        "SciPy svds",
        ineq_seconds,
        weight_norm_seconds + baseline_seconds * sample_count / 32,
    )


def iter_results():
    for name, (make_problem, chunk_size) in (MAIN_PROBLEMS | OTHER_PROBLEMS).items():
        yield compare_with_torch_func(name, make_problem(), chunk_size)
    for name, (make_problem, _) in () if IS_GPU else MAIN_PROBLEMS.items():
        yield compare_with_svds(name, make_problem())
    yield compare_with_torch_func(
        "layerwise, trained, 512", make_mnist_problem(512), 8, "layerwise"
    )
    model, x, y, f = make_mnist_problem(512)
    optimal_seconds, published_seconds, baseline_seconds = time_interleaved(
        partial(ineq.check, model, x, y, f=f, constant="optimal"),
        partial(ineq.check, model, x, y, f=f),
        partial(baselines.compute_optimal_constant, model, x[:8]),
    )
    yield BenchmarkResult(
        "check, optimal, trained, 512", "torch.func", optimal_seconds, baseline_seconds * 64
    )
    yield BenchmarkResult(
        "check, optimal, trained, 512",
        "ineq's published constant",
        optimal_seconds,
        published_seconds,
    )
    problems = (
        make_problem_with_input_activation(activation, [600, 256, 256, 10], 256)
        for activation in (nn.Tanh(), nn.ReLU())
    )
    times = time_interleaved(
        *(partial(ineq.check, model, x, y, f=f) for model, x, y, f in problems)
    )
    yield BenchmarkResult(
        "check, a tanh before 600-256-256-10, 256", "the same with a ReLU there", *times
    )
