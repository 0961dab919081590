"""The state that a forward pass can update, saved so that another pass can start from it."""

import random
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial
from operator import call, is_
from threading import get_ident
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from ineq import torch_private
from ineq.capture.model_info import ModelInfo
from ineq.capture.snapshot import AttributeSnapshot
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError

_IGNORED_KEYS = torch_private.BASE_MODULE_ATTRIBUTES | {"forward", torch_private.CALL_OVERRIDE}
_MAX_COPIED_ELEMENTS = 2**24  # Apart from buffers. More is data, or a frozen model's weights.
_MIN_ELEMENTS_PER_COPY = 2**14  # The overhead of one copy, which limits their number.


class ModelState:
    """The modules' attributes at construction. A model of only torch's modules needs no copy."""

    def __init__(self, info: ModelInfo, f: Any = None) -> None:
        self._info, modules = info, [module for _, module in info.modules]
        self._saved_modules = list(f.modules()) if isinstance(f, nn.Module) else []
        self._other_modules = list[nn.Module]()  # Their output does not depend on what they update.
        if info.has_only_builtin_modules:
            self._other_modules += modules
        else:
            self._saved_modules += modules
        self._snapshot, self._is_discarding = None, False
        if self._saved_modules:
            self._other_modules += filter(_is_lazy, self._saved_modules)  # They initialize once.
            initialized = [module for module in self._saved_modules if not _is_lazy(module)]
            self._snapshot = _ModuleSnapshot(initialized, info)
            self._copies = self._snapshot.copy_tensors()
            self._versions = self._snapshot.get_versions(self._copies)

    def install(self, cleanup: CleanupStack) -> None:
        """Until `cleanup` exits, the modules read and update copies of the saved state."""
        if self._snapshot:
            self._check_versions()
            cleanup.callback(_ModuleSnapshot(self._saved_modules, self._info).restore, {})
            _wrap_checkpoints(cleanup, partial(_run_on_copies, self._stateful_modules, self._info))
            self._snapshot.restore({key: copy.clone() for key, copy in self._copies.items()})
        # Restoring the values afterwards would invalidate the tensors that autograd saved.
        cleanup.patch(torch_private.get_buffer_patches(self._other_modules, cache(Tensor.clone)))

    def track_checkpoints(self, cleanup: CleanupStack) -> None:
        """Make `discard_updates` apply to the checkpoints created until `cleanup` exits."""
        recompute = weakref.WeakMethod(self._recompute)  # The graph must not keep the snapshot.
        if self._snapshot:
            _wrap_checkpoints(cleanup, lambda *args: (recompute() or call)(*args))

    def discard_updates(self, cleanup: CleanupStack) -> None:
        """Of recomputations until `cleanup` exits, since a plain step does not run those."""
        cleanup.patch([(self, "_is_discarding", True)])

    def _recompute(self, function: Callable[..., None], *args: Any) -> None:
        if self._is_discarding:
            function = partial(_run_on_copies, self._stateful_modules, self._info, function)
        function(*args)

    @cached_property
    def _stateful_modules(self) -> list[nn.Module]:
        assert self._snapshot
        return list(filter(self._snapshot.is_stateful, self._saved_modules))

    def _check_versions(self) -> None:
        for tensor, version in self._versions:
            if torch_private.get_version(tensor) != version:
                names = (
                    f"parameter {n!r}" for n, p in self._info.parameters.items() if p is tensor
                )
                name = next(names, f"a tensor attribute of shape {list(tensor.shape)}")
                raise IneqError(
                    f"The first pass changed {name} in place, so the perturbed pass cannot start "
                    "from the same state. Store it with register_buffer, or update it outside "
                    "forward. If this was its initialization, run the model once before training."
                )


