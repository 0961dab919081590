"""The steps that derive the bound, entry by entry, for an MLP of concrete widths.

The first steps check each formula against `differentiate_mlp`. The later ones replace entries and
norms by free symbols, which proves a more general claim and avoids squaring the whole network.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

from sympy import Add, Expr, Matrix, Symbol, diag

from .activations import Z
from .assumptions import Assumption
from .claims import Identity, Inequality, Slack, Step
from .expressions import NamedExpr
from .mlp import Layer, activation, differentiate_mlp

_INPUT_GRAD_NORM = Symbol(r"\lVert \nabla_x f \rVert", nonnegative=True)


def derive_steps(
    widths: Sequence[int], activations: Sequence[tuple[str, Expr]], has_bias: bool
) -> tuple[Step, ...]:
    """`activations` has the name and the formula of each hidden layer's activation."""
    symbolic_layers = differentiate_mlp(widths, has_bias)
    layers = [_name_layer(t, layer) for t, layer in enumerate(symbolic_layers, start=1)]
    labels = [r"\mathrm{{{}}}".format(name.replace("_", r"\_")) for name, _ in activations]
    definitions = {}
    for label, (name, formula) in zip(labels, activations, strict=True):
        if str(formula) != f"{name}(z)":
            definitions[f"{label}(z)"] = formula
        definitions[f"{label}'(z)"] = formula.diff(Z)
    forward, backward, jacobians = list[Identity](), list[Identity](), list[Identity]()
    for index, layer in enumerate(layers):
        forward += _equate_entries(layer.z, layer.weight * layer.h + layer.bias)
        backward[:0] = _equate_entries(layer.h_grad, layer.weight.T * layer.delta)
        if index < len(labels):
            next_layer, g = layers[index + 1], activation(Z, index)
            forward += _equate_entries(next_layer.h, _apply_function(labels[index], g, layer.z))
            slopes = diag(*_apply_function(f"{labels[index]}'", g.diff(Z), layer.z))
            backward[:0] = _equate_entries(layer.delta, slopes * next_layer.h_grad)
            jacobians += _equate_entries(
                next_layer.jacobian, slopes * (layer.weight * layer.jacobian)
            )
    parameter_gradients = [_derive_parameter_gradients(layer) for layer in layers]
    input_gradients = (
        _equate_entries(layer.input_grad, layer.jacobian.T * layer.h_grad) for layer in layers
    )
    numbers = range(1, len(layers) + 1)
    norms, bounds = zip(
        *map(_derive_layer_bound, numbers, layers, parameter_gradients), strict=True
    )
    steps = (
        Step(
            "The network",
            "Every entry is a real symbol, and $`f`$ is any differentiable function of "
            f"$`z^{{({len(layers)})}}`$, so it includes the loss and any output activation. Each "
            "activation must be differentiable at the sample.",
            tuple(forward),
            definitions=tuple(starmap(NamedExpr, definitions.items())),
        ),
        Step(
            "Backpropagation",
            r"$`\delta`$ is the gradient of $`f`$ at a layer's output $`z`$, and $`v`$ at its "
            "input. Here and in the following gradients, sympy computes each left side by "
            "differentiating the network.",
            tuple(backward),
        ),
        Step(
            "Parameter gradients",
            "Each weight gradient has rank one.",
            _concatenate(parameter_gradients),
        ),
        Step(
            "The input gradient through each layer",
            "$`J`$ is the Jacobian of a layer's input with respect to $`x`$, so $`J^{(1)}`$ is the "
            r"identity. In every layer, $`\nabla_x f = J^\top v`$.",
            (*jacobians, *_concatenate(input_gradients)),
        ),
        Step(
            "Parameter gradient norms",
            r"Square and add the gradients of each layer's parameters $`\theta`$.",
            norms,
            definitions=_concatenate(sorted(n.rhs.atoms(NamedExpr), key=str) for n in norms),
        ),
        Step(
            "One bound for each layer",
            r"Since $`v = W^\top \delta`$ and $`\nabla_x f = J^\top v`$, the slacks $`s_W`$ and "
            "$`s_J`$ are nonnegative by the definition of the spectral norm. So is $`s`$, the "
            "right side minus the left. If a divisor is 0, then the input gradient is 0, and the "
            "layer's term is defined as 0.",
            bounds,
            definitions=_concatenate(
                sorted(bound.certificate.atoms(Slack), key=str, reverse=True) for bound in bounds
            ),
        ),
    )
    return *steps, _sum_layer_bounds(bounds)


