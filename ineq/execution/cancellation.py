"""Find the samples whose gradient lost significant digits in the backward pass."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ineq.autograd_nodes import Edge
from ineq.execution.context import ExecutionContext
from ineq.op_rules.rule import Cancellation

# Outside these, a squared norm or the sum behind it has lost digits.
_SAFE_RANGES = {torch.float32: (1e-30, 1e30), torch.float64: (1e-300, 1e300)}
_CANCELLED_SQ = 2e-5  # A float32 gradient that shrinks this much has fewer than 5 digits left.
_FLOAT64_ERROR = 100 * torch.finfo(torch.float64).eps
CANCELLING = {Cancellation.SATURATION, Cancellation.PROJECTION}


def is_out_of_range(norms_sq: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    """For each sample. In float32 a zero may be an underflow."""
    (low, high), stacked = _SAFE_RANGES[dtype], torch.stack(list(norms_sq))
    is_safe = (stacked > low) & (stacked < high)
    return ~(is_safe | (stacked == 0) if dtype == torch.float64 else is_safe).all(0)


def has_cancelled(context: ExecutionContext, norms_sq: Mapping[Edge, Tensor]) -> Tensor:
    """For a float32 pass with at least one cancellation check."""
    return _compute_window_products(_compute_norm_ratios(context, norms_sq)).amin(0) < _CANCELLED_SQ


def estimate_rounding_error(context: ExecutionContext, norms_sq: Mapping[Edge, Tensor]) -> Tensor:
    """For a float64 pass: the relative error that its rounding may leave in the gradient."""
    ratios = _compute_norm_ratios(context, norms_sq)
    categories = [None, *(check.rule.category for check in context.plan.cancellation_checks), None]

    def get_mask(*selected: Cancellation) -> Tensor:
        return torch.tensor([c in selected for c in categories], device=ratios.device)[:, None]

    # An inactive unit's zero is exact, and so is that of a product, unless a projection caused it.
    is_rectifier, is_zero = get_mask(Cancellation.RECTIFIER), ratios == 0
    is_exact = is_rectifier | (is_zero & ~get_mask(*CANCELLING, Cancellation.RATIO))
    ratios = ratios.masked_fill(is_zero & is_rectifier, 1)
    is_far = _compute_window_products(~get_mask(Cancellation.PROJECTION, Cancellation.RATIO))
    windows = _compute_window_products(ratios).masked_fill(is_far, 1)
    return _FLOAT64_ERROR * torch.cat([ratios.masked_fill(is_exact, 1), windows]).amin(0).rsqrt()


@torch.no_grad()
def _compute_norm_ratios(context: ExecutionContext, norms_sq: Mapping[Edge, Tensor]) -> Tensor:
    """The fraction of the squared norm that each checked operator keeps, between rows of ones."""
    graph, ones, rows = context.graph, context.make_zeros() + 1, []
    for before, after, rule, inputs in context.plan.cancellation_checks:
        gain_sq = rule.compute_gain_sq(context.get_node(after.op), inputs, len(ones), context.dtype)
        rows.append(norms_sq[graph.get_edge(before)] / (norms_sq[graph.get_edge(after)] * gain_sq))
    return torch.stack([ones, *rows, ones]).fmin(ones)


def _compute_window_products(rows: Tensor) -> Tensor:
    """A normalization can make a gradient orthogonal to all that the two steps before it pass."""
    return rows[:-2] * rows[1:-1] * rows[2:]
