"""Evaluate both sides of `|d|² ≤ (γ²/σ²)(|g|² - ⟨1,g⟩²/m - ⟨g,ŷ⟩²/m)` for every channel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ineq.api.entry_point import api_entry_point
from ineq.batchnorm.calls import BatchNormCall, capture_calls
from ineq.capture.loss_function import Function
from ineq.errors import IneqError, OutOfRangeError
from ineq.landscape.loss import open_batch_loss
from ineq.report import formatting

# Relative to `unprojected_sq`, which determines the rounding error. `lhs` and `rhs` do not, since
# they can be differences of nearly equal numbers.
RELATIVE_TOLERANCE = 1e-11
_MIN_GRAD_SQ = torch.finfo(torch.float64).tiny / torch.finfo(torch.float64).eps
_BLOCK_ELEMENTS = 2**16  # Three float64 blocks of this size fit in the CPU cache.


@dataclass(frozen=True, eq=False, repr=False)
class BatchNormReport:
    """Maps from layer name, in execution order, to a float64 tensor of shape `[num_features]`.

    `lhs` is `|d|²`, `rhs` its bound, and `unprojected_sq` is `γ²|g|²/σ²`, the value of `|d|²` if
    the batch statistics were constants. A layer's second call is named `name#2`. `skipped` maps
    each BatchNorm layer that was not measured to the reason.
    """

    lhs: dict[str, Tensor]
    rhs: dict[str, Tensor]
    unprojected_sq: dict[str, Tensor]
    skipped: dict[str, str]

    @property
    def holds(self) -> bool:
        """Whether `lhs ≤ rhs` for every channel, up to float64's rounding error."""
        return not any(map(self._count_violations, self.lhs))

    def _count_violations(self, name: str) -> int:
        tolerance = RELATIVE_TOLERANCE * self.unprojected_sq[name]
        return int((self.lhs[name] - self.rhs[name] > tolerance).sum())

    def __repr__(self) -> str:
        rows = [["layer", "units", "left", "right", "removed", "violations"]]
        for name, lhs in self.lhs.items():
            lhs_sum, rhs_sum = lhs.sum().item(), self.rhs[name].sum().item()
            unprojected_sq = self.unprojected_sq[name].sum().item()
            removed = f"{max(0, 1 - rhs_sum / unprojected_sq):.1%}" if unprojected_sq else "-"
            sides = formatting.format_number(lhs_sum), formatting.format_number(rhs_sum)
            label = formatting.format_layer_name(name)
            rows.append([label, str(len(lhs)), *sides, removed, str(self._count_violations(name))])
        verdict = "holds" if self.holds else "violated"
        header = f"|d|^2 <= (gamma/sigma)^2 (|g|^2 - <1,g>^2/m - <g,yhat>^2/m): {verdict}"
        notes = (
            f"Skipped {formatting.format_layer_name(name)}: {reason}."
            for name, reason in self.skipped.items()
        )
        return "\n".join([header, formatting.format_table(rows), *notes])


@api_entry_point
def check(model: nn.Module, x: Any, y: Any = None, *, f: Function) -> BatchNormReport:
    """Check the bound for every channel of every BatchNorm layer, without side effects.

    BatchNorm layers use the statistics of `x`, even in eval mode. Other layers keep their mode.
    `f(output)` or `f(output, y)` receives the whole batch. Per-sample values of `f` are summed.

    >>> x = torch.tensor([[1.0], [1.0], [-1.0], [-1.0]])
    >>> check(nn.BatchNorm1d(1), x, f=lambda z: z[0, 0])
    |d|^2 <= (gamma/sigma)^2 (|g|^2 - <1,g>^2/m - <g,yhat>^2/m): holds
    layer    units  left  right  removed  violations
    (model)      1   0.5    0.5    50.0%           0
    """
    with open_batch_loss(model, x, y, f) as loss:
        calls, skipped = capture_calls(loss)
        lhs, rhs, unprojected_sq = {}, {}, {}
        with torch.no_grad():
            for name, call in calls.items():
                lhs[name], rhs[name], unprojected_sq[name] = _compute_sides(name, call)
    return BatchNormReport(lhs, rhs, unprojected_sq, skipped)


def _compute_sides(name: str, call: BatchNormCall) -> Tensor:
    """Return `lhs`, `rhs` and `unprojected_sq`, stacked to shape `[3, num_features]`."""
    sides = torch.cat([_compute_block_sides(*block, call.eps) for block in _iter_blocks(call)], 1)
    if call.gamma is not None:
        sides[0 if call.d is None else 1 :] *= call.gamma.double().square()
    if not sides.sum().item() < float("inf"):
        raise IneqError(
            f"Layer {name!r} has NaN or infinity in its input or its squared gradient. Check for "
            "overflow, a point where f is not differentiable, or a constant channel with eps=0."
        )
    if call.g.dtype == torch.float64 and _has_underflowed(call, sides[2]):
        raise OutOfRangeError(
            f"The squared gradient at layer {name!r} is below the range of float64. Rescale f."
        )
    return sides.cpu()


def _has_underflowed(call: BatchNormCall, unprojected_sq: Tensor) -> bool:
    is_small = unprojected_sq < _MIN_GRAD_SQ
    if call.gamma is not None:
        is_small &= call.gamma != 0
    return bool(call.g[:, is_small].any())


def _iter_blocks(call: BatchNormCall) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield float64 copies of y, g and d in blocks of shape `[channels_per_block, m]`."""
    channel_count = call.y.shape[1]
    m = call.y.numel() // channel_count
    channels_per_block = max(1, _BLOCK_ELEMENTS // m)

    def copy_block(tensor: Tensor, start: int) -> Tensor:
        block = tensor.transpose(0, 1)[start : start + channels_per_block]
        copy = block.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        return copy.view(-1, m)

    for start in range(0, channel_count, channels_per_block):
        d = None if call.d is None else copy_block(call.d, start)
        yield copy_block(call.y, start), copy_block(call.g, start), d


def _compute_block_sides(y: Tensor, g: Tensor, d: Tensor | None, eps: float) -> Tensor:
    """Return `lhs`, `rhs` and `unprojected_sq` for γ = 1. If `d` is given, `lhs` includes γ."""
    m = y.shape[1]
    y -= y[:, :1].clone()  # The layer is shift-invariant, and a large offset loses precision.
    mean = y.mean(1)
    y -= mean[:, None]
    inverse_sigma_sq = 1 / (_compute_norms_sq(y) / m + eps)
    if d is None:
        # Rerun torch's backward kernel in float64: `rhs - lhs` is below float32's rounding error.
        statistics = torch.zeros_like(mean), inverse_sigma_sq.sqrt()
        d = torch.ops.aten.native_batch_norm_backward.default(
            g[None], y[None], None, None, None, *statistics, True, eps, [True, False, False]
        )[0][0]
    g_sq = _compute_norms_sq(g)
    removed_sq = (g.sum(1).square() + y.mul_(g).sum(1).square() * inverse_sigma_sq) / m
    bound = (g_sq - removed_sq).clamp_min(0)
    return torch.stack([_compute_norms_sq(d), bound * inverse_sigma_sq, g_sq * inverse_sigma_sq])


def _compute_norms_sq(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()
