"""What the rules for fused LayerNorm, GroupNorm and BatchNorm share."""

import math
from typing import Any

import torch
from torch import Tensor

from ineq.autograd_nodes import Node, get_saved, to_operator_name
from ineq.graph import Op
from ineq.linalg.operators import ProjectionOperator
from ineq.op_rules import jacobians
from ineq.op_rules.cancellation import compute_mean_square
from ineq.op_rules.rule import BatchInputs, Decomposition


def get_batch_norm_eps(node: Node) -> float:
    return get_saved(node, "eps" if to_operator_name(node) == "NativeBatchNorm" else "epsilon")


def read_layer_norm_attributes(node: Node) -> dict[str, Any]:
    return {"dims": tuple(range(-len(get_saved(node, "normalized_shape")), 0))}


def compute_normalized_input(node: Node, op: Op) -> Tensor:
    """The output before its scale and shift."""
    x = get_saved(node, "input")
    if "training" in op.attributes:  # A BatchNorm, which has a closed form only in eval mode.
        inverse_std = (get_saved(node, "running_var") + get_batch_norm_eps(node)).rsqrt()
        return ((x.movedim(1, -1) - get_saved(node, "running_mean")) * inverse_std).movedim(-1, 1)
    mean, inverse_std = (get_saved(node, name).view(-1, 1) for name in ("result1", "result2"))
    rows = x.to(mean.dtype).reshape(len(mean), -1)
    return _Normalize.apply(rows, mean, inverse_std).view(x.shape)


class _Normalize(torch.autograd.Function):
    """The node saves no eps to normalize again with, but its statistics suffice."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
        ctx.save_for_backward(rows, mean, inverse_std)
        return (rows - mean).mul_(inverse_std)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        rows, mean, inverse_std = ctx.saved_tensors
        gradients = torch.ops.aten.native_layer_norm_backward(
            delta, rows, rows.shape[1:], mean, inverse_std, None, None, [True, False, False]
        )
        return gradients[0], None, None


def build_layer_norm_jacobian(
    node: Node, op: Op, inputs: BatchInputs, batch_size: int, dtype: torch.dtype, _: Any
) -> jacobians.Factors:
    """diag(γ/σ) (I - 11ᵀ/d - x̂x̂ᵀ/d)."""
    if list(inputs) != [0]:
        return None
    x_hat, inverse_std = compute_normalized_input(node, op), get_saved(node, "result2")
    width = x_hat.numel() // inverse_std.numel()
    blocks = x_hat.reshape(batch_size, -1, width).to(dtype)
    directions = torch.stack([torch.ones_like(blocks), blocks], 2).div_(math.sqrt(width))
    gain = apply_affine(inverse_std, get_saved(node, "weight"), None).expand_as(x_hat)
    return [[ProjectionOperator(directions), jacobians.build_diagonal(gain, batch_size, dtype)]]


def compute_gain_sq(node: Node, _: BatchInputs, batch_size: int, __: Any) -> Tensor | float:
    weight, gain_sq = get_saved(node, "weight"), compute_mean_square(node, "result2", batch_size)
    return gain_sq if weight is None else gain_sq * weight.square().mean()


def apply_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def decompose_normalization(node: Node) -> Decomposition | None:
    """torch's third derivative treats the saved mean and variance as constants."""
    is_batch_norm = to_operator_name(node).endswith("BatchNorm")
    if is_batch_norm and not get_saved(node, "training"):
        return None
    input = get_saved(node, "input")
    dims = (0, *range(2, input.ndim)) if is_batch_norm else read_layer_norm_attributes(node)["dims"]

    def compute(x: Tensor, weight: Tensor | None) -> Tensor:
        saved = get_saved(node, "result2").detach()
        x = x.to(torch.promote_types(x.dtype, saved.dtype))
        variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        saved = saved.view_as(variance)  # 1 / √(variance + eps)
        inverse_std = saved * (1 + saved.square() * (variance - variance.detach())).rsqrt()
        weight = weight.view_as(variance) if is_batch_norm and weight is not None else weight
        return apply_affine((x - mean) * inverse_std, weight, None)

    return [input, get_saved(node, "weight")], compute
