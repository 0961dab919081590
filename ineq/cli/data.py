"""Load inputs and targets from a file, or generate random inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ineq.cli import files
from ineq.cli.model import LoadedModel, format_dtype
from ineq.cli.options import Options, check_random_element_count, parse_sizes
from ineq.cli.terminal import format_names
from ineq.errors import IneqError

_DEFAULT_SAMPLE_COUNT = 256


@dataclass(frozen=True)
class DataArray:
    values: Tensor
    source: str  # For messages, such as "'x' in test.npz".


class DataFile:
    """A file with one array (key "") or with named arrays, which are read on access."""

    def __init__(self, path: Path) -> None:
        self.path, content = path, files.read_data(path)
        if isinstance(content, tuple) and len(content) == 2:
            content = {"x": content[0], "y": content[1]}
        elif isinstance(content, tuple | list):
            content = {str(index): item for index, item in enumerate(content)}
        self.arrays: Mapping[str, Any] = content if isinstance(content, Mapping) else {"": content}

    def find_default_key(self, name: str) -> str | None:
        return next((key for key in (name, name.upper()) if key in self.arrays), None)

    def read_array(self, name: str, key: str | None, allow_sole_array: bool = True) -> DataArray:
        """Read array `name` ("x" or "y"). `key` is the value of --x-key or --y-key."""
        keys = list(self.arrays)
        if key is None:
            key = keys[0] if len(keys) == 1 and allow_sole_array else self.find_default_key(name)
        if key is None or key not in keys:
            available = "one unnamed array" if keys == [""] else format_names(keys)
            if key is not None:
                hint = f"Remove --{name}-key" if keys == [""] else f"Correct --{name}-key"
            elif allow_sole_array:
                hint = f"Select an array with --{name}-key"
            else:
                hint = "Pass --y-key KEY or --targets FILE"
            role = "inputs" if name == "x" else "targets"
            raise IneqError(
                f"{self.path} has no {role} named {key or name!r}: it contains {available}. {hint}."
            )
        source = f"{key!r} in {self.path}" if key else str(self.path)
        with files.wrap_read_errors(self.path):
            value = self.arrays[key]
        return DataArray(_convert_to_tensor(value, source), source)


def _convert_to_tensor(value: Any, source: str) -> Tensor:
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8:
            raise IneqError(
                f"{source} has dtype {value.dtype}. Save it as float32, float64 or integers, with "
                "class indices starting at 0."
            )
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
    if not isinstance(value, Tensor):
        raise IneqError(
            f"{source} is {files.describe_type(value)}, not an array. Save tensors, as in "
            "torch.save({'x': x, 'y': y}, path), or arrays with numpy.savez."
        )
    if value.is_complex():
        raise IneqError(f"{source} is complex. Save its real and imaginary parts as features.")
    if value.ndim == 0 or value.numel() == 0:
        raise IneqError(
            f"{source} has shape {list(value.shape)}, so it contains no samples. Save an array "
            "whose first dimension is the batch dimension."
        )
    return value.detach().to_dense()


def generate_inputs(options: Options, model: LoadedModel, notes: list[str]) -> Tensor:
    shape = [model.in_features or 0]
    shape = parse_sizes("--input-shape", options.input_shape) if options.input_shape else shape
    sample_count = options.samples or _DEFAULT_SAMPLE_COUNT
    check_random_element_count("--samples and the sample shape", sample_count * math.prod(shape))
    count_text = _format_sample_count(sample_count)
    notes.append(f"{count_text} of shape {shape} from the standard normal (seed {options.seed}).")
    # Reseeding would make x repeat the random values that initialized the weights.
    return torch.randn(sample_count, *shape)


def prepare_inputs(
    array: DataArray, options: Options, model: LoadedModel, notes: list[str]
) -> Tensor:
    """Validate and reshape the inputs. They keep their dtype and stay memory-mapped."""
    x, sample_count = array.values[: options.samples], len(array.values)
    shape, count_text = list(x.shape[1:]), _format_sample_count(sample_count)
    count_text = count_text if len(x) == sample_count else f"The first {len(x):,} of {count_text}"
    notes.append(f"{count_text} of shape {shape} from {array.source}.")
    if model.in_features is not None and math.prod(shape) != model.in_features:
        raise IneqError(
            f"{array.source} has shape {[sample_count, *shape]}, but the first layer expects "
            f"{model.in_features} features. Save an array of shape [samples, {model.in_features}]."
        )
    if model.in_features is None and not shape:
        raise IneqError(
            f"{array.source} has shape {[sample_count]}, so the batch dimension is ambiguous. Save "
            "x[None] for one sample, or x[:, None] for samples with one feature."
        )
    if model.in_features is not None and len(shape) != 1:
        notes.append(f"Each sample was flattened to {model.in_features} features in C order.")
        x = x.reshape(len(x), -1)
    if options.divide_by is not None:
        notes.append(f"Divided by {options.divide_by:g}.")
    elif not x.is_floating_point():
        if not (options.at and options.model):
            raise _make_integer_input_error(array, model)
        notes.append("Passed as int64, unscaled.")
        return x
    if model.dtype == torch.float32 and x.dtype.itemsize >= 4 and x.dtype != torch.float32:
        notes.append(f"Rounded from {format_dtype(x.dtype)} to float32, which --float64 avoids.")
    return x


def _make_integer_input_error(array: DataArray, model: LoadedModel) -> IneqError:
    cause = f"{array.source} has dtype {format_dtype(array.values.dtype)}"
    hint = (
        "--divide-by 255 to scale pixels to [0, 1] or --divide-by 1 to use the values unchanged, "
        "or save the preprocessed inputs."
    )
    modules = model.module.named_modules()
    if embeddings := [name for name, m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)]:
        return IneqError(
            f"{cause}, so it has no gradient. If it contains ids, use embeddings as x: select "
            f"from {format_names(embeddings)} with --at. Otherwise pass {hint}"
        )
    return IneqError(f"{cause}, and its scaling during training is unknown. Pass {hint}")


def _format_sample_count(count: int) -> str:
    return "1 sample" if count == 1 else f"{count:,} samples"
