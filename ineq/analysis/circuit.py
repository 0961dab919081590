"""The topology of the circuit: each layer is a resistor, and every other operator is a wire."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ineq.analysis.dataflow import Dataflow
from ineq.analysis.terms import AffineCall
from ineq.graph import Value
from ineq.linalg import network
from ineq.op_rules.rule import Kind

_ELEMENTWISE = Kind.ELEMENTWISE, Kind.ADD, Kind.EXPAND


class CircuitTopology(NamedTuple):
    # By the index of each call that is not in series: its path to a dominator of the output.
    merge_paths: Mapping[int, list[Value] | None]
    endpoints: list[tuple[int, int]]  # The network nodes of those calls.
    shorted: frozenset[int]  # The calls that carry no current and cannot move to a merge point.


def find_topology(dataflow: Dataflow, calls: Sequence[AffineCall]) -> CircuitTopology:
    parallel = {i: c.z for i, c in enumerate(calls) if c.z not in dataflow.output_dominators}
    paths = {index: _find_path_to_merge(dataflow, z) for index, z in parallel.items()}
    endpoints = _find_endpoints(dataflow, list(parallel.values()))
    conducts = find_conducting(endpoints, torch.ones(len(paths), 1, device="cpu"))
    pairs = zip(paths, conducts, strict=True)
    shorted = frozenset(index for index, has_current in pairs if not (paths[index] or has_current))
    return CircuitTopology(paths, endpoints, shorted)


def find_conducting(endpoints: list[tuple[int, int]], is_resistor: torch.Tensor) -> torch.Tensor:
    """The mask `[resistors, batch_size]` of those that carry current for generic resistances."""
    if not endpoints:
        return is_resistor.bool()
    k = torch.arange(2, len(endpoints) + 2, dtype=torch.float64, device=is_resistor.device)
    return network.compute_dissipation(endpoints, is_resistor * (1 + k[:, None].rsqrt())) > 1e-24


def _find_path_to_merge(dataflow: Dataflow, z: Value) -> list[Value] | None:
    """The values from `z` to a dominator of the output, if all steps are elementwise."""
    path, value, graph = [], z, dataflow.graph
    while value not in dataflow.output_dominators:
        if not (graph.has_one_use(value) and graph.consumers[value]):
            return None
        path.append(value := graph.consumers[value][0][0].output)
        is_elementwise = value.op.rule.kind in _ELEMENTWISE or dataflow.is_rearrangement(value)
        if not is_elementwise or value.numel != z.numel:
            return None
    return path if value in dataflow.layout else None


def _find_endpoints(dataflow: Dataflow, resistors: list[Value]) -> list[tuple[int, int]]:
    """The two network nodes of each of `resistors`, with all other values as wires.

    x is node 0 and the output is node 1. If a wire connects those two, all nodes are 0.
    """
    graph, excluded = dataflow.graph, set(resistors)
    values = [v for v in dataflow.dominators if v in graph.consumers] if excluded else []
    # A value connects the vertex of its operator to a vertex that all its consumers share.
    index = {item: i for i, item in enumerate(dict.fromkeys([*values, *(v.op for v in values)]), 2)}
    wires = [(index[v], 0 if v in dataflow.x else index[v.op]) for v in values if v not in excluded]
    wires += [(index[value], index[op]) for value in values for op, _ in graph.consumers[value]]
    wires += [(index[root], 1) for root in graph.roots if root in index]
    components = network.find_components(wires, len(index) + 2)
    pairs = [(components[index[value.op]], components[index[value]]) for value in resistors]
    nodes = {component: i for i, component in enumerate(sorted({0, 1}.union(*pairs)))}
    return [(nodes[a], nodes[b]) if components[1] else (0, 0) for a, b in pairs]
