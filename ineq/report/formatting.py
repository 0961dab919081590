"""Format a report as HTML or as plain text. The text is ASCII, for any terminal or log encoding."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

import torch
from torch import Tensor

from ineq.report.data import ROUNDING, Layer, ReportData, sum_optional

_MAX_UNGROUPED_ROWS = 12
# Maps a field of `Layer` to the title and the description of its column.
_COLUMNS = {
    "weight_norm": ("|W|", "spectral norm of the weight"),
    "input_norm": ("|h|", "norm of the layer's input"),
    "jacobian_norm": ("|dh/dx|", "spectral norm of that input's Jacobian"),
    "product_norm": ("|W dh/dx|", "spectral norm of the Jacobian of the layer's output"),
    "resistance": ("R", "resistance"),
    "lhs": ("left", "the layer's part of the left side"),
    "rhs": ("right", "its part of the right side"),
    "tightness": ("tightness", "left / right, where 1 is equality"),
}


def format_text(report: ReportData, width: int = 100) -> str:
    wrap = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False).fill
    rows, notes, legend = _build_body(report)
    header = "\n".join(map(wrap, _format_header(report)))
    blocks = header, format_table(rows), "\n".join(map(wrap, notes)), wrap(legend)
    return "\n\n".join(filter(None, blocks))


def format_html(report: ReportData) -> str:
    def format_elements(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    verdict, *details = map(escape, _format_header(report))
    rows, notes, legend = _build_body(report)
    table = (f"<tr>{format_elements('td' if i else 'th', row)}</tr>" for i, row in enumerate(rows))
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{verdict}</strong><br>'
        f"{'<br>'.join(details)}</p><table>{''.join(table)}</table>"
        f"<ul>{format_elements('li', notes)}</ul><p><small>{escape(legend)}</small></p></div>"
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-align the first column and right-align the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def format_number(value: Tensor | float | None) -> str:
    """Format `value`, or the median of a tensor, to three significant digits."""
    number = compute_median(value) if isinstance(value, Tensor) else value
    return "-" if number is None else f"{number:.3g}"


def compute_median(values: Tensor) -> float:
    return (values.median().item() - (-values).median().item()) / 2


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a name from a model or file cannot affect a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_layer_name(name: str) -> str:
    return escape_unprintable(name) or "(model)"


def _format_verdict(report: ReportData) -> str:
    tightness = report.tightness.masked_fill(report.unresolved, 0)
    count, index = int((~report.unresolved).sum()), int(tightness.argmax())
    maximum = tightness.max().item()
    if count == 0:
        return "Vacuous: no sample has a gradient that float64 can resolve."
    if report.verdict == "vacuous":
        return "Vacuous: no term can be counted for this model, so the left side is 0."
    if report.verdict == "violated" and maximum <= 1 + ROUNDING:
        ratio, sample, name = max((*r.max(0), name) for name, r in report.iter_term_ratios())
        term = f"a term of {format_layer_name(name)}"
        return f"Violated: {term} is {ratio:.5g} times its own gradient (sample {sample})."
    if report.verdict == "violated":
        samples = f"{int((tightness > 1 + ROUNDING).sum()):,} of {count:,} samples"
        factor = f"{maximum:.{3 if maximum > 1.01 else 10}g}"
        margin = f"{factor} times the right" if report.rhs[index] else "positive, the right 0"
        return f"Violated on {samples}. The left side is {margin} (sample {index})."
    noun = "resolved sample" if report.unresolved.any() else "sample"
    samples = f"the 1 {noun}" if count == 1 else f"all {count:,} {noun}s"
    if maximum == 0:
        return f"Holds on {samples}, but only because the left side is 0 everywhere."
    if len(tightness) == 1:
        return f"Holds on {samples}. The left side is {100 * maximum:.3g}% of the right."
    return (
        f"Holds on {samples}. The left side is at most {100 * maximum:.3g}% of the right "
        f"(sample {index}; median {100 * compute_median(report.resolved_tightness):.3g}%)."
    )


def _format_header(report: ReportData) -> list[str]:
    lines = [
        _format_verdict(report),
        f"Bound: C * |df/dx|^2 <= |df/dparameters|^2, with the {report.constant_name} constant C.",
        f"{'Medians' if len(report.lhs) > 1 else 'Here'}: C {format_number(report.constant)}, "
        f"|df/dx|^2 {format_number(report.input_grad_sq)}, left side {format_number(report.lhs)}, "
        f"right side {format_number(report.rhs)}.",
    ]
    if len(report.lhs) == 1 and report.verdict == "holds" and report.constant > 0:
        norm, bound = map(format_number, (report.input_grad_sq.sqrt(), report.input_grad_bound))
        lines.append(f"|df/dx| is {norm}, and the bound allows {bound}.")
        gaps = {
            format_layer_name(name): (row.own_grad_sq - (0 if row.lhs is None else row.lhs)).item()
            for name, row in report.rows_by_name.items()
            if row.own_grad_sq is not None
        }
        if len(gaps) > 1 and report.constant_name != "optimal":
            name = max(gaps, key=gaps.__getitem__)
            lines[-1] += f" The largest gap between the sides is at {name}."
    return lines


def _build_body(report: ReportData) -> tuple[list[list[str]], list[str], str]:
    """Return the cells of the layer table, the notes and the legend."""
    rows, names_by_reason = report.rows_by_name, dict[str, list[str]]()
    for name, row in rows.items():
        if reason := row.excluded:
            if len(rows) > _MAX_UNGROUPED_ROWS:  # Remove names, so that layers share a footnote.
                reason = re.sub(r" from .*?, and", ", and", reason)
                reason = re.sub(r"(weight|bias) \S+\.\w+", r"\1", reason)
            names_by_reason.setdefault(reason, []).append(name)
    markers, notes = dict[str, str](), []
    for number, (reason, names) in enumerate(names_by_reason.items(), 1):
        marker = f"*{number}" if len(names_by_reason) > 1 else "*"
        markers |= dict.fromkeys(names, marker)
        patterns = names if len(names) <= 6 else list(dict.fromkeys(map(_make_pattern, names)))
        layers = ", ".join(map(format_layer_name, patterns[:6]))
        layers += " and others" if patterns[6:] else ""
        notes.append(f"{marker} Terms left out of {layers}: {escape_unprintable(reason)}.")
    notes += _format_notes(report)
    if not report.layers:
        return [], notes, ""
    table = {label: get_cells(row) for label, row in _group_rows(rows, markers).items()}
    fields = [field for field in _COLUMNS if any(field in row for row in table.values())]
    cells = [[label, *map(format_number, map(row.get, fields))] for label, row in table.items()]
    titles = [_COLUMNS[field][0] for field in fields]
    legend = " ".join("{}: {}.".format(*_COLUMNS[field]) for field in fields)
    prefix = "Medians over the samples. " if len(report.lhs) > 1 else ""
    return [["layer", *titles], *cells], notes, (prefix + legend).strip()


def _group_rows(rows: dict[str, Layer], markers: dict[str, str]) -> dict[str, Layer]:
    """Shorten a long table: sum the zero rows of each footnote, then those of repeated blocks."""
    groups_zero_rows = len(rows) > _MAX_UNGROUPED_ROWS
    groups_blocks = len(rows) - len(markers) > 2 * _MAX_UNGROUPED_ROWS
    groups: dict[tuple[str, str], list[str]] = {}
    for name, row in rows.items():
        key = _make_pattern(name) if groups_blocks else name
        if groups_zero_rows and name in markers and (row.lhs is None or not row.lhs.any()):
            key = ""
        groups.setdefault((key, markers.get(name, "")), []).append(name)
    rows_by_label = {}
    for (key, marker), names in groups.items():
        label, row = format_layer_name(names[0]), rows[names[0]]
        if len(names) > 1:
            label = f"{escape_unprintable(key)} ({len(names)})" if key else f"{len(names)} layers"
            lhs = sum_optional(rows[name].lhs for name in names)
            rhs = sum_optional(rows[name].own_grad_sq for name in names)
            row = Layer(label, weight_term=lhs, weight_grad_sq=rhs, own_grad_sq=rhs)
        rows_by_label[f"{label} {marker}".strip()] = row
    return rows_by_label


def get_cells(row: Layer) -> dict[str, Tensor | float]:
    """Return the values that the table shows for `row`, by field. It prints a tensor's median."""
    rhs = row.own_grad_sq
    is_unshared = rhs is not None and row.rhs is not None and torch.allclose(rhs, row.rhs, atol=0)
    if rhs is not None and row.excluded and row.input_norm is None and rhs.any():
        rhs = rhs[rhs > 0]  # The median of a routed layer is over the samples routed to it.
    norms = row.weight_norm, row.input_norm, row.jacobian_norm, row.product_norm
    values = *norms, row.resistance, row.lhs, rhs, row.tightness if is_unshared else None
    return {k: v for k, v in zip(_COLUMNS, values, strict=True) if v is not None}


def _make_pattern(name: str) -> str:
    """Remove the call suffix and replace block indices: "blocks.3.fc#2" becomes "blocks.*.fc"."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", re.sub(r"#\d+$", "", name))


def _format_notes(report: ReportData) -> Iterator[str]:
    if report.advice:
        yield f'For a bound that covers more of this model, use constant="{report.advice}".'
    is_constant_zero = report.verdict == "vacuous" and not report.unresolved.all()
    if is_constant_zero and report.constant_name == "optimal":
        yield "None of the parameters reaches f."
    if indices := report.unresolved.nonzero().flatten().tolist():
        suffix = f" and {len(indices) - 8:,} more" if indices[8:] else ""
        yield (
            f"Unresolved: sample{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:8]))}"
            f"{suffix}. There the gradient is below float64's own rounding error, as after a "
            "saturated layer, so the numbers mean nothing."
        )
    if report.assume_chain:
        yield "assume_chain=True counted every layer, also where the theorem does not apply."
