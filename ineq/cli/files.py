"""Read checkpoint and data files. Formats are detected by content, and no code is executed."""

import io
import pickle
import re
import warnings
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import safe_open

from ineq import torch_private
from ineq.cli.terminal import format_names
from ineq.errors import IneqError

_SAVE_WEIGHTS_HINT = "Save only the weights, with torch.save(model.state_dict(), path)."
_SAVE_DATA_HINT = (
    "Save the data as .npy, .npz, .pt or .safetensors, for example with "
    "numpy.savez('data.npz', x=x, y=y)."
)
_SAFETENSORS_SIGNATURE = rb"(?s).{4}\0{4}\{"
# The format before torch 1.6 starts with a pickled magic number, in binary or decimal.
_LEGACY_TORCH_SIGNATURE = (
    rb"(?s).{0,11}(\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L)"
)
_EXTRACT_HINT = "Extract it."
_CONVERT_HINT = "Convert it to PyTorch. {save_hint}"
# The description of each unsupported format and its hint, by file signature.
_UNSUPPORTED_SIGNATURES = {
    rb"\x89HDF": ("an HDF5 file (Keras, h5py)", _CONVERT_HINT),
    rb"GGUF": ("a GGUF file", _CONVERT_HINT),
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": ("an ONNX model", _CONVERT_HINT),
    rb"(?s).{4}TFL3": ("a TensorFlow Lite model", _CONVERT_HINT),
    rb"PAR1": ("a Parquet table", "{save_hint}"),
    rb"MATLAB": ("a MATLAB file", "{save_hint}"),
    rb"\x1f\x8b": ("compressed with gzip", _EXTRACT_HINT),
    rb"BZh": ("compressed with bzip2", _EXTRACT_HINT),
    rb"\xfd7zXZ": ("compressed with xz", _EXTRACT_HINT),
    rb"\x28\xb5\x2f\xfd": ("compressed with zstd", _EXTRACT_HINT),
    rb"(?s).{257}ustar": ("a tar archive", _EXTRACT_HINT),
    rb"\x80[\x02-\x05]|\(dp\d|\}q\0|ccopy_reg\n|x[\x01\x9c\xda]|x\^": (
        "a pickle or joblib file. ineq does not unpickle it, because that can execute code",
        "{save_hint}",
    ),
    rb"(?i)\s*<(!doctype|html)": ("an HTML page, not a tensor file", "Check the download link."),
}
# Unsupported zip-based formats, by the name of an archive member.
_UNSUPPORTED_ZIP_MEMBERS = {
    "constants.pkl": "a TorchScript archive, which contains code",
    "archive_format": "a torch.export program",
    "model.weights.h5": "a Keras model",
}


class UnloadedObject:
    """Placeholder for an object in a torch file that requires unrestricted unpickling.

    Checkpoints often store such objects next to the weights: paths, classes, NumPy scalars.
    """

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def describe_type(value: Any) -> str:
    if not isinstance(value, UnloadedObject):
        return f"a {type(value).__name__}"
    name = type(value).__name__
    return "a pickled NumPy array" if name.startswith("numpy") else f"a pickled {name}"


def read_weights(path: Path) -> Any:
    content = _read_file(path, _SAVE_WEIGHTS_HINT)
    if isinstance(content, np.ndarray | np.lib.npyio.NpzFile):
        raise IneqError(
            f"{path} is a NumPy file, which is valid only as data. {_SAVE_WEIGHTS_HINT}"
        )
    return content


def read_data(path: Path) -> Any:
    return _read_file(path, _SAVE_DATA_HINT)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[bytes]:
    """Yield the first 512 bytes of `path`, and re-raise read errors as `IneqError`."""
    try:
        with path.open("rb") as file:
            header = file.read(512)
    except OSError as error:
        raise IneqError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    if not header:
        raise IneqError(f"{path} is empty. Save or download it again.")
    if header.startswith(b"version https://git-lfs"):
        raise IneqError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        yield header
    except IneqError:
        raise
    except Exception as error:
        if re.search("Object arrays|Python objects", str(error)):
            raise IneqError(
                f"{path} contains Python objects, which ineq does not unpickle. Save numeric "
                "arrays in which all samples have the same shape."
            ) from error
        # Keep only the first sentence, because the rest recommends unpickling.
        detail = str(error).split(". ")[0].strip() or type(error).__name__
        raise IneqError(
            f"{path} is truncated or corrupt ({detail}). Save or download it again."
        ) from error


def _read_file(path: Path, save_hint: str) -> Any:
    with wrap_read_errors(path) as header:
        if re.match(_SAFETENSORS_SIGNATURE, header):
            return _read_safetensors(path)
        if header.startswith(b"\x93NUMPY"):  # Copy-on-write: torch needs a writable array.
            return np.load(path, mmap_mode="c", allow_pickle=False)
        if header.startswith(b"PK\x03\x04"):
            return _read_zip_archive(path, save_hint)
        if re.match(_LEGACY_TORCH_SIGNATURE, header):
            return _read_legacy_torch(path, header, save_hint)
    for signature, (description, hint) in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header):
            raise IneqError(f"{path} is {description}. {hint.format(save_hint=save_hint)}")
    raise IneqError(f"{path} is not a torch, safetensors or NumPy file. {save_hint}")


