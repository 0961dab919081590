"""Write the --plot file atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import ineq
from ineq.errors import IneqError
from ineq.report import Report

_SUFFIXES = (".png", ".pdf", ".svg")


def check_writable(path: Path) -> None:
    """Raise before the measurement starts if the plot could not be written to `path`."""
    if path.is_dir() or path.suffix.lower() not in _SUFFIXES:
        raise IneqError(f"--plot {path} must be a filename ending in {', '.join(_SUFFIXES)}.")
    with _create_temporary_path(path) as temporary_path:
        temporary_path.touch()
    ineq.plot  # noqa: B018 (The lazy import raises if matplotlib is missing.)


def write_plot(report: Report, path: Path) -> None:
    figure = ineq.plot.report(report)
    with _create_temporary_path(path) as temporary_path:
        figure.savefig(temporary_path)
        os.replace(temporary_path, path)


@contextmanager
def _create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path on the file system of `path`, so that `os.replace` is atomic."""
    try:
        with TemporaryDirectory(prefix=".ineq-", dir=path.parent) as directory:
            yield Path(directory, path.name)
    except OSError as error:
        raise IneqError(
            f"Cannot write --plot {path}: {error.strerror or error}. Choose an existing, writable "
            "directory with free space."
        ) from error
