"""Accuracy under underflow, overflow, cancellation and reduced precision."""

import copy
from functools import partial

import mpmath
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from ineq.execution import driver
from ineq.linalg.spectral import OperatorNormSolver
from tests import oracle, solver_overrides
from tests.model_cases import Net
from tests.oracle import assert_close

RTOL = {torch.float32: 1e-5, torch.float64: 1e-9}
REPORT_FIELDS = ("lhs", "rhs", "constant", "input_grad_sq", "tightness")


def compute_jacobian_norms(model, x):
    """Return each layer's ‖J‖₂ by float64 SVD, with activation slopes in the model's dtype."""
    h, J, norms = x, torch.eye(x.shape[1], dtype=torch.float64), [torch.ones(len(x))]
    for layer, activation in zip(model[:-1:2], model[1::2], strict=True):
        h, vjp = torch.func.vjp(activation, layer(h))
        J = vjp(torch.ones_like(h))[0].double()[:, :, None] * (layer.weight.double() @ J)
        norms.append(torch.linalg.matrix_norm(J.detach(), ord=2))
    return norms


@pytest.mark.parametrize("dtype", RTOL)
@pytest.mark.parametrize("init", [None, "orthogonal"])
@pytest.mark.parametrize(
    ("widths", "activation", "sample_count"),
    [
        pytest.param([784, 512, 512, 512, 10], "relu", 6, marks=pytest.mark.exhaustive),
        pytest.param([784, 512, 512, 512, 10], "tanh", 6, marks=pytest.mark.exhaustive),
        pytest.param([200, 160, 160, 160, 10], "relu", 120, marks=pytest.mark.exhaustive),
        ([400, 300, 300, 10], "relu", 6),
        ([160, 160, 160, 10], "tanh", 120),
        ([64, *[128] * 12, 10], "gelu", 64),
        ([3, 64, 64, 64, 64, 1], "tanh", 3000),
    ],
)
@pytest.mark.covering
def test_spectral_norms_match_float64_svd(widths, activation, sample_count, init, dtype):
    model, x = (
        ineq.MLP(widths, activation, init=init).to(dtype),
        torch.randn(sample_count, widths[0]).to(dtype),
    )
    report = ineq.check(model, x, f=lambda u: u[:, 0])
    for layer, linear, norm in zip(
        report.layers, model[::2], compute_jacobian_norms(model, x), strict=True
    ):
        assert_close(layer.jacobian_norm, norm, RTOL[dtype])
        weight_norm = torch.linalg.matrix_norm(linear.weight.detach().double(), ord=2)
        assert_close(layer.weight_norm, weight_norm, RTOL[dtype])


@pytest.mark.parametrize("rtol", [1e-3, 5e-3, 0.05, 0.25])
@pytest.mark.parametrize(
    ("activation", "init"), [("relu", None), ("tanh", None), ("relu", "orthogonal")]
)
@pytest.mark.parametrize("sample_count", [6, pytest.param(48, marks=pytest.mark.exhaustive)])
@pytest.mark.covering
def test_norms_are_within_rtol(activation, init, rtol, sample_count):
    model = ineq.MLP([400, 300, 300, 200, 5], activation, init=init)
    x = torch.randn(sample_count, 400)
    report = ineq.check(model, x, f=lambda u: u[:, 0], rtol=rtol)
    jacobian_norms = compute_jacobian_norms(model, x)
    weight_norms = [torch.linalg.matrix_norm(t.weight.detach().double(), 2) for t in model[::2]]
    ratios = [t.jacobian_norm / norm for t, norm in zip(report.layers, jacobian_norms, strict=True)]
    ratios += [t.weight_norm / W[None] for t, W in zip(report.layers, weight_norms, strict=True)]
    ratios.append(ineq.jacobian_norms(model[:-1], x, rtol=rtol) / jacobian_norms[-1])
    min_ratio, max_ratio = torch.cat(ratios).aminmax()
    assert 1 - rtol <= min_ratio <= max_ratio <= 1 + rtol
    assert min_ratio < 1 - 1e-5 or rtol < 0.01  # The solver stopped early.
    approximate, accurate = (
        ineq.penalty(model, x, f=lambda u: u[:, 0], kind="bound", rtol=r) for r in (rtol, None)
    )
    assert (1 + rtol) ** -4 <= approximate / accurate <= (1 - rtol) ** -4


