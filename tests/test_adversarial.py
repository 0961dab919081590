"""The adversarial penalty and `Regularized(projections=)`, against hand-written float64 steps."""

import copy
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchdiffeq
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ineq
from tests import language_models
from tests.compile_helpers import CountingBackend, assert_steps_agree, make_batches
from tests.host_reads import record_host_reads
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close

NORMS = [2, math.inf]
INTERFACES = ["penalty", "Regularized", "perturb", "first_order_perturb"]
adversarial_penalty = partial(ineq.penalty, kind="adversarial")


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def make_problem(**options):
    model = ineq.MLP([4, 6, 3], "tanh", **options).double()
    return model, randn(8, 4), torch.randint(3, (8,))


def compute_default_radius(tensors, norm):
    rows = torch.cat([x.detach().reshape(len(x), -1) for x in tensors], 1)
    variances = rows.var(0, correction=0)
    return 0.05 * (variances.sum() if norm == 2 else variances.mean()).sqrt().item()


def compute_padded_radius(x, mask, norm):
    columns = [x[mask[:, t], t].detach() for t in range(x.shape[1]) if mask[:, t].any()]
    total = sum((column - column.mean(0)).square().sum() for column in columns)
    return 0.05 * (total / (len(x) if norm == 2 else mask.sum() * x.shape[2])).sqrt().item()


def compute_manual_increase(compute_loss, tensors, radius=None, norm=2):
    """Return the increase of `compute_loss(*tensors)`, with the same seed in both passes."""
    radius = compute_default_radius(tensors, norm) if radius is None else radius
    tensors = [x if x.requires_grad else x.clone().requires_grad_() for x in tensors]
    torch.manual_seed(1)
    loss = compute_loss(*(x.clone() for x in tensors))
    gradients = torch.autograd.grad(loss.sum(), tensors, retain_graph=True)
    deltas = [torch.zeros_like(gradient) for gradient in gradients]
    for i in range(len(tensors[0])):
        length = math.hypot(*(gradient[i].norm().item() for gradient in gradients))
        for delta, gradient in zip(deltas, gradients, strict=True):
            if length:
                delta[i] = radius * (gradient[i] / length if norm == 2 else gradient[i].sign())
    torch.manual_seed(1)
    return compute_loss(*map(torch.add, tensors, deltas)) - loss


def compute_increase(interface, model, x, f, at=None, wrt=None, **options):
    """Return the penalty of `f(output)`, which is a mean, through one of `INTERFACES`."""
    torch.manual_seed(1)
    if interface == "penalty":
        return adversarial_penalty(model, x, f=f, at=at, wrt=wrt, **options)
    if interface == "Regularized":
        objective = ineq.Regularized(model, f, adversarial=1.0, at=at, wrt=wrt, **options)
        total = objective(x)
        assert_close(total, objective.parts["loss"] + objective.parts["adversarial"])
        return total  # The loss at x + δ.
    args, kwargs = ((), x) if hasattr(x, "keys") else (x if type(x) is tuple else (x,), {})
    if len(args) > 1 and wrt is None and at is None:
        wrt = [index for index, tensor in enumerate(args) if tensor.is_floating_point()]

    def compute_loss():
        return f(model(*ineq.pytree.map_tensors(torch.clone, args), **kwargs))

    with ineq.record(model, at=at, wrt=wrt, second_order=interface == "perturb") as step:
        loss = compute_loss()
    with step.perturb(loss, **options):
        return compute_loss() - loss


def assert_same_step(actual, expected, tensors):
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    assert_close(actual, expected, atol=1e-13)
    gradients = (
        torch.autograd.grad(v, tensors, materialize_grads=True) for v in (actual, expected)
    )
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(actual_gradient, expected_gradient, atol=1e-12)


def assert_matches_manual(interface, model, x, f, compute_loss, tensors, radius=None, **options):
    """`compute_loss(*tensors)` equals `f(model(x))`. `radius` is the expected default radius."""
    expected = compute_manual_increase(compute_loss, tensors, radius, options.get("norm", 2))
    if interface == "Regularized":
        torch.manual_seed(1)
        expected = expected + compute_loss(*(tensor.clone() for tensor in tensors))
    actual = compute_increase(interface, model, x, f, **options)
    assert_same_step(actual, expected, list(model.parameters()))


def compute_mean_sine(output):
    return output.sin().mean()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("interface", INTERFACES)
def test_dropout_and_batch_norm_match_manual_step(interface, norm):
    model, x, y = make_problem(norm="batch", dropout=0.3)
    f = partial(F.cross_entropy, target=y)
    assert_matches_manual(interface, model, x, f, lambda x: f(model(x)), [x], norm=norm)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_model_cases_match_manual_step(name, interface):
    case = build_case(name)
    if (name, interface) == ("transposed_convolution", "perturb"):
        # `record` replaces hardsigmoid, whose slope torch rounds to float32 in the other passes.
        case.model[1] = nn.Tanh()
    x = case.make_inputs()
    inputs = list(x) if isinstance(x, tuple) else [x]
    indices = [index for index, tensor in enumerate(inputs) if tensor.is_floating_point()]

    def f(output):
        return case.f(output).mean()

    def compute_loss(*tensors):
        replacements = dict(zip(indices, tensors, strict=True))
        return f(case.model(*(replacements.get(i, t) for i, t in enumerate(inputs))))

    expected = compute_manual_increase(compute_loss, [inputs[i] for i in indices], radius=0.3)
    if interface == "Regularized":
        expected = expected + compute_loss(*(inputs[i].clone() for i in indices))
    actual = compute_increase(interface, case.model, x, f, radius=0.3)
    assert_same_step(actual, expected, list(case.model.parameters()))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.covering
