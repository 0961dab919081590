"""`assert_bound_holds` and its failure messages."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

from hypothesis import currently_in_test_context, event, reject
from torch import Tensor, nn

from ineq.api.check import check, jacobian_norms
from ineq.capture.model_info import inspect_model
from ineq.errors import IneqError, OutOfRangeError
from ineq.report import Report
from ineq.report.data import ROUNDING, Layer
from ineq.testing import replay

# Relative error of a float32 model's results. A value that exactly equals its limit must pass.
_LIMIT_RTOL = 1e-4
_JACOBIAN_OPTIONS = "wrt", "at", "shared", "progress"


def assert_bound_holds(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    require_all_layers: bool = False,
    min_tightness: float | None = None,
    max_input_grad: float | None = None,
    max_lipschitz: float | None = None,
    **options: Any,
) -> Report:
    """Run `ineq.check(model, x, y, **options)`, assert that the bound holds, and return the report.

    Inside a Hypothesis test, an example outside float64's range or precision is discarded.

    Args:
        require_all_layers: Also fail if any layer has an excluded term, as after a refactoring
            that adds a skip connection or ties two weights. With `constant="circuit"`, also fail
            if a layer is a wire (has zero resistance) on any sample.
        min_tightness: Also fail if `lhs / rhs` is below this value for any sample.
        max_input_grad: Also fail if ‖∇ₓf‖, not squared, is above this value for any sample.
        max_lipschitz: Also fail if ‖∂output/∂x‖₂, from `ineq.jacobian_norms`, is above this value
            for any sample. It does not depend on `f`.

    >>> import ineq, torch
    >>> model, x = ineq.MLP([4, 8, 8, 2], residual=True), torch.randn(5, 4)
    >>> assert_bound_holds(model, x).verdict
    'holds'
    >>> assert_bound_holds(model, x, require_all_layers=True)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: require_all_layers=True, but terms are excluded. Layer '2.0': ...
    """
    __tracebackhide__ = True
    _validate_arguments(require_all_layers, min_tightness, options)
    max_input_grad = _parse_limit("max_input_grad", max_input_grad)
    max_lipschitz = _parse_limit("max_lipschitz", max_lipschitz)
    if options.get("parameters") is not None:  # A replay script can contain only their names.
        options["parameters"] = list(inspect_model(model).resolve_parameters(options["parameters"]))
    try:
        report = check(model, x, y, **options)
        norms = report.input_grad_sq.sqrt()
        messages = [_describe_excess("|df/dx|", norms, "max_input_grad", max_input_grad)]
        if max_lipschitz is not None:
            norms = jacobian_norms(
                model, x, **{k: v for k, v in options.items() if k in _JACOBIAN_OPTIONS}
            )
            quantity = "The spectral norm of d(output)/dx"
            messages.append(_describe_excess(quantity, norms, "max_lipschitz", max_lipschitz))
    except OutOfRangeError:
        if currently_in_test_context():
            event("discarded: a squared norm is outside float64's range")
            reject()
        raise
    if not any(messages) and report.unresolved.all() and currently_in_test_context():
        event("discarded: no gradient is above float64's rounding error")
        reject()
    messages.append(_get_failure_message(report, require_all_layers, min_tightness))
    if not (message := "\n".join(filter(None, messages))):
        return report
    arguments = {"model": model, "x": x, "y": y} | options
    arguments |= {"require_all_layers": require_all_layers or None, "min_tightness": min_tightness}
    arguments |= {"max_input_grad": max_input_grad, "max_lipschitz": max_lipschitz}
    replay.record_failed_call("assert_bound_holds", arguments)
    raise AssertionError(f"{message}\n\n{report}")


def _validate_arguments(
    require_all_layers: bool, min_tightness: Any, options: dict[str, Any]
) -> None:
    if min_tightness is not None and not (
        isinstance(min_tightness, int | float) and 0 <= min_tightness <= 1
    ):
        raise IneqError(
            f"min_tightness is {min_tightness!r}, but tightness is the ratio lhs / rhs. "
            "Pass a number in [0, 1]."
        )
    if require_all_layers and (options.get("assume_chain") or options.get("constant") == "optimal"):
        raise IneqError(
            "require_all_layers=True has no effect with assume_chain=True or constant='optimal', "
            "which ignore skip connections and tied weights. Use a separate call without them."
        )


def _parse_limit(name: str, limit: Any) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) >= 0:
        raise IneqError(f"{name} is {limit!r}, but it limits a norm. Pass a number, 0 or more.")
    return float(limit)


def _describe_excess(quantity: str, norms: Tensor, name: str, limit: float | None) -> str | None:
    """Name the sample with the largest of `norms`, or return None if none is above `limit`."""
    if limit is None or not (excess_count := int((norms > limit * (1 + _LIMIT_RTOL)).sum())):
        return None
    return (
        f"{quantity} is {norms.max():.6g} on sample {int(norms.argmax())}, above {name}={limit:g}. "
        f"Samples above the limit: {excess_count:,} of {len(norms):,}."
    )


def _get_failure_message(
    report: Report, require_all_layers: bool, min_tightness: float | None
) -> str | None:
    reasons = ((name, _get_exclusion_reason(layer, report)) for name, layer in _iter_layers(report))
    exclusions = " ".join(f"Layer {name!r}: {reason}." for name, reason in reasons if reason)
    if report.verdict == "violated" and report.resolved_tightness.max() <= 1 + ROUNDING:
        name, ratios = max(report.iter_term_ratios(), key=lambda excess: excess[1].max().item())
        return (
            f"The bound is violated on sample {int(ratios.argmax())}: a term of layer {name!r} is "
            f"{ratios.max():.6g} times the squared gradient norm of its parameter."
        )
    if report.verdict == "violated":
        return f"The bound is violated on {_describe_worst_sample(report, is_violation=True)}."
    if report.unresolved.all():
        return "The bound is vacuous: no sample has a gradient above float64's rounding error."
    if report.verdict == "vacuous":
        return f"The bound is vacuous: its constant is 0. {exclusions}".strip()
    if require_all_layers and exclusions:
        return f"require_all_layers=True, but terms are excluded. {exclusions}"
    if min_tightness is not None and report.resolved_tightness.min() < min_tightness * (
        1 - _LIMIT_RTOL
    ):
        sample = _describe_worst_sample(report, is_violation=False)
        return f"Tightness is below min_tightness={min_tightness} on {sample}."
    return None


def _iter_layers(report: Report) -> Iterator[tuple[str, Layer]]:
    return iter(report.layers_by_name.items())


def _get_exclusion_reason(layer: Layer, report: Report) -> str | None:
    """Return why `layer` is partly or fully excluded from the constant, or None."""
    if layer.excluded or layer.resistance is None:
        return layer.excluded
    # Skip samples with ∇ₓf = 0, where an inactive layer has zero resistance in any model.
    is_wire = (layer.resistance == 0) & (report.input_grad_sq > 0) & ~report.unresolved
    return f"it is a wire on sample {int(is_wire.int().argmax())}" if is_wire.any() else None


def _describe_worst_sample(report: Report, is_violation: bool) -> str:
    """Name the sample and layer with the largest excess if `is_violation`, else the most slack."""
    sign = 1 if is_violation else -1
    i = int((sign * report.tightness).masked_fill(report.unresolved, -math.inf).argmax())
    text = (
        f"sample {i}: the left side is {report.lhs[i]:.6g} and the right side {report.rhs[i]:.6g} "
        f"(tightness {report.tightness[i]:.10g})"
    )
    # In a circuit, lhs > rhs is valid for a layer that carries only part of the current.
    layer_sides = [
        (0.0 if layer.lhs is None else layer.lhs[i].item(), layer.rhs[i].item(), name)
        for name, layer in _iter_layers(report)
        if layer.rhs is not None and not (is_violation and _has_partial_current(layer, report, i))
    ]
    if not layer_sides or report.constant_name == "optimal":  # It has no per-layer terms.
        return text
    lhs, rhs, name = max(layer_sides, key=lambda sides: sign * (sides[0] - sides[1]))
    return f"{text}. The worst layer is {name!r}, with lhs={lhs:.6g} and rhs={rhs:.6g}"


def _has_partial_current(layer: Layer, report: Report, sample_index: int) -> bool:
    if layer.resistance is None or layer.lhs is None:
        return False
    series_lhs = layer.resistance[sample_index] * report.input_grad_sq[sample_index]
    return bool(layer.lhs[sample_index] < series_lhs * (1 - ROUNDING))
