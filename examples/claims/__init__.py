"""Experiments that test five published claims about the inequality and training."""
