"""A model with a known Hessian."""

import torch

from tests.model_cases import Net


def make_quadratic(eigenvalues, theta=0.0, dtype=torch.float64):
    """Return `(model, H)` such that `model(H)` is θᵀHθ/2. H has random eigenvectors."""
    spectrum = torch.as_tensor(eigenvalues, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(len(spectrum), len(spectrum), dtype=torch.float64)).Q
    initial_theta = torch.full(spectrum.shape, theta, dtype=dtype)
    model = Net(lambda m, x: m.theta @ x @ m.theta / 2, theta=initial_theta)
    return model, (basis * spectrum @ basis.T).to(dtype)
