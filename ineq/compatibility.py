"""The differences from Python 3.12 and torch 2.11, which GPU hosts still run."""

import inspect
import sys
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch.nn.functional as F

linear_cross_entropy: Any = getattr(F, "linear_cross_entropy", None)  # Absent in torch 2.11.

if sys.version_info >= (3, 15):
    from builtins import frozendict

    from annotationlib import Format

    IMMUTABLE_MAPPINGS: tuple[Any, ...] = frozendict, MappingProxyType
    _SIGNATURE_OPTIONS: dict[str, Any] = {"annotation_format": Format.STRING}
else:
    IMMUTABLE_MAPPINGS, _SIGNATURE_OPTIONS = (MappingProxyType,), {}


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Do not evaluate annotations, which may name something imported under `TYPE_CHECKING`."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS)
