"""A snapshot of the mutable objects that a forward pass can reach through attributes."""

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping
from operator import is_
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

from ineq.compatibility import IMMUTABLE_MAPPINGS

_MAX_ARRAY_SIZE = 2**22  # A larger one is data, and is not copied.
_SKIPPED_TYPES = str, int, float, NoneType, nn.Module
_GENERATOR_TYPES = {Generator, random.Random, np.random.Generator, np.random.RandomState}


class AttributeSnapshot:
    """Saves the containers, arrays and user objects at any depth below `values`.

    It does not follow one object to another, which would reach a trainer's data and threads.
    """

    def __init__(self, values: Iterable[Any], excluded_package: str | None = None) -> None:
        self.tensors: dict[int, Tensor] = {}  # By id. A pass gets copies of these.
        self.generators: list[Any] = []  # `restore` leaves their state.
        self._saved: dict[int, tuple[Any, Any]] = {}
        pending = [(value, False) for value in values]
        for value, is_in_object in pending:
            if id(value) in self._saved:
                continue
            if isinstance(value, Tensor):
                if not value.requires_grad:
                    self.tensors[id(value)] = value
            elif isinstance(value, IMMUTABLE_MAPPINGS):
                pending.append((tuple(value.values()), is_in_object))
            elif isinstance(value, dict | list | set | deque | tuple):
                self._saved[id(value)] = value, (items := _list_items(value))
                pending += [(i, is_in_object) for i in items if not isinstance(i, _SKIPPED_TYPES)]
            elif type(value) is np.ndarray:
                if value.flags.writeable and value.size <= _MAX_ARRAY_SIZE:
                    self._saved[id(value)] = value, value.copy()
            elif type(value) in _GENERATOR_TYPES:
                self.generators.append(value)
            elif not is_in_object and _is_user_object(value, excluded_package):
                pending.append((vars(value), True))

    def restore(self, substitutes: Mapping[int, Any] | None = None) -> None:
        """`substitutes` replace items of the containers, by id."""
        replacements = dict(substitutes or {})
        for value, saved in reversed(self._saved.values()):  # A tuple precedes its container.
            if isinstance(value, np.ndarray):
                value[...] = saved
                continue
            if replacements and not replacements.keys().isdisjoint(map(id, saved)):
                saved = [replacements.get(id(item), item) for item in saved]
                if isinstance(value, tuple):
                    replacements[id(value)] = getattr(value, "_make", type(value))(saved)
                    continue
            current = _list_items(value)
            if len(current) != len(saved) or not all(map(is_, current, saved)):
                value.clear()
                if isinstance(value, dict):
                    for key, item in zip(saved, saved[len(saved) // 2 :], strict=False):
                        value[key] = item
                else:
                    (value.update if isinstance(value, set) else value.extend)(saved)


def _list_items(container: Any) -> list[Any]:
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def _is_user_object(value: Any, excluded_package: str | None) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or isinstance(value, nn.Module | type)
    is_foreign |= package == excluded_package
    is_namespace = isinstance(value, SimpleNamespace | Namespace)
    return is_namespace or (not is_foreign and hasattr(value, "__dict__"))
