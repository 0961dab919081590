"""The circuit constant on a bridge network, and counterexamples to three simplified rules."""

from collections.abc import Callable, Sequence

from sympy import Expr, Matrix, Rational, Symbol, diag, ones, symbols

from ..assumptions import Assumption
from ..claims import Chapter, ElementwiseIdentity, Identity, Inequality, Step
from ..expressions import NamedExpr
from ..mlp import activation, objective
from .counterexamples import (
    SymbolicModel,
    b,
    b1,
    b2,
    make_counterexample,
    w,
    w1,
    w2,
    x,
)

WEIGHTS, BIASES = symbols("w_1:6", real=True), symbols("b_1:6", real=True)
HALF = Rational(1, 2)
POINT = dict(zip([x, *WEIGHTS], [1, 1, HALF, HALF, HALF, 1], strict=True)) | dict.fromkeys(
    BIASES, 0
)


def build_bridge(g: Callable[[Expr], Expr]) -> tuple[list[Expr], list[Expr], Expr]:
    """Return the inputs and outputs of the five layers, and the network's output."""

    def apply_layer(e: int, h: Expr) -> Expr:
        return WEIGHTS[e] * h + BIASES[e]

    p = g(apply_layer(0, x))
    q = g(apply_layer(1, x) + apply_layer(2, p))
    inputs = [x, x, p, p, q]
    outputs = [apply_layer(e, h) for e, h in enumerate(inputs)]
    return inputs, outputs, outputs[3] + outputs[4]


def compute_bridge_voltages(p: Expr, q: Expr) -> list[Expr]:
    """Return each layer's potential difference, given the inner node potentials `p` and `q`."""
    return [1 - p, 1 - q, p - q, p, q]


def compute_resistance(gram: Expr, z: Sequence[Expr]) -> Expr:
    """Return the resistance of `z` for MᵀM = `gram`. x is a scalar, so ∂z/∂x is a column."""
    return gram / sum(entry.diff(x) ** 2 for entry in z)


def _prove_bridge_currents() -> Step:
    _, outputs, u = build_bridge(activation)
    f = objective(u)
    # A layer's bias is added to its output alone, so ∂f/∂b is ∂f/∂z.
    i1, i2, i3, i4, i5 = (f.diff(bias) * z.diff(x) for bias, z in zip(BIASES, outputs, strict=True))
    conservation_laws = [(i1, i3 + i4), (i2 + i3, i5), (i1 + i2, f.diff(x)), (i4 + i5, f.diff(x))]
    statement = (
        r"I_1 = I_3 + I_4, \qquad I_2 + I_3 = I_5, \qquad "
        r"I_1 + I_2 = I_4 + I_5 = \frac{\partial f}{\partial x}"
    )
    return Step(
        "The currents in a bridge",
        "Five layers $`L_e(h) = w_e h + b_e`$ of width 1 form $`p = g(L_1(x))`$, "
        "$`q = g(L_2(x) + L_3(p))`$ and the output $`u = L_4(p) + L_5(q)`$. No two are in series "
        "or in parallel. sympy differentiates this network with $`g`$ and $`f`$ arbitrary, and "
        "$`v = 1`$.",
        (ElementwiseIdentity(statement, tuple(Identity(*sides) for sides in conservation_laws)),),
        extra_assumptions=(Assumption.CONCRETE_SIZES,),
    )


