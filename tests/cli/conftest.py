import sys
from pathlib import Path
from shlex import split

import numpy as np
import pytest
import torch
from torch import nn

from ineq.__main__ import main
from tests.cli.helpers import NETS_SOURCE, CommandResult


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run in a directory that contains `nets.py`, and unload its modules afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)
    Path("nets.py").write_text(NETS_SOURCE)
    initial_modules = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - initial_modules:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


@pytest.fixture
def run_check(capfd):
    def run_command(arguments):
        status = main(["check", *split(arguments)])
        return CommandResult(status, *capfd.readouterr())

    return run_command


@pytest.fixture
def model(working_directory):
    """A model with the architecture of `nets.py:build`, saved in `model.pt`."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    torch.save(model.state_dict(), "model.pt")
    return model


@pytest.fixture
def x(working_directory):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(2))
    np.save("x.npy", x)
    return x


@pytest.fixture
def y(x):
    y = torch.tensor([0, 2, 1, 1, 2])
    np.savez("test.npz", x=x, y=y)
    return y
