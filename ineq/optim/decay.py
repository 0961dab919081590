"""Classify an optimizer's weight decay as coupled or decoupled, and provide a decoupled SGD."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import optim

from ineq import torch_private

DecayMode = Literal["coupled", "decoupled"]


class SGDW(optim.SGD):
    """`torch.optim.SGD` with decoupled weight decay: `w ← w - η·buffer - η·λ·w`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # On overflow the fused kernel would skip only the update, so make GradScaler skip `step`.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        weight_decays = [group["weight_decay"] for group in self.param_groups]
        try:
            for group, weight_decay in zip(self.param_groups, weight_decays, strict=True):
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if weight_decay and weights:
                    torch_private.foreach_mul_(weights, float(1 - group["lr"] * weight_decay))
                group["weight_decay"] = 0
            # torch wraps `SGD.step` with the step hooks, which have already run for this method.
            sgd_step: Any = optim.SGD.step
            (sgd_step.__wrapped__ if getattr(sgd_step, "hooked", False) else sgd_step)(self)
        finally:
            for group, weight_decay in zip(self.param_groups, weight_decays, strict=True):
                group["weight_decay"] = weight_decay
        return loss


ALWAYS_DECOUPLED = (SGDW, optim.Adafactor, optim.Muon)
COUPLED_BY_DEFAULT = (
    optim.SGD,
    optim.Adam,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)


def infer_decay_mode(optimizer: optim.Optimizer, group: dict[str, Any]) -> DecayMode | None:
    """Return how `optimizer` applies the `weight_decay` of `group`, or None for a custom `step`."""
    if not type(optimizer).step.__module__.startswith(("torch.optim.", __name__)):
        return None
    if isinstance(optimizer, ALWAYS_DECOUPLED):
        return "decoupled"
    if not isinstance(optimizer, COUPLED_BY_DEFAULT):
        return None
    # An optimizer without this option, such as SGD, ignores the key in a parameter group.
    has_option = "decoupled_weight_decay" in optimizer.defaults
    return "decoupled" if has_option and group["decoupled_weight_decay"] else "coupled"
