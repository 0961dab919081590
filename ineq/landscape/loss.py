"""The loss of one batch, as a deterministic function of the parameters."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ineq import pytree, torch_private
from ineq.autograd_nodes import check_no_reentrant_checkpoint, find_ancestor_nodes
from ineq.capture.batch import Batch, check_finite, get_device_and_dtype, make_batch
from ineq.capture.forward_pass import run_isolated_forward
from ineq.capture.isolation import IsolatedModel, isolate_model
from ineq.capture.loss_function import Function, LossFunction
from ineq.errors import IneqError, wrap_user_errors

Parameters = dict[str, Tensor]

BACKWARD_FAILURE = ("The backward pass failed", "Check that f(model(x), y).backward() runs.")
# A difference is resolved if it exceeds this multiple of the rounding error of its operands.
_RESOLUTION_FACTOR = 1000


class NotFiniteError(IneqError):
    """The loss or one of its derivatives is NaN or infinite."""


class BatchLoss:
    def __init__(self, isolated: IsolatedModel, batch: Batch, f: Function) -> None:
        self.isolated, self.function = isolated, LossFunction(f)
        device, _ = get_device_and_dtype(isolated.model, batch)
        self.batch = batch.detach().to(device, isolated.dtype)
        check_finite(self.batch, 0)
        self._needs_graph_check = not isolated.info.has_only_builtin_modules

    def get_trainable_names(self) -> list[str]:
        names = [name for name, p in self.isolated.parameters.items() if p.requires_grad]
        if not names:
            raise IneqError(
                f"No parameter of model ({type(self.isolated.model).__name__}) has "
                "requires_grad=True. Call requires_grad_() on the parameters to measure."
            )
        return names

    def get_parameters(self, dtype: torch.dtype) -> Parameters:
        """Return every parameter by name, detached and in `dtype`."""
        return {name: p.detach() for name, p in self.isolated.get_parameter_copies(dtype).items()}

    def evaluate(
        self,
        parameters: Parameters,
        dtype: torch.dtype,
        *,
        x_requires_grad: bool = False,
        sum_samples: bool = False,
    ) -> Tensor:
        """Return the differentiable scalar loss. With `sum_samples`, `f` may be per-sample."""
        batch = self.batch if x_requires_grad else replace(self.batch, x_leaf_indices=())
        parameters = {
            name: p
            if p.requires_grad
            else self.isolated.wrap_as_parameter(name, p, requires_grad=False)
            for name, p in parameters.items()
        }
        forward_pass = run_isolated_forward(self.isolated, batch, dtype, parameters)
        y = pytree.map_tensors(Tensor.clone, batch.y)  # `f` may modify it in place.
        call, targets = ("f(output)", ()) if y is None else ("f(output, y)", (y,))
        f, is_builtin = self.function.f, self.function.is_torch_loss
        with wrap_user_errors(
            f"{call} failed at batch size {batch.size}", "Check f and the shape of y."
        ):
            value = forward_pass.call(f, forward_pass.output, *targets, is_builtin=is_builtin)
        for hook in forward_pass.mode.hook_handles:
            hook.remove()
        value = _reduce_to_scalar(value, batch.size if sum_samples else None)
        if self._needs_graph_check:
            check_no_reentrant_checkpoint(find_ancestor_nodes([value]))
            self._needs_graph_check = False
        return value

    def evaluate_with_leaves(
        self, parameters: Parameters, names: Sequence[str]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the loss at `parameters`, and the autograd leaves of those in `names`."""
        leaves = {name: self.isolated.wrap_as_parameter(name, parameters[name]) for name in names}
        return self.evaluate(parameters | leaves, parameters[names[0]].dtype), list(leaves.values())


@contextmanager
def open_batch_loss(model: nn.Module, x: Any, y: Any, f: Function) -> Iterator[BatchLoss]:
    with isolate_model(model, f, is_eval=False) as isolated:
        yield BatchLoss(isolated, make_batch(x, y), f)


def _reduce_to_scalar(value: Any, batch_size: int | None) -> Tensor:
    """Validate the result of `f`. If `batch_size` is given, sum a value per sample."""
    if not isinstance(value, Tensor):
        raise IneqError(f"f returned a {type(value).__name__}. Return the loss as a tensor.")
    if value.numel() != 1 and not (
        value.numel() == batch_size and pytree.has_samples(value, batch_size)
    ):
        raise IneqError(
            f"f returned shape {list(value.shape)}, not a scalar loss. Apply the reduction that "
            "you train with, such as mean or sum."
        )
    if not value.requires_grad:
        raise IneqError(
            "f returned a tensor with requires_grad=False. Remove any detach, argmax or no_grad "
            "between the model and the loss."
        )
    value = value.sum() if value.ndim else value
    if not math.isfinite(value.item()):
        raise make_not_finite_error("loss")
    return value


def make_not_finite_error(quantity: str) -> NotFiniteError:
    return NotFiniteError(
        f"The {quantity} is NaN or infinite. Check f and the model for overflow or a "
        "non-differentiable point. If a gradient step caused it, use a smaller lr."
    )


def compute_gradient(
    value: Tensor, leaves: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor]:
    with wrap_user_errors(*BACKWARD_FAILURE):
        grads = torch.autograd.grad(value, leaves, create_graph=create_graph, allow_unused=True)
    return materialize_grads(grads, leaves)


def materialize_grads(grads: Sequence[Tensor | None], leaves: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(leaf) if grad is None else grad.to_dense() if grad.is_sparse else grad
        for leaf, grad in zip(leaves, grads, strict=True)
    ]


def compute_norms(tensors: Iterable[Tensor]) -> list[float]:
    """Return the L2 norm of each tensor, accumulated in float64."""
    with torch.no_grad():
        norms = torch_private.foreach_norm(list(tensors), 2, dtype=torch.float64)
    values = torch.stack([norm.cpu() for norm in norms]).tolist()
    if not math.isfinite(sum(values)):
        raise make_not_finite_error("gradient")
    return values


def compute_total_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*compute_norms(tensors))


def is_resolved(difference: float, magnitude: float, dtype: torch.dtype) -> bool:
    finfo = torch.finfo(dtype)
    return difference > _RESOLUTION_FACTOR * max(finfo.eps * magnitude, finfo.tiny)


def measure_with_float64_fallback[Result](
    loss: BatchLoss, step_size: float, measure: Callable[[torch.dtype], tuple[Result, bool]]
) -> Result:
    """Call `measure` in float32, then in float64 if it overflows or returns `(result, False)`."""
    if loss.isolated.dtype == torch.float32 and step_size < torch.finfo(torch.float32).max:
        with suppress(NotFiniteError):
            result, is_accurate = measure(torch.float32)
            if is_accurate:
                return result
    return measure(torch.float64)[0]


def parse_positive_float(name: str, value: Any) -> float:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not (isinstance(number, Real) and 0 < float(number) < math.inf):
        raise IneqError(f"{name} is {value!r}. Pass a finite, positive number.")
    return float(number)
