"""Fine-tune MiniLM with no penalty, with the input penalty on its embeddings, and with FGM.

The three models alternate on each batch, so machine load affects them equally. The data is Pang and
Lee's sentence polarity set v1.0: `python -m nltk.downloader -d data sentence_polarity`.
"""

import argparse
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

import ineq
from examples.common import format_difference, format_mean_std, print_table

Batch = Mapping[str, Tensor]
Example = tuple[str, int]

# Fixed in advance, not tuned.
PENALTY_WEIGHT, FGM_RADIUS = 0.1, 0.2
LEARNING_RATE, BATCH_SIZE, MAX_TOKENS = 1e-4, 16, 32


def backward_baseline(model: PreTrainedModel, batch: Batch) -> None:
    model(**batch).loss.backward()


def backward_with_penalty(model: PreTrainedModel, batch: Batch) -> None:
    with ineq.record(model, at=model.get_input_embeddings()) as step:
        loss = model(**batch).loss
    (loss + PENALTY_WEIGHT * step.penalty(loss)).backward()


def backward_with_fgm(model: PreTrainedModel, batch: Batch) -> None:
    """Backpropagate the mean of the clean loss and the adversarial loss.

    The adversarial embeddings of each sentence are a step of length `FGM_RADIUS` along the
    gradient.
    """
    embedding, ids = model.get_input_embeddings(), batch["input_ids"]
    other_inputs = {name: value for name, value in batch.items() if name != "input_ids"}
    clean_embeddings = embedding(ids)
    clean_embeddings.retain_grad()
    (model(inputs_embeds=clean_embeddings, **other_inputs).loss / 2).backward()
    gradient = clean_embeddings.grad
    direction = torch.nn.functional.normalize(gradient.flatten(1)).view_as(gradient)
    adversarial_embeddings = embedding(ids) + FGM_RADIUS * direction
    (model(inputs_embeds=adversarial_embeddings, **other_inputs).loss / 2).backward()


METHODS: dict[str, Callable[[PreTrainedModel, Batch], None]] = {
    "No penalty": backward_baseline,
    "Embedding penalty": backward_with_penalty,
    "FGM": backward_with_fgm,
}


def read_sentences(data_directory: Path) -> list[Example]:
    return [
        (line, label)
        for label, extension in enumerate(["neg", "pos"])
        for line in (data_directory / f"rt-polarity.{extension}").read_text("utf-8").splitlines()
    ]


def make_batches(tokenizer: Any, examples: Sequence[Example]) -> list[Batch]:
    batches = []
    for start in range(0, len(examples), BATCH_SIZE):
        texts, labels = zip(*examples[start : start + BATCH_SIZE], strict=True)
        tokens = tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        batches.append({**tokens, "labels": torch.tensor(labels)})
    return batches


def fine_tune_models(models: Sequence[PreTrainedModel], batches: Sequence[Batch]) -> np.ndarray:
    """Train `models[i]` with method i, and return CPU seconds of shape `[steps, methods]`."""
    optimizers = [torch.optim.AdamW(model.train().parameters(), fused=True) for model in models]
    methods, seconds = list(METHODS.values()), np.zeros((len(batches), len(models)))
    for step, batch in enumerate(batches):
        # Rotate the order, because the first method to see a new shape pays the warm-up cost.
        for i in np.roll(range(len(models)), step):
            optimizers[i].param_groups[0]["lr"] = LEARNING_RATE * (1 - step / len(batches))
            start = time.process_time()
            methods[i](models[i], batch)
            optimizers[i].step()
            optimizers[i].zero_grad()
            seconds[step, i] = time.process_time() - start
    return seconds


@torch.no_grad()
def evaluate_classifier(model: PreTrainedModel, batches: Sequence[Batch]) -> float:
    is_correct = [model.eval()(**batch).logits.argmax(1) == batch["labels"] for batch in batches]
    return 100 * torch.cat(is_correct).double().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with rt-polarity.pos and .neg")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    for name, default in ("seeds", 5), ("epochs", 1), ("train", 768), ("test", 1000):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args(argv)
    sentences = read_sentences(arguments.data)
    if arguments.seeds < 2:
        parser.error(f"--seeds must be at least 2, got {arguments.seeds}")
    if arguments.train + arguments.test > len(sentences):
        parser.error(
            f"--train={arguments.train} plus --test={arguments.test} exceeds "
            f"the {len(sentences)} sentences in {arguments.data}"
        )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    permutation = np.random.default_rng(0).permutation(len(sentences))
    test_examples = sorted(
        (sentences[i] for i in permutation[: arguments.test]), key=lambda e: len(e[0])
    )
    test_batches, timings, accuracies = make_batches(tokenizer, test_examples), [], []
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        train_indices = rng.permutation(permutation[arguments.test :])[: arguments.train]
        train_examples = [
            sentences[i] for _ in range(arguments.epochs) for i in rng.permutation(train_indices)
        ]
        pretrained = AutoModelForSequenceClassification.from_pretrained(
            arguments.model, num_labels=2
        )
        models = [copy.deepcopy(pretrained) for _ in METHODS]
        timings.append(fine_tune_models(models, make_batches(tokenizer, train_examples)))
        accuracies.append([evaluate_classifier(model, test_batches) for model in models])
        print(f"Seed {seed}: accuracies {np.round(accuracies[-1], 2)}", flush=True)
    print_results(np.array(timings), np.array(accuracies))


def print_results(seconds: np.ndarray, accuracies: np.ndarray) -> None:
    """Print the mean ± the standard deviation over seeds for each method.

    `seconds` has shape `[seeds, steps, methods]` and `accuracies` has shape `[seeds, methods]`.
    """
    warm_seconds = seconds[:, 1:]  # In the first step, ineq runs a gradient check.
    ratios = np.median(warm_seconds / warm_seconds[..., :1], 1)
    gains = accuracies - accuracies[:, :1]
    print_table(
        ["Method", "Step (ms)", "Ratio", "First step (s)", "Accuracy (%)", "Against no penalty"],
        [
            [
                name,
                f"{1000 * np.median(warm_seconds[..., i]):.0f}",
                format_mean_std(ratios[:, i], ".2f") if i else "1",
                f"{np.median(seconds[:, 0, i]):.1f}",
                format_mean_std(accuracies[:, i], ".1f"),
                format_difference(gains[:, i], ".1f") if i else "",
            ]
            for i, name in enumerate(METHODS)
        ],
    )


if __name__ == "__main__":
    main()
