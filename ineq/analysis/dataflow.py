"""How x and the parameters flow through a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from ineq.analysis.structure import GraphStructure
from ineq.graph import Graph, Op, Value, find_common_dominator
from ineq.layout import BatchLayout
from ineq.op_rules.gradients import ParameterGradient
from ineq.op_rules.rule import Kind

ALL_OF_X: Any = Value(None, 0)  # type: ignore[arg-type]  # It precedes each tensor of x.


class ParameterUse(NamedTuple):
    """An unbatched operand, made from parameters, whose per-sample gradient has a closed form."""

    op: Op
    slot: int
    operand: Value
    formula: type[ParameterGradient]
    is_outer_product: bool


class ParameterSource(NamedTuple):
    names: list[str]  # The parameters behind a value.
    path: list[Value] | None  # If it only rearranges one parameter: the values back to that.
    is_normalized: bool = False  # Whether a fused normalization is on the way.


@dataclass(frozen=True, eq=False)
class Dataflow:
    structure: GraphStructure
    layout: BatchLayout
    read_by_f: frozenset[str]  # The parameters that f reads directly.
    _sources: dict[Value, ParameterSource] = field(default_factory=dict)

    @property
    def graph(self) -> Graph[Value]:
        return self.structure.graph

    @property
    def parameters(self) -> Mapping[Value, str]:
        return self.structure.inputs.parameters

    @property
    def batch_size(self) -> int:
        return self.layout.batch_size

    @cached_property
    def x(self) -> list[Value]:
        """For token ids, which have no gradient, the first lookups take the role of x."""
        return list(self.structure.inputs.x or self.structure.inputs.auxiliary)

    @property
    def source(self) -> Value:
        return self.x[0] if len(self.x) == 1 else ALL_OF_X

    @cached_property
    def dominators(self) -> dict[Value, tuple[Value, int]]:
        """Its keys are the values that depend on x."""
        return self.graph.find_dominators(self.source, self.x)

    @cached_property
    def output_dominators(self) -> set[Value]:
        """The values that every path from x to the outputs passes."""
        roots = [root for root in self.graph.roots if root in self.dominators]
        value, values = find_common_dominator(self.dominators, roots or [self.source]), set()
        while value not in values:
            values.add(value)
            value = self.dominators[value][0]
        return values

    def find_batched_dominator(self, value: Value) -> Value:
        """The nearest dominator of `value` that has a verified batch dimension."""
        while True:
            value = self.dominators[value][0]
            is_verified = value in self.layout and value not in self.layout.unverified
            if is_verified or value in (self.source, *self.x):
                return value

    def find_dominator_path(self, start: Value, end: Value) -> list[Value] | None:
        """The batched dominators after `start` up to `end`, or None if `start` is not one."""
        path = []
        while end != start:
            if end == self.source:
                return None
            path.append(end)
            end = self.find_batched_dominator(end)
        return path[::-1]

    def get_x_inputs(self, op: Op) -> dict[int, Value]:
        """The inputs of `op` that depend on x, by slot."""
        return {slot: value for slot, value in self.graph.inputs[op] if value in self.dominators}

    @cached_property
    def routed_values(self) -> set[Value]:
        """The values between a selection of rows by index and the operator that puts them back.

        They have a row for each sample only in a batch whose samples happen to be routed alike.
        """
        graph, selected, routed = self.graph, set[Value](), set[Value]()
        for op in reversed(graph.order):
            inputs = [value for _, value in graph.inputs[op] if value in selected]
            selects = op.rule.kind is Kind.GATHER and op.attributes.get("dims") == (0,)
            if inputs and (selects or op.rule.kind is Kind.SCATTER):
                stop_edges = graph.consumers.keys() - selected
                routed.update(graph.get_subgraph(inputs, stop_edges).consumers)
            elif inputs or (selects and self.get_x_inputs(op)):
                selected.update(graph.outputs[op])
        return routed & selected

    @cached_property
    def uses(self) -> dict[tuple[Op, int], ParameterUse]:
        """By operator and slot. No use is behind another."""
        uses, behind_use = {}, set[Value]()
        for op in self.graph.order:
            is_behind = not behind_use.isdisjoint(self.graph.outputs[op])
            for slot, value in self.graph.inputs[op]:
                if not is_behind and (use := self._find_use(op, slot, value)):
                    uses[op, slot] = use
                if is_behind or (op, slot) in uses:
                    behind_use.add(value)
        return uses

    def _find_use(self, op: Op, slot: int, value: Value) -> ParameterUse | None:
        is_unbatched = self.batch_size == 1 or (op, slot) in self.layout.unbatched_inputs
        if value in self.structure.batched_values or value.dtype.is_complex or not is_unbatched:
            return None
        has_rows = op.output in self.layout and op.output.numel
        if not (has_rows and (formula := op.rule.select_gradient(op, slot, self.layout))):
            return None
        return ParameterUse(op, slot, value, formula, formula.is_outer_product(op, self.batch_size))

    @cached_property
    def parameters_without_rule(self) -> set[str]:
        """Those that some path from f reaches without passing a `ParameterUse`."""
        graph, reached = self.graph, set(self.graph.roots)
        for op in graph.order:
            if not reached.isdisjoint(graph.outputs[op]):
                reached.update(v for slot, v in graph.inputs[op] if (op, slot) not in self.uses)
        return {n for value, n in self.parameters.items() if value in reached} | self.read_by_f

    @cached_property
    def uses_by_parameter(self) -> dict[str, list[ParameterUse]]:
        uses: dict[str, list[ParameterUse]] = {}
        for use in self.uses.values():
            for name in self.get_source(use.operand).names:
                uses.setdefault(name, []).append(use)
        return uses

    def get_direct_uses(self, name: str) -> list[tuple[ParameterUse, bool]] | None:
        """All uses of a parameter and whether each transposes it, if their factors add up."""
        uses, results = self.uses_by_parameter.get(name, []), []
        for use in uses:
            path, is_transposed = self.get_source(use.operand).path, False
            is_alike = use.is_outer_product == uses[0].is_outer_product
            if path is None or not is_alike or name in self.parameters_without_rule:
                return None
            for after, before in pairwise(path if uses[1:] else ()):
                if after.op.rule.kind is not Kind.TRANSPOSE:
                    if use.is_outer_product and after.shape != before.shape:
                        return None
                elif use.is_outer_product and len(after.shape) == 2:
                    is_transposed ^= after.op.attributes["permutation"] == (1, 0)
                else:
                    return None
            results.append((use, is_transposed))
        return results

    def get_source(self, value: Value) -> ParameterSource:
        if value not in self._sources:
            self._sources[value] = self._find_source(value)
        return self._sources[value]

    def _find_source(self, value: Value) -> ParameterSource:
        path = [value]
        while self.is_rearrangement(value):
            path.append(value := self.graph.inputs[value.op][0][1])
        if value in self.parameters:
            return ParameterSource([self.parameters[value]], path)
        behind = self.graph.get_subgraph([value], self.structure.inputs.stop_edges)
        names = [name for leaf, name in self.parameters.items() if leaf in behind.consumers]
        is_normalized = any(op.rule.kind is Kind.NORMALIZATION for op in behind.order)
        return ParameterSource(names, None, is_normalized)

    def is_rearrangement(self, value: Value) -> bool:
        """Whether `value` holds each element of its operator's input exactly once."""
        if value not in self.graph.outputs.get(value.op, ()):
            return False
        if value.op.rule.kind is Kind.EXPAND:
            return value.shape == self.graph.inputs[value.op][0][1].shape
        return value.op.rule.kind in (Kind.RESHAPE, Kind.TRANSPOSE)
