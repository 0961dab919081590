"""Checkpoints of transformers' `save_pretrained`, whose keys differ from the model's own."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ineq.cli.model import load_model
from ineq.cli.options import Options
from tests.cli.helpers import mark_exhaustive

SOURCE = """
import torch
import transformers as tf

SIZES = dict(hidden_size=8, intermediate_size=6, num_hidden_layers=1, num_attention_heads=2)

def build_vit():  # Keys are renamed.
    return tf.ViTForImageClassification(tf.ViTConfig(image_size=4, patch_size=2, **SIZES))

def build_mixtral():  # The experts' tensors are stacked, and the embeddings are tied.
    sizes = dict(vocab_size=5, num_key_value_heads=2, num_local_experts=12, **SIZES)
    return tf.MixtralForCausalLM(tf.MixtralConfig(tie_word_embeddings=True, **sizes))

def build_nomic():  # One tensor is split into query, key and value.
    return tf.NomicBertModel(tf.NomicBertConfig(vocab_size=5, **SIZES))

def build_marian():  # The position embeddings are not saved.
    sizes = dict(d_model=16, encoder_layers=1, decoder_layers=1, vocab_size=5, pad_token_id=4)
    return tf.MarianMTModel(tf.MarianConfig(decoder_start_token_id=4, **sizes))

def build_parallel_vit():
    return torch.nn.DataParallel(build_vit())

def build_compiled_vit():
    return torch.compile(build_vit())

class Subclass(tf.ViTForImageClassification):
    def forward(self, x):
        return super().forward(x).logits

def build_subclass():
    return Subclass(build_vit().config)
"""
COMMAND = "hub_models:build_subclass --weights saved --data images.npy --json --constant optimal"


@pytest.fixture
def hub_models(working_directory, monkeypatch):
    Path("hub_models.py").write_text(SOURCE)
    np.save("images.npy", torch.randn(2, 3, 4, 4))
    monkeypatch.syspath_prepend(working_directory)
    torch.manual_seed(3)  # The command builds its model with seed 0.
    return importlib.import_module("hub_models")


def assert_loads_exactly(factory_name, path, expected_model):
    """Compare every tensor that the command loads with `expected_model`, and return the notes."""
    notes = []
    options = Options(model=f"hub_models:{factory_name}", weights=Path(path))
    actual = load_model(options, [], notes).module.state_dict()
    actual = {re.sub(r"^(_orig_mod|module)\.", "", key): tensor for key, tensor in actual.items()}
    torch.testing.assert_close(actual, dict(expected_model.state_dict()), rtol=0, atol=0)
    return " ".join(notes)


@pytest.mark.parametrize("name", ["vit", "mixtral", "nomic", "subclass"])
def test_converted_checkpoint_restores_every_tensor_in_float64(hub_models, name):
    model = getattr(hub_models, f"build_{name}")().double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.save_pretrained("saved")
    assert load_file("saved/model.safetensors").keys() - model.state_dict().keys()
    assert "Converted" in assert_loads_exactly(f"build_{name}", "saved", model)


@pytest.mark.parametrize("wrapper", ["parallel", mark_exhaustive("compiled")])
def test_checkpoint_is_converted_for_a_wrapped_model(hub_models, wrapper):
    (model := hub_models.build_vit()).save_pretrained("saved")
    assert "Converted" in assert_loads_exactly(f"build_{wrapper}_vit", "saved", model)


def test_plain_state_dict_is_not_converted(hub_models):
    model = hub_models.build_mixtral()
    torch.save(nn.DataParallel(model).state_dict(), "plain.pt")
    assert "Converted" not in assert_loads_exactly("build_mixtral", "plain.pt", model)


def test_tensors_that_save_pretrained_omits_are_reported(hub_models):
    (model := hub_models.build_marian()).save_pretrained("saved")
    notes = assert_loads_exactly("build_marian", "saved", model)
    assert "Kept the initial 'model.decoder.embed_positions.weight'" in notes


def test_converted_shards_give_the_gradients_of_the_saved_model(run_check, hub_models):
    (model := hub_models.build_subclass()).save_pretrained("saved", max_shard_size=1000)
    assert Path("saved/model.safetensors.index.json").exists()
    result = run_check(COMMAND)
    result.assert_gradients_match(model, torch.from_numpy(np.load("images.npy")), rtol=1e-3)


QUERY_BIAS = "vit.encoder.layer.0.attention.attention.query.bias"
EXPERT = "model.layers.0.block_sparse_moe.experts.3"


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("vit", {QUERY_BIAS: None}, "missing keys 'vit.layers.0.attention.q_proj.bias'"),
        ("vit", {QUERY_BIAS: torch.ones(7)}, "has shape [7]"),
        ("vit", {QUERY_BIAS.replace("0", "1"): torch.ones(8)}, "'vit.encoder.layer.1."),
        ("vit", {"vit.layers.0.attention.q_proj.bias": torch.ones(8)}, "Several keys"),
        ("mixtral", {f"{EXPERT}.w2.weight": None}, "has shape [11, 8, 6]"),
        ("mixtral", {f"{EXPERT}.w1.weight": None}, "cannot convert"),
    ],
)
def test_conversion_rejects_mismatched_tensors(run_check, hub_models, name, changes, expected):
    getattr(hub_models, f"build_{name}")().save_pretrained("saved")
    state_dict = load_file("saved/model.safetensors") | changes
    save_file({k: v for k, v in state_dict.items() if v is not None}, "edited.safetensors")
    result = run_check(f"hub_models:build_{name} --weights edited.safetensors --data images.npy")
    result.assert_error(expected)
