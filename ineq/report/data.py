"""The fields of a report. Per-sample fields are float64 CPU tensors of shape `[sample_count]`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

Verdict = Literal["holds", "violated", "vacuous"]
OTHER_PARAMETERS = "(other parameters)"
ROUNDING = 1e-9  # Relative tolerance of lhs ≤ rhs, for float64 rounding error.
TERM_ROUNDING = 1e-4  # Relative tolerance of a single term, for float32 rounding error.


@dataclass(frozen=True, eq=False)
class GradientNorms:
    input_grad_sq: Tensor | None  # None if the only inputs are token ids.
    parameter_grad_sq: Tensor
    by_parameter: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of an affine layer z = Wh + b, with δ = ∂f/∂z, J = ∂h/∂x. None is "not computed"."""

    name: str
    excluded: str | None = None  # The reason why terms of this call are excluded from C.
    weight_norm: float | None = None  # ‖W‖₂
    input_norm: Tensor | None = None  # ‖h‖
    jacobian_norm: Tensor | None = None  # ‖J‖₂
    product_norm: Tensor | None = None  # ‖WJ‖₂, for the layerwise constant.
    weight_grad_sq: Tensor | None = None  # ‖∇_W f‖²
    bias_grad_sq: Tensor | None = None  # ‖∇_b f‖²
    weight_term: Tensor | None = None  # The weight's contribution to `lhs`.
    bias_term: Tensor | None = None
    weight_alignment: Tensor | None = None  # ‖Wᵀδ‖² / (‖W‖₂² ‖δ‖²)
    jacobian_alignment: Tensor | None = None  # ‖JᵀWᵀδ‖² / (‖J‖₂² ‖Wᵀδ‖²)
    resistance: Tensor | None = None  # For the circuit constant: 0 if shorted, infinite if open.
    own_grad_sq: Tensor | None = None  # The part of `rhs` from parameters that no other call uses.

    @property
    def lhs(self) -> Tensor | None:
        return sum_optional([self.weight_term, self.bias_term])

    @property
    def rhs(self) -> Tensor | None:
        return sum_optional([self.weight_grad_sq, self.bias_grad_sq])

    @property
    def tightness(self) -> Tensor | None:
        lhs, rhs = self.lhs, self.rhs
        return None if lhs is None or rhs is None else torch.where(lhs == 0, 0, lhs / rhs)


@dataclass(frozen=True, eq=False, repr=False)
class ReportData:
    verdict: Verdict
    lhs: Tensor
    rhs: Tensor
    constant: Tensor
    input_grad_sq: Tensor
    tightness: Tensor
    layers: tuple[Layer, ...]
    constant_name: str = "published"
    assume_chain: bool = False
    # Mask of the samples whose gradient is below float64 rounding error. Defaults to all False.
    unresolved: Tensor = None  # type: ignore[assignment]
    # The remainder of `rhs`: one key per parameter that calls share, and `OTHER_PARAMETERS`.
    other_grad_sq: dict[str, Tensor] | None = None
    advice: str | None = None  # A `constant` that gives a tighter bound on this model.
    has_f: bool | None = None  # None if the report was serialized without this field.

    def __post_init__(self) -> None:
        mask = torch.zeros_like(self.lhs) if self.unresolved is None else self.unresolved
        object.__setattr__(self, "unresolved", mask.bool())

    @property
    def input_grad_bound(self) -> Tensor:
        """√(rhs / constant), the upper bound on ‖∇ₓf‖. Infinite where `constant` is 0."""
        return (self.rhs / self.constant).sqrt().masked_fill(self.constant == 0, torch.inf)

    @property
    def resolved_tightness(self) -> Tensor:
        """The `tightness` of the resolved samples, or a single 0 if all are unresolved."""
        return self.lhs[:1] * 0 if self.unresolved.all() else self.tightness[~self.unresolved]

    @property
    def layers_by_name(self) -> dict[str, Layer]:
        return _index_by_name(self.layers)

    @property
    def rows_by_name(self) -> dict[str, Layer]:
        """`layers_by_name`, then one row per `other_grad_sq` key. `own_grad_sq` sums to `rhs`."""
        if self.other_grad_sq is None:  # Older reports do not record which parameters are shared.
            return _index_by_name([replace(layer, own_grad_sq=layer.rhs) for layer in self.layers])
        other_rows = (Layer(name, own_grad_sq=value) for name, value in self.other_grad_sq.items())
        return _index_by_name([*self.layers, *other_rows])

    def iter_term_ratios(self) -> Iterator[tuple[str, Tensor]]:
        """Yield (layer name, term / squared gradient norm) where the bound holds term by term."""
        for layer in () if self.assume_chain else self.layers:
            terms = [layer.weight_term, layer.bias_term]
            norms_sq = [layer.weight_grad_sq, layer.bias_grad_sq]
            if layer.resistance is not None and layer.lhs is not None:
                in_series = layer.lhs >= layer.resistance * self.input_grad_sq * (1 - ROUNDING)
                terms, norms_sq = [layer.lhs * in_series], [layer.rhs]
            for term, norm_sq in zip(terms, norms_sq, strict=True):
                if term is not None and norm_sq is not None:
                    yield layer.name, (term / norm_sq).nan_to_num(0).masked_fill(self.unresolved, 0)


def make_unique_names(names: Iterable[str]) -> Iterator[str]:
    """Yield `names`, with the suffix "#2", "#3" and so on appended to duplicates."""
    counts: Counter[str] = Counter()
    for name in names:
        unique_name = name
        while unique_name in counts:
            counts[name] += 1
            unique_name = f"{name}#{counts[name]}"
        counts[unique_name] = 1
        yield unique_name


def sum_optional(values: Iterable[Tensor | None]) -> Tensor | None:
    tensors = [value for value in values if value is not None]
    return reduce(torch.add, tensors) if tensors else None


def _index_by_name(layers: Sequence[Layer]) -> dict[str, Layer]:
    return dict(zip(make_unique_names(layer.name for layer in layers), layers, strict=True))
