"""Loading and validation of inputs and targets."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from ineq.cli.data import DataFile

MLP_COMMAND = "--weights model.pt --activation tanh --json"
LOSS_COMMAND = f"{MLP_COMMAND} --f cross_entropy"

DATA_WRITERS = {
    "compressed.npz": lambda path, x, y: np.savez_compressed(path, x=x, y=y),
    "uppercase_keys.npz": lambda path, x, y: np.savez(path, X=x, Y=y),
    "extra_objects.npz": lambda path, x, y: np.savez(path, x=x, y=y, about={"split": "test"}),
    "fortran.npz": lambda path, x, y: np.savez(path, x=np.asfortranarray(x.numpy()), y=y),
    "big_endian.npz": lambda path, x, y: np.savez(path, x=x.numpy().astype(">f4"), y=y),
    "images.npz": lambda path, x, y: np.savez(path, x=x.reshape(5, 1, 2, 2), y=y),
    "int32.npz": lambda path, x, y: np.savez(path, x=x, y=y.int()),
    "uint16.npz": lambda path, x, y: np.savez(path, x=x, y=y.numpy().astype("u2")),
    "float_labels.npz": lambda path, x, y: np.savez(path, x=x, y=y.float()),
    "column.npz": lambda path, x, y: np.savez(path, x=x, y=y[:, None]),
    "one_hot.npz": lambda path, x, y: np.savez(path, x=x, y=F.one_hot(y)),
    "dict.pt": lambda path, x, y: torch.save({"x": nn.Parameter(x), "y": y}, path),
    "pair.pt": lambda path, x, y: torch.save((x, y), path),
    "named.safetensors": lambda path, x, y: save_file({"x": x, "y": y}, path),
}


@pytest.mark.parametrize("name", DATA_WRITERS)
def test_supported_data_layouts_give_the_expected_gradients(run_check, model, x, y, name):
    DATA_WRITERS[name](name, x, y)
    run_check(f"{LOSS_COMMAND} --data {name}").assert_gradients_match(model, x, y, F.cross_entropy)


def test_key_options_and_targets_file_select_the_arrays(run_check, model, x, y):
    np.savez("both.npz", x, y)
    torch.save(y, "labels.pt")
    run_check(f"{LOSS_COMMAND} --data both.npz").assert_error("'arr_0', 'arr_1'", "--x-key")
    run_check(f"{LOSS_COMMAND} --data x.npy").assert_error("no targets", "--targets")
    for options in "both.npz --x-key arr_0 --y-key arr_1", "x.npy --targets labels.pt":
        result = run_check(f"{LOSS_COMMAND} --samples 3 --data {options}")
        result.assert_gradients_match(model, x[:3], y[:3], F.cross_entropy)


def test_unused_targets_are_reported(run_check, model, x, y):
    result = run_check(f"{MLP_COMMAND} --data test.npz")
    result.assert_gradients_match(model, x)
    assert "'y' in test.npz is not used" in result.stderr


def test_integer_pixels_require_divide_by(run_check, model):
    pixels = torch.randint(256, (5, 2, 2), dtype=torch.uint8)
    np.save("pixels.npy", pixels)
    run_check(f"{MLP_COMMAND} --data pixels.npy").assert_error("uint8", "--divide-by 255")
    result = run_check(f"{MLP_COMMAND} --data pixels.npy --divide-by 255")
    result.assert_gradients_match(model, pixels.flatten(1) / 255)
    assert "flattened to 4" in result.stderr


def test_float64_inputs_are_not_rounded_silently(run_check, model):
    x = torch.randn(5, 4, dtype=torch.float64)
    np.save("x.npy", x)
    assert "Rounded from float64" in run_check(f"{MLP_COMMAND} --data x.npy").stderr
    result = run_check(f"{MLP_COMMAND} --data x.npy --float64")
    result.assert_gradients_match(model.double(), x, rtol=1e-11)


@pytest.mark.parametrize("loss", ["mse_loss", "huber_loss", "binary_cross_entropy_with_logits"])
def test_single_output_model_accepts_flat_targets(run_check, x, loss):
    model, y = nn.Linear(4, 1), torch.tensor([True, False, False, True, True])
    torch.save(model.state_dict(), "model.pt")
    np.savez("test.npz", x=x, y=y)
    result = run_check(f"{MLP_COMMAND} --data test.npz --f {loss}")
    result.assert_gradients_match(model, x, y[:, None].float(), getattr(F, loss))
    run_check(f"{LOSS_COMMAND} --data test.npz").assert_error("one output")


@pytest.mark.parametrize(
    ("labels", "loss", "expected"),
    [
        ([1, 2, 3, 1, 2], "cross_entropy", "3 in sample 2, but the model's classes are 0 to 2"),
        ([0, 0.5, 1, 1, 2], "cross_entropy", "0.5 in sample 1"),
        ([0, 1, 1, 1, np.nan], "nll_loss", "nan in sample 4"),
        ([[1, 1, 0]] * 5, "cross_entropy", "sum to 1"),
        ([0, 1, 1, 1], "cross_entropy", "5 samples, but 'y' in invalid.npz has shape [4]"),
        (list("abcab"), "cross_entropy", "class indices starting at 0"),
        ([0, 1, 1, 1, 2], "mse_loss", "expects [5, 3]"),
        ([[1, -1, 1]] * 5, "binary_cross_entropy_with_logits", "in [0, 1]"),
    ],
)
def test_invalid_targets_are_rejected(run_check, model, x, labels, loss, expected):
    np.savez("invalid.npz", x=x, y=labels)
    run_check(f"{MLP_COMMAND} --data invalid.npz --f {loss}").assert_error(expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.ones((4, 5)), "shape [4, 5], but the first layer expects 4"),
        (np.ones((5, 3, 4)), "shape [5, 3, 4]"),
        (np.ones(4), "shape [4]"),
        (np.ones((0, 4)), "no samples"),
        (np.ones((5, 4), complex), "complex"),
        (np.array([[1, 1, 1, 1], [1, np.nan, 1, 1]]), "in sample 1"),
        (np.array([[1.0], [1.0, 2.0]], object), "Python objects"),
    ],
)
def test_invalid_inputs_are_rejected(run_check, model, values, expected):
    np.savez("invalid.npz", x=values)
    run_check(f"{MLP_COMMAND} --data invalid.npz").assert_error(expected)


def test_numpy_arrays_in_a_torch_file_are_rejected(run_check, model, x):
    torch.save({"x": x.numpy()}, "data.pt")
    run_check(f"{MLP_COMMAND} --data data.pt").assert_error("NumPy array", "Save tensors")


def test_unknown_format_error_lists_the_supported_formats(run_check, model):
    Path("data.csv").write_text("1,2,3,4\n")
    run_check(f"{MLP_COMMAND} --data data.csv").assert_error(".npy, .npz, .pt or .safetensors")


FILE_WRITERS = {
    "data.npy": ("--data", lambda path, x: np.save(path, x)),
    "data.npz": ("--data", lambda path, x: np.savez(path, x=x)),
    "data.pt": ("--data", lambda path, x: torch.save(x, path)),
    "weights.pt": ("--weights", lambda path, x: torch.save({"weight": x}, path)),
    "weights.safetensors": ("--weights", lambda path, x: save_file({"weight": x}, path)),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_missing_and_corrupt_files_are_rejected_with_the_cause(run_check, model, x, name):
    flag, save = FILE_WRITERS[name]
    command, path = f"--activation tanh {flag} {name}", Path(name)
    command += " --weights model.pt" if flag == "--data" else ""
    run_check(command).assert_error(name, "No such file")
    save(name, x)
    valid_bytes = path.read_bytes()
    for content, expected in [
        (b"", "is empty"),
        (valid_bytes[: len(valid_bytes) // 2], "truncated"),
        (valid_bytes[:-4], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a"),
    ]:
        path.write_bytes(content)
        run_check(command).assert_error(name, expected)


def test_npy_is_memory_mapped_and_never_modified(run_check, model, x):
    file = DataFile(Path("x.npy"))
    assert isinstance(file.arrays[""], np.memmap)
    assert file.read_array("x", None).values.data_ptr() == file.arrays[""].ctypes.data
    run_check(f"{MLP_COMMAND} --data x.npy --divide-by 2").assert_gradients_match(model, x / 2)
    assert np.array_equal(np.load("x.npy"), x)
