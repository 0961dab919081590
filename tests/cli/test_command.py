"""References to user code, option validation, output and exit statuses."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from rich.text import Text

from ineq import Report
from ineq.__main__ import main
from tests.cli.helpers import NETS_SOURCE
from tests.oracle import assert_close, compute_per_sample

FILE_OPTIONS = "--weights model.pt --data x.npy --json"


def test_random_mlp_is_determined_by_the_seed(run_check):
    first, repeated, other = (
        run_check(f"--widths 5,8,2 --json --seed {seed}") for seed in (0, 0, 1)
    )
    assert first.stdout == repeated.stdout != other.stdout
    assert len(Report.from_dict(json.loads(first.stdout)).lhs) == 256


def test_lhs_matches_the_published_formula_and_constants_are_ordered(run_check, model, x):
    expected = compute_per_sample(model, x, layers=True)
    constant = sum(
        (1 + layer.input_norm**2) / (layer.weight_norm * layer.jacobian_norm) ** 2
        for layer in expected.layers
    )
    lhs = {
        name: torch.tensor(
            json.loads(run_check(f"nets:build {FILE_OPTIONS} --constant {name}").stdout)["lhs"]
        )
        for name in ("published", "layerwise", "optimal")
    }
    assert_close(lhs["published"], constant * expected.input_grad_sq, 1e-4)
    assert (lhs["published"] < lhs["layerwise"]).all()
    assert (lhs["layerwise"] < lhs["optimal"]).all()


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("", 3, ["Vacuous", "use --constant circuit"]),
        ("--assume-chain", 1, ["Violated", "--assume-chain counted"]),
        ("--constant optimal", 0, ["Holds", "no --weights"]),
    ],
)
def test_exit_status_matches_the_verdict(run_check, options, status, expected):
    result = run_check(f"nets.py:Skip --input-shape 4 {options}")
    assert (result.status, result.stderr) == (status, "")
    assert all(substring in result.stdout for substring in expected)


def test_model_is_imported_from_a_file_or_a_package(run_check, model, x):
    Path("project").mkdir()
    Path("project/parts.py").write_text(NETS_SOURCE)
    Path("project/json.py").write_text("from parts import build")
    Path("project/relative.py").write_text("from .parts import build")
    for name in "nets.py:instance", "project/json.py:build", "project.relative:build":
        run_check(f"{name} {FILE_OPTIONS}").assert_gradients_match(model, x)
    assert sys.modules["json"] is json
    run_check(f"project/relative.py:build {FILE_OPTIONS}").assert_error("package.module:name")


def test_model_output_is_redirected_to_stderr(run_check, model, x):
    Path("verbose.py").write_text(
        "import os, nets\nprint('one')\nos.write(1, b'two')\nnet = nets.build()\n"
        "net.register_forward_hook(lambda *_: print('three'))"
    )
    result = run_check(f"verbose.py:net {FILE_OPTIONS}")
    result.assert_gradients_match(model, x)
    assert all(word in result.stderr for word in ("one", "two", "three"))


def test_user_defined_f_is_called_with_or_without_targets(run_check, model, x, y):
    Path("objectives.py").write_text(
        "def select_column(u, k=1): return u[:, k]\n"
        "def select_label(u, y): return u.gather(1, y[:, None]).sum()"
    )
    command = "nets.py:build --weights model.pt --data test.npz --json --f"
    result = run_check(f"{command} objectives.py:select_column")
    result.assert_gradients_match(model, x, f=lambda u: u[:, 1])
    result = run_check(f"{command} objectives.py:select_label")
    result.assert_gradients_match(model, x, y, lambda u, y: u[0, y])
    result = run_check(f"{command} torch.nn:CrossEntropyLoss")
    result.assert_gradients_match(model, x, y, F.cross_entropy)


LINEAR_SUBCLASS = (
    "import sys, torch\nclass net(torch.nn.Linear):\n def __init__(self): super().__init__(4, 2)\n"
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nnet = 1 / 0", "at line 2 of user.py: ZeroDivisionError"),
        ("def net(:", "SyntaxError"),
        ("import sys; sys.exit(1)", "sys.exit(1)"),
        ("import sys; sys.exit(0)", "__main__"),
        ("def other(): pass", "no attribute 'net'. It defines 'other'"),
        ("def net(width): pass", "--arg"),
        ("def net(): return 1, 2", "a tuple, not a torch.nn.Module"),
        (LINEAR_SUBCLASS + " def forward(self, x): raise EOFError('no more')", "no more"),
        (LINEAR_SUBCLASS + " def forward(self, x): sys.exit(1)", "sys.exit(1)"),
    ],
)
def test_user_code_errors_are_reported_with_their_cause(run_check, x, source, expected):
    Path("user.py").write_text(source)
    run_check("user.py:net --data x.npy").assert_error(expected)


def test_traceback_option_prints_the_source_line(run_check, x):
    Path("user.py").write_text("net = 1 / 0")
    result = run_check("user.py:net --data x.npy --traceback")
    assert result.status == 2
    assert "net = 1 / 0" in result.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--json", "No model"),
        ("x.npy --data x.npy", "checkpoint with --weights"),
        ("absent.py:net --data x.npy", "no such file"),
        ("nets.py:build", "--input-shape"),
        ("nets.py:build --data x.npy --activation relu", "--activation applies only"),
        ("nets.py:build --data x.npy --arg hidden", "NAME=VALUE"),
        ("nets.py:build --data x.npy --arg hidden=false", "ambiguous"),
        ("nets.py:instance --data x.npy --arg hidden=3", "takes no --arg"),
        ("--widths 4,2 --data x.npy --targets x.npy", "--targets applies only"),
        ("--widths 4,2 --data x.npy --divide-by 0", "positive"),
        ("--widths 4,2 --constant optimal --assume-chain", "--assume-chain"),
        ("--widths 4x2", "--widths is '4x2'"),
        ("--widths 60000,60000", "the limit is 268,435,456"),
        ("--widths 784,2 --samples 1000000", "the limit is 268,435,456"),
        ("--widths 4", "an input and an output"),
        ("--widths 4,2 --f mse", "mse_loss"),
        ("--widths 4,2 --f mse_loss", "requires targets"),
        ("--widths 4,2 --device gpu", "--device gpu"),
    ],
)
def test_invalid_options_are_rejected_without_output(run_check, x, line, expected):
    result = run_check(line)
    result.assert_error(expected)
    assert result.stdout == ""


def test_usage_errors_exit_with_2(run_check):
    assert [run_check(line).status for line in ("--width 4,2", "--widths 4,2 --constant best")] == [
        2,
        2,
    ]


def test_markup_and_escape_codes_in_keys_are_printed_literally(run_check):
    name = "[bold red]a[/]:smile:\x1b[2J"
    torch.save({f"{name}.weight": torch.ones(2, 4)}, "linear.pt")
    torch.save({name: torch.ones(2)}, "invalid.pt")
    success, failure = run_check("--weights linear.pt"), run_check("--weights invalid.pt")
    assert success.stdout.count(r"[bold red]a[/]:smile:\x1b[2J") == 2
    failure.assert_error(r"[bold red]a[/]:smile:\x1b[2J")
    assert "\x1b" not in success.stdout + failure.stderr


def test_terminal_output_is_colored_and_wrapped(run_check, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "60", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    stdout = run_check("--widths 4,3,2 --samples 4").stdout
    assert "\x1b[1;32mHolds" in stdout
    assert max(len(Text.from_ansi(line)) for line in stdout.splitlines()) <= 60


def test_plot_is_written_without_leaving_temporary_files(run_check):
    assert run_check("--widths 4,3,2 --samples 4 --plot report.svg").status == 0
    assert Path("report.svg").read_text().rstrip().endswith("</svg>")
    assert sorted(os.listdir()) == ["nets.py", "report.svg"]


@pytest.mark.parametrize("path", ["report.docx", "report", "absent/report.png", "nets.py/a.png"])
def test_invalid_plot_path_is_rejected_before_loading(run_check, path):
    run_check(f"--weights absent.pt --plot {path}").assert_error(path)


def test_failed_plot_preserves_the_existing_file(run_check, monkeypatch):
    def raise_disk_full(figure, path):
        path.write_text("partial")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", raise_disk_full)
    Path("report.png").write_text("old")
    run_check("--widths 4,2 --samples 4 --plot report.png").assert_error("No space left")
    assert Path("report.png").read_text() == "old"
    assert sorted(os.listdir()) == ["nets.py", "report.png"]


@pytest.mark.parametrize("package", ["typer", "rich", "safetensors"])
def test_missing_dependency_names_the_cli_extra(monkeypatch, capfd, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["--help"]) == 2
    assert "The ineq command needs the 'cli' extra" in capfd.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_gradients_match_autograd(run_check, model, x):
    run_check(f"nets.py:build {FILE_OPTIONS} --device cuda").assert_gradients_match(model, x)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--weights absent.pt --weights=model.pt", "--weights is passed more than once"),
        ("--seed 1 --seed 1", "--seed is passed more than once"),
        ("--json --json", "--json is passed more than once"),
        ("--arg hidden=6 --arg hidden=7", "sets hidden more than once"),
        ("--f ''", "--f is empty"),
    ],
)
def test_repeated_and_empty_options_are_rejected(run_check, model, x, options, expected):
    result = run_check(f"nets.py:build --data x.npy {options}")
    assert (result.status, result.stdout) == (2, "")
    assert expected in Text.from_ansi(result.stderr).plain


def test_multiple_args_are_passed_to_the_factory(run_check, model, x):
    model[1] = torch.nn.ELU()
    result = run_check(f"nets.py:build {FILE_OPTIONS} --arg hidden=6 --arg activation=ELU")
    result.assert_gradients_match(model, x)


@pytest.mark.parametrize(
    ("line", "expected", "unexpected"),
    [
        ("nets.py --weights model.pt --data x.npy", "file.py:name", "with --weights"),
        ("nets.py:build --data x.npy --arg activation=Soft", "'activation'", "as --arg"),
        (f"nets.py:build {FILE_OPTIONS} --arg hidden=7", "[7, 4] in the model", "with --arg"),
        (
            f"nets.py:build {FILE_OPTIONS} --weights-key 0",
            "change --weights-key",
            "pass a key prefix",
        ),
        ("nets.py:build --weights module.pt --data x.npy", "state_dict()", "model's class"),
        ("nets.py:build --weights two.pt --weights-key c --data x.npy", "of 'c'", "with --weights"),
        ("--widths 4,3 --data test.npz --x-key z", "Correct --x-key", "Select an array"),
        ("--widths 4,3 --data test.npz --f nll_loss --y-key z", "Correct --y-key", "Pass --y-key"),
        ("user.py:net --data x.npy --traceback", "ZeroDivisionError", "Add --traceback"),
    ],
)
def test_error_hint_omits_options_already_passed(run_check, model, y, line, expected, unexpected):
    torch.save(model, "module.pt")
    torch.save({"a": model.state_dict(), "b": model.state_dict()}, "two.pt")
    Path("user.py").write_text(LINEAR_SUBCLASS + " def double(self): 1 / 0\n float = double")
    result = run_check(line)
    message = result.stderr.rpartition("\nError: ")[2]
    assert result.status == 2
    assert expected in message
    assert unexpected not in message


HUGE_ALLOCATION = "torch.empty(2**60, dtype=torch.uint8)"


@pytest.mark.parametrize(
    "source",
    [
        f"import torch\n{HUGE_ALLOCATION}",
        "def net(): bytearray(2**60)",
        "import torch\ndef net(): raise torch.OutOfMemoryError('CUDA stdout of memory.')",
        f"{LINEAR_SUBCLASS} def forward(self, x): bytearray(2**60)",
    ],
)
def test_out_of_memory_in_user_code_is_reported_as_such(run_check, x, source):
    Path("user.py").write_text(source)
    run_check("user.py:net --data x.npy").assert_error("Error: Out of memory")


def test_out_of_memory_in_torch_load_is_not_reported_as_corruption(
    run_check, model, x, monkeypatch
):
    monkeypatch.setattr(torch, "load", lambda *_, **__: eval(HUGE_ALLOCATION))
    run_check(f"nets.py:build {FILE_OPTIONS}").assert_error("Error: Out of memory")
