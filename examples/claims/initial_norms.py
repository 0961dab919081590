"""Are the weights' spectral norms near 0 at initialisation, or about 1 and more?"""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm.auto import tqdm

import ineq
from examples.common import format_mean_std, print_table

INITS = (None, "he", "xavier", "lecun", "orthogonal")
LINE_STYLES = ("o-", "o-", "s-", "x--", "o-")  # Xavier and LeCun coincide on a square matrix.
WIDTHS = (16, 64, 256, 1024)
LAYER_NAMES = ("first", "middle", "last")


def compute_weight_norms(init: str | None, width: int, seed: int) -> list[float | None]:
    torch.manual_seed(seed)
    model = ineq.MLP([784, width, width, 10], init=init)
    # The norms of the weights do not depend on the sample.
    return [layer.weight_norm for layer in ineq.check(model, torch.ones(1, 784)).layers]


def run_experiment(seeds: Sequence[int], quick: bool) -> Figure:
    widths = WIDTHS[:2] if quick else WIDTHS
    norms = {  # Each value has shape [widths, seeds, layers].
        init or "torch's default": np.array(
            [[compute_weight_norms(init, width, seed) for seed in seeds] for width in widths]
        )
        for init in tqdm(INITS, disable=None)
    }
    width_index = len(widths) // 2
    print(f"Spectral norms of 784-{widths[width_index]}-{widths[width_index]}-10\n")
    print_table(
        ["Initialisation", *(f"{layer} layer".capitalize() for layer in LAYER_NAMES), "All widths"],
        [
            [
                name,
                *(format_mean_std(seed_norms, ".2f") for seed_norms in values[width_index].T),
                f"{values.min():.2f} to {values.max():.2f}",
            ]
            for name, values in norms.items()
        ],
    )
    return plot_results(widths, norms)


def plot_results(widths: Sequence[int], norms: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    row = figure.subplots(1, len(LAYER_NAMES), sharey=True)
    for index, (axes, layer) in enumerate(zip(row, LAYER_NAMES, strict=True)):
        for (name, values), style in zip(norms.items(), LINE_STYLES, strict=True):
            axes.semilogx(widths, values[..., index].mean(1), style, label=name)
        axes.set_xticks(widths, map(str, widths))
        axes.minorticks_off()
        axes.set(title=f"{layer} layer", xlabel="hidden width")
    row[0].set(ylabel=r"$\|W\|_2$ at initialisation", ylim=(0, None))
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center")
    return figure
