"""Behavior that requires a subprocess: import cost, broken pipes and torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F

from tests.cli.helpers import CommandResult, mark_exhaustive
from tests.oracle import assert_close

COMMAND = [sys.executable, "-m", "ineq"]
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
MODEL_COMMAND = "nets.py:build --weights model.pt --json"
LOSS_COMMAND = f"{MODEL_COMMAND} --data test.npz --f cross_entropy"

# Startup is slow, so two ranks run all commands. The first creates the group, the last destroys it.
RUN_COMMANDS_SOURCE = """
import json, os, sys
import torch.distributed as dist
from ineq.__main__ import main

commands, rank = json.loads(sys.argv[1]), os.environ["RANK"]
init, destroy = dist.init_process_group, dist.destroy_process_group
dist.init_process_group = lambda *args, **kwargs: dist.is_initialized() or init(*args, **kwargs)
dist.destroy_process_group = lambda: name == list(commands)[-1] and destroy()
for name, line in commands.items():
    stem = f"{name}.{rank}"
    with open(f"{stem}.out", "w") as out, open(f"{stem}.err", "w") as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
    with open(f"{stem}.status", "w") as status:
        print(main(["check", *line.format(rank=rank).split()]), file=status)
assert not dist.is_initialized()
"""


def run_process(*arguments, **kwargs):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    kwargs = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | kwargs
    process = subprocess.run(arguments, env=environment, text=True, timeout=120, **kwargs)
    return CommandResult(process.returncode, process.stdout, process.stderr)


@pytest.mark.parametrize("line", ["--help", "check --help"])
def test_help_does_not_import_torch(line):
    result = run_process(sys.executable, "-X", "importtime", "-m", "ineq", *line.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.status == 0
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


@pytest.mark.parametrize(
    ("line", "stream"),
    [
        ("check --widths 4,2", "stdout"),
        ("--help", "stdout"),
        ("check --unknown", "stderr"),
        mark_exhaustive("check --json", "stderr"),
    ],
)
def test_broken_pipe_exits_with_2(line, stream):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_process(*COMMAND, *line.split(), **{stream: writer})
    os.close(writer)
    assert result.status == 2
    assert "Traceback" not in (result.stderr or "")


def assert_matches_single_process(sharded, single, model, x, y):
    sharded.assert_gradients_match(model, x, y, F.cross_entropy)
    assert sharded.stderr.count("Model:") == 1
    report, expected = json.loads(sharded.stdout), json.loads(single.stdout)
    assert_close(report["lhs"], expected["lhs"], 1e-4)
    for layer, expected_layer in zip(report["layers"], expected["layers"], strict=True):
        assert layer["name"] == expected_layer["name"]
        assert_close(layer["jacobian_norm"], expected_layer["jacobian_norm"], 1e-4)


@pytest.mark.exhaustive
def test_torchrun_module_matches_a_single_process(run_check, model, x, y):
    sharded = run_process(*TORCHRUN, "-m", "ineq", "check", *LOSS_COMMAND.split())
    assert_matches_single_process(sharded, run_check(LOSS_COMMAND), model, x, y)


def test_torchrun_merges_shards_and_prints_errors_once(run_check, model, x, y):
    np.save("only0.npy", x)
    np.save("nan.npy", np.where(np.arange(5)[:, None] == 4, np.nan, x.numpy()))
    Path("run_commands.py").write_text(RUN_COMMANDS_SOURCE)
    commands = {
        "loss": LOSS_COMMAND,
        "one": f"{MODEL_COMMAND} --data x.npy --samples 1",
        "nan": f"{MODEL_COMMAND} --data nan.npy",
        "missing": f"{MODEL_COMMAND} --data only{{rank}}.npy",
        "different": "nets.py:build --data x.npy --seed {rank}",
        "vacuous": "nets.py:Skip --data x.npy",
    }
    assert run_process(*TORCHRUN, "run_commands.py", json.dumps(commands)).status == 0

    def read_result(name, rank=0):
        status, *streams = (
            Path(f"{name}.{rank}.{s}").read_text() for s in ("status", "out", "err")
        )
        return CommandResult(int(status), *streams)

    assert_matches_single_process(read_result("loss"), run_check(LOSS_COMMAND), model, x, y)
    read_result("one").assert_gradients_match(model, x[:1])
    read_result("nan").assert_error("in sample 4")
    read_result("missing").assert_error("only1.npy")
    read_result("different").assert_error("different weights")
    assert read_result("vacuous").status == 3
    for name in commands:
        assert read_result(name, rank=1) == CommandResult(read_result(name).status, "", "")
