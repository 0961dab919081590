"""Measure the circuit constant on models with gates, branches, residual blocks and sequences."""

import argparse
import math
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn

import ineq
from examples.common import print_table
from examples.other_models import Problem, build_actor_critic_problem, train_problem


def load_digit_subset() -> tuple[Tensor, Tensor]:
    images, labels = datasets.load_digits(return_X_y=True)
    return torch.tensor(images[:256] / 16, dtype=torch.float32), torch.tensor(labels[:256])


def train_on_digits(model: nn.Module) -> Problem:
    return train_problem(Problem(model, *load_digit_subset(), F.cross_entropy))


def train_on_sequences(block: nn.Module) -> Problem:
    """Train `block` to reverse each token, with each digit split into 4 tokens of 16 pixels."""
    tokens = load_digit_subset()[0].view(-1, 4, 16)
    return train_problem(Problem(block, tokens, tokens.flip(2), F.mse_loss))


def build_mlp(*widths: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    pairs = ((nn.Linear(a, b), activation()) for a, b in pairwise(widths))
    return nn.Sequential(*[module for pair in pairs for module in pair][:-1])


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.gate, self.up = (
            nn.Linear(width, hidden_width, False),
            nn.Linear(width, hidden_width, False),
        )
        self.down = nn.Linear(hidden_width, width, False)

    def forward(self, h: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(h)) * self.up(h))


class Block(nn.Module):
    def __init__(self, width: int, branch: nn.Module) -> None:
        super().__init__()
        self.norm, self.branch = nn.LayerNorm(width), branch

    def forward(self, h: Tensor) -> Tensor:
        return h + self.branch(self.norm(h))


def build_gpt2_block_problem() -> Problem:
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config

    return train_on_sequences(Block(16, GPT2MLP(64, GPT2Config(n_embd=16))))


def build_residual_mlp_problem() -> Problem:
    blocks = (Block(32, build_mlp(32, 64, 32)) for _ in range(3))
    return train_on_digits(nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10)))


class MixerBlock(nn.Module):
    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.norm, self.tokens = nn.LayerNorm(width), build_mlp(token_count, 2 * width, token_count)
        self.channels = Block(width, build_mlp(width, 2 * width, width))

    def forward(self, h: Tensor) -> Tensor:
        return self.channels(h + self.tokens(self.norm(h).transpose(1, 2)).transpose(1, 2))


