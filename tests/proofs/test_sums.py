"""Test the normal form on edge cases of index renaming, index capture and summation order."""

import pytest
from sympy import KroneckerDelta, Sum, Symbol, sqrt

from proofs.claims import is_provably_nonnegative
from proofs.expressions import differentiate, make_array, make_dimension, make_index, sum_over
from proofs.sums import is_provably_equal

p, q = make_dimension("p"), make_dimension("q")
i, j, k = make_index("i", p), make_index("j", p), make_index("k", q)
a, u, v = map(make_array, "auv")
U = sum_over(lambda i: u[i], i)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (sum_over(lambda i, j: a[i, j], i, j), sum_over(lambda i, j: a[j, i], i, j)),
        (sum_over(lambda i, k: a[i, k], i, k), sum_over(lambda k, i: a[i, k], k, i)),
        (sum_over(lambda i, j: u[i] * u[j], i, j), U**2),
        (sum_over(lambda i: u[j], i), p * u[j]),
        (sum_over(lambda i: KroneckerDelta(i, j) * u[i], i), u[j]),
        (sum_over(KroneckerDelta, i, j), p),
    ],
)
def test_true_identities_are_proved(left, right):
    assert is_provably_equal(left, right)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (sum_over(lambda i: u[i] ** 2, i), U**2),
        (sum_over(lambda k: u[k], k), U),
        (sum_over(lambda i, j: a[i, j] ** 2, i, j), sum_over(lambda i, j: a[i, j] * a[j, i], i, j)),
        (sum_over(lambda i, j: a[i, j] * u[i], i, j), sum_over(lambda i, j: a[i, j] * u[j], i, j)),
        (sum_over(lambda i: KroneckerDelta(i, k) * u[i], i), u[k]),  # k may exceed p.
        (
            sum_over(lambda n: u[n] * v[i], i),
            sum_over(lambda i: u[i] * v[i], i),
        ),  # i must not be captured.
        (sqrt(U**2), U),
    ],
)
def test_false_identities_are_rejected(left, right):
    assert not is_provably_equal(left, right)


def test_unsupported_sums_raise():
    n = Symbol("n", integer=True)
    with pytest.raises(ValueError, match="whole range"):
        is_provably_equal(Sum(u[n], (n, 2, p)), U)
    with pytest.raises(ValueError, match="not a polynomial"):
        is_provably_equal(sum_over(lambda i: 1 / sum_over(lambda j: a[i, j], j), i), U)


def test_derivative_with_respect_to_bound_index_raises():
    with pytest.raises(ValueError, match="summed over"):
        differentiate(U, u[U.variables[0]])


def test_only_real_squares_are_accepted_as_nonnegative():
    assert is_provably_nonnegative(sum_over(lambda i: (u[i] - v[i]) ** 2, i) / p)
    for expr in (U, U**3, u[i] * v[i], u[i] ** 2 - v[i] ** 2, (1 + sqrt(u[i])) ** 2):
        assert not is_provably_nonnegative(expr)
