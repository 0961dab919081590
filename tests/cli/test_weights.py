"""Loading common checkpoint layouts into a user-defined model or an inferred MLP."""

import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tests.cli.helpers import build_net, mark_exhaustive

MODEL_COMMAND = "nets.py:build --data x.npy --json --weights"
MLP_COMMAND = "--activation tanh --data x.npy --json --weights"


def add_prefix(prefix, state_dict):
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def make_training_checkpoint(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    return {"model_state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


LAYOUTS = {
    "plain": lambda model: model.state_dict(),
    "parameters": lambda model: dict(model.named_parameters()),
    "nested": lambda model: {"state_dict": model.state_dict(), "loss": torch.tensor(0.1)},
    "other key": lambda model: {"net": model.state_dict(), "epoch": 1},
    "optimizer": make_training_checkpoint,
    "DataParallel": lambda model: nn.DataParallel(model).state_dict(),
    "nested wrappers": lambda model: add_prefix(
        "_orig_mod.module.model._orig_mod.", model.state_dict()
    ),
    "extra objects": lambda model: {
        "model": model.state_dict(),
        "args": argparse.Namespace(output_directory=Path("runs")),
        "best": np.float64(0.9),
        "history": np.arange(3),
    },
}


# Both commands locate the state dict with the same code, but each strips the wrapper names itself.
@pytest.mark.parametrize(
    ("layout", "command"),
    [(layout, MODEL_COMMAND) for layout in LAYOUTS]
    + [("nested wrappers", MLP_COMMAND)]
    + [mark_exhaustive(layout, MLP_COMMAND) for layout in LAYOUTS if layout != "nested wrappers"],
)
def test_state_dict_is_found_in_common_layouts(run_check, model, x, layout, command):
    torch.save(LAYOUTS[layout](model), "saved.pth.tar")
    run_check(f"{command} saved.pth.tar").assert_gradients_match(model, x)


@pytest.mark.parametrize("command", [MODEL_COMMAND, MLP_COMMAND])
def test_safetensors_and_legacy_torch_files_are_loaded(run_check, model, x, command):
    save_file(model.state_dict(), "model.safetensors")
    torch.save(model.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    run_check(f"{command} model.safetensors").assert_gradients_match(model, x)
    run_check(f"{command} legacy.pt").assert_gradients_match(model, x)


@pytest.mark.parametrize("command", [MODEL_COMMAND, MLP_COMMAND])
def test_float64_weights_are_not_rounded(run_check, model, x, command):
    for parameter in model.double().parameters():
        nn.init.normal_(parameter)
    torch.save(model.state_dict(), "model.pt")
    run_check(f"{command} model.pt").assert_gradients_match(model, x.double(), rtol=1e-11)


@pytest.mark.parametrize("command", [MODEL_COMMAND, MLP_COMMAND])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_do_not_round_the_inputs(run_check, model, x, dtype, command):
    torch.save(model.to(dtype).state_dict(), "model.pt")
    result = run_check(f"{command} model.pt")
    result.assert_gradients_match(model.float(), x, rtol=1e-5)
    assert "Upcast" in result.stderr


def test_weights_key_selects_an_entry_or_a_prefix(run_check, model, x):
    other = build_net().state_dict()
    torch.save({"teacher": other, "student": model.state_dict()}, "two.pt")
    run_check(f"{MODEL_COMMAND} two.pt").assert_error("'teacher', 'student'", "--weights-key")
    run_check(f"{MODEL_COMMAND} two.pt --weights-key student").assert_gradients_match(model, x)
    torch.save(
        {"state_dict": add_prefix("g.", other) | add_prefix("d.", model.state_dict())}, "gan.pt"
    )
    run_check(f"{MODEL_COMMAND} gan.pt").assert_error("--weights-key")
    run_check(f"{MODEL_COMMAND} gan.pt --weights-key d").assert_gradients_match(model, x)
    run_check(f"{MODEL_COMMAND} gan.pt --weights-key e").assert_error("'e'", "'g.0.weight'")


def test_tied_tensors_are_restored_and_must_be_equal(run_check, x):
    model, command = build_net("Tied"), "nets.py:Tied --data x.npy --json --constant optimal"
    save_model(model, "tied.safetensors")
    state_dict = model.state_dict()
    save_file(
        {name: state_dict[name] for name in state_dict if name != "a.weight"},
        "no_metadata.safetensors",
    )
    torch.save(state_dict | {"b.weight": torch.ones(4, 4)}, "untied.pt")
    run_check(f"{command} --weights tied.safetensors").assert_gradients_match(model, x)
    run_check(f"{command} --weights no_metadata.safetensors").assert_gradients_match(model, x)
    run_check(f"{command} --weights untied.pt").assert_error("tied in the model, but differ")


def test_buffers_lazy_layers_and_nested_wrappers_are_loaded(run_check, x):
    layers = "nn.Sequential(nn.{}, nn.BatchNorm1d(3), nn.utils.spectral_norm(nn.Linear(3, 2)))"
    Path("lazy.py").write_text("from torch import nn\nnet = " + layers.format("LazyLinear(3)"))
    model = eval(layers.format("Linear(4, 3)"))
    model(x * 3)
    save_file(
        {k.replace("0.", "0.module."): t for k, t in model.state_dict().items()}, "m.safetensors"
    )
    result = run_check("lazy.py:net --weights m.safetensors --data x.npy --json")
    result.assert_gradients_match(model, x)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"0.weight": torch.ones(7, 4)}, ["'0.weight' has shape [7, 4]", "[6, 4] in the model"]),
        ({"2.bias": None}, ["missing keys '2.bias'"]),
        ({"4.weight": torch.ones(3, 3)}, ["unexpected keys '4.weight'"]),
        ({"0.weight": torch.ones(6, 4, dtype=torch.int8)}, ["int8", "quantized"]),
        ({"0.bias": torch.full((6,), torch.nan)}, ["'0.bias' has NaN"]),
    ],
)
def test_mismatched_tensor_is_named_in_the_error(run_check, model, x, changes, expected):
    torch.save(
        {k: t for k, t in (model.state_dict() | changes).items() if t is not None}, "invalid.pt"
    )
    run_check(f"{MODEL_COMMAND} invalid.pt").assert_error(*expected)


class TouchOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_pickled_code_is_never_executed(run_check, model, x):
    torch.save(model, "module.pt")
    torch.save({"model": model, "critic": model.state_dict()}, "nested.pt")
    torch.save(TouchOnUnpickle(), "code.pt")
    torch.save(TouchOnUnpickle(), "legacy.pt", _use_new_zipfile_serialization=False)
    Path("plain.pkl").write_bytes(pickle.dumps(TouchOnUnpickle()))
    np.save("objects.npy", np.array([TouchOnUnpickle()]))
    for name in "module.pt", "nested.pt", "code.pt", "legacy.pt", "plain.pkl":
        run_check(f"{MODEL_COMMAND} {name}").assert_error(name, "npickl", "model.state_dict()")
    run_check("--widths 4,2 --data objects.npy").assert_error("Python objects")
    assert not Path("touched").exists()


def test_torchscript_archive_is_rejected(run_check, model, x):
    with zipfile.ZipFile("script.pt", "w") as archive:  # The members that torch.jit.save wrote.
        for member in "data.pkl", "code/__torch__.py", "constants.pkl":
            archive.writestr(f"script/{member}", "")
    run_check(f"{MODEL_COMMAND} script.pt").assert_error("TorchScript")
