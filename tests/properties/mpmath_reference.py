"""Both sides for a plain chain in 50-digit arithmetic, with finite differences for derivatives."""

import mpmath
import torch
from torch import nn

from ineq.mlp import Sine

mp = mpmath.mp.clone()
mp.dps = 50

_SELU = mp.mpf("1.0507009873554804934193349852946"), mp.mpf("1.6732632423543772848170429916717")
_ACTIVATIONS = {
    nn.Identity: lambda z, _: z,
    nn.ReLU: lambda z, _: max(z, mp.zero),
    nn.LeakyReLU: lambda z, module: z if z > 0 else module.negative_slope * z,
    nn.PReLU: lambda z, module: z if z > 0 else module.weight.item() * z,
    nn.ELU: lambda z, _: z if z > 0 else mp.expm1(z),
    nn.SELU: lambda z, _: _SELU[0] * (z if z > 0 else _SELU[1] * mp.expm1(z)),
    nn.GELU: lambda z, _: z * mp.ncdf(z),
    nn.SiLU: lambda z, _: z / (1 + mp.exp(-z)),
    nn.Mish: lambda z, _: z * mp.tanh(mp.log1p(mp.exp(z))),
    nn.Softplus: lambda z, module: z if z > module.threshold else mp.log1p(mp.exp(z)),
    nn.Tanh: lambda z, _: mp.tanh(z),
    nn.Sigmoid: lambda z, _: 1 / (1 + mp.exp(-z)),
    Sine: lambda z, _: mp.sin(z),
}
_FUNCTIONS = {
    "linear": lambda u, v, _: mp.fdot(u, v),
    "component": lambda u, _, k: u[k],
    "squared_error": lambda u, v, _: sum((a - b) ** 2 for a, b in zip(u, v, strict=True)) / 2,
    "cross_entropy": lambda u, _, k: (
        mp.log(1 + sum(mp.exp(mp.asinh(a)) for a in u)) - mp.asinh(u[k])
    ),
    "sine": lambda u, v, _: sum(mp.sin(a + b) for a, b in zip(u, v, strict=True)),
}


def compute_fields(case, constant):
    samples = [_compute_sample_fields(case.model, x, case.f, constant) for x in case.x]
    return {
        name: torch.tensor([float(sample[name]) for sample in samples], dtype=torch.float64)
        for name in samples[0]
    }


def _compute_sample_fields(model, x, f, constant):
    u, A, parameter_jacobians, layers = _run_forward(model, x)
    K = sum((B * B.T for B in parameter_jacobians), mp.zeros(len(u)))
    G = A * A.T
    directions = mp.eye(len(u)) if f is None else _compute_gradient(f, u)
    input_grad_sq, rhs = (_compute_trace(directions.T * gram * directions) for gram in (G, K))
    if constant == "optimal":
        C = _compute_inverse_square(_compute_spectral_norm(mp.inverse(mp.cholesky(K)) * A))
    else:
        C = 0
        for W, J, h, has_bias in layers:
            gain = (
                _compute_spectral_norm(W * J)
                if constant == "layerwise"
                else _compute_spectral_norm(W) * _compute_spectral_norm(J)
            )
            C += (has_bias + mp.norm(h) ** 2) * _compute_inverse_square(gain)
    return {"lhs": C * input_grad_sq, "rhs": rhs, "constant": C, "input_grad_sq": input_grad_sq}


def _run_forward(model, x):
    """Return the output, its Jacobians for x and each parameter, and (W, J, h, has_bias) tuples."""
    h, J, parameter_jacobians, layers = mp.matrix(x.tolist()), mp.eye(len(x)), [], []
    for module in model:
        if isinstance(module, nn.Linear):
            local_jacobian, has_bias = mp.matrix(module.weight.tolist()), module.bias is not None
            layers.append((local_jacobian, J, h, has_bias))
            # ∂z/∂(a column of W) is that entry of h times I, and ∂z/∂b is I.
            new_blocks = [entry * mp.eye(local_jacobian.rows) for entry in [*h, *[1] * has_bias]]
            h = local_jacobian * h + (mp.matrix(module.bias.tolist()) if has_bias else 0)
        else:
            new_blocks = (
                [h.apply(lambda z: min(z, mp.zero))] if isinstance(module, nn.PReLU) else []
            )
            h, local_jacobian = _apply_activation(module, h)
        J, parameter_jacobians = (
            local_jacobian * J,
            [local_jacobian * B for B in parameter_jacobians] + new_blocks,
        )
    return h, J, parameter_jacobians, layers


def _apply_activation(module, z):
    errors = getattr(module, "slope_error", torch.zeros(len(z))).tolist()  # Set by `perturb_case`.

    def g(value):
        return _ACTIVATIONS[type(module)](value, module)

    slopes = [_compute_derivative(g, a) + error for a, error in zip(z, errors, strict=True)]
    shift = mp.diag(errors) * z if isinstance(module, nn.GELU) else 0
    return z.apply(g) + shift, mp.diag(slopes)


def _compute_derivative(g, z):
    """Return the left derivative, as torch does at a kink. 250 digits resolve exp(-160)."""
    with mp.workdps(250):
        step = mp.mpf("1e-100")
        return (g(z) - g(z - step)) / step


def _compute_gradient(f, u):
    v = f.vector(len(u)).tolist()

    def restrict_to_coordinate(i):
        return lambda a: _FUNCTIONS[f.kind]([*u[:i], a, *u[i + 1 :]], v, v.index(max(v)))

    u = list(u)
    return f.scale * mp.matrix(
        [_compute_derivative(restrict_to_coordinate(i), a) for i, a in enumerate(u)]
    )


def _compute_spectral_norm(matrix):
    frobenius_norm = mp.mnorm(matrix, "f")
    return frobenius_norm and frobenius_norm * max(
        mp.svd_r(matrix / frobenius_norm, compute_uv=False)
    )


def _compute_inverse_square(gain):
    return gain and 1 / gain**2


def _compute_trace(matrix):
    return sum(matrix[i, i] for i in range(matrix.rows))
