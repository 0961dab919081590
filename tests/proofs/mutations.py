"""Mutation operators for formulas, and a numerical equality test that needs no normal form."""

import random

from sympy import Dummy, Idx, Indexed, IndexedBase, Mul, Rational, Sum, Symbol

from proofs.expressions import evaluate_expr, expand_names

# All dimensions are equal, so that a formula with swapped indices can still be evaluated. With a
# dimension of 2, the gradient through batch normalisation would be zero.
DIMENSION = 3


def flip_signs(expr, bound_indices):
    if expr.is_Add:
        yield from (expr - 2 * term for term in expr.args)
    elif not bound_indices:
        yield -expr


def drop_factors(expr, bound_indices):
    if expr.is_Mul:
        yield from (Mul(*expr.args[:n], *expr.args[n + 1 :]) for n in range(len(expr.args)))
    elif expr.is_Pow:
        yield expr.base


def swap_indices(expr, bound_indices):
    if isinstance(expr, Indexed):
        yield expr.base[expr.indices[::-1]]
        yield from (expr.base[(other, *expr.indices[1:])] for other in bound_indices)


MUTATIONS = (flip_signs, drop_factors, swap_indices)


def iter_mutants(expr, mutate, bound_indices=()):
    """Yield `expr` with `mutate` applied to one subexpression, for each subexpression in turn."""
    yield from mutate(expr, bound_indices)
    if isinstance(expr, Sum):
        for summand in iter_mutants(expr.function, mutate, (*bound_indices, *expr.variables)):
            yield Sum(summand, *expr.limits)
    elif expr.is_Add or expr.is_Mul or expr.is_Pow:
        for n, arg in enumerate(expr.args[:1] if expr.is_Pow else expr.args):
            for mutant in iter_mutants(arg, mutate, bound_indices):
                yield expr.func(*expr.args[:n], mutant, *expr.args[n + 1 :])


def is_numerically_equal(left, right):
    """Return whether `left` = `right` at two random points, with sums expanded term by term."""
    difference = expand_names(left) - expand_names(right)
    points = (_make_random_point(difference, seed) for seed in range(2))
    return all(abs(complex(evaluate_expr(difference, point).evalf(30))) < 1e-20 for point in points)


def _make_random_point(expr, seed):
    generator = random.Random(seed)

    def draw_array(rank):
        if rank == 0:
            return Rational(generator.randint(1, 99), 17)
        return [draw_array(rank - 1) for _ in range(DIMENSION)]

    def sort_atoms(atoms):
        return sorted(atoms, key=lambda atom: atom.sort_key())

    labels = {base.label for base in expr.atoms(IndexedBase)}
    scalars = [s for s in sort_atoms(expr.atoms(Symbol) - labels) if not isinstance(s, Dummy)]
    point = {symbol: DIMENSION if symbol.is_integer else draw_array(0) for symbol in scalars}
    point |= {entry.base: draw_array(entry.rank) for entry in sort_atoms(expr.atoms(Indexed))}
    # Free indices coincide at the first point and vary at the second.
    return point | {
        idx: 1 + n * seed % DIMENSION for n, idx in enumerate(sort_atoms(expr.atoms(Idx)))
    }
