"""Shard the samples across torchrun's processes. Without torchrun the world size is 1."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ineq.cli import terminal
from ineq.errors import IneqError
from ineq.execution.measurement import Measurement, merge_measurements

# A crashed process closes its sockets, so this only limits the wait for the slowest shard.
_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def run_step[T](self, step: Callable[[], T]) -> T:
        """Run `step` on every rank. If one raises, all raise, which prevents a deadlock."""
        if self.world_size == 1:
            return step()
        try:
            result = step()
        except (Exception, SystemExit) as error:
            first_message = next(filter(None, self.all_gather(terminal.format_error(error))))
            raise IneqError(first_message) from error
        for message in filter(None, self.all_gather("")):
            raise IneqError(message)
        return result

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, ordered by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def check_ranks_agree(self, model: nn.Module, sample_count: int) -> None:
        if self.world_size == 1:
            return
        if len(set(self.all_gather((_compute_checksum(model), sample_count)))) > 1:
            raise IneqError(
                "The ranks have different weights or sample counts, so their results cannot be "
                "merged. Check that every rank reads the same files and uses the same seed."
            )

    def measure_shards(
        self, sample_count: int, measure: Callable[[slice, bool], Measurement]
    ) -> Measurement | None:
        """Call `measure(shard, progress)`. Return the merged result on rank 0, None elsewhere."""
        if self.world_size == 1:
            return measure(slice(0, sample_count), True)
        # Ceiling division gives rank 0 a shard even if `sample_count < world_size`.
        start, stop = (-(-r * sample_count // self.world_size) for r in (self.rank, self.rank + 1))
        shard = slice(start, stop)
        result = self.run_step(lambda: measure(shard, self.is_main) if start < stop else None)
        results: Any = [None] * self.world_size if self.is_main else None
        dist.gather_object(result and (shard, result), results)
        return (
            merge_measurements(list(filter(None, results)), sample_count) if self.is_main else None
        )


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield ProcessGroup()
        return
    # Many model libraries import this. After `init_process_group`, its default arguments would keep
    # the group alive, and gloo's threads would sometimes abort the process at shutdown.
    import_module("torch.distributed.nn")
    dist.init_process_group("gloo", timeout=_TIMEOUT)  # Results are on the CPU for any device.
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
        dist.barrier()  # torchrun kills all ranks when one fails, so rank 0 must print first.
    finally:
        dist.destroy_process_group()


def _compute_checksum(model: nn.Module) -> int:
    checksum = 0
    for tensor in *model.parameters(), *model.buffers():
        flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
