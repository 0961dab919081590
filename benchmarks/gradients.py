"""Time `gradient_norms` against BackPACK, Opacus and `vmap(grad)`."""

import copy
import warnings
from functools import partial

import torch
from backpack import backpack, extend
from backpack.extensions import BatchL2Grad
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import nn

import ineq
from benchmarks import baselines
from benchmarks.checks import make_untrained_problem
from benchmarks.timing import (
    IS_GPU,
    BenchmarkResult,
    assert_close,
    time_interleaved,
)

PROBLEMS = {
    "784-512-512-512-10, 256": (([784, 512, 512, 512, 10], "relu", 256), {}),
    "the same with LayerNorm": (([784, 512, 512, 512, 10], "relu", 256), {"norm": "layer"}),
    "the same in float64": (([784, 512, 512, 512, 10], "relu", 256, torch.float64), {}),
    "300-200-400-100-7 tanh, 700": (([300, 200, 400, 100, 7], "tanh", 700), {}),
    "20-50-50-2, 32": (([20, 50, 50, 2], "relu", 32), {}),
}
if IS_GPU:  # The others are too small to occupy one.
    PROBLEMS["1024-4096-4096-10, 8,192"] = ([1024, 4096, 4096, 10], "relu", 8192), {}


def make_backpack_baseline(model, x, y):
    model, loss_fn = extend(copy.deepcopy(model)), extend(nn.CrossEntropyLoss(reduction="sum"))

    def compute_norms_sq():
        model.zero_grad()
        with backpack(BatchL2Grad()):
            loss_fn(model(x), y).backward()
        return sum(p.batch_l2 for p in model.parameters())

    return compute_norms_sq


def make_opacus_baseline(model, x, y):
    model = GradSampleModuleFastGradientClipping(copy.deepcopy(model), loss_reduction="sum")

    def compute_norms_sq():
        model.zero_grad()
        nn.functional.cross_entropy(model(x), y, reduction="sum").backward()
        return model.get_norm_sample().square()

    return compute_norms_sq


def iter_results():
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    for name, (arguments, options) in PROBLEMS.items():
        model, x, y, f = make_untrained_problem(*arguments, **options)
        run_ineq = partial(ineq.gradient_norms, model, x, y, f=f)
        baseline_fns = {"Opacus ghost norms": make_opacus_baseline(model, x, y)}
        if "norm" not in options:  # BackPACK does not support LayerNorm.
            baseline_fns["BackPACK BatchL2Grad"] = make_backpack_baseline(model, x, y)
        if len(x) <= 32:
            baseline_fns["vmap(grad)"] = lambda problem=(model, x, y, f): (
                baselines.compute_gradient_norms_sq(*problem)[1]
            )
        for run_baseline in baseline_fns.values():
            assert_close(run_ineq().parameter_grad_sq, run_baseline().double(), rtol=1e-4, atol=0)
        ineq_seconds, *baseline_seconds = time_interleaved(run_ineq, *baseline_fns.values())
        best_seconds, baseline_name = min(zip(baseline_seconds, baseline_fns, strict=True))
        yield BenchmarkResult(f"gradient_norms, {name}", baseline_name, ineq_seconds, best_seconds)
