"""Load a checkpoint strictly into a user-defined model: no missing or unexpected keys."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ineq.cli import pretrained
from ineq.cli.checkpoint import Checkpoint, find_common_prefixes, get_memory_id, strip_wrappers
from ineq.cli.terminal import format_names
from ineq.errors import IneqError, wrap_user_errors

_MISMATCH_HINT = "Check that MODEL and its arguments match the model that saved the checkpoint."


def match_state_dict(model: nn.Module, checkpoint: Checkpoint, notes: list[str]) -> dict[str, Any]:
    """Return the checkpoint's tensors under the keys of `model`, including all tied keys."""
    model_state = model.state_dict(keep_vars=True)
    state_dict = _convert_pretrained(model, checkpoint, notes)
    state_dict = _rename_keys(state_dict, list(model_state), notes)
    tied_groups: dict[Any, list[str]] = {}
    for key, tensor in model_state.items():
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            tied_groups.setdefault((get_memory_id(tensor), tensor.stride()), []).append(key)
            saved = state_dict.get(key)
            if isinstance(saved, Tensor) and saved.shape != tensor.shape:
                raise IneqError(
                    f"{key!r} has shape {list(saved.shape)} in {checkpoint.path}, but "
                    f"{list(tensor.shape)} in the model. {_MISMATCH_HINT}"
                )
            if isinstance(saved, Tensor) and tensor.is_floating_point():
                check_floating_point(checkpoint, key, saved)
    for keys in tied_groups.values():
        values = [state_dict[key] for key in keys if key in state_dict]
        if not all(torch.equal(values[0], value) for value in values[1:]):
            raise IneqError(
                f"{format_names(keys)} are tied in the model, but differ in {checkpoint.path}. "
                + _MISMATCH_HINT
            )
        state_dict |= dict.fromkeys(keys, values[0]) if values else {}
    model_state.clear()  # Keeps `_metadata`. Without it, modules treat the state as an old version.
    model_state.update(state_dict)
    return model_state


def check_floating_point(checkpoint: Checkpoint, key: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise IneqError(
            f"{key!r} in {checkpoint.path} has dtype {tensor.dtype}, expected a real "
            "floating-point dtype. If the model is quantized, save it before quantization."
        )


def load_state_dict(model: nn.Module, state_dict: dict[str, Any], checkpoint: Checkpoint) -> None:
    with wrap_user_errors(f"{checkpoint.path} does not match the model", _MISMATCH_HINT):
        missing, unexpected = model.load_state_dict(state_dict, strict=False)
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    errors = [f"missing keys {format_names(missing)}"] if missing else []
    errors += [f"unexpected keys {format_names(unexpected)}"] if unexpected else []
    if errors:
        raise IneqError(
            f"{checkpoint.path} does not match the model: {'; '.join(errors)}. {_MISMATCH_HINT} "
            + checkpoint.weights_key_hint
        )


def _convert_pretrained(
    model: nn.Module, checkpoint: Checkpoint, notes: list[str]
) -> dict[str, Any]:
    """Return the state dict, converted from the `save_pretrained` format if necessary."""
    state_dict, inner_model = checkpoint.state_dict, pretrained.find_pretrained_model(model)
    if inner_model is None:
        return state_dict
    model_state = inner_model.state_dict()
    rename_notes: list[str] = []
    renamed = _rename_keys(state_dict, list(model_state), rename_notes)
    # Not every rule is idempotent, so a state dict that already matches must not be converted.
    if _get_shapes(renamed) <= _get_shapes(model_state):
        state_dict = renamed
        notes += rename_notes
    else:
        with wrap_user_errors(f"transformers cannot convert {checkpoint.path}", _MISMATCH_HINT):
            state_dict = pretrained.convert_state_dict(inner_model, state_dict)
        notes.append(f"Converted with the rules of {type(inner_model).__name__}.from_pretrained.")
    unsaved_keys = [key for key in pretrained.get_unsaved_keys(inner_model) if key in model_state]
    if defaults := {key: model_state[key] for key in unsaved_keys if key not in state_dict}:
        notes.append(f"Kept the initial {format_names(defaults)}, which save_pretrained omits.")
    return state_dict | defaults


def _get_shapes(state_dict: dict[str, Any]) -> set[tuple[str, Any]]:
    return {(key, getattr(value, "shape", None)) for key, value in state_dict.items()}


def _rename_keys(
    state_dict: dict[str, Any], model_keys: list[str], notes: list[str]
) -> dict[str, Any]:
    """Map keys to `model_keys`, ignoring wrapper names and the best-matching common prefix."""
    stripped = {key: strip_wrappers(key) for key in state_dict}
    targets = {strip_wrappers(key): key for key in model_keys}
    is_unique = len(targets) == len(model_keys) and len(set(stripped.values())) == len(state_dict)
    if not is_unique or set(model_keys) == set(state_dict):
        return dict(state_dict)
    prefixes = find_common_prefixes(list(stripped.values()))
    match_counts = Counter(
        {p: sum(key.removeprefix(p) in targets for key in stripped.values()) for p in prefixes}
    )
    prefix = match_counts.most_common(1)[0][0]
    new_keys = {key: targets.get(stripped[key].removeprefix(prefix), key) for key in state_dict}
    if example := next((key for key in state_dict if new_keys[key] != key), None):
        notes.append(f"Renamed keys, such as {example!r} to {new_keys[example]!r}.")
    return {new_keys[key]: value for key, value in state_dict.items()}
