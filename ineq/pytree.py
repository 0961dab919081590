"""The tensors inside a model's arguments and outputs. torch's own pytree stops at dataclasses."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from ineq import torch_private
from ineq.cleanup import CleanupStack
from ineq.compatibility import IMMUTABLE_MAPPINGS

type Path = tuple[Any, ...]  # Indices, keys and field names.

_LEAVES = Tensor, int, float, str
_SEQUENCES, _CONTAINERS = (tuple, list), (tuple, list, dict)
_DISTRIBUTIONS = Distribution, Transform


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild tuples, lists, dicts, dataclasses and distributions with new leaves."""
    if tree is None or isinstance(tree, _LEAVES):
        return function(tree)
    if isinstance(tree, _SEQUENCES):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MutableMapping):
        if type(tree) is dict or torch.compiler.is_compiling():  # Dynamo cannot follow a copy.
            mapped = {key: map_leaves(function, value) for key, value in tree.items()}
            return mapped if type(tree) is dict else type(tree)(**mapped)
        mapping = copy.copy(tree)
        for key, value in tree.items():
            mapping[key] = map_leaves(function, value)
        return mapping
    if isinstance(tree, IMMUTABLE_MAPPINGS):
        return type(tree)({key: map_leaves(function, value) for key, value in tree.items()})
    if isinstance(tree, _DISTRIBUTIONS):
        return _map_attributes(function, tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        copied = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(copied, field.name, map_leaves(function, getattr(tree, field.name)))
        return copied
    return function(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if tree is None or type(tree) is tuple:
        return tree and tuple([map_tensors(function, item) for item in tree])
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def flatten_tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, _CONTAINERS):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in flatten_tensors(item)]
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return tensors


def unflatten_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """The inverse of `flatten_tensors`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def substitute_in_place(tree: Any, replacement: Any, cleanup: CleanupStack) -> Any:
    """`replacement`, but with the mutable containers of `tree`, so that writes to them persist.

    Those hold the new tensors until `cleanup` exits.
    """
    if all(map(operator.is_, flatten_tensors(tree), flatten_tensors(replacement))):
        return tree
    if isinstance(tree, tuple):
        pairs = zip(tree, replacement, strict=True)
        items = [substitute_in_place(old, new, cleanup) for old, new in pairs]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    container, new = tree, replacement
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") and not isinstance(tree, dict):
        container, new = vars(tree), vars(replacement)
    if isinstance(tree, IMMUTABLE_MAPPINGS):
        return type(tree)({key: substitute_in_place(tree[key], new[key], cleanup) for key in tree})
    if not isinstance(container, list | MutableMapping):
        return replacement
    for key in _get_keys(container):
        if (item := substitute_in_place(container[key], new[key], cleanup)) is not container[key]:
            cleanup.callback(_replace_item, container, item, container[key])
            container[key] = item
    return tree


def _get_keys(container: Any) -> list[Any]:
    return list(range(len(container)) if isinstance(container, list) else container)


def _replace_item(container: Any, old: Any, new: Any) -> None:
    for key in _get_keys(container):
        if container[key] is old:
            container[key] = new


def has_samples(tensor: Tensor, batch_size: int) -> bool:
    return tensor.shape[:1] == (batch_size,)


def selects_all_samples(index: slice | list[int], batch_size: int) -> bool:
    """The length comes first, since a loop over the samples calls this for each of them."""
    return isinstance(index, list) and len(index) == batch_size and index == [*range(batch_size)]


def select_samples(tree: Any, index: slice | list[int], batch_size: int) -> Any:
    """Index the tensors that have a batch dimension, and leave the others unchanged."""
    if selects_all_samples(index, batch_size):  # Converting a long list costs more than the copy.
        return map_tensors(lambda t: t.clone() if has_samples(t, batch_size) else t, tree)
    return map_tensors(lambda t: t[index] if has_samples(t, batch_size) else t, tree)


def _map_attributes(function: Callable[[Any], Any], original: Any) -> Any:
    """For a distribution or a transform, whose attributes are its parameters."""
    mapped = torch_private.copy_distribution(original)
    for name, value in vars(mapped).items():
        if isinstance(value, Tensor | Distribution | Transform | list):
            new = vars(mapped)[name] = map_leaves(function, value)
            old_shape = getattr(value, "batch_shape", getattr(value, "shape", ()))
            new_shape: Any = getattr(new, "batch_shape", getattr(new, "shape", ()))
            if old_shape[:1] != new_shape[:1] and isinstance(original, Distribution):
                torch_private.set_batch_shape(mapped, new_shape[:1] + original.batch_shape[1:])
    return mapped


def list_tensor_paths(tree: Any, path: Path = ()) -> list[Path]:
    """In the order of `flatten_tensors`."""
    items: Any
    if isinstance(tree, Tensor):
        return [path]
    if isinstance(tree, tuple | list):
        items = enumerate(tree)
    elif not (tensors := flatten_tensors(tree)):
        return []
    elif isinstance(tree, Mapping):
        items = tree.items()
    elif dataclasses.is_dataclass(tree):
        items = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    else:
        items = enumerate(tensors)
    return [leaf for key, item in items for leaf in list_tensor_paths(item, (*path, key))]
