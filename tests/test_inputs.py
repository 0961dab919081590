"""Accepted forms of x, y and f, and the errors for invalid ones."""

import io
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import ineq
from ineq.execution import chunking, inequality
from tests import oracle, solver_overrides
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close

CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


@pytest.fixture
def model():
    return ineq.MLP([4, 8, 3], "tanh").double()


@pytest.fixture
def x():
    return torch.randn(12, 4, dtype=torch.float64)


@pytest.fixture
def y():
    return torch.arange(12) % 3


@pytest.fixture
def small_chunks():
    with solver_overrides.override_options(max_chunk_elements=1):
        yield


def test_numpy_arrays_are_accepted_in_any_layout(model, x, y):
    expected = ineq.check(model, x, y, f=F.cross_entropy).lhs
    read_only = x.numpy().copy()
    read_only.flags.writeable = False
    arrays = [read_only, x.numpy().astype(">f8"), np.asfortranarray(x), x.flip(0).numpy()[::-1]]
    for array in arrays:
        for labels in y.numpy().astype(np.int32), y.tolist():
            assert torch.equal(ineq.check(model, array, labels, f=F.cross_entropy).lhs, expected)


def test_wrt_selects_input():
    case = build_case("two_inputs")
    state, action = case.make_inputs()
    report = ineq.check(case.model, (state, action), f=case.f, wrt=1)
    (gradient,) = torch.autograd.grad(
        case.f(case.model(state, action.requires_grad_())).sum(), action
    )
    assert_close(report.input_grad_sq, gradient.square().sum(1))
    assert_close(report.layers[0].jacobian_norm, 1)
    assert_close(report.rhs, ineq.check(case.model, (state, action), f=case.f).rhs)


@pytest.mark.parametrize(
    ("f", "per_sample_f"),
    [
        (F.cross_entropy, F.cross_entropy),
        (nn.CrossEntropyLoss(reduction="sum"), F.cross_entropy),
        (nn.CrossEntropyLoss(reduction="none"), F.cross_entropy),
        (lambda u, y: F.cross_entropy(u, y), F.cross_entropy),
        (lambda u, y: F.cross_entropy(u, y, reduction="sum"), F.cross_entropy),
        (lambda u, y: F.cross_entropy(u, y, reduction="sum") / len(u), F.cross_entropy),
        (lambda u, y: u.gather(1, y[:, None]), lambda u, y: u[0, y]),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), lambda u, y: CLASS_WEIGHTS[y] * F.cross_entropy(u, y)),
        (
            partial(F.cross_entropy, weight=CLASS_WEIGHTS),
            lambda u, y: CLASS_WEIGHTS[y] * F.cross_entropy(u, y),
        ),
        (lambda u, y: F.cross_entropy(u, y, CLASS_WEIGHTS), F.cross_entropy),
        (nn.CrossEntropyLoss(ignore_index=0), lambda u, y: (y != 0) * F.cross_entropy(u, y)),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2, 12])
def test_each_form_of_f_gives_per_sample_values(model, x, y, f, per_sample_f, batch_size):
    report = ineq.check(model, x[:batch_size], y[:batch_size], f=f)
    expected = oracle.compute_per_sample(model, x[:batch_size], y[:batch_size], per_sample_f)
    assert_close(report.rhs, expected.rhs)
    assert_close(report.input_grad_sq, expected.input_grad_sq)


@pytest.mark.parametrize(
    "f",
    [F.mse_loss, nn.L1Loss(reduction="sum"), nn.KLDivLoss(reduction="batchmean"), nn.HuberLoss()],
)
def test_elementwise_losses_match_oracle(model, x, f):
    y = torch.rand(12, 3, dtype=torch.float64)
    assert_close(ineq.check(model, x, y, f=f).rhs, oracle.compute_per_sample(model, x, y, f).rhs)


def test_y_is_constant_even_if_it_is_x(x):
    model = ineq.MLP([4, 3, 4], "tanh").double()
    expected = oracle.compute_per_sample(model, x, x.clone(), F.mse_loss).input_grad_sq
    x.requires_grad_()
    assert_close(ineq.check(model, x, x, f=F.mse_loss).input_grad_sq, expected)
    assert_close(ineq.penalty(model, x, x, f=F.mse_loss).detach(), expected.mean())


@pytest.mark.parametrize("batch_size", [1, 5, 50])
def test_data_loader_gives_same_report(model, x, y, batch_size):
    loader = DataLoader(TensorDataset(x, y), batch_size)
    for arguments, f in [((x, y), F.cross_entropy), ((x,), None), ((x,), lambda u: u[:, 0])]:
        assert_close(ineq.check(model, loader, f=f).lhs, ineq.check(model, *arguments, f=f).lhs)
    unlabeled_norms = ineq.gradient_norms(model, DataLoader(x, batch_size))
    assert_close(unlabeled_norms.parameter_grad_sq, oracle.compute_per_sample(model, x).rhs)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("sorted_rows", "routed_experts")]
)
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_chunking_does_not_change_report(name):
    case = build_case(name)
    unchunked = ineq.check(case.model, case.make_inputs(11), f=case.f)
    with solver_overrides.override_options(max_chunk_elements=1):
        chunked = ineq.check(case.model, case.make_inputs(11), f=case.f)
    assert_close(chunked.lhs, unchunked.lhs)
    assert_close(chunked.rhs, unchunked.rhs)
    assert [t.excluded for t in chunked.layers] == [t.excluded for t in unchunked.layers]


