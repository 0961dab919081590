"""Does SGD at learning rate η with a batch penalty of (η' - η)/4 match SGD at a larger η'?"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm.auto import tqdm

import ineq
from examples.claims.learning_rate import compute_training_loss, iter_models_at_losses
from examples.claims.sgd import iter_sgd_steps
from examples.common import (
    WIDTHS,
    DataSplits,
    compute_accuracy,
    format_difference,
    format_mean_std,
    load_small_mnist,
    print_table,
)

SMALL_LR, LARGE_LRS = 0.025, (0.1, 0.25, 0.5)
FLOW_TIME = 100  # Learning rate × steps. This is a whole number of epochs at every learning rate.
TARGET_LOSS = 0.01
METRIC_FORMATS = {
    "Training loss": ".4f",
    "‖∇θ loss‖²": ".2f",
    "‖∇θ logits‖²": ".0f",
    "Complexity": ".0f",
    "Test accuracy, %": ".1f",
}


class SgdConfig(NamedTuple):
    lr: float
    target_lr: float  # Equal to `lr` for plain SGD.

    @property
    def penalty_weight(self) -> float:
        return (self.target_lr - self.lr) / 4

    def __str__(self) -> str:
        return f"{self.lr}" + f" imitating {self.target_lr}" * (self.penalty_weight > 0)


Results = dict[SgdConfig, np.ndarray]  # Of shape [seeds, metrics].


def compute_metrics(model: nn.Module, data: DataSplits) -> list[float]:
    """Return the metrics of `METRIC_FORMATS`. Squared per-sample gradient norms are averaged."""
    loss_norms = ineq.gradient_norms(model, *data.train, f=F.cross_entropy, progress=False)
    logit_norms = ineq.gradient_norms(model, data.train.x, progress=False)
    norms_sq = (
        loss_norms.parameter_grad_sq,
        logit_norms.parameter_grad_sq,
        logit_norms.input_grad_sq,
    )
    means = [norm_sq.mean().item() for norm_sq in norms_sq if norm_sq is not None]
    return [compute_training_loss(model, data.train), *means, compute_accuracy(model, data.test)]


def init_model(seed: int) -> nn.Module:
    """Seed the global generator, so that all methods share initial weights and batch order."""
    torch.manual_seed(seed)
    return ineq.MLP(WIDTHS)


def train_to_flow_time(
    data: DataSplits, config: SgdConfig, seed: int, flow_time: float
) -> list[float]:
    model = init_model(seed)
    steps = iter_sgd_steps(model, data.train, config.lr, batch_penalty=config.penalty_weight)
    next(itertools.islice(steps, round(flow_time / config.lr), None))
    return compute_metrics(model, data)


def train_to_loss(
    data: DataSplits, config: SgdConfig, seed: int, target_loss: float
) -> list[float]:
    models = iter_models_at_losses(
        [target_loss], init_model(seed), data.train, config.lr, config.penalty_weight
    )
    model = next(models, None)
    return [math.nan] * len(METRIC_FORMATS) if model is None else compute_metrics(model, data)


def run_experiment(seeds: Sequence[int], quick: bool) -> Figure:
    data = load_small_mnist(quick)
    learning_rates, flow_time, target_loss = (
        (LARGE_LRS[-1:], 1, 2.28) if quick else (LARGE_LRS, FLOW_TIME, TARGET_LOSS)
    )
    configs = [
        SgdConfig(SMALL_LR, SMALL_LR),
        *(SgdConfig(r, large) for large in learning_rates for r in (large, SMALL_LR)),
    ]
    results: dict[str, Results] = {}
    for title, train_until, target in (
        ("rate × steps", train_to_flow_time, flow_time),
        ("training loss", train_to_loss, target_loss),
    ):
        label = f"At {title} = {target}"
        results[label] = {
            config: np.array([train_until(data, config, seed, target) for seed in seeds])
            for config in tqdm(configs, label, disable=None)
        }
        print(f"{label}. A nan marks a run that did not reach the target.\n")
        print_results(learning_rates, results[label])
    return plot_results([SMALL_LR, *learning_rates], results)


def print_results(learning_rates: Sequence[float], results: Results) -> None:
    format_specs, small = METRIC_FORMATS.values(), SgdConfig(SMALL_LR, SMALL_LR)
    rows = [
        [config, *map(format_mean_std, values.T, format_specs)]
        for config, values in results.items()
    ]
    for lr in learning_rates:
        large, imitation = SgdConfig(lr, lr), SgdConfig(SMALL_LR, lr)
        for first, second in (large, small), (imitation, small), (imitation, large):
            changes = zip((results[first] - results[second]).T, format_specs, strict=True)
            cells = [format_difference(*change) for change in changes]
            rows.append([f"{first} against {second}", *cells])
    print_table(["Learning rate", *METRIC_FORMATS], rows)


def plot_results(learning_rates: Sequence[float], results: dict[str, Results]) -> Figure:
    figure = Figure(figsize=(13, 6), layout="constrained")
    grid = figure.subplots(len(results), len(METRIC_FORMATS) - 1, sharex=True)
    curves = {
        "plain SGD at η'": [SgdConfig(lr, lr) for lr in learning_rates],
        f"SGD at {SMALL_LR} with the penalty that imitates η'": [
            SgdConfig(SMALL_LR, r) for r in learning_rates
        ],
    }
    for row, (label, by_config) in zip(grid, results.items(), strict=True):
        row[0].set_ylabel(label)
        for name, configs in curves.items():
            _, *metrics = np.array([by_config[config] for config in configs]).T
            for axes, values in zip(row, metrics, strict=True):
                (line,) = axes.plot(learning_rates, values.mean(0), label=name)
                axes.plot(learning_rates, values.T, ".", color=line.get_color())
    for top, bottom, title in zip(grid[0], grid[-1], list(METRIC_FORMATS)[1:], strict=True):
        top.set_title(title)
        bottom.set_xticks(learning_rates, map(str, learning_rates))
        bottom.set_xlabel("η'")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