def _prove_bridge_bound() -> Step:
    inputs, outputs, u = build_bridge(lambda z: z**2)
    resistances = [
        compute_resistance(1 + h**2, [z]).subs(POINT) for h, z in zip(inputs, outputs, strict=True)
    ]
    potentials, optimal_potentials = (
        symbols(r"\varphi_p \varphi_q", real=True),
        (Rational(6, 17), Rational(1, 17)),
    )
    constant = NamedExpr("C", Rational(34, 15))

    def compute_conductance(voltages: Sequence[Expr]) -> Expr:
        return sum(voltage**2 / value for voltage, value in zip(voltages, resistances, strict=True))

    voltages = Matrix(compute_bridge_voltages(*potentials))
    excess = NamedExpr(
        r"\sum_e (V_e - \hat V_e)^2 / R_e",
        compute_conductance(voltages - Matrix(compute_bridge_voltages(*optimal_potentials))),
    )
    delta = Symbol(r"\delta", real=True)
    model = SymbolicModel(delta * u, [x], [*WEIGHTS, *BIASES])
    input_grad_sq, parameter_grad_sq = (
        NamedExpr(
            rf"\lVert \nabla_{name} f \rVert^2", model.compute_mean_gradient_sq(variables, [POINT])
        )
        for name, variables in (("x", model.inputs), (r"\theta", model.parameters))
    )
    return Step(
        "The bound on the bridge",
        f"Take $`g(z) = z^2`$, $`x = {POINT[x]}`$, $`w = "
        f"{tuple(POINT[weight] for weight in WEIGHTS)}`$ and $`b = 0`$. sympy finds $`R = "
        rf"({', '.join(map(str, resistances))})`$. Let $`\hat V`$ be the potential differences at "
        rf"$`\varphi_p = {optimal_potentials[0]}`$ and $`\varphi_q = {optimal_potentials[1]}`$. "
        "The first inequality holds for all potentials and is an equality at these, so $`C`$ is "
        r"the effective resistance. The second holds for every $`\delta = \partial f / \partial "
        "u`$.",
        (
            Inequality(
                "s",
                1 / constant,
                NamedExpr(r"\sum_e V_e^2 / R_e", compute_conductance(voltages)),
                excess,
            ),
            Inequality(
                "s", constant * input_grad_sq, parameter_grad_sq, Rational(26, 15) * delta**2
            ),
        ),
        definitions=(constant, input_grad_sq, parameter_grad_sq),
        extra_assumptions=(Assumption.SINGLE_POINT,),
    )


def build_parallel_model(combine: Callable[[Expr, Expr], Expr]) -> SymbolicModel:
    branches = w1 * x + b1, w2 * x + b2
    constant = combine(*(compute_resistance(1 + x**2, [z]) for z in branches))
    return SymbolicModel(sum(branches), [x], [w1, b1, w2, b2], extra_constant=constant)


def build_shared_layer_model(select_eigenvalue: Callable[[Matrix], Expr]) -> SymbolicModel:
    first = w * x + b
    second, inputs = w * first + b, Matrix([x, first])
    value = select_eigenvalue(inputs * inputs.T + ones(2))
    return SymbolicModel(
        second,
        [x],
        [w, b],
        extra_constant=sum(compute_resistance(value, [z]) for z in (first, second)),
    )


def build_moved_resistor_model(operation: Matrix) -> SymbolicModel:
    """Return x + `operation` @ z, with the diagonal of `operation` used as D."""
    merged = x * ones(2, 1) + operation * Matrix([w1 * x + b1, w2 * x + b2])
    constant = compute_resistance(1 + x**2, diag(*operation.diagonal()).inv() * merged)
    return SymbolicModel(sum(merged), [x], [w1, b1, w2, b2], extra_constant=constant)


CHAPTER = Chapter(
    "Small circuits",
    "One network that needs the general rule, and three simplified rules that give an invalid "
    "$`C`$.",
    (
        _prove_bridge_currents(),
        _prove_bridge_bound(),
        make_counterexample(
            "Adding parallel branches",
            "The two layers are in parallel, but their resistances are added.",
            build_parallel_model(lambda left, right: left + right),
            [{w1: 1, w2: 1, b1: 0, b2: 0, x: 0}],
            (8, 2),
        ),
        make_counterexample(
            "The mean eigenvalue instead of the smallest",
            r"One layer is called twice in series, and $`\lambda`$ is taken as half the trace of "
            "$`G`$, which is invertible here.",
            build_shared_layer_model(lambda gram: gram.trace() / 2),
            [{w: -1, b: 0, x: HALF}],
            (Rational(5, 2), 1),
        ),
        make_counterexample(
            "Moving a layer past an operation that is not elementwise",
            "A layer's two outputs $`z_j = w_j x + b_j`$ are centred, as in LayerNorm, and "
            "$`x`$ is added to each. $`f`$ is the sum of the two, in which the layer cancels. "
            "Its resistor is moved after the addition, with the diagonal of the centring matrix "
            "as $`D`$.",
            build_moved_resistor_model(Matrix([[1, -1], [-1, 1]]) / 2),
            [{w1: 1, w2: 1, b1: 0, b2: 0, x: 1}],
            (1, 0),
        ),
    ),
)