def test_several_inputs_share_one_radius(interface, norm):
    model = Net(lambda m, a, b, c: m.a(a * c).tanh() * b.sum((1, 2))[:, None], a=nn.Linear(4, 3))
    a, b, c = randn(5, 4), 3 * randn(5, 2, 3), randn(5, 4)

    def compute_loss(a, b):
        return compute_mean_sine(model(a, b, c))

    arguments = model.double(), (a, b, c), compute_mean_sine, compute_loss, [a, b]
    assert_matches_manual(interface, *arguments, wrt=[0, 1], norm=norm)


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (nn.CrossEntropyLoss(), {}),
        (nn.CrossEntropyLoss(reduction="sum"), {}),
        (nn.CrossEntropyLoss(reduction="none"), {}),
        (lambda u, y: F.cross_entropy(u, y, reduction="sum") / len(y), {}),
        (lambda u, y: F.cross_entropy(u, y, reduction="none").sum(), {}),
        (lambda u, y: F.cross_entropy(u, y) * 8, {"loss_reduction": "sum"}),
    ],
)
def test_value_does_not_depend_on_loss_reduction(f, options):
    model, x, y = make_problem()
    expected = compute_manual_increase(lambda x: F.cross_entropy(model(x), y), [x])
    actual = adversarial_penalty(model, x, y, f=f, **options)
    assert_same_step(actual, expected, model.parameters())


@pytest.mark.parametrize("norm", NORMS)
def test_sample_values_of_linear_model_are_radius_times_dual_norm(norm):
    model, x = nn.Linear(4, 1).double(), randn(5, 4)
    options = {"radius": torch.tensor(0.25), "norm": norm, "reduction": "none"}
    values = adversarial_penalty(model, x, f=lambda u: u, **options)
    assert values.shape == (5,)
    assert_close(values, 0.25 * model.weight.norm(2 if norm == 2 else 1))


def test_default_radius_does_not_depend_on_units_or_offset():
    model, x, y = make_problem()
    rescaled = Net(lambda m, x: m.net((x - 70) / 1000), net=model)
    actual = adversarial_penalty(rescaled, 1000 * x + 70, y, f=F.cross_entropy)
    assert_close(actual, adversarial_penalty(model, x, y, f=F.cross_entropy))


def test_tiny_gradient_has_full_radius_and_zero_gradient_has_none():
    inputs, x = [], torch.randn(3, 4)
    model = Net(lambda m, x: m.a(inputs.append(x.detach()) or x), a=nn.Linear(4, 1))
    adversarial_penalty(model, x, torch.tensor([1, 1e-30, 0]), f=lambda u, y: u[:, 0] * y, radius=2)
    assert_close((inputs[1] - x).norm(dim=1), [2, 2, 0], rtol=1e-5)


def test_gradient_reaches_producer_of_x_and_adds_to_other_kinds():
    (model, z, y), stem = make_problem(dropout=0.3), nn.Linear(4, 4).double()
    torch.manual_seed(1)
    expected = ineq.Regularized(model, F.cross_entropy, input=0.1, parameter=0.2)(stem(z), y)
    expected += 0.5 * compute_manual_increase(lambda x: F.cross_entropy(model(x), y), [stem(z)])
    objective = ineq.Regularized(model, F.cross_entropy, input=0.1, parameter=0.2, adversarial=0.5)
    torch.manual_seed(1)
    assert_same_step(objective(stem(z), y), expected, [*model.parameters(), *stem.parameters()])
    assert list(objective.parts) == ["loss", "input", "parameter", "adversarial"]


@pytest.mark.parametrize("interface", INTERFACES)
def test_buffers_and_random_state_advance_as_in_one_pass(interface):
    model, x, _ = make_problem(norm="batch", dropout=0.3)
    reference, buffers = copy.deepcopy(model), list(model.buffers())
    compute_increase(interface, model, x, compute_mean_sine).backward()
    random_state = torch.get_rng_state()
    torch.manual_seed(1)
    reference(x)
    assert torch.equal(random_state, torch.get_rng_state())
    for actual, original, expected in zip(
        model.buffers(), buffers, reference.buffers(), strict=True
    ):
        assert actual is original
        assert torch.equal(actual, expected)


def make_attention_model():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.3, batch_first=True)
    return Net(lambda m, x: m.b(m.a(x)[0]), a=nn.GRU(4, 4, 2, True, True, 0.3), b=layer)


