"""Strategies and assertions that the property tests share with the mutation tests."""

from functools import partial

from hypothesis import settings

import ineq
from tests.oracle import assert_close
from tests.properties import expected_values, patches
from tests.properties.cases import STRUCTURAL_OPTIONS, any_cases, cases, graph_cases
from tests.properties.comparison import assert_fields_close, extract_fields
from tests.properties.expected_values import compute_valid_terms

CHAIN_CASES = cases() | cases(norms=True) | cases(min_depth=3, min_width=6, max_width=24)
EXCLUSION_CASES = any_cases() | cases(min_depth=3, **STRUCTURAL_OPTIONS)
# test_mutations.py shows that this many examples detect each mutation.
MUTATION_EXAMPLE_COUNT = 40
mutation_settings = settings(max_examples=max(MUTATION_EXAMPLE_COUNT, settings().max_examples))
# The second strategy often draws ties and norms with nonzero gradients, for the quick profile.
GRAPH_CASES = graph_cases(samples=(1, 2)) | cases(
    samples=(1, 2), min_depth=3, max_depth=4, min_width=3, max_width=5, weights="normal",
    biases="normal", activations="silu", max_scale=1, min_scale=1, **STRUCTURAL_OPTIONS
)  # fmt: skip


def compute_reference_fields(case):
    return extract_fields(ineq.reference.check(case.model, case.x, f=case.f))


def assert_matches_reference(case, method):
    with patches.force_solver_method(method):
        report = case.check()
    assert_fields_close(
        extract_fields(report), compute_reference_fields(case), case, compute_reference_fields
    )


def assert_only_valid_terms_included(case, method, constant="published"):
    with patches.force_solver_method(method):
        report = case.check(constant=constant)
    compute_expected = partial(compute_valid_terms, constant=constant)
    assert_fields_close(extract_fields(report), compute_expected(case), case, compute_expected)


def assert_matches_dense_circuit(case, method):
    with patches.force_solver_method(method):
        actual = extract_fields(report := case.check(constant="circuit"))
    assert_fields_close(
        actual,
        expected_values.compute_circuit_fields(case),
        case,
        expected_values.compute_circuit_fields,
    )
    assert report.verdict != "violated"
    assert_close(sum(layer.lhs for layer in report.layers if layer.lhs is not None), report.lhs)
