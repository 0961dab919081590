"""Check that a loss is a mean or a sum of per-sample values, and resolve which of the two."""

import math
from dataclasses import replace

import torch

from ineq import torch_private
from ineq.autograd_nodes import Edge, get_edge
from ineq.capture.captured_graph import capture_graph
from ineq.capture.loss_reduction import LossReduction
from ineq.capture.objective import CallableObjective, ComputedLoss, ScalarObjective
from ineq.errors import IneqError, make_non_separable_error
from ineq.graph import Graph, GraphInputs
from ineq.op_rules import describe_nodes

_PROBE_SAMPLE_COUNT = 8
_DEPENDS_ON_BATCH = "a sample's gradient changes with the outputs of the other samples"


def resolve_reduction(
    objective: ScalarObjective, stated: LossReduction | None, is_per_sample: bool
) -> ScalarObjective:
    """For a penalty. `is_per_sample` means that it needs each sample's own parameter gradient."""
    forward_pass = objective.forward_pass
    if isinstance(objective, CallableObjective) and objective.function.is_torch_loss:
        return replace(objective, reduction=objective.function.get_batch_reduction(stated))
    if forward_pass.batch_size == 1:
        return objective
    # A loss that is not separable still has the hand-written 'input' and 'batch' penalties.
    must_be_separable = is_per_sample or (objective.function is not None and not stated)
    is_scalar, observed = objective.value.numel() == 1, None
    if must_be_separable and isinstance(objective, CallableObjective):
        observed = check_function(
            objective, not is_per_sample or objective.loss_graph.is_separable()
        )
    elif must_be_separable and is_scalar and isinstance(objective, ComputedLoss):
        if is_per_sample:
            check_loss_graph(objective, objective.batched_edges)
        else:
            check_loss_graph(objective, objective.find_last_batched_edges(False)[0])
    reduction = (stated or objective.loss_graph.infer_reduction()) if is_scalar else "sum"
    if is_scalar and not stated and observed not in (None, reduction):
        assert isinstance(objective, CallableObjective)
        # The cached outcome may be that of another closure.
        if check_function(objective, use_cache=False) not in (None, reduction):
            raise IneqError(
                f"The graph of f shows a {reduction} over the samples, but on a duplicated batch "
                "its gradient scales otherwise. Pass loss_reduction='mean' or 'sum'."
            )
    return replace(objective, reduction=reduction)


def check_function(objective: CallableObjective, use_cache: bool) -> str | None:
    """`_probe_function`, once for each code object and graph.

    Node types alone show neither `dim=` nor `detach()`. A weight that a schedule raises from 0 may
    have concealed a term, so its order of magnitude is part of the key. A term may also be
    inactive on some batches, so per-sample gradients need the graph's proof to use the cache.
    """
    f, cache = objective.function.f, objective.forward_pass.info.cache
    nodes = Graph([get_edge(objective.value)], {*objective.argument_edges.values()}).order
    factors = [factor.value for term in objective.loss_graph.terms for factor in term.factors]
    numbers = (value for value in factors if not isinstance(value, torch.Tensor))
    magnitudes = (math.frexp(number)[1] // 3 if number else None for number in numbers)
    key = "f", getattr(f, "__code__", type(f)), describe_nodes(nodes), *magnitudes
    if not (use_cache and cache.get(key)):
        cache[key] = _probe_function(objective)
    return cache[key]


@torch.enable_grad()
def _probe_function(objective: CallableObjective) -> str | None:
    """Refuse an f that is not separable. Return "mean", "sum" or "mixed", or None if undecided.

    A normalizer may depend on the labels. With those fixed, a sample's gradient must not depend on
    the outputs of other samples.
    """
    with torch_private.suspend_fx_tracing():
        value, gradient = objective.evaluate(subset := [*range(objective.forward_pass.batch_size)])
        maxima, eps = gradient.abs().amax(1), torch.finfo(gradient.dtype).eps
        if not 0 < maxima.max() < math.inf:
            return None
        if len(subset) > _PROBE_SAMPLE_COUNT:
            subset = sorted(maxima.topk(_PROBE_SAMPLE_COUNT).indices.tolist())
            value, gradient = objective.evaluate(subset)
        maximum, row = gradient.abs().max().item(), int(gradient.abs().amax(1).argmax())
        sample, others = subset[row], [i for i in range(len(subset)) if i != row]
        without_sample = [subset[others[0]] if index == sample else index for index in subset]
        for sources, rows in ([sample] * len(subset), [row]), (without_sample, others):
            changed = objective.evaluate(subset, objective.select_outputs(subset, sources))[1]
            if (changed - gradient)[rows].abs().max() > min(1000 * eps, 0.05) * maximum:
                if maximum <= min(10 * eps, 1e-6) * value.abs().max().item() / len(subset):
                    return None  # The gradient is rounding error.
                raise make_non_separable_error(_DEPENDS_ON_BATCH)
        duplicated = objective.evaluate(subset * 2)[1][: len(subset)]
        for name, factor in ("sum", 1), ("mean", 2):  # A normalizer may include a small constant.
            if (duplicated * factor - gradient).abs().max() <= 0.1 * maximum:
                return name
        return "mixed"


def check_loss_graph(objective: ComputedLoss, edges: list[Edge]) -> None:
    """The gradient at one sample's rows of `edges` must not depend on another sample's rows."""
    forward_pass = objective.forward_pass
    if replace(objective.loss_graph, batched_edges=edges).is_separable():
        return
    with torch.enable_grad(), torch_private.suspend_fx_tracing():
        gradients = objective.compute_partial_gradients(edges, True)
    roots = [get_edge(gradient) for gradient in gradients if gradient.requires_grad]
    inputs = GraphInputs(dict.fromkeys(edges), (), {}, {*edges, *forward_pass.inputs.stop_edges})
    if capture_graph(roots, inputs, forward_pass.batch_size, forward_pass.device).mixes_samples:
        raise make_non_separable_error(_DEPENDS_ON_BATCH)
