"""Convert a `Measurement` to the public result types."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ineq.errors import OutOfRangeError
from ineq.execution.measurement import Array, LayerMeasurement, Measurement
from ineq.report import Report
from ineq.report.data import OTHER_PARAMETERS, GradientNorms, Layer, Verdict


def build_gradient_norms(measurement: Measurement) -> GradientNorms:
    input_grad_sq, rhs, by_parameter = _unscale(measurement)
    tensors = _to_tensors({n: by_parameter.get(n, 0 * rhs) for n in measurement.parameter_names})
    input_tensor = torch.from_numpy(input_grad_sq) if measurement.has_x else None
    return GradientNorms(input_tensor, torch.from_numpy(rhs), tensors)


@np.errstate(all="ignore")
def build_report(measurement: Measurement) -> Report:
    input_grad_sq, rhs, by_parameter = _unscale(measurement)
    constant, constant_name = measurement.constant, measurement.constant_name
    lhs = constant * input_grad_sq
    if not np.isfinite(lhs).all():
        raise OutOfRangeError(
            "The constant is outside float64's range, so the left side cannot be reported. "
            "Rescale x or the weights, or check fewer layers."
        )
    verdict: Verdict = "violated" if measurement.find_violations().any() else "holds"
    terms = measurement.by_parameter if constant_name == "optimal" else measurement.iter_terms()
    if measurement.is_unresolved.all() or not any(terms):
        verdict = "vacuous"
    layers = measurement.layers.values()
    call_counts = Counter(n for layer in layers for n in {*layer.weight_names, *layer.bias_names})

    def sum_norms_sq(names: Iterable[str]) -> Array:
        norms_sq = [by_parameter[name] if name in by_parameter else 0 * rhs for name in names]
        return sum(norms_sq[1:], norms_sq[0]) if norms_sq else None

    def compute_term(contribution: Array) -> Array:
        return (0 if contribution is None else contribution) * input_grad_sq

    def build_layer(name: str, layer: LayerMeasurement) -> Layer:
        names = dict.fromkeys(layer.weight_names + layer.bias_names)
        jacobian_field = "jacobian_norm" if constant_name == "published" else "product_norm"
        arrays = {
            "input_norm": _take_root(layer.input_sq),
            jacobian_field: _take_root(layer.jacobian_sq),
            "weight_grad_sq": sum_norms_sq(layer.weight_names),
            "bias_grad_sq": sum_norms_sq(layer.bias_names),
            "own_grad_sq": sum_norms_sq(n for n in names if call_counts[n] == 1),
        }
        if constant_name != "optimal":
            arrays["weight_term"] = compute_term(layer.weight_contribution)
            arrays["bias_term"] = compute_term(layer.bias_contribution)
        if constant_name == "circuit":
            arrays["resistance"] = 0 * rhs if layer.resistance is None else layer.resistance
        if layer.delta_sq is not None and layer.weight_sq is not None:
            at_h, at_x = layer.input_grad_sq, measurement.input_grad_sq
            arrays["weight_alignment"] = _compute_alignment(at_h, layer.delta_sq * layer.weight_sq)
            arrays["jacobian_alignment"] = _compute_alignment(at_x, layer.jacobian_sq * at_h)
        weight_norm = _take_root(layer.weight_sq)
        return Layer(name, layer.exclusion_reason, weight_norm, **_to_tensors(arrays))

    others = {name: norm_sq for name, norm_sq in by_parameter.items() if call_counts[name] > 1}
    others[OTHER_PARAMETERS] = sum_norms_sq(name for name in by_parameter if not call_counts[name])
    tightness = np.where(lhs == 0, 0, constant * measurement.input_grad_sq / measurement.rhs)
    sides = {"lhs": lhs, "rhs": rhs, "constant": constant, "input_grad_sq": input_grad_sq}
    return Report(
        verdict,
        **_to_tensors(sides | {"tightness": tightness, "unresolved": measurement.is_unresolved}),
        layers=tuple(build_layer(*item) for item in measurement.layers.items()),
        constant_name=constant_name,
        assume_chain=measurement.assume_chain,
        other_grad_sq=_to_tensors(others),
        advice=measurement.advice,
        has_f=measurement.has_f,
    )


def _to_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}


@np.errstate(all="ignore")
def _unscale(measurement: Measurement) -> tuple[Array, Array, dict[str, Array]]:
    """‖∇ₓf‖², ‖∇_θ f‖² and each parameter's part of it, with the scale of f multiplied back in."""
    scale, by_parameter = measurement.scale, measurement.by_parameter
    scaled = np.array([measurement.input_grad_sq, measurement.rhs, *by_parameter.values()])
    norms_sq = scaled * scale * scale
    maximum = norms_sq.max()
    if maximum == np.inf or (maximum < 1e-300 and (scaled * (scale > 0)).any()):
        raise OutOfRangeError(
            f"The gradient of f at the output reaches {scale.max():.1e}, which puts the "
            "squared norms outside float64's range. Multiply f by a constant."
        )
    return norms_sq[0], norms_sq[1], dict(zip(by_parameter, norms_sq[2:], strict=True))


def _take_root(square: Any) -> Any:
    return None if square is None else square**0.5


def _compute_alignment(actual_sq: Array, maximum_sq: Array) -> Array:
    return np.where(maximum_sq > 0, actual_sq / maximum_sq, 0)