def test_term_is_included_only_if_valid_in_every_chunk(small_chunks):
    case = build_case("routed_experts")
    x = case.make_inputs(12)
    x = x[x[:, 0].argsort()]
    report = ineq.check(case.model, x, f=case.f)
    assert {t.name: t.excluded is None for t in report.layers} == {
        "left": False,
        "right": False,
        "a": True,
    }
    assert_close(report.rhs, oracle.compute_per_sample(case.model, x, f=case.f).rhs)


def test_weight_norms_are_computed_once(model, x, small_chunks, monkeypatch):
    compute, matrices = inequality.compute_matrix_norms_sq, []
    monkeypatch.setattr(
        inequality, "compute_matrix_norms_sq", lambda m, e: matrices.extend(m) or compute(m, e)
    )
    ineq.check(model, x)
    assert len(matrices) == 2


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_is_shown_only_if_enabled_in_terminal(
    model, x, small_chunks, monkeypatch, is_terminal, progress
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(chunking, "_PROGRESS_DELAY_SECONDS", 0)
    assert len(ineq.check(model, x, progress=progress).lhs) == 12
    assert ("/12" in stream.getvalue()) == (is_terminal and progress)


def insert_value(tensor, value=torch.nan):
    tensor = tensor.clone().double()
    tensor[9, 1] = value
    return tensor


def build_net(function):
    return Net(function, a=nn.Linear(4, 4)).double()


def set_infinite_weight(m):
    m[2].weight.data[0, 0] = torch.inf
    return m


def build_model_with_stale_view():
    model = build_net(lambda m, x: m.a(x) @ m.transposed)
    model.__dict__["transposed"] = model.a.weight.T
    return model


INVALID_CALLS = {
    "x has NaN or infinity in sample 9": lambda m, x, y: (m, insert_value(x), None, None),
    "x has NaN.*float32": lambda m, x, y: (m.float(), insert_value(x, 1e60), None, None),
    "y has NaN or infinity in sample 9": lambda m, x, y: (m, x, insert_value(x[:, :3]), F.mse_loss),
    "'2.weight' has NaN or infinity": lambda m, x, y: (set_infinite_weight(m), x, None, None),
    "f or its gradient is NaN": lambda m, x, y: (m, x, None, lambda u: (u[:, 0] - 9).log()),
    "f or its gradient is NaN.* sample 2": lambda m, x, y: (
        m,
        x,
        y,
        lambda u, y: u[:, 0] / (y != 2),
    ),
    "output is NaN or infinite": lambda m, x, y: (
        build_net(lambda m, x: m.a(x).log()),
        x,
        None,
        None,
    ),
    "gradient is NaN": lambda m, x, y: (build_net(lambda m, x: m.a((x * 0).sqrt())), x, None, None),
    "no samples": lambda m, x, y: (m, x[:0], None, None),
    "has no samples": lambda m, x, y: (m, DataLoader([]), None, None),
    r"'0' \(Linear\), which takes 4 features.*\[3\]": lambda m, x, y: (m, x[:, :3], None, None),
    r"12 samples, but y has shape \[5\]": lambda m, x, y: (m, x, y[:5], F.cross_entropy),
    "different lengths": lambda m, x, y: (m, (x, x[:5]), None, None),
    "one sample or many": lambda m, x, y: (m, x[0], None, None),
    "dtype <U": lambda m, x, y: (m, x, np.array(["cat"] * 12), F.cross_entropy),
    "y was given without f": lambda m, x, y: (m, x, y, None),
    r"f\(output\) failed": lambda m, x, y: (m, x, None, F.cross_entropy),
    "an instance such as": lambda m, x, y: (m, x, y, nn.CrossEntropyLoss),
    r"shape \[12, 3\] for 12 samples": lambda m, x, y: (m, x, None, lambda u: u),
    "one number for each": lambda m, x, y: (m, x, x[:, :3], nn.MSELoss(reduction="none")),
    "returned a float": lambda m, x, y: (m, x, None, lambda u: u.sum().item()),
    "f couples samples": lambda m, x, y: (
        m,
        x,
        None,
        lambda u: F.cross_entropy(u @ u.T, torch.arange(len(u))),
    ),
    "couples samples:": lambda m, x, y: (m, x, None, lambda u: (u - u.mean(0))[:, 0] ** 2),
    "couples samples: a": lambda m, x, y: (m, x, None, lambda u: u.square().mean().sqrt()),
    "couples samples: a sample": lambda m, x, y: (m, x, None, lambda u: u.max()),
    "Broadcasting couples": lambda m, x, y: (nn.Linear(4, 1), x, x[:, 0], F.mse_loss),
    "pass per-sample targets as y": lambda m, x, y: (m, x, None, lambda u: F.cross_entropy(u, y)),
    "not connected to x": lambda m, x, y: (build_net(lambda m, x: m.a(x.detach())), x, None, None),
    "not connected": lambda m, x, y: (build_net(lambda m, x: m.a(x).argmax(1)), x, None, None),
    "f is not connected": lambda m, x, y: (m, x, None, lambda u: u.detach().sum(1)),
    "mixes samples.*other samples": lambda m, x, y: (
        nn.BatchNorm1d(4, track_running_stats=False),
        x,
        None,
        None,
    ),
    "mixes samples. A": lambda m, x, y: (build_net(lambda m, x: m.a(x - x.mean(0))), x, None, None),
    "mixes samples. A sample": lambda m, x, y: (
        build_net(lambda m, x: m.a(x.flip(0))),
        x,
        None,
        None,
    ),
    "mixes samples.*alone": lambda m, x, y: (
        build_net(lambda m, x: m.a(x / x.max().item())),
        x,
        None,
        None,
    ),
    "alone than in its batch": lambda m, x, y: (
        build_net(lambda m, x: m.a(x - x.mean(0).detach())),
        x,
        None,
        None,
    ),
    r"output for 12 samples has shape \[4\].*mixes": lambda m, x, y: (
        build_net(lambda m, x: m.a(x).sum(0)),
        x,
        None,
        None,
    ),
    "different outputs for the same input": lambda m, x, y: (
        build_net(lambda m, x: F.dropout(m.a(x))),
        x,
        None,
        None,
    ),
    "TorchScript": lambda m, x, y: (torch.jit.ScriptModule(), x, None, None),
    "numpy": lambda m, x, y: (
        build_net(lambda m, x: m.a(torch.from_numpy(x.numpy()))),
        x,
        None,
        None,
    ),
    "reentrant": lambda m, x, y: (
        build_net(lambda m, x: checkpoint(m.a, x, use_reentrant=True)),
        x,
        None,
        None,
    ),
    "made from 'a.weight' before": lambda m, x, y: (build_model_with_stale_view(), x, None, None),
    "has no values yet": lambda m, x, y: (nn.LazyLinear(3), x, None, None),
    "not a torch.nn.Module": lambda m, x, y: (torch.sin, x, None, None),
    "yields 3 items": lambda m, x, y: (m, DataLoader(TensorDataset(x, x, y)), None, None),
    "limit is 16,384": lambda m, x, y: (nn.Linear(4, 20_000), x, None, None),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
@pytest.mark.parametrize("measure", [ineq.check, ineq.gradient_norms])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_invalid_input_is_named_in_error(message, measure, model, x, y, dtype):
    model, x, y, f = INVALID_CALLS[message](model.to(dtype), x, y)
    with pytest.raises(ineq.IneqError, match=message):
        measure(model, x, y, f=f)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constant": "best"}, "constant='best' is unknown"),
        ({"parameters": ["0.wieght"]}, "'0.wieght'.*'0.weight'"),
        ({"parameters": []}, "has nothing"),
        ({"parameters": [torch.ones(1)]}, "has a Tensor"),
        ({"wrt": 2}, r"wrt=2.*\[0\]"),
        ({"constant": "optimal", "assume_chain": True}, "no meaning"),
    ],
)
def test_invalid_option_is_named_in_error(model, x, options, message):
    with pytest.raises(ineq.IneqError, match=message):
        ineq.check(model, x, **options)


