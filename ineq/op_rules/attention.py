"""Replacements for torch's attention, whose fused kernels have no second derivative."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ineq import torch_private
from ineq.autograd_nodes import (
    ATTENTION_NODES,
    Node,
    get_node_type,
    is_gradient_needed,
    run_backward,
)
from ineq.cleanup import CleanupStack
from ineq.op_rules.attention_blocks import evaluate_blockwise, evaluate_unblocked
from ineq.op_rules.replacements import apply_autocast

# With fewer queries or keys, storing the scores is faster than recomputing them.
MIN_TOKEN_COUNT = 512

type Attend = Callable[..., Tensor]  # With the signature of `F.scaled_dot_product_attention`.


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    is_first_order: bool = False,
    **options: Any,
) -> Tensor:
    """Attention with derivatives of every order. For long sequences, two take linear memory.

    If `is_first_order`, no second derivative is expected, so a fused kernel pays at any length.
    """
    if query.is_nested or not (query.numel() and key.numel() and value.numel()):
        sdpa = F.scaled_dot_product_attention
        return sdpa(query, key, value, attn_mask, dropout_p, is_causal, **options)
    query, key, value = map(apply_autocast, (query, key, value))
    mask = attn_mask
    if mask is not None and mask.is_floating_point():
        mask = apply_autocast(mask)
    with torch_private.DisableAutocast():
        if mask is not None and is_causal:  # The kernels take only one of the two.
            mask = _make_additive(mask, query.dtype)
            future = mask.new_full((query.shape[-2], key.shape[-2]), -math.inf).triu_(1)
            mask, is_causal = mask + future, False
        if not dropout_p and _supports_blocks(query, key, value, mask):
            is_long = min(query.shape[-2], key.shape[-2]) >= MIN_TOKEN_COUNT
            if is_long or (is_first_order and not _is_additive(mask)):
                return _attend_in_linear_memory(query, key, value, mask, is_causal, **options)
        mask = None if mask is None else _make_additive(mask, query.dtype)
        kernel = torch_private.math_attention
        return kernel(query, key, value, mask, dropout_p, is_causal, **options)[0]


def make_replacements(is_first_order: bool = False) -> dict[Any, Callable[..., Any]]:
    attend = partial(compute_attention, is_first_order=is_first_order)
    multi_head = partial(_compute_multi_head_attention, attend, _build_multi_head_attention(attend))
    return {F.scaled_dot_product_attention: attend, F.multi_head_attention_forward: multi_head}


def disable_fused_backward(cleanup: CleanupStack, nodes: Iterable[Node]) -> None:
    """Make backward passes deterministic until `cleanup` exits. CUDA's kernels use atomic sums."""
    attention_nodes = (node for node in nodes if get_node_type(node) in ATTENTION_NODES)
    cleanup.patch((node, "is_deterministic", True) for node in attention_nodes)


def _build_multi_head_attention(attend: Attend) -> Callable[..., Any]:
    """torch's own code with `attend` inside. `sdpa_kernel` would affect other threads."""
    original = F.multi_head_attention_forward
    changes = {"scaled_dot_product_attention": attend, "has_torch_function": lambda _: False}
    return FunctionType(original.__code__, vars(F) | changes, argdefs=original.__defaults__)


