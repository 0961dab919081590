"""The device of the benchmarks, interleaved timing, and the result of one comparison."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

DEVICE = torch.device(os.environ.get("INEQ_BENCH_DEVICE", "cpu"))
IS_GPU = DEVICE.type != "cpu"
MIN_ROUNDS = 3

assert_close = partial(torch.testing.assert_close, check_device=False)  # Reports are on the CPU.


class Duration(float):
    """Seconds. On a GPU it also has the peak memory of the call, beyond what was allocated."""

    peak_megabytes: float | None = None


@dataclass(frozen=True)
class BenchmarkResult:
    workload: str
    baseline: str
    ineq_seconds: float
    baseline_seconds: float

    @property
    def speedup(self) -> float:
        """Return the baseline's time divided by ineq's. Above 1, ineq is faster."""
        return self.baseline_seconds / self.ineq_seconds


def move_problem(model, x, y, f):
    return model.to(DEVICE), x.to(DEVICE), y.to(DEVICE), f


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if IS_GPU:
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def measure_gpu_peak(function: Callable[[], object]) -> float:
    torch.accelerator.reset_peak_memory_stats()
    allocated = torch.accelerator.memory_allocated()
    time_call(function)
    return (torch.accelerator.max_memory_allocated() - allocated) / 2**20


def time_interleaved(
    *functions: Callable[[], object], total_seconds: float = 2.0
) -> list[Duration]:
    """Return the median time of each function, after warm-up calls.

    The calls are interleaved for about `total_seconds`, so that a change in machine load affects
    all functions equally.
    """
    for function in functions:
        time_call(function)
    times: list[list[float]] = [[] for _ in functions]
    deadline = time.perf_counter() + total_seconds
    while len(times[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for function, samples in zip(functions, times, strict=True):
            samples.append(time_call(function))
    durations = [Duration(statistics.median(samples)) for samples in times]
    for function, duration in zip(functions if IS_GPU else (), durations, strict=False):
        duration.peak_megabytes = measure_gpu_peak(function)
    return durations
