"""Render the derivation as Markdown. Displayed formulas are printed from the checked ones."""

from collections.abc import Iterator, Sequence

from .assumptions import Assumption
from .claims import Chapter, Step
from .latex import format_latex

INTRODUCTION = r"""<!-- Written by `make proofs`. Edit proofs/, not this page. -->

# The derivation

For one sample, a network with layers $`z_t = W_t h_t + b_t`$ and any scalar function $`f`$ of its
output satisfy

```math
C \lVert \nabla_x f \rVert^2 \le \lVert \nabla_\theta f \rVert^2, \qquad
C = \sum_t \frac{1 + \lVert h_t \rVert^2}{\lVert W_t \rVert_2^2 \lVert J_t \rVert_2^2}, \qquad
J_t = \frac{\partial h_t}{\partial x}
```

The inequality is from Dherin, Munn and Barrett (arXiv 2111.15090), and the proof in components
follows Su Jianlin (spaces.ac.cn/archives/8796). This page derives it, shows where it fails, and
derives the bounds for batch normalisation and gradient centralisation. It then extends the
inequality to [networks with branches](#8-the-circuit-constant), and finds
[the optimal constant](#10-the-optimal-constant),
[the expected squared gradient of a minibatch](#11-the-gradient-of-a-minibatch) and
[the second derivative of attention](#12-the-second-derivative-of-attention).
`python -m ineq.proofs` checks every step in sympy, and `--page FILE` writes this page if all pass.
[`ineq prove`](command.md#the-derivation-for-your-own-mlp) derives the bound for your own widths.

## How to read it

- All entries are real. $`\lVert \cdot \rVert`$ is the Euclidean norm (Frobenius for a matrix) and
  $`\lVert \cdot \rVert_2`$ the spectral norm. $`[j = m]`$ is 1 if $`j = m`$, and 0 otherwise.
- A line with $`:=`$ is a definition, and is not checked. The prose is not checked either.
- An **identity** is checked by reducing the difference of its sides to a normal form, which must be
  zero. Dimensions are symbolic, unless the step says otherwise.
- An **inequality** is followed by its *slack* $`s`$, the right side minus the left, rewritten as a
  certificate: sums, products and quotients of squares, nonnegative quantities and earlier slacks.
  Both the rewriting and that form are checked.
- Each step ends with the assumptions that it uses, including those of the slacks that it cites,
  and with every divisor that could be zero.

Besides sympy's algebra and derivatives, and the normal form in `proofs/sums.py`, the steps use only
these assumptions:
"""


def enumerate_steps(chapter_number: int, chapter: Chapter) -> Iterator[tuple[str, Step]]:
    return ((f"{chapter_number}.{n}", step) for n, step in enumerate(chapter.steps, start=1))


def format_assumptions(step: Step) -> str:
    """Return the titles of the step's assumptions as one string."""
    return ", ".join(assumption.title for assumption in step.get_assumptions()) or "algebra only"


def render_page(chapters: Sequence[Chapter]) -> str:
    table = ["| Assumption | Statement |", "|---|---|"]
    table += [f"| {assumption.title} | {assumption.statement} |" for assumption in Assumption]
    blocks = [INTRODUCTION.strip(), "\n".join(table)]
    for chapter_number, chapter in enumerate(chapters, start=1):
        blocks += [f"## {chapter_number}. {chapter.title}", chapter.text]
        for step_number, step in enumerate_steps(chapter_number, chapter):
            blocks += [
                f"### {step_number} {step.title}",
                step.text,
                *(f"```math\n{line}\n```" for line in step.render_lines()),
                _render_footer(step),
            ]
    return "\n\n".join(blocks) + "\n"


def _render_footer(step: Step) -> str:
    divisors = ", ".join(
        sorted({f"$`{format_latex(divisor)}`$" for divisor in step.find_divisors()})
    )
    return f"> Uses {format_assumptions(step)}." + (f" Divides by {divisors}." if divisors else "")
