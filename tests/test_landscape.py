"""Compare `ineq.landscape` with reference loops in float64, and with known quadratics."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Linear, Sequential
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import ineq
from ineq.batchnorm import NoisyBatchNorm1d
from ineq.landscape import along_gradient, covariate_shift, hessian_extremes
from tests.model_cases import CASES, Net, build_case
from tests.quadratic_model import make_quadratic
from tests.snapshots import snapshot_model

MEASURES = [partial(along_gradient, lr=0.1), partial(covariate_shift, lr=0.1), hessian_extremes]


def compute_loss(output):
    return (output + 1).sin().mean()


def compute_loss_and_gradient(model, x, f, updates=None):
    """Evaluate with `updates` added to the named parameters. Restore them and the RNG state."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    initial_state = copy.deepcopy(model.state_dict())
    for name, update in (updates or {}).items():
        trainable[name].data.add_(update)
    with torch.random.fork_rng():
        loss = f(model(*(tensor.clone() for tensor in (x if isinstance(x, tuple) else [x]))))
    grads = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
    model.load_state_dict(initial_state)
    return loss.item(), dict(zip(trainable, grads, strict=True))


def flatten_gradients(gradients, names=None):
    return torch.cat([gradients[name].flatten() for name in names or gradients])


def assert_line_matches(line, model, x, f, rel):
    loss, g = compute_loss_and_gradient(model, x, f)
    losses, changes, betas = [], [], []
    for a in line.multiples:
        updates = {name: -a * line.lr * grad for name, grad in g.items()}
        updated_loss, updated_g = compute_loss_and_gradient(model, x, f, updates)
        losses.append(updated_loss)
        changes.append((flatten_gradients(updated_g) - flatten_gradients(g)).norm().item())
        betas.append(changes[-1] / flatten_gradients(updates).norm().item())
    approx = partial(pytest.approx, rel=rel, abs=0)
    assert (line.loss, *line.losses) == approx((loss, *losses))
    assert line.gradient_changes == approx(changes)
    assert line.loss_range == approx((min(losses), max(losses)))
    assert line.gradient_predictiveness == approx((min(changes), max(changes)))
    assert line.effective_beta == approx(max(betas))


def assert_shift_matches(shift, model, x, lr, layers, rel=1e-8):
    """`layers` maps each layer to its parameter names, in execution order."""
    assert list(shift.distance) == list(shift.cosine) == list(layers)
    g, updates = compute_loss_and_gradient(model, x, compute_loss)[1], {}
    for layer, names in layers.items():
        old, new = (
            flatten_gradients(g, names),
            flatten_gradients(compute_loss_and_gradient(model, x, compute_loss, updates)[1], names),
        )
        assert shift.distance[layer] == pytest.approx((old - new).norm().item(), rel=rel, abs=0)
        assert shift.cosine[layer] == pytest.approx(F.cosine_similarity(old, new, 0).item(), rel)
        assert shift.gradient_norm[layer] == pytest.approx(old.norm().item(), rel)
        updates |= {name: -lr * g[name] for name in names}


def assert_hessian_matches(curvature, model, x, f, rtol):
    """Compare with central differences of the gradient, which need no double backward."""
    columns = []
    for name, grad in compute_loss_and_gradient(model, x, f)[1].items():
        for basis_vector in torch.eye(grad.numel(), dtype=torch.float64):
            plus, minus = (
                flatten_gradients(
                    compute_loss_and_gradient(
                        model, x, f, {name: h * basis_vector.view(grad.shape)}
                    )[1]
                )
                for h in (1e-6, -1e-6)
            )
            columns.append((plus - minus) / 2e-6)
    spectrum = torch.linalg.eigvalsh(torch.stack(columns))
    expected = pytest.approx(spectrum[[0, -1]].tolist(), abs=rtol * spectrum.abs().max().item())
    assert [curvature.smallest, curvature.largest] == expected


def get_parameter_names(*layers):
    return {layer: [f"{layer}.weight", f"{layer}.bias"] for layer in layers}


def build_model_case(name):
    case = build_case(name)
    return case.model.train(), case.make_inputs(), lambda output: case.f(output).mean()


