"""Evaluate both sides of `|Pg|² = |g|² - ⟨1,g⟩²/M ≤ |g|²` on a model's gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ineq.errors import IneqError, OutOfRangeError
from ineq.optim import projection
from ineq.report import formatting

_MIN_GRAD_SQ = torch.finfo(torch.float64).tiny / torch.finfo(torch.float64).eps
# Far above float64's rounding error in a sum over any layer's fan-in, and far below float32's.
RELATIVE_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class CentralizationReport:
    """Each field maps a parameter name to a float64 tensor with one element per output unit.

    `lhs` is `|Pg|²`, `rhs` is `|g|²`, and `removed_sq` is `⟨1,g⟩²/M`, each computed independently.
    """

    lhs: dict[str, Tensor]
    rhs: dict[str, Tensor]
    removed_sq: dict[str, Tensor]

    @property
    def holds(self) -> bool:
        """Whether `lhs = rhs - removed_sq` up to rounding, and so `lhs ≤ rhs`, for every unit."""
        return all(self._is_satisfied(name) for name in self.rhs)

    def _is_satisfied(self, name: str) -> bool:
        error = self.lhs[name] + self.removed_sq[name] - self.rhs[name]
        return bool((error.abs() <= RELATIVE_TOLERANCE * self.rhs[name]).all())

    def __str__(self) -> str:
        rows = [["tensor", "units", "|Pg|^2", "|g|^2", "removed", "verdict"]]
        for name, rhs in self.rhs.items():
            ratio = self.removed_sq[name].sum() / rhs.sum() if rhs.any() else 0.0
            sides = [formatting.format_number(side.sum().item()) for side in (self.lhs[name], rhs)]
            verdict = "" if self._is_satisfied(name) else "violated"
            rows.append(
                [
                    formatting.escape_unprintable(name),
                    str(len(rhs)),
                    *sides,
                    f"{ratio:.1%}",
                    verdict,
                ]
            )
        table = formatting.format_table([row[:-1] for row in rows] if self.holds else rows)
        verdict = "holds" if self.holds else "violated"
        return f"|Pg|^2 = |g|^2 - <1,g>^2/M <= |g|^2: {verdict}\n{table}"


def check(model: nn.Module, *, conv_only: bool = False) -> CentralizationReport:
    """Check the inequality for every output unit, on the `.grad` of the weights of `model`.

    Call it after `backward()` and before `optimizer.step()`, which centres the gradients. It has
    no side effects, and skips weights whose `.grad` is None.

    >>> layer = nn.Linear(3, 1)
    >>> layer(torch.tensor([[1.0, 2.0, 6.0]])).sum().backward()
    >>> print(check(layer))
    |Pg|^2 = |g|^2 - <1,g>^2/M <= |g|^2: holds
    tensor  units  |Pg|^2  |g|^2  removed
    weight      1      14     41    65.9%
    """
    type_name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise IneqError(
            f"model is a {type_name}, not a torch.nn.Module. Pass the model, after loss.backward()."
        )
    weights = {n: w for n, w in model.named_parameters() if projection.is_centerable(w, conv_only)}
    if not weights:
        raise projection.make_empty_selection_error(type_name, conv_only)
    grads = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    if not grads:
        raise IneqError(
            f"No weight of model ({type_name}) has a .grad. Call loss.backward() first."
        )
    lhs, rhs, removed_sq = {}, {}, {}
    for name, grad in grads.items():
        lhs[name], rhs[name], removed_sq[name] = _compute_sides(name, grad)
    return CentralizationReport(lhs, rhs, removed_sq)


def _compute_sides(name: str, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `lhs`, `rhs` and `removed_sq`, each of shape `[grad.shape[0]]`."""
    if grad.layout is not torch.strided:
        raise projection.make_sparse_gradient_error(name, "pass a submodule without it as model")
    if not grad.isfinite().all():
        raise IneqError(
            f"The gradient of {name} contains NaN or infinity. "
            "Check the loss, or use a training step that did not overflow."
        )
    dtype = torch.complex128 if grad.is_complex() else torch.float64
    g = grad.detach().to("cpu", dtype, copy=True).flatten(1)
    grad_sq = g.abs().square().sum(1)
    if not grad_sq.sum().isfinite() or (g.any(1) & (grad_sq < _MIN_GRAD_SQ)).any():
        raise OutOfRangeError(
            f"The squared gradient of {name} is outside the range of float64. Rescale the loss."
        )
    removed_sq = (g.sum(1).abs() / g.shape[1] ** 0.5).square()
    projection.center_(g)
    return g.abs().square().sum(1), grad_sq, removed_sq
