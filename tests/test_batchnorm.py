"""Compare `batchnorm.check` with hooks on a float64 copy, and the layers with their formulas."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import BatchNorm1d, Linear, Sequential
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ineq
from examples import batchnorm as example
from ineq.batchnorm import LpBatchNorm1d, NoisyBatchNorm1d, check
from tests.model_cases import Net
from tests.snapshots import snapshot_model


def compute_loss(output):
    """Return a loss that is not separable over samples."""
    return (output.flatten() * torch.linspace(1, 2, output.numel())).sin().sum() + output.std()


def compute_expected_sides(model, x, f=compute_loss):
    """Return `(lhs, rhs)` by call name, with lhs from autograd and rhs from NumPy."""
    model, calls = copy.deepcopy(model).double().train(), []

    def record_call(name, layer, inputs, output):
        calls.append((name, layer, inputs[0], output))
        return output.clone()

    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
            layer.register_forward_hook(partial(record_call, name))
    loss, sides = f(model(x.double().clone().requires_grad_())), {}
    for name, layer, y, z in calls:
        d, g = torch.autograd.grad(loss, [y, z], retain_graph=True)
        y, g, d = (t.detach().transpose(0, 1).flatten(1).numpy() for t in (y, g, d))
        gamma = layer.weight.detach().numpy() if layer.affine else 1
        sigma, m = np.sqrt(y.var(1) + layer.eps), y.shape[1]
        y_hat = (y - y.mean(1, keepdims=True)) / sigma[:, None]
        projected_sq = (g**2).sum(1) - g.sum(1) ** 2 / m - (g * y_hat).sum(1) ** 2 / m
        sides[f"{name}#2" if name in sides else name] = (
            (d**2).sum(1),
            gamma**2 / sigma**2 * projected_sq,
        )
    return sides


def build_pre_activation_block():
    def forward(m, x):
        h = m.stem(x)
        return m.last(h + m.b(m.second(m.a(m.first(h).relu_())).relu_()))

    norms = {name: nn.BatchNorm2d(3) for name in ("last", "second", "first")}
    convolutions = {name: nn.Conv2d(3, 3, 3, padding=1) for name in ("stem", "a", "b")}
    return Net(forward, **norms, **convolutions)


MODELS = {
    "mlp": (lambda: ineq.MLP([4, 6, 5, 3], "tanh", norm="batch"), (4,)),
    "in-place relu": (
        lambda: Sequential(Linear(4, 5), BatchNorm1d(5), nn.ReLU(inplace=True), Linear(5, 2)),
        (4,),
    ),
    "first, not affine": (
        lambda: Sequential(BatchNorm1d(4, affine=False), nn.ReLU(inplace=True), Linear(4, 2)),
        (4,),
    ),
    "large eps": (
        lambda: Sequential(Linear(4, 5), BatchNorm1d(5, eps=0.5, track_running_stats=False)),
        (4,),
    ),
    "frozen": (
        lambda: Sequential(Linear(4, 5), BatchNorm1d(5), Linear(5, 2)).requires_grad_(False),
        (4,),
    ),
    "twice": (
        lambda: Net(lambda m, x: m.n(m.a(m.n(x).tanh())), n=BatchNorm1d(4), a=Linear(4, 4)),
        (4,),
    ),
    "sequence": (
        lambda: Sequential(nn.Conv1d(2, 3, 2), BatchNorm1d(3), nn.InstanceNorm1d(3)),
        (2, 5),
    ),
    "volume": (lambda: Sequential(nn.BatchNorm3d(2), nn.Tanh()), (2, 2, 3, 2)),
    "pre-activation block": (build_pre_activation_block, (3, 4, 4)),
    "several channel blocks": (lambda: Sequential(nn.BatchNorm2d(5), nn.Tanh()), (5, 60, 60)),
}


def make_case(name, dtype=torch.float64):
    build, shape = MODELS[name]
    model = build()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    return model.to(dtype), torch.randn(8, *shape, dtype=dtype)


def assert_sides_close(report, expected, rtol):
    assert list(report.lhs) == list(report.rhs) == list(expected)
    for name, sides in expected.items():
        for actual, side in zip((report.lhs, report.rhs), sides, strict=True):
            np.testing.assert_allclose(actual[name], side, rtol=0, atol=rtol * side.max())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize("training", [True, False])
def test_sides_match_reference_without_side_effects(name, dtype, rtol, training):
    model, x = make_case(name, dtype)
    initial_state = snapshot_model(model.train(training))
    report = check(model, x, f=compute_loss)
    assert snapshot_model(model) == initial_state
    assert report.holds and not report.skipped
    assert_sides_close(report, compute_expected_sides(model, x), rtol)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_check_works_with_grad_disabled(grad_mode):
    model, x = make_case("pre-activation block")
    y = torch.randn_like(x)
    with grad_mode():
        report = check(model, x.clone(), y.clone(), f=F.mse_loss)
    assert_sides_close(report, compute_expected_sides(model, x, lambda u: F.mse_loss(u, y)), 1e-10)


def test_per_sample_f_is_summed():
    model, x = make_case("mlp")
    report = check(model, x.numpy(), f=lambda u: u[:, 0])
    assert_sides_close(report, compute_expected_sides(model, x, lambda u: u[:, 0].sum()), 1e-10)


def test_checkpointed_and_sync_batch_norm_match_reference():
    model, x = make_case("in-place relu")
    expected = {"block.1": compute_expected_sides(model, x)["1"]}
    for block in model, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)):
        wrapped = Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block)
        assert_sides_close(check(wrapped, x, f=compute_loss), expected, 1e-10)


def test_integer_inputs_match_reference():
    model, ids = Sequential(nn.Embedding(9, 4), BatchNorm1d(3)).double(), torch.randint(9, (8, 3))
    expected = compute_expected_sides(model[1:], model[0](ids).detach())
    assert_sides_close(check(model, ids, f=compute_loss), expected, 1e-10)


def test_bound_with_sqrt_m_has_counterexample():
    x = torch.tensor([[1.0], [1.0], [-1.0], [-1.0]])
    report = check(BatchNorm1d(1, eps=1e-30), x, f=lambda z: z[0, 0])
    assert (report.lhs[""].item(), report.rhs[""].item()) == pytest.approx((0.5, 0.5))
    assert report.lhs[""] > 1 - 1 / 4 - 1 / math.sqrt(4)


@pytest.mark.parametrize("f", [torch.sum, lambda z: z.square().sum(), compute_loss])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e3), (torch.float64, 1e12)])
def test_equality_case_holds_despite_rounding(f, dtype, offset):
    x = torch.randn(64, 200, dtype=dtype) + offset
    report = check(BatchNorm1d(200, eps=1e-30, dtype=dtype), x, f=f)
    assert report.holds
    assert ((report.lhs[""] - report.rhs[""]).abs() <= 1e-13 * report.unprojected_sq[""]).all()


class ManualBatchNorm(BatchNorm1d):
    def forward(self, y):
        mean, variance = self.compute_statistics(y)
        return (y - mean) / (variance + self.eps).sqrt() * self.weight + self.bias

    def compute_statistics(self, y):
        return y.mean(0), y.var(0, correction=0)


class DetachedBatchNorm(ManualBatchNorm):
    def compute_statistics(self, y):
        return super().compute_statistics(y.detach())


class BatchNormReLU(ManualBatchNorm):
    def forward(self, y):
        return super().forward(y).relu()


def build_residual_model(norm):
    torch.manual_seed(0)
    nn.init.normal_(norm.weight)
    return Net(lambda m, x: x + m.norm(x).relu_(), norm=norm)


def test_subclass_is_checked_with_its_own_backward_pass():
    x = torch.randn(8, 4)
    correct_model, detached_model = (
        build_residual_model(ManualBatchNorm(4)),
        build_residual_model(DetachedBatchNorm(4)),
    )
    for model in correct_model, detached_model:
        report = check(model, x, f=compute_loss)
        assert_sides_close(report, compute_expected_sides(model, x), 1e-10)
        assert report.holds == (model is correct_model)
    assert_close(report.lhs, report.unprojected_sq)
    assert str(report).splitlines()[0].endswith("violated")
    assert str(report).endswith(" 4")


def test_unmeasurable_layers_are_listed_as_skipped():
    def forward(m, x):
        with torch.no_grad():
            no_grad = m.no_grad(x)
        return m.measured(m.other(x)) + no_grad

    model = Net(
        forward,
        measured=BatchNorm1d(4),
        unused=BatchNorm1d(4),
        no_grad=BatchNorm1d(4),
        other=BatchNormReLU(4),
    )
    report = check(model, torch.randn(8, 4), f=compute_loss)
    assert list(report.lhs) == ["measured"]
    assert set(report.skipped) == {"unused", "no_grad", "other"}
    assert "Skipped other: its output is not that of batch normalisation." in str(report)


X = torch.linspace(-1, 1, 32).view(8, 4).square()


@pytest.mark.parametrize(
    ("model", "x", "f", "message"),
    [
        (Linear(4, 2), X, compute_loss, "no BatchNorm layer"),
        (torch.sin, X, compute_loss, "not a torch.nn.Module"),
        (Sequential(BatchNorm1d(4)), X[:1], compute_loss, "Layer '0'.*more than 1 value"),
        (Sequential(BatchNorm1d(5)), X, compute_loss, "Layer '0'"),
        (BatchNorm1d(4), X * math.nan, compute_loss, "x has NaN"),
        (BatchNorm1d(4), X, None, "f is None"),
        (BatchNorm1d(4), X, torch.sin, "not a scalar loss"),
        (BatchNorm1d(4), X, lambda z: z.sum().item(), "returned a float"),
        (BatchNorm1d(4), X, lambda z: z.detach().sum(), "requires_grad=False"),
        (BatchNorm1d(4), X, F.mse_loss, r"f\(output\) failed"),
        (BatchNorm1d(4), X, lambda z: z.log().sum(), "loss is NaN"),
        (BatchNorm1d(4), X, lambda z: (0 * z).sqrt().sum(), "NaN or infinity in its input or"),
        (BatchNorm1d(4).double(), X, lambda z: 1e-170 * compute_loss(z), "below the range"),
        (Net(lambda m, x: m.n(x) + x.mul_(2), n=BatchNorm1d(4)), X, compute_loss, "inplace"),
    ],
)
def test_invalid_input_raises_without_side_effects(model, x, f, message):
    module = model if isinstance(model, nn.Module) else nn.Module()
    initial_state = snapshot_model(module)
    with pytest.raises(ineq.IneqError, match=message):
        check(model, x, f=f)
    assert snapshot_model(module) == initial_state


def test_noise_has_documented_distribution():
    layer = NoisyBatchNorm1d(2)
    with torch.no_grad():  # Channel 0 then outputs the shift, and channel 1 about 1e4 * scale.
        layer.weight.zero_(), layer.bias.copy_(torch.tensor([0, 1e4]))
        steps = torch.stack([layer(torch.randn(2000, 2)) for _ in range(300)])
    shift, scale = steps[..., 0], steps[..., 1] / 1e4
    assert_close(shift.amax(1) - shift.amin(1), torch.full((300,), 0.2), rtol=0, atol=0.002)
    assert_close(scale.std(1), torch.full((300,), 0.1), rtol=0, atol=0.008)
    for means, limits in (shift.mean(1), (-0.5, 0.5)), (scale.mean(1), (1, 1.25)):
        assert (means.min(), means.max()) == pytest.approx(limits, abs=0.02)


def test_noise_does_not_affect_eval_mode_or_running_statistics():
    noisy, baseline, x = NoisyBatchNorm1d(4), BatchNorm1d(4), torch.randn(8, 4, 3)
    assert not torch.allclose(noisy(x), baseline(x))
    assert torch.equal(noisy.eval()(x), baseline.eval()(x))


@pytest.mark.parametrize("p", [1, 2, math.inf])
@pytest.mark.parametrize("shape", [(7, 3), (4, 3, 5)])
def test_lp_batch_norm_matches_formula(p, shape):
    layer = LpBatchNorm1d(3, p, eps=0.01, momentum=0.25).double()
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    x = torch.randn(shape, dtype=torch.float64) + 1
    y = np.moveaxis(x.numpy(), 1, -1)
    flat, gamma, beta = y.reshape(-1, 3), *(t.detach().numpy() for t in layer.parameters())
    mean, norm = flat.mean(0), np.linalg.norm(flat, p, 0) / len(flat) ** (1 / p)
    for training, center, divisor in (True, mean, norm), (False, mean / 4, 0.75 + norm / 4):
        expected = np.moveaxis(gamma * (y - center) / (divisor + 0.01) + beta, -1, 1)
        np.testing.assert_allclose(layer.train(training)(x).detach(), expected, atol=1e-12)
    assert torch.autograd.gradgradcheck(layer.train(), x.requires_grad_())


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_lp_batch_norm_has_finite_gradient_at_zero_input(p):
    x = torch.zeros(4, 1, requires_grad=True)
    LpBatchNorm1d(1, p, eps=0.5, affine=False)(x)[0].backward()
    assert x.grad.flatten().tolist() == [1.5, -0.5, -0.5, -0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LpBatchNorm1d(3, 3), "p is 3"),
        (lambda: LpBatchNorm1d(0), "num_features"),
        (lambda: LpBatchNorm1d(3, eps=-1), "eps"),
        (lambda: LpBatchNorm1d(3, momentum=None), "momentum"),
        (lambda: LpBatchNorm1d(3)(torch.ones(4, 1)), "num_features=3"),
        (lambda: LpBatchNorm1d(3)(torch.ones(1, 3)), "larger batch"),
    ],
)
def test_lp_batch_norm_raises_on_invalid_input(call, message):
    with pytest.raises(ineq.IneqError, match=message):
        call()


@pytest.mark.parametrize("name", list(example.NORMS)[2:])
def test_mlp_trains_to_high_accuracy_with_each_variant(name):
    model, x = ineq.MLP([4, 16, 2], norm=example.NORMS[name]), torch.randn(64, 4)
    y, optimizer = (x[:, 0] > 0).long(), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert (model.eval()(x).argmax(1) == y).double().mean() > 0.9
    assert ineq.check(model, x, y, f=F.cross_entropy).holds


@pytest.mark.parametrize("max_depth", [5, pytest.param(25, marks=pytest.mark.exhaustive)])
def test_example_prints_results_and_saves_figures(max_depth, tmp_path, capsys, monkeypatch):
    def build_truncated_mlp(widths, *args, **kwargs):
        return ineq.mlp.MLP([*widths[:-1][:max_depth], widths[-1]], *args, **kwargs)

    monkeypatch.setattr(ineq, "MLP", build_truncated_mlp)
    monkeypatch.setattr("matplotlib.figure.Figure.get_layout_engine", lambda _: None)  # For speed.
    example.main(["--quick", "--out", str(tmp_path)])
    stdout = capsys.readouterr().out
    assert stdout.count(": holds") == stdout.count("| noisy BN / BN") == 2
    assert "nan" not in stdout
    for task in "linear", "mnist":
        assert (tmp_path / f"batchnorm_{task}.png").read_bytes().startswith(b"\x89PNG")
