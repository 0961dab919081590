"""The affine calls of a graph, and which of their terms the inequality admits."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ineq.analysis.dataflow import Dataflow, ParameterUse
from ineq.graph import Op, Value
from ineq.op_rules.gradients import EmbeddingGradient, MatmulGradient, count_positions
from ineq.op_rules.rule import Kind


class BoundTerm(NamedTuple):
    """The weight term or the bias term of a call."""

    names: tuple[str, ...] = ()  # The parameters of θ that the tensor is made from.
    is_included: bool = False
    exclusion_reason: str | None = None
    call_count: int = 1  # Of the calls that share the tensor.


@dataclass(frozen=True, eq=False)
class AffineCall:
    """One call z = Wh + b at some positions of each sample, or a learned shift z = h + b."""

    op: Op
    position_count: int  # 0 if it does not treat all samples alike.
    weight: BoundTerm
    bias: BoundTerm
    exclusion_reason: str | None
    use: ParameterUse | None = None  # Of the weight, or of a shift's table.
    h: Value | None = None  # Of a matmul.
    by_columns: bool = False  # W @ h, with a column for each sample.

    @property
    def z(self) -> Value:
        return self.op.output

    @property
    def term_count(self) -> int:
        return self.weight.is_included + self.bias.is_included

    @property
    def is_shift(self) -> bool:
        return self.h is None and self.op.rule.kind is not Kind.CONVOLUTION


@dataclass
class ChainClassifier:
    """Admits a term if its call is on every path from x to f, once for each sample."""

    dataflow: Dataflow
    parameter_names: Collection[str]
    injective_lookups: Collection[int] = ()  # Indices of the lookups that repeat no row.

    def find_calls(self) -> Iterator[AffineCall]:
        """In execution order."""
        for op in self.dataflow.structure.ops:
            is_reached = op in self.dataflow.graph.inputs and op.output in self.dataflow.dominators
            if is_reached and (call := self._classify(op)):
                yield call

    def _classify(self, op: Op) -> AffineCall | None:
        if op.rule.kind is not Kind.MATMUL:
            return None
        dataflow, slots = self.dataflow, op.rule.matmul
        inputs = dataflow.get_x_inputs(op)
        if (slots.left in inputs) == (slots.right in inputs):
            return None
        by_columns = slots.right in inputs
        h_slot, slot = (slots.right, slots.left) if by_columns else (slots.left, slots.right)
        is_regular = inputs[h_slot] in dataflow.layout and op.output not in dataflow.routed_values
        count = count_positions(op, by_columns, dataflow.layout) if is_regular else 0
        use = dataflow.uses.get((op, slot))
        calls = self._find_shared_calls(use)
        weight = self._classify_tensor("weight", dataflow.graph.get_input(op, slot), len(calls))
        if count and use is None and weight.is_included:  # It depends on other inputs.
            weight = BoundTerm(weight.names, False, "its weight is not the same for all samples")
        bias = BoundTerm()
        if value := self._find_bias(op, count, by_columns):
            is_shared = weight.is_included and all(self._has_bias(call, value) for call in calls)
            unit_count = op.output.numel // dataflow.batch_size // max(count, 1)
            bias = self._classify_tensor("bias", value, len(calls) * is_shared, unit_count)
        irregular = "it does not apply one matrix to each sample in order"
        terms = _apply_exclusion(weight, bias, self._check_call(op, count) if count else irregular)
        return AffineCall(op, count, *terms, use if count else None, inputs[h_slot], by_columns)

    def _check_call(self, op: Op, position_count: int) -> str | None:
        """Return why neither term of a matmul is valid, if so."""
        if position_count > 1:
            return f"it is applied at {position_count} positions of each sample"
        if (reason := self._check_affine(op)) or op.output in self.dataflow.output_dominators:
            return reason
        return "a path from x to f bypasses it (a skip connection or a parallel branch)"

    def _check_affine(self, op: Op) -> str | None:
        if op.attributes.get("alpha", 1) != 1 or op.attributes.get("beta", 1) != 1:
            return "it scales its product or its bias (alpha or beta)"
        has_batched_bias = op.rule.matmul.bias in self.dataflow.get_x_inputs(op)
        return "x also enters through its bias" if has_batched_bias else None

    def _classify_tensor(
        self, role: str, value: Value | None, call_count: int = 1, unit_count: int | None = None
    ) -> BoundTerm:
        """For a tensor that may have `call_count` calls as its only uses."""
        if value is None or not (source := self.dataflow.get_source(value)).names:
            return BoundTerm((), False, f"its {role} is not a parameter")
        names = tuple(name for name in source.names if name in self.parameter_names)
        if not names:
            return BoundTerm((), False, f"its {role} is not among the chosen parameters")
        if reason := self._check_tensor(role, value, call_count, unit_count):
            return BoundTerm(names, False, reason)
        is_shared = not all(map(self.dataflow.graph.has_one_use, source.path or ()))
        return BoundTerm(names, True, None, max(1, call_count * is_shared))

    def _check_tensor(
        self, role: str, value: Value, call_count: int, unit_count: int | None
    ) -> str | None:
        dataflow, (names, path, _) = self.dataflow, self.dataflow.get_source(value)
        if path is None:
            return f"its {role} is computed from {', '.join(names)}, and is not itself a parameter"
        if names[0] in dataflow.read_by_f:
            return f"f reads its {role} {names[0]}"
        is_shared = call_count > 1 and len(dataflow.get_direct_uses(names[0]) or ()) == call_count
        if not (is_shared or all(map(dataflow.graph.has_one_use, path))):
            return f"its {role} {names[0]} is used more than once"
        if unit_count not in (None, value.numel):
            return f"an entry of its {role} {names[0]} serves several units"
        return None

    def _find_shared_calls(self, use: ParameterUse | None) -> list[ParameterUse]:
        return []

    def _has_bias(self, call: ParameterUse, bias: Value) -> bool:
        by_columns, get_source = call.slot == call.op.rule.matmul.left, self.dataflow.get_source
        count = count_positions(call.op, by_columns, self.dataflow.layout)
        value = self._find_bias(call.op, count, by_columns)
        is_same = value is not None and get_source(value).names == get_source(bias).names
        return is_same and call.op.attributes.get("beta", 1) == 1

    def _find_bias(self, op: Op, position_count: int, by_columns: bool) -> Value | None:
        """The b of `addmm(b, h, W)` or of `h @ W + b`, if it runs along the units."""
        dataflow, graph, value = self.dataflow, self.dataflow.graph, op.output
        bias = graph.get_input(op, op.rule.matmul.bias)
        bias = None if bias in dataflow.dominators else bias
        while not bias and graph.has_one_use(value) and graph.consumers[value]:
            consumer, slot = graph.consumers[value][0]
            value, use = consumer.output, dataflow.uses.get((consumer, 1 - slot))
            is_reshape = consumer.rule.kind is Kind.RESHAPE
            if consumer.attributes.get("is_plain_sum") and use and value.numel == op.output.numel:
                bias = use.operand
            elif not (is_reshape if position_count > 1 else dataflow.is_rearrangement(value)):
                return None
        if not bias or position_count <= 1:
            return bias
        rows, columns = op.output.shape[-2:] if op.output.shape[1:] else (op.output.numel, 1)
        shape = (rows, 1) if by_columns else (columns,)
        fits = bias.numel == shape[0] and (shape[0] == 1 or bias.shape[-len(shape) :] == shape)
        return bias if fits and (not by_columns or value.shape[-1] == columns) else None


class UncheckedClassifier(ChainClassifier):
    """For `assume_chain=True`: admits every matmul with a parameter."""

    def _check_call(self, op: Op, position_count: int) -> None:
        return None

    def _check_tensor(self, *_: object) -> None:
        return None


class CircuitClassifier(ChainClassifier):
    """Also admits parallel branches, several positions and calls, convolutions and shifts."""

    def find_calls(self) -> Iterator[AffineCall]:
        biases = set[str]()  # Those of a layer, which are not shifts.
        for call in super().find_calls():
            if not call.is_shift:
                biases.update(call.bias.names)
            if not call.is_shift or call.bias.names[0] not in biases:
                yield call

    def _classify(self, op: Op) -> AffineCall | None:
        if op.rule.kind is Kind.CONVOLUTION:
            return self._classify_convolution(op)
        return super()._classify(op) or self._classify_shift(op)

    def _check_call(self, op: Op, position_count: int) -> str | None:
        return self._check_affine(op)

    def _find_shared_calls(self, use: ParameterUse | None) -> list[ParameterUse]:
        """All uses of a weight, if each multiplies by the same matrix."""
        names = self.dataflow.get_source(use.operand).names if use else []
        uses = (self.dataflow.get_direct_uses(names[0]) if len(names) == 1 else None) or []
        sides = set()
        for (op, slot, _, formula, _), is_transposed in uses:
            if formula is not MatmulGradient or op.attributes.get("alpha", 1) != 1:
                return []
            sides.add((slot == op.rule.matmul.left) != is_transposed)
        return [call for call, _ in uses] if len(sides) == 1 else []

    def _classify_convolution(self, op: Op) -> AffineCall:
        dataflow, z, use, reason = self.dataflow, op.output, self.dataflow.uses.get((op, 1)), None
        if op.attributes["groups"] > 1 or op.attributes["transposed"]:
            reason = "it is a grouped or transposed convolution"
        elif not (use and dataflow.layout.is_batch_major(z)) or z in dataflow.routed_values:
            reason = "it does not apply one learned kernel to each sample in order"
        weight, bias = self._classify_tensor("weight", dataflow.graph.get_input(op, 1)), BoundTerm()
        if value := dataflow.graph.get_input(op, 2):
            bias = self._classify_tensor("bias", value, 1, z.shape[1])
        count = z.numel // dataflow.batch_size // z.shape[1]
        terms = _apply_exclusion(weight, bias, reason)
        return AffineCall(op, count, *terms, None if reason else use)

    def _classify_shift(self, op: Op) -> AffineCall | None:
        """A learned element for each element of a sample, as in a position embedding."""
        dataflow, graph, z = self.dataflow, self.dataflow.graph, op.output
        inputs, element_count = dataflow.get_x_inputs(op), z.numel // dataflow.batch_size
        is_sum = op.rule.kind is Kind.ADD and op.attributes["alpha"] == 1 and len(inputs) == 1
        slot = 1 - min(inputs) if is_sum else 2 if op.rule.kind is Kind.NORMALIZATION else None
        value = graph.get_input(op, slot)
        if slot is None or not value or value in dataflow.dominators:
            return None
        use, table = dataflow.uses.get((op, slot)), dataflow.uses.get((value.op, 0))
        if table and value.op.rule.kind is Kind.EXPAND and graph.has_one_use(value):
            use, value = table, table.operand
        if not (table and table.formula is EmbeddingGradient and value.shape == z.shape):
            table = None
        is_regular = z in dataflow.layout and z not in dataflow.routed_values
        if not is_regular or not (table or (use and value.numel == element_count)):
            return None
        lookup = table and table.op
        while graph.has_one_use(value) and (value.op is lookup or self._is_injective(value)):
            value = graph.inputs[value.op][0][1]
        if value not in dataflow.parameters:
            return None
        bias = self._classify_tensor("shift", value)
        width = math.prod(table.operand.shape[1:]) if table else (1, *z.shape)[-1]
        count = element_count // width if dataflow.layout.strides[z] % width == 0 else 1
        return AffineCall(op, count, BoundTerm(), bias, None, table) if bias.is_included else None

    def _is_injective(self, value: Value) -> bool:
        """Whether `value` holds elements of its operator's input, each at most once."""
        graph, op = self.dataflow.graph, value.op
        if value not in graph.outputs.get(op, ()):
            return False
        if op.rule.kind is Kind.EXPAND:  # Perhaps to a batch of one.
            return value.numel == graph.inputs[op][0][1].numel
        is_selection = op.rule.kind is Kind.SLICE or op.index in self.injective_lookups
        return is_selection or self.dataflow.is_rearrangement(value)


def _apply_exclusion(
    weight: BoundTerm, bias: BoundTerm, reason: str | None
) -> tuple[BoundTerm, BoundTerm, str | None]:
    if reason:
        return BoundTerm(weight.names), BoundTerm(bias.names), reason
    reasons = filter(None, (weight.exclusion_reason, bias.exclusion_reason))
    return weight, bias, "; ".join(reasons) or None
