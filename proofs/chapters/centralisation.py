"""Gradient centralisation as an orthogonal projection, and its invariants, for any fan-in."""

from sympy import Expr, Idx, KroneckerDelta, Rational, Symbol, sqrt

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Inequality, Refutation, Step
from ..expressions import (
    Entries,
    NamedExpr,
    evaluate_expr,
    make_array,
    make_dimension,
    make_entry_sum,
    make_index,
    make_inner_product,
    make_norm,
    sum_over,
)
from ..latex import format_latex
from .terms import make_spectral_norm, make_spectral_slack

M = make_dimension("M")
i, j, k = (make_index(name, M) for name in "ijk")
g, w, b, u, v, x, H = map(make_array, "gwbuvxH")
eta, mu, decay, c = (Symbol(name, real=True) for name in (r"\eta", r"\mu", r"\lambda", "c"))


def P(i: Idx, j: Idx) -> NamedExpr:
    return NamedExpr(f"P_{{{format_latex(i)}{format_latex(j)}}}", KroneckerDelta(i, j) - 1 / M)


def centre_vector(vector: Entries) -> Entries:
    return lambda i: sum_over(lambda j: P(i, j) * vector(j), j)


def _make_norm_bound(name: str, label: str, vector: Entries) -> Inequality:
    return Inequality(
        name,
        make_norm(f"P {label}", centre_vector(vector), i) ** 2,
        make_norm(label, vector, i) ** 2,
        make_entry_sum(label, vector, i) ** 2 / M,
    )


P_g = centre_vector(lambda j: g[j])
G_SUM = make_entry_sum("g", lambda j: g[j], j)
W_SUM = make_entry_sum("w", lambda j: w[j], j)
B_SUM = make_entry_sum("b", lambda j: b[j], j)
NORM_BOUND = _make_norm_bound("s", "g", lambda j: g[j])


def _prove_hessian_bound() -> Step:
    def H_v(j: Idx) -> Expr:
        return sum_over(lambda k: H[j, k] * v[k], k)

    hessian_norm, v_norm = make_spectral_norm("H"), make_norm("v", lambda k: v[k], k)
    projection_bound = _make_norm_bound("s_P", "H v", H_v)
    s_h = make_spectral_slack("s_H", hessian_norm, v_norm, make_norm("H v", H_v, j))
    bound = Inequality(
        "s", projection_bound.lhs, hessian_norm**2 * v_norm**2, s_h + projection_bound.slack
    )
    return Step(
        "The Hessian's norm does not increase",
        "This holds for any matrix $`H`$ and every $`v`$. The maximum over unit vectors "
        r"gives $`\lVert P H \rVert_2 \le \lVert H \rVert_2`$.",
        (projection_bound, bound),
        definitions=(s_h,),
    )


def _prove_sgd_invariant() -> Step:
    def b_next(i: Idx) -> NamedExpr:
        return NamedExpr("b'_{i}", mu * b[i] + centre_vector(lambda j: g[j] + decay * w[j])(i))

    def w_next(i: Idx) -> NamedExpr:
        return NamedExpr("w'_{i}", w[i] - eta * b_next(i))

    return Step(
        "SGD conserves the weight sum",
        r"One step has learning rate $`\eta`$, momentum $`\mu`$ with buffer $`b`$, and coupled "
        r"weight decay $`\lambda`$, which is added before $`P`$. The buffer starts at zero. By the "
        "first identity its sum stays zero, and then by the second the weight sum never changes.",
        (
            Identity(make_entry_sum("b'", b_next, i), mu * B_SUM),
            Identity(make_entry_sum("w'", w_next, i), W_SUM - eta * mu * B_SUM),
        ),
        definitions=(b_next(i), w_next(i)),
        extra_assumptions=(Assumption.INDUCTION,),
    )


def _refute_adaptive_invariant() -> Step:
    g_values = (3, 0, 0)
    update_sum = sum_over(lambda i: P_g(i) / sqrt(P_g(i) ** 2), i)
    left = NamedExpr(
        r"\langle \mathbf{1}, u \rangle^2",
        evaluate_expr(update_sum**2, {M: len(g_values), g: g_values}),
    )
    right = evaluate_expr(sum_over(P_g, i) ** 2, {M: len(g_values), g: g_values})
    return Step(
        "Adam and Adagrad change the weight sum",
        r"With `eps=0`, the first step of both is along $`u_i = (P g)_i / \lvert (P g)_i "
        rf"\rvert`$, which need not sum to zero. Take $`g = {g_values}`$.",
        (Refutation(left, NamedExpr(r"\langle \mathbf{1}, P g \rangle^2", right), (1, 0)),),
        extra_assumptions=(Assumption.SINGLE_POINT,),
    )


def _sum_updated_weights(label: str, update: Entries) -> NamedExpr:
    return make_entry_sum(label, lambda i: w[i] - eta * update(i), i)


CHAPTER = Chapter(
    "Gradient centralisation",
    "Yong et al. (arXiv 2004.01461) subtract the mean from the gradient $`g`$ of one unit's "
    "$`M`$ incoming weights $`w`$.",
    (
        Step(
            "P is an orthogonal projector",
            "$`P`$ subtracts the mean. It is symmetric and idempotent, and its image sums to zero.",
            (
                Identity(P_g(i), g[i] - G_SUM / M),
                Identity(P(i, j), P(j, i)),
                Identity(sum_over(lambda k: P(i, k) * P(k, j), k), P(i, j)),
                Identity(make_entry_sum("P g", P_g, i), Rational(0)),
            ),
            definitions=(P(i, j),),
        ),
        Step(
            "The norm identity",
            "Centring never increases the gradient norm. At $`M = 1`$ the centred gradient is "
            "zero, so a weight with fan-in 1 would never be updated.",
            (Identity(NORM_BOUND.lhs, NORM_BOUND.rhs - NORM_BOUND.certificate), NORM_BOUND),
        ),
        _prove_hessian_bound(),
        _prove_sgd_invariant(),
        Step(
            "The response to a shifted input",
            "Adding $`c`$ to every input changes the unit's output by $`c`$ times its weight sum. "
            "While that sum is conserved, the initial weights alone set this response.",
            (
                Identity(
                    make_inner_product(
                        r"w, x + c \mathbf{1}", lambda i: w[i], lambda i: x[i] + c, i
                    ),
                    make_inner_product("w, x", lambda i: w[i], lambda i: x[i], i) + c * W_SUM,
                ),
            ),
        ),
        Step(
            "Decoupled decay shrinks the weight sum",
            "Decay that bypasses $`P`$ scales the sum by the same factor at every step.",
            (
                Identity(
                    _sum_updated_weights(
                        r"w - \eta (P g + \lambda w)", lambda i: P_g(i) + decay * w[i]
                    ),
                    (1 - eta * decay) * W_SUM,
                ),
            ),
        ),
        _refute_adaptive_invariant(),
        Step(
            "Centring the final update conserves the weight sum",
            "This holds for any update $`u`$, so it applies to every optimizer.",
            (
                Identity(
                    _sum_updated_weights(r"w - \eta P u", centre_vector(lambda j: u[j])), W_SUM
                ),
            ),
        ),
    ),
)
