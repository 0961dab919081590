"""Are the factors of C nearly constant in training, making the two penalties equivalent?"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import Tensor, nn
from tqdm.auto import tqdm

import ineq
from examples.claims.sgd import INITS, iter_sgd_steps
from examples.common import (
    WIDTHS,
    DataSplits,
    Split,
    compute_accuracy,
    format_mean_std,
    load_small_mnist,
    print_table,
)

LEARNING_RATE, PROBE_SAMPLE_COUNT = 0.1, 250
CHECKPOINTS = (0, 10, 20, 50, 100, 200, 500, 1000, 2000)
FACTORS = {"weight_norm": "‖W‖₂", "input_norm": "‖h‖", "jacobian_norm": "‖J‖₂"}


class RunResult(NamedTuple):
    curves: dict[str, list[float]]  # Each metric at each checkpoint.
    test_accuracy: float


def compute_penalty_gradient(model: nn.Module, probe: Split, kind: str) -> Tensor:
    value = ineq.penalty(model, *probe, f=F.cross_entropy, kind=kind)
    gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).double()


def compute_metrics(model: nn.Module, probe: Split) -> dict[str, float]:
    report = ineq.check(model, *probe, f=F.cross_entropy, progress=False)
    factors = {
        f"{symbol}, layer {layer_number}": torch.as_tensor(getattr(layer, field)).mean().item()
        for field, symbol in FACTORS.items()
        for layer_number, layer in enumerate(report.layers, 1)
        if layer_number > 1 or field == "weight_norm"  # The first layer's h is x, and its J is I.
    }
    # Equivalent penalties would have a constant ratio and parallel parameter gradients.
    penalty_gradients = [
        compute_penalty_gradient(model, probe, kind) for kind in ("parameter", "input")
    ]
    return {
        **factors,
        "C": report.constant.mean().item(),
        "parameter / input penalty": (report.rhs.mean() / report.input_grad_sq.mean()).item(),
        "cosine of their gradients": F.cosine_similarity(
            *penalty_gradients, dim=0, eps=1e-30
        ).item(),
    }


def train_and_measure(
    data: DataSplits, init: str | None, seed: int, checkpoints: Sequence[int]
) -> RunResult:
    torch.manual_seed(seed)
    model = ineq.MLP(WIDTHS, init=init)
    probe = Split(*(tensor[:PROBE_SAMPLE_COUNT] for tensor in data.train))
    steps = itertools.islice(iter_sgd_steps(model, data.train, LEARNING_RATE), checkpoints[-1] + 1)
    rows = [compute_metrics(model, probe) for step in steps if step in checkpoints]
    return RunResult(
        {name: [row[name] for row in rows] for name in rows[0]}, compute_accuracy(model, data.test)
    )


def run_experiment(seeds: Sequence[int], quick: bool) -> Figure:
    data, checkpoints = load_small_mnist(quick), CHECKPOINTS[:2] if quick else CHECKPOINTS
    curves = {}  # Keyed by initialisation and metric, of shape [seeds, checkpoints].
    for label, init in INITS.items():
        runs = [
            train_and_measure(data, init, seed, checkpoints)
            for seed in tqdm(seeds, label, disable=None)
        ]
        curves[label] = {name: np.array([r.curves[name] for r in runs]) for name in runs[0].curves}
        print(
            f"{label}: test accuracy {format_mean_std((r.test_accuracy for r in runs), '.1f')}%\n"
        )
        print_table(
            ["Quantity", "At the start", "At the end", "Largest / smallest"],
            [format_summary_row(name, values) for name, values in curves[label].items()],
        )
    return plot_results(checkpoints, curves)


def format_summary_row(name: str, values: np.ndarray) -> list[str]:
    endpoint_cells = [format_mean_std(values[:, index], ".2f") for index in (0, -1)]
    range_cell = "" if "cosine" in name else format_mean_std(values.max(1) / values.min(1), ".1f")
    return [name, *endpoint_cells, range_cell]


def plot_results(checkpoints: Sequence[int], curves: dict[str, dict[str, np.ndarray]]) -> Figure:
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    grid = figure.subplots(len(curves), 3, sharex=True, sharey="col")
    for (factors, ratios, cosine), (label, metrics) in zip(grid, curves.items(), strict=True):
        for name, values in metrics.items():
            axes = cosine if "cosine" in name else factors if "layer" in name else ratios
            plotted_values = values / values[:, :1] if axes is factors else values
            (line,) = axes.plot(checkpoints, plotted_values.mean(0), ".-", label=name)
            band = plotted_values.min(0), plotted_values.max(0)
            axes.fill_between(checkpoints, *band, color=line.get_color(), alpha=0.2)
        factors.set(yscale="log", ylabel=f"{label}: relative to the start")
        ratios.set_yscale("log")
        cosine.set_ylim(top=1)
        for axes in (factors, ratios):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
    titles = ("Factors of C", "Equivalence in value", "Equivalence in direction")
    for top, bottom, title in zip(grid[0], grid[-1], titles, strict=True):
        top.set_title(title)
        top.legend()
        bottom.set_xscale("symlog", linthresh=checkpoints[1], linscale=0.3)
        bottom.set(xlabel="step", xlim=(0, checkpoints[-1]))
    return figure
