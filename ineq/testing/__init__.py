"""Hypothesis strategies and an assertion for your own test suite. Needs the `testing` extra."""

from ineq.errors import MissingExtraError

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise MissingExtraError("ineq.testing", "testing") from error

from ineq.testing.assertions import assert_bound_holds
from ineq.testing.batches import inputs
from ineq.testing.functions import scalar_functions
from ineq.testing.models import mlps
from ineq.testing.recipes import LayerRecipe, Recipe
from ineq.testing.scalars import ScalarFunction

__all__ = [
    "LayerRecipe",
    "Recipe",
    "ScalarFunction",
    "assert_bound_holds",
    "inputs",
    "mlps",
    "scalar_functions",
]
