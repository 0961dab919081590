"""A configurable multilayer perceptron, and its conversion from scikit-learn."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ineq.errors import IneqError

Activation = str | nn.Module | Callable[[], nn.Module]


class Sine(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return z.sin()


class Exp(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return z.exp()


class TwoProbabilities(nn.Module):
    """Map a binary logit of shape `[..., 1]` to class probabilities of shape `[..., 2]`."""

    def forward(self, z: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(z), z], -1).softmax(-1)


class Scaler(nn.Module):
    """Per-feature `(x - center) / scale`. Both are buffers, so they are not part of θ."""

    center: Tensor
    scale: Tensor

    def __init__(self, center: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.scale.shape:  # Otherwise a size of 1 would broadcast.
            raise IneqError(
                f"x has shape {list(x.shape)}, but the scaler was fitted on {len(self.scale)} "
                "features. Pass the features in the last dimension."
            )
        return (x - self.center) / self.scale


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "prelu": nn.PReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "sin": Sine,
    "exp": Exp,
    "identity": nn.Identity,
    "softmax": lambda: nn.Softmax(-1),
    "log_softmax": lambda: nn.LogSoftmax(-1),
}
_NORMALIZATIONS: dict[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "batch": nn.BatchNorm1d,
    "rms": nn.RMSNorm,
}
_INITIALIZERS: dict[str, Callable[[Tensor], Any]] = {
    "he": nn.init.kaiming_normal_,
    "kaiming": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_normal_,
    "lecun": lambda weight: nn.init.kaiming_normal_(weight, nonlinearity="linear"),
    "orthogonal": nn.init.orthogonal_,
}

# Each maps a scaler to `(center, scale)`. `mean_` can be fitted although `with_mean` is false.
_SCALER_PARAMETERS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "StandardScaler": lambda s: (s.mean_ if s.with_mean else 0, s.scale_ if s.with_std else 1),
    "MinMaxScaler": lambda s: (-s.min_ / s.scale_, 1 / s.scale_),
    "MaxAbsScaler": lambda s: (0, s.scale_),
    "RobustScaler": lambda s: (
        s.center_ if s.with_centering else 0,
        s.scale_ if s.with_scaling else 1,
    ),
}


class MLP(nn.Sequential):
    """A stack of linear layers. Each hidden layer is followed by norm, activation and dropout.

    Args:
        widths: The feature counts of the input, each hidden layer and the output.
        activation: A name, a module class, a module instance (copied for each layer), or a list
            with one of these per hidden layer.
        init: "he", "xavier", "lecun", "orthogonal", or a function that initialises a weight in
            place. Biases are then set to 0. None keeps torch's default initialisation.
        norm: "layer", "batch", "rms", or a function that takes a width and returns a module.
        residual: Add a skip connection around each hidden layer with a square weight.

    >>> model = MLP([784, 256, 10], activation="gelu", norm="layer")
    >>> [type(layer).__name__ for layer in model]
    ['Linear', 'LayerNorm', 'GELU', 'Linear']
    """

    def __init__(
        self,
        widths: Sequence[int],
        activation: Activation | Sequence[Activation] = "relu",
        *,
        bias: bool = True,
        output_activation: Activation | None = None,
        init: str | Callable[[Tensor], Any] | None = None,
        norm: str | Callable[[int], nn.Module] | None = None,
        residual: bool = False,
        dropout: float = 0.0,
    ) -> None:
        width_list: list[Any] = list(widths) if hasattr(widths, "__iter__") else [widths]
        are_positive = all(isinstance(width, Integral) and int(width) > 0 for width in width_list)
        if len(width_list) < 2 or not are_positive:
            raise IneqError(
                f"widths is {widths!r}, but must list positive integers for the input, any hidden "
                "layers and the output, such as [784, 256, 10]."
            )
        *hidden_shapes, output_shape = pairwise(map(int, width_list))
        is_per_layer = isinstance(activation, list | tuple)
        activations: Any = activation if is_per_layer else [activation] * len(hidden_shapes)
        if len(activations) != len(hidden_shapes):
            raise IneqError(
                f"activation has {len(activations)} items for {len(hidden_shapes)} hidden layers. "
                "Pass one per hidden layer, and use output_activation= for the last layer."
            )
        if not 0 <= dropout < 1:
            raise IneqError(f"dropout is {dropout!r}. Pass a probability in [0, 1).")
        if residual and all(fan_in != fan_out for fan_in, fan_out in hidden_shapes):
            raise IneqError(
                f"residual=True has no effect with widths={width_list}: no hidden layer has equal "
                "input and output widths. Repeat a width, as in [784, 256, 256, 10]."
            )
        initialize_weight = _resolve_option("init", init, _INITIALIZERS)
        build_norm = _resolve_option("norm", norm, _NORMALIZATIONS)
        if not is_per_layer:
            _build_activation(activation)  # Validate it even if there is no hidden layer.

        def build_linear(in_features: int, out_features: int) -> nn.Linear:
            layer = nn.Linear(in_features, out_features, bias)
            if initialize_weight:
                with torch.no_grad():
                    initialize_weight(layer.weight)
                    if bias:
                        layer.bias.zero_()
            return layer

        layers: list[nn.Module] = []
        for (fan_in, fan_out), layer_activation in zip(hidden_shapes, activations, strict=True):
            block: list[nn.Module] = [build_linear(fan_in, fan_out)]
            block += [build_norm(fan_out)] if build_norm else []
            block.append(_build_activation(layer_activation))
            block += [nn.Dropout(dropout)] if dropout else []
            layers += [Residual(*block)] if residual and fan_in == fan_out else block
        layers.append(build_linear(*output_shape))
        if output_activation is not None:
            layers.append(_build_activation(output_activation))
        super().__init__(*layers)

    def __getitem__(self, index: Any) -> Any:
        """For a slice, return an `nn.Sequential` that shares the layers and keeps their names."""
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)

    @classmethod
    def from_sklearn(cls, estimator: Any) -> "MLP":
        """Convert a fitted `MLPClassifier` or `MLPRegressor`, copying its weights and dtype.

        The model computes `predict_proba` for a classifier, and otherwise `predict` with shape
        `[batch_size, outputs]`. Affine scalers at the start of a `Pipeline` become layers without
        parameters, so x is the unscaled features and θ is only the MLP's weights and biases.
        """
        *scalers, (_, estimator) = [*_iter_pipeline_steps(estimator, "")] or [("", estimator)]
        if not all(hasattr(estimator, name) for name in ("coefs_", "out_activation_")):
            raise IneqError(
                f"estimator is a {type(estimator).__name__} without fitted layers. Pass a fitted "
                "MLPClassifier or MLPRegressor, or a Pipeline that ends in one."
            )
        weights = [torch.tensor(matrix.T) for matrix in estimator.coefs_]
        aliases = {"logistic": "sigmoid"}
        output_activation: Any = aliases.get(estimator.out_activation_, estimator.out_activation_)
        if output_activation == "sigmoid" and len(weights[-1]) == 1:
            output_activation = TwoProbabilities
        elif output_activation == "identity":
            output_activation = None
        widths = [weights[0].shape[1], *map(len, weights)]
        activation = aliases.get(estimator.activation, estimator.activation)
        with torch.device("meta"):  # Initialisation on this device does not advance the RNG.
            model = cls(widths, activation, output_activation=output_activation)
        linear_layers = [layer for layer in model if isinstance(layer, nn.Linear)]
        for layer, weight, bias in zip(linear_layers, weights, estimator.intercepts_, strict=True):
            layer.weight = nn.Parameter(weight.contiguous())
            layer.bias = nn.Parameter(torch.tensor(bias, dtype=weight.dtype))
        for index, (name, step) in enumerate(scalers):
            model.insert(index, _convert_scaler(name, step, weights[0]))
        return model


def _iter_pipeline_steps(step: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Flatten nested pipelines, skipping passthrough steps. Names are as in `set_params`."""
    if _get_sklearn_class_name(step) == "Pipeline":
        for key, child in step.steps:
            yield from _iter_pipeline_steps(child, f"{name}__{key}" if name else key)
    elif not (step is None or (isinstance(step, str) and step == "passthrough")):
        yield name, step


