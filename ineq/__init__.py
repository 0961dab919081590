"""Check, test and train with the bound between a network's input and parameter gradients."""

# These load on first use, so that `ineq --help` answers without importing torch.
__lazy_modules__ = [
    f"ineq.{name}"
    for name in ("api.check", "report.data", "mlp", "api.penalty", "api.record", "report")
]

from importlib import import_module
from typing import Any

from ineq.api.check import check, gradient_norms, jacobian_norms
from ineq.api.penalty import Regularized, penalty
from ineq.api.record import record
from ineq.errors import IneqError, OutOfRangeError
from ineq.mlp import MLP
from ineq.report import Report
from ineq.report.data import GradientNorms, Layer

__version__ = "0.3.0"
__all__ = [
    "MLP",
    "GradientNorms",
    "IneqError",
    "Layer",
    "OutOfRangeError",
    "Regularized",
    "Report",
    "check",
    "gradient_norms",
    "jacobian_norms",
    "penalty",
    "record",
]

_SUBMODULES = ("batchnorm", "landscape", "optim", "plot", "proofs", "reference", "testing")


def __getattr__(name: str) -> Any:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'ineq' has no attribute {name!r}")
    return import_module(f"ineq.{name}")
