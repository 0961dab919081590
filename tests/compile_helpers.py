"""Compare a compiled `Regularized` step with the eager one."""

import copy

import torch
import torch._inductor.config
from torch import nn

import ineq
from tests.oracle import assert_close


class CountingBackend:
    """Counts the graphs that a backend compiles, and the calls to them."""

    def __init__(self, backend="eager"):
        self.backend, self.graph_count, self.call_count = (
            torch._dynamo.lookup_backend(backend),
            0,
            0,
        )

    def __call__(self, graph, example_inputs):
        compiled = self.backend(graph, example_inputs)
        self.graph_count += 1

        def run(*inputs):
            self.call_count += 1
            return compiled(*inputs)

        return run


def assert_steps_agree(
    objective,
    batches,
    backend,
    before_step=lambda objective, i: None,
    rtol=1e-9,
    eager_objective=None,
):
    """Assert that a compiled and an eager copy of `objective` agree in every training step."""
    eager_objective = eager_objective or copy.deepcopy(objective)
    compiled = torch.compile(objective, backend=backend)
    for i, batch in enumerate(batches):
        results = []
        for module, call in (objective, compiled), (eager_objective, eager_objective):
            before_step(module, i)
            torch.manual_seed(i)
            module.zero_grad()
            (3 * call(*batch)).backward()
            gradients = [
                torch.zeros_like(p) if p.grad is None else p.grad.clone()
                for p in module.parameters()
            ]
            results.append([module.parts, module.output, gradients, list(module.buffers())])
            nn.utils.clip_grad_norm_(module.parameters(), 1)
            torch.optim.SGD(module.parameters(), 0.01).step()
        for actual, expected in zip(*map(ineq.pytree.flatten_tensors, results), strict=True):
            assert_close(actual, expected, rtol, rtol * (1e-3 + expected.abs().max().item()))


def make_batches(batch_count, batch_size=8, width=4):
    return [
        (torch.randn(batch_size, width), torch.randint(3, (batch_size,)))
        for _ in range(batch_count)
    ]
