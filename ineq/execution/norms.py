"""Squared norms and inner products of per-sample gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ineq.op_rules.gradients import GradientFactors
from ineq.options import get_tuning

type Reduce = Callable[..., Tensor]  # From one `[batch_size, elements]` for each pass.

MAX_WORKSPACE_ELEMENTS = 2**22


def measure_norms_sq(precision: torch.dtype, vectors: Tensor) -> Tensor:
    """Squared row norms in float64, summed in `precision`. A float64 underflow stays above 0."""
    precision = torch.promote_types(precision, vectors.dtype)
    norms_sq = torch.linalg.vector_norm(vectors, dim=1, dtype=precision).double().square_()
    if vectors.dtype == torch.float64:
        return norms_sq.where(norms_sq != 0, vectors.any(1).double() * 1e-307)
    return norms_sq


def compute_norms_sq(vectors: Tensor) -> Tensor:
    """Differentiable squared row norms, in at least float32."""
    vectors = vectors.float() if vectors.dtype.itemsize < 4 else vectors
    return _NormSq.apply(vectors) if vectors.numel() > 2**14 else (vectors * vectors).sum(1)


class _NormSq(torch.autograd.Function):
    """One pass over the elements in each direction. Autograd's own formulas take five."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        if len(vectors) == 1:
            return torch.dot(vectors[0], vectors[0])[None].clone()
        return torch.linalg.vector_norm(vectors, dim=1).square_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * gradient)[:, None]


def map_in_chunks(
    compute: Callable[[slice], list[Tensor]], batch_size: int, chunk_size: int
) -> list[Tensor]:
    """Write each chunk into a preallocated output, since small tensors that are kept between large
    temporaries fragment the heap.
    """
    chunk_size = max(1, chunk_size)
    first = compute(slice(0, chunk_size))
    if chunk_size >= batch_size:
        return first
    results = [chunk.new_empty(batch_size, *chunk.shape[1:]) for chunk in first]
    for start in range(0, batch_size, chunk_size):
        samples = slice(start, start + chunk_size)
        for result, chunk in zip(results, compute(samples) if start else first, strict=True):
            result[samples] = chunk
    return results


def compute_gram(*gradients: Tensor) -> Tensor:
    """The float64 inner products `[batch_size, k, k]` of k gradients `[batch_size, elements]`."""
    batch_size, element_count = gradients[0].shape
    distinct, tuning = _deduplicate(gradients), get_tuning(gradients[0].device)
    chunk_size = tuning.gradient_block_elements // (len(distinct) * element_count)

    def compute_chunk(chunk: slice) -> list[Tensor]:
        return [_multiply_by_transpose(torch.stack([g[chunk] for g in distinct], 1).double())]

    (gram,) = map_in_chunks(compute_chunk, batch_size, chunk_size)
    return gram.expand(batch_size, len(gradients), len(gradients))


def compute_outer_product_gram(passes: Sequence[GradientFactors]) -> Tensor:
    """`compute_gram` for sums of outer products, which are built only if that takes less memory."""
    k, (lefts, rights) = len(passes), map(_deduplicate, zip(*passes, strict=True))
    (batch_size, positions, rows), columns = lefts[0].shape, rights[0].shape[2]

    def compute_position_gram(factor: Tensor) -> Tensor:
        shape = factor.shape[1:3]  # Passes and positions.
        return _multiply_by_transpose(factor.flatten(1, 2)).view(-1, *shape, *shape)

    def compute_chunk(chunk: slice) -> list[Tensor]:
        a, b = (torch.stack([t[chunk] for t in side], 1).double() for side in (lefts, rights))
        if k * positions**2 < rows * columns:
            return [(compute_position_gram(a) * compute_position_gram(b)).sum((2, 4))]
        return [_multiply_by_transpose((a.mT @ b).flatten(2))]

    element_count = k * (min(k * positions**2, rows * columns) + positions * (rows + columns))
    (gram,) = map_in_chunks(compute_chunk, batch_size, MAX_WORKSPACE_ELEMENTS // element_count)
    return gram.expand(batch_size, k, k)


def compute_outer_product_norm_sq(left: Tensor, right: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """‖Σ_t left_t ⊗ right_t‖² in `dtype`, and Σ_t ‖left_t ⊗ right_t‖², which shows cancellation."""
    (batch_size, positions, rows), columns = left.shape, right.shape[2]

    def compute_chunk(chunk: slice) -> list[Tensor]:
        is_whole = chunk.stop - chunk.start >= batch_size
        return _OuterProductNormSq.apply(
            *((t if is_whole else t[chunk]).to(dtype) for t in (left, right))
        )

    chunk_size = MAX_WORKSPACE_ELEMENTS // min(positions**2, rows * columns)
    if torch.is_grad_enabled():  # Autograd saves every chunk anyway.
        chunk_size = batch_size
    norm_sq, separate_sq = map_in_chunks(compute_chunk, batch_size, chunk_size)
    return [norm_sq.clamp_min(0), separate_sq]


class _OuterProductNormSq(torch.autograd.Function):
    """‖aᵀb‖², from that product or as ⟨aaᵀ, bbᵀ⟩, with half the work of autograd's backward."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        (_, positions, rows), columns = a.shape, b.shape[2]
        ctx.uses_grams = positions * (rows + columns) < rows * columns
        first = torch.bmm(a, a.mT) if ctx.uses_grams else torch.bmm(a.mT, b)
        second = torch.bmm(b, b.mT) if ctx.uses_grams else first
        ctx.save_for_backward(a, b, first, second)
        if ctx.uses_grams:
            terms = first * second
            separate_sq = terms.diagonal(dim1=1, dim2=2).sum(1)
        else:
            terms = first.norm(dim=2, keepdim=True).square_()
            separate_sq = (a.norm(dim=2) * b.norm(dim=2)).square_().sum(1)
        ctx.mark_non_differentiable(separate_sq)
        return terms.sum((1, 2)), separate_sq

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        (a, b, first, second), doubled = ctx.saved_tensors, 2 * gradient[:, None, None]
        if ctx.uses_grams:
            return torch.bmm(doubled * second, a), torch.bmm(doubled * first, b)
        product = doubled * first
        return torch.bmm(b, product.mT), torch.bmm(a, product)


def _multiply_by_transpose(vectors: Tensor) -> Tensor:
    return vectors @ vectors.mT


def _deduplicate(factors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Keep one copy of a factor such as h, which all passes share."""
    return factors[:1] if all(factor is factors[0] for factor in factors) else factors
