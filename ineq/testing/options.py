"""Validate the options of the public strategies, and convert them to Hypothesis strategies."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from hypothesis import strategies as st

from ineq.errors import IneqError

# Tensor values come from a seeded generator, so a tensor of any size is one Hypothesis choice.
SEEDS = st.integers(0, 2**32 - 1)


def validate_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise IneqError(f"{name} is {value!r}. Pass an integer of at least 1.")


def validate_range(name: str, low: Any, high: Any) -> None:
    for prefix, value in ("min", low), ("max", high):
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise IneqError(f"{prefix}_{name} is {value!r}. Pass a finite number.")
    if low > high:
        raise IneqError(
            f"min_{name}={low!r} is greater than max_{name}={high!r}, so the range is empty. "
            f"Decrease min_{name} or increase max_{name}."
        )


def validate_count_range(name: str, low: int, high: int) -> None:
    validate_count(f"min_{name}", low)
    validate_count(f"max_{name}", high)
    validate_range(name, low, high)


def make_scale_strategy(low: float, high: float) -> st.SearchStrategy[float]:
    """Sample from `low`, `high` and each 1·10ᵏ and 3·10ᵏ between them. Shrink towards 1."""
    validate_range("scale", low, high)
    if low <= 0:
        raise IneqError(f"min_scale is {low!r}, but scales are log-spaced. Pass a positive number.")
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    grid = {float(f"{digit}e{exponent}") for exponent in exponents for digit in (1, 3)}
    scales = sorted({float(low), float(high), *(scale for scale in grid if low < scale < high)})
    return st.sampled_from(sorted(scales, key=lambda scale: abs(math.log(scale))))


def validate_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in list(allowed):
        raise IneqError(f"{name} has the unknown value {value!r}. Choose from {list(allowed)}.")


def make_choice_strategy(
    name: str, choices: Any, allowed: Collection[Any]
) -> st.SearchStrategy[Any]:
    """Sample from `choices`, a sequence or a single value. Shrink towards the first."""
    is_sequence = isinstance(choices, Sequence) and not isinstance(choices, str)
    values = list(choices) if is_sequence else [choices]
    if not values:
        raise IneqError(f"{name} is empty. Pass at least one of {list(allowed)}.")
    for value in values:
        validate_choice(name, value, allowed)
    return st.sampled_from(values)
