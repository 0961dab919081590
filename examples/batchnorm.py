"""Compare normalisation layers by covariate shift and loss landscape, on two networks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm.auto import tqdm

import ineq
from examples.common import Split, format_mean_std, load_mnist, parse_arguments, print_table
from ineq.batchnorm import LpBatchNorm1d, NoisyBatchNorm1d
from ineq.landscape import along_gradient, covariate_shift

NORMS = {
    "plain": None,
    "BN": nn.BatchNorm1d,
    "noisy BN": NoisyBatchNorm1d,
    "l1": partial(LpBatchNorm1d, p=1),
    "l2": partial(LpBatchNorm1d, p=2),
    "l∞": partial(LpBatchNorm1d, p=math.inf),
}
METRICS = ("loss", "shift: distance", "shift: 1 - cosine", "loss range", "gradient change", "β")
# With 108 comparisons of five seeds each, a lower threshold would give several false positives.
SIGNIFICANCE_THRESHOLD = 4  # In standard errors.


@dataclass(frozen=True)
class Task:
    name: str
    build_model: Callable[..., nn.Module]  # Takes the keyword `norm`.
    sample_data: Callable[[], Split]
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    lr: float
    batch_size: int
    step_count: int
    multiples: Sequence[float]


Results = dict[str, np.ndarray]  # Keyed by norm, of shape `[seeds, checkpoints, metrics]`.


def sample_regression_data(sample_count: int) -> Split:
    x = torch.randn(sample_count, 10)
    return Split(x, x @ torch.randn(10, 10))


def build_tasks(quick: bool) -> list[Task]:
    mnist_train = load_mnist().train
    linear = Task(
        "linear",
        partial(ineq.MLP, [10] * 26, "identity", init="xavier"),
        partial(sample_regression_data, 200),
        partial(F.mse_loss, reduction="sum"),
        lr=5e-6,
        batch_size=200,
        step_count=2 if quick else 2000,
        multiples=np.geomspace(1 / 100, 30, 2 if quick else 8),
    )
    mnist = Task(
        "mnist",
        partial(ineq.MLP, [784, *[64] * 12, 10], "relu", init="he"),
        lambda: mnist_train,
        F.cross_entropy,
        lr=0.1,
        batch_size=100,
        step_count=2 if quick else 600,
        multiples=np.linspace(1 / 2, 4, 2 if quick else 8),
    )
    return [linear, mnist]


def compute_metrics(task: Task, model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    """Return `METRICS[1:]`. The covariate shift is a mean over every fourth linear layer."""
    linear_names = [name for name, layer in model.named_children() if isinstance(layer, nn.Linear)]
    shift = covariate_shift(model, x, y, f=task.loss_fn, lr=task.lr, layers=linear_names[4::4])
    line_profile = along_gradient(model, x, y, f=task.loss_fn, lr=task.lr, multiples=task.multiples)
    return [
        np.mean(list(shift.distance.values())),
        1 - np.mean(list(shift.cosine.values())),
        np.ptp(line_profile.loss_range),
        line_profile.gradient_predictiveness[1],
        line_profile.effective_beta,
    ]


def train_model(task: Task, norm: str, seed: int, checkpoint_count: int) -> list[list[float]]:
    """Return `METRICS` at each checkpoint. The loss is the mean since the previous checkpoint."""
    torch.manual_seed(seed)  # Every norm gets the same data, weights and batches.
    data, model = task.sample_data(), task.build_model(norm=NORMS[norm])
    batches = [torch.randperm(len(data.x))[: task.batch_size] for _ in range(task.step_count)]
    optimizer = torch.optim.SGD(model.parameters(), task.lr, foreach=True)
    history, losses = [], []
    for step, indices in enumerate(batches, 1):
        x, y = data.x[indices], data.y[indices]
        optimizer.zero_grad()
        loss = task.loss_fn(model(x), y)
        losses.append(loss.item())
        if step % (task.step_count // checkpoint_count) == 0:
            history.append([np.mean(losses), *compute_metrics(task, model, x, y)])
            losses = []
        loss.backward()
        optimizer.step()
    return history


def summarize_runs(runs: np.ndarray) -> np.ndarray:
    """Return `[seeds, metrics]`: the final loss, then each metric's median over checkpoints."""
    return np.column_stack([runs[:, -1, 0], np.median(runs[:, :, 1:], 1)])


def format_ratio(values: np.ndarray, baseline: np.ndarray) -> str:
    """Format the geometric mean of the ratios, in parentheses if it is consistent with 1."""
    log_ratios = np.log(values / baseline)
    standard_error = log_ratios.std(ddof=1) / math.sqrt(len(log_ratios))
    text = f"{math.exp(log_ratios.mean()):.3g}"
    return text if abs(log_ratios.mean()) > SIGNIFICANCE_THRESHOLD * standard_error else f"({text})"


def print_results(task: Task, results: Results) -> None:
    summaries = {norm: summarize_runs(runs).T for norm, runs in results.items()}
    print(f"{task.name}: mean ± standard deviation over the seeds\n")
    rows = [[norm, *map(format_mean_std, columns)] for norm, columns in summaries.items()]
    print_table(["Norm", *METRICS], rows)
    pairs = [(norm, "plain") for norm in list(NORMS)[1:]] + [(n, "BN") for n in list(NORMS)[2:]]
    print(f"{task.name}: ratios, in parentheses if not significantly different from 1\n")
    rows = [[f"{a} / {b}", *map(format_ratio, summaries[a], summaries[b])] for a, b in pairs]
    print_table(["Ratio", *METRICS], rows)


def plot_results(task: Task, results: Results, path: Path) -> None:
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    axes = figure.subplots(2, 3, sharex=True)
    colors = ("black", "tab:blue", "tab:red", "tab:green", "tab:orange", "tab:purple")
    for i, (axis, title) in enumerate(zip(axes.flat, METRICS, strict=True)):
        for (norm, runs), color in zip(results.items(), colors, strict=True):
            curves = runs[:, :, i]
            steps = np.linspace(0, task.step_count, curves.shape[1] + 1)[1:]
            axis.semilogy(steps, np.median(curves, 0), color=color, label=norm)
            axis.fill_between(steps, curves.min(0), curves.max(0), color=color, alpha=0.1, lw=0)
        axis.set(title=title, xlabel="step" if i >= 3 else "")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(f"Normalisation on the {task.name} task: median and range over the seeds")
    figure.savefig(path, dpi=72)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv)
    seed_count, checkpoint_count = (2, 1) if arguments.quick else (5, 10)
    for task in build_tasks(arguments.quick):
        torch.manual_seed(0)
        model, (x, y) = task.build_model(norm=nn.BatchNorm1d), task.sample_data()
        print(ineq.batchnorm.check(model, x, y, f=task.loss_fn), end="\n\n")
        runs: dict[str, list] = {norm: [] for norm in NORMS}
        for norm, seed in tqdm(list(product(NORMS, range(seed_count))), task.name, disable=None):
            runs[norm].append(train_model(task, norm, seed, checkpoint_count))
        results = {norm: np.array(histories) for norm, histories in runs.items()}
        print_results(task, results)
        plot_results(task, results, arguments.output_directory / f"batchnorm_{task.name}.png")


if __name__ == "__main__":
    main()
