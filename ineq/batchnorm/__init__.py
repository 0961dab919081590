"""The gradient bound of batch normalisation, and two variants of the layer for experiments."""

from ineq.batchnorm.inequality import BatchNormReport, check
from ineq.batchnorm.layers import LpBatchNorm1d, NoisyBatchNorm1d

__all__ = ["BatchNormReport", "LpBatchNorm1d", "NoisyBatchNorm1d", "check"]
