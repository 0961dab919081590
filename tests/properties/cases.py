"""A model, a batch and an f, drawn together."""

import copy
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st
from torch import nn

import ineq
from ineq.testing import inputs, mlps, scalar_functions

STRUCTURAL_OPTIONS = {"skips": True, "ties": True, "norms": True}
GRAPH_OPTIONS = {"branches": True, "gates": True, "residuals": True}
CONSTANTS = ["published", "layerwise", "circuit", "optimal"]
solver_methods = st.sampled_from(["exact", "iterative"])


@dataclass(frozen=True)
class Case:
    model: nn.Module
    x: torch.Tensor
    f: object

    def check(self, **options):
        return ineq.check(self.model, self.x, f=self.f, **options)

    def to_float64(self):
        return replace(self, model=copy.deepcopy(self.model).double(), x=self.x.double())

    def get_linear_layers(self):
        """Return the linear layer of each call, in execution order."""
        modules = self.model.named_modules(remove_duplicate=False)
        return [module for _, module in modules if isinstance(module, nn.Linear)]

    def get_valid_terms(self):
        """Return, for each call, whether the recipe makes its weight and bias terms valid."""
        layers = self.model.recipe.layers
        next_ties = [layer.tie for layer in layers[1:]] + [None]
        return [
            (
                not (layer.skip or layer.tie or next_tie),
                not (layer.skip or "layer" in (layer.tie, next_tie) or layer.bias is None),
            )
            for layer, next_tie in zip(layers, next_ties, strict=True)
        ]


@st.composite
def _cases(draw, models, needs_f, samples):
    model = draw(models)
    x = draw(inputs(model, min_samples=samples[0], max_samples=samples[1]))
    has_f = needs_f or draw(st.integers(0, 3)) < 3
    return Case(model, x, draw(scalar_functions(model)) if has_f else None)


def cases(needs_f=False, samples=(1, 4), **bounds):
    return _cases(mlps(**bounds), needs_f, samples)


def any_cases(**options):
    """Draw plain chains and, equally often, models with skips, ties and norms."""
    return cases(**options) | cases(**STRUCTURAL_OPTIONS, **options)


def graph_cases(**options):
    """Draw non-chain models, with or without positions. Gates square the scale at each layer."""
    options = (
        {"min_depth": 2, "max_depth": 4, "max_width": 6, "max_scale": 10} | GRAPH_OPTIONS | options
    )
    return st.one_of(
        cases(**structure | options)
        for structure in (
            {},
            STRUCTURAL_OPTIONS,
            {"positions": True},
            STRUCTURAL_OPTIONS | {"positions": True},
        )
    )
