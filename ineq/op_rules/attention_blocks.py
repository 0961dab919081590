"""Attention and its first two derivatives as explicit formulas, evaluated in blocks of queries.

With q already scaled, P = softmax(q kᵀ + mask) and the output is P v. `d_out` is the output's
cotangent. A name that ends in `_dot` is a tangent, or the cotangent of a first gradient, and one
that ends in `_bar` is a result of the second backward pass.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ineq import torch_private
from ineq.torch_private import softmax_backward

BLOCK_QUERY_COUNT = 128
# The scores of one block fit in a CPU's cache, or amortize a GPU's kernel launches.
_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**18, 2**25

type Tensors = Sequence[Tensor]
type Results = tuple[Tensors, Tensors]  # With a row for each query, and with one for each key.


def _compute_output(P: Tensor, scale: float, by_query: Tensors, by_key: Tensors) -> Results:
    return [P @ by_key[1]], []


def _compute_vjp(P: Tensor, scale: float, by_query: Tensors, by_key: Tensors) -> Results:
    (q, d_out), (k, v) = by_query, by_key
    dS = softmax_backward(d_out @ v.mT, P, -1, P.dtype)
    return [scale * (dS @ k)], [dS.mT @ (scale * q), P.mT @ d_out]


def _compute_tangents(P: Tensor, scale: float, by_query: Tensors, by_key: Tensors) -> Tensors:
    """The tangents of P and of the output."""
    (q, _, q_dot), (k, v, k_dot, v_dot) = by_query, by_key
    S_dot = (scale * q_dot) @ k.mT + (scale * q) @ k_dot.mT
    P_dot = softmax_backward(S_dot, P, -1, P.dtype)  # The Jacobian of softmax is symmetric.
    return P_dot, P_dot @ v + P @ v_dot


def _compute_jvp(P: Tensor, scale: float, by_query: Tensors, by_key: Tensors) -> Results:
    return [_compute_tangents(P, scale, by_query, by_key)[1]], []


def _compute_double_backward(
    P: Tensor, scale: float, by_query: Tensors, by_key: Tensors
) -> Results:
    (q, d_out, q_dot), (k, v, k_dot, v_dot) = by_query, by_key
    P_dot, out_dot = _compute_tangents(P, scale, by_query, by_key)
    dP = d_out @ v.mT
    A = dP - (P * dP).sum(-1, keepdim=True)
    A_dot = d_out @ v_dot.mT - (d_out * out_dot).sum(-1, keepdim=True)
    dS, S_bar = P * A, torch.addcmul(P_dot * A, P, A_dot)
    q_bar = scale * (S_bar @ k + dS @ k_dot)
    k_bar = S_bar.mT @ (scale * q) + dS.mT @ (scale * q_dot)
    return [out_dot, q_bar], [k_bar, P_dot.mT @ d_out]


_FORMULAS = {
    "output": _compute_output,
    "vjp": _compute_vjp,
    "jvp": _compute_jvp,
    "double_backward": _compute_double_backward,
}


def _evaluate_block(
    formula: str,
    by_query: Tensors,
    by_key: Tensors,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    first_query: int = 0,
) -> Results:
    """In at least float32, as torch's math kernel. A boolean `mask` has a True in each row."""
    dtype = torch.promote_types(by_query[0].dtype, torch.float32)
    by_query, by_key = ([t.to(dtype) for t in tensors] for tensors in (by_query, by_key))
    with torch_private.DisableAutocast():
        S = (scale * by_query[0]) @ by_key[0].mT
        if is_causal:
            diagonal = S[..., first_query:]
            diagonal += S.new_full(diagonal.shape[-2:], -math.inf).triu_(1)
        if mask is None:
            P = S.softmax(-1)
        elif mask.dtype == torch.bool:
            P = S.where(mask, -math.inf).softmax(-1)
        else:
            P = torch_private.safe_softmax(S.add_(mask), -1)
        return _FORMULAS[formula](P, scale, by_query, by_key)


def _iter_blocks(query: Tensor, key_count: int) -> Iterator[tuple[slice, ...]]:
    """Slices of each dimension of `query` except the last."""
    element_count = _CPU_BLOCK_ELEMENTS if query.is_cpu else _GPU_BLOCK_ELEMENTS
    steps = [BLOCK_QUERY_COUNT]
    for size in reversed(query.shape[:-2]):
        steps.insert(0, min(size, max(1, element_count // (key_count * math.prod(steps)))))
    pairs = zip(query.shape, steps, strict=False)
    return product(*([slice(i, i + step) for i in range(0, size, step)] for size, step in pairs))


def _evaluate_blocks(
    formula: str,
    by_query: Tensors,
    by_key: Tensors,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> list[Tensor]:
    query, key, totals = by_query[0], by_key[0], list[Tensor]()
    mask = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
    for rows in _iter_blocks(query, key.shape[-2]):
        columns = *rows[:-1], slice(rows[-1].stop if is_causal else None)
        operands = [t[rows] for t in by_query], [t[columns] for t in by_key]
        block_mask = None if mask is None else mask[rows]
        results = _evaluate_block(formula, *operands, block_mask, is_causal, scale, rows[-1].start)
        parts = [(t, query, rows) for t in results[0]] + [(t, key, columns) for t in results[1]]
        totals = totals or [t.new_zeros(*like.shape[:-1], t.shape[-1]) for t, like, _ in parts]
        for total, (part, _, index) in zip(totals, parts, strict=True):
            total[index].add_(part)
    return [total.to(query.dtype) for total in totals]


def evaluate_unblocked(formula: str, by_query: Tensors, *arguments: Any) -> list[Tensor]:
    """`evaluate_blockwise` in quadratic memory, which autograd and `vmap` can transform."""
    results = _evaluate_block(formula, by_query, *arguments)
    return [t.to(by_query[0].dtype).contiguous() for t in (*results[0], *results[1])]


# As an operator, the loop is one node in the graph of a compiled step.
torch.library.define(
    "ineq::evaluate_attention",
    "(str formula, Tensor[] by_query, Tensor[] by_key, Tensor? mask, bool is_causal, float scale) "
    "-> Tensor[]",
)
torch.library.impl("ineq::evaluate_attention", "default", _evaluate_blocks)
torch.library.register_fake("ineq::evaluate_attention", evaluate_unblocked)
evaluate_blockwise = torch.ops.ineq.evaluate_attention.default
