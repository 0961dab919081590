"""The perturbation δ of a given norm that increases f most, to first order."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ineq import pytree, torch_private
from ineq.autograd_nodes import Edge, compute_vjp_by_edge, find_ancestor_nodes, get_edge, get_shape
from ineq.capture.captured_graph import find_batch_axis
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.input_tracker import Source
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, make_disconnected_error, wrap_user_errors
from ineq.graph import Graph

DEFAULT_RADIUS_FRACTION = 0.05  # Of the batch's spread.
_NO_SPREAD = (
    "All samples of the batch have the same x, so the default radius of the adversarial penalty, "
    "a fraction of their spread, is 0. Pass radius=, in the units of x."
)


class Perturbation(NamedTuple):
    deltas: dict[Edge, Tensor]  # By the edges of x that f depends on.
    spread: Tensor | None  # If it determines the radius.


class _Rows(NamedTuple):
    """One tensor of x and its gradient, with the batch dimension first."""

    x: Tensor
    gradient: Tensor
    is_valid: Tensor | None  # False at declared padding and at missing values. It broadcasts to x.
    restore_layout: Callable[[Tensor], Tensor]


def check_spread(spread: Tensor | None) -> None:
    """On CUDA this is a device-side assertion, so the host does not wait for it."""
    try:
        if spread is not None:
            torch_private.assert_async(spread != 0, _NO_SPREAD)
    except RuntimeError as error:
        if _NO_SPREAD not in str(error):
            raise
        raise IneqError(_NO_SPREAD) from None


def compute_input_gradients(forward_pass: ForwardPass, value: Tensor) -> dict[Edge, Tensor]:
    """The only inner backward pass. It builds no graph, and leaves gradient hooks active."""
    tracker = forward_pass.tracker
    if tracker.mode.aliases:
        tracker.check_no_bypass(find_ancestor_nodes([value], tracker.external))
    # Undoing a mean keeps a float16 gradient from underflowing. A power of 2 adds no rounding.
    exponent = min((forward_pass.batch_size // value.numel()).bit_length() - 1, 10)
    cotangent = torch.full_like(value, 2**exponent)
    hint = "Call ineq before backward(), and give a checkpoint use_reentrant=False."
    with CleanupStack() as cleanup:
        cleanup.disable_autocast()
        if sharding := forward_pass.info.sharding:
            sharding.suspend_reduction(cleanup)
        with wrap_user_errors("Autograd could not differentiate the model", hint, RuntimeError):
            return compute_vjp_by_edge([get_edge(value)], [cotangent], tracker.x)


def compute_perturbation(
    forward_pass: ForwardPass, value: Tensor, radius: float | Tensor | None, norm: float
) -> Perturbation:
    """`value` is f. The caller must pass the result's spread to `check_spread`."""
    if radius is None and forward_pass.batch_size == 1:
        raise IneqError(
            "The batch has one sample, so it has no spread from which to derive the radius of the "
            "adversarial penalty. Pass radius=, or drop_last=True to the DataLoader."
        )
    gradients = compute_input_gradients(forward_pass, value)
    sources = {s.edge: s for s in forward_pass.tracker.sources if s.edge in gradients}
    if not sources:
        raise make_disconnected_error()
    needs_rows = radius is None or norm == 2
    parts = [_to_rows(forward_pass, s, gradients[edge], needs_rows) for edge, s in sources.items()]
    spread = None
    if radius is None:
        # torch's modules take no mask, but a loss can mask the positions of their output.
        can_mask = not forward_pass.info.has_only_builtin_modules
        can_mask |= any(output.ndim > 2 for output in forward_pass.output_leaves)
        masks = (_find_valid_entries(part, can_mask) for part in parts)
        variances, entry_counts = zip(*map(_compute_variance, parts, masks), strict=True)
        variance = reduce(torch.add, variances)
        # A batch that is all NaN has no valid entry, and must propagate for a `GradScaler`.
        variance = variance.where(variance != 0, 0 * parts[0].x.sum(dtype=variance.dtype))
        spread = (variance if norm == 2 else variance / sum(entry_counts)).sqrt()
        radius = DEFAULT_RADIUS_FRACTION * spread
    elif isinstance(radius, Tensor):
        radius = radius.detach()
    if norm == 2:
        deltas = _scale_to_radius([part.gradient for part in parts], radius)
    else:  # sign(NaN) is 0, which would hide an overflow.
        deltas = [(part.gradient.sign() + 0 * part.gradient) * radius for part in parts]
    restored = (part.restore_layout(delta) for part, delta in zip(parts, deltas, strict=True))
    return Perturbation(dict(zip(sources, restored, strict=True)), spread)


