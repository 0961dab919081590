"""Does a larger learning rate end at a lower Dirichlet energy, at equal training loss?"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm.auto import tqdm

import ineq
from examples.claims.sgd import INITS, iter_sgd_steps
from examples.common import (
    WIDTHS,
    DataSplits,
    Split,
    compute_accuracy,
    compute_geometric_complexity,
    format_difference,
    format_mean_std,
    load_small_mnist,
    print_table,
)

LEARNING_RATES = (0.03, 0.06, 0.125, 0.25, 0.5)
TARGET_LOSSES = (0.1, 0.01)
MAX_STEPS, BISECTION_STEPS = 30_000, 20


class Checkpoint(NamedTuple):
    """The metrics of a run when its training loss first reaches a target. NaN if it never does."""

    energy: float = math.nan
    test_accuracy: float = math.nan


@torch.no_grad()
def compute_training_loss(model: nn.Module, split: Split) -> float:
    return F.cross_entropy(model(split.x), split.y).item()


@torch.no_grad()
def shorten_last_step(model: nn.Module, split: Split, lr: float, target_loss: float) -> nn.Module:
    """Return a copy of `model`, with the last step shortened by bisection to hit `target_loss`.

    A large step overshoots the target further than a small one, which would bias the comparison.
    """
    shortened, low, high = copy.deepcopy(model), 0.0, 1.0
    for _ in range(BISECTION_STEPS):
        midpoint = (low + high) / 2
        for weight, source in zip(shortened.parameters(), model.parameters(), strict=True):
            weight.copy_(source + midpoint * lr * source.grad)
        if compute_training_loss(shortened, split) < target_loss:
            low = midpoint
        else:
            high = midpoint
    return shortened


def iter_models_at_losses(
    target_losses: Sequence[float],
    model: nn.Module,
    split: Split,
    lr: float,
    batch_penalty: float = 0.0,
) -> Iterator[nn.Module]:
    """Train `model`, and yield a copy at each of the decreasing `target_losses` that it reaches."""
    pending_losses = list(target_losses)
    steps = iter_sgd_steps(model, split, lr, batch_penalty=batch_penalty)
    for _ in itertools.islice(steps, MAX_STEPS):
        loss = compute_training_loss(model, split)
        while pending_losses and loss <= pending_losses[0]:
            yield shorten_last_step(model, split, lr, pending_losses.pop(0))
        if not pending_losses or math.isnan(loss):
            return


def measure_at_losses(
    data: DataSplits, init: str | None, lr: float, seed: int, target_losses: Sequence[float]
) -> list[Checkpoint]:
    torch.manual_seed(seed)
    checkpoints = [
        Checkpoint(
            compute_geometric_complexity(model, data.train.x) / 2,
            compute_accuracy(model, data.test),
        )
        for model in iter_models_at_losses(
            target_losses, ineq.MLP(WIDTHS, init=init), data.train, lr
        )
    ]
    return checkpoints + [Checkpoint()] * (len(target_losses) - len(checkpoints))


def run_experiment(seeds: Sequence[int], quick: bool) -> Figure:
    data = load_small_mnist(quick)
    learning_rates, target_losses = (
        (LEARNING_RATES[-2:], (1.5, 1.0)) if quick else (LEARNING_RATES, TARGET_LOSSES)
    )
    energies = {}  # Keyed by initialisation, of shape [losses, learning rates, seeds].
    for label, init in INITS.items():
        runs = tqdm(list(itertools.product(learning_rates, seeds)), label, disable=None)
        results = np.array(
            [measure_at_losses(data, init, lr, seed, target_losses) for lr, seed in runs]
        )
        energies[label], accuracies = results.T.reshape(
            2, len(target_losses), len(learning_rates), -1
        )
        print(f"{label}. A nan marks a run that did not reach the loss.\n")
        print_results(learning_rates, target_losses, energies[label], accuracies[-1])
    return plot_results(learning_rates, target_losses, energies)


def print_results(
    learning_rates: Sequence[float],
    target_losses: Sequence[float],
    energies: np.ndarray,
    accuracies: np.ndarray,
) -> None:
    columns = [(values, ".0f") for values in energies] + [(accuracies, ".1f")]
    rows = [
        [
            f"{lr:g}",
            *(format_mean_std(values[index], format_spec) for values, format_spec in columns),
        ]
        for index, lr in enumerate(learning_rates)
    ]
    changes = [(values[-1] - values[0], format_spec) for values, format_spec in columns]
    change_cells = [format_difference(*change) for change in changes]
    print_table(
        [
            "Learning rate",
            *(f"Energy at loss {loss}" for loss in target_losses),
            f"Accuracy at {target_losses[-1]}, %",
        ],
        [*rows, [f"{learning_rates[-1]} against {learning_rates[0]}", *change_cells]],
    )


def plot_results(
    learning_rates: Sequence[float], target_losses: Sequence[float], energies: dict[str, np.ndarray]
) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    row = figure.subplots(1, len(energies), sharey=True)
    for axes, (label, by_loss) in zip(row, energies.items(), strict=True):
        for loss, values in zip(target_losses, by_loss, strict=True):
            (line,) = axes.semilogx(learning_rates, values.mean(1), label=f"training loss {loss}")
            axes.plot(learning_rates, values, ".", color=line.get_color())
        axes.set_xticks(learning_rates, map(str, learning_rates))
        axes.minorticks_off()
        axes.set(title=f"{label} initialisation", xlabel="learning rate")
    row[0].set(ylabel="Dirichlet energy", ylim=(0, None))
    row[0].legend()
    return figure
