"""Undo the key renaming and tensor conversion that transformers' `save_pretrained` applies.

`from_pretrained` would replace the user's model with a new one and randomly initialize missing
weights. So only its conversion rules are applied here, and `weights` loads the result strictly.
"""

import sys
from copy import deepcopy
from importlib import import_module
from typing import Any

from torch import nn

from ineq.cli.checkpoint import strip_wrappers
from ineq.errors import IneqError


def find_pretrained_model(model: nn.Module) -> nn.Module | None:
    """Return `model` without its wrappers if it is a `PreTrainedModel`, and otherwise None."""
    # Importing transformers takes seconds, and any of its models has already imported it.
    if modeling := sys.modules.get("transformers.modeling_utils"):
        for name, module in model.named_modules():
            if isinstance(module, modeling.PreTrainedModel) and not strip_wrappers(name):
                return module
    return None


def convert_state_dict(model: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Apply the conversion rules of `from_pretrained`. Keys without a rule are kept unchanged."""
    loading = import_module("transformers.core_model_loading")
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    model_state, prefix = model.state_dict(), model.base_model_prefix
    items: list[tuple[str, Any]] = []
    pending: dict[str, Any] = {}
    # Converters stack tensors in the order added, so expert 2 must precede expert 10.
    for key in sorted(state_dict, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, prefix, model_state)
        if target not in model_state:
            items.append((key, state_dict[key]))
        elif pattern is None:
            items.append((target, state_dict[key]))
        else:
            converter = pending.setdefault(target, deepcopy(by_pattern[pattern]))
            converter.add_tensor(target, key, pattern, state_dict[key])
    for target, converter in pending.items():
        outputs = converter.convert(target, model=model, config=model.config)
        items += [(key, out[0] if isinstance(out, list) else out) for key, out in outputs.items()]
    converted: dict[str, Any] = {}
    for key, tensor in items:
        if key in converted:
            raise IneqError(f"Several keys in --weights convert to {key!r}. Keep only one of them.")
        converted[key] = tensor
    return converted


def get_unsaved_keys(model: nn.Module) -> list[str]:
    """Return the keys that `save_pretrained` omits because the constructor computes them."""
    return sorted(getattr(model, "_keys_to_ignore_on_save", None) or ())
