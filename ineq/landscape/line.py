"""Evaluate the loss and its gradient along the direction of a gradient descent step."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ineq import torch_private
from ineq.api.entry_point import api_entry_point
from ineq.capture.loss_function import Function
from ineq.errors import IneqError
from ineq.landscape.loss import (
    BatchLoss,
    compute_gradient,
    compute_total_norm,
    is_resolved,
    measure_with_float64_fallback,
    open_batch_loss,
    parse_positive_float,
)
from ineq.report import formatting

MULTIPLES = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0)


@dataclass(frozen=True)
class Landscape:
    """`L(θ_a)` and `|∇L(θ_a) - ∇L|` at `θ_a = θ - a·lr·∇L`, for each a in `multiples`."""

    lr: float
    loss: float  # `loss` and `gradient_norm` are evaluated at θ.
    gradient_norm: float
    multiples: tuple[float, ...]
    losses: tuple[float, ...]
    gradient_changes: tuple[float, ...]

    @property
    def loss_range(self) -> tuple[float, float]:
        return min(self.losses), max(self.losses)

    @property
    def gradient_predictiveness(self) -> tuple[float, float]:
        """The minimum and maximum of `gradient_changes`. Smaller values are more predictive."""
        return min(self.gradient_changes), max(self.gradient_changes)

    @property
    def effective_beta(self) -> float:
        """The maximum of `|∇L(θ_a) - ∇L| / |θ_a - θ|`."""
        pairs = zip(self.gradient_changes, self.multiples, strict=True)
        return max(change / a for change, a in pairs) / (self.lr * self.gradient_norm)

    def __str__(self) -> str:
        return formatting.format_table(
            [
                ["", "least", "greatest"],
                ["loss", *map(formatting.format_number, self.loss_range)],
                ["gradient change", *map(formatting.format_number, self.gradient_predictiveness)],
                ["effective beta", "-", formatting.format_number(self.effective_beta)],
            ]
        )


@api_entry_point
def along_gradient(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Function,
    lr: float,
    multiples: Iterable[float] = MULTIPLES,
) -> Landscape:
    """Measure the loss range, gradient predictiveness and effective β at `multiples` of `lr`.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(model.weight)
    >>> print(along_gradient(model, torch.ones(1, 1), f=torch.square, lr=0.5))
                     least  greatest
    loss                 0         9
    gradient change      1         8
    effective beta       -         2
    """
    lr = parse_positive_float("lr", lr)
    items = list(multiples) if hasattr(multiples, "__iter__") else []
    if not items:
        raise IneqError(f"multiples is {multiples!r}. Pass a non-empty list, such as [0.5, 1, 2].")
    multiples = tuple(parse_positive_float("An item of multiples", a) for a in items)
    with open_batch_loss(model, x, y, f) as loss:
        measure = partial(_measure_line, loss, lr, multiples)
        return measure_with_float64_fallback(loss, lr * max(multiples), measure)


def _measure_line(
    loss: BatchLoss, lr: float, multiples: tuple[float, ...], dtype: torch.dtype
) -> tuple[Landscape, bool]:
    """Return the result, and whether its differences are resolved in `dtype`."""
    names, parameters = loss.get_trainable_names(), loss.get_parameters(dtype)
    value, leaves = loss.evaluate_with_leaves(parameters, names)
    initial_loss, grads = value.item(), compute_gradient(value, leaves)
    theta = [parameters[name] for name in names]
    gradient_norm = compute_total_norm(grads)
    if not is_resolved(min(multiples) * lr * gradient_norm, compute_total_norm(theta), dtype):
        if dtype != torch.float64:
            return _measure_line(loss, lr, multiples, torch.float64)[0], True
        raise IneqError(
            f"The gradient norm is {gradient_norm:.3g}, so a step with lr={lr:.3g} is within the "
            "parameters' rounding error. Increase lr, or use hessian_extremes at a critical point."
        )
    losses, changes = [], []
    for a in multiples:
        updated = dict(
            zip(names, torch_private.foreach_add(theta, grads, alpha=-a * lr), strict=True)
        )
        value, leaves = loss.evaluate_with_leaves(parameters | updated, names)
        losses.append(value.item())
        changes.append(
            compute_total_norm(torch_private.foreach_sub(compute_gradient(value, leaves), grads))
        )
    loss_change = max(abs(value - initial_loss) for value in losses)
    return (
        Landscape(lr, initial_loss, gradient_norm, multiples, tuple(losses), tuple(changes)),
        is_resolved(min(changes), gradient_norm, dtype)
        and is_resolved(loss_change, abs(initial_loss), dtype),
    )
