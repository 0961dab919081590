"""The driver of a training step's penalties: their guards, and the float64 retry of 'bound'."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ineq.analysis.plan import PlanOptions
from ineq.autograd_nodes import Node
from ineq.capture import objective as objectives
from ineq.capture.dispatch_modes import Generators
from ineq.capture.forward_pass import ForwardPass, run_isolated_forward
from ineq.capture.isolation import enable_full_precision, isolate_model
from ineq.capture.loss_function import LossFunction
from ineq.capture.objective import ComputedLoss, Objective, OutputComponents, ScalarObjective
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, OutOfRangeError
from ineq.execution import cancellation
from ineq.execution.context import ExecutionContext, get_plan
from ineq.execution.penalty_options import PenaltyOptions
from ineq.execution.penalty_terms import PenaltyTerms, reduce_term
from ineq.execution.quantities import CONSTANTS, measure_layers
from ineq.execution.recompute import sum_with_recomputation
from ineq.op_rules.rule import Kind
from ineq.options import SolverOptions
from ineq.pytree import flatten_tensors
from ineq.validation import derivatives, independence
from ineq.validation.separability import resolve_reduction

# With no f, the graphs of more components than this are recomputed in the backward pass.
_MAX_STORED_COMPONENTS = 32
_MAX_STORED_ELEMENTS = 2**22

type Names = tuple[str, ...]


def compute_penalties(
    objective: Objective, options: PenaltyOptions, names: Names, generators: Generators | None
) -> dict[str, Tensor]:
    """`names` is θ. With `generators`, the random state before the pass, 'bound' can repeat it."""
    with objective.forward_pass.open_backward_scope(objective.roots) as nodes:
        objective = _validate(objective, options, nodes)
        terms = _compute_sample_penalties(objective, options, names, nodes)
        if "bound" in options.kinds and "bound" not in terms:
            terms["bound"] = _recompute_bound(objective, options, names, generators).float()
    terms = {kind: reduce_term(kind, terms[kind], options) for kind in options.kinds}
    if sharding := objective.forward_pass.info.sharding:
        sharding.gather_in_backward(terms.values())
    return terms


def _validate(objective: Objective, options: PenaltyOptions, nodes: Sequence[Node]) -> Objective:
    """Return `objective` with its reduction."""
    forward_pass = objective.forward_pass
    if forward_pass.mode.sequence_calls and not options.needs_plan:
        independence.check_time_dimension(forward_pass, list(forward_pass.batched_outputs))
    if isinstance(objective, ScalarObjective):
        objective = resolve_reduction(objective, options.loss_reduction, options.needs_plan)
    if "input" in options.kinds and (options.target is not None or options.reduction == "none"):
        has_rows = None not in forward_pass.inputs.x.values()
        if has_rows and forward_pass.batch.input_modules and not forward_pass.info.batch_norm:
            has_rows = not forward_pass.capture_graph(objective.batched_edges).mixes_samples
        if not has_rows:
            raise IneqError(
                f"x has no leading batch dimension of size {forward_pass.batch_size}, so its "
                "gradient cannot be divided among the samples. Remove target= and "
                "reduction='none', or name a layer in at= whose output has a row for each sample."
            )
    derivatives.check_derivatives(objective, nodes, order=2)
    return objective


def _compute_sample_penalties(
    objective: Objective, options: PenaltyOptions, names: Names, nodes: Sequence[Node]
) -> dict[Any, Tensor]:
    """The result has no 'bound' if float32 cannot hold it."""
    forward_pass, context, constant = objective.forward_pass, None, None
    if options.needs_plan:
        graph = forward_pass.capture_graph(objective.batched_edges)
        independence.check_graph(forward_pass, graph, needs_x="bound" in options.kinds)
        dtype = torch.promote_types(objective.roots[0].dtype, torch.float32)
        classifier, read_by_f = CONSTANTS[options.constant].classifier, objective.parameter_names
        plan = get_plan(graph, PlanOptions(names, read_by_f, classifier, dtype=dtype))
        context = ExecutionContext(plan, graph, objective, SolverOptions(rtol=options.rtol))
        constant = _compute_constant(context, options) if "bound" in options.kinds else None
    squares = PenaltyTerms(objective, options, names, context)
    count = objective.component_count if isinstance(objective, OutputComponents) else 1
    if options.projections and options.projections < count:
        terms = trial = squares.compute(squares.iter_projections(options.projections))
    elif count <= _MAX_STORED_COMPONENTS:
        terms = trial = squares.compute(objective.iter_vjp_inputs())
    else:
        step = _MAX_STORED_ELEMENTS // (forward_pass.batch_size * count)
        step = max(1, min(step, _MAX_STORED_COMPONENTS))
        blocks = [range(start, min(start + step, count)) for start in range(0, count, step)]
        trial = squares.compute_components(range(1))
        terms = sum_with_recomputation(objective, squares.compute_components, blocks)
    is_builtin = isinstance(objective, OutputComponents)
    if isinstance(objective, objectives.CallableObjective):
        is_builtin = objective.function.is_torch_loss
    if not (is_builtin and forward_pass.info.has_only_builtin_modules):
        derivatives.check_backward(objective, nodes, trial.values())
    is_checked = constant is not None and squares.checked_values
    has_cancelled = context and is_checked and cancellation.has_cancelled(context, terms).any()
    if constant is not None and not has_cancelled:
        terms["bound"] = constant * terms["input"]
    return terms


@torch.no_grad()
def _compute_constant(context: ExecutionContext, options: PenaltyOptions) -> Tensor | None:
    """C, or None if float32 cannot hold it."""
    plan, compute = context.plan, CONSTANTS[options.constant].compute_contributions
    has_rows = all(map(context.dataflow.layout.is_batch_major, context.dataflow.x))
    if excluded := _find_excluded_in_pair(context):
        context = context.exclude_parameters(excluded)
    with CleanupStack() as cleanup:  # With TF32's rounding, an iteration would not converge.
        enable_full_precision(cleanup, context.graph.device.type == "cuda")
        layers, needs_float64 = measure_layers(context, compute if has_rows else None)
    contributions = [value for layer in layers.values() for value, _ in layer.iter_terms()]
    if not contributions:
        reasons = (layer.exclusion_reason for layer in layers.values() if has_rows)
        reason = next(reasons, "it has no affine layer on whole samples")
        hint = "the 'input' or 'parameter' penalty"
        if has_rows and plan.has_larger_circuit:
            hint = "constant='circuit'"
        raise IneqError(
            f"The 'bound' penalty would be 0, since no layer's terms count ({reason}). Use {hint}."
        )
    constant = torch.stack(contributions).sum(0)
    if context.dtype != torch.float64:  # C times a squared norm must fit too.
        needs_float64 |= constant > 1e20
    if not (needs_float64 & ~constant.isnan()).any():  # NaN passes, for a GradScaler.
        return constant.to(context.dtype)
    if context.dtype == torch.float64:
        raise OutOfRangeError(
            "A Jacobian's squared norm is outside float64's range, so the 'bound' penalty would be "
            "wrong. Rescale the weights, or use the 'parameter' penalty."
        )
    return None


def _find_excluded_in_pair(context: ExecutionContext) -> set[str]:
    """One sample does not show whether a layer is called once for the batch or once for each
    sample. As in `check`, a pass on two copies decides which parameters have no term."""
    single, ops = context.objective.forward_pass, context.graph.structure.ops
    if single.batch_size == 1 and any(op.rule.kind in (Kind.JOIN, Kind.SCATTER) for op in ops):
        with suppress(IneqError, ValueError), single.isolate(None) as model:
            pair = run_isolated_forward(model, single.batch.select([0, 0]).detach(), model.dtype)
            indices = context.objective.output_indices or pair.batched_outputs.values()
            with pair.open_backward_scope(pair.output_leaves):
                roots = [edge for edge, index in pair.batched_outputs.items() if index in indices]
                calls = get_plan(pair.capture_graph(roots), context.plan.options).calls
            terms = (term for call in calls for term in (call.weight, call.bias))
            return {name for term in terms if not term.is_included for name in term.names}
    return set()


def _recompute_bound(
    objective: Objective, options: PenaltyOptions, names: Names, generators: Generators | None
) -> Tensor:
    """Repeat the pass in float64 with the same draws. A large C can amplify the lost digits."""
    first, create_graph = objective.forward_pass, torch.is_grad_enabled()
    function = y = None
    if isinstance(objective, ScalarObjective):
        function, y = objective.function, objective.y
    if isinstance(objective, ComputedLoss) and function is None:
        function, y = _linearize(objective)
    f, options = function and function.f, replace(options, kinds=["bound"])
    with isolate_model(first.info.model, f, is_eval=False, generators=generators) as model:
        copies = {n: p.to(torch.float64, copy=True) for n, p in model.parameters.items()}
        copies = {n: model.wrap_as_parameter(n, copy, False) for n, copy in copies.items()}
        second = run_isolated_forward(model, first.batch, torch.float64, copies)
        second = replace(second, parameters={name: copies[name] for name in first.parameters})
        repeated = objectives.evaluate_objective(second, function, y, torch.float64)
        if isinstance(objective, ScalarObjective) and isinstance(repeated, ScalarObjective):
            reduction = objective.reduction if objective.function else "sum"
            repeated = replace(repeated, reduction=reduction)
        scope = second.open_backward_scope(repeated.roots)
        with torch.set_grad_enabled(create_graph), scope as nodes:
            return _compute_sample_penalties(repeated, options, names, nodes)["bound"]


def _linearize(loss: ComputedLoss) -> tuple[LossFunction, list[Tensor]]:
    """An f and its y with the gradient of a recorded loss, which cannot be called again."""
    (edges, _), indices = loss.find_last_batched_edges(False), loss.forward_pass.batched_outputs
    if not indices.keys() >= {*edges}:
        raise OutOfRangeError(
            "kind='bound' lost precision in float32 and cannot be recomputed in float64, because "
            "the loss reads tensors other than the model's output. Call ineq.penalty, or convert "
            "the model to float64."
        )

    def f(output: Any, gradients: list[Tensor]) -> Tensor:
        outputs = (flatten_tensors(output)[indices[edge]] for edge in edges)
        products = map(torch.mul, outputs, gradients)
        return objectives.concatenate_rows(products, len(gradients[0])).sum(1)

    return LossFunction(f), loss.compute_partial_gradients(edges, torch.is_grad_enabled())


def add_zero_dependency(value: Tensor, forward_pass: ForwardPass) -> Tensor:
    """Add an exact 0 that depends on every parameter, as DistributedDataParallel requires."""
    for output in forward_pass.output_leaves:
        value = value + output.flatten()[:0].sum() if output.requires_grad else value
    return value
