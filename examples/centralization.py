"""Train three small networks with SGD and Adam, with and without gradient centralisation."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm.auto import tqdm

import ineq.optim
from examples.common import (
    DataSplits,
    Split,
    classify_difference,
    compute_accuracy,
    format_mean_std,
    load_mnist,
    parse_arguments,
    print_table,
)

NETWORKS = ("plain", "BN", "BN + WS")
OPTIMIZERS = {"SGD": partial(torch.optim.SGD, momentum=0.9), "Adam": torch.optim.Adam}
LEARNING_RATES = {"SGD": (0.01, 0.03, 0.1, 0.3, 1.0), "Adam": (0.001, 0.003, 0.01, 0.03, 0.1)}
BATCH_SIZE = 50


@dataclass(frozen=True)
class Config:
    network: str
    optimizer: str
    lr: float


@dataclass(frozen=True)
class RunResult:
    """Per-epoch means of the loss and the gradient norm, and final accuracies in percent."""

    loss: list[float]
    grad_norm: list[float]  # Taken after the projection P, if centralisation is on.
    validation_accuracy: float
    test_accuracy: float


# Each value has the runs of all seeds: (baseline, centralised).
Results = dict[Config, tuple[list[RunResult], list[RunResult]]]


class StandardizedConv2d(nn.Conv2d):
    """Weight standardisation: each filter is normalised to mean 0 and variance 1."""

    def forward(self, x: Tensor) -> Tensor:
        weight = F.layer_norm(self.weight, self.weight.shape[1:])
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


def build_model(network: str) -> nn.Module:
    convolution = StandardizedConv2d if "WS" in network else nn.Conv2d
    has_norm = "BN" in network
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 28, 28))]
    for in_channels, out_channels in itertools.pairwise((1, 8, 16, 32)):
        layers.append(
            convolution(in_channels, out_channels, 3, stride=2, padding=1, bias=not has_norm)
        )
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU()] if has_norm else [nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def train_model(
    config: Config, is_centralized: bool, data: DataSplits, seed: int, epoch_count: int
) -> RunResult:
    torch.manual_seed(seed)
    model = build_model(config.network)
    optimizer = OPTIMIZERS[config.optimizer](model.parameters(), lr=config.lr)
    if is_centralized:
        ineq.optim.centralize(optimizer)
    x, y = data.train
    steps_per_epoch = math.ceil(len(x) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count * steps_per_epoch)
    history = []
    for _ in range(epoch_count):
        for indices in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x[indices]), y[indices])
            loss.backward()
            optimizer.step()
            scheduler.step()
            grad_norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
            history.append((loss.item(), grad_norm.item()))
    losses, grad_norms = np.reshape(history, (epoch_count, steps_per_epoch, 2)).mean(1).T.tolist()
    return RunResult(
        losses,
        grad_norms,
        compute_accuracy(model, data.validation),
        compute_accuracy(model, data.test),
    )


def tune_learning_rate(
    network: str,
    optimizer: str,
    learning_rates: Sequence[float],
    data: DataSplits,
    epoch_count: int,
) -> Config:
    """Select the learning rate by validation accuracy, without centralisation, on seed 0."""
    return max(
        (Config(network, optimizer, lr) for lr in learning_rates),
        key=lambda config: train_model(config, False, data, 0, epoch_count).validation_accuracy,
    )


def print_results(results: Results) -> None:
    metrics = {
        "Training loss, mean over all steps": (lambda run: np.mean(run.loss), ".3f"),
        "Training loss, last epoch": (lambda run: run.loss[-1], ".4f"),
        "Test accuracy, %": (lambda run: run.test_accuracy, ".2f"),
        "Gradient norm, mean over all steps": (lambda run: np.mean(run.grad_norm), ".3f"),
    }
    for title, (get_metric, format_spec) in metrics.items():
        rows = []
        for config, run_pair in results.items():
            baseline, with_gc = (np.array([get_metric(run) for run in runs]) for runs in run_pair)
            change = with_gc - baseline
            cells = [format_mean_std(values, format_spec) for values in (baseline, with_gc, change)]
            rows.append(
                [config.network, config.optimizer, config.lr, *cells, classify_difference(change)]
            )
        print(f"{title}\n")
        print_table(["Network", "Optimizer", "LR", "Without", "With", "Change", "Result"], rows)


def print_centralization_checks(data: DataSplits) -> None:
    for network in NETWORKS:
        torch.manual_seed(0)
        model = build_model(network)
        F.cross_entropy(model(data.train.x[:BATCH_SIZE]), data.train.y[:BATCH_SIZE]).backward()
        print(f"{network}, first batch\n{ineq.optim.check(model)}\n")


def plot_results(results: Results, path: Path) -> None:
    figure = Figure(figsize=(13, 7.2), layout="constrained")
    axes = figure.subplots(3, len(results), sharey="row")
    styles = (("without", "tab:gray"), ("with centralisation", "tab:orange"))
    for (loss_axis, norm_axis, accuracy_axis), (config, run_pair) in zip(
        axes.T, results.items(), strict=True
    ):
        for position, (runs, (label, color)) in enumerate(zip(run_pair, styles, strict=True)):
            for axis, field in ((loss_axis, "loss"), (norm_axis, "grad_norm")):
                curves = np.array([getattr(run, field) for run in runs])
                epoch_numbers = np.arange(1, curves.shape[1] + 1)
                axis.semilogy(epoch_numbers, np.median(curves, 0), color=color, label=label)
                axis.fill_between(
                    epoch_numbers, curves.min(0), curves.max(0), color=color, alpha=0.25
                )
                axis.set(xlabel="epoch", xticks=epoch_numbers[1::2])
            accuracy_axis.plot(
                [position] * len(runs), [r.test_accuracy for r in runs], "o", color=color
            )
        accuracies = [[run.test_accuracy for run in runs] for runs in run_pair]
        accuracy_axis.plot([0, 1], accuracies, color="0.75", linewidth=0.8, zorder=0)
        accuracy_axis.set(xticks=[0, 1], xticklabels=["without", "with"], xlim=(-0.4, 1.4))
        loss_axis.set_title(f"{config.network}, {config.optimizer}")
    labels = ("training loss", "gradient norm", "test accuracy (%)")
    for axis, label in zip(axes[:, 0], labels, strict=True):
        axis.set_ylabel(label)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle("Gradient centralisation on MNIST. Curves: median and range. Dots: seeds")
    figure.savefig(path, dpi=72)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv)
    seed_count, epoch_count = (2, 2) if arguments.quick else (10, 10)
    data = load_mnist()
    if arguments.quick:
        data = DataSplits(*(Split(x[:100], y[:100]) for x, y in data))
    print_centralization_checks(data)
    results: Results = {}
    for network, optimizer in tqdm(list(itertools.product(NETWORKS, OPTIMIZERS)), disable=None):
        learning_rates = LEARNING_RATES[optimizer][: 1 if arguments.quick else None]
        config = tune_learning_rate(network, optimizer, learning_rates, data, epoch_count)
        baseline, with_gc = (
            [
                train_model(config, is_centralized, data, seed, epoch_count)
                for seed in range(1, seed_count + 1)
            ]
            for is_centralized in (False, True)
        )
        results[config] = baseline, with_gc
    print_results(results)
    plot_results(results, arguments.output_directory / "centralization.png")


if __name__ == "__main__":
    main()
