"""`OpRule.build_jacobian`: an operator's per-sample Jacobians, for batch-major tensors."""

from typing import Any

import torch
from torch import Tensor

from ineq.autograd_nodes import Node
from ineq.graph import Op
from ineq.linalg.operators import DiagonalOperator, GatherOperator, LinearOperator, MatrixOperator
from ineq.op_rules.rule import BatchInputs

type Factors = list[list[LinearOperator]] | None


def build_diagonal(values: Tensor, batch_size: int, dtype: torch.dtype) -> LinearOperator:
    return DiagonalOperator(values.reshape(batch_size, 1, -1).to(dtype))


def build_identity(*_: Any) -> Factors:
    return [[]]


def build_elementwise(
    node: Node, op: Op, inputs: BatchInputs, batch_size: int, dtype: torch.dtype, device: Any
) -> Factors:
    if op.attributes.get("training") or any(v.numel != op.output.numel for v in inputs.values()):
        return None
    if op.attributes.get("is_plain_sum"):
        return [[] for _ in inputs]
    slopes = node(torch.ones(op.output.shape, dtype=op.output.dtype, device=device))
    slopes = slopes if isinstance(slopes, tuple) else (slopes,)
    return [[build_diagonal(slopes[slot], batch_size, dtype)] for slot in inputs]


def build_permutation(node: Node, op: Op, _: Any, batch_size: int, __: Any, device: Any) -> Factors:
    """For an operator that reorders the elements of each sample."""
    shape, dims = op.output.shape, op.attributes["dims"] or (0,)
    if shape[0] % batch_size or any(dim % len(shape) == 0 for dim in dims):
        return None
    indices = torch.arange(op.output.numel, device=device).view(shape)
    destinations = node(indices).reshape(batch_size, -1)[0]
    return [[GatherOperator(destinations, len(destinations)).T]]


def build_matmul(
    node: Node, op: Op, inputs: BatchInputs, batch_size: int, dtype: torch.dtype, _: Any
) -> Factors:
    slots, shape, alpha = op.rule.matmul, op.output.shape, op.attributes.get("alpha", 1)
    if list(inputs) != [slots.left] or len(shape) > 2 or shape[0] % batch_size:
        return None
    matrix = slots.get_operand(node, slots.right).detach().T.to(dtype)
    return [[MatrixOperator(matrix if alpha == 1 else alpha * matrix, shape[0] // batch_size)]]
