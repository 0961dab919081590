"""Check that each sample's output depends on that sample alone."""

from collections.abc import Sequence
from itertools import chain, compress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ineq import errors, pytree
from ineq.autograd_nodes import Edge, get_leaf_tensor
from ineq.capture.captured_graph import CapturedGraph
from ineq.capture.forward_pass import ForwardPass, IsolatedPass
from ineq.capture.model_info import SEQUENCE_LAYERS, describe_module
from ineq.errors import IneqError, make_cross_sample_error
from ineq.graph import Op
from ineq.op_rules.rule import Kind


def check_graph(forward_pass: ForwardPass, graph: CapturedGraph, needs_x: bool) -> None:
    """Check that each sample has a gradient of its own."""
    forward_pass.mode.has_unverified_layout |= bool(graph.layout.unverified)
    if needs_x and not graph.structure.inputs.x:
        raise errors.make_disconnected_error()
    if graph.mixes_samples:
        raise _diagnose_mixing(forward_pass, graph)


def check_isolated_graph(forward_pass: IsolatedPass, graph: CapturedGraph) -> None:
    """A measurement also needs a batch-major x, and no tensor from an earlier pass."""
    for value in graph.structure.graph.consumers.keys() - graph.structure.inputs.parameters:
        leaf = get_leaf_tensor(graph.nodes[value.op.index])
        if name := forward_pass.model.get_parameter_name(leaf):
            raise IneqError(
                f"The model uses a tensor that was made from {name!r} before this call, so that "
                "use cannot be traced. Compute it from the parameter inside forward()."
            )
    check_graph(forward_pass, graph, forward_pass.batch.has_x)
    if not all(map(graph.layout.is_batch_major, graph.structure.inputs.x)):
        raise _diagnose_mixing(forward_pass, graph)


def _diagnose_mixing(forward_pass: ForwardPass, graph: CapturedGraph) -> IneqError:
    structure, layout, tracker = graph.structure, graph.layout, forward_pass.tracker
    check_time_dimension(forward_pass, list(map(graph.get_edge, structure.graph.roots)))
    for value in structure.inputs.x:
        is_layer_output = tracker.x[edge := graph.get_edge(value)] is not None
        if is_layer_output and value in layout and not layout.is_batch_major(value):
            return tracker.make_batch_dim_error(edge, layout.batch_size)
    if any(op.attributes.get("training") for op in structure.ops):
        return errors.make_batch_norm_error(forward_pass.info.batch_norm or "A call of batch_norm")
    return make_cross_sample_error("A sample's output has a gradient with respect to other samples")


def check_time_dimension(forward_pass: ForwardPass, roots: Sequence[Edge]) -> None:
    """Refuse a sequence layer that takes the batch dimension for time."""
    size, info = forward_pass.batch_size, forward_pass.info
    for arguments, dim in forward_pass.mode.sequence_calls:
        shape = arguments[0].shape
        if shape[dim] != size or size == 1 or not forward_pass.depends_on_samples(arguments[0]):
            continue
        may_have_batch_dim = len(shape) == 3 and shape[1 - dim] % size == 0
        if may_have_batch_dim and (
            info.batch_norm or not forward_pass.capture_graph(roots).mixes_samples
        ):
            continue
        ids = {*map(id, pytree.flatten_tensors(arguments))}
        layers = info.find_modules(SEQUENCE_LAYERS)
        layer = next((pair for pair in layers if ids & {*map(id, pair[1].parameters())}), None)
        is_set = (layer and layer[1].batch_first) or len(shape) < 3
        raise IneqError(
            f"{describe_module(*layer) if layer else 'A recurrent or attention layer'} runs along "
            f"the dimension of the {size} samples, so it mixes samples. "
            f"{'Give it' if is_set else 'Set batch_first=True, and give it'} an input of shape "
            "[batch_size, steps, features], as batch_first=True expects."
        )


