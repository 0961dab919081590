"""Print the benchmark tables: all of them, or only those of the named benchmarks."""

import argparse
import platform
from importlib import import_module

import torch

from benchmarks.timing import DEVICE, IS_GPU
from examples.common import print_table

# These modules define `iter_results`. The others print their own table from `main`.
TIMING_BENCHMARKS = ("checks", "gradients", "penalties", "sequences", "interfaces")
TIMING_BENCHMARKS += ("adversarial", "command", "strategies", "batchnorm_landscape", "optim")
STANDALONE_BENCHMARKS = ("attention", "scale", "memory", "accuracy")
GPU_BENCHMARKS = ("checks", "gradients", "penalties", "sequences", "interfaces")
GPU_BENCHMARKS += ("adversarial", "attention")


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def format_row(result):
    times = format_duration(result.ineq_seconds), format_duration(result.baseline_seconds)
    speedup = f"{result.speedup:.0f}×" if result.speedup >= 10 else f"{result.speedup:.2f}×"
    durations = (result.ineq_seconds, result.baseline_seconds) * IS_GPU
    peaks = (getattr(duration, "peak_megabytes", None) for duration in durations)
    megabytes = ("extrapolated" if peak is None else f"{peak:,.0f}" for peak in peaks)
    return result.workload, result.baseline, *times, speedup, *megabytes


def describe_machine():
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    processor = f"{torch.cuda.get_device_name(DEVICE)} and {cpu}" if IS_GPU else cpu
    return f"{processor}, torch {torch.__version__}, Python {platform.python_version()}"


def main():
    choices = GPU_BENCHMARKS if IS_GPU else TIMING_BENCHMARKS + STANDALONE_BENCHMARKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=choices)
    names = parser.parse_args().names or choices
    print(describe_machine())
    for name in names:
        module = import_module(f"benchmarks.{name}")
        if name in STANDALONE_BENCHMARKS:
            module.main()
        else:
            header = ["Workload", "Baseline", "ineq", "Baseline time", "Speed-up"]
            header += ["ineq, peak MB", "Baseline, peak MB"] * IS_GPU
            print_table(header, map(format_row, module.iter_results()))


if __name__ == "__main__":
    main()
