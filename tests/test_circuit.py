"""The circuit constant matches a dense computation on manually specified circuits."""

from functools import cache

import pytest
import torch

import ineq
from tests import circuit_cases
from tests.circuit_cases import CASES
from tests.circuit_helpers import (
    RTOL,
    SOLVER_CONTEXTS,
    assert_circuit_matches,
    compute_expected_circuit,
    select_samples,
)
from tests.oracle import assert_close


@cache
def compute_expected_case_circuit(name, has_f):
    case, x = circuit_cases.build_case(name, torch.float32)
    return compute_expected_circuit(case.model, x, None, case.f if has_f else None, case.edges)


@pytest.mark.parametrize("solver_context", SOLVER_CONTEXTS)
@pytest.mark.parametrize("dtype", RTOL)
@pytest.mark.parametrize("has_f", [False, True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering
def test_circuit_matches_dense_computation(name, has_f, dtype, solver_context):
    case, x = circuit_cases.build_case(name, dtype)
    f = case.f if has_f else None
    with SOLVER_CONTEXTS[solver_context]():
        report = ineq.check(case.model, x, f=f, constant="circuit", **case.options)
    assert_circuit_matches(report, compute_expected_case_circuit(name, has_f), RTOL[dtype])
    for layer_name, reason in case.exclusions.items():
        assert reason in report.layer(layer_name).excluded


@pytest.mark.exhaustive  # The test above covers the values, and tests/properties the ordering.
@pytest.mark.parametrize("name", CASES)
def test_circuit_lies_between_layerwise_and_optimal(name):
    case, x = circuit_cases.build_case(name, torch.float64)
    layerwise, circuit, optimal = (
        ineq.check(case.model, x, constant=constant, **case.options).lhs
        for constant in ("layerwise", "circuit", "optimal")
    )
    assert (layerwise <= circuit * (1 + 1e-9)).all() and (circuit <= optimal * (1 + 1e-9)).all()


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("interface", ["penalty without f", "penalty", "record"])
@pytest.mark.parametrize("dtype", RTOL)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering
def test_bound_penalty_equals_mean_lhs(name, dtype, interface, batch_size):
    case, x = circuit_cases.build_case(name, dtype)
    options = {"constant": "circuit", **case.options}
    f, inputs = (
        None if interface == "penalty without f" else case.f,
        select_samples(x, slice(batch_size)),
    )
    lhs = ineq.check(case.model, x, f=f, **options).lhs
    if interface == "record":
        with ineq.record(case.model) as step:
            loss = f(case.model(*inputs if case.ids is not None else [inputs])).mean()
        value = step.penalty(loss, kind="bound", **options)
    else:
        value = ineq.penalty(case.model, inputs, f=f, kind="bound", **options)
    assert_close(value.detach(), lhs[:batch_size].mean(), RTOL[dtype])
