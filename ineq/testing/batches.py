"""The Hypothesis strategy for input batches."""

from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.random import Generator
from torch import Tensor, nn

from ineq import pytree
from ineq.api.check import gradient_norms
from ineq.capture.batch import Batch, check_has_x, get_device_and_dtype, make_batch
from ineq.capture.model_info import check_is_module
from ineq.errors import IneqError
from ineq.testing import options, replay, saturation
from ineq.testing.branches import Branches
from ineq.testing.recipes import Recipe

# Repeating an entry raises its probability.
_SAMPLE_KINDS = st.sampled_from(
    ["zero", *["normal"] * 5, "uniform", "uniform", "small", "one_hot", "constant", "corner"]
)


def inputs(
    model: nn.Module,
    *,
    like: Any = None,
    min_samples: int = 1,
    max_samples: int = 8,
    min_value: float = -10.0,
    max_value: float = 10.0,
) -> st.SearchStrategy[Any]:
    """Return a strategy for input batches of `model`, in its dtype and on its device.

    Each sample is normal, uniform, small, zero, one-hot, constant or a corner of the range.

    Args:
        like: An example batch, or a tuple of them, if the input is not `[batch_size, features]`.
            Floating-point tensors provide only their shape. Other tensors, such as token ids and
            masks, are resampled along the batch dimension, so that they stay valid.

    >>> from hypothesis import find
    >>> find(inputs(nn.Linear(3, 2)), lambda x: len(x) == 2)
    tensor([[0., 0., 0.],
            [0., 0., 0.]])
    """
    check_is_module(model)
    options.validate_count_range("samples", min_samples, max_samples)
    options.validate_range("value", min_value, max_value)
    example = make_batch(_infer_example_input(model) if like is None else like, None)
    check_has_x(model, example)
    example = example.detach().to(*get_device_and_dtype(model, example))
    is_tuple = isinstance(like, tuple | list)
    has_recipe = isinstance(getattr(model, "recipe", None), Recipe)

    def build_batch(kinds_and_seed: tuple[list[str], int]) -> Any:
        arguments = _generate_arguments(example, *kinds_and_seed, min_value, max_value)
        x = arguments if is_tuple else arguments[0]
        if has_recipe and isinstance(model, nn.Sequential) and not is_tuple:
            x = saturation.rescale_inputs(model, x, min_value, max_value)
        return replay.record_draw("x", x)

    # `inputs` runs once per drawn model, and defining an `st.composite` is slower than the draw.
    kinds = st.lists(_SAMPLE_KINDS, min_size=min_samples, max_size=max_samples)
    return st.tuples(kinds, options.SEEDS).map(build_batch)


def _generate_arguments(
    example: Batch, kinds: list[str], seed: int, low: float, high: float
) -> Any:
    """Return model arguments with the structure of `example` and one sample per item of `kinds`."""
    rng = np.random.default_rng(seed)
    sample_indices = torch.from_numpy(rng.integers(example.size, size=len(kinds)))

    def generate_tensor(template: Tensor) -> Tensor:
        if not template.ndim:
            return template.clone()
        if not template.is_floating_point():
            return template[sample_indices]
        shape = template.shape[1:]
        values = np.stack([_generate_sample(kind, shape.numel(), low, high, rng) for kind in kinds])
        return torch.from_numpy(values).to(template).view(len(kinds), *shape)

    return pytree.map_tensors(generate_tensor, example.arguments)


def _generate_sample(kind: str, size: int, low: float, high: float, rng: Generator) -> np.ndarray:
    """Return `size` values in `[low, high]`. "zero" is 0 clamped to that range."""
    zero = np.full(size, min(max(0.0, low), high))
    uniform = rng.uniform(low, high, size)
    match kind:
        case "normal" | "small":
            values = zero + rng.standard_normal(size) * (1e-3 if kind == "small" else 1)
            return np.where((low <= values) & (values <= high), values, uniform)
        case "uniform":
            return uniform
        case "one_hot":
            return np.where(np.arange(size) == rng.integers(max(size, 1)), uniform, zero)
        case "constant":
            return np.full(size, rng.uniform(low, high))
        case "corner":
            return np.where(uniform < (low + high) / 2, float(low), float(high))
    return zero


def _infer_example_input(model: nn.Module) -> Tensor:
    if isinstance(recipe := getattr(model, "recipe", None), Recipe) and recipe.positions:
        return torch.ones(1, *recipe.sample_shape)
    first_layer = model
    while isinstance(first_layer, nn.Sequential) and len(first_layer):
        child = first_layer[0]
        first_layer = child.main if isinstance(child, Branches) else child
    if isinstance(first_layer, nn.Linear):
        return torch.ones(1, first_layer.in_features)
    # Registration order can differ from execution order, so try every `in_features`.
    widths = [layer.in_features for layer in model.modules() if isinstance(layer, nn.Linear)]
    first_error = None
    for width in dict.fromkeys(widths):
        example = torch.linspace(0.1, 1, 2 * width).view(2, width)
        try:
            gradient_norms(model, example)
        except IneqError as error:
            first_error = first_error or error
        else:
            return example
    raise IneqError(
        f"Cannot infer the input shape of model ({type(model).__name__}): it does not accept "
        "[batch_size, in_features] for any of its nn.Linear layers. Pass an example batch as like=."
    ) from first_error
