"""The differentiable squared gradients behind the penalties."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from ineq.autograd_nodes import Edge, compute_vjp_by_edge
from ineq.capture.objective import Objective, VjpInputs
from ineq.errors import IneqError, make_disconnected_error
from ineq.execution import parameter_gradients
from ineq.execution.context import ExecutionContext
from ineq.execution.norms import compute_norms_sq
from ineq.execution.penalty_options import PenaltyOptions
from ineq.graph import Value
from ineq.op_rules.decompositions import compute_root


@dataclass(frozen=True)
class PenaltyTerms:
    objective: Objective
    options: PenaltyOptions
    parameter_names: tuple[str, ...]
    context: ExecutionContext | None  # If `options.needs_plan`.

    @cached_property
    def checked_values(self) -> dict[Edge, Value]:
        """Where the 'bound' penalty looks for cancellation."""
        context = self.context
        if not context or "bound" not in self.options.kinds or context.dtype == torch.float64:
            return {}
        values = (value for check in context.plan.cancellation_checks for value in check[:2])
        return {context.graph.get_edge(value): value for value in values}

    def compute(self, passes: Iterable[VjpInputs]) -> dict[Any, Tensor]:
        """By kind and by edge of `checked_values`, each summed over `passes`."""
        totals: dict[Any, Tensor] = {}
        for terms in map(self._compute_pass, passes):
            totals = {key: totals[key] + t for key, t in terms.items()} if totals else terms
        return totals

    def compute_components(self, indices: range) -> dict[Any, Tensor]:
        return self.compute(self.objective.iter_components(indices))

    def _compute_pass(self, vjp_inputs: VjpInputs) -> dict[Any, Tensor]:
        forward_pass, kinds, context = self.objective.forward_pass, self.options.kinds, self.context
        batch_size, checked = forward_pass.batch_size, self.checked_values
        x, parameters, uses = list(forward_pass.tracker.x) * self.options.needs_x, [], []
        if "batch" in kinds:
            names = {*self.parameter_names}
            parameters = [e for e, name in forward_pass.inputs.parameters.items() if name in names]
        if context and "parameter" in kinds:
            uses = list(map(context.graph.get_edge, context.plan.gradients.delta_values))
        edges = [*x, *checked, *uses, *parameters]
        deltas = compute_vjp_by_edge(*vjp_inputs, edges, torch.is_grad_enabled())
        terms: dict[Any, Tensor] = {}
        if x and deltas.keys().isdisjoint(x):
            raise make_disconnected_error()
        if x:
            dim = forward_pass.batch.batch_dim
            gradients = (deltas[e].movedim(dim, 0) if dim else deltas[e] for e in x)
            parts = (compute_input_norms_sq(gradient, batch_size) for gradient in gradients)
            terms["input"] = reduce(torch.add, parts)
        if context:
            for edge, value in checked.items():
                rows = context.dataflow.layout.flatten(value, deltas[edge].detach())
                terms[edge] = compute_norms_sq(rows)
        if context and "parameter" in kinds:
            norm_sq = cache(compute_norms_sq)  # A weight and its bias share δ.
            norms_sq = parameter_gradients.compute_norms_sq(
                context, vjp_inputs, deltas, norm_sq, compute_norms_sq, context.dtype
            )
            terms["parameter"] = torch.stack(_check_reached([*norms_sq.values()])).sum(0)
        if "batch" in kinds:
            reached = _check_reached([deltas[e].to_dense() for e in parameters if e in deltas])
            terms["batch"] = _compute_total_norm_sq(reached) / batch_size**2
        return terms

    def iter_projections(self, count: int) -> Iterator[VjpInputs]:
        """`count` random directions of the output, for an unbiased estimate."""
        objective, forward_pass = self.objective, self.objective.forward_pass
        # Where the samples' gradients add up, only a direction that they share is unbiased.
        is_shared = "batch" in self.options.kinds or bool(forward_pass.info.batch_norm)
        if not (is_shared or forward_pass.info.has_only_builtin_modules):
            is_shared = forward_pass.capture_graph(objective.batched_edges).mixes_samples
        shape = 1 if is_shared else forward_pass.batch_size, objective.component_count
        output = objective.roots[0]
        for _ in range(count):
            signs = 2 * torch.randint(2, shape, device=output.device) - 1
            signs = signs.to(torch.promote_types(output.dtype, torch.float32)) / count**0.5
            yield objective.split_cotangent(signs.expand(forward_pass.batch_size, -1))


def reduce_term(kind: str, values: Tensor, options: PenaltyOptions) -> Tensor:
    """From the squared norm of each sample to the penalty."""
    if options.target is not None and kind == "input":
        excess = compute_root(values) - options.target
        values = (excess.relu() if options.one_sided else excess).square()
    return values if options.reduction == "none" else values.mean()


def compute_input_norms_sq(gradient: Tensor, batch_size: int) -> Tensor:
    """For an x with no row for each sample, their mean."""
    if gradient.shape[0] == batch_size:
        return compute_norms_sq(
            gradient if gradient.ndim == 2 else gradient.reshape(batch_size, -1)
        )
    return compute_norms_sq(gradient.reshape(1, -1)) / batch_size


def _compute_total_norm_sq(tensors: list[Tensor]) -> Tensor:
    """Small tensors are concatenated first, since each operation costs more than their elements."""
    small = [t.flatten() for t in tensors if t.numel() < parameter_gradients.MIN_EFFICIENT_ELEMENTS]
    large = [t for t in tensors if t.numel() >= parameter_gradients.MIN_EFFICIENT_ELEMENTS]
    groups = [*large, torch.cat(small)] if small else large
    return reduce(torch.add, (compute_norms_sq(t.reshape(1, -1)) for t in groups))


def _check_reached(gradients: list[Tensor]) -> list[Tensor]:
    if not gradients:
        raise IneqError(
            "No parameter that requires a gradient reaches f, so the penalty would always be 0. "
            "Unfreeze the layers that f depends on, or remove a detach()."
        )
    return gradients
