"""The attention formulas against torch's double backward, and the rejection of wrong ones."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from proofs.chapters import attention
from proofs.chapters.attention import K_dot, P, Q_dot, V_dot, a, c, i, j
from proofs.expressions import NamedExpr, evaluate_expr, expand_names
from tests.oracle import assert_close

*_, FIRST_PASS, SCORE_GRADIENT, SECOND_PASS = attention.CHAPTER.steps


def test_formulas_match_torch_with_a_mask_and_a_fully_masked_row():
    shapes = (3, 1), (2, 1), (2, 2)
    inputs = q, k, v = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    cotangents = [torch.randn_like(tensor) for tensor in inputs]
    output_grad, scale = torch.randn(3, 2).double().requires_grad_(), 0.7
    mask = torch.tensor([[0.3, -0.5], [-torch.inf, -torch.inf], [0.2, 0.0]]).double()
    with sdpa_kernel(SDPBackend.MATH):
        output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    first = torch.autograd.grad(output, inputs, output_grad, create_graph=True)
    second = torch.autograd.grad(first, [*inputs, output_grad], cotangents)

    probabilities = (scale * q @ k.T + mask).softmax(1).nan_to_num(0)
    arrays = attention.Q, attention.K, attention.V, Q_dot, K_dot, V_dot, attention.G, P
    tensors = *inputs, *cotangents, output_grad, probabilities
    point = {array: tensor.tolist() for array, tensor in zip(arrays, tensors, strict=True)}
    point |= {attention.s: scale, i.upper: 3, j.upper: 2, a.upper: 1, c.upper: 2}
    indices = [(i, a), (j, a), (j, c)] * 2 + [(i, c)]
    claims = FIRST_PASS.claims + SECOND_PASS.claims
    for claim, expected, (row, column) in zip(claims, first + second, indices, strict=True):
        actual = [
            float(evaluate_expr(claim.rhs, point | {row: r + 1, column: n + 1}))
            for r, n in product(*map(range, expected.shape))
        ]
        assert_close(actual, expected.detach().flatten(), atol=1e-15)


def drop_entries(expr, label):
    """Set every entry of the named array `label` in `expr` to 0."""
    names = {name: 0 for name in expr.atoms(NamedExpr) if name.name.startswith(f"{label}_")}
    assert names
    return expr.xreplace(names)


@pytest.mark.parametrize(
    ("claim", "mutate"),
    [
        (SCORE_GRADIENT.claims[0], lambda rhs: drop_entries(rhs.value, r"\dot U")),
        (SCORE_GRADIENT.claims[0], lambda rhs: drop_entries(rhs.value, r"\dot P")),
        (SECOND_PASS.claims[0], lambda rhs: drop_entries(rhs, r"\mathrm{d}S")),
        (SECOND_PASS.claims[1], lambda rhs: rhs / attention.s),
        (SECOND_PASS.claims[1], lambda rhs: rhs.xreplace({Q_dot: attention.Q})),
        (SECOND_PASS.claims[2], lambda rhs: expand_names(rhs).xreplace({K_dot: attention.K})),
        (SECOND_PASS.claims[3], lambda rhs: rhs.value.xreplace({V_dot: attention.V})),
    ],
    ids=[
        "no row sum",
        "no P_dot",
        "no dS",
        "no scale",
        "Q for Q_dot",
        "K for K_dot",
        "V for V_dot",
    ],
)
def test_mutated_formula_is_rejected(claim, mutate):
    assert replace(claim, rhs=mutate(claim.rhs)).find_failure() == "the two sides differ"
