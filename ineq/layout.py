"""Where the samples are in a tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ineq.graph import Op, Value


class BatchAxis(NamedTuple):
    """Dimension `dim` has size `outer * batch_size * inner`, in that order."""

    dim: int = 0
    inner: int = 1

    def get_stride(self, shape: Sequence[int]) -> int:
        return self.inner * math.prod(shape[self.dim + 1 :])

    def to_rows(self, tensor: Tensor, batch_size: int) -> Tensor:
        """Return shape `[batch_size, ..., outer, inner, ...]`."""
        return tensor.unflatten(self.dim, (-1, batch_size, self.inner)).movedim(self.dim + 1, 0)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2).contiguous()


def iter_candidate_axes(shape: Sequence[int], batch_size: int) -> Iterator[BatchAxis]:
    for dim, size in enumerate(shape):
        if size % batch_size == 0 and 0 not in shape:
            yield from (BatchAxis(dim, inner) for inner in dict.fromkeys((size // batch_size, 1)))


def find_batch_dim(shape: Sequence[int], stride: int, batch_size: int) -> int | None:
    """The dimension along which the sample index changes, if there is only one."""
    inner_count = 1
    for dim in reversed(range(len(shape))):
        if stride % inner_count == 0 and shape[dim] * inner_count % (stride * batch_size) == 0:
            return dim
        inner_count *= shape[dim]
    return None


def flatten_by_sample(tensor: Tensor, stride: int, batch_size: int) -> Tensor:
    """Return shape `[batch_size, elements]`."""
    if tensor.numel() == batch_size * stride:
        return tensor if tensor.shape == (batch_size, stride) else tensor.reshape(-1, stride)
    return tensor.reshape(-1, batch_size, stride).transpose(0, 1).reshape(batch_size, -1)


@dataclass(frozen=True)
class BatchLayout:
    """A value has `strides[value]` consecutive elements of sample 0, as many of sample 1, and so
    on cyclically. Each element affects only its own sample's output.

    That covers `[batch, ...]`, `[time, batch, ...]` and `W @ x.T`. Other values have no stride.
    """

    batch_size: int
    strides: Mapping[Value, int]
    unbatched_inputs: frozenset[tuple[Op, int]] = frozenset()  # Slots that all samples share.
    unresolved: frozenset[Value] = frozenset()  # No rule gives their stride.
    unverified: frozenset[Value] = frozenset()  # Their gradient was 0 in the probe.
    cross_sample: frozenset[Value] = frozenset()  # Sources that affect several samples.

    def __hash__(self) -> int:
        return len(self.strides)

    def __contains__(self, value: Value) -> bool:
        return value in self.strides

    def is_batch_major(self, value: Value) -> bool:
        return self.strides.get(value, -1) * self.batch_size == value.numel

    def has_batch_dim(self, value: Value, dim: int | None) -> bool:
        """Whether index i of dimension `dim` is sample i. None accepts any layout."""
        if dim is None or self.batch_size == 1:
            return True
        return self.strides.get(value) == math.prod(value.shape[dim + 1 :])

    def get_batch_dim(self, value: Value) -> int | None:
        stride = self.strides.get(value)
        return find_batch_dim(value.shape, stride, self.batch_size) if stride else None

    def split(self, value: Value, tensor: Tensor, dim: int | None = None) -> Tensor:
        """`[batch_size, ...]` from a tensor whose `dim` is like the batch dimension of `value`."""
        batch_dim, batch_size = self.get_batch_dim(value) or 0, self.batch_size
        dim = batch_dim if dim is None else dim
        inner = self.strides[value] // math.prod(value.shape[batch_dim + 1 :])
        axis = BatchAxis(dim, inner if batch_size > 1 else 1)
        return axis.to_rows(tensor, batch_size).flatten(dim + 1, dim + 2)

    def flatten(self, value: Value, tensor: Tensor) -> Tensor:
        return flatten_by_sample(tensor, self.strides[value], self.batch_size)

    def unflatten(self, value: Value, flat: Tensor) -> Tensor:
        blocks = flat.reshape(self.batch_size, -1, self.strides[value])
        return blocks.transpose(0, 1).reshape(value.shape)
