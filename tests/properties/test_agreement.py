"""`check` matches three independent computations."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ineq
from tests.properties import mpmath_reference, patches
from tests.properties.assertions import (
    CHAIN_CASES,
    EXCLUSION_CASES,
    assert_matches_reference,
    assert_only_valid_terms_included,
    mutation_settings,
)
from tests.properties.cases import CONSTANTS, cases, solver_methods
from tests.properties.comparison import assert_fields_close, extract_fields
from tests.properties.expected_values import compute_optimal_rtol


@pytest.mark.parametrize("method", ["exact", "iterative"])
@mutation_settings
@given(case=CHAIN_CASES)
def test_chain_matches_reference(method, case):
    assert_matches_reference(case, method)


@settings(max_examples=max(4, settings().max_examples // 20))
@given(cases(min_depth=2, max_depth=3, min_width=130, max_width=260, samples=(1, 2)))
def test_wide_chain_matches_reference_with_default_solver(case):
    assert_matches_reference(case, None)


@mutation_settings
@given(EXCLUSION_CASES, solver_methods, st.sampled_from(CONSTANTS[:2]))
def test_exactly_the_valid_terms_are_included(case, method, constant):
    assert_only_valid_terms_included(case, method, constant)


@pytest.mark.parametrize("constant", ["published", "layerwise", "optimal"])
@given(data=st.data(), method=solver_methods)
def test_small_chain_matches_fifty_digit_reference(constant, data, method):
    # A last bias makes K positive definite, which the 50-digit Cholesky factor needs.
    biases = {"biases": ["normal", "zero", "saturated"]} if constant == "optimal" else {}
    case = data.draw(cases(max_depth=3, max_width=3, samples=(1, 2), **biases))
    with patches.force_solver_method(method):
        report = case.check(constant=constant)
    compute_expected = partial(mpmath_reference.compute_fields, constant=constant)
    extra_rtol = compute_optimal_rtol(case) if constant == "optimal" else 0.0
    assert_fields_close(
        extract_fields(report), compute_expected(case), case, compute_expected, extra_rtol
    )


@pytest.mark.parametrize(("method", "uses_lanczos"), [("exact", False), ("iterative", True)])
def test_forced_solver_method_is_used(method, uses_lanczos):
    with patches.force_solver_method(method), patches.spy_on_lanczos() as spy:
        ineq.check(ineq.MLP([6, 8, 8, 3], "tanh"), torch.randn(4, 6))
    assert spy.called == uses_lanczos
