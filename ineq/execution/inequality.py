"""C ‖∇ₓf‖² ≤ ‖∇_θ f‖², and each layer's contribution to C.

published   C = Σ (1 + ‖h‖²) / (‖W‖₂² ‖∂h/∂x‖₂²), over the included terms
layerwise   C = Σ R, with R = (1 + ‖h‖²) / ‖∂z/∂x‖₂²
circuit     C = Σ R j², where j is a layer's fraction of a unit current from x to the output

`Measurement.find_violations` compares the two sides.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ineq.execution import circuit
from ineq.execution.context import ExecutionContext
from ineq.execution.jacobians import Jacobians
from ineq.linalg.lockstep import Solver, gather_solvers, run_solver
from ineq.linalg.spectral import compute_matrix_norms_sq


class Contributions(NamedTuple):
    """Each has a row for each included call. C sums the included rows of `weight` and `bias`."""

    weight: Tensor
    bias: Tensor
    jacobian_sq: Tensor  # Of h for the published constant, and otherwise of z.
    weight_sq: Tensor | None = None
    resistance: Tensor | None = None  # The rest are the circuit's.
    in_series: Tensor | None = None  # The contribution where j = 1.
    wire_reasons: Sequence[str | None] | None = None
    is_ill_conditioned: Tensor | None = None  # For each sample.


def compute_published(context: ExecutionContext, h_sq: Tensor) -> Contributions:
    targets: Any = [(call.h, []) for call in context.plan.included_calls]
    solvers = Jacobians(context).compute_norms_sq(targets), _compute_weight_norms_sq(context)
    J_sq, W_sq = run_solver(gather_solvers(solvers))
    bias = _invert_gain(W_sq[:, None] * J_sq)
    return Contributions(h_sq * bias, bias, J_sq, W_sq)


def compute_layerwise(context: ExecutionContext, h_sq: Tensor) -> Contributions:
    targets: Any = [(call.z, []) for call in context.plan.included_calls]
    J_sq = run_solver(Jacobians(context).compute_norms_sq(targets))
    bias = _invert_gain(J_sq)
    return Contributions(h_sq * bias, bias, J_sq)


def compute_circuit(context: ExecutionContext, h_sq: Tensor) -> Contributions:
    elements, reasons = circuit.build_elements(context)
    totals, is_ill_conditioned = h_sq.new_zeros(6, *h_sq.shape), None
    if elements:
        call_indices, resistors, is_series = zip(*elements, strict=True)
        targets = [(resistor.s, resistor.factors) for resistor in resistors]
        gain_sq = run_solver(Jacobians(context).compute_norms_sq(targets))
        rows = [torch.stack([r.numerator, r.weight_fraction, r.bias_fraction]) for r in resistors]
        numerator, weight_fraction, bias_fraction = torch.stack(rows, 1)
        R = (numerator / gain_sq).where(numerator > 0, 0)
        power, R = circuit.compute_dissipation(context.plan.circuit, elements, R)
        values = power * weight_fraction, power * bias_fraction, gain_sq.where(numerator > 0, 0), R
        by_element = torch.stack([*values, power * power.new_tensor(is_series)[:, None], numerator])
        # A call has two elements if it moves to the merge point on only some samples.
        totals.index_add_(1, torch.tensor(call_indices, device=R.device), by_element)
        is_ill_conditioned = torch.stack([r.is_ill_conditioned for r in resistors]).any(0)
    weight, bias, J_sq, R, in_series, numerator = totals
    J_sq = J_sq.where(numerator > 0, 1)
    return Contributions(weight, bias, J_sq, None, R, in_series, reasons, is_ill_conditioned)


def _invert_gain(gain_sq: Tensor) -> Tensor:
    """A layer with zero gain passes no gradient to x, and its terms are defined as 0."""
    return gain_sq.reciprocal().masked_fill_(gain_sq == 0, 0)


def _compute_weight_norms_sq(context: ExecutionContext) -> Solver[Tensor]:
    cache, matrices, keys = context.weight_norms_sq, {}, []
    for index, call in enumerate(context.plan.included_calls):
        keys.append(key := (call.weight.names, call.bias.names, index, context.options.method))
        if key not in cache:
            slots, node = call.op.rule.matmul, context.get_node(call.op)
            matrix = slots.get_operand(node, slots.left if call.by_columns else slots.right)
            matrices[key] = (matrix if call.by_columns else matrix.T).to(context.dtype)
    norms_sq = yield from compute_matrix_norms_sq([*matrices.values()], context.options)
    cache.update(zip(matrices, norms_sq, strict=True))
    return torch.stack([cache[key] for key in keys])
