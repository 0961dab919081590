"""Sharded Hugging Face checkpoints load completely or raise an error."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import save_torch_model
from safetensors.torch import save_file
from torch import nn

from tests.cli.helpers import build_net, mark_exhaustive

MLP_COMMAND = "--activation tanh --data x.npy --json --weights"
INDEX = Path("hub/model.safetensors.index.json")
FIRST_SHARD, SECOND_SHARD = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))


def save_shards(model, **kwargs):
    Path("hub").mkdir(exist_ok=True)
    save_torch_model(model, "hub", **{"max_shard_size": 120} | kwargs)


def edit_index(changes):
    content = json.loads(INDEX.read_text())
    weight_map = {name: file for name, file in (content["weight_map"] | changes).items() if file}
    INDEX.write_text(json.dumps(content | {"weight_map": weight_map}))


@pytest.mark.parametrize(
    "command", [MLP_COMMAND, mark_exhaustive("nets.py:build --data x.npy --json --weights")]
)
@pytest.mark.parametrize(
    "pattern",
    [
        "model{suffix}.safetensors",
        "pytorch_model{suffix}.bin",
        "diffusion_pytorch_model{suffix}.fp16.safetensors",
    ],
)
def test_directory_index_or_any_shard_loads_all_shards(run_check, model, x, command, pattern):
    save_shards(model, filename_pattern=pattern, safe_serialization="safetensors" in pattern)
    paths = [Path("hub"), *Path("hub").iterdir()]
    assert len(paths) == 4
    for path in paths:
        run_check(f"{command} {path}").assert_gradients_match(model, x)


def test_sharded_gpt2_with_tied_embeddings_is_loaded(run_check, x):
    Path("user.py").write_text(
        "import transformers\n"
        "class Net(transformers.GPT2LMHeadModel):\n"
        "    def forward(self, x):\n"
        "        return super().forward(inputs_embeds=x[:, None]).logits[:, 0]\n"
        "def build():\n"
        "    sizes = dict(n_embd=4, n_layer=1, n_head=1, vocab_size=3, n_positions=2)\n"
        "    return Net(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))\n"
    )
    exec(Path("user.py").read_text(), namespace := {"__name__": __name__})
    torch.manual_seed(3)
    model = namespace["build"]()
    model.save_pretrained("hub", max_shard_size=400)
    assert INDEX.exists()
    result = run_check("user.py:build --weights hub --data x.npy --json --constant optimal")
    result.assert_gradients_match(model, x, rtol=1e-3)


def test_tied_keys_in_index_metadata_are_detected(run_check, x):
    save_shards(nn.Sequential(layer := nn.Linear(4, 4), nn.Tanh(), layer), max_shard_size=64)
    run_check(f"{MLP_COMMAND} {INDEX}").assert_error("are tied")


def test_single_file_takes_precedence_over_a_stale_index(run_check, model, x):
    save_shards(build_net())
    save_file(model.state_dict(), "hub/model.safetensors")
    for path in "hub", "hub/model.safetensors":
        run_check(f"{MLP_COMMAND} {path}").assert_gradients_match(model, x)


def test_symlinked_shards_are_loaded(run_check, model, x):
    save_shards(model)
    for i, path in enumerate(list(Path("hub").iterdir())):
        path.rename(f"blob{i}")
        path.symlink_to(f"../blob{i}")
    run_check(f"{MLP_COMMAND} hub/{FIRST_SHARD}").assert_gradients_match(model, x)


def test_renamed_shard_is_resolved_through_a_unique_index(run_check, model, x):
    save_shards(model)
    Path("hub", FIRST_SHARD).rename("hub/a.safetensors")
    edit_index({"0.weight": "a.safetensors", "0.bias": "a.safetensors"})
    run_check(f"{MLP_COMMAND} hub/a.safetensors").assert_gradients_match(model, x)
    Path("hub/other.safetensors.index.json").write_bytes(INDEX.read_bytes())
    run_check(f"{MLP_COMMAND} hub/a.safetensors").assert_error("to one index")


@pytest.mark.parametrize(
    "name",
    [
        FIRST_SHARD,
        "pytorch_model-00002-of-00002.bin",
        "pytorch_model_00001-of-00072.bin",
        "pytorch_model-1-of-2.bin",
        "model-00000-of-00001.safetensors",
        "model-00001-of-000163.fp16.safetensors",
    ],
)
def test_shard_without_an_index_is_rejected(run_check, model, x, name):
    (torch.save if name.endswith(".bin") else save_file)(model[:1].state_dict(), name)
    run_check(f"{MLP_COMMAND} {name}").assert_error(name, "one shard of", ".index.json")


def test_shard_1_of_1_requires_no_index(run_check, model, x):
    torch.save(model.state_dict(), "pytorch_model-00001-of-00001.bin")
    run_check(f"{MLP_COMMAND} pytorch_model-00001-of-00001.bin").assert_gradients_match(model, x)


def test_missing_shard_or_index_is_reported(run_check, model, x):
    save_shards(model)
    Path("hub", SECOND_SHARD).unlink()
    run_check(f"{MLP_COMMAND} hub/{FIRST_SHARD}").assert_error("missing shards", SECOND_SHARD)
    INDEX.unlink()
    run_check(f"{MLP_COMMAND} hub").assert_error("index", FIRST_SHARD)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"4.weight": SECOND_SHARD}, f"{SECOND_SHARD} lacks '4.weight'"),
        ({"2.bias": None}, f"{SECOND_SHARD} has '2.bias'"),
        ({"2.weight": None, "2.bias": None}, "of 2 shards"),
        *(
            ({"2.bias": filename}, "not a file in the same directory")
            for filename in ["../model.pt", "/model.pt", "..\\model.pt", "C:model.pt", "..", 7]
        ),
    ],
)
def test_index_inconsistent_with_the_shards_is_rejected(run_check, model, x, changes, expected):
    save_shards(model)
    edit_index(changes)
    run_check(f"{MLP_COMMAND} hub").assert_error(expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_in_a_windows_encoding_is_loaded(run_check, model, x, encoding):
    save_shards(model)
    INDEX.write_text(INDEX.read_text(), encoding, newline="\r\n")
    run_check(f"{MLP_COMMAND} hub/{FIRST_SHARD}").assert_gradients_match(model, x)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"weight_map": {"0.', "truncated"),
        ('{"n_layer": 2}', "no 'weight_map'"),
        ("[]", "no 'weight_map'"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_invalid_index_is_rejected(run_check, model, x, text, expected):
    save_shards(model)
    INDEX.write_text(text)
    run_check(f"{MLP_COMMAND} hub/{FIRST_SHARD}").assert_error(INDEX.name, expected)
