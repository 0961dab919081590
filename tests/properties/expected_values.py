"""Expected values for drawn cases, from autograd in float64."""

from collections import Counter

import torch
from torch import nn

from ineq.mlp import Residual
from ineq.testing.branches import Branches
from tests import dense_circuit, oracle
from tests.dense_circuit import Edge, connect_series
from tests.properties.comparison import EPS64, ULP_COUNT


def compute_valid_terms(case, constant):
    """Compute the published or layerwise bound from the terms that the recipe makes valid."""
    case = case.to_float64()
    reference = oracle.compute_per_sample(case.model, case.x, f=case.f, layers=True)
    fields = {"rhs": reference.rhs, "input_grad_sq": reference.input_grad_sq}
    total = torch.zeros_like(reference.rhs)
    for layer_index, (layer, validity) in enumerate(
        zip(reference.layers, case.get_valid_terms(), strict=True)
    ):
        is_layerwise = constant == "layerwise"
        gain = layer.product_norm if is_layerwise else layer.weight_norm * layer.jacobian_norm
        for role, numerator, is_valid in zip(
            ("weight", "bias"), (layer.input_norm, 1), validity, strict=True
        ):
            contribution = torch.where(gain > 0, (numerator / gain).square(), 0) * is_valid
            fields[f"{layer_index}.{role}_term"] = contribution * reference.input_grad_sq
            total += contribution
    return fields | {"constant": total, "lhs": total * reference.input_grad_sq}


def compute_optimal_rtol(case):
    """Return the relative rounding error `[n]` of the smallest eigenvalue of K = (∂u/∂θ)(∂u/∂θ)ᵀ.

    The optimal constant solves an eigenvalue problem in K, so it has K's condition number.
    """
    case = case.to_float64()
    condition_numbers = []
    for i in range(len(case.x)):
        _, rows = oracle.compute_output_jacobians(case.model, case.x, i)
        rows = rows[rows.any(1)]
        values = torch.linalg.svdvals(rows / rows.norm(dim=1, keepdim=True))
        condition_numbers.append((values[0] / values[-1]).square().item() if len(values) else 1.0)
    return ULP_COUNT * EPS64 * torch.tensor(condition_numbers, dtype=torch.float64).clamp_max(1e300)


def compute_optimal_constant(case):
    """Compute the optimal constant from the SVD of ∂u/∂θ, which avoids squaring its condition."""
    case, constants = case.to_float64(), []
    for i in range(len(case.x)):
        A, B = oracle.compute_output_jacobians(case.model, case.x, i)
        gain = torch.linalg.matrix_norm(torch.linalg.pinv(B) @ A, 2)
        constants.append(gain.pow(-2).where(gain > 0, 0))
    return torch.stack(constants)


def compute_circuit_fields(case):
    """Compute the circuit constant, with the edges derived from the model's recipe."""
    case = case.to_float64()
    solution = dense_circuit.compute_constant(
        case.model, case.x, None, case.f, _build_edges(case.model)
    )
    input_grad_sq = oracle.compute_per_sample(case.model, case.x, f=case.f).input_grad_sq
    lhs = solution.constant * input_grad_sq
    return {"constant": solution.constant, "input_grad_sq": input_grad_sq, "lhs": lhs}


def _build_edges(model):
    # A repeated module is named by its first name and its call number.
    module_names, call_counts = {module: name for name, module in model.named_modules()}, Counter()

    def iter_call_names(module_types):
        for _, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, module_types):
                call_counts[module] += 1
                yield module_names[module] + (
                    f"#{call_counts[module]}" if call_counts[module] > 1 else ""
                )

    linears, norms = iter_call_names(nn.Linear), iter_call_names((nn.LayerNorm, nn.BatchNorm1d))
    residuals, branches = iter_call_names(Residual), iter_call_names(Branches)
    edges, start, recipe = [], "x", model.recipe
    for layer_index, layer in enumerate(recipe.layers):
        end = (
            "out"
            if layer_index == len(recipe.layers) - 1
            else start
            if layer.skip
            else f"end {layer_index}"
        )
        middle = f"middle {layer_index}" if layer.down else end
        join = next(branches) if layer.twin else None
        residual_join = next(residuals) if layer.skip else None
        join = None if layer.down else residual_join or join
        main_edges = [Edge(next(linears), join=None if layer.norm else join)]
        if layer.norm in ("layer", "batch"):
            norm = next(norms)
            main_edges += [Edge(norm, shifts=norm, join=join)] * (recipe.positions in (None, 1))
        edges += connect_series(*main_edges, start=start, end=middle)
        if layer.twin:
            edges.append(Edge(next(linears), start, middle, join=join))
        if layer.down:
            edges.append(Edge(next(linears), middle, end, join=residual_join))
        start = end
    return edges
