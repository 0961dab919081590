"""The bound on any computation graph, with an effective resistance as its constant."""

from sympy import Expr, Idx, KroneckerDelta, Rational, Symbol

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Inequality, Slack, Step
from ..expressions import (
    Entries,
    NamedExpr,
    differentiate,
    make_array,
    make_dimension,
    make_index,
    make_inner_product,
    make_nonnegative_array,
    make_norm,
    sum_over,
)
from ..latex import format_latex
from . import gradients
from .gradients import (
    H_NORM,
    J,
    b,
    delta,
    i,
    j,
    k,
    m,
    make_chain_rule_derivative,
    n,
    w,
)
from .terms import make_spectral_norm, make_spectral_slack, sum_lagrange_squares

a, c = (make_index(name, make_dimension("T")) for name in "ac")
e, r = (make_index(name, make_dimension("E")) for name in "er")
H, Delta, R = make_array("H"), make_array(r"\Delta"), make_nonnegative_array("R")
current, voltage = make_array("I"), make_array("V")


def _make_layer_grad_sq(df_d: Entries) -> Expr:
    weight = make_norm(r"\nabla_W f", lambda m, n: df_d(w[m, n]), m, n)
    return weight**2 + make_norm(r"\nabla_b f", lambda m: df_d(b[m]), m) ** 2


def Z(a: Idx, j: Idx) -> NamedExpr:
    return NamedExpr(
        f"Z_{{{format_latex(a)}{format_latex(j)}}}", sum_over(lambda k: w[j, k] * H[a, k], k) + b[j]
    )


def _differentiate_over_positions(parameter: Expr) -> NamedExpr:
    value = sum_over(lambda a, j: Delta[a, j] * differentiate(Z(a, j), parameter), a, j)
    return make_chain_rule_derivative(parameter, value)


def G(a: Idx, c: Idx) -> NamedExpr:
    return NamedExpr(
        f"G_{{{format_latex(a)}{format_latex(c)}}}", sum_over(lambda k: H[a, k] * H[c, k], k) + 1
    )


def _make_gram_form(j: Idx) -> Expr:
    return sum_over(lambda a, c: Delta[a, j] * G(a, c) * Delta[c, j], a, c)


GRAM_IDENTITY = Identity(
    _make_layer_grad_sq(_differentiate_over_positions),
    NamedExpr(r"\mathrm{tr}(\Delta^\top G \Delta)", sum_over(_make_gram_form, j)),
)


def _prove_shared_layer_bound() -> Step:
    min_eigenvalue = Symbol(r"\lambda", nonnegative=True)

    def make_column_slack(j: Idx) -> Slack:
        value = _make_gram_form(j) - min_eigenvalue * sum_over(lambda a: Delta[a, j] ** 2, a)
        return Slack(rf"s_\lambda^{{({format_latex(j)})}}", value, Assumption.MIN_EIGENVALUE)

    left = min_eigenvalue * make_norm(r"\Delta", lambda a, j: Delta[a, j], a, j) ** 2
    return Step(
        "Several calls of one layer",
        r"Stack the positions of all the calls, and let $`\lambda`$ be the smallest eigenvalue "
        r"of their $`G`$. $`\lVert \Delta \rVert^2`$ is a sum over the calls, so each call is a "
        r"resistor with $`M = \sqrt{\lambda}`$, and their terms add up to at most the squared "
        "gradient of the shared parameters.",
        (Inequality("s", left, GRAM_IDENTITY.lhs, sum_over(make_column_slack, j)),),
        definitions=(make_column_slack(j),),
    )


