"""Non-chain models from `mlps()`, and the failure message for a violated per-layer term."""

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import ineq
from ineq.testing import LayerRecipe, Recipe, assert_bound_holds, inputs, mlps
from ineq.testing.source import IMPORT_LINES, generate_source
from tests.properties import patches

OPTION_PREDICATES = {
    "branches": lambda recipe: any(layer.twin == "sum" for layer in recipe.layers),
    "gates": lambda recipe: any(layer.twin == "product" for layer in recipe.layers),
    "residuals": lambda recipe: any(layer.down and layer.skip for layer in recipe.layers),
    "positions": lambda recipe: recipe.positions is not None,
}


@pytest.mark.parametrize("option", OPTION_PREDICATES)
def test_graph_option_enables_only_its_structure(option):
    without_shrinking = settings(phases=[Phase.generate])
    model = find(
        mlps(**{option: True}),
        lambda model: OPTION_PREDICATES[option](model.recipe),
        settings=without_shrinking,
    )
    assert [name for name, predicate in OPTION_PREDICATES.items() if predicate(model.recipe)] == [
        option
    ]


@given(mlps(skips=True, ties=True, norms=True, **dict.fromkeys(OPTION_PREDICATES, True)), st.data())
def test_inputs_match_model_and_generated_source_rebuilds_it(model, data):
    x, namespace = data.draw(inputs(model)), {}
    exec("\n".join([*IMPORT_LINES, f"model = {generate_source(model)}"]), namespace)
    assert x.shape[1:] == model.recipe.sample_shape and namespace["model"].recipe == model.recipe
    torch.testing.assert_close(namespace["model"](x), model(x), rtol=0, atol=0, equal_nan=True)


def test_gated_residual_block_matches_formula():
    block = LayerRecipe(3, activation="tanh", skip=True, twin="product", down=True)
    model, x = Recipe(3, (block,)).build(), torch.randn(2, 3)
    gate, up, down = (m for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert torch.equal(model(x), x + down(gate(x).tanh() * up(x)))


def test_batch_norm_with_positions_raises():
    with pytest.raises(ineq.IneqError, match="norm='batch' is incompatible with positions=3"):
        Recipe(3, (LayerRecipe(3, norm="batch"),), positions=3)


def test_violated_term_is_reported_even_if_total_holds():
    model = ineq.MLP([3, 1, 40, 40, 2], "tanh")
    model[0].weight.data *= 0.1
    model[2].weight.data *= 0.1
    with (
        patches.scale_first_weight_norm_sq(1 / 4),
        pytest.raises(AssertionError, match="a term of layer '0' is 4 times the squared gradient"),
    ):
        assert_bound_holds(model, torch.randn(5, 3))
