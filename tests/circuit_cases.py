"""Small models with manually specified circuits. Most dimensions are equal on purpose."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from examples.circuits import Block, LoRA, SwiGLU, build_mlp
from ineq.mlp import Residual
from tests.dense_circuit import Edge, connect_series
from tests.model_cases import Net, randomize_state

Linear, Sequential, randn = nn.Linear, nn.Sequential, torch.randn
D = 3  # The width, and also the number of tokens and of samples.
ROW, TOKENS = (D,), (D, D)
WEIGHT, BIAS = ("weight",), ("bias",)


@dataclass
class Case:
    model: nn.Module
    edges: list[Edge]
    shape: tuple = ROW
    exclusions: dict = field(
        default_factory=dict
    )  # Layer name -> substring of its exclusion reason.
    options: dict = field(default_factory=dict)
    ids: torch.Tensor | None = None  # A second input.
    select_output: Callable = field(default=lambda output: output)

    def f(self, output):
        u = self.select_output(output).flatten(1)
        return (u * torch.arange(1, u.shape[1] + 1) / 4).sin().sum(1)


CASES = {}


def register_case(factory):
    CASES[factory.__name__] = factory
    return factory


def build_case(name, dtype):
    """Return the case and its x, with the same values for either `dtype`."""
    torch.manual_seed(0)
    circuit_case = CASES[name]()
    circuit_case.model.to(dtype).eval()
    x = randn(D, *circuit_case.shape).to(dtype)
    return circuit_case, x if circuit_case.ids is None else (x, circuit_case.ids)


def connect_parallel(*names, start="x", end="out"):
    return [Edge(name, start, end) for name in names]


def make_layers(names, *sizes):
    return {name: Linear(*sizes or (D, D)) for name in names}


def append_head(function, **attributes):
    """Return a model that applies a linear head to the flattened output of `function`.

    The identity module `m.s` names the intermediate tensor.
    """

    def forward(m, *inputs):
        return m.head(m.s(function(m, *inputs)).flatten(1).tanh())

    return Net(
        forward,
        s=nn.Identity(),
        head=Linear(attributes.pop("element_count", D * D), 2),
        **attributes,
    )


def make_shift_edges(name):
    return connect_series(Edge(name, shifts="s"), "head")


# ---- Series and parallel


@register_case
def plain_chain():
    return Case(
        Sequential(Linear(D, 5), nn.Tanh(), Linear(5, 4, False), nn.GELU(), Linear(4, 2)),
        connect_series("0", "2", "4"),
    )


@register_case
def gate():
    return Case(SwiGLU(D, 4), [*connect_parallel("gate", "up", end="p"), Edge("down", "p", "out")])


@register_case
def two_heads():
    def forward(m, x):
        h = m.a(x).tanh()
        return m.b(h), m.c(h)

    edges = [Edge("a", "x", "p"), *connect_parallel("b", "c", start="p")]
    return Case(
        Net(forward, **make_layers("abc")), edges, select_output=lambda out: torch.cat(out, 1)
    )


@register_case
def bridge():
    def forward(m, x):
        p = m.a(x).tanh()
        return m.d(p) + m.e((m.b(x) + m.c(p)).tanh())

    endpoints = {"a": "xp", "b": "xq", "c": "pq", "d": ("p", "out"), "e": ("q", "out")}
    return Case(
        Net(forward, **make_layers("abcde")), [Edge(k, *pair) for k, pair in endpoints.items()]
    )


@register_case
def one_layer_split_into_gate_and_value():
    return Case(Sequential(Linear(D, 8), nn.GLU(), Linear(4, 2)), connect_series("0", "2"))


@register_case
def concatenated_skip():
    model = Net(
        lambda m, x: m.b(torch.cat([x, m.a(x).tanh()], 1)), a=Linear(D, D), b=Linear(2 * D, 2)
    )
    return Case(model, connect_series("b"), exclusions={"a": "shorts"})


@register_case
def dead_branch():
    model = Net(lambda m, x: m.a(x) + m.c((m.b(x) - 100).relu()), **make_layers("abc"))
    return Case(model, connect_series("a") + connect_series("b", "c"))


@register_case
def branch_dead_on_some_samples():
    model = Net(lambda m, x: m.a(x) + m.c(m.b(x).tanh() * (x[:, :1] > 0)), **make_layers("abc"))
    return Case(model, connect_series("a") + connect_series("b", "c"))


@register_case
def both_branches_dead():
    def forward(m, x):
        h = m.a(x)
        return m.b((h - 100).relu()) + m.c((h - 200).relu())

    return Case(
        Net(forward, **make_layers("abc")),
        [Edge("a", "x", "p"), *connect_parallel("b", "c", start="p")],
    )


# ---- Positions


@register_case
def tokens():
    return Case(build_mlp(D, 5, D), connect_series("0", "2"), TOKENS)


@register_case
def gated_tokens():
    circuit_case = gate()
    return Case(circuit_case.model, circuit_case.edges, TOKENS)


@register_case
def as_many_tokens_as_fan_in_and_bias():
    model = Sequential(Linear(D, D), nn.Tanh(), Linear(D, D, False))
    return Case(model, connect_series("0", "2"), (D + 1, D), {"2": "linearly dependent"})


@register_case
def repeated_token():
    model = append_head(lambda m, x: m.a(x[:, [0, 1, 0]]), a=Linear(D, D))
    return Case(model, connect_series("a", "head"), TOKENS, {"a": "linearly dependent"})


@register_case
def only_the_last_token_is_read():
    model = Net(lambda m, x: m.b(m.a(x).tanh())[:, -1], **make_layers("ab"))
    return Case(model, connect_series("a", "b"), (7, D))


@register_case
def masked_tokens():
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 0], [1, 0, 0, 0, 0]])
    model = Net(
        lambda m, x, mask: m.b(m.a(x).tanh()) * mask[..., None], a=Linear(D, 6), b=Linear(6, 2)
    )
    return Case(model, connect_series("a", "b"), (5, D), ids=mask)


@register_case
def time_first():
    def forward(m, x):
        return m.b(m.a(x.transpose(0, 1)).tanh().cumsum(0)).transpose(0, 1)

    return Case(Net(forward, **make_layers("ab")), connect_series("a", "b"), TOKENS)


@register_case
def token_mixing():
    return Case(
        Net(lambda m, x: m.b(m.a(x.mT).tanh().mT), **make_layers("ab")),
        connect_series("a", "b"),
        TOKENS,
    )


@register_case
def in_place_on_tokens():
    return Case(
        Sequential(Linear(D, 5), nn.SiLU(inplace=True), Linear(5, D)),
        connect_series("0", "2"),
        TOKENS,
    )


@register_case
def convolutions():
    first = nn.Conv2d(2, 4, (3, 2), stride=2, padding=(1, 0), dilation=(1, 2))
    model = Sequential(first, nn.Tanh(), nn.Conv2d(4, 2, 2), nn.Flatten(), nn.Tanh(), Linear(2, 2))
    return Case(model, connect_series("0", "2", "5"), (2, 3, 5))


@register_case
def convolution_padded_by_reflection():
    model = nn.Conv1d(D, D, 2, padding="same", padding_mode="reflect")
    return Case(Sequential(model), connect_series("0"), TOKENS)


@register_case
def convolutions_that_are_wires():
    first = nn.Conv1d(1, 2, 2), nn.Conv1d(2, 2, 4, groups=2), nn.ConvTranspose1d(2, 2, 2)
    model = Sequential(*first, nn.Flatten(), Linear(6, 2))
    return Case(
        model, connect_series("4"), (1, 6), {"0": "dependent", "1": "grouped", "2": "transposed"}
    )


# ---- Ties


@register_case
def layer_called_twice():
    return Case(Net(lambda m, x: m.a(m.a(x).tanh()), a=Linear(D, D)), connect_series("a", "a#2"))


@register_case
def siamese():
    return Case(
        Net(lambda m, x: m.a(x) * m.a(x.sin()), a=Linear(D, D)), connect_parallel("a", "a#2")
    )


def _make_tied_case(shape, width=D):
    model = Sequential(Linear(width, width), nn.Tanh(), Linear(width, width))
    model[2].weight = model[0].weight
    return Case(model, connect_series("0", "2"), shape)


@register_case
def tied_weights_with_own_biases():
    return _make_tied_case(ROW)


@register_case
def tied_weights_on_tokens():
    return _make_tied_case((2, 5), 5)


@register_case
def layer_called_twice_on_padded_tokens():
    model = Net(lambda m, x: m.a(m.a(x).tanh())[:, :2], a=Linear(4, 4))
    return Case(model, connect_series("a", "a#2"), (5, 4))


@register_case
def more_calls_than_fan_in():
    def forward(m, x):
        return m.b(m.a(m.a(m.a(x).tanh()).tanh()))

    return Case(
        Net(forward, **make_layers("ab", 1, 1)), connect_series("b"), (1,), {"a#3": "dependent"}
    )


@register_case
def transposed_tie():
    model = Net(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight), **make_layers("ab"))
    return Case(model, connect_series(Edge("a", roles=BIAS), "b"))


@register_case
def shared_bias():
    model = Sequential(Linear(D, D), nn.Tanh(), Linear(D, D))
    model[2].bias = model[0].bias
    return Case(model, connect_series(Edge("0", roles=WEIGHT), Edge("2", roles=WEIGHT)))


# ---- Shifts


@register_case
def position_embedding():
    return Case(append_head(lambda m, x: x + m.p, p=randn(1, D, D)), make_shift_edges("p"), TOKENS)


@register_case
def sliced_and_expanded_position_embedding():
    model = append_head(lambda m, x: m.p[:D].expand_as(x) - x, p=randn(5, D))
    return Case(model, make_shift_edges("p"), TOKENS)


@register_case
def time_first_position_embedding():
    model = append_head(lambda m, x: (x.transpose(0, 1) + m.p).transpose(0, 1), p=randn(D, 1, D))
    return Case(model, make_shift_edges("p"), TOKENS)


@register_case
def looked_up_positions():
    model = append_head(lambda m, x: x + m.p(torch.arange(D)), p=nn.Embedding(5, D))
    return Case(model, make_shift_edges("p"), TOKENS)


@register_case
def looked_up_ids():
    model = append_head(lambda m, x, ids: x + m.p(ids), p=nn.Embedding(5, D))
    return Case(
        model, make_shift_edges("p"), TOKENS, ids=torch.tensor([[0, 1, 2], [4, 2, 0], [1, 3, 2]])
    )


@register_case
def looked_up_scalars():
    model = append_head(lambda m, x, ids: x + m.p[ids], p=randn(9))
    return Case(model, make_shift_edges("p"), TOKENS, ids=torch.arange(27).view(D, D, D) % 9)


@register_case
def looked_up_matrices():
    model = append_head(lambda m, x, ids: x + m.p[ids], p=randn(5, D, D))
    return Case(model, make_shift_edges("p"), TOKENS, ids=torch.tensor([4, 0, 4]))


@register_case
def norms_at_one_position():
    model = Sequential(
        Linear(D, 4),
        randomize_state(nn.LayerNorm(4)),
        nn.Tanh(),
        randomize_state(nn.BatchNorm1d(4)),
    )
    return Case(model, connect_series("0", Edge("1", shifts="1"), Edge("3", shifts="3")))


@register_case
def layer_norm_over_all_tokens():
    model = append_head(lambda m, x: m.p(x), p=randomize_state(nn.LayerNorm(TOKENS)))
    return Case(model, make_shift_edges("p"), TOKENS)


NON_SHIFTS = {
    "along the tokens": (lambda m, x: x + m.p, randn(D)),
    "along the units": (lambda m, x: x + m.p, randn(D, 1)),
    "expanded": (lambda m, x: x + m.p.expand(D, D), randn(D)),
    "expanded, with the samples": (lambda m, x: x + m.p.expand_as(x), randn(D)),
    "repeated": (lambda m, x: x + m.p.repeat(D, 1), randn(D)),
    "used twice": (lambda m, x: (x + m.p).tanh() - m.p, randn(D, D)),
    "with its transpose": (lambda m, x: x + (m.p + m.p.T), randn(D, D)),
    "scaled": (lambda m, x: x + 0.1 * m.p, randn(D, D)),
    "scaled by alpha": (lambda m, x: torch.add(x, m.p, alpha=0.1), randn(D, D)),
    "in overlapping windows": (lambda m, x: x + m.p.unfold(0, D, 1), randn(5)),
    "with a repeated row": (lambda m, x: x + m.p[torch.tensor([0, 1, -3])], randn(D, D)),
    "with a padding row": (lambda m, x: x + m.p(torch.arange(D)), nn.Embedding(D, D, 0)),
    "by LayerNorm on tokens": (lambda m, x: m.p(x), nn.LayerNorm(D)),
    "by BatchNorm on tokens": (lambda m, x: m.p(x), nn.BatchNorm1d(D)),
    "by GroupNorm": (lambda m, x: m.p(x), nn.GroupNorm(1, D)),
}
NON_SHIFT_LOOKUPS = {
    "by repeated ids": (nn.Embedding(5, D), [[0, 1, 0], [2, 2, 2], [3, 4, 4]]),
    "by a padding id": (nn.Embedding(5, D, 1), [[0, 1, 2], [1, 2, 3], [3, 4, 1]]),
    "by one id for all tokens": (nn.Embedding(5, D), [[0], [1], [2]]),
}


def _make_non_shift_factory(function, p, ids=None):
    def factory():
        table = p.clone() if isinstance(p, torch.Tensor) else p.float()
        return Case(append_head(function, p=table), connect_series("head"), TOKENS, ids=ids)

    return factory


CASES |= {
    f"no shift {name}": _make_non_shift_factory(*attributes)
    for name, attributes in NON_SHIFTS.items()
}
CASES |= {
    f"no shift {name}": _make_non_shift_factory(
        lambda m, x, ids: x + m.p(ids), p, torch.tensor(ids)
    )
    for name, (p, ids) in NON_SHIFT_LOOKUPS.items()
}


# ---- Manually added biases


class ManualAffine(nn.Module):
    def __init__(self, function, *bias_shape):
        super().__init__()
        self.function = function
        self.weight, self.bias = nn.Parameter(randn(D, D)), nn.Parameter(randn(*bias_shape))

    def forward(self, h):
        return self.function(h, self.weight, self.bias)


def _make_manual_affine_factory(function, bias_shape, roles):
    return lambda: Case(
        Sequential(ManualAffine(function, *bias_shape)),
        connect_series(Edge("0", roles=roles)),
        TOKENS,
    )


def _multiply_columns(h, W):
    """Return W h with shape `[units, tokens × samples]`."""
    return W @ h.permute(2, 1, 0).reshape(D, -1)


CASES |= {
    "bias along the units": _make_manual_affine_factory(
        lambda h, W, b: h @ W + b, [D], WEIGHT + BIAS
    ),
    "bias along the tokens": _make_manual_affine_factory(lambda h, W, b: h @ W + b, [D, 1], WEIGHT),
    "one bias for all units": _make_manual_affine_factory(lambda h, W, b: h @ W + b, [1], WEIGHT),
    "bias after a transpose": _make_manual_affine_factory(
        lambda h, W, b: ((h @ W).mT + b).mT, [D], WEIGHT
    ),
    "columns, bias along the units": _make_manual_affine_factory(
        lambda h, W, b: (_multiply_columns(h, W) + b).view(D, D, -1).permute(2, 1, 0),
        [D, 1],
        WEIGHT + BIAS,
    ),
    "columns, bias along the tokens": _make_manual_affine_factory(
        lambda h, W, b: (_multiply_columns(h, W).view(D, D, -1) + b).permute(2, 1, 0),
        [D, 1],
        WEIGHT,
    ),
    "addmm, bias along the tokens": _make_manual_affine_factory(
        lambda h, W, b: torch.addmm(
            b if len(h) == 1 else b.repeat(len(h), 1), h.flatten(0, 1), W
        ).view_as(h),
        [D, 1],
        WEIGHT,
    ),
}


# ---- The last layer of a residual branch


def _make_residual_case(
    merge, shape=ROW, element_count=None, is_movable=True, reason="shorts", **attributes
):
    """`merge(m, h, z)` combines the skip connection h with the branch output z."""
    model = append_head(
        lambda m, x: merge(m, x, m.b(m.a(x).tanh())),
        **{"a": Linear(D, 5), "b": Linear(5, D)} | attributes,
        element_count=element_count or torch.Size(shape).numel(),
    )
    edges = [Edge("b", join="s" if is_movable else None), *connect_series("head")]
    return Case(model, edges, shape, {"a": "shorts"} | ({"b": reason} if reason else {}))


ELEMENTWISE_MERGES = {
    "plain": lambda m, h, z: h + z,
    "under LayerScale": lambda m, h, z: h + z * torch.tensor([0.1, -2.0, 0.5]).to(z),
    "through an activation": lambda m, h, z: h - z.sigmoid() / 3,
    "times its input": lambda m, h, z: h * z,
    "highway": lambda m, h, z: torch.lerp(h, -h, z.sigmoid()),
}
NON_ELEMENTWISE_MERGES = {
    "softmax": lambda m, h, z: h + z.softmax(-1),
    "cumsum": lambda m, h, z: h + z.cumsum(-1),
    "LayerNorm": lambda m, h, z: h + F.layer_norm(z, [D]),
    "a second use": lambda m, h, z: h + z - z.tanh(),
    "a broadcast": lambda m, h, z: h + z[..., :1],
}
for _shape, _suffix in (ROW, ""), (TOKENS, ", on tokens"):
    for _name, _merge in ELEMENTWISE_MERGES.items():
        CASES[f"end {_name}{_suffix}"] = lambda e=_merge, s=_shape: _make_residual_case(
            e, s, reason=None
        )
    for _name, _merge in NON_ELEMENTWISE_MERGES.items():
        CASES[f"no end past {_name}{_suffix}"] = lambda e=_merge, s=_shape: _make_residual_case(
            e, s, is_movable=False
        )


@register_case
def end_with_a_zero_scale():
    return _make_residual_case(lambda m, h, z: h + z * torch.tensor([1, 0, 1]), reason="slope of 0")


@register_case
def end_with_a_token_scaled_to_zero():
    scale = torch.tensor([[1], [0], [1]])
    return _make_residual_case(lambda m, h, z: h + z * scale, TOKENS, reason="slope of 0")


@register_case
def end_with_all_tokens_scaled_to_zero():
    return _make_residual_case(lambda m, h, z: h + z * 0, TOKENS, reason="slope of 0")


@register_case
def end_through_a_transpose():
    return _make_residual_case(lambda m, h, z: h + z.mT * h.cos(), TOKENS, reason=None)


@register_case
def end_added_in_place():
    return _make_residual_case(lambda m, h, z: z.add_(h), reason=None)


@register_case
def end_of_one_unit_broadcast_to_all():
    return _make_residual_case(lambda m, h, z: h + z, is_movable=False, b=Linear(5, 1))


@register_case
def two_ends_at_one_join():
    model = append_head(
        lambda m, x: x + m.a(x) + m.b(x.sin()), **make_layers("ab"), element_count=D
    )
    return Case(model, [Edge("a", join="s"), Edge("b", join="s"), *connect_series("head")])


@register_case
def nested_residual_blocks():
    model = Sequential(Residual(Residual(Linear(D, D)), nn.Tanh(), Linear(D, D)), Linear(D, 2))
    return Case(
        model, [Edge("0.2", join="0"), *connect_series("1")], exclusions={"0.0.0": "shorts"}
    )


@register_case
def time_first_residual_block_with_padding():
    def forward(m, x):
        return m.block(x.transpose(0, 1))[:2].transpose(0, 1)

    edges = [Edge("block.branch.2", join="block"), Edge("block.norm", "x", "out", roles=())]
    return Case(Net(forward, block=Block(D, build_mlp(D, 4, D))), edges, (6, D))


@register_case
def post_norm_shift_at_the_end():
    model = Sequential(Residual(Linear(D, D), randomize_state(nn.LayerNorm(D))), Linear(D, 2))
    return Case(model, [Edge("0.1", shifts="0.1", join="0"), *connect_series("1")])


@register_case
def block_called_twice():
    model = Net(lambda m, x: m.b(m.r(m.r(x))), r=Residual(Linear(D, D), nn.Tanh()), b=Linear(D, 2))
    return Case(model, [Edge("r.0", join="r"), Edge("r.0#2", join="r#2"), *connect_series("b")])


@register_case
def residual_convolution():
    model = Sequential(
        Residual(nn.Conv1d(D, D, 3, padding=1), nn.Tanh()), nn.Flatten(), Linear(D * D, 2)
    )
    return Case(model, [Edge("0.0", join="0"), *connect_series("2")], TOKENS)


@register_case
def shorted_by_a_singular_layer():
    model = Net(
        lambda m, x: m.s(m.a(x[..., :1]) + m.b(x)), a=Linear(1, D), b=Linear(D, D), s=nn.Identity()
    )
    return Case(model, [Edge("a", "x", "out"), Edge("b", "x", "out", join="s")], TOKENS)


# ---- Parameter selection and ownership


def _make_lora_case(shape, is_zero, **options):
    model = Sequential(LoRA(Linear(D, D), 4), nn.Tanh())
    model[0].base.requires_grad_(True)
    if not is_zero:
        nn.init.normal_(model[0].B.weight)
    base = Edge("0.base", "x", "out", roles=() if options else WEIGHT + BIAS)
    return Case(
        model, [base, *connect_series("0.A", Edge("0.B", join="0"))], shape, options=options
    )


for _shape, _suffix in (ROW, ""), (TOKENS, ", on tokens"):
    for _is_zero in False, True:
        _name = f"LoRA{' with B = 0' * _is_zero}{_suffix}"
        CASES[_name] = lambda s=_shape, z=_is_zero: _make_lora_case(s, z)
        CASES[f"{_name}, adapters only"] = lambda s=_shape, z=_is_zero: _make_lora_case(
            s, z, parameters=["0.A", "0.B"]
        )


@register_case
def some_parameters_on_tokens():
    edges = connect_series(Edge("0", roles=WEIGHT), Edge("2", roles=BIAS))
    options = {"parameters": ["0.weight", "2.bias"]}
    return Case(build_mlp(D, 5, D), edges, TOKENS, {"2": "dependent"}, options)


@register_case
def reparametrised_weight():
    model = Sequential(parametrizations.weight_norm(Linear(D, 4)), nn.Tanh(), Linear(4, 2))
    return Case(model, connect_series(Edge("0", roles=BIAS), "2"))
