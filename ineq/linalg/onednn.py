"""Repeated products with one matrix, through oneDNN on the processors where that is faster."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ineq import torch_private

# On AMD processors oneDNN runs float32 at twice MKL's rate. On Intel's it is slower.
IS_FASTER = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
_MIN_MULTIPLY_ADDS = 2**21  # It has a fixed cost per call.
_CALLS_BEFORE_PACKING = 16  # Packing a matrix takes as long as it saves in this many products.


def _round_up_to_bucket(row_count: int) -> int:
    """Round up to one of eight sizes per power of two. oneDNN caches a 1 MB kernel per shape."""
    step = 1 << max(3, row_count.bit_length() - 4)
    return -(-row_count // step) * step


class PrepackedLinear:
    """`F.linear(vectors, weight)` for many calls with one `weight`. Not differentiable."""

    def __init__(self, weight: Tensor) -> None:
        # oneDNN is slow on any other memory layout.
        self.weight = self._operand = weight if weight.T.is_contiguous() else weight.contiguous()
        self._call_count, mkldnn = 0, torch.backends.mkldnn
        is_enabled = IS_FASTER and mkldnn.is_available() and mkldnn.enabled
        self._is_supported = is_enabled and weight.is_cpu and weight.dtype == torch.float32

    def __call__(self, vectors: Tensor) -> Tensor:
        if not self._is_supported or vectors.numel() * self.weight.shape[0] < _MIN_MULTIPLY_ADDS:
            return F.linear(vectors, self.weight)
        self._call_count += 1
        if self._call_count == _CALLS_BEFORE_PACKING:
            self._operand = torch_private.prepack_onednn_weight(self.weight)
        rows, row_count = vectors.flatten(0, -2), vectors.shape[:-1].numel()
        padding = _round_up_to_bucket(row_count) - row_count
        padded = F.pad(rows, (0, 0, 0, padding)) if padding else rows
        output = torch_private.onednn_linear(padded, self._operand)
        return output[:row_count].view(*vectors.shape[:-1], -1)
