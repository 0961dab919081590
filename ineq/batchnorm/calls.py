"""Capture the input and the output gradient of every batch normalisation in a forward pass."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ineq import autograd_nodes, torch_private
from ineq.autograd_nodes import (
    Edge,
    Node,
    compute_vjp_by_edge,
    find_ancestor_nodes,
    get_edge,
    get_saved,
)
from ineq.capture.isolation import IsolatedModel
from ineq.errors import IneqError, wrap_user_errors
from ineq.landscape.loss import BACKWARD_FAILURE, BatchLoss
from ineq.op_rules import get_rule
from ineq.op_rules.normalization import get_batch_norm_eps
from ineq.op_rules.table import BATCH_NORM


class BatchNormCall(NamedTuple):
    y: Tensor  # The layer's input, of shape `[batch_size, num_features, ...]`.
    gamma: Tensor | None
    eps: float
    g: Tensor  # The gradient at the output.
    d: Tensor | None  # The gradient at the input. None for torch's kernel, which can be rerun.


class _ForwardRecord(NamedTuple):
    sequence_number: int  # Of the autograd node, which gives the execution order.
    name: str
    y: Tensor
    gamma: Tensor | None
    eps: float
    output_edge: Edge
    input_edge: Edge | None


def capture_calls(loss: BatchLoss) -> tuple[dict[str, BatchNormCall], dict[str, str]]:
    """Return the calls in execution order, and the reason for each skipped layer, both by name."""
    isolated = loss.isolated
    layers = dict(isolated.info.find_modules(torch_private.BatchNorm))
    skipped = dict.fromkeys(layers, "no gradient of f reaches it")
    custom_calls: list[tuple[_ForwardRecord, Tensor]] = []
    dtype = isolated.dtype
    for name, layer in layers.items():
        isolated.states[layer]["training"] = True
        if not type(layer).forward.__module__.startswith(("torch.", "ineq.")):
            # The bound is checked on the subclass's own backward pass, which needs float64.
            dtype = torch.float64
            isolated.states[layer]["forward"] = _wrap_forward(name, layer, custom_calls)
    value = loss.evaluate(
        isolated.get_parameter_copies(dtype), dtype, x_requires_grad=True, sum_samples=True
    )
    root = get_edge(value)
    with wrap_user_errors(*BACKWARD_FAILURE):
        nodes = [node for node in find_ancestor_nodes([value]) if get_rule(node) is BATCH_NORM]
        records = _record_builtin_calls(nodes, isolated, skipped)
        builtin_names = {record.name for record in records}
        for record, z in custom_calls:
            if record.name not in builtin_names and _is_batch_norm(record, z, layers[record.name]):
                records.append(record)
            else:
                skipped[record.name] = "its output is not that of batch normalisation"
        edges = [edge for r in records for edge in (r.output_edge, r.input_edge) if edge]
        gradients = compute_vjp_by_edge([root], [torch.ones_like(value)], edges)
    calls: dict[str, BatchNormCall] = {}
    call_counts: Counter[str] = Counter()
    records.sort(key=lambda record: record.sequence_number)
    for _, name, y, gamma, eps, output_edge, input_edge in records:
        if output_edge in gradients:
            call_counts[name] += 1
            label = name if call_counts[name] == 1 else f"{name}#{call_counts[name]}"
            d = None if input_edge is None else gradients[input_edge]
            calls[label] = BatchNormCall(y, gamma, eps, gradients[output_edge], d)
    skipped = {name: reason for name, reason in skipped.items() if name not in call_counts}
    if not calls:
        reasons = "".join(f" Layer {name!r}: {reason}." for name, reason in skipped.items())
        raise IneqError(
            f"model ({type(isolated.model).__name__}) has no BatchNorm layer between x and f."
            f"{reasons} Pass a model that has one, or use ineq.check."
        )
    return calls, skipped


def _record_builtin_calls(
    nodes: list[Node], isolated: IsolatedModel, skipped: dict[str, str]
) -> list[_ForwardRecord]:
    """Read the calls from their autograd nodes, which in-place activations do not affect."""
    modules = dict(isolated.info.modules)
    records = []
    for node in nodes:
        sequence_number = autograd_nodes.get_sequence_number(node)
        name = isolated.scopes.get_name(sequence_number)
        if isinstance(modules[name], torch_private.InstanceNorm):  # It uses the same kernel.
            continue
        if not get_saved(node, "training"):
            skipped[name] = "it uses running statistics"
            continue
        y, gamma, eps = (
            get_saved(node, "input"),
            get_saved(node, "weight"),
            get_batch_norm_eps(node),
        )
        records.append(_ForwardRecord(sequence_number, name, y, gamma, eps, (node, 0), None))
    return records


def _wrap_forward(
    name: str, layer: Any, calls: list[tuple[_ForwardRecord, Tensor]]
) -> Callable[..., Any]:
    """Append each call of a subclass, and its output, to `calls`. It may not use torch's kernel."""
    forward = layer.forward

    def record_forward(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The gradient of the copy excludes any skip connection that also uses `input`.
        y, input_copy = input.detach().clone(), input.clone()
        input_edge = (input_copy.grad_fn, 0)
        z = forward(input_copy, *args, **kwargs)
        if input_copy.requires_grad and isinstance(z, Tensor) and z.grad_fn is not None:
            fields = name, y, layer.weight, layer.eps, get_edge(z), input_edge
            calls.append(
                (
                    _ForwardRecord(autograd_nodes.get_sequence_number(z.grad_fn), *fields),
                    z.detach().clone(),
                )
            )
            return z.clone()  # An in-place operation on a view would bypass the recorded edge.
        return z

    return record_forward


def _is_batch_norm(record: _ForwardRecord, z: Tensor, layer: nn.Module) -> bool:
    y, gamma, eps = record.y, record.gamma, record.eps
    if z.shape != y.shape or z.shape[1:2] != (layer.num_features,):
        return False
    beta: Any = layer.bias
    expected = torch.native_batch_norm(y, gamma, beta, None, None, True, 0, eps)[0]
    return torch.allclose(z, expected, rtol=1e-9, atol=1e-9)
