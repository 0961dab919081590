"""One forward pass: in the user's graph for a penalty, or isolated for a measurement."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ineq import autograd_nodes, op_rules, pytree
from ineq.autograd_nodes import Edge, Node, depends_on, get_edge, get_leaf_tensor, get_shape
from ineq.capture.batch import Batch, call_model
from ineq.capture.captured_graph import CapturedGraph, capture_graph, find_batch_axis
from ineq.capture.function_modes import TracingMode
from ineq.capture.input_tracker import InputTracker
from ineq.capture.isolation import IsolatedModel, ModuleScopes, isolate_model
from ineq.capture.model_info import ModelInfo
from ineq.capture.sharding import check_no_other_sharding
from ineq.cleanup import CleanupStack
from ineq.errors import wrap_user_errors
from ineq.graph import Graph, GraphInputs
from ineq.layout import BatchAxis


@dataclass(frozen=True, eq=False)
class ForwardPass:
    info: ModelInfo
    batch: Batch
    output: Any
    parameters: Mapping[str, Tensor]  # Those that have a gradient in this pass.
    tracker: InputTracker
    # From a pass on a larger batch.
    known_axes: list[BatchAxis | None] | None = field(default=None, kw_only=True)

    @property
    def mode(self) -> Any:
        return self.tracker.mode

    @property
    def batch_size(self) -> int:
        return self.batch.size

    @cached_property
    def device(self) -> torch.device:
        tensors = *self.output_leaves, *self.tracker.tensors, *self.parameters.values()
        return next(t for t in tensors if t.requires_grad).device

    @cached_property
    def inputs(self) -> GraphInputs[Edge]:
        dim, size = self.batch.batch_dim, (self.batch_size,)
        x = {edge: dim if get_shape(edge)[dim:][:1] == size else None for edge in self.tracker.x}
        parameters = {get_edge(p): name for name, p in self.parameters.items()}
        return GraphInputs(x, self.mode.auxiliary_edges, parameters, self.tracker.external)

    @cached_property
    def output_leaves(self) -> list[Tensor]:
        return pytree.flatten_tensors(self.mode.resolve_aliases(self.output))

    @cached_property
    def output_axes(self) -> list[BatchAxis | None]:
        """The batch axis of each leaf, or None if it has one row per sample or no such axis."""
        return self.known_axes or list(map(self._find_output_axis, self.output_leaves))

    def _find_output_axis(self, tensor: Tensor) -> BatchAxis | None:
        size, has_rows = self.batch_size, pytree.has_samples(tensor, self.batch_size)
        keeps_dim_0 = self.info.has_only_builtin_modules and not self.mode.sequence_calls
        is_clear = has_rows and (keeps_dim_0 or size not in tensor.shape[1:])
        if size == 1 or is_clear or not (tensor.requires_grad and tensor.ndim):
            return None
        find = partial(find_batch_axis, get_edge(tensor), self.inputs, size, self.device)
        axis = self.analyze_once(("axis", size, self.batch.batch_dim), [get_edge(tensor)], find)
        return None if has_rows and axis == BatchAxis() else axis

    @property
    def has_plain_output(self) -> bool:
        """Whether it is one differentiable tensor, with the samples in its first dimension."""
        output = self.output
        is_tensor = (
            type(output) is Tensor and output.requires_grad and self.output_leaves[0] is output
        )
        return (
            is_tensor and self.output_axes == [None] and pytree.has_samples(output, self.batch_size)
        )

    @cached_property
    @torch.enable_grad()
    def outputs(self) -> list[Tensor]:
        """`output_leaves`, each with its batch dimension first."""
        pairs = zip(self.output_leaves, self.output_axes, strict=True)
        return [axis.to_rows(tensor, self.batch_size) if axis else tensor for tensor, axis in pairs]

    def build_output(self, tensors: Sequence[Tensor]) -> Any:
        """The inverse of `outputs`, for any number of samples."""
        pairs = zip(tensors, self.output_axes, strict=True)
        return pytree.unflatten_tensors(self.output, (a.from_rows(t) if a else t for t, a in pairs))

    @cached_property
    def is_batched(self) -> list[bool]:
        """Which of `outputs` have a row for each sample. A batch of one may have been squeezed.

        A parameter such as a policy's log σ does not, even if its length equals the batch size.
        """

        def is_parameter(tensor: Tensor) -> bool:
            if not tensor.requires_grad or self.depends_on_samples(tensor):
                return False
            leaves = (get_leaf_tensor(node) for node, _ in Graph([get_edge(tensor)]).consumers)
            return any(leaf is not None and leaf.numel() == tensor.numel() for leaf in leaves)

        return [
            (self.batch_size == 1 or pytree.has_samples(tensor, self.batch_size))
            and (len(self.outputs) == 1 or not is_parameter(tensor))
            for tensor in self.outputs
        ]

    @cached_property
    def batched_outputs(self) -> dict[Edge, int]:
        """The index in `outputs` of each differentiable tensor that has a row for each sample."""
        outputs = enumerate(self.outputs)
        return {get_edge(t): i for i, t in outputs if self.is_batched[i] and t.requires_grad}

    def select_outputs(self, indices: list[int], sources: list[int] | None = None) -> list[Tensor]:
        """Copies of `outputs` for some samples. The differentiable ones may be from `sources`."""
        is_whole = sources is None and pytree.selects_all_samples(indices, self.batch_size)
        is_indexed = [b and self.batch_size > 1 and not is_whole for b in self.is_batched]
        return [
            t[sources if sources and t.requires_grad else indices] if has_rows else t.clone()
            for t, has_rows in zip(self.outputs, is_indexed, strict=True)
        ]

    def depends_on_samples(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad:
            return id(tensor) in self.mode.non_differentiable_inputs
        return depends_on(get_edge(tensor), self.inputs.sources, self.inputs.stop_edges)

    def capture_graph(self, roots: Sequence[Edge]) -> CapturedGraph:
        return capture_graph(roots, self.inputs, self.batch_size, self.device)

    def analyze_once[T](self, key: Any, roots: Sequence[Edge], analyze: Callable[[], T]) -> T:
        """Cache the result of `analyze` by the shapes of `roots` and the operators behind them."""
        nodes = Graph(roots, self.inputs.stop_edges).order
        key = key, *map(get_shape, roots), op_rules.describe_nodes(nodes)
        if key not in (cache := self.info.cache):
            with self.open_backward_scope(self.output_leaves):
                cache[key] = analyze()
        return cache[key]

    def isolate(self, f: Any, is_eval: bool = True) -> AbstractContextManager[IsolatedModel]:
        """For further passes of the model."""
        return isolate_model(self.info.model, f, is_eval=is_eval)

    def call(self, function: Callable[..., Any], *arguments: Any, is_builtin: bool = False) -> Any:
        """Call f in the same mode as the model."""
        return function(*arguments) if is_builtin else self.mode.call(function, *arguments)

    @contextmanager
    def open_backward_scope(
        self, roots: Sequence[Tensor], stop_edges: Collection[Edge] | None = None
    ) -> Iterator[list[Node]]:
        """For ineq's own backward passes from `roots`, in which no gradient hook acts.

        They stop at `stop_edges`, by default the inputs that θ may have helped to compute. Yields
        the nodes behind `roots`.
        """
        mode, tracker, sharding = self.mode, self.tracker, self.info.sharding
        with CleanupStack() as cleanup:
            cleanup.disable_autocast()
            nodes = autograd_nodes.find_ancestor_nodes(roots, tracker.external)
            tracker.check_no_bypass(nodes)
            if has_special_nodes := op_rules.has_special_nodes(frozenset(map(type, nodes))):
                autograd_nodes.check_no_reentrant_checkpoint(nodes)
                check_no_other_sharding(sharding, nodes)
                cleanup.use_one_autograd_thread()
            if sharding:
                sharding.suspend_communication(cleanup)
                sharding.remove_own_handles(mode.hook_handles)
            tensors = *self.parameters.values(), *self.output_leaves, *tracker.tensors, *roots
            node_hooks = autograd_nodes.get_node_hook_dicts(nodes) if mode.may_hook_nodes else []
            mode.has_node_hooks |= any(node_hooks)
            recorded_hooks = [handle.hooks_dict_ref() for handle in mode.hook_handles]
            tensor_hooks = autograd_nodes.get_tensor_hook_dicts(tensors)
            for hooks in filter(None, (*tensor_hooks, *recorded_hooks, *node_hooks)):
                cleanup.callback(hooks.update, saved := dict(hooks))
                hooks.clear()
                if sharding:
                    hooks.update(item for item in saved.items() if sharding.owns_hook(item[1]))
            for tensor in mode.retained_tensors:
                cleanup.callback(setattr, tensor, "grad", tensor.grad)
            cleanup.callback((is_active := [True]).clear)  # For a hook that an interrupt leaves.
            for node, _ in tracker.external if stop_edges is None else stop_edges:
                cleanup.callback(node.register_hook(partial(_zero_gradients, is_active)).remove)
            if has_special_nodes:
                op_rules.install_decompositions(cleanup, nodes, order=2)
            hint = "Call ineq before backward(), and check that the model has a second derivative."
            with wrap_user_errors("Autograd could not differentiate the model", hint, RuntimeError):
                yield nodes


@dataclass(frozen=True, eq=False)
class IsolatedPass(ForwardPass):
    model: IsolatedModel
    dtype: torch.dtype
    scopes: ModuleScopes

    def isolate(self, f: Any, is_eval: bool = True) -> AbstractContextManager[IsolatedModel]:
        return nullcontext(self.model)

    def call(self, function: Callable[..., Any], *arguments: Any, is_builtin: bool = False) -> Any:
        return self.mode.to_float64().call(function, *arguments, is_builtin=is_builtin)

    def rerun_samples(self, indices: list[int], dtype: torch.dtype | None = None) -> "IsolatedPass":
        """A single index is duplicated, because `squeeze()` would remove a batch of one."""
        batch = self.batch.select(indices * 2 if len(indices) == 1 else indices)
        rerun = run_isolated_forward(self.model, batch, dtype or self.dtype)
        return replace(rerun, known_axes=self.output_axes)


def run_isolated_forward(
    model: IsolatedModel,
    batch: Batch,
    dtype: torch.dtype,
    parameters: dict[str, Tensor] | None = None,
    max_elements: int | None = None,
) -> IsolatedPass:
    parameters = model.get_parameter_copies(dtype) if parameters is None else parameters
    mode = model.reset_state(dtype, parameters, max_elements)
    call = partial(model.call, mode, model.info.requires_tracing_mode(batch))
    output, tracker = _run_forward(model.info, call, batch, mode, dtype)
    return IsolatedPass(model.info, batch, output, parameters, tracker, model, dtype, model.scopes)


def run_training_forward(info: ModelInfo, batch: Batch, needs_x: bool) -> ForwardPass:
    """In the model's current mode. Unless `needs_x`, x is tracked only to detect mixing."""
    mode = TracingMode()
    if not (needs_x or info.sharding):  # The graph's leaves are not FSDP's shards.
        ids = set(map(id, info.trainable.values()))
        mode.can_detach = lambda tensor: ids.isdisjoint(
            id(get_leaf_tensor(node)) for node in autograd_nodes.find_ancestor_nodes([tensor])
        )
    call = partial(mode.call, call_model) if info.requires_tracing_mode(batch) else call_model
    with wrap_user_errors("The model failed on x", "Check that model(x) runs."):
        output, tracker = _run_forward(info, partial(call, info.model), batch, mode, None)
    return ForwardPass(info, batch, output, info.trainable, tracker)


def _run_forward(
    info: ModelInfo, call: Any, batch: Batch, mode: TracingMode, dtype: torch.dtype | None
) -> tuple[Any, InputTracker]:
    tracker = InputTracker(mode, batch.input_modules)
    with CleanupStack() as cleanup:
        tracker.patch_modules(cleanup)
        output = call(*tracker.track_arguments(batch, dtype))
    tracker.finish(info, output)
    tracker.check_batch_dim(batch)
    return output, tracker


def _zero_gradients(is_active: list[bool], gradients: Any, _: Any) -> tuple[Tensor | None, ...]:
    return tuple(torch.zeros_like(g) if is_active and g is not None else g for g in gradients)
