"""Batches of linear maps, applied to vectors of shape `[batch_size, vector_count, size]`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from ineq.linalg.onednn import PrepackedLinear

# An elementwise kernel is memory-bound: one element takes as long as this many matmul flops.
FLOPS_PER_ELEMENT = 40


class LinearOperator(ABC):
    row_count: int
    column_count: int
    flop_count: float  # Estimate for one vector.
    kernel_count: int = 1  # Estimated torch calls per `apply`.

    @abstractmethod
    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        """Map the last dimension. The result may alias `vectors` only if `inplace` is set."""

    @property
    @abstractmethod
    def T(self) -> "LinearOperator": ...

    def select_batch(self, index: Tensor | slice) -> "LinearOperator":
        """Return the maps at the batch positions `index`. Override this if the maps differ."""
        return self


class SymmetricOperator(LinearOperator):
    """A symmetric operator that is defined by one tensor with a leading batch dimension."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.flop_count = values, FLOPS_PER_ELEMENT * values.shape[1:].numel()
        self.row_count = self.column_count = values.shape[-1]

    @property
    def T(self) -> "SymmetricOperator":
        return self

    def select_batch(self, index: Tensor | slice) -> "SymmetricOperator":
        return type(self)(_select_batch(self.values, index))


class BatchedMatrixOperator(SymmetricOperator):
    """`values` holds symmetric matrices, `[batch_size, size, size]`."""

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        return torch.bmm(vectors, self.values)


class DiagonalOperator(SymmetricOperator):
    """`values` holds the diagonals, `[batch_size, 1, size]`."""

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        return vectors.mul_(self.values) if inplace else vectors * self.values


class ProjectionOperator(SymmetricOperator):
    """`I - BᵀB` on each block of a vector. `values` is B, `[batch_size, blocks, rank, width]`."""

    def __init__(self, values: Tensor) -> None:
        self.row_count = self.column_count = size = values.shape[1] * values.shape[3]
        self.values, self.flop_count, self.kernel_count = values, 4 * FLOPS_PER_ELEMENT * size, 3

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        result = vectors if inplace and vectors.is_contiguous() else vectors.clone()
        blocks = result.unflatten(-1, (self.values.shape[1], -1)).transpose(1, 2)
        blocks.sub_(blocks @ self.values.mT @ self.values)
        return result


class MatrixOperator(LinearOperator):
    """One matrix for the whole batch, repeated `block_count` times along the diagonal."""

    def __init__(self, matrix: Tensor, block_count: int = 1) -> None:
        self.matrix, self.block_count, self._linear = matrix, block_count, PrepackedLinear(matrix)
        self.row_count, self.column_count = (block_count * size for size in matrix.shape)
        self.flop_count = 2 * block_count * matrix.numel()

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        if self.block_count == 1:
            return self._linear(vectors)
        return self._linear(vectors.unflatten(-1, (self.block_count, -1))).flatten(-2)

    @cached_property
    def T(self) -> "MatrixOperator":
        return MatrixOperator(self.matrix.T, self.block_count)

    @cached_property
    def gram(self) -> "MatrixOperator":
        """A Aᵀ."""
        return MatrixOperator(self._linear(self.matrix), self.block_count)


class GatherOperator(LinearOperator):
    """Gathers the distinct elements `index` out of `size`. With `scatter`, it is the transpose."""

    def __init__(self, index: Tensor, size: int, scatter: bool = False) -> None:
        self.index, self.size, self.scatter = index, size, scatter
        self.row_count, self.column_count = (size, len(index)) if scatter else (len(index), size)
        self.flop_count = 2 * FLOPS_PER_ELEMENT * self.row_count

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        index = self.index.expand(*vectors.shape[:-1], -1)
        if self.scatter:
            return vectors.new_zeros(*vectors.shape[:-1], self.size).scatter_(-1, index, vectors)
        return vectors.gather(-1, index)

    @property
    def T(self) -> "GatherOperator":
        return GatherOperator(self.index, self.size, not self.scatter)


class KroneckerOperator(LinearOperator):
    """`matrices[i] ⊗ I`: it acts on the first dimension of a vector viewed as `[-1, width]`."""

    def __init__(self, matrices: Tensor, width: int) -> None:
        self.matrices, self.width = matrices, width
        self.row_count, self.column_count = (width * size for size in matrices.shape[1:])
        self.flop_count = 4 * width * matrices[0].numel()

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        return (self.matrices[:, None] @ vectors.unflatten(-1, (-1, self.width))).flatten(-2)

    @property
    def T(self) -> "KroneckerOperator":
        return KroneckerOperator(self.matrices.mT, self.width)

    def select_batch(self, index: Tensor | slice) -> "KroneckerOperator":
        return KroneckerOperator(_select_batch(self.matrices, index), self.width)