@pytest.mark.parametrize(
    "name",
    [
        name if index % 3 == 0 else pytest.param(name, marks=pytest.mark.exhaustive)
        for index, name in enumerate(CASES)
    ],
)
def test_model_case_matches_reference_without_side_effects(name):
    model, x, f = build_model_case(name)
    initial_state = snapshot_model(model)
    line = along_gradient(model, x, f=f, lr=0.1, multiples=[2, 0.5])
    assert next(iter(covariate_shift(model, x, f=f, lr=0.1).distance.values())) == 0
    assert hessian_extremes(model, x, f=f, tolerance=0.01).kind == "not a critical point"
    assert snapshot_model(model) == initial_state
    assert_line_matches(line, model, x, f, 1e-8)


@pytest.mark.parametrize(
    "name",
    [
        "weight_norm",
        pytest.param("old_weight_norm", marks=pytest.mark.exhaustive),
        "tied_weights",
        "batch_norm",
        "dropout",
        "in_place",
        "frozen_parameters",
        "unused_parameters",
        "checkpointed",
        "custom_function",
    ],
)
def test_hessian_extremes_match_finite_differences(name):
    model, x, f = build_model_case(name)
    assert_hessian_matches(hessian_extremes(model, x, f=f, tolerance=1e-7), model, x, f, 1e-6)


