"""Resolve --f to a function, and convert the targets to the shape and dtype that it expects."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ineq.capture.batch import make_batch
from ineq.capture.forward_pass import run_isolated_forward
from ineq.capture.isolation import isolate_model
from ineq.capture.loss_function import Function
from ineq.cli import user_code
from ineq.cli.data import DataArray
from ineq.cli.files import describe_type
from ineq.cli.model import LoadedModel
from ineq.compatibility import get_signature
from ineq.errors import IneqError

_MULTICLASS_LOSSES = ("cross_entropy", "nll_loss")
_BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_REGRESSION_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_BUILTIN_LOSSES = (*_MULTICLASS_LOSSES, *_BINARY_LOSSES, *_REGRESSION_LOSSES)
_IGNORE_INDEX = -100


def resolve_function(name: str, model: LoadedModel) -> Function:
    if name in _BUILTIN_LOSSES:
        return getattr(F, name)
    if ":" not in name:
        raise IneqError(
            f"--f {name} is unknown. Choose from {', '.join(_BUILTIN_LOSSES)}, or pass a function "
            "as file.py:name."
        )
    f = user_code.import_object(name)
    if isinstance(f, type):
        with user_code.wrap_errors(f"Calling {name}", "Pass an instance of the class instead."):
            f = f()
    if not callable(f):
        raise IneqError(f"--f {name} is {describe_type(f)}. Pass f(output) or f(output, y).")
    return f.to(model.device) if isinstance(f, nn.Module) else f


def requires_targets(f: Function) -> bool:
    """Return whether `f` has a required second parameter. An optional one need not be y."""
    try:
        get_signature(f.forward if isinstance(f, nn.Module) else f).bind(None)
    except TypeError:
        return True
    except ValueError:  # Built-in functions such as `torch.sum` have no signature.
        pass
    return False


def prepare_targets(loss_name: str, y: DataArray, sample: Tensor, model: LoadedModel) -> Tensor:
    """Validate and convert `y` for a built-in loss. A user-defined f receives it unchanged."""
    if loss_name not in _BUILTIN_LOSSES:
        return y.values
    shape = _infer_output_shape(loss_name, sample, model)
    values = y.values.double()  # The loss is evaluated in float64, which is exact for labels.
    if loss_name in _MULTICLASS_LOSSES:
        return _prepare_class_targets(loss_name, DataArray(values, y.source), shape)
    if loss_name in _BINARY_LOSSES:
        _check_values(y, (values >= 0) & (values <= 1), f"{loss_name} expects targets in [0, 1]")
    return _reshape_targets(loss_name, DataArray(values, y.source), shape)


def _infer_output_shape(loss_name: str, sample: Tensor, model: LoadedModel) -> list[int]:
    """Return the shape of the model output for `sample`, without the batch dimension."""
    batch = make_batch(torch.stack([sample, sample]), None).to(model.device, model.dtype)
    with isolate_model(model.module) as isolated_model:
        output: Any = run_isolated_forward(isolated_model, batch, model.dtype).output
    if not isinstance(output, Tensor):
        raise IneqError(
            f"The model returns {describe_type(output)}, but {loss_name} expects a tensor. Write "
            "an f(output, y) that selects the tensor, and pass it as --f file.py:name."
        )
    return list(output.shape[1:])


def _prepare_class_targets(loss_name: str, y: DataArray, shape: list[int]) -> Tensor:
    if not shape or shape[0] == 1:
        raise IneqError(
            f"The model has one output, but {loss_name} expects one per class. For a single "
            "logit, use --f binary_cross_entropy_with_logits."
        )
    values, class_count = y.values, shape[0]
    if loss_name == "cross_entropy" and list(values.shape[1:]) == shape:
        is_distribution = ((values.sum(1, keepdim=True) - 1).abs() < 0.01) & (values >= 0)
        _check_values(y, is_distribution, "class probabilities must be nonnegative and sum to 1")
        return values
    is_label = (values == values.round()) & (values >= 0) & (values < class_count)
    labels = _reshape_targets(loss_name, y, shape[1:])
    requirement = f"the model's classes are 0 to {class_count - 1}"
    _check_values(y, is_label | (values == _IGNORE_INDEX), requirement)
    return labels.long()


def _reshape_targets(loss_name: str, y: DataArray, shape: list[int]) -> Tensor:
    """Reshape each target to `shape`, only by adding or removing dimensions of size 1."""
    sample_count, *saved_shape = y.values.shape
    if [size for size in saved_shape if size != 1] != [size for size in shape if size != 1]:
        raise IneqError(
            f"{y.source} has shape {list(y.values.shape)}, but {loss_name} expects "
            f"{[sample_count, *shape]} for this model. Reshape the targets, or change --f."
        )
    return y.values.reshape(sample_count, *shape)


def _check_values(y: DataArray, is_valid: Tensor, requirement: str) -> None:
    if not is_valid.all():
        index = (~is_valid).nonzero()[0].tolist()
        raise IneqError(
            f"{y.source} has {y.values[tuple(index)].item():g} in sample {index[0]}, but "
            f"{requirement}. Correct the targets, or change --f."
        )
