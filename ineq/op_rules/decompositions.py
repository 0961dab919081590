"""`OpRule.decompose`: plain forms of nodes whose second derivative is missing, wrong or NaN."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ineq.autograd_nodes import Node, get_saved, to_signed
from ineq.op_rules.rule import Decomposition


def read_dims(node: Node, name: str = "dim") -> dict[str, Any]:
    """An empty tuple means all dimensions."""
    saved = get_saved(node, name)
    dims = (saved,) if isinstance(saved, int) else saved or ()
    return {"dims": tuple(map(to_signed, dims))}


def get_loss_reduction(node: Node) -> str | None:
    return (None, "mean", "sum")[get_saved(node, "reduction")]


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The second derivative of torch's fused kernel treats ‖v‖ as a constant."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def compute_root(power: Tensor, order: float = 2) -> Tensor:
    """A root whose derivatives are all 0 at 0."""
    is_zero = power == 0
    return power.masked_fill(is_zero, 1).pow(1 / order).masked_fill(is_zero, 0)


def _compute_norm(x: Tensor, order: float | None, dims: Any) -> Tensor:
    is_zero = ~x.any(dims, keepdim=True)
    order = 2 if order is None else order
    norm = torch.linalg.vector_norm(x.masked_fill(is_zero, 1), order, dims, keepdim=True)
    return norm.masked_fill(is_zero, 0)


def decompose_norm(order_name: str, node: Node) -> Decomposition:
    order, dims = get_saved(node, order_name), read_dims(node)["dims"] or None
    return [get_saved(node, "self")], lambda x: _compute_norm(x, order, dims)


def decompose_dist(node: Node) -> Decomposition:
    a, b, order = (get_saved(node, name) for name in ("self", "other", "p"))
    return [a, b], lambda a, b: _compute_norm(a - b, order, None)


def decompose_euclidean_dist(node: Node) -> Decomposition:
    def compute(a: Tensor, b: Tensor) -> Tensor:
        squares = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
        return compute_root(squares.relu() * (get_saved(node, "result") != 0))

    return [get_saved(node, "x1"), get_saved(node, "x2")], compute


def decompose_std(node: Node) -> Decomposition:
    dims, correction = read_dims(node)["dims"] or None, get_saved(node, "correction")
    return [get_saved(node, "self")], lambda x: compute_root(x.var(dims, correction=correction))


def decompose_mish(node: Node) -> Decomposition:
    """torch's second derivative overflows to NaN for large inputs."""
    return [get_saved(node, "self")], lambda x: x * F.softplus(x, threshold=40).tanh()


def decompose_multi_margin_loss(node: Node) -> Decomposition:
    target, weight = get_saved(node, "target"), get_saved(node, "weight")
    power, margin = get_saved(node, "p"), get_saved(node, "margin")

    def compute(x: Tensor) -> Tensor:
        scores, labels = x.reshape(-1, x.shape[-1]), target.reshape(-1, 1)
        hinges = (margin - scores.gather(1, labels) + scores).relu().scatter(1, labels, 0)
        losses = hinges.pow(power).mean(1) * (1 if weight is None else weight[labels[:, 0]])
        reduction = get_loss_reduction(node)
        return getattr(losses, reduction)() if reduction else losses

    return [get_saved(node, "self")], compute


def decompose_weight_norm(node: Node) -> Decomposition:
    operands = [get_saved(node, "v"), get_saved(node, "g")]
    return operands, partial(weight_norm, dim=get_saved(node, "dim"))
