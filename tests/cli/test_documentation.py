"""docs/command.md is complete, and its example commands run."""

import re
from pathlib import Path
from shlex import split

from typer.main import get_command

from ineq.__main__ import main
from ineq.cli.app import app

PAGE = (Path(__file__).parents[2] / "docs" / "command.md").read_text(encoding="utf-8")


def extract_code_blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_example_commands_exit_with_0(capfd):
    exec(extract_code_blocks("python"), {})
    # The torchrun example runs in-process here. test_subprocesses.py covers two ranks.
    lines = [line.partition("ineq ")[2] for line in extract_code_blocks("sh").splitlines()]
    assert lines and all(lines)
    for line in lines:
        assert main(split(line)) == 0, line
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")


def test_every_option_is_documented():
    options = [
        option for command in get_command(app).commands.values() for option in command.params
    ]
    flags = [flag for option in options for flag in option.opts if flag.startswith("--")]
    assert len(flags) > 20
    assert [flag for flag in flags if f"`{flag}" not in PAGE] == []
