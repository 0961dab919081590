"""The bound holds for each term and each constant, and is tight in constructed cases."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ineq.testing import assert_bound_holds
from tests.properties import patches
from tests.properties.cases import CONSTANTS, any_cases, cases, solver_methods
from tests.properties.comparison import assert_fields_close, extract_fields
from tests.properties.expected_values import compute_optimal_rtol


@given(any_cases(), st.sampled_from(CONSTANTS[:2]), solver_methods)
def test_each_term_is_at_most_its_parameter_gradient(case, constant, method):
    with patches.force_solver_method(method):
        fields = extract_fields(assert_bound_holds(case.model, case.x, f=case.f, constant=constant))
    terms = [name for name in fields if name.endswith("_term") and fields[name].any()]
    clamped = {
        name: fields[name].minimum(fields[name.replace("term", "grad_sq")]) for name in terms
    }
    assert_fields_close(
        fields, clamped, case, lambda case: extract_fields(case.check(constant=constant))
    )


@given(any_cases())
def test_constants_hold_and_are_ordered(case):
    reports = {c: assert_bound_holds(case.model, case.x, f=case.f, constant=c) for c in CONSTANTS}
    # The optimal constant is defined as 0 if the output is independent of x, so compare lhs.
    published, layerwise, circuit, optimal = (extract_fields(report) for report in reports.values())

    def assert_at_most(lower, upper, constant, extra_rtol=0.0):
        clamped = {"lhs": lower["lhs"].minimum(upper["lhs"])}
        assert_fields_close(
            lower, clamped, case, lambda c: extract_fields(c.check(constant=constant)), extra_rtol
        )

    assert_at_most(published, layerwise, "published")
    assert_at_most(layerwise, circuit, "layerwise")
    extra_rtol = compute_optimal_rtol(case) if (optimal["lhs"] < circuit["lhs"]).any() else 0.0
    assert_at_most(circuit, optimal, "circuit", extra_rtol)


TIGHT_CASES = {
    "one layer with one output": (cases(max_depth=1, out_features=1), "published"),
    "orthogonal layers that keep their width": (
        st.integers(1, 12).flatmap(
            lambda w: cases(min_width=w, max_width=w, weights="orthogonal", activations="identity")
        ),
        "published",
    ),
    "one output after linear layers of width 1": (
        st.integers(1, 12).flatmap(
            lambda w: cases(in_features=w, max_width=1, activations=["leaky_relu", "identity"])
        ),
        "layerwise",
    ),
    "residual layers of width 1": (
        cases(max_depth=4, max_width=1, skips=True, activations="leaky_relu", biases="normal"),
        "circuit",
    ),
    "any model with one output": (any_cases(out_features=1), "optimal"),
}


@pytest.mark.parametrize("name", TIGHT_CASES)
@given(data=st.data(), method=solver_methods)
def test_constructed_cases_are_tight(name, data, method):
    strategy, constant = TIGHT_CASES[name]
    case = data.draw(strategy)
    with patches.force_solver_method(method):
        report = assert_bound_holds(case.model, case.x, f=case.f, constant=constant)
    has_gradient = (report.input_grad_sq > 0) & (report.rhs > 0)
    expected = {"tightness": has_gradient.to(torch.float64)}
    assert_fields_close(
        extract_fields(report), expected, case, lambda c: extract_fields(c.check(constant=constant))
    )
