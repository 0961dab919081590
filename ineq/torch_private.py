"""The private torch APIs that ineq uses, apart from those of autograd nodes."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import transforms
from torch.nn.modules import batchnorm, instancenorm
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

TESTED_VERSIONS = ("2.15", "2.16")

_C: Any = torch._C
BatchNorm, InstanceNorm = batchnorm._BatchNorm, instancenorm._InstanceNorm
foreach_add, foreach_sub, foreach_norm = torch._foreach_add, torch._foreach_sub, torch._foreach_norm
foreach_copy_, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul_
fused_weight_norm, math_attention = torch._weight_norm, torch._scaled_dot_product_attention_math
safe_softmax, softmax_backward = torch._safe_softmax, torch._softmax_backward_data
is_legacy_batched = _C._functorch.is_legacy_batchedtensor  # As under `is_grads_batched=True`.
DisableAutocast, DisableTorchFunction = _C._DisableAutocast, _C.DisableTorchFunction
assert_async = torch._assert_async
InferenceMode, is_transformed = _C._InferenceMode, _C._are_functorch_transforms_active
# If a module has this attribute, `module(...)` calls it in place of the hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CUSTOMIZING_ATTRIBUTES = {"forward", "max_norm", CALL_OVERRIDE, "_is_fsdp_managed_module"}
_HOOK_DICTS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_get_hook_dicts = itemgetter(*_HOOK_DICTS)
_get_global_hook_dicts = attrgetter(*(f"_global{name}" for name in _HOOK_DICTS))


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping dynamo would import it, which takes a second.


def push_mode(mode: Any) -> None:
    is_dispatch = isinstance(mode, DispatchMode)
    (_C._push_on_torch_dispatch_stack if is_dispatch else _C._push_on_torch_function_stack)(mode)


def remove_mode(mode: Any) -> None:
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            _C._push_on_torch_function_stack(other)


def save_thread_state() -> Callable[[], None]:
    """Return a function that restores this thread's current modes, from any state."""
    function_modes = [*map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))]
    dispatch_depth, is_grad_enabled = _C._len_torch_dispatch_stack(), torch.is_grad_enabled()
    is_overridable = _C._is_torch_function_enabled()

    def restore() -> None:
        while _C._len_torch_dispatch_stack() > dispatch_depth:
            _C._pop_torch_dispatch_stack(None)
        while _C._len_torch_function_stack():
            _C._pop_torch_function_stack()
        _C._set_grad_enabled(is_grad_enabled)
        if is_overridable and not _C._is_torch_function_enabled():
            _C._set_torch_function_state(_C._TorchFunctionState.ENABLED)
        for mode in function_modes:
            _C._push_on_torch_function_stack(mode)

    return restore


def disable_checkpoint_recomputation() -> None:
    """Inside a checkpoint, save tensors after all. A recomputation would miss the replacements."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        pack = partial(Tensor.detach)
        vars(pack).update(vars(hooks[0]))  # Selective checkpointing must not see a user's hook.
        _C._autograd._pop_saved_tensors_default_hooks()
        _C._autograd._push_saved_tensors_default_hooks(pack, lambda tensor: tensor)


def disable_enclosing_checkpoints() -> None:
    """`disable_checkpoint_recomputation` at every level of nested checkpoints."""
    if hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        _C._autograd._pop_saved_tensors_default_hooks()
        disable_enclosing_checkpoints()
        _C._autograd._push_saved_tensors_default_hooks(*hooks)
        disable_checkpoint_recomputation()


def get_checkpoint_patches(wrap: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """The attributes to set so that new checkpoints recompute with `wrap(recompute_fn)`."""
    frame = checkpoint._CheckpointFrame
    return [(checkpoint, "_CheckpointFrame", lambda function, *args: frame(wrap(function), *args))]


def get_stance_patches(stance: str = "force_eager") -> Iterator[tuple[Any, str, Any]]:
    """The attributes to set so that compiled modules run as plain Python."""
    if frames := sys.modules.get("torch._dynamo.eval_frame"):  # Otherwise nothing is compiled.
        yield frames, "_stance", frames.DynamoStance(stance)


def get_parametrize_patches() -> list[tuple[Any, str, Any]]:
    """The attributes to set so that `parametrize.cached()` neither reads nor stores a weight."""
    patches = [(parametrize, "_cache_enabled", 0), (parametrize, "_cache", {})]
    return patches if parametrize._cache_enabled else []


def get_current_backend() -> Any:
    """The backend of the `torch.compile` call that is tracing now."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.compiler_fn


