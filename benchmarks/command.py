"""Time the command from start to exit, against a script that uses `torch.func`."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.timing import BenchmarkResult, time_interleaved
from ineq import MLP

ROOT = Path(__file__).parents[1]
CASES = (([4, 8, 8, 2], 16), ([784, 256, 256, 10], 512))

# The script splits the data, because the baseline materialises all per-sample Jacobians.
BASELINE_SCRIPT = """
import sys
import numpy as np
import torch
from torch import nn
from benchmarks.baselines import compute_bound_sides

state, data = torch.load(sys.argv[1]), np.load(sys.argv[2])
linears = [nn.Linear(*t.shape[::-1]) for t in state.values() if t.ndim == 2]
model = nn.Sequential(*[m for linear in linears for m in (linear, nn.ReLU())][:-1])
model.load_state_dict(state)
x, y = torch.from_numpy(data["x"]), torch.from_numpy(data["y"])
batches = zip(x.split(64), y.split(64))
sides = [compute_bound_sides(model, *batch, nn.functional.cross_entropy) for batch in batches]
print(all((lhs <= rhs).all() for lhs, rhs in sides))
"""


def _make_python_runner(*arguments: str | Path) -> Callable[[], object]:
    command = [sys.executable, *arguments]
    return lambda: subprocess.run(command, cwd=ROOT, check=True, capture_output=True)


def _compare_command(widths: list[int], sample_count: int, directory: Path) -> BenchmarkResult:
    torch.manual_seed(0)
    weights_path, data_path = directory / "model.pt", directory / "data.npz"
    torch.save(MLP(widths).state_dict(), weights_path)
    np.savez(
        data_path,
        x=torch.randn(sample_count, widths[0]).numpy(),
        y=torch.randint(widths[-1], (sample_count,)).numpy(),
    )
    options = ["--weights", weights_path, "--activation", "relu"]
    options += ["--data", data_path, "--f", "cross_entropy"]
    ineq_seconds, baseline_seconds = time_interleaved(
        _make_python_runner("-m", "ineq", "check", *options),
        _make_python_runner("-c", BASELINE_SCRIPT, weights_path, data_path),
    )
    architecture = "-".join(map(str, widths))
    workload = f"ineq check, start to exit: untrained {architecture}, {sample_count:,} samples"
    return BenchmarkResult(workload, "a torch.func script", ineq_seconds, baseline_seconds)


def iter_results() -> Iterator[BenchmarkResult]:
    ineq_seconds, baseline_seconds = time_interleaved(
        _make_python_runner("-m", "ineq", "check", "--help"),
        _make_python_runner("-c", "import torch"),
    )
    yield BenchmarkResult("ineq check --help", "import torch", ineq_seconds, baseline_seconds)
    with TemporaryDirectory() as directory:
        for widths, sample_count in CASES:
            yield _compare_command(widths, sample_count, Path(directory))
