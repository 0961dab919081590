"""A layer as a resistor: a matrix M for which ‖∇_θ f‖ ≥ ‖M ∂f/∂s‖ at a tensor s, for every f."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ineq.analysis.terms import AffineCall
from ineq.autograd_nodes import compute_vjp
from ineq.execution.context import ExecutionContext
from ineq.graph import Value
from ineq.linalg import operators
from ineq.linalg.operators import DiagonalOperator, KroneckerOperator, LinearOperator
from ineq.op_rules.gradients import EmbeddingGradient, split_by_position
from ineq.op_rules.rule import Kind

_SINGULAR_RCOND = 1e-10  # G's smallest eigenvalue over its largest.
_FLOAT32_RCOND = 1e-6  # Below this, float32 gives M fewer than four digits.

type GetDelta = Callable[[Value], Tensor]


class Resistor(NamedTuple):
    """R = `numerator` / ‖factors · ∂s/∂x‖₂², for each sample. A numerator of 0 is a wire."""

    s: Value
    numerator: Tensor
    factors: list[LinearOperator]
    weight_fraction: Tensor  # The fraction of R that is attributed to the weight.
    bias_fraction: Tensor  # Stored because 1 - `weight_fraction` cancels for a large h.
    is_ill_conditioned: Tensor
    position_mask: Tensor | None  # `[batch_size, positions]`: where ∂f/∂z is not 0.

    def mask_samples(self, mask: Tensor) -> "Resistor":
        """Return a copy that is a wire where `mask` is false."""
        return self._replace(numerator=self.numerator.where(mask, 0))

    def is_nonzero(self) -> bool:
        return bool(self.numerator.any())


def build_resistor(context: ExecutionContext, call: AffineCall, get_delta: GetDelta) -> Resistor:
    """Build the resistor at z, with MᵀM = G = HHᵀ + 11ᵀ on the position dimension."""
    shared_sq, dtype = context.make_zeros(), context.dtype
    has_weight, has_bias = (t.is_included and t.call_count == 1 for t in (call.weight, call.bias))
    is_ill_conditioned = shared_sq.bool()
    if call.weight.call_count > 1:
        shared_sq, is_ill_conditioned = _compute_shared_min_eigenvalue(context, call, get_delta)
    h, weight_sq = None, shared_sq
    if has_weight:
        h = context.get_formula(call.use).input.reshape(context.batch_size, call.position_count, -1)
        weight_sq = torch.linalg.vector_norm(h, dim=(1, 2), dtype=torch.float64) ** 2 / h.shape[1]
    mask = None
    if call.position_count > 1:
        mask = context.split_by_position(call, get_delta(call.z)).any(2)
    numerator, factors = weight_sq + has_bias, list[LinearOperator]()
    weight, bias = ((part / numerator).nan_to_num(0) for part in (weight_sq, has_bias))
    if call.use and call.use.formula is EmbeddingGradient:
        numerator = numerator * context.get_formula(call.use).has_distinct_rows(mask)
    if mask is not None:
        gather = _build_position_gather(context, call, [])
        width = gather.size // call.position_count
        if call.is_shift or not (has_weight or has_bias):  # G is a multiple of I.
            factors = [DiagonalOperator(mask[:, None, gather.index.argsort() // width].to(dtype))]
        else:
            whitening, rcond = _compute_whitening(h, has_bias, shared_sq, mask)
            is_invertible, needs_float64 = _classify_conditioning(rcond)
            scale = whitening.abs().amax((1, 2), keepdim=True)
            scale = scale.where(scale > 0, 1)  # With an empty mask, it is an open circuit.
            numerator = scale.flatten().pow(-2).where(is_invertible, 0)
            is_ill_conditioned |= needs_float64
            factors = [gather, KroneckerOperator((whitening / scale).to(dtype), width)]
    return Resistor(call.z, numerator, factors, weight, bias, is_ill_conditioned, mask)


def move_resistor_to_merge(
    context: ExecutionContext,
    call: AffineCall,
    resistor: Resistor,
    path: list[Value],
    get_delta: GetDelta,
) -> Resistor:
    """Move `resistor` to s = `path[-1]`. There ∂f/∂z = D ∂f/∂s, so M D replaces M."""
    s, mask = path[-1], resistor.position_mask
    ones = torch.ones(s.shape, dtype=s.dtype, device=context.graph.device)
    (slopes,) = compute_vjp([context.graph.get_edge(s)], [ones], [context.graph.get_edge(call.z)])
    D = context.split_by_position(call, slopes).to(context.dtype)
    mask_at_s = torch.ones_like(D[..., :1], dtype=torch.bool)
    if mask is not None:  # A zero in D or an underflow can mask a position at z but not at s.
        delta = _reshape_as_z(call, path, get_delta(s))
        mask_at_s = context.split_by_position(call, delta).any(2, keepdim=True)
        D = D * mask[..., None]
    minimum = D.abs().where(mask_at_s, torch.inf).amin((1, 2), keepdim=True).nan_to_num(0, 1)
    resistor = resistor._replace(s=s, numerator=resistor.numerator * minimum.view(-1).double() ** 2)
    # Host read: with |D| constant, as in a residual block, one dense pass serves all layers.
    if mask is None and (D.abs() == minimum).all():
        return resistor
    inverse = (minimum / D).where(mask_at_s, 0).nan_to_num(0, 0, 0).reshape(len(D), 1, -1)
    whitening = [factor for factor in resistor.factors if isinstance(factor, KroneckerOperator)]
    gather = _build_position_gather(context, call, path)
    return resistor._replace(factors=[gather, DiagonalOperator(inverse), *whitening])


def _reshape_as_z(call: AffineCall, path: list[Value], tensor: Tensor) -> Tensor:
    """Undo the reshapes and transposes along `path` on `tensor`."""
    for (op, _), before in zip(path[::-1], [call.z, *path][-2::-1], strict=True):
        if op.rule.kind is Kind.TRANSPOSE and tensor.ndim:
            tensor = tensor.movedim(tuple(range(tensor.ndim)), op.attributes["permutation"])
        tensor = tensor.reshape(before.shape)
    return tensor


def _build_position_gather(
    context: ExecutionContext, call: AffineCall, path: list[Value]
) -> operators.GatherOperator:
    """Return the permutation of a sample at the end of `path` into `[positions, outputs]` order."""
    s = [call.z, *path][-1]
    indices = torch.arange(s.numel // context.batch_size, device=context.graph.device)
    at_s = context.dataflow.layout.unflatten(s, indices.expand(context.batch_size, -1))
    at_z = context.split_by_position(call, _reshape_as_z(call, path, at_s))
    return operators.GatherOperator(at_z[0].flatten(), len(indices))


def _gather_rows(
    h: Tensor | None, has_bias: bool, mask: Tensor, max_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows of [H 1] in `mask`, zero-padded, with their positions and a padding mask.

    A sample with more than `max_rows` of them gets none.
    """
    mask = mask & (mask.sum(1, keepdim=True) <= max_rows)
    row_count = max(1, int(mask.sum(1).max()))  # Host read: the factorisations cost its cube.
    index = mask.argsort(dim=1, descending=True, stable=True)[:, :row_count]
    is_valid = mask.gather(1, index).double()
    columns = [] if h is None else [h.take_along_dim(index[..., None], 1).double()]
    rows = torch.cat([*columns, has_bias * is_valid[..., None]], 2).mul_(is_valid[..., None])
    return rows.nan_to_num_(0, 0, 0), index, is_valid