def test_large_rtol_causes_no_false_violation():
    """f's gradient is the top singular vector, so any underestimated norm makes lhs exceed rhs."""
    layer = nn.Linear(400, 300).double()
    top_vector = torch.linalg.svd(layer.weight.detach())[0][:, 0]
    report = ineq.check(layer, torch.randn(4, 400), f=lambda u: u @ top_vector, rtol=0.25)
    assert report.holds
    assert_close(report.tightness, 1)


def test_large_rtol_hides_no_violation():
    """The weight norm is overestimated, and the skip connection puts lhs just above rhs."""
    layer = nn.Linear(200, 200).double()
    left, _, right = torch.linalg.svd(layer.weight.detach())
    model = Net(lambda m, x: m.a(x) @ left[:, 0] + 1e-4 * x @ right[0], a=layer)
    assert (
        ineq.check(model, torch.randn(4, 200), assume_chain=True, rtol=0.25).verdict == "violated"
    )


@pytest.mark.parametrize("rtol", [0, -0.1, 0.3, float("nan"), "0.1"])
def test_invalid_rtol_is_rejected(rtol):
    model, x = ineq.MLP([4, 8, 1]), torch.randn(5, 4)
    for call in ineq.check, ineq.jacobian_norms, partial(ineq.penalty, kind="bound"):
        with pytest.raises(ineq.IneqError, match=r"rtol is .* up to 0\.25"):
            call(model, x, rtol=rtol)


def test_results_are_deterministic():
    model, x = ineq.MLP([300, 200, 200, 10], norm="layer"), torch.randn(200, 300)
    first = ineq.check(model, x).to_dict()
    torch.manual_seed(1)
    assert ineq.check(model, x).to_dict() == first


def assert_matches_float64(model, x, y=None, f=None, **options):
    report = ineq.check(model, x, y, f=f, **options)
    float64_model = copy.deepcopy(model).double()
    expected = ineq.reference.check(float64_model, x.double(), y, f=f)
    assert report.holds and report.lhs.all()
    for field in ("rhs", "input_grad_sq") if options else REPORT_FIELDS:
        assert_close(getattr(report, field), getattr(expected, field), 1e-4, atol=0)
    if options:
        assert_close(
            report.lhs, ineq.check(float64_model, x.double(), y, f=f, **options).lhs, 1e-4, atol=0
        )


parametrize_constant = pytest.mark.parametrize(
    "options", [{}, {"constant": "layerwise"}, {"constant": "optimal"}]
)


@parametrize_constant
@pytest.mark.parametrize("depth", [30, 70])
@pytest.mark.covering
def test_deep_sigmoid_networks_do_not_underflow(depth, options):
    model = ineq.MLP([8, *[16] * depth, 3], "sigmoid")
    assert_matches_float64(
        model, torch.randn(5, 8), torch.arange(5) % 3, F.cross_entropy, **options
    )


@parametrize_constant
@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e6, 1e15])
@pytest.mark.parametrize("width", [16, 200])
@pytest.mark.covering
def test_extreme_weights_match_float64(scale, width, options):
    model = ineq.MLP([width, width, width, 3], bias=False)
    for layer in model[::2]:
        layer.weight.data *= scale
    assert_matches_float64(model, torch.randn(5, width), **options)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_squared_norms_outside_float64_range_are_rejected(scale):
    model = ineq.MLP([4, 8, 8, 3], "identity").double()
    for layer in model[::2]:
        layer.weight.data *= scale
    for measure in ineq.check, ineq.gradient_norms:
        with pytest.raises(ineq.OutOfRangeError, match="sample 0"):
            measure(model, torch.randn(5, 4))
    with pytest.raises(ineq.OutOfRangeError, match="Multiply f"):
        ineq.check(nn.Linear(4, 1), torch.randn(5, 4), f=lambda u: scale**2 * u)


