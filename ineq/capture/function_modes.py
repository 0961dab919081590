"""Function modes between a model and torch's operators, which act in the current thread only."""

import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cache
from inspect import isfunction
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ineq import op_rules, torch_private
from ineq.autograd_nodes import Edge, Node, find_ancestor_nodes, get_edge
from ineq.capture.dispatch_modes import PrivateRngMode
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError
from ineq.op_rules.gradients import KEEPS_ROWS
from ineq.op_rules.table import RECURRENCES
from ineq.pytree import flatten_tensors, map_tensors

_GET_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.type}
_SUMS = {Tensor.sum, torch.sum, Tensor.count_nonzero, torch.count_nonzero}
_LOSSES = {f for f in vars(F).values() if isfunction(f) and "reduction" in f.__code__.co_varnames}
_RECORDED = {Tensor.register_hook, Tensor.retain_grad, _GET_GRAD_FN, F.multi_head_attention_forward}
_RECORDED.update(RECURRENCES, _SUMS, _LOSSES, (torch.arange, Tensor.__getitem__))
# These subtract a target from a prediction.
_RESIDUALS = {Tensor.sub, Tensor.__sub__, Tensor.__rsub__, torch.sub, F.gaussian_nll_loss}
_RESIDUALS |= {F.mse_loss, F.smooth_l1_loss, F.huber_loss}


class Count(NamedTuple):
    """A tensor that is proportional (1) or inversely proportional (-1) to a sum of constants."""

    tensor: Tensor
    exponent: int
    element_count: int  # Of the sum.