def assume_constant_result[F](function: F) -> F:
    """As in `torch.compiler`, which would import dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_static_graph(graph: torch.fx.GraphModule) -> bool:
    """Whether a captured graph has no higher-order operator and no data-dependent shape."""
    for node in graph.graph.nodes:
        value = node.meta.get("example_value")
        sizes = value.shape if isinstance(value, Tensor) else [value]
        is_symbolic = any(isinstance(size, torch.types.py_sym_types) for size in sizes)
        if is_symbolic or isinstance(node.target, torch._ops.HigherOrderOperator):
            return False
    return True


def suspend_fx_tracing() -> AbstractContextManager:
    """For guards, which a compiled step need not repeat."""
    is_tracing = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    return _disable_current_modes() if is_tracing else nullcontext()


def has_autocast_or_transform() -> bool:
    return _C._is_any_autocast_enabled() or is_differentiating_functionally()


def is_differentiating_functionally() -> bool:
    return is_transformed() or torch.autograd.forward_ad._current_level >= 0


def has_fused_attention(*arguments: Any, **options: Any) -> bool:
    """Whether `F.scaled_dot_product_attention` runs a fused kernel on these arguments."""
    try:
        return torch._fused_sdp_choice(*arguments, **options) > int(_C._SDPBackend.MATH)
    except RuntimeError:  # The device has none, or `sdpa_kernel` allows none that applies.
        return False


def get_backend_switch(name: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    """The getter and setter of "mkldnn" or "cudnn", which also work where flags are frozen."""
    return getattr(_C, f"_get_{name}_enabled"), getattr(_C, f"_set_{name}_enabled")


def onednn_linear(vectors: Tensor, matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(vectors, matrix, None, "none", [], "")


def prepack_onednn_weight(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), 256)


@cache
def accepts_generator(kernel: Any) -> bool:
    overloads = (getattr(kernel.overloadpacket, name) for name in kernel.overloadpacket.overloads())
    return any(a.name == "generator" for op in overloads for a in op._schema.arguments)


def may_draw(kernel: Any, args: Any) -> bool:
    """Whether the call can consume random numbers. Attention with no dropout does not."""
    if torch.Tag.nondeterministic_seeded not in kernel.tags:
        return False
    names = [argument.name for argument in kernel._schema.arguments]
    return "dropout_p" not in names or bool(dict(zip(names, args, strict=False)).get("dropout_p"))


def get_loss_reduction(options: dict[str, Any]) -> str:
    """From the keyword arguments of a loss function in `torch.nn.functional`."""
    legacy = options.get("size_average"), options.get("reduce")
    if legacy == (None, None):
        return options["reduction"]
    return nn._reduction.legacy_get_string(*legacy, emit_warning=False)


def is_chunked_cross_entropy(args: Any, kwargs: Any) -> bool:
    options = (kwargs[name] for name in ("linear_bias", "reduction", "label_smoothing", "options"))
    applies = vars(nn.functional)["_linear_cross_entropy_chunked_applies"]
    return applies(*args, *options)


def load_restricted_pickle(file: Any, load_storage: Callable[[Any], Any]) -> Any:
    """Read one pickle with the unpickler behind `torch.load(weights_only=True)`."""
    unpickler: Any = torch._weights_only_unpickler.Unpickler(file, encoding="utf-8")
    unpickler.persistent_load = load_storage
    return unpickler.load()


def validate_loaded_sparse_tensors() -> None:
    torch._utils._validate_loaded_sparse_tensors(weights_only=True)


def wrap_storage(buffer: Tensor, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=buffer.untyped_storage(), dtype=dtype, _internal=True)


def get_storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def mark_as_parameter(tensor: Tensor) -> Tensor:
    """Make `isinstance(tensor, nn.Parameter)` true for a non-leaf."""
    vars(tensor)["_is_param"] = True
    return tensor


def get_direct_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_buffer_patches(
    modules: Iterable[nn.Module], replace: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Any, str, Any]]:
    """The attributes to set so that `modules` read and update replacements of their buffers."""
    for module in modules:
        if (buffers := module._buffers) and isinstance(buffers, dict):
            yield (
                module,
                "_buffers",
                {k: b if b is None else replace(b) for k, b in buffers.items()},
            )


def get_forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def get_direct_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def get_call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    return module._compiled_call_impl or module._call_impl


def remove_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Needs no handle, which an interrupt inside `register_forward_hook` would lose."""
    for key in [key for key, value in module._forward_hooks.items() if value is hook]:
        del module._forward_hooks[key]


