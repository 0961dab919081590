"""Example models and assertions that the command's tests share."""

import json
from dataclasses import dataclass

import pytest

from tests.oracle import assert_close, compute_per_sample

NETS_SOURCE = """
import torch
from torch import nn

def build(hidden=6, activation="Tanh"):
    return nn.Sequential(nn.Linear(4, hidden), getattr(nn, activation)(), nn.Linear(hidden, 3))

class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(4, 4)
        nn.init.normal_(self.branch.weight, std=1e-3)

    def forward(self, x):
        return x + self.branch(x)

class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.b(self.a(x).tanh())

instance = build()
"""


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    def assert_gradients_match(self, model, x, y=None, f=None, rtol=1e-4):
        """Assert that the JSON report matches a per-sample autograd loop over `model`."""
        assert self.status == 0, self.stderr
        report, expected = json.loads(self.stdout), compute_per_sample(model.eval(), x, y, f)
        assert_close(report["rhs"], expected.rhs, rtol)
        assert_close(report["input_grad_sq"], expected.input_grad_sq, rtol)

    def assert_error(self, *substrings):
        """Assert status 2 and exactly one error message, with `substrings` and no traceback."""
        assert self.status == 2
        messages = [line for line in self.stderr.splitlines() if line.startswith("Error: ")]
        assert len(messages) == 1
        assert "traceback" not in self.stderr.lower()
        assert all(substring in self.stderr for substring in substrings), self.stderr


def build_net(name="build", **kwargs):
    """Call the class or factory `name` that `NETS_SOURCE` defines."""
    exec(NETS_SOURCE, namespace := {})
    return namespace[name](**kwargs)


def mark_exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)