@pytest.mark.parametrize("interface", ["penalty", "perturb", "first_order_perturb", "with_input"])
@pytest.mark.parametrize(
    "make_model",
    [
        make_attention_model,
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    ],
)
def test_zero_radius_repeats_the_first_pass(make_model, interface):
    model, x = make_model().double(), randn(5, 3, 4)
    if interface == "with_input":
        objective = ineq.Regularized(model, compute_mean_sine, input=1, adversarial=1, radius=0)
        objective(x)
        value = objective.parts["adversarial"]
    else:
        value = compute_increase(interface, model, x, compute_mean_sine, radius=0)
    assert_close(value, 0, atol=1e-15)


def update_buffer(m, x):
    output = m.a(x - m.mean)
    m.mean.data.lerp_(x.detach().mean(0), 0.5)
    return output


def make_stateful_model(function, **attributes):
    return Net(function, a=nn.Linear(4, 4), **attributes).double()


def make_normalizer(storage):
    model, mean = make_stateful_model(update_buffer), torch.zeros(4).double()
    if storage == "buffer":
        model.register_buffer("mean", mean)
    else:
        model.mean = nn.Parameter(mean, False) if storage == "parameter" else mean
    return model


def update_nested_state(m, x):
    m.history.append(len(m.history))
    m.state["moments"][0].add_(1)
    return m.a(x) * len(m.history) * m.state["moments"][0].clone()


def update_hidden_state(m, x):
    hidden = m.cell(x, m.hidden)
    m.hidden, m.step_count = hidden.detach(), getattr(m, "step_count", 0) + 1
    return hidden * m.step_count


def replace_parameter(m, x):
    output = m.a(x) + m.code
    m.code = nn.Parameter(m.code.detach() + 1)
    return output


STATEFUL_MODELS = {
    **{name: partial(make_normalizer, name) for name in ("buffer", "attribute", "parameter")},
    "nested": lambda: make_stateful_model(
        update_nested_state, history=[], state={"moments": (randn(4),)}
    ),
    "hidden": lambda: make_stateful_model(update_hidden_state, cell=nn.GRUCell(4, 4), hidden=None),
    "replaced_parameter": lambda: make_stateful_model(replace_parameter, code=randn(4)),
    "fake_quantize": lambda: make_stateful_model(
        lambda m, x: m.a(m.quantize(x.float()).double()),
        quantize=torch.ao.quantization.FakeQuantize(),
    ).apply(lambda m: m.float() if hasattr(m, "fake_quant_enabled") else m),
    "python_global": lambda: make_stateful_model(lambda m, x: m.a(x) * random.random()),
    "numpy_global": lambda: make_stateful_model(lambda m, x: m.a(x) * np.random.rand()),
    "torch_generator": lambda: make_stateful_model(
        lambda m, x: m.a(x) * torch.rand(4, generator=m.rng), rng=torch.Generator()
    ),
    "other_generators": lambda: make_stateful_model(
        lambda m, x: m.a(x) * sum(rng.random() for rng in m.rngs),
        rngs=[random.Random(0), np.random.default_rng(0), np.random.RandomState(0)],
    ),
}


