"""Internal covariate shift: the change in a layer's gradient when earlier layers are updated."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ineq import autograd_nodes, torch_private
from ineq.api.entry_point import api_entry_point
from ineq.capture.isolation import IsolatedModel
from ineq.capture.loss_function import Function
from ineq.errors import IneqError
from ineq.graph import Graph
from ineq.landscape.loss import (
    BatchLoss,
    compute_gradient,
    compute_norms,
    is_resolved,
    measure_with_float64_fallback,
    open_batch_loss,
    parse_positive_float,
)
from ineq.report import formatting


@dataclass(frozen=True)
class CovariateShift:
    """Each layer's gradient before and after the update, compared. Keys are in execution order.

    `gradient_norm` is the norm before the update. `cosine` is NaN if either gradient is zero.
    """

    distance: dict[str, float]
    cosine: dict[str, float]
    gradient_norm: dict[str, float]

    def __str__(self) -> str:
        rows = [["layer", "gradient norm", "distance", "cosine"]]
        for name, distance in self.distance.items():
            norms = map(formatting.format_number, (self.gradient_norm[name], distance))
            rows.append([formatting.format_layer_name(name), *norms, f"{self.cosine[name]:.4f}"])
        return formatting.format_table(rows)


@api_entry_point
def covariate_shift(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Function,
    lr: float,
    layers: Iterable[str] | None = None,
) -> CovariateShift:
    """Compare each layer's gradient before and after updating all earlier layers by `-lr·∇L`.

    A layer is a module that directly owns trainable parameters, and costs one forward and backward
    pass. `layers` names the modules to report instead, each including its submodules. Earlier
    layers are updated whether or not they are in `layers`.

    >>> model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    >>> _ = [nn.init.ones_(layer.weight) for layer in model]
    >>> covariate_shift(model, torch.ones(1, 1), f=torch.sum, lr=0.25).distance
    {'0': 0.0, '1': 0.25}
    """
    lr = parse_positive_float("lr", lr)
    selected = None if layers is None else [layers] if isinstance(layers, str) else list(layers)
    if selected == []:
        raise IneqError("layers is empty. Pass at least one module name, or omit it.")
    with open_batch_loss(model, x, y, f) as loss:
        return measure_with_float64_fallback(loss, lr, partial(_measure_shift, loss, lr, selected))


def _measure_shift(
    loss: BatchLoss, lr: float, selected: list[str] | None, dtype: torch.dtype
) -> tuple[CovariateShift, bool]:
    """Return the result, and whether its differences are resolved in `dtype`."""
    names, parameters = loss.get_trainable_names(), loss.get_parameters(dtype)
    value, leaves = loss.evaluate_with_leaves(parameters, names)
    first_uses = _find_first_uses(value, dict(zip(names, leaves, strict=True)))
    layers = _group_parameters_by_layer(loss.isolated, first_uses, selected)
    grads = dict(zip(names, compute_gradient(value, leaves), strict=True))
    grad_norms = dict(zip(names, compute_norms(grads.values()), strict=True))
    theta_norms = dict(zip(names, compute_norms(parameters[name] for name in names), strict=True))
    updated = {name: parameters[name].add(grads[name], alpha=-lr) for name in first_uses}
    shift, is_accurate = CovariateShift({}, {}, {}), True
    for layer, parameter_names in layers.items():
        earlier = [name for name in first_uses if first_uses[name] < first_uses[parameter_names[0]]]
        old = new = [grads[name] for name in parameter_names]
        if earlier:
            shifted = parameters | {name: updated[name] for name in earlier}
            new = compute_gradient(*loss.evaluate_with_leaves(shifted, parameter_names))
        old_norm, distance, shift.cosine[layer] = _compare_gradients(old, new)
        shift.gradient_norm[layer], shift.distance[layer] = old_norm, distance
        if earlier:
            step_norm = lr * math.hypot(*(grad_norms[name] for name in earlier))
            theta_norm = math.hypot(*(theta_norms[name] for name in earlier))
            is_accurate &= is_resolved(step_norm, theta_norm, dtype)
            is_accurate &= is_resolved(distance, old_norm, dtype)
            if not is_accurate and dtype != torch.float64:
                break
    return shift, is_accurate


def _compare_gradients(old: list[Tensor], new: list[Tensor]) -> tuple[float, float, float]:
    """Return the norm of `old`, and its L2 distance and cosine similarity to `new`."""
    u, v = (torch.cat([grad.flatten() for grad in grads]).double() for grads in (old, new))
    u_norm, v_norm, distance = compute_norms([u, v, u - v])
    if not (u_norm and v_norm):
        return u_norm, distance, math.nan
    cosine = u.dot(v).item() / u_norm / v_norm if distance else 1.0
    return u_norm, distance, max(-1.0, min(cosine, 1.0))


def _find_first_uses(value: Tensor, leaves: dict[str, Tensor]) -> dict[str, int]:
    """Map each used parameter to the sequence number of its first consumer, in execution order."""
    consumers = Graph([autograd_nodes.get_edge(value)], ()).consumers
    consumers_by_id = {
        id(autograd_nodes.get_leaf_tensor(edge[0])): nodes for edge, nodes in consumers.items()
    }
    sequence_numbers = {
        name: min(autograd_nodes.get_sequence_number(node) for node, _ in consumers_by_id[id(leaf)])
        for name, leaf in leaves.items()
        if consumers_by_id.get(id(leaf))
    }
    if not sequence_numbers:
        raise IneqError(
            "f does not depend on any trainable parameter of model. Remove any detach or no_grad "
            "between the parameters and the loss."
        )
    return dict(sorted(sequence_numbers.items(), key=lambda item: item[1]))


def _group_parameters_by_layer(
    isolated: IsolatedModel, first_uses: dict[str, int], selected: list[str] | None
) -> dict[str, list[str]]:
    """Map each layer name to its parameter names. Both are in execution order."""
    owners = _find_owners(isolated, first_uses)
    layers: dict[str, list[str]] = {}
    for name, owner in owners.items():
        parents = [owner] if selected is None else [s for s in selected if _is_submodule(owner, s)]
        for layer in dict.fromkeys(parents):
            layers.setdefault(layer, []).append(name)
    for layer in selected or ():
        if layer not in layers:
            raise IneqError(
                f"layers contains {layer!r}, which has no trainable parameters that f depends on. "
                f"Choose from {list(dict.fromkeys(owners.values()))} or their parents."
            )
    return layers


def _is_submodule(name: str, parent: Any) -> bool:
    return isinstance(parent, str) and (not parent or f"{name}.".startswith(f"{parent}."))


def _find_owners(isolated: IsolatedModel, first_uses: dict[str, int]) -> dict[str, str]:
    """Map each parameter name to its layer. A tied parameter belongs to the first that uses it."""
    modules = dict(isolated.info.modules)
    parameters = dict(isolated.model.named_parameters())
    owners = {}
    for name, sequence_number in first_uses.items():
        caller, owner = isolated.scopes.get_name(sequence_number), name.rpartition(".")[0]
        if any(
            p is parameters[name]
            for p in torch_private.get_direct_parameters(modules[caller]).values()
        ):
            owner = caller
        elif isinstance(modules[owner], nn.ParameterList | nn.ParameterDict):
            owner = name
        owners[name] = f".{owner}".partition(".parametrizations.")[0][1:]
    return owners
