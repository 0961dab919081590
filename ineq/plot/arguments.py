"""Validate the `reports` and `steps` arguments, and normalise them to a list of `Run`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ineq.errors import IneqError
from ineq.plot.statistics import format_bound_name, truncate_label
from ineq.report import Report
from ineq.report.formatting import escape_unprintable

ReportSeries = Iterable[Report] | Mapping[Any, Report]


class Run(NamedTuple):
    name: str
    reports: list[Report]
    steps: np.ndarray  # The x coordinate of each report.
    x_label: str
    checkpoint_names: list[str]  # The tick label of each step. Empty if the steps are numeric.


def validate_report(value: object, argument: str) -> None:
    if not isinstance(value, Report):
        raise IneqError(
            f"{argument} is a {type(value).__name__}, not a Report. Pass the result of ineq.check, "
            "or of Report.from_dict for a saved report. For a list, use ineq.plot.history."
        )


def parse_runs(reports: Any, steps: Iterable[float] | None) -> list[Run]:
    steps = list(steps) if isinstance(steps, Iterator) else steps  # Iterated once per run.
    if isinstance(reports, Mapping) and reports and not any(map(_is_report, reports.values())):
        runs = [
            _parse_run(_format_key(key), f"reports[{key!r}]", series, steps)
            for key, series in reports.items()
        ]
    else:
        runs = [_parse_run("", "reports", reports, steps)]
    first = runs[0]
    for run in runs[1:]:
        _validate_same_bound(f"Run {run.name}", run.reports[0], first.name, first.reports[0])
        if (run.x_label, run.checkpoint_names) != (first.x_label, first.checkpoint_names):
            raise IneqError(
                f"Runs {first.name} and {run.name} in reports have incompatible x axes. Pass all "
                "runs as lists, all as {step: report}, or all with the same checkpoint names."
            )
    return runs


def _parse_run(name: str, argument: str, series: Any, steps: Iterable[float] | None) -> Run:
    if _is_report(series) or not isinstance(series, Iterable):
        raise IneqError(
            f"{argument} is a {type(series).__name__}. Pass a list of results of ineq.check, or "
            "plot a single report with ineq.plot.report."
        )
    items = dict(series if isinstance(series, Mapping) else enumerate(series))
    if not items:
        raise IneqError(f"{argument} is empty. Pass at least one result of ineq.check.")
    keys, reports = list(items), list(items.values())
    for key, item in items.items():
        validate_report(item, f"{argument}[{key!r}]")
        _validate_same_bound(f"{argument}[{key!r}]", item, f"{argument}[{keys[0]!r}]", reports[0])
    if not isinstance(series, Mapping):
        x = _parse_steps("steps", keys if steps is None else steps)
        if len(x) != len(reports):
            raise IneqError(
                f"steps has length {len(x)}, but {argument} has length {len(reports)}. Pass one "
                "step per report, or omit steps."
            )
        return Run(name, reports, x, "report" if steps is None else "step", [])
    if steps is not None:
        raise IneqError(f"{argument} is a mapping, whose keys are its steps. Omit steps.")
    if all(isinstance(key, str) for key in keys):
        return Run(name, reports, np.arange(len(keys)), "", [_format_key(key) for key in keys])
    x = _parse_steps(f"list({argument})", keys)
    return Run(name, [reports[index] for index in x.argsort()], np.sort(x), "step", [])


def _parse_steps(argument: str, steps: Iterable[Any]) -> np.ndarray:
    hint = "Pass one finite number per report."
    try:
        values = np.array([float(step) for step in steps])
    except (TypeError, ValueError, RuntimeError) as error:
        raise IneqError(f"{argument} is not a list of numbers ({error}). {hint}") from error
    if not np.isfinite(values).all():
        raise IneqError(f"{argument} contains {values[~np.isfinite(values)][0]}. {hint}")
    return values


def _validate_same_bound(argument: str, report: Report, first_name: str, first: Report) -> None:
    if format_bound_name(report) != format_bound_name(first):
        raise IneqError(
            f"{argument} uses the {format_bound_name(report)}, but {first_name} uses the "
            f"{format_bound_name(first)}, so their lhs are not comparable. Plot them separately."
        )
    if {report.has_f, first.has_f} == {True, False}:
        raise IneqError(
            f"Only one of {argument} and {first_name} was checked with an f, so their numbers are "
            "different quantities. Plot them separately."
        )


def _is_report(value: object) -> bool:
    return isinstance(value, Report)


def _format_key(key: object) -> str:
    return truncate_label(escape_unprintable(str(key)))
