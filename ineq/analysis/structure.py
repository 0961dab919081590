"""The hashable description of a graph, and the batch layout that follows from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import torch

from ineq.autograd_nodes import Shape
from ineq.graph import Graph, GraphInputs, Op, Value
from ineq.layout import BatchLayout, find_batch_dim, iter_candidate_axes
from ineq.op_rules.rule import UNBATCHED, Kind, OpRule

CACHE_SIZE = 64

type Reference = tuple[int, int]  # An index into `GraphKey.ops`, and an output of that op.


class OpKey(NamedTuple):
    rule: OpRule
    shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...]
    attributes: tuple[tuple[str, Any], ...]
    inputs: tuple[tuple[int, Reference], ...]


class GraphKey(NamedTuple):
    """Everything that an analysis may depend on. The last four fields are `GraphInputs`."""

    batch_size: int
    ops: tuple[OpKey, ...]
    roots: tuple[tuple[Reference, int], ...]  # With their sample strides.
    x: tuple[tuple[Reference, int | None], ...]
    auxiliary: tuple[Reference, ...]
    parameters: tuple[tuple[Reference, str], ...]
    external: tuple[Reference, ...]


class LayoutProbe(Protocol):
    """Measures what no rule gives."""

    def find_stride(self, value: Value) -> int | None: ...
    def is_nonzero(self, value: Value, stride: int) -> bool: ...
    def is_separate(self, value: Value) -> bool: ...


@dataclass(frozen=True, eq=False)
class GraphStructure:
    batch_size: int
    ops: list[Op]
    graph: Graph[Value]
    inputs: GraphInputs[Value]
    root_strides: Mapping[Value, int]
    # Those that no value can change, by the types and saved integers of `opaque_ops`.
    probed_layouts: dict[Any, BatchLayout] = field(default_factory=dict)

    @cached_property
    def opaque_ops(self) -> list[Op]:
        """Those whose rule does not say what happens to the batch dimension."""
        return [op for op in self.graph.order if op.rule.is_opaque and self.graph.inputs[op]]

    @cached_property
    def batched_values(self) -> set[Value]:
        return self.graph.find_descendants(self.inputs.sources)

    @cached_property
    def static_layout(self) -> BatchLayout:
        """From the rules alone."""
        values, batch_size = self.graph.consumers, self.batch_size
        if batch_size == 1:
            return BatchLayout(1, {v: v.numel for v in values if not v.dtype.is_complex})
        layout, unbatched = self._propagate(None, frozenset())
        non_leaves = {v for v in values if self.graph.inputs.get(v.op) or v in self.inputs.external}
        candidates = {v for v in non_leaves - unbatched if get_candidate_strides(v, batch_size)}
        unresolved = (candidates | self.inputs.sources) - layout.strides.keys()
        return replace(layout, unresolved=frozenset(unresolved))

    def resolve_layout(self, probe: LayoutProbe) -> BatchLayout:
        unresolved = self.static_layout.unresolved
        # Only `find_stride` tolerates the rounding of a kernel that sums in a varying order.
        sources = unresolved & self.inputs.sources
        cross_sample = (v for v in sources if not (probe.find_stride(v) or probe.is_separate(v)))
        return replace(self._propagate(probe, unresolved)[0], cross_sample=frozenset(cross_sample))

    def _propagate(
        self, probe: LayoutProbe | None, unresolved: frozenset[Value]
    ) -> tuple[BatchLayout, set[Value]]:
        """Pass strides from the roots to the inputs. Also return the unbatched values."""
        graph, strides, unbatched_inputs = self.graph, dict[Value, int](), set()
        proposals: dict[Value, set[int | None]] = {v: {s} for v, s in self.root_strides.items()}
        unbatched, unverified = set(), set()

        def resolve_stride(value: Value) -> None:
            stride = next(iter(proposals[value])) if len(proposals[value]) == 1 else None
            if stride == UNBATCHED:
                stride = None
                unbatched.update({value} - self.batched_values)
            if probe and value in unresolved:
                stride = stride or probe.find_stride(value)
                if stride and not probe.is_nonzero(value, stride):
                    unverified.add(value)
            if stride:
                strides[value] = stride

        for op in graph.order:
            for output in graph.outputs[op]:
                resolve_stride(output)
                for slot, value in graph.inputs[op]:
                    stride = UNBATCHED if output in unbatched else None
                    if output in strides:
                        stride = self.find_input_stride(slot, value, output, strides[output])
                    proposals.setdefault(value, set()).add(stride)
                    if stride == UNBATCHED:
                        unbatched_inputs.add((op, slot))
        for value in graph.consumers:
            if value not in graph.outputs.get(value.op, ()):
                resolve_stride(value)
        fields = frozenset(unbatched_inputs), unresolved, frozenset(unverified)
        return BatchLayout(self.batch_size, strides, *fields), unbatched

    def find_input_stride(self, slot: int, input: Value, output: Value, stride: int) -> int | None:
        op, before, after = output.op, input.shape, output.shape
        if input.dtype.is_complex or op.rule.kind is Kind.RESHAPE:
            return None if input.dtype.is_complex else stride
        is_flat = after == (self.batch_size, stride)
        dim = 0 if is_flat else find_batch_dim(after, stride, self.batch_size)
        input_dim = None if dim is None else op.rule.find_input_dim(op, slot, before, after, dim)
        if dim is None or input_dim is None or input_dim == UNBATCHED:
            return input_dim
        if before[input_dim] != after[dim] or 0 in before:
            return None
        return stride // math.prod(after[dim + 1 :]) * math.prod(before[input_dim + 1 :])


def get_candidate_strides(value: Value, batch_size: int) -> list[int]:
    if not value.numel or value.numel % batch_size or value.dtype.is_complex:
        return []
    strides = (a.get_stride(value.shape) for a in iter_candidate_axes(value.shape, batch_size))
    return list(dict.fromkeys([value.numel // batch_size, *strides]))


@lru_cache(CACHE_SIZE)
def build_structure(key: GraphKey) -> GraphStructure:
    ops = [Op(i, k.rule, k.shapes, k.dtypes, dict(k.attributes)) for i, k in enumerate(key.ops)]

    def resolve(reference: Reference) -> Value:
        return Value(ops[reference[0]], reference[1])

    def get_inputs(op: Op) -> list[tuple[int, Value]]:
        return [(slot, resolve(reference)) for slot, reference in key.ops[op.index].inputs]

    roots = {resolve(reference): stride for reference, stride in key.roots}
    inputs = GraphInputs(
        {resolve(reference): dim for reference, dim in key.x},
        list(map(resolve, key.auxiliary)),
        {resolve(reference): name for reference, name in key.parameters},
        set(map(resolve, key.external)),
    )
    graph = Graph([resolve(root) for root, _ in key.roots], inputs.stop_edges, get_inputs)
    return GraphStructure(key.batch_size, ops, graph, inputs, roots)