def test_error_in_later_chunk_reports_dataset_index(model, x, small_chunks):
    with pytest.raises(ineq.IneqError, match="sample 9"):
        ineq.check(model, DataLoader(insert_value(x), 2))


def test_sample_above_memory_limit_is_rejected(model, x):
    with (
        solver_overrides.override_options(max_sample_elements=10, max_chunk_elements=10),
        pytest.raises(ineq.IneqError, match=r"One sample needs .* limit is 10"),
    ):
        ineq.check(model, x)


def test_chunk_size_accounts_for_branches_independent_of_x():
    model = Net(lambda m, x, ids: m.a(x) + m.table(ids).mean(1), a=nn.Linear(4, 8))
    model.table, chunk_sizes = nn.Embedding(50, 8), []
    model.register_forward_pre_hook(lambda _, inputs: chunk_sizes.append(len(inputs[0])))
    with solver_overrides.override_options(max_chunk_elements=2**16):
        ineq.gradient_norms(model, (torch.randn(400, 4), torch.randint(50, (400, 100))))
    assert max(chunk_sizes) * 100 * 8 <= 2**16


def test_loader_that_yields_none_is_rejected():
    batches = [torch.ones(2, 3), None, torch.ones(2, 3)]
    loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    with pytest.raises(ineq.IneqError, match=r"x \(NoneType\)"):
        ineq.check(ineq.MLP([3, 4, 2]), loader)
