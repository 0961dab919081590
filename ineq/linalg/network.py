"""The effective resistance of one resistor network, for a batch of resistance values."""

from collections.abc import Iterable

import torch
from torch import Tensor


def compute_dissipation(endpoints: list[tuple[int, int]], resistances: Tensor) -> Tensor:
    """Return R j² of each resistor under a unit current from node 0 to node 1.

    `resistances` and the result are `[resistors, batch_size]`. R = 0 is a wire and R = inf an open
    circuit. Each column sums to the effective resistance, or is NaN if the network has no path.
    """
    node_count, batch_size = 1 + max(1, *map(max, endpoints)), resistances.shape[1]
    device = resistances.device
    # Contract the wires of each column: label every node with the lowest node wired to it.
    labels = torch.arange(node_count, device=device)[:, None].expand(-1, batch_size)
    for (i, j), is_wire in zip(endpoints, resistances == 0, strict=True):
        if i != j:
            low, high = labels[i].minimum(labels[j]), labels[i].maximum(labels[j])
            labels = low.where(is_wire & (labels == high), labels)
    a, b = labels[torch.tensor(endpoints, device=device).T]
    conductances = resistances.reciprocal().where(a != b, 0)
    index = a, b, torch.arange(batch_size, device=device)
    matrix = resistances.new_zeros(node_count, node_count, batch_size)
    matrix.index_put_(index, conductances, accumulate=True)
    power = _solve_potential_differences(matrix + matrix.transpose(0, 1))[index] ** 2 * conductances
    # Any potentials give a valid constant as 1 / Σ Δφ²/R, so rounding errors in them are safe.
    total = power.sum(0)
    return (power / total / total).where(labels[1] != 0, 0)


def _solve_potential_differences(conductances: Tensor) -> Tensor:
    """Return φ_i - φ_j with φ_0 - φ_1 = 1, from `conductances` `[nodes, nodes, batch_size]`.

    Star-mesh elimination never subtracts, so resistances may span any number of decades.
    """
    weights = {}
    for k in range(len(conductances) - 1, 1, -1):
        star = conductances[k, :k]
        weights[k] = (star / star.sum(0)).nan_to_num_(0)
        conductances[:k, :k].addcmul_(star[:, None], weights[k])
    differences = torch.zeros_like(conductances)
    differences[0, 1] = conductances[0, 1] > 0
    differences[1, 0] = -differences[0, 1]
    for k in range(2, len(conductances)):
        row = (weights[k][:, None] * differences[:k, :k]).sum(0)
        differences[k, :k], differences[:k, k] = row, -row
    return differences


def find_components(edges: Iterable[tuple[int, int]], node_count: int) -> list[int]:
    """Return the lowest node of each node's connected component, by union-find."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for edge in edges:
        low, high = sorted(map(find_root, edge))
        parents[high] = low
    return [find_root(node) for node in range(node_count)]
