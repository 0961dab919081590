"""Measure where the samples are in a tensor, behind an operator that has no rule."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ineq.analysis.structure import get_candidate_strides
from ineq.autograd_nodes import Edge, compute_vjp, make_random_cotangents
from ineq.graph import Value
from ineq.layout import flatten_by_sample

# Multiplying by these is exact, so rounding cannot cause a mismatch.
_PROBE_SCALES = [sign * 2.0**power for power in range(-4, 4) for sign in (1, -1)]


@dataclass(frozen=True)
class ScalingProbe:
    """Scales each sample's cotangent, to see which elements of each gradient scale with it."""

    root_strides: Mapping[Value, int]
    values: list[Value]
    batch_size: int
    get_edge: Callable[[Value], Edge]
    device: torch.device

    @cached_property
    def _scales(self) -> list[Tensor]:
        """Any two samples differ in some digit of their index, and so in one of these."""
        base, indices = len(_PROBE_SCALES), torch.arange(self.batch_size)
        digit_count = math.ceil((self.batch_size - 1).bit_length() / math.log2(base))
        digits = (indices // base**power % base for power in range(digit_count))
        return [torch.tensor(_PROBE_SCALES)[digit, None] for digit in digits]

    @cached_property
    def _passes(self) -> list[dict[Value, Tensor]]:
        """The gradients of an unscaled pass, then of one pass for each of `_scales`."""
        batch_size, strides, passes = self.batch_size, self.root_strides, []
        roots, edges = list(map(self.get_edge, strides)), list(map(self.get_edge, self.values))
        cotangents = make_random_cotangents(roots, self.device)
        for scales in torch.ones(batch_size, 1), *self._scales:
            pairs = zip(cotangents, strides.values(), strict=True)
            scaled = [(v.view(-1, batch_size, s) * scales.to(v)).view_as(v) for v, s in pairs]
            gradients = map(Tensor.to_dense, compute_vjp(roots, scaled, edges))
            passes.append(dict(zip(self.values, gradients, strict=True)))
        return passes

    def find_stride(self, value: Value) -> int | None:
        for stride in get_candidate_strides(value, batch_size := self.batch_size):
            first, *rest = (flatten_by_sample(g[value], stride, batch_size) for g in self._passes)
            if all(map(_are_close, rest, (first * scales.to(first) for scales in self._scales))):
                return stride
        return None

    def is_nonzero(self, value: Value, stride: int) -> bool:
        rows = flatten_by_sample(self._passes[0][value], stride, self.batch_size)
        return bool(2 * rows.any(1).sum() >= self.batch_size)

    def is_separate(self, value: Value) -> bool:
        """Whether each element belongs to one sample, in any order. A scale keeps its mantissa."""
        gradients = [gradient[value].abs() for gradient in self._passes]
        is_normal = gradients[0] > 256 * torch.finfo(gradients[0].dtype).tiny
        first, *rest = (torch.frexp(gradient[is_normal]).mantissa[None] for gradient in gradients)
        return not is_normal.any() or all(_are_close(mantissas, first) for mantissas in rest)


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    limits = torch.finfo(expected.dtype)
    tolerance = 16 * (limits.eps * expected.abs().amax(1, keepdim=True) + limits.tiny)
    return not ((actual - expected).abs() > tolerance).any()
