"""Compare the penalties with simple regularisers on eight data sets, clean and under attack.

Each run is appended to penalties.jsonl in the output directory, and is not repeated if it is there.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

import ineq
from examples.common import Split, classify_difference, parse_arguments, print_table
from examples.datasets import Task, load_task

HIDDEN_WIDTHS, STEP_COUNT, BATCH_SIZE, LEARNING_RATE = (32, 32), 300, 64, 0.01
ATTACK_FRACTION, ATTACK_STEP_COUNT = 0.2, 20  # The radius, as a fraction of the spread.
TUNING_SEED = 0

# The default radius is chosen on these, and evaluated on the others.
SELECTION_TASKS = (Task("wine"), Task("digits"), Task("diabetes"), Task("auto MPG"))
HELD_OUT_TASKS = (
    *map(Task, ("iris", "breast cancer", "MNIST", "housing")),
    Task("breast cancer", has_noisy_labels=True),
    Task("MNIST", has_noisy_labels=True),
)
NOISE_FREE_TASK = Task("Friedman 1")  # It is used only to choose the radius.
QUICK_TASKS = (Task("housing"), Task("breast cancer", has_noisy_labels=True))
RADIUS_FRACTIONS = (0.025, 0.05, 0.1, 0.2)
PENALTY_KINDS = ("input", "parameter", "batch", "bound", "adversarial")
SEARCH_GRIDS = {
    "none": (0,),
    "adversarial": (0.5,),
    "radius": (0.1,),  # 'adversarial' at twice its default radius.
    "weight decay": (0.001, 0.003, 0.01, 0.03, 0.1),
    "noise": (0.05, 0.1, 0.2, 0.4, 0.8),  # Its norm, as a fraction of the spread.
    "input": (0.01, 0.05, 0.2, 1, 5),
    "parameter": (0.001, 0.005, 0.02, 0.1, 0.5),
    "batch": (0.005, 0.02, 0.1, 0.5, 2),
    "bound": (0.001, 0.005, 0.02, 0.1, 0.5),
}


class Metrics(NamedTuple):
    """A score is the accuracy in percent, or 100 R² for regression."""

    validation_score: float
    validation_loss: float
    test_score: float
    attacked_score: float


class MethodResult(NamedTuple):
    strength: float
    runs: list[Metrics]  # By seed.


type EvaluateFn = Callable[[Task, str, float, int], Metrics]  # (task, method, strength, seed)


def compute_spread(x: Tensor) -> float:
    return x.var(0, correction=0).sum().sqrt().item()


def select_loss(y: Tensor) -> Callable[..., Tensor]:
    return F.mse_loss if y.is_floating_point() else F.cross_entropy


def train_model(split: Split, method: str, strength: float, seed: int, step_count: int) -> ineq.MLP:
    """The method "radius" is 'adversarial' with `strength` as its fraction of the spread."""
    (x, y), generator = split, torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    model = ineq.MLP([x.shape[1], *HIDDEN_WIDTHS, 1 if y.is_floating_point() else int(y.max()) + 1])
    options = {method: strength} if method in PENALTY_KINDS else {}
    options |= {"radius": {"adversarial": 0.5}, "bound": {"rtol": 0.05}}.get(method, {})
    objective = ineq.Regularized(model, select_loss(y), **options)
    weight_decay = strength if method == "weight decay" else 0
    optimizer = torch.optim.Adam(
        model.parameters(), LEARNING_RATE, weight_decay=weight_decay, fused=True
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    noise_std = strength * compute_spread(x) / math.sqrt(x.shape[1])
    for _ in range(step_count):
        indices = torch.randperm(len(x), generator=generator)[:BATCH_SIZE]
        inputs = x[indices]
        if method == "noise":
            inputs += noise_std * torch.randn_like(inputs)
        elif method == "radius":
            objective.radius = strength * compute_spread(inputs)
        optimizer.zero_grad()
        objective(inputs, y[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model


def compute_errors(output: Tensor, y: Tensor) -> Tensor:
    """Each sample's squared error, or its negative margin, whose gradient does not saturate."""
    if y.is_floating_point():
        return (output - y).square()[:, 0]
    return output.scatter(1, y[:, None], -math.inf).amax(1) - output.gather(1, y[:, None])[:, 0]


def compute_score(errors: Tensor, y: Tensor) -> float:
    if y.is_floating_point():
        return 100 * (1 - errors.mean() / y.var(correction=0)).item()
    return 100 * (errors < 0).double().mean().item()


def compute_attacked_errors(model: nn.Module, split: Split, radius: float) -> Tensor:
    """Each sample's largest error along projected gradient ascent in a Euclidean ball."""
    delta, errors = torch.zeros_like(split.x), []
    for _ in range(ATTACK_STEP_COUNT + 1):
        errors.append(compute_errors(model(split.x + delta.requires_grad_()), split.y))
        direction = F.normalize(torch.autograd.grad(errors[-1].sum(), delta)[0])
        delta = (delta.detach() + 2.5 * radius / ATTACK_STEP_COUNT * direction).renorm(2, 0, radius)
    return torch.stack(errors).amax(0).detach()


