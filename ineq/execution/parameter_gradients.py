"""Reduce per-sample parameter gradients, by the three methods of a `GradientPlan`."""

import re
import warnings
from collections.abc import Sequence
from functools import cache, partial
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from ineq import autograd_nodes, pytree
from ineq.autograd_nodes import Edge, Gradients, compute_vjp, get_edge, get_shape
from ineq.capture.forward_pass import IsolatedPass
from ineq.capture.objective import CallableObjective, VjpInputs
from ineq.cleanup import CleanupStack
from ineq.execution import norms
from ineq.execution.context import ExecutionContext
from ineq.execution.norms import Reduce, map_in_chunks
from ineq.graph import Value
from ineq.op_rules.gradients import GradientFactors

_VMAP_FALLBACK_FILTER = "ignore", re.compile("There is a performance drop"), Warning, None, 0
MIN_EFFICIENT_ELEMENTS = 2**15  # A backward pass over fewer activations is no faster.


def silence_vmap_fallback(cleanup: CleanupStack) -> None:
    cleanup.patch([(warnings, "filters", [_VMAP_FALLBACK_FILTER, *warnings.filters])])


def compute_norms_sq(
    context: ExecutionContext,
    vjp_inputs: VjpInputs,
    deltas: Gradients,
    norm_sq: Reduce,
    full_norm_sq: Reduce,
    precision: torch.dtype,
) -> dict[str, Tensor]:
    """‖∇_p f‖² for each parameter p that reaches f.

    `norm_sq` gets factors, and `full_norm_sq` full gradients. Sums over positions have `precision`.
    """
    norms_sq, separate_sq = {}, {}
    for name in context.plan.gradients.closed_form:
        left, right = _compute_factors(context, name, deltas)
        if right is None or left.ndim == 2:
            norms_sq[name] = norm_sq(left) if right is None else norm_sq(left) * norm_sq(right)
            continue
        dtype = torch.promote_types(left.dtype, torch.float32)
        total, separate = norms.compute_outer_product_norm_sq(left, right, dtype)
        norms_sq[name] = total.to(precision)
        if dtype.itemsize < precision.itemsize:
            separate_sq[name] = separate
    if separate_sq:
        totals = torch.stack([norms_sq[name] for name in separate_sq])
        floors = (torch.stack(list(separate_sq.values())) / 30).clamp_min(1e-20)
        is_inexact = ~((totals > floors) & (totals < 1e30)).all(1)
        for name in compress(separate_sq, is_inexact.tolist()):  # One host read for all layers.
            left, right = _compute_factors(context, name, deltas)
            assert right is not None
            norms_sq[name], _ = norms.compute_outer_product_norm_sq(left, right, precision)
    norms_sq |= reduce_reparametrized(context, [deltas], full_norm_sq)
    return norms_sq | reduce_fallback(context, [vjp_inputs], full_norm_sq)


def compute_closed_form_gram(context: ExecutionContext, passes: list[Gradients]) -> Tensor | int:
    """The inner products `[batch_size, k, k]` of the gradients of k backward passes."""
    compute_gram = cache(norms.compute_gram)  # A weight and its bias share δ.
    total: Tensor | int = 0
    for name in context.plan.gradients.closed_form:
        factors = [_compute_factors(context, name, deltas) for deltas in passes]
        lefts, rights = zip(*factors, strict=True)
        if rights[0] is None:
            total = total + compute_gram(*lefts)
        elif lefts[0].ndim == 2:
            total = total + compute_gram(*lefts) * compute_gram(*rights)
        else:
            total = total + norms.compute_outer_product_gram(factors)
    return total


def _compute_factors(context: ExecutionContext, name: str, deltas: Gradients) -> GradientFactors:
    uses = context.plan.gradients.closed_form[name]
    formulas = [context.get_formula(use) for use, _ in uses]
    if len(uses) == 1:
        return formulas[0].compute_norm_factors(deltas[formulas[0].node, 0])
    factors = [formula.compute_factors(deltas[formula.node, 0]) for formula in formulas]
    if factors[0].right is None:
        return GradientFactors(torch.stack([left for left, _ in factors]).sum(0))
    pairs = (f[::-1] if transposes else f for f, (_, transposes) in zip(factors, uses, strict=True))
    sides = zip(*pairs, strict=True)
    return GradientFactors(*(torch.cat([*map(_add_positions, side)], 1) for side in sides))


