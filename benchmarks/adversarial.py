"""Time a training step with the adversarial penalty against the same step written by hand."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import ineq
from benchmarks.checks import make_untrained_problem
from benchmarks.penalties import PROBLEMS, time_training_steps
from benchmarks.timing import BenchmarkResult, move_problem

BASELINE = "manual adversarial step"


def compute_manual_loss(model, x, y, f):
    x = x.detach().requires_grad_()
    loss = f(model(x), y)
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
    x = x.detach()
    radius = 0.05 * (x - x.mean(0)).norm() / len(x) ** 0.5
    delta = radius * F.normalize(gradient.flatten(1), dim=1).view_as(x)
    return 0.5 * loss + 0.5 * f(model(x + delta), y)


def compute_recorded_loss(model, x, y, f):
    with ineq.record(model, second_order=False) as step:
        loss = f(model(x), y)
    with step.perturb(loss):
        return 0.5 * loss + 0.5 * f(model(x), y)


def compute_objective_loss(objective, model, x, y, f):
    return objective(x, y)


def iter_problems():
    for name, (arguments, options) in PROBLEMS.items():
        yield name, make_untrained_problem(*arguments, **options)
    labels, f = torch.randint(10, (32,)), F.cross_entropy
    layers = [nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.GELU(), nn.Conv2d(32, 64, 3, 2)]
    model = nn.Sequential(*layers, nn.GELU(), nn.Flatten(), nn.Linear(64 * 7 * 7, 10))
    yield "CNN with BatchNorm, 32", move_problem(model, torch.randn(32, 3, 32, 32), labels, f)
    for depth, width, token_count in (1, 128, 32), (4, 256, 48):
        block = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0, batch_first=True)
        layers = [block() for _ in range(depth)]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(token_count * width, 10))
        name = f"transformer of depth {depth} and width {width}, 32 × {token_count} tokens"
        yield name, move_problem(model, torch.randn(32, token_count, width), labels, f)


def iter_results():
    for index, (name, problem) in enumerate(iter_problems()):
        objective = ineq.Regularized(problem[0], problem[3], adversarial=0.5)
        variants = {
            "": partial(compute_objective_loss, objective),
            "perturb, ": compute_recorded_loss,
        }
        if index == 0:
            variants["compiled, "] = partial(compute_objective_loss, torch.compile(objective))
        for variant, loss_fn in variants.items():
            times = time_training_steps(problem, loss_fn, compute_manual_loss)
            yield BenchmarkResult(f"adversarial step, {variant}{name}", BASELINE, *times)
