"""The user's f."""

import copy
import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ineq import pytree
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.loss_reduction import LossReduction
from ineq.compatibility import get_signature
from ineq.errors import IneqError, make_non_separable_error, wrap_user_errors

type Function = Callable[..., Tensor]

_CLASS_LOSSES = {nn.CrossEntropyLoss, F.cross_entropy, nn.NLLLoss, F.nll_loss}
_CLASS_LOSSES |= {nn.MultiMarginLoss, F.multi_margin_loss}
_ELEMENTWISE_LOSSES = {
    *(nn.MSELoss, F.mse_loss, nn.L1Loss, F.l1_loss, nn.SmoothL1Loss, F.smooth_l1_loss),
    *(nn.HuberLoss, F.huber_loss, nn.KLDivLoss, F.kl_div, nn.BCELoss, F.binary_cross_entropy),
    *(nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits),
    *(nn.PoissonNLLLoss, F.poisson_nll_loss, nn.SoftMarginLoss, F.soft_margin_loss),
    *(nn.HingeEmbeddingLoss, F.hinge_embedding_loss),
    *(nn.MultiLabelSoftMarginLoss, F.multilabel_soft_margin_loss),
}
_LEGACY_OPTIONS = {"size_average", "reduce"}
_HINT = "Write f(output) or f(output, y) for a batch of any size, and pass per-sample targets as y."


class LossFunction:
    def __init__(self, f: Function) -> None:
        if not callable(f) or isinstance(f, type):
            raise IneqError(
                f"f is {f!r}, which is not a function of the output. Pass one such as "
                "F.cross_entropy, or an instance such as nn.CrossEntropyLoss()."
            )
        self.f = inner = f
        if isinstance(f, partial) and not f.args and _LEGACY_OPTIONS.isdisjoint(f.keywords):
            inner = f.func
        key, options = inner if inspect.isroutine(inner) else type(f), getattr(f, "keywords", {})
        self.is_elementwise_loss = key in _ELEMENTWISE_LOSSES
        self.is_squared_error = key in (nn.MSELoss, F.mse_loss) and options.keys() <= {"reduction"}
        self.is_class_loss = key in _CLASS_LOSSES
        self.is_torch_loss = self.is_elementwise_loss or self.is_class_loss
        has_weights = any(tensor.requires_grad for tensor in pytree.flatten_tensors(options))
        self.reads_only_arguments = self.is_torch_loss and not has_weights

    @cached_property
    def accepts_y(self) -> bool:
        function = self.f.forward if isinstance(self.f, nn.Module) else self.f
        try:
            get_signature(function).bind(None, None)
        except (TypeError, ValueError):  # One argument, or one of torch's built-in reductions.
            return False
        return True

    @property
    def reduction(self) -> str:
        """Of a torch loss."""
        options = vars(self.f) if isinstance(self.f, nn.Module) else getattr(self.f, "keywords", {})
        return options.get("reduction", "mean")

    def get_batch_reduction(self, stated: LossReduction | None) -> LossReduction:
        """Of a torch loss, over the samples."""
        return stated or ("mean" if self.reduction.endswith("mean") else "sum")

    def evaluate(self, forward_pass: ForwardPass, output: Any, y: Any, batch_size: int) -> Tensor:
        value = self._call(self.f, forward_pass, output, y, batch_size)
        if not isinstance(value, Tensor):
            raise IneqError(
                f"f returned a {type(value).__name__}, which has no gradient. Return a tensor."
                + " A model has its own loss only if x includes the labels." * (value is None)
            )
        if value.numel() != 1 and (value.numel(), *value.shape[:1]) != (batch_size, batch_size):
            raise IneqError(
                f"f returned shape {list(value.shape)} for {batch_size} samples, but it must give "
                "one number for each sample, or their mean or sum. Sum over the other dimensions, "
                "or omit f to sum both sides over the output's components."
            )
        return value

    def to_per_sample(self) -> "LossFunction":
        return SampleLosses(self.f) if self.is_torch_loss and self.reduction != "none" else self

    def _call(self, f: Any, forward_pass: ForwardPass, output: Any, y: Any, batch_size: int) -> Any:
        if self.is_elementwise_loss and isinstance(output, Tensor) and isinstance(y, Tensor):
            if output.ndim != y.ndim and batch_size > 1:
                raise IneqError(
                    f"f compares an output of shape {list(output.shape)} with y of shape "
                    f"{list(y.shape)}. Broadcasting couples samples. Give y the output's shape."
                )
            y = y.to(torch.promote_types(output.dtype, torch.float32))
        arguments, call = ((output,), "f(output)") if y is None else ((output, y), "f(output, y)")
        with wrap_user_errors(f"{call} failed on a batch of {batch_size}", _HINT):
            return forward_pass.call(f, *arguments, is_builtin=self.is_torch_loss)


class SampleLosses(LossFunction):
    """A torch loss for each sample, with class weights and ignored labels as factors."""

    def evaluate(self, forward_pass: ForwardPass, output: Any, y: Any, batch_size: int) -> Tensor:
        unreduced: Any = partial(self.f, reduction="none")
        if isinstance(self.f, nn.Module):
            unreduced = copy.copy(self.f)
            vars(unreduced).pop("forward", None)  # That of `IsolatedModel` calls the original.
            unreduced.reduction = "none"
        values = self._call(unreduced, forward_pass, output, y, batch_size)
        if not pytree.has_samples(values, batch_size):
            raise make_non_separable_error("it gives no value for each sample")
        if values.ndim == 1:
            return values
        return values.flatten(1).mean(1) if self.reduction == "mean" else values.flatten(1).sum(1)


def make_loss_function(f: Function | None, y: Any) -> LossFunction | None:
    if f is None and y is not None:
        raise IneqError(
            "y was given without f, so nothing would read it. Pass f, such as "
            "f=F.cross_entropy, or omit y to measure the output itself."
        )
    return None if f is None else LossFunction(f)
