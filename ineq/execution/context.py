"""A `Plan` together with the tensors of one forward pass."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ineq.analysis.dataflow import Dataflow, ParameterUse
from ineq.analysis.plan import Plan, PlanOptions, build_plan
from ineq.analysis.terms import AffineCall, CircuitClassifier
from ineq.autograd_nodes import Gradients, Node, compute_vjp_by_edge
from ineq.capture.captured_graph import CapturedGraph
from ineq.capture.objective import Objective, VjpInputs
from ineq.graph import Op, Value
from ineq.op_rules.gradients import get_lookup_indices, split_by_position
from ineq.op_rules.rule import Kind
from ineq.options import SolverOptions


@dataclass(frozen=True, eq=False)
class ExecutionContext:
    plan: Plan
    graph: CapturedGraph
    objective: Objective
    options: SolverOptions
    weight_norms_sq: dict[Any, Tensor] = field(default_factory=dict)  # All chunks share it.
    _formulas: dict[ParameterUse, Any] = field(default_factory=dict)

    @property
    def dataflow(self) -> Dataflow:
        return self.plan.dataflow

    @property
    def batch_size(self) -> int:
        return self.graph.structure.batch_size

    @property
    def dtype(self) -> torch.dtype:
        return self.plan.options.dtype

    def make_zeros(self) -> Tensor:
        return torch.zeros(self.batch_size, dtype=torch.float64, device=self.graph.device)

    def exclude_parameters(self, excluded: Collection[str]) -> "ExecutionContext":
        names = tuple(name for name in self.plan.options.parameter_names if name not in excluded)
        options = self.plan.options._replace(parameter_names=names)
        return replace(self, plan=get_plan(self.graph, options))

    def get_node(self, op: Op) -> Node:
        return self.graph.nodes[op.index]

    def get_formula(self, use: ParameterUse | None) -> Any:
        """The `ParameterGradient` of `use`, which caches the tensors that all passes share."""
        assert use
        if use not in self._formulas:
            node, layout = self.get_node(use.op), self.dataflow.layout
            self._formulas[use] = use.formula(node, use.op, use.slot, use.operand, layout)
        return self._formulas[use]

    def compute_vjp(self, vjp_inputs: VjpInputs, values: list[Value]) -> Gradients:
        return compute_vjp_by_edge(*vjp_inputs, map(self.graph.get_edge, values))

    def split_by_position(self, call: AffineCall, tensor: Tensor) -> Tensor:
        """A tensor of the shape of z, as `[batch_size, positions, units]`."""
        layout = self.dataflow.layout
        if call.h:
            tensor = split_by_position(call.op, tensor, call.by_columns, layout)
        else:
            is_image = call.op.rule.kind is Kind.CONVOLUTION
            tensor = layout.flatten(call.z, tensor.movedim(1, -1) if is_image else tensor)
        return tensor.reshape(self.batch_size, call.position_count, -1)


def get_plan(graph: CapturedGraph, options: PlanOptions) -> Plan:
    """The plan for `graph`. Only the circuit's learned shifts depend on index values."""
    if options.classifier is CircuitClassifier:
        indices = set()
        for op in (op for op in graph.structure.graph.order if "index_ndim" in op.attributes):
            row_count = graph.structure.graph.inputs[op][0][1].shape[0]
            rows = (get_lookup_indices(graph.nodes[op.index]) % row_count).flatten().tolist()
            if len({*rows} - {op.attributes.get("padding_idx")}) == len(rows):
                indices.add(op.index)
        options = options._replace(injective_lookups=frozenset(indices))
    return build_plan(graph.structure, graph.layout, options)