def seed_global_generators():
    random.seed(0)
    np.random.seed(0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("interface", ["penalty", "perturb", "first_order_perturb"])
@pytest.mark.parametrize("name", STATEFUL_MODELS)
def test_second_pass_starts_from_initial_state_and_discards_updates(name, interface):
    model, batches = STATEFUL_MODELS[name](), [scale * randn(5, 4) for scale in (1, 3, 2)]
    reference = copy.deepcopy(model)
    seed_global_generators()
    expected = [reference(x) for x in batches][-1]
    seed_global_generators()
    for x, radius in zip(batches, [0, 0.5], strict=False):
        increase = compute_increase(interface, model, x, compute_mean_sine, radius=radius)
        increase.backward()
        assert (increase == 0) == (radius == 0)
    assert torch.equal(model(batches[-1]), expected)


def test_stateful_loss_module_starts_from_initial_state():
    model, x, _ = make_problem()
    f = make_stateful_model(lambda m, u: u.mean() * (m.calls.append(0) or len(m.calls)), calls=[])
    assert adversarial_penalty(model, x, f=f, radius=0, loss_reduction="mean") == 0
    assert f.calls == [0]


def test_lazy_module_initializes_and_updates_once():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert compute_increase("perturb", model, torch.randn(5, 4), compute_mean_sine, radius=0) == 0
    assert (model[0].in_features, model[1].num_batches_tracked) == (4, 1)


@pytest.mark.parametrize("interface", INTERFACES)
def test_in_place_update_of_trainable_parameter_is_rejected(interface):
    model = make_stateful_model(lambda m, x: m.a(x) + m.a.bias.detach().add_(1))
    with pytest.raises(ineq.IneqError, match=r"changed parameter 'a\.bias' in place"):
        compute_increase(interface, model, randn(5, 4), compute_mean_sine)


@pytest.mark.parametrize("interface", ["Regularized", "first_order_perturb"])
@pytest.mark.parametrize("batch_size", [4, 5])  # A square output needs probes.
def test_checkpointing_updates_state_as_in_a_plain_step(batch_size, interface):
    def run_block(m, x):
        m.call_count += 1
        return m.norm(m.a(x)).tanh()

    model = make_stateful_model(
        lambda m, x: checkpoint(run_block, m, x, use_reentrant=False),
        norm=nn.BatchNorm1d(4),
        call_count=0,
    )
    reference, x = copy.deepcopy(model), randn(batch_size, 4)
    compute_increase(interface, model, x, compute_mean_sine).backward()
    compute_mean_sine(reference(x)).backward()
    assert model.call_count == reference.call_count == 2
    assert all(map(torch.equal, model.buffers(), reference.buffers()))


def test_perturb_matches_nested_arguments_by_key():
    model = make_stateful_model(lambda m, b: m.a(b[0]["x"] * b[0].setdefault("out", b[0]["mask"])))
    x, mask = randn(5, 4), randn(5, 4)

    def compute_loss(x):
        return compute_mean_sine(model([{"mask": mask, "x": x}]))

    batch, expected = [{"x": x, "mask": mask}], compute_manual_increase(compute_loss, [x])
    with ineq.record(model, wrt="x") as step:
        loss = compute_mean_sine(model(batch))
    with step.perturb(loss):
        assert_close(compute_loss(x) - loss, expected)
    with step.perturb(loss):  # The model has added a key to `batch`.
        assert_close(compute_mean_sine(model(batch)) - loss, expected)
    for other in [{"z": x, "mask": mask}], [{"x": [x], "mask": mask}], {"x": x, "mask": mask}:
        with pytest.raises(ineq.IneqError, match=r"only one call.*0\.0\.x"), step.perturb(loss):
            model(other)


def test_perturb_repeats_dropout_if_only_the_first_block_draws_before_the_call():
    model, x, _ = make_problem(dropout=0.5)
    with ineq.record(model) as step:
        noisy = x + torch.randn_like(x)
        loss = model(noisy).mean()
    with step.perturb(loss, radius=0):
        assert model(noisy).mean() == loss


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.covering
def test_masked_padding_does_not_count_in_spread(side, interface, norm):
    mask = torch.arange(6) < torch.tensor([5, 2, 4, 3, 0])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    x = randn(5, 6, 4).masked_fill(~mask[..., None], 1e6)
    model = Net(lambda m, x, mask: (m.a(x).sin() * mask[..., None]).sum(1), a=nn.Linear(4, 3))
    radius, f = compute_padded_radius(x[:4], mask[:4], norm), compute_mean_sine
    arguments = model.double(), (x, mask), f, lambda x: f(model(x, mask)), [x], radius
    assert_matches_manual(interface, *arguments, norm=norm)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.covering
def test_padding_idx_is_not_perturbed_even_without_a_mask(interface, norm):
    table, head = nn.Embedding(7, 4, padding_idx=0).double(), nn.Linear(4, 3).double()
    model = Net(lambda m, ids: m.head(m.table(ids).mul_(2)).mean(1), table=table, head=head)
    ids = torch.tensor([[1, 2, 0, 0], [3, 0, 5, 6], [6, 1, 4, 0]])

    def compute_loss(x):
        return compute_mean_sine(head(2 * x * (ids != 0)[..., None]).mean(1))

    radius = compute_padded_radius(table(ids), ids != 0, norm)
    arguments = model, ids, compute_mean_sine, compute_loss, [table(ids)], radius
    assert_matches_manual(interface, *arguments, at="table", norm=norm)


def measure_radius(forward, x, norm=2):
    """Return the largest norm of a sample's δ, and assert that the step makes no host read."""
    inputs = []
    model = Net(lambda m, x: forward(inputs.append(x.detach()) or x) * m.scale, scale=randn(1))
    with record_host_reads() as reads:
        adversarial_penalty(model, x, f=lambda u: u.flatten(1).sum(1), norm=norm)
    assert reads == []
    return (inputs[1] - x).nan_to_num(0).flatten(1).norm(norm, dim=1).max()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("shape", [(5, 9), (5, 3, 9), (5, 2, 3, 9)])
def test_padding_in_last_dimension_does_not_count_in_spread(shape, side, norm):
    mask = torch.arange(9) < torch.tensor([9, 2, 8, 3, 5])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    x, full_mask = randn(*shape), mask.reshape(5, *[1] * (len(shape) - 2), 9)
    expected = compute_padded_radius(x.reshape(5, -1, 9).mT, mask, norm)
    actual = measure_radius(lambda x: x.sin() * full_mask, x.where(full_mask, -100), norm)
    assert_close(actual, expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(8, 5), (8, 2, 5, 5)])
@pytest.mark.parametrize("forward", [torch.relu, lambda x: x[..., 1:3].sin()])
def test_dead_and_ignored_features_count_in_spread(forward, shape, norm):
    x = randn(*shape)
    assert_close(measure_radius(forward, x, norm), compute_default_radius([x], norm))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("missing", [math.nan, math.inf])
