"""Reference penalties from a loop over samples, and a comparison of values and gradients."""

import torch

from tests import oracle
from tests.oracle import assert_close

PENALTY_KINDS = ["input", "parameter", "batch", "bound"]


def get_trainable_parameters(model):
    return [p for p in model.parameters() if p.requires_grad]


def compute_reference_penalty(model, x, f, kind, constant=None):
    """Compute the penalty from differentiable per-sample Jacobians."""
    theta, input_sq, theta_grads = get_trainable_parameters(model), [], []
    for i in range(oracle.count_samples(x)):
        output, leaves = oracle.run_single_sample(model, x, i)
        value = oracle.flatten_output(output) if f is None else f(output)
        blocks = oracle.compute_jacobian(value, [*leaves, *theta], create_graph=True)
        input_sq.append(sum(block.square().sum() for block in blocks[: len(leaves)]))
        theta_grads.append(torch.cat(blocks[len(leaves) :], 1))
    if kind == "parameter":
        return torch.stack(theta_grads).square().sum((1, 2)).mean()
    if kind == "batch":
        return torch.stack(theta_grads).mean(0).square().sum()
    return (torch.stack(input_sq) * (constant if kind == "bound" else 1)).mean()


def assert_value_and_gradients_close(actual, expected, leaves, rtol=1e-8):
    assert_close(actual.detach(), expected.detach(), rtol)
    actual_gradients = torch.autograd.grad(actual, leaves, materialize_grads=True)
    expected = expected + 0 * sum(leaf.sum() for leaf in leaves)
    expected_gradients = torch.autograd.grad(expected, leaves)
    scale = max(g.abs().max().item() for g in expected_gradients)
    for actual_gradient, expected_gradient in zip(
        actual_gradients, expected_gradients, strict=True
    ):
        assert_close(actual_gradient, expected_gradient, rtol, atol=rtol * scale + 1e-20)
