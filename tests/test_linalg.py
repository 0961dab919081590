"""The solvers of `ineq.linalg`, on inputs with a known spectrum or resistance."""

from math import inf

import pytest
import torch

import ineq
from ineq.linalg import dense, lanczos, network, onednn, spectral
from ineq.linalg.lockstep import gather_solvers, run_solver
from ineq.linalg.operators import (
    BatchedMatrixOperator,
    ComposedOperator,
    DiagonalOperator,
    MatrixOperator,
)
from ineq.options import SolverOptions
from tests import solver_overrides
from tests.oracle import assert_close

SPECTRA = {
    "spread": lambda k: torch.linspace(0, 1, k),
    "flat": lambda k: torch.ones(k),
    "flat with an outlier": lambda k: torch.cat([torch.full((k - 1,), 1 - 1e-4), torch.ones(1)]),
    "double top": lambda k: torch.cat([torch.linspace(0, 0.9, k - 2), torch.ones(2)]),
    "clustered top": lambda k: torch.linspace(0, 1.57, k).cos(),
    "rank one": lambda k: torch.eye(k)[0],
    "zero": lambda k: torch.zeros(k),
}
CPU = torch.device("cpu")
ACCURACY = {torch.float32: 1e-5, torch.float64: 1e-9}


def make_orthogonal(*shape):
    return torch.linalg.qr(torch.randn(*shape, shape[-1], dtype=torch.float64)).Q


def estimate_top(diagonals, *arguments, **options):
    start = lanczos.make_start_vector(diagonals.shape[-1], diagonals.dtype, CPU)
    operator, start = DiagonalOperator(diagonals), start.expand_as(diagonals)
    return run_solver(lanczos.estimate_top_eigenvalues(operator, start, *arguments, **options))


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("dtype", ACCURACY)
@pytest.mark.parametrize("batch_size", [1, 150])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_lanczos_norm_matches_the_spectrum(name, dtype, batch_size, scale):
    values = scale * SPECTRA[name](90).double()
    diagonals = values[torch.rand(batch_size, 1, 90).argsort()].to(dtype)
    rotation = MatrixOperator(make_orthogonal(90).to(dtype))
    solver = spectral.OperatorNormSolver(batch_size, dtype, CPU, SolverOptions("iterative"))
    (norms_sq,) = run_solver(
        solver.compute_prefix_norms_sq(
            [ComposedOperator([rotation, DiagonalOperator(diagonals)], 90)]
        )
    )
    assert_close(norms_sq.sqrt(), values.max(), ACCURACY[dtype], atol=0)


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("dtype", ACCURACY)
@pytest.mark.parametrize(
    ("batch_size", "size"),
    [(2, 5), (3000, 2), (3000, 3), (900, 4), (40, 48), (80, 64), (40, 96), (2, 256)],
)
@pytest.mark.covering
def test_dense_norm_matches_the_spectrum(name, dtype, batch_size, size):
    values = SPECTRA[name](size).double()
    matrices = (make_orthogonal(batch_size, size) * values @ make_orthogonal(batch_size, size)).to(
        dtype
    )
    norms_sq = run_solver(
        dense.compute_top_eigenvalues(dense.compute_gram(matrices), SolverOptions())
    )
    assert_close(norms_sq.sqrt(), values.max(), ACCURACY[dtype])


@pytest.mark.parametrize("low", [-3.0, -1.0])
def test_lanczos_finds_the_top_of_a_negative_spectrum(low):
    diagonals = torch.linspace(low, -1, 50, dtype=torch.float64).view(1, 1, -1)
    top, unconverged = estimate_top(diagonals, 1e-9, 200)
    assert_close(top, -1, 1e-8)
    assert len(unconverged) == 0


def test_unconverged_estimates_are_flagged_and_are_lower_bounds():
    diagonals = torch.linspace(0, 1, 500).expand(2, 1, -1)
    top, unconverged = estimate_top(diagonals, 1e-5, 6)
    assert unconverged.tolist() == [0, 1] and (top < 0.999).all()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("batch_size", [1, 64, 67])
def test_prepacked_linear_matches_float64_before_and_after_packing(
    batch_size, transposed, monkeypatch
):
    monkeypatch.setattr(onednn, "IS_FASTER", True)
    weight = torch.randn(300, 260).T if transposed else torch.randn(260, 300)
    vectors, linear = torch.randn(batch_size, 3, 300), onednn.PrepackedLinear(weight)
    expected = vectors.double() @ weight.double().T
    for _ in range(20):
        assert_close(linear(vectors), expected, 0, atol=1e-5 * expected.abs().max().item())


