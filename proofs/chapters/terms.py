"""One layer's weight term and bias term, when they are tight, and their layerwise versions."""

from sympy import Expr, Idx, Symbol

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Inequality, Slack, Step
from ..expressions import (
    Entries,
    NamedExpr,
    differentiate,
    make_array,
    make_inner_product,
    make_norm,
    sum_over,
)
from .gradients import (
    BIAS_GRAD_NORM,
    DELTA_NORM,
    H_NORM,
    INPUT_GRAD_NORM,
    WEIGHT_GRAD_NORM,
    backprop_jacobian,
    backprop_weights,
    contract_weight_gradient,
    delta,
    df_d,
    h,
    i,
    j,
    k,
    m,
    make_chain_rule_derivative,
    n,
    w,
    x,
)


def make_spectral_norm(matrix: str) -> Symbol:
    return Symbol(rf"\lVert {matrix} \rVert_2", nonnegative=True)


W_NORM, J_NORM, WJ_NORM = map(make_spectral_norm, ["W", "J", "W J"])
u, v = make_array("u"), make_array("v")


def make_spectral_slack(name: str, matrix_norm: Expr, vector_norm: Expr, image_norm: Expr) -> Slack:
    """Return the slack of |Av|² ≤ |A|₂²|v|²."""
    return Slack(name, matrix_norm**2 * vector_norm**2 - image_norm**2, Assumption.SPECTRAL_NORM)


def make_vjp_norms(label: str, vector: Entries) -> tuple[NamedExpr, NamedExpr]:
    """Return |Wᵀv| and |JᵀWᵀv| for v = `vector`."""
    weight_vjp = backprop_weights(vector)
    return (
        make_norm(rf"W^\top {label}", weight_vjp, k),
        make_norm(rf"J^\top W^\top {label}", backprop_jacobian(weight_vjp), i),
    )


def make_vjp_slacks(label: str, vector: Entries) -> tuple[Slack, Slack]:
    """Return the spectral norm slacks of backpropagating `vector` through W, and then through J."""
    weight_vjp_norm, input_vjp_norm = make_vjp_norms(label, vector)
    return (
        make_spectral_slack(f"s_W({label})", W_NORM, make_norm(label, vector, j), weight_vjp_norm),
        make_spectral_slack(f"s_J({label})", J_NORM, weight_vjp_norm, input_vjp_norm),
    )


def sum_lagrange_squares(left: Entries, right: Entries, k: Idx = k, n: Idx = n) -> Expr:
    return sum_over(lambda k, n: (left(k) * right(n) - left(n) * right(k)) ** 2, k, n) / 2


def _prove_cauchy_schwarz() -> Step:
    left, right = u.__getitem__, v.__getitem__
    bound = Inequality(
        r"s_{\mathrm{CS}}",
        make_inner_product("u, v", left, right, k) ** 2,
        make_norm("u", left, k) ** 2 * make_norm("v", right, k) ** 2,
        sum_lagrange_squares(left, right),
    )
    return Step(
        "Cauchy-Schwarz",
        "Lagrange's identity writes the slack as a sum of squares, for vectors of any length.",
        (bound,),
    )


def _prove_weight_term_by_contraction() -> Step:
    image = NamedExpr("u_{m}", contract_weight_gradient(m))
    row_bound = Inequality(
        "s_u",
        make_norm("u", contract_weight_gradient, m) ** 2,
        WEIGHT_GRAD_NORM**2 * H_NORM**2,
        sum_over(lambda m: sum_lagrange_squares(lambda n: df_d(w[m, n]), lambda n: h[n]), m),
    )
    s_w, s_j = make_vjp_slacks("u", contract_weight_gradient)
    bound = Inequality(
        "s",
        H_NORM**4 * INPUT_GRAD_NORM**2,
        W_NORM**2 * J_NORM**2 * WEIGHT_GRAD_NORM**2 * H_NORM**2,
        s_j + J_NORM**2 * s_w + W_NORM**2 * J_NORM**2 * row_bound.slack,
    )
    return Step(
        "The weight term by Cauchy-Schwarz",
        "The published proof derives the weight term from the contraction with $`h`$. Apply "
        r"Cauchy-Schwarz to each row of $`u = (\nabla_W f) h`$, then backpropagate $`u`$ through "
        r"$`W`$ and $`J`$. The result is the weight term times $`\lVert h \rVert^2 \lVert W "
        r"\rVert_2^2 \lVert J \rVert_2^2`$. Every square in $`s_u`$ is zero, as the gradient has "
        "rank one, so both proofs are equally tight.",
        (row_bound, Identity(row_bound.lhs, row_bound.rhs), bound),
        definitions=(image, s_w, s_j),
    )


def _prove_equality_case() -> Step:
    output_grad, bias, scale = (Symbol(name, real=True) for name in (r"\delta", "b", "v"))
    output = NamedExpr("z", sum_over(lambda i: w[i] * x[i], i) + bias)

    def df_d(variable: Expr) -> NamedExpr:
        return make_chain_rule_derivative(variable, output_grad * differentiate(output, variable))

    row_norm, x_norm = make_norm("w", lambda i: w[i], i), make_norm("x", lambda i: x[i], i)
    input_grad = make_norm(r"\nabla_x f", lambda i: df_d(x[i]), i)
    weight_grad = make_norm(r"\nabla_w f", lambda i: df_d(w[i]), i)
    return Step(
        "The equality case",
        r"Take one affine layer with one output, so that $`h = x`$ and $`J = I`$. $`W`$ is a row "
        r"$`w`$, whose transpose scales every scalar $`v`$ by the same factor, so "
        r"$`\lVert W \rVert_2 = \lVert w \rVert`$. The two terms then add up to exactly the "
        "squared parameter gradient.",
        (
            Identity(
                make_norm(r"W^\top v", lambda i: w[i] * scale, i) ** 2, row_norm**2 * scale**2
            ),
            Identity(
                (1 + x_norm**2) * input_grad**2 / row_norm**2, weight_grad**2 + df_d(bias) ** 2
            ),
        ),
        definitions=(output,),
        extra_assumptions=(Assumption.SPECTRAL_NORM,),
    )