def is_customized(module: nn.Module) -> bool:
    """Whether any hook applies to the module, or an attribute changes how it is called."""
    state = module.__dict__
    has_hooks = any(_get_hook_dicts(state)) or any(_get_global_hook_dicts(modules))
    return has_hooks or not state.keys().isdisjoint(_CUSTOMIZING_ATTRIBUTES)


def has_forward_hooks(module: nn.Module) -> bool:
    has_global = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or has_global)


def has_backward_hooks(module: nn.Module) -> bool:
    has_global = modules._global_backward_hooks or modules._global_backward_pre_hooks
    return bool(module._backward_hooks or module._backward_pre_hooks or has_global)


def is_sharded(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "device_mesh")


def find_fsdp_states() -> dict[Any, tuple[nn.Module, ...]]:
    """The state of each call of `fully_shard` in this process, with the modules of that call."""
    if not (registry := sys.modules.get("torch.distributed._composable_state")):
        return {}
    states = [reference() for reference in registry._module_state_mapping.values()]
    return {state: state._modules for state in states if hasattr(state, "_state_ctx")}


def get_fsdp_groups(state: Any) -> list[Any]:
    groups = vars(state).get("_fsdp_param_groups")  # Older versions have at most one group.
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def get_fsdp_parameters(group: Any) -> list[Tensor]:
    """The current forms of the parameters that were plain tensors before `fully_shard`."""
    owners = (p._module_info for p in group.fsdp_params if not p.is_dtensor)
    return [owner.module._parameters[owner.param_name] for owner in owners]


def iter_fsdp_aliases(group: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each gathered or partly gathered parameter that FSDP has created, with its shard."""
    for parameter in group.fsdp_params:
        for name in "_unsharded_param", "_sharded_post_forward_param":
            if (alias := vars(parameter).get(name)) is not None:
                yield alias, parameter.sharded_param


def has_fsdp_started(state: Any) -> bool:
    return state._is_root is not None


def is_fsdp_in_backward(state: Any) -> bool:
    return state._training_state.name == "PRE_BACKWARD"


def mark_fsdp_in_backward(state: Any) -> None:
    """As in a checkpoint's recomputation, the forward hooks then only cast inputs and outputs."""
    state._training_state = type(state._training_state).PRE_BACKWARD


def start_fsdp_backward(state: Any, gradient: Tensor) -> None:
    """Make the running backward pass reduce and reshard this module by its end."""
    state._pre_backward(gradient)


def release_fsdp_group(group: Any) -> None:
    """`group.post_backward` without the reduction."""
    group._training_state = type(group._training_state).POST_BACKWARD
    group.reshard()


def save_fsdp_iteration(state: Any, add_callback: Callable[..., None]) -> None:
    """Disable the callback that ends FSDP's iteration, and add callbacks that restore the state."""
    context, pending = state._state_ctx, state._modules_to_run_forward
    for owner in state, *get_fsdp_groups(state):
        add_callback(setattr, owner, "_training_state", owner._training_state)
    for group in get_fsdp_groups(state):  # A backward pass consumes the order of prefetching.
        add_callback(setattr, group, "_post_forward_indices", [*group._post_forward_indices])
    for name in "iter_forward_root", "post_backward_final_callback_queued":
        add_callback(setattr, context, name, getattr(context, name))
    add_callback(pending.intersection_update, {*pending})
    context.post_backward_final_callback_queued = True


def is_stateless(state: dict[str, Any]) -> bool:
    """Whether a module with the attributes `state` has no parameter, buffer or submodule."""
    return not (state["_parameters"] or state["_buffers"] or state["_modules"])


def replace_state(state: dict[str, Any], replace: Callable[[Any], Any]) -> dict[str, Any]:
    """A module's attributes with replaced parameters and buffers, and with no backward hooks."""
    return state | {
        "_parameters": {key: replace(p) for key, p in state["_parameters"].items()},
        "_buffers": {key: replace(buffer) for key, buffer in state["_buffers"].items()},
        "_modules": dict(state["_modules"]),
        "_backward_hooks": {},
        "_backward_pre_hooks": {},
    }


def copy_distribution(original: Any) -> Any:
    """Copy a distribution, or a transform without its cached inverse, which refers back to it."""
    copied, is_inverse = copy.copy(original), type(original) is transforms._InverseTransform
    if isinstance(original, transforms.Transform) and not is_inverse:
        copied._inv = None
    return copied


def set_batch_shape(distribution: Any, batch_shape: Any) -> None:
    distribution._batch_shape = batch_shape


def owns_lock(lock: Any) -> bool:
    return lock._is_owned()