def test_each_column_of_a_network_has_its_own_wires_and_open_circuits():
    endpoints = [(0, 2), (2, 1), (0, 1)]  # Two resistors in series, in parallel with a third.
    columns = [[1, 2, 6], [0, 2, 2], [1, 2, 0], [inf, 2, 6], [inf, 2, inf]]
    power = network.compute_dissipation(endpoints, torch.tensor(columns).double().T).T
    expected = [[4 / 9, 8 / 9, 6 / 9], [0, 1 / 2, 1 / 2], [0, 0, 0], [0, 0, 6]]
    assert_close(power[:4], torch.tensor(expected, dtype=torch.float64), 1e-14, atol=0)
    assert power[4].isnan().all()


def test_lanczos_isolates_an_overflow_and_finds_both_ends():
    diagonals = torch.linspace(-2, 1, 60).repeat(3, 1, 1)
    diagonals[1, 0, 5] = inf
    ends, unconverged = estimate_top(diagonals, 1e-5, 200, both_ends=True)
    assert ends[:, 1].isnan().all() and len(unconverged) == 0
    assert_close(ends[:, ::2], torch.tensor([[1.0, 1.0], [2.0, 2.0]]), 2e-5)


def test_lanczos_finds_a_close_top_eigenvector_nearly_orthogonal_to_the_start():
    start = lanczos.make_start_vector(235, torch.float64, CPU).abs()
    order = (start * 235**0.5 - 0.004).abs().argsort()
    diagonals = torch.empty(235)
    diagonals[order] = torch.cat(
        [torch.ones(1), torch.linspace(0, 0.96, 233), torch.tensor([0.9994])]
    )
    assert start[order[0]] < start[order[-1]] / 100
    assert_close(estimate_top(diagonals.view(1, 1, -1), 1.5e-5, 235)[0], 1, 1.5e-5)


@pytest.mark.parametrize("dtype", ACCURACY)
@pytest.mark.parametrize("size", [100, 200, 400])
def test_norms_of_a_weight_whose_eigenvector_is_the_start_vector(size, dtype):
    start = lanczos.make_start_vector(size, torch.float64, CPU)
    basis = torch.linalg.qr(torch.cat([start[:, None], make_orthogonal(size)[:, 1:]], 1)).Q
    values = torch.cat([torch.ones(1), torch.zeros(size - 2), torch.tensor([1.1])]).double()
    matrix = (basis * values @ basis.T).to(dtype)
    norms_sq = run_solver(spectral.compute_matrix_norms_sq([matrix] * 20, SolverOptions()))
    assert_close(torch.stack(norms_sq).sqrt(), values[-1], ACCURACY[dtype])
    model = ineq.MLP([size, size, 1], "identity").to(dtype)
    model[0].weight.data = matrix
    with solver_overrides.override_options(method="iterative"):
        report = ineq.check(model, torch.randn(3, size))
    assert_close(report.layers[1].jacobian_norm, values[-1], ACCURACY[dtype])


def test_float32_estimate_does_not_drift_above_a_converged_eigenvalue(monkeypatch):
    masks = torch.rand(24, 300, 1) > 0.5
    matrices = masks * make_orthogonal(300).float()
    grams = matrices.mT @ matrices
    test_convergence = lanczos._test_convergence

    def never_converge(*arguments):
        theta, progress = test_convergence(*arguments)
        return theta, progress * 0 + 0.2

    monkeypatch.setattr(lanczos, "_test_convergence", never_converge)
    start = lanczos.make_start_vector(300, torch.float32, CPU).expand(24, 1, -1)
    solver = lanczos.estimate_top_eigenvalues(BatchedMatrixOperator(grams), start, 1.5e-5, 64)
    assert_close(run_solver(solver)[0], torch.linalg.eigvalsh(grams.double())[:, -1], 2e-6)


@pytest.mark.parametrize(("max_active_count", "expected_sizes"), [(8, [3, 1, 1]), (1, [1] * 5)])
def test_gathered_solvers_share_their_host_reads(max_active_count, expected_sizes):
    def count_down(count):
        total = 0
        for value in range(count):
            total += (yield torch.tensor([10 * count + value]))[0]
        return total

    solver, sizes = gather_solvers(map(count_down, [3, 0, 1, 1]), max_active_count), []
    with pytest.raises(StopIteration) as stop:
        request = next(solver)
        while True:
            sizes.append(len(request))
            request = solver.send(request.tolist())
    assert stop.value.value == [30 + 31 + 32, 0, 10, 10] and sizes == expected_sizes


def test_norms_of_matrices_of_many_shapes_keep_their_order():
    shapes = (3, 70), (5, 2), (70, 3), (64, 64), (3, 70), (1, 1), (300, 280)
    matrices = [10.0**index * torch.randn(shape) for index, shape in enumerate(shapes)]
    norms_sq = run_solver(spectral.compute_matrix_norms_sq(matrices, SolverOptions()))
    expected = [torch.linalg.matrix_norm(matrix.double(), 2) for matrix in matrices]
    assert_close(torch.stack(norms_sq).sqrt(), torch.stack(expected), 1e-5)
