"""Entry point of the `ineq` command. It imports torch and the `cli` extra lazily."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from ineq.cli import EXIT_ERROR
from ineq.errors import MissingExtraError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    status = EXIT_ERROR
    with suppress(OSError):  # stderr is closed, so the error cannot be reported.
        try:
            status = _run_app(arguments)
        except Exception as error:  # Uncaught, it would exit with 1, which means "violated".
            print(f"Error: {type(error).__name__}: {error}", file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would flush again at shutdown and exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            status = EXIT_ERROR
    return status


def _run_app(arguments: Sequence[str] | None) -> int:
    if not all(map(find_spec, ("typer", "rich", "safetensors"))):
        print(MissingExtraError("The ineq command", "cli"), file=sys.stderr)
        return EXIT_ERROR
    from ineq.cli.app import app

    # typer and rich exit with 1 on a broken pipe, which means "violated". So a command appends its
    # status to this list, and a nonzero `SystemExit` is an error.
    statuses: list[int] = []
    try:
        app(arguments, prog_name="ineq", obj=statuses)
    except SystemExit as system_exit:
        if system_exit.code:
            return 130 if system_exit.code == 130 else EXIT_ERROR  # 130 is SIGINT.
    return statuses[0] if statuses else 0


if __name__ == "__main__":
    sys.exit(main())
