"""How a measurement is computed. No option here changes what is measured."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal, NamedTuple

import torch

from ineq.errors import IneqError


@dataclass(frozen=True)
class SolverOptions:
    # "exact" rules out iteration. "iterative" prefers it at any cost.
    method: Literal["cheapest", "exact", "iterative"] = "cheapest"
    rtol: float | None = None  # Of spectral norms, where it is looser than the default.
    seed: int | torch.Tensor = 0  # Of an iteration's start vector.
    max_chunk_elements: int = 2**24  # In the activations of one chunk.
    max_sample_elements: int = 2**28

    def __post_init__(self) -> None:
        if self.rtol is not None and not (isinstance(self.rtol, Real) and 0 < self.rtol <= 0.25):
            raise IneqError(f"rtol is {self.rtol!r}. Give a relative error above 0 and up to 0.25.")

    def get_tolerance(self, dtype: torch.dtype) -> float:
        """On a squared norm, so that the norm is within 1e-5 or 1e-9 after rounding."""
        if self.method == "exact":
            return 0
        return max(1.5e-9 if dtype == torch.float64 else 1.5e-5, 2 * (self.rtol or 0))


class TuningConfig(NamedTuple):
    """The block sizes and costs of one type of device. On the CPU a block should fit the cache."""

    kernel_flops: float  # The overhead of one torch call, in matmul flops.
    activation_block_elements: int
    gradient_block_elements: int  # Of gradients that are stacked in float64.
    image_block_elements: int  # Of dense Jacobians.
    max_block_elements: int
    shift_elements: int  # Up to this size, a kernel of the multisection costs only its overhead.
    memory_multiplier: int  # Of `SolverOptions.max_chunk_elements`.


_CPU_TUNING = TuningConfig(1e6, 2**22, 2**18, 2**20, 2**25, 2**11, 1)
_GPU_TUNING = TuningConfig(1e8, 2**26, 2**25, 2**25, 2**25, 2**17, 16)


def get_tuning(device: torch.device) -> TuningConfig:
    return _CPU_TUNING if device.type == "cpu" else _GPU_TUNING