def test_float32_attention_hessian_matches_finite_differences():
    model = nn.TransformerEncoderLayer(4, 2, 2, 0, F.gelu, batch_first=True, norm_first=True)
    x = torch.randn(3, 5, 4)
    curvature = hessian_extremes(model, x, f=compute_loss)
    assert_hessian_matches(curvature, model.double(), x.double(), compute_loss, 1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_training_mode_is_kept_and_every_pass_uses_same_rng_state(training):
    model = ineq.MLP([4, 6, 3], "tanh", norm=NoisyBatchNorm1d, dropout=0.3)
    model, x = model.double().train(training), torch.randn(9, 4).double()
    assert_line_matches(
        along_gradient(model, x, f=compute_loss, lr=0.1), model, x, compute_loss, 1e-8
    )
    shift = covariate_shift(model, x, f=compute_loss, lr=0.1)
    assert_shift_matches(shift, model, x, 0.1, get_parameter_names("0", "1", "4"))


@pytest.mark.parametrize("lr", [1, 1e-2, 1e-4, 1e-7])
def test_float32_model_is_accurate_at_small_learning_rates(lr):
    model, x = ineq.MLP([4, 6, 6, 3], "tanh"), torch.randn(9, 4)
    line, shift = (
        along_gradient(model, x, f=compute_loss, lr=lr),
        covariate_shift(model, x, f=compute_loss, lr=lr),
    )
    assert_line_matches(line, model.double(), x.double(), compute_loss, 1e-3)
    assert_shift_matches(shift, model, x.double(), lr, get_parameter_names("0", "2", "4"), 1e-3)


def test_float32_overflow_falls_back_to_float64():
    model, x = ineq.MLP([2] * 9, "identity", init="orthogonal"), torch.randn(9, 2)
    line = along_gradient(model, x, f=torch.norm, lr=1e6)
    assert line.loss_range[1] > torch.finfo(torch.float32).max
    assert_line_matches(line, model.double(), x.double(), torch.norm, 1e-8)


def build_reversed_model():
    """Return a model whose layers are registered in reverse execution order."""
    layers = {name: Linear(4, 4) for name in ("unused", "c", "b", "a")}
    return Net(lambda m, x: m.c(m.b(m.a(x).tanh()).tanh()), **layers).double()


def test_layers_are_updated_in_execution_order():
    model, x = build_reversed_model(), torch.randn(9, 4).double()
    shift = covariate_shift(model, x, f=compute_loss, lr=0.5)
    assert_shift_matches(shift, model, x, 0.5, get_parameter_names("a", "b", "c"))
    assert str(shift).splitlines()[1].split()[2:] == ["0", "1.0000"]
    subset = covariate_shift(model, x, f=compute_loss, lr=0.5, layers=["c"])
    assert subset.distance == {"c": shift.distance["c"]}


def test_tied_frozen_and_parametrized_layers_match_reference():
    model, x = build_reversed_model(), torch.randn(9, 4).double()
    model.c.weight = model.a.weight  # torch names it after c, which is registered first.
    parametrizations.weight_norm(model.b).bias.requires_grad_(False)
    layers = {
        "a": ["c.weight", "a.bias"],
        "b": [f"b.parametrizations.weight.original{i}" for i in (0, 1)],
        "c": ["c.bias"],
    }
    assert_shift_matches(covariate_shift(model, x, f=compute_loss, lr=0.5), model, x, 0.5, layers)


def test_layers_accepts_blocks_and_parameter_list_items():
    def forward(m, x):
        return m.block((x @ m.weights[1]).tanh() @ m.weights[0])

    weights = nn.ParameterList(torch.randn(2, 4, 4).unbind())
    model = Net(
        forward, block=Sequential(Linear(4, 4), nn.Tanh(), Linear(4, 2)), weights=weights
    ).double()
    x = torch.randn(9, 4).double()
    layers = {name: [name] for name in ("weights.1", "weights.0")}
    layers["block"] = [f"block.{name}" for name, _ in model.block.named_parameters()]
    shift = covariate_shift(model, x, f=compute_loss, lr=0.5, layers=reversed(layers))
    assert_shift_matches(shift, model, x, 0.5, layers)


def test_cosine_of_zero_gradient_is_nan():
    model = Sequential(Linear(4, 3), Linear(3, 2))
    nn.init.zeros_(model[1].weight)
    shift = covariate_shift(model, torch.randn(9, 4), f=compute_loss, lr=0.1)
    assert shift.distance == {"0": 0, "1": 0}
    assert math.isnan(shift.cosine["0"]) and shift.cosine["1"] == 1


@pytest.mark.parametrize("sparse", [False, True])
def test_integer_inputs_match_reference(sparse):
    model, ids = (
        Sequential(nn.Embedding(9, 4, sparse=sparse), Linear(4, 2)).double(),
        torch.randint(9, (8, 3)),
    )
    line, curvature = (
        along_gradient(model, ids, f=compute_loss, lr=0.1),
        hessian_extremes(model, ids, f=compute_loss),
    )
    model[0].sparse = False
    assert_line_matches(line, model, ids, compute_loss, 1e-8)
    assert_hessian_matches(curvature, model, ids, compute_loss, 1e-4)


@pytest.mark.parametrize(
    ("eigenvalues", "theta", "kind"),
    [
        ([2], 0.0, "minimum"),
        ([3, 3, 3], 0.0, "minimum"),
        (torch.linspace(0.01, 5, 200).tolist(), 0.0, "minimum"),
        ([-1, -2, -7], 0.0, "maximum"),
        ([-0.01, 0, 4], 0.0, "saddle"),
        ([-5, 5], 0.0, "saddle"),
        ([0, 1, 2], 0.0, "undecided"),
        ([-2, -1, 0], 0.0, "undecided"),
        ([0, 0], 0.0, "undecided"),
        ([1, 2], 0.01, "not a critical point"),
    ],
)
@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (1e-12, torch.float32),
        (1e12, torch.float32),
        (1, torch.float64),
        pytest.param(1, torch.float32, marks=pytest.mark.exhaustive),
        pytest.param(1e-12, torch.float64, marks=pytest.mark.exhaustive),
        pytest.param(1e12, torch.float64, marks=pytest.mark.exhaustive),
    ],
)
def test_quadratic_has_expected_extremes_and_kind(eigenvalues, theta, kind, scale, dtype):
    spectrum = [scale * value for value in eigenvalues]
    curvature = hessian_extremes(*make_quadratic(spectrum, theta, dtype), f=torch.sum)
    expected = pytest.approx([min(spectrum), max(spectrum)], abs=1e-4 * max(map(abs, spectrum)))
    assert [curvature.smallest, curvature.largest] == expected
    assert curvature.kind == kind


