"""Plain SGD as a generator, so that an experiment can measure or stop it after any step."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ineq
from examples.common import Split

INITS = {"torch's default": None, "He": "he"}


def iter_sgd_steps(
    model: nn.Module,
    split: Split,
    learning_rate: float,
    batch_size: int = 50,
    loss_fn: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    batch_penalty: float = 0.0,
) -> Iterator[int]:
    """Yield the number of completed steps, from 0, forever. `.grad` is from the last step."""
    objective = ineq.Regularized(model, loss_fn, batch=batch_penalty)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, fused=True)
    epochs = (torch.randperm(len(split.x)).split(batch_size) for _ in itertools.count())
    for step, indices in enumerate(itertools.chain.from_iterable(epochs)):
        yield step
        optimizer.zero_grad()
        objective(split.x[indices], split.y[indices]).backward()
        optimizer.step()
