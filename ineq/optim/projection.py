"""The projection P, and the selection of the tensors that it applies to."""

import torch
from torch import Tensor

from ineq.errors import IneqError

# A float32 block of this size is still in the CPU cache for the subtraction that follows the sum.
_BLOCK_ELEMENTS = 2**18
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def is_centerable(tensor: Tensor, conv_only: bool) -> bool:
    """Check `ndim` and the fan-in. At fan-in 1, P = 0, so the weight would never be updated."""
    return tensor.ndim >= (4 if conv_only else 2) and tensor.numel() > tensor.shape[0]


def make_empty_selection_error(owner: str, conv_only: bool) -> IneqError:
    if conv_only:
        return IneqError(
            f"No parameter of {owner} is selected: conv_only=True and the _GCC presets centre only "
            "convolution weights, with ndim >= 4 and fan-in above 1. For linear layers or "
            "Conv1d, use conv_only=False or a _GC preset."
        )
    return IneqError(
        f"No parameter of {owner} is selected: only weights with ndim >= 2 and fan-in above 1 "
        "are centred. Include such a weight, or do not use centralisation."
    )


def make_sparse_gradient_error(name: str, hint: str) -> IneqError:
    return IneqError(
        f"The gradient of {name} is sparse, but centralisation requires a dense gradient. "
        f"Construct its layer with sparse=False, or {hint}."
    )


def sum_over_fan_in(tensor: Tensor) -> Tensor:
    """Sum over all dimensions except the first, with `keepdim=True`."""
    dims = 1 if tensor.ndim == 2 else tuple(range(1, tensor.ndim))
    if tensor.dtype in _HALF_DTYPES:  # The sum can overflow float16 even if the mean does not.
        return tensor.sum(dims, True, dtype=torch.float32)
    return tensor.sum(dims, True)


def center_(tensor: Tensor, target_sums: Tensor | None = None) -> None:
    """Shift each `tensor[i]` in place to sum to `target_sums[i]`. The default of 0 applies P."""
    numel = tensor.numel()
    inverse_fan_in = tensor.shape[0] / numel
    if target_sums is not None:
        tensor.sub_(sum_over_fan_in(tensor).sub_(target_sums), alpha=inverse_fan_in)
    elif numel > _BLOCK_ELEMENTS and tensor.is_cpu:
        for block in tensor.chunk(max(1, numel // (_BLOCK_ELEMENTS * torch.get_num_threads()))):
            block.sub_(sum_over_fan_in(block), alpha=inverse_fan_in)
    else:
        tensor.sub_(sum_over_fan_in(tensor), alpha=inverse_fan_in)