def test_imputed_values_do_not_count_in_spread(missing, norm):
    x = randn(8, 5)
    x[0, 1] = missing
    expected = compute_padded_radius(x[..., None], x.isfinite(), norm)
    assert_close(measure_radius(lambda x: x.sin().nan_to_num(0), x, norm), expected)


@pytest.mark.parametrize("at", ["positions", ["tokens", "positions"]])
def test_position_embedding_as_long_as_the_batch_is_rejected(at):
    def forward(m, ids):
        return (m.tokens(ids) + m.positions(torch.arange(ids.shape[1]))).sin().mean(1)

    model = Net(forward, tokens=nn.Embedding(9, 3), positions=nn.Embedding(9, 3))
    with pytest.raises(ineq.IneqError, match=r"'positions'.*does not index the 4 samples"):
        adversarial_penalty(model, torch.randint(9, (4, 4)), f=compute_mean_sine, at=at)


def test_sample_embedding_broadcast_over_as_many_positions_is_perturbed():
    table, sequences, ids = nn.Embedding(9, 3).double(), randn(4, 4, 3), torch.arange(4)
    model = Net(lambda m, ids: (m.table(ids)[:, None] + sequences).sin(), table=table)
    expected = compute_manual_increase(
        lambda x: compute_mean_sine((x[:, None] + sequences).sin()), [table(ids)]
    )
    assert_close(adversarial_penalty(model, ids, f=compute_mean_sine, at=table), expected)


def test_bfloat16_loss_does_not_round_the_increase():
    model, x = nn.Identity(), torch.zeros(8, 1, dtype=torch.bfloat16)
    objective = ineq.Regularized(model, F.l1_loss, adversarial=0.5, radius=2**-10)
    objective(x, torch.ones(8, 1, dtype=torch.bfloat16))
    assert_close(objective.parts["adversarial"], 2**-10)


def test_options_are_read_from_attributes():
    model, x, y = make_problem()
    objective = ineq.Regularized(model, F.cross_entropy, adversarial=0.5)
    objective(x, y)
    objective.norm = math.inf
    objective(x, y)
    expected = compute_manual_increase(lambda x: F.cross_entropy(model(x), y), [x], norm=math.inf)
    assert_close(objective.parts["adversarial"], expected)
    objective.norm = 1
    with pytest.raises(ineq.IneqError, match="norm=1 is not supported"):
        objective(x, y)


def test_non_iterable_parameters_option_is_rejected():
    with pytest.raises(ineq.IneqError, match=r"parameters= has a.* int"):
        ineq.Regularized(nn.Linear(4, 3), F.cross_entropy, parameters=3)


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.covering
def test_language_model_matches_manual_step_on_embeddings(name, interface):
    model = language_models.build_model(name, lora=name == "llama").train()
    model.activation_checkpointing_enable()
    model.loss_function = compute_next_token_loss  # The library's own rounds to float32.
    batch, table = language_models.make_batch(name, [5, 3, 4], 7), model.get_input_embeddings()
    x, mask = table(batch["input_ids"]), batch["attention_mask"].bool()
    if name == "llama":  # No label depends on the last token.
        mask = mask.roll(-1, 1) & (torch.arange(7) < 6)
    others = {key: batch[key] for key in ("attention_mask", "labels")}
    arguments = model, batch, lambda out: out.loss, lambda x: model(inputs_embeds=x, **others).loss
    assert_matches_manual(interface, *arguments, [x], compute_padded_radius(x, mask, 2), at=table)


def compute_next_token_loss(logits, labels, **_):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("layout", ["time_first", "packed"])
def test_perturb_finds_the_samples_of_sequences(layout):
    model = Net(lambda m, x: m.rnn(x)[1][0], rnn=nn.GRU(4, 3)).double()
    x, lengths = randn(3, 5, 4), torch.tensor([2, 5, 4] if layout == "packed" else [5, 5, 5])

    def compute_loss(x):
        x = x.transpose(0, 1)
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return compute_mean_sine(model(packed if layout == "packed" else x))

    with ineq.record(model) as step:
        loss = compute_loss(x)
    with step.perturb(loss):
        actual = compute_loss(x) - loss
    radius = compute_padded_radius(x, torch.arange(5) < lengths[:, None], 2)
    assert_same_step(actual, compute_manual_increase(compute_loss, [x], radius), model.parameters())


def test_graph_batch_needs_maximum_norm_and_radius():
    graph_indices, x = torch.tensor([0, 0, 1, 1, 1, 2, 2]), randn(7, 4)
    model = Net(
        lambda m, x: x.new_zeros(3, 2).index_add(0, graph_indices, m.a(x)), a=nn.Linear(4, 2)
    )
    compute = partial(compute_increase, "perturb", model.double(), x, compute_mean_sine)
    with pytest.raises(ineq.IneqError, match=r"does not index the 3 samples.*norm=math\.inf"):
        compute(radius=0.1)
    expected = compute_manual_increase(lambda x: compute_mean_sine(model(x)), [x], 0.1, math.inf)
    assert_same_step(compute(radius=0.1, norm=math.inf), expected, model.parameters())


