"""Divide the second-order penalties of one step between f and the model's output."""

from dataclasses import replace

from torch import Tensor

from ineq.capture.dispatch_modes import Generators
from ineq.capture.objective import Objective, OutputComponents, ScalarObjective
from ineq.execution.penalty_driver import Names, compute_penalties
from ineq.execution.penalty_options import PenaltyOptions


def compute_second_order_penalties(
    objective: Objective, options: PenaltyOptions, names: Names, generators: Generators | None
) -> dict[str, Tensor]:
    """All kinds but 'adversarial'. With `projections`, 'input' does not differentiate f."""
    kinds = [kind for kind in options.kinds if kind != "adversarial"]
    terms: dict[str, Tensor] = {}
    if options.projections and isinstance(objective, ScalarObjective):
        if "input" in kinds:
            kinds.remove("input")
            output = OutputComponents(objective.forward_pass)
            terms = compute_penalties(output, replace(options, kinds=["input"]), names, None)
        options = replace(options, kinds=kinds, projections=None)
    elif kinds and len(kinds) < len(options.kinds):
        options = replace(options, kinds=kinds)
    return terms | compute_penalties(objective, options, names, generators) if kinds else terms
