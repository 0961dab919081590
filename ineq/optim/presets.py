"""The optimizers of the paper: subclasses of `torch.optim` classes that call `centralize`."""

from typing import Any, ClassVar

from torch import optim
from torch.optim.optimizer import ParamsT

from ineq.optim.decay import SGDW, DecayMode
from ineq.optim.hooks import Target, Tensors, centralize


class _Centralized(optim.Optimizer):
    conv_only: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        on: Target = "gradient",
        only: Tensors | None = None,
        exclude: Tensors = (),
        decay: DecayMode | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, *args, **kwargs)
        centralize(self, conv_only=self.conv_only, on=on, only=only, exclude=exclude, decay=decay)


class _ConvCentralized(_Centralized):
    conv_only = True


class SGD_GC(_Centralized, optim.SGD):
    """SGD on `P(g + λw)`, for linear and convolution weights."""


class SGD_GCC(_ConvCentralized, optim.SGD):
    """SGD on `P(g + λw)`, for convolution weights."""


class SGDW_GCC(_ConvCentralized, SGDW):
    """SGD on `Pg`, for convolution weights, with decoupled decay: `w ← w - η·buffer - η·λ·w`."""


class Adam_GC(_Centralized, optim.Adam):
    """Adam on `P(g + λw)`, for linear and convolution weights."""


class Adam_GCC(_ConvCentralized, optim.Adam):
    """Adam on `P(g + λw)`, for convolution weights."""


class AdamW_GCC(_ConvCentralized, optim.AdamW):
    """AdamW on `Pg`, for convolution weights.

    The decay is torch's `η·λ·w`. The authors' code also scales it by the bias corrections.
    """


class Adagrad_GCC(_ConvCentralized, optim.Adagrad):
    """Adagrad on `P(g + λw)`, for convolution weights."""
