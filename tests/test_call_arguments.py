"""Keyword and shared inputs, `at=`, and losses whose normaliser depends on the labels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import ineq
from tests import oracle, solver_overrides
from tests.model_cases import Net, build_case
from tests.oracle import assert_close
from tests.penalty_reference import (
    PENALTY_KINDS,
    assert_value_and_gradients_close,
    compute_reference_penalty,
    get_trainable_parameters,
)

FIELDS = {"input": "input_grad_sq", "parameter": "rhs", "bound": "lhs"}


class KeywordNet(Net):
    def forward(self, x, mask=None, labels=None, scale=1.0):
        return self.function(self, x, mask, labels, scale)


def assert_matches_reference_model(model, x, reference_model, reference_x, **options):
    """`reference_model` is a chain with the same parameters as `model`."""
    expected = ineq.reference.check(reference_model, reference_x)
    with solver_overrides.override_options(max_chunk_elements=1):
        report = ineq.check(model, x, **options)
    for kind, field in FIELDS.items():
        assert_close(getattr(report, field), getattr(expected, field))
        values = ineq.penalty(model, x, kind=kind, reduction="none", **options)
        assert_close(values.detach(), getattr(expected, field))


def test_shared_input_of_batch_length_is_not_split():
    net, (x, mask) = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(2, 4, 4).double()
    model = KeywordNet(lambda m, x, mask, _, scale: m.net(scale * x @ mask), net=net)
    reference_model = Net(lambda m, x: m.net(2 * x @ mask), net=net)
    assert_matches_reference_model(
        model, {"x": x.numpy(), "scale": 2}, reference_model, x, shared={"mask": mask}
    )
    assert_matches_reference_model(model, x, reference_model, x, shared={"mask": mask, "scale": 2})


def test_wrt_accepts_names_and_excludes_labels_and_masks_by_default():
    net, (x, mask) = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(2, 6, 4).double()
    model = KeywordNet(lambda m, x, mask, labels, _: m.net(x * mask + labels), net=net)
    batch = {"mask": mask, "x": x, "labels": x.flip(1)}
    net_input = (x * mask + x.flip(1)).requires_grad_()
    (gradient,) = torch.autograd.grad(net(net_input).sum(), net_input)
    for wrt, factor_sq in (None, mask**2), ("mask", x**2), (["x", "labels"], mask**2 + 1):
        norms = ineq.gradient_norms(model, batch, f=torch.sum, wrt=wrt)
        assert_close(norms.input_grad_sq, (gradient**2 * factor_sq).sum(1))


def test_mapping_in_tuple_is_passed_positionally():
    net, x = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(6, 4).double()
    model = Net(lambda m, batch: m.net(batch["state"]), net=net)
    assert_matches_reference_model(model, ({"state": x},), net, x)
    for measure in ineq.check, ineq.penalty:
        with pytest.raises(ineq.IneqError, match=r"\['state'\] were passed as keywords.*\(x,\)"):
            measure(model, {"state": x})


def make_tabular_problem():
    def forward(m, features, codes):
        return m.net(torch.cat([features, m.colour(codes[:, 0]), m.size(codes[:, 1])], 1))

    submodules = {"colour": nn.Embedding(5, 2), "size": nn.Embedding(5, 3)}
    model = Net(forward, net=ineq.MLP([7, 6, 6, 3], "tanh"), **submodules).double()
    return model, (torch.randn(6, 2).double(), torch.randint(5, (6, 2)))


@pytest.mark.parametrize("constant", ["published", "layerwise", "optimal"])
@pytest.mark.parametrize("wrt", [None, 0])
@pytest.mark.parametrize("method", ["exact", "iterative"])
def test_at_accepts_several_layers(constant, wrt, method):
    model, (features, codes) = make_tabular_problem()
    embedded = torch.cat([model.colour(codes[:, 0]), model.size(codes[:, 1])], 1).detach()
    with solver_overrides.override_options(method=method):
        report = ineq.check(
            model, (features, codes), at=["colour", model.size], wrt=wrt, constant=constant
        )
    downstream_model = Net(lambda m, *submodules: m.net(torch.cat(submodules, 1)), net=model.net)
    expected = ineq.check(
        downstream_model, (features, embedded), wrt=1 if wrt is None else None, constant=constant
    )
    assert_close(report.input_grad_sq, expected.input_grad_sq)
    assert_close(report.rhs, oracle.compute_per_sample(model, (features, codes)).rhs)
    if constant == "optimal":  # The embedding tables contribute to K.
        assert (report.constant > expected.constant).all() and report.holds
    else:
        assert_close(report.lhs, expected.lhs, 1e-8)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_penalty_at_inner_layer_has_gradients_for_earlier_layers(is_frozen):
    model, x = ineq.MLP([4, 5, 5, 1], "tanh").double(), torch.randn(6, 4).double()
    model[0].requires_grad_(not is_frozen)
    h = model[:2](x).requires_grad_()
    (gradient,) = torch.autograd.grad(model[2:](h).sum(), h, create_graph=True)
    actual = ineq.penalty(model, x, at="1")
    assert_value_and_gradients_close(
        actual, gradient.square().sum(1).mean(), get_trainable_parameters(model)
    )


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("spare", r"'spare' \(Linear\), named in at=, did not run"),
        ("twice", r"'twice' \(Tanh\), named in at=, ran twice"),
        (["a", "b"], r"'b' \(Linear\), named in at=, depends on 'a'"),
        ("table", r"'table' \(Embedding\).*no leading batch dimension"),
        ("nope", "'nope', which is no submodule"),
        (nn.Tanh(), "a Tanh, which is no submodule"),
    ],
)
@pytest.mark.parametrize("measure", [ineq.check, ineq.gradient_norms, ineq.penalty])
def test_invalid_at_layer_is_named_in_error(measure, at, message):
    def forward(m, x):
        return m.twice(m.b(m.twice(m.a(x)))) + m.table(torch.zeros(1).long())

    layers = {name: nn.Linear(4, 4) for name in ("a", "b", "spare")}
    model = Net(forward, twice=nn.Tanh(), table=nn.Embedding(1, 4), **layers)
    with pytest.raises(ineq.IneqError, match=message):
        measure(model, torch.randn(5, 4), at=at)
    assert not any(module._forward_hooks for module in model.modules())


def compute_token_loss(u, y):
    return F.cross_entropy(u.flatten(0, 1), y.flatten())


def compute_masked_loss(u, y):
    values = F.cross_entropy(u.mT, y.clamp_min(0), reduction="none")
    return (values * (y >= 0)).sum() / (y >= 0).sum().clamp_min(1)


def compute_selected_token_loss(u, y):
    return F.cross_entropy(u[y >= 0], y[y >= 0])


def compute_class_weighted_loss(u, y):
    return F.cross_entropy(u.mT, y, torch.tensor([0.1, 1.0, 7.0]).double())


LOSSES = [
    compute_token_loss,
    compute_masked_loss,
    compute_selected_token_loss,
    compute_class_weighted_loss,
]


def make_tagging_batch(lengths):
    batch_size = len(lengths)
    y = (torch.arange(4 * batch_size).view(batch_size, 4) ** 2 % 5 % 3).masked_fill(
        torch.arange(4) >= torch.tensor(lengths)[:, None], -100
    )
    return torch.randn(batch_size, 4, 2).double(), y


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("is_model_loss", [False, True])
@pytest.mark.parametrize("lengths", [[3, 1, 1, 3], [4] * 12, [2] * 19 + [1, 3], [0, 0, 2, 4] * 3])
@pytest.mark.covering
def test_gradient_norms_evaluate_f_per_sample(loss, is_model_loss, lengths):
    net, (x, y) = ineq.MLP([2, 5, 3], "tanh").double(), make_tagging_batch(lengths)
    expected = oracle.compute_per_sample(net, x, y, loss)
    model = Net(lambda m, x, y: (u := m.net(x), loss(u, y)), net=net)
    arguments, f = ((model, (x, y)), lambda out: out[1]) if is_model_loss else ((net, x, y), loss)
    norms = ineq.gradient_norms(*arguments, f=f)
    assert_close(norms.input_grad_sq, expected.input_grad_sq)
    assert_close(norms.parameter_grad_sq, expected.rhs)


@pytest.mark.parametrize("loss", LOSSES)
def test_regularized_accepts_padded_batches_in_any_order(loss):
    model = ineq.MLP([2, 5, 3], "tanh").double()
    objective = ineq.Regularized(model, loss, input=1.0, batch=1.0)
    for lengths in [4] * 5, [1, 2, 3, 4, 0], [0, 0, 0, 2], [4] * 12, [3]:
        x, y = make_tagging_batch(lengths)
        objective(x, y)
        input_gradient, *parameter_gradients = torch.autograd.grad(
            loss(model(x.requires_grad_()), y), [x, *get_trainable_parameters(model)]
        )
        assert_close(objective.parts["input"], len(x) * input_gradient.square().sum())
        assert_close(objective.parts["batch"], sum(g.square().sum() for g in parameter_gradients))


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 12])
def test_model_loss_may_be_mean_or_sum(reduce, returns_logits, batch_size):
    def forward(m, x):
        loss = reduce(((u := m.net(x)).sin() * m.weight.exp()).sum(1))
        return {"loss": loss, "logits": u} if returns_logits else {"loss": loss}

    model = Net(forward, net=ineq.MLP([3, 5, 3], "tanh"), weight=torch.randn(3)).double()
    x, f = torch.randn(batch_size, 3).double(), lambda output: output["loss"]
    expected, report = oracle.compute_per_sample(model, x, f=f), ineq.check(model, x, f=f)
    assert_close(report.rhs, expected.rhs)
    assert_close(report.input_grad_sq, expected.input_grad_sq)
    for kind in PENALTY_KINDS:
        actual = ineq.penalty(model, x, f=f, kind=kind)
        assert_value_and_gradients_close(
            actual,
            compute_reference_penalty(model, x, f, kind, report.constant),
            get_trainable_parameters(model),
        )


@pytest.mark.parametrize("measure", [*PENALTY_KINDS, "check"])
@pytest.mark.parametrize(
    "loss", [lambda u: u.square().mean().sqrt(), lambda u: (u @ u.T).logsumexp(1).mean()]
)
def test_non_separable_model_loss_is_rejected(loss, measure):
    model, x = Net(lambda m, x: (u := m.a(x), loss(u)), a=nn.Linear(4, 3)), torch.randn(6, 4)
    options = {"f": lambda output: output[1]}
    with pytest.raises(ineq.IneqError, match="couples samples"):
        ineq.check(model, x, **options) if measure == "check" else ineq.penalty(
            model, x, kind=measure, **options
        )


@pytest.mark.parametrize("kind", ["parameter", "batch", "bound"])
def test_parameters_accepts_submodules(kind):
    case = build_case("pre_norm_residual")
    model, x, names = case.model, case.make_inputs(), ["d.weight", "d.bias", "b.weight"]
    report = ineq.check(model, x, f=case.f, parameters=["d", "b.weight"])
    assert_close(
        report.rhs,
        sum(oracle.compute_per_sample(model, x, f=case.f).by_parameter[k] for k in names),
    )
    actual = ineq.penalty(model, x, f=case.f, kind=kind, parameters=[model.d, "b.weight"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in names)
    expected = compute_reference_penalty(model, x, case.f, kind, report.constant)
    assert_value_and_gradients_close(actual, expected, get_trainable_parameters(model))


@pytest.mark.parametrize("one_sided", [False, True])
def test_target_applies_per_sample(one_sided):
    critic, x = ineq.MLP([4, 5, 1], "tanh").double(), torch.randn(9, 4).double().requires_grad_()
    norms = torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0].norm(dim=1)
    options = {"target": norms.mean().item(), "one_sided": one_sided}
    expected = (norms - options["target"]).clamp_min(0 if one_sided else -1e9).square()
    objective = ineq.Regularized(critic, torch.mean, input=1.0, **options)
    objective(x)
    assert_close(objective.parts["input"], expected.mean().detach())
    actual, weights = ineq.penalty(critic, x, reduction="none", **options), torch.arange(9).double()
    assert_value_and_gradients_close(
        actual @ weights, expected @ weights, get_trainable_parameters(critic)
    )


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: pack_sequence([torch.ones(3, 2), torch.ones(1, 2)]),
        lambda: ["some", "text"],
        lambda: [torch.ones(3, 2), torch.ones(1, 2)],
        lambda: {"nodes": torch.ones(3, 2), "edges": torch.ones(2, 5)},
        lambda: torch.ones(3),
    ],
)
def test_regularized_without_penalty_accepts_any_input_type(make_input):
    class InputRecorder(nn.Linear):
        def forward(self, item):
            self.received_input = item
            return self.weight

    model = InputRecorder(1, 1)
    assert torch.equal(ineq.Regularized(model, torch.sum)(make_input()), model.weight.sum())
    assert type(model.received_input) is type(make_input())


def test_regularized_state_dict_has_no_duplicates():
    model, x = make_tabular_problem()
    objective = ineq.Regularized(model, torch.mean, input=1.0, at=model.size, parameters=model.net)
    assert list(objective.state_dict()) == [f"model.{key}" for key in model.state_dict()]
    objective(x)
    assert_close(objective.parts["input"], ineq.penalty(model, x, f=torch.mean, at="size").detach())


def test_errors_distinguish_padding_from_graph_mixing():
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, lengths, True, False)
        return m.a(pad_packed_sequence(m.rnn(packed)[0], True)[0])

    model = Net(forward, rnn=nn.GRU(2, 3), a=nn.Linear(3, 2))
    with pytest.raises(ineq.IneqError, match=r"padded to the longest.*total_length"):
        ineq.check(model, (torch.randn(4, 5, 2), torch.tensor([5, 2, 3, 1])), f=torch.sum)
    graph_model = KeywordNet(lambda m, x, adjacency, *_: adjacency @ m.a(x), a=nn.Linear(2, 2))
    with pytest.raises(ineq.IneqError, match=r"mixes samples.*as on a graph") as error_info:
        ineq.check(graph_model, torch.randn(6, 2), shared={"mask": torch.rand(6, 6)})
    assert "statistics" not in str(error_info.value)


def test_regularized_and_gradient_norms_accept_shared_and_wrt():
    class MixingModel(nn.Module):
        def forward(self, a, b, mix):
            return self.net(a @ mix + b)

    model = MixingModel()
    model.net = ineq.MLP([4, 5, 3], "tanh").double()
    a, b, mix = torch.randn(3, 4, 4).double()
    options, f = {"wrt": "b", "constant": "circuit"}, lambda u: u.square().sum(1).mean()
    objective = ineq.Regularized(model, f, input=1.0, bound=1.0, **options)
    objective({"a": a, "b": b}, shared={"mix": mix})
    norms = ineq.gradient_norms(model, {"a": a, "b": b}, f=f, wrt="b", shared={"mix": mix})
    expected = oracle.compute_per_sample(model.net, a @ mix + b, f=f)
    lhs = ineq.check(model.net, a @ mix + b, f=f, constant="layerwise").lhs
    assert_close(norms.input_grad_sq, expected.input_grad_sq)
    assert_close(objective.parts["input"], expected.input_grad_sq.mean())
    assert_close(objective.parts["bound"], lhs.mean())


@pytest.mark.parametrize("at", ["tokens", "positions"])
@pytest.mark.parametrize("options", [{"target": 0.3}, {"reduction": "none"}])
def test_time_dimension_of_batch_size_is_not_treated_as_batch(at, options):
    def forward(m, ids):
        return m.head(
            (m.tokens(ids.T).transpose(0, 1) + m.positions(torch.arange(4))).tanh().mean(1)
        )

    submodules = {
        "tokens": nn.Embedding(9, 3),
        "positions": nn.Embedding(4, 3),
        "head": nn.Linear(3, 1),
    }
    model, ids = Net(forward, **submodules), torch.randint(9, (4, 4))
    with pytest.raises(ineq.IneqError, match="no leading batch dimension"):
        ineq.penalty(model, ids, at=at, **options)
    with pytest.raises(ineq.IneqError, match=r"'tokens'.*no leading batch dimension"):
        ineq.check(model, ids, at="tokens")


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_at_recurrent_layer_selects_used_output(batch_size):
    head = nn.Sequential(nn.Flatten(), *ineq.MLP([12, 4, 2], "tanh"))
    model = Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=nn.LSTM(2, 4, batch_first=True), head=head)
    model, x = model.double(), torch.randn(batch_size, 3, 2).double()
    expected = oracle.compute_per_sample(head, model.rnn(x)[0].detach()).input_grad_sq
    with ineq.record(model, at="rnn") as step:
        model(x)
    assert_close(step.penalty(reduction="none").detach(), expected)
    assert_close(ineq.penalty(model, x, at="rnn", reduction="none").detach(), expected)
    assert_close(ineq.check(model, x, at="rnn").input_grad_sq, expected)


@pytest.mark.parametrize("measure", [ineq.gradient_norms, partial(ineq.penalty, kind="parameter")])
def test_scale_grad_by_freq_is_rejected(measure):
    model = nn.Sequential(nn.Embedding(5, 3, scale_grad_by_freq=True), nn.Linear(3, 1))
    ids = torch.randint(5, (4, 2))
    with pytest.raises(ineq.IneqError, match=r"'0.weight'.*scale_grad_by_freq"):
        measure(model, ids, f=torch.sum)
    measure(model, ids, f=torch.sum, parameters="1")


def test_model_loss_that_couples_only_later_chunk_is_rejected():
    def forward(m, x):
        u = m.a(x)
        masked_output = u * (x[:, :1] > 5)
        return u.square().sum(1).mean() + (masked_output - masked_output.mean(0))[
            :, 0
        ].square().mean(), u

    x = torch.randn(200, 4)
    x[150:, 0] += 10
    with (
        solver_overrides.override_options(max_chunk_elements=2000),
        pytest.raises(ineq.IneqError, match="couples"),
    ):
        ineq.check(Net(forward, a=nn.Linear(4, 3)), x, f=lambda output: output[0])