class FunctionOperator(LinearOperator):
    """`matvec` applies A and `rmatvec` applies Aᵀ, each to a whole batch `[batch_size, size]`."""

    kernel_count = 20

    def __init__(
        self,
        matvec: Callable[[Tensor], Tensor],
        rmatvec: Callable[[Tensor], Tensor],
        shape: tuple[int, int, int],
        flop_count: float,
        index: Tensor | None = None,
    ) -> None:
        self.matvec, self.rmatvec, self.flop_count, self.index = matvec, rmatvec, flop_count, index
        self.batch_size, self.row_count, self.column_count = self.shape = shape

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        return torch.stack([self._apply_to_vector(vector) for vector in vectors.unbind(1)], 1)

    def _apply_to_vector(self, vector: Tensor) -> Tensor:
        if self.index is None:
            return self.matvec(vector)
        padded = vector.new_zeros(self.batch_size, self.column_count)
        return self.matvec(padded.index_copy_(0, self.index, vector))[self.index]

    @property
    def T(self) -> "FunctionOperator":
        shape = (self.batch_size, self.column_count, self.row_count)
        return FunctionOperator(self.rmatvec, self.matvec, shape, self.flop_count, self.index)

    def select_batch(self, index: Tensor | slice) -> "FunctionOperator":
        assert isinstance(index, Tensor)
        index = index if self.index is None else self.index[index]
        return FunctionOperator(self.matvec, self.rmatvec, self.shape, self.flop_count, index)


class ComposedOperator(LinearOperator):
    """Applies `factors` in list order. With no factors it is the identity."""

    def __init__(self, factors: Iterable[LinearOperator], column_count: int) -> None:
        self.factors: list[LinearOperator] = []
        for item in factors:
            for factor in item.factors if isinstance(item, ComposedOperator) else [item]:
                last = self.factors[-1] if self.factors else None
                if isinstance(factor, DiagonalOperator) and isinstance(last, DiagonalOperator):
                    self.factors[-1] = DiagonalOperator(last.values * factor.values)
                else:
                    self.factors.append(factor)
        self.column_count = column_count
        self.row_count = self.factors[-1].row_count if self.factors else column_count
        self.flop_count = sum(factor.flop_count for factor in self.factors)
        self.kernel_count = sum(factor.kernel_count for factor in self.factors)

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        for factor in self.factors:
            vectors, inplace = factor.apply(vectors, inplace), True
        return vectors if inplace else vectors.clone()

    @property
    def T(self) -> "ComposedOperator":
        return ComposedOperator([factor.T for factor in reversed(self.factors)], self.row_count)

    def select_batch(self, index: Tensor | slice) -> "ComposedOperator":
        factors = [factor.select_batch(index) for factor in self.factors]
        return ComposedOperator(factors, self.column_count)


class SumOperator(LinearOperator):
    def __init__(self, terms: list[LinearOperator]) -> None:
        self.terms, self.kernel_count = terms, sum(term.kernel_count + 1 for term in terms)
        self.row_count, self.column_count = terms[0].row_count, terms[0].column_count
        self.flop_count = sum(t.flop_count + FLOPS_PER_ELEMENT * self.row_count for t in terms)

    def apply(self, vectors: Tensor, inplace: bool = False) -> Tensor:
        total = self.terms[0].apply(vectors)
        for term in self.terms[1:]:
            total.add_(term.apply(vectors) if term.kernel_count else vectors)
        return total

    @property
    def T(self) -> "SumOperator":
        return SumOperator([term.T for term in self.terms])

    def select_batch(self, index: Tensor | slice) -> "SumOperator":
        return SumOperator([term.select_batch(index) for term in self.terms])


def _select_batch(tensor: Tensor, index: Tensor | slice) -> Tensor:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


def add_operators(terms: list[ComposedOperator]) -> LinearOperator:
    """Return the sum of `terms`, as one `DiagonalOperator` if all of them are diagonal."""
    if len(terms) == 1:
        return terms[0]
    factors = [factor for term in terms for factor in term.factors]
    diagonals = [factor.values for factor in factors if isinstance(factor, DiagonalOperator)]
    if diagonals and len(diagonals) == len(factors):
        identity_count = len(terms) - len(diagonals)
        return DiagonalOperator(sum(diagonals[1:], diagonals[0] + identity_count))
    return SumOperator(sorted(terms, key=lambda term: -term.flop_count))
