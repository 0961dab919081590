"""The circuit constant from dense Jacobians, for manually specified edges. Independent of ineq.

MᵀM is computed as BBᵀ, where B is the Jacobian of a layer's output with respect to its parameters.
This needs no closed form for G or for the patches of a convolution.
"""

from collections import defaultdict
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn

from tests import oracle

INF = float("inf")


class Edge(NamedTuple):
    """A resistor between two nodes. The source is "x" and the ground is "out".

    A tensor is named after the module that returns it. "module<" is that module's input, and "." is
    the model's output.
    """

    name: str  # A module, "name#2" for its second call, or the name of a shift.
    start: str = "x"  # A shorted layer can use the default endpoints.
    end: str = "x"
    roles: tuple[str, ...] = ("weight", "bias")
    shifts: str | None = None  # For a shift, the tensor that holds the sum.
    join: str | None = None  # The tensor that the resistor moves to if it is shorted.


def connect_series(*names, start="x", end="out"):
    """Connect resistors in series. Each is a name or an `Edge`."""
    edges = [Edge(name) if isinstance(name, str) else name for name in names]
    nodes = [start, *(f"after {edge.name}" for edge in edges[:-1]), end]
    return [edge._replace(start=nodes[i], end=nodes[i + 1]) for i, edge in enumerate(edges)]


def compute_constant(model, x, y, f, edges):
    """Return C `[n]` and each edge's resistance and contribution to C. `model` is float64."""
    samples = [_solve_sample(model, x, y, f, edges, i) for i in range(oracle.count_samples(x))]
    resistances, total, contributions = (
        torch.tensor(column, dtype=torch.float64) for column in zip(*samples, strict=True)
    )
    names = [edge.name for edge in edges]
    return SimpleNamespace(
        constant=total,
        resistance=dict(zip(names, resistances.T, strict=True)),
        contribution=dict(zip(names, contributions.T, strict=True)),
    )


def _solve_sample(model, x, y, f, edges, i):
    compute_resistance, endpoints = (
        _make_resistance_function(model, x, y, f, i),
        [(e.start, e.end) for e in edges],
    )
    edge_resistances = [compute_resistance(edge) for edge in edges]
    # Find the edges that carry current, with generic resistances that balance no bridge.
    _, contributions = solve_network(
        endpoints, [(r > 0) * (1 + 1 / (k + 2) ** 0.5) for k, r in enumerate(edge_resistances)]
    )
    output_node, wires = "out", []
    for k, edge in enumerate(edges):
        if not contributions[k]:  # A wire replaces the moved resistor.
            edge_resistances[k] = (
                compute_resistance(edge, edge.join) if edge.join and edge_resistances[k] else 0.0
            )
            wires.append(endpoints[k])
            endpoints[k], output_node = (output_node, k), k
    total, contributions = solve_network(
        endpoints + wires, edge_resistances + [0] * len(wires), output_node
    )
    find_component = _find_components(
        wires + [pair for pair, r in zip(endpoints, edge_resistances, strict=True) if r < INF]
    )
    is_cut = find_component("x") != find_component(output_node)
    return (
        [0.0 if r == INF and is_cut else r for r in edge_resistances],
        total,
        contributions[: len(edges)],
    )


def solve_network(endpoints, resistances, output="out"):
    """Return the effective resistance and each R j², from the Laplacian in exact arithmetic."""
    find_merged_node = _find_components(
        e for e, r in zip(endpoints, resistances, strict=True) if r == 0
    )
    source, ground = find_merged_node("x"), find_merged_node(output)
    if source == ground:
        return 0.0, [0.0] * len(endpoints)
    finite_edges = {
        k: (find_merged_node(a), find_merged_node(b), 1 / Fraction(r))
        for k, ((a, b), r) in enumerate(zip(endpoints, resistances, strict=True))
        if 0 < r < INF
    }
    find_component = _find_components(edge[:2] for edge in finite_edges.values())
    if find_component(source) != find_component(ground):
        return solve_network(endpoints, [0 if r == INF else r for r in resistances], output)
    nodes = {
        n
        for edge in finite_edges.values()
        for n in edge[:2]
        if find_component(n) == find_component(ground)
    } - {ground}
    rows = {n: defaultdict(Fraction, {None: Fraction(n == source)}) for n in nodes}
    for a, b, conductance in finite_edges.values():
        for node, neighbor in (a, b), (b, a):
            if node in nodes:
                rows[node][node] += conductance
                rows[node][neighbor] -= conductance
    for pivot in nodes:
        for other in nodes - {pivot}:
            factor = rows[other][pivot] / rows[pivot][pivot]
            for column, value in rows[pivot].items():
                rows[other][column] -= factor * value
    potential = defaultdict(Fraction, {n: rows[n][None] / rows[n][n] for n in nodes})
    contributions = {
        k: g * (potential[a] - potential[b]) ** 2 for k, (a, b, g) in finite_edges.items()
    }
    return float(potential[source]), [float(contributions.get(k, 0)) for k in range(len(endpoints))]


def _find_components(pairs):
    parent = {}

    def find_root(node):
        return find_root(parent[node]) if node in parent else node

    for a, b in pairs:
        if find_root(a) != find_root(b):
            parent[find_root(a)] = find_root(b)
    return find_root