def test_sequence_layer_over_batch_dimension_is_rejected():
    with pytest.raises(ineq.IneqError, match="Set batch_first=True"):
        adversarial_penalty(nn.GRU(4, 3), torch.randn(6, 5, 4), f=lambda out: out[0].mean())


def test_square_time_first_layer_output_is_rejected():
    ids, table = torch.randint(9, (4, 4)), nn.Embedding(9, 3)
    model = Net(lambda m, ids: m.table(ids.T).sin().mean(0), table=table)
    with pytest.raises(ineq.IneqError, match=r"'table'.*does not index the 4 samples"):
        adversarial_penalty(model, ids, f=compute_mean_sine, at=table)
    model = Net(lambda m, ids: m.table(ids).sin().mean(1), table=table.double())
    expected = compute_manual_increase(lambda x: compute_mean_sine(x.sin().mean(1)), [table(ids)])
    assert_close(adversarial_penalty(model, ids, f=compute_mean_sine, at=table), expected)


@pytest.mark.parametrize("interface", INTERFACES)
def test_reference_kept_by_layer_is_perturbed(interface):
    def store_output(m, x):
        m.stored = [m.a(x)]
        return m.stored[0]

    stem, x = Net(store_output, a=nn.Linear(4, 4)).double(), randn(5, 4)
    model = Net(lambda m, x: m.stem(x).sin() * m.stem.stored.pop(), stem=stem)
    arguments = compute_mean_sine, lambda h: compute_mean_sine(h.sin() * h), [stem.a(x)]
    assert_matches_manual(interface, model, x, *arguments, at="stem")


@pytest.mark.parametrize("interface", INTERFACES)
def test_layer_inside_nested_checkpoints_is_perturbed_in_backward(interface):
    net, x = ineq.MLP([4, 5, 5, 3], "tanh").double(), randn(5, 4)
    first, *rest = net.children()
    head, run = nn.Sequential(*rest), partial(checkpoint, use_reentrant=False)
    model = Net(lambda m, x: run(lambda x: head(run(lambda x: first(x).sin(), x)), x), net=net)
    arguments = compute_mean_sine, lambda h: compute_mean_sine(head(h.sin())), [first(x)]
    assert_matches_manual(interface, model, x, *arguments, at=first)


@pytest.mark.parametrize("at", [None, "stem"])
@pytest.mark.parametrize("interface", ["penalty", "Regularized", "first_order_perturb"])
def test_checkpointing_and_fused_attention_stay_enabled(interface, at):
    node_names = []

    def attend(h):
        h = F.scaled_dot_product_attention(h, h, h)
        node_names.append(h.grad_fn.name())
        return h.sin()

    model = Net(
        lambda m, x: checkpoint(attend, m.stem(x), use_reentrant=False), stem=nn.Linear(4, 4)
    )
    compute_increase(interface, model, torch.randn(5, 2, 3, 4), compute_mean_sine, at=at).backward()
    # Two forward passes, and a recomputation in each of three backward passes.
    assert node_names == ["ScaledDotProductFlashAttentionForCpuBackward0"] * 5


def make_ctc_problem():
    targets, lengths = torch.randint(1, 4, (3, 2)), torch.full((3,), 5)

    def f(output):
        return F.ctc_loss(output.log_softmax(2).transpose(0, 1), targets, lengths, lengths - 3)

    return nn.Linear(2, 4).double(), randn(3, 5, 2), f


def make_adjoint_problem():
    def forward(m, x):
        return torchdiffeq.odeint_adjoint(m.field, x, torch.tensor([0.0, 1.0]), method="rk4")[-1]

    field = Net(lambda m, _, y: m.a(y).tanh(), a=nn.Linear(2, 2))
    return Net(forward, field=field).double(), randn(3, 2), compute_mean_sine


@pytest.mark.parametrize("make", [make_ctc_problem, make_adjoint_problem])
def test_model_without_second_derivative_works_and_other_kinds_recommend_it(make):
    model, x, f = make()
    with pytest.raises(ineq.IneqError, match="kind='adversarial'"):
        ineq.penalty(model, x, f=f, loss_reduction="mean")
    for interface in INTERFACES:
        assert_matches_manual(interface, model, x, f, lambda x: f(model(x)), [x])


class HostReadCounter(TorchDispatchMode):
    read_count = 0

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        self.read_count += any(tag in kernel.tags for tag in tags)
        return kernel(*args, **kwargs or {})


class ConversionCounter(TorchFunctionMode):
    conversion_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.conversion_count += func.__name__ in ("tolist", "numpy", "cpu")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("shape", [(8, 4), (8, 3, 4)])
def test_step_reads_no_value_on_the_host(shape, interface):
    model, x = make_problem()[0], randn(*shape)
    compute = partial(compute_increase, interface, model, x, compute_mean_sine)
    if interface == "Regularized":  # Without the assertion in `compute_increase`.
        compute = partial(ineq.Regularized(model, compute_mean_sine, adversarial=0.5), x)
    with HostReadCounter() as reads, ConversionCounter() as conversions:
        compute().backward()
    assert (reads.read_count, conversions.conversion_count) == (0, 0)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("shape", [(1, 4), (7, 4), (7, 3, 4)])