@pytest.mark.parametrize("margin", [8, 14, 30, 60, 200])
@pytest.mark.parametrize("form", ["cross_entropy", "lambda", "log_softmax", "softmax", "logits"])
def test_confident_samples_keep_their_tiny_gradients(margin, form):
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.eye(3)
    x, y = torch.tensor([[margin, 0.0, 1.0]]), torch.tensor([0])
    model, f = {
        "cross_entropy": (layer, F.cross_entropy),
        "lambda": (layer, lambda u, y: F.cross_entropy(u, y)),
        "log_softmax": (nn.Sequential(layer, nn.LogSoftmax(1)), F.nll_loss),
        "softmax": (nn.Sequential(layer, nn.Softmax(1)), lambda p, y: F.nll_loss(p.log(), y)),
        "logits": (layer, lambda u, y: -u.log_softmax(-1).gather(1, y[:, None])),
    }[form]
    with mpmath.workdps(200):
        weights = [mpmath.exp(logit) for logit in x[0].tolist()]
        expected = sum((w / sum(weights) - (i == 0)) ** 2 for i, w in enumerate(weights))
    assert_close(ineq.check(model, x, y, f=f).input_grad_sq, float(expected), 1e-3, atol=0)


@pytest.mark.parametrize(
    ("logit", "head", "f", "weight"),
    [
        (12, nn.Sigmoid(), nn.BCELoss(), 1),
        (20, nn.Sigmoid(), nn.BCELoss(), 1),
        (50, nn.Identity(), nn.BCEWithLogitsLoss(), 1),
        (50, nn.Identity(), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])), 3),
    ],
)
def test_confident_binary_classifiers_keep_tiny_gradients(logit, head, f, weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    report = ineq.check(
        nn.Sequential(layer, head), torch.tensor([[1.0 * logit]]), torch.ones(1, 1), f=f
    )
    assert_close(report.input_grad_sq, float((weight / (1 + mpmath.exp(logit))) ** 2), 1e-3, atol=0)


def test_saturated_tanh_matches_float64():
    model = ineq.MLP([2, 3, 1], "tanh")
    model[0].bias.data.fill_(9)
    assert_matches_float64(model, torch.randn(5, 2))


def test_float64_retry_upcasts_constants_and_casts_in_model():
    def forward(m, x):
        padded = torch.zeros(len(x), 5)
        padded[:, :4] = x.float() @ m.mixer
        return m.net(padded)

    model = Net(forward, net=ineq.MLP([5, *[8] * 30, 2], "sigmoid"))
    model.__dict__["mixer"], x = torch.randn(4, 4), torch.randn(3, 4)
    float64_model = copy.deepcopy(model.net).double()
    reference_model = Net(
        lambda m, x: m.net(F.pad(x @ model.mixer.double(), (0, 1))), net=float64_model
    )
    expected = oracle.compute_per_sample(reference_model, x.double()).input_grad_sq
    assert_close(ineq.check(model, x).input_grad_sq, expected, 1e-9, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_are_measured_in_float32(dtype):
    model = ineq.MLP([8, 16, 16, 3], "gelu", norm="layer").to(dtype)
    assert_matches_float64(model, torch.randn(5, 8).to(dtype), torch.arange(5) % 3, F.cross_entropy)
    assert model[0].weight.dtype == dtype


def test_autocast_and_reduced_matmul_precision_do_not_affect_result():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.net(x)

    model, x = ineq.MLP([256, 256, 256, 3]), torch.randn(64, 256)
    expected = ineq.check(model, x)
    initial_precision = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", torch.bfloat16):
            outer_autocast = ineq.check(model, x)
            assert torch.is_autocast_enabled("cpu")
        inner_autocast = ineq.check(Net(forward, net=model), x)
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = initial_precision
    assert torch.equal(outer_autocast.lhs, expected.lhs) and torch.equal(
        inner_autocast.lhs, expected.lhs
    )


@parametrize_constant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_exact_equality_holds(dtype, options):
    report = ineq.check(nn.Linear(300, 1).to(dtype), torch.randn(500, 300), **options)
    assert report.holds
    assert_close(report.tightness, 1, 1e-6)


def test_underestimated_norm_is_recomputed_and_not_reported_as_violation(monkeypatch):
    compute_true_norms = OperatorNormSolver.compute_prefix_norms_sq

    def underestimate_unless_exact(solver, segments):
        factor = 1 if solver.options.method == "exact" else 1e-3
        return [norm * factor for norm in (yield from compute_true_norms(solver, segments))]

    model, x = ineq.MLP([4, 8, 3], "tanh"), torch.randn(5, 4)
    monkeypatch.setattr(OperatorNormSolver, "compute_prefix_norms_sq", underestimate_unless_exact)
    report = ineq.check(model, x)
    assert report.holds
    assert_close(report.lhs, ineq.reference.check(model, x).lhs, 1e-6)


def test_violation_below_float32_resolution_is_detected():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    model = Net(lambda m, x: m.a(x) + 2**-26 * x, a=layer)
    assert ineq.check(model, torch.ones(1, 1), assume_chain=True).verdict == "violated"


def test_well_conditioned_samples_are_measured_once(monkeypatch):
    measure, calls = driver._Driver._measure, []
    monkeypatch.setattr(
        driver._Driver, "_measure", lambda *a, **k: calls.append(a) or measure(*a, **k)
    )
    model = ineq.MLP([20, 30, 30, 5], "tanh", output_activation="log_softmax")
    model[4].weight.data *= 100
    ineq.check(model, torch.randn(200, 20), torch.arange(200) % 5, f=F.nll_loss)
    assert len(calls) == 1


@pytest.mark.parametrize("norm", [nn.RMSNorm(4, eps=1e-5), nn.LayerNorm(4)])
def test_normalisation_that_nearly_cancels_input_matches_float64(norm):
    model = nn.Sequential(nn.Linear(1, 4, bias=False), norm, nn.Linear(4, 2))
    assert_matches_float64(model, torch.tensor([[30.0], [3.0]]))


def test_normalisation_of_one_small_active_unit_matches_float64():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.RMSNorm(2, eps=1e-12), nn.Linear(2, 2))
    model[0].weight.data, model[0].bias.data = torch.tensor([[1e-3], [-1e-3]]), torch.zeros(2)
    assert_matches_float64(model, torch.tensor([[0.7], [-3.0]]))


def test_float64_retry_does_not_reuse_cached_weight():
    def forward(m, x):
        if m.cache is None:
            m.cache = 2 * m.w
        return F.linear(x, m.cache).tanh()

    model, x = Net(forward, w=torch.ones(1, 1), cache=None), torch.tensor([[0.1], [5.0]])
    expected = (2 * x.double() / (2 * x.double()).cosh() ** 2).square()[:, 0]
    assert_close(ineq.gradient_norms(model, x).parameter_grad_sq, expected, 1e-6)


def test_float64_retry_tolerates_kernel_without_float64():
    def forward(m, x):
        zero = torch.zeros(1, dtype=torch.int32)
        return m.a(torch.fake_quantize_per_channel_affine(x, m.step, zero, 1, -99, 99))

    model, x = Net(forward, a=nn.Linear(1, 2)), torch.tensor([[0.0], [0.5]])
    model.register_buffer("step", torch.tensor([0.25]))
    assert_close(ineq.check(model, x).rhs, oracle.compute_per_sample(model.a, x).rhs, 1e-6)


def test_nearly_cancelled_rank_one_jacobian_matches_oracle():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.LayerNorm(6), nn.Linear(6, 2)).double()
    model[0].weight.data = 3 * torch.randn(6, 1).double() * torch.randn(6).double()
    x = torch.randn(9, 6).double()
    expected = oracle.compute_per_sample(model, x, layers=True).layers[1].jacobian_norm
    with solver_overrides.override_options(method="iterative"):
        assert_close(ineq.check(model, x).layers[1].jacobian_norm, expected, 1e-6)


