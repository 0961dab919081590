"""Apply a Lightning checkpoint's hyperparameters and hooks, as `load_from_checkpoint` does.

Otherwise a model with the default activation would accept the weights and give wrong results.
"""

from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ineq.cli import files, user_code
from ineq.cli.terminal import format_names
from ineq.compatibility import get_signature
from ineq.errors import IneqError

_LEGACY_KEYS = ("hparams", "module_arguments")
_FACTORY_HINT = "or set MODEL to a factory function without arguments."


class _AttributeDict(dict[str, Any]):
    """Acts as both a dict and a `Namespace`, since the checkpoint does not record the type."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.__dict__ = self


def resolve_arguments(
    factory: Callable[..., Any],
    path: Path,
    content: Mapping[Any, Any],
    overrides: dict[str, Any],
    notes: list[str],
) -> dict[str, Any]:
    """Return the kwargs for `factory`: the hyperparameters in `content`, then `overrides`."""
    entries = _get_hyperparameter_entries(content, factory)
    if not entries:
        return overrides
    parameters = get_signature(factory).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    has_kwargs = any(p.kind == p.VAR_KEYWORD for p in parameters)
    unset = [name for name in names if name not in overrides]
    if not all(isinstance(entry, Mapping) for entry in entries):
        if unset or (has_kwargs and not overrides):
            raise IneqError(
                f"The hyperparameters in {path} are an object that ineq does not unpickle. Pass "
                f"{format_names(unset) if unset else 'them'} as --arg NAME=VALUE, {_FACTORY_HINT}"
            )
        note_unused_hyperparameters(content, notes)
        return overrides
    saved = {name: value for entry in entries for name, value in entry.items()}
    is_lightning_cli = saved.pop("_instantiator", None) is not None
    _check_saved_class(factory, path, saved.pop("_class_path", None))

    # The parameter that takes all hyperparameters as one config. Old versions call it `hparams`.
    config_name = content.get(getattr(factory, "CHECKPOINT_HYPER_PARAMS_NAME", "hparams_name"))
    config_name = config_name or ("hparams" if "hparams" not in saved else None)
    takes_config = config_name in names
    used = {  # `files` loads Lightning's `AttributeDict` as an `OrderedDict`.
        name: _AttributeDict(value) if isinstance(value, OrderedDict) else value
        for name, value in saved.items()
        if name not in overrides
        and (config_name in unset if takes_config else has_kwargs or name in names)
    }
    for name, value in used.items():
        if _contains_unloaded_object(value, is_lightning_cli):
            raise IneqError(
                f"Hyperparameter {name!r} in {path} contains an object that cannot be loaded "
                f"without executing code. Pass it as --arg {name}=VALUE, {_FACTORY_HINT}"
            )
    is_saved_as_config = content.get("hparams_name", "kwargs") != "kwargs"
    if is_saved_as_config and not takes_config and unset and not (used or overrides):
        raise IneqError(
            f"{path} contains one config with {format_names(saved)}, but does not record which of "
            f"{format_names(unset)} takes it. Pass it as --arg NAME=VALUE, {_FACTORY_HINT}"
        )
    kwargs = used | overrides
    if config_name in unset:
        config = used | {name: value for name, value in overrides.items() if name in saved}
        others = {n: v for n, v in overrides.items() if has_kwargs or n in names or n not in saved}
        kwargs = {str(config_name): _AttributeDict(config)} | others

    if used:
        suffix = f" as {config_name!r}" if takes_config else ""
        notes.append(f"Built with the saved hyperparameters{suffix}: {_format_kwargs(used)}.")
    if unused := {n: v for n, v in saved.items() if n not in used and n not in overrides}:
        notes.append(f"Saved, but not passed: {_format_kwargs(unused)}.")
    if defaults := [name for name in names if name not in kwargs]:
        notes.append(f"Not saved, so left at the default: {', '.join(defaults)}.")
    return kwargs


def note_unused_hyperparameters(content: Mapping[Any, Any], notes: list[str]) -> None:
    if _get_hyperparameter_entries(content, None):
        notes.append("The saved hyperparameters were not used.")


def run_load_hooks(model: nn.Module, content: Mapping[Any, Any]) -> None:
    """Run the `LightningModule` hooks that can create layers or modify `content`."""
    module: Any = model
    if hasattr(model, "on_load_checkpoint"):
        with user_code.wrap_errors(f"A load hook of {type(model).__name__}", "Correct the hook."):
            if hasattr(model, "configure_model"):
                module.configure_model()
            if "pytorch-lightning_version" in content:
                module.on_load_checkpoint(content)


def _get_hyperparameter_entries(content: Mapping[Any, Any], factory: object) -> list[Any]:
    keys = *_LEGACY_KEYS, getattr(factory, "CHECKPOINT_HYPER_PARAMS_KEY", "hyper_parameters")
    entries = [content[key] for key in keys if content.get(key) is not None]
    return [vars(entry) if isinstance(entry, Namespace) else entry for entry in entries]


def _check_saved_class(factory: Any, path: Path, class_path: str | None) -> None:
    """Require `factory` to be the saved class. A base class could accept the same weights."""
    is_lightning = hasattr(factory, "load_from_checkpoint")
    if class_path and is_lightning and str(class_path).rpartition(".")[2] != factory.__name__:
        raise IneqError(
            f"{path} was saved from {class_path}, not from {factory.__name__}. Pass that class, "
            + _FACTORY_HINT
        )


def _contains_unloaded_object(value: Any, is_lightning_cli: bool) -> bool:
    value = vars(value) if isinstance(value, Namespace) else value
    if isinstance(value, Mapping):
        is_class_spec = is_lightning_cli and "class_path" in value
        return is_class_spec or _contains_unloaded_object([*value.items()], is_lightning_cli)
    if isinstance(value, list | tuple | set):
        return any(_contains_unloaded_object(item, is_lightning_cli) for item in value)
    return issubclass(value if isinstance(value, type) else type(value), files.UnloadedObject)


def _format_kwargs(kwargs: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={'...' if _contains_unloaded_object(value, False) else repr(value)}"
        for name, value in kwargs.items()
    )
