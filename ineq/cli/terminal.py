"""Format and print the command's output. Text from user files is never parsed as markup."""

import os
import re
import sys
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from rich.console import Console
from rich.text import Text

from ineq.errors import IneqError
from ineq.report import Report, formatting
from ineq.report.formatting import escape_unprintable

_VERDICT_COLORS = {"holds": "green", "violated": "red", "vacuous": "yellow"}
_OPTIONS_BY_ARGUMENT = {
    'constant="circuit"': "--constant circuit",
    'constant="optimal"': "--constant optimal",
    "assume_chain=True": "--assume-chain",
}
# On the CPU torch raises a plain RuntimeError, so match the message.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc", re.I
)
_MAX_LISTED_NAMES = 6
_MIN_WIDTH, _MAX_WIDTH = 40, 100


class _Console(Console):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(file=stream, soft_wrap=True, force_jupyter=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich's own handler would exit with 1.

    @property
    def line_width(self) -> int:
        return min(max(self.width, _MIN_WIDTH), _MAX_WIDTH) if self.is_terminal else _MAX_WIDTH

    def print_labeled(self, label: str, style: str, message: str, indent: int) -> None:
        """Print `message` after `label`. Wrap lines only on a terminal, to keep logs searchable."""
        lines = [escape_unprintable(line) for line in message.split("\n")]
        if self.is_terminal:
            width = self.line_width - indent
            wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
            lines = [part for line in lines for part in wrapper.wrap(line)]
        self.print(Text.assemble((label.ljust(indent), style), ("\n" + " " * indent).join(lines)))


@contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yield the original stdout, and redirect all other output, including C's, to stderr."""
    with open(os.dup(1), "w", errors="backslashreplace") as original:
        os.dup2(2, 1)
        try:
            with redirect_stdout(sys.stderr):
                yield original
        finally:
            sys.stdout.flush()
            os.dup2(original.fileno(), 1)


def print_notes(stream: TextIO, notes: dict[str, list[str]]) -> None:
    console = _Console(stream)
    for label, sentences in notes.items():
        if sentences:
            console.print_labeled(
                f"{label}:", "bold", escape_unprintable(" ".join(sentences)), indent=9
            )
    console.print()


def print_report(stream: TextIO, report: Report) -> None:
    console = _Console(stream)
    plain_text = formatting.format_text(report, console.line_width)
    for argument, option in _OPTIONS_BY_ARGUMENT.items():
        plain_text = plain_text.replace(argument, option)
    text = Text(plain_text)
    text.stylize(f"bold {_VERDICT_COLORS[report.verdict]}", 0, len(report.verdict))
    console.print(text)


def format_error(error: BaseException) -> str:
    if detail := _find_out_of_memory_message(error):
        return (
            f"Out of memory ({detail}). Free memory, or use a smaller model, fewer --samples or "
            "another --device."
        )
    if isinstance(error, IneqError):
        return re.sub(r"\bat=(?![\w'\"])", "--at", str(error))
    if isinstance(error, BrokenPipeError):
        return "Standard output was closed before the report was written."
    if isinstance(error, SystemExit):
        return f"The model or f called sys.exit({error.code!r}). Remove that call."
    return f"{type(error).__name__}: {str(error).rstrip('.')}."


def _find_out_of_memory_message(error: BaseException | None) -> str | None:
    """Return the message of a failed allocation in the `__cause__` chain of `error`, if any."""
    while error is not None:
        text = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, MemoryError) or (
            not isinstance(error, IneqError) and _OUT_OF_MEMORY.search(text)
        ):
            return text or type(error).__name__
        error = error.__cause__
    return None


def print_error(error: BaseException, with_traceback: bool) -> None:
    message = format_error(error)
    is_expected = isinstance(error, IneqError | BrokenPipeError | SystemExit)
    if with_traceback:
        traceback.print_exception(error)
    elif not (is_expected or _find_out_of_memory_message(error)):
        message += " Add --traceback to print the traceback."
    _Console(sys.stderr).print_labeled("Error:", "bold red", message, indent=7)


def format_names(names: Iterable[object]) -> str:
    """Quote and join `names` for a message, truncated to `_MAX_LISTED_NAMES` items."""
    quoted = [repr(str(name)) for name in names]
    omitted_count = len(quoted) - _MAX_LISTED_NAMES
    text = ", ".join(quoted[:_MAX_LISTED_NAMES]) or "nothing"
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
