"""`check`, `gradient_norms` and `jacobian_norms`."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ineq.api.entry_point import api_entry_point
from ineq.capture.batch import InputSelector, ModuleSelector, UnbatchedKwargs
from ineq.capture.loss_function import Function
from ineq.capture.loss_reduction import LossReduction
from ineq.errors import IneqError
from ineq.execution.driver import measure
from ineq.execution.quantities import CONSTANTS, GRADIENT_NORMS, JACOBIAN_NORM
from ineq.execution.report_builder import build_gradient_norms, build_report
from ineq.options import SolverOptions
from ineq.report import Report
from ineq.report.data import GradientNorms

Constant = Literal["published", "layerwise", "circuit", "optimal"]


@api_entry_point
def check(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Function | None = None,
    loss_reduction: LossReduction | None = None,
    constant: Constant = "published",
    parameters: ModuleSelector = None,
    assume_chain: bool = False,
    rtol: float | None = None,
    wrt: InputSelector = None,
    at: ModuleSelector = None,
    shared: UnbatchedKwargs = None,
    progress: bool = True,
) -> Report:
    """Measure both sides of C·‖∇ₓf‖² ≤ ‖∇_θ f‖² on every sample, in eval mode.

    Args:
        x: An array with the batch dimension first, a tuple of the model's positional inputs,
            a mapping of its keyword inputs, or a `DataLoader` of `x` or `(x, y)`.
        f: `f(output)` or `f(output, y)`, with one value for each sample or their mean or sum.
            Without it, both sides are summed over the output's components.
        loss_reduction: Whether a scalar f is a "mean" or a "sum", if its graph does not show it.
        constant: Each is at least as tight as the one before. The last two fit any architecture.
        parameters: The parameters or submodules that make up θ, by name. All by default.
        assume_chain: Count every affine call, also where the bound is then false.
        rtol: A looser accuracy of spectral norms, for speed.
        wrt: The positions or names of the inputs to differentiate by. By default the floating ones.
        at: A submodule, its name or a list of them. x is then their output.
        shared: Keyword inputs that have no batch dimension.
        progress: Whether a long run may show a bar in a terminal or notebook.

    >>> import ineq, torch
    >>> report = ineq.check(ineq.MLP([4, 16, 3]), torch.randn(8, 4))
    >>> report.verdict, report.lhs.shape
    ('holds', torch.Size([8]))
    """
    if constant not in CONSTANTS:
        raise IneqError(f"constant={constant!r} is unknown. Choose from {', '.join(CONSTANTS)}.")
    if assume_chain and constant in ("circuit", "optimal"):
        raise IneqError(
            f"assume_chain=True has no meaning for constant={constant!r}, which holds for any "
            "architecture. Remove one of the two."
        )
    options: Any = {"wrt": wrt, "at": at, "shared": shared, "progress": progress}
    options |= {"parameters": parameters, "loss_reduction": loss_reduction}
    options |= {"assume_chain": assume_chain}
    measurement = measure(model, x, y, f, CONSTANTS[constant], SolverOptions(rtol=rtol), **options)
    return build_report(measurement)


@api_entry_point
def gradient_norms(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Function | None = None,
    loss_reduction: LossReduction | None = None,
    parameters: ModuleSelector = None,
    wrt: InputSelector = None,
    at: ModuleSelector = None,
    shared: UnbatchedKwargs = None,
    progress: bool = True,
) -> GradientNorms:
    """Measure ‖∇ₓf‖² and ‖∇_θ f‖² on every sample. The arguments are those of `check`.

    >>> import ineq, torch
    >>> norms = ineq.gradient_norms(torch.nn.Linear(2, 1), torch.tensor([[3.0, 4.0]]))
    >>> norms.by_parameter["weight"].item(), norms.parameter_grad_sq.item()
    (25.0, 26.0)
    """
    options: Any = {"wrt": wrt, "at": at, "shared": shared, "progress": progress}
    options |= {"parameters": parameters, "loss_reduction": loss_reduction}
    measurement = measure(model, x, y, f, GRADIENT_NORMS, SolverOptions(), **options)
    return build_gradient_norms(measurement)


@api_entry_point
def jacobian_norms(
    model: nn.Module,
    x: Any,
    *,
    rtol: float | None = None,
    wrt: InputSelector = None,
    at: ModuleSelector = None,
    shared: UnbatchedKwargs = None,
    progress: bool = True,
) -> Tensor:
    """‖∂output/∂x‖₂ on every sample: the local Lipschitz constant. The arguments are `check`'s.

    >>> import ineq, torch
    >>> ineq.jacobian_norms(nn.Softplus(), torch.zeros(2, 3)).tolist()
    [0.5, 0.5]
    """
    options: Any = {"wrt": wrt, "at": at, "shared": shared, "progress": progress}
    measurement = measure(model, x, None, None, JACOBIAN_NORM, SolverOptions(rtol=rtol), **options)
    return torch.from_numpy(np.sqrt(measurement.input_grad_sq))
