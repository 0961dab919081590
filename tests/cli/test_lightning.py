"""Lightning checkpoints, for models whose default arguments would also accept the weights."""

import importlib
import sys
from argparse import Namespace
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.utilities import AttributeDict
from torch import nn

from tests.cli.helpers import build_net, mark_exhaustive

MODULES_SOURCE = """
import lightning, nets

class Base(lightning.LightningModule):
    def forward(self, x):
        return self.net(x)

class NamedArgs(Base):
    def __init__(self, hidden=6, activation="Tanh"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nets.build(hidden, activation)

class VarKwargs(Base):
    def __init__(self, **kwargs):
        super().__init__()
        self.save_hyperparameters()
        self.net = nets.build(**kwargs)

class ConfigModule(Base):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = nets.build(**self.hparams)

class NamespaceConfig(Base):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = nets.build(**vars(config))

class NestedConfig(Base):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nets.build(activation=getattr(config, "activation", "Tanh"))

class LoadHooks(Base):
    def __init__(self, activation="Tanh"):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        self.net = nets.build(activation=self.hparams.activation)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = checkpoint["state_dict"]
        checkpoint["state_dict"] = {k: 2 * t for k, t in checkpoint["average"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = checkpoint["average"]

def build_from_hparams(hparams=None):
    return nets.build(activation=getattr(hparams, "activation", "Tanh"))

def build_softplus():
    return nets.build(activation="Softplus")
"""
SOFTPLUS = {"activation": "Softplus"}
FILE_OPTIONS = "--weights last.ckpt --data x.npy --json"


@pytest.fixture(autouse=True)
def modules(working_directory):
    Path("modules.py").write_text(MODULES_SOURCE)
    sys.path.insert(0, str(working_directory))
    return importlib.import_module("modules")


def save_with_trainer(module):
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(module)
    module.configure_model()
    trainer.save_checkpoint("last.ckpt")
    return module.net


def save_entries(**entries):
    model = build_net(**SOFTPLUS)
    torch.save({"state_dict": model.state_dict(), **entries}, "last.ckpt")
    return model


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("NamedArgs", SOFTPLUS | {"hidden": 7}),
        ("VarKwargs", SOFTPLUS),
        ("ConfigModule", {"config": SOFTPLUS}),
        ("ConfigModule", {"config": Namespace(**SOFTPLUS)}),
        ("NamespaceConfig", {"config": Namespace(**SOFTPLUS)}),
        ("NestedConfig", {"config": Namespace(**SOFTPLUS)}),
        ("NestedConfig", {"config": AttributeDict(SOFTPLUS)}),
        ("LoadHooks", SOFTPLUS),
    ],
)
def test_saved_hyperparameters_are_passed_to_the_constructor(
    run_check, modules, x, name, arguments
):
    model = save_with_trainer(getattr(modules, name)(**arguments))
    result = run_check(f"modules:{name} {FILE_OPTIONS}")
    result.assert_gradients_match(model, x)
    assert "'Softplus'" in result.stderr


def test_arg_overrides_an_argument_an_entry_or_the_config(run_check, modules, x):
    model = save_with_trainer(modules.NamedArgs(7, "Softplus"))
    model[1] = nn.ELU()
    result = run_check(f"modules:NamedArgs {FILE_OPTIONS} --arg activation=ELU")
    result.assert_gradients_match(model, x)
    model = save_with_trainer(modules.ConfigModule(SOFTPLUS | {"hidden": 7}))
    model[1] = nn.ELU()
    command = f"modules:ConfigModule {FILE_OPTIONS} --arg"
    config = {"activation": "ELU", "hidden": 7}
    run_check(f"{command} activation=ELU").assert_gradients_match(model, x)
    run_check(f'{command} "config={config}"').assert_gradients_match(model, x)
    run_check(f"{command} activaton=ELU").assert_error("activaton")


KEYS = ["hparams", "module_arguments", "hyper_parameters"]
CONTAINERS = [SOFTPLUS, Namespace(**SOFTPLUS), AttributeDict(SOFTPLUS)]


@pytest.mark.parametrize(
    ("key", "hyperparameters"),
    [
        (key, hyperparameters) if i == j else mark_exhaustive(key, hyperparameters)
        for i, key in enumerate(KEYS)
        for j, hyperparameters in enumerate(CONTAINERS)
    ],
)
@pytest.mark.parametrize("factory", ["nets:build", "modules:build_from_hparams"])
def test_legacy_hyperparameter_formats_are_loaded(run_check, x, key, hyperparameters, factory):
    model = save_entries(**{key: hyperparameters})
    run_check(f"{factory} {FILE_OPTIONS}").assert_gradients_match(model, x)


def test_unused_hyperparameters_and_defaults_are_reported(run_check, x):
    model = save_entries(hyper_parameters=SOFTPLUS | {"lr": 0.1, "log_dir": Path("runs")})
    result = run_check(f"nets:build {FILE_OPTIONS}")
    result.assert_gradients_match(model, x)
    assert "not passed: lr=0.1, log_dir=..." in result.stderr
    assert "left at the default: hidden." in result.stderr
    for model_option in "nets:instance", "--activation relu":
        assert "hyperparameters were not used" in run_check(f"{model_option} {FILE_OPTIONS}").stderr


@pytest.mark.parametrize("name", [None, "cfg"])
def test_config_without_a_matching_parameter_is_rejected(run_check, x, name):
    model = save_entries(hyper_parameters=SOFTPLUS, hparams_name=name)
    result = run_check(f"modules:ConfigModule {FILE_OPTIONS}")
    result.assert_error("one config", "'activation'", "'config'")
    run_check(f"nets:build {FILE_OPTIONS}").assert_gradients_match(model, x)


class CustomConfig:
    activation = "Softplus"


@pytest.mark.parametrize(
    "hyperparameters",
    [
        CustomConfig(),
        {"activation": nn.Softplus},
        {"activation": [Namespace(inner={"a": nn.Softplus()})]},
        {"activation": {"class_path": "torch.nn.Softplus"}, "_instantiator": "cli"},
    ],
)
def test_pickled_hyperparameter_is_not_replaced_by_the_default(run_check, x, hyperparameters):
    model = save_entries(hyper_parameters=hyperparameters)
    command = f"nets:build {FILE_OPTIONS} --arg hidden=6"
    run_check(command).assert_error("'activation'", "--arg")
    run_check(f"{command} --arg activation=Softplus").assert_gradients_match(model, x)
    run_check(f"modules:build_softplus {FILE_OPTIONS}").assert_gradients_match(model, x)


def test_lightning_cli_checkpoint_requires_the_saved_class(run_check, modules, x):
    module = modules.VarKwargs(**SOFTPLUS)
    module.hparams["_instantiator"] = "lightning.pytorch.cli.instantiate_module"
    module.hparams["_class_path"] = "modules.VarKwargs"
    model = save_with_trainer(module)
    run_check(f"modules:VarKwargs {FILE_OPTIONS}").assert_gradients_match(model, x)
    run_check(f"modules:NamedArgs {FILE_OPTIONS}").assert_error("saved from modules.VarKwargs")