def _make_terms(prefix: str, scale: Expr, unscaled_slack: Slack) -> tuple[Inequality, Inequality]:
    """Return the weight and bias terms that follow from |∇ₓf|² ≤ `scale`·|δ|²."""
    term, slack = INPUT_GRAD_NORM**2 / scale, unscaled_slack / scale
    return (
        Inequality(f"{prefix}_w", H_NORM**2 * term, WEIGHT_GRAD_NORM**2, H_NORM**2 * slack),
        Inequality(f"{prefix}_b", term, BIAS_GRAD_NORM**2, slack),
    )


SCALE = W_NORM**2 * J_NORM**2
S_W, S_J = make_vjp_slacks(r"\delta", lambda j: delta[j])
WEIGHT_VJP_NORM, INPUT_VJP_NORM = make_vjp_norms(r"\delta", lambda j: delta[j])
VJP_BOUND = Inequality("s_x", INPUT_GRAD_NORM**2, SCALE * DELTA_NORM**2, J_NORM**2 * S_W + S_J)
WEIGHT_TERM, BIAS_TERM = _make_terms("s", SCALE, VJP_BOUND.slack)

S_WJ = make_spectral_slack("s_{WJ}", WJ_NORM, DELTA_NORM, INPUT_VJP_NORM)
LAYERWISE_WEIGHT_TERM, LAYERWISE_BIAS_TERM = _make_terms(r"\tilde s", WJ_NORM**2, S_WJ)

# v is a unit vector that attains |WJ|₂, so the first two slacks are in fact zero.
_PRODUCT_SLACKS = (
    Slack(
        r"s_{\mathrm{top}}",
        make_vjp_norms("v", lambda j: v[j])[1] ** 2 - WJ_NORM**2,
        Assumption.SPECTRAL_NORM,
    ),
    Slack(
        r"s_{\mathrm{unit}}", 1 - make_norm("v", lambda j: v[j], j) ** 2, Assumption.SPECTRAL_NORM
    ),
    *make_vjp_slacks("v", lambda j: v[j]),
)
PRODUCT_NORM_BOUND = Inequality(
    r"s_{\times}",
    WJ_NORM**2,
    SCALE,
    _PRODUCT_SLACKS[0]
    + SCALE * _PRODUCT_SLACKS[1]
    + J_NORM**2 * _PRODUCT_SLACKS[2]
    + _PRODUCT_SLACKS[3],
)

_ALIGNMENTS = (
    NamedExpr("a_W", WEIGHT_VJP_NORM**2 / (W_NORM**2 * DELTA_NORM**2)),
    NamedExpr("a_J", INPUT_VJP_NORM**2 / (J_NORM**2 * WEIGHT_VJP_NORM**2)),
)

CHAPTER = Chapter(
    "One layer's two terms",
    "Each layer bounds the input gradient twice: by its weight gradient and by its bias gradient.",
    (
        _prove_cauchy_schwarz(),
        Step(
            "Backpropagating the gradient",
            r"The input gradient is $`\delta`$ backpropagated through $`W`$ and then through "
            "$`J`$. The two slacks defined here are nonnegative by the definition of the "
            r"spectral norm. If $`\lVert W \rVert_2 \lVert J \rVert_2 = 0`$, as in a dead layer, "
            r"this step gives $`\nabla_x f = 0`$, and the layer's terms are defined as 0.",
            (VJP_BOUND,),
            definitions=(WEIGHT_VJP_NORM, S_W, S_J),
        ),
        Step("The bias term", "Otherwise, divide by the two norms.", (BIAS_TERM,)),
        Step(
            "The weight term",
            r"Multiply the bias term by $`\lVert h \rVert^2`$, which may be zero.",
            (WEIGHT_TERM,),
        ),
        _prove_weight_term_by_contraction(),
        Step(
            "The tightness of a term",
            "The ratio of a term's left side to its right is the product of two alignment "
            r"factors, each at most 1: of $`\delta`$ with the top right singular vector of "
            r"$`W^\top`$, and of $`W^\top \delta`$ with that of $`J^\top`$.",
            (Identity(BIAS_TERM.lhs, _ALIGNMENTS[0] * _ALIGNMENTS[1] * BIAS_TERM.rhs),),
            definitions=_ALIGNMENTS,
        ),
        _prove_equality_case(),
        Step(
            "The layerwise terms",
            r"Backpropagating $`\delta`$ through the product $`W J`$ gives the same two terms "
            "with the norm of the product.",
            (LAYERWISE_WEIGHT_TERM, LAYERWISE_BIAS_TERM),
            definitions=(S_WJ,),
        ),
        Step(
            "The norm of a product",
            r"Let $`v`$ be a unit vector that attains $`\lVert W J \rVert_2`$. That makes the "
            "first two slacks zero.",
            (PRODUCT_NORM_BOUND,),
            definitions=_PRODUCT_SLACKS,
        ),
    ),
)
