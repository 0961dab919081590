"""`OpRule.replacements`: the values of torch's functions, with derivatives that ineq can use."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ineq import torch_private
from ineq.cleanup import CleanupStack
from ineq.compatibility import linear_cross_entropy
from ineq.op_rules.decompositions import compute_root
from ineq.op_rules.normalization import apply_affine
from ineq.pytree import flatten_tensors

_MM_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"


def _upcast_half(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def apply_autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast applies for a fused kernel."""
    device_type = tensor.device.type
    is_cast = torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device_type)) if is_cast else tensor


def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    """The fused GPU kernel has no closed-form per-sample gradient here."""
    shape = tuple(normalized_shape)
    if input.shape[-len(shape) :] != shape or not input.numel() or input.is_complex():
        return torch.rms_norm(input, normalized_shape, weight, eps)
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        input = _upcast_half(input)
    x = _upcast_half(input)
    mean_sq = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    normalized = x * (mean_sq + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (normalized if weight is None else normalized * weight).to(input.dtype)


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Under `torch.func` or forward-mode AD, the fused kernel's third derivative is wrong."""
    if not torch_private.is_differentiating_functionally():
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    dims = tuple(range(-len(normalized_shape), 0))
    variance, mean = torch.var_mean(input, dims, correction=0, keepdim=True)
    return apply_affine((input - mean) * (variance + eps).rsqrt(), weight, bias)


def disable_fused_rnn(recurrence: Callable[..., Any]) -> Callable[..., Any]:
    """One matmul per time step has a closed form, a second derivative and an eval-mode backward."""

    def run(*args: Any, **kwargs: Any) -> Any:
        x = flatten_tensors((args, kwargs))[0]
        is_fused = torch.backends.cudnn.enabled if x.is_cuda else recurrence is torch.lstm
        with CleanupStack() as cleanup:
            cleanup.disable_backend("mkldnn")
            cleanup.disable_backend("cudnn")
            outputs = recurrence(*args, **kwargs)
        return tuple(map(apply_autocast, outputs)) if is_fused else outputs

    return run


def embedding_bag(
    input: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any
) -> Tensor:
    """A lookup and a reduction, since the fused kernel has no second derivative."""
    padding, weights, mode = options["padding_idx"], options["per_sample_weights"], options["mode"]
    is_valid = input.ndim == (2 if offsets is None else 1) and mode in ("sum", "mean", "max")
    is_valid &= weights is None or (mode == "sum" and weights.shape == input.shape)
    if not (is_valid and input.numel()) or input.is_nested:
        return F.embedding_bag(input, weight, offsets, **options)
    is_padding = input == (-1 if padding is None else padding % len(weight))
    if offsets is not None:  # Pad the bags to one length.
        stops = F.pad(offsets[1:], (0, 1 - options["include_last_offset"]), value=len(input))
        starts = offsets[: len(stops), None]
        length = int(F.pad(stops - starts[:, 0], (0, 1), value=1).max())
        indices = starts + torch.arange(length, device=input.device)
        is_outside = indices >= stops[:, None]
        indices = indices.masked_fill(is_outside, 0)
        input, is_padding = input[indices], is_padding[indices] | is_outside
        weights = None if weights is None else weights[indices]
    names = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
    rows = F.embedding(input, weight, **{name: options[name] for name in names})
    rows = rows if weights is None else rows * weights[..., None]
    counts = (~is_padding).sum(1, keepdim=True)
    if mode == "max":
        maxima, _ = rows.masked_fill(is_padding[..., None], -math.inf).max(1)
        return maxima.masked_fill(counts == 0, 0)
    total = rows.masked_fill(is_padding[..., None], 0).sum(1)
    return (total if mode == "sum" else total / counts.clamp_min(1)).to(weight.dtype)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MM_IF_NECESSARY) -> Tensor:
    """Explicit differences give learned centres a closed-form gradient."""
    is_valid = p >= 0 and min(x1.ndim, x2.ndim) > 1 and x1.shape[-1] == x2.shape[-1] > 0
    is_long = is_valid and compute_mode == _MM_IF_NECESSARY and max(x1.size(-2), x2.size(-2)) > 25
    if not is_valid or (p == 2 and (is_long or compute_mode == "use_mm_for_euclid_dist")):
        return torch.cdist(x1, x2, p, compute_mode)
    return torch.linalg.vector_norm(_upcast_half(x1).unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """torch has no second derivative for it."""
    result = F.relu6(_upcast_half(input) + 3) / 6
    return input.copy_(result) if inplace else result.to(input.dtype)


def mask_zero_windows(lp_pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The second derivative of the p-th root is NaN where a window is all zeros."""

    def run(input: Tensor, norm_type: float, *args: Any, **kwargs: Any) -> Tensor:
        if not 1 < norm_type < math.inf:
            return lp_pool(input, norm_type, *args, **kwargs)
        return compute_root(lp_pool(input.pow(norm_type), 1, *args, **kwargs), norm_type)

    return run


def make_linear_cross_entropy(cross_entropy: Callable[..., Tensor]) -> dict[Any, Any]:
    """The chunked kernel returns precomputed gradients, which have no derivative."""
    if not linear_cross_entropy:
        return {}
    changes = {"cross_entropy": cross_entropy, "has_torch_function_variadic": lambda *_: False}
    unchunked = FunctionType(linear_cross_entropy.__code__, vars(F) | changes)

    def run(*args: Any, **kwargs: Any) -> Tensor:
        is_chunked = torch_private.is_chunked_cross_entropy(args, kwargs)
        with torch_private.DisableAutocast() if is_chunked else nullcontext():  # As in that kernel.
            return unchunked(*args, **kwargs | {"options": None})

    return {linear_cross_entropy: run}


def _subtract_max(logits: Tensor, dim: Any) -> Tensor:
    """No probability changes. The gradient of the largest logit then comes out as minus the sum
    of the others, and not as p - 1 with p near 1."""
    if logits.requires_grad and isinstance(dim, int) and logits.ndim and logits.numel():
        return logits - logits.amax(dim, keepdim=True)
    return logits


def stabilize_softmax(name: str) -> dict[Any, Callable[..., Tensor]]:
    """For "softmax", "softmin" or "log_softmax", in each namespace that has it."""

    def run(input: Tensor, dim: Any = None, dtype: Any = None, **options: Any) -> Tensor:
        dim, dtype = options.get("axis", dim), dtype or input.dtype
        if dim is None:  # torch's implicit choice.
            dim = int(input.ndim not in (0, 1, 3))
        logits = _subtract_max((-input if name == "softmin" else input).to(dtype), dim)
        if name == "log_softmax":
            # float32 can hold a confident class's log p, but would compute it as log 1.
            return torch.log_softmax(logits.double(), dim).to(dtype)
        return torch.softmax(logits, dim).to(dtype)

    return {getattr(n, name): run for n in (F, torch, torch.special, Tensor) if hasattr(n, name)}


def cross_entropy(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.cross_entropy(_subtract_max(input, int(input.ndim > 1)), *args, **kwargs)


def gelu(input: Tensor, **options: Any) -> Tensor:
    """In float32 its left tail cancels, which matters in a layer with few other units."""
    is_narrow = input.ndim > 0 and input.shape[-1] <= 16
    return F.gelu(input.double() if is_narrow else input, **options).to(input.dtype)


def binary_cross_entropy_with_logits(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """torch computes the gradient as σ(z) - 1, which cancels. That of `logsigmoid` does not."""
    if input.shape != target.shape or not target.is_floating_point():
        return F.binary_cross_entropy_with_logits(input, target, **options)
    positive = target if options["pos_weight"] is None else options["pos_weight"] * target
    losses = -(positive * F.logsigmoid(input) + (1 - target) * F.logsigmoid(-input))
    losses = losses if options["weight"] is None else options["weight"] * losses
    reduction = torch_private.get_loss_reduction(options)
    return losses if reduction == "none" else getattr(losses, reduction)()
