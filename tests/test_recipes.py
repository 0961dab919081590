"""The code of docs/recipes.md matches direct autograd computations."""

import contextlib
import copy
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

import ineq
from tests import language_models
from tests.doc_pages import CODE_BLOCK_PATTERN, REPOSITORY_ROOT, read_page
from tests.oracle import assert_close, compute_per_sample

LENGTHS = [8, 2, 5, 3, 7, 2, 4]


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    namespace = {"__name__": "recipes"}
    with contextlib.chdir(tmp_path_factory.mktemp("page")):
        for block in CODE_BLOCK_PATTERN.findall(read_page(REPOSITORY_ROOT / "docs" / "recipes.md")):
            exec(block, namespace)
    return SimpleNamespace(**namespace)


def compute_flat_gradient(value, model):
    gradients = grad(value, [*model.parameters()], materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def get_flat_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_same_objective(actual, expected, model):
    assert_close(actual.detach(), expected.detach())
    assert_close(
        compute_flat_gradient(actual, model), compute_flat_gradient(expected, model), atol=1e-14
    )


def collate_micro_batch(samples):
    """Collate `samples`, padded only to their longest sequence."""
    batch = transformers.default_data_collator(samples)
    width = batch["attention_mask"].sum(1).max()
    return {key: t[:, :width].contiguous() if t.ndim == 2 else t for key, t in batch.items()}


@pytest.mark.parametrize(("batch_size", "accumulation_steps"), [(7, 1), (3, 3), (2, 8)])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
@pytest.mark.covering
def test_trainer_step_matches_one_large_batch(
    recipes, tmp_path, name, batch_size, accumulation_steps
):
    model, batch = language_models.build_model(name), language_models.make_batch(name, LENGTHS)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model_copy = copy.deepcopy(model)
    x = model_copy.get_input_embeddings()(batch["input_ids"])
    with sdpa_kernel(SDPBackend.MATH):
        logits = model_copy(inputs_embeds=x, attention_mask=batch["attention_mask"]).logits
    labels = batch["labels"]
    if name != "bert":
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    loss = F.cross_entropy(logits, labels)
    penalty = 0.1 * len(LENGTHS) * grad(loss, x, create_graph=True)[0].square().sum()
    assert penalty > 0.01 * loss

    samples = [{key: t[i] for key, t in batch.items()} for i in range(len(LENGTHS))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation_steps,
        max_steps=1,
        logging_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        use_cpu=True,
    )
    trainer_class = recipes.PenalisedTrainer if name == "bert" else recipes.PenalisedCausalTrainer
    trainer = trainer_class(model, arguments, collate_micro_batch, samples, samples)
    # Hugging Face computes a language model's loss and all logged values in float32.
    assert_close(trainer.evaluate()["eval_loss"], loss.detach(), 1e-6)
    trainer.train()
    assert_close(trainer.state.log_history[0]["loss"], (loss + penalty).detach(), 1e-6)
    expected = compute_flat_gradient(loss + penalty, model_copy)
    assert (
        get_flat_weights(model_copy) - get_flat_weights(model) - expected
    ).norm() < 1e-6 * expected.norm()

    checkpoint_directory = tmp_path / "checkpoint-1"
    loaded, loading_info = type(model).from_pretrained(
        checkpoint_directory, output_loading_info=True
    )
    assert not any(loading_info.values()) and torch.equal(
        get_flat_weights(loaded), get_flat_weights(model)
    )
    for (
        path
    ) in checkpoint_directory.iterdir():  # A pickled ineq object would contain its module name.
        assert b"ineq." not in path.read_bytes(), path


@pytest.fixture
def lightning_setup(recipes, tmp_path):
    module, x, y = recipes.Classifier().double(), torch.randn(7, 4).double(), torch.randint(3, (7,))
    trainer = lightning.Trainer(
        accelerator="cpu", precision="64-true", max_steps=1, logger=False, default_root_dir=tmp_path
    )
    return trainer, module, x, y


def test_lightning_step_matches_autograd_and_saves_each_weight_once(lightning_setup):
    trainer, module, x, y = lightning_setup
    model_copy, leaf = copy.deepcopy(module.model), x.clone().requires_grad_()
    losses = F.cross_entropy(model_copy(leaf), y, reduction="none")
    penalty = grad(losses.sum(), leaf, create_graph=True)[0].square().sum(1).mean()
    trainer.fit(module, DataLoader(TensorDataset(x, y), 7))
    assert_close(trainer.callback_metrics["penalty"], penalty.detach(), 1e-7)  # In float32.
    expected = 0.1 * compute_flat_gradient(losses.mean() + 0.1 * penalty, model_copy)
    assert_close(get_flat_weights(model_copy) - get_flat_weights(module), expected)
    state = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    assert list(state) == [f"model.{key}" for key in model_copy.state_dict()]


def test_lightning_summarises_all_validation_samples(lightning_setup):
    trainer, module, x, y = lightning_setup
    expected = compute_per_sample(module.model, x, y, F.cross_entropy, layers=True)
    constant = sum(
        (1 + t.input_norm**2) / (t.weight_norm * t.jacobian_norm) ** 2 for t in expected.layers
    )
    tightness = constant * expected.input_grad_sq / expected.rhs
    for _ in range(2):  # The second epoch must not reuse reports from the first.
        (logged,) = trainer.validate(module, DataLoader(TensorDataset(x, y), 3))
        assert logged["samples"] == 7 and logged["holds"] == 1
        assert_close(logged["rhs_mean"], expected.rhs.mean(), 1e-7)
        assert_close(logged["tightness_max"], tightness.max(), 4e-5)


def test_physics_informed_loss_matches_closed_form(recipes):
    u, t = ineq.MLP([1, 5, 1], "tanh").double(), torch.rand(9, 1).double()
    w, v, h = u[0].weight[:, 0], u[2].weight[0], u[0](t).tanh()
    value, first_derivative = h @ v + u[2].bias, (w * (1 - h**2)) @ v
    second_derivative = (-2 * w**2 * h * (1 - h**2)) @ v
    initial_residual = u[0].bias.tanh() @ v + u[2].bias[0] - 1
    expected = (
        (first_derivative + value).square().mean()
        + initial_residual**2
        + 0.01 * (second_derivative + first_derivative).square().mean()
    )
    assert_same_objective(recipes.physics_loss(u, t), expected, u)


def test_block_check_under_model_loss_matches_autograd(recipes):
    model, batch = language_models.build_model("bert"), language_models.make_batch("bert", LENGTHS)
    report, block, block_inputs = recipes.check_block(model, batch), model.bert.encoder.layer[1], []
    options = {"at": "bert.encoder.layer.0", "parameters": block}
    assert ineq.check(model, batch, f=lambda out: out.loss, **options).verdict == "vacuous"
    assert report.holds and (report.lhs > 0).all()
    block.register_forward_pre_hook(lambda _, arguments: block_inputs.append(arguments[0]))
    for i, length in enumerate(LENGTHS):
        loss = model(batch["input_ids"][[i], :length], labels=batch["labels"][[i]]).loss
        input_gradient = grad(loss, block_inputs[-1], retain_graph=True)[0]
        assert_close(report.input_grad_sq[i], input_gradient.square().sum())
        assert_close(report.rhs[i], compute_flat_gradient(loss, block).square().sum())


def test_patch_critic_penalty_requires_summed_f(recipes):
    critic, x = copy.deepcopy(recipes.critic).double(), torch.randn(4, 3, 8, 8).double()
    scores = critic(x.requires_grad_())
    (input_gradients,) = grad(scores, x, torch.ones_like(scores), create_graph=True)
    expected_penalty = (input_gradients.flatten(1).norm(dim=1) - 1).square().mean()
    without_f = ineq.penalty(critic, x, target=1.0).detach()
    assert_close(
        without_f, (compute_per_sample(critic, x).input_grad_sq.sqrt() - 1).square().mean()
    )
    assert abs(without_f / expected_penalty - 1) > 0.1
    assert_same_objective(recipes.wgan_gp(critic, x), expected_penalty, critic)
