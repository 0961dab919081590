"""The circuit constant on drawn graphs, and the solver on drawn networks."""

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ineq.linalg import network
from tests import dense_circuit
from tests.oracle import assert_close
from tests.properties import expected_values, patches
from tests.properties.assertions import GRAPH_CASES, assert_matches_dense_circuit, mutation_settings
from tests.properties.cases import cases, graph_cases, solver_methods
from tests.properties.comparison import ReportFields, assert_fields_close, extract_fields


def measure_fields(case, constant="circuit"):
    report = case.check(constant=constant)
    assert report.verdict != "violated"
    return extract_fields(report)


@mutation_settings
@given(GRAPH_CASES, solver_methods)
def test_graph_matches_dense_circuit(case, method):
    assert_matches_dense_circuit(case, method)


@given(cases(), solver_methods)
def test_circuit_equals_layerwise_on_plain_chain(case, method):
    with patches.force_solver_method(method):
        actual, layerwise = measure_fields(case), measure_fields(case, "layerwise")
    expected_fields = {
        name: value for name, value in layerwise.items() if "product_norm" not in name
    }
    assert_fields_close(
        actual, expected_fields, case, lambda case: measure_fields(case, "layerwise")
    )


@given(graph_cases())
def test_circuit_lies_between_layerwise_and_optimal(case):
    case = replace(case, f=None)  # An f may exclude positions, which `optimal` never does.
    layerwise, actual, optimal = (
        measure_fields(case, name) for name in ("layerwise", "circuit", "optimal")
    )
    clamped = {"lhs": layerwise["lhs"].minimum(actual["lhs"])}
    assert_fields_close(layerwise, clamped, case, lambda case: measure_fields(case, "layerwise"))
    upper_bound, extra_rtol = optimal["lhs"], 0.0
    if (upper_bound < actual["lhs"]).any():  # An unresolved `optimal` is 0.
        upper_bound = upper_bound.where(
            upper_bound > 0,
            expected_values.compute_optimal_constant(case) * optimal["input_grad_sq"],
        )
        extra_rtol = expected_values.compute_optimal_rtol(case)
    assert_fields_close(
        actual, {"lhs": actual["lhs"].minimum(upper_bound)}, case, measure_fields, extra_rtol
    )


# A single position is never excluded, and only then is LayerNorm's β a resistor.
SEQUENCE_CASES = graph_cases(positions=True, needs_f=True).filter(lambda case: case.x.shape[1] > 1)


@given(SEQUENCE_CASES, st.integers(1, 9), st.integers(0, 4))
def test_padding_does_not_change_results(case, padding_length, padding_index):
    length = case.x.shape[1]
    padding_index = min(padding_index, length)
    # Copies of an existing position are the worst case: including them would make G singular.
    x = torch.cat(
        [case.x[:, :padding_index], case.x[:, [0] * padding_length], case.x[:, padding_index:]], 1
    )
    unpadded_indices = [
        *range(padding_index),
        *range(padding_index + padding_length, length + padding_length),
    ]
    padded = measure_fields(
        replace(case, x=x, f=lambda output: case.f(output[:, unpadded_indices]))
    )
    unpadded = measure_fields(case)
    names = "lhs", "rhs", "constant", "input_grad_sq"
    padded = ReportFields(padded, padded.unresolved | unpadded.unresolved)
    assert_fields_close(
        padded,
        {name: unpadded[name] for name in names},
        case,
        measure_fields,
        rounded_operand_count=2,
    )


@given(st.data(), st.integers(2, 7))
def test_solver_is_exact_over_wide_range_of_resistances(data, node_count):
    nodes = st.integers(0, node_count - 1)
    exponents = st.floats(-10, 10) | st.floats(-100, 100)
    values = st.one_of(*[exponents.map(lambda p: 10**p)] * 4, st.sampled_from([0.0, np.inf]))
    edges = data.draw(st.lists(st.tuples(nodes, nodes, values), min_size=1, max_size=14))
    edges += [(k, (k + 1) % node_count, 10 ** data.draw(exponents)) for k in range(1, node_count)]
    endpoints, resistances = np.array([e[:2] for e in edges]), np.array([e[2] for e in edges])
    names = [[{0: "x", 1: "out"}.get(node, node) for node in pair] for pair in endpoints.tolist()]
    total, contributions = dense_circuit.solve_network(names, resistances.tolist())
    actual = network.compute_dissipation(endpoints.tolist(), torch.tensor(resistances)[:, None])[
        :, 0
    ]
    assert_close(actual.sum(), total, 1e-13, 0)
    assert_close(actual, contributions, 1e-12, 1e-14 * total)
