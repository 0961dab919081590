"""Directed graphs of operators: autograd's own, or a description of it that holds no tensor."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ineq import autograd_nodes
from ineq.autograd_nodes import Shape

if TYPE_CHECKING:
    from ineq.op_rules.rule import OpRule


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """An autograd node as plain data."""

    index: int  # In execution order.
    rule: "OpRule"
    shapes: tuple[Shape, ...]  # Of its outputs, as are `dtypes`.
    dtypes: tuple[torch.dtype, ...]
    attributes: Mapping[str, Any]  # The saved scalars that its rule reads.

    @property
    def output(self) -> "Value":
        return Value(self, 0)


class Value(NamedTuple):
    """An autograd edge as plain data."""

    op: Op
    output_index: int

    @property
    def shape(self) -> Shape:
        return self.op.shapes[self.output_index]

    @property
    def dtype(self) -> torch.dtype:
        return self.op.dtypes[self.output_index]

    @property
    def numel(self) -> int:
        return math.prod(self.op.shapes[self.output_index])


class GraphInputs[E](NamedTuple):
    """Where a graph begins, as autograd edges or as `Value`s."""

    x: Mapping[E, int | None]  # With the batch dimension that each must have, if any.
    auxiliary: Collection[E]  # Where inputs that have no gradient first meet one.
    parameters: Mapping[E, str]
    external: Collection[E]  # Inputs whose own history is not part of the graph.

    @property
    def stop_edges(self) -> set[E]:
        return {*self.parameters, *self.external}

    @property
    def sources(self) -> set[E]:
        """Whatever depends on one of these depends on the samples."""
        return {*self.x, *self.auxiliary}


class Graph[E: tuple[Any, int]]:
    """The nodes behind `roots`, up to the edges for which `should_stop` is true."""

    def __init__(
        self,
        roots: Iterable[E],
        should_stop: Callable[[E], bool] | Collection[E] = (),
        get_inputs: Callable[[Any], Any] = autograd_nodes.get_inputs,
    ) -> None:
        should_stop = should_stop if callable(should_stop) else should_stop.__contains__
        self.roots = list(roots)
        self.inputs: dict[Any, list[tuple[int, E]]] = {}  # By node: its slots and their edges.
        self.outputs: dict[Any, list[E]] = {}
        self.consumers: dict[E, list[tuple[Any, int]]] = {root: [] for root in self.roots}
        pending, use_counts = list(self.consumers), dict[Any, int]()
        while pending:
            if should_stop(edge := pending.pop()):
                continue
            self.outputs.setdefault(node := edge[0], []).append(edge)
            if node in self.inputs:
                continue
            self.inputs[node] = get_inputs(node)
            for slot, source in self.inputs[node]:
                if source not in self.consumers:
                    self.consumers[source] = []
                    pending.append(source)
                self.consumers[source].append((node, slot))
                use_counts[source[0]] = use_counts.get(source[0], 0) + 1
        self.order = [node for node in self.inputs if node not in use_counts]  # Consumers first.
        for node in self.order:
            for _, (producer, _) in self.inputs[node]:
                use_counts[producer] -= 1
                if use_counts[producer] == 0 and producer in self.inputs:
                    self.order.append(producer)

    def get_input(self, node: Any, slot: int | None) -> E | None:
        return next((edge for index, edge in self.inputs[node] if index == slot), None)

    def has_one_use(self, edge: E) -> bool:
        return len(self.consumers[edge]) + (edge in self.roots) == 1

    def get_subgraph(self, roots: Iterable[E], stop_edges: Collection[E]) -> "Graph[E]":
        return Graph(roots, stop_edges, lambda node: self.inputs.get(node, []))

    def find_descendants(self, sources: Iterable[E]) -> set[E]:
        """`sources`, and the edges that depend on them."""
        edges = {source for source in sources if source in self.consumers}
        for node in reversed(self.order):
            if any(edge in edges for _, edge in self.inputs[node]):
                edges.update(self.outputs[node])
        return edges

    def find_dominators(self, source: E, parts: Iterable[E]) -> dict[E, tuple[E, int]]:
        """For each descendant of the `parts` of `source`: its immediate dominator and depth."""
        tree = dict.fromkeys(parts, (source, 1)) | {source: (source, 0)}
        for node in reversed(self.order):
            if inputs := [edge for _, edge in self.inputs[node] if edge in tree]:
                parent = find_common_dominator(tree, inputs)
                tree |= dict.fromkeys(self.outputs[node], (parent, tree[parent][1] + 1))
        return tree


def find_common_dominator[E](tree: Mapping[E, tuple[E, int]], edges: Sequence[E]) -> E:
    common = edges[0]
    for other in edges[1:]:
        while common != other:
            if tree[common][1] >= tree[other][1]:
                common = tree[common][0]
            else:
                other = tree[other][0]
    return common
