"""`report`: the figure of a single report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ineq.plot import drawing, statistics
from ineq.plot.arguments import validate_report
from ineq.plot.drawing import EXCLUDED_COLOR, LHS_COLOR, RHS_COLOR, VIOLATION_COLOR, fit_log_axis
from ineq.plot.statistics import get_median, get_min_median_max
from ineq.report import Report
from ineq.report.data import ROUNDING, Layer

_MAX_LAYER_LABELS = 30


def report(report: Report) -> Figure:
    """Plot lhs against rhs per sample, and each layer's lhs, rhs, tightness and alignments.

    >>> import ineq, torch
    >>> figure = ineq.plot.report(ineq.check(ineq.MLP([4, 16, 3]), torch.randn(8, 4)))
    >>> figure.get_suptitle()
    'Holds: 8 samples, published constant'
    """
    validate_report(report, "report")
    selection, by_name = statistics.select_layers([report]), statistics.get_layers_by_name(report)
    layers = [by_name[name] for name in selection.labels]
    grouped = [by_name[name] for name in selection.grouped]
    labels = [*selection.labels.values(), *[f"({len(grouped)} with no term)"] * bool(grouped)]
    figure = drawing.create_figure(13, 4.8 + 0.12 * min(len(labels), _MAX_LAYER_LABELS))
    sample_axes, sides_axes, slack_axes = figure.subplots(1, 3, width_ratios=[1.25, 1, 1])
    _draw_samples(sample_axes, report)
    _draw_layer_sides(sides_axes, report, layers, grouped)
    _draw_layer_slack(slack_axes, report, layers)
    for axes in (sides_axes, slack_axes):
        axes.set(ylim=(max(len(labels), 1) - 0.5, -0.5), yticks=[])
    drawing.set_tick_labels(sides_axes.yaxis, labels, _MAX_LAYER_LABELS)
    sample_count = statistics.format_count(len(report.lhs), "sample")
    bound_name = statistics.format_bound_name(report)
    figure.suptitle(f"{report.verdict.capitalize()}: {sample_count}, {bound_name}")
    if footnote := statistics.format_footnote([report], selection):
        figure.supxlabel(footnote, fontsize="small")
    return figure


def _draw_samples(axes: Axes, report: Report) -> None:
    is_resolved = ~report.unresolved
    if not is_resolved.any():
        drawing.draw_placeholder(axes, "No sample is resolved.")
        return
    sides = np.stack([report.lhs[is_resolved].numpy(), report.rhs[is_resolved].numpy()])
    fit_log_axis(axes, "x", sides)
    lhs, rhs = fit_log_axis(axes, "y", sides)
    is_violated = (report.tightness[is_resolved] > 1 + ROUNDING).numpy()
    n = len(lhs)
    # With many samples, use small translucent markers and rasterise them to keep a PDF small.
    size, opacity = float(np.clip(3000 / n, 2, 24)), float(np.clip(3000 / n, 0.15, 0.7))
    axes.plot(axes.get_xlim(), axes.get_xlim(), color="0.4", linewidth=1, label="equality")
    groups: list[tuple[np.ndarray, str, dict[str, Any]]] = [
        (~is_violated, "left at most right", {"color": LHS_COLOR, "s": size, "alpha": opacity}),
        (is_violated, "violated", {"color": VIOLATION_COLOR, "s": max(size, 30), "marker": "X"}),
    ]
    for mask, label, style in groups:
        if mask.any():
            label = f"{label} ({mask.sum():,})"
            axes.scatter(rhs[mask], lhs[mask], label=label, lw=0, rasterized=n > 2000, **style)
    axes.set(title="Each sample", xlabel=drawing.RHS_LABEL, ylabel=drawing.LHS_LABEL)
    _add_legend_below(axes)


def _draw_layer_sides(
    axes: Axes, report: Report, layers: Sequence[Layer], grouped: Sequence[Layer]
) -> None:
    axes.set_title("Each layer's part of the two sides")
    medians = [get_median(report, side, layer) for side in ("lhs", "rhs") for layer in layers]
    medians += [get_median(report, "rhs", layer) for layer in grouped]
    if np.isnan(medians).all():
        drawing.draw_placeholder(axes, "No per-layer values in this report.")
        return
    coordinates = fit_log_axis(axes, "x", medians)
    lhs, rhs, grouped_rhs = np.split(coordinates, [len(layers), 2 * len(layers)])
    axes.hlines(np.arange(len(layers)), lhs, rhs, color="0.8")
    _draw_markers(axes, rhs, "s", color=RHS_COLOR, label="right")
    _draw_markers(axes, lhs, "o", color=LHS_COLOR, label="left")
    if grouped:
        y, label = np.full(len(grouped), len(layers)), "right, with no left"
        axes.plot(grouped_rhs, y, "s", color=EXCLUDED_COLOR, markersize=4, label=label)
    axes.set(xlabel="median over the samples", ylabel="layer")
    _add_legend_below(axes)


def _draw_layer_slack(axes: Axes, report: Report, layers: Sequence[Layer]) -> None:
    axes.set_title("Where its slack lies")
    fields = "weight_alignment", "jacobian_alignment"
    tightness = [get_min_median_max(report, "tightness", layer) for layer in layers]
    alignments = [[get_median(report, field, layer) for field in fields] for layer in layers]
    values = np.column_stack([tightness, alignments])
    if np.isnan(values).all():
        drawing.draw_placeholder(axes, "No layer has a term.")
        return
    minimum, median, maximum, weight, jacobian = fit_log_axis(axes, "x", values.T, include=1)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.hlines(np.arange(len(layers)), minimum, maximum, color=LHS_COLOR, alpha=0.35)
    _draw_markers(axes, median, "o", color=LHS_COLOR, label="tightness, with its range")
    hollow = {"fillstyle": "none"}
    _draw_markers(axes, weight, "^", color="tab:green", label="weight alignment", **hollow)
    _draw_markers(axes, jacobian, "v", color="tab:purple", label="Jacobian alignment", **hollow)
    note = "a layer may exceed 1" if report.constant_name == "circuit" else "1 is no slack"
    axes.set_xlabel(f"median over the samples; {note}")
    _add_legend_below(axes)


def _draw_markers(axes: Axes, values: np.ndarray, marker: str, **style: Any) -> None:
    """Draw `values[i]` in the row of layer i."""
    if not np.isnan(values).all():
        size = 7 if len(values) <= _MAX_LAYER_LABELS else 3
        axes.plot(values, np.arange(len(values)), marker, markersize=size, **style)


def _add_legend_below(axes: Axes) -> None:
    legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), frameon=False)
    for handle in legend.legend_handles:
        if handle is not None and hasattr(handle, "set_sizes"):
            handle.set(sizes=[24], alpha=1)
