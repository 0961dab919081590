"""Rescale drawn layers and inputs so that saturated activations do not underflow float64.

The derivative of GELU at -27 is 1e-157. Its square is out of range, so `check` would raise.
"""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from ineq.mlp import Residual
from ineq.testing.branches import JOIN_OPS, Branches

# All activations together may scale a gradient by exp(-160), about 1e-70. That is far below
# float32's range, and leaves a factor of 1e-80 for the weights and f until a square is 1e-300.
_MAX_LOG_ATTENUATION = 160
_SATURATING_ACTIVATIONS = (nn.Sigmoid, nn.Softplus, nn.SiLU, nn.Mish, nn.ELU, nn.SELU, nn.GELU)
_MAX_RATIO_AT_ORIGIN = 0.8  # Below 1, to leave a margin for nonzero x.
_MAX_ITERATIONS = 50
_INPUT_SCALES = [*(0.25**power for power in range(16)), 0.0]


def rescale_layers(model: nn.Sequential, origin: Tensor) -> None:
    """Scale down, in place, each linear layer that exceeds the saturation limit at `origin`."""
    # With normalisation or tied weights the effect of scaling is inexact, so iterate.
    for _ in range(_MAX_ITERATIONS):
        ratios = _compute_saturation_ratios(model, origin)
        excesses = ((layer, ratio.item() / _MAX_RATIO_AT_ORIGIN) for layer, ratio in ratios)
        layer, excess = next((pair for pair in excesses if 1 < pair[1] < math.inf), (None, 0))
        if layer is None:
            return
        for parameter in layer.parameters():
            parameter.detach().div_(2 ** math.ceil(math.log2(excess)))


def rescale_inputs(model: nn.Sequential, x: Tensor, low: float, high: float) -> Tensor:
    """Scale down each sample of `x` that exceeds the saturation limit, within `[low, high]`."""
    if all((ratio <= 1).all() for _, ratio in _compute_saturation_ratios(model, x)):
        return x
    candidates = torch.stack([scale * x for scale in _INPUT_SCALES]).clamp(low, high)
    ratios = [ratio for _, ratio in _compute_saturation_ratios(model, candidates.flatten(0, 1))]
    is_within_limit = (torch.stack(ratios) <= 1).all(0).view(len(_INPUT_SCALES), len(x))
    return candidates[is_within_limit.int().argmax(0), torch.arange(len(x))]


@torch.no_grad()
def _compute_saturation_ratios(model: nn.Sequential, x: Tensor) -> list[tuple[nn.Module, Tensor]]:
    """Return, per activation, the preceding linear layer and each sample's `min(h) / -limit`."""
    activation_count = sum(isinstance(m, _SATURATING_ACTIVATIONS) for m in model.modules())
    ratios: list[tuple[nn.Module, Tensor]] = []
    last_linear: nn.Module = model

    def run_module(module: nn.Module, h: Tensor) -> Tensor:
        nonlocal last_linear
        if isinstance(module, Branches):
            return JOIN_OPS[module.join](run_module(module.main, h), run_module(module.twin, h))
        if isinstance(module, nn.Sequential):
            output = reduce(lambda h, child: run_module(child, h), module, h)
            return h + output if isinstance(module, Residual) else output
        last_linear = module if isinstance(module, nn.Linear) else last_linear
        if isinstance(module, _SATURATING_ACTIVATIONS):
            attenuation = _MAX_LOG_ATTENUATION / activation_count
            limit = math.sqrt(2 * attenuation) if isinstance(module, nn.GELU) else attenuation
            ratios.append((last_linear, h.flatten(1).amin(1) / -limit))
        return _run_in_eval_mode(module, h)

    if activation_count:
        run_module(model, x)
    return ratios


def _run_in_eval_mode(module: nn.Module, h: Tensor) -> Tensor:
    was_training, module.training = module.training, False
    try:
        return module.forward(h)
    finally:
        module.training = was_training
