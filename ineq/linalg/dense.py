"""Largest eigenvalues of batches of dense Gram matrices."""

import math

import torch
from torch import Tensor

from ineq.linalg import lanczos
from ineq.linalg.lockstep import Solver
from ineq.linalg.operators import BatchedMatrixOperator
from ineq.options import SolverOptions, get_tuning

_MIN_BATCHED_ELEMENTS = 2**14  # Below this, LAPACK on each matrix is faster than batched kernels.
_MAX_SQUARING_SIZE = 256
_TRACE = 16  # Up to that size, the eighth power of such a matrix has a norm within float32's range.


def compute_gram(matrices: Tensor) -> Tensor:
    """Return the smaller of A Aᵀ and AᵀA for `matrices` of shape `[batch_size, rows, columns]`."""
    matrices = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    return torch.bmm(matrices, matrices.mT)


def estimate_flops(size: int, batch_size: int, device: torch.device) -> float:
    """Estimate the time of `compute_top_eigenvalues` per matrix, in matmul flops."""
    return 6e5 + 500 * size**2 if _should_iterate(size, batch_size, device) else 16 * size**3


def _should_iterate(size: int, batch_size: int, device: torch.device) -> bool:
    is_large = batch_size * size**3 > 20 * get_tuning(device).kernel_flops
    return size > _MAX_SQUARING_SIZE or (size > 64 and is_large)


def compute_top_eigenvalues(
    grams: Tensor, options: SolverOptions, certified: bool = False
) -> Solver[Tensor]:
    """Return the top eigenvalues of semidefinite `grams` in float64, or NaN for non-finite ones.

    `grams` may be overwritten. Unless `certified` is set, a value may be too low.
    """
    (batch_size, size, _), tolerance = grams.shape, options.get_tolerance(grams.dtype)
    if not (tolerance and _should_iterate(size, batch_size, grams.device)):
        return (yield from _solve_directly(grams, tolerance))
    start = lanczos.make_start_vector(size, grams.dtype, grams.device, options.seed)
    arguments = BatchedMatrixOperator(grams), start.expand(batch_size, 1, size), tolerance
    values, index = yield from lanczos.estimate_top_eigenvalues(*arguments, min(size // 3, 200))
    if certified:  # Accept the lower bound θ only if (1 + tolerance) θ I - G has a Cholesky factor.
        shifted = -grams
        shifted.diagonal(dim1=1, dim2=2).add_((1 + tolerance) * values[:, None])
        index = yield from find_nonzero(torch.linalg.cholesky_ex(shifted.mT).info)
    if len(index):
        values[index] = yield from _solve_directly(grams[index], tolerance)
    return values


def find_nonzero(mask: Tensor) -> Solver[Tensor]:
    (count,) = yield mask.count_nonzero()[None]
    return mask.bool().argsort(descending=True, stable=True)[: int(count)]


def _solve_directly(grams: Tensor, tolerance: float) -> Solver[Tensor]:
    size = grams.shape[1]
    if size == 1:
        return grams.view(-1).double()
    if size > _MAX_SQUARING_SIZE or (grams.is_cpu and grams.numel() < _MIN_BATCHED_ELEMENTS):
        return _solve_by_eigvalsh(grams)
    if size == 2 or (size == 3 and grams.dtype == torch.float32):
        return _solve_in_closed_form(grams)
    return (yield from _solve_by_repeated_squaring(grams, max(tolerance / 4, 1e-13)))


def _solve_by_eigvalsh(grams: Tensor) -> Tensor:
    nan_term = grams.sum((1, 2))  # LAPACK rejects NaN. Adding 0 times this restores it.
    # In float32 it can fail to converge on elements near underflow.
    return torch.linalg.eigvalsh(grams.double().nan_to_num_(0, 0, 0))[:, -1].add(nan_term, alpha=0)


def _solve_in_closed_form(grams: Tensor) -> Tensor:
    """Return the largest root of the characteristic polynomial of 2 × 2 or 3 × 3 matrices.

    The cubic formula loses half its digits at a double root, so it takes only float32 matrices.
    """
    elements = grams.permute(1, 2, 0).to(torch.float64, memory_format=torch.contiguous_format)
    if len(elements) == 2:
        (a, b), (_, c) = elements
        return (a + c) / 2 + torch.hypot((a - c) / 2, b)
    (a, d, e), (_, b, f), (_, _, c) = elements
    mean = (a + b + c) / 3
    a, b, c, d_sq, e_sq, f_sq = a - mean, b - mean, c - mean, d * d, e * e, f * f
    radius = ((a * a + b * b + c * c) / 6 + (d_sq + e_sq + f_sq) / 3).sqrt_()
    determinant = a * (b * c - f_sq) - b * e_sq - c * d_sq + 2 * d * e * f
    cosine = (determinant / (2 * radius**3).clamp_min_(1e-300)).clamp_(-1, 1)
    return mean + 2 * radius * (cosine.acos_() / 3).cos_()


def _solve_by_repeated_squaring(power: Tensor, tolerance: float) -> Solver[Tensor]:
    """Square the matrices G in `power` until the top eigenvalue dominates.

    For a power A = Gᵖ of unit trace and q = ‖A‖_F², the top eigenvalue lies between
    max(q, (1 + √(2q - 1)) / 2) and √q, so the result is certified. Those bounds differ by at most
    the factor √size, which limits p without any test.
    """
    size, tuning = power.shape[1], get_tuning(power.device)
    max_exponent = max(2, math.ceil(math.log2(math.log(size) / 2 / tolerance)))
    result = scale = power.new_ones(len(power), dtype=torch.float64)  # G = scale · power^(1/p)
    active, exponent = torch.arange(len(power), device=power.device), 0
    trace, spare = power.diagonal(dim1=1, dim2=2).sum(1), torch.empty_like(power)
    while True:
        divisor = (trace / _TRACE).clamp_min_(torch.finfo(power.dtype).tiny)
        scale = scale * divisor.double() ** 2.0**-exponent
        power.div_(divisor[:, None, None])
        remaining_flops = 2 * power.numel() * size * (max_exponent - exponent)
        should_test = remaining_flops > 100 * tuning.kernel_flops
        for _ in range(min(2 if should_test and exponent < 8 else 3, max_exponent - exponent)):
            power, spare, exponent = torch.bmm(power, power, out=spare), power, exponent + 1
        trace = power.diagonal(dim1=1, dim2=2).sum(1)
        if exponent == max_exponent or (should_test and exponent > 2):
            frobenius = torch.linalg.vector_norm(power, dim=(1, 2)).double()
            result[active] = scale * frobenius**2.0**-exponent
            if exponent == max_exponent:
                return result
            q = (frobenius / trace).square()
            lower = torch.where(q > 0.5, (1 + (2 * q - 1).sqrt()) / 2, q)
            index = yield from find_nonzero(q.sqrt() > lower * math.exp(2**exponent * tolerance))
            if not len(index):
                return result
            if len(index) < 0.9 * len(active):
                active, scale, trace = active[index], scale[index], trace[index]
                selected = torch.index_select(power, 0, index, out=spare[: len(index)])
                power, spare = selected, power[: len(index)]
