"""Baseline implementations of the bound for an `nn.Sequential`, with `torch.func` or SciPy."""

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, vmap


def compute_gradient_norms_sq(model, x, y, f):
    theta = {name: p.detach() for name, p in model.named_parameters()}

    def compute_sample_loss(theta, x, y):
        return f(functional_call(model, theta, (x[None],)), y[None])

    grad_fn = grad(compute_sample_loss, argnums=(0, 1))
    theta_grads, x_grads = vmap(grad_fn, (None, 0, 0))(theta, x, y)
    return x_grads.square().sum(1), sum(g.flatten(1).square().sum(1) for g in theta_grads.values())


def collect_layer_inputs(model, x, use_outputs=False):
    """Return the input of each top-level Linear but the first, or its output if `use_outputs`."""
    tensors = []
    for layer in model:
        h, x = x, layer(x)
        if isinstance(layer, nn.Linear):
            tensors.append(x if use_outputs else h)
    return tensors[1:]


def get_linear_layers(model):
    return [layer for layer in model if isinstance(layer, nn.Linear)]


def compute_weight_norms(model):
    return [
        torch.linalg.matrix_norm(layer.weight.detach(), ord=2) for layer in get_linear_layers(model)
    ]


@torch.no_grad()
def compute_constant(model, x, jacobian_fn=None, W_norms=None, layerwise=False):
    """Return C per sample. `jacobian_fn` defaults to `jacfwd` or `jacrev`, by the widths."""
    W_norms = compute_weight_norms(model) if W_norms is None else W_norms
    if jacobian_fn is None:
        hidden_width = sum(layer.in_features for layer in get_linear_layers(model)[1:])
        jacobian_fn = jacfwd if x.shape[1] < hidden_width else jacrev
    jacobians = vmap(jacobian_fn(lambda x: collect_layer_inputs(model, x, layerwise)))(x)
    J_norms = [torch.linalg.matrix_norm(J, ord=2) for J in jacobians]
    if layerwise:
        W_norms = [W_norms[0]] + [1] * len(J_norms)
    return _sum_layer_terms(model, x, W_norms, J_norms)


@torch.no_grad()
def compute_bound_sides(model, x, y, f, *args, **kwargs):
    """Return the left and the right side of the bound for each sample."""
    input_grad_sq, rhs = compute_gradient_norms_sq(model, x, y, f)
    return compute_constant(model, x, *args, **kwargs) * input_grad_sq, rhs


@torch.no_grad()
def compute_bound_sides_with_svds(model, x, y, f, W_norms):
    """Return both sides for alternating Linear layers and elementwise activations, in NumPy."""
    from scipy.sparse.linalg import LinearOperator, svds

    matrices, derivatives, h = [], [], x
    for layer, activation in zip(model[:-1:2], model[1::2], strict=True):
        h, vjp_fn = torch.func.vjp(activation, layer(h))
        matrices.append(layer.weight.detach().numpy())
        derivatives.append(vjp_fn(torch.ones_like(h))[0].numpy())

    def compute_jacobian_norm(depth, i):
        def matvec(v):
            for W, derivative in zip(matrices[:depth], derivatives, strict=False):
                v = derivative[i] * (W @ v.ravel())
            return v

        def rmatvec(v):
            for t in reversed(range(depth)):
                v = (derivatives[t][i] * v.ravel()) @ matrices[t]
            return v

        shape = (len(matrices[depth - 1]), x.shape[1])
        J = LinearOperator(shape, matvec, rmatvec, dtype=matrices[0].dtype)
        # svds squares its tolerance, so this requests the same residual as ineq, 1e-5.
        return svds(J, k=1, tol=1e-5**0.5, return_singular_vectors=False, rng=0)[0]

    depths = range(1, len(matrices) + 1)
    J_norms = torch.tensor(
        np.array([[compute_jacobian_norm(t, i) for i in range(len(x))] for t in depths])
    )
    input_grad_sq, rhs = compute_gradient_norms_sq(model, x, y, f)
    return _sum_layer_terms(model, x, W_norms, J_norms) * input_grad_sq, rhs


def _sum_layer_terms(model, x, W_norms, J_norms):
    factors = zip([x, *collect_layer_inputs(model, x)], W_norms, [1, *J_norms], strict=True)
    return sum((1 + h.square().sum(1)) / (W * J) ** 2 for h, W, J in factors)


@torch.no_grad()
def compute_optimal_constant(model, x):
    theta = {name: p.detach() for name, p in model.named_parameters()}

    def compute_output(theta, x):
        return functional_call(model, theta, (x,))

    parameter_jacobians, A = vmap(jacrev(compute_output, argnums=(0, 1)), (None, 0))(theta, x)
    K = sum(B.flatten(2) @ B.flatten(2).mT for B in parameter_jacobians.values())
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(K), A, upper=False)
    return 1 / torch.linalg.eigvalsh(whitened @ whitened.mT)[:, -1]
