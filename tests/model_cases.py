"""Named models with edge-case structures, which every feature is tested against."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import ineq
from tests.oracle import record_call


@dataclass
class Case:
    """A model, its input shapes, and the terms that the bound must include.

    `terms` has one token per affine call, which lists the included terms: "wb", "w", "b" or "-".
    The token of a call with an excluded term ends in "!", and its exclusion reason must contain
    `reason`.
    """

    model: nn.Module
    terms: str
    reason: str = ""
    shapes: tuple = ((4,),)
    select_output: Callable = field(default=lambda output: output)
    x: object = None

    def make_inputs(self, batch_size=6):
        if self.x is not None:
            return self.x(batch_size)
        generator = torch.Generator().manual_seed(batch_size)
        tensors = [
            torch.randn(batch_size, *shape, generator=generator, dtype=torch.float64)
            for shape in self.shapes
        ]
        tensors = [tensor.to(next(self.model.parameters()).dtype) for tensor in tensors]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def f(self, output):
        u = self.select_output(output).flatten(1)
        return (u * torch.arange(1, u.shape[1] + 1, device=u.device)).sin().sum(1)


class Net(nn.Module):
    """A module built from a function `forward(self, *inputs)` and keyword attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, attribute in attributes.items():
            setattr(
                self,
                name,
                nn.Parameter(attribute) if type(attribute) is torch.Tensor else attribute,
            )

    def forward(self, *inputs):
        return self.function(self, *inputs)


CASES = {}
# One model of each structure, for properties that follow from values tested on every model.
REPRESENTATIVE_NAMES = [
    *("plain", "no_bias", "pre_norm_residual", "skip_over_everything", "gated", "tied_weights"),
    *("weight_norm", "over_tokens", "in_place", "batch_norm", "dead_layer", "two_inputs"),
    *("tuple_output", "squeezed_output", "checkpointed", "recurrent_stem", "tied_lookup"),
    *("transposed_convolution", "samples_as_columns", "routed_experts"),
]
Linear, Sequential, randn = nn.Linear, nn.Sequential, torch.randn


def register_case(factory):
    CASES[factory.__name__] = factory
    return factory


def build_case(name, dtype=torch.float64):
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.manual_seed(0)
        model_case = CASES[name]()
    model_case.model.to(dtype).eval()
    return model_case


