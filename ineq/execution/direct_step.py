"""An 'input' step with no capture, after the general step has verified the same structure.

torch's own modules and losses have no hidden state or data-dependent control flow, so their types
determine the outcome of every guard. On a small model, the capture costs as much as the step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ineq import op_rules, torch_private
from ineq.autograd_nodes import find_ancestor_nodes, run_backward
from ineq.capture.loss_function import LossFunction
from ineq.capture.model_info import classify_module
from ineq.capture.objective import CallableObjective, Objective
from ineq.errors import wrap_user_errors
from ineq.execution.penalty_options import PenaltyOptions
from ineq.execution.penalty_terms import compute_input_norms_sq, reduce_term


def describe_step(model: nn.Module, function: LossFunction, x: Any, y: Any) -> list[Any] | None:
    """All that the guards depend on, or None if this call needs the general step."""
    if not (type(x) is Tensor is type(y) and function.reads_only_arguments):
        return None
    is_plain = torch.is_grad_enabled() and not torch_private.has_autocast_or_transform()
    is_plain &= not (x.requires_grad or y.requires_grad or x.is_inference() or x.is_nested)
    if not is_plain or x.shape[:1] != y.shape[:1] or not x.numel():
        return None
    key, modules = [function, function.reduction], [model]
    for tensor in x, y:
        key += tensor.shape[1:], tensor.dtype, tensor.device, tensor.layout
    for module in modules:
        if module is not None:
            if not classify_module(type(module))[0] or torch_private.is_customized(module):
                return None
            modules += torch_private.get_direct_modules(module).values()
            parameters = torch_private.get_direct_parameters(module).values()
            key += type(module), *[(p.dtype, p.device) for p in parameters if p is not None]
    return key


def can_run_directly(objective: Objective, x: Tensor, y: Tensor) -> bool:
    """Whether the general step that gave `objective` had nothing to convert or to correct."""
    forward_pass = objective.forward_pass
    if not (isinstance(objective, CallableObjective) and forward_pass.info.has_no_replaced_ops):
        return False
    batch, node_types = forward_pass.batch, map(type, find_ancestor_nodes(objective.roots))
    is_converted = batch.arguments[0] is not x or batch.y is not y or x.dtype.itemsize < 4
    is_converted |= objective.function.is_elementwise_loss and y.dtype != x.dtype
    is_special = op_rules.has_special_nodes(frozenset(node_types)) or objective.value.ndim
    return forward_pass.has_plain_output and batch.size > 1 and not (is_converted or is_special)


def run_direct_step(
    model: nn.Module, function: LossFunction, x: Tensor, y: Tensor, options: PenaltyOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the loss and the penalty."""
    leaf, batch_size = x.detach().requires_grad_(), x.shape[0]
    with wrap_user_errors("The model or the loss failed", "Check that loss(model(x), y) runs."):
        output = model(leaf.clone())  # The first layer may work in place.
        loss = function.f(output, y)
    scale = batch_size if function.get_batch_reduction(options.loss_reduction) == "mean" else 1
    (gradient,) = run_backward([loss], [torch.full_like(loss, scale)], [leaf], True)
    assert gradient is not None
    return output, loss, reduce_term("input", compute_input_norms_sq(gradient, batch_size), options)
