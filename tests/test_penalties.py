"""The values and gradients of the penalties."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

import ineq
from tests import oracle
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close
from tests.penalty_reference import (
    PENALTY_KINDS,
    assert_value_and_gradients_close,
    compute_reference_penalty,
    get_trainable_parameters,
)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", PENALTY_KINDS)
@pytest.mark.parametrize("has_f", [True, False])
@pytest.mark.covering
def test_model_cases_match_per_sample_loop(name, kind, has_f):
    case = build_case(name)
    x, f, constant = case.make_inputs(4), case.f if has_f else None, None
    if kind == "bound":
        names = [key for key, p in case.model.named_parameters() if p.requires_grad]
        report = ineq.check(case.model, x, f=f, parameters=names)
        constant = report.constant
        if report.verdict == "vacuous":
            with pytest.raises(ineq.IneqError, match="no layer's terms count"):
                ineq.penalty(case.model, x, f=f, kind=kind)
            return
    expected = compute_reference_penalty(case.model, x, f, kind, constant)
    actual = ineq.penalty(case.model, x, f=f, kind=kind)
    if "weight_norm" in name and kind in ("parameter", "batch"):
        assert_close(actual.detach(), expected.detach())  # The reference gradient is wrong here.
    else:
        assert_value_and_gradients_close(actual, expected, get_trainable_parameters(case.model))


def test_torch_double_backward_is_wrong_under_weight_norm():
    """This is why the penalties decompose weight norm. They pass the same gradcheck below."""
    case = build_case("weight_norm")

    def compute_penalty(*_):
        return compute_reference_penalty(case.model, case.make_inputs(2), case.f, "batch")

    assert not torch.autograd.gradcheck(
        compute_penalty, get_trainable_parameters(case.model), raise_exception=False
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
@pytest.mark.covering(kind=["parameter"], name=REPRESENTATIVE_NAMES)
def test_model_cases_pass_gradcheck(name, kind):
    case = build_case(name)
    x = case.make_inputs(3)

    def compute_penalty(*_):  # gradcheck perturbs the parameters in place.
        return ineq.penalty(case.model, x, f=case.f, kind=kind)

    assert torch.autograd.gradcheck(
        compute_penalty, get_trainable_parameters(case.model), fast_mode=True, atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
@pytest.mark.parametrize("norm", [None, "layer"])
@pytest.mark.covering
def test_large_float32_layers_match_torch_func(kind, norm):
    model = ineq.MLP([300, 256, 256, 5], "tanh", norm=norm)
    x, y = torch.randn(160, 300), torch.randint(5, (160,))
    float64_model = copy.deepcopy(model).double()

    def compute_loss(theta, x, y):
        return F.cross_entropy(functional_call(float64_model, theta, (x[None],)), y[None])

    compute_per_sample_gradients = vmap(grad(compute_loss, argnums=(0, 1)), (None, 0, 0))
    theta_grads, x_grads = compute_per_sample_gradients(
        dict(float64_model.named_parameters()), x.double(), y
    )
    expected = {
        "input": lambda: x_grads.square().sum(1).mean(),
        "parameter": lambda: sum(g.square().sum() for g in theta_grads.values()) / len(x),
        "batch": lambda: sum(g.mean(0).square().sum() for g in theta_grads.values()),
    }[kind]()
    (F.cross_entropy(float64_model(x.double()), y) + expected).backward()
    objective = ineq.Regularized(model, F.cross_entropy, **{kind: 1.0})
    objective(x, y).backward()
    assert_close(objective.parts[kind], expected.detach(), 1e-5)
    for actual_tensor, expected_tensor in zip(
        model.parameters(), float64_model.parameters(), strict=True
    ):
        assert_close(
            actual_tensor.grad,
            expected_tensor.grad,
            0,
            atol=1e-4 * expected_tensor.grad.abs().max().item(),
        )


@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
def test_gradient_propagates_through_x(kind):
    case = build_case("layer_norm")
    x = case.make_inputs(3).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: ineq.penalty(case.model, 2 * x, f=case.f, kind=kind), x
    )


@pytest.mark.parametrize("kind", ["parameter", "batch"])
def test_parameter_gradient_treats_model_generated_x_as_constant(kind):
    model = ineq.MLP([4, 5, 4], "tanh").double()
    x = model(torch.randn(3, 4, dtype=torch.float64))
    assert_close(
        ineq.penalty(model, x, kind=kind).detach(),
        compute_reference_penalty(model, x, None, kind).detach(),
    )


def test_target_gives_the_wgan_penalty():
    critic, x = ineq.MLP([4, 5, 1], "tanh").double(), torch.randn(6, 4).double().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    expected = ((gradient.norm(dim=1) - 1) ** 2).mean()
    assert_value_and_gradients_close(
        ineq.penalty(critic, x, target=1.0), expected, get_trainable_parameters(critic)
    )


@pytest.mark.parametrize("options", [*({"kind": kind} for kind in PENALTY_KINDS), {"target": 1.0}])
@pytest.mark.parametrize("name", ["dead_layer", "zero_matrix"])
def test_gradients_stay_finite_at_zero_norm(name, options):
    case = build_case(name)
    ineq.penalty(case.model, case.make_inputs(), f=case.f, **options).backward()
    assert all(p.grad.isfinite().all() for p in case.model.parameters())


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_projections_are_unbiased(kind):
    model, x = ineq.MLP([4, 6, 5], "tanh").double(), torch.randn(8, 4).double()
    exact = ineq.penalty(model, x, kind=kind).item()
    estimates = torch.stack(
        [ineq.penalty(model, x, kind=kind, projections=2).detach() for _ in range(300)]
    )
    assert 0 < estimates.std() < exact
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / len(estimates) ** 0.5


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_input_is_not_modified(kind):
    case = build_case("in_place")
    x = case.make_inputs()
    ineq.penalty(case.model, x, f=case.f, kind=kind).backward()
    assert torch.equal(x, case.make_inputs()) and not x.requires_grad and x.grad is None


def test_zero_weights_give_exactly_the_loss():
    model, x, y = ineq.MLP([300, 300, 3]), torch.randn(200, 300), torch.randint(3, (200,))
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), ignore_index=1)
    assert torch.equal(ineq.Regularized(model, loss)(x, y), loss(model(x), y))


def test_regularized_adds_all_penalties_from_one_forward_pass():
    model, x, y = (
        ineq.MLP([4, 5, 3], "tanh").double(),
        torch.randn(6, 4).double(),
        torch.arange(6) % 3,
    )
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]).double(), ignore_index=1)
    weights = dict(zip(PENALTY_KINDS, [0.1, 0.2, 0.3, 0.4], strict=True))
    penalties = {kind: ineq.penalty(model, x, y, f=loss, kind=kind) for kind in PENALTY_KINDS}
    expected = loss(model(x), y) + sum(weights[kind] * penalties[kind] for kind in PENALTY_KINDS)
    outputs = []
    model.register_forward_hook(lambda *call: outputs.append(call[2]))
    objective = ineq.Regularized(model, loss, **weights)
    assert_value_and_gradients_close(objective(x, y), expected, get_trainable_parameters(model))
    assert len(outputs) == 1 and torch.equal(objective.output, outputs[0])
    assert list(objective.parts) == ["loss", *PENALTY_KINDS]
    assert not any(t.requires_grad for t in (objective.output, *objective.parts.values()))
    report, reduction_scale = ineq.check(model, x, y, f=loss), 6 / (2 * 1 + 2 * 5)
    assert_close(objective.parts["parameter"], reduction_scale**2 * report.rhs.mean())
    assert_close(objective.parts["bound"], reduction_scale**2 * report.lhs.mean())


@pytest.mark.parametrize("batch_size", [1, 2, 9])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: lambda u, y: loss(u, y)])
@pytest.mark.parametrize("loss_class", [nn.MSELoss, nn.BCEWithLogitsLoss, nn.CrossEntropyLoss])
def test_penalty_is_independent_of_loss_reduction(batch_size, reduction, wrap, loss_class):
    model, x, y = (
        ineq.MLP([4, 5, 3], "tanh").double(),
        torch.randn(batch_size, 4).double(),
        torch.rand(batch_size, 3).double(),
    )
    loss = loss_class(reduction=reduction)
    objective = ineq.Regularized(model, wrap(loss), input=1.0, parameter=1.0)
    objective(x, y)
    expected = oracle.compute_per_sample(model, x, y, loss)
    assert_close(objective.parts["input"], expected.input_grad_sq.mean())
    assert_close(objective.parts["parameter"], expected.rhs.mean())


def test_r1_penalises_output_instead_of_loss():
    model, x = ineq.MLP([4, 5, 1], "tanh").double(), torch.randn(6, 4).double()
    objective = ineq.Regularized(model, nn.BCEWithLogitsLoss(), input=5.0, f=lambda u: u)
    objective(x, torch.ones(6, 1).double())
    assert_close(objective.parts["input"], oracle.compute_per_sample(model, x).input_grad_sq.mean())


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_loss_and_penalty_share_dropout_mask(kind):
    model, x = ineq.MLP([4, 16, 1], "tanh", dropout=0.5).double(), torch.randn(1, 4).double()
    masks = []
    model[2].register_forward_hook(lambda _, inputs, out: masks.append((out / inputs[0]).detach()))
    objective = ineq.Regularized(model, lambda u: u.square().mean(), **{kind: 1.0})
    objective(x)
    (mask,) = masks
    fixed_mask_model = Net(lambda m, x: m.b(m.a(x).tanh() * mask), a=model[0], b=model[3])
    constant = ineq.check(fixed_mask_model, x).constant
    assert_close(
        objective.parts[kind],
        compute_reference_penalty(fixed_mask_model, x, torch.square, kind, constant).detach(),
    )
    assert_close(objective.parts["loss"], fixed_mask_model(x).square().mean().detach())


@pytest.mark.parametrize("kind", ["input", "batch"])
def test_batch_norm_in_train_mode_matches_manual_penalty(kind):
    model = ineq.MLP([4, 5, 3], "tanh", norm="batch").double()
    model_copy, x, y = (
        copy.deepcopy(model),
        torch.randn(6, 4).double().requires_grad_(),
        torch.arange(6) % 3,
    )
    loss = F.cross_entropy(model_copy(x), y)
    if kind == "input":
        expected = torch.autograd.grad(6 * loss, x, create_graph=True)[0].square().sum(1).mean()
    else:
        gradients = torch.autograd.grad(
            loss, get_trainable_parameters(model_copy), create_graph=True
        )
        expected = sum(g.square().sum() for g in gradients)
    (loss + expected).backward()
    ineq.Regularized(model, F.cross_entropy, **{kind: 1.0})(x, y).backward()
    for actual_tensor, expected_tensor in zip(
        model.parameters(), model_copy.parameters(), strict=True
    ):
        assert_close(actual_tensor.grad, expected_tensor.grad, atol=1e-12)
    for actual_tensor, expected_tensor in zip(model.buffers(), model_copy.buffers(), strict=True):
        assert torch.equal(actual_tensor, expected_tensor)


@pytest.mark.parametrize("kind", ["parameter", "bound"])
def test_per_sample_penalties_reject_batch_statistics(kind):
    model, x = ineq.MLP([4, 5, 3], norm="batch"), torch.randn(6, 4)
    with pytest.raises(ineq.IneqError, match=r"'1' \(BatchNorm1d\).*'input' or 'batch'.*LayerNorm"):
        ineq.penalty(model, x, kind=kind)
    assert model[1].num_batches_tracked == 0
    functional_model = Net(lambda m, x: F.batch_norm(m.a(x), None, None, training=True), a=model[0])
    with pytest.raises(ineq.IneqError, match="batch_norm"):
        ineq.penalty(functional_model, x, kind=kind)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_gives_same_value_without_graph(context):
    model, x, y = ineq.MLP([4, 5, 3], norm="layer"), torch.randn(6, 4), torch.arange(6) % 3
    objective = ineq.Regularized(model, F.cross_entropy, **dict.fromkeys(PENALTY_KINDS, 0.5))
    expected = objective(x, y).detach()
    with context():
        value = objective(x.clone(), y.clone())
    assert not value.requires_grad
    assert_close(value, expected, 1e-6)


@pytest.mark.parametrize("step_count", [50, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_tensor_count_is_constant_without_garbage_collection(step_count):
    model, x, y = ineq.MLP([4, 5, 3], norm="layer"), torch.randn(6, 4), torch.arange(6) % 3
    objective = ineq.Regularized(model, F.cross_entropy, **dict.fromkeys(PENALTY_KINDS, 0.5))

    def count_tensors_after(steps):
        for _ in range(steps):
            objective(x, y).backward()
        return sum(type(obj) is torch.Tensor for obj in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert count_tensors_after(3) == count_tensors_after(step_count)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "weight"}, "kind='weight' is unknown"),
        ({"kind": "batch", "target": 1.0}, "kind='input' alone"),
        ({"target": -1.0}, "target is -1.0"),
        ({"projections": 0}, "positive integer"),
        ({"projections": 1, "target": 1.0}, "biased"),
        ({"f": lambda u: (u @ u.T).logsumexp(1)}, "couples samples"),
        ({"f": lambda u: u.detach().sum()}, "not connected"),
        ({"f": lambda u: u}, "one number for each sample"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ineq.IneqError, match=message):
        ineq.penalty(ineq.MLP([4, 5, 3]), torch.randn(6, 4), **options)


def test_disconnected_input_empty_theta_and_negative_weight_are_rejected():
    detached_model = Net(lambda m, x: m.a(x.detach()), a=nn.Linear(4, 2))
    with pytest.raises(ineq.IneqError, match="not connected"):
        ineq.penalty(detached_model, torch.randn(6, 4))
    with pytest.raises(ineq.IneqError, match="θ is empty"):
        ineq.penalty(nn.Linear(4, 2).requires_grad_(False), torch.randn(6, 4), kind="parameter")
    with pytest.raises(ineq.IneqError, match=r"input=-0\.1"):
        ineq.Regularized(detached_model, F.mse_loss, input=-0.1)


@pytest.mark.parametrize("kind", PENALTY_KINDS)
@pytest.mark.parametrize("name", ["layer_norm", "squeezed_output", "over_tokens", "two_inputs"])
def test_batch_of_one_matches_reference(name, kind):
    case = build_case(name)
    x, constant = case.make_inputs(1), ineq.check(case.model, case.make_inputs(1)).constant
    actual = ineq.penalty(case.model, x, f=case.f, kind=kind)
    expected = compute_reference_penalty(case.model, x, case.f, kind, constant)
    assert_value_and_gradients_close(actual, expected, get_trainable_parameters(case.model))


@pytest.mark.parametrize("kind", ["parameter", "batch"])
def test_token_ids_need_no_gradient(kind):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(8, 3)).double()
    ids = torch.randint(9, (6, 2))
    expected = compute_reference_penalty(model, ids, None, kind)
    assert_value_and_gradients_close(
        ineq.penalty(model, ids, kind=kind), expected, get_trainable_parameters(model)
    )


def test_trainable_target_gets_gradient_only_from_loss():
    model, x = ineq.MLP([4, 5, 4], "tanh").double(), torch.randn(6, 4).double()
    y = model(x.flip(1))
    expected = F.mse_loss(model(x), model(x.flip(1)))
    expected = expected + ineq.penalty(model, x, y.detach(), f=F.mse_loss, kind="batch")
    actual = ineq.Regularized(model, F.mse_loss, batch=torch.tensor(1.0))(x, y)
    assert_value_and_gradients_close(actual, expected, get_trainable_parameters(model))


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_model_generated_state_is_treated_as_constant(kind):
    model = Net(lambda m, x, state: m.net(x + state), net=ineq.MLP([4, 5, 4], "tanh")).double()
    x = torch.randn(6, 4).double()
    state = model.net(x)
    values = [ineq.penalty(model, (x, s), kind=kind, wrt=0) for s in (state, state.detach())]
    assert_close(values[0].detach(), values[1].detach())


def test_fused_attention_is_replaced_by_one_with_a_second_derivative():
    block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model, x = (
        nn.Sequential(block, nn.Flatten(), nn.Linear(12, 1)).double(),
        torch.randn(3, 3, 4).double(),
    )
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = compute_reference_penalty(model, x, None, "input")
    assert_value_and_gradients_close(
        ineq.penalty(model, x), expected, get_trainable_parameters(model)
    )


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_gradient_hooks_are_not_part_of_the_derivative(kind):
    def forward(m, x):
        z = m.net[0](x)
        z.register_hook(lambda gradient: -10 * gradient)
        return m.net[1:](z)

    net, x = ineq.MLP([4, 5, 3], "tanh").double(), torch.randn(6, 4).double()
    hooked_model, report = Net(forward, net=net), ineq.check(net, x)
    expected = compute_reference_penalty(net, x, None, kind, report.constant)
    assert_close(ineq.penalty(hooked_model, x, kind=kind).detach(), expected.detach(), 1e-8)
    assert_close(ineq.check(hooked_model, x).tightness, report.tightness)


@pytest.mark.parametrize("kind", ["parameter", "batch"])
def test_cached_fused_weight_norm_has_the_correct_gradient(kind):
    case = build_case("weight_norm")
    expected = ineq.penalty(case.model, case.make_inputs(), kind=kind)
    with nn.utils.parametrize.cached():
        case.model(case.make_inputs())
        actual = ineq.penalty(case.model, case.make_inputs(), kind=kind)
    assert_value_and_gradients_close(actual, expected, get_trainable_parameters(case.model))
