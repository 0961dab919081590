"""Make x require a gradient, whether it is an input of the model or the output of a layer."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ineq import pytree, torch_private
from ineq.autograd_nodes import Edge, Node, get_edge, get_sequence_number, get_shape
from ineq.capture.batch import Batch
from ineq.capture.function_modes import TracingMode
from ineq.capture.model_info import ModelInfo, describe_module
from ineq.cleanup import CleanupStack, with_deepcopy_target
from ineq.errors import IneqError
from ineq.graph import Graph


class Source(NamedTuple):
    """One tensor of x."""

    edge: Edge
    layer: str | None  # None for an input of the model.
    value: Tensor  # Without the model's in-place changes, unless `record` tracks an input.
    padding: tuple[Tensor, int] | None = None  # The indices and `padding_idx` of an embedding.


class InputTracker:
    """For one call of a model. `input_modules` are those in `at=`."""

    def __init__(self, mode: TracingMode, input_modules: Mapping[str, nn.Module]) -> None:
        self.mode, self.input_modules, self.threads = mode, input_modules, {get_ident()}
        self.x: dict[Edge, str | None] = {}  # With the name of the layer, if it is an output.
        self.tensors: list[Tensor] = []
        self.sources: list[Source] = []
        self.has_aliases = False  # Whether a layer kept a reference to its original output.
        # Inputs whose own history is not part of the pass, with the tensor that has that history.
        self.external: dict[Edge, Tensor] = {}
        self._originals: list[tuple[str, Edge, Edge, Any]] = []  # Name, copy, original, weakref.

    def patch_modules(self, cleanup: CleanupStack) -> None:
        cleanup.callback(self.threads.clear)  # Another thread's patch may wrap and outlast these.
        for name, module in self.input_modules.items():  # This precedes all forward hooks.
            cleanup.patch([(module, "forward", self._wrap_forward(name, module.forward))])

    def track_arguments(self, batch: Batch, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
        """Copies of the batch's arguments and unbatched keywords, which the model may overwrite."""
        copies = []
        for index, tensor in enumerate(pytree.flatten_tensors(batch.arguments)):
            tensor = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
            is_x = index in batch.x_leaf_indices
            copies.append(copy := self.track_x(tensor) if is_x else self.track_other(tensor))
            if copy.requires_grad and not is_x:
                self.mode.auxiliary_edges.append(get_edge(copy))
            elif copy.ndim and not copy.requires_grad:
                self.mode.non_differentiable_inputs[id(copy)] = copy
        kwargs = batch.unbatched_kwargs
        kwargs = kwargs and pytree.map_tensors(self.track_other, kwargs)
        return pytree.unflatten_tensors(batch.arguments, copies), kwargs

    def track_x(self, original: Tensor, copy: bool = True) -> Tensor:
        """Without a copy, whatever else reads `original` adds to its gradient."""
        tensor = _copy_with_grad(original) if copy or not original.requires_grad else original
        self.x[edge := get_edge(tensor)] = None
        self.tensors.append(tensor)
        self.sources.append(Source(edge, None, original))
        if original.grad_fn is not None:
            self.external[edge] = original
        return tensor

    def track_other(self, original: Tensor) -> Tensor:
        if (copy := original.clone()).requires_grad:
            self.external[get_edge(copy)] = original
        return copy

    def _wrap_forward(self, name: str, forward: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if get_ident() not in self.threads:
                return forward(*args, **kwargs)
            with torch_private.DisableTorchFunction():
                inputs = pytree.flatten_tensors((args, kwargs))
                versions = {id(tensor): torch_private.get_version(tensor) for tensor in inputs}
            output = forward(*args, **kwargs)
            torch_private.disable_enclosing_checkpoints()  # Their recomputation has no wrapper.
            with torch_private.DisableTorchFunction():
                output = self._track_output(name, output, inputs, versions)  # Frees the original.
            self.has_aliases |= bool(self.mode.aliases)
            return output

        return wraps(forward)(with_deepcopy_target(run, forward))

    def _track_output(self, name: str, output: Any, inputs: Any, versions: dict[int, int]) -> Any:
        make_error = partial(self._make_error, name)
        if name in self.x.values():
            raise make_error("ran twice, so its output is ambiguous. Name a layer that runs once")
        if not (tensors := select_layer_outputs(output)):
            raise make_error("returned no floating-point tensor. Name a later layer")
        roots = [get_edge(t) for t in tensors if t.requires_grad and self.x]
        ancestors = Graph(roots, self.x).consumers
        for other in (other for edge, other in self.x.items() if edge in ancestors):
            source = "an input that wrt= names" if other is None else repr(other)
            raise make_error(f"depends on {source}, which is part of x too. Keep one of the two")
        with torch.enable_grad():  # A frozen stem may run under no_grad.
            copies = {id(tensor): _copy_with_grad(tensor) for tensor in tensors}
        self.x |= dict.fromkeys(map(get_edge, copies.values()), name)
        self.tensors += copies.values()
        module = self.input_modules[name]
        padding_idx = module.padding_idx if isinstance(module, nn.Embedding) and inputs else None
        padding = None if padding_idx is None else (inputs[0], padding_idx)
        for t in tensors:
            self.sources.append(Source(edge := get_edge(copies[id(t)]), name, t.detach(), padding))
            if self._add_alias(t, copies[id(t)], versions) and t.requires_grad:
                self._originals.append((name, edge, get_edge(t), weakref.ref(t)))
        return pytree.map_tensors(lambda t: copies.get(id(t), t), output)

    def _add_alias(self, original: Tensor, copy: Tensor, input_versions: dict[int, int]) -> bool:
        """The layer, or a hook inside it, may have kept `original`. Return whether it is new."""
        is_input = input_versions.get(id(original)) == torch_private.get_version(original)
        if is_new := not is_input and type(original) is Tensor:
            self.mode.add_alias(original, copy)
        return is_new

    def check_no_bypass(self, nodes: Sequence[Node]) -> None:
        """Refuse a use of a layer's original output that the mode did not see."""
        for name, (copy, _), original, reference in self._originals:
            users = (node for node in nodes if original in node.next_functions)
            later = (get_sequence_number(node) > get_sequence_number(copy) for node in users)
            if reference() is not None and any(later):
                raise self._make_error(
                    name,
                    "has an output that is also read through a reference kept inside the layer. "
                    "Read its return value, or compute the loss inside the ineq.record block",
                )

    def finish(self, info: ModelInfo, outputs: Any) -> None:
        """Of a layer that returns several tensors, as an LSTM does, x is those that are used."""
        if not self.input_modules:
            return
        for name in self.input_modules.keys() - self.x.values():
            ids = {*map(id, self.input_modules[name].parameters(recurse=False))}
            owners = (n for n, m in info.modules if ids & {*map(id, m.parameters(recurse=False))})
            tied = [owner for owner in owners if owner != name]
            hint = f". {tied} share its weights" if tied else ""
            raise self._make_error(name, f"did not run. Name a layer that the model calls{hint}")
        if sum(name is not None for name in self.x.values()) > len(self.input_modules):
            roots = [get_edge(t) for t in pytree.flatten_tensors(outputs) if t.requires_grad]
            read = Graph(roots, {*self.x, *self.external}).consumers
            used = {name for edge, name in self.x.items() if edge in read} - {None}
            self.x = {e: name for e, name in self.x.items() if e in read or name not in used}

    def check_batch_dim(self, batch: Batch, may_be_ragged: bool = False) -> None:
        for edge in (edge for edge, name in self.x.items() if name is not None):
            size = (*get_shape(edge), 1)[batch.batch_dim]
            if size < batch.size or (size % batch.size and not may_be_ragged):
                raise self.make_batch_dim_error(edge, batch.size)

    def make_batch_dim_error(self, edge: Edge, batch_size: int) -> IneqError:
        return self._make_error(
            self.x[edge] or "",
            f"returned shape {list(get_shape(edge))} for {batch_size} samples, which has no "
            "leading batch dimension. Name a layer whose output has one",
        )

    def _make_error(self, name: str, message: str) -> IneqError:
        layer = describe_module(name, self.input_modules[name])
        return IneqError(f"{layer}, named in at=, {message}.")


def select_layer_outputs(output: Any) -> list[Tensor]:
    """The distinct tensors in a layer's output that can be x."""
    tensors = pytree.flatten_tensors(output)
    return list({id(t): t for t in tensors if t.is_floating_point() and t.ndim}.values())


def _copy_with_grad(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        tensor = (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_()
    return tensor.clone()
