"""Compare a circuit report with the dense reference computation."""

import copy
from contextlib import nullcontext

import torch

from tests import dense_circuit, solver_overrides
from tests.oracle import assert_close
from tests.properties import patches

RTOL = {torch.float32: 1e-4, torch.float64: 5e-9}
SOLVER_CONTEXTS = {
    "cheapest": nullcontext,
    "exact": lambda: solver_overrides.override_options(method="exact"),
    "iterative": lambda: solver_overrides.override_options(method="iterative"),
    "in chunks": lambda: patches.force_chunk_size(2),
}


def select_samples(x, index):
    return tuple(part[index] for part in x) if isinstance(x, tuple) else x[index]


def to_float64(x):
    if isinstance(x, tuple):
        return tuple(map(to_float64, x))
    return x.double() if x is not None and x.is_floating_point() else x


def compute_expected_circuit(model, x, y, f, edges):
    return dense_circuit.compute_constant(
        copy.deepcopy(model).double(), to_float64(x), to_float64(y), f, edges
    )


def assert_circuit_matches(report, expected, rtol):
    assert report.holds
    assert_close(report.constant, expected.constant, rtol)
    layers_by_name, zeros = report.layers_by_name, 0 * report.lhs
    contributions = {
        name: zeros if layer.lhs is None else layer.lhs for name, layer in layers_by_name.items()
    }
    assert_close(sum(contributions.values()), report.lhs, 1e-12)
    assert {
        name for name, resistance in expected.resistance.items() if resistance.any()
    } <= layers_by_name.keys()
    for name, layer in layers_by_name.items():
        assert_close(layer.resistance, expected.resistance.get(name, 0), rtol)
        assert_close(
            contributions[name], expected.contribution.get(name, 0) * report.input_grad_sq, 4 * rtol
        )
        assert layer.excluded or layer.resistance.any() or not report.input_grad_sq.any()
