"""Time `ineq.batchnorm.check` and `ineq.landscape` against manual implementations."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn

import ineq
from benchmarks.timing import BenchmarkResult, time_interleaved
from ineq.landscape.line import MULTIPLES

LR = 0.1
TOLERANCE = 1e-4
Problem = tuple[nn.Module, Tensor, Tensor]


def _make_mlp_problem(widths: list[int], sample_count: int) -> Problem:
    model = ineq.MLP(widths, norm="batch")
    return model, torch.randn(sample_count, widths[0]), torch.randint(widths[-1], (sample_count,))


def _make_conv_problem() -> Problem:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((3, 32, 32, 32, 32)):
        layers += (
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        )
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,))


def check_with_hooks(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    """Return both sides per layer, in float64: float32 rounding exceeds their difference."""
    model, calls = copy.deepcopy(model).double().train(), []
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.register_forward_hook(lambda m, inputs, z: calls.append((m, inputs[0], z)))
    loss = F.cross_entropy(model(x.double()), y)
    gradients = torch.autograd.grad(loss, [t for _, *tensors in calls for t in tensors])
    totals = []
    with torch.no_grad():
        for (layer, h, _), d, g in zip(calls, gradients[::2], gradients[1::2], strict=True):
            dims, m = [0, *range(2, h.ndim)], h.numel() // h.shape[1]
            centred = h - h.mean(dims, keepdim=True)
            sigma_sq = centred.square().mean(dims) + layer.eps
            removed = (g.sum(dims) ** 2 + (g * centred).sum(dims) ** 2 / sigma_sq) / m
            rhs = layer.weight**2 / sigma_sq * (g.square().sum(dims) - removed)
            totals += d.square().sum(dims).sum().item(), rhs.sum().item()
    return totals


def _run_backward(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    model.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


def _flatten_gradients(module: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in module.parameters()])


def _copy_and_step(model: nn.Module, step_size: float, layer_count: int | None = None) -> nn.Module:
    updated_model = copy.deepcopy(model)
    for p, original in zip(
        updated_model[:layer_count].parameters(), model.parameters(), strict=False
    ):
        p.data.add_(original.grad, alpha=-step_size)
    return updated_model


def probe_line_with_copies(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    model = copy.deepcopy(model)
    _run_backward(model, x, y)
    g, losses, changes = _flatten_gradients(model), [], []
    for multiple in MULTIPLES:
        updated_model = _copy_and_step(model, multiple * LR)
        losses.append(_run_backward(updated_model, x, y).item())
        changes.append((_flatten_gradients(updated_model) - g).norm().item())
    return losses + changes


def measure_shift_with_copies(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    model = copy.deepcopy(model)
    _run_backward(model, x, y)
    distances, cosines = [0.0], [1.0]
    for i in [i for i, layer in enumerate(model) if list(layer.parameters())][1:]:
        updated_model = _copy_and_step(model, LR, i)
        _run_backward(updated_model, x, y)
        old, new = _flatten_gradients(model[i]), _flatten_gradients(updated_model[i])
        distances.append((new - old).norm().item())
        cosines.append(F.cosine_similarity(old, new, 0).item())
    return distances + cosines


def compute_extremes_with_eigsh(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    model = copy.deepcopy(model)
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(F.cross_entropy(model(x), y), parameters, create_graph=True)
    g = torch.cat([part.flatten() for part in gradients])

    def compute_hvp(v: np.ndarray) -> np.ndarray:
        parts = torch.autograd.grad(g, parameters, torch.from_numpy(v), retain_graph=True)
        return torch.cat([part.flatten() for part in parts]).numpy()

    hessian = LinearOperator((len(g), len(g)), compute_hvp, dtype=np.float32)
    initial_vector = np.random.default_rng(0).standard_normal(len(g), np.float32)
    eigenvalues = eigsh(
        hessian, 2, which="BE", v0=initial_vector, tol=TOLERANCE, return_eigenvectors=False
    )
    return sorted(eigenvalues.tolist())


def _run_batchnorm_check(*problem: object) -> list[float]:
    report = ineq.batchnorm.check(*problem, f=F.cross_entropy)
    return [side[name].sum().item() for name in report.lhs for side in (report.lhs, report.rhs)]


def _run_along_gradient(*problem: object) -> list[float]:
    line = ineq.landscape.along_gradient(*problem, f=F.cross_entropy, lr=LR)
    return [*line.losses, *line.gradient_changes]


def _run_covariate_shift(*problem: object) -> list[float]:
    shift = ineq.landscape.covariate_shift(*problem, f=F.cross_entropy, lr=LR)
    return [*shift.distance.values(), *shift.cosine.values()]


def _run_hessian_extremes(*problem: object) -> list[float]:
    extremes = ineq.landscape.hessian_extremes(*problem, f=F.cross_entropy, tolerance=TOLERANCE)
    return [extremes.smallest, extremes.largest]


COMPARISONS: dict[str, tuple[Callable, Callable, str]] = {
    "batchnorm.check": (_run_batchnorm_check, check_with_hooks, "hooks on a float64 copy"),
    "along_gradient": (_run_along_gradient, probe_line_with_copies, "a deepcopy for each step"),
    "covariate_shift": (
        _run_covariate_shift,
        measure_shift_with_copies,
        "a deepcopy for each layer",
    ),
    "hessian_extremes": (
        _run_hessian_extremes,
        compute_extremes_with_eigsh,
        "SciPy's eigsh on Hessian-vector products",
    ),
}


def _compare_function(function_name: str, name: str, problem: Problem) -> BenchmarkResult:
    run_ineq, run_baseline, baseline_name = COMPARISONS[function_name]
    # Timings are comparable only if both implementations return the same values.
    np.testing.assert_allclose(run_ineq(*problem), run_baseline(*problem), rtol=1e-2)
    seconds = time_interleaved(partial(run_ineq, *problem), partial(run_baseline, *problem))
    return BenchmarkResult(f"{function_name}: {name}", baseline_name, *seconds)


def iter_results() -> Iterator[BenchmarkResult]:
    torch.manual_seed(0)
    problems = {
        "BN MLP 64-64-64-64-10, 64 samples": _make_mlp_problem([64, 64, 64, 64, 10], 64),
        "BN MLP 784-512-512-10, 256 samples": _make_mlp_problem([784, 512, 512, 10], 256),
    }
    for function_name in COMPARISONS:
        for name, problem in problems.items():
            yield _compare_function(function_name, name, problem)
    yield _compare_function(
        "batchnorm.check", "4 convolutions of 32 channels, 64 images", _make_conv_problem()
    )
