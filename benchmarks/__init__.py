"""Benchmarks of ineq against baselines that compute the same results."""
