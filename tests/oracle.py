"""Expected values from autograd, one sample at a time. Independent of ineq."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

_recorded_calls = None


def record_call(h, weight):
    """Record an affine call that does not go through `nn.Linear`."""
    if _recorded_calls is not None:
        _recorded_calls.append((h, weight.detach()))
    return h, weight


@contextmanager
def capture_affine_calls(model):
    global _recorded_calls
    _recorded_calls = calls = []
    hooks = [
        module.register_forward_hook(lambda m, inputs, _: record_call(inputs[0], m.weight) and None)
        for module in model.modules()
        if isinstance(module, nn.Linear)
    ]
    try:
        yield calls
    finally:
        _recorded_calls = None
        for hook in hooks:
            hook.remove()


def compute_jacobian(values, inputs, create_graph=False):
    """Return one `[values.numel(), input.numel()]` block for each of `inputs`."""
    rows = [
        torch.autograd.grad(
            value, inputs, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        for value in values.flatten()
    ]
    return [torch.stack([g.flatten() for g in column]) for column in zip(*rows, strict=True)]


def flatten_output(output):
    return torch.cat([t.flatten() for t in tree_leaves(output) if isinstance(t, torch.Tensor)])


def run_single_sample(model, x, i):
    """Return the model's output on sample `i`, and the leaf tensors of its x."""
    sample_inputs = [t[i : i + 1].detach().clone() for t in (x if isinstance(x, tuple) else (x,))]
    leaves = [t.requires_grad_() for t in sample_inputs if t.is_floating_point()]
    # These kernels have no second derivative.
    with (
        sdpa_kernel(SDPBackend.MATH),
        patch("torch.cdist", compute_distances),
        patch.object(nn.functional, "hardsigmoid", compute_hardsigmoid),
    ):
        return model(*(t.clone() for t in sample_inputs)), leaves


def compute_distances(a, b):
    return (a[:, None] - b).square().sum(-1).sqrt()


def compute_hardsigmoid(z, inplace):
    return (z / 6 + 0.5).clamp(0, 1)


def count_samples(x):
    return len(x[0] if isinstance(x, tuple) else x)


def compute_per_sample(model, x, y=None, f=None, layers=False):
    """Return per-sample squared gradient norms and, if `layers`, the norms of each affine call."""
    frozen_parameters = [p.requires_grad_() for p in model.parameters() if not p.requires_grad]
    names, theta = zip(*model.named_parameters(), strict=True)
    input_sq, parameter_sq, norms = [], [], []
    for i in range(count_samples(x)):
        with capture_affine_calls(model) as calls:
            output, leaves = run_single_sample(model, x, i)
        value = (
            flatten_output(output)
            if f is None
            else f(output)
            if y is None
            else f(output, y[i : i + 1])
        )
        norms_sq = [b.double().square().sum() for b in compute_jacobian(value, [*leaves, *theta])]
        input_sq.append(sum(norms_sq[: len(leaves)], torch.zeros(())))
        parameter_sq.append(torch.stack(norms_sq[len(leaves) :]))
        norms.append(
            [_compute_layer_norms(h, weight, leaves) for h, weight in list(calls) if layers]
        )
    for parameter in frozen_parameters:
        parameter.requires_grad_(False)
    by_parameter = torch.stack(parameter_sq, 1)
    fields = ("weight_norm", "input_norm", "jacobian_norm", "product_norm")
    return SimpleNamespace(
        input_grad_sq=torch.stack(input_sq),
        rhs=by_parameter.sum(0),
        by_parameter=dict(zip(names, by_parameter, strict=True)),
        layers=[
            SimpleNamespace(**dict(zip(fields, torch.stack(call, 1), strict=True)))
            for call in zip(*norms, strict=True)
        ],
    )


def _compute_layer_norms(h, weight, leaves):
    if not h.requires_grad or h.numel() != weight.shape[1]:
        return torch.full((4,), torch.nan, dtype=torch.float64)
    J, W = torch.cat(compute_jacobian(h, leaves), 1).double(), weight.double()
    spectral_norms = [torch.linalg.matrix_norm(matrix, ord=2) for matrix in (W, J, W @ J)]
    return torch.stack([spectral_norms[0], h.detach().double().norm(), *spectral_norms[1:]])


def compute_output_jacobians(model, x, i, select_output=flatten_output):
    """Return ∂u/∂x and ∂u/∂θ of sample `i`."""
    output, leaves = run_single_sample(model, x, i)
    blocks = compute_jacobian(
        select_output(output), [*leaves, *(p for p in model.parameters() if p.requires_grad)]
    )
    return torch.cat(blocks[: len(leaves)], 1), torch.cat(blocks[len(leaves) :], 1)


def assert_close(actual, expected, rtol=1e-9, atol=1e-24):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    actual = torch.as_tensor(actual, dtype=torch.float64)
    torch.testing.assert_close(actual, expected.expand_as(actual), rtol=rtol, atol=atol)
