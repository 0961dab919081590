"""The types of claim that a step can make, and the check for each type.

Each claim has `find_failure`, which returns an error message, or None if the claim is proved, and
`render_lines`, which returns its formulas as `format_expr` prints them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from sympy import Expr, Pow, Rational, Sum

from .assumptions import Assumption
from .expressions import NamedExpr, expand_names
from .latex import format_latex
from .sums import UnsupportedSumError, is_provably_equal

Formatter = Callable[[Expr], str]


def _find_mismatch(left: Expr, right: Expr, description: str) -> str | None:
    try:
        return None if is_provably_equal(left, right) else f"{description} differ"
    except UnsupportedSumError as error:
        return f"{description} may differ: {error}"


@dataclass(frozen=True)
class Identity:
    """lhs = rhs, for all dimensions and entries."""

    lhs: Expr
    rhs: Expr

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return self.lhs, self.rhs

    def find_failure(self) -> str | None:
        return _find_mismatch(self.lhs, self.rhs, "the two sides")

    def render_lines(self, format_expr: Formatter) -> list[str]:
        return [f"{format_expr(self.lhs)} = {format_expr(self.rhs)}"]


@dataclass(frozen=True)
class ElementwiseIdentity:
    """One statement about matrices of concrete sizes, checked as an identity per entry."""

    statement: str
    entries: tuple[Identity, ...]
    formulas = ()

    def find_failure(self) -> str | None:
        if not self.entries:
            return "`entries` is empty"
        failed_indices = (n for n, entry in enumerate(self.entries) if entry.find_failure())
        return next((f"the two sides differ in entry {n}" for n in failed_indices), None)

    def render_lines(self, format_expr: Formatter) -> list[str]:
        return [self.statement]


@dataclass(frozen=True)
class Inequality:
    """lhs ≤ rhs, proved by rhs - lhs = `certificate`, which is syntactically nonnegative."""

    name: str
    lhs: Expr
    rhs: Expr
    certificate: Expr

    @cached_property
    def slack(self) -> "Slack":
        """Return rhs - lhs, for use in the certificates of later inequalities."""
        return Slack(self.name, self.rhs - self.lhs, self)

    def substitute_slack(self, name: str, renaming: Mapping[Expr, Expr]) -> "Slack":
        """Return the slack after the substitutions in `renaming`, such as for layer t."""
        return Slack(name, (self.rhs - self.lhs).xreplace(renaming), self)

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return self.lhs, self.rhs, self.certificate

    def find_failure(self) -> str | None:
        difference = self.rhs - self.lhs
        if failure := _find_mismatch(difference, self.certificate, "slack and certificate"):
            return failure
        if not is_provably_nonnegative(self.certificate):
            return "the certificate is not built from squares and established inequalities"
        return None

    def render_lines(self, format_expr: Formatter) -> list[str]:
        return [
            rf"{format_expr(self.lhs)} \le {format_expr(self.rhs)}",
            f"{self.name} = {format_expr(self.certificate)}",
        ]


class Slack(NamedExpr):
    """rhs - lhs of `source`, which is a proved inequality or an assumption."""

    source: Inequality | Assumption

    def __new__(cls, label: str, value: Expr, source: Inequality | Assumption) -> "Slack":
        assumption = source if isinstance(source, Assumption) else None
        self = super().__new__(cls, label, value, assumption)
        assert isinstance(self, Slack)
        self.source = source
        if isinstance(source, Inequality):
            self.dependencies = source.formulas
        return self


@dataclass(frozen=True)
class Refutation:
    """A point where lhs ≤ rhs is false. The computed sides must equal `expected_values`."""

    lhs: NamedExpr
    rhs: NamedExpr
    expected_values: tuple[Rational | int, Rational | int]
    formulas = ()

    def find_failure(self) -> str | None:
        left, right = expand_names(self.lhs), expand_names(self.rhs)
        if not (left.is_Rational and right.is_Rational):
            return f"{left} and {right} are not both exact rationals"
        if (left, right) != self.expected_values:
            return f"the sides are {left} and {right}, expected {self.expected_values}"
        return None if left > right else "the inequality holds at this point"

    def render_lines(self, format_expr: Formatter) -> list[str]:
        left, right = map(format_expr, self.expected_values)
        return [
            rf"{format_expr(self.lhs)} = {left} \quad \gt \quad {right} = {format_expr(self.rhs)}"
        ]


Claim = Identity | ElementwiseIdentity | Inequality | Refutation


def is_provably_nonnegative(expr: Expr) -> bool:
    """Return whether `expr` is built from real squares and proved slacks by +, * and /."""
    if isinstance(expr, Slack):
        return isinstance(expr.source, Assumption) or expr.source.find_failure() is None
    if isinstance(expr, NamedExpr):
        return is_provably_nonnegative(expr.value)
    if isinstance(expr, Sum):
        return is_provably_nonnegative(expr.function)
    if expr.is_Add or expr.is_Mul:
        return all(map(is_provably_nonnegative, expr.args))
    if expr.is_Pow:
        return _is_real(expr.base) if expr.exp.is_even else is_provably_nonnegative(expr.base)
    return expr.is_nonnegative is True


def _is_real(expr: Expr) -> bool:
    if isinstance(expr, NamedExpr):
        return _is_real(expr.value)
    if isinstance(expr, Sum):
        return _is_real(expr.function)
    if expr.is_Pow and not expr.exp.is_Integer:
        return is_provably_nonnegative(expr.base)
    if expr.is_Add or expr.is_Mul or expr.is_Pow:
        return all(map(_is_real, expr.args))
    return expr.is_real is True


@dataclass(frozen=True)
class Step:
    """A group of claims: one line of the command's output and one section of the page.

    `definitions` are the named expressions that the step introduces. `extra_assumptions` are added
    to the assumptions found in its formulas.
    """

    title: str
    text: str
    claims: tuple[Claim, ...]
    definitions: tuple[NamedExpr, ...] = ()
    extra_assumptions: tuple[Assumption, ...] = ()

    def find_failure(self) -> str | None:
        if not self.claims:
            return "`claims` is empty"
        failures = ((n, claim.find_failure()) for n, claim in enumerate(self.claims, start=1))
        return next((f"claim {n}: {failure}" for n, failure in failures if failure), None)

    def render_lines(self, format_expr: Formatter = format_latex) -> list[str]:
        lines = [f"{format_expr(name)} := {format_expr(name.value)}" for name in self.definitions]
        return lines + [line for claim in self.claims for line in claim.render_lines(format_expr)]

    def get_assumptions(self) -> list[Assumption]:
        """Return the step's assumptions, including those of the inequalities that it cites."""
        formulas = self._iter_formulas(include_cited=True)
        named_exprs = (named for formula in formulas for named in formula.atoms(NamedExpr))
        assumptions = {*self.extra_assumptions, *(named.assumption for named in named_exprs)}
        return [assumption for assumption in Assumption if assumption in assumptions]

    def find_divisors(self) -> set[Expr]:
        """Return the divisors that could be zero. The step does not cover the zero case."""
        formulas = self._iter_formulas(include_cited=False)
        powers = (power for formula in formulas for power in formula.atoms(Pow))
        return {power.base for power in powers if power.exp < 0 and not power.base.is_positive}

    def _iter_formulas(self, *, include_cited: bool) -> Iterator[Expr]:
        pending = [formula for claim in self.claims for formula in claim.formulas]
        while pending:
            yield (formula := pending.pop())
            for name in formula.atoms(NamedExpr):
                if include_cited or not isinstance(name, Slack):
                    pending += name.dependencies


@dataclass(frozen=True)
class Chapter:
    title: str
    text: str
    steps: tuple[Step, ...]
