"""Batched linear operators, their spectral norms, and resistor networks, all on plain tensors."""
