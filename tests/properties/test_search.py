"""Hypothesis searches for a violation by maximizing tightness."""

import pytest
from hypothesis import Phase, given, settings, target

from ineq.testing import assert_bound_holds
from tests.properties.cases import cases

NON_CHAIN_CASES = {
    "residual": cases(min_depth=2, max_width=4, skips=True),
    "tied": cases(min_depth=3, max_width=4, ties=True),
}


def check_and_target_tightness(case, **options):
    report = assert_bound_holds(case.model, case.x, f=case.f, **options)
    target(report.tightness.max().item(), label="tightness")


@pytest.mark.parametrize("kind", NON_CHAIN_CASES)
def test_search_finds_violation_under_assume_chain(kind):
    drawn_cases = []

    @settings(max_examples=2000, phases=[Phase.generate, Phase.target])
    @given(NON_CHAIN_CASES[kind])
    def search_for_violation(case):
        drawn_cases.append(case)
        check_and_target_tightness(case, assume_chain=True)

    with pytest.raises(AssertionError, match="The bound is violated"):
        search_for_violation()
    counterexample = drawn_cases[-1]
    assert any(layer.skip or layer.tie for layer in counterexample.model.recipe.layers)
    assert counterexample.check().holds


@pytest.mark.parametrize("kind", NON_CHAIN_CASES)
# The test above finds a violation within 200 examples.
@pytest.mark.parametrize("example_count", [20, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_search_finds_no_violation_by_default(kind, example_count):
    search_settings = settings(max_examples=max(example_count, settings().max_examples))
    search_settings(given(NON_CHAIN_CASES[kind])(lambda case: check_and_target_tightness(case)))()
