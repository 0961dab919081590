"""The minibatch identity against every minibatch of a small data set."""

from itertools import combinations, product

import pytest
import torch
import torch.nn.functional as F
from sympy import Rational

import ineq
from proofs.chapters import minibatch
from proofs.expressions import evaluate_expr

SAMPLE_COUNT = 5
parametrize_batch_size = pytest.mark.parametrize("batch_size", range(1, SAMPLE_COUNT + 1))


@parametrize_batch_size
def test_inclusion_probabilities_match_enumerated_frequencies(batch_size):
    batches = list(combinations(range(SAMPLE_COUNT), batch_size))
    probability = minibatch.make_pair_probability(minibatch.a, minibatch.c)
    for a, c in product(range(SAMPLE_COUNT), repeat=2):
        point = {minibatch.N: SAMPLE_COUNT, minibatch.B: batch_size, minibatch.a: a, minibatch.c: c}
        count = sum(a in batch and c in batch for batch in batches)
        assert evaluate_expr(probability, point) == Rational(count, len(batches))


@parametrize_batch_size
def test_mean_batch_penalty_is_convex_combination_of_full_batch_and_per_sample(batch_size):
    torch.manual_seed(0)
    model = ineq.MLP([3, 4, 3], activation="tanh").double()
    x, y = torch.randn(SAMPLE_COUNT, 3, dtype=torch.float64), torch.randint(3, (SAMPLE_COUNT,))

    def compute_losses(u, y):
        return F.cross_entropy(u, y, reduction="none")

    def compute_penalty(kind, indices):
        return ineq.penalty(model, x[indices], y[indices], f=compute_losses, kind=kind).item()

    def compute_expected_penalty(indices):
        gradients = torch.autograd.grad(
            compute_losses(model(x[indices]), y[indices]).mean(), model.parameters()
        )
        return sum(gradient.square().sum() for gradient in gradients).item()

    batches = [list(indices) for indices in combinations(range(SAMPLE_COUNT), batch_size)]
    penalties = [compute_penalty("batch", indices) for indices in batches]
    assert penalties == pytest.approx(list(map(compute_expected_penalty, batches)), rel=1e-10)

    rho = float(evaluate_expr(minibatch.RHO, {minibatch.N: SAMPLE_COUNT, minibatch.B: batch_size}))
    full_batch, per_sample = (compute_penalty(kind, slice(None)) for kind in ("batch", "parameter"))
    assert per_sample > 2 * full_batch  # If the two were equal, the identity would hold for any ρ.
    expected = (1 - rho) * full_batch + rho * per_sample
    assert sum(penalties) / len(batches) == pytest.approx(expected, rel=1e-10)
