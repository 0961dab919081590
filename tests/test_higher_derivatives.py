"""A penalty's weight gradient matches finite differences, or an error names the operation."""

import inspect

import opacus
import pytest
import torch
import torch.nn.functional as F
import torchdiffeq
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import ineq
from tests.model_cases import Net
from tests.oracle import assert_close


def assert_gradient_matches_finite_difference(compute_penalty, model):
    """Compare with a central difference along one random direction."""
    parameters = list(model.parameters())
    directions = [torch.randn_like(parameter) for parameter in parameters]

    def evaluate(step):
        originals = [parameter.data for parameter in parameters]
        for parameter, direction in zip(parameters, directions, strict=True):
            parameter.data = parameter.data + step * direction
        with torch.random.fork_rng():
            value = compute_penalty()
        value.backward()
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original
        return value.detach()

    model.zero_grad()
    evaluate(0)
    pairs = zip(parameters, directions, strict=True)
    actual = sum((p.grad * direction).sum() for p, direction in pairs if p.grad is not None)
    assert_close(actual, (evaluate(1e-6) - evaluate(-1e-6)) / 2e-6, 1e-5, atol=1e-8)


def build_model_with_layer(layer, **attributes):
    def forward(m, x):
        return m.last(F.adaptive_avg_pool1d(m.layer(m.first(x)).flatten(1), 4).sin())

    return Net(
        forward, first=nn.Linear(2, 4), layer=layer, last=nn.Linear(4, 1), **attributes
    ).double()


def wrap_as_module(function, **attributes):
    return Net(lambda m, h: function(h, *(getattr(m, name) for name in attributes)), **attributes)


