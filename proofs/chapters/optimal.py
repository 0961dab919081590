"""The largest constant that holds for every f, on any architecture."""

from sympy import Expr, Idx, Matrix, Symbol, exp

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Inequality, Slack, Step
from ..expressions import (
    Entries,
    NamedExpr,
    differentiate,
    make_array,
    make_dimension,
    make_index,
    make_norm,
    sum_over,
)
from ..latex import format_latex
from . import counterexamples, gradients
from .counterexamples import SymbolicModel, make_counterexample
from .gradients import H_NORM, b, i, j, m, n, w
from .terms import make_spectral_norm, make_spectral_slack

o, c = (make_index(name, make_dimension("k")) for name in "oc")
r = make_index("r", make_dimension("P"))
A, U, X, Z, B, v, y = map(make_array, "AUXZBvy")
X_NORM = make_spectral_norm("X")
CONSTANT = NamedExpr("C", 1 / X_NORM**2)


def K(o: Idx, c: Idx) -> NamedExpr:
    return NamedExpr(
        f"K_{{{format_latex(o)}{format_latex(c)}}}", sum_over(lambda r: U[o, r] * U[c, r], r)
    )


def _make_vjp(jacobian: Entries, vector: Entries = v.__getitem__) -> Entries:
    return lambda column: sum_over(lambda o: vector(o) * jacobian(o, column), o)


def _multiply_by_X(vector: Entries) -> Entries:
    return lambda r: sum_over(lambda i: X[r, i] * vector(i), i)


def _multiply_by_X_transposed(vector: Entries) -> Entries:
    return lambda i: sum_over(lambda r: X[r, i] * vector(r), r)


def _make_quadratic_form(label: str, matrix: Entries) -> NamedExpr:
    return NamedExpr(rf"v^\top {label} v", sum_over(lambda o, c: v[o] * matrix(o, c) * v[c], o, c))


def _make_input_grad_norm(jacobian: Entries) -> NamedExpr:
    return make_norm(r"\nabla_x f", _make_vjp(jacobian), i)


_parameter_vjp = _make_vjp(lambda o, r: U[o, r])
PARAMETER_GRAD_NORM = make_norm(r"\nabla_\theta f", _parameter_vjp, r)


def _prove_quadratic_forms() -> Step:
    input_form = _make_quadratic_form(
        r"A A^\top", lambda o, c: sum_over(lambda i: A[o, i] * A[c, i], i)
    )
    return Step(
        "Two quadratic forms",
        r"The gradients are $`A^\top v`$ and $`U^\top v`$, and $`f = \langle v, u \rangle`$ gives "
        r"any $`v`$. So $`C`$ holds for every $`f`$ exactly when $`K - C A A^\top`$ is positive "
        r"semidefinite. If some $`v`$ has $`K v = 0`$ and $`A^\top v \ne 0`$, the largest such "
        "$`C`$ is 0, and that $`v`$ attains it.",
        (
            Identity(_make_input_grad_norm(lambda o, i: A[o, i]) ** 2, input_form),
            Identity(PARAMETER_GRAD_NORM**2, _make_quadratic_form("K", K)),
        ),
        definitions=(K(o, c),),
        extra_assumptions=(Assumption.CHAIN_RULE,),
    )


def _prove_bound() -> Step:
    image_norm = make_norm(r"X^\top \nabla_\theta f", _multiply_by_X_transposed(_parameter_vjp), i)
    s_x = make_spectral_slack("s_X", X_NORM, PARAMETER_GRAD_NORM, image_norm)
    input_grad = _make_input_grad_norm(lambda o, i: sum_over(lambda r: U[o, r] * X[r, i], r))
    return Step(
        "The bound holds for every f",
        r"Otherwise $`A = K Z`$ for some $`Z`$, so $`A = U X`$ with $`X = U^\top Z`$. In terms of "
        r"the pseudo-inverse, $`\lVert X \rVert_2^2`$ is the largest eigenvalue of "
        r"$`A^\top K^+ A`$. Where $`A = 0`$ every constant holds, and $`C`$ is defined as 0.",
        (Inequality("s", CONSTANT * input_grad**2, PARAMETER_GRAD_NORM**2, CONSTANT * s_x),),
        definitions=(CONSTANT, s_x),
        extra_assumptions=(Assumption.CHAIN_RULE, Assumption.RANGE),
    )


