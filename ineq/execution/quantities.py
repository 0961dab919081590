"""What a measurement can compute for one chunk: gradients, a Jacobian norm, or a constant."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ineq.analysis.plan import CancellationCheck
from ineq.analysis.terms import AffineCall, ChainClassifier, CircuitClassifier
from ineq.autograd_nodes import Edge, get_sequence_number
from ineq.capture.objective import VjpInputs
from ineq.errors import make_disconnected_error
from ineq.execution import cancellation, inequality, norms, optimal, parameter_gradients
from ineq.execution.context import ExecutionContext
from ineq.execution.jacobians import Jacobians
from ineq.execution.measurement import LayerMeasurement, Measurement
from ineq.graph import Value
from ineq.report.data import make_unique_names

type ComputeContributions = Callable[[ExecutionContext, Tensor], inequality.Contributions]


class Quantity(NamedTuple):
    name: str
    measure: Callable[[ExecutionContext, Tensor], Measurement]  # The tensor is the scale of f.
    classifier: type[ChainClassifier] | None = None
    compute_contributions: ComputeContributions | None = None


def _measure_gradients(
    context: ExecutionContext,
    scale: Tensor,
    passes: Iterable[VjpInputs],
    checks: Sequence[CancellationCheck],
    precision: torch.dtype,
    extra_values: Sequence[Value] = (),
) -> tuple[Measurement, Mapping[Edge, Tensor]]:
    """Also return the squared gradient norms at `extra_values`."""
    graph, layout = context.graph, context.dataflow.layout
    x = [value for value in context.dataflow.x if value in layout]
    values = [*dict.fromkeys([*x, *extra_values, *(value for c in checks for value in c[:2])])]
    edges, totals = list(map(graph.get_edge, values)), list[Tensor]()
    full_norm_sq, factors_sq = partial(norms.measure_norms_sq, torch.float64), list[Tensor]()

    def measure_factor(factor: Tensor) -> Tensor:
        factors_sq.append(norms.measure_norms_sq(precision, factor))
        return factors_sq[-1]

    for vjp_inputs in passes:
        deltas = context.compute_vjp(vjp_inputs, values + context.plan.gradients.delta_values)
        if graph.structure.inputs.x and deltas.keys().isdisjoint(edges[: len(x)]):
            raise make_disconnected_error()
        factors_sq.clear()
        norm_sq = cache(measure_factor)  # A weight and its bias share δ.
        rows = [norm_sq(layout.flatten(v, deltas[e])) for v, e in zip(values, edges, strict=True)]
        by_parameter = parameter_gradients.compute_norms_sq(
            context, vjp_inputs, deltas, norm_sq, full_norm_sq, torch.float64
        )
        stacked = torch.stack([*rows, *by_parameter.values(), *factors_sq, torch.ones_like(scale)])
        totals = [totals[0] + stacked if totals else stacked]
    boundaries = len(edges), len(edges) + len(by_parameter)
    at_values, of_parameters, factors = totals[0].tensor_split(boundaries)
    by_edge, error = dict(zip(edges, at_values, strict=True)), context.make_zeros()

    # The parameters' norms are float64 already, but their float32 factors can underflow.
    flags = cancellation.is_out_of_range(factors, context.dtype)
    flags |= ~(of_parameters.sum(0) + scale).isfinite()
    flags &= scale != 0  # Where f is flat, every zero is exact,
    if checks and context.dtype == torch.float64:
        error = cancellation.estimate_rounding_error(context, by_edge)
    elif checks:  # unless an output was rounded onto its target.
        saturates = any(check.rule.category in cancellation.CANCELLING for check in checks)
        flags |= cancellation.has_cancelled(context, by_edge) | ((scale == 0) & saturates)
    by_parameter = dict(zip(by_parameter, of_parameters, strict=True))
    return Measurement(scale, at_values[: len(x)].sum(0), by_parameter, error, flags), by_edge


def _get_float32_checks(context: ExecutionContext) -> Sequence[CancellationCheck]:
    return () if context.dtype == torch.float64 else context.plan.cancellation_checks


def _measure_gradient_norms(context: ExecutionContext, scale: Tensor) -> Measurement:
    passes, checks = context.objective.iter_vjp_inputs(), _get_float32_checks(context)
    return _measure_gradients(context, scale, passes, checks, context.dtype)[0]


def _measure_jacobian_norm(context: ExecutionContext, scale: Tensor) -> Measurement:
    passes, checks = [context.objective.make_probe_vjp_inputs()], _get_float32_checks(context)
    measurement, _ = _measure_gradients(context, scale, passes, checks, context.dtype)
    norm_sq = Jacobians(context).compute_output_norm_sq()
    flags = cancellation.is_out_of_range([norm_sq], context.dtype)
    return replace(measurement, input_grad_sq=norm_sq).require_float64(flags)


def _measure_optimal(context: ExecutionContext, scale: Tensor) -> Measurement:
    # With one output this bound is an equality, so both sides are summed in float64.
    passes, checks = context.objective.iter_vjp_inputs(), context.plan.cancellation_checks
    measurement, _ = _measure_gradients(context, scale, passes, checks, torch.float64)
    rhs = sum(measurement.by_parameter.values(), context.make_zeros())
    constant, error, is_coarse = optimal.compute_constant(context, rhs)
    error = measurement.relative_error + error
    by_call, flags = measure_layers(context, None)
    named = _name_layers(context, by_call)
    layers = {name: layer._replace(exclusion_reason=None) for name, layer in named.items()}
    result = replace(measurement, layers=layers, optimal_constant=constant, relative_error=error)
    return result.require_float64(flags | (is_coarse & (context.dtype != torch.float64)))


def _measure_bound(
    compute: ComputeContributions, context: ExecutionContext, scale: Tensor
) -> Measurement:
    layers, flags = measure_layers(context, compute)
    with_norm = (call for call, layer in layers.items() if layer.weight_sq is not None)
    aligned = {c: (c.z, c.h) for c in with_norm if c.h and _is_in_series(context, c)}
    values = [value for pair in aligned.values() for value in pair]
    passes, checks = context.objective.iter_vjp_inputs(), context.plan.cancellation_checks
    measurement, by_edge = _measure_gradients(context, scale, passes, checks, context.dtype, values)
    for call, pair in aligned.items():
        delta_sq, input_grad_sq = (by_edge[context.graph.get_edge(value)] for value in pair)
        layers[call] = layers[call]._replace(delta_sq=delta_sq, input_grad_sq=input_grad_sq)
    return replace(measurement, layers=_name_layers(context, layers)).require_float64(flags)


def _is_in_series(context: ExecutionContext, call: AffineCall) -> bool:
    has_batched_bias = call.op.rule.matmul.bias in context.dataflow.get_x_inputs(call.op)
    return call.z in context.dataflow.output_dominators and not has_batched_bias


def measure_layers(
    context: ExecutionContext, compute: ComputeContributions | None
) -> tuple[dict[AffineCall, LayerMeasurement], Tensor]:
    """Also return the mask of samples for which the context's dtype is too narrow."""
    layers, zeros, included = {}, context.make_zeros(), context.plan.included_calls
    for call in context.plan.calls:
        h = context.get_formula(call.use).input.flatten(1) if call.h and call.use else None
        input_sq = None if h is None else norms.measure_norms_sq(context.dtype, h)
        names = call.weight.names, call.bias.names
        layers[call] = LayerMeasurement(*names, call.exclusion_reason, input_sq=input_sq)
    checked = [zeros + 1, *(t.input_sq for t in layers.values() if t.input_sq is not None)]
    if not (compute and included):
        return layers, cancellation.is_out_of_range(checked, context.dtype)
    h_sq = [zeros if layers[call].input_sq is None else layers[call].input_sq for call in included]
    result = compute(context, torch.stack(h_sq))
    columns: Any = ([None] * len(included) if rows is None else rows for rows in result[:7])
    for call, weight, bias, J_sq, W_sq, R, in_series, wire in zip(included, *columns, strict=True):
        layers[call] = layers[call]._replace(
            exclusion_reason=wire or call.exclusion_reason,
            weight_sq=W_sq,
            jacobian_sq=J_sq if R is None else None,
            weight_contribution=weight if call.weight.is_included and not wire else None,
            bias_contribution=bias if call.bias.is_included and not wire else None,
            resistance=R,
            in_series=in_series,
        )
    flags = cancellation.is_out_of_range([*checked, *result.jacobian_sq], context.dtype)
    if result.is_ill_conditioned is not None and context.dtype != torch.float64:
        flags |= result.is_ill_conditioned
    return layers, flags


