"""Gradient centralisation (Yong et al., arXiv 2004.01461) for any torch optimizer.

`Pg = g - mean(g)`, with the mean over each output unit's fan-in: all dimensions except the first.
"""

from ineq.optim.hooks import centralize, centralized_tensors
from ineq.optim.inequality import CentralizationReport, check
from ineq.optim.presets import (
    SGD_GC,
    SGD_GCC,
    SGDW_GCC,
    Adagrad_GCC,
    Adam_GC,
    Adam_GCC,
    AdamW_GCC,
)

__all__ = [
    "SGDW_GCC",
    "SGD_GC",
    "SGD_GCC",
    "Adagrad_GCC",
    "AdamW_GCC",
    "Adam_GC",
    "Adam_GCC",
    "CentralizationReport",
    "centralize",
    "centralized_tensors",
    "check",
]