def _factor_gram(rows: Tensor, diagonal: Tensor) -> Tensor:
    """Return R with RᵀR = rows rowsᵀ + diag(diagonal)². Forming G would lose twice the digits."""
    return torch.linalg.qr(torch.cat([rows, torch.diag_embed(diagonal)], 2).mT, mode="r").R


def _classify_conditioning(rcond: Tensor) -> tuple[Tensor, Tensor]:
    """Return the masks of where G is invertible, and of where that requires float64."""
    return rcond > _SINGULAR_RCOND, (rcond > _SINGULAR_RCOND) & (rcond < _FLOAT32_RCOND)


def _compute_whitening(
    h: Tensor | None, has_bias: bool, shared_sq: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `[batch_size, rank, positions]` matrices equivalent to G^(-1/2), and G's rcond."""
    # Host read: if G has no multiple of I, its rank bounds the size of the factorisations.
    max_rows = mask.shape[1] if shared_sq.any() else has_bias + (0 if h is None else h.shape[2])
    rows, index, is_valid = _gather_rows(h, has_bias, mask, max_rows)
    R = _factor_gram(rows, shared_sq[:, None].sqrt() * is_valid + (1 - is_valid))
    scale = torch.linalg.vector_norm(R, dim=1).reciprocal().nan_to_num(0, 0)
    _, values, Vh = torch.linalg.svd((R * scale[:, None]).nan_to_num(0, 0, 0))
    rcond = (values[:, -1] / values[:, 0]).square() * (is_valid.sum(1) == mask.sum(1))
    inverse = Vh / values.clamp_min(_SINGULAR_RCOND)[..., None] * (scale * is_valid)[:, None]
    whitening = inverse.new_zeros(*inverse.shape[:2], mask.shape[1])
    return whitening.scatter_(2, index[:, None].expand_as(inverse), inverse), rcond


def _compute_shared_min_eigenvalue(
    context: ExecutionContext, call: AffineCall, get_delta: GetDelta
) -> tuple[Tensor, Tensor]:
    """Return the smallest eigenvalue of G over all calls of the weight, and if it needs float64."""
    uses = context.dataflow.get_direct_uses(call.weight.names[0]) or ()
    formulas = [context.get_formula(use) for use, _ in uses]
    inputs = [f.input.reshape(context.batch_size, -1, f.input.shape[-1]) for f in formulas]
    masks = [torch.ones_like(h[..., 0], dtype=torch.bool) for h in inputs]
    for i, f in enumerate(formulas):
        if inputs[i].shape[1] > 1:
            delta = split_by_position(f.op, get_delta(f.op.output), f.by_columns, f.layout)
            masks[i] = delta.any(2)
    h, has_bias = torch.cat(inputs, 1), call.bias.call_count > 1
    rows, _, is_valid = _gather_rows(h, has_bias, torch.cat(masks, 1), h.shape[2] + has_bias)
    max_norm = torch.linalg.vector_norm(rows, dim=2).amax(1, keepdim=True).nan_to_num(0, 0)
    values = torch.linalg.svdvals(_factor_gram(rows, (1 - is_valid) * max_norm).nan_to_num(0, 0, 0))
    is_invertible, needs_float64 = _classify_conditioning((values[:, -1] / values[:, 0]).square())
    return values[:, -1].square() * is_invertible, needs_float64
