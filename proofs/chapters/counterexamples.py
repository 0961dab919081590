"""Exact counterexamples to the formula on models that violate its conditions."""

from collections.abc import Sequence
from dataclasses import dataclass

from sympy import Expr, Matrix, Rational, S, Symbol, sqrt, symbols

from ..assumptions import Assumption
from ..claims import Chapter, Refutation, Step
from ..expressions import NamedExpr
from ..latex import format_latex

w, w1, w2, b, b1, b2, g, v1, v2 = symbols("w w_1 w_2 b b_1 b_2 g v_1 v_2", real=True)
x, x1, x2, y = symbols("x x_1 x_2 y", real=True)
Point = dict[Symbol, Rational | int]


@dataclass(frozen=True)
class SymbolicModel:
    """A symbolic scalar function `f` and the affine calls in it.

    Each item of `affine_calls` is a pair: the weight's single row, and the entries of the input.
    `extra_constant` is added to their terms, for a C that is computed by another rule.
    """

    f: Expr
    inputs: Sequence[Symbol]
    parameters: Sequence[Symbol]
    affine_calls: Sequence[tuple[Sequence[Expr], Sequence[Expr]]] = ()
    includes_bias: bool = True
    extra_constant: Expr = S.Zero

    def compute_lhs(self, point: Point) -> Expr:
        constant = self.extra_constant.subs(point)
        for row, entries in self.affine_calls:
            weight, h = Matrix([row]), Matrix(entries)
            jacobian = h.jacobian(self.inputs)
            scale = compute_spectral_norm_sq(weight.subs(point))
            scale *= compute_spectral_norm_sq(jacobian.subs(point))
            constant += (int(self.includes_bias) + h.dot(h).subs(point)) / scale
        return constant * self.compute_mean_gradient_sq(self.inputs, [point])

    def compute_mean_gradient_sq(self, variables: Sequence[Symbol], batch: Sequence[Point]) -> Expr:
        """Return the squared norm of the gradient of the mean of `f` over `batch`."""
        means = (sum(self.f.diff(v).subs(point) for point in batch) / len(batch) for v in variables)
        return sum(mean**2 for mean in means)


def compute_spectral_norm_sq(matrix: Matrix) -> Expr:
    return max((matrix.T * matrix).eigenvals())


def make_counterexample(
    title: str,
    text: str,
    model: SymbolicModel,
    batch: Sequence[Point],
    expected_values: tuple[Expr, Expr],
) -> Step:
    """Return a step which shows that `model` violates the bound on `batch`."""
    left = sum(map(model.compute_lhs, batch)) / len(batch)
    right = model.compute_mean_gradient_sq(model.parameters, batch)
    labels = (r"C \lVert \nabla_x f \rVert^2", r"\lVert \nabla_\theta f \rVert^2")
    if len(batch) > 1:
        labels = (rf"\overline{{{labels[0]}}}", r"\lVert \nabla_\theta \bar f \rVert^2")
    formatted_points = (
        ", ".join(f"{format_latex(name)} = {value}" for name, value in sample.items())
        for sample in batch
    )
    return Step(
        title,
        f"{text} Take {' and '.join(f'$`{point}`$' for point in formatted_points)}.",
        (Refutation(NamedExpr(labels[0], left), NamedExpr(labels[1], right), expected_values),),
        definitions=(NamedExpr("f", model.f),),
        extra_assumptions=(Assumption.SINGLE_POINT,),
    )


_NORMALISED_ROW = [g * v / sqrt(v1**2 + v2**2) for v in (v1, v2)]

CHAPTER = Chapter(
    "Where the formula fails",
    "Each model violates one condition of the derivation, and $`C`$ is computed without regard "
    "to it. sympy computes both sides from the model.",
    (
        make_counterexample(
            "No bias",
            "The $`1 +`$ in $`C`$ is the bias term, and is kept although there is no bias.",
            SymbolicModel(w * x, [x], [w], [([w], [x])]),
            [{w: 1, x: 1}],
            (2, 1),
        ),
        make_counterexample(
            "A skip connection",
            "A path from $`x`$ to $`f`$ bypasses both layers.",
            SymbolicModel(
                x + w2 * (w1 * x + b1) + b2,
                [x],
                [w1, b1, w2, b2],
                [([w1], [x]), ([w2], [w1 * x + b1])],
            ),
            [{w1: 1, w2: 1, b1: 0, b2: 0, x: 1}],
            (16, 4),
        ),
        make_counterexample(
            "One layer used twice",
            "The gradients from the two uses cancel.",
            SymbolicModel(w * (w * x + b) + b, [x], [w, b], [([w], [x]), ([w], [w * x + b])]),
            [{w: -1, b: 0, x: 0}],
            (2, 0),
        ),
        make_counterexample(
            "Weight normalisation",
            r"The effective weight is not a parameter: $`\theta = (g, v)`$. There is no bias, "
            "and only the weight term is included.",
            SymbolicModel(
                g * (v1 * x1 + v2 * x2) / sqrt(v1**2 + v2**2),
                [x1, x2],
                [g, v1, v2],
                [(_NORMALISED_ROW, [x1, x2])],
                includes_bias=False,
            ),
            [{g: 1, v1: 2, v2: 0, x1: 0, x2: 1}],
            (1, Rational(1, 4)),
        ),
        make_counterexample(
            "One call over two positions",
            "A layer applied to two tokens of one sample uses its tensors twice. $`f`$ is the "
            "difference of $`w x_1 + b`$ and $`w x_2 + b`$, and $`h = (x_1, x_2)`$.",
            SymbolicModel((w * x1 + b) - (w * x2 + b), [x1, x2], [w, b], [([w], [x1, x2])]),
            [{w: 1, b: 0, x1: 1, x2: 1}],
            (6, 0),
        ),
        make_counterexample(
            "The gradient of a batch mean",
            "The bound holds for each sample, but their parameter gradients cancel in the mean. "
            "A bar is the mean over the two samples.",
            SymbolicModel((w * x + b - y) ** 2 / 2, [x], [w, b], [([w], [x])]),
            [{w: 1, b: 0, x: 1, y: 0}, {w: 1, b: 0, x: 1, y: 2}],
            (2, 0),
        ),
    ),
)
