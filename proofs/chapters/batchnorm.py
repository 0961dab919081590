"""The bound on the gradient through a batch normalisation layer, for any batch size."""

from sympy import Expr, Idx, KroneckerDelta, Rational, Symbol, sqrt

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Inequality, Refutation, Step
from ..expressions import (
    NamedExpr,
    differentiate,
    evaluate_expr,
    expand_names,
    make_array,
    make_dimension,
    make_entry_sum,
    make_index,
    make_inner_product,
    make_norm,
    sum_over,
)
from ..latex import format_latex

m = make_dimension("m")
i, j, k = (make_index(name, m) for name in "ijk")
y, g = make_array("y"), make_array("g")
gamma, beta = Symbol(r"\gamma", real=True), Symbol(r"\beta", real=True)
eps = Symbol(r"\varepsilon", nonnegative=True)

MEAN = NamedExpr(r"\mu", sum_over(lambda k: y[k], k) / m)
VARIANCE = NamedExpr("v", sum_over(lambda k: (y[k] - MEAN) ** 2, k) / m)
SIGMA = NamedExpr(r"\sigma", sqrt(VARIANCE + eps))


def y_hat(j: Idx) -> NamedExpr:
    return NamedExpr(rf"\hat y_{{{format_latex(j)}}}", (y[j] - MEAN) / SIGMA)


def z(j: Idx) -> NamedExpr:
    return NamedExpr(f"z_{{{format_latex(j)}}}", gamma * y_hat(j) + beta)


def d(i: Idx) -> NamedExpr:
    value = sum_over(lambda j: g[j] * differentiate(z(j), y[i]), j)
    return NamedExpr(f"d_{{{format_latex(i)}}}", value, Assumption.CHAIN_RULE)


D_NORM, G_NORM = make_norm("d", d, i), make_norm("g", lambda j: g[j], j)
G_SUM = make_entry_sum("g", lambda j: g[j], j)
G_DOT_Y_HAT = make_inner_product(r"g, \hat y", lambda j: g[j], y_hat, j)


def make_rhs(projection_weight: Expr) -> Expr:
    """The bound, the exact norm and the false variant differ only in `projection_weight`."""
    return gamma**2 / SIGMA**2 * (G_NORM**2 - G_SUM**2 / m - projection_weight * G_DOT_Y_HAT**2)


BOUND = Inequality(
    "s", D_NORM**2, make_rhs(1 / m), eps * gamma**2 * G_DOT_Y_HAT**2 / (m * SIGMA**4)
)


def _substitute_zero_eps(side: Expr) -> NamedExpr:
    restricted = NamedExpr(
        rf"\left. {format_latex(side)} \right\rvert_{{\varepsilon = 0}}",
        expand_names(side).xreplace({eps: 0}),
    )
    restricted.dependencies = (side,)
    return restricted


def _refute_sqrt_variant() -> Step:
    y_values, g_values = (1, 1, -1, -1), (1, 0, 0, 0)
    point = {m: len(y_values), y: y_values, g: g_values, gamma: 1, eps: 0}
    sides = (D_NORM**2, make_rhs(1 / sqrt(m)))
    left, right = (NamedExpr(format_latex(side), evaluate_expr(side, point)) for side in sides)
    return Step(
        "The variant with 1/sqrt(m) is false",
        rf"A variant with $`1/\sqrt{{m}}`$ on the last term is sometimes quoted. Take $`y = "
        rf"{y_values}`$, $`g = {g_values}`$, $`\gamma = {point[gamma]}`$ and $`\varepsilon = "
        f"{point[eps]}`$.",
        (Refutation(left, right, (Rational(1, 2), Rational(1, 4))),),
        extra_assumptions=(Assumption.CHAIN_RULE, Assumption.SINGLE_POINT),
    )


CHAPTER = Chapter(
    "Batch normalisation",
    "The bound of Santurkar et al. (arXiv 1805.11604) is for one unit over a batch of $`m`$ "
    "values $`y`$. For a convolution, a unit is a channel and $`m`$ counts all its positions in "
    r"the batch. $`g`$ is the gradient of the loss at the output $`z`$, and $`\varepsilon \ge 0`$.",
    (
        Step(
            "The layer's Jacobian",
            "sympy differentiates through the mean and the biased variance.",
            (
                Identity(
                    differentiate(z(j), y[i]),
                    gamma / SIGMA * (KroneckerDelta(i, j) - 1 / m - y_hat(i) * y_hat(j) / m),
                ),
            ),
            definitions=(MEAN, VARIANCE, SIGMA, y_hat(j), z(j)),
        ),
        Step(
            "The gradient through the layer",
            "$`d`$ is the gradient backpropagated through this layer. If $`y`$ also feeds a "
            "skip connection, its total gradient has another term, which the bound does not "
            "cover.",
            (Identity(d(i), gamma / SIGMA * (g[i] - G_SUM / m - y_hat(i) * G_DOT_Y_HAT / m)),),
            definitions=(d(i),),
        ),
        Step(
            "The exact gradient norm",
            r"The normalised values sum to zero, and their mean square is 1 only at "
            r"$`\varepsilon = 0`$.",
            (
                Identity(sum_over(y_hat, j), Rational(0)),
                Identity(make_norm(r"\hat y", y_hat, j) ** 2, m * VARIANCE / SIGMA**2),
                Identity(D_NORM**2, make_rhs((2 - VARIANCE / SIGMA**2) / m)),
            ),
        ),
        Step(
            "The bound",
            r"The factor $`2 - v/\sigma^2`$ equals $`1 + \varepsilon/\sigma^2`$. Replace it by 1.",
            (BOUND,),
        ),
        Step(
            "Equality at eps = 0",
            r"The slack is a multiple of $`\varepsilon`$, so the bound is an equality at "
            r"$`\varepsilon = 0`$.",
            (Identity(_substitute_zero_eps(BOUND.lhs), _substitute_zero_eps(BOUND.rhs)),),
        ),
        _refute_sqrt_variant(),
    ),
)