def _concatenate[T](groups: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(item for group in groups for item in group)


def _equate_entries(left: Matrix, right: Matrix) -> Iterator[Identity]:
    return (Identity(*sides) for sides in zip(left, right, strict=True))


def _apply_function(label: str, formula: Expr, z: Matrix) -> Matrix:
    return z.applyfunc(lambda e: NamedExpr(f"{label}({e.name})", formula.xreplace({Z: e.value})))


def _name_entries(template: str, values: Matrix, is_vector: bool = True) -> Matrix:
    """Label each of `values` with `template`, in which # stands for the entry's subscript."""

    def name_entry(row: int, column: int) -> NamedExpr:
        indices = f"{row + 1}" if is_vector else f"{row + 1},{column + 1}"
        return NamedExpr(template.replace("#", f"_{{{indices}}}"), values[row, column])

    return Matrix(*values.shape, name_entry)


def _name_layer(t: int, layer: Layer) -> Layer:
    """Return layer number `t` with entries that print as symbols, and keep their values."""
    w, b, h, z, jacobian, delta, v = (
        f"{letter}^{{({t})}}#" for letter in [*"wbhzJ", r"\delta", "v"]
    )
    df_dw, df_db, df_dx = (rf"\frac{{\partial f}}{{\partial {name}}}" for name in (w, b, "x#"))
    return Layer(
        weight=_name_entries(w, layer.weight, is_vector=False),
        bias=_name_entries(b, layer.bias) if layer.bias_grad else layer.bias,
        h=_name_entries(h if t > 1 else "x#", layer.h),
        z=_name_entries(z, layer.z),
        jacobian=_name_entries(jacobian, layer.jacobian, False) if t > 1 else layer.jacobian,
        delta=_name_entries(delta, layer.delta),
        h_grad=_name_entries(v, layer.h_grad),
        weight_grad=_name_entries(df_dw, layer.weight_grad, is_vector=False),
        bias_grad=_name_entries(df_db, layer.bias_grad),
        input_grad=_name_entries(df_dx, layer.input_grad),
    )


def _derive_parameter_gradients(layer: Layer) -> list[Identity]:
    bias_gradients = _equate_entries(layer.bias_grad, layer.delta) if layer.bias_grad else ()
    return [*_equate_entries(layer.weight_grad, layer.delta * layer.h.T), *bias_gradients]


def _derive_layer_bound(
    t: int, layer: Layer, gradients: list[Identity]
) -> tuple[Identity, Inequality]:
    """Return the factorisation of layer `t`'s squared gradient norm, and the bound on it."""
    suffix, bias_factor = f"^{{({t})}}", 1 if layer.bias_grad else 0
    h_norm, delta_norm, v_norm, w_norm, j_norm = (
        Symbol(label, nonnegative=True)
        for label in (
            rf"\lVert {f'h{suffix}' if t > 1 else 'x'} \rVert",
            rf"\lVert \delta{suffix} \rVert",
            rf"\lVert v{suffix} \rVert",
            rf"\lVert W{suffix} \rVert_2",
            rf"\lVert J{suffix} \rVert_2",
        )
    )
    free_entries = {entry: Symbol(entry.name, real=True) for entry in [*layer.h, *layer.delta]}

    def sum_squares(label: str, entries: Iterable[Expr]) -> NamedExpr:
        return NamedExpr(f"{label}^{{2}}", Add(*(e.xreplace(free_entries) ** 2 for e in entries)))

    gradient_sq = sum_squares(
        rf"\lVert \nabla_{{\theta{suffix}}} f \rVert", (gradient.rhs for gradient in gradients)
    )
    h_sq, delta_sq = sum_squares(h_norm.name, layer.h), sum_squares(delta_norm.name, layer.delta)
    factorization = Identity(gradient_sq, (bias_factor + h_sq) * delta_sq)

    s_w, s_j = (
        Slack(f"s_{name}{suffix}", slack, Assumption.SPECTRAL_NORM)
        for name, slack in (
            ("W", w_norm**2 * delta_norm**2 - v_norm**2),
            ("J", j_norm**2 * v_norm**2 - _INPUT_GRAD_NORM**2),
        )
    )
    rhs = factorization.rhs.xreplace({h_sq: h_norm**2, delta_sq: delta_norm**2})
    term = (bias_factor + h_norm**2) / (w_norm**2 * j_norm**2)
    bound = Inequality(
        f"s{suffix}",
        term * _INPUT_GRAD_NORM**2,
        NamedExpr(gradient_sq.name, rhs),
        term * (j_norm**2 * s_w + s_j),
    )
    return factorization, bound


def _sum_layer_bounds(bounds: Sequence[Inequality]) -> Step:
    constant = NamedExpr("C", Add(*(bound.lhs / _INPUT_GRAD_NORM**2 for bound in bounds)))
    gradient_sq = NamedExpr(
        r"\lVert \nabla_\theta f \rVert^{2}",
        Add(*(bound.rhs for bound in bounds)),
        Assumption.DISTINCT_PARAMETERS,
    )
    slack = Add(*(bound.slack for bound in bounds))
    return Step(
        "The bound",
        "Add the bounds of all layers. Any other parameter only increases the right side.",
        (Inequality("s", constant * _INPUT_GRAD_NORM**2, gradient_sq, slack),),
        definitions=(constant, gradient_sq),
    )
