"""The first and second backward passes of scaled dot-product attention, for any sizes."""

from sympy import Expr, Idx, Indexed, KroneckerDelta, Symbol, exp

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Step
from ..expressions import (
    Entries,
    NamedExpr,
    differentiate,
    make_array,
    make_dimension,
    make_index,
    sum_over,
)
from ..latex import format_latex

i = make_index("i", make_dimension("n"))
j, k = (make_index(name, make_dimension("m")) for name in "jk")
a, c = make_index("a", make_dimension("d")), make_index("c", make_dimension("e"))
s = Symbol("s", real=True)
Q, K, V, B, P, G = map(make_array, "QKVBPG")
Q_dot, K_dot, V_dot = (make_array(rf"\dot {name}") for name in "QKV")


def _name_entry(symbol: str, row: Idx, column: Idx, value: Expr) -> NamedExpr:
    return NamedExpr(f"{symbol}_{{{format_latex(row)}{format_latex(column)}}}", value)


def S(i: Idx, j: Idx) -> NamedExpr:
    return _name_entry("S", i, j, s * sum_over(lambda a: Q[i, a] * K[j, a], a) + B[i, j])


def U(i: Idx, c: Idx) -> NamedExpr:
    return _name_entry("U", i, c, sum_over(lambda k: P[i, k] * V[k, c], k))


def A(i: Idx, j: Idx) -> NamedExpr:
    return _name_entry("A", i, j, sum_over(lambda c: G[i, c] * (V[j, c] - U(i, c)), c))


def dS(i: Idx, j: Idx) -> NamedExpr:
    return _name_entry(r"\mathrm{d}S", i, j, P[i, j] * A(i, j))


def dQ(i: Idx, a: Idx) -> NamedExpr:
    return _name_entry(r"\mathrm{d}Q", i, a, s * sum_over(lambda j: dS(i, j) * K[j, a], j))


def dK(j: Idx, a: Idx) -> NamedExpr:
    return _name_entry(r"\mathrm{d}K", j, a, s * sum_over(lambda i: dS(i, j) * Q[i, a], i))


def dV(j: Idx, c: Idx) -> NamedExpr:
    return _name_entry(r"\mathrm{d}V", j, c, sum_over(lambda i: P[i, j] * G[i, c], i))


def S_dot(i: Idx, j: Idx) -> NamedExpr:
    value = s * sum_over(lambda a: Q_dot[i, a] * K[j, a] + Q[i, a] * K_dot[j, a], a)
    return _name_entry(r"\dot S", i, j, value)


def P_dot(i: Idx, j: Idx) -> NamedExpr:
    row_mean = sum_over(lambda k: P[i, k] * S_dot(i, k), k)
    return _name_entry(r"\dot P", i, j, P[i, j] * (S_dot(i, j) - row_mean))


def U_dot(i: Idx, c: Idx) -> NamedExpr:
    value = sum_over(lambda k: P_dot(i, k) * V[k, c] + P[i, k] * V_dot[k, c], k)
    return _name_entry(r"\dot U", i, c, value)


def S_bar(i: Idx, j: Idx) -> NamedExpr:
    value_term = sum_over(lambda c: G[i, c] * (V_dot[j, c] - U_dot(i, c)), c)
    return _name_entry(r"\bar S", i, j, P_dot(i, j) * A(i, j) + P[i, j] * value_term)


LOSS = NamedExpr("L", sum_over(lambda i, c: G[i, c] * U(i, c), i, c))
PHI = NamedExpr(
    r"\varphi",
    sum_over(lambda i, a: Q_dot[i, a] * dQ(i, a), i, a)
    + sum_over(lambda j, a: K_dot[j, a] * dK(j, a), j, a)
    + sum_over(lambda j, c: V_dot[j, c] * dV(j, c), j, c),
)


def _name_total_derivative(scalar: NamedExpr, variable: Expr, value: Expr) -> NamedExpr:
    label = rf"\frac{{\mathrm{{D}} {scalar.name}}}{{\mathrm{{D}} {format_latex(variable)}}}"
    return NamedExpr(label, value, Assumption.CHAIN_RULE)


def make_softmax_derivative(p: Entries, k: Idx, j: Idx) -> Expr:
    """Return ∂p_k/∂S_j for one row `p` of P."""
    return p(k) * (KroneckerDelta(k, j) - p(j))


