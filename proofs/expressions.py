"""Constructors for formulas over arrays with symbolic dimensions."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from typing import Any

from sympy import Add, Dummy, Expr, Idx, Indexed, IndexedBase, Sum, Symbol, sqrt, sympify

from .assumptions import Assumption
from .latex import format_latex

Entries = Callable[..., Expr]
"""An array, represented as a function from indices to the entry."""


class NamedExpr(Dummy):
    """An expression that is printed as its LaTeX `label` and checked as its `value`.

    `dependencies` are the formulas that it was derived from. `assumption` is the premise that
    `value` requires, if any.
    """

    value: Expr
    dependencies: tuple[Expr, ...]
    assumption: Assumption | None

    def __new__(cls, label: str, value: Expr, assumption: Assumption | None = None) -> "NamedExpr":
        self = super().__new__(cls, label)
        self.value = sympify(value)
        self.dependencies = (self.value,)
        self.assumption = assumption
        return self


def make_dimension(name: str) -> Symbol:
    return Symbol(name, integer=True, positive=True)


def make_array(name: str) -> IndexedBase:
    return IndexedBase(name, real=True)


def make_nonnegative_array(label: str) -> IndexedBase:
    """Return an array of nonnegative entries, such as one norm per layer."""
    return IndexedBase(Symbol(label), nonnegative=True)


def make_index(name: str, length: Expr) -> Idx:
    """Return an index over 1..`length` that differs from every other, whatever its `name`."""
    return Idx(Dummy(name, integer=True), (1, length))


def copy_index(source: Idx) -> Idx:
    return make_index(source.label.name, source.upper)


def sum_over(entries: Entries, *indices: Idx) -> Sum:
    """Sum `entries` over copies of `indices`, so that no free index is captured."""
    bound_indices = [copy_index(idx) for idx in indices]
    return Sum(entries(*bound_indices), *((idx, 1, idx.upper) for idx in reversed(bound_indices)))


def make_norm(label: str, entries: Entries, *indices: Idx) -> NamedExpr:
    """Return the Euclidean norm of a vector, or the Frobenius norm of a matrix."""
    return NamedExpr(
        rf"\lVert {label} \rVert",
        sqrt(sum_over(lambda *multi_index: entries(*multi_index) ** 2, *indices)),
    )


def make_inner_product(label: str, left: Entries, right: Entries, idx: Idx) -> NamedExpr:
    return NamedExpr(rf"\langle {label} \rangle", sum_over(lambda k: left(k) * right(k), idx))


def make_entry_sum(label: str, entries: Entries, idx: Idx) -> NamedExpr:
    return NamedExpr(rf"\langle \mathbf{{1}}, {label} \rangle", sum_over(entries, idx))


@cache
def expand_names(expr: Expr) -> Expr:
    """Return `expr` with every `NamedExpr` recursively replaced by its value."""
    return expr.xreplace({name: expand_names(name.value) for name in expr.atoms(NamedExpr)})


def differentiate(quantity: Expr, variable: Expr) -> NamedExpr:
    """Return the partial derivative of `quantity` with respect to `variable`, computed by sympy."""
    formula = expand_names(quantity)
    bound_indices = {idx for inner_sum in formula.atoms(Sum) for idx in inner_sum.variables}
    if bound_indices & variable.atoms(Idx):
        raise ValueError(
            f"the index of variable={variable} is summed over, so sympy's result is wrong"
        )
    label = rf"\frac{{\partial {format_latex(quantity)}}}{{\partial {format_latex(variable)}}}"
    derivative = NamedExpr(label, formula.diff(variable))
    derivative.dependencies = (quantity,)
    return derivative


def evaluate_expr(expr: Expr, values: Mapping[Expr, Any]) -> Expr:
    """Evaluate `expr` at `values`, expanding sums term by term. Arrays are nested sequences."""
    if expr in values:
        return sympify(values[expr])
    if isinstance(expr, NamedExpr):
        return evaluate_expr(expr.value, values)
    if isinstance(expr, Indexed):
        entry = values[expr.base]
        for idx in expr.indices:
            entry = entry[values[idx] - 1]
        return sympify(entry)
    if isinstance(expr, Sum):
        ranges = [range(low, evaluate_expr(high, values) + 1) for _, low, high in expr.limits]
        points = (
            dict(zip(expr.variables, multi_index, strict=True)) for multi_index in product(*ranges)
        )
        return Add(*(evaluate_expr(expr.function, {**values, **point}) for point in points))
    return expr.func(*(evaluate_expr(arg, values) for arg in expr.args)) if expr.args else expr
