"""`python -m proofs`, and the page that it writes."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from proofs.__main__ import main
from proofs.chapters import CHAPTERS
from tests.doc_pages import REPOSITORY_ROOT

PAGE_PATH = REPOSITORY_ROOT / "docs" / "proof.md"

# GitHub supports a subset of MathJax, which excludes \operatorname. It supports these macros.
SUPPORTED_MACROS = (
    "Delta alpha bar beta cdot delta dot dots eta frac gamma ge gt hat lVert lambda langle le left "
    "lvert mathbf mathrm mu nabla ne overline partial pi qquad quad rVert rangle rho right "
    "rvert sigma sqrt sum theta tilde times top varepsilon varphi"
)


def test_command_succeeds_and_output_matches_committed_page(tmp_path):
    page_path = tmp_path / "proof.md"
    command = [sys.executable, "-m", "proofs", "--page", page_path]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\n  ok ") == sum(len(chapter.steps) for chapter in CHAPTERS)
    assert page_path.read_text("utf-8") == PAGE_PATH.read_text("utf-8"), "run `make proofs`"


def test_failed_step_is_reported_and_no_page_is_written(tmp_path, capsys):
    first_step, second_step, *_ = CHAPTERS[0].steps
    false_step = replace(
        first_step, claims=(replace(first_step.claims[0], rhs=-first_step.claims[0].rhs),)
    )
    page_path = tmp_path / "proof.md"
    assert (
        main(["--page", str(page_path)], [replace(CHAPTERS[0], steps=(false_step, second_step))])
        == 1
    )
    output = capsys.readouterr().out
    assert "FAIL 1.1" in output
    assert "ok   1.2" in output
    assert not page_path.exists()


def test_page_path_in_missing_directory_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--page", str(tmp_path / "missing" / "proof.md")])
    assert "existing directory" in capsys.readouterr().err


def test_all_math_is_fenced_and_uses_supported_macros():
    math_pattern = re.compile(r"```math\n.*?\n```|\$`[^`\n]+`\$", re.DOTALL)
    text = PAGE_PATH.read_text("utf-8")
    assert not re.search(r"[$\\]", math_pattern.sub("", text))
    for formula in math_pattern.findall(text):
        assert set(re.findall(r"\\([A-Za-z]+)", formula)) <= set(SUPPORTED_MACROS.split()), formula
        assert formula.count("{") == formula.count("}"), formula
        assert not re.search("[<>]", formula), formula
