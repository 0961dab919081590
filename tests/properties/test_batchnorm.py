"""The BatchNorm bound on any batch, and the landscape measures on any quadratic."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ineq.batchnorm import LpBatchNorm1d, check
from ineq.landscape import along_gradient, hessian_extremes
from tests.quadratic_model import make_quadratic

seeds = st.integers(0, 2**32 - 1)
scales = st.integers(-6, 6).map(lambda exponent: 10.0**exponent)
shapes = st.tuples(st.integers(2, 9), st.integers(1, 4), st.integers(1, 3))
spectra = st.lists(st.integers(-50, 50), min_size=1, max_size=30)


@given(seeds, shapes, scales, scales, st.sampled_from([1e-40, 1e-5, 1.0]), st.booleans())
def test_bound_holds_with_slack_from_eps(seed, shape, y_scale, g_scale, eps, is_float64):
    torch.manual_seed(seed)
    dtype = torch.float64 if is_float64 else torch.float32
    y, g = ((torch.randn(shape, dtype=dtype) + 2) * scale for scale in (y_scale, g_scale))
    layer = nn.BatchNorm1d(shape[1], eps, dtype=dtype)
    gamma = nn.init.normal_(layer.weight).detach().double().numpy()
    report = check(layer, y, g, f=lambda z, g: (z * g).sum())
    y, g = (t.double().transpose(0, 1).flatten(1).numpy() for t in (y, g))
    sigma_sq = y.var(1) + eps
    inner_sq = (g * (y - y.mean(1, keepdims=True))).sum(1) ** 2 / sigma_sq
    slack = gamma**2 / sigma_sq * (eps / sigma_sq) * inner_sq / y.shape[1]
    unprojected_sq = gamma**2 / sigma_sq * (g**2).sum(1)
    assert report.holds
    assert (abs((report.rhs[""] - report.lhs[""]).numpy() - slack) <= 1e-8 * unprojected_sq).all()
    np.testing.assert_allclose(report.unprojected_sq[""], unprojected_sq, rtol=1e-8)


@given(seeds, shapes, scales, st.sampled_from([1, 2, math.inf]))
def test_lp_normalisation_is_centred_and_scale_invariant(seed, shape, scale, p):
    torch.manual_seed(seed)
    layer, y = LpBatchNorm1d(shape[1], p, eps=0).double(), torch.randn(shape).double() + 1
    z = layer(y)
    torch.testing.assert_close(layer(scale * y), z, rtol=0, atol=1e-12)
    assert z.mean((0, 2)).abs().max() < 1e-12


@given(seeds, spectra, scales)
def test_hessian_extremes_and_kind_match_quadratic_spectrum(seed, spectrum, scale):
    torch.manual_seed(seed)
    extremes = hessian_extremes(*make_quadratic([scale * value for value in spectrum]), f=torch.sum)
    min_value, max_value = min(spectrum), max(spectrum)
    expected = pytest.approx(
        [scale * min_value, scale * max_value], abs=1e-4 * scale * max(max_value, -min_value)
    )
    assert [extremes.smallest, extremes.largest] == expected
    kinds = {(1, 1): "minimum", (-1, -1): "maximum", (-1, 1): "saddle"}
    assert extremes.kind == kinds.get((np.sign(min_value), np.sign(max_value)), "undecided")


@given(seeds, spectra.filter(any), st.floats(1e-4, 1))
def test_effective_beta_of_quadratic_equals_curvature_along_gradient(seed, spectrum, lr):
    torch.manual_seed(seed)
    model, hessian = make_quadratic(spectrum, theta=1.0)
    g = hessian.sum(1)
    beta = along_gradient(model, hessian, f=torch.sum, lr=lr).effective_beta
    assert beta == pytest.approx(((hessian @ g).norm() / g.norm()).item(), rel=1e-5)
