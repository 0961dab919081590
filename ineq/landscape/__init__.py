"""Measure the loss landscape around a model's parameters on one batch, without side effects.

The model keeps its train or eval mode, and every forward pass uses the same RNG state. θ is the
parameters with `requires_grad=True`. `f(output)` or `f(output, y)` returns the scalar batch loss.
"""

from ineq.landscape.hessian import Curvature, hessian_extremes
from ineq.landscape.line import Landscape, along_gradient
from ineq.landscape.shift import CovariateShift, covariate_shift

__all__ = [
    "CovariateShift",
    "Curvature",
    "Landscape",
    "along_gradient",
    "covariate_shift",
    "hessian_extremes",
]
