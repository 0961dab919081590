"""Penalties on the user's own forward pass."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import ineq
from tests.model_cases import CASES, Net, build_case
from tests.oracle import assert_close
from tests.penalty_reference import (
    PENALTY_KINDS,
    assert_value_and_gradients_close,
    compute_reference_penalty,
    get_trainable_parameters,
)
from tests.snapshots import snapshot_model, snapshot_torch_state


def compute_gradient_norm_sq(value, leaves):
    return sum(g.square().sum() for g in torch.autograd.grad(value, leaves, create_graph=True))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("reduce", [torch.mean, lambda values: values])
@pytest.mark.covering
def test_model_cases_match_penalty(name, reduce):
    case = build_case(name)
    x = case.make_inputs(4)
    with ineq.record(case.model, wrt=(0, 1) if name == "two_inputs" else None) as step:
        loss = reduce(case.f(case.model(*(x if isinstance(x, tuple) else [x.clone()]))))
    for kind in PENALTY_KINDS[: 4 if {"w", "b"} & set(case.terms) else 3]:
        expected = ineq.penalty(case.model, x, f=case.f, kind=kind)
        assert_close(step.penalty(loss, kind=kind).detach(), expected.detach(), 1e-8)


@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m.forward(input=x)])
@pytest.mark.parametrize("is_inside_block", [False, True])
def test_positional_and_keyword_calls_record_one_forward_pass(call, is_inside_block):
    model, x, calls = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(6, 4).double(), []
    expected = compute_reference_penalty(model, x, None, "input")
    model[0].register_forward_hook(lambda *_: calls.append(1))
    with ineq.record(model) as step:
        call(model, x)
        value = step.penalty() if is_inside_block else None
    assert_value_and_gradients_close(
        value if is_inside_block else step.penalty(), expected, get_trainable_parameters(model)
    )
    assert len(calls) == 1 and not x.requires_grad


def test_at_records_direct_submodule_calls():
    model, x = ineq.MLP([4, 5, 1], "tanh").double(), torch.randn(6, 4).double()
    with ineq.record(model, at="0") as step:
        loss = model[1:](model[0](x)).mean()
    assert_close(step.penalty(loss).detach(), ineq.penalty(model, x, at="0").detach())


@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
def test_physics_informed_loss_with_auxiliary_term_matches_autograd(kind):
    def forward(m, x):
        m.hidden = m.net[:2](x)
        return m.net[2:](m.hidden)

    model = Net(forward, net=ineq.MLP([1, 5, 5, 1], "tanh")).double()
    x = torch.randn(5, 1).double().requires_grad_()

    def compute_loss_terms():
        u = model(x)
        (gradient,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (gradient + u - x.sin()).square()[:, 0], model.hidden.square().mean(1)

    with ineq.record(model) as step:
        loss = sum(part.mean() for part in compute_loss_terms())
    values, theta = sum(compute_loss_terms()), get_trainable_parameters(model)
    expected = {
        "input": lambda: 5 * compute_gradient_norm_sq(values.mean(), [x]),
        "batch": lambda: compute_gradient_norm_sq(values.mean(), theta),
        "parameter": lambda: sum(compute_gradient_norm_sq(value, theta) for value in values) / 5,
    }[kind]()
    assert_value_and_gradients_close(step.penalty(loss, kind=kind), expected, theta)


def make_packed_problem():
    model = Net(lambda m, x: m.a(m.rnn(x)[1][0]), rnn=nn.GRU(2, 3), a=nn.Linear(3, 2)).double()
    x = pack_sequence([torch.randn(k, 2).double() for k in (2, 4, 3)], enforce_sorted=False)
    return model, (x,), x.data


def make_graph_problem():
    def forward(m, nodes, edges, graph_indices):
        h = m.a(nodes).tanh()
        h = h.index_add(0, edges[1], h[edges[0]])
        return m.b(h.new_zeros(3, 3).index_add(0, graph_indices, h).tanh())

    nodes, edges = torch.randn(6, 2).double(), torch.tensor([[0, 1, 2, 4], [1, 2, 0, 5]])
    model = Net(forward, a=nn.Linear(2, 3), b=nn.Linear(3, 2)).double()
    return model, (nodes, edges, torch.tensor([0, 0, 0, 1, 2, 2])), nodes


@pytest.mark.parametrize("make_problem", [make_packed_problem, make_graph_problem])
@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_variable_size_samples_match_autograd(make_problem, kind, reduction):
    (model, arguments, x), y = make_problem(), torch.tensor([0, 1, 1])
    with ineq.record(model) as step:
        loss = F.cross_entropy(model(*arguments), y, reduction=reduction)
    with pytest.raises(ineq.IneqError, match="cannot be divided"):
        step.penalty(loss, target=1.0)
    actual, theta = step.penalty(loss, kind=kind), get_trainable_parameters(model)
    x.requires_grad_()
    values = F.cross_entropy(model(*arguments), y, reduction="none")
    leaves = [x] if kind == "input" else theta
    per_sample_mean = sum(compute_gradient_norm_sq(value, leaves) for value in values) / 3
    assert_value_and_gradients_close(
        actual,
        compute_gradient_norm_sq(values.mean(), theta) if kind == "batch" else per_sample_mean,
        theta,
    )


def test_saturated_bound_is_recomputed_in_float64():
    for _ in range(5):
        model, x, y = ineq.MLP([6, 3, 2], "tanh"), 100 * torch.rand(16, 6), torch.arange(16) % 2
        with ineq.record(model) as step:
            loss = F.cross_entropy(model(x), y)
        expected = ineq.penalty(model, x, y, f=F.cross_entropy, kind="bound")
        assert_value_and_gradients_close(
            step.penalty(loss, kind="bound"), expected, get_trainable_parameters(model), 1e-4
        )


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_gives_same_value_without_graph(context):
    model, x, y = ineq.MLP([4, 5, 3], norm="layer"), torch.randn(6, 4), torch.arange(6) % 3
    with context():
        inputs, labels = x.clone(), y.clone()
        with ineq.record(model) as step:
            loss = F.cross_entropy(model(inputs), labels)
        value = step.penalty(loss)
        assert not value.requires_grad and not torch.is_grad_enabled()
    assert_close(value, ineq.penalty(model, x, y, f=F.cross_entropy).detach(), 1e-6)


def call_model_twice(model, x):
    return model(x).mean() - model(-x).mean()


@pytest.mark.parametrize(
    ("loss", "kind", "message"),
    [
        (call_model_twice, "input", "ran twice"),
        (lambda model, x: x.mean(), "input", "did not run"),
        (lambda model, x: model(x), "input", r"has shape \[6, 3\]"),
        (lambda model, x: model(x).mean().detach(), "input", "not connected"),
        (lambda model, x: model(x).square().mean().sqrt(), "parameter", "couples samples"),
        (lambda model, x: model(x).softmax(0)[:, 0], "parameter", "mixes samples"),
        (lambda model, x: model(x).mean() + model[0].bias.norm(), "bound", "reads '0.bias'"),
    ],
)
def test_error_names_cause_and_restores_state(loss, kind, message):
    model, x = ineq.MLP([4, 5, 3]), torch.randn(6, 4)
    initial_state = snapshot_model(model), snapshot_torch_state()
    with pytest.raises(ineq.IneqError, match=message), ineq.record(model, at="0") as step:
        step.penalty(loss(model, x), kind=kind)
    assert (snapshot_model(model), snapshot_torch_state()) == initial_state


def test_copy_made_inside_block_is_independent():
    model, x = ineq.MLP([4, 5, 1], "tanh"), torch.randn(6, 4)
    with ineq.record(model, at="0"):
        model(x)
        model_copy = copy.deepcopy(model)
    nn.utils.vector_to_parameters(torch.zeros(31), model_copy.parameters())
    assert not model_copy(x).any() and not pickle.loads(pickle.dumps(model_copy))(x).any()


def test_penalty_options_match_autograd():
    model = Net(lambda m, a, b: m.net(a * b), net=ineq.MLP([4, 5, 3], "tanh")).double()
    a, b = torch.randn(2, 6, 4).double().requires_grad_()
    with ineq.record(model, wrt=1) as step:
        loss = model(a, b).square().sum(1)
    (gradient,) = torch.autograd.grad(model(a, b).square().sum(), b, create_graph=True)
    target, last_layer_parameters = (
        gradient.norm(dim=1).median().item() * 0.99,
        [*model.net[2].parameters()],
    )
    assert_value_and_gradients_close(
        step.penalty(loss, target=target, one_sided=True)
        + step.penalty(loss, kind="parameter", parameters="net.2"),
        (gradient.norm(dim=1) - target).relu().square().mean()
        + sum(
            compute_gradient_norm_sq(value, last_layer_parameters)
            for value in model(a, b).square().sum(1)
        )
        / 6,
        get_trainable_parameters(model),
    )


def test_projections_are_unbiased():
    model, x = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(50, 4).double()
    with ineq.record(model) as step:
        model(x)
    estimates = torch.stack([step.penalty(projections=1).detach() for _ in range(100)])
    error = estimates.mean() - compute_reference_penalty(model, x, None, "input").detach()
    assert 0 < error.abs() < 4 * estimates.std() / 10


def test_second_loss_may_use_part_of_x_unused_by_first():
    def forward(m, x):
        first, m.second = m.pair(x)
        return first.square().sum(1)

    model, x = Net(forward, pair=Net(lambda _, x: (x.sin(), x.cos()))), torch.randn(5, 3).double()
    with ineq.record(model, at="pair") as step:
        loss = model(x)
    assert_close(step.penalty(loss).detach(), 4 * x.sin().square().sum(1).mean())
    combined_loss = loss + model.second.square().sum(1)
    assert_close(
        step.penalty(combined_loss).detach(), 4 * (x.sin() ** 2 + x.cos() ** 2).sum(1).mean()
    )


def compute_input_penalty(compute_loss, x):
    x = x.detach().requires_grad_()
    return len(x) * compute_gradient_norm_sq(compute_loss(x), [x])


def test_model_receives_the_callers_containers():
    def forward(m, batch, log):
        log.append(batch)
        batch["hidden"] = m.net[:2](batch["x"].mul_(2))
        return m.net[2](batch["hidden"])

    model, x = Net(forward, net=ineq.MLP([4, 5, 1], "tanh")).double(), torch.randn(6, 4).double()
    expected = compute_input_penalty(lambda x: model.net(2 * x).mean(), x)
    batch, log, original = {"x": x}, [], x.clone()
    with ineq.record(model) as step:
        loss = model(batch, log).mean()
    assert log[0] is batch and list(batch) == ["x", "hidden"] and batch["x"] is x
    assert torch.equal(x, 2 * original) and not x.requires_grad
    assert_close(step.penalty(loss).detach(), expected.detach())


def test_hooks_are_part_of_the_recorded_call():
    model, x = ineq.MLP([4, 5, 2], "tanh").double(), torch.randn(6, 4).double()
    model.register_forward_pre_hook(lambda _, arguments: (5 * arguments[0],))
    model.register_forward_hook(lambda _, arguments, output: output.sin() + arguments[0][:, :2])
    with ineq.record(model) as step:
        model(x)
    assert_value_and_gradients_close(
        step.penalty(),
        compute_reference_penalty(model, x, None, "input"),
        get_trainable_parameters(model),
    )


@pytest.mark.parametrize("hooked_name", ["0", "0.1"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_at_includes_feature_captured_by_hook(hooked_name, is_frozen):
    stem = nn.Sequential(nn.Linear(4, 5), nn.Tanh()).requires_grad_(not is_frozen)
    model, x = nn.Sequential(stem, nn.Linear(5, 1)).double(), torch.randn(6, 4).double()
    expected = compute_input_penalty(lambda h: model[1](h).mean() + h.square().mean(), stem(x))
    features = []
    model.get_submodule(hooked_name).register_forward_hook(lambda *call: features.append(call[2]))
    with ineq.record(model, at="0") as step:
        loss = model(x).mean() + features[0].square().mean()
    assert_close(step.penalty(loss).detach(), expected.detach())


def test_inner_feature_used_after_block_is_rejected():
    model, features = nn.Sequential(ineq.MLP([4, 5]), nn.Linear(5, 1)), []
    model[0][0].register_forward_hook(lambda *call: features.append(call[2]))
    with ineq.record(model, at="0") as step:
        output = model(torch.randn(6, 4))
    with pytest.raises(ineq.IneqError, match="reference kept inside the layer"):
        step.penalty(output.mean() + features[0].mean())


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda model, x: model(x).mean() + model[0](x).square().mean(),
        lambda model, x: model[0](2 * x).square().mean() + model(x).mean(),
        lambda model, x: model[0](model(x) * x).square().mean(),
    ],
)
def test_second_path_from_x_through_weights_is_included_or_rejected(compute_loss):
    model, x = ineq.MLP([4, 5, 4], "tanh").double(), torch.randn(6, 4).double()
    with pytest.raises(ineq.IneqError, match=r"x\.requires_grad_"), ineq.record(model) as step:
        step.penalty(compute_loss(model, x))
    with ineq.record(model) as step:
        loss = compute_loss(model, x.requires_grad_())
    expected = compute_input_penalty(lambda x: compute_loss(model, x), x)
    assert_close(step.penalty(loss).detach(), expected.detach())


def test_x_without_a_gradient_is_a_constant_target():
    model, x = ineq.MLP([4, 5, 4], "tanh").double(), torch.randn(6, 4).double()
    with ineq.record(model) as step:
        loss = F.mse_loss(model(x), x) + 0.1 * model[0].weight.square().sum()
    expected = compute_input_penalty(lambda leaf: F.mse_loss(model(leaf), x), x)
    assert_close(step.penalty(loss).detach(), expected.detach())


@pytest.mark.parametrize("has_autocast", [False, True])
def test_record_changes_no_output(has_autocast):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), nn.Linear(30, 512), nn.LayerNorm(512))
    x = torch.randn(2, 3, 32, 32).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=has_autocast):
        expected = model(x)
        with ineq.record(model):
            torch.testing.assert_close(model(x), expected, rtol=0, atol=0, check_stride=True)


def test_target_may_be_a_tensor():
    model, x = ineq.MLP([4, 5, 1], "tanh").double(), torch.randn(6, 4).double().requires_grad_()
    with ineq.record(model) as step:
        output = model(x)
    norms = torch.autograd.grad(model(x).sum(), x)[0].norm(dim=1)
    actual = step.penalty(output, target=norms.mean())
    assert_close(actual.detach(), norms.var(correction=0))


@pytest.mark.parametrize("is_inside_block", [True, False])
def test_second_path_through_weights_is_rejected(is_inside_block):
    model, x = ineq.MLP([4, 5, 1], "tanh"), torch.randn(6, 4)
    with ineq.record(model) as step:
        loss = model(x).mean() + (model[0](x).square().mean() if is_inside_block else 0)
    loss = loss if is_inside_block else loss + model[0](x).square().mean()
    with pytest.raises(ineq.IneqError, match=r"x\.requires_grad_\(\)"):
        step.penalty(loss)
