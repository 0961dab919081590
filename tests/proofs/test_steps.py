"""Every step is accepted, holds at concrete dimensions, and is rejected after a mutation."""

from dataclasses import replace
from itertools import islice

import pytest

from proofs.assumptions import Assumption
from proofs.chapters import CHAPTERS, attention, gradients, networks, summation, terms
from proofs.claims import ElementwiseIdentity, Identity, Inequality, Refutation
from proofs.expressions import NamedExpr, expand_names
from proofs.markdown import enumerate_steps
from tests.proofs.mutations import MUTATIONS, is_numerically_equal, iter_mutants

STEPS = dict(
    pair for n, chapter in enumerate(CHAPTERS, start=1) for pair in enumerate_steps(n, chapter)
)
parametrize_steps = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


def parametrize_claims(*claim_types, exhaustive_steps=()):
    claims = [
        pytest.param(
            claim, id=f"{number}-{n}", marks=[pytest.mark.exhaustive] * (step in exhaustive_steps)
        )
        for number, step in STEPS.items()
        for n, claim in enumerate(step.claims, start=1)
        if isinstance(claim, claim_types)
    ]
    return pytest.mark.parametrize("claim", claims)


@parametrize_steps
def test_step_is_accepted(step):
    assert step.find_failure() is None


@parametrize_claims(Identity, Inequality)
def test_claim_holds_numerically(claim):
    slack = claim.certificate if isinstance(claim, Inequality) else 0
    assert is_numerically_equal(claim.lhs + slack, claim.rhs)


# These two steps are slow to evaluate. test_attention.py mutates them in the default run.
@parametrize_claims(Identity, Inequality, exhaustive_steps=attention.CHAPTER.steps[-2:])
@pytest.mark.parametrize("mutant_count", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_mutated_claim_is_rejected(claim, mutant_count):
    sides = ["lhs", "rhs", "certificate"] if isinstance(claim, Inequality) else ["lhs", "rhs"]
    failures = []
    for side in sides:
        original = expand_names(getattr(claim, side))
        for mutate in MUTATIONS:
            # Skip equivalent mutants, such as a flipped sign under a square.
            mutants = (
                mutant
                for mutant in iter_mutants(original, mutate)
                if not is_numerically_equal(mutant, original)
            )
            failures += [
                replace(claim, **{side: mutant}).find_failure()
                for mutant in islice(mutants, mutant_count)
            ]
    assert failures
    assert all("differ" in str(failure) for failure in failures)


@parametrize_claims(ElementwiseIdentity)
@pytest.mark.parametrize(
    "mutate",
    [
        lambda entry, other: -entry.rhs,
        lambda entry, other: other.rhs,
        lambda entry, other: entry.rhs.replace(
            lambda e: e.is_Function and e.func.__name__.endswith("derivative"), lambda e: 1
        ),
    ],
    ids=["flipped sign", "swapped entry", "dropped derivative"],
)
def test_mutated_network_entry_is_rejected(claim, mutate):
    *others, last = claim.entries
    mutated_claim = replace(claim, entries=(*others, replace(last, rhs=mutate(last, others[0]))))
    assert mutated_claim.find_failure() == f"the two sides differ in entry {len(others)}"


@parametrize_claims(Refutation)
def test_mutated_refutation_is_rejected(claim):
    left, right = claim.expected_values
    assert (
        f"expected {(left + 1, right)}"
        in replace(claim, expected_values=(left + 1, right)).find_failure()
    )
    assert "holds" in Refutation(claim.rhs, claim.lhs, (right, left)).find_failure()
    assert "holds" in Refutation(claim.lhs, claim.lhs, (left, left)).find_failure()
    assert "exact" in replace(claim, lhs=NamedExpr("rounded", float(left))).find_failure()


@parametrize_claims(Inequality)
def test_reversed_inequality_with_negated_certificate_is_rejected(claim):
    reversed_claim = Inequality("s", claim.rhs, claim.lhs, -claim.certificate)
    assert "not built from squares" in reversed_claim.find_failure()


def test_slack_of_false_inequality_is_rejected_as_certificate():
    false_claim = replace(terms.BIAS_TERM, lhs=2 * terms.BIAS_TERM.lhs)
    assert (
        "not built from squares"
        in replace(false_claim, certificate=false_claim.slack).find_failure()
    )


def test_step_fails_if_any_claim_fails_or_claims_are_empty():
    step = gradients.CHAPTER.steps[0]
    false_claim = replace(step.claims[0], rhs=step.claims[1].rhs)
    assert replace(step, claims=(*step.claims, false_claim)).find_failure().startswith("claim 4")
    assert replace(step, claims=()).find_failure()
    assert ElementwiseIdentity("nothing", ()).find_failure()


@parametrize_steps
def test_no_step_divides_by_the_layer_input(step):
    forbidden = (gradients.h, summation.PER_LAYER_NORMS[gradients.H_NORM])
    assert not any(expand_names(divisor).has(*forbidden) for divisor in step.find_divisors())


def test_divisor_inside_named_expression_is_reported():
    quotient = NamedExpr("q", 1 / gradients.h[gradients.n])
    step = replace(gradients.CHAPTER.steps[0], claims=(Identity(quotient, quotient),))
    assert step.find_divisors() == {gradients.h[gradients.n]}


def test_step_inherits_assumptions_of_cited_inequalities():
    assert terms.CHAPTER.steps[0].get_assumptions() == []
    assert summation.CHAPTER.steps[0].get_assumptions() == [
        Assumption.CHAIN_RULE,
        Assumption.SPECTRAL_NORM,
        Assumption.DISTINCT_PARAMETERS,
    ]
    assert all(
        step.get_assumptions() == [Assumption.CONCRETE_SIZES] for step in networks.CHAPTER.steps
    )
