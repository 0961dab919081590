"""Find paths from x through the model that a `record` block takes outside the recorded call."""

import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ineq.autograd_nodes import Edge, get_edge, get_inputs, get_numel, get_saved_tensors
from ineq.capture.function_modes import TracingMode, reads_values
from ineq.errors import IneqError
from ineq.graph import Graph, GraphInputs
from ineq.pytree import flatten_tensors, map_tensors
from ineq.torch_private import get_storage_key


class _Call(NamedTuple):
    """A weak reference identifies a tensor that has no graph, also after it is freed."""

    inputs: list[weakref.ref[Tensor]]
    outputs: list[weakref.ref[Tensor]]
    output_edges: list[Edge]
    reads_parameter: bool


class RecordingMode(TracingMode):
    """Also logs the calls outside the model's that read tensors with no graph."""

    def __init__(
        self, parameters: Collection[Tensor], is_second_order: bool, is_sharded: bool
    ) -> None:
        super().__init__(is_second_order)
        self.is_in_model, self._calls = False, list[_Call]()
        self.has_replaced_ops = False
        self._parameter_ids = set(map(id, parameters))
        self._is_sharded = is_sharded  # FSDP replaces `parameters` with gathered ones.
        self._copies_inference_tensors = torch.is_inference_mode_enabled()

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals = args, kwargs
        if self._copies_inference_tensors:  # Autograd cannot save them.
            args, kwargs = map_tensors(lambda t: t.clone() if t.is_inference() else t, originals)
        if func in self.replacements:
            self.has_replaced_ops = True
        result = super().dispatch(func, args, kwargs)
        if not self.is_in_model and torch.is_grad_enabled() and reads_values(func):
            self._log_call(func, flatten_tensors(originals), flatten_tensors(result))
        return result

    def _log_call(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        constants = [weakref.ref(t) for t in inputs if not t.requires_grad]
        outputs = [t for t in outputs if t.is_floating_point()]
        if constants and outputs and func not in (Tensor.detach, torch.detach):
            references = [weakref.ref(t) for t in outputs if not t.requires_grad]
            edges = [get_edge(t) for t in outputs if t.grad_fn is not None]
            reads_parameter = not self._parameter_ids.isdisjoint(map(id, inputs))
            reads_parameter |= self._is_sharded and torch.nn.Parameter in map(type, inputs)
            self._calls.append(_Call(constants, references, edges, reads_parameter))

    def check_no_untracked_path(
        self,
        x: Collection[Tensor],
        loss: Tensor,
        outputs: Collection[Edge],
        inputs: GraphInputs[Edge],
    ) -> None:
        """The loss may read `x` as a constant target, but not pass it through any weights."""
        # By reference id: whether a path from x to that tensor has read a parameter.
        references = [weakref.ref(tensor) for tensor in x]
        through_weights, entries = dict.fromkeys(map(id, references), False), dict[Edge, bool]()
        for call in self._calls:
            if flags := [through_weights[id(r)] for r in call.inputs if id(r) in through_weights]:
                flag = call.reads_parameter or any(flags)
                through_weights |= dict.fromkeys(map(id, call.outputs), flag)
                entries |= dict.fromkeys(call.output_edges, flag)
        graph = Graph([get_edge(loss)], {*outputs, *inputs.stop_edges, *inputs.x})
        weights, keys = graph.find_descendants(inputs.parameters), {*map(get_storage_key, x)}
        for edge in (edge for edge in weights if keys and edge not in entries):
            # After the block there is no log, but an operator may have saved x itself.
            with suppress(RuntimeError):  # The graph was freed, which is reported later.
                if not keys.isdisjoint(map(get_storage_key, get_saved_tensors(edge[0]))):
                    entries[edge] = False
        untracked = graph.find_descendants(entries)
        weights -= graph.find_descendants([*outputs, *inputs.x, *entries])
        operands = (e for edge in untracked if get_numel(edge) > 1 for _, e in get_inputs(edge[0]))
        if any(map(entries.get, untracked)) or not weights.isdisjoint(operands):
            raise IneqError(
                "The loss passes x through the model's weights outside the recorded call, where x "
                "has no gradient. Call x.requires_grad_() before the block to count every use of "
                "x, or use x.detach() there to count none."
            )
