"""`history`. Line style encodes the run, and colour the side, the layer or else the run."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ineq.plot import drawing, statistics
from ineq.plot.arguments import ReportSeries, Run, parse_runs
from ineq.plot.drawing import EXCLUDED_COLOR, LHS_COLOR, RHS_COLOR, VIOLATION_COLOR, fit_log_axis
from ineq.plot.statistics import LayerSelection, get_mean, get_median, get_min_median_max
from ineq.report import Report
from ineq.report.data import Layer

# Maps a field of `Layer` to the panel title and the reduction over samples.
_PANELS: dict[str, tuple[str, Callable[[Report, str, Layer], float]]] = {
    "lhs": ("Layer's left side, mean", get_mean),
    "rhs": ("Layer's right side, mean", get_mean),
    "tightness": ("Layer's tightness, median", get_median),
    "weight_norm": (r"Weight, $\|W\|_2$", get_mean),
    "input_norm": (r"Layer input, mean $\|h\|$", get_mean),
    "jacobian_norm": (r"Jacobian, mean $\|\partial h/\partial x\|_2$", get_mean),
    "product_norm": (r"Jacobian, mean $\|W\,\partial h/\partial x\|_2$", get_mean),
    "resistance": ("Resistance, median", get_median),  # A sample's resistance can be infinite.
}
_FACTOR_FIELDS = {
    "published": ("weight_norm", "input_norm", "jacobian_norm"),
    "layerwise": ("weight_norm", "input_norm", "product_norm"),
    "circuit": ("resistance", "input_norm"),
}
_LINE_STYLES, _MARKERS = ("-", "--", ":", "-."), "os^Dv"
# None of these is the colour of a side or of a violation.
_RUN_COLORS = "tab:purple", "tab:green", "tab:brown", "tab:cyan", "tab:pink", "tab:olive"
_MAX_LAYER_LABELS, _MAX_CHECKPOINT_LABELS = 30, 6


def history(
    reports: ReportSeries | Mapping[Any, ReportSeries], steps: Iterable[float] | None = None
) -> Figure:
    """Plot lhs, rhs and tightness, in total and per layer, and the factors of C over training.

    Args:
        reports: One run, as a list or as `{step: report}`. `{name: run}` overlays several runs,
            and `{name: report}` compares named checkpoints.
        steps: The step or epoch of each report in a list. The default is 0, 1, 2, ...

    >>> import ineq, torch
    >>> model, x = ineq.MLP([4, 16, 3]), torch.randn(8, 4)
    >>> figure = ineq.plot.history({0: ineq.check(model, x), 100: ineq.check(model, x)})
    >>> figure.get_suptitle()
    'Holds in 2 of 2 reports, published constant'
    """
    runs = parse_runs(reports, steps)
    all_reports = [report for run in runs for report in run.reports]
    selection, figure = statistics.select_layers(all_reports), drawing.create_figure(13, 9.5)
    grid = figure.subplots(3, 3, sharex=True)
    _draw_totals(grid[0], runs)
    _draw_layers(figure, grid[1:].ravel().tolist(), runs, selection)
    _label_x_axes(grid, runs)
    if runs[0].name or len(runs) > 1:
        _add_run_legend(figure, runs)
    verdict_counts = Counter(report.verdict for report in all_reports)
    verdicts = ", ".join(f"{verdict} in {count}" for verdict, count in verdict_counts.items())
    total = statistics.format_count(len(all_reports), "report")
    bound_name = statistics.format_bound_name(all_reports[0])
    figure.suptitle(f"{verdicts.capitalize()} of {total}, {bound_name}")
    if footnote := statistics.format_footnote(all_reports, selection):
        figure.supxlabel(footnote, fontsize="small")
    return figure


# In the arrays below, the last dimension indexes the concatenated reports of all runs.


def _draw_totals(row: Sequence[Axes], runs: Sequence[Run]) -> None:
    sides_axes, gradient_axes, tightness_axes = row
    reports = [report for run in runs for report in run.reports]
    means = [[get_mean(report, side) for report in reports] for side in ("lhs", "rhs")]
    lhs, rhs = fit_log_axis(sides_axes, "y", means)
    rhs_line = _draw_curves(sides_axes, runs, rhs, color=RHS_COLOR)
    lhs_line = _draw_curves(sides_axes, runs, lhs, color=LHS_COLOR)
    sides_axes.set_title("Both sides, mean")
    sides_axes.legend([rhs_line, lhs_line], [drawing.RHS_LABEL, drawing.LHS_LABEL])

    grad_sq = fit_log_axis(gradient_axes, "y", [get_mean(r, "input_grad_sq") for r in reports])
    _draw_curves(gradient_axes, runs, grad_sq)
    gradient_axes.set_title(r"Mean $\|\nabla_x f\|^2$")
    gradient_axes.set_ylabel("with no $f$, the geometric complexity")

    ranges = [get_min_median_max(report, "tightness") for report in reports]
    tightness = fit_log_axis(tightness_axes, "y", ranges, include=1).T
    tightness_axes.axhline(1, color="0.4", linewidth=1)
    _draw_curves(tightness_axes, runs, tightness[1])
    for index, (minimum, _, maximum) in enumerate(_split_by_run(runs, tightness)):
        style = _get_run_style(index, len(runs))
        color, line_style = style["color"], style["linestyle"]
        tightness_axes.fill_between(
            runs[index].steps, minimum, maximum, fc=(color, 0.12), ec=(color, 0.5), ls=line_style
        )
    is_violated = np.array([report.verdict == "violated" for report in reports])
    if is_violated.any():
        x, y = np.concatenate([run.steps for run in runs])[is_violated], tightness[2, is_violated]
        tightness_axes.plot(x, y, "X", color=VIOLATION_COLOR, label="violated")
        tightness_axes.legend()
    tightness_axes.set_title("Tightness, median and range")


def _draw_layers(
    figure: Figure, panels: list[Axes], runs: Sequence[Run], selection: LayerSelection
) -> None:
    reports = [(r, statistics.get_layers_by_name(r)) for run in runs for r in run.reports]
    factors = _FACTOR_FIELDS.get(runs[0].reports[0].constant_name, _FACTOR_FIELDS["published"])
    fields = "lhs", "rhs", "tightness", *factors
    palette = colormaps["viridis"](np.linspace(0, 0.9, len(selection.labels)))
    grouped_style = {"color": EXCLUDED_COLOR, "lw": 0.5, "markersize": 1, "zorder": 1}
    styles: dict[str, dict[str, Any]] = {
        **{name: {"color": color} for name, color in zip(selection.labels, palette, strict=True)},
        **dict.fromkeys(selection.grouped, grouped_style),
    }
    uses_palette = False
    for axes, field in zip(panels, fields, strict=False):
        title, reduction = _PANELS[field]
        axes.set_title(title)
        # Omit grouped layers from the fields where they are always 0.
        names = selection.labels if field in ("lhs", "tightness", "resistance") else styles
        # A layer that is missing from a report gives NaN, which leaves a gap in its curve.
        values = [
            [reduction(report, field, layers.get(name, Layer(name))) for report, layers in reports]
            for name in names
        ]
        if np.isnan(values).all():
            drawing.draw_placeholder(axes, "Not in these reports.")
            continue
        coordinates = fit_log_axis(axes, "y", values, include=1 if field == "tightness" else np.nan)
        is_drawn = ~np.isnan(values)
        curve_counts = [mask.any(axis=1).sum() for mask in _split_by_run(runs, is_drawn)]
        is_colored_by_run = len(runs) > 1 and max(curve_counts) == 1
        uses_palette |= not is_colored_by_run
        for name, y in zip(names, coordinates, strict=True):
            _draw_curves(axes, runs, y, **{} if is_colored_by_run else styles[name])
        if is_colored_by_run:  # The colour bar does not identify these curves.
            drawn_names = compress(names, is_drawn.any(axis=1))
            labels = ", ".join(selection.labels.get(name, name) for name in drawn_names)
            axes.set_ylabel(f"layer {labels}", parse_math=False, usetex=False)
        if field == "tightness":
            axes.axhline(1, color="0.4", linewidth=1)
    for axes in panels[len(fields) :]:
        axes.set_axis_off()
    if selection.labels and uses_palette:
        # Unlike a legend, a colour bar fits any number of layers.
        mappable = ScalarMappable(Normalize(-0.5, len(palette) - 0.5), ListedColormap(palette))
        bar = figure.colorbar(mappable, ax=panels, label="layer", pad=0.02, aspect=40)
        bar.ax.invert_yaxis()
        drawing.set_tick_labels(bar.ax.yaxis, list(selection.labels.values()), _MAX_LAYER_LABELS)


def _label_x_axes(grid: np.ndarray, runs: Sequence[Run]) -> None:
    for column in grid.T:
        bottom_axes = [axes for axes in column if axes.axison][-1]
        bottom_axes.set_xlabel(runs[0].x_label)
        bottom_axes.tick_params(labelbottom=True)
        if names := runs[0].checkpoint_names:
            drawing.set_tick_labels(bottom_axes.xaxis, names, _MAX_CHECKPOINT_LABELS)
            bottom_axes.set_xlim(-0.5, len(names) - 0.5)
            if sum(len(label.get_text()) for label in bottom_axes.get_xticklabels()) > 30:
                bottom_axes.tick_params("x", labelrotation=90)
        elif all((run.steps == run.steps.round()).all() for run in runs):
            bottom_axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))


def _add_run_legend(figure: Figure, runs: Sequence[Run]) -> None:
    styles = (_get_run_style(index, len(runs)) for index in range(len(runs)))
    lines = [Line2D([], [], markersize=4, **style) for style in styles]
    legend = figure.legend(lines, ["run"] * len(runs), loc="outside right upper", handlelength=3)
    # Set the names afterwards: `legend` can drop a label that starts with _, and parses $ as math.
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=run.name, parse_math=False, usetex=False)


def _draw_curves(axes: Axes, runs: Sequence[Run], values: np.ndarray, **style: Any) -> Line2D:
    """Draw one line per run, and return the first. `style` overrides the run's own style."""
    for index, (run, y) in enumerate(zip(runs, _split_by_run(runs, values), strict=True)):
        # Without markers, a value between two NaNs would be invisible.
        size = 1 if len(run.steps) > 50 else 3 if len(run.steps) > 2 else 5
        axes.plot(run.steps, y, **{"markersize": size, **_get_run_style(index, len(runs)), **style})
    return axes.lines[-len(runs)]


def _split_by_run(runs: Sequence[Run], values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(run.steps) for run in runs[:-1]], dtype=int), axis=-1)


def _get_run_style(run_index: int, run_count: int) -> dict[str, Any]:
    color: Any
    if run_count > len(_RUN_COLORS):
        color = colormaps["turbo"](run_index / (run_count - 1))
    else:
        color = _RUN_COLORS[run_index] if run_count > 1 else LHS_COLOR
    line_style = _LINE_STYLES[run_index % len(_LINE_STYLES)]
    return {"color": color, "linestyle": line_style, "marker": _MARKERS[run_index % len(_MARKERS)]}
