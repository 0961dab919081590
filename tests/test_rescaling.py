"""Which results change when two ReLU layers are rescaled without changing the function."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ineq
from tests.oracle import assert_close

SCALE = 10


@pytest.mark.parametrize("f", [None, F.cross_entropy])
@pytest.mark.parametrize("constant", ["published", "layerwise"])
def test_rescaling_changes_the_constant_but_not_input_gradients_or_layer_tightness(constant, f):
    model, x = ineq.MLP([4, 16, 16, 3], "relu").double(), torch.randn(8, 4).double()
    y = torch.randint(3, (8,)) if f else None
    rescaled = copy.deepcopy(model)
    rescaled[0].weight.data *= SCALE
    rescaled[0].bias.data *= SCALE
    rescaled[2].weight.data /= SCALE
    before, after = (ineq.check(m, x, y, f=f, constant=constant) for m in (model, rescaled))

    assert_close(rescaled(x), model(x))
    assert_close(after.input_grad_sq, before.input_grad_sq)
    assert_close(ineq.jacobian_norms(rescaled, x), ineq.jacobian_norms(model, x))
    for layer_after, layer_before in zip(after.layers, before.layers, strict=True):
        assert_close(layer_after.tightness, layer_before.tightness)

    assert_close(after.layers[0].lhs, before.layers[0].lhs / SCALE**2)
    assert_close(after.layers[1].weight_term, before.layers[1].weight_term * SCALE**2)
    for field in "constant", "lhs", "rhs", "tightness", "input_grad_bound":
        assert not torch.allclose(getattr(after, field), getattr(before, field), 0.01, 0), field
    for layer_after, layer_before in zip(after.layers, before.layers, strict=True):
        shares = layer_after.lhs / after.lhs, layer_before.lhs / before.lhs
        assert not torch.allclose(*shares, 0.01, 0)
