"""Dispatch modes that protect the global random state, and limit allocations."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Generator, Tensor

from ineq.cleanup import CleanupStack
from ineq.errors import IneqError
from ineq.pytree import flatten_tensors, map_tensors
from ineq.torch_private import DispatchMode, accepts_generator, get_storage_key, may_draw

type Generators = dict[torch.device, Generator]


def get_default_generator(device: torch.device) -> Generator:
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def clone_generators(tensors: Iterable[Tensor]) -> Generators:
    """The random state of the CPU and of the devices of `tensors`."""
    devices = {torch.device("cpu"), *(tensor.device for tensor in tensors)}
    return {device: get_default_generator(device).clone_state() for device in devices}


class PrivateRngMode(DispatchMode):
    """Random kernels draw from `generators`."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self.generators, self._process_id = generators, os.getpid()
        self.random_tensors: dict[int, Tensor] = {}  # By storage: draws, and their descendants.

    def is_random(self, tensor: Tensor) -> bool:
        return bool(self.random_tensors) and get_storage_key(tensor) in self.random_tensors

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A loader's worker inherits this mode, but seeds its own generator.
        if may_draw(kernel, args) and self._process_id == os.getpid():
            result, is_random = self._draw(kernel, args, kwargs or {})
        else:
            result, is_random = kernel(*args, **kwargs or {}), False
        inputs = flatten_tensors((args, kwargs)) if self.random_tensors else ()
        if is_random or any(map(self.is_random, inputs)):
            self.random_tensors |= {get_storage_key(t): t for t in flatten_tensors(result)}
        return result

    def _draw(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Return the result, and whether the kernel consumed random numbers."""
        if any(isinstance(value, Generator) for value in (*args, *kwargs.values())):
            return kernel(*args, **kwargs), False
        devices = (tensor.device for tensor in flatten_tensors(args))
        device = kwargs.get("device") or next(devices, torch.device("cpu"))
        default = get_default_generator(device)
        private = self.generators.setdefault(default.device, default.clone_state())
        state = private.get_state()
        if accepts_generator(kernel) and device.type == default.device.type:
            result = kernel.overloadpacket(*args, **kwargs | {"generator": private})
        else:
            with CleanupStack() as cleanup:
                cleanup.callback(default.set_state, default.get_state())
                default.set_state(state)
                result = kernel(*args, **kwargs)
                private.set_state(default.get_state())
        return result, not torch.equal(state, private.get_state())


class AllocationLimitError(IneqError):
    """The next kernel would exceed the limit of an `AllocationLimitMode`."""


class AllocationLimitMode(PrivateRngMode):
    """Also stops before the results of all kernels exceed `max_elements`."""

    def __init__(self, generators: Generators, max_elements: int) -> None:
        super().__init__(generators)
        self.remaining_elements = max_elements

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kernel.is_view:
            self.remaining_elements -= self._predict_elements(kernel, args, kwargs or {})
        if self.remaining_elements < 0:
            raise AllocationLimitError
        return super().__torch_dispatch__(kernel, _, args, kwargs)

    def _predict_elements(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> int:
        """The size of the result, or 0 if it is certainly small."""
        tensors = flatten_tensors(args)
        if kernel.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            return math.prod(tensors[-2].shape[:-1]) * tensors[-1].shape[-1]
        if torch.Tag.pointwise in kernel.tags:
            return math.prod(map(max, zip_longest(*(t.shape[::-1] for t in tensors), fillvalue=1)))
        sizes = [size for arg in args if isinstance(arg, list) for size in arg if type(size) is int]
        # A vector of scales or shifts makes no result larger.
        others = (t for t in tensors if t is tensors[0] or t.ndim != 1 or not t.is_floating_point())
        sizes += (tensor.numel() for tensor in others)
        if math.prod(max(1, size) for size in sizes) > self.remaining_elements:
            with suppress(Exception):  # Some shapes depend on the values.
                meta_kwargs = kwargs | ({"device": "meta"} if "device" in kwargs else {})
                result = kernel(*map_tensors(lambda t: t.to("meta"), args), **meta_kwargs)
                return sum(tensor.numel() for tensor in flatten_tensors(result))
        return 0
