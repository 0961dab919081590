"""The Hypothesis strategy for the scalar function `f`."""

from collections.abc import Sequence

from hypothesis import strategies as st
from torch import nn

from ineq.capture.model_info import check_is_module
from ineq.testing import options, replay
from ineq.testing.scalars import FUNCTION_KINDS, ScalarFunction


def scalar_functions(
    model: nn.Module,
    *,
    kinds: str | Sequence[str] = tuple(FUNCTION_KINDS),
    min_scale: float = 0.01,
    max_scale: float = 100.0,
) -> st.SearchStrategy[ScalarFunction]:
    """Return a strategy for `f`. Each function accepts any output shape and needs no `y`.

    Args:
        kinds: From "linear", "component", "squared_error", "cross_entropy" and "sine".
        min_scale, max_scale: The range of the factor that multiplies `f`.

    >>> from hypothesis import find
    >>> find(scalar_functions(nn.Linear(3, 2)), lambda f: f.scale > 5)
    ScalarFunction(kind='linear', scale=10.0, seed=0)
    """
    check_is_module(model)
    kind_strategy = options.make_choice_strategy("kinds", kinds, FUNCTION_KINDS)
    return _draw_function(kind_strategy, options.make_scale_strategy(min_scale, max_scale))


@st.composite
def _draw_function(
    draw: st.DrawFn, kinds: st.SearchStrategy[str], scales: st.SearchStrategy[float]
) -> ScalarFunction:
    return replay.record_draw("f", ScalarFunction(draw(kinds), draw(scales), draw(options.SEEDS)))