def _read_legacy_torch(path: Path, header: bytes, save_hint: str) -> Any:
    with path.open("rb") as file, _wrap_unpickling_errors(path, header, save_hint):
        try:
            return _load_legacy(file, path.stat().st_size)
        except pickle.UnpicklingError:
            if not file.read(1):  # A truncated class name would be reported as an unknown class.
                raise EOFError from None
            raise


def _load_legacy(file: io.BufferedReader, remaining_bytes: int) -> Any:
    """Load the pre-1.6 format, which `torch.load` reads only with an unrestricted unpickler.

    It has five pickles (three headers, the content, the storage keys), then each storage's element
    count and bytes.
    """
    storages: dict[str, tuple[torch.Tensor, torch.dtype]] = {}

    def load_storage(identifier: tuple[Any, ...]) -> Any:
        nonlocal remaining_bytes
        _, storage_type, key, _, element_count, view = identifier
        byte_count = element_count * storage_type.dtype.itemsize
        if key not in storages:
            remaining_bytes -= byte_count
            if view is not None or remaining_bytes < 0:
                raise ValueError(f"storage {key!r} does not fit in the file")
            storages[key] = torch.zeros(byte_count, dtype=torch.uint8), storage_type.dtype
        return torch_private.wrap_storage(*storages[key])

    *_, content, keys = (torch_private.load_restricted_pickle(file, load_storage) for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise ValueError("the storage keys differ from those of the tensors")
    for buffer, dtype in map(storages.__getitem__, keys):
        byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
        if byte_count != len(buffer) or file.readinto(buffer.numpy()) != byte_count:
            raise EOFError
    torch_private.validate_loaded_sparse_tensors()
    return content


def _read_zip_archive(path: Path, save_hint: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return np.load(path, allow_pickle=False)  # Reads each array on access.
        for name in names:
            if description := _UNSUPPORTED_ZIP_MEMBERS.get(name.rpartition("/")[2]):
                raise IneqError(f"{path} is {description}. {save_hint}")
        pickles = [name for name in names if name.rpartition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise IneqError(
                f"{path} is a zip archive of {format_names(names)}, not a torch file. "
                + _EXTRACT_HINT
            )
        # With `mmap`, torch misreads compressed members. It also requires one top-level directory.
        directory = pickles[0].removesuffix("data.pkl")
        can_mmap = directory.count("/") == 1 and path.suffix != ".safetensors"
        can_mmap &= all(
            member.compress_type == zipfile.ZIP_STORED and member.filename.startswith(directory)
            for member in archive.infolist()
        )
        source = path if can_mmap else _repack_archive(archive, directory)
        with archive.open(pickles[0]) as file:
            header = file.read(2)
    with _wrap_unpickling_errors(path, header, save_hint):
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(source)
        if not isinstance(source, Path):
            source.seek(0)
        substitutes: Any = [(_get_substitute_class(name), name) for name in unsafe_globals]
        with torch.serialization.safe_globals(substitutes):
            return torch.load(source, map_location="cpu", weights_only=True, mmap=can_mmap)


def _repack_archive(archive: zipfile.ZipFile, directory: str) -> BinaryIO:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as repacked:
        for name in archive.namelist():
            if name.startswith(directory):
                repacked.writestr(f"archive/{name.removeprefix(directory)}", archive.read(name))
    buffer.seek(0)
    return buffer


def _get_substitute_class(name: str) -> type:
    """Return the class to load for global `name`: a placeholder, or a hyperparameter container."""
    if re.fullmatch(r"(pytorch_)?lightning.*\.AttributeDict", name):
        return OrderedDict
    return Namespace if name == "argparse.Namespace" else type(name, (UnloadedObject,), {})


@contextmanager
def _wrap_unpickling_errors(path: Path, header: bytes, save_hint: str) -> Iterator[None]:
    """Re-raise the restricted unpickler's errors with their cause. `header` begins the pickle."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except pickle.UnpicklingError as error:
        protocol = header[1] if header.startswith(pickle.PROTO) else "0 or 1"
        if protocol != 2 and "Unsupported operand" in str(error):
            raise IneqError(
                f"{path} was saved with pickle protocol {protocol}, which torch cannot load "
                "safely. Save it again without torch.save's pickle_protocol argument."
            ) from error
        if match := re.search(rf"(?:GLOBAL |{__name__}\.)([\w.]+)", str(error)):
            raise IneqError(
                f"{path} contains a pickled {match[1]}. ineq does not unpickle it, because that "
                f"can execute code. {save_hint}"
            ) from error
        raise


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return restore_tied_keys(tensors, file.metadata() or {})


def restore_tied_keys(tensors: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Add the aliases of tied tensors, which safetensors records only in `metadata`."""
    aliases = {alias: str(key) for alias, key in metadata.items() if "." in alias}
    return {alias: tensors[key] for alias, key in aliases.items() if key in tensors} | tensors
