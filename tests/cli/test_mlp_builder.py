"""Without MODEL, a state_dict dict is loaded as an MLP only if its structure is unambiguous."""

import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tests.cli.helpers import build_net

MLP_COMMAND = "--data x.npy --json --weights mlp.safetensors"


def save_mlp(names, widths, activation=nn.Tanh, bias=True):
    """Save linear layers under `names`, and return the model that runs them in that order."""
    layers = [nn.Linear(*pair, bias) for pair in pairwise(widths)]
    state_dict = {
        f"{name}.{attribute}": tensor
        for name, layer in zip(names, layers, strict=True)
        for attribute, tensor in layer.state_dict().items()
    }
    save_file(state_dict, "mlp.safetensors")
    return nn.Sequential(*[module for layer in layers for module in (layer, activation())][:-1])


@pytest.mark.parametrize(
    ("names", "widths"),
    [
        ([str(i) for i in range(0, 14, 2)], [4] * 8),
        ([f"fc{i}" for i in range(1, 12)], [4] * 12),
        (["0", "3", "6"], [4, 4, 4, 2]),
        (["stem", "hidden.0", "hidden.1", "head"], [4, 5, 5, 5, 2]),
        (["z", "m", "a"], [4, 7, 5, 2]),
        (["b.0.fc1", "b.0.fc2", "b.1.fc1", "out"], [4, 5, 5, 5, 1]),
    ],
)
def test_unique_layer_order_is_inferred(run_check, x, names, widths):
    model = save_mlp(names, widths)
    result = run_check(f"{MLP_COMMAND} --activation tanh")
    result.assert_gradients_match(model, x)
    assert [layer["name"] for layer in json.loads(result.stdout)["layers"]] == names
    assert f"Assumed: the layers run in the order {', '.join(names)}" in result.stderr


@pytest.mark.parametrize(
    ("names", "widths", "expected"),
    [
        (["encoder", "decoder"], [4, 2, 4], "is ambiguous"),
        (["stem", "b", "a", "head"], [4, 5, 5, 5, 2], "is ambiguous"),
        ([f"l{letter}" for letter in "abcdefghijklmnopqrst"], [4] * 21, "is ambiguous"),
        (["fc2", "fc1"], [4, 5, 2], "do not match in index order"),
        (["0", "1"], [4, 5, 2], "no free index for an activation"),
        (["net.0", "net.2", "net.3"], [4, 5, 6, 2], "'net.2' and 'net.3'"),
    ],
)
def test_ambiguous_order_requires_the_layers_option(run_check, x, names, widths, expected):
    model = save_mlp(names, widths)
    run_check(f"{MLP_COMMAND} --activation tanh").assert_error(expected, "--layers")
    result = run_check(f"{MLP_COMMAND} --activation tanh --layers {','.join(names)}")
    result.assert_gradients_match(model, x)


def test_module_list_without_biases_is_loaded(run_check, x):
    model = save_mlp(["layers.0", "layers.1"], [4, 4, 4], bias=False)
    run_check(f"{MLP_COMMAND} --activation tanh").assert_gradients_match(model, x)


def test_hidden_and_output_activations_are_applied(run_check, x):
    model = save_mlp(["0", "2", "4"], [4, 5, 6, 2], nn.GELU)
    model[3] = nn.LeakyReLU()
    result = run_check(f"{MLP_COMMAND} --activation gelu,leaky_relu --output-activation sigmoid")
    result.assert_gradients_match(model.append(nn.Sigmoid()), x)
    assert "negative_slope=0.01" in result.stderr


def test_single_layer_requires_no_activation(run_check, x):
    model = nn.Linear(4, 2)
    save_file(model.state_dict(), "mlp.safetensors")
    run_check(MLP_COMMAND).assert_gradients_match(model, x)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "--activation relu"),
        ("--activation swish", "'swish' is unknown"),
        ("--activation prelu", "slopes"),
        ("--activation relu,relu", "2 names for 1 hidden"),
        ("--activation relu --layers fc1", "fc1 (4 to 5), fc2 (5 to 2)"),
        ("--activation relu --layers fc2,fc1", "'fc1' cannot follow 'fc2'"),
    ],
)
def test_invalid_activation_or_layers_is_rejected(run_check, x, options, expected):
    save_mlp(["fc1", "fc2"], [4, 5, 2])
    run_check(f"{MLP_COMMAND} {options}").assert_error(expected)


@pytest.mark.parametrize("other_layer", [nn.LayerNorm(4), nn.PReLU(), nn.Conv1d(4, 4, 1)])
def test_tensors_of_other_layer_types_are_rejected(run_check, x, other_layer):
    save_model(nn.Sequential(nn.Linear(4, 4), other_layer, nn.Linear(4, 2)), "mlp.safetensors")
    result = run_check(f"{MLP_COMMAND} --activation relu")
    result.assert_error("no linear layer matches", "'1.weight'")


def test_model_with_two_heads_is_rejected(run_check, x):
    layers = {"body": nn.Linear(4, 8), "actor": nn.Linear(8, 3), "critic": nn.Linear(8, 1)}
    save_model(nn.ModuleDict(layers), "mlp.safetensors")
    run_check(f"{MLP_COMMAND} --activation relu").assert_error("do not match in index order")


def test_tied_weights_are_rejected_in_both_formats(run_check, x):
    layer = nn.Linear(4, 4)
    save_model(nn.Sequential(layer, nn.Tanh(), layer), "mlp.safetensors")
    torch.save(build_net("Tied").state_dict(), "tied.pt")
    run_check(f"{MLP_COMMAND} --activation tanh").assert_error("are tied")
    run_check("--weights tied.pt --activation tanh").assert_error("are tied")
