"""The batch size and batch dimension of a recorded call."""

from functools import partial

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ineq import pytree
from ineq.autograd_nodes import Edge, Shape, get_edge, get_shape
from ineq.capture.captured_graph import find_batch_axis
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.loss_reduction import LossGraph
from ineq.errors import IneqError
from ineq.graph import Graph
from ineq.layout import iter_candidate_axes


def infer_batch_layout(
    forward_pass: ForwardPass, loss: Tensor | None, stated: int | None
) -> tuple[int, int]:
    """The number of samples, and their dimension in x. x may have more rows, as for graphs."""
    batch, info = forward_pass.batch, forward_pass.info
    arguments = [*batch.arguments[:-1], *batch.arguments[-1].values()] if batch.arguments else []
    if packed := next((value for value in arguments if isinstance(value, PackedSequence)), None):
        return stated or int(packed.batch_sizes[0]), 0
    leaves = pytree.flatten_tensors(batch.arguments)
    x = [leaves[index] for index in batch.x_leaf_indices] or [t for t in leaves if t.ndim]
    shape = tuple([*x, *forward_pass.tracker.tensors][0].shape)
    size = stated or (shape[0] if loss is not None and loss.numel() == shape[0] > 1 else None)
    if size and size not in shape[1:]:
        return size, 0

    outputs = _find_read_outputs(forward_pass, loss)
    edges = outputs or _find_reduced_edges(forward_pass, loss)
    row_counts, calls = {get_shape(edge)[0] for edge in edges}, forward_pass.mode.sequence_calls
    dims = [
        dim
        for dim, length in enumerate(shape)
        if (length == size if size else length > 1 or dim == 0)
        and all(any(iter_candidate_axes(get_shape(edge), length)) for edge in edges)
    ]
    if not size and any(dim == 0 and args[0].shape[:2] == shape[:2] for args, dim in calls):
        # A layer reads x as [time, batch, features].
        is_single = shape[1:2] == (1,) and row_counts <= {1, shape[0]}
        dims = [1] if is_single else sorted(dims, key=lambda dim: dim != 1)
    is_clear = dims == [0] or (info.has_only_builtin_modules and not calls)
    if is_clear and row_counts == {shape[0]} and size in (None, shape[0]):
        return shape[0], 0
    find = partial(_find_separate_dim, forward_pass, shape, dims, edges)
    if edges and (dim := forward_pass.analyze_once(("x", shape, *dims), edges, find)) is not None:
        return shape[dim], dim

    # The model mixes the rows of x, as on a graph. The samples are then the rows of the output.
    row_count = min(row_counts, default=0)
    is_elsewhere = any(shape[0] in get_shape(edge)[1:] for edge in edges)
    is_graph = outputs and not (is_elsewhere or (info.batch_norm and row_count % shape[0] == 0))
    if size or (len(row_counts) == 1 and (row_count == shape[0] or is_graph)):
        return size or row_count, 0
    raise IneqError(
        f"The batch size cannot be derived: no dimension keeps the samples separate from x (shape "
        f"{list(shape)}) to the tensors that the loss reads (shapes "
        f"{[list(get_shape(edge)) for edge in edges]}). Pass batch_size= to ineq.record."
    )


def _find_read_outputs(forward_pass: ForwardPass, loss: Tensor | None) -> list[Edge]:
    """The non-scalar outputs that depend on the samples. Of several, those that `loss` reads."""
    tensors = [t for t in forward_pass.output_leaves if t.ndim and t.requires_grad and t.numel()]
    if len(tensors) > 1:
        tensors = list(filter(forward_pass.depends_on_samples, tensors))
    edges = list(map(get_edge, tensors))
    if loss is None or len(edges) < 2:
        return edges
    reached = Graph([get_edge(loss)], {*edges, *forward_pass.inputs.stop_edges}).consumers
    return [edge for edge in edges if edge in reached] or edges


def _find_reduced_edges(forward_pass: ForwardPass, loss: Tensor | None) -> list[Edge]:
    if loss is None or loss.numel() > 1:
        return [] if loss is None else [get_edge(loss)]
    return [t.reductions[-1].input for t in LossGraph(loss, forward_pass, []).terms if t.reductions]


def _find_separate_dim(
    forward_pass: ForwardPass, shape: Shape, dims: list[int], edges: list[Edge]
) -> int | None:
    for dim in dims:
        x: dict[Edge, int | None] = dict.fromkeys(forward_pass.tracker.x)
        x |= dict.fromkeys(list(x)[:1] if forward_pass.batch.x_leaf_indices else (), dim)
        arguments = forward_pass.inputs._replace(x=x), shape[dim], forward_pass.device
        if shape[dim] == 1 or all(find_batch_axis(edge, *arguments) for edge in edges):
            return dim
    return None