def _prove_residual_branch_rule() -> Step:
    D, y = make_array("D"), make_array("y")

    def z_prime(j: Idx) -> NamedExpr:
        return NamedExpr(f"z'_{{{format_latex(j)}}}", y[j] + D[j] * gradients.z(j))

    def df_d(parameter: Expr) -> NamedExpr:
        return make_chain_rule_derivative(
            parameter, sum_over(lambda j: delta[j] * differentiate(z_prime(j), parameter), j)
        )

    scaled_delta_norm = make_norm(r"D \delta", lambda j: D[j] * delta[j], j)
    return Step(
        "The end of a residual branch",
        "Let a layer's output $`z`$ reach $`f`$ only through a tensor $`z'`$ of the same shape, "
        "whose entry $`j`$ depends on no entry of $`z`$ but $`z_j`$. To first order that is the "
        r"form below, with $`y`$ independent of $`z`$. Write $`\delta = \partial f / \partial "
        r"z'`$. The bias gradient is $`\partial f / \partial z = D \delta`$, so the layer's "
        "resistor may be moved to $`z'`$, where the skip connection no longer bypasses it, with "
        "$`M D`$ replacing $`M`$. The second identity is the case of one position. This does "
        "not apply if $`z`$ is broadcast.",
        (
            Identity(df_d(b[m]), D[m] * delta[m]),
            Identity(_make_layer_grad_sq(df_d), (1 + H_NORM**2) * scaled_delta_norm**2),
        ),
        definitions=(z_prime(j),),
    )


# In the steps below, the input gradient is an arbitrary vector.
_input_gradient = make_array(r"(\nabla_x f)")
_INPUT_GRAD_NORM = make_norm(r"\nabla_x f", lambda i: _input_gradient[i], i)


def _v(i: Idx) -> NamedExpr:
    return NamedExpr(f"v_{{{format_latex(i)}}}", _input_gradient[i] / _INPUT_GRAD_NORM)


def _multiply_by_v(matrix: Entries) -> Entries:
    """Return the product of `matrix` and the unit vector v."""
    return lambda k: sum_over(lambda i: matrix(k, i) * _v(i), i)


def _prove_current_conservation() -> Step:
    tangent = _multiply_by_v(lambda k, i: J[k, i])
    incoming_current = make_inner_product(
        r"W^\top \delta, J v", gradients.backprop_weights(delta.__getitem__), tangent, k
    )
    output_tangent = _multiply_by_v(lambda j, i: sum_over(lambda k: w[j, k] * J[k, i], k))
    return Step(
        "Current is conserved",
        r"The *current* through a tensor $`z`$ is $`\langle \partial f / \partial z, (\partial z / "
        r"\partial x) v \rangle`$. Take any operation, with its inputs concatenated into "
        "$`h`$, its outputs into $`z`$, and Jacobian $`W`$. Using a tensor twice counts as an "
        "operation that copies it. The first identity equates the currents in and out, and the "
        "second gives the current that leaves $`x`$.",
        (
            Identity(
                incoming_current,
                make_inner_product(r"\delta, (W J) v", delta.__getitem__, output_tangent, j),
            ),
            Identity(
                make_inner_product(r"\nabla_x f, v", _input_gradient.__getitem__, _v, i),
                _INPUT_GRAD_NORM,
            ),
        ),
        definitions=(_v(i),),
        extra_assumptions=(Assumption.CHAIN_RULE,),
    )


_M, _Y = make_array("M"), make_array("Y")


def _M_delta(k: Idx) -> NamedExpr:
    return NamedExpr(
        rf"(M \delta)_{{{format_latex(k)}}}", sum_over(lambda j: _M[k, j] * delta[j], j)
    )


def _Y_v(k: Idx) -> NamedExpr:
    return NamedExpr(f"(Y v)_{{{format_latex(k)}}}", _multiply_by_v(lambda k, i: _Y[k, i])(k))


_RESISTANCE = NamedExpr("R", 1 / make_spectral_norm("Y") ** 2)
_CURRENT = NamedExpr("I", sum_over(lambda j, k: delta[j] * _M[k, j] * _Y_v(k), j, k))
_WEIGHTED_NORM = make_norm(r"M \delta", _M_delta, k)
_S_Y = make_spectral_slack(
    "s_Y", make_spectral_norm("Y"), make_norm("v", _v, i), make_norm("Y v", _Y_v, k)
)
RESISTOR_BOUND = Inequality(
    "s_R",
    _RESISTANCE * _CURRENT**2,
    _WEIGHTED_NORM**2,
    _RESISTANCE * (_WEIGHTED_NORM**2 * _S_Y + sum_lagrange_squares(_M_delta, _Y_v)),
)

