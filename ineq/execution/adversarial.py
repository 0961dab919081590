"""The adversarial penalty f(x + δ) - f(x), which needs only first derivatives."""

from typing import Any

import torch
from torch import Tensor, nn

from ineq import pytree
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.loss_function import LossFunction
from ineq.capture.loss_reduction import LossReduction
from ineq.capture.model_state import ModelState
from ineq.capture.objective import ScalarObjective
from ineq.capture.perturbed_pass import RandomState, prepare_repeat, run_perturbed_forward
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError
from ineq.execution.penalty_options import PenaltyOptions
from ineq.execution.perturbation import check_spread, compute_perturbation
from ineq.validation.independence import check_time_dimension


def compute_adversarial_penalty(
    objective: ScalarObjective,
    options: PenaltyOptions,
    state: ModelState,
    random_state: RandomState,
) -> Tensor:
    """`state` and `random_state` are from before the first pass."""
    first, function = objective.forward_pass, objective.function
    assert function is not None
    if first.mode.sequence_calls:
        with CleanupStack() as cleanup:
            if first.info.sharding:
                first.info.sharding.suspend_communication(cleanup)
            check_time_dimension(first, list(first.batched_outputs))
    reduction = _find_loss_reduction(objective, options)
    deltas, spread = compute_perturbation(first, objective.value, options.radius, options.norm)
    check_spread(spread)
    with CleanupStack() as cleanup:
        prepare_repeat(cleanup, state, random_state)
        second = run_perturbed_forward(cleanup, first, deltas)
        if objective.value.dtype.itemsize < 4 and _accepts_float32(function):
            # The increase can be less than the rounding error of a 16-bit loss.
            before, after = (
                _evaluate_in_float32(function, p, objective.y) for p in (first, second)
            )
            increase = after - before
        else:
            value = function.evaluate(second, second.output, objective.y, first.batch_size)
            increase = value - objective.value
    if options.reduction == "none":
        return increase.flatten()
    return average_over_samples(increase, reduction, first.batch_size)


def _accepts_float32(function: LossFunction) -> bool:
    """A torch loss does, unless it has class weights of another dtype."""
    f = function.f
    weights = [*f.buffers()] if isinstance(f, nn.Module) else getattr(f, "keywords", ())
    dtypes = {tensor.dtype for tensor in pytree.flatten_tensors(weights)}
    return function.is_torch_loss and dtypes <= {torch.float32}


def _evaluate_in_float32(function: LossFunction, forward_pass: ForwardPass, y: Any) -> Tensor:
    return function.evaluate(forward_pass, forward_pass.output.float(), y, forward_pass.batch_size)


def average_over_samples(value: Tensor, reduction: LossReduction | None, batch_size: int) -> Tensor:
    """`value` has a number for each sample, or is their `reduction`."""
    if value.ndim == 0 and reduction == "mean":
        return value
    return value.mean() if reduction == "mean" or value.numel() > 1 else value.sum() / batch_size


def _find_loss_reduction(objective: ScalarObjective, options: PenaltyOptions) -> LossReduction:
    function = objective.function
    if objective.value.numel() == objective.forward_pass.batch_size:
        return "sum"
    if options.reduction == "none":
        raise IneqError(
            "reduction='none' with kind='adversarial' needs the value of f for each sample, but f "
            "returned a scalar. Pass an f such as nn.CrossEntropyLoss(reduction='none')."
        )
    if function and function.is_torch_loss:
        return function.get_batch_reduction(options.loss_reduction)
    return options.loss_reduction or objective.loss_graph.infer_reduction()
