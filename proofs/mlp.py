"""Differentiate an MLP of concrete widths end to end, for arbitrary activations and any f."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sympy import Expr, Function, Matrix, Symbol, zeros


# sympy's undefined functions differentiate to `Subs` objects, which are slow to compare. The
# derivatives of these two classes are new undefined functions instead.
class activation(Function):
    def fdiff(self, argindex: int = 1) -> Expr:
        return Function("activation_derivative")(*self.args)


class objective(Function):
    def fdiff(self, argindex: int = 1) -> Expr:
        return Function("objective_derivative")(argindex - 1, *self.args)


@dataclass(frozen=True)
class Layer:
    """A layer's parameters and input, and derivatives of the whole network. Vectors are columns."""

    weight: Matrix
    bias: Matrix
    h: Matrix
    z: Matrix
    jacobian: Matrix
    delta: Matrix
    h_grad: Matrix
    weight_grad: Matrix
    bias_grad: Matrix  # Empty if the layer has no bias.
    input_grad: Matrix


def _make_symbol_matrix(name: str, row_count: int, column_count: int = 1) -> Matrix:
    return Matrix(row_count, column_count, lambda r, c: Symbol(f"{name}_{r}_{c}", real=True))


def _compute_gradient(f: Expr, variables: Matrix) -> Matrix:
    return variables.applyfunc(f.diff)


def _apply_activation(z: Matrix, layer_index: int) -> Matrix:
    """The second argument makes each layer's activation a different function."""
    return z.applyfunc(lambda entry: activation(entry, layer_index))


def differentiate_mlp(widths: Sequence[int], has_bias: bool = True) -> list[Layer]:
    """Return the layers of an MLP with `widths`, with every derivative computed by sympy."""
    parameters = [
        (
            _make_symbol_matrix(f"w{t}", row_count, column_count),
            _make_symbol_matrix(f"b{t}", row_count) if has_bias else zeros(row_count, 1),
        )
        for t, (column_count, row_count) in enumerate(pairwise(widths))
    ]

    def compute_objective(z: Matrix, layer_index: int) -> Expr:
        """Return f as a function of the output `z` of that layer."""
        for t, (weight, bias) in enumerate(parameters[layer_index + 1 :], start=layer_index):
            z = weight * _apply_activation(z, t) + bias
        return objective(*z)

    h = x = _make_symbol_matrix("x", widths[0])
    f = compute_objective(parameters[0][0] * x + parameters[0][1], 0)
    input_grad, layers = _compute_gradient(f, x), []
    for t, (weight, bias) in enumerate(parameters):
        z = weight * h + bias
        z_symbols, h_symbols = _make_symbol_matrix("z", z.rows), _make_symbol_matrix("h", h.rows)
        values = dict(zip([*z_symbols, *h_symbols], [*z, *h], strict=True))
        delta = _compute_gradient(compute_objective(z_symbols, t), z_symbols)
        h_grad = _compute_gradient(compute_objective(weight * h_symbols + bias, t), h_symbols)
        gradients = (
            delta.xreplace(values),
            h_grad.xreplace(values),
            _compute_gradient(f, weight),
            _compute_gradient(f, bias) if has_bias else Matrix(),
        )
        layers.append(Layer(weight, bias, h, z, h.jacobian(x), *gradients, input_grad))
        h = _apply_activation(z, t)
    return layers