def check_batch_independence(
    forward_pass: IsolatedPass,
    graph: CapturedGraph,
    output_indices: list[int],
    sample_indices: Sequence[int],
) -> None:
    """Rerun each half of the batch reversed, to find mixing that has no gradient.

    If the graph shows all that happens to the samples, and its rules keep them separate, only their
    count or order can matter. One small batch shows that, once for each structure. That is repeated
    when an attribute changes, since a constant such as `len(x)` is not part of the structure.
    """
    size, mode = forward_pass.batch_size, forward_pass.mode
    configuration = forward_pass.model.configuration
    verified = forward_pass.info.cache.setdefault("independent", WeakKeyDictionary())

    def find_mismatches(full: IsolatedPass, subsets: list[list[int]]) -> list[int]:
        flags = []
        for indices in subsets:
            subset = full.rerun_samples(indices)
            pairs = ((full.outputs[i][indices], subset.outputs[i]) for i in output_indices)
            flags.append(torch.stack([_differs(*pair, full.dtype) for pair in pairs]).any(0))
        return list(compress(chain(*subsets), torch.cat(flags).tolist()))

    is_random = any(mode.rng_mode.is_random(forward_pass.outputs[i]) for i in output_indices)
    is_static = graph.has_structural_layout and not mode.has_untracked_use
    subsets = [[*reversed(range(size // 2))], [*reversed(range(size // 2, size))]]
    if is_static:
        subsets = [[size - 1, 0] if size > 2 else [1, 0, 1]]
        subsets *= verified.get(graph.structure) != configuration
    can_compare = subsets and output_indices and not is_random
    mismatches = find_mismatches(forward_pass, subsets) if can_compare else []
    if mismatches and forward_pass.dtype != torch.float64:  # It may be amplified rounding.
        forward_pass = forward_pass.rerun_samples([*range(size)], torch.float64)
        mismatches = find_mismatches(forward_pass, subsets)
    if mismatches and not (is_random := bool(find_mismatches(forward_pass, [[*range(size)]]))):
        sample = f"Sample {sample_indices[mismatches[0]]}"
        raise make_cross_sample_error(f"{sample} gives another output alone than in its batch")
    if is_random:
        raise IneqError(
            "The model draws random numbers even in eval mode, so it gives different outputs for "
            "the same input. Make the draws depend on self.training, or pass the noise as an input."
        )
    if is_static and subsets and sample_indices[0] != sample_indices[-1]:
        # Copies of one sample, or outputs or weights near 0, cannot show a dependence on the batch.
        flags = [forward_pass.outputs[index][-1].any() for index in output_indices]
        flags += [t.abs().amax() > 1e-3 for t in _find_gates(forward_pass, graph) if t.numel()]
        if flags and torch.stack(flags).all():
            verified[graph.structure] = configuration


def _find_gates(forward_pass: IsolatedPass, graph: CapturedGraph) -> list[Tensor]:
    """The parameters and buffers that could conceal a path: all but shifts that samples share."""
    structure, batched = graph.structure, graph.structure.batched_values
    operands = [
        value
        for op, inputs in structure.graph.inputs.items()
        for slot, value in inputs
        if not batched.isdisjoint(structure.graph.outputs[op]) and value not in batched
        if not (_is_shift(op, slot) and (op, slot) in graph.layout.unbatched_inputs)
    ]
    behind = structure.graph.get_subgraph(operands, ()).consumers
    names = (name for value, name in structure.inputs.parameters.items() if value in behind)
    buffers = filter(Tensor.is_floating_point, forward_pass.info.model.buffers())
    return [*(forward_pass.parameters[name].detach() for name in names), *buffers]


def _is_shift(op: Op, slot: int) -> bool:
    if (kind := op.rule.kind) is Kind.MATMUL:
        return slot == op.rule.matmul.bias
    return kind is Kind.ADD or (slot == 2 and kind in (Kind.CONVOLUTION, Kind.NORMALIZATION))


@torch.no_grad()
def _differs(expected: Tensor, actual: Tensor, dtype: torch.dtype) -> Tensor:
    if expected.shape[1:] != actual.shape[1:]:
        raise IneqError(
            f"A sample's output has shape {list(expected.shape[1:])} in one batch and "
            f"{list(actual.shape[1:])} in another, as when it is padded to the longest sequence. "
            "Pad it to a fixed length (total_length= in pad_packed_sequence)."
        )
    a, b = (t.reshape(len(expected), -1) for t in (expected, actual[: len(expected)]))
    magnitudes = a.nan_to_num(0, 0, 0).abs_()
    tolerance = 1e-8 if dtype == torch.float64 else 1e-5
    limits = tolerance * magnitudes.amax(1, keepdim=True).clamp_min(magnitudes.mean()) + 1e-14
    return (((a - b).abs_() > limits) | (a.isnan() != b.isnan())).any(1)