@pytest.mark.parametrize("constant", ["published", "layerwise"])
@pytest.mark.parametrize("norm", [nn.LayerNorm(2, eps=0), nn.RMSNorm(2, eps=0)])
def test_jacobian_at_rounding_level_is_unresolved(norm, constant):
    model = nn.Sequential(nn.Linear(1, 2, bias=False), norm, nn.Linear(2, 1)).double()
    report = ineq.check(model, torch.randn(500, 1), constant=constant)
    assert report.verdict == "vacuous" and report.unresolved.all()
    assert 0 < report.input_grad_sq.max() < 1e-20


def test_gelu_is_accurate_for_negative_inputs():
    model = ineq.MLP([1, 1, 1], "gelu", init=nn.init.ones_)
    x = torch.linspace(-3.3, -2.5, 200)[:, None]
    expected = -x.double() * torch.special.ndtr(x.double())
    assert_close(ineq.check(model, x).layers[1].input_norm, expected[:, 0], 1e-6)


@pytest.mark.parametrize("constant", ["published", "layerwise", "optimal"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unresolved_samples_are_listed_and_excluded_from_verdict(constant, dtype):
    model = ineq.MLP([1, 1, 1], "tanh", init=nn.init.ones_).to(dtype)
    report = ineq.check(model, torch.tensor([[0.5], [18.5], [9.0], [-40.0]]), constant=constant)
    assert report.unresolved.tolist() == [False, True, False, True]
    assert "Holds on all 2 resolved samples" in str(report) and "samples 1, 3." in str(report)
    assert_close(report.summary()["tightness_min"], 1, 1e-6)


@pytest.mark.parametrize("head", ["sigmoid", "softmax", "softplus", "relu"])
def test_exact_tiny_or_zero_gradient_is_resolved(head):
    model = ineq.MLP([1, 2], output_activation=head).double()
    model[0].bias.data = torch.tensor([-70.0, -140.0]).double()
    assert not ineq.check(model, torch.randn(4, 1), f=lambda u: u[:, 0]).unresolved.any()


@pytest.mark.parametrize(
    "f",
    [
        lambda u: F.linear_cross_entropy(u, torch.eye(2), torch.zeros(len(u)).long()),
        lambda u: torch.special.softmax(u, 1)[:, 0],
        lambda u: torch.special.log_softmax(u, -1)[:, 0],
        lambda u: F.softmin(-u, 1)[:, 0],
        lambda u: u.softmax(axis=1)[:, 0],
        lambda u: torch.stack([row.log_softmax(0)[0] for row in u]),
    ],
)
def test_every_softmax_variant_keeps_tiny_gradient(f):
    report = ineq.gradient_norms(nn.Identity(), torch.tensor([[50.0, 0]] * 2), f=f)
    assert_close(report.input_grad_sq, 2 * torch.tensor(-100.0).double().exp(), 1e-6, 0)


@pytest.mark.parametrize("rms_norm", [F.rms_norm, torch.rms_norm])
def test_float64_retry_keeps_the_float32_default_eps_of_rms_norm(rms_norm):
    model, x = Net(lambda _, x: 1e-18 * rms_norm(x, (3,))), 1e-4 * torch.randn(4, 3)
    eps = torch.finfo(torch.float32).eps
    leaf = x.double().requires_grad_()
    (gradient,) = torch.autograd.grad(1e-20 * F.rms_norm(leaf, (3,), eps=eps).sum(), leaf)
    actual = ineq.gradient_norms(nn.Sequential(model, Net(lambda _, u: u / 100)), x, f=torch.sum)
    assert_close(actual.input_grad_sq, gradient.square().sum(1), 1e-6, 0)
