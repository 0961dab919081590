"""Sum gradient terms over many backward passes while holding the graph of only a few."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ineq import autograd_nodes
from ineq.autograd_nodes import Edge, compute_vjp_by_edge, get_edge, get_leaf_tensor
from ineq.capture.objective import Objective

type ComputeTerms = Callable[[range], dict[Any, Tensor]]


def sum_with_recomputation(
    objective: Objective, compute_terms: ComputeTerms, blocks: Sequence[range]
) -> dict[Any, Tensor]:
    """Add `compute_terms(block)` over `blocks`. The backward pass builds each graph again."""
    with torch.no_grad():
        totals = compute_terms(blocks[0])
        for block in blocks[1:]:
            totals = {key: totals[key] + term for key, term in compute_terms(block).items()}
    external = objective.forward_pass.tracker.external
    nodes = autograd_nodes.find_ancestor_nodes(objective.roots, external)
    inputs = {(n, 0): leaf for n in nodes if (leaf := get_leaf_tensor(n)) is not None} | external

    def compute_gradients(cotangents: Sequence[Tensor], create_graph: bool) -> list[Tensor | None]:
        sums: dict[Edge, Tensor] = {}
        with torch.enable_grad(), objective.forward_pass.open_backward_scope(objective.roots):
            for block in blocks:
                pairs = zip(compute_terms(block).values(), cotangents, strict=True)
                terms = {get_edge(t): v for t, v in pairs if t.requires_grad}
                gradients = compute_vjp_by_edge([*terms], [*terms.values()], inputs, create_graph)
                sums |= {e: sums[e] + g if e in sums else g for e, g in gradients.items()}
        return [sums.get(edge) for edge in inputs]

    # With the roots as inputs, this runs before the model's own backward frees its graph.
    arguments = *inputs.values(), *objective.roots
    outputs = _Recomputed.apply(list(totals.values()), compute_gradients, *arguments)
    return dict(zip(totals, outputs, strict=True))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], compute_gradients: Any, *_: Tensor) -> Any:
        ctx.compute_gradients = compute_gradients
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None, None, *ctx.compute_gradients(cotangents, torch.is_grad_enabled())]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
