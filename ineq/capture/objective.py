"""What is differentiated: the output's components, a function of the output, or a computed loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ineq import autograd_nodes, pytree
from ineq.autograd_nodes import Edge, compute_vjp, get_dtype, get_edge, get_numel, get_shape
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.loss_function import LossFunction
from ineq.capture.loss_reduction import LossGraph, LossReduction
from ineq.errors import IneqError, make_disconnected_error
from ineq.graph import Graph

MAX_COMPONENTS = 16_384


class VjpInputs(NamedTuple):
    """The outputs and `grad_outputs` of one backward pass."""

    outputs: list[Edge]
    cotangents: list[Tensor]


@dataclass(frozen=True, eq=False)
class Objective(ABC):
    forward_pass: ForwardPass
    # The parameters that f reads directly.
    parameter_names: frozenset[str] = field(default=frozenset(), kw_only=True)

    @property
    def roots(self) -> list[Tensor]:
        """The tensors at which the graph ends."""
        return self.outputs

    @property
    @abstractmethod
    def output_indices(self) -> list[int]:
        """The indices of `batched_edges` in the model's outputs, or none if some are elsewhere."""

    @abstractmethod
    def iter_vjp_inputs(self) -> Iterator[VjpInputs]:
        """Squared gradients are summed over these."""

    @property
    def outputs(self) -> list[Tensor]:
        return [self.forward_pass.outputs[index] for index in self.output_indices]

    @cached_property
    def batched_edges(self) -> list[Edge]:
        """The last tensors before f that have a separate row for each sample."""
        return list(map(get_edge, self.outputs))

    @property
    def component_count(self) -> int:
        return sum(map(get_numel, self.batched_edges)) // self.forward_pass.batch_size

    def make_probe_vjp_inputs(self) -> VjpInputs:
        """Inputs whose gradient is 0 only where those of all `iter_vjp_inputs` are."""
        return next(self.iter_vjp_inputs())

    def get_batched_cotangents(self, vjp_inputs: VjpInputs) -> list[Tensor]:
        """The gradients that `vjp_inputs` produce at `batched_edges`."""
        return vjp_inputs.cotangents

    def iter_components(self, indices: Iterable[int] | None = None) -> Iterator[VjpInputs]:
        count, dtype = self.component_count, get_dtype(self.batched_edges[0])
        if count > MAX_COMPONENTS:
            raise IneqError(
                f"The output has {count:,} components. With no f each needs its own backward pass, "
                f"and the limit is {MAX_COMPONENTS:,}. Pass f, or projections= for a penalty."
            )
        for index in range(count) if indices is None else indices:
            flat = self.roots[0].new_zeros(self.forward_pass.batch_size, count, dtype=dtype)
            flat[:, index] = 1
            yield self.split_cotangent(flat)

    def split_cotangent(self, flat: Tensor) -> VjpInputs:
        """Split shape `[batch_size, components]` among `batched_edges`."""
        edges = self.batched_edges
        pieces = flat.split_with_sizes([get_numel(edge) // len(flat) for edge in edges], 1)
        pairs = zip(pieces, edges, strict=True)
        return VjpInputs(edges, [t.reshape(get_shape(e)).to(get_dtype(e)) for t, e in pairs])


class OutputComponents(Objective):
    """With no f: each component of the output in turn."""

    @cached_property
    def output_indices(self) -> list[int]:
        _check_batched(self.forward_pass, indices := _get_differentiable_indices(self.forward_pass))
        return indices

    def iter_vjp_inputs(self) -> Iterator[VjpInputs]:
        return self.iter_components()

    def make_probe_vjp_inputs(self) -> VjpInputs:
        edges, device = self.batched_edges, self.forward_pass.device
        return VjpInputs(edges, autograd_nodes.make_random_cotangents(edges, device))


@dataclass(frozen=True, eq=False)
class ScalarObjective(Objective):
    value: Tensor  # One number for each sample, or one for the batch.
    function: LossFunction | None  # None for a recorded loss.
    y: Any
    reduction: LossReduction = "sum"  # How `value.sum()` relates to the per-sample values.
    # If known: each sample's own gradient at `batched_edges`, as `[batch_size, components]`.
    cotangents: Tensor | None = None

    @property
    def roots(self) -> list[Tensor]:
        return [self.value]

    @property
    @abstractmethod
    def loss_graph(self) -> LossGraph: ...

    @abstractmethod
    def compute_output_gradients(self, create_graph: bool) -> list[Tensor]:
        """The gradient of the sum of per-sample values, at each of `batched_edges`."""

    def iter_vjp_inputs(self) -> Iterator[VjpInputs]:
        known = self.cotangents
        yield self._make_vjp_inputs() if known is None else self.split_cotangent(known)

    def get_batched_cotangents(self, vjp_inputs: VjpInputs) -> list[Tensor]:
        if self.cotangents is None:
            return self.compute_output_gradients(torch.is_grad_enabled())
        return vjp_inputs.cotangents

    def _make_vjp_inputs(self) -> VjpInputs:
        scale = self.forward_pass.batch_size if self.reduction == "mean" else 1
        return VjpInputs([get_edge(self.value)], [torch.full_like(self.value, scale)])


@dataclass(frozen=True, eq=False, kw_only=True)
class CallableObjective(ScalarObjective):
    """`function` of per-sample outputs, which can be evaluated again without the model."""

    function: LossFunction
    argument_edges: dict[int, Edge]  # By output index: the copies that `function` read.

    @property
    def output_indices(self) -> list[int]:
        return list(self.argument_edges)

    @cached_property
    def loss_graph(self) -> LossGraph:
        return LossGraph(self.value, self.forward_pass, [*self.argument_edges.values()])

    def compute_output_gradients(self, create_graph: bool) -> list[Tensor]:
        return compute_vjp(*self._make_vjp_inputs(), [*self.argument_edges.values()], create_graph)

    def select_outputs(self, indices: list[int], sources: list[int] | None = None) -> list[Tensor]:
        """As in `ForwardPass`, but in float64 if `function` first received that."""
        is_float64 = all(get_dtype(edge) == torch.float64 for edge in self.argument_edges.values())
        tensors = self.forward_pass.select_outputs(indices, sources)
        return [t.double() if is_float64 and t.requires_grad else t for t in tensors]

    def evaluate(
        self, indices: list[int], outputs: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """f on the samples `indices`, and its gradient as `[samples, components]`."""
        forward_pass, outputs = self.forward_pass, outputs or self.select_outputs(indices)
        edges = [get_edge(outputs[index]) for index in self.argument_edges]
        y = pytree.select_samples(self.y, indices, forward_pass.batch_size)
        output = forward_pass.build_output(outputs)
        value = self.function.evaluate(forward_pass, output, y, len(indices))
        with forward_pass.open_backward_scope([value]):
            gradients = autograd_nodes.compute_gradients(value, edges)
            return value, concatenate_rows(gradients, len(indices))


class ComputedLoss(ScalarObjective):
    """A loss that is known only by its graph: the model's own, or a recorded one."""

    @cached_property
    def output_indices(self) -> list[int]:
        indices, edges = self.forward_pass.batched_outputs, self.batched_edges
        return [indices[edge] for edge in edges] if indices.keys() >= {*edges} else []

    @cached_property
    def batched_edges(self) -> list[Edge]:
        if self.value.numel() == self.forward_pass.batch_size:
            return [get_edge(self.value)]
        edges, parameter_names = self.find_last_batched_edges(must_be_separate=True)
        if not edges:
            raise make_disconnected_error()
        if parameter_names:
            raise IneqError(
                f"The loss reads {min(parameter_names)!r} after it has combined the samples, so "
                "either the model mixes samples or the loss has a term for the whole batch. Pass a "
                "value for each sample, or the loss without that term."
            )
        return edges

    @cached_property
    def loss_graph(self) -> LossGraph:
        return LossGraph(self.value, self.forward_pass, list(self.forward_pass.batched_outputs))

    def compute_output_gradients(self, create_graph: bool) -> list[Tensor]:
        return self.compute_partial_gradients(self.batched_edges, create_graph)

    def compute_partial_gradients(self, edges: list[Edge], create_graph: bool) -> list[Tensor]:
        """At each of `edges` with the others held fixed, though one may be made from another."""
        with self.forward_pass.open_backward_scope(self.roots, edges if len(edges) > 1 else ()):
            return compute_vjp(*self._make_vjp_inputs(), edges, create_graph)

    def find_last_batched_edges(self, must_be_separate: bool) -> tuple[list[Edge], set[str]]:
        """The last tensors with a row for each sample, and the parameters read after them."""
        forward_pass, root = self.forward_pass, get_edge(self.value)
        inputs, is_last = forward_pass.inputs, dict.fromkeys(forward_pass.batched_outputs, True)
        stop_edges, starts = inputs.stop_edges, inputs.stop_edges | inputs.sources
        tail = Graph([root], {*is_last, *starts}).consumers
        if not starts.isdisjoint(tail.keys() - is_last):  # It reads more than the output.
            batched = Graph([root], stop_edges).find_descendants(inputs.sources)

            def should_stop(edge: Edge) -> bool:
                if edge not in is_last:
                    has_rows = edge in batched and get_shape(edge)[:1] == (forward_pass.batch_size,)
                    is_last[edge] = has_rows
                    if has_rows and must_be_separate and edge not in starts:
                        is_last[edge] = not forward_pass.capture_graph([edge]).mixes_samples
                return is_last[edge] or edge in stop_edges

            tail = Graph([root], should_stop).consumers
        names = {name for edge, name in inputs.parameters.items() if edge in tail}
        return [edge for edge in tail if is_last.get(edge)], names


def wrap_loss(forward_pass: ForwardPass, loss: Tensor | None) -> Objective:
    if loss is None:
        return OutputComponents(forward_pass)
    if not loss.requires_grad:
        raise make_disconnected_error()
    return ComputedLoss(forward_pass, loss, None, None)


def evaluate_objective(
    forward_pass: ForwardPass,
    function: LossFunction | None,
    y: Any,
    dtype: torch.dtype | None = None,
) -> Objective:
    """Call `function` on the output, converted to `dtype`."""
    if function is None:
        return OutputComponents(forward_pass)
    if function.reads_only_arguments and forward_pass.has_plain_output:
        output = forward_pass.output.to(dtype) if dtype else forward_pass.output
        value = function.evaluate(forward_pass, output, y, forward_pass.batch_size)
        edges = {0: get_edge(output)}
        return CallableObjective(forward_pass, value, y=y, function=function, argument_edges=edges)
    outputs, is_batched, inputs = forward_pass.outputs, forward_pass.is_batched, forward_pass.inputs
    copy = not (function.is_torch_loss and len(outputs) == 1)  # f may write to its argument.
    tensors = [t.to(dtype or t.dtype, copy=copy) if t.requires_grad else t for t in outputs]
    copies = {
        get_edge(tensors[index]): index
        for index in _get_differentiable_indices(forward_pass)
        if is_batched[index] or forward_pass.depends_on_samples(outputs[index])
    }
    output = forward_pass.build_output(tensors)
    value = function.evaluate(forward_pass, output, y, forward_pass.batch_size)
    roots = [get_edge(value)] if value.requires_grad else []
    reached = Graph(roots, {*inputs.stop_edges, *inputs.sources, *copies}).consumers
    if not inputs.sources.isdisjoint(reached.keys() - copies):
        raise IneqError(
            "f reads x or a hidden activation directly, so it is not a function of the output. "
            "Make the model return all that f needs, as a tuple or a dict."
        )
    if not (read := {index: edge for edge, index in copies.items() if edge in reached}):
        raise make_disconnected_error()
    _check_batched(forward_pass, [index for index in read if outputs[index].numel() > 1])
    if not all(is_batched[index] for index in read):
        return ComputedLoss(forward_pass, value, function, y)
    names = frozenset(name for edge, name in inputs.parameters.items() if edge in reached)
    return CallableObjective(
        forward_pass, value, y=y, function=function, argument_edges=read, parameter_names=names
    )


def concatenate_rows(tensors: Iterable[Tensor], batch_size: int) -> Tensor:
    rows = [tensor.reshape(batch_size, -1) for tensor in tensors]
    return torch.cat(rows, 1) if rows[1:] else rows[0]


def _get_differentiable_indices(forward_pass: ForwardPass) -> list[int]:
    if indices := [index for index, t in enumerate(forward_pass.outputs) if t.requires_grad]:
        return indices
    if forward_pass.outputs:
        raise make_disconnected_error()
    raise IneqError(
        f"The model returned a {type(forward_pass.output).__name__}, which contains no tensor. "
        "Return a tensor, or a tuple, dict, dataclass or distribution of tensors."
    )


def _check_batched(forward_pass: ForwardPass, indices: list[int]) -> None:
    for index in (index for index in indices if not forward_pass.is_batched[index]):
        raise IneqError(
            f"A tensor of the output for {forward_pass.batch_size} samples has shape "
            f"{list(forward_pass.outputs[index].shape)}, with no batch dimension, so it mixes "
            "samples or belongs to none. Pass an f that reads only per-sample outputs, or the "
            "model's loss: f=lambda out: out.loss."
        )
