"""Model specifications that rebuild the same weights deterministically."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from ineq.errors import IneqError
from ineq.mlp import ACTIVATIONS, Residual
from ineq.testing import saturation
from ineq.testing.branches import JOIN_OPS, Branches
from ineq.testing.options import validate_choice, validate_count


def _sample_orthogonal(rng: Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal())  # Without the sign correction, every 1×1 matrix is +1.
    return q if rows >= columns else q.T


def _sample_normal(rng: Generator, rows: int, columns: int) -> np.ndarray:
    return rng.standard_normal((rows, columns)) / columns**0.5


WEIGHT_INITS: dict[str, Callable[[Generator, int, int], np.ndarray]] = {
    "normal": _sample_normal,
    "orthogonal": _sample_orthogonal,
    "rank_one": lambda rng, m, n: _sample_normal(rng, m, 1) * _sample_normal(rng, 1, n),
    "identity": lambda rng, m, n: np.eye(m, n),
    "zero": lambda rng, m, n: np.zeros((m, n)),
}
BIAS_INITS: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "normal": lambda rng, width: rng.standard_normal(width),
    "zero": lambda rng, width: np.zeros(width),
    "saturated": lambda rng, width: rng.uniform(5, 30, width) * rng.choice([-1, 1], width),
    "half_dead": lambda rng, width: np.where(np.arange(width) % 2, -1e3, rng.random(width)),
    "dead": lambda rng, width: np.full(width, -1e3),
}
NORMS: dict[str, Callable[..., nn.Module]] = {
    "layer": nn.LayerNorm,
    "batch": nn.BatchNorm1d,
    # The default eps depends on the dtype, so a float64 copy would compute a different function.
    "rms": lambda width: nn.RMSNorm(width, eps=1e-5),
}
TIE_KINDS = ("weight", "layer")


@dataclass(frozen=True)
class LayerRecipe:
    """The specification of a linear layer, followed by its normalisation and activation.

    `skip` adds the input to the output. `tie` reuses the previous layer's "weight", or the whole
    "layer". `twin` adds a parallel linear layer, joined to the activation by "sum" or "product".
    `down` appends a square linear layer, inside the skip connection.
    """

    width: int
    weights: str = "normal"
    scale: float = 1.0
    bias: str | None = "normal"
    activation: str | None = None
    norm: str | None = None
    skip: bool = False
    tie: str | None = None
    twin: str | None = None
    down: bool = False

    def __post_init__(self) -> None:
        validate_count("width", self.width)
        validate_choice("weights", self.weights, WEIGHT_INITS)
        optional_fields: dict[str, Any] = {
            "bias": BIAS_INITS,
            "activation": ACTIVATIONS,
            "norm": NORMS,
            "tie": TIE_KINDS,
            "twin": JOIN_OPS,
        }
        for name, allowed in optional_fields.items():
            validate_choice(name, getattr(self, name), [None, *allowed])

    def __repr__(self) -> str:
        non_default_fields = [
            f", {name}={value!r}"
            for name, value in vars(self).items()
            if value != getattr(LayerRecipe, name, value)
        ]
        return f"LayerRecipe({self.width}{''.join(non_default_fields)})"


@dataclass(frozen=True)
class Recipe:
    """The specification of a model drawn by `mlps`, available as `model.recipe`.

    >>> model = Recipe(3, (LayerRecipe(4, "zero", activation="relu"), LayerRecipe(1))).build()
    >>> model[0].weight.shape, model[0].weight.any().item()
    (torch.Size([4, 3]), False)
    """

    in_features: int
    layers: tuple[LayerRecipe, ...]
    dtype: torch.dtype = torch.float32
    seed: int = 0
    positions: int | None = None  # If set, x has shape `[batch_size, positions, in_features]`.

    def __post_init__(self) -> None:
        if self.positions is not None:
            validate_count("positions", self.positions)
            if any(layer.norm == "batch" for layer in self.layers):
                raise IneqError(
                    f"norm='batch' is incompatible with positions={self.positions}: BatchNorm1d "
                    "treats dimension 1 as channels. Use norm='layer' or norm='rms'."
                )

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.positions, self.in_features) if self.positions else (self.in_features,)

    def build(self) -> nn.Sequential:
        """Return a new model on the CPU, in eval mode."""
        modules: list[nn.Module] = []
        width, linear = self.in_features, None
        for index, layer in enumerate(self.layers):
            _validate_layer_shape(index, layer, width, linear)
            # One generator per layer, so that shrinking a layer does not change the others.
            rng = np.random.default_rng([self.seed, index])
            linear = self._build_linear(layer, width, linear, rng)
            block: list[nn.Module] = [linear]
            if layer.norm:
                block.append(self._build_norm(layer.norm, layer.width, rng))
            if layer.activation or layer.skip:
                block.append(ACTIVATIONS[layer.activation or "identity"]().to("cpu", self.dtype))
            untied = replace(layer, tie=None)
            if layer.twin:
                parallel_linear = self._build_linear(untied, width, None, rng)
                block = [Branches(nn.Sequential(*block), parallel_linear, layer.twin)]
            if layer.down:
                block.append(self._build_linear(untied, layer.width, None, rng))
            modules += [Residual(*block)] if layer.skip else block
            width = layer.width
        model: Any = nn.Sequential(*modules).eval()
        saturation.rescale_layers(model, self._to_tensor(np.zeros((1, self.in_features))))
        model.recipe = self
        return model

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.dtype)

    def _build_linear(
        self, layer: LayerRecipe, in_features: int, previous: nn.Linear | None, rng: Generator
    ) -> nn.Linear:
        if previous and layer.tie == "layer":
            return previous
        linear = _UninitializedLinear(in_features, layer.width, layer.bias is not None)
        linear.__class__ = nn.Linear  # type: ignore[assignment]
        weight = layer.scale * WEIGHT_INITS[layer.weights](rng, layer.width, in_features)
        linear.weight = (
            previous.weight if previous and layer.tie else nn.Parameter(self._to_tensor(weight))
        )
        if layer.bias is not None:
            linear.bias = nn.Parameter(self._to_tensor(BIAS_INITS[layer.bias](rng, layer.width)))
        return linear

    def _build_norm(self, kind: str, width: int, rng: Generator) -> nn.Module:
        """Randomise the parameters and buffers, because the defaults of 1 and 0 can mask bugs."""
        norm = NORMS[kind](width).to("cpu", self.dtype)
        for tensor in norm.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(self._to_tensor(rng.uniform(0.5, 1.5, width)))
        return norm


class _UninitializedLinear(nn.Linear):
    """An `nn.Linear` that skips initialisation, which would advance torch's global RNG."""

    def reset_parameters(self) -> None:
        pass


def _validate_layer_shape(
    index: int, layer: LayerRecipe, in_features: int, previous: nn.Linear | None
) -> None:
    if layer.skip and layer.width != in_features:
        raise IneqError(
            f"layers[{index}] has skip=True, but its input width {in_features} differs from "
            f"width={layer.width}. Set width={in_features}."
        )
    if layer.tie and (previous is None or previous.weight.shape != (layer.width, in_features)):
        raise IneqError(
            f"layers[{index}] has tie={layer.tie!r}, but does not follow a layer with weight shape "
            f"{[layer.width, in_features]}. Put it after a square layer of the same width."
        )