def reduce_reparametrized(
    context: ExecutionContext, passes: Sequence[Gradients], reduce: Reduce
) -> dict[str, Tensor]:
    """Build the gradients of the unbatched operands for a few samples, and backpropagate those."""
    _, names, uses, _, _ = context.plan.gradients
    if not names:
        return {}
    leaves = {name: value for value, name in context.dataflow.parameters.items()}
    operands, parameters = [use.operand for use in uses], [leaves[name] for name in names]
    outputs, inputs = ([*map(context.graph.get_edge, values)] for values in (operands, parameters))
    create_graph, formulas = torch.is_grad_enabled(), list(map(context.get_formula, uses))
    backpropagate = torch.vmap(lambda vectors: compute_vjp(outputs, vectors, inputs, create_graph))
    factors = [[f.compute_factors(deltas[f.node, 0]) for f in formulas] for deltas in passes]
    element_count = len(passes) * sum(value.numel for value in operands + parameters)

    def reduce_chunk(chunk: slice) -> list[Tensor]:
        materialize = partial(_materialize, chunk)
        with CleanupStack() as cleanup:
            silence_vmap_fallback(cleanup)
            gradients = [backpropagate([*map(materialize, row, operands)]) for row in factors]
        return [reduce(*(g.reshape(len(g), -1) for g in gs)) for gs in zip(*gradients, strict=True)]

    chunk_size = norms.MAX_WORKSPACE_ELEMENTS // element_count
    results = map_in_chunks(reduce_chunk, context.batch_size, chunk_size)
    return dict(zip(names, results, strict=True))


def reduce_fallback(
    context: ExecutionContext, passes: Sequence[VjpInputs], reduce: Reduce
) -> dict[str, Tensor]:
    """One backward pass for each sample.

    A measurement reruns a few samples at a time for that. In training it would draw new masks.
    """
    if not (names := context.plan.gradients.fallback):
        return {}
    objective, batch_size = context.objective, context.batch_size
    full, create_graph = objective.forward_pass, torch.is_grad_enabled()
    inputs = [get_edge(full.parameters[name]) for name in names]
    cotangents = list(map(objective.get_batched_cotangents, passes))
    output_indices = objective.output_indices if isinstance(full, IsolatedPass) else []
    rerun = full.rerun_samples if isinstance(full, IsolatedPass) and output_indices else None
    element_count = sum(value.numel for value in context.dataflow.layout.strides) // batch_size
    chunk_size = min(32, max(2, MIN_EFFICIENT_ELEMENTS // element_count)) if rerun else batch_size

    @torch.enable_grad()
    def reduce_chunk(chunk: slice) -> list[Tensor]:
        samples = list(range(batch_size)[chunk])
        subset = rerun(samples) if rerun else full
        outputs = [subset.outputs[index] for index in output_indices]
        roots = [get_edge(u if u.requires_grad else u.requires_grad_()) for u in outputs]
        edges = roots or objective.batched_edges

        def compute_sample(row: int, sample: int) -> list[list[Tensor]]:
            if isinstance(objective, CallableObjective) and objective.parameter_names & {*names}:
                y = pytree.select_samples(objective.y, [sample], batch_size)
                output = subset.build_output(subset.select_outputs([row]))
                value = objective.function.evaluate(subset, output, y, 1)
                return [autograd_nodes.compute_gradients(value, inputs, create_graph)]

            def mask(cotangent: Tensor, edge: Edge) -> Tensor:
                own_row = cotangent.reshape(batch_size, -1)[sample, None]
                padding = 0, 0, row, subset.batch_size - row - 1
                return F.pad(own_row, padding).view(get_shape(edge))

            masked = ([*map(mask, vectors, edges)] for vectors in cotangents)
            return [compute_vjp(edges, vectors, inputs, create_graph) for vectors in masked]

        def reduce_sample(row: int, sample: int) -> list[Tensor]:
            by_parameter = zip(*compute_sample(row, sample), strict=True)
            return [reduce(*(g.to_dense().reshape(1, -1) for g in gs)) for gs in by_parameter]

        with subset.open_backward_scope(outputs or objective.roots):
            rows = [reduce_sample(row, sample) for row, sample in enumerate(samples)]
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    return dict(zip(names, map_in_chunks(reduce_chunk, batch_size, chunk_size), strict=True))


def _add_positions(factor: Tensor) -> Tensor:
    return factor if factor.ndim == 3 else factor[:, None]


def _materialize(chunk: slice, factors: GradientFactors, operand: Value) -> Tensor:
    gradient = factors.left[chunk]
    if factors.right is not None:
        right = _add_positions(factors.right[chunk])
        gradient = _add_positions(gradient).mT.to(right.dtype) @ right
    return gradient.reshape(-1, *operand.shape).to(operand.dtype)
