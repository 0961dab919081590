"""Gradient centralisation on weights of any shape, scale and offset."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ineq.optim import SGD_GC, centralize, check
from tests.optim_reference import compute_weight_sums, project, take_steps

shapes = st.lists(st.integers(1, 4), min_size=2, max_size=5).filter(lambda s: np.prod(s[1:]) > 1)


@st.composite
def arrays(draw, exponents=(-20, 20)):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    offset = draw(st.sampled_from([0, 1, -100]))
    return (rng.standard_normal(draw(shapes)) + offset) * 10.0 ** draw(st.integers(*exponents))


def make_weight_with_gradient(gradient):
    weight = nn.Parameter(torch.zeros(gradient.shape, dtype=torch.float64))
    weight.grad = torch.tensor(gradient)
    return weight


def center_with_optimizer(gradient):
    weight = make_weight_with_gradient(gradient)
    SGD_GC([weight], lr=1).step()
    return -weight.detach().numpy()


@given(arrays())
def test_optimizer_applies_idempotent_projector(gradient):
    centered = center_with_optimizer(gradient)
    tolerances = {"rtol": 0, "atol": 1e-13 * np.abs(gradient).max()}
    np.testing.assert_allclose(centered, project(gradient), **tolerances)
    np.testing.assert_allclose(center_with_optimizer(centered), centered, **tolerances)


@given(arrays())
def test_check_holds_and_lhs_equals_variance(gradient):
    report = check(nn.ParameterDict({"w": make_weight_with_gradient(gradient)}))
    rows = gradient.reshape(len(gradient), -1)
    grad_sq = (rows**2).sum(1)
    assert report.holds
    np.testing.assert_allclose(report.rhs["w"], grad_sq, rtol=1e-12)
    assert (abs(report.lhs["w"].numpy() - rows.shape[1] * rows.var(1)) <= 1e-12 * grad_sq).all()


@given(st.integers(2, 8), st.integers(0, 2**32 - 1))
def test_centring_does_not_increase_hessian_spectral_norm(fan_in, seed):
    matrix = np.random.default_rng(seed).standard_normal((fan_in, fan_in))
    hessian = matrix + matrix.T
    projected = center_with_optimizer(hessian).T  # Centring rows gives HP, which is (PH)ᵀ.
    assert np.linalg.norm(projected, 2) <= np.linalg.norm(hessian, 2) * (1 + 1e-12)


def assert_sums_conserved(initial_weight, make_optimizer):
    weights = take_steps(make_optimizer([nn.Parameter(torch.tensor(initial_weight))]), range(5))
    expected = initial_weight.reshape(len(initial_weight), -1).sum(1)
    np.testing.assert_allclose(compute_weight_sums(weights), expected, rtol=0, atol=1e-9)


@given(arrays((-2, 0)), st.floats(0, 0.99), st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_sgd_conserves_weight_sum_of_each_unit(
    initial_weight, momentum, dampening, decay, maximize
):
    assert_sums_conserved(
        initial_weight,
        lambda weights: SGD_GC(weights, 0.1, momentum, dampening, decay, maximize=maximize),
    )


@given(arrays((-2, 0)), st.sampled_from(["Adam", "AdamW", "Adagrad", "RMSprop"]), st.floats(0, 1))
def test_centred_update_conserves_weight_sums_under_any_optimizer(initial_weight, name, decay):
    optimizer_class = getattr(torch.optim, name)
    assert_sums_conserved(
        initial_weight,
        lambda weights: centralize(
            optimizer_class(weights, lr=0.1, weight_decay=decay), on="update"
        ),
    )
