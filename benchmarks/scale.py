"""Time and peak memory of `check` on large workloads, each measured in a new process."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import ineq
from benchmarks.checks import get_trained_mnist_model
from examples.common import print_table

WORKLOADS = {
    "784-512-512-512-10, trained, 6,000": (None, 6_000, False),
    "the same, 60,000": (None, 60_000, False),
    "the same, 60,000 from a DataLoader": (None, 60_000, True),
    "784-4096-4096-10, 512": ([784, 4096, 4096, 10], 512, False),
    "784, 100 layers of 128, 10, 512": ([784, *[128] * 100, 10], 512, False),
}


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_check(model, images, labels, sample_count, use_loader):
    indices = torch.arange(sample_count) % len(images)
    x, y = images[indices], labels[indices]
    data = (DataLoader(TensorDataset(x, y), 256),) if use_loader else (x, y)
    initial_peak, start = get_peak_megabytes(), time.perf_counter()
    assert ineq.check(model, *data, f=F.cross_entropy, progress=False).holds
    return f"{time.perf_counter() - start:.2f}", f"{get_peak_megabytes() - initial_peak:.0f}"


def main():
    mnist_model, images, labels = get_trained_mnist_model()
    results = []
    for name, (widths, sample_count, use_loader) in WORKLOADS.items():
        model = mnist_model if widths is None else ineq.MLP(widths, init="he")
        # Use a fork server, because a spawned child would inherit this process's peak memory.
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            future = pool.submit(measure_check, model, images, labels, sample_count, use_loader)
            results.append([name, *future.result()])
    print_table(["check", "Seconds", "MB beyond torch, model and data"], results)
