"""The circuit constant: the effective resistance between x and the output."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ineq.analysis.circuit import CircuitTopology, find_conducting
from ineq.autograd_nodes import Gradients
from ineq.execution import resistors
from ineq.execution.context import ExecutionContext
from ineq.execution.resistors import Resistor
from ineq.graph import Value
from ineq.linalg import network

_SHORTED = "a path with no resistor shorts it, such as a skip connection"
_SINGULAR = "its inputs are zero or linearly dependent over the positions and calls that f reads"
_ZERO_SLOPE = "a skip connection shorts it, and a slope of 0 lies between it and the join"


class CircuitElement(NamedTuple):
    call_index: int
    resistor: Resistor
    is_series: bool  # Whether all the current passes through it.


def build_elements(context: ExecutionContext) -> tuple[list[CircuitElement], list[str | None]]:
    """The resistors that carry current, and for each included call that is a wire, the reason."""
    calls, (paths, endpoints, shorted) = context.plan.included_calls, context.plan.circuit

    @cache
    def compute_deltas() -> Gradients:
        values = [use.op.output for use in context.dataflow.uses.values()] + [c.z for c in calls]
        values += [path[-1] for path in paths.values() if path]
        return context.compute_vjp(context.objective.make_probe_vjp_inputs(), values)

    def get_delta(value: Value) -> Tensor:
        return compute_deltas()[context.graph.get_edge(value)]

    unshorted = (i for i in range(len(calls)) if i not in shorted)
    built = {i: resistors.build_resistor(context, calls[i], get_delta) for i in unshorted}
    ones = context.make_zeros() + 1
    numerators = torch.stack([ones, *(built[i].numerator if i in built else ones for i in paths)])
    conducts = dict(zip(paths, find_conducting(endpoints, numerators[1:] > 0), strict=True))
    elements, reasons = list[CircuitElement](), list[str | None]([_SHORTED] * len(calls))
    # Host reads: a resistor that is a wire on all samples gets a reason, and no Jacobian.
    for i, resistor in built.items():
        call, reason = calls[i], _SHORTED
        conducting = resistor.mask_samples(conducts[i]) if i in paths else resistor
        parts = [CircuitElement(i, conducting, i not in paths)]
        if (path := paths.get(i)) and (rest := resistor.mask_samples(~conducts[i])).is_nonzero():
            moved = resistors.move_resistor_to_merge(context, call, rest, path, get_delta)
            parts, reason = [*parts, CircuitElement(i, moved, True)], _ZERO_SLOPE
        # A series layer with one call and position is included even if h = 0, as in a chain.
        if i in paths or call.position_count > 1 or call.weight.call_count > 1:
            parts = [part for part in parts if part.resistor.is_nonzero()]
        elements += parts
        reasons[i] = None if parts else reason if resistor.is_nonzero() else _SINGULAR
    return elements, reasons


def compute_dissipation(
    topology: CircuitTopology, elements: list[CircuitElement], resistances: Tensor
) -> tuple[Tensor, Tensor]:
    """Return R j² and R for `resistances` of shape `[elements, batch_size]`.

    Where open circuits disconnect x from the output, ∇ₓf is 0 and they count as wires.
    """
    parallel = [k for k, element in enumerate(elements) if not element.is_series]
    series = [k for k, element in enumerate(elements) if element.is_series]
    is_open = resistances == torch.inf
    power, is_disconnected = resistances.masked_fill(is_open, 0), is_open[series].any(0)
    if parallel:
        rows = [list(topology.merge_paths).index(elements[k].call_index) for k in parallel]
        # The second half of the batch has wires for the open circuits.
        both = resistances.new_zeros(len(topology.endpoints), 2 * resistances.shape[1])
        both[rows] = torch.cat([resistances, power], 1)[parallel]
        actual, closed = network.compute_dissipation(topology.endpoints, both).chunk(2, 1)
        is_disconnected |= actual.isnan().any(0)
        power[parallel] = closed.where(is_disconnected, actual)[rows]
    return power.masked_fill_(is_open, 0), resistances.masked_fill(is_open & is_disconnected, 0)
