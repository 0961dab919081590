"""The batch size, the batch dimension and x are derived, or else requested."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from tests import oracle
from tests.model_cases import Net
from tests.oracle import assert_close


def compute_gradient(value, x):
    return torch.autograd.grad(value, x)[0]


@pytest.mark.parametrize(("step_count", "batch_size"), [(4, 8), (8, 4), (4, 4), (3, 1), (1, 3)])
@pytest.mark.parametrize("select", [lambda h: h[-1], lambda h: h, lambda h: h.flatten(0, 1)])
def test_record_finds_the_batch_dimension_of_a_time_first_input(step_count, batch_size, select):
    model = Net(lambda m, x: m.a(select(m.rnn(x)[0])), rnn=nn.GRU(2, 3), a=nn.Linear(3, 5)).double()
    x = torch.randn(step_count, batch_size, 2).double()
    with ineq.record(model) as step:
        loss = model(x).square().mean()
    gradient = compute_gradient(batch_size * model(x.requires_grad_()).square().mean(), x)
    assert_close(step.penalty(loss, reduction="none").detach(), gradient.square().sum((0, 2)))


@pytest.mark.parametrize("edge_count", [7, 8, 16])
def test_rows_of_a_graph_output_are_the_samples(edge_count):
    model = Net(lambda m, x, a, b: (m.a(x)[a] * m.a(x)[b]).sum(1), a=nn.Linear(4, 3)).double()
    x, (a, b) = torch.randn(8, 4).double().requires_grad_(), torch.randint(8, (2, edge_count))
    with ineq.record(model) as step:
        loss = model(x, a, b).sin().mean()
    expected = edge_count * compute_gradient(model(x, a, b).sin().mean(), x).square().sum()
    assert_close(step.penalty(loss).detach(), expected)


def test_batch_size_is_requested_and_then_used():
    def forward(m, x):
        return m.norm(m.a(x).flatten(0, 1))

    model = Net(forward, a=nn.Linear(4, 5), norm=nn.BatchNorm1d(5)).double()
    x = torch.randn(3, 2, 4).double().requires_grad_()
    with pytest.raises(ineq.IneqError, match="batch_size="), ineq.record(model) as step:
        step.penalty(model(x).sin().mean())
    with ineq.record(model, batch_size=3) as step:
        loss = model(x).sin().mean()
    expected = 3 * compute_gradient(model(x).sin().mean(), x).square().sum()
    assert_close(step.penalty(loss).detach(), expected)
    with pytest.raises(ineq.IneqError, match="batch_size is 0"):
        ineq.record(model, batch_size=0)


def test_output_that_does_not_depend_on_x_does_not_set_the_batch_size():
    net, x = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(6, 4).double()
    model = Net(lambda m, x: (m.net[0].weight.tanh(), m.net(x)), net=net)
    with ineq.record(model) as step:
        loss = model(x)[1].sum(1).mean()
    expected = oracle.compute_per_sample(net, x, f=torch.sum).input_grad_sq.mean()
    assert_close(step.penalty(loss).detach(), expected)


@dataclass
class Inputs:
    features: torch.Tensor
    targets: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack", "names"),
    [
        (dict, dict.values, ["features", "0.features"]),
        (Inputs, lambda batch: vars(batch).values(), ["features"]),
    ],
)
def test_several_floating_inputs_need_wrt(pack, unpack, names):
    def forward(m, batch):
        features, targets = unpack(batch)
        return F.mse_loss(m.net(features), targets)

    net, (x, y) = ineq.MLP([4, 5, 4], "tanh").double(), torch.randn(2, 6, 4).double()
    model, batch = Net(forward, net=net), pack(features=x, targets=y)
    expected = oracle.compute_per_sample(net, x, y, F.mse_loss)
    for measure in ineq.check, ineq.gradient_norms, ineq.penalty:
        with pytest.raises(ineq.IneqError, match=r"0\.features, 0\.targets.*wrt="):
            measure(model, (batch,), f=lambda loss: loss)
    with ineq.record(model) as step:
        loss = model(batch)
    with pytest.raises(ineq.IneqError, match="wrt="):
        step.penalty(loss)
    assert_close(step.penalty(loss, kind="parameter").detach(), expected.rhs.mean())
    for wrt in names:
        norms = ineq.gradient_norms(model, (batch,), f=lambda loss: loss, wrt=wrt)
        assert_close(norms.input_grad_sq, expected.input_grad_sq)
        with ineq.record(model, wrt=wrt) as step:
            loss = model(batch)
        assert_close(step.penalty(loss).detach(), expected.input_grad_sq.mean())


@pytest.mark.parametrize("constant", ["published", "circuit"])
def test_routed_layer_gives_same_lhs_in_every_batch(constant):
    def forward(m, x):
        h, is_routed = x.new_zeros(len(x), 5), x[:, 0] > 0
        h[is_routed] = m.expert(x[is_routed])
        return m.head(h.tanh())

    model = Net(forward, expert=nn.Linear(4, 5), head=nn.Linear(5, 2)).double()
    x = torch.rand(6, 4).double() * torch.tensor([1, 1, 1, -1, 1, -1])[:, None]
    full_report, routed_report = (
        ineq.check(model, batch, constant=constant) for batch in (x, x[:3])
    )
    assert_close(routed_report.lhs, full_report.lhs[:3])


def test_bound_penalty_equals_check_for_one_sample_in_a_loop():
    def forward(m, x):
        return m.b(torch.stack([m.a(row) for row in x]).tanh())

    model = Net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 1)).double()
    x = torch.randn(3, 3).double()
    assert_close(ineq.penalty(model, x[:1], kind="bound").detach(), ineq.check(model, x).lhs[0])
