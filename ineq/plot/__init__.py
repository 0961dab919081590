"""Plot one report, or a series of reports over training. Requires the `plot` extra."""

from ineq.errors import MissingExtraError

try:
    from matplotlib import pyplot  # noqa: F401
except ImportError as error:
    raise MissingExtraError("ineq.plot", "plot") from error

from ineq.plot.history_figure import history
from ineq.plot.report_figure import report

__all__ = ["history", "report"]