ARGUMENTS = {"Threshold": (0.1, 0.5), "Softmax": (1,), "Softmin": (1,), "LogSoftmax": (1,)}
LAYERS = {
    name: lambda name=name: getattr(nn, name)(*ARGUMENTS.get(name, ()))
    for name in nn.modules.activation.__all__
    if name != "MultiheadAttention"
}
LAYERS |= {
    "MultiheadAttention": lambda: wrap_as_module(
        lambda h, attention: attention(h, h, h, need_weights=False)[0],
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "CausalBias": lambda: wrap_as_module(
        lambda h: F.scaled_dot_product_attention(
            h[:, None, 1:], h[:, None], h[:, None], causal_lower_right(1, 2)
        )
    ),
    "LayerNorm": lambda: nn.LayerNorm(4),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "GroupNorm": lambda: nn.GroupNorm(1, 2),
    "BatchNorm1d": lambda: nn.BatchNorm1d(2),
    "InstanceNorm1d": lambda: nn.InstanceNorm1d(2, affine=True),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "LSTM": lambda: wrap_as_module(lambda h, rnn: rnn(h)[0], rnn=nn.LSTM(4, 4, batch_first=True)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("order", [2, 3])
def test_every_activation_has_correct_higher_derivatives(name, order):
    model, x = build_model_with_layer(LAYERS[name]()), 2 * torch.randn(3, 2, 2).double()

    def compute_penalty():
        with ineq.record(model) as step:
            output = model(x.requires_grad_())
            if order == 3:
                output = torch.autograd.grad(output.sum(), x, create_graph=True)[0]
            loss = output.square().mean()
        return step.penalty(loss) + step.penalty(loss, kind="batch")

    assert_gradient_matches_finite_difference(compute_penalty, model)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("scale", [0, 1e3])
def test_every_activation_has_finite_gradients_at_zero_and_in_saturation(name, scale):
    model = build_model_with_layer(LAYERS[name]()).float()
    model.first.bias.data.zero_()
    ineq.penalty(model, scale * torch.randn(3, 2, 2)).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def make_loss_arguments(name, u):
    labels, signs = torch.tensor([0, 1, 3]), torch.tensor([1.0, -1.0, 1.0]).double()
    probabilities = torch.linspace(0.1, 0.9, 12).double().view(3, 4)
    lengths = torch.ones(3, dtype=torch.long)
    if "Triplet" in name:
        return u, u.sin(), probabilities
    return {
        "BCELoss": (u.sigmoid(), probabilities),
        "CTCLoss": (u.log_softmax(1)[None], labels.clamp_min(1)[:, None], lengths, lengths),
        "CosineEmbeddingLoss": (u, u.square(), signs),
        "GaussianNLLLoss": (u, probabilities, u.exp()),
        "HingeEmbeddingLoss": (u, signs[:, None].expand(3, 4)),
        "MarginRankingLoss": (u[:, 0], u[:, 1], signs),
        "MultiLabelMarginLoss": (u, torch.tensor([[0, 2, -1, 0]] * 3)),
    }.get(name, (u, labels if name.endswith(CLASS_LOSSES) else probabilities))


CLASS_LOSSES = "CrossEntropyLoss", "NLLLoss", "MultiMarginLoss", "WithLoss"
LOSSES = [name for name in dir(nn) if name.endswith("Loss")]
LOSS_ARGUMENTS = {"LinearCrossEntropyLoss": (4, 4), "AdaptiveLogSoftmaxWithLoss": (4, 4, [2], 1)}
UNSUPPORTED_LOSSES = {"CTCLoss": "ctc_loss", "MultiLabelMarginLoss": "multilabel_margin_loss"}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_loss_has_correct_second_derivative_or_is_rejected(name, reduction):
    model, x = ineq.MLP([2, 5, 4], "tanh").double(), torch.randn(3, 2).double()
    loss_class = getattr(nn, name)
    accepted_parameters = inspect.signature(loss_class).parameters
    options = {"reduction": reduction}
    if "options" in accepted_parameters:
        options["options"] = nn.LinearCrossEntropyOptions()
    options = {key: value for key, value in options.items() if key in accepted_parameters}
    criterion = loss_class(*LOSS_ARGUMENTS.get(name, ()), **options).double()

    def compute_penalty():
        with ineq.record(model) as step:
            u = model(x)
            arguments = (u, u.detach().round().exp()) if "Poisson" in name else None
            loss = criterion(*arguments or make_loss_arguments(name, u))
        loss = getattr(loss, "loss", loss)
        return step.penalty(loss) + step.penalty(loss, kind="parameter")

    if name in UNSUPPORTED_LOSSES:
        with pytest.raises(ineq.IneqError, match=UNSUPPORTED_LOSSES[name]):
            compute_penalty()
    else:
        assert_gradient_matches_finite_difference(compute_penalty, model)


NORMS = {
    "norm": lambda h: h.norm(dim=1),
    "cubic norm": lambda h: torch.linalg.vector_norm(h, 3, 1),
    "matrix norm": lambda h: torch.linalg.norm(h.view(-1, 2, 2), dim=(1, 2)),
    "normalize": lambda h: F.normalize(h, eps=1e-3).sum(1),
    "cosine": lambda h: F.cosine_similarity(h, h.sin(), eps=1e-3),
    "pairwise": lambda h: F.pairwise_distance(h, 2 * h, eps=0),
    "dist": lambda h: torch.stack([row.dist(2 * row) for row in h]),
    "std": lambda h: h.std(1),
    "cdist": lambda h: torch.cdist(h, h.new_zeros(1, 4))[:, 0],
    "long cdist": lambda h: torch.cdist(h, h.new_zeros(30, 4)).mean(1),
    "pdist": lambda h: torch.cat([F.pdist(torch.stack([row, 2 * row])) for row in h]),
    "lp_pool": lambda h: F.lp_pool1d(h[:, None], 2, 4).flatten(),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
def test_gradient_is_correct_through_the_norm_of_a_zero_vector(name, kind):
    def forward(m, x, mask):
        return m.last(NORMS[name](m.first(x) * mask[:, None])[:, None]).tanh()

    model = Net(forward, first=nn.Linear(2, 4), last=nn.Linear(1, 1)).double()
    x = torch.randn(3, 2).double(), torch.tensor([True, False, True])
    assert_gradient_matches_finite_difference(lambda: ineq.penalty(model, x, kind=kind), model)


@pytest.mark.parametrize("differentiate", ["autograd", "jacrev", "jacfwd"])
def test_model_that_differentiates_layer_norm_has_a_correct_penalty(differentiate):
    def forward(m, x):
        if differentiate == "autograd":
            return torch.autograd.grad(m.energy(x).sum(), x, create_graph=True)[0]
        return torch.vmap(getattr(torch.func, differentiate)(m.energy))(x)

    model = Net(forward, energy=ineq.MLP([2, 5, 1], "tanh", norm="layer")).double()
    x = torch.randn(3, 2).double()
    assert_gradient_matches_finite_difference(lambda: ineq.penalty(model, x), model)


def test_layer_norm_differentiated_after_record_block_is_rejected():
    model, x = ineq.MLP([2, 5, 1], "tanh", norm="layer"), torch.randn(3, 2, requires_grad=True)
    with ineq.record(model) as step:
        output = model(x)
    (input_gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    with pytest.raises(ineq.IneqError, match="LayerNorm, whose third derivative"):
        step.penalty(input_gradient.square().mean())


def make_sine(save, differentiate):
    def forward(ctx, z):
        ctx.save_for_backward(save(z))
        return z.sin()

    def backward(ctx, gradient):
        return differentiate(gradient, *ctx.saved_tensors)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Sine", (torch.autograd.Function,), methods).apply


BROKEN_FUNCTIONS = {
    "saved slope": make_sine(torch.cos, torch.mul),
    "detached input": make_sine(lambda z: z, lambda g, z: g * z.detach().cos()),
    "no_grad": make_sine(lambda z: z, torch.no_grad()(lambda g, z: g * z.cos())),
    "in place": make_sine(lambda z: z, lambda g, z: g * z.cos().exp().log_()),
    "once differentiable": make_sine(
        lambda z: z,
        lambda g, z: torch.autograd.function.once_differentiable(lambda _, g: g * z.cos())(None, g),
    ),
}


@pytest.mark.parametrize("name", BROKEN_FUNCTIONS)
@pytest.mark.parametrize("is_in_model", [False, True])
def test_custom_function_without_second_derivative_is_rejected(name, is_in_model):
    functions = BROKEN_FUNCTIONS[name], torch.sin
    inner, outer = functions if is_in_model else reversed(functions)
    model = build_model_with_layer(wrap_as_module(inner))
    with pytest.raises(ineq.IneqError, match="function Sine"), ineq.record(model) as step:
        step.penalty(outer(model(torch.randn(3, 2, 2).double())).mean())


def test_differentiable_custom_function_in_a_recorded_loss_is_accepted():
    sine = make_sine(lambda z: z, lambda g, z: g * z.cos())
    model, x = ineq.MLP([2, 5, 1], "tanh").double(), torch.randn(3, 2).double()

    def compute_penalty():
        with ineq.record(model) as step:
            return step.penalty(sine(model(x)).mean())

    assert_gradient_matches_finite_difference(compute_penalty, model)


def test_adjoint_solver_is_rejected():
    def forward(m, x):
        return torchdiffeq.odeint_adjoint(m.field, x, torch.tensor([0.0, 1.0]), method="rk4")[-1]

    field = Net(lambda m, _, y: m.a(y).tanh(), a=nn.Linear(2, 2))
    with pytest.raises(ineq.IneqError, match="OdeintAdjointMethod"):
        ineq.penalty(Net(forward, field=field).double(), torch.randn(3, 2).double())


@pytest.mark.parametrize("kind", ["parameter", "batch", "bound"])
def test_complex_parameter_is_rejected(kind):
    modes = torch.randn(3, dtype=torch.complex64)
    model = Net(lambda m, x: (m.a(x) * m.modes).abs(), a=nn.Linear(2, 3), modes=modes)
    with pytest.raises(ineq.IneqError, match="'modes' is complex"):
        ineq.penalty(model, torch.randn(3, 2), kind=kind)


def test_opacus_module_is_rejected():
    with pytest.raises(ineq.IneqError, match="Opacus"):
        ineq.penalty(opacus.GradSampleModule(nn.Linear(2, 1)), torch.randn(3, 2))


@pytest.mark.parametrize(
    "options", [{"kind": kind} for kind in ("parameter", "batch")] + [{"target": 1.0}]
)
def test_many_output_components_have_a_correct_gradient(options):
    model = Net(lambda m, x: m.net(x), net=ineq.MLP([2, 3, 40], output_activation="tanh")).double()
    model.stem, x = nn.Linear(2, 2).double(), torch.randn(3, 2).double()

    def compute_penalty():
        return model(x).mean() + ineq.penalty(model, model.stem(x), **options)

    assert_gradient_matches_finite_difference(compute_penalty, model)


def test_memory_of_the_jacobian_penalty_is_linear_in_the_outputs():
    def count_saved_elements(output_count):
        model, counts = ineq.MLP([2, 3, output_count], output_activation="tanh"), []

        def pack(tensor):
            counts.append(tensor.numel())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            ineq.penalty(model, torch.randn(8, 2))
        return sum(counts)

    assert count_saved_elements(400) < 10 * count_saved_elements(40)