def _compute_multi_head_attention(
    attend: Attend, original: Callable[..., Any], *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """With `need_weights`, torch computes the output from the weights. Here they are a separate
    branch of the graph, which is freed if the caller discards them.
    """
    query, key, has_dropout = args[0], args[1], args[10] > 0 and options["training"]
    if has_dropout or not options["need_weights"] or min(len(query), len(key)) < MIN_TOKEN_COUNT:
        return original(*args, **options)
    weights: list[Tensor] = []

    def attend_with_weights(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> Any:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights.append((scores if mask is None else scores.add_(mask)).softmax(-1))
        return attend(q, k, v, mask)

    # With `need_weights`, torch applies the mask and ignores the hint, or raises if there is none.
    is_causal = options["is_causal"] and options["attn_mask"] is None
    changes = {"need_weights": False, "is_causal": is_causal}
    output, _ = _build_multi_head_attention(attend_with_weights)(*args, **options | changes)
    result = weights[0].mean(1) if options["average_attn_weights"] else weights[0]
    return output, result if query.ndim == 3 else result.squeeze(0)


def _make_additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)


def _is_additive(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype != torch.bool


def _supports_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Invalid arguments go to the math kernel, which reports them."""
    if min(query.ndim, key.ndim, value.ndim) < 2 or not query.dtype == key.dtype == value.dtype:
        return False
    is_valid = key.shape[-2] == value.shape[-2] and query.is_floating_point()
    is_learned = mask is not None and mask.requires_grad
    return is_valid and not (is_learned or torch_private.is_differentiating_functionally())


def _attend_in_linear_memory(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = [query, key, value]
    for index, tensor in enumerate(operands if enable_gqa else ()):
        if (group_size := query.shape[-3] // tensor.shape[-3]) > 1:
            operands[index] = tensor.repeat_interleave(group_size, -3)
    shape = np.broadcast_shapes(*(t.shape[:-2] for t in operands))
    operands = [t if t.shape[:-2] == shape else t.expand(*shape, -1, -1) for t in operands]
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    if mask is None or mask.dtype != torch.bool:
        return IneqAttention.apply(*operands, mask, is_causal, scale)
    is_empty = ~mask.any(-1, keepdim=True)  # The fused kernels disagree on a fully masked row.
    return IneqAttention.apply(*operands, mask | is_empty, False, scale).masked_fill(is_empty, 0)


def _is_transformed(*cotangents: Tensor) -> bool:
    """Whether the backward pass runs under `vmap` or forward-mode AD."""
    is_batched = any(map(torch_private.is_legacy_batched, cotangents))
    return is_batched or torch_private.is_differentiating_functionally()


class IneqAttention(torch.autograd.Function):
    """A fused kernel runs in a private graph, so nothing depends on what that kernel saves."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any) -> Tensor:
        ctx.options = is_causal, scale = options
        ctx.is_deterministic = False
        # A fused backward recomputes the probabilities from a rounded logsumexp, so each is 1 in a
        # row that a mask fills with -1e9. A causal kernel returns NaN unless the scale is positive.
        is_exact = not _is_additive(mask) and scale > 0
        with torch.enable_grad():
            leaves: Any = [t.detach().requires_grad_() for t in (q, k, v)]
            keywords: Any = {"attn_mask": mask, "is_causal": is_causal, "scale": scale}
            if is_exact and torch_private.has_fused_attention(*leaves, **keywords):
                output = F.scaled_dot_product_attention(*leaves, **keywords)
                ctx.save_for_backward(q, k, v, mask, output, *leaves)
                return output.detach().clone()  # The caller may modify it in place.
        ctx.save_for_backward(q, k, v, mask)
        return evaluate_blockwise("output", [q], [k, v], mask, *options)[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, *fused = ctx.saved_tensors
        if _is_transformed(d_out):
            gradients = evaluate_unblocked("vjp", [q, d_out], [k, v], mask, *ctx.options)
        else:
            fused = [] if ctx.is_deterministic else fused
            gradients = IneqAttentionVjp.apply(q, k, v, d_out, mask, fused, *ctx.options)
        return *gradients, None, None, None


class IneqAttentionVjp(torch.autograd.Function):
    """`fused` is the output and the leaves of the private graph, or empty."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        d_out: Tensor,
        mask: Any,
        fused: Any,
        *options: Any,
    ) -> Any:
        ctx.options = options
        ctx.save_for_backward(q, k, v, d_out, mask)
        if fused:
            return run_backward(fused[:1], [d_out], fused[1:], create_graph=False)
        return tuple(evaluate_blockwise("vjp", [q, d_out], [k, v], mask, *options))

    @staticmethod
    def backward(ctx: Any, q_dot: Tensor, k_dot: Tensor, v_dot: Tensor) -> Any:
        q, k, v, d_out, mask = ctx.saved_tensors
        needs_graph = torch.is_grad_enabled() or _is_transformed(q_dot, k_dot, v_dot)
        evaluate = evaluate_unblocked if needs_graph else evaluate_blockwise
        arguments = [q, d_out, q_dot], [k, v, k_dot, v_dot], mask, *ctx.options
        if any(is_gradient_needed(ctx, slot) for slot in range(3)):
            out_dot, *gradients = evaluate("double_backward", *arguments)
        else:  # A Jacobian-vector product.
            out_dot, gradients = evaluate("jvp", *arguments)[0], [None] * 3
        return *gradients, out_dot, None, None, None, None
