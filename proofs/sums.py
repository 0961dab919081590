"""A normal form for sums of symbolic length, which decides the identities that sympy cannot.

`simplify` neither swaps sums nor renames their indices. This module expands products, moves
factors out of sums whose index they do not contain, contracts Kronecker deltas, and gives the
remaining sums canonical indices. Each rule preserves the value, so the procedure is sound but
incomplete: it may reject a true identity, but never accepts a false one.
"""

from functools import cache
from itertools import permutations, product

from sympy import (
    Add,
    Dummy,
    Expr,
    Function,
    Idx,
    KroneckerDelta,
    Mul,
    Sum,
    default_sort_key,
    expand,
    numer,
    together,
)

from .expressions import copy_index, expand_names, make_index


class UnsupportedSumError(ValueError):
    """A sum that the rules of the normal form do not cover."""


def is_provably_equal(left: Expr, right: Expr) -> bool:
    """Return whether `left` = `right` for all dimensions and entries where both are defined."""
    difference = normalize_expr(expand_names(left - right))
    # Equal sums have the same normal form, so each can be replaced by a symbol.
    placeholders = {atom: Dummy() for atom in difference.atoms(Sum, Function)}
    return bool(expand(numer(together(difference.xreplace(placeholders)))) == 0)


@cache
def normalize_expr(expr: Expr) -> Expr:
    """Return `expr` as a sum of products in which every `Sum` is canonical and irreducible."""
    if expr.is_Add:
        return Add(*map(normalize_expr, expr.args))
    if expr.is_Mul:
        return _expand_product([normalize_expr(factor) for factor in expr.args])
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return _expand_product([normalize_expr(expr.base)] * int(expr.exp))
    if expr.is_Pow:
        return normalize_expr(expr.base) ** expr.exp
    if isinstance(expr, Sum):
        summand, bound_indices = _unpack_sum(expr)
        summand = normalize_expr(summand)
        for idx in bound_indices:
            summand = Add(*(_sum_term(term, idx) for term in Add.make_args(summand)))
        return summand
    return expr


def _expand_product(factors: list[Expr]) -> Expr:
    return Add(*(Mul(*combination) for combination in product(*map(Add.make_args, factors))))


def _unpack_sum(sum_expr: Sum) -> tuple[Expr, list[Idx]]:
    """Return the summand and its bound indices, replaced by unique copies."""
    for idx, low, high in sum_expr.limits:
        if not isinstance(idx, Idx) or (low, high) != (1, idx.upper):
            raise UnsupportedSumError(f"{sum_expr} does not run over the whole range of an index")
    renaming = {idx: copy_index(idx) for idx in sum_expr.variables}
    return sum_expr.function.xreplace(renaming), list(renaming.values())


def _sum_term(term: Expr, sum_index: Idx) -> Expr:
    """Return the normal form of `term`, a normalised product, summed over `sum_index`."""
    factors = Mul.make_args(term)
    dependent_factors = [factor for factor in factors if factor.has(sum_index)]
    if not dependent_factors:
        return term * sum_index.upper
    for factor in dependent_factors:
        if (other_index := _find_delta_index(factor, sum_index)) is not None:
            return normalize_expr(term.xreplace({sum_index: other_index}))
    coefficient = Mul(*(factor for factor in factors if factor not in dependent_factors))
    return coefficient * _merge_sums(dependent_factors, sum_index)


def _find_delta_index(factor: Expr, sum_index: Idx) -> Idx | None:
    """Return the index that the Kronecker delta `factor` equates with `sum_index`.

    Return None if `factor` is not such a delta, or if the two indices have different ranges.
    """
    if not isinstance(factor, KroneckerDelta) or sum_index not in factor.args:
        return None
    (other_index,) = set(factor.args) - {sum_index}
    has_same_range = isinstance(other_index, Idx) and other_index.upper == sum_index.upper
    return other_index if has_same_range else None


def _merge_sums(factors: list[Expr], sum_index: Idx) -> Sum:
    """Combine `factors`, which contain `sum_index` and may be sums, into one multiple sum."""
    summands, bound_indices = [], [sum_index]
    for factor in factors:
        base, power = factor.as_base_exp()
        if isinstance(base, Sum) and power.is_Integer and power > 0:
            for summand, indices in (_unpack_sum(base) for _ in range(power)):
                summands.append(summand)
                bound_indices += indices
        elif factor.has(Sum):
            # The canonical indices in `factor` could capture those of the merged sum.
            raise UnsupportedSumError(
                f"cannot sum {factor} over {sum_index}: it is not a polynomial in sums"
            )
        else:
            summands.append(factor)
    return _make_canonical_sum(Mul(*summands), bound_indices)


def _make_canonical_sum(summand: Expr, bound_indices: list[Idx]) -> Sum:
    """Return the sum under the index permutation that sorts first, within groups of equal range."""
    lengths = sorted({idx.upper for idx in bound_indices}, key=default_sort_key)
    groups = [[idx for idx in bound_indices if idx.upper == length] for length in lengths]
    canonical_indices = [
        _get_canonical_index(idx.upper, n) for group in groups for n, idx in enumerate(group)
    ]
    orders = (sum(combination, ()) for combination in product(*map(permutations, groups)))
    candidates = (
        summand.xreplace(dict(zip(order, canonical_indices, strict=True))) for order in orders
    )
    return Sum(
        min(candidates, key=default_sort_key), *((idx, 1, idx.upper) for idx in canonical_indices)
    )


@cache
def _get_canonical_index(length: Expr, position: int) -> Idx:
    return make_index(f"{length}{position}", length)