def _make_resistance_function(model, x, y, f, i):
    """Return a function that computes R on sample `i` for an edge, optionally moved to `join`."""
    calls, output, leaves = _capture_calls(model, x, i)
    value = (
        oracle.flatten_output(output)
        if f is None
        else f(output, *([] if y is None else [y[i : i + 1]]))
    )

    def get_tensor(name):
        return calls[name[:-1]].h if name.endswith("<") else calls[name].z

    def get_active_mask(s, module=None):
        """Return a flat mask of `s` that excludes the positions on which f does not depend."""
        axis = 1 if isinstance(module, nn.Conv1d | nn.Conv2d) else -1
        is_active = _compute_jacobian(value, [s]).any(0).view_as(s).any(axis, keepdim=True)
        return (is_active | (is_active.numel() == 1)).expand_as(s).flatten()

    def compute_gram_factor(call, names, rows):
        """Return a matrix B with BBᵀ = MᵀM."""
        parameters = [p for name in names if (p := getattr(call.module, name)) is not None]
        calls_by_parameter = {
            p: [c for c in calls.values() if _uses_parameter(c.module, p)] for p in parameters
        }
        shared_calls = max(calls_by_parameter.values(), key=len, default=[])
        B = torch.zeros(int(rows.sum()), 0, dtype=torch.float64)
        if unshared := [p for p in parameters if len(calls_by_parameter[p]) == 1]:
            B = _compute_parameter_jacobian(call, unshared)[rows]
        if shared := [p for p in parameters if len(calls_by_parameter[p]) == len(shared_calls) > 1]:
            stacked = torch.cat(
                [
                    _compute_parameter_jacobian(c, shared)[get_active_mask(c.z, c.module)]
                    for c in shared_calls
                ]
            )
            B = torch.cat(
                [B, _compute_min_singular_value(stacked) * torch.eye(len(B), dtype=B.dtype)], 1
            )
        return B

    def compute_resistance(edge, join=None):
        if not edge.roles:
            return 0.0
        call = None if edge.shifts else calls[edge.name]
        z, module = (get_tensor(edge.shifts), None) if edge.shifts else (call.z, call.module)
        s = get_tensor(join) if join else z
        rows, J = get_active_mask(z, module), _compute_jacobian(s, leaves)
        if join and torch.equal(D := _compute_jacobian(s, [z]), D.diag().diag()):
            rows = get_active_mask(s, module)
            if not D.diag()[rows].all():
                return 0.0
            J = J / D.diag()[:, None]
        elif join:
            assert ((D != 0).sum(0) == 1).all(), "Only an entrywise path moves a layer."
            J = torch.linalg.solve(D, J)
        if not rows.any():
            return INF
        if edge.shifts:
            return _compute_inverse_norm_sq(J[rows])
        B = compute_gram_factor(call, edge.roles, rows)
        norms = B.norm(dim=1, keepdim=True)
        if not norms.all() or not _compute_min_singular_value(B / norms):
            return 0.0
        U, values, _ = torch.linalg.svd(B / norms, full_matrices=False)
        return _compute_inverse_norm_sq(U.T @ (J[rows] / norms) / values[:, None])

    return compute_resistance


def _compute_min_singular_value(matrix):
    """Return the smallest singular value, or 0 if the rows are numerically dependent."""
    values = torch.linalg.svdvals(matrix)
    is_full_rank = len(values) == len(matrix) and values[-1] > 1e-5 * values[0]
    return values[-1] if is_full_rank else 0.0


def _capture_calls(model, x, i):
    calls, names = {}, {module: name or "." for name, module in model.named_modules()}

    def record_call(module, inputs, z):
        if not isinstance(z, torch.Tensor):
            return None
        z = z if z.requires_grad or not z.is_floating_point() else z.requires_grad_()
        call_count = sum(call.module is module for call in calls.values())
        name = names[module] + (f"#{call_count + 1}" if call_count else "")
        calls[name] = SimpleNamespace(module=module, h=inputs[0] if inputs else None, z=z)
        return z.clone()  # The model may modify the output in place.

    hooks = [module.register_forward_hook(record_call) for module in names]
    try:
        return calls, *oracle.run_single_sample(model, x, i)
    finally:
        for hook in hooks:
            hook.remove()


def _uses_parameter(module, tensor):
    return any(p is tensor for p in module.parameters(recurse=False))


def _compute_parameter_jacobian(call, parameters):
    return _compute_jacobian(call.module.forward(call.h.detach()), parameters)


def _compute_jacobian(values, inputs):
    eye = torch.eye(values.numel(), dtype=values.dtype)
    blocks = torch.autograd.grad(
        values.flatten(), inputs, eye, retain_graph=True, is_grads_batched=True, allow_unused=True
    )
    zeros = (eye.new_zeros(len(eye), t.numel()) for t in inputs)
    return torch.cat(
        [zero if b is None else b.flatten(1) for b, zero in zip(blocks, zeros, strict=True)], 1
    )


def _compute_inverse_norm_sq(matrix):
    return (1 / torch.linalg.matrix_norm(matrix, 2)).square().item()