def evaluate_run(task: Task, method: str, strength: float, seed: int, step_count: int) -> Metrics:
    train, validation, test = load_task(task, seed)
    model = train_model(train, method, strength, seed, step_count)
    attacked_errors = compute_attacked_errors(
        model, test, ATTACK_FRACTION * compute_spread(train.x)
    )
    output = model(validation.x)
    return Metrics(
        compute_score(compute_errors(output, validation.y), validation.y),
        select_loss(validation.y)(output, validation.y).item(),
        compute_score(compute_errors(model(test.x), test.y), test.y),
        compute_score(attacked_errors, test.y),
    )


def make_cached_evaluator(path: Path, step_count: int) -> EvaluateFn:
    path.touch()
    results = {tuple(key): value for key, value in map(json.loads, path.read_text().splitlines())}

    def evaluate(task: Task, method: str, strength: float, seed: int) -> Metrics:
        if (key := (str(task), method, strength, seed, step_count)) not in results:
            results[key] = evaluate_run(task, method, strength, seed, step_count)
            with path.open("a") as file:
                print(json.dumps([key, results[key]]), file=file)
        return Metrics(*results[key])

    return evaluate


def tune_and_evaluate(
    evaluate: Callable[[float, int], Metrics], grid: Sequence[float], seed_count: int
) -> MethodResult:
    """Select a strength by validation score, then by validation loss, and run it on new seeds."""

    def compute_rank(strength: float) -> tuple[float, float]:
        metrics = evaluate(strength, TUNING_SEED)
        return metrics.validation_score, -metrics.validation_loss

    strength = max(grid, key=compute_rank) if len(grid) > 1 else grid[0]
    seeds = range(TUNING_SEED + 1, TUNING_SEED + 1 + seed_count)
    return MethodResult(strength, [evaluate(strength, seed) for seed in seeds])


def compute_changes(result: MethodResult, baseline: MethodResult, field: str) -> np.ndarray:
    pairs = zip(result.runs, baseline.runs, strict=True)
    return np.array([getattr(run, field) - getattr(other, field) for run, other in pairs])


def print_changes(title: str, results: dict[Task, dict[str, MethodResult]], field: str) -> None:
    """The score without regularisation, and each method's change, in bold if it is significant."""
    rows, means = [], []
    for task, by_method in results.items():
        baseline, *others = by_method.values()
        scores = [getattr(run, field) for run in baseline.runs]
        changes = [compute_changes(result, baseline, field) for result in others]
        marks = ["**" * (classify_difference(change) != "not significant") for change in changes]
        cells = (f"{m}{c.mean():+.1f}{m}" for c, m in zip(changes, marks, strict=True))
        rows.append([task, f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}", *cells])
        means.append(np.mean(changes, axis=1))
    rows.append(["Mean", "", *(f"{mean:+.1f}" for mean in np.mean(means, axis=0))])
    print(f"{title}\n")
    print_table(["Task", *by_method], rows)


def print_strengths(results: dict[Task, dict[str, MethodResult]]) -> None:
    tuned = [method for method, grid in SEARCH_GRIDS.items() if len(grid) > 1]
    rows = [
        [task, *(format_strength(by_method[m].strength, SEARCH_GRIDS[m]) for m in tuned)]
        for task, by_method in results.items()
    ]
    print("Selected strengths. * is at the boundary of its grid.\n")
    print_table(["Task", *tuned], rows)


def format_strength(strength: float, grid: Sequence[float]) -> str:
    return f"{strength:g}" + "*" * (strength in (grid[0], grid[-1]))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv)
    seed_count, step_count, limit = (2, 2, 2) if arguments.quick else (5, STEP_COUNT, None)
    evaluate = make_cached_evaluator(arguments.output_directory / "penalties.jsonl", step_count)

    def run_method(task: Task, method: str, grid: Sequence[float]) -> MethodResult:
        return tune_and_evaluate(partial(evaluate, task, method), grid[:limit], seed_count)

    by_radius = {
        task: {"none": run_method(task, "none", [0])}
        | {f"{r:g}": run_method(task, "radius", [r]) for r in RADIUS_FRACTIONS}
        for task in tqdm((*SELECTION_TASKS, NOISE_FREE_TASK)[:limit], disable=None)
    }
    print_changes("Validation score by radius fraction", by_radius, "validation_score")
    tasks = QUICK_TASKS if arguments.quick else HELD_OUT_TASKS + SELECTION_TASKS
    results = {
        task: {method: run_method(task, method, grid) for method, grid in SEARCH_GRIDS.items()}
        for task in tqdm(tasks, disable=None)
    }
    print_strengths(results)
    print_changes("Test score", results, "test_score")
    print_changes("Test score under attack", results, "attacked_score")


if __name__ == "__main__":
    main()
