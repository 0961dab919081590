"""Compute the extreme eigenvalues of the Hessian, and classify critical points."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ineq import autograd_nodes, torch_private
from ineq.api.entry_point import api_entry_point
from ineq.capture.loss_function import Function
from ineq.errors import IneqError, wrap_user_errors
from ineq.landscape.loss import (
    BatchLoss,
    compute_gradient,
    compute_total_norm,
    make_not_finite_error,
    materialize_grads,
    open_batch_loss,
    parse_positive_float,
)
from ineq.linalg.lanczos import estimate_top_eigenvalues, make_start_vector
from ineq.linalg.lockstep import run_solver
from ineq.linalg.operators import FunctionOperator
from ineq.validation.derivatives import (
    find_custom_functions,
    make_second_derivative_error,
    matches_finite_difference,
)

PointKind = Literal["minimum", "maximum", "saddle", "undecided", "not a critical point"]

_MIN_FLOAT32_TOLERANCE = 1e-5
_MIN_FLOAT64_TOLERANCE = 1e-12
_CRITICAL_DISTANCE = 1e-6  # Relative to |θ|: several times float32's rounding error.
_FINITE_DIFFERENCE_STEP = 1e-8  # Relative to |θ|.


@dataclass(frozen=True)
class Curvature:
    """The extreme eigenvalues of the Hessian. They and `gradient_norm` determine `kind`."""

    smallest: float
    largest: float
    gradient_norm: float
    kind: PointKind


@api_entry_point
def hessian_extremes(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Function,
    tolerance: float = 1e-4,
    gradient_tolerance: float | None = None,
    max_steps: int = 2000,
) -> Curvature:
    """Return the smallest and largest Hessian eigenvalues, by Lanczos on Hessian-vector products.

    Args:
        tolerance: The error of the eigenvalues, relative to `|H|₂`. For `kind`, an eigenvalue
            within twice this error of zero is treated as zero.
        gradient_tolerance: The largest `|∇L|` at a critical point. The default is independent of
            the scale of the loss, and accepts a distance of about `1e-6·max(1, |θ|)` from one.

    >>> model = nn.Linear(2, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> point = hessian_extremes(model, torch.eye(2), f=lambda u: 3 * u[0] ** 2 - u[1] ** 2)
    >>> round(point.smallest, 3), round(point.largest, 3), point.kind
    (-2.0, 6.0, 'saddle')
    """
    tolerance = parse_positive_float("tolerance", tolerance)
    if not _MIN_FLOAT64_TOLERANCE <= tolerance < 0.5:
        raise IneqError(f"tolerance is {tolerance!r}. Pass a relative error in [1e-12, 0.5).")
    max_steps = math.ceil(parse_positive_float("max_steps", max_steps))
    if gradient_tolerance is not None and gradient_tolerance != 0:
        gradient_tolerance = parse_positive_float("gradient_tolerance", gradient_tolerance)
    with open_batch_loss(model, x, y, f) as loss:
        dtype = loss.isolated.dtype if tolerance >= _MIN_FLOAT32_TOLERANCE else torch.float64
        names = loss.get_trainable_names()
        value, leaves = loss.evaluate_with_leaves(loss.get_parameters(dtype), names)
        function_names = find_custom_functions(autograd_nodes.find_ancestor_nodes([value]))
        if function_names:  # The finite-difference check of their double backward needs float64.
            value, leaves = loss.evaluate_with_leaves(loss.get_parameters(torch.float64), names)
        grads = compute_gradient(value, leaves, create_graph=True)
        gradient_norm, theta_norm = compute_total_norm(grads), compute_total_norm(leaves)
        hvp = partial(_compute_hvp, grads, leaves)
        if function_names:
            _check_hvp_numerically(loss, grads, leaves, function_names)
        smallest, largest = _compute_extreme_eigenvalues(hvp, leaves, tolerance, max_steps)
        if gradient_tolerance is None and gradient_norm:
            # |g|² ≤ |Hg||δ| at a distance δ from a critical point. Using |H|₂ instead would accept
            # a nonzero gradient along a direction of low curvature.
            curvature = compute_total_norm([hvp(_flatten_tensors(grads) / gradient_norm)])
            gradient_tolerance = _CRITICAL_DISTANCE * curvature * max(1, theta_norm)
    if gradient_norm > (gradient_tolerance or 0):
        return Curvature(smallest, largest, gradient_norm, "not a critical point")
    kind = _classify_critical_point(smallest, largest, 2 * tolerance * max(largest, -smallest))
    return Curvature(smallest, largest, gradient_norm, kind)


def _classify_critical_point(smallest: float, largest: float, threshold: float) -> PointKind:
    if smallest > threshold:
        return "minimum"
    if largest < -threshold:
        return "maximum"
    return "saddle" if smallest < -threshold and largest > threshold else "undecided"


def _compute_extreme_eigenvalues(
    hvp: Callable[[Tensor], Tensor], leaves: list[Tensor], tolerance: float, max_steps: int
) -> tuple[float, float]:
    size, template = sum(leaf.numel() for leaf in leaves), leaves[0].detach()
    operator = FunctionOperator(hvp, hvp, (1, size, size), flop_count=0)
    start = make_start_vector(size, template.dtype, template.device)[None, None]
    solver = estimate_top_eigenvalues(operator, start, tolerance, max_steps, both_ends=True)
    eigenvalues, unconverged = run_solver(solver)
    largest, negated_smallest = eigenvalues.flatten().tolist()
    if not math.isfinite(largest + negated_smallest):
        raise make_not_finite_error("Hessian")
    if len(unconverged):
        raise IneqError(
            f"The eigenvalues did not converge in max_steps={max_steps}. The current estimates "
            f"are {-negated_smallest:.6g} and {largest:.6g}. Increase max_steps or tolerance."
        )
    if max(largest, negated_smallest) < torch.finfo(template.dtype).tiny:  # The Hessian is zero.
        return 0.0, 0.0
    return 0.0 - negated_smallest, largest


def _compute_hvp(grads: list[Tensor], leaves: list[Tensor], v: Tensor) -> Tensor:
    """Return the Hessian-vector product Hv, by a backward pass through the graph of `grads`."""
    pairs = zip(grads, _unflatten_like(v, leaves), strict=True)
    differentiable = [(grad, cotangent) for grad, cotangent in pairs if grad.requires_grad]
    if not differentiable:
        return torch.zeros_like(v)
    outputs, cotangents = zip(*differentiable, strict=True)
    with wrap_user_errors(
        "The loss has no second derivative", "Use operations with a double backward."
    ):
        products = autograd_nodes.run_backward(outputs, cotangents, leaves, False)
    return _flatten_tensors(materialize_grads(products, leaves)).view(v.shape)


def _unflatten_like(v: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    chunks = v.view(-1).split_with_sizes([leaf.numel() for leaf in leaves])
    return [chunk.view_as(leaf) for chunk, leaf in zip(chunks, leaves, strict=True)]


def _flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _check_hvp_numerically(
    loss: BatchLoss, grads: list[Tensor], leaves: list[Tensor], function_names: list[str]
) -> None:
    """Compare Hv with finite differences. Autograd omits a custom backward that has no graph."""
    names, g = loss.get_trainable_names(), _flatten_tensors(grads)
    v = make_start_vector(len(g), g.dtype, g.device)
    hvp, theta = _compute_hvp(grads, leaves, v), [leaf.detach() for leaf in leaves]
    step = _FINITE_DIFFERENCE_STEP * max(1, compute_total_norm(leaves))
    for h in step, -step:  # One of the two steps may cross a non-differentiable point.
        perturbed = torch_private.foreach_add(theta, _unflatten_like(v, leaves), alpha=h)
        parameters = loss.get_parameters(g.dtype) | dict(zip(names, perturbed, strict=True))
        perturbed_grads = compute_gradient(*loss.evaluate_with_leaves(parameters, names))
        if matches_finite_difference(hvp, g, _flatten_tensors(perturbed_grads), h):
            return
    raise make_second_derivative_error(function_names)
