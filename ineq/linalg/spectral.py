"""Squared spectral norms in float64, by dense matrices or by Lanczos, whichever is cheaper."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ineq.errors import IneqError
from ineq.linalg import dense, lanczos
from ineq.linalg.lockstep import Solver, gather_solvers
from ineq.linalg.operators import (
    FLOPS_PER_ELEMENT,
    ComposedOperator,
    DiagonalOperator,
    FunctionOperator,
    LinearOperator,
    MatrixOperator,
)
from ineq.options import SolverOptions, get_tuning

_MAX_DENSE_RANK = 8192
_TYPICAL_STEP_COUNT = 20


def compute_matrix_norms_sq(matrices: list[Tensor], options: SolverOptions) -> Solver[list[Tensor]]:
    """Return the certified ‖W‖₂² of each of `matrices`, as a float64 scalar."""

    def get_key(matrix: Tensor) -> Any:
        """Small matrices are padded to one shape, and large ones are not copied into a batch."""
        is_large = matrix.numel() > get_tuning(matrix.device).image_block_elements
        return id(matrix) if is_large else max(matrix.shape) <= 64 or matrix.shape

    def solve(group: list[Tensor]) -> Solver[Any]:
        batch = group[0].new_zeros(len(group), *map(max, zip(*(m.shape for m in group))))  # noqa: B905
        for row, matrix in zip(batch, group, strict=True):
            row[: len(matrix), : matrix.shape[1]] = matrix
        scale = batch.abs().amax((1, 2), keepdim=True).clamp_min_(torch.finfo(batch.dtype).tiny)
        grams = dense.compute_gram(batch.div_(scale))
        del batch, row
        values = yield from dense.compute_top_eigenvalues(grams, options, certified=True)
        return values * scale.view(-1).double().square()

    return _solve_in_groups(matrices, get_key, solve)


def _solve_in_groups(
    tensors: list[Tensor], get_key: Callable[[Tensor], Any], solve: Callable[[Any], Solver[Any]]
) -> Solver[list[Tensor]]:
    """`solve` takes the tensors that have one key, and returns a row for each."""
    groups: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(get_key(tensor), []).append(index)
    results = yield from gather_solvers(solve([tensors[i] for i in g]) for g in groups.values())
    pairs = map(zip, groups.values(), results)
    rows = {index: row for group in pairs for index, row in group}
    return [rows[index] for index in range(len(rows))]


@dataclass(frozen=True)
class OperatorNormSolver:
    """Computes squared norms `[batch_size]` of operators that have this `dtype` and `device`."""

    batch_size: int
    dtype: torch.dtype
    device: torch.device
    options: SolverOptions

    def compute_prefix_norms_sq(self, segments: list[ComposedOperator]) -> Solver[list[Tensor]]:
        """Return ‖S₁‖₂², ‖S₂S₁‖₂², ... for `segments` S₁, S₂, ..."""
        if not segments[0].factors:
            rest = (yield from self.compute_prefix_norms_sq(segments[1:])) if segments[1:] else []
            return [(yield from self.compute_norm_sq(segments[0])), *rest]
        if self._prefers_dense(segments) and _get_dense_rank(segments) <= _MAX_DENSE_RANK:
            return (yield from self.compute_dense_prefix_norms_sq(segments))
        prefixes = accumulate(segments, lambda a, b: ComposedOperator([a, b], a.column_count))
        return (yield from gather_solvers(map(self.compute_norm_sq, prefixes)))

    def compute_norm_sq(self, operator: ComposedOperator) -> Solver[Tensor]:
        match operator.factors:
            case []:
                return torch.ones(self.batch_size, dtype=torch.float64, device=self.device)
            case [DiagonalOperator(values=values)]:
                return values.abs().amax((1, 2)).double().square()
            case [MatrixOperator(matrix=matrix)]:
                (norm_sq,) = yield from compute_matrix_norms_sq([matrix], self.options)
                return norm_sq.expand(self.batch_size)
        tolerance = self.options.get_tolerance(self.dtype)
        for first, *rest in operator.factors, operator.T.factors:
            if (gain_sq := (yield from _find_isotropic_gain_sq(first, tolerance))) is not None:
                rest_sq = yield from self.compute_norm_sq(ComposedOperator(rest, first.row_count))
                return gain_sq * rest_sq
        tall = operator.T if operator.row_count < operator.column_count else operator
        if self._prefers_dense([tall]):
            return (yield from self.compute_dense_prefix_norms_sq([tall]))[0]
        gram, cancellation_limit = self._build_gram(operator)
        start, max_steps = self._make_start_vectors(gram.row_count), max(tall.column_count, 64)
        # It fails to converge mostly on clustered singular values.
        norms_sq, index = yield from lanczos.estimate_top_eigenvalues(
            gram, start, tolerance, max_steps
        )
        if cancellation_limit is not None:
            is_inexact = (norms_sq < cancellation_limit).index_fill_(0, index, True)
            index = yield from dense.find_nonzero(is_inexact)
        if len(index):
            solver, segments = replace(self, batch_size=len(index)), [tall.select_batch(index)]
            (norms_sq[index],) = yield from solver.compute_dense_prefix_norms_sq(segments)
        return norms_sq

    def _make_start_vectors(self, size: int) -> Tensor:
        """Repeat one vector, so that no result depends on its position in the batch."""
        vector = lanczos.make_start_vector(size, self.dtype, self.device, self.options.seed)
        return vector.repeat(self.batch_size, 1, 1)

    def _build_gram(self, operator: ComposedOperator) -> tuple[LinearOperator, Tensor | None]:
        """Return A Aᵀ or AᵀA, whichever is cheaper, and the limit below which its norm is inexact.

        Precomputing W Wᵀ loses twice the digits where the rest of A nearly cancels W. The limit is
        then half the squared gain of A on a random vector without cancellation.
        """
        (first, *rest), size = operator.factors, operator.row_count
        if isinstance(first, MatrixOperator) and size <= 2 * operator.column_count:
            saved_columns = (2 * first.column_count - first.row_count) * _TYPICAL_STEP_COUNT
            if saved_columns * self.batch_size > first.row_count * first.column_count:
                outer = ComposedOperator(rest, first.row_count)
                gain = (transpose := outer.T).apply(self._make_start_vectors(size)).norm(dim=(1, 2))
                limit = gain.double().square() * first.gram.matrix.diagonal().mean() / 2
                return ComposedOperator([transpose, first.gram, outer], size), limit
        tall = operator.T if size < operator.column_count else operator
        return ComposedOperator([tall, tall.T], tall.column_count), None

    def compute_dense_prefix_norms_sq(
        self, segments: list[ComposedOperator]
    ) -> Solver[list[Tensor]]:
        """Apply `segments` in turn to a full basis, and take the norm after each."""
        rank, batch_size, device = _get_dense_rank(segments), self.batch_size, self.device
        if rank > _MAX_DENSE_RANK:
            raise IneqError(
                f"A Jacobian needs a dense decomposition in {rank:,} dimensions, and the limit is "
                f"{_MAX_DENSE_RANK:,}. Reduce the input size or pass a submodule as `model`."
            )
        first, *rest = segments[0].factors
        if isinstance(first, MatrixOperator) and first.block_count == 1:
            # With Wᵀ = QR, A Rᵀ has the singular values of A W and fewer columns.
            basis = first.matrix.T
            basis = torch.linalg.qr(basis, mode="r").R if rank < len(basis) else basis
            segments = [ComposedOperator(rest, first.row_count), *segments[1:]]
        else:
            basis = torch.eye(rank, dtype=self.dtype, device=device)
        basis = basis.contiguous()
        factors = [factor for segment in segments for factor in segment.factors]
        widths = [basis.shape[1], len(segments) * rank // 2, *(f.row_count for f in factors)]
        # A FunctionOperator costs as much for a block as for the whole batch.
        can_slice = not any(isinstance(factor, FunctionOperator) for factor in factors)
        tuning = get_tuning(device)
        block_elements = tuning.image_block_elements if can_slice else tuning.max_block_elements
        block_size = max(1, block_elements // (rank * max(widths)))

        def solve_grams(group: list[Tensor]) -> Solver[Tensor]:
            values = yield from dense.compute_top_eigenvalues(torch.cat(group), self.options)
            return values.view(len(group), -1)

        def solve_block(start: int) -> Solver[list[Tensor]]:
            block = slice(start, min(start + block_size, batch_size))
            index = block if can_slice else torch.arange(start, block.stop, device=device)
            images, inplace, grams = basis.expand(block.stop - start, -1, -1), False, []
            for segment in segments:
                if segment.factors:
                    operator = segment.select_batch(index) if block_size < batch_size else segment
                    images, inplace = operator.apply(images, inplace), True
                grams.append(dense.compute_gram(images))
            return _solve_in_groups(grams, Tensor.size, solve_grams)

        blocks = yield from gather_solvers(map(solve_block, range(0, batch_size, block_size)), 3)
        return blocks[0] if len(blocks) == 1 else list(map(torch.cat, zip(*blocks, strict=True)))

    def _prefers_dense(self, segments: list[ComposedOperator]) -> bool:
        """Compare the estimated times, in matmul flops, of the dense method and of Lanczos."""
        if self.options.method != "cheapest":
            return self.options.method == "exact"
        rank, n = _get_dense_rank(segments), self.batch_size
        kernel_flops = get_tuning(self.device).kernel_flops
        dense_flops = lanczos_flops = step_flops = 0.0
        for segment in segments:
            small, large = sorted((rank, segment.row_count))
            solve_flops = 4 * small**2 * large + dense.estimate_flops(small, n, self.device)
            per_vector = sum(f.kernel_count for f in segment.factors if type(f) is FunctionOperator)
            dense_flops += n * (rank * segment.flop_count + solve_flops)
            dense_flops += kernel_flops * (segment.kernel_count + per_vector * rank + 10)
            step_flops += 2 * (n * segment.flop_count + kernel_flops * segment.kernel_count)
            size = min(segment.row_count, segments[0].column_count)
            lanczos_flops += step_flops + 6 * n * FLOPS_PER_ELEMENT * size + 30 * kernel_flops
        return dense_flops <= _TYPICAL_STEP_COUNT * lanczos_flops


def _get_dense_rank(segments: list[ComposedOperator]) -> int:
    first = segments[0].factors[0]
    is_matrix = isinstance(first, MatrixOperator) and first.block_count == 1
    return min(first.row_count, first.column_count) if is_matrix else first.column_count


def _find_isotropic_gain_sq(operator: LinearOperator, tolerance: float) -> Solver[Tensor | None]:
    """Return c if `operator` is a matrix with W Wᵀ = c I, so that ‖A W‖₂² = c ‖A‖₂².

    Lanczos converges slowly on orthogonal weights.
    """
    if not (isinstance(operator, MatrixOperator) and 1 < len(W := operator.matrix) <= W.shape[1]):
        return None
    tolerance, (row_norm_sq, inner_product) = min(tolerance, 1e-4), (yield W[:2] @ W[0])
    if not abs(inner_product) < tolerance * row_norm_sq:  # Rejects most weights without W Wᵀ.
        return None
    error = operator.gram.matrix.to(torch.float64, copy=True)
    error.diagonal().sub_(gain_sq := error.diagonal().mean())
    (relative_error,) = yield (torch.linalg.matrix_norm(error @ error) ** 0.5 / gain_sq)[None]
    return gain_sq if relative_error <= tolerance / 4 else None
