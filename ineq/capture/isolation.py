"""Run a model on substitutes for its state, so that the model does not change."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ineq import op_rules, pytree, torch_private
from ineq.autograd_nodes import get_next_sequence_number
from ineq.capture import dispatch_modes
from ineq.capture.batch import call_model
from ineq.capture.dispatch_modes import AllocationLimitMode, Generators, PrivateRngMode
from ineq.capture.function_modes import UpcastMode
from ineq.capture.model_info import ModelInfo, describe_module, inspect_model
from ineq.capture.snapshot import AttributeSnapshot
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, wrap_user_errors

type ModuleStates = dict[nn.Module, dict[str, Any]]


class ModuleScopes:
    """Which module was running when each autograd node of a pass was created."""

    def __init__(self, model: nn.Module) -> None:
        self.stack: list[tuple[str, nn.Module]] = [("", model)]  # An exception leaves it as it was.
        self.linear_calls: list[tuple[int, str]] = []  # The sequence number and name of each.
        self._starts, self._names = [-1], [""]

    def call(self, name: str, module: nn.Module, forward: Callable[[], Any]) -> Any:
        self.stack.append((name, module))
        self._mark_transition()
        if isinstance(module, nn.Linear):
            self.linear_calls.append((self._starts[-1], name))
        output = forward()
        self.stack.pop()
        self._mark_transition()
        return output

    def get_name(self, sequence_number: int) -> str:
        return self._names[bisect_right(self._starts, sequence_number) - 1]

    def _mark_transition(self) -> None:
        self._starts.append(get_next_sequence_number())
        self._names.append(self.stack[-1][0])


class IsolatedModel:
    """A model inside `isolate_model`."""

    def __init__(self, info: ModelInfo, is_eval: bool, generators: Generators | None) -> None:
        self.info, self.model, self.parameters = info, info.model, info.parameters
        is_float64 = any(p.dtype == torch.float64 for p in self.parameters.values())
        self.dtype = torch.float64 if is_float64 else torch.float32
        self.device = next((p.device for p in self.parameters.values()), torch.device("cpu"))
        self.states: ModuleStates = {}
        self.replacements = op_rules.STABLE_REPLACEMENTS
        self.scopes = ModuleScopes(self.model)  # Of the last pass.
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._copies: dict[torch.dtype, dict[str, Tensor]] = {}
        self._snapshot, self._is_eval = AttributeSnapshot(()), is_eval
        self._generators = generators or dispatch_modes.clone_generators(self.parameters.values())
        self._may_use_rng = not info.has_only_builtin_modules or (
            not is_eval and any(m.training and _has_dropout(m) for _, m in info.modules)
        )

    @cached_property
    def configuration(self) -> tuple[Any, ...]:
        """What a change of the model between two calls would show in, apart from its weights."""
        states = (
            (type(module).__qualname__, *state.values()) for module, state in self.states.items()
        )
        scalars = (v for values in states for v in values if isinstance(v, int | float | str))
        return *scalars, *(parameter.shape for parameter in self.parameters.values())

    def get_parameter_copies(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Leaves with the parameters' values, which all require a gradient."""
        if dtype not in self._copies:
            sources, copies = next(iter(self._copies.values()), self.parameters), {}
            for name, source in sources.items():
                copy = source.is_inference() or not self.info.has_only_builtin_modules
                copies[name] = self.wrap_as_parameter(name, source.detach().to(dtype, copy=copy))
            self._copies[dtype] = copies
            self._names |= {id(p): name for name, p in copies.items()}
        return self._copies[dtype]

    def wrap_as_parameter(self, name: str, data: Tensor, requires_grad: bool = True) -> Tensor:
        """A substitute for the parameter `name`, with that parameter's Python attributes."""
        if data.grad_fn is None:
            data = nn.Parameter(data, requires_grad)
        else:
            torch_private.mark_as_parameter(data)
        vars(data).update(vars(self.parameters[name]))
        return data

    def get_parameter_name(self, tensor: Tensor | None) -> str | None:
        """Of a parameter or of a copy of it."""
        return self._names.get(id(tensor))

    def reset_state(
        self, dtype: torch.dtype, parameters: dict[str, Tensor], max_elements: int | None = None
    ) -> UpcastMode:
        """Prepare a new pass, since a module may hold a weight that it built in the last one."""
        substitutes = {key: parameters[name] for key, name in self._names.items()}

        def substitute(tensor: Tensor | None) -> Tensor | None:
            if tensor is not None and id(tensor) not in substitutes:
                target_dtype = dtype if tensor.is_floating_point() else None
                substitutes[id(tensor)] = tensor.detach().to(target_dtype, copy=True)
            return substitutes.get(id(tensor))

        self._snapshot.restore()
        self._install_states(substitute)
        self.scopes, generators = ModuleScopes(self.model), self._generators
        if not self._is_eval:  # Every pass repeats the same dropout masks.
            generators = {device: state.clone_state() for device, state in generators.items()}
        rng = PrivateRngMode(generators)
        if max_elements:
            rng = AllocationLimitMode(generators, max_elements)
        mode = UpcastMode(dtype, self.dtype, substitutes, self._snapshot.tensors, rng)
        mode.replacements = self.replacements
        return mode

    def call(self, mode: UpcastMode, requires_mode: bool, arguments: Any, kwargs: Any) -> Any:
        """Run the model in the mode that `reset_state` returned."""
        try:
            is_builtin = not (self._may_use_rng or isinstance(mode.rng_mode, AllocationLimitMode))
            if is_builtin and not requires_mode:
                return call_model(self.model, arguments, kwargs)
            return mode.call(call_model, self.model, arguments, kwargs, is_builtin=is_builtin)
        except Exception as error:
            shapes = ", ".join(str(list(t.shape[1:])) for t in pytree.flatten_tensors(arguments))
            name, module = self.scopes.stack[-1]
            layer = describe_module(name, module)
            hint = "Check that model(x) runs with gradients on."
            if hasattr(module, "in_features") and "shapes cannot be multiplied" in str(error):
                layer += f", which takes {module.in_features} features,"
                hint = "Check the last dimension of x."
            with wrap_user_errors(f"{layer} failed on samples of shape {shapes}", hint):
                raise

    def swap_module_state(self, cleanup: CleanupStack, loss_modules: list[nn.Module]) -> None:
        names = dict.fromkeys(loss_modules) | {m: name for name, m in self.info.modules}
        originals = {module: vars(module) for module in names}
        cleanup.callback(_set_states, originals)
        cleanup.callback(vars(self).clear)  # The wrappers below refer back to this object.
        if loss_modules or not self.info.has_only_builtin_modules:
            self._snapshot = _snapshot_attributes(originals)
        cleanup.callback(self._snapshot.restore)
        flags = {"training": False} if self._is_eval else {}
        for module, state in originals.items():
            forward = self._wrap_forward(names[module], module, state)
            self.states[module] = state | flags | {"forward": forward}
        if self._is_eval and any(map(_overrides_eval, names)) and any(m.training for m in names):
            mode = self.reset_state(self.dtype, self.get_parameter_copies(self.dtype))
            for module, state in originals.items():
                module.training = state["training"]
            for module in self.model, *loss_modules[:1]:
                with wrap_user_errors(f"{type(module).__name__}.eval() failed", "Check train()."):
                    mode.call(module.eval)
            self.states = {module: vars(module) for module in names}
            self._snapshot = _snapshot_attributes(self.states)
        # `eval` above ran on copies, and `parameters=` identifies the originals.
        self._install_states(lambda t: self.parameters.get(self.get_parameter_name(t) or "", t))

    def _install_states(self, substitute: Callable[[Any], Any]) -> None:
        _set_states({m: torch_private.replace_state(s, substitute) for m, s in self.states.items()})

    def _wrap_forward(self, name: str | None, module: nn.Module, state: dict[str, Any]) -> Any:
        # Their own forward would wait for other ranks, or start threads.
        is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
        forward: Any = module.module if is_parallel else module.forward
        thread, has_scope = get_ident(), not torch_private.is_stateless(state)

        def run(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != thread:  # Another thread gets the module's original state.
                original = object.__new__(type(module))
                _set_states({original: state})
                return original.forward(*args, **kwargs)
            if name is None or not has_scope:
                return forward(*args, **kwargs)
            return self.scopes.call(name, module, partial(forward, *args, **kwargs))

        return run


@contextmanager
def isolate_model(
    model: nn.Module, f: Any = None, *, is_eval: bool = True, generators: Generators | None = None
) -> Iterator[IsolatedModel]:
    """Give the model, and f if it is a module, a temporary copy of its attributes.

    Inside, gradients are enabled, and autocast and TF32 are disabled.
    """
    with CleanupStack() as cleanup:
        cleanup.acquire_lock()
        cleanup.enable_grad()
        cleanup.disable_autocast()
        cleanup.patch(torch_private.get_stance_patches())
        cleanup.patch(torch_private.get_parametrize_patches())
        _check_measurable(info := inspect_model(model))
        isolated = IsolatedModel(info, is_eval, generators)
        enable_full_precision(cleanup, isolated.device.type == "cuda")
        isolated.swap_module_state(cleanup, list(f.modules()) if isinstance(f, nn.Module) else [])
        try:
            yield isolated
        except IneqError:
            _check_finite_parameters(info)  # They make the results NaN, so only errors need this.
            raise


def enable_full_precision(cleanup: CleanupStack, is_cuda: bool) -> None:
    backends: Any = torch.backends
    if is_cuda:
        cleanup.disable_backend("cudnn")  # Setting its precision would make `cudnn.flags()` raise.
    for flags in backends.mkldnn.matmul, backends.mkldnn.conv, *[backends.cuda.matmul] * is_cuda:
        if flags.fp32_precision not in ("ieee", "none"):
            cleanup.callback(_restore_precision, flags, flags.fp32_precision)
            flags.fp32_precision = "ieee"


def _restore_precision(flags: Any, value: str) -> None:
    flags.fp32_precision = "none"  # It then reports the value that it inherits.
    if flags.fp32_precision != value:
        flags.fp32_precision = value


def _set_states(states: ModuleStates) -> None:
    for module, state in states.items():
        object.__setattr__(module, "__dict__", state)


def _snapshot_attributes(states: ModuleStates) -> AttributeSnapshot:
    ignored = torch_private.BASE_MODULE_ATTRIBUTES
    return AttributeSnapshot(v for s in states.values() for k, v in s.items() if k not in ignored)


def _overrides_eval(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval


def _has_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RReLU) or any(map(vars(module).get, ("p", "dropout")))


def _check_measurable(info: ModelInfo) -> None:
    info.check_unsharded("a measurement such as ineq.check")
    for name, module in info.find_modules(torch.jit.ScriptModule):
        raise IneqError(
            f"{describe_module(name, module)} is TorchScript, whose operations cannot be traced. "
            "Pass the original torch.nn.Module."
        )
    for name, parameter in info.parameters.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise IneqError(f"Parameter {name!r} has no values yet. Run the model or load weights.")
        if parameter.is_complex():
            raise IneqError(f"Parameter {name!r} is complex. Store it with torch.view_as_real.")


@torch.no_grad()
def _check_finite_parameters(info: ModelInfo) -> None:
    for name, parameter in info.parameters.items():
        if not parameter.isfinite().all():
            raise IneqError(
                f"Parameter {name!r} has NaN or infinity, so the gradients are undefined. "
                "Load a checkpoint from before training diverged."
            )