class Mixer(nn.Module):
    def __init__(self, width: int = 12) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 4, stride=4)
        self.blocks = nn.Sequential(MixerBlock(4, width), MixerBlock(4, width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = self.patches(x.view(-1, 1, 8, 8)).flatten(2).transpose(1, 2)
        return self.head(self.norm(self.blocks(h)).mean(1))


def encode_position(v: Tensor, frequency_count: int) -> Tensor:
    return torch.cat(
        [v, *(g(v * 2**k) for k in range(frequency_count) for g in (torch.sin, torch.cos))], 1
    )


class NeRF(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.early = build_mlp(21, width, width, activation=nn.ReLU)
        self.late = build_mlp(21 + width, width, width, activation=nn.ReLU)
        self.density, self.feature = nn.Linear(width, 1), nn.Linear(width, width)
        self.colour = build_mlp(width + 15, width // 2, 3, activation=nn.ReLU)

    def forward(self, points: Tensor, directions: Tensor) -> Tensor:
        p = encode_position(points, 3)
        h = self.late(torch.cat([p, self.early(p).relu()], 1)).relu()
        colour = self.colour(torch.cat([self.feature(h), encode_position(directions, 2)], 1))
        return torch.cat([colour.sigmoid(), self.density(h)], 1)


def build_nerf_problem() -> Problem:
    """Fit a Gaussian density with a view-dependent colour."""
    points, directions = torch.randn(256, 3), F.normalize(torch.randn(256, 3))
    colour = (points + (points * directions).sum(1, keepdim=True)).sigmoid()
    target = torch.cat([colour, (-points.square().sum(1, keepdim=True)).exp()], 1)
    return train_problem(Problem(NeRF(), (points, directions), target, F.mse_loss))


class DeepONet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = build_mlp(16, 32, 16, activation=nn.Tanh)
        self.trunk = build_mlp(1, 32, 16, activation=nn.Tanh)
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, u: Tensor, t: Tensor) -> Tensor:
        return (self.branch(u) * self.trunk(t).tanh()).sum(1, keepdim=True) + self.offset


def build_deeponet_problem() -> Problem:
    """Fit the operator from cos(kt), sampled at 16 points, to its integral over [0, t]."""
    k, t = 1 + 4 * torch.rand(256, 1), torch.rand(256, 1)
    sensors = (k * torch.linspace(0, 1, 16)).cos()
    return train_problem(Problem(DeepONet(), (sensors, t), (k * t).sin() / k, F.mse_loss))


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.A = nn.Linear(base.in_features, rank, bias=False)
        self.B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.B.weight)

    def forward(self, h: Tensor) -> Tensor:
        return self.base(h) + 2 * self.B(self.A(h))


def build_lora_problem(step_count: int) -> Problem:
    """Train a digit classifier, then fine-tune LoRA adapters on mirrored digits."""
    first, activation, last = train_on_digits(build_mlp(64, 32, 10)).model.children()
    (x, y), model = load_digit_subset(), nn.Sequential(LoRA(first), activation, LoRA(last))
    return train_problem(
        Problem(model, x.view(-1, 8, 8).flip(2).flatten(1), y, F.cross_entropy), step_count
    )


class DirichletNetwork(nn.Module):
    """A network that satisfies the boundary conditions u(0) = u(1) = 0 by construction."""

    def __init__(self) -> None:
        super().__init__()
        self.net = build_mlp(1, 32, 32, 1, activation=nn.Tanh)

    def forward(self, t: Tensor) -> Tensor:
        return t * (1 - t) * self.net(t)


def build_physics_informed_problem() -> Problem:
    """Train on the residual of u'' = -π² sin(πt). f is the solution u itself."""
    model, t = DirichletNetwork(), torch.linspace(0, 1, 66)[1:-1, None].requires_grad_()

    def compute_residual_loss(u: Tensor, _: None) -> Tensor:
        for _order in range(2):
            (u,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return F.mse_loss(u, -(math.pi**2) * (math.pi * t).sin())

    train_problem(Problem(model, t, None, compute_residual_loss), 200)
    return Problem(model, t.detach())


def build_distilgpt2_problem() -> Problem:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    sentences = [
        "A penalty on the gradient of the weights also holds down that of the input.",
        "The train to the coast leaves at noon.",
        "She planted beans along the south wall of the garden.",
    ]
    batch = tokenizer(sentences, return_tensors="pt", padding=True)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return Problem(AutoModelForCausalLM.from_pretrained(name), batch, f=lambda out: out.loss)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "SwiGLU": lambda: train_on_sequences(SwiGLU(16, 48)),
    "GPT-2 block": build_gpt2_block_problem,
    "residual MLP": build_residual_mlp_problem,
    "MLP-Mixer": lambda: train_on_digits(Mixer()),
    "NeRF": build_nerf_problem,
    "DeepONet": build_deeponet_problem,
    "LoRA": lambda: build_lora_problem(100),
    "LoRA with B = 0": lambda: build_lora_problem(0),
    "actor-critic": build_actor_critic_problem,
    "physics-informed": build_physics_informed_problem,
    "distilgpt2": build_distilgpt2_problem,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {'; '.join(PROBLEMS)}")
    rows = []
    for name in parser.parse_args(argv).names or PROBLEMS:
        torch.manual_seed(0)
        model, x, y, f = PROBLEMS[name]()
        at = "transformer.wte" if name == "distilgpt2" else None
        row = [name]
        for constant in "layerwise", "circuit":
            report = ineq.check(model, x, y, f=f, constant=constant, at=at)
            included_count = sum(
                layer.lhs is not None and bool(layer.lhs.any()) for layer in report.layers
            )
            median = report.summary()["tightness_median"]
            row += [f"{included_count} of {len(report.layers)}", f"{median:.2g}"]
        print(f"{name}\n{report}\n")
        rows.append(row)
    print_table(["Model", "Layers", "layerwise", "Layers", "circuit"], rows)


if __name__ == "__main__":
    main()
