"""The elementwise activations of `ineq.MLP` as formulas in `Z`, with torch's default arguments."""

from typing import Any

from sympy import Expr, Piecewise, Symbol, erf, exp, log, sin, sqrt, tanh

from ineq.errors import IneqError

Z = Symbol("z", real=True)
# PReLU's slope and SELU's constants stay symbolic.
_ALPHA, _LAMBDA = Symbol(r"\alpha", real=True), Symbol(r"\lambda", real=True)


def _make_rectifier(negative_branch: Any) -> Expr:
    return Piecewise((Z, Z > 0), (negative_branch, True))


FORMULAS: dict[str, Expr] = {
    "relu": _make_rectifier(0),
    "leaky_relu": _make_rectifier(Z / 100),
    "prelu": _make_rectifier(_ALPHA * Z),
    "elu": _make_rectifier(exp(Z) - 1),
    "selu": _LAMBDA * _make_rectifier(_ALPHA * (exp(Z) - 1)),
    "gelu": Z * (1 + erf(Z / sqrt(2))) / 2,
    "silu": Z / (1 + exp(-Z)),
    "mish": Z * tanh(log(1 + exp(Z))),
    "softplus": log(1 + exp(Z)),
    "tanh": tanh(Z),
    "sigmoid": 1 / (1 + exp(-Z)),
    "sin": sin(Z),
    "exp": exp(Z),
    "identity": Z,
}


def parse_activations(activation: Any, hidden_layer_count: int) -> list[tuple[str, Expr]]:
    """Return the name and the formula of each hidden layer's activation."""
    if not isinstance(activation, list | tuple):
        return [_parse_activation(activation, "g")] * hidden_layer_count
    if len(activation) != hidden_layer_count:
        raise IneqError(
            f"activation has {len(activation)} items for {hidden_layer_count} hidden layers. Pass "
            "one for all of them, or one for each. An output activation is part of f."
        )
    return [_parse_activation(item, f"g{t}") for t, item in enumerate(activation, start=1)]


def _parse_activation(activation: Any, default_name: str) -> tuple[str, Expr]:
    if isinstance(activation, Expr) and len(activation.free_symbols) == 1:
        return default_name, activation.xreplace(dict.fromkeys(activation.free_symbols, Z))
    if isinstance(activation, str) and activation.lower() in FORMULAS:
        return activation.lower(), FORMULAS[activation.lower()]
    raise IneqError(
        f"activation {activation!r} is not a known elementwise function. Choose from "
        f"{', '.join(FORMULAS)}. In Python, a sympy expression in one symbol is also valid."
    )
