"""For a measurement: the gradient of f on each sample alone, at the model's output."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ineq import pytree
from ineq.autograd_nodes import compute_gradients, get_edge, to_operator_name
from ineq.capture.forward_pass import IsolatedPass, run_isolated_forward
from ineq.capture.objective import CallableObjective, ComputedLoss, Objective, concatenate_rows
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, make_non_separable_error
from ineq.execution.parameter_gradients import silence_vmap_fallback
from ineq.graph import Graph
from ineq.op_rules import get_rule
from ineq.validation.separability import check_function

# A float32 residual below this fraction of the output has fewer than four significant digits.
_MIN_RELATIVE_RESIDUAL = 1e-3
_MIN_VMAP_BATCH_SIZE = 9
_CROSS_ENTROPY_OPERATORS = {
    "LogSoftmax",
    "Amax",
    "NllLoss",
    "NllLoss2D",
    "Gather",
    "Slice",
    "Index",
}

type Evaluate = Callable[[list[int]], tuple[Tensor, Tensor]]  # From samples to f and its gradient.


@torch.enable_grad()
def normalize_objective(
    objective: Objective, forward_pass: IsolatedPass, loss_reduction: str | None
) -> tuple[Objective, Tensor, Tensor]:
    """Divide each sample's cotangent by its largest element, so that the model never sees the tiny
    gradient of a confidently classified sample.

    Also return that scale, which is NaN where the output or f is not finite, and the mask of the
    samples whose cotangent changes when the output is rounded to float32.
    """
    size, is_float32 = forward_pass.batch_size, forward_pass.dtype != torch.float64
    is_imprecise = torch.zeros(size, dtype=torch.bool, device=forward_pass.device)
    residuals, may_be_sensitive = forward_pass.mode.residuals, False
    if isinstance(objective, CallableObjective) and is_float32:
        function, output, y = objective.function, forward_pass.output, objective.y
        may_be_sensitive = not (function.is_class_loss or _is_cross_entropy(objective))
        if function.is_squared_error and forward_pass.has_plain_output and y.shape == output.shape:
            residuals, may_be_sensitive = [*residuals, (output.detach(), y.double())], False
    for prediction, target in residuals:
        if pytree.has_samples(prediction, size):
            residual = (prediction - target).reshape(size, -1).norm(dim=1)
            is_imprecise |= residual < _MIN_RELATIVE_RESIDUAL * target.reshape(size, -1).norm(dim=1)
    factors: Tensor | int = 1
    if isinstance(objective, CallableObjective):
        values, cotangents = objective.value, _compute_batch_gradient(objective)
        if may_be_sensitive:
            is_imprecise |= _is_sensitive_to_rounding(objective, cotangents)
        if not objective.function.is_torch_loss:
            values, cotangents = _differentiate_samples_alone(objective, cotangents, loss_reduction)
        nan_term = 0 * values.detach().view(size, 1)
        cotangents = cotangents + nan_term.where(cotangents.any(1, keepdim=True), 0)
    elif isinstance(objective, ComputedLoss):
        cotangents = concatenate_rows(objective.compute_output_gradients(False), size)
        factors = _compute_loss_scales(objective, forward_pass, cotangents, loss_reduction)
    else:
        nan_term = concatenate_rows((0 * t.detach() for t in objective.outputs), size).sum(1)
        return objective, 1 + nan_term.double(), is_imprecise
    scale = cotangents.abs().amax(1, keepdim=True)
    if objective.parameter_names:  # Their own gradient is not scaled, so keep the true magnitude.
        scale = scale * 0 + 1
    normalized = cotangents / scale.clamp_min(torch.finfo(scale.dtype).tiny)
    scale = (scale.double() * factors)[:, 0]
    if isinstance(objective, ComputedLoss) and is_float32:
        is_imprecise |= scale < 1e-30  # As the model computed it.
    return replace(objective, cotangents=normalized), scale, is_imprecise


def _is_cross_entropy(objective: CallableObjective) -> bool:
    """Whether f is linear in log-probabilities, so that it has no residual which could cancel."""
    graph = Graph([get_edge(objective.value)], {*objective.argument_edges.values()})
    return all(
        to_operator_name(node) in _CROSS_ENTROPY_OPERATORS
        or (get_rule(node).is_linear and not get_rule(node).exponent)
        or (get_rule(node).exponent and [slot for slot, _ in inputs] == [0])
        for node, inputs in graph.inputs.items()
    )


def _compute_batch_gradient(objective: CallableObjective) -> Tensor:
    gradients = objective.compute_output_gradients(False)
    return concatenate_rows(gradients, objective.forward_pass.batch_size).double()


def _is_sensitive_to_rounding(objective: CallableObjective, gradient: Tensor) -> Tensor:
    generator = torch.Generator(gradient.device).manual_seed(0)
    indices, eps = [*range(len(gradient))], torch.finfo(torch.float32).eps
    outputs = objective.select_outputs(indices)
    for index in objective.output_indices:
        u = outputs[index]
        signs = 2 * torch.randint(2, u.shape[1:], generator=generator, device=u.device) - 1
        outputs[index] = u + eps * u.detach().abs().nan_to_num(0, 0, 0) * signs.to(u)
    try:
        change = objective.evaluate(indices, outputs)[1] - gradient
    except IneqError:  # The step left the domain of f, so some output is at its boundary.
        return torch.ones_like(gradient[:, 0], dtype=torch.bool)
    return change.norm(dim=1) > eps / _MIN_RELATIVE_RESIDUAL * gradient.norm(dim=1)


def _differentiate_samples_alone(
    objective: CallableObjective, batched: Tensor, loss_reduction: str | None
) -> tuple[Tensor, Tensor]:
    """f on each sample alone, and its gradient, which must be a multiple of that in `batched`."""
    forward_pass, size = objective.forward_pass, len(batched)
    probed = check_function(objective, use_cache=objective.loss_graph.is_separable())
    outputs = objective.select_outputs([*range(size)])
    edges = [get_edge(outputs[index]) for index in objective.output_indices]
    if (values := _vmap_over_samples(objective, outputs)) is not None:
        with forward_pass.open_backward_scope([values]):
            gradients = concatenate_rows(compute_gradients(values, edges), size)
    else:
        alone = partial(_evaluate_alone, objective.evaluate, lambda: loss_reduction or probed)
        values, gradients = map(torch.cat, zip(*map(alone, range(size)), strict=True))
    # A mean over no labels is NaN, and counts as 0.
    gradients = gradients.where(gradients.isfinite() | batched.any(1, keepdim=True), 0)
    # Each term of a loss may have its own normalizer.
    has_one_term = objective.value.numel() > 1 or len(objective.loss_graph.terms) < 2
    _compute_ratios(gradients, batched, 1e-6 if has_one_term else torch.inf)
    return values, gradients


def _vmap_over_samples(objective: CallableObjective, outputs: list[Tensor]) -> Tensor | None:
    """f on each sample alone, or None if a loop is faster or f has data-dependent control flow."""
    forward_pass, labels = objective.forward_pass, pytree.flatten_tensors(objective.y)
    has_rows = [pytree.has_samples(t, forward_pass.batch_size) for t in labels]
    is_batched = forward_pass.is_batched + has_rows

    def evaluate(*leaves: Tensor) -> Tensor:
        rows = [(t[None] if b else t).clone() for t, b in zip(leaves, is_batched, strict=True)]
        output = forward_pass.build_output(rows[: len(outputs)])
        y = pytree.unflatten_tensors(objective.y, rows[len(outputs) :])
        return objective.function.evaluate(forward_pass, output, y, 1).sum()

    with suppress(IneqError, RuntimeError, ValueError), CleanupStack() as cleanup:
        silence_vmap_fallback(cleanup)
        if forward_pass.batch_size >= _MIN_VMAP_BATCH_SIZE:
            in_dims = tuple(0 if b else None for b in is_batched)
            return torch.vmap(evaluate, in_dims)(*outputs, *labels)
    return None


def _evaluate_alone(
    evaluate: Evaluate, get_reduction: Callable[[], str | None], index: int
) -> tuple[Tensor, Tensor]:
    try:
        value, gradient = evaluate([index])
    except IneqError:  # `squeeze()` may have removed a batch dimension of size 1.
        value, gradient = evaluate([index, index])
        gradient = gradient[:1] * (2 if value.numel() == 1 and get_reduction() == "mean" else 1)
    return value.detach().sum()[None], gradient


def _compute_loss_scales(
    objective: ComputedLoss, forward_pass: IsolatedPass, batched: Tensor, loss_reduction: str | None
) -> Tensor | int:
    """The factors from each sample's gradient in the batch to its gradient alone."""

    def differentiate(source: IsolatedPass, value: Tensor) -> tuple[Tensor, Tensor]:
        """At the outputs or, if the loss reads more than those, at x."""
        edges = [get_edge(source.outputs[index]) for index in objective.output_indices]
        edges = edges or [*source.tracker.x] or source.mode.auxiliary_edges[:1]
        with source.open_backward_scope([value]):
            gradients = compute_gradients(value, edges)
        return value, concatenate_rows(gradients, source.batch_size).double()

    def evaluate(indices: list[int]) -> tuple[Tensor, Tensor]:
        assert objective.function
        batch = forward_pass.batch.select(indices)
        rerun = run_isolated_forward(forward_pass.model, batch, forward_pass.dtype)
        value = objective.function.evaluate(rerun, rerun.output, batch.y, len(indices))
        return differentiate(rerun, value)

    def compute_alone(i: int) -> Tensor:
        _, alone = _evaluate_alone(evaluate, lambda: loss_reduction or graph.infer_reduction(), i)
        return alone.nan_to_num(0)

    graph, tolerance = objective.loss_graph, 1e-6 if forward_pass.dtype == torch.float64 else 1e-3
    if len(objective.output_indices) != 1:
        _, batched = differentiate(forward_pass, objective.value)
    if scale := graph.find_uniform_scale():
        # The graph does not show whether a constant in the loss depends on the batch.
        expected = scale * batched[index := int(batched.norm(dim=1).argmax())].double()
        if (compute_alone(index) - expected).norm() <= tolerance * expected.norm():
            return scale
    alone = torch.cat([compute_alone(index) for index in range(len(batched))])
    return _compute_ratios(alone, batched.double(), tolerance)


def _compute_ratios(alone: Tensor, batched: Tensor, tolerance: float) -> Tensor:
    """The positive factors `[batch_size, 1]` from the rows of `batched` to those of `alone`."""
    maxima, batched_maxima = (t.abs().amax(1, keepdim=True) for t in (alone, batched))
    ratios = torch.where(batched_maxima > 0, maxima / batched_maxima, 0)
    errors = (alone - ratios * batched).abs().amax(1, keepdim=True)
    # Gradients this far below the largest may be rounding error.
    floor, batched_floor = (1e-6 * t.nan_to_num(0, 0).max() for t in (maxima, batched_maxima))
    is_lost = (maxima == 0) & (batched_maxima > batched_floor)
    if (is_lost | (errors > tolerance * maxima + floor)).any():
        cause = "a sample's gradient alone is not proportional to that in the batch"
        raise make_non_separable_error(cause)
    return ratios
