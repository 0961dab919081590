"""Generate Python source that reconstructs a value bit for bit."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ineq.testing.recipes import Recipe
from ineq.testing.scalars import ScalarFunction

IMPORT_LINES = (
    "from math import inf, nan",
    "import torch",
    "from ineq.testing import LayerRecipe, Recipe, ScalarFunction, assert_bound_holds",
)


def generate_source(value: Any) -> str | None:
    """Return source for `value`, or None if unsupported. A leading `@` stands for its variable."""
    if value is None or isinstance(value, bool | int | float | str | ScalarFunction):
        return repr(value)
    if isinstance(value, np.ndarray):
        return generate_source(torch.tensor(value))
    if isinstance(value, Tensor):
        return f"torch.tensor({value.tolist()}, dtype={value.dtype})"
    if isinstance(value, nn.Module):
        return _generate_model_source(value)
    if isinstance(value, tuple | list):
        items = [generate_source(item) for item in value]
        joined = "".join(f"{item}, " for item in items).rstrip()
        return None if None in items else f"[{joined}]" if type(value) is list else f"({joined})"
    if isinstance(value, dict):
        items = [generate_source(item) for item in value.values()]
        joined = ", ".join(f"{key!r}: {item}" for key, item in zip(value, items, strict=True))
        return None if None in items else f"{{{joined}}}"
    name = getattr(value, "__name__", "")
    is_torch_loss = getattr(torch.nn.functional, name, None) is value
    return f"torch.nn.functional.{name}" if is_torch_loss else None


def _generate_model_source(model: nn.Module) -> str | None:
    recipe = getattr(model, "recipe", None)
    if not isinstance(recipe, Recipe) or repr(rebuilt := recipe.build()) != repr(model):
        return None
    layers = "".join(f"    {layer!r},\n" for layer in recipe.layers)
    arguments = f"{recipe.dtype}, {recipe.seed}"
    arguments += f", positions={recipe.positions}" if recipe.positions else ""
    source = f"Recipe({recipe.in_features}, (\n{layers}), {arguments}).build()"
    # The test may have cast, trained or modified the model since it was drawn.
    dtype = next(model.parameters()).dtype
    if dtype != recipe.dtype:
        source += f".to({dtype})"
    initial_state, state = rebuilt.to(dtype).state_dict(), model.state_dict()
    changed = {key: t for key, t in state.items() if not torch.equal(t.cpu(), initial_state[key])}
    if changed:
        source += f"\n@.load_state_dict({generate_source(changed)}, strict=False)"
    return source
