"""Derive from its autograd graph whether a scalar loss is a mean or a sum over the samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from torch import Tensor

from ineq import autograd_nodes
from ineq.autograd_nodes import Edge, Node, get_edge, get_numel, get_saved, get_shape
from ineq.capture.captured_graph import find_batch_axis
from ineq.capture.forward_pass import ForwardPass
from ineq.errors import IneqError
from ineq.graph import GraphInputs
from ineq.layout import BatchAxis, iter_candidate_axes
from ineq.op_rules import get_rule
from ineq.op_rules.rule import Kind
from ineq.op_rules.table import NLL_LOSS

type LossReduction = Literal["mean", "sum"]


def check_loss_reduction(loss_reduction: str | None, has_f: bool) -> None:
    if loss_reduction not in (None, "mean", "sum"):
        raise IneqError(f"loss_reduction={loss_reduction!r} is unknown. Choose 'mean' or 'sum'.")
    if loss_reduction and not has_f:
        raise IneqError("loss_reduction= describes f or the loss, but there is none. Remove it.")


class Factor(NamedTuple):
    """The loss is multiplied by `value ** exponent` after the first `depth` reductions."""

    value: Tensor | float
    exponent: int
    depth: int


class Reduction(NamedTuple):
    name: str  # "mean" or "sum"
    node: Node
    input: Edge


class LossTerm(NamedTuple):
    """A path from the loss to `edge` through linear operators, the last operator first."""

    edge: Edge
    reductions: tuple[Reduction, ...] = ()
    factors: tuple[Factor, ...] = ()


@dataclass(frozen=True)
class LossGraph:
    loss: Tensor
    forward_pass: ForwardPass
    batched_edges: Sequence[Edge]  # Known to have a row for each sample.
    enters_calls: bool = False  # Whether to follow the operators inside torch's loss functions.

    @cached_property
    def _inputs(self) -> GraphInputs[Edge]:
        x, auxiliary, parameters, external = self.forward_pass.inputs
        x = {**x, **dict.fromkeys(self.batched_edges, 0)}
        return GraphInputs(x, auxiliary, parameters, {*external, *self.batched_edges})

    @cached_property
    def terms(self) -> list[LossTerm]:
        """The summands of the loss that depend on the samples."""
        terms, pending, visited = [], [LossTerm(get_edge(self.loss))], set()
        while pending:
            term = pending.pop()
            # Below a reduction, a residual network would have exponentially many paths.
            if term.reductions and term[:2] in visited:
                continue
            visited.add(term[:2])
            if term.edge in self._inputs.external or (inputs := self._expand(term)) is None:
                terms.append(term)
            else:
                pending += inputs
        return terms

    def _expand(self, term: LossTerm) -> list[LossTerm] | None:
        """The terms one operator earlier, or None if that operator is not linear."""
        (node, output_index), reductions, factors = term
        rule, inputs = get_rule(node), autograd_nodes.get_inputs(node)
        if autograd_nodes.get_node_type(node) == autograd_nodes.DDP_SINK:
            return [term._replace(edge=node.next_functions[output_index])]
        call = None if self.enters_calls else self.forward_pass.mode.loss_calls.get(node)
        is_linear, name = rule.is_linear and not call, rule.get_reduction(node)
        if (call or name) and node not in (r.node for r in reductions):
            name, edge = call or (name, inputs[0][1])
            reductions += (Reduction(name or "", node, edge),) * (get_numel(edge) > 1)
            if is_linear or len(reductions) > len(term.reductions):
                return [LossTerm(edge if is_linear else term.edge, reductions, factors)]
        if not is_linear:
            return None
        if len(inputs) > 1:
            sources, stop_edges = self._inputs.sources, self._inputs.stop_edges
            inputs = [i for i in inputs if autograd_nodes.depends_on(i[1], sources, stop_edges)]
        if rule.exponent:
            if len(inputs) != 1 or (rule.exponent < 0 and inputs[0][0]):
                return None
            value = autograd_nodes.get_saved_constant(node, 1 - inputs[0][0])
            factors += (Factor(value, rule.exponent, len(reductions)),)
        alpha = Factor(rule.read_attributes(node).get("alpha", 1), 1, len(reductions))
        return [LossTerm(e, reductions, (*factors, alpha) if i else factors) for i, e in inputs]

    def is_separable(self) -> bool:
        """Whether the graph proves it: each term is linear in values that one sample determines."""
        for edge, reductions, _ in replace(self, enters_calls=True).terms:
            if reductions and reductions[-1].node is edge[0] and not get_rule(edge[0]).is_linear:
                # A loss kernel is a sum over rows. A margin loss takes a vector as one row.
                inputs = [source for _, source in autograd_nodes.get_inputs(edge[0])]
                axis, *others = {self._find_axis(source) for source in inputs}
                is_row = (
                    "Margin" in autograd_nodes.get_node_type(edge[0])
                    and len(get_shape(inputs[0])) < 2
                )
                if others or axis is None or axis.dim or is_row:
                    return False
                continue
            while get_rule(edge[0]).kind is Kind.GATHER and edge not in self._inputs.external:
                ((_, edge),) = autograd_nodes.get_inputs(edge[0])
            if edge not in self.batched_edges and self._find_axis(edge) is None:
                return False
        return True

    def infer_reduction(self) -> LossReduction:
        batch_size = self.forward_pass.batch_size
        # A Python loop over the samples gives each of them a term of its own.
        may_be_loop = len({term.reductions[-1:] for term in self.terms}) >= batch_size
        names = {self._classify(t, self._find_batch_reduction(t, may_be_loop)) for t in self.terms}
        if names in ({"mean"}, {"sum"}, {"sum", "scaled sum"}):
            return "mean" if "mean" in names else "sum"
        cause = "it is not a plain mean or sum of per-sample values"
        if None not in names:
            cause = "it adds a mean to a sum" if "mean" in names else "it is a scaled sum"
        raise IneqError(
            f"The reduction of the loss over its {batch_size} samples cannot be derived: {cause}. "
            "Pass loss_reduction='mean' or 'sum', or give one value for each sample."
        )

    def _find_axis(self, edge: Edge) -> BatchAxis | None:
        batch_size, device = self.forward_pass.batch_size, self.forward_pass.device
        return find_batch_axis(edge, self._inputs, batch_size, device)

    def _find_batch_reduction(self, term: LossTerm, must_confirm: bool) -> int | None:
        """The index of the reduction that removes the batch dimension."""

        def count_axes(edge: Edge) -> int:
            return len([*iter_candidate_axes(get_shape(edge), self.forward_pass.batch_size)])

        if term.reductions and not must_confirm:
            # Either it does not matter, or the earlier ones remove no possible batch dimension.
            names, earlier = {reduction.name for reduction in term.reductions}, term.reductions[1:]
            keeps_axes = (count_axes(r.input) == count_axes((r.node, 0)) > 0 for r in earlier)
            if len(names) == 1 or all(keeps_axes):
                return 0
        return next((i for i, r in enumerate(term.reductions) if self._find_axis(r.input)), None)

    def _classify(self, term: LossTerm, depth: int | None) -> str | None:
        if depth is None:
            return None
        factors = [f for f in term.factors if isinstance(f.value, Tensor) or abs(f.value) != 1]
        powers = [self._get_count_power(factor, term.reductions[depth:]) for factor in factors]
        outer = [power for f, power in zip(factors, powers, strict=True) if f.depth <= depth]
        if 1 in outer:
            return None
        if term.reductions[depth].name == "mean" or -1 in outer:
            return "mean"
        for (value, exponent, _), power in zip(factors, powers, strict=True):
            count = self.forward_pass.mode.counts.get(id(value))
            if count and power == exponent == -1:
                return "mean"
            # Normalized weights, or a constant that equals the batch size, could mean either.
            if (count and count.exponent < 0) or power == -1:
                return None
        return "scaled sum" if outer else "sum"

    def _get_count_power(self, factor: Factor, reductions: Sequence[Reduction]) -> int:
        """1 if `factor` multiplies by a count over the batch, -1 if it divides by one, else 0."""
        (value, exponent, _), batch_size = factor, self.forward_pass.batch_size
        if isinstance(value, Tensor):
            count = self.forward_pass.mode.counts.get(id(value))
            if count and count.element_count % batch_size == 0:
                return count.exponent * exponent * (value.numel() == 1)
            return exponent * (value.numel() == 1 and not value.is_floating_point())
        # 1/2 is the conventional factor of a squared error, and equals 1 / n only by coincidence.
        if (value, exponent) == (0.5, 1) or not 0 < abs(value) < math.inf:
            return 0
        number, power = (abs(value), exponent) if abs(value) > 1 else (1 / abs(value), -exponent)
        for name, node, edge in reductions:
            products = {1}
            for size in get_shape(edge):
                products |= {product * size for product in products}
            counts = {batch_size, get_numel(edge), *(p for p in products if p % batch_size == 0)}
            if any(math.isclose(number, count) for count in counts):
                return power
            changes_reduction = (name == "sum") == (power < 0)
            if (
                changes_reduction
                and get_rule(node) is NLL_LOSS
                and self._counts_labels(number, node)
            ):
                return power
        return 0

    def _counts_labels(self, number: float, node: Node) -> bool:
        """A Python number that once differed from the label count is not computed as that count."""
        cache, is_weighted = self.forward_pass.info.cache, get_saved(node, "weight") is not None
        key = "constant", number, get_saved(node, "reduction")
        if key in cache or not (is_weighted or math.isclose(number, round(number))):
            return False
        if not math.isclose(number, get_saved(node, "total_weight").item()):
            cache[key] = True
        return key not in cache

    def find_uniform_scale(self) -> int | None:
        """The factor from each sample's gradient in the batch to its gradient alone, if the graph
        shows that it is the same for all samples."""
        names, batch_size = set(), self.forward_pass.batch_size
        for term in self.terms:
            depth = self._find_batch_reduction(term, must_confirm=True)
            if depth is None or any(isinstance(factor.value, Tensor) for factor in term.factors):
                return None
            name, node, edge = term.reductions[depth]
            names.add(name)
            # A Python divisor, or one inside a composite loss, may be a count of labels.
            if self._classify(term, depth) != name or not get_rule(node).get_reduction(node):
                return None
            if name == "mean" and get_rule(node) is NLL_LOSS:
                ignored = autograd_nodes.to_signed(get_saved(node, "ignore_index"))
                if get_saved(node, "weight") is not None or (axis := self._find_axis(edge)) is None:
                    return None
                is_counted = get_saved(node, "target") != ignored
                counts = axis.to_rows(is_counted, batch_size).flatten(1).sum(1)
                if (counts != counts[0]).any():
                    return None
        return batch_size if names == {"mean"} else 1 if names == {"sum"} else None
