"""The two variants of batch normalisation in Santurkar et al., arXiv 1805.11604."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor, nn

from ineq.errors import IneqError


class NoisyBatchNorm1d(nn.BatchNorm1d):
    """`nn.BatchNorm1d` followed by noise whose distribution changes at every training step.

    Each call draws `μ ~ U(-0.5, 0.5)` and `s ~ U(1, 1.25)`. Each element is scaled by its own
    sample of `N(s, 0.1²)` and shifted by one of `U(μ - 0.1, μ + 0.1)`. Eval mode adds no noise.
    """

    def forward(self, input: Tensor) -> Tensor:
        z = super().forward(input)
        if not self.training:
            return z
        u, v = torch.rand(2, dtype=z.dtype, device="cpu").tolist()
        mu, s = u - 0.5, 1 + v / 4
        scale = z.new_empty(z.shape).normal_(s, 0.1)
        shift = z.new_empty(z.shape).uniform_().mul_(0.2).add_(mu - 0.1)
        return torch.addcmul(shift, z, scale)


class LpBatchNorm1d(nn.Module):
    """`γ (y - mean y) / (‖y‖ + eps) + β`, with `‖y‖ = (mean |y|^p)^(1/p)`, or `max |y|` for p = ∞.

    The norm is computed before centring, so `p=2` differs from `nn.BatchNorm1d`. Eval mode uses
    running averages of the mean and the norm.

    >>> layer = LpBatchNorm1d(1, p=math.inf, eps=0)
    >>> layer(torch.tensor([[0.0], [2.0], [4.0]])).flatten().tolist()
    [-0.5, 0.0, 0.5]
    """

    running_mean: Tensor
    running_norm: Tensor

    def __init__(
        self,
        num_features: int,
        p: float = 2,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
    ) -> None:
        super().__init__()
        if p not in (1, 2, math.inf):
            raise IneqError(f"p is {p!r}, which is not supported. Pass 1, 2 or math.inf.")
        if not (isinstance(num_features, int | Integral) and num_features > 0):
            raise IneqError(f"num_features is {num_features!r}. Pass a positive integer.")
        if not (isinstance(eps, float | Real) and 0 <= eps < math.inf):
            raise IneqError(f"eps is {eps!r}. Pass a finite, non-negative number.")
        if not (isinstance(momentum, float | Real) and 0 <= momentum <= 1):
            raise IneqError(f"momentum is {momentum!r}. Pass a number in [0, 1].")
        self.num_features, self.p, self.eps, self.momentum = num_features, p, eps, momentum
        self.weight = nn.Parameter(torch.ones(num_features)) if affine else None
        self.bias = nn.Parameter(torch.zeros(num_features)) if affine else None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_norm", torch.ones(num_features))

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (2, 3) or input.shape[1] != self.num_features:
            raise IneqError(
                f"LpBatchNorm1d has num_features={self.num_features}, but input has shape "
                f"{list(input.shape)}. Pass [N, num_features] or [N, num_features, length]."
            )
        # Use at least float32, because a sum over the batch can overflow half precision.
        y = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, -1)
        mean, norm = self._compute_statistics(y.flatten(0, -2))
        z = (y - mean) / (norm + self.eps)
        if self.weight is not None and self.bias is not None:
            z = torch.addcmul(self.bias, z, self.weight)
        return z.movedim(-1, 1).to(input.dtype)

    def _compute_statistics(self, y: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return self.running_mean, self.running_norm
        if len(y) < 2:
            raise IneqError(
                f"LpBatchNorm1d needs at least 2 values per channel for training, but input has "
                f"{len(y)}. Use a larger batch, or eval mode."
            )
        mean = y.mean(0)
        if self.p == 2:  # Unlike `sqrt`, `vector_norm` has a finite gradient at zero.
            norm = torch.linalg.vector_norm(y, dim=0) / math.sqrt(len(y))
        else:
            norm = y.abs().mean(0) if self.p == 1 else y.abs().amax(0)
        for running, value in (self.running_mean, mean), (self.running_norm, norm):
            running.lerp_(value.detach().to(running.dtype), self.momentum)
        return mean, norm

    def extra_repr(self) -> str:
        return f"{self.num_features}, p={self.p}, eps={self.eps}, affine={self.weight is not None}"