def randomize_state(module):
    """Randomize `module`. The initial scale 1 and shift 0 of a norm would hide a wrong formula."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return module


def build_chain(*hidden_layers):
    return Sequential(Linear(4, 5), *hidden_layers, Linear(5, 3))


@register_case
def plain():
    return Case(ineq.MLP([4, 7, 5, 3], "tanh"), "wb wb wb")


@register_case
def no_bias():
    return Case(ineq.MLP([4, 6, 3], "gelu", bias=False), "w w")


@register_case
def residual_blocks():
    return Case(ineq.MLP([4, 5, 5, 5, 3], "silu", residual=True), "wb -! -! wb", "bypass")


@register_case
def pre_norm_residual():
    def forward(m, x):
        h = m.a(x)
        return m.d(h + m.c(F.gelu(m.b(m.norm(h)))))

    submodules = {"norm": randomize_state(nn.LayerNorm(5)), "b": Linear(5, 9), "c": Linear(9, 5)}
    return Case(Net(forward, d=Linear(5, 3), a=Linear(4, 5), **submodules), "wb -! -! wb", "bypass")


@register_case
def input_skip():
    def forward(m, x):
        encoded = torch.cat([x, x.sin(), (2 * x).cos()], -1)
        return m.c(m.b(torch.cat([m.a(encoded).tanh(), encoded], -1)).tanh())

    return Case(
        Net(forward, a=Linear(12, 5), b=Linear(17, 5), c=Linear(5, 3)), "-! wb wb", "bypass"
    )


@register_case
def skip_over_everything():
    return Case(
        Net(lambda m, x: x + m.b(m.a(x).tanh()), a=Linear(4, 5), b=Linear(5, 4)), "-! -!", "bypass"
    )


@register_case
def gated():
    model = Net(
        lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), a=Linear(4, 5), b=Linear(4, 5), c=Linear(5, 3)
    )
    return Case(model, "-! -! wb", "bypass")


@register_case
def fused_gate():
    def forward(m, x):
        value, gate = m.a(x).chunk(2, -1)
        return m.b(value * gate.sigmoid())

    return Case(Net(forward, a=Linear(4, 10), b=Linear(5, 3)), "wb wb")


@register_case
def called_twice():
    shared_layer = Linear(5, 5)
    return Case(
        build_chain(shared_layer, nn.Tanh(), shared_layer, nn.Tanh()),
        "wb -! -! wb",
        "more than once",
    )


@register_case
def tied_weights():
    first, second = Linear(5, 5), Linear(5, 5)
    second.weight = first.weight
    return Case(build_chain(first, nn.Tanh(), second, nn.Tanh()), "wb b! b! wb", "more than once")


@register_case
def tied_autoencoder():
    def forward(m, x):
        h = m.encoder(x).tanh()
        return F.linear(*record_call(h, m.encoder.weight.t()), m.bias)

    return Case(Net(forward, encoder=Linear(4, 3), bias=randn(4)), "b! b!", "more than once")


@register_case
def weight_norm():
    return Case(
        build_chain(parametrizations.weight_norm(Linear(5, 5)), nn.Tanh()), "wb b! wb", "computed"
    )


@register_case
def old_weight_norm():
    return Case(build_chain(nn.utils.weight_norm(Linear(5, 5)), nn.Tanh()), "wb b! wb", "computed")


@register_case
def spectral_norm():
    return Case(
        build_chain(parametrizations.spectral_norm(Linear(5, 5)), nn.Tanh()), "wb b! wb", "computed"
    )


@register_case
def old_spectral_norm():
    layer = nn.utils.spectral_norm(Linear(5, 5))
    layer(randn(2, 5))
    return Case(build_chain(layer, nn.Tanh()), "wb b! wb", "computed")


@register_case
def pruned():
    layer = prune.l1_unstructured(Linear(5, 5), "weight", 0.4)
    return Case(build_chain(layer, nn.Tanh()), "wb b! wb", "computed")


@register_case
def over_tokens():
    model = Sequential(Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Flatten(), Linear(15, 3))
    return Case(model, "-! wb", "3 positions", shapes=((3, 4),))


@register_case
def over_few_wide_tokens():
    model = Sequential(Linear(9, 8), nn.ReLU(inplace=True), nn.Flatten(), Linear(16, 3))
    return Case(model, "-! wb", "2 positions", shapes=((2, 9),))


@register_case
def one_token():
    return Case(build_chain(nn.ReLU(inplace=True)), "wb wb", shapes=((1, 4),))


@register_case
def in_place():
    def forward(m, x):
        h = m.a(x.mul_(2).add_(1)).relu_()
        z = m.b(h)
        z *= 3
        return m.c(F.elu(z, inplace=True))

    return Case(Net(forward, a=Linear(4, 8), b=Linear(8, 5), c=Linear(5, 3)), "wb wb wb")


@register_case
def layer_norm():
    return Case(build_chain(randomize_state(nn.LayerNorm(5)), nn.Tanh()), "wb wb")


@register_case
def rms_norm():
    return Case(build_chain(randomize_state(nn.RMSNorm(5, eps=1e-6)), nn.Tanh()), "wb wb")


@register_case
def batch_norm():
    return Case(build_chain(randomize_state(nn.BatchNorm1d(5)), nn.Tanh()), "wb wb")


@register_case
def prelu():
    return Case(build_chain(nn.PReLU(5), Linear(5, 5), nn.PReLU()), "wb wb wb")


@register_case
def dropout():
    return Case(build_chain(nn.Tanh(), nn.Dropout(0.3)), "wb wb")


@register_case
def learned_scales():
    def forward(m, x):
        z = (m.a(x) * m.gain - m.shift) / m.temperature.exp()
        return m.b(z * (m.slope * z).sigmoid())

    scales = {"gain": randn(5), "shift": randn(1, 5), "temperature": randn(()), "slope": randn(1)}
    return Case(Net(forward, a=Linear(4, 5), b=Linear(5, 3), **scales), "wb wb")


@register_case
def learned_exponent():
    model = Net(
        lambda m, x: m.b(m.a(x).sigmoid() ** m.p),
        a=Linear(4, 5),
        b=Linear(5, 3),
        p=torch.rand(5) + 1,
    )
    return Case(model, "wb wb")


@register_case
def convolutional_stem():
    stem = [nn.Conv2d(2, 4, 3, 2, 2, 2), randomize_state(nn.GroupNorm(2, 4)), nn.Tanh()]
    stem += [nn.Conv2d(4, 4, 1, groups=2), randomize_state(nn.BatchNorm2d(4)), nn.MaxPool2d(2, 1)]
    return Case(
        Sequential(*stem, nn.Flatten(), Linear(16, 5), nn.Tanh(), Linear(5, 3)),
        "wb wb",
        shapes=((2, 5, 6),),
    )


@register_case
def image_input():
    return Case(
        Sequential(nn.Flatten(), Linear(12, 5), nn.Tanh(), Linear(5, 3)),
        "wb wb",
        shapes=((1, 3, 4),),
    )


@register_case
def functional():
    def forward(m, x):
        h = F.linear(*record_call(x, m.w1), m.b1).tanh()
        h = torch.addmm(m.b2, record_call(h, m.w2.T)[0], m.w2).tanh()
        h = (record_call(h, m.w3.T)[0] @ m.w3 + m.b3).tanh()
        h = (m.b4 + torch.einsum("ni,oi->no", *record_call(h, m.w4))).tanh()
        return (record_call(h, m.w5[None])[0] @ m.w5 + m.b5)[:, None]

    weights = {"w1": (5, 4), "w2": (5, 6), "w3": (6, 4), "w4": (3, 4), "w5": (3,)}
    biases = {"b1": (5,), "b2": (6,), "b3": (1, 4), "b4": (3,), "b5": ()}
    return Case(Net(forward, **{k: randn(s) / 2 for k, s in (weights | biases).items()}), "wb " * 5)


@register_case
def samples_as_columns():
    def forward(m, x):
        h = (m.w1 @ record_call(x, m.w1)[0].T + m.b1).tanh()
        record_call(h, m.w2)
        return (m.w2 @ h).T + m.b2

    return Case(Net(forward, w1=randn(6, 4), b1=randn(6, 1), w2=randn(3, 6), b2=randn(3)), "wb wb")


@register_case
def fourier_features():
    def forward(m, x):
        phases = record_call(x, m.frequencies.T)[0] @ m.frequencies
        return m.a(torch.cat([phases.sin(), phases.cos()], 1))

    model = Net(forward, a=Linear(10, 3))
    model.register_buffer("frequencies", randn(4, 5))
    return Case(model, "-! wb", "not a parameter")


@register_case
def unused_parameters():
    return Case(
        Net(lambda m, x: m.a(x).tanh(), a=Linear(4, 3), spare=Linear(4, 4), lone=randn(2)), "wb"
    )


@register_case
def frozen_parameters():
    model = build_chain(nn.Tanh())
    model[0].requires_grad_(False)
    return Case(model, "wb wb")


@register_case
def dead_layer():
    model = build_chain(nn.ReLU())
    model[0].bias.data.fill_(-100)
    return Case(model, "wb wb")


@register_case
def zero_matrix():
    model = build_chain(nn.Tanh(), Linear(5, 5), nn.Tanh())
    model[2].weight.data.zero_()
    return Case(model, "wb wb wb")


@register_case
def two_inputs():
    model = Net(
        lambda m, state, action: m.net(torch.cat([state, action], 1)), net=build_chain(nn.Tanh())
    )
    return Case(model, "wb wb", shapes=((3,), (1,)))


@register_case
def categorical_input():
    def forward(m, x, category):
        return m.net(torch.cat([x, m.table(category).flatten(1)], 1))

    def make_inputs(batch_size):
        x = torch.linspace(-1, 1, 2 * batch_size, dtype=model.table.weight.dtype).view(
            batch_size, 2
        )
        return x, torch.arange(3 * batch_size).view(batch_size, 3) ** 2 % 5

    model = Net(forward, table=nn.Embedding(5, 2), net=ineq.MLP([8, 5, 3], "tanh"))
    return Case(model, "wb wb", x=make_inputs)


def build_two_head_model(combine):
    def forward(m, x):
        h = m.trunk(x).tanh()
        return combine(m.actor(h), m.critic(h))

    return Net(forward, trunk=Linear(4, 5), actor=Linear(5, 3), critic=Linear(5, 1))


@register_case
def tuple_output():
    model = build_two_head_model(lambda a, b: (a, b))
    return Case(model, "wb -! -!", "bypass", select_output=lambda output: torch.cat(output, 1))


@register_case
def dict_output_with_one_head_read():
    model = build_two_head_model(lambda a, b: {"logits": a, "value": b, "tag": "text"})
    return Case(model, "wb wb -!", "not on a path", select_output=lambda output: output["logits"])


@register_case
def features_beside_logits():
    model = Net(lambda m, x: (h := m.a(x).tanh(), m.b(h)), a=Linear(4, 5), b=Linear(5, 3))
    return Case(model, "wb -!", "bypass", select_output=lambda output: torch.cat(output, 1))


@register_case
def softmax_output():
    return Case(ineq.MLP([4, 5, 3], "tanh", output_activation="softmax"), "wb wb")


@register_case
def squeezed_output():
    model = Net(lambda m, x: m.net(x).squeeze(), net=ineq.MLP([4, 5, 1], "tanh"))
    return Case(model, "wb wb", select_output=lambda output: output.view(-1, 1))


@register_case
def checkpointed():
    def forward(m, x):
        return m.b(checkpoint(lambda h: m.a(h).tanh(), x, use_reentrant=False))

    return Case(Net(forward, a=Linear(4, 5), b=Linear(5, 3)), "wb wb")


class Roll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z + z.roll(1, -1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient + gradient.roll(-1, -1)


@register_case
def custom_function():
    return Case(
        Net(lambda m, x: m.b(Roll.apply(m.a(x)).tanh()), a=Linear(4, 5), b=Linear(5, 3)), "wb wb"
    )


@register_case
def recurrent_stem():
    model = Net(
        lambda m, x: m.a(m.rnn(x)[0][:, -1]), rnn=nn.GRU(2, 3, batch_first=True), a=Linear(3, 3)
    )
    return Case(model, "... wb", shapes=((3, 2),))


@register_case
def complex_filter():
    def forward(m, x):
        spectrum = torch.fft.rfft(m.a(x)) * torch.complex(*m.filter.T)
        return m.b(torch.fft.irfft(spectrum) + spectrum.abs().sum(1, keepdim=True))

    return Case(Net(forward, a=Linear(4, 8), b=Linear(8, 3), filter=randn(5, 2)), "wb wb")


@register_case
def one_step_in_float64():
    def forward(m, x):
        return m.b(m.a(x).double().softmax(1).to(x.dtype))

    return Case(Net(forward, a=Linear(4, 5), b=Linear(5, 3)), "wb wb")


@register_case
def normalised_prototypes():
    def forward(m, x):
        return F.linear(*record_call(m.a(x).tanh(), m.norm(m.prototypes)))

    submodules = {
        "a": Linear(4, 5),
        "norm": randomize_state(nn.LayerNorm(5)),
        "prototypes": randn(3, 5),
    }
    return Case(Net(forward, **submodules), "wb -!", "computed")


@register_case
def inspects_its_parameters():
    def forward(m, x):
        gain = m.gain.exp() if isinstance(m.gain, nn.Parameter) else m.gain
        return m.a(x / m.a.weight.fan).sigmoid() ** gain

    model = Net(forward, a=Linear(4, 3), gain=torch.tensor(0.3))
    model.a.weight.fan = 2.0
    return Case(model, "wb")


@register_case
def recurrent_stem_under_a_zero_head():
    def forward(m, x):
        return m.head(m.a(m.rnn(x)[0][:, -1]).tanh())

    model = Net(forward, rnn=nn.GRU(2, 3, batch_first=True), a=Linear(3, 3), head=Linear(3, 3))
    model.head.weight.data.zero_()
    return Case(model, "... wb wb", shapes=((2, 2),))


@register_case
def lstm_stem():
    def forward(m, x):
        return m.a(m.rnn(x.transpose(0, 1))[0][-1])

    return Case(
        Net(forward, rnn=nn.LSTM(4, 4, bidirectional=True), a=Linear(8, 3)),
        "... wb",
        shapes=((4, 4),),
    )


@register_case
def attention_stem():
    block = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    return Case(Sequential(block, nn.Flatten(), Linear(16, 3)), "... wb", shapes=((4, 4),))


@register_case
def transposed_convolution():
    stem = nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), nn.Hardsigmoid(), nn.Conv1d(6, 9, 5, 3)
    return Case(Sequential(*stem, nn.Flatten(), Linear(18, 3)), "wb", shapes=((4, 4),))


@register_case
def distances_to_centres():
    model = Net(
        lambda m, x: m.b(torch.cdist(m.a(x), m.c)), a=Linear(4, 4), b=Linear(4, 3), c=randn(4, 4)
    )
    return Case(model, "wb wb")


@register_case
def tied_lookup():
    def forward(m, x, ids):
        h = m.a(x + m.table(ids).sum(1) + m.plain[ids[:, 0] - 2]).tanh()
        return F.linear(*record_call(h, m.table.weight))

    def make_inputs(batch_size):
        x = torch.linspace(-1, 1, 4 * batch_size, dtype=model.plain.dtype).view(batch_size, 4)
        return x, torch.arange(4 * batch_size).view(batch_size, 4) ** 2 % 7 % 4

    model = Net(forward, table=nn.Embedding(4, 4), plain=randn(4, 4), a=Linear(4, 4))
    return Case(model, "wb -!", "more than once", x=make_inputs)


# Each model below violates a condition of the bound in a way that a naive check would accept.


@register_case
def x_through_the_bias_slot():
    def forward(m, x):
        return m.a(torch.addmm(x, record_call(x, m.w.T)[0], m.w).tanh())

    return Case(Net(forward, w=randn(4, 4), a=Linear(4, 3)), "-! wb", "through its bias")


@register_case
def broadcast_bias():
    def forward(m, x):
        return m.a(torch.addmm(m.b, record_call(x, m.w.T)[0], m.w).tanh())

    return Case(Net(forward, w=randn(4, 5), b=randn(1), a=Linear(5, 3)), "w! wb", "several units")


@register_case
def scaled_addmm():
    def forward(m, x):
        return m.a(torch.addmm(m.b, record_call(x, m.w.T)[0], m.w, alpha=0.3, beta=0.2).tanh())

    return Case(Net(forward, w=randn(4, 5), b=randn(5), a=Linear(5, 3)), "-! wb", "alpha or beta")


@register_case
def one_transpose_used_twice():
    def forward(m, x):
        transposed = m.w.T
        h = (record_call(x, m.w)[0] @ transposed).tanh()
        return m.a(record_call(h, m.w)[0] @ transposed)

    return Case(Net(forward, w=randn(4, 4), a=Linear(4, 3)), "-! -! wb", "more than once")


@register_case
def force_field():
    def forward(m, x):
        with torch.enable_grad():
            x = x.requires_grad_()
            return -torch.autograd.grad(m.energy(x).sum(), x, create_graph=True)[0]

    return Case(Net(forward, energy=ineq.MLP([4, 5, 1], "tanh")), "b! ...", "more than once")


@register_case
def sorted_rows():
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.b(m.a(x[order])[order.argsort()].tanh())

    return Case(Net(forward, a=Linear(4, 5), b=Linear(5, 3)), "-! wb", "each sample in order")


@register_case
def routed_experts():
    def forward(m, x):
        h = x.new_zeros(len(x), 5)
        for expert, is_routed in (m.left, x[:, 0] < 0), (m.right, x[:, 0] >= 0):
            h[is_routed] = expert(x[is_routed])
        return m.a(h.tanh())

    return Case(Net(forward, left=Linear(4, 5), right=Linear(4, 5), a=Linear(5, 3)), "-! -! wb")