class TracingMode(TorchFunctionMode):
    """Applies the replacements, and records what the autograd graph does not show."""

    replacements = op_rules.REPLACEMENTS

    def __init__(self, is_second_order: bool = True) -> None:
        self.is_second_order = is_second_order
        if not is_second_order:  # torch's kernels and checkpoints are correct to first order.
            self.replacements = {}
        self.hook_handles: list[Any] = []  # Of gradient hooks.
        self.may_hook_nodes = self.has_node_hooks = self.has_unverified_layout = False
        self.retained_tensors: list[Tensor] = []
        self.sequence_calls: list[tuple[Any, int]] = []  # Their arguments and time dimensions.
        # Inputs with no gradient and their descendants, and the edges where those first meet one.
        self.non_differentiable_inputs = weakref.WeakValueDictionary[int, Tensor]()
        self.auxiliary_edges: list[Edge] = []
        self.can_detach: Callable[[Tensor], bool] = lambda _: False
        self.counts: dict[int, Count] = {}  # By tensor id.
        self.ranges: dict[int, Any] = {}  # By id: weak references to the results of `arange(n)`.
        self.loss_calls: dict[Node, tuple[str, Edge]] = {}  # The reduction and input of each.
        self.aliases: dict[int, tuple[Any, Tensor]] = {}  # By id: a weak reference, a substitute.

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with CleanupStack() as cleanup:
            cleanup.patch(torch_private.get_stance_patches())
            torch_private.push_mode(self)
            return function(*arguments)

    def add_alias(self, original: Tensor, substitute: Tensor) -> None:
        """Replace `original` in every later call, for as long as something refers to it."""
        aliases, key = self.aliases, id(original)
        aliases[key] = weakref.ref(original, lambda _: aliases.pop(key, None)), substitute

    def resolve_aliases(self, tree: Any) -> Any:
        if not self.aliases or self.aliases.keys().isdisjoint(map(id, flatten_tensors(tree))):
            return tree
        return map_tensors(lambda t: self.aliases.get(id(t), (None, t))[1], tree)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.replacements and any(map(_overrides_torch_function, types)):
            return NotImplemented  # The subclass goes first, and this mode sees what it calls.
        if self.is_second_order or self.aliases:
            torch_private.disable_checkpoint_recomputation()
        args, kwargs = self.resolve_aliases((args, kwargs or {}))
        if _has_no_derivative(func):
            args = map_tensors(lambda t: self._detach(func, t), args)
        result = self.dispatch(func, args, kwargs)
        if func in _RECORDED:
            self._record_call(func, args, kwargs, result)
        if self.non_differentiable_inputs and reads_values(func):
            self._propagate_inputs((args, kwargs), args[0] if result is None and args else result)
        if self.counts and isinstance(result, Tensor) and not result.requires_grad:
            self._propagate_count(func, args, result)
        return result

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == _SET_REQUIRES_GRAD and args[0].requires_grad == args[1]:
            return None  # Models set it on their input, which is a non-leaf here.
        if func is torch.autograd.grad and kwargs.get("create_graph"):
            with CleanupStack() as cleanup:  # A penalty differentiates this gradient twice more.
                nodes = find_ancestor_nodes(flatten_tensors(args[0]))
                op_rules.install_decompositions(cleanup, nodes, order=3)
                return func(*args, **kwargs)
        if func in self.replacements and torch.is_grad_enabled():
            func = self.replacements[func]
        return func(*args, **kwargs)

    def _detach(self, func: Any, tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()) or self.can_detach(tensor):
            return tensor.detach()
        if func is Tensor.numpy:
            return tensor  # torch raises its own error.
        raise IneqError(
            f"The model calls {func.__name__}, a quantised operation with no derivative, so the "
            "gradient would miss that path. Pass the model from before it was quantised."
        )

    def _record_call(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func in _SUMS:
            if args and not (result.ndim or result.requires_grad):
                self.counts[id(result)] = Count(result, 1, args[0].numel())
        elif func in _LOSSES:
            reduction = torch_private.get_loss_reduction(kwargs).removeprefix("batch")
            input = next((t for t in flatten_tensors(args) if t.requires_grad), None)
            if reduction != "none" and result.grad_fn and input is not None:
                self.loss_calls[result.grad_fn] = reduction, get_edge(input)
        elif func is torch.arange:
            if len(args) == 1 and not kwargs.keys() & {"step", "end"}:
                self.ranges[id(result)] = weakref.ref(result)
        elif func is Tensor.__getitem__:
            if result.grad_fn and type(args[1]) is tuple and self._is_row_index(*args):
                result.grad_fn.metadata[KEEPS_ROWS] = True
        elif func is Tensor.register_hook:
            self.hook_handles.append(result)
        elif func is Tensor.retain_grad:
            self.retained_tensors.append(args[0])
        elif func is F.multi_head_attention_forward:
            self.sequence_calls.append((args, 0))
        elif func not in RECURRENCES:
            self.may_hook_nodes = True
        elif isinstance(args[3], bool):  # Not a packed sequence.
            self.sequence_calls.append((args, int(args[8])))

    def _is_row_index(self, tensor: Tensor, index: tuple[Any, ...]) -> bool:
        """Whether `tensor[index]` takes row i from row i, as in `h[torch.arange(n), labels]`."""
        first, *rest = index or [None]
        if isinstance(first, Tensor) and (reference := self.ranges.get(id(first))):
            is_unchanged = reference() is first and not torch_private.get_version(first)
            first = range(len(first)) if is_unchanged else None
        is_range = isinstance(first, range) and first == range(len(tensor))
        return is_range and all(_is_label_vector(i, len(tensor)) for i in rest)

    def _propagate_inputs(self, arguments: Any, result: Any) -> None:
        is_tensor_result = isinstance(result, Tensor) or type(result) is tuple
        outputs = flatten_tensors(result) if is_tensor_result else ()
        known = self.non_differentiable_inputs
        if outputs and any(id(tensor) in known for tensor in flatten_tensors(arguments)):
            for output in outputs:
                if output.grad_fn is not None:
                    self.auxiliary_edges.append(get_edge(output))
                elif output.ndim:
                    known[id(output)] = output

    def _propagate_count(self, func: Any, args: Any, result: Tensor) -> None:
        name = getattr(func, "__name__", "")
        divisor_index = 0 if name in ("__rdiv__", "reciprocal") else 1 if "div" in name else None
        for index, argument in enumerate(args if reads_values(func) else ()):
            if (count := self.counts.get(id(argument))) and id(result) not in self.counts:
                exponent = -count.exponent if index == divisor_index else count.exponent
                self.counts[id(result)] = Count(result, exponent, count.element_count)


def _is_label_vector(index: Any, size: int) -> bool:
    return isinstance(index, Tensor) and index.shape == (size,) and index.dtype.itemsize > 1


@cache
def _overrides_torch_function(subclass: Any) -> bool:
    method = getattr(subclass.__torch_function__, "__func__", None)
    return method not in (None, vars(Tensor)["__torch_function__"].__func__)


@cache
def _has_no_derivative(func: Any) -> bool:
    name = f"{getattr(func, '__module__', '')}.{getattr(func, '__name__', '')}"
    return func is Tensor.numpy or ("quantize" in name and not ("fake" in name or "__get" in name))


@cache
def reads_values(func: Any) -> bool:
    """Whether the result depends on more than the shapes and dtypes of the arguments."""
    name = getattr(func, "__name__", "")
    return not (name.startswith("new_") or name.endswith(("_like", "type_as")))


def _is_fully_tracked(func: Any, result: Any) -> bool:
    """Whether the call hides nothing from the autograd graph."""
    if tensors := flatten_tensors(result):
        return all(tensor.requires_grad for tensor in tensors) or not reads_values(func)
    return getattr(func, "__name__", "") in ("__get__", "size", "dim", "numel", "__len__")


@dataclass(eq=False)
class UpcastMode(TracingMode):
    """Runs in at least `dtype`, without autocast and with numerically stable replacements.

    `substitutes` replaces tensors by id, wherever the running code holds them. A tensor in
    `copy_on_use` gets a copy as its substitute when it is first used.
    """

    dtype: torch.dtype
    model_dtype: torch.dtype
    substitutes: dict[int, Tensor]
    copy_on_use: Container[int]
    rng_mode: PrivateRngMode
    replacements = op_rules.STABLE_REPLACEMENTS

    def __post_init__(self) -> None:
        super().__init__()
        self._narrower_dtypes = {torch.float16, torch.bfloat16, torch.float32} - {self.dtype}
        self._upcast_copies: dict[int, tuple[Tensor, Tensor]] = {}
        self.has_untracked_use = False  # Whether the samples reached anything outside the graph.
        self.residuals: list[tuple[Tensor, Tensor]] = []  # Predictions and their targets.

    def call(self, function: Callable[..., Any], *arguments: Any, is_builtin: bool = False) -> Any:
        """A built-in `function` is known to be deterministic, so it needs no `rng_mode`."""
        with CleanupStack():
            if not is_builtin:
                torch_private.push_mode(self.rng_mode)
            torch_private.push_mode(self)
            return function(*arguments)

    def to_float64(self) -> "UpcastMode":
        """The mode for the f that follows this pass."""
        mode = replace(self, dtype=torch.float64)
        mode.hook_handles, mode.aliases = self.hook_handles, self.aliases
        mode.counts, mode.loss_calls = self.counts, self.loss_calls
        return mode

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._upcast(args), {key: self._upcast(v) for key, v in kwargs.items()}
        if func in (F.rms_norm, torch.rms_norm) and [*args[3:], kwargs.get("eps")][0] is None:
            args, kwargs["eps"] = args[:3], torch.finfo(self.model_dtype).eps  # Its default.
        is_residual = func in _RESIDUALS and len(flatten_tensors(args[:2])) == 2
        if is_residual and self.dtype != torch.float64:
            prediction, target = sorted(args[:2], key=lambda t: not t.requires_grad)
            if prediction.shape == target.shape and prediction.requires_grad:
                self.residuals.append((prediction, target))
        with torch_private.DisableAutocast():
            try:
                result = super().dispatch(func, args, kwargs)
            except RuntimeError:
                if self.dtype == self.model_dtype:
                    raise
                # Some kernels, such as fake quantization's, exist only in the model's dtype.
                result = super().dispatch(func, *map_tensors(self._downcast, (args, kwargs)))
        is_tracked = getattr(result, "requires_grad", False)
        if not (self.has_untracked_use or is_tracked or _is_fully_tracked(func, result)):
            inputs, known = flatten_tensors((args, kwargs)), self.non_differentiable_inputs
            self.has_untracked_use = any(t.requires_grad or id(t) in known for t in inputs)
        if isinstance(result, Tensor) and result.dtype in self._narrower_dtypes:
            return (args[0] if func in _CASTS else result).to(result.device, self.dtype)
        return result

    def _downcast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.model_dtype) if tensor.dtype == self.dtype else tensor

    def _upcast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._upcast, value))
        if not isinstance(value, Tensor):
            is_narrower = isinstance(value, torch.dtype) and value in self._narrower_dtypes
            return self.dtype if is_narrower else value
        if id(value) in self.copy_on_use and id(value) not in self.substitutes:
            self.substitutes[id(value)] = value.clone()
        value = self.substitutes.get(id(value), value)
        dtype = self.dtype if value.dtype in self._narrower_dtypes else value.dtype
        if dtype == value.dtype and not value.is_inference():
            return value
        if id(value) not in self._upcast_copies:  # One for all uses, so that writes persist.
            self._upcast_copies[id(value)] = value, value.to(dtype, copy=True)
        return self._upcast_copies[id(value)][1]
