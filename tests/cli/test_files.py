"""File format detection: supported formats load, and errors name the unsupported ones."""

import bz2
import gzip
import lzma
import pickle
import shutil
import zipfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from ineq.cli.files import read_weights
from tests.cli.helpers import mark_exhaustive

MODEL_COMMAND = "nets.py:build --json"
WEIGHTS_OPTIONS, DATA_OPTIONS = "--data x.npy --weights", "--weights model.pt --data"


def repack_archive(path, get_compression, rename):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w") as target:
        for name, content in members.items():
            target.writestr(rename(name), content, get_compression(name))


COMPRESSIONS = {
    "stored": lambda name: zipfile.ZIP_STORED,
    "deflated": lambda name: zipfile.ZIP_DEFLATED,
    "lzma": lambda name: zipfile.ZIP_LZMA,
    "one member": lambda name: zipfile.ZIP_DEFLATED if name.endswith("/1") else zipfile.ZIP_STORED,
}
LAYOUTS = {
    "original": lambda name: name,
    "top level": lambda name: name.partition("/")[2],
    "nested": lambda name: f"runs/{name}",
}


# The default run varies the compression and the layout one at a time.
@pytest.mark.parametrize(
    ("compression", "layout"),
    [
        case if case[0] == "stored" or case[1] == "original" else mark_exhaustive(*case)
        for case in product(COMPRESSIONS, LAYOUTS)
    ],
)
def test_repacked_torch_files_are_loaded(run_check, model, x, y, compression, layout):
    torch.save((x.double(), y), "data.pt")
    for path in "model.pt", "data.pt":
        repack_archive(path, COMPRESSIONS[compression], LAYOUTS[layout])
    result = run_check(f"{MODEL_COMMAND} --weights model.pt --data data.pt --f cross_entropy")
    result.assert_gradients_match(model, x, y, F.cross_entropy)


def test_format_is_detected_by_content_instead_of_suffix(run_check, model, x):
    save_file(model.state_dict(), "weights.bin")
    torch.save(x, "data.safetensors")
    result = run_check(f"{MODEL_COMMAND} --weights weights.bin --data data.safetensors")
    result.assert_gradients_match(model, x)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(("protocol", "expected"), [(1, "0 or 1"), (3, None), (4, "4"), (5, "5")])
def test_pickle_protocol_is_loaded_or_named_in_the_error(
    run_check, model, x, protocol, expected, is_zip
):
    kwargs = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(model.state_dict(), "model.pt", **kwargs)
    result = run_check(f"{MODEL_COMMAND} --data x.npy --weights model.pt")
    if expected:
        result.assert_error(f"pickle protocol {expected},", "pickle_protocol")
    else:
        result.assert_gradients_match(model, x)


def test_class_rejected_by_the_restricted_unpickler_is_named(run_check, model, x):
    torch.save({"model": model.state_dict(), "log": defaultdict(list, loss=[1])}, "model.pt")
    result = run_check(f"{MODEL_COMMAND} --data x.npy --weights model.pt")
    result.assert_error("collections.defaultdict")


def make_bytes_writer(content):
    return lambda path: path.write_bytes(content)


def make_compressed_writer(module):
    return lambda path: path.write_bytes(module.compress(Path("model.pt").read_bytes()))


def make_zip_writer(*names):
    def write_zip(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.write("model.pt", name)

    return write_zip


@pytest.mark.parametrize("options", [DATA_OPTIONS, mark_exhaustive(WEIGHTS_OPTIONS)])
@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (make_bytes_writer(b"\x08\x0a\x12\x07pytorch\x1a\x052.9.1"), "an ONNX model"),
        (make_bytes_writer(b"\x89HDF\r\n\x1a\n" + bytes(64)), "HDF5"),
        (make_bytes_writer(b"GGUF\x03" + bytes(64)), "GGUF"),
        (make_zip_writer("config.json", "model.weights.h5"), "Keras"),
        (make_zip_writer("model.pt"), "zip archive of 'model.pt'"),
        (make_compressed_writer(gzip), "gzip. Extract it"),
        (make_compressed_writer(bz2), "bzip2"),
        (make_compressed_writer(lzma), "xz"),
        (lambda path: Path(shutil.make_archive("a", "tar", ".", "x.npy")).rename(path), "tar"),
        (make_bytes_writer(pickle.dumps(np.ones(3))), "pickle or joblib"),
        (make_bytes_writer(pickle.dumps({"x": 1}, 0)), "pickle or joblib"),
        (lambda path: joblib.dump(np.ones(3), path, compress=3), "pickle or joblib"),
    ],
)
def test_unsupported_format_is_named_in_the_error(run_check, model, x, options, write, expected):
    write(Path("other.pt"))
    result = run_check(f"{MODEL_COMMAND} {options} other.pt")
    result.assert_error("other.pt is", expected)
    assert "corrupt" not in result.stderr
    assert options.endswith("--weights") or "state_dict" not in result.stderr


def test_exported_program_and_numpy_weights_are_rejected(run_check, model, x, y):
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    run_check(f"{MODEL_COMMAND} --data x.npy --weights model.pt2").assert_error("torch.export")
    result = run_check(f"{MODEL_COMMAND} --data x.npy --weights test.npz")
    result.assert_error("NumPy file", "only as data")


@pytest.mark.parametrize("step", [97, mark_exhaustive(13)])
def test_truncated_legacy_file_is_reported_as_truncated(run_check, model, x, step):
    torch.save(model.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    valid_bytes = Path("legacy.pt").read_bytes()
    for length in range(16, len(valid_bytes), step):
        Path("legacy.pt").write_bytes(valid_bytes[:length])
        run_check(f"{MODEL_COMMAND} --data x.npy --weights legacy.pt").assert_error("truncated")


def test_legacy_format_preserves_views_dtypes_and_empty_tensors(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    expected = {"view": base.T[1:], "base": base, "ids": torch.arange(3), "empty": torch.ones(0)}
    expected |= {"half": base.bfloat16(), "parameter": torch.nn.Parameter(base.double())}
    torch.save(expected, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_weights(tmp_path / "legacy.pt"), expected, rtol=0, atol=0)
