"""Each penalty equals the mean of a `check` field, for any batch size and composition."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from tests import oracle
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close
from tests.penalty_reference import (
    assert_value_and_gradients_close,
    compute_reference_penalty,
    get_trainable_parameters,
)


# These sizes include the widths and token counts of the model cases, and their products.
@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 5, 8, 16])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_each_penalty_equals_mean_of_its_field(name, batch_size):
    case = build_case(name)
    x, theta = (
        case.make_inputs(batch_size),
        [k for k, p in case.model.named_parameters() if p.requires_grad],
    )
    for f in case.f, None:
        report = ineq.check(case.model, x, f=f, parameters=theta)
        fields = {"input": report.input_grad_sq, "parameter": report.rhs, "bound": report.lhs}
        for kind in list(fields)[: 2 if report.verdict == "vacuous" else 3]:
            value = ineq.penalty(case.model, x, f=f, kind=kind)
            assert_close(value.detach(), fields[kind].mean(), 1e-8)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
@pytest.mark.parametrize("widths", [[6, 3, 2], [6, 2, 2, 2]])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_bound_penalty_on_saturated_float32_layers_matches_float64(activation, widths, dropout):
    for seed in range(5):
        model = ineq.MLP(widths, activation, dropout=dropout)
        x, y, results = 100 * torch.rand(16, 6), torch.arange(16) % 2, []
        for variant in model, copy.deepcopy(model).double():
            torch.manual_seed(seed)
            value = ineq.penalty(variant, x, y, f=F.cross_entropy, kind="bound")
            value.backward()
            results.append((value.detach(), variant[0].weight.grad, torch.get_rng_state()))
        (value, gradient, rng_state), (expected, expected_gradient, expected_rng_state) = results
        assert value.dtype == torch.float32 and torch.equal(rng_state, expected_rng_state)
        assert_close(value, expected, 1e-3)
        assert_close(gradient, expected_gradient, 0, 1e-3 * expected_gradient.abs().max().item())


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1 / 900, 1 / 90, 1 / 10]).double()),
        nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1),
        nn.NLLLoss(torch.tensor([3.0, 1.0, 0.5]).double(), ignore_index=0),
    ],
)
def test_mean_of_f_equals_loss_with_label_dependent_normaliser(loss):
    model, y = ineq.MLP([4, 5, 3], "tanh").double(), torch.tensor([0, 0, 1, 2, 0, 1, 0])
    x = torch.randn(7, 4).double().requires_grad_()
    input_gradient, *parameter_gradients = torch.autograd.grad(
        loss(model(x), y), [x, *get_trainable_parameters(model)], create_graph=True
    )
    expected_by_kind = {
        "input": 7 * input_gradient.square().sum(),
        "batch": sum(g.square().sum() for g in parameter_gradients),
    }
    for kind, expected in expected_by_kind.items():
        actual = ineq.penalty(model, x.detach(), y, f=loss, kind=kind)
        assert_close(actual.detach(), expected.detach())


@pytest.mark.parametrize("kind", ["parameter", "batch"])
def test_output_with_shape_of_its_parameter_matches_reference(kind):
    model = Net(lambda m, x: (torch.cdist(x, m.c), m.s), c=torch.randn(4, 4), s=torch.randn(4))
    x = torch.randn(4, 4).double()

    def f(output):
        return (output[0] * output[1]).sum(1)

    actual = ineq.penalty(model.double(), x, f=f, kind=kind)
    assert_value_and_gradients_close(
        actual, compute_reference_penalty(model, x, f, kind), get_trainable_parameters(model)
    )


@pytest.mark.parametrize("constant", ["published", "layerwise", "optimal"])
def test_sample_that_skips_layers_does_not_affect_others(constant):
    def forward(m, x):
        output, is_routed = x.new_zeros(len(x), 2), x[:, 0] > 0
        if is_routed.any():
            output[is_routed] = m.a(x[is_routed])
        return output

    model, x = Net(forward, a=nn.Linear(2, 2)), torch.tensor([[1.0, 2], [2, 1], [-1, 1]])
    report = ineq.check(model, x, constant=constant)
    assert_close(report.rhs, [12, 12, 0], 1e-6)
    if constant == "optimal":
        assert_close(
            report.constant[:2], 6 / torch.linalg.matrix_norm(model.a.weight, 2) ** 2, 1e-5
        )


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0])
@pytest.mark.parametrize("batch_size", [3, 30])
def test_cdist_has_second_derivative_at_any_batch_size(p, batch_size):
    def compute_distances(m, x):
        return (m.a(x)[:, None] - m.c).abs().pow(p).sum(-1).pow(1 / p)

    model, x = (
        Net(compute_distances, a=nn.Linear(4, 3), c=torch.randn(5, 3)).double(),
        torch.randn(batch_size, 4).double(),
    )
    expected = compute_reference_penalty(model, x, None, "input")
    model.function = lambda m, x: torch.cdist(m.a(x), m.c, p)
    assert_value_and_gradients_close(
        ineq.penalty(model, x), expected, get_trainable_parameters(model)
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_embedding_bag_penalty_matches_oracle(mode, is_ragged):
    def forward(m, ids):
        if not is_ragged:
            return m.a(m.bag(ids).tanh())
        lengths = (ids < 7).sum(1)
        return m.a(m.bag(ids[ids < 7], lengths.cumsum(0) - lengths).tanh())

    model = Net(forward, bag=nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2), a=nn.Linear(4, 2))
    ids = torch.tensor([[1, 2, 3], [8, 8, 7], [4, 4, 7], [2, 2, 2], [0, 5, 6]])
    expected = oracle.compute_per_sample(model.double(), ids.long(), f=lambda u: u.sin().sum(1)).rhs

    def compute_penalty(*_):
        return ineq.penalty(model, ids, f=lambda u: u.sin().sum(1), kind="parameter")

    assert_close(compute_penalty().detach(), expected.mean())
    assert torch.autograd.gradcheck(compute_penalty, list(model.a.parameters()))
