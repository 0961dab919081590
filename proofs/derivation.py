"""`prove` and its result: the derivation of the bound for one MLP."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

from sympy import Expr

from ineq.errors import IneqError

from .activations import parse_activations
from .claims import Step
from .components import derive_steps
from .markdown import format_assumptions
from .text import convert_latex, format_text

# The expression for f has one term per path from an input to an output, nested once per layer.
# sympy differentiates it once per parameter, and each partial derivative of f repeats all outputs.
MAX_LAYERS, MAX_WEIGHTS, MAX_PATHS, MAX_OUTPUTS = 6, 128, 256, 10

_LATEX_DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{amsmath}
\allowdisplaybreaks
\begin{document}

%s

\end{document}"""


@dataclass(frozen=True, eq=False, repr=False)
class Derivation:
    """Checked steps. It prints as text, and a notebook renders its formulas."""

    title: str
    steps: tuple[Step, ...]
    failures: tuple[str | None, ...]  # For each step, why it failed, or None.

    @property
    def holds(self) -> bool:
        return not any(self.failures)

    def __bool__(self) -> bool:
        """Return `holds`, so that `assert prove(...)` can fail."""
        return self.holds

    def __repr__(self) -> str:
        blocks = [self.title]
        for heading, step, status in self._iter_sections():
            text = textwrap.fill(convert_latex(step.text), 100)
            formulas = (f"    {convert_latex(line)}" for line in step.render_lines(format_text))
            blocks += [f"{heading}\n{text}", "\n".join(formulas), status]
        return "\n\n".join([*blocks, self._format_verdict()])

    def to_latex(self) -> str:
        """Return a complete LaTeX document."""
        body = self._format_markup(r"\subsection*{%s}", "\\begin{gather*}\n%s\n\\end{gather*}")
        return _LATEX_DOCUMENT % body

    def _repr_markdown_(self) -> str:
        return self._format_markup("### %s", "$$\n\\begin{gathered}\n%s\n\\end{gathered}\n$$")

    def _format_markup(self, heading_template: str, math_template: str) -> str:
        blocks = [heading_template % self.title.replace("_", r"\_")]
        for heading, step, status in self._iter_sections():
            formulas = math_template % " \\\\\n".join(step.render_lines())
            blocks += [heading_template % heading, re.sub(r"\$`|`\$", "$", step.text)]
            blocks += [formulas, status]
        return "\n\n".join([*blocks, self._format_verdict()])

    def _iter_sections(self) -> Iterator[tuple[str, Step, str]]:
        for number, (step, failure) in enumerate(zip(self.steps, self.failures, strict=True), 1):
            status = f"FAILED at {failure}." if failure else f"Uses {format_assumptions(step)}."
            yield f"{number}. {step.title}", step, status

    def _format_verdict(self) -> str:
        if not self.holds:
            return f"Not proved: {sum(map(bool, self.failures))} of {len(self.steps)} steps failed."
        claim_count = sum(len(step.claims) for step in self.steps)
        return f"Proved: sympy checked all {claim_count} claims."


def prove(
    widths: Sequence[int],
    activation: str | Expr | Sequence[str | Expr] = "relu",
    *,
    bias: bool = True,
) -> Derivation:
    """Derive and check C·‖∇ₓf‖² ≤ ‖∇_θ f‖² in components for `ineq.MLP(widths, activation)`.

    Args:
        widths: The feature counts of the input, each hidden layer and the output. The limits are
            6 layers, 128 weights, 10 outputs and a product of 256.
        activation: The name of an elementwise activation of `ineq.MLP`, a sympy expression in one
            symbol, or a list with one of these per hidden layer.
        bias: Whether the layers have biases.

    >>> derivation = prove([2, 3, 1], "tanh")
    >>> derivation.holds, "delta1[3] = tanh'(z1[3])*v2[3]" in str(derivation)
    (True, True)
    """
    widths = _parse_widths(widths)
    activations = parse_activations(activation, len(widths) - 2)
    steps = derive_steps(widths, activations, bias)
    title = f"The bound for an MLP with widths {'-'.join(map(str, widths))}"
    if activations:
        title += f", with {', '.join(dict.fromkeys(name for name, _ in activations))}"
    title += "" if bias else ", without biases"
    return Derivation(title, steps, tuple(step.find_failure() for step in steps))


def _parse_widths(widths: Any) -> list[int]:
    items: list[Any] = list(widths) if hasattr(widths, "__iter__") else []
    if len(items) < 2 or not all(isinstance(item, Integral) and int(item) > 0 for item in items):
        raise IneqError(
            f"widths is {widths!r}, but must list positive integers for the input, any hidden "
            "layers and the output, such as [2, 3, 1]."
        )
    items = [int(item) for item in items]
    for quantity, count, limit in (
        ("layers", len(items) - 1, MAX_LAYERS),
        ("weights", sum(map(math.prod, pairwise(items))), MAX_WEIGHTS),
        ("paths (the product of the widths)", math.prod(items), MAX_PATHS),
        ("outputs", items[-1], MAX_OUTPUTS),
    ):
        if count > limit:
            raise IneqError(
                f"widths {items} give {count:,} {quantity}, and the limit is {limit}. Choose a "
                "smaller network. `python -m ineq.proofs` proves the bound for "
                "all widths, and `ineq check` measures it on a model of any size."
            )
    return items
