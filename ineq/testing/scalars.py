"""Per-sample scalar functions of a model output of any shape, reproducible from their repr."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ineq import pytree
from ineq.errors import IneqError
from ineq.testing import options


def _compute_cross_entropy(u: Tensor, v: Tensor) -> Tensor:
    # `asinh` compresses the logits: a margin of 350 makes the squared gradient underflow float64.
    # The padded logit of 0 keeps f from being constant when there is one output.
    logits, label = F.pad(u.asinh(), (0, 1)), int(v.argmax())
    other_logits = torch.cat([logits[:, :label], logits[:, label + 1 :]], 1)
    return -F.logsigmoid(logits[:, label] - other_logits.logsumexp(1))  # No cancellation in 1 - p.


# Arguments: the outputs u of shape `[batch_size, k]`, and a fixed random vector v of shape `[k]`.
FUNCTION_KINDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": lambda u, v: u @ v,
    "component": lambda u, v: u[:, int(v.argmax())],
    "squared_error": lambda u, v: (u - v).square().sum(1) / 2,
    "cross_entropy": _compute_cross_entropy,
    "sine": lambda u, v: (u + v).sin().sum(1),
}


@dataclass(frozen=True)
class ScalarFunction:
    """An `f` that maps all floating-point tensors of the output to one value per sample.

    >>> ScalarFunction("component", scale=2.0)(torch.tensor([[3.0], [4.0]]))
    tensor([6., 8.])
    """

    kind: str
    scale: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        options.validate_choice("kind", self.kind, FUNCTION_KINDS)

    def vector(self, size: int) -> np.ndarray:
        """Return v: the direction, target or phases. Its argmax is the component or the label."""
        return np.random.default_rng(self.seed).standard_normal(size)

    def __call__(self, output: Any) -> Tensor:
        tensors = [
            tensor for tensor in pytree.flatten_tensors(output) if tensor.is_floating_point()
        ]
        tensors = [tensor.reshape(len(tensor), -1) for tensor in tensors if tensor.ndim]
        if not tensors:
            raise IneqError(
                f"The model output ({type(output).__name__}) has no floating-point tensor with a "
                "batch dimension. Return a tensor of shape [batch_size, ...]."
            )
        u = torch.cat(tensors, 1)
        v = torch.from_numpy(self.vector(u.shape[1])).to(u.device, u.dtype)
        return self.scale * FUNCTION_KINDS[self.kind](u, v)
