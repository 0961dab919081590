"""Run iterative solvers together, so that their convergence tests share one host read.

A solver is a generator. Where it must branch on values, it yields them as a vector on the device,
and is resumed with a list of floats. It calls another solver with `yield from`.
"""

from collections.abc import Generator, Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

type Solver[R] = Generator[Tensor, list[float], R]


def run_solver[R](solver: Solver[R]) -> R:
    values: Any = None
    while True:
        try:
            values = solver.send(values).tolist()
        except StopIteration as stop:
            return stop.value


def gather_solvers[R](solvers: Iterable[Solver[R]], max_active_count: int = 8) -> Solver[list[R]]:
    """One solver that returns the results of all `solvers`. Each active one holds its workspace."""
    waiting, results = enumerate(solvers), dict[int, R]()
    active: dict[int, tuple[Solver[R], Tensor]] = {}

    def resume(index: int, solver: Solver[R], values: Any) -> None:
        try:
            active[index] = solver, solver.send(values)
        except StopIteration as stop:
            results[index] = stop.value
            active.pop(index, None)

    while True:
        while len(active) < max_active_count and (item := next(waiting, None)):
            resume(*item, None)
        if not active:
            return [results[index] for index in sorted(results)]
        values = iter((yield torch.cat([request.double() for _, request in active.values()])))
        for index, (solver, request) in list(active.items()):
            resume(index, solver, list(islice(values, len(request))))