def _scale_to_radius(gradients: list[Tensor], radius: float | Tensor) -> list[Tensor]:
    """Give each sample the Euclidean norm `radius` over all tensors, or 0 if its gradient is 0."""
    rows = [gradient.reshape(len(gradient), -1) for gradient in gradients]
    joined = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
    limits = torch.finfo(joined.dtype)
    # The square of a confident sample's gradient would underflow.
    joined = joined / joined.abs().amax(1, keepdim=True).clamp_min_(limits.tiny)
    joined *= radius / torch.linalg.vector_norm(joined, dim=1, keepdim=True).clamp_min_(limits.eps)
    pieces = joined.split_with_sizes([row.shape[1] for row in rows], 1)
    return [piece.reshape(g.shape) for piece, g in zip(pieces, gradients, strict=True)]


def _compute_variance(rows: _Rows, is_valid: Tensor | None) -> tuple[Tensor, Tensor | int]:
    """The mean over samples of ‖x - mean x‖² and of the number of entries, without padding.

    Subtracting one of the samples first makes the variance of equal samples exactly 0.
    """
    x = rows.x.to(rows.gradient.dtype)
    if is_valid is None:
        shifted = x - x[0]
        return shifted.sub_(shifted.mean(0)).square_().sum() / len(x), x.numel() // len(x)
    weights = is_valid.to(x.dtype)  # On a CPU, a product is several times faster than `where`.
    x = x.nan_to_num(0, 0, 0).mul_(weights)
    maxima = x.add(weights - 1, alpha=torch.finfo(x.dtype).max).amax(0)
    shifted, counts = x.sub_(maxima).mul_(weights), weights.sum(0)
    centered = shifted.addcmul_(weights, shifted.sum(0) / counts.clamp_min(1), value=-1)
    sample_count = weights.reshape(len(x), -1).amax(1).sum().clamp_min(1)
    entry_count = counts.sum().clamp_min(1) * (x.numel() // weights.numel())
    return centered.square_().sum() / sample_count, entry_count / sample_count


def _find_valid_entries(rows: _Rows, can_mask: bool) -> Tensor | None:
    """Padding has no gradient under any form of mask, and is at either end of a dimension."""
    shape, is_valid = rows.x.shape, rows.is_valid
    dims = range(1, len(shape)) if can_mask else [1] * (len(shape) > 2)
    magnitude = rows.gradient.abs() if dims else rows.gradient
    for dim in (dim for dim in dims if shape[dim] > 1):
        is_read = _reduce_to_positions(magnitude, dim) != 0
        counts = is_read.cumsum(1)
        is_padding = (counts == 0) | (~is_read & (counts == counts[:, -1:]))
        has_gradient = counts[:, -1:] > 0
        if dim == 1 and len(shape) > 2:
            # A sample with no gradient does not show its padding, so it is left out if two or
            # more others can give the spread and some of them are padded.
            is_padding &= (has_gradient & is_padding).any() & (has_gradient.sum() > 1)
        else:  # These may be features or pixels, which can be ignored or dead.
            is_padding &= _find_fill_value(rows.x, dim, is_padding & has_gradient)
            is_padding &= is_padding.sum() > 1
        is_data = ~is_padding.reshape([n if d in (0, dim) else 1 for d, n in enumerate(shape)])
        is_valid = is_data if is_valid is None else is_valid & is_data
    return is_valid


def _reduce_to_positions(tensor: Tensor, dim: int) -> Tensor:
    """The maximum for each sample and each index of `dim`."""
    others = [other for other in range(1, tensor.ndim) if other != dim]
    return tensor.amax(others) if others else tensor


def _find_fill_value(x: Tensor, dim: int, is_unread: Tensor) -> Tensor:
    """Where x equals the middle unread slice along `dim` of the sample that has the most."""
    counts = is_unread.cumsum(1)
    sample = counts[:, -1].argmax(0, keepdim=True)
    counts = counts.index_select(0, sample)[0]
    position = (2 * counts < counts[-1]).sum(0, keepdim=True)
    fill_value = x.index_select(0, sample).index_select(dim, position)
    return _reduce_to_positions((x - fill_value).abs_(), dim) == 0


def _to_rows(
    forward_pass: ForwardPass, source: Source, gradient: Tensor, needs_rows: bool
) -> _Rows:
    batch, x, is_valid = forward_pass.batch, source.value.detach(), None
    gradient = gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
    if source.padding and source.padding[0].shape == x.shape[:-1]:
        is_valid = torch.ne(*source.padding)[..., None]
    if not forward_pass.info.has_only_builtin_modules:  # The model may impute NaN or infinity.
        is_finite = x - x == 0
        is_valid = is_finite if is_valid is None else is_valid & is_finite
    if is_valid is not None:
        gradient = gradient.where(is_valid, 0)
    rows = _Rows(x, gradient, is_valid, lambda delta: delta)
    if not needs_rows:
        return rows
    keywords = batch.arguments[-1] if batch.arguments else None
    for argument in *batch.arguments, *(keywords.values() if isinstance(keywords, dict) else ()):
        if isinstance(argument, PackedSequence) and argument.data is source.value:
            return _unpack_rows(rows, argument)
    dim = batch.batch_dim
    if x.shape[dim:][:1] != (batch.size,) or _has_positions_first(forward_pass, source):
        name = "x" if source.layer is None else f"The output of layer {source.layer!r}"
        raise IneqError(
            f"{name} has shape {list(x.shape)}, and its dimension {dim} does not index the "
            f"{batch.size} samples, so they have no norm or spread of their own. Pass "
            "norm=math.inf and radius=, or name a layer in at= that has a row for each sample. To "
            "treat each node of a graph as a sample, pass their number as batch_size= to record."
        )
    if dim == 0:
        return rows
    is_valid = None if is_valid is None else is_valid.movedim(dim, 0)
    return _Rows(x.movedim(dim, 0), gradient.movedim(dim, 0), is_valid, lambda d: d.movedim(0, dim))


def _unpack_rows(rows: _Rows, packed: PackedSequence) -> _Rows:
    numbers = torch.arange(1, len(rows.x) + 1, device=rows.x.device)
    indices = pad_packed_sequence(packed._replace(data=numbers), batch_first=True)[0] - 1
    is_valid = (indices >= 0).reshape(*indices.shape, *[1] * (rows.x.ndim - 1))
    is_valid = is_valid if rows.is_valid is None else is_valid & rows.is_valid[indices]
    order = indices.flatten().argsort()[-len(rows.x) :]
    gradient = rows.gradient[indices].where(is_valid, 0)
    return _Rows(rows.x[indices], gradient, is_valid, lambda delta: delta.flatten(0, 1)[order])


def _has_positions_first(forward_pass: ForwardPass, source: Source) -> bool:
    """Whether dimension 0 of a layer's output indexes n positions, and not the n samples.

    The samples are then in dimension 1, or all share the output, as of a position embedding.
    """
    size, shape = forward_pass.batch_size, source.value.shape
    is_square = len(shape) > 2 and shape[1] == size
    is_ambiguous = is_square or len(shape) < 3 or shape[1] == 1
    if source.layer is None or size == 1 or forward_pass.batch.batch_dim or not is_ambiguous:
        return False
    edges = [get_edge(t) for t in forward_pass.output_leaves if t.requires_grad and t.ndim]

    def is_separate(dim: int) -> bool:
        inputs = forward_pass.inputs._replace(x={source.edge: dim}, auxiliary=())
        find = partial(find_batch_axis, inputs=inputs, batch_size=size, device=source.value.device)
        return any(map(find, edges))

    def is_broadcast() -> bool:
        graph = Graph(edges, forward_pass.inputs.stop_edges)
        shapes = map(get_shape, graph.find_descendants([source.edge]))
        return any(s[:2] == (size, size) and math.prod(s) == size * shape.numel() for s in shapes)

    def analyze() -> bool:  # A model that mixes samples has no separate dimension.
        return (is_separate(1) if is_square else is_broadcast()) and not is_separate(0)

    input_shapes = (t.shape for t in pytree.flatten_tensors(forward_pass.batch.arguments))
    key = "positions_first", source.layer, shape, *input_shapes
    return forward_pass.analyze_once(key, edges, analyze)
