"""The largest eigenvalue of each of a batch of symmetric operators, by Lanczos iteration."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from ineq.linalg.lockstep import Solver
from ineq.linalg.operators import LinearOperator
from ineq.options import get_tuning

_BREAKDOWN = 2.0**-60  # A smaller β means that the Krylov space is exhausted.
_SEED_COUNT = 8191
# Offsets from θ in tolerances: just above θ, the allowed error, and the two ends of the interval in
# which a second Ritz value indicates a cluster. Spurious copies of θ lie above that interval.
_TEST_OFFSETS = 0.01, 1, -0.2, -100


def estimate_top_eigenvalues(
    operator: LinearOperator,
    start: Tensor,
    tolerance: float,
    max_steps: int,
    both_ends: bool = False,
) -> Solver[tuple[Tensor, Tensor]]:
    """Return float64 estimates `[batch_size]`, and the indices of those that did not converge.

    `start` holds unit vectors `[batch_size, 1, size]`, and `tolerance` is relative to the
    operator's norm. Estimates converge from below, and are NaN after an overflow. With `both_ends`
    they are `[2, batch_size]`, for A and -A.
    """
    q, batch_size, end_count = start.contiguous(), len(start), 1 + both_ends
    w = operator.apply(q)
    # Working at unit scale keeps the squares inside the norms within the dtype's range.
    scale = w.abs().amax(-1, keepdim=True)
    inverse_scale = scale.clamp_min(torch.finfo(w.dtype).tiny).reciprocal_()
    w.mul_(inverse_scale)
    estimates = q.new_empty(end_count, batch_size, dtype=torch.float64)
    history, block = estimates.new_empty(0, batch_size), list[Tensor]()  # Rows α, α', β, α, ...
    active, test_count = torch.arange(batch_size, device=q.device), 0
    chebyshev_steps = math.ceil(5 / math.asinh(math.sqrt(tolerance)))  # Enough for any spectrum.
    next_test = min(8 + 2 * _get_min_block_length(operator, q), chebyshev_steps, max_steps)
    for step in range(1, max_steps + 1):
        # After one projection, rounding drives a converged estimate up by a few eps in each step.
        for _ in range(2):
            block.append(alpha := torch.linalg.vecdot(w, q)[..., None])
            w.addcmul_(alpha, q, value=-1)
        block.append(beta := torch.linalg.vector_norm(w, dim=-1, keepdim=True))
        previous, q = q, w.div_(beta.clamp_min_(_BREAKDOWN))
        if step == next_test:
            history, block = torch.cat([history, torch.stack(block).flatten(1)]), []
            alphas, betas = history[::3] + history[1::3], history[2::3]
            if both_ends:
                alphas, betas = torch.cat([alphas, -alphas], 1), betas.repeat(1, 2)
            theta, progress = _test_convergence(alphas, betas, tolerance, operator.row_count)
            estimates[:, active] = theta.view(end_count, -1)
            progress, order = progress.view(end_count, -1).amin(0).sort(stable=True)
            unconverged = [value for value in (yield progress) if value < 1]
            index, test_count = order[: len(unconverged)], test_count + 1
            if step == max_steps or not unconverged:
                break
            if len(index) < len(active):
                operator, history = operator.select_batch(index), history[:, index]
                state = q, previous, beta, inverse_scale, active
                q, previous, beta, inverse_scale, active = (t[index] for t in state)
            # Aim at the median first, and then at ever slower samples. Convergence accelerates.
            predicted = step * unconverged[len(index) >> (3 * test_count - 2)] ** -0.8
            min_length = max(_get_min_block_length(operator, q), step * test_count // 24)
            next_test = min(max(math.ceil(predicted), step + min_length), max_steps)
        w = operator.apply(q).mul_(inverse_scale).addcmul_(beta, previous, value=-1)
    return (estimates * scale.view(-1)).squeeze(0), active[index]


def _get_min_block_length(operator: LinearOperator, vectors: Tensor) -> int:
    """The count of steps that take about as long as one convergence test."""
    kernel_flops, batch_size = get_tuning(vectors.device).kernel_flops, len(vectors)
    step_flops = batch_size * operator.flop_count + (operator.kernel_count + 10) * kernel_flops
    return min(math.ceil((200 * kernel_flops + 3e5 * batch_size) / step_flops), 12)


def _test_convergence(
    alpha: Tensor, beta: Tensor, tolerance: float, size: int
) -> tuple[Tensor, Tensor]:
    """Return the top Ritz value θ of coefficients `[steps, batch_size]`, and its progress.

    The progress is 1 once θ is accepted. Otherwise it estimates the fraction of the work done.

    The start vector's weight on eigenvalues above λ > θ is at most 1 / Σ p_j(λ)², with p_j the
    Lanczos polynomials (Chebyshev-Markov-Stieltjes). At λ = θ that is the weight on θ. Unlike a
    residual, this bound holds as the basis loses orthogonality, so the basis is not stored.
    """
    nan_term = 0 * (alpha + beta).sum(0)
    is_breakdown = beta <= _BREAKDOWN  # Later steps have α = 0, which may exceed every eigenvalue.
    alpha, beta_sq = alpha[0].where(is_breakdown.cumsum(0) > is_breakdown, alpha), beta.square()
    theta = _find_top_ritz_value(alpha, beta_sq, min(tolerance / 200, 1e-7)) + nan_term
    norm = torch.maximum(alpha.abs(), beta).amax(0).maximum(theta)
    shifts = torch.stack([theta.add(norm, alpha=tolerance * offset) for offset in _TEST_OFFSETS])
    pivots = _make_pivot_function(alpha, beta_sq, len(shifts))(shifts)
    polynomials_sq = (pivots[:, :2] / beta[:, None]).cumprod(0).square_()
    top_weight, missed_weight = (1 + polynomials_sq.sum(0)).reciprocal()
    # A clustered spectrum, as with orthogonal weights, can conceal a slightly larger eigenvalue. It
    # shows as slow convergence, more weight on θ than one direction has, or a second Ritz value.
    near_count, far_count = (pivots[:, 2:] < 0).sum(0)
    clustering_factor = (top_weight * (size / 6)).maximum(2.25 * (far_count > near_count))
    clustering_factor.clamp_min_(max(1, math.sqrt(len(alpha) / 15)))
    # In units of 1 / size, the mean weight of a direction. A loose tolerance takes fewer steps, in
    # which a missed eigenvalue is less likely to appear.
    limit = (clustering_factor**-12 / 64).clamp(1e-9) if tolerance < 1e-2 else 1e-6
    limit = (top_weight / 10).clamp_max(limit / size)
    # Without its factor λ - θ, the last polynomial grows about exponentially with the step count.
    offset = math.log(size * tolerance**2)
    progress = (polynomials_sq[-1, 1].log() - offset) / (-limit.log() - offset)
    return theta, progress.nan_to_num(0).clamp(0.2, 0.99).where(missed_weight > limit, 1)


def _find_top_ritz_value(alpha: Tensor, beta_sq: Tensor, precision: float) -> Tensor:
    """Return the top eigenvalue of each tridiagonal T, at most 2 `precision` ‖T‖ too low.

    Each round of the multisection tests a grid of shifts, and keeps the interval with that value.
    """
    interval_count = max(get_tuning(alpha.device).shift_elements // alpha.shape[1], 4)
    round_count = math.ceil(-math.log(precision, interval_count))
    interval_count = math.ceil(precision ** (-1 / round_count))
    grid = torch.arange(1, interval_count, dtype=alpha.dtype, device=alpha.device)[:, None]
    lower, width = alpha.amax(0), 2 * beta_sq.amax(0).sqrt()  # Gershgorin's bound.
    compute_pivots = _make_pivot_function(alpha, beta_sq, len(grid))
    for _ in range(round_count):
        width = width / interval_count
        is_above = compute_pivots(lower.addcmul(grid, width)).amin(0) > 0
        lower.addcmul_((~is_above).sum(0), width)
    return lower


def _make_pivot_function(alpha: Tensor, beta_sq: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """Return a map from `count` shifts λ to the LDLᵀ pivots of λI - T, `[steps, count, batch]`.

    They equal β p_j / p_(j-1), and as many are negative as T has eigenvalues above λ.
    """
    pivots = alpha.new_empty(len(alpha), count, alpha.shape[1])
    rows, couplings = pivots.unbind(), beta_sq.unbind()  # Views cost as much as the arithmetic.

    def compute_pivots(shifts: Tensor) -> Tensor:
        torch.sub(shifts, alpha[:, None], out=pivots)
        for row, previous, coupling in zip(rows[1:], rows, couplings, strict=False):
            row.addcdiv_(coupling, previous, value=-1)
        return pivots

    return compute_pivots


def make_start_vector(
    size: int, dtype: torch.dtype, device: torch.device, seed: Tensor | int = 0
) -> Tensor:
    """Return a random unit vector. `seed` is an offset into fixed noise, so it can be a tensor."""
    index = torch.arange(size, device=device) + seed % _SEED_COUNT
    vector = _make_noise(size + _SEED_COUNT, device)[index].double()
    return (vector / vector.norm()).to(dtype)


@lru_cache(maxsize=16)
def _make_noise(size: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(device)
