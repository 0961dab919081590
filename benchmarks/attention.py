"""Time and peak memory of a penalty step on long sequences, beside one with math attention.

The environment variable `INEQ_BENCH_DEVICE` selects the device, by default the CPU.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ineq
from benchmarks.scale import get_peak_megabytes
from benchmarks.sequences import PooledClassifier, TransformerBlock, compute_looped_parameter_loss
from benchmarks.timing import time_interleaved
from examples.common import print_table

DEVICE = torch.device(os.environ.get("INEQ_BENCH_DEVICE", "cpu"))
WIDTH = 128
SHAPES = (16, 64), (1, 1500), (1, 3000)  # Samples and tokens.
MAX_INTERLEAVED_TOKEN_COUNT = 64


def compute_input_loss(model, x, y, f):
    x = x.detach().requires_grad_()
    loss = f(model(x), y)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + 0.1 * len(x) * gradient.square().sum()


def make_step(kind, shape, use_ineq):
    torch.manual_seed(0)
    body = nn.Sequential(TransformerBlock(WIDTH), TransformerBlock(WIDTH))
    model = PooledClassifier(body, WIDTH).to(DEVICE)
    x, y = torch.randn(*shape, WIDTH, device=DEVICE), torch.randint(10, shape[:1], device=DEVICE)
    if use_ineq:
        compute_loss = partial(ineq.Regularized(model, F.cross_entropy, **{kind: 0.1}), x, y)
    else:
        by_hand = compute_input_loss if kind == "input" else compute_looped_parameter_loss
        compute_loss = sdpa_kernel(SDPBackend.MATH)(partial(by_hand, model, x, y, F.cross_entropy))

    def run_step():
        model.zero_grad()
        compute_loss().backward()
        torch.get_device_module(DEVICE).synchronize()

    return run_step


def get_device_peak_megabytes():
    is_cpu = DEVICE.type == "cpu"
    return get_peak_megabytes() if is_cpu else torch.cuda.max_memory_allocated(DEVICE) / 2**20


def measure_step(kind, shape, use_ineq):
    """Return the seconds of a step, and the megabytes that it adds to the peak of this process."""
    make_step(kind, (2, 2), use_ineq)()  # Lazy imports and libraries are not part of a step.
    run_step, initial_peak = make_step(kind, shape, use_ineq), get_device_peak_megabytes()
    if use_ineq or DEVICE.type != "cpu":  # The first step runs guards, and loads a GPU's kernels.
        run_step()
    start = time.perf_counter()
    run_step()
    return time.perf_counter() - start, get_device_peak_megabytes() - initial_peak


def iter_rows():
    context = get_context("forkserver")  # A spawned child would inherit this process's peak.
    context.set_forkserver_preload(["benchmarks.attention"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for kind in "input", "parameter":
            for shape in SHAPES:
                results = pool.map(partial(measure_step, kind, shape), (True, False))
                seconds, megabytes = zip(*results, strict=True)
                if shape[1] <= MAX_INTERLEAVED_TOKEN_COUNT:  # One short step is too noisy.
                    seconds = time_interleaved(*(make_step(kind, shape, u) for u in (True, False)))
                yield [
                    f"{kind} step, {shape[0]} × {shape[1]:,} tokens",
                    *(f"{1000 * value:,.1f}" for value in seconds),
                    f"{seconds[1] / seconds[0]:.2f}×",
                    *(f"{value:,.0f}" for value in megabytes),
                ]


def main():
    workload = f"2 transformer blocks of width {WIDTH}, {DEVICE}"
    header = [workload, "ineq, ms", "By hand, ms", "Speed-up", "ineq, MB", "By hand, MB"]
    print_table(header, iter_rows())
