"""Time a training step with each penalty: forward, backward and an SGD update."""

from functools import partial

import torch
from torch.func import functional_call, grad, vmap

import ineq
from benchmarks import baselines
from benchmarks.checks import make_untrained_problem
from benchmarks.timing import (
    IS_GPU,
    BenchmarkResult,
    assert_close,
    time_interleaved,
)

PROBLEMS = {
    "784-512-512-512-10, 256": (([784, 512, 512, 512, 10], "relu", 256), {}),
    "the same with LayerNorm": (([784, 512, 512, 512, 10], "relu", 256), {"norm": "layer"}),
    "300-200-400-100-7 tanh in float64, 128": (
        ([300, 200, 400, 100, 7], "tanh", 128, torch.float64),
        {},
    ),
    "20-50-50-2, 32": (([20, 50, 50, 2], "relu", 32), {}),
}


def compute_plain_loss(model, x, y, f):
    return f(model(x), y)


def compute_manual_input_loss(model, x, y, f):
    x = x.detach().requires_grad_()
    loss = f(model(x), y)
    (input_grad,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + 0.1 * len(x) * input_grad.square().sum()


def compute_manual_batch_loss(model, x, y, f):
    loss = f(model(x), y)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + 0.1 * sum(g.square().sum() for g in gradients)


def compute_vmap_parameter_loss(model, x, y, f):
    def compute_sample_loss(theta, x, y):
        loss = f(functional_call(model, theta, (x[None],)), y[None])
        return loss, loss

    gradients, losses = vmap(grad(compute_sample_loss, has_aux=True), (None, 0, 0))(
        dict(model.named_parameters()), x, y
    )
    return losses.mean() + 0.1 * sum(g.square().sum() for g in gradients.values()) / len(x)


def compute_torch_func_bound_loss(model, x, y, f):
    chunks = [(model, *chunk, f) for chunk in zip(x.split(32), y.split(32), strict=True)]
    W_norms = baselines.compute_weight_norms(model)
    constant = torch.cat(
        [baselines.compute_constant(*chunk[:2], W_norms=W_norms) for chunk in chunks]
    )
    x = x.detach().requires_grad_()
    loss = f(model(x), y)
    (input_grad,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + 0.1 * len(x) * (constant * input_grad.square().sum(1)).sum()


def time_training_steps(problem, ineq_loss_fn, baseline_loss_fn, is_same_loss=True):
    """Time an SGD step with each loss. With `is_same_loss`, first assert that they are equal."""
    optimizer = torch.optim.SGD(problem[0].parameters(), lr=1e-9)
    if is_same_loss and baseline_loss_fn is not compute_plain_loss:
        assert_close(ineq_loss_fn(*problem), baseline_loss_fn(*problem), rtol=1e-4, atol=0)

    def run_step(loss_fn):
        optimizer.zero_grad()
        loss_fn(*problem).backward()
        optimizer.step()

    return time_interleaved(partial(run_step, ineq_loss_fn), partial(run_step, baseline_loss_fn))


def time_penalty_steps(problem, kind, baseline_loss_fn, **options):
    objective = ineq.Regularized(problem[0], problem[3], **{kind: 0.1}, **options)
    return time_training_steps(problem, lambda _, x, y, __: objective(x, y), baseline_loss_fn)


def iter_results():
    manual_baseline = "manual double backward"
    for name, (arguments, options) in PROBLEMS.items():
        problem = make_untrained_problem(*arguments, **options)
        for kind, baseline_loss_fn, baseline_name in [
            ("input", compute_manual_input_loss, manual_baseline),
            ("batch", compute_manual_batch_loss, manual_baseline),
            ("parameter", compute_vmap_parameter_loss, "vmap(grad)"),
            ("parameter", compute_plain_loss, "a step with no penalty"),
        ]:
            yield BenchmarkResult(
                f"{kind} step, {name}",
                baseline_name,
                *time_penalty_steps(problem, kind, baseline_loss_fn),
            )
    for name in list(PROBLEMS)[2:]:
        problem = make_untrained_problem(*PROBLEMS[name][0])
        yield BenchmarkResult(
            f"bound step, {name}",
            "torch.func",
            *time_penalty_steps(problem, "bound", compute_torch_func_bound_loss),
        )
    name, (arguments, _) = next(iter(PROBLEMS.items()))
    for rtol in None, 0.05:
        times = time_penalty_steps(
            make_untrained_problem(*arguments), "bound", compute_plain_loss, rtol=rtol
        )
        options = f"rtol={rtol}, " if rtol else ""
        yield BenchmarkResult(f"bound step, {options}{name}", "a step with no penalty", *times)
    if IS_GPU:  # The others are too small to occupy one.
        problem = make_untrained_problem([1024, 4096, 4096, 10], "relu", 8192)
        times = time_penalty_steps(problem, "input", compute_manual_input_loss)
        yield BenchmarkResult("input step, 1024-4096-4096-10, 8,192", manual_baseline, *times)
    model, x, y, f = problem = make_untrained_problem(
        [64, 256, 256, 256, 10], "relu", 512, norm="layer"
    )
    for kind in "input", "parameter":
        mode = "reduce-overhead" if IS_GPU else None
        objective = torch.compile(ineq.Regularized(model, f, **{kind: 0.1}), mode=mode)
        times = time_training_steps(
            problem,
            lambda *_, o=objective: o(x, y),
            compute_manual_input_loss,
            is_same_loss=kind == "input",
        )
        name = f"{kind} step, compiled, 64-256-256-256-10 with LayerNorm, 512"
        yield BenchmarkResult(name, "manual input penalty, eager", *times)
