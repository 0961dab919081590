"""Temporary changes to a model or to torch's state, reverted also on `KeyboardInterrupt`."""

import copy
import io
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable
from functools import partial, wraps
from typing import Any, Self

import numpy as np
import torch

from ineq import torch_private

# Serializes the calls that change state which all threads share.
LOCK: Any = threading.RLock()
_MISSING = object()
# By (namespace id, key): the original value, then the value of each active patch by its token.
_patches: dict[tuple[int, str], dict[object, Any]] = {}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open_stacks: list[CleanupStack] = []


_thread = _ThreadState()


class CleanupStack:
    """An `ExitStack` that survives `KeyboardInterrupt`.

    Register a callback before making its change. It may then run early or twice, so it must be
    idempotent.
    """

    def __enter__(self) -> Self:
        self.callbacks: list[tuple[Any, ...]] = [(torch_private.save_thread_state(),)]
        _thread.open_stacks.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        open_stacks = _thread.open_stacks
        while self in open_stacks:  # An interrupt may have skipped the exit of an inner stack.
            callbacks = open_stacks[-1].callbacks
            while callbacks:
                function, *arguments = callbacks[-1]
                function(*arguments)
                callbacks.pop()
            open_stacks.pop()

    def callback(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.callbacks.append((function, *arguments))

    def acquire_lock(self) -> None:
        """`with LOCK:` leaks the lock if an interrupt arrives just after `__enter__` returns."""
        if not torch_private.owns_lock(LOCK):
            self.callback(_release_lock)
            LOCK.acquire()

    def patch(self, patches: Iterable[tuple[Any, str, Any]]) -> None:
        """Patch instance attributes. Stacks in different threads may exit in any order."""
        for owner, name, value in patches:
            namespace, token = vars(owner), object()
            self.callback(_remove_patch, namespace, name, token)
            original: dict[object, Any] = {None: namespace.get(name, _MISSING)}
            _patches.setdefault((id(namespace), name), original)[token] = value
            namespace[name] = value

    def disable_backend(self, backend: str) -> None:
        is_enabled, set_enabled = torch_private.get_backend_switch(backend)
        self.acquire_lock()
        self.callback(set_enabled, is_enabled())
        set_enabled(False)

    def enable_grad(self) -> None:
        if torch.is_inference_mode_enabled():
            mode = torch_private.InferenceMode(False)
            self.callback(mode.__exit__, None, None, None)
            mode.__enter__()
        torch.set_grad_enabled(True)

    def use_one_autograd_thread(self) -> None:
        """Otherwise a GPU has its own thread, in which a module would count as another caller's."""
        is_multithreaded = torch.autograd.is_multithreading_enabled()
        self.callback(torch.autograd.set_multithreading_enabled, is_multithreaded)
        torch.autograd.set_multithreading_enabled(False)

    def disable_autocast(self) -> None:
        for device_type in "cpu", "cuda", "mps":
            if torch.is_autocast_enabled(device_type):
                self.callback(torch.set_autocast_enabled, device_type, True)
                torch.set_autocast_enabled(device_type, False)


def _release_lock() -> None:
    if torch_private.owns_lock(LOCK):
        LOCK.release()


def _remove_patch(namespace: dict[str, Any], name: str, token: object) -> None:
    with CleanupStack() as cleanup:
        cleanup.acquire_lock()
        if values := _patches.get((id(namespace), name)):
            values.pop(token, None)
            namespace[name] = next(reversed(values.values()))
            if namespace[name] is _MISSING:
                del namespace[name]
            if len(values) == 1:
                del _patches[id(namespace), name]


def with_deepcopy_target(patch: Callable, original: Callable) -> Callable:
    """Make a deep copy of a patched model get `original` in place of `patch`."""
    patch = partial(patch)
    vars(patch)["__deepcopy__"] = partial(copy.deepcopy, original)
    return patch


class InterruptSafeExit:
    """The `__exit__` of a context manager, which exits the stack in its `cleanup` attribute.

    An interrupt can abort a Python function before its first line, outside any `try`. So `with`
    gets a C function, `IOBase.__exit__`, which resumes a generator that is already inside one.
    """

    def __get__(self, manager: Any, _: Any = None) -> Callable[..., None]:
        if manager is None:  # `ExitStack` looks the method up on the class.
            return lambda manager, *_: manager.cleanup.__exit__()
        generator = _exit_on_resume(manager.cleanup)
        next(generator)
        resource = io.IOBase()
        vars(resource)["close"] = partial(next, generator, None)
        return resource.__exit__


def _exit_on_resume(cleanup: CleanupStack) -> Generator[None]:
    try:
        try:
            yield
        finally:
            _clear_interrupted_frames()
            cleanup.__exit__()
    finally:
        cleanup.__exit__()


def _clear_interrupted_frames() -> None:
    """torch's context managers are generators, which would otherwise exit at any later time."""
    if not isinstance(error := sys.exception(), Exception | None):
        traceback.clear_frames(error.__traceback__)


def restore_state_on_interrupt[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` under the lock, and exit the stacks that an interrupt left open."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # As a decorator, this would slow every import.
            return torch.compiler.disable(run)(*args, **kwargs)
        cleanup = CleanupStack()
        restore = torch_private.save_thread_state()
        error_state = np.geterr()
        try:
            with cleanup:
                cleanup.acquire_lock()
                return function(*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception):
                _clear_interrupted_frames()
                cleanup.__exit__()
                restore()
                np.seterr(**error_state)
            raise

    return run


class _CheckedStack(CleanupStack):
    """Calls `check` once after its cleanup, unless the block raised."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._checks, self._outer_error = [check], sys.exception()

    def __exit__(self, *_: Any) -> None:
        super().__exit__()
        checks, self._checks = self._checks, []
        if checks and sys.exception() is self._outer_error:
            checks[0]()


class InterruptSafeBlock:
    """A context manager that is safe from interrupts, which `contextmanager` is not."""

    def __init__(self, start: Callable[[CleanupStack], None], check: Callable[[], None]) -> None:
        self._start, self.cleanup = start, _CheckedStack(check)

    def __enter__(self) -> None:
        try:
            self._start(self.cleanup.__enter__())
        except BaseException:
            self.cleanup.__exit__()
            raise

    __exit__ = InterruptSafeExit()
