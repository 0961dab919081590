"""The gradients of f at one affine layer, in components."""

from sympy import Expr, Idx, KroneckerDelta

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Step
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

i = make_index("i", make_dimension("d"))
j, m = (make_index(name, make_dimension("p")) for name in "jm")
k, n = (make_index(name, make_dimension("q")) for name in "kn")
w, b, h, x, J, delta = map(make_array, ["w", "b", "h", "x", "J", r"\delta"])


def z(j: Idx) -> NamedExpr:
    return NamedExpr(f"z_{{{format_latex(j)}}}", sum_over(lambda k: w[j, k] * h[k], k) + b[j])


def make_chain_rule_derivative(variable: Expr, value: Expr) -> NamedExpr:
    return NamedExpr(
        rf"\frac{{\partial f}}{{\partial {format_latex(variable)}}}", value, Assumption.CHAIN_RULE
    )


def df_d(parameter: Expr) -> NamedExpr:
    return make_chain_rule_derivative(
        parameter, sum_over(lambda j: delta[j] * differentiate(z(j), parameter), j)
    )


def df_dx(i: Idx) -> NamedExpr:
    return make_chain_rule_derivative(
        x[i], sum_over(lambda j, k: delta[j] * differentiate(z(j), h[k]) * J[k, i], j, k)
    )


def backprop_weights(vector: Entries) -> Entries:
    """Return Wᵀv for v = `vector`."""
    return lambda k: sum_over(lambda j: vector(j) * w[j, k], j)


def backprop_jacobian(vector: Entries) -> Entries:
    """Return Jᵀv for v = `vector`."""
    return lambda i: sum_over(lambda k: vector(k) * J[k, i], k)


def contract_weight_gradient(m: Idx) -> Expr:
    """Return entry `m` of (∇_W f) h."""
    return sum_over(lambda n: df_d(w[m, n]) * h[n], n)


H_NORM = make_norm("h", lambda k: h[k], k)
DELTA_NORM = make_norm(r"\delta", lambda j: delta[j], j)
WEIGHT_GRAD_NORM = make_norm(r"\nabla_W f", lambda m, n: df_d(w[m, n]), m, n)
BIAS_GRAD_NORM = make_norm(r"\nabla_b f", lambda m: df_d(b[m]), m)
INPUT_GRAD_NORM = make_norm(r"\nabla_x f", df_dx, i)

CHAPTER = Chapter(
    "The gradients at one layer",
    "Take one layer and drop its index. It maps $`h`$ with $`q`$ entries to $`z`$ with $`p`$ "
    r"entries, and $`x`$ has $`d`$. Write $`\delta_j = \partial f / \partial z_j`$ and "
    r"$`J_{ki} = \partial h_k / \partial x_i`$. Both are arbitrary here, so nothing is assumed "
    "about the activations or about $`f`$, except that they are differentiable at the sample.",
    (
        Step(
            "Derivatives of the layer",
            "sympy differentiates $`z`$ with respect to each weight, bias and input entry.",
            (
                Identity(differentiate(z(j), w[m, n]), KroneckerDelta(j, m) * h[n]),
                Identity(differentiate(z(j), b[m]), KroneckerDelta(j, m)),
                Identity(differentiate(z(j), h[n]), w[j, n]),
            ),
            definitions=(z(j),),
        ),
        Step(
            "Parameter gradients",
            "$`f`$ depends on the weights and the bias only through $`z`$. This requires each "
            "entry to be used once: a tied or reused tensor has additional terms.",
            (Identity(df_d(w[m, n]), delta[m] * h[n]), Identity(df_d(b[m]), delta[m])),
            definitions=(df_d(w[m, n]), df_d(b[m])),
        ),
        Step(
            "Parameter gradient norms",
            "The weight gradient has rank one, so its norm factorises.",
            (
                Identity(WEIGHT_GRAD_NORM**2, DELTA_NORM**2 * H_NORM**2),
                Identity(BIAS_GRAD_NORM**2, DELTA_NORM**2),
            ),
            definitions=(WEIGHT_GRAD_NORM, BIAS_GRAD_NORM),
        ),
        Step(
            "Input gradient",
            "Every path from $`x`$ to $`f`$ must enter the layer through $`h`$ and leave "
            r"it through $`z`$. In matrix form, $`\nabla_x f = J^\top W^\top \delta`$.",
            (Identity(df_dx(i), sum_over(lambda j, k: delta[j] * w[j, k] * J[k, i], j, k)),),
            definitions=(df_dx(i),),
        ),
        Step(
            "The input gradient from the weight gradient",
            r"Solving for $`\delta_m`$ would divide by $`h_n`$, which is zero for every inactive "
            "ReLU. Multiplying the input gradient by $`h_n`$ needs no division.",
            (
                Identity(
                    h[n] * df_dx(i), sum_over(lambda m, k: df_d(w[m, n]) * w[m, k] * J[k, i], m, k)
                ),
            ),
        ),
        Step(
            "Contraction with h",
            "Multiply by $`h_n`$ once more and sum over $`n`$. In matrix form, "
            r"$`\lVert h \rVert^2 \nabla_x f = J^\top W^\top (\nabla_W f) h`$.",
            (
                Identity(
                    H_NORM**2 * df_dx(i),
                    sum_over(lambda m, k, n: df_d(w[m, n]) * h[n] * w[m, k] * J[k, i], m, k, n),
                ),
            ),
        ),
    ),
)
