"""`Plan`: what to compute for a graph, as frozen data with no tensor or autograd node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from ineq.analysis.circuit import CircuitTopology, find_topology
from ineq.analysis.dataflow import Dataflow, ParameterUse
from ineq.analysis.structure import CACHE_SIZE, GraphStructure
from ineq.analysis.terms import AffineCall, ChainClassifier, CircuitClassifier
from ineq.errors import IneqError
from ineq.graph import Value
from ineq.layout import BatchLayout
from ineq.op_rules.rule import BatchInputs, Cancellation, CancellationRule, Kind


class PlanOptions(NamedTuple):
    parameter_names: tuple[str, ...] = ()  # θ
    read_by_f: frozenset[str] = frozenset()
    classifier: Any = None  # A `ChainClassifier` class, or None if no term is needed.
    injective_lookups: frozenset[int] = frozenset()
    dtype: torch.dtype = torch.float32  # Of the computation.


class GradientPlan(NamedTuple):
    """The parameters of θ that reach f, by how their per-sample gradients are computed."""

    closed_form: Mapping[str, list[tuple[ParameterUse, bool]]]  # With whether a use transposes it.
    reparametrized: list[str]  # They make a tensor that has a closed form, as in weight norm.
    reparametrized_uses: list[ParameterUse]
    fallback: list[str]  # They need a backward pass for each sample.
    delta_values: list[Value]  # The outputs of all those uses.


class CancellationCheck(NamedTuple):
    """The gradient's norm at `before` is compared with that at `after`."""

    before: Value
    after: Value
    rule: CancellationRule
    inputs: BatchInputs


@dataclass(frozen=True, eq=False)
class Plan:
    """Each property is derived on first use, since most calls need only some."""

    dataflow: Dataflow
    options: PlanOptions

    @cached_property
    def gradients(self) -> GradientPlan:
        dataflow, uses = self.dataflow, self.dataflow.uses_by_parameter
        closed_form, reparametrized, fallback = {}, list[str](), list[str]()
        for name in self.options.parameter_names:
            if name in dataflow.parameters_without_rule:
                fallback.append(name)
            elif direct_uses := dataflow.get_direct_uses(name):
                closed_form[name] = direct_uses
            elif name in uses:
                # Under vmap, torch's second derivative of a fused normalization is wrong.
                sources = (dataflow.get_source(use.operand) for use in uses[name])
                is_normalized = any(source.is_normalized for source in sources)
                (fallback if is_normalized else reparametrized).append(name)
        for op in (op for op in dataflow.graph.order if "scale_grad_by_freq" in op.attributes):
            table = dataflow.get_source(dataflow.graph.inputs[op][0][1])
            for name in {*table.names} & {*self.options.parameter_names}:
                raise IneqError(
                    f"{name!r} is looked up with scale_grad_by_freq=True, so a sample's gradient "
                    "depends on the rest of the batch. Disable that option, or leave the "
                    "parameter out of parameters=."
                )
        indirect_uses = list(dict.fromkeys(use for name in reparametrized for use in uses[name]))
        values = [use.op.output for name in (*closed_form, *reparametrized) for use in uses[name]]
        deltas = list(dict.fromkeys(values))
        return GradientPlan(closed_form, reparametrized, indirect_uses, fallback, deltas)

    @cached_property
    def materialized_sizes(self) -> dict[str, int]:
        """The element counts of the gradients that are built in full for each sample."""
        names = {*self.gradients.reparametrized, *self.gradients.fallback}
        return {name: v.numel for v, name in self.dataflow.parameters.items() if name in names}

    @cached_property
    def calls(self) -> Sequence[AffineCall]:
        return self._find_calls(self.options.classifier) if self.options.classifier else []

    @cached_property
    def included_calls(self) -> Sequence[AffineCall]:
        return [call for call in self.calls if call.term_count]

    @cached_property
    def circuit(self) -> CircuitTopology:
        return find_topology(self.dataflow, self.included_calls)

    @cached_property
    def cancellation_checks(self) -> Sequence[CancellationCheck]:
        dataflow, tree, checks = self.dataflow, self.dataflow.dominators, []
        for op in dataflow.graph.order:
            after, rule = dataflow.graph.outputs[op][0], op.rule.cancellation
            if rule is None or after not in tree or after not in dataflow.layout:
                continue
            before, inputs = tree[after][0], dataflow.get_x_inputs(op)
            if rule.follows_max_subtraction and before.op and before.op.rule.kind is Kind.ADD:
                before = before if before.op.attributes["is_plain_sum"] else tree[before][0]
            # In float64 nothing can be recomputed, and a side branch that cancels matters little.
            if self.options.dtype == torch.float64 and before not in dataflow.output_dominators:
                continue
            if before in dataflow.layout and rule.applies(inputs, before, dataflow.batch_size):
                checks.append(CancellationCheck(before, after, rule, inputs))
        return checks

    @cached_property
    def has_larger_circuit(self) -> bool:
        """Whether the circuit constant includes more terms, for generic weights and inputs."""
        calls = [call for call in self._find_calls(CircuitClassifier) if call.term_count]
        shorted = find_topology(self.dataflow, calls).shorted
        resistors = (c for i, c in enumerate(calls) if i not in shorted and self._has_full_rank(c))
        return sum(c.term_count for c in resistors) > sum(c.term_count for c in self.calls)

    @cached_property
    def can_move_all_outputs(self) -> bool:
        """Whether some layer generically spans the output, so the optimal constant is not 0."""
        graph = self.dataflow.graph
        for call in self._find_calls(CircuitClassifier):
            categories = (v.op.rule.cancellation for v in graph.find_descendants([call.z]))
            is_projected = any(c and c.category is Cancellation.PROJECTION for c in categories)
            is_wide = call.z.numel >= sum(root.numel for root in graph.roots)
            if call.term_count and call.position_count == 1 and is_wide and not is_projected:
                return True
        return False

    def _has_full_rank(self, call: AffineCall) -> bool:
        """Whether [H 1] has at least as many columns as the positions of all its calls."""
        if call.is_shift:
            return True
        unit_count = call.z.numel // self.dataflow.batch_size // call.position_count
        width = call.use.operand.numel // unit_count if call.use else 0
        column_count = width * call.weight.is_included + call.bias.is_included
        return call.position_count * call.weight.call_count <= column_count

    def _find_calls(self, classifier: type[ChainClassifier]) -> list[AffineCall]:
        names, lookups = {*self.options.parameter_names}, self.options.injective_lookups
        return list(classifier(self.dataflow, names, lookups).find_calls())


@lru_cache(CACHE_SIZE)
def build_plan(structure: GraphStructure, layout: BatchLayout, options: PlanOptions) -> Plan:
    return Plan(Dataflow(structure, layout, options.read_by_f), options)