def test_batch_without_spread_asks_for_radius(shape, interface):
    model, x = make_problem()[0], randn(shape[1:]).expand(shape)
    with pytest.raises(ineq.IneqError, match=r"spread.*Pass radius="):
        compute_increase(interface, model, x, compute_mean_sine)
    expected = compute_manual_increase(lambda x: compute_mean_sine(model(x)), [x], 0.1)
    assert_close(adversarial_penalty(model, x, f=compute_mean_sine, radius=0.1), expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(8, 4), (8, 3, 4)])
def test_nan_propagates(shape, norm):
    model, x = make_problem()[0], randn(*shape)
    x[0, 0] = math.nan
    assert adversarial_penalty(model, x, f=compute_mean_sine, norm=norm).isnan()
    assert adversarial_penalty(model, x * math.nan, f=compute_mean_sine, norm=norm).isnan()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("interface", INTERFACES)
def test_value_is_the_same_without_gradients(interface, context):
    model, x, _ = make_problem(dropout=0.3, norm="batch")
    expected = compute_increase(interface, model, x, compute_mean_sine)
    with context():
        actual = compute_increase(interface, model, x.clone(), compute_mean_sine)
    assert not actual.requires_grad
    assert_close(actual, expected)


def test_autocast_matches_manual_step():
    model, x, y = ineq.MLP([4, 6, 3], "tanh"), torch.randn(8, 4), torch.randint(3, (8,))
    with torch.autocast("cpu", torch.bfloat16):
        actual = adversarial_penalty(model, x, y, f=F.cross_entropy, radius=0.5, norm=math.inf)
        expected = compute_manual_increase(
            lambda x: F.cross_entropy(model(x), y), [x], 0.5, math.inf
        )
    assert_close(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -1}, "radius is -1"),
        ({"radius": torch.ones(8)}, "radius is tensor"),
        ({"norm": 1}, "norm=1 is not supported"),
        ({"kind": "input", "radius": 0.1}, "apply to kind='adversarial' alone"),
        ({"target": 1.0}, "applies to kind='input' alone"),
        ({"f": None}, "there is no f"),
        ({"reduction": "none"}, "value of f for each sample"),
        ({"f": lambda u: 0.3 * u.sum()}, "Pass loss_reduction="),
    ],
)
def test_invalid_options_are_rejected(options, message):
    model, x, _ = make_problem()
    with pytest.raises(ineq.IneqError, match=message):
        adversarial_penalty(model, x, **{"f": torch.mean} | options)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model, x: None, "x does not occur"),
        (lambda model, x: (model(x), model(x)), "x occurs more often"),
        (lambda model, x: model(x[:3]), r"shape \[3, 4\], not \[8, 4\]"),
        (lambda model, x: model(input=x), "other positional or keyword arguments"),
    ],
)
def test_perturb_rejects_a_different_call_and_restores_the_model(run, message):
    model, x, _ = make_problem(norm="batch")
    attributes = [dict(vars(module)) for module in model.modules()]
    with ineq.record(model) as step:
        loss = model(x).sin().mean()
    with pytest.raises(ineq.IneqError, match=message), step.perturb(loss):
        run(model, x)
    for module, expected in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == expected.keys()
        assert all(vars(module)[name] is value for name, value in expected.items())


def test_error_in_perturbed_block_is_not_replaced():
    model, x, _ = make_problem()
    with ineq.record(model) as step:
        loss = model(x).mean()
    with pytest.raises(KeyError, match="label"), step.perturb(loss):
        raise KeyError("label")


def test_recording_rejects_unsupported_calls():
    model, x, _ = make_problem()
    with ineq.record(model, second_order=False) as step:
        loss = model(x).mean()
        with pytest.raises(ineq.IneqError, match=r"inside the ineq\.record block"):
            step.perturb(loss)
    with pytest.raises(ineq.IneqError, match=r"with step\.perturb\(loss\)"):
        step.penalty(loss, kind="adversarial")
    with pytest.raises(ineq.IneqError, match="second_order=False"):
        step.penalty(loss)
    x += 1
    with pytest.raises(ineq.IneqError, match=r"changed in place.*Pass radius="):
        step.perturb(loss)


@pytest.mark.exhaustive
@pytest.mark.parametrize("wraps_objective", [False, True])
def test_distributed_data_parallel_matches_one_process(wraps_objective, tmp_path):
    model, x, y = make_problem(norm="batch")
    reference = ineq.Regularized(copy.deepcopy(model), F.cross_entropy, adversarial=0.5)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        inner = model if wraps_objective else nn.parallel.DistributedDataParallel(model)
        objective = ineq.Regularized(inner, F.cross_entropy, adversarial=0.5)
        objective = nn.parallel.DistributedDataParallel(objective) if wraps_objective else objective
        for module in [objective, reference] * 3:
            module(x, y).backward()
    finally:
        dist.destroy_process_group()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, atol=1e-13)
    for actual, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(actual, expected)


