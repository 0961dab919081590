"""Build the model that the options specify, load its weights, and set its device and dtype."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ineq.cli import lightning, mlp_builder, user_code, weights
from ineq.cli.checkpoint import read_content, select_state_dict
from ineq.cli.files import describe_type
from ineq.cli.options import Options, parse_kwargs
from ineq.cli.terminal import format_names
from ineq.errors import IneqError, wrap_user_errors


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    device: torch.device
    dtype: torch.dtype
    in_features: int | None  # None for a user-defined model, whose input size is unknown.


def load_model(options: Options, notes: list[str], weight_notes: list[str]) -> LoadedModel:
    device = _resolve_device(options.device)
    path, content = read_content(options.weights) if options.weights else (None, {})
    torch.manual_seed(options.seed)
    module: Any = None
    if options.model:  # Before selecting the state dict, because load hooks can modify `content`.
        overrides = parse_kwargs(options.arguments or [])
        module = _build_user_model(options.model, overrides, path, content, notes)
    checkpoint = path and select_state_dict(path, content, options.weights_key, weight_notes)
    state_dict = {}
    if checkpoint and options.model:
        state_dict = weights.match_state_dict(module, checkpoint, weight_notes)
    elif checkpoint:
        module = mlp_builder.infer_mlp(options, checkpoint, notes)
        lightning.note_unused_hyperparameters(content, notes)
    elif not options.model:
        module = mlp_builder.build_random_mlp(options, notes)
    # Convert first, because `load_state_dict` rounds the saved values to the model's dtype.
    tensors = [*module.parameters(), *module.buffers(), *state_dict.values()]
    dtype = _select_dtype(tensors, options.float64, weight_notes)
    module = module.double() if dtype == torch.float64 else module.float()
    if checkpoint and options.model:
        weights.load_state_dict(module, state_dict, checkpoint)
    elif options.model:
        weight_notes.append(f"Initialized by {options.model} (seed {options.seed}): no --weights.")
    in_features = None if options.model else module[0].in_features
    return LoadedModel(module.to(device), device, dtype, in_features)


def _resolve_device(name: str) -> torch.device:
    if name == "cuda":  # Under torchrun each process uses the GPU of its local rank.
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    with wrap_user_errors(
        f"--device {name} cannot be used", "Pass an available device, such as cpu."
    ):
        torch.zeros(1, device=name).item()
    return torch.device(name)


def _select_dtype(tensors: Iterable[Any], force_float64: bool, notes: list[str]) -> torch.dtype:
    """Return float64 if `force_float64` or if any tensor is float64, and otherwise float32."""
    dtypes = {t.dtype for t in tensors if isinstance(t, Tensor) and t.is_floating_point()}
    dtype = torch.float64 if force_float64 or torch.float64 in dtypes else torch.float32
    if low_precision := sorted(format_dtype(d) for d in dtypes if d.itemsize < 4):
        notes.append(f"Upcast from {' and '.join(low_precision)} to {format_dtype(dtype)}.")
    elif dtype == torch.float64:
        notes.append("In float64.")
    return dtype


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _build_user_model(
    reference: str,
    overrides: dict[str, Any],
    path: Path | None,
    content: Mapping[Any, Any],
    notes: list[str],
) -> nn.Module:
    model = factory = user_code.import_object(reference)
    notes.append(f"{reference}.")
    if callable(factory) and not isinstance(factory, nn.Module):
        kwargs, hint = overrides, "Pass its arguments as --arg NAME=VALUE, or use a factory."
        if path:
            kwargs = lightning.resolve_arguments(factory, path, content, overrides, notes)
        if overrides:
            hint = f"Check its code and the arguments that it received: {format_names(kwargs)}."
        with user_code.wrap_errors(f"Calling {reference}", hint):
            model = factory(**kwargs)
    elif overrides:
        raise IneqError(f"{reference} is not a class or factory, so it takes no --arg. Remove it.")
    else:
        lightning.note_unused_hyperparameters(content, notes)
    if not isinstance(model, nn.Module):
        raise IneqError(
            f"{reference} evaluates to {describe_type(model)}, not a torch.nn.Module. Pass a "
            "module, its class, or a function that returns only the module."
        )
    lightning.run_load_hooks(model, content)
    return model