def _prove_tightness() -> Step:
    parameter_gradient = _make_vjp(
        lambda o, r: U[o, r], lambda o: sum_over(lambda i: Z[o, i] * y[i], i)
    )
    expanded_X_y = sum_over(
        lambda i: _make_vjp(lambda o, r: U[o, r], lambda o: Z[o, i])(r) * y[i], i
    )
    X_y = _multiply_by_X(y.__getitem__)
    Xt_X_y = _multiply_by_X_transposed(X_y)
    X_y_norm = make_norm("X y", X_y, r)
    top_slack = Slack(
        r"s_{\mathrm{top}}",
        X_y_norm**2 - X_NORM**2 * make_norm("y", y.__getitem__, i) ** 2,
        Assumption.SPECTRAL_NORM,
    )
    residual = make_norm(r"X^\top X y - y / C", lambda i: Xt_X_y(i) - y[i] / CONSTANT, i)
    return Step(
        "Some f attains the bound",
        r"Let $`y`$ attain $`\lVert X \rVert_2`$, which makes the slack defined here zero, and "
        r"take $`v = Z y`$. Then $`\nabla_\theta f = X y \ne 0`$ and $`\nabla_x f = X^\top X y`$, "
        "and the bound also holds in reverse. So no constant that holds for every $`f`$ is larger, "
        r"as long as $`A \ne 0`$.",
        (
            Identity(
                NamedExpr(r"(U^\top v)_{r}", parameter_gradient(r)),
                NamedExpr("(X y)_{r}", expanded_X_y),
            ),
            Inequality(
                "s",
                X_y_norm**2,
                CONSTANT * make_norm(r"X^\top X y", Xt_X_y, i) ** 2,
                CONSTANT * residual**2 + top_slack,
            ),
        ),
        definitions=(top_slack,),
        extra_assumptions=(Assumption.CHAIN_RULE, Assumption.RANGE),
    )


def _prove_sequential_kernel() -> Step:
    def du_d(o: Idx, parameter: Expr) -> NamedExpr:
        return NamedExpr(
            rf"\frac{{\partial u_{{{format_latex(o)}}}}}{{\partial {format_latex(parameter)}}}",
            sum_over(lambda j: B[o, j] * differentiate(gradients.z(j), parameter), j),
            Assumption.CHAIN_RULE,
        )

    weight = sum_over(lambda m, n: du_d(o, w[m, n]) * du_d(c, w[m, n]), m, n)
    bias = sum_over(lambda m: du_d(o, b[m]) * du_d(c, b[m]), m)
    return Step(
        "K for a sequential network",
        r"$`K`$ is a sum over the parameters, and this is the term of one layer with $`B = "
        r"\partial u / \partial z`$. If $`\theta`$ is the layers' weights and biases, each used "
        r"once, then $`K = \sum_t (1 + \lVert h_t \rVert^2) B_t B_t^\top`$.",
        (Identity(weight + bias, (1 + H_NORM**2) * sum_over(lambda j: B[o, j] * B[c, j], j)),),
    )


def _prove_softmax_null_space() -> Step:
    z, shift = make_array("z"), Symbol("t", real=True)

    def u(o: Idx) -> NamedExpr:
        return NamedExpr(f"u_{{{format_latex(o)}}}", exp(z[o]) / sum_over(lambda c: exp(z[c]), c))

    def du_dz(o: Idx, c: Idx) -> NamedExpr:
        return differentiate(u(o), z[c])

    return Step(
        "A shared null space",
        r"After a softmax, adding $`t \mathbf{1}`$ to $`v`$ changes no gradient. So $`K - C A "
        r"A^\top`$ is singular for every $`C`$, and an eigenvalue solver must project that "
        "direction out. The steps above never invert $`K`$, and cover this case.",
        (Identity(_make_vjp(du_dz, lambda o: v[o] + shift)(c), _make_vjp(du_dz)(c)),),
        definitions=(u(o),),
    )


def _refute_pseudo_inverse() -> Step:
    weight, x = counterexamples.w, counterexamples.x
    u, point = Matrix([weight * x, x]), {weight: 1, x: 1}
    input_jacobian, weight_jacobian = (u.diff(variable).subs(point) for variable in (x, weight))
    (eigenvalue,) = input_jacobian.T * (weight_jacobian * weight_jacobian.T).pinv() * input_jacobian
    return make_counterexample(
        "Where the pseudo-inverse formula fails",
        "For $`u = (w x, x)`$ the second output depends on no parameter, so the optimal "
        r"constant is 0. $`K^+`$ discards that direction, and $`C = 1 / (A^\top K^+ A)`$ fails "
        "for $`f = u_1 + u_2`$.",
        SymbolicModel(sum(u), [x], [weight], extra_constant=1 / eigenvalue),
        [point],
        (4, 1),
    )


CHAPTER = Chapter(
    "The optimal constant",
    r"Let the output $`u`$ have $`k`$ entries, and write $`A = \partial u / \partial x`$, "
    r"$`U = \partial u / \partial \theta`$ and $`v = \partial f / \partial u`$. The architecture "
    r"is arbitrary and all dimensions are symbolic. $`f`$ depends on $`x`$ and $`\theta`$ only "
    "through $`u`$.",
    (
        _prove_quadratic_forms(),
        _prove_bound(),
        _prove_tightness(),
        _prove_sequential_kernel(),
        _prove_softmax_null_space(),
        _refute_pseudo_inverse(),
    ),
)
