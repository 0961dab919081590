"""The Hypothesis strategy for models."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from hypothesis import strategies as st
from torch import nn

from ineq.mlp import ACTIVATIONS
from ineq.testing import options, replay
from ineq.testing.recipes import BIAS_INITS, NORMS, TIE_KINDS, WEIGHT_INITS, LayerRecipe, Recipe

# Excluded by default: these overflow or underflow any dtype at ordinary weight scales.
_EXPONENTIAL_ACTIVATIONS = ("exp", "softmax", "log_softmax")
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# Repeating an entry raises its probability. A zero weight makes ∇ₓf zero, so it is rare.
_WEIGHTS = (*["normal"] * 7, *["orthogonal"] * 3, *["rank_one"] * 3, "identity", "identity", "zero")
# Deep saturation needs a saturating activation and a large negative bias in the same layer. They
# are drawn independently, so both are repeated to make the combination about 6% of hidden layers.
_ACTIVATIONS = (
    *["relu"] * 5,
    *(name for name in ACTIVATIONS if name not in _EXPONENTIAL_ACTIVATIONS),
    *["tanh", "tanh", "sigmoid", "softplus"],
)
_BIASES = (*["normal"] * 6, *[None] * 3, "zero", "zero", "saturated", *["half_dead", "dead"] * 3)


def mlps(
    *,
    min_depth: int = 1,
    max_depth: int = 5,
    min_width: int = 1,
    max_width: int = 12,
    in_features: int | None = None,
    out_features: int | None = None,
    activations: str | Sequence[str] = _ACTIVATIONS,
    weights: str | Sequence[str] = _WEIGHTS,
    biases: str | Sequence[str | None] | None = _BIASES,
    dtypes: torch.dtype | Sequence[torch.dtype] = _DTYPES[:2],
    min_scale: float = 0.01,
    max_scale: float = 100.0,
    skips: bool = False,
    ties: bool = False,
    norms: bool = False,
    branches: bool = False,
    gates: bool = False,
    residuals: bool = False,
    positions: bool = False,
) -> st.SearchStrategy[nn.Sequential]:
    """Return a strategy for MLPs in eval mode. Each layer's options are drawn independently.

    Args:
        min_depth, max_depth: The range of the number of linear layers.
        weights: From "normal", "orthogonal", "rank_one", "identity" and "zero".
        biases: From "normal", "zero", "saturated", "half_dead", "dead" and None for no bias.
        min_scale, max_scale: The range of the factor on a weight with row norms of about 1. A layer
            is scaled down further if saturation would make a squared gradient underflow float64.
        skips, ties, norms: Allow skip connections, tied parameters or normalisation in hidden
            layers. The last layer has none, so at least one term is always included.
        branches, gates: Allow a parallel linear layer, added to or multiplied with a hidden layer.
        residuals: Allow blocks `h + W₂g(W₁h)`. A block, or a parallel pair, adds 1 to the depth.
        positions: Add a sequence dimension of length 1 to 4. The bound can then be vacuous.

    >>> from hypothesis import find
    >>> find(mlps(), lambda model: len(model) > 1).recipe.layers
    (LayerRecipe(1, activation='relu'), LayerRecipe(1))
    """
    options.validate_count_range("depth", min_depth, max_depth)
    options.validate_count_range("width", min_width, max_width)
    for name, feature_count in ("in_features", in_features), ("out_features", out_features):
        if feature_count is not None:
            options.validate_count(name, feature_count)
    widths = st.integers(min_width, max_width)
    init_strategies = (
        options.make_choice_strategy("weights", weights, WEIGHT_INITS),
        options.make_scale_strategy(min_scale, max_scale),
        options.make_choice_strategy("biases", biases, [*BIAS_INITS, None]),
    )
    join_kinds = [None, *["sum"] * branches, *["product"] * gates]
    norm_kinds = [None, *(name for name in NORMS if not (positions and name == "batch"))]
    # List elements are independent of each other, so that shrinking can delete any layer.
    hidden_layer_fields = st.lists(
        st.tuples(
            widths,
            *init_strategies,
            options.make_choice_strategy("activations", activations, ACTIVATIONS),
            st.sampled_from(norm_kinds) if norms else st.none(),
            st.booleans() if skips else st.just(False),
            st.sampled_from([None, *TIE_KINDS]) if ties else st.none(),
            st.sampled_from(join_kinds) if join_kinds[1:] else st.none(),
            st.booleans() if residuals else st.just(False),
        ),
        min_size=min_depth - 1,
        max_size=max_depth - 1,
    )
    output_fields = st.tuples(st.just(out_features) if out_features else widths, *init_strategies)
    dtype_strategy = options.make_choice_strategy("dtypes", dtypes, _DTYPES)

    @st.composite
    def mlps(draw: st.DrawFn) -> nn.Sequential:
        input_width = in_features or draw(widths)
        hidden = [LayerRecipe(*fields) for fields in draw(hidden_layer_fields)]
        hidden = _resolve_widths(hidden, input_width, min_width <= input_width <= max_width)
        layers = *hidden, LayerRecipe(*draw(output_fields))
        dtype, seed = draw(dtype_strategy), draw(options.SEEDS)
        sequence_length = draw(st.integers(1, 4)) if positions else None
        recipe = Recipe(input_width, layers, dtype, seed, sequence_length)
        return replay.record_draw("model", recipe.build())

    return mlps()


def _resolve_widths(hidden: list[LayerRecipe], width: int, can_keep: bool) -> list[LayerRecipe]:
    """Make layers with a skip or a tie square. `can_keep` allows it at the input `width`."""
    resolved: list[LayerRecipe] = []
    is_tied = False
    for layer, next_layer in zip_longest(hidden, hidden[1:]):
        skip = can_keep and (layer.skip or layer.down)
        is_next_tied = can_keep and next_layer is not None and next_layer.tie is not None
        width = width if skip or is_tied or is_next_tied else layer.width
        if is_tied:  # Reset the unused fields to their defaults, to keep the repr short.
            bias = resolved[-1].bias if layer.tie == "layer" else layer.bias
            layer = replace(layer, weights="normal", scale=1.0, bias=bias)
        tie, down = layer.tie if is_tied else None, skip and layer.down
        resolved.append(replace(layer, width=width, skip=skip, tie=tie, down=down))
        is_tied, can_keep = is_next_tied, True
    return resolved
