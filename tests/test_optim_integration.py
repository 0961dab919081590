"""Centralised optimizers with schedulers, checkpoints, GradScaler, closures and Lightning."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

from examples import centralization
from ineq.optim import centralize, centralized_tensors
from tests.optim_reference import (
    PRESETS,
    STEP_COUNT,
    TOLERANCES,
    compute_expected_preset_weights,
    compute_expected_weights,
    compute_loss,
    compute_momentum_direction,
    compute_weight_sums,
    make_preset,
    make_weights,
    take_steps,
)

parametrize_targets = pytest.mark.parametrize("on", ["gradient", "update"])


def make_sgd(weights=None, optimizer_class=torch.optim.SGD):
    return optimizer_class(weights or make_weights(), lr=0.05, momentum=0.9, weight_decay=0.1)


def save_and_load(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.mark.filterwarnings("error")
def test_centralize_works_in_place_with_existing_scheduler():
    optimizer = make_sgd()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    assert centralize(optimizer) is optimizer
    assert type(optimizer) is torch.optim.SGD
    expected = compute_expected_preset_weights("SGD_GC", gamma=0.9)
    assert_close(take_steps(optimizer, scheduler=scheduler), expected, **TOLERANCES)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("on", ["gradient", pytest.param("update", marks=pytest.mark.exhaustive)])
def test_training_resumed_from_state_dict_matches_reference(name, on):
    original = make_preset(name, on=on)
    weights = take_steps(original, range(15))
    resumed = make_preset(name, copy.deepcopy(weights), on=on, lr=9.0, weight_decay=0)
    resumed.load_state_dict(save_and_load(original.state_dict(), weights_only=True))
    assert_close(
        take_steps(resumed, range(15, STEP_COUNT)),
        compute_expected_preset_weights(name, on=on),
        **TOLERANCES,
    )


def test_loading_uncentralized_state_dict_keeps_centralization():
    optimizer = centralize(make_sgd())
    assert optimizer.state_dict() == make_sgd().state_dict()
    optimizer.load_state_dict(make_sgd().state_dict())
    assert_close(take_steps(optimizer), compute_expected_preset_weights("SGD_GC"), **TOLERANCES)


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value)),
        pytest.param(save_and_load, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("decay", ["coupled", "decoupled"])
@parametrize_targets
def test_copied_optimizer_centers_same_parameters(clone, decay, on):
    weights = make_weights()
    if decay == "coupled":
        original, centered = centralize(make_sgd(weights), on=on, exclude=weights[1]), [0, 2]
    else:
        original, centered = make_preset("SGDW_GCC", weights, on=on, only=weights[0]), [0]
    take_steps(original, range(15))
    expected = compute_expected_weights(
        compute_momentum_direction, centered=centered, on=on, **{decay: 0.1}
    )
    for optimizer in (clone(clone(original)), original):
        assert_close(take_steps(optimizer, range(15, STEP_COUNT)), expected, **TOLERANCES)


def test_deleted_optimizer_is_freed_without_garbage_collection():
    make_sgd()  # torch's lazy imports put the first optimizer of a process in a reference cycle.
    reference = weakref.ref(centralize(make_sgd()))
    assert reference() is None


@pytest.mark.parametrize("name", ["SGD_GC", "SGDW_GCC", "Adam_GC", "AdamW_GCC", "Adagrad_GCC"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@parametrize_targets
def test_grad_scaler_skips_only_overflowed_step(name, fused, unscale_first, on):
    weights = make_weights(torch.float32)
    optimizer = make_preset(name, weights, fused=fused, on=on)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(compute_loss(weights, step)).backward()
        if step == 3:
            weights[0].grad[0] = torch.inf
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    expected = compute_expected_preset_weights(name, on=on, steps=[0, 1, 2, 4, 5])
    assert scaler.get_scale() == 512
    assert_close(weights, [weight.float() for weight in expected])


@parametrize_targets
def test_added_param_group_uses_its_weight_decay(on):
    weights = make_weights()
    optimizer = centralize(make_sgd(weights[:1]), on=on)
    optimizer.add_param_group({"params": weights[1:], "weight_decay": 0.4})
    first, second = (
        compute_expected_weights(compute_momentum_direction, coupled=decay, on=on)
        for decay in (0.1, 0.4)
    )
    assert_close(take_steps(optimizer), first[:1] + second[1:], **TOLERANCES)


@pytest.mark.parametrize("name", ["Adam_GC", "SGDW_GCC"])
@pytest.mark.parametrize("by_keyword", [False, True])
@parametrize_targets
def test_step_calls_closure_once_and_returns_its_loss(name, by_keyword, on):
    weights, losses = make_weights(), []
    optimizer = make_preset(name, weights, on=on)

    def closure():
        optimizer.zero_grad()
        losses.append(compute_loss(weights, len(losses)))
        losses[-1].backward()
        return losses[-1]

    for _ in range(STEP_COUNT):
        loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        assert loss is losses[-1]
    assert_close(weights, compute_expected_preset_weights(name, on=on), **TOLERANCES)


def test_lbfgs_finds_minimum_subject_to_constant_weight_sums():
    weight = make_weights()[2]
    curvature = torch.arange(1.0, 6.0, dtype=torch.float64)
    # By Lagrange multipliers, Σ c w² with Σ w fixed is minimal at w ∝ 1/c.
    expected = compute_weight_sums([weight])[:, None] / curvature / (1 / curvature).sum()
    optimizer = centralize(
        torch.optim.LBFGS([weight], max_iter=50, tolerance_change=0, line_search_fn="strong_wolfe")
    )

    def closure():
        optimizer.zero_grad()
        loss = (curvature * weight**2).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_close(weight, expected, rtol=0, atol=1e-6)


def test_lightning_with_accumulation_scheduler_and_checkpoint_matches_reference(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(make_weights())

        def training_step(self, batch):
            return compute_loss(self.weights, self.global_step)

        def configure_optimizers(self):
            optimizer = centralize(make_sgd(list(self.weights)))
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def fit(epochs, checkpoint):
        module = Module()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(module, torch.utils.data.DataLoader(range(STEP_COUNT)), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return list(module.weights)

    fit(1, None)
    assert_close(
        fit(2, tmp_path / "last.ckpt"),
        compute_expected_preset_weights("SGD_GC", gamma=0.9),
        **TOLERANCES,
    )


@parametrize_targets
def test_subclass_that_runs_hooks_twice_matches_reference(on):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    make_sgd()  # Constructing an SGD makes torch wrap `SGD.step` with the hooks.
    optimizer, calls = centralize(make_sgd(optimizer_class=Subclass), on=on, decay="coupled"), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    assert_close(
        take_steps(optimizer), compute_expected_preset_weights("SGD_GC", on=on), **TOLERANCES
    )
    assert len(calls) == 2 * STEP_COUNT


@pytest.mark.parametrize("name", PRESETS)
def test_preset_runs_user_hook_once_with_weight_decay_restored(name):
    make_sgd()
    optimizer, weight_decays = make_preset(name), []
    optimizer.register_step_post_hook(
        lambda o, *_: weight_decays.append(o.param_groups[0]["weight_decay"])
    )
    take_steps(optimizer, range(3))
    assert weight_decays == [0.1] * 3


@pytest.mark.parametrize("first_on", ["gradient", "update"])
@parametrize_targets
def test_second_centralize_call_replaces_settings(first_on, on):
    optimizer = centralize(centralize(make_sgd(), on=first_on, conv_only=True), on=on)
    assert len(centralized_tensors(optimizer)) == 3
    assert_close(
        take_steps(optimizer), compute_expected_preset_weights("SGD_GC", on=on), **TOLERANCES
    )


@parametrize_targets
def test_optimizer_is_usable_after_closure_raises(on):
    optimizer = make_preset("SGDW_GCC", on=on)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_close(
        take_steps(optimizer), compute_expected_preset_weights("SGDW_GCC", on=on), **TOLERANCES
    )


@parametrize_targets
def test_frozen_mask_is_not_modified(on):
    mask = torch.full((2, 2, 2, 2), -torch.inf).triu(1)
    frozen, weights = torch.nn.Parameter(mask.clone(), requires_grad=False), make_weights()
    optimizer = make_preset("SGDW_GCC", [frozen, *weights], on=on)
    compute_loss(weights, 0).backward()
    optimizer.step()
    assert torch.equal(frozen, mask)


def test_example_prints_results_and_saves_figure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.get_layout_engine", lambda _: None)  # For speed.
    with torch.random.fork_rng():
        centralization.main(["--quick", "--out", str(tmp_path)])
    stdout = capsys.readouterr().out
    assert stdout.count(": holds") == len(centralization.NETWORKS)
    assert stdout.count("| BN + WS | Adam") == 4
    assert "nan" not in stdout
    assert (tmp_path / "centralization.png").read_bytes().startswith(b"\x89PNG")
