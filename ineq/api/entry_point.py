"""The decorator of every public call, and its self-test on an untested torch."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ineq import op_rules, torch_private
from ineq.autograd_nodes import find_missing_node_types
from ineq.capture.dispatch_modes import PrivateRngMode
from ineq.cleanup import CleanupStack, restore_state_on_interrupt
from ineq.errors import IneqError
from ineq.execution.driver import measure
from ineq.execution.quantities import CONSTANTS
from ineq.options import SolverOptions


def api_entry_point[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        _check_torch_compatibility(torch.__version__)
        return function(*args, **kwargs)

    return restore_state_on_interrupt(run)


@cache
def _check_torch_compatibility(version: str) -> None:
    """ineq reads private parts of autograd, which a torch that it was not tested on may change."""
    if ".".join(version.split(".")[:2]) in torch_private.TESTED_VERSIONS:
        return
    try:
        difference = ", ".join(find_missing_node_types(op_rules.RULES_BY_TYPE)) or _run_self_test()
    except Exception as error:
        difference = repr(error)
    if difference:
        raise IneqError(
            f"torch {version} differs from what ineq expects ({difference}), so results could be "
            f"wrong. Upgrade ineq, or use torch {', '.join(torch_private.TESTED_VERSIONS)}."
        )


class _SelfTestModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(1, 4, 2, 2, 1), nn.GroupNorm(2, 4), nn.BatchNorm1d(4))
        self.table, self.norm = nn.Embedding(2, 3, padding_idx=0), nn.LayerNorm(3)
        self.scaled, self.skipped, self.last = nn.Linear(8, 3), nn.Linear(3, 3), nn.Linear(3, 1)

    def compute_hidden(self, x: Tensor) -> Tensor:
        h = self.stem(x[:, None]).flatten(1)
        h = self.norm(torch.addmm(self.scaled.bias, h, self.scaled.weight.T, alpha=2, beta=3))
        h = h.add(self.table((x[:, 0] > 0).long()), alpha=2).tanh()
        return h + F.softmax(self.skipped(h), -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.compute_hidden(x))


def _run_self_test() -> str | None:
    """Measure a small model with each kind of parameter use. Return what differs from autograd."""
    with CleanupStack() as cleanup, torch.device("cpu"):
        cleanup.enable_grad()
        cleanup.disable_autocast()
        generator = torch.Generator().manual_seed(0)
        with CleanupStack():
            torch_private.push_mode(PrivateRngMode({generator.device: generator}))
            model = _SelfTestModel().double().eval()
        x = torch.tensor([[0.5, -1], [-2, 0.3]], dtype=torch.float64)
        published = CONSTANTS["published"]
        measurement = measure(model, x, None, None, published, SolverOptions(), progress=False)
        names, theta = zip(*model.named_parameters(), strict=True)
        h = model.compute_hidden(x := x[:1].requires_grad_())
        rows = [torch.autograd.grad(unit, x, retain_graph=True)[0] for unit in h[0]]
        expected = [g.square().sum() for g in torch.autograd.grad(model.last(h).sum(), theta)]
        expected.append(torch.linalg.matrix_norm(torch.cat(rows), 2).square())
    if [name for _, name in measurement.iter_terms()] != ["last.weight", "last.bias"]:
        return "the included terms"
    actual: list[Any] = [measurement.by_parameter[name] for name in names]
    actual.append(measurement.layers["last"].jacobian_sq)
    for name, values, reference in zip((*names, "a Jacobian"), actual, expected, strict=True):
        if not abs(values[0] - reference) < 1e-8 * reference:
            return f"the gradient of {name}"
    return None