_CURRENT_DOT_VOLTAGE = make_inner_product("I, V", current.__getitem__, voltage.__getitem__, e)


def _prove_potential_identity() -> Step:
    node, source, sink = (make_index(name, make_dimension("N")) for name in "nxu")
    incidence, potential = make_array("B"), make_array(r"\varphi")

    def V(e: Idx) -> NamedExpr:
        return NamedExpr("V_{e}", sum_over(lambda node: incidence[e, node] * potential[node], node))

    def make_node_residual(node: Idx) -> NamedExpr:
        external_current = _INPUT_GRAD_NORM * (
            KroneckerDelta(node, source) - KroneckerDelta(node, sink)
        )
        return NamedExpr(
            "l_{n}", sum_over(lambda e: incidence[e, node] * current[e], e) - external_current
        )

    return Step(
        "Potentials",
        "Contract all wires, which leaves $`N`$ nodes and $`E`$ resistors. The incidence matrix "
        "$`B_{en}`$ is 1 if resistor $`e`$ leaves node $`n`$, minus 1 if it enters it, and 0 if "
        r"both or neither. Assign node potentials with $`\varphi_x = 1`$, and $`\varphi_u = 0`$ "
        "at the output. Current conservation makes every residual $`l_n`$ zero, so the left "
        r"side is $`\lVert \nabla_x f \rVert`$. If a path of wires connects $`x`$ to the output, "
        "there are no such potentials, and $`C = 0`$.",
        (
            Identity(
                make_inner_product("I, V", current.__getitem__, V, e),
                _INPUT_GRAD_NORM * (potential[source] - potential[sink])
                + sum_over(lambda node: potential[node] * make_node_residual(node), node),
            ),
        ),
        definitions=(V(e), make_node_residual(node)),
        extra_assumptions=(Assumption.CHAIN_RULE,),
    )


def _compute_conductance(voltages: Entries) -> Expr:
    return sum_over(lambda e: voltages(e) ** 2 / R[e], e)


def _compute_power(currents: Entries) -> Expr:
    return sum_over(lambda e: R[e] * currents(e) ** 2, e)


CONSTANT = NamedExpr("C", 1 / _compute_conductance(voltage.__getitem__))


def _prove_circuit_bound() -> Step:
    def make_lagrange_term(e: Idx, r: Idx) -> Expr:
        difference = R[e] * current[e] * voltage[r] - R[r] * current[r] * voltage[e]
        return difference**2 / (R[e] * R[r])

    network_bound = Inequality(
        "s_V",
        CONSTANT * _CURRENT_DOT_VOLTAGE**2,
        _compute_power(current.__getitem__),
        CONSTANT * sum_over(make_lagrange_term, e, r) / 2,
    )
    weighted_norms = make_nonnegative_array(r"\lVert M_e \delta_e \rVert")

    def get_weighted_norm(e: Idx) -> NamedExpr:
        return NamedExpr(weighted_norms.name, weighted_norms[e])

    def make_resistor_slack(e: Idx) -> Slack:
        renaming = {_RESISTANCE: R[e], _CURRENT: current[e], _WEIGHTED_NORM: get_weighted_norm(e)}
        return RESISTOR_BOUND.substitute_slack("s_R^{(e)}", renaming)

    parameter_grad_sq = Symbol(r"\lVert \nabla_\theta f \rVert", nonnegative=True) ** 2
    parameter_slack = Slack(
        r"s_\theta",
        parameter_grad_sq - sum_over(lambda e: get_weighted_norm(e) ** 2, e),
        Assumption.DISTINCT_PARAMETERS,
    )
    certificate = network_bound.slack + sum_over(make_resistor_slack, e) + parameter_slack
    return Step(
        "Cauchy-Schwarz over the resistors",
        r"$`s_\theta \ge 0`$ by the first three steps, if no layer is included twice. As "
        r"$`\langle I, V \rangle = \lVert \nabla_x f \rVert`$, the second inequality is the "
        "bound. It holds for every choice of potentials, so approximate potentials still give a "
        "valid bound.",
        (network_bound, Inequality("s", network_bound.lhs, parameter_grad_sq, certificate)),
        definitions=(CONSTANT, parameter_slack),
        extra_assumptions=(Assumption.CHAIN_RULE, Assumption.MIN_EIGENVALUE),
    )


