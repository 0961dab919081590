"""Compare the centralised optimizers with their NumPy reference implementations."""

import numpy as np
import pytest
import torch
from torch import nn

import ineq.optim
from ineq.optim import centralize
from tests.optim_reference import (
    PRESETS,
    TOLERANCES,
    compute_expected_preset_weights,
    compute_loss,
    compute_weight_sums,
    make_preset,
    make_weights,
    project,
    take_steps,
)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    ("on", "weight_decay"),
    [
        ("gradient", 0.1),
        ("update", 0.1),
        pytest.param("gradient", 0, marks=pytest.mark.exhaustive),
        pytest.param("update", 0, marks=pytest.mark.exhaustive),
    ],
)
def test_preset_matches_reference_with_scheduler(name, on, weight_decay):
    optimizer = make_preset(name, on=on, weight_decay=weight_decay)
    weights = take_steps(
        optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    )
    expected = compute_expected_preset_weights(name, weight_decay, on=on, gamma=0.95)
    torch.testing.assert_close(weights, expected, **TOLERANCES)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    "kernel",
    [pytest.param({}, marks=pytest.mark.exhaustive), {"foreach": True}, {"fused": True}],
    ids=str,
)
def test_maximize_matches_reference_with_every_kernel(name, kernel):
    weights = take_steps(make_preset(name, maximize=True, **kernel))
    torch.testing.assert_close(
        weights, compute_expected_preset_weights(name, sign=-1), **TOLERANCES
    )


@pytest.mark.parametrize("name", ["SGD_GC", "SGDW_GCC"])
def test_tensor_lr_and_weight_decay_match_reference(name):
    lr, weight_decay = torch.tensor([0.05, 0.1], dtype=torch.float64)
    weights = take_steps(make_preset(name, lr=lr, weight_decay=weight_decay))
    torch.testing.assert_close(weights, compute_expected_preset_weights(name), **TOLERANCES)


@pytest.mark.parametrize("on", ["gradient", "update"])
def test_channels_last_weight_matches_reference(on):
    weights = make_weights()
    weights[0].data = weights[0].data.to(memory_format=torch.channels_last)
    take_steps(make_preset("Adam_GC", weights, on=on))
    assert not weights[0].grad.is_contiguous()
    torch.testing.assert_close(
        weights, compute_expected_preset_weights("Adam_GC", on=on), **TOLERANCES
    )


@pytest.mark.parametrize(
    "optimizer_name",
    ["SGD", "Adam", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"],
)
def test_coupled_decay_equals_l2_penalty_in_loss(optimizer_name):
    optimizer_class = getattr(torch.optim, optimizer_name)
    actual = take_steps(centralize(optimizer_class(make_weights(), weight_decay=0.3)), range(10))
    expected = make_weights()
    reference_optimizer = optimizer_class(expected, weight_decay=0)
    for step in range(10):
        reference_optimizer.zero_grad()
        (compute_loss(expected, step) + 0.15 * sum(w.square().sum() for w in expected)).backward()
        for weight in expected[:3]:
            weight.grad = torch.from_numpy(project(weight.grad.numpy()))
        reference_optimizer.step()
    torch.testing.assert_close(actual, expected, **TOLERANCES)


@pytest.mark.parametrize("optimizer_name", ["AdamW", "Adafactor", "Muon", "Adam", "NAdam", "RAdam"])
def test_decoupled_decay_is_not_added_to_gradient(optimizer_name):
    has_option = optimizer_name in ("Adam", "NAdam", "RAdam")
    options = {"decoupled_weight_decay": True} if has_option else {}
    weight = make_weights()[2]
    expected = project(np.cos(weight.detach().numpy()))
    take_steps(
        centralize(getattr(torch.optim, optimizer_name)([weight], weight_decay=0.3, **options)), [0]
    )
    np.testing.assert_allclose(weight.grad, expected, **TOLERANCES)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("on", ["gradient", pytest.param("update", marks=pytest.mark.exhaustive)])
def test_weight_sums_are_conserved_only_by_sgd_or_centered_updates(name, on):
    initial_sums = compute_weight_sums(make_weights()[:1])
    drift = (
        (compute_weight_sums(take_steps(make_preset(name, on=on))[:1]) - initial_sums).abs().max()
    )
    if on == "update" or name in ("SGD_GC", "SGD_GCC"):
        assert drift < 1e-12
    else:
        assert drift > 1e-3


def test_response_to_constant_input_shift_is_unchanged_by_training():
    initial = make_weights()[2].detach()
    trained = take_steps(make_preset("SGD_GC", nesterov=True))[2].detach()
    x = torch.arange(5.0, dtype=torch.float64)
    assert not torch.allclose(trained, initial)
    torch.testing.assert_close(trained @ (x + 3) - trained @ x, 3 * initial.sum(1), **TOLERANCES)


def test_blockwise_centering_of_large_tensor_matches_reference(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    weight = nn.Parameter(torch.zeros(9001, 10, 3, 3, dtype=torch.float64))
    weight.grad = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)).double()
    expected = -project(weight.grad.numpy())
    ineq.optim.SGD_GC([weight], lr=1).step()
    np.testing.assert_allclose(weight.detach(), expected, **TOLERANCES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_do_not_overflow(dtype):
    weight = nn.Parameter(torch.zeros(1, 4, dtype=dtype))
    weight.grad = 8192 * torch.tensor([[2, 3, 4, 7]], dtype=dtype)
    ineq.optim.SGD_GC([weight], lr=1 / 8192).step()
    assert weight.tolist() == [[2, 1, 0, -3]]
