"""Time ineq on transformers, recurrent layers, depthwise convolutions and embedding lookups."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import ineq
from benchmarks.penalties import compute_plain_loss, time_penalty_steps
from benchmarks.timing import (
    DEVICE,
    BenchmarkResult,
    assert_close,
    move_problem,
    time_interleaved,
)


class TransformerBlock(nn.Module):
    def __init__(self, width, head_count=4):
        super().__init__()
        self.head_count = head_count
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, h):
        qkv = self.qkv(self.attention_norm(h)).unflatten(-1, (3, self.head_count, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        h = h + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return h + self.down(F.gelu(self.up(self.mlp_norm(h))))


class PooledClassifier(nn.Module):
    """A classifier on the mean of a body's output."""

    def __init__(self, body, width, pooled_dims=1):
        super().__init__()
        self.body, self.head, self.pooled_dims = body, nn.Linear(width, 10), pooled_dims

    def forward(self, x):
        h = self.body(x)
        return self.head((h[0] if isinstance(h, tuple) else h).mean(self.pooled_dims))


def make_classification_problem(model, x):
    return move_problem(model, x, torch.randint(10, (len(x),)), F.cross_entropy)


def make_transformer_problem(sample_count, token_count, width=256, depth=4):
    body = nn.Sequential(
        nn.Embedding(1000, width), *(TransformerBlock(width) for _ in range(depth))
    )
    return make_classification_problem(
        PooledClassifier(body, width), torch.randint(1000, (sample_count, token_count))
    )


def make_depthwise_problem():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16)
    return make_classification_problem(
        PooledClassifier(nn.Sequential(*layers, nn.ReLU()), 16, (2, 3)), torch.randn(128, 3, 32, 32)
    )


LOOP_BASELINE_PROBLEMS = {
    "LSTM 16-64, 128 × 20 steps": lambda: make_classification_problem(
        PooledClassifier(nn.LSTM(16, 64, batch_first=True), 64), torch.randn(128, 20, 16)
    ),
    "depthwise convolution, 128 images of 32 × 32": make_depthwise_problem,
    "embedding of 1,000 rows, 16 × 2,048 tokens": lambda: make_classification_problem(
        PooledClassifier(nn.Embedding(1000, 32), 32), torch.randint(1000, (16, 2048))
    ),
}


def compute_looped_parameter_loss(model, x, y, f):
    total, theta = 0, list(model.parameters())
    for sample in zip(x.split(1), y.split(1), strict=True):
        loss = f(model(sample[0]), sample[1])
        gradients = torch.autograd.grad(loss, theta, create_graph=True)
        total = total + loss + 0.1 * sum(g.square().sum() for g in gradients)
    return total / len(x)


def iter_language_model_results():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(DEVICE)
    ids = torch.randint(model.config.vocab_size, (8, 32), device=DEVICE)

    def compute_norms_sq_in_loop():
        losses = (model(row, labels=row).loss for row in ids.split(1))
        gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in losses)
        return torch.stack(
            [sum(g.square().sum() for g in sample_gradients) for sample_gradients in gradients]
        )

    def compute_next_token_losses(output, y):
        losses = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), y.flatten(), reduction="none")
        return losses.view_as(y).mean(1)

    calls = {
        "its own loss": ({"input_ids": ids, "labels": ids}, None, lambda output: output.loss),
        "f on the logits": (ids, ids[:, 1:], compute_next_token_losses),
    }
    for name, (x, y, f) in calls.items():
        run_ineq = partial(ineq.gradient_norms, model, x, y, f=f)
        assert_close(
            run_ineq().parameter_grad_sq.float(), compute_norms_sq_in_loop(), rtol=1e-3, atol=0
        )
        workload = f"gradient_norms, distilgpt2, {name}, 8 × 32 tokens"
        yield BenchmarkResult(
            workload, "a loop over samples", *time_interleaved(run_ineq, compute_norms_sq_in_loop)
        )


def iter_results():
    from benchmarks.gradients import make_opacus_baseline

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    torch.manual_seed(0)
    for sample_count, token_count in (32, 64), (8, 256):
        name = f"4 transformer blocks of width 256, {sample_count} × {token_count} tokens"
        model, x, y, f = problem = make_transformer_problem(sample_count, token_count)
        run_ineq, run_baseline = (
            partial(ineq.gradient_norms, model, x, y, f=f),
            make_opacus_baseline(model, x, y),
        )
        assert_close(run_ineq().parameter_grad_sq, run_baseline().double(), rtol=1e-3, atol=0)
        yield BenchmarkResult(
            f"gradient_norms, {name}",
            "Opacus ghost norms",
            *time_interleaved(run_ineq, run_baseline),
        )
        yield BenchmarkResult(
            f"parameter step, {name}",
            "a step with no penalty",
            *time_penalty_steps(problem, "parameter", compute_plain_loss),
        )
    for name, make_problem in LOOP_BASELINE_PROBLEMS.items():
        times = time_penalty_steps(make_problem(), "parameter", compute_looped_parameter_loss)
        yield BenchmarkResult(f"parameter step, {name}", "a loop over samples", *times)
    yield from iter_language_model_results()
