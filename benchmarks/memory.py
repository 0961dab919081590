"""Peak memory of ineq and of a baseline, each measured in a new process."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

import ineq
from benchmarks.scale import get_peak_megabytes
from benchmarks.sequences import LOOP_BASELINE_PROBLEMS, compute_looped_parameter_loss
from examples.common import print_table


def measure_parameter_step(name, use_ineq):
    model, x, y, f = problem = LOOP_BASELINE_PROBLEMS[name]()
    initial_peak = get_peak_megabytes()
    for _ in range(3):
        (
            ineq.Regularized(model, f, parameter=0.1)(x, y)
            if use_ineq
            else compute_looped_parameter_loss(*problem)
        ).backward()
    return get_peak_megabytes() - initial_peak


def measure_varying_batch_sizes(use_ineq):
    model = ineq.MLP([784, 512, 512, 512, 10])
    objective = ineq.Regularized(model, torch.mean, input=0.1 * use_ineq)
    initial_peak = get_peak_megabytes()
    for batch_size in range(100, 400):
        objective(torch.randn(batch_size, 784)).backward()
    return get_peak_megabytes() - initial_peak


def measure_vision_transformer(use_ineq):
    """Return the peak of the whole process, because the weights are memory-mapped lazily."""
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    x = torch.randn(1, 3, 224, 224)
    if use_ineq:
        ineq.gradient_norms(model, x, f=lambda output: output.logits[:, 0])
    else:
        model(x.requires_grad_()).logits[0, 0].backward()
    return get_peak_megabytes()


WORKLOADS = {
    **{
        (f"parameter step, {name}", "a loop over samples"): partial(measure_parameter_step, name)
        for name in LOOP_BASELINE_PROBLEMS
    },
    ("300 input steps, each with a new batch size", "no penalty"): measure_varying_batch_sizes,
    (
        "gradient_norms, ViT-B/16 on one image, whole process",
        "plain autograd",
    ): measure_vision_transformer,
}


def main():
    def run_in_subprocess(workload, use_ineq):
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            return f"{pool.submit(workload, use_ineq).result():,.0f}"

    rows = [
        [*names, run_in_subprocess(workload, True), run_in_subprocess(workload, False)]
        for names, workload in WORKLOADS.items()
    ]
    print_table(["Workload", "Baseline", "ineq, MB", "Baseline, MB"], rows)
