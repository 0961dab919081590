"""The options of a penalty, and the models that they apply to."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ineq import torch_private
from ineq.capture.batch import ModuleSelector
from ineq.capture.loss_reduction import LossReduction, check_loss_reduction
from ineq.capture.model_info import ModelInfo
from ineq.errors import IneqError, make_batch_norm_error
from ineq.options import SolverOptions

PenaltyKind = Literal["input", "parameter", "batch", "bound", "adversarial"]
PenaltyConstant = Literal["published", "layerwise", "circuit"]
PenaltyReduction = Literal["mean", "none"]
KINDS = get_args(PenaltyKind)


@dataclass(frozen=True)
class PenaltyOptions:
    kinds: Collection[str]
    target: float | Tensor | None = None
    one_sided: bool = False
    projections: int | None = None
    parameters: ModuleSelector = None
    constant: str = "published"
    rtol: float | None = None
    reduction: str = "mean"
    loss_reduction: LossReduction | None = None
    radius: float | Tensor | None = None
    norm: float = 2

    @property
    def needs_x(self) -> bool:
        return "input" in self.kinds or "bound" in self.kinds or "adversarial" in self.kinds

    @property
    def is_second_order(self) -> bool:
        return len(self.kinds) > 1 or "adversarial" not in self.kinds

    @property
    def needs_plan(self) -> bool:
        """Whether each sample must have a parameter gradient of its own."""
        return "parameter" in self.kinds or "bound" in self.kinds

    def validate(self, has_f: bool, can_project: bool = False) -> None:
        """With `can_project`, `projections` applies to the output although there is a loss."""
        SolverOptions(rtol=self.rtol)
        check_loss_reduction(self.loss_reduction, has_f)
        target, projections, kinds = self.target, self.projections, self.kinds
        for name, value, choices in (
            *(("kind", kind, KINDS) for kind in kinds),
            ("constant", self.constant, get_args(PenaltyConstant)),
            ("reduction", self.reduction, get_args(PenaltyReduction)),
        ):
            if value not in choices:
                raise IneqError(f"{name}={value!r} is unknown. Choose from {', '.join(choices)}.")
        if target is not None and "input" not in kinds:
            raise IneqError("target= applies to kind='input' alone. Remove it, or use that kind.")
        _check_magnitude("target", target)
        _check_magnitude("radius", self.radius)
        if not (isinstance(self.norm, int | float) and self.norm in (2, math.inf)):
            raise IneqError(f"norm={self.norm!r} is not supported. Choose 2 or math.inf.")
        if "adversarial" not in kinds and (self.radius is not None or self.norm != 2):
            raise IneqError("radius= and norm= apply to kind='adversarial' alone. Remove them.")
        if not (has_f or self.is_second_order):
            raise IneqError(
                "kind='adversarial' perturbs x in the direction that increases f, but there is no "
                "f. Pass the loss, as in f=F.cross_entropy."
            )
        if self.one_sided and target is None:
            raise IneqError("one_sided=True penalises norms above a target. Give target= too.")
        if "bound" not in kinds and (self.rtol or self.constant != "published"):
            raise IneqError("constant= and rtol= apply to kind='bound' alone. Remove them.")
        if self.reduction == "none" and "batch" in kinds:
            raise IneqError("kind='batch' has no per-sample value. Remove reduction='none'.")
        if projections is not None and not (isinstance(projections, int) and projections > 0):
            raise IneqError(f"projections is {projections!r}. Give a positive integer, or None.")
        if projections and ((has_f and not can_project) or target is not None):
            raise IneqError(
                "projections= estimates the squared Jacobian of the output. With f there is "
                "nothing to estimate, and with target= the result would be biased. Remove it."
            )

    def select_parameters(self, info: ModelInfo) -> tuple[str, ...]:
        """The names of θ."""
        return tuple(n for n in info.resolve_parameters(self.parameters) if n in info.trainable)

    def validate_model(self, info: ModelInfo) -> None:
        needs_parameters = self.needs_plan or "batch" in self.kinds
        if "bound" in self.kinds:
            info.check_unsharded("the 'bound' penalty")
        if info.batch_norm and self.needs_plan:
            raise make_batch_norm_error(info.batch_norm)
        for name, parameter in info.resolve_parameters(self.parameters).items():
            if needs_parameters and parameter.is_complex() and parameter.requires_grad:
                raise IneqError(
                    f"Parameter {name!r} is complex, and this penalty needs real parameters. Store "
                    "it with torch.view_as_real, or leave it out of parameters=."
                )
            if "grad_sample" in parameter.__dict__:
                raise IneqError(
                    f"Parameter {name!r} belongs to an Opacus module, whose optimizer replaces its "
                    "gradient and would discard the penalty. Train without Opacus or the penalty."
                )
        if needs_parameters and not self.select_parameters(info):
            raise IneqError(
                f"No parameter {'of the model' if self.parameters is None else 'in parameters='} "
                "requires a gradient, so θ is empty. Unfreeze some, or use the 'input' penalty."
            )
        parallel = (
            () if info.has_only_builtin_modules else info.find_modules(DistributedDataParallel)
        )
        if any(module.static_graph for _, module in parallel):
            raise IneqError(
                "The model is a DistributedDataParallel with static_graph=True, which stops "
                "averaging gradients after a penalty's backward pass. Wrap an ineq.Regularized in "
                "it instead, or remove static_graph."
            )
        if torch_private.is_transformed():
            raise IneqError(
                "A penalty runs autograd itself, which torch.func's transforms do not allow. "
                "Use torch.autograd.grad with create_graph=True around it."
            )


def _check_magnitude(name: str, value: object) -> None:
    if value is None or (isinstance(value, Tensor) and value.ndim == 0):  # Its value is not read.
        return
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise IneqError(
            f"{name} is {value!r}. Give a finite number, 0 or more, or a 0-dimensional tensor."
        )