def differentiate_by_score(scalar: NamedExpr) -> NamedExpr:
    """Return the derivative of `scalar` with respect to S_ij, which changes only row i of P."""

    def p(k: Idx) -> Expr:
        return P[i, k]

    value = sum_over(lambda k: differentiate(scalar, p(k)) * make_softmax_derivative(p, k, j), k)
    return _name_total_derivative(scalar, S(i, j), value)


def differentiate_by_input(scalar: NamedExpr, score_grad: Entries, entry: Indexed) -> NamedExpr:
    """Return the derivative of `scalar` with respect to an `entry` of Q or K, also through S."""
    indirect = sum_over(lambda i, j: score_grad(i, j) * differentiate(S(i, j), entry), i, j)
    return _name_total_derivative(scalar, entry, differentiate(scalar, entry) + indirect)


def _prove_softmax_derivative() -> Step:
    scores, mask = make_array("S"), make_array("M")

    def p(j: Idx) -> NamedExpr:
        normalizer = sum_over(lambda k: mask[k] * exp(scores[k]), k)
        return NamedExpr(f"P_{{{format_latex(j)}}}", mask[j] * exp(scores[j]) / normalizer)

    return Step(
        "The softmax of one row",
        "$`M`$ is 1 for the keys that the query attends to, and otherwise 0. A fully masked row "
        "is defined as $`P = 0`$, which also satisfies this identity. The other steps use nothing "
        "else about $`P`$, not even that its rows sum to 1.",
        (Identity(differentiate(p(k), scores[j]), make_softmax_derivative(p, k, j)),),
        definitions=(p(j),),
    )


CHAPTER = Chapter(
    "The second derivative of attention",
    "One head has $`n`$ queries $`Q`$ and $`m`$ keys $`K`$ with $`d`$ features, and values $`V`$ "
    "with $`e`$. $`s`$ is the scale and $`B`$ a constant additive mask. $`P`$ is the softmax of "
    r"each row of the scores $`S`$, and $`U`$ is the output. $`\partial`$ holds $`P`$ fixed, and "
    r"$`\mathrm{D}`$ also differentiates through it. Query heads that share their keys and values "
    "are further rows of $`Q`$.",
    (
        _prove_softmax_derivative(),
        Step(
            "The gradient of the scores",
            "The backward pass receives $`G`$, the gradient at the output, and differentiates "
            "$`L`$.",
            (Identity(differentiate_by_score(LOSS), dS(i, j)),),
            definitions=(S(i, j), U(i, c), LOSS, A(i, j), dS(i, j), differentiate_by_score(LOSS)),
        ),
        Step(
            "The first backward pass",
            "These are the gradients that a fused kernel returns.",
            (
                Identity(differentiate_by_input(LOSS, dS, Q[i, a]), dQ(i, a)),
                Identity(differentiate_by_input(LOSS, dS, K[j, a]), dK(j, a)),
                Identity(differentiate(LOSS, V[j, c]), dV(j, c)),
            ),
            definitions=(dQ(i, a), dK(j, a), dV(j, c)),
        ),
        Step(
            "The second gradient of the scores",
            r"The second backward pass receives the cotangents $`\dot Q`$, $`\dot K`$ and "
            r"$`\dot V`$ of those three gradients, and differentiates $`\varphi`$.",
            (Identity(differentiate_by_score(PHI), S_bar(i, j)),),
            definitions=(PHI, S_dot(i, j), P_dot(i, j), U_dot(i, c), S_bar(i, j)),
        ),
        Step(
            "The second backward pass",
            "Row $`i`$ of every intermediate array depends on one query, and the results for "
            "$`K`$ and $`V`$ are sums over the queries. So they can be computed in blocks of "
            "queries, in memory that is linear in the number of tokens.",
            (
                Identity(
                    differentiate_by_input(PHI, S_bar, Q[i, a]),
                    s * sum_over(lambda j: S_bar(i, j) * K[j, a] + dS(i, j) * K_dot[j, a], j),
                ),
                Identity(
                    differentiate_by_input(PHI, S_bar, K[j, a]),
                    s * sum_over(lambda i: S_bar(i, j) * Q[i, a] + dS(i, j) * Q_dot[i, a], i),
                ),
                Identity(differentiate(PHI, V[j, c]), sum_over(lambda i: P_dot(i, j) * G[i, c], i)),
                Identity(differentiate(PHI, G[i, c]), U_dot(i, c)),
            ),
        ),
    ),
)