def compute_manual_jacobian_penalty(model, x):
    return torch.func.vmap(torch.func.jacrev(model))(x).square().sum() / len(x)


def test_projections_penalize_output_jacobian_and_other_kinds_the_loss():
    model, x, y = make_problem()
    loss = F.cross_entropy(model(x), y)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    expected = loss + 0.1 * compute_manual_jacobian_penalty(model, x)
    expected += 0.2 * sum(gradient.square().sum() for gradient in gradients)
    objective = ineq.Regularized(model, F.cross_entropy, input=0.1, batch=0.2, projections=3)
    assert_same_step(objective(x, y), expected, model.parameters())


def test_one_projection_is_unbiased():
    model, x, y = make_problem()
    objective = ineq.Regularized(model, F.cross_entropy, input=0.1, projections=1)
    objective(x.repeat(2000, 1), y.repeat(2000))
    expected = compute_manual_jacobian_penalty(model, x)
    assert 1e-9 < abs(objective.parts["input"] / expected - 1) < 0.02


@pytest.mark.parametrize("options", [{"f": torch.sum}, {"target": 1.0}, {"projections": 0}])
def test_projections_reject_conflicting_options(options):
    with pytest.raises(ineq.IneqError, match="projections"):
        ineq.Regularized(nn.Linear(4, 3), F.cross_entropy, **{"projections": 1} | options)


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CountingBackend()


@pytest.mark.parametrize(
    "options",
    [
        {"adversarial": 0.5},
        pytest.param(
            {"adversarial": 0.5, "norm": math.inf, "input": 0.1, "projections": 1},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_compiled_step_matches_eager(options, backend):
    model = make_problem(norm="batch", dropout=0.3)[0]
    objective = ineq.Regularized(model, nn.CrossEntropyLoss(reduction="sum"), **options)
    assert_steps_agree(objective, make_batches(3), backend)
    assert (backend.graph_count, backend.call_count) == (1, 3)
    with pytest.raises(ineq.IneqError, match="Pass radius="):
        torch.compile(objective, backend=backend)(torch.ones(8, 4), torch.zeros(8).long())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("add_noise", "call_count"),
    [
        (lambda h: torch.native_dropout(h, 0.3, True)[0], 2),  # CUDA's dropout kernel.
        (lambda h: h + torch.randn_like(h), 2),
        (lambda h: h * torch.bernoulli(h.detach().sigmoid()), 0),  # Its draw depends on δ.
    ],
)
def test_compiled_random_operators_match_eager(add_noise, call_count, backend):
    model = Net(lambda m, x: add_noise(m.a(x)), a=nn.Linear(4, 3)).double()
    objective = ineq.Regularized(model, F.cross_entropy, adversarial=0.5)
    assert_steps_agree(objective, make_batches(2), backend)
    assert backend.call_count == call_count


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["buffer", "parameter", "hidden", "spectral_norm"])
def test_compiled_stateful_model_matches_eager(name, backend):
    def normalize(m, x):
        output = m.a(x - m.mean)
        m.mean.lerp_(x.detach().mean(0), 0.5)
        return output

    if name == "spectral_norm":
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).double()
    else:
        model = STATEFUL_MODELS[name]()
        model.function = normalize if hasattr(model, "mean") else model.function
    objective = ineq.Regularized(model, F.cross_entropy, adversarial=0.5)
    assert_steps_agree(
        objective, make_batches(2), backend, lambda o, i: setattr(o, "norm", NORMS[i])
    )
    assert backend.call_count == 2 or name != "buffer"


@pytest.mark.exhaustive
def test_radius_schedule_compiles_one_graph(backend):
    objective = ineq.Regularized(make_problem()[0], F.cross_entropy, adversarial=0.5)
    assert_steps_agree(
        objective, make_batches(3), backend, lambda o, i: setattr(o, "radius", i / 4)
    )
    assert (backend.graph_count, backend.call_count) == (1, 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_compiled_model_cases_match_eager(name, backend):
    case, other = build_case(name), build_case(name)
    objective, eager_objective = (
        ineq.Regularized(c.model, lambda u: case.f(u).mean(), adversarial=0.5)
        for c in (case, other)
    )
    batches = [[case.make_inputs()]] * 2
    assert_steps_agree(objective, batches, backend, eager_objective=eager_objective)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("backend")
def test_inductor_repeats_dropout_masks_and_matches_eager():
    backend = CountingBackend("inductor")
    model, batches = make_problem(norm="batch", dropout=0.3)[0], make_batches(2)
    objective = ineq.Regularized(model, F.cross_entropy, adversarial=0.5, radius=0.0)
    torch.compile(objective, backend=backend)(*batches[0])
    assert_close(objective.parts["adversarial"], 0, atol=1e-14)
    objective = ineq.Regularized(make_problem(norm="batch")[0], F.cross_entropy, adversarial=0.5)
    assert_steps_agree(objective, batches, backend)
    assert (backend.graph_count, backend.call_count) == (2, 3)
