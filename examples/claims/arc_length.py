"""Does a ReLU network fitted to 10 points end with an arc length near that of their polyline?"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from tqdm.auto import tqdm

import ineq
from examples.claims.sgd import iter_sgd_steps
from examples.common import Split, format_mean_std, print_table

WIDTHS, POINT_COUNT, BATCH_SIZE = (1, 300, 300, 300, 1), 10, 5
MSE_TOLERANCE, MAX_STEPS, EVALUATION_INTERVAL = 1e-5, 20_000, 20
# The default initialisation is nearly flat. The wavy one tests whether SGD shortens a long curve.
INITIAL_SHAPES, LEARNING_RATES = ("flat", "wavy"), (0.01, 0.05)
SINE_PERIODS, PRETRAINING_STEPS = 6, 600
# Every data point lies on the grid, so that the polyline's length is exact on it.
GRID = torch.linspace(-1, 1, 200 * (POINT_COUNT - 1) + 1)[:, None]


class FitResult(NamedTuple):
    initial_curve: Tensor  # The network's output on `GRID`.
    final_curve: Tensor
    is_converged: bool


def compute_arc_length(x: Tensor, u: Tensor) -> float:
    """Return the length of the polyline through (x, u). On a fine grid, this is ∫ √(1 + u'²)."""
    return torch.hypot(x.double().diff(dim=0), u.double().diff(dim=0)).sum().item()


def sample_points(seed: int) -> Split:
    heights = 2 * torch.rand(POINT_COUNT, 1, generator=torch.Generator().manual_seed(seed)) - 1
    return Split(torch.linspace(-1, 1, POINT_COUNT)[:, None], heights)


def compute_natural_spline(points: Split) -> Tensor:
    """Evaluate the natural cubic spline through `points` on `GRID`, as a baseline."""
    x, y, grid = points.x.double(), points.y.double(), GRID.double()

    def evaluate_basis(query: Tensor) -> Tensor:
        return torch.cat([(query - x.T).abs() ** 3, query, torch.ones_like(query)], 1)

    boundary_conditions = F.pad(evaluate_basis(x)[:, -2:].T, (0, 2))
    system = torch.cat([evaluate_basis(x), boundary_conditions])
    return evaluate_basis(grid) @ torch.linalg.solve(system, F.pad(y, (0, 0, 0, 2)))


def pretrain_on_sine(model: ineq.MLP, step_count: int) -> None:
    with torch.no_grad():
        # Put every ReLU breakpoint of the first layer in [-1, 1].
        model[0].bias.uniform_(-1, 1).mul_(model[0].weight[:, 0])
    x = GRID[::30]
    optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)
    for _ in range(step_count):
        optimizer.zero_grad()
        F.mse_loss(model(x), torch.sin(SINE_PERIODS * torch.pi * x) / 2).backward()
        optimizer.step()


def fit_points(
    points: Split, initial_shape: str, lr: float, seed: int, max_steps: int
) -> FitResult:
    torch.manual_seed(seed)
    model = ineq.MLP(WIDTHS)
    if initial_shape == "wavy":
        pretrain_on_sine(model, min(PRETRAINING_STEPS, max_steps))

    def compute_mse() -> float:
        return F.mse_loss(model(points.x), points.y).item()

    initial_curve = model(GRID).detach()
    steps = iter_sgd_steps(model, points, lr, BATCH_SIZE, F.mse_loss)
    for _ in itertools.islice(steps, 0, max_steps + 1, EVALUATION_INTERVAL):
        if not MSE_TOLERANCE <= compute_mse() < math.inf:  # Converged or diverged.
            break
    return FitResult(initial_curve, model(GRID).detach(), compute_mse() < MSE_TOLERANCE)


def run_experiment(seeds: Sequence[int], quick: bool) -> Figure:
    datasets = {seed: sample_points(seed) for seed in seeds}
    max_steps = 2 * EVALUATION_INTERVAL if quick else MAX_STEPS
    fits = {
        f"{initial_shape}, rate {lr}": [
            fit_points(points, initial_shape, lr, seed, max_steps)
            for seed, points in datasets.items()
        ]
        for initial_shape, lr in tqdm(
            list(itertools.product(INITIAL_SHAPES, LEARNING_RATES)), disable=None
        )
    }
    print_results(list(datasets.values()), fits)
    return plot_results(list(datasets.values()), fits)


def format_relative_length(curves: Sequence[tuple[Tensor, Split]]) -> str:
    ratios = [
        compute_arc_length(GRID, curve) / compute_arc_length(*points) for curve, points in curves
    ]
    return format_mean_std(ratios, ".3f") if ratios else ""


def print_results(datasets: Sequence[Split], fits: dict[str, list[FitResult]]) -> None:
    rows = []
    for config, runs in fits.items():
        converged = [
            (r, points) for r, points in zip(runs, datasets, strict=True) if r.is_converged
        ]
        initial_length = format_relative_length(
            [(r.initial_curve, points) for r, points in converged]
        )
        final_length = format_relative_length([(r.final_curve, points) for r, points in converged])
        rows.append([config, f"{len(converged)} of {len(runs)}", initial_length, final_length])
    spline = format_relative_length(
        [(compute_natural_spline(points), points) for points in datasets]
    )
    print("Arc length relative to the polyline's, for the runs that converged\n")
    print_table(
        ["Initialisation", "Converged", "Before", "After"],
        [*rows, ["natural cubic spline", "", "", spline]],
    )


def plot_results(datasets: Sequence[Split], fits: dict[str, list[FitResult]]) -> Figure:
    figure = Figure(figsize=(13, 8), layout="constrained")
    grid = figure.subplots(len(fits), len(datasets), sharex=True, sharey=True)
    for row, (config, runs) in zip(grid, fits.items(), strict=True):
        for axes, points, (initial_curve, final_curve, is_converged) in zip(
            row, datasets, runs, strict=True
        ):
            axes.plot(GRID, initial_curve, color="0.8", label="before")
            axes.plot(*points, "o--", color="0.2", markersize=4, linewidth=1, label="polyline")
            axes.plot(GRID, final_curve, color="tab:orange", label="after")
            if not is_converged:
                axes.text(0, 1.3, "not fitted", color="tab:red", ha="center")
        row[0].set(ylabel=config, ylim=(-1.6, 1.6))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle("A 3×300 ReLU network fitted to 10 points. Each column is a seed")
    return figure
