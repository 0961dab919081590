"""After the first call, how often the host waits for the device, and that no guard goes stale."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ineq
from tests import oracle
from tests.host_reads import record_host_reads
from tests.model_cases import Net
from tests.oracle import assert_close
from tests.penalty_reference import compute_reference_penalty


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def build_net(operation, **members):
    def forward(m, x):
        return m.c(operation(m, m.b(m.a(x).relu()).tanh()))

    return Net(forward, a=nn.Linear(5, 12), b=nn.Linear(12, 12), c=nn.Linear(12, 3), **members)


def assign_slice(_, h):
    copy = h.clone()
    copy[:, :3] = h[:, 3:6].sin()
    return copy


def select_by_row(_, h):
    return h * h[torch.arange(len(h)), h.argmax(1)][:, None]


def compute_focal_loss(u, y):
    p = u.softmax(1)[range(len(y)), y]
    return -((1 - p) ** 2 * p.log()).mean()


MODELS = {
    "MLP": lambda: ineq.MLP([5, 12, 12, 3], "gelu", norm="layer"),
    "own class": lambda: build_net(lambda _, h: h),
    "operators with no rule": lambda: build_net(lambda _, h: h.sort(1).values.asinh()),
    "custom function": lambda: build_net(lambda _, h: Cube.apply(h)),
    "permuted features": lambda: build_net(lambda _, h: h[:, torch.randperm(12)]),
    "assigned slice": lambda: build_net(assign_slice),
    "indexed rows": lambda: build_net(select_by_row),
}
LOSSES = {
    "torch": F.cross_entropy,
    "gather": lambda u, y: -u.log_softmax(1).gather(1, y[:, None]).mean(),
    "index": lambda u, y: -u.log_softmax(1)[torch.arange(len(y)), y].mean(),
    "focal": compute_focal_loss,
    "sum over length": lambda u, y: F.cross_entropy(u, y, reduction="sum") / len(u),
    "two terms": lambda u, y: 3 * F.cross_entropy(u, y, label_smoothing=0.1) + u.square().mean(),
    "scaled": lambda u, y: 3 * F.cross_entropy(u, y),
}


def make_batch(sample_count=8, width=5):
    return torch.randn(sample_count, width), torch.randint(3, (sample_count,))


def get_reads_of_second_call(function, *shape):
    function(*make_batch(*shape))
    batch = make_batch(*shape)
    with record_host_reads() as reads:
        function(*batch)
    return reads


def test_recorder_counts_each_kind_of_read():
    x = torch.ones(2, 2)
    with record_host_reads() as reads:
        x[0, 0].item(), x.numpy(), x.tolist(), x.nonzero(), x.equal(x), bool(x.any())
        torch.linalg.eigvalsh(x), x[x > 0]
    assert len(reads) == 8


@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
@pytest.mark.parametrize("uses_record", [False, True])
@pytest.mark.parametrize(
    ("model_name", "loss_name"),
    [*((name, "torch") for name in MODELS), *(("own class", name) for name in [*LOSSES][1:])],
)
def test_training_step_reads_nothing(model_name, loss_name, uses_record, kind):
    model, f = MODELS[model_name](), LOSSES[loss_name]
    objective = ineq.Regularized(model, f, **{kind: 0.1})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def compute_recorded_loss(x, y):
        with ineq.record(model) as step:
            loss = f(model(x), y)
        return loss + step.penalty(loss, kind=kind)

    def run_step(x, y):
        (compute_recorded_loss if uses_record else objective)(x, y).backward()
        optimizer.step()

    assert get_reads_of_second_call(run_step) == []


@pytest.mark.parametrize(
    ("model_name", "loss_name"),
    [("MLP", "torch"), ("own class", "gather"), ("operators with no rule", "torch")],
)
def test_gradient_norms_reads_at_most_3_times(model_name, loss_name):
    model, f = MODELS[model_name](), LOSSES[loss_name]
    reads = get_reads_of_second_call(lambda x, y: ineq.gradient_norms(model, x, y, f=f))
    assert len(reads) <= 3, reads


def test_gradient_norms_of_a_transformer_reads_at_most_3_times():
    layers = [nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Unflatten(1, (5, 8)), *layers, nn.Flatten(), nn.Linear(40, 3))
    f = F.cross_entropy
    reads = get_reads_of_second_call(lambda x, y: ineq.gradient_norms(model, x, y, f=f), 8, 40)
    assert len(reads) <= 3, reads


@pytest.mark.parametrize("is_penalty", [False, True])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    ("widths", "sample_count"), [([20, 50, 50, 3], 500), ([400, 300, 300, 3], 64)]
)
def test_bound_of_three_layers_reads_at_most_12_times(widths, sample_count, activation, is_penalty):
    model = ineq.MLP(widths, activation)
    objective = ineq.Regularized(model, F.cross_entropy, bound=0.1)

    def run(x, y):
        return (
            objective(x, y).backward() if is_penalty else ineq.check(model, x, y, f=objective.loss)
        )

    reads = get_reads_of_second_call(run, sample_count, widths[0])
    assert len(reads) <= 12, reads


MIXING_OPERATIONS = {  # None of them mixes samples until `m.gate` is 1.
    "gated roll": lambda m, h: h + m.gate * h.roll(1, 0),
    "gated operator with no rule": lambda m, h: h + m.gate * h.cumprod(0),
    "adjacency": lambda m, h: (torch.eye(8) + m.gate) @ h,
    "index": lambda m, h: h[torch.arange(8).roll(int(m.gate))],
    "changed range": lambda m, h: h * h[torch.arange(8).sub_(int(m.gate)), h.argmax(1)][:, None],
    "take": lambda m, h: h.take(torch.arange(96).roll(12 * int(m.gate)).view(8, 12)),
    "dimension": lambda m, h: h.cumprod(1 - int(m.gate)),
}


@pytest.mark.parametrize("name", MIXING_OPERATIONS)
def test_mixing_that_begins_in_a_later_step_is_refused(name):
    model = build_net(MIXING_OPERATIONS[name], gate=nn.Parameter(torch.zeros(()), False))
    objective = ineq.Regularized(model, F.cross_entropy, parameter=1.0)
    objective(*make_batch())
    model.gate.fill_(1)
    with pytest.raises(ineq.IneqError, match="mixes samples"):
        objective(*make_batch())


@pytest.mark.parametrize("uses_record", [False, True])
@pytest.mark.parametrize("first_weight", [0.0, 1e-12])
def test_coupling_that_a_schedule_switches_on_is_refused(first_weight, uses_record):
    def run_step(weight):
        def f(u, y):
            return F.cross_entropy(u, y) + weight * (u @ u.T).softmax(1).diagonal().mean()

        x, y = make_batch()
        if not uses_record:
            return ineq.penalty(model, x, y, f=f, kind="parameter", loss_reduction="mean")
        with ineq.record(model) as step:
            loss = f(model(x), y)
        return step.penalty(loss, kind="parameter", loss_reduction="mean")

    model = MODELS["own class"]()
    run_step(first_weight)
    with pytest.raises(ineq.IneqError, match="couples samples"):
        run_step(1.0)


def test_dependence_on_position_that_training_introduces_is_refused():
    model = build_net(lambda m, h: h + m.table[: len(h)], table=nn.Parameter(torch.zeros(8, 12)))
    x, _ = make_batch()
    ineq.gradient_norms(model, x)
    model.table.data.normal_()  # Like a fused optimizer, this leaves its version as it is.
    with pytest.raises(ineq.IneqError, match="mixes samples"):
        ineq.gradient_norms(model, x)


@pytest.mark.parametrize(
    "name", ["operators with no rule", "custom function", "assigned slice", "indexed rows"]
)
def test_cached_layout_gives_right_values_on_new_data(name):
    model = MODELS[name]().double()
    for _ in range(2):
        x = torch.randn(4, 5, dtype=torch.float64)
        actual = ineq.penalty(model, x, kind="parameter")
        assert_close(actual, compute_reference_penalty(model, x, None, "parameter"))
        assert_close(ineq.check(model, x).rhs, oracle.compute_per_sample(model, x).rhs)


def test_loss_with_a_python_factor_runs_under_a_dispatch_mode():
    model, (x, y) = MODELS["MLP"](), make_batch()
    with FlopCounterMode(display=False):
        actual = ineq.penalty(model, x, y, f=LOSSES["sum over length"])
    assert_close(actual, ineq.penalty(model, x, y, f=F.cross_entropy), 1e-5)


def test_layout_of_a_boolean_selection_is_not_reused():
    def forward(m, x, mask):
        rows = m.a(x.masked_select(mask[..., None]).view(-1, 2)).tanh()
        return torch.zeros_like(x).masked_scatter(mask[..., None], rows).sum(1)

    model, x = Net(forward, a=nn.Linear(2, 2)).double(), torch.randn(4, 6, 2, dtype=torch.float64)
    for counts in [3, 3, 3, 3], [1, 5, 2, 4]:
        inputs = x, torch.arange(6) < torch.tensor(counts)[:, None]
        actual = ineq.gradient_norms(model, inputs).parameter_grad_sq
        assert_close(actual, oracle.compute_per_sample(model, inputs).rhs)


@pytest.mark.parametrize("is_penalty", [False, True])
def test_coupling_that_is_inactive_on_the_first_batch_is_refused(is_penalty):
    def f(u, y):
        return F.cross_entropy(u, y) + (u.square().mean() - 1).relu() ** 2

    model, (x, y) = nn.Linear(5, 3), make_batch()
    run = partial(ineq.penalty, kind="parameter") if is_penalty else ineq.gradient_norms
    run(model, x / 100, y, f=f, loss_reduction="mean")
    with pytest.raises(ineq.IneqError, match="couples samples"):
        run(model, x * 100, y, f=f, loss_reduction="mean")


def test_caches_do_not_retain_a_parametrized_model():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(5, 3))
    ineq.gradient_norms(model, make_batch()[0])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
