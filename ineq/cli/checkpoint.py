"""Locate the state dict in a checkpoint file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ineq.cli import shard_index
from ineq.cli.files import UnloadedObject, describe_type
from ineq.cli.terminal import format_names
from ineq.errors import IneqError

_DEFAULT_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_NAMES = ("module", "_orig_mod")  # Added by DataParallel and torch.compile, at any depth.


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state_dict: dict[str, Any]
    weights_key: str | None

    @property
    def weights_key_hint(self) -> str:
        if self.weights_key is None:
            return "If the file contains several models, pass a key prefix as --weights-key."
        return f"If the model is not under {self.weights_key!r}, change --weights-key."


def read_content(path: Path) -> tuple[Path, Mapping[Any, Any]]:
    """Return the file or shard index that `path` resolves to, and its top-level mapping."""
    path, content = shard_index.read_file_or_shards(path)
    if not isinstance(content, Mapping):
        cause = f"{path} contains {describe_type(content)}, not a state dict"
        raise _make_no_state_dict_error(cause, content)
    return path, content


def select_state_dict(
    path: Path, content: Mapping[Any, Any], key: str | None, notes: list[str]
) -> Checkpoint:
    """Select the state dict in `content`. `key` is --weights-key: an entry or a key prefix."""
    is_entry = key is not None and key in content and not isinstance(content[key], Tensor)
    entry = key if is_entry else _find_default_entry(path, content, key)
    state_dict = content if entry is None else content[entry]
    if not _is_state_dict(state_dict):
        cause = f"{entry!r} in {path} is {describe_type(state_dict)}, not a state dict"
        if is_entry and not isinstance(state_dict, UnloadedObject):
            raise IneqError(f"{cause}. Set --weights-key to one of {format_names(content)}.")
        raise _make_no_state_dict_error(cause, state_dict)
    notes.append(f"{path}." if entry is None else f"Entry {entry!r} of {path}.")
    if key is not None and not is_entry:
        state_dict = _select_prefix(path, state_dict, key.removesuffix(".") + ".")
        notes.append(f"Only the keys with prefix {key!r}.")
    return Checkpoint(path, dict(state_dict), key)


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and all(isinstance(key, str) for key in value)
        and any(isinstance(item, Tensor) for item in value.values())
    )


def _find_default_entry(path: Path, content: Mapping[Any, Any], key: str | None) -> str | None:
    """Return the key of the nested state dict, or None if `content` is the state dict."""
    nested = [
        name
        for name, value in content.items()
        if _is_state_dict(value) and not str(name).endswith("_extra_state")
    ]
    # A state dict next to a pickled model probably belongs to a different network.
    pickled = [name for name in _DEFAULT_KEYS if isinstance(content.get(name), UnloadedObject)]
    candidates = [name for name in _DEFAULT_KEYS if name in nested] or pickled or nested
    if len(candidates) == 1:
        return candidates[0]
    if nested:
        hint = "Select one with --weights-key" if key is None else f"Pass one instead of {key!r}"
        raise IneqError(f"{path} contains several state dicts: {format_names(nested)}. {hint}.")
    if not _is_state_dict(content):
        cause = f"{path} contains no named tensors, only {format_names(content)}"
        raise _make_no_state_dict_error(cause, *content.values())
    return None


def _make_no_state_dict_error(cause: str, *values: Any) -> IneqError:
    if any(isinstance(value, UnloadedObject) for value in values):
        cause += ". ineq does not unpickle models or other objects, because that can execute code"
    return IneqError(f"{cause}. Save the weights with torch.save(model.state_dict(), path).")


def _select_prefix(path: Path, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    keys = [key for key in state_dict if key.startswith(prefix)]
    if not keys:
        raise IneqError(
            f"{path} has no entry or key prefix {prefix[:-1]!r}. Its keys are "
            f"{format_names(state_dict)}. Correct --weights-key."
        )
    return {key.removeprefix(prefix): state_dict[key] for key in keys}


def strip_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def find_common_prefixes(keys: list[str]) -> list[str]:
    """Return the dot-terminated prefixes common to all `keys`, from "" to the longest."""
    prefixes = ["", *(keys[0][: i + 1] for i, character in enumerate(keys[0]) if character == ".")]
    return [prefix for prefix in prefixes if all(key.startswith(prefix) for key in keys)]


def get_memory_id(tensor: Tensor) -> tuple[int, int]:
    """Return an identifier that is equal for tied tensors."""
    return tensor.data_ptr() or id(tensor), tensor.numel()
