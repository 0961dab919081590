"""Read checkpoints in the Hugging Face layout: a directory, with shards listed in an index."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from ineq.cli import files
from ineq.cli.terminal import format_names
from ineq.errors import IneqError

# In the search order of transformers.
_DEFAULT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD_NUMBER = re.compile(r"(\d+)[-_]of[-_](\d+)")  # model-00001-of-00002, pytorch_model_1-of-2
_MISMATCH_HINT = "Download or save the index and all its shards again."


def read_file_or_shards(path: Path) -> tuple[Path, Any]:
    """Resolve `path` to a checkpoint file or shard index. Return that path and the content."""
    path = _find_in_directory(path) if path.is_dir() else _find_index_for_shard(path) or path
    if path.suffix.lower() == ".json":
        return path, _merge_shards(path)
    content = files.read_weights(path)
    if (match := _SHARD_NUMBER.search(path.name)) and [*map(int, match.groups())] != [1, 1]:
        raise IneqError(
            f"{path} is named as one shard of {int(match[2])}, but no index in its directory lists "
            "it. Put it in one directory with its .index.json and the other shards. If it is a "
            f"complete checkpoint, remove {match[0]!r} from its name."
        )
    return path, content


def _list_indexes(directory: Path, *suffixes: str) -> list[Path]:
    # A variant such as fp16 can precede or follow ".index".
    paths = sorted(directory.glob("[!.]*.index*.json"))
    return [path for path in paths if set(suffixes) & set(path.suffixes)]


def _find_in_directory(directory: Path) -> Path:
    defaults = [directory / name for name in _DEFAULT_FILENAMES if (directory / name).exists()]
    candidates = defaults[:1] or _list_indexes(directory, ".safetensors", ".bin")
    if len(candidates) != 1:
        raise IneqError(
            f"Directory {directory} has no model.safetensors, pytorch_model.bin or unique shard "
            f"index: it contains {format_names(sorted(p.name for p in directory.iterdir()))}. Set "
            "--weights to the checkpoint file, or to the .index.json that lists its shards."
        )
    return candidates[0]


def _find_index_for_shard(path: Path) -> Path | None:
    if path.suffix.lower() == ".json":
        return path
    candidates = _list_indexes(path.parent, path.suffix)
    indexes = [index for index in candidates if path.name in _parse_index(index)[0]]
    if len(indexes) > 1:
        raise IneqError(f"{path} is listed in {format_names(indexes)}. Set --weights to one index.")
    return indexes[0] if indexes else None


def _parse_index(index: Path) -> tuple[dict[str, list[str]], Mapping[str, Any]]:
    """Return the tensor keys by shard filename, and the index's metadata."""
    with files.wrap_read_errors(index):
        content = json.loads(index.read_bytes())
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not (weight_map and isinstance(weight_map, dict)):
        raise IneqError(
            f"{index} is not a shard index: it has no 'weight_map'. Set --weights to the "
            "checkpoint file, or to the .index.json that was saved with the shards."
        )
    keys_by_shard: dict[str, list[str]] = {}
    for key, shard in weight_map.items():
        # Symlinks are allowed, because the Hugging Face cache consists of them.
        if not isinstance(shard, str) or shard in ("", "..", ".") or _has_directory_part(shard):
            raise IneqError(
                f"{index} maps {key!r} to {shard!r}, which is not a file in the same directory. "
                "Keep the shards next to the index, and list them by filename only."
            )
        keys_by_shard.setdefault(shard, []).append(key)
    metadata = content.get("metadata")
    return keys_by_shard, metadata if isinstance(metadata, dict) else {}


def _has_directory_part(name: str) -> bool:
    return PureWindowsPath(name).name != name  # It recognizes both separators and drive letters.


def _merge_shards(index: Path) -> dict[str, Any]:
    keys_by_shard, metadata = _parse_index(index)
    shards = sorted(keys_by_shard)
    if missing := [shard for shard in shards if not (index.parent / shard).is_file()]:
        raise IneqError(f"{index} lists missing shards: {format_names(missing)}. Add them.")
    count = max((int(match[2]) for match in map(_SHARD_NUMBER.search, shards) if match), default=0)
    if len(shards) < count:
        raise IneqError(
            f"{index} lists only {format_names(shards)} of {count} shards. {_MISMATCH_HINT}"
        )
    state_dict: dict[str, Any] = {}
    for shard, keys in keys_by_shard.items():
        content = files.read_weights(path := index.parent / shard)
        tensors = content if isinstance(content, Mapping) else {}
        if missing := [key for key in keys if key not in tensors]:
            raise IneqError(
                f"{path} lacks {format_names(missing)}, which {index} maps to it. {_MISMATCH_HINT}"
            )
        if unexpected := sorted(tensors.keys() - keys, key=str):
            raise IneqError(
                f"{path} has {format_names(unexpected)}, which {index} does not map to it. "
                + _MISMATCH_HINT
            )
        state_dict |= tensors
    return files.restore_tied_keys(state_dict, metadata)
