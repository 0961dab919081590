"""Matplotlib helpers for both figures, including a log axis that can show 0 and infinity."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

LHS_COLOR, RHS_COLOR, VIOLATION_COLOR, EXCLUDED_COLOR = "tab:blue", "tab:orange", "tab:red", "0.75"
LHS_LABEL, RHS_LABEL = r"left, $C\,\|\nabla_x f\|^2$", r"right, $\|\nabla_\theta f\|^2$"
# The axis limits, margins included, must stay within float64's range.
_MIN_VALUE, _MAX_VALUE = 1e-200, 1e200


def create_figure(width: float, height: float) -> Figure:
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    # A notebook displays every open figure and the cell's value, so it would show this one twice.
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)
    return figure


def fit_log_axis(
    axes: Axes, axis_name: str, data: ArrayLike, include: float = math.nan
) -> np.ndarray:
    """Fit the log axis "x" or "y" to `data` and `include`, and return the coordinates of `data`.

    Out-of-range values, such as 0 and infinity, map to a shaded band at their end of the axis.
    """
    values = np.asarray(data, dtype=np.float64)
    visible = np.append(values, include)
    low, high = _compute_limits(visible[(visible >= _MIN_VALUE) & (visible <= _MAX_VALUE)])
    ticks = {tick: f"{tick:g}" for tick in _compute_ticks(low, high)}
    half_band = (high / low) ** 0.05 if high < low * _MAX_VALUE else 1e10
    limits, coordinates = [low, high], values.copy()
    draw_band = axes.axvspan if axis_name == "x" else axes.axhspan
    for limit_index, is_outside, exact_value, labels, factor in (
        (0, values < _MIN_VALUE, 0, ("0", f"<{_MIN_VALUE:g}"), 1 / half_band),
        (1, values > _MAX_VALUE, math.inf, (r"$\infty$", f">{_MAX_VALUE:g}"), half_band),
    ):
        if is_outside.any():
            edge, is_exact = limits[limit_index], (values[is_outside] == exact_value).all()
            coordinates[is_outside], limits[limit_index] = edge * factor, edge * factor**2
            ticks[edge * factor] = labels[0] if is_exact else labels[1]
            draw_band(edge, limits[limit_index], color="0.92", zorder=0)
    axes.set(**{f"{axis_name}scale": "log", f"{axis_name}lim": limits})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_ticks(list(ticks), list(ticks.values()))
    axis.set_minor_locator(ticker.NullLocator())
    return coordinates


def _compute_limits(values: np.ndarray) -> tuple[float, float]:
    low, high = (float(values.min()), float(values.max())) if values.size else (1.0, 1.0)
    margin = max(1.2, high**0.05 / low**0.05)
    return low / margin, high * margin


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers in `[low, high]`."""
    log_low, log_high = math.log10(low), math.log10(high)
    log_span = log_high - log_low
    if log_span < 0.7:
        scale = 10.0 ** math.floor(log_low)
        locator = ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
        ticks = scale * np.asarray(locator.tick_values(low / scale, high / scale))
    else:
        exponents = np.arange(math.floor(log_low), math.ceil(log_high), math.ceil(log_span / 5))
        digits = [1, 2, 5] if log_span < 1.5 else [1, 3] if log_span < 2.5 else [1]
        ticks = np.outer(10.0**exponents, digits).ravel()
    return [tick for tick in ticks.tolist() if low <= tick <= high]


def draw_placeholder(axes: Axes, message: str) -> None:
    axes.text(0.5, 0.5, message, color="0.4", ha="center", transform=axes.transAxes)
    axes.set_axis_off()


def set_tick_labels(axis: Axis, labels: Sequence[str], max_count: int) -> None:
    """Label at most `max_count` evenly spaced indices of `labels`, including the last."""
    indices = np.linspace(0, len(labels) - 1, min(len(labels), max_count)).round().astype(int)
    # Labels are user text, and must not be parsed as mathtext or TeX.
    axis.set_ticks(indices, [labels[index] for index in indices], parse_math=False, usetex=False)
