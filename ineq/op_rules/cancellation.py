"""`OpRule.cancellation`: the gain that an operator's backward has when nothing cancels."""

from typing import Any

import torch
from torch import Tensor

from ineq.autograd_nodes import Node, get_saved
from ineq.graph import Value
from ineq.op_rules.rule import BatchInputs, Cancellation, CancellationRule, MatmulSlots


def compute_mean_square(node: Node, name: str, batch_size: int) -> Tensor | float:
    """Of the saved tensor `name`, for each sample."""
    tensor = get_saved(node, name)
    return 1 if tensor.numel() % batch_size else tensor.reshape(batch_size, -1).square().mean(1)


def _compute_sigmoid_gain_sq(node: Node, _: Any, batch_size: int, dtype: torch.dtype) -> Any:
    """In float64 a tiny probability has an exact slope."""
    return compute_mean_square(node, "result", batch_size) if dtype == torch.float64 else 1 / 16


def _compute_softmax_gain_sq(node: Node, _: Any, batch_size: int, dtype: torch.dtype) -> Any:
    if dtype != torch.float64 or (p := get_saved(node, "result")).numel() % batch_size:
        return 1
    return p.masked_fill(p > 0.5, 0).reshape(batch_size, -1).square().mean(1)


def _is_skip_connection(inputs: BatchInputs, dominator: Value, _: int) -> bool:
    return len(inputs) == 2 and dominator in inputs.values() and inputs[0].numel == inputs[1].numel


def _is_normalizing_product(inputs: BatchInputs, _: Value, batch_size: int) -> bool:
    """Operands of equal size are a gate instead."""
    return len(inputs) == 2 and not inputs[0].numel == inputs[1].numel > batch_size


def _compute_product_gain_sq(node: Node, inputs: BatchInputs, batch_size: int, _: Any) -> Any:
    smaller = "other" if inputs[0].numel >= inputs[1].numel else "self"
    return compute_mean_square(node, smaller, batch_size)


def make_matmul_rule(slots: MatmulSlots) -> CancellationRule:
    def compute_gain_sq(node: Node, *_: Any) -> Tensor:
        matrix = slots.get_operand(node, slots.right)
        return torch.linalg.vector_norm(matrix).double().square() / matrix.shape[1]

    return CancellationRule(
        Cancellation.SUM, lambda inputs, *_: list(inputs) == [slots.left], compute_gain_sq
    )


SATURATION = CancellationRule(Cancellation.SATURATION)
PROJECTION = CancellationRule(Cancellation.PROJECTION)
RECTIFIER = CancellationRule(Cancellation.RECTIFIER)
SIGMOID = SATURATION._replace(compute_gain_sq=_compute_sigmoid_gain_sq)
SOFTMAX = PROJECTION._replace(
    compute_gain_sq=_compute_softmax_gain_sq, follows_max_subtraction=True
)
SKIP_CONNECTION = CancellationRule(Cancellation.SUM, _is_skip_connection)
PRODUCT = CancellationRule(Cancellation.RATIO, _is_normalizing_product, _compute_product_gain_sq)
QUOTIENT = CancellationRule(
    Cancellation.RATIO,
    lambda inputs, *_: len(inputs) == 2,
    lambda node, _, batch_size, __: 1 / compute_mean_square(node, "other", batch_size),
)