def _prove_effective_resistance() -> Step:
    power = _compute_power(current.__getitem__)

    def V(e: Idx) -> NamedExpr:
        return NamedExpr("V_{e}", R[e] * current[e] / power)

    return Step(
        "The optimal potentials",
        r"Any conserved current $`I`$ of total 1 has $`\langle I, V \rangle = 1`$, so by $`s_V`$ "
        "no potentials give a $`C`$ above the right side below. For the current that obeys "
        "Ohm's law, the $`V`$ below are differences of potentials. They attain that value, "
        "which is the effective resistance. The existence of this current is not checked, and "
        "the bound does not need it.",
        (Identity(1 / _compute_conductance(V), power),),
        definitions=(V(e),),
    )


def _prove_series_and_parallel() -> Step:
    series, parallel = sum_over(R.__getitem__, e), 1 / sum_over(lambda r: 1 / R[r], r)

    def V(e: Idx) -> NamedExpr:
        return NamedExpr("V_{e}", R[e] / sum_over(R.__getitem__, r))

    def get_branch_current(e: Idx) -> NamedExpr:
        return NamedExpr("I_{e}", parallel / R[e])

    return Step(
        "Series and parallel",
        "In series every current is 1, and Ohm's law gives the potential differences $`V`$ "
        "below: resistances add, which on a sequential network is the layerwise constant. In "
        "parallel every potential difference is 1, and Ohm's law gives the currents $`I`$ "
        "below: conductances add.",
        (
            Identity(sum_over(V, e), Rational(1)),
            Identity(1 / _compute_conductance(V), series),
            Identity(sum_over(get_branch_current, e), Rational(1)),
            Identity(_compute_power(get_branch_current), parallel),
        ),
        definitions=(V(e), get_branch_current(e)),
    )


CHAPTER = Chapter(
    "The circuit constant",
    "This extension is the project's own, and is not in the paper of Dherin, Munn and Barrett. "
    "It covers layers that a path bypasses. Call a tensor $`z`$ a *resistor* if, for an "
    r"invertible $`M`$ and every $`\delta = \partial f / \partial z`$, its layer's squared "
    r"parameter gradient is at least $`\lVert M \delta \rVert^2`$. The first three steps find "
    "such $`M`$. Everything else, a singular $`M`$ included, is a *wire*, an edge of zero "
    "resistance. Then $`C`$ can be the effective resistance between $`x`$ and the output. All "
    "dimensions are symbolic, including those of the graph. Each step is checked separately. "
    "That a network's graph satisfies their premises is argued in prose.",
    (
        Step(
            "A layer at several positions",
            r"The rows of $`H`$ are the inputs at $`T`$ positions, and $`\Delta = \partial f / "
            r"\partial Z`$. If the weight and bias are used nowhere else, $`M = G^{1/2}`$, acting "
            r"on the positions. At $`T = 1`$, $`G = 1 + \lVert h \rVert^2`$. A position whose row "
            r"of $`\Delta`$ is zero adds nothing to either side, and may be omitted.",
            (GRAM_IDENTITY,),
            definitions=(Z(a, j), G(a, c), GRAM_IDENTITY.rhs),
        ),
        _prove_shared_layer_bound(),
        _prove_residual_branch_rule(),
        _prove_current_conservation(),
        Step(
            "Cauchy-Schwarz in one resistor",
            r"Define $`Y`$ by $`\partial z / \partial x = M^\top Y`$. $`R`$ is the resistance and "
            "$`I`$ the current. If $`Y = 0`$, no current flows, and the resistor is omitted.",
            (RESISTOR_BOUND,),
            definitions=(_RESISTANCE, _CURRENT, _S_Y),
        ),
        _prove_potential_identity(),
        _prove_circuit_bound(),
        _prove_effective_resistance(),
        _prove_series_and_parallel(),
    ),
)
