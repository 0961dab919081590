"""A module with two parallel branches."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

JOIN_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"sum": torch.add, "product": torch.mul}


class Branches(nn.Module):
    """`main(h) + twin(h)` if `join` is "sum", or `main(h) * twin(h)` if it is "product"."""

    def __init__(self, main: nn.Sequential, twin: nn.Linear, join: str) -> None:
        super().__init__()
        self.main, self.twin, self.join = main, twin, join

    def forward(self, h: Tensor) -> Tensor:
        return JOIN_OPS[self.join](self.main(h), self.twin(h))

    def extra_repr(self) -> str:
        return f"join={self.join!r}"
