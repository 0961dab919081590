import copy
import re

import numpy as np
import torch
import transformers
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from examples import embeddings
from tests import language_models
from tests.oracle import assert_close


def test_method_gradients_match_per_sentence_loop():
    model, lengths = language_models.build_model("bert"), [6, 2, 4]
    batch, embedding = language_models.make_batch("bert", lengths), model.get_input_embeddings()
    total_losses = dict.fromkeys(embeddings.METHODS, 0)
    for ids, length, label in zip(batch["input_ids"], lengths, batch["labels"], strict=True):
        x = embedding(ids[None, :length])
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(inputs_embeds=x, labels=label[None]).loss
        (input_grad,) = grad(loss, x, create_graph=True)
        perturbed = x + embeddings.FGM_RADIUS * (input_grad / input_grad.norm()).detach()
        total_losses["No penalty"] += loss
        total_losses["Embedding penalty"] += (
            loss + embeddings.PENALTY_WEIGHT * input_grad.square().sum()
        )
        total_losses["FGM"] += (loss + model(inputs_embeds=perturbed, labels=label[None]).loss) / 2
    for name, method in embeddings.METHODS.items():
        model_copy = copy.deepcopy(model)
        method(model_copy, batch)
        expected = grad(total_losses[name] / 3, [*model.parameters()], retain_graph=True)
        for parameter, expected_grad in zip(model_copy.parameters(), expected, strict=True):
            assert_close(parameter.grad, expected_grad, atol=1e-14)


def test_time_ratios_exclude_first_step_and_differences_are_paired(capsys):
    seconds = np.array([[[1, 50, 2], [1, 3, 2]], [[1, 50, 2], [2, 6, 4]]])
    embeddings.print_results(seconds, np.array([[60.0, 62, 61], [80, 82, 79]]))
    penalty, fgm = capsys.readouterr().out.splitlines()[3:5]
    assert re.search(r"3\.00 ± 0\.00 .* 50\.0 .* \+2\.0 ± 0\.0, higher", penalty)
    assert re.search(r"2\.00 ± 0\.00 .* not significant", fgm)


def test_every_method_learns_a_small_task_from_files(tmp_path, capsys, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    config = language_models.build_model("bert").config
    transformers.BertModel(config).to(torch.float32).save_pretrained(tmp_path)
    (tmp_path / "rt-polarity.pos").write_text("good\ngood good\n" * 10)
    (tmp_path / "rt-polarity.neg").write_text("bad\nbad bad\n" * 10)
    monkeypatch.setattr(embeddings, "LEARNING_RATE", 0.02)
    options = ["--seeds=2", "--epochs=10", "--train=32", "--test=8"]
    embeddings.main([str(tmp_path), "--model", str(tmp_path), *options])
    assert capsys.readouterr().out.count("| 100.0 ± 0.0") == 3
