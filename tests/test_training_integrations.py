"""The penalties and `check` with mixed precision, checkpointing, `torch.compile` and Lightning."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import ineq
from tests.model_cases import Net
from tests.oracle import assert_close

parametrize_kind = pytest.mark.parametrize("kind", ["input", "parameter", "batch", "bound"])


def make_problem(width=16, batch_size=32, **options):
    model = ineq.MLP([width, width, width, 3], "tanh", **options)
    return model, torch.randn(batch_size, width), torch.arange(batch_size) % 3


def pop_flat_gradient(model):
    flat_gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    model.zero_grad()
    return flat_gradient


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@parametrize_kind
@pytest.mark.parametrize("norm", [None, "layer"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_autocast_with_gradient_scaler_approximates_float32(kind, norm, dtype, tolerance):
    model, x, y = make_problem(norm=norm)
    ineq.penalty(model, x, y, f=F.cross_entropy, kind=kind).backward()
    expected = pop_flat_gradient(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=dtype == torch.float16)
    with torch.autocast("cpu", dtype):
        value = ineq.penalty(model, x, y, f=F.cross_entropy, kind=kind)
    assert value.dtype == torch.float32
    scaler.scale(value).backward()
    scaler.unscale_(optimizer)
    assert 0 < compute_relative_error(pop_flat_gradient(model), expected) < tolerance


@parametrize_kind
def test_float16_overflow_makes_scaler_skip_step(kind):
    model, x, y = make_problem()
    initial_state = copy.deepcopy(model.state_dict())
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler("cpu", 2.0**40),
    )
    with torch.autocast("cpu", torch.float16):
        value = ineq.Regularized(model, F.cross_entropy, **{kind: 1.0})(x, y)
    scaler.scale(value).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["input", "parameter", "bound"])
def test_gradient_accumulation_matches_full_batch(kind):
    model, x, y = make_problem()
    objective = ineq.Regularized(model.double(), F.cross_entropy, **{kind: 1.0})
    objective(x, y).backward()
    expected = pop_flat_gradient(model)
    for micro_batch in zip(x.chunk(4), y.chunk(4), strict=True):
        (objective(*micro_batch) / 4).backward()
    assert compute_relative_error(pop_flat_gradient(model), expected) < 1e-9


@parametrize_kind
@pytest.mark.parametrize("width", [16, 256])
def test_checkpointing_with_dropout_preserves_gradient(kind, width):
    model, x, y = make_problem(width, 128, dropout=0.3, norm="layer")

    def compute_gradient(function):
        torch.manual_seed(1)
        ineq.Regularized(Net(function, net=model), F.cross_entropy, **{kind: 1.0})(x, y).backward()
        return pop_flat_gradient(model)

    expected = compute_gradient(lambda m, x: m.net(x))
    actual = compute_gradient(
        lambda m, x: m.net[-1](checkpoint(m.net[:-1], x, use_reentrant=False))
    )
    assert compute_relative_error(actual, expected) < 1e-5


@parametrize_kind
def test_reentrant_checkpointing_is_rejected(kind):
    model, x, y = make_problem()

    def forward(m, x):
        return m.net[-1](checkpoint(m.net[2:-1], m.net[:2](x), use_reentrant=True))

    with pytest.raises(ineq.IneqError, match="use_reentrant=False"):
        ineq.penalty(Net(forward, net=model), x, y, f=F.cross_entropy, kind=kind)


@parametrize_kind
@pytest.mark.parametrize("compile_target", ["model", "in place", "layer", "objective", "step"])
@pytest.mark.covering
def test_torch_compile_preserves_gradient(kind, compile_target):
    model, x, y = make_problem()
    torch.compiler.reset()

    def make_regularized(model):
        return ineq.Regularized(model, F.cross_entropy, **{kind: 1.0})

    def compute_objective(x, y):
        return F.cross_entropy(model(x), y) + ineq.penalty(
            model, x, y, f=F.cross_entropy, kind=kind
        )

    make_regularized(model)(x, y).backward()
    expected = pop_flat_gradient(model)
    options = {"backend": "aot_eager"}  # It has inductor's autograd, without the C++ compiler.
    if compile_target == "in place":
        model.compile(**options)
    objective = {
        "model": lambda: make_regularized(torch.compile(model, **options)),
        "in place": lambda: make_regularized(model),
        "layer": lambda: make_regularized(
            nn.Sequential(torch.compile(model[:2], **options), model[2:])
        ),
        "objective": lambda: torch.compile(make_regularized(model), **options),
        "step": lambda: torch.compile(compute_objective, **options),
    }[compile_target]()
    for _ in range(2):
        objective(x, y).backward()
        assert compute_relative_error(pop_flat_gradient(model), expected) < 1e-5


def test_check_of_compiled_model_matches_eager():
    model, x, _ = make_problem()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    assert torch.equal(ineq.check(compiled, x).lhs, ineq.check(model, x).lhs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_trains_with_the_penalty_and_checks_in_validation(precision, tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.objective = ineq.Regularized(
                model, nn.CrossEntropyLoss(), input=0.1, parameter=0.1
            )

        def training_step(self, batch):
            return self.objective(*batch)

        def validation_step(self, batch):
            self.log("objective", self.objective(*batch))
            self.log_dict(ineq.check(self.objective.model, *batch, f=self.objective.loss).summary())

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, x, y = make_problem()
    reference_module, loader = (
        Classifier(copy.deepcopy(model)),
        DataLoader(TensorDataset(x, y), len(x)),
    )
    logging_options = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        precision=precision,
        default_root_dir=tmp_path,
        **logging_options,
    )
    trainer.fit(Classifier(model), loader, loader)
    (logged,) = trainer.test(trainer.lightning_module, loader, verbose=False)

    optimizer = reference_module.configure_optimizers()
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision != "32-true"):
            value = reference_module.objective(x, y)
        value.backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_module.objective.model.state_dict())
    assert logged["holds"] == 1
    expected = ineq.reference.check(model, x, y, f=F.cross_entropy)
    assert_close(logged["lhs_mean"], expected.lhs.mean(), 1e-5)


def test_checkpointing_entire_objective_preserves_gradient():
    model, x, y = make_problem()
    objective = ineq.Regularized(model, F.cross_entropy, parameter=1.0)
    objective(x, y).backward()
    expected = pop_flat_gradient(model)
    checkpoint(objective, x, y, use_reentrant=False).backward()
    assert compute_relative_error(pop_flat_gradient(model), expected) < 1e-6
