"""`OpRule.select_gradient`: per-sample parameter gradients in closed form, from δ at the output."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ineq.autograd_nodes import Node, Shape, get_saved, to_signed
from ineq.graph import Op, Value
from ineq.layout import BatchLayout
from ineq.op_rules.normalization import compute_normalized_input
from ineq.op_rules.rule import as_matrix

KEEPS_ROWS = "ineq.keeps_rows"  # In the metadata of a node whose first index is `arange(n)`.


class GradientFactors(NamedTuple):
    """A per-sample gradient as Σ_t left_t ⊗ right_t, or as `left` itself if there is no `right`.

    Each factor is `[batch_size, positions, size]`, or `[batch_size, size]` for one position.
    """

    left: Tensor
    right: Tensor | None = None


@dataclass(eq=False)
class ParameterGradient:
    """For `operand`, the input in `slot` of an elementwise operator."""

    node: Node
    op: Op
    slot: int
    operand: Value
    layout: BatchLayout

    @staticmethod
    def is_outer_product(op: Op, batch_size: int) -> bool:
        return False

    def compute_factors(self, delta: Tensor) -> GradientFactors:
        gradients = self.node(delta)  # It leaves the sum over a broadcast to the engine.
        gradient = gradients[self.slot] if isinstance(gradients, tuple) else gradients
        return self._sum_to_shape(gradient, self.operand.shape)

    def compute_norm_factors(self, delta: Tensor) -> GradientFactors:
        """Factors with the same inner products, for an operand with no other use."""
        return self.compute_factors(delta)

    def _sum_to_shape(self, gradient: Tensor, shape: Shape) -> GradientFactors:
        """Undo a broadcast from `shape`, except along the batch dimension."""
        batch_size = self.layout.batch_size
        if gradient.shape == (batch_size, math.prod(shape)) and shape[-1:] == gradient.shape[1:]:
            return GradientFactors(gradient)
        rows = gradient[None] if batch_size == 1 else self._split(gradient)
        summed = rows.sum_to_size(batch_size, *[1] * (gradient.ndim - len(shape)), *shape)
        return GradientFactors(summed.reshape(batch_size, -1))

    def _split(self, tensor: Tensor) -> Tensor:
        return self.layout.split(self.op.output, tensor)


class BroadcastGradient(ParameterGradient):
    """For the input of `expand`, or the bias of a matrix product."""

    def compute_factors(self, delta: Tensor) -> GradientFactors:
        beta = self.op.attributes.get("beta", 1)
        return self._sum_to_shape(delta if beta == 1 else beta * delta, self.operand.shape)


class ChannelAffineGradient(ParameterGradient):
    """For the scale (slot 1) or the shift (slot 2) of a normalization or a convolution."""

    @cached_property
    def _normalized_input(self) -> Tensor:
        return compute_normalized_input(self.node, self.op)

    def compute_factors(self, delta: Tensor) -> GradientFactors:
        is_layer_norm = "dims" in self.op.attributes
        shape = self.operand.shape if is_layer_norm else (delta.shape[1], *[1] * (delta.ndim - 2))
        gradient = delta if self.slot == 2 else delta * self._normalized_input
        return self._sum_to_shape(gradient, shape)


class OuterProductGradient(ParameterGradient):
    @staticmethod
    def is_outer_product(op: Op, batch_size: int) -> bool:
        return True


class MatmulGradient(OuterProductGradient):
    """For a matrix that multiplies the samples: from the right, or from the left as `W @ x.T`."""

    @property
    def by_columns(self) -> bool:
        return self.slot == self.op.rule.matmul.left

    @cached_property
    def input(self) -> Tensor:
        slots = self.op.rule.matmul
        h = slots.get_operand(self.node, slots.right if self.by_columns else slots.left)
        return split_by_position(self.op, h, self.by_columns, self.layout)

    @cached_property
    def _scaled_input(self) -> Tensor:
        alpha = self.op.attributes.get("alpha", 1)
        return self.input if alpha == 1 else alpha * self.input

    def compute_factors(self, delta: Tensor) -> GradientFactors:
        delta = split_by_position(self.op, delta, self.by_columns, self.layout)
        h = self._scaled_input
        return GradientFactors(delta, h) if self.by_columns else GradientFactors(h, delta)


class ConvolutionGradient(ParameterGradient):
    """As an affine layer on patches, unless full gradients take less memory than the patches."""

    @staticmethod
    def is_outer_product(op: Op, batch_size: int) -> bool:
        is_dense = op.attributes["groups"] == 1 and not op.attributes["transposed"]
        return is_dense and op.output.numel // batch_size < op.output.shape[1] ** 2

    @cached_property
    def input(self) -> Tensor:
        options, kernel = self.op.attributes, self.operand.shape[2:]
        padding = [side for amount in reversed(options["padding"]) for side in (amount, amount)]
        patches = F.pad(get_saved(self.node, "input"), padding)
        windows = zip(kernel, options["stride"], options["dilation"], strict=True)
        for dim, (width, stride, dilation) in enumerate(windows, 2):
            patches = patches.unfold(dim, dilation * (width - 1) + 1, stride)[..., ::dilation]
        # [batch, channel, *position, *kernel] → [batch, positions, channel × kernel]
        patches = self._split(patches.movedim(1, 1 + len(kernel)).flatten(1 + len(kernel)))
        return patches.flatten(1, -2)

    def compute_factors(self, delta: Tensor) -> GradientFactors:
        batch_size, shape = self.layout.batch_size, self.operand.shape
        if self.is_outer_product(self.op, batch_size):
            return GradientFactors(self._split(delta.movedim(1, -1)).flatten(1, -2), self.input)
        # With each sample's channels as a separate group, one call gives all their gradients.
        x, (*options, groups) = get_saved(self.node, "input"), self.op.attributes.values()
        delta, x = (self._split(t).transpose(0, 1).flatten(1, 2) for t in (delta, x))
        weights = x.detach().new_empty(()).expand(batch_size * shape[0], *shape[1:])
        _, gradients, _ = torch.ops.aten.convolution_backward(
            delta, x, weights, None, *options, batch_size * groups, [False, True, False]
        )
        return GradientFactors(gradients.reshape(batch_size, -1))


class EmbeddingGradient(OuterProductGradient):
    """For a table of rows, which is a matrix that multiplies one-hot vectors."""

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor | None]:
        """`[batch_size, positions]`, and the mask of positions that are not padding."""
        indices, batch_size = get_lookup_indices(self.node), self.layout.batch_size
        indices = indices[None] if batch_size == 1 else self._split(indices)
        indices = indices.reshape(batch_size, -1).long() % self.operand.shape[0]
        padding = self.op.attributes.get("padding_idx", -1)
        return indices, None if padding < 0 else indices != padding

    def _get_rows(self, delta: Tensor) -> Tensor:
        indices, mask = self._indices
        rows = self.layout.flatten(self.op.output, delta).view(*indices.shape, -1)
        return rows if mask is None else rows * mask[..., None]

    def compute_factors(self, delta: Tensor) -> GradientFactors:
        indices = self._indices[0][..., None]
        zeros = delta.new_zeros(*indices.shape[:2], self.operand.shape[0])
        return GradientFactors(zeros.scatter_(2, indices, 1), self._get_rows(delta))

    @cached_property
    def _compact_indices(self) -> tuple[Tensor, int]:
        """An index for each distinct row that a sample uses, and the maximum count of those."""
        indices = self._indices[0].contiguous()
        count = min(indices.shape[1], self.operand.shape[0])
        if count == indices.shape[1]:
            indices = torch.searchsorted(indices.sort().values.contiguous(), indices)
        offsets = count * torch.arange(len(indices), device=indices.device)
        return (indices + offsets[:, None]).flatten(), count

    def compute_norm_factors(self, delta: Tensor) -> GradientFactors:
        (indices, count), rows = self._compact_indices, self._get_rows(delta)
        sums = rows.new_zeros(len(rows) * count, rows.shape[2])
        return GradientFactors(sums.index_add(0, indices, rows.flatten(0, 1)).view(len(rows), -1))

    def has_distinct_rows(self, position_mask: Tensor | None) -> Tensor:
        """For each sample, whether each position in the mask has its own trainable row."""
        indices, is_trainable = self._indices
        mask = torch.ones_like(indices).bool() if position_mask is None else position_mask
        unused = -1 - torch.arange(indices.shape[1], device=mask.device)
        rows, _ = indices.where(mask, unused).sort()
        is_distinct = (rows[:, 1:] != rows[:, :-1]).all(1)
        return is_distinct if is_trainable is None else is_distinct & (is_trainable | ~mask).all(1)


def get_lookup_indices(node: Node) -> Tensor:
    indices = get_saved(node, "indices")
    return indices if isinstance(indices, Tensor) else indices[0]


def read_embedding_attributes(node: Node) -> dict[str, Any]:
    if get_saved(node, "scale_grad_by_freq"):
        return {"scale_grad_by_freq": True}
    padding = to_signed(get_saved(node, "padding_idx"))
    return {"index_ndim": get_lookup_indices(node).ndim, "padding_idx": padding}


def read_index_attributes(node: Node) -> dict[str, Any]:
    first, *rest = get_saved(node, "indices")
    if rest:  # In `h[:, index]`, the dimensions before the only index do not change.
        is_last_only = first is None and all(index is None for index in rest[:-1])
        return {"kept_ndim": len(rest) if is_last_only else int(KEEPS_ROWS in node.metadata)}
    return {"dims": (0,)} | ({} if first.dtype.itemsize == 1 else {"index_ndim": first.ndim})


def select_matmul_gradient(op: Op, slot: int, layout: BatchLayout) -> Any:
    if slot == op.rule.matmul.bias:
        return BroadcastGradient
    return MatmulGradient if count_positions(op, slot == op.rule.matmul.left, layout) else None


def select_channel_gradient(op: Op, slot: int, _: BatchLayout) -> Any:
    return ChannelAffineGradient if slot and not op.attributes.get("training") else None


def select_convolution_gradient(op: Op, slot: int, layout: BatchLayout) -> Any:
    return ConvolutionGradient if slot == 1 else select_channel_gradient(op, slot, layout)


def select_lookup_gradient(op: Op, *_: Any) -> Any:
    return EmbeddingGradient if "index_ndim" in op.attributes else None


def count_positions(op: Op, by_columns: bool, layout: BatchLayout) -> int:
    """How often a matmul applies one matrix to each sample, or 0 if it is not of that form."""
    shape = op.output.shape
    dim = max(0, len(shape) - 2) + by_columns
    if op.output not in layout or (len(shape) == 3 and shape[0] != 1):
        return 0
    if layout.batch_size > 1 and layout.get_batch_dim(op.output) != dim:
        return 0
    return [*shape, 1][dim] // layout.batch_size


def split_by_position(op: Op, tensor: Tensor, by_columns: bool, layout: BatchLayout) -> Tensor:
    """A matmul's input or δ in the shape of a gradient factor."""
    matrix = as_matrix(tensor).T if by_columns else as_matrix(tensor)
    return matrix if len(matrix) == layout.batch_size else layout.split(op.output, matrix, 0)