class _ModuleSnapshot:
    def __init__(self, modules: Iterable[nn.Module], info: ModelInfo) -> None:
        # DistributedDataParallel and FSDP must keep their own record of both passes.
        self._ignored_keys = _IGNORED_KEYS - {"_buffers", "_modules"}
        self._ignored_keys -= set() if info.sharding else {"_parameters"}
        modules = (m for m in modules if not isinstance(m, DistributedDataParallel))
        self._attributes = {module: self._get_attributes(module) for module in modules}
        self._nested = AttributeSnapshot(self._attributes.values(), excluded_package="torch")
        self._restore_generators = save_random_state(self._nested.generators)

    def _get_attributes(self, module: nn.Module) -> dict[str, Any]:
        return {key: value for key, value in vars(module).items() if key not in self._ignored_keys}

    def copy_tensors(self) -> dict[int, Tensor]:
        """By the original's id. An update through `.data` shows in no version counter."""
        tensors, remaining = self._nested.tensors, _MAX_COPIED_ELEMENTS
        buffers = {id(b) for module in self._attributes for b in module.buffers(recurse=False)}
        statistics = {id(p) for state in self._attributes.values() for p in _find_statistics(state)}
        copies = {key: tensor.clone() for key, tensor in tensors.items() if key in buffers}
        for key, tensor in tensors.items():
            size = max(tensor.numel(), _MIN_ELEMENTS_PER_COPY)
            is_candidate = key not in buffers and (type(tensor) is Tensor or key in statistics)
            if is_candidate and size <= remaining:
                copies[key], remaining = tensor.clone(), remaining - size
        return copies

    def get_versions(self, copies: Mapping[int, Tensor]) -> list[tuple[Tensor, int]]:
        """Of the tensors that have no copy. Repeating an embedding's `max_norm` has no effect."""
        tensors = dict(self._nested.tensors)
        for state in self._attributes.values():
            tensors |= {id(p): p for p in _get_parameters(state).values()}
        renormalized = (state for state in self._attributes.values() if state.get("max_norm"))
        skipped = {*copies, *(id(p) for s in renormalized for p in _get_parameters(s).values())}
        return [(t, torch_private.get_version(t)) for k, t in tensors.items() if k not in skipped]

    def is_stateful(self, module: nn.Module) -> bool:
        """Whether it holds mutable values, or has set an attribute since the snapshot."""
        saved, current = self._attributes.get(module, {}), self._get_attributes(module)
        if len(saved) != len(current) or not all(map(is_, saved.values(), current.values())):
            return True
        values = (v for key, v in current.items() if key not in _IGNORED_KEYS)
        has_objects = not all(isinstance(value, int | float | str | None) for value in values)
        return has_objects or bool(current["_buffers"] or _find_statistics(current))

    def restore(self, substitutes: Mapping[int, Tensor]) -> None:
        with CleanupStack() as cleanup:
            cleanup.acquire_lock()  # A check in another thread swaps the modules' attributes.
            self._nested.restore(substitutes)
            self._restore_generators()
            for module, attributes in self._attributes.items():
                for key in vars(module).keys() - attributes.keys() - self._ignored_keys:
                    del vars(module)[key]
                vars(module).update(attributes)


def save_random_state(generators: Iterable[Any] = (random, np.random)) -> Callable[[], None]:
    """Return a function that restores it. By default, of Python's and NumPy's global generators."""
    callbacks: list[Callable[[], Any]] = []
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            callbacks.append(partial(setattr, bits, "state", bits.state))
        elif hasattr(generator, "getstate"):
            callbacks.append(partial(generator.setstate, generator.getstate()))
        else:
            callbacks.append(partial(generator.set_state, generator.get_state()))

    def restore() -> None:
        for callback in callbacks:
            callback()

    return restore


def _wrap_checkpoints(cleanup: CleanupStack, recompute: Callable[..., None]) -> None:
    thread = get_ident()
    patches = torch_private.get_checkpoint_patches(
        lambda function: partial(recompute, function) if get_ident() == thread else function
    )
    cleanup.patch(patches)


def _run_on_copies(modules: list[nn.Module], info: ModelInfo, function: Any, *args: Any) -> None:
    with CleanupStack() as cleanup:
        snapshot = _ModuleSnapshot(modules, info)
        cleanup.callback(snapshot.restore, {})
        snapshot.restore(snapshot.copy_tensors())
        function(*args)


def _get_parameters(attributes: dict[str, Any]) -> dict[str, Tensor]:
    return {key: p for key, p in attributes.get("_parameters", {}).items() if p is not None}


def _find_statistics(attributes: dict[str, Any]) -> list[Tensor]:
    """Frozen parameters that may serve as buffers, as an EMA codebook's do."""
    parameters = _get_parameters(attributes)
    if all("weight" in key or "bias" in key for key in parameters):  # A frozen layer.
        return []
    return [p for p in parameters.values() if type(p) is nn.Parameter and not p.requires_grad]


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
