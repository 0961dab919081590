"""Extract statistics, layers and captions from reports. A missing value is NaN and is not drawn."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ineq.report import Report, formatting
from ineq.report.data import Layer

_MAX_UNGROUPED_LAYERS, _MAX_LABEL_LENGTH = 12, 28


def get_mean(report: Report, field: str, layer: Layer | None = None) -> float:
    """Return the mean of `field` of `layer`, or else of `report`, over the resolved samples."""
    values = _get_resolved_values(report, field, layer)
    if isinstance(values, Tensor):
        return (values / len(values)).sum().item()  # Divide first, since the sum can overflow.
    return values


def get_min_median_max(
    report: Report, field: str, layer: Layer | None = None
) -> tuple[float, float, float]:
    values = _get_resolved_values(report, field, layer)
    if isinstance(values, Tensor):
        return values.min().item(), formatting.compute_median(values), values.max().item()
    return values, values, values


def get_median(report: Report, field: str, layer: Layer | None = None) -> float:
    return get_min_median_max(report, field, layer)[1]


def _get_resolved_values(report: Report, field: str, layer: Layer | None) -> Tensor | float:
    values = getattr(report if layer is None else layer, field, None)
    if isinstance(values, Tensor):
        return math.nan if report.unresolved.all() else values[~report.unresolved]
    return math.nan if values is None else values


def get_layers_by_name(report: Report) -> dict[str, Layer]:
    """Add `#2`, `#3`, ... to duplicate names in a stored report, so that they match a new one."""
    layers: dict[str, Layer] = {}
    for layer in report.layers:
        name, call_count = layer.name, 1
        while name in layers:
            call_count += 1
            name = f"{layer.name}#{call_count}"
        layers[name] = layer
    return layers


class LayerSelection(NamedTuple):
    """The layers of one figure."""

    labels: dict[str, str]  # Name to label, for layers with their own row or colour.
    grouped: list[str]  # Names of the layers that are drawn as one grey group.


def select_layers(reports: Sequence[Report]) -> LayerSelection:
    """In a deep model, group the fully excluded layers so that the others stay readable."""
    has_exclusion: dict[str, bool] = {}
    included_names = set()
    for report in reports:
        for name, layer in get_layers_by_name(report).items():
            has_exclusion[name] = has_exclusion.get(name, False) or bool(layer.excluded)
            if not layer.excluded or get_mean(report, "lhs", layer) > 0:
                included_names.add(name)
    labels = {
        name: truncate_label(formatting.format_layer_name(name)) + " *" * is_excluded
        for name, is_excluded in has_exclusion.items()
        if name in included_names or len(has_exclusion) <= _MAX_UNGROUPED_LAYERS
    }
    return LayerSelection(labels, [name for name in has_exclusion if name not in labels])


def truncate_label(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_LENGTH else "..." + name[3 - _MAX_LABEL_LENGTH :]


def format_footnote(reports: Sequence[Report], selection: LayerSelection) -> str:
    notes = []
    if any(label.endswith(" *") for label in selection.labels.values()):
        notes.append("* Some or all of this layer's terms are excluded.")
    if selection.grouped:
        notes.append(f"Grey: {format_count(len(selection.grouped), 'layer')} with no term in C.")
    if notes:
        notes.append("Print the report for the reasons.")
    if unresolved_count := sum(int(report.unresolved.sum()) for report in reports):
        notes.append(f"Not drawn: {format_count(unresolved_count, 'unresolved sample')}.")
    return " ".join(notes)


def format_bound_name(report: Report) -> str:
    return f"{report.constant_name} constant" + (" with assume_chain" * report.assume_chain)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