def _name_layers(
    context: ExecutionContext, layers: dict[AffineCall, LayerMeasurement]
) -> dict[str, LayerMeasurement]:
    """In execution order, with each `nn.Linear` that ran but is on no path from x to f."""
    scopes, entries = context.objective.forward_pass.scopes, []  # type: ignore[attr-defined]
    for call, layer in layers.items():
        name = scopes.get_name(number := get_sequence_number(context.get_node(call.op)))
        if call.is_shift:
            name = call.bias.names[0].removesuffix(".weight").removesuffix(".bias")
        elif not name and call.weight.names[:1] not in ((), ("weight",)):
            name = call.weight.names[0].removesuffix(".weight")  # A matmul in the top module.
        entries.append((number, name, layer))
    names = {name for _, name, _ in entries}
    unreached = LayerMeasurement(exclusion_reason="it is not on a path from x to f")
    entries += [(n, name, unreached) for n, name in scopes.linear_calls if name not in names]
    entries.sort(key=lambda entry: entry[0])
    return dict(zip(make_unique_names(e[1] for e in entries), (e[2] for e in entries), strict=True))


GRADIENT_NORMS = Quantity("gradient norms", _measure_gradient_norms)
JACOBIAN_NORM = Quantity("Jacobian norm", _measure_jacobian_norm)
OPTIMAL = Quantity("optimal", _measure_optimal, ChainClassifier)
CONSTANTS = {
    name: Quantity(name, partial(_measure_bound, compute), classifier, compute)
    for name, classifier, compute in (
        ("published", ChainClassifier, inequality.compute_published),
        ("layerwise", ChainClassifier, inequality.compute_layerwise),
        ("circuit", CircuitClassifier, inequality.compute_circuit),
    )
} | {"optimal": OPTIMAL}
