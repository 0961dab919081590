"""`--at`, which uses the output of a submodule as x."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ineq import check
from tests.cli.helpers import mark_exhaustive
from tests.oracle import assert_close, compute_per_sample

TABULAR_SOURCE = """
import torch
from torch import nn

class TabularModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.columns = nn.ModuleDict({"city": nn.Embedding(7, 2), "job": nn.Embedding(7, 3)})
        self.head = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
        self.unused = nn.Linear(1, 1)

    def embed(self, ids):
        return torch.cat([self.columns.city(ids[:, 0]), self.columns.job(ids[:, 1])], 1)

    def forward(self, ids):
        return self.head(self.embed(ids))
"""
IDS, LABELS = torch.tensor([[0, 6], [3, 1], [3, 3], [5, 2]]), torch.tensor([0, 2, 1, 1])
COMMAND = "table.py:TabularModel --weights table.pt --data ids.npz"


@pytest.fixture
def tabular_model(working_directory):
    Path("table.py").write_text(TABULAR_SOURCE)
    exec(TABULAR_SOURCE, namespace := {})
    model = namespace["TabularModel"]()
    torch.save(model.state_dict(), "table.pt")
    np.savez("ids.npz", x=IDS, y=LABELS)
    return model


@pytest.mark.parametrize("dtype", ["int64", "uint16", *map(mark_exhaustive, ["int32", "uint8"])])
def test_integer_ids_are_unscaled_and_embeddings_are_x(run_check, tabular_model, dtype):
    np.savez("ids.npz", x=IDS.numpy().astype(dtype), y=LABELS)
    result = run_check(f"{COMMAND} --at columns.city --at columns.job --f cross_entropy --json")
    assert result.status == 0, result.stderr
    report = json.loads(result.stdout)
    expected = compute_per_sample(
        tabular_model.head, tabular_model.embed(IDS), LABELS, F.cross_entropy
    )
    assert_close(report["input_grad_sq"], expected.input_grad_sq, 1e-4)
    assert_close(
        report["rhs"], compute_per_sample(tabular_model, IDS, LABELS, F.cross_entropy).rhs, 1e-4
    )
    assert "x is the output of 'columns.city', 'columns.job'" in result.stderr
    assert "int64, unscaled" in result.stderr and "Rounded" not in result.stderr


@pytest.mark.parametrize("model_option", ["nets.py:build", "--activation tanh"])
def test_divide_by_applies_together_with_at(run_check, model, model_option):
    pixels = torch.randint(256, (5, 4), dtype=torch.uint8)
    np.save("pixels.npy", pixels)
    result = run_check(
        f"{model_option} --weights model.pt --data pixels.npy --divide-by 255 --at 0 --json"
    )
    assert result.status == 0, result.stderr
    report, x = json.loads(result.stdout), pixels / 255
    expected = compute_per_sample(nn.Sequential(*model[1:]), model[0](x))
    assert_close(report["input_grad_sq"], expected.input_grad_sq, 1e-4)
    assert_close(report["rhs"], compute_per_sample(model, x).rhs, 1e-4)


def test_mlp_rejects_integer_ids(run_check, tabular_model):
    run_check("--widths 2,4,3 --data ids.npz --at 0").assert_error("--divide-by")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["'columns.city', 'columns.job' with --at"]),
        ("--at city", ["--at city is not a submodule", "such as 'columns.city'."]),
        ("--at unused", ["'unused'", "named in --at,", "did not run"]),
        ("--at columns.job --at head", ["'head'", "--at", "depends on 'columns.job'"]),
        ("--at head --at head", ["'head' more than once"]),
    ],
)
def test_errors_name_the_option_instead_of_the_keyword(run_check, tabular_model, options, expected):
    result = run_check(f"{COMMAND} {options}")
    result.assert_error(*expected)
    assert "at=" not in result.stderr


def test_empty_submodule_name_is_rejected(run_check, tabular_model):
    result = run_check(f"{COMMAND} --at ''")
    assert result.status == 2 and "--at is empty" in result.stderr


def test_circuit_constant_at_embeddings_matches_check(run_check, tabular_model):
    command = f"{COMMAND} --at columns.city --at columns.job --constant circuit"
    result = run_check(f"{command} --json")
    assert result.status == 0, result.stderr
    expected = check(tabular_model, IDS, at=[*tabular_model.columns.values()], constant="circuit")
    assert_close(json.loads(result.stdout)["lhs"], expected.lhs, 1e-12)
    run_check(f"{command} --assume-chain").assert_error("--assume-chain applies only")
