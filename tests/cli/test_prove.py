"""`ineq prove`."""

import sys
from dataclasses import replace

import pytest

import ineq
from ineq.__main__ import main
from tests.cli.helpers import CommandResult


@pytest.fixture
def run_prove(capfd):
    return lambda line: CommandResult(main(["prove", *line.split()]), *capfd.readouterr())


def test_text_output_uses_each_layers_activation(run_prove):
    result = run_prove("--widths 1,2,1,1 --activation tanh,sigmoid")
    assert (result.status, result.stderr) == (0, "")
    assert "h2[2] = tanh(z1[2])" in result.stdout and "h3[1] = sigmoid(z2[1])" in result.stdout
    assert "df/db3[1] = delta3[1]" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Proved")


def test_latex_output_without_biases(run_prove):
    result = run_prove("--widths 1,1,1 --no-bias --latex")
    assert result.status == 0
    assert result.stdout.startswith(r"\documentclass") and r"\mathrm{relu}" in result.stdout
    assert "w^{(1)}" in result.stdout and "b^{(1)}" not in result.stdout


def test_failed_step_exits_with_1(run_prove, monkeypatch):
    derivation = replace(ineq.proofs.prove([1, 1]), failures=("claim 1", *[None] * 6))
    monkeypatch.setattr(ineq.proofs, "prove", lambda *args, **kwargs: derivation)
    result = run_prove("--widths 1,1")
    assert result.status == 1 and "Not proved" in result.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--widths 784,256,10", "the limit is 128"),
        ("--widths 2,x", "--widths is '2,x'"),
        ("--widths 2,3,1 --activation softmax", "'softmax' is not a known elementwise"),
    ],
)
def test_invalid_network_exits_with_2(run_prove, line, message):
    result = run_prove(line)
    result.assert_error(message)
    assert not result.stdout


def test_missing_sympy_error_names_the_extra(run_prove, monkeypatch):
    monkeypatch.setitem(sys.modules, "sympy", None)
    monkeypatch.delitem(sys.modules, "ineq.proofs", raising=False)
    run_prove("--widths 2,1").assert_error("ineq.proofs needs the 'proofs' extra")
