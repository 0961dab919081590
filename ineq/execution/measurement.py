"""The per-sample results of a measurement, how chunks combine, and whether the bound holds.

Each array is float64 of shape `[batch_size]`: a tensor on the model's device until the driver
copies it to the host, and a NumPy array afterwards.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ineq.report.data import ROUNDING, TERM_ROUNDING

type Array = Any


class LayerMeasurement(NamedTuple):
    weight_names: tuple[str, ...] = ()
    bias_names: tuple[str, ...] = ()
    exclusion_reason: str | None = None
    weight_sq: Any = None  # One number for all samples.
    input_sq: Array = None
    jacobian_sq: Array = None
    weight_contribution: Array = None  # To C, or None if the term is excluded.
    bias_contribution: Array = None
    resistance: Array = None
    in_series: Array = None  # The contribution to a circuit's C where all current passes.
    delta_sq: Array = None  # ‖δ‖² and ‖Wᵀδ‖², for the alignments.
    input_grad_sq: Array = None

    def iter_terms(self) -> Iterator[tuple[Array, str]]:
        """The contribution and the parameter of each included term."""
        if self.weight_contribution is not None:
            yield self.weight_contribution, self.weight_names[0]
        if self.bias_contribution is not None:
            yield self.bias_contribution, self.bias_names[0]


@dataclass(frozen=True)
class Measurement:
    """Gradients are those of f divided by `scale`."""

    scale: Array
    input_grad_sq: Array  # For `jacobian_norms`, ‖∂output/∂x‖₂².
    by_parameter: dict[str, Array]  # Of those that reach f.
    relative_error: Array  # What float64's own rounding may have left in a gradient.
    needs_float64: Array
    layers: dict[str, LayerMeasurement] = field(default_factory=dict)
    optimal_constant: Array = None
    advice: str | None = None  # A constant that covers more of the model.
    # The driver fills in the rest.
    constant_name: str = ""
    assume_chain: bool = False
    parameter_names: tuple[str, ...] = ()
    has_x: bool = True  # Token ids alone have no gradient.
    has_f: bool = True

    def iter_terms(self) -> Iterator[tuple[Array, str]]:
        return (term for layer in self.layers.values() for term in layer.iter_terms())

    @cached_property
    def constant(self) -> Array:
        total = sum((value for value, _ in self.iter_terms()), np.zeros_like(self.scale))
        return total if self.optimal_constant is None else self.optimal_constant

    @cached_property
    def rhs(self) -> Array:
        return sum(self.by_parameter.values(), np.zeros_like(self.scale))

    @property
    def is_unresolved(self) -> Array:
        return self.relative_error >= 1

    def require_float64(self, mask: Array) -> "Measurement":
        return replace(self, needs_float64=self.needs_float64 | mask)

    def copy_to_host(self) -> "Measurement":
        """In one transfer, into one block that refers to no tensor."""
        layers = {name: layer._asdict() for name, layer in self.layers.items()}
        records: Any = dict(vars(self)), dict(self.by_parameter), *layers.values()
        slots = [(r, key, t) for r in records for key, t in r.items() if isinstance(t, Tensor)]
        rows = torch.stack([t if t.ndim else t.expand_as(self.scale) for _, _, t in slots])
        for (record, key, tensor), row in zip(slots, rows.numpy(force=True).copy(), strict=True):
            record[key] = row if tensor.ndim else float(row[0])
        by_name = {name: LayerMeasurement(**layer) for name, layer in layers.items()}
        return Measurement(**records[0] | {"by_parameter": records[1], "layers": by_name})

    def find_violations(self, margin: float = ROUNDING) -> Array:
        """Where the left side is above the right, or a term above its own gradient."""
        lhs, limit = self.constant * self.input_grad_sq, 1 + margin + self.relative_error
        return ((lhs > limit * self.rhs) | self._has_excess_term) & ~self.is_unresolved

    @cached_property
    def _has_excess_term(self) -> Array:
        sides = []
        for layer in self.layers.values():
            terms = [(value, self.by_parameter[name]) for value, name in layer.iter_terms()]
            # In a circuit only a layer in series is bounded, and as a whole.
            if terms and self.constant_name == "circuit":
                terms = [(layer.in_series, sum(gradient_sq for _, gradient_sq in terms))]
            sides += terms
        if self.assume_chain or not sides:
            return False
        contributions, gradients_sq = np.array(sides).swapaxes(0, 1)
        limits = (1 + TERM_ROUNDING + self.relative_error) * gradients_sq
        return (contributions * self.input_grad_sq > limits).any(0)


def merge_measurements(parts: list[tuple[Array, Measurement]], sample_count: int) -> Measurement:
    """Write each measurement's first samples to their indices, later ones over earlier ones.

    Control flow can give chunks different layers. In a chain a term is included only if it is in
    all of them. In a circuit it is a wire where it is not.
    """
    indices = [np.arange(*i.indices(sample_count)) if isinstance(i, slice) else i for i, _ in parts]
    measurements = [measurement for _, measurement in parts]
    first, is_circuit = measurements[0], measurements[0].constant_name == "circuit"

    def scatter(arrays: list[Any]) -> Array:
        result = np.empty(sample_count)
        for index, array in zip(indices, arrays, strict=True):
            result[index] = array[: len(index)] if array is not None else 0
        return result

    def merge_arrays(records: list[dict[str, Any]]) -> dict[str, Array]:
        merged = {}
        for name in records[0]:
            values = [record[name] for record in records]
            if any(isinstance(value, np.ndarray) for value in values):
                is_complete = all(value is not None for value in values)
                is_kept = is_complete or (is_circuit and name != "input_sq")
                merged[name] = scatter(values) if is_kept else None
        return merged

    def merge_layer(name: str) -> LayerMeasurement:
        versions = [m.layers.get(name, LayerMeasurement()) for m in measurements]
        present = [m.layers[name] for m in measurements if name in m.layers]
        included = [version for version in present if is_circuit and any(version.iter_terms())]
        reasons = [version.exclusion_reason for version in included[:1] or present]
        if len(present) < len(versions) and not included and first.constant_name != "optimal":
            reasons.append("it runs for only some of the samples")
        named = max(present, key=lambda version: len(version.weight_names + version.bias_names))
        reason = next(filter(None, reasons), None)
        layer = LayerMeasurement(*named[:2], reason, versions[0].weight_sq)
        return layer._replace(**merge_arrays([version._asdict() for version in versions]))

    arrays = merge_arrays([{f.name: getattr(m, f.name) for f in fields(m)} for m in measurements])
    names = dict.fromkeys(name for m in measurements for name in m.by_parameter)
    by_parameter = {n: scatter([m.by_parameter.get(n) for m in measurements]) for n in names}
    layers = {n: merge_layer(n) for n in dict.fromkeys(n for m in measurements for n in m.layers)}
    return replace(first, **arrays, by_parameter=by_parameter, layers=layers)