def _get_sklearn_class_name(step: Any) -> str | None:
    """Return None for a user subclass, which may override `transform`."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else None


def _convert_scaler(name: str, step: Any, weight: Tensor) -> Scaler:
    label = f"Step {name!r} ({type(step).__name__}) of the Pipeline"
    in_features = weight.shape[1]
    get_parameters = _SCALER_PARAMETERS.get(_get_sklearn_class_name(step) or "")
    hint = "apply the pipeline up to that step to x, and pass only the remaining steps."
    if get_parameters is None:
        raise IneqError(
            f"{label} is not one of the affine scalers {', '.join(_SCALER_PARAMETERS)}. "
            f"Replace it, or {hint}"
        )
    if getattr(step, "clip", False):
        raise IneqError(f"{label} has clip=True, which is not affine. Set clip=False, or {hint}")
    if getattr(step, "n_features_in_", None) != in_features:
        raise IneqError(f"{label} is not fitted on the {in_features} MLP inputs. Fit the Pipeline.")
    center, scale = (torch.tensor(value, dtype=weight.dtype) for value in get_parameters(step))
    return Scaler(center.expand(in_features).clone(), scale.expand(in_features).clone())


def _build_activation(activation: Any) -> nn.Module:
    if isinstance(activation, nn.Module):
        return copy.deepcopy(activation)
    factory = _resolve_option("activation", activation, ACTIVATIONS)
    try:
        module = factory()
    except TypeError:
        module = None
    if not isinstance(module, nn.Module):
        raise IneqError(
            f"activation {activation!r} does not construct an nn.Module. Pass a name such as "
            "'relu', a class such as nn.ReLU, or an instance such as nn.LeakyReLU(0.2)."
        )
    return module


def _resolve_option(parameter_name: str, value: Any, choices: dict[str, Any]) -> Any:
    if isinstance(value, str) and value.lower() in choices:
        return choices[value.lower()]
    if value is None or (callable(value) and not isinstance(value, nn.Module)):
        return value
    raise IneqError(
        f"{parameter_name} {value!r} is unknown. Choose from {', '.join(choices)}, or a callable."
    )
