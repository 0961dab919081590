"""An autograd graph with its plain-data description, and its batch layout."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch

from ineq import autograd_nodes, torch_private
from ineq.analysis import structure
from ineq.analysis.structure import GraphStructure
from ineq.autograd_nodes import Edge, Node, get_numel, get_shape
from ineq.capture.scaling_probe import ScalingProbe
from ineq.cleanup import CleanupStack
from ineq.graph import Graph, GraphInputs, Op, Value
from ineq.layout import BatchAxis, BatchLayout, iter_candidate_axes
from ineq.op_rules import attention, get_rule

_MAX_LAYOUT_COUNT = 16


@dataclass(frozen=True, eq=False)
class CapturedGraph:
    structure: GraphStructure
    nodes: list[Node]  # By `Op.index`.
    device: torch.device

    def get_edge(self, value: Value) -> Edge:
        return self.nodes[value.op.index], value.output_index

    @cached_property
    def layout(self) -> BatchLayout:
        """If an operator has no rule, the first call takes a few backward passes."""
        structure = self.structure
        if not (unresolved := structure.static_layout.unresolved):
            return structure.static_layout
        nodes = (self.nodes[op.index] for op in structure.opaque_ops)
        key = tuple((type(node), autograd_nodes.get_saved_integers(node)) for node in nodes)
        if key in structure.probed_layouts:
            return structure.probed_layouts[key]
        with torch_private.suspend_fx_tracing(), CleanupStack() as cleanup:
            attention.disable_fused_backward(cleanup, self.nodes)  # The probe compares bits.
            layout = structure.resolve_layout(self._make_probe(structure.root_strides, unresolved))
            is_clear = not (layout.unverified or layout.cross_sample)
            if is_clear and all(self._keeps_layout(op, layout) for op in structure.graph.order):
                if len(structure.probed_layouts) > _MAX_LAYOUT_COUNT:  # As with a seed on `ctx`.
                    structure.probed_layouts.clear()
                structure.probed_layouts[key] = layout
            return layout

    @property
    def has_structural_layout(self) -> bool:
        """Whether `layout` holds for any values in the graph."""
        return not self.layout.unresolved or self.layout in self.structure.probed_layouts.values()

    def _make_probe(self, roots: Mapping[Value, int], values: Collection[Value]) -> ScalingProbe:
        return ScalingProbe(
            roots, list(values), self.structure.batch_size, self.get_edge, self.device
        )

    def _keeps_layout(self, op: Op, layout: BatchLayout) -> bool:
        """Whether `op` alone keeps the samples separate, whatever the values in a later pass.

        In the whole graph, a factor of 0 may conceal an operator that mixes them.
        """
        structure, strides = self.structure, layout.strides
        outputs, node = structure.graph.outputs[op], self.nodes[op.index]
        inputs = {s: v for s, v in structure.graph.inputs[op] if v in structure.batched_values}
        if not inputs or not all(value in layout for value in (*outputs, *inputs.values())):
            return not inputs
        if not op.rule.is_opaque:
            pairs = product(inputs.items(), outputs)
            find = structure.find_input_stride
            return all(find(s, v, out, strides[out]) == strides[v] for (s, v), out in pairs)
        dim = dict(autograd_nodes.get_saved_integers(node)).get("dim")
        if isinstance(dim, int):
            dim, values = autograd_nodes.to_signed(dim), inputs.values()
            may_route = any(layout.get_batch_dim(v) in (dim % len(v.shape), None) for v in values)
        else:
            saved = autograd_nodes.get_saved_tensors(node)
            may_route = any(t.layout != torch.strided or not t.is_floating_point() for t in saved)
        probe = self._make_probe({value: strides[value] for value in outputs}, inputs.values())
        return not may_route and all(
            probe.find_stride(value) == strides[value] and probe.is_nonzero(value, strides[value])
            for value in inputs.values()
        )

    @property
    def mixes_samples(self) -> bool:
        x, layout = self.structure.inputs.x, self.layout
        return bool(layout.cross_sample) or not all(map(layout.has_batch_dim, x, x.values()))


def capture_graph(
    roots: Sequence[Edge],
    inputs: GraphInputs[Edge],
    batch_size: int,
    device: torch.device,
    root_strides: Mapping[Edge, int] | None = None,
) -> CapturedGraph:
    """The roots are batch-major, unless `root_strides` says otherwise."""
    graph = Graph(roots, inputs.stop_edges)
    edges = graph.consumers
    nodes = sorted(dict.fromkeys(node for node, _ in edges), key=autograd_nodes.get_sequence_number)
    indices = {node: index for index, node in enumerate(nodes)}
    references = {edge: (indices[edge[0]], edge[1]) for edge in edges}

    def describe_node(node: Node) -> structure.OpKey:
        rule, outputs = get_rule(node), autograd_nodes.get_output_metadata(node)
        return structure.OpKey(
            rule,
            tuple([tuple(output.shape) for output in outputs]),
            tuple([output.dtype for output in outputs]),
            tuple(rule.read_attributes(node).items()) if node in graph.inputs else (),
            tuple([(slot, references[edge]) for slot, edge in graph.inputs.get(node, ())]),
        )

    strides = root_strides or {root: get_numel(root) // batch_size for root in roots}
    key = structure.GraphKey(
        batch_size,
        tuple(map(describe_node, nodes)),
        tuple((references[root], strides[root]) for root in roots),
        tuple((references[edge], dim) for edge, dim in inputs.x.items() if edge in edges),
        tuple(references[edge] for edge in dict.fromkeys(inputs.auxiliary) if edge in edges),
        tuple((references[e], name) for e, name in inputs.parameters.items() if e in edges),
        tuple(references[edge] for edge in edges if edge in inputs.external),
    )
    return CapturedGraph(structure.build_structure(key), nodes, device)


def find_batch_axis(
    edge: Edge, inputs: GraphInputs[Edge], batch_size: int, device: torch.device
) -> BatchAxis | None:
    """The first axis of `edge` along which each index depends on one sample alone."""
    for axis in iter_candidate_axes(shape := get_shape(edge), batch_size):
        graph = capture_graph([edge], inputs, batch_size, device, {edge: axis.get_stride(shape)})
        sources = graph.structure.inputs.sources
        if sources and not graph.mixes_samples and all(value in graph.layout for value in sources):
            return axis
    return None
