"""Format formulas in the subset of LaTeX that GitHub renders."""

import re

from sympy import Expr, Idx, Indexed, KroneckerDelta, Mul, Pow, Sum, Symbol, fraction
from sympy.printing.latex import LatexPrinter


class _GitHubLatexPrinter(LatexPrinter):
    def _print_Symbol(self, symbol: Symbol) -> str:
        return str(symbol.name)  # Names are LaTeX already.

    def _print_Idx(self, index: Idx) -> str:
        return str(index.label.name)

    def _print_Indexed(self, entry: Indexed) -> str:
        return f"{entry.base.name}_{{{''.join(map(self._print, entry.indices))}}}"

    def _print_KroneckerDelta(self, delta: KroneckerDelta) -> str:
        # An Iverson bracket, because δ is the gradient at a layer's output.
        return "[{} = {}]".format(*sorted(map(self._print, delta.args)))

    def _print_Pow(self, power: Pow) -> str:
        if not (power.base.is_Symbol and power.exp.is_Integer and power.exp > 1):
            return str(super()._print_Pow(power))
        base = self._print(power.base)
        is_compound = base.startswith(r"\frac") or re.search(r"\^\{\(\d+\)\}_\{[\d,]+\}$", base)
        base = rf"\left({base}\right)" if is_compound else base
        return f"{base}^{{{power.exp}}}"

    def _print_Mul(self, product: Mul) -> str:
        """Print the coefficient first, then the parenthesised factors and the sums."""
        if product.could_extract_minus_sign():
            return f"- {self._parenthesize_add(-product)}"
        numerator, denominator = fraction(product)
        factors = sorted(Mul.make_args(numerator), key=_get_sort_key)
        if denominator == 1:
            return " ".join(map(self._parenthesize_add, factors))
        if numerator.is_Add and not numerator.has(Sum):
            return rf"\frac{{{self._print(numerator)}}}{{{self._print(denominator)}}}"
        compound_factors = [
            factor for factor in factors if factor.is_Add or isinstance(factor, Sum)
        ]
        remainder = numerator / Mul(*compound_factors)
        coefficient = rf"\frac{{{self._print(remainder)}}}{{{self._print(denominator)}}}"
        return " ".join([coefficient, *map(self._parenthesize_add, compound_factors)])

    def _print_Sum(self, sum_expr: Sum) -> str:
        sum_operators = [
            rf"\sum_{{{self._print(idx)}={low}}}^{{{self._print(high)}}}"
            for idx, low, high in reversed(sum_expr.limits)
        ]
        return " ".join([*sum_operators, self._parenthesize_add(sum_expr.function)])

    def _parenthesize_add(self, expr: Expr) -> str:
        return rf"\left({self._print(expr)}\right)" if expr.is_Add else str(self._print(expr))

    def _as_ordered_terms(self, expr: Expr, order: str | None = None) -> list[Expr]:
        """Order positive terms first, so that a difference prints as `a - b`."""
        return sorted(
            expr.args, key=lambda term: (term.could_extract_minus_sign(), *_get_sort_key(term))
        )


def _get_sort_key(expr: Expr) -> tuple[bool | str, ...]:
    """Order numbers and scalars, then entries and norms, then gradients and slacks, then sums."""
    text = format_latex(expr)
    return (
        expr.has(Sum),
        expr.is_Add,
        not expr.is_Number,
        text.startswith("s_"),
        any(macro in text for macro in (r"\nabla", r"\partial", r"\langle")),
        text.startswith(r"\lVert"),
        "_" in text and not isinstance(expr, KroneckerDelta),
        text,
    )


def format_latex(expr: Expr) -> str:
    return str(_GitHubLatexPrinter().doprint(expr))