def test_tolerances_determine_kind_of_borderline_points():
    def classify_point(*case, **options):
        return hessian_extremes(*case, f=torch.sum, **options).kind

    assert classify_point(*make_quadratic([-1e-6, 1])) == "undecided"
    assert classify_point(*make_quadratic([-1e-6, 1]), tolerance=1e-8) == "saddle"
    assert classify_point(*make_quadratic([1, 2], 0.01), gradient_tolerance=0.1) == "minimum"
    ill_conditioned = Net(lambda m, x: m.theta @ x @ m.theta, theta=torch.tensor([0.0, 0, 1]))
    assert (
        classify_point(ill_conditioned, torch.tensor([1e7, -1e7, 1]).diag())
        == "not a critical point"
    )
    assert classify_point(*make_quadratic([-1, 2], 1e-7)) == "saddle"
    assert classify_point(Linear(2, 1), torch.ones(3, 2)) == "not a critical point"


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_result_is_unchanged_with_grad_disabled(measure, grad_mode):
    model, x, y = ineq.MLP([4, 6, 3], norm="batch"), torch.randn(9, 4), torch.randint(3, (9,))
    expected = measure(model, x, y, f=F.cross_entropy)
    with grad_mode():
        assert measure(model, x.clone(), y.clone(), f=nn.CrossEntropyLoss()) == expected


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


LINE, SHIFT, HESSIAN = MEASURES


@pytest.mark.parametrize(
    ("measure", "options", "message"),
    [
        *((measure, {"f": lambda u: u[:, 0]}, "not a scalar loss") for measure in MEASURES),
        *((measure, {"f": lambda u: (0 * u).sqrt().sum()}, "is NaN") for measure in MEASURES),
        *((LINE, {"lr": lr}, "lr is") for lr in (0, -1, math.nan, "0.1", None)),
        *((LINE, {"multiples": value}, "multiples is") for value in ([], 3, [1, 0])),
        (LINE, {"f": lambda u: 0 * u.sum()}, "within the parameters' rounding error"),
        (LINE, {"lr": 1e300, "f": torch.norm}, "smaller lr"),
        (SHIFT, {"layers": ["1"]}, r"Choose from \['0', '2'\]"),
        (SHIFT, {"layers": []}, "layers is empty"),
        (HESSIAN, {"tolerance": 1}, "tolerance is"),
        (HESSIAN, {"gradient_tolerance": -1}, "gradient_tolerance is"),
        (HESSIAN, {"max_steps": 2}, "did not converge"),
        (HESSIAN, {"f": lambda u: compute_loss(Cube.apply(u))}, "custom function Cube"),
    ],
)
def test_invalid_input_raises_without_side_effects(measure, options, message):
    model, x = ineq.MLP([4, 6, 3], "tanh"), torch.randn(9, 4)
    initial_state = snapshot_model(model)
    with pytest.raises(ineq.IneqError, match=message):
        measure(model, x, **{"f": compute_loss} | options)
    assert snapshot_model(model) == initial_state


class GradientReversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_hessian_extremes_raises_on_gradient_reversal():
    model = Net(lambda m, x: m.b(GradientReversal.apply(m.a(x))), a=Linear(4, 4), b=Linear(4, 4))
    with pytest.raises(ineq.IneqError, match="custom function GradientReversal"):
        hessian_extremes(model, torch.randn(9, 4), f=lambda u: u.square().sum())


def test_hessian_extremes_are_correct_at_onednn_matmul_size():
    model, x = Linear(256, 256, bias=False), torch.randn(300, 256)
    curvature = hessian_extremes(model, x, f=lambda u: u.square().sum() / 2, tolerance=1e-3)
    low, high = torch.linalg.eigvalsh(x.double().T @ x.double())[[0, -1]].tolist()
    assert [curvature.smallest, curvature.largest] == pytest.approx([low, high], abs=1e-3 * high)


@pytest.mark.parametrize("measure", [*MEASURES, ineq.batchnorm.check])
def test_reentrant_checkpoint_raises(measure):
    def forward(m, x):
        return m.last(checkpoint(m.first, x.requires_grad_(), use_reentrant=True))

    with pytest.raises(ineq.IneqError, match="use_reentrant=False"):
        measure(
            Net(forward, first=Linear(4, 4), last=nn.BatchNorm1d(4)),
            torch.randn(9, 4),
            f=compute_loss,
        )


@pytest.mark.parametrize("measure", MEASURES)
def test_frozen_model_raises(measure):
    with pytest.raises(ineq.IneqError, match="No parameter"):
        measure(Linear(4, 3).requires_grad_(False), torch.randn(9, 4), f=compute_loss)
