"""Comparisons whose tolerance depends on the dtype and on the conditioning of the case.

Some drawn cases are ill-conditioned: the sine of 1e8, a gradient with cancellation, an activation
at a non-differentiable point. An error above the dtype's tolerance is accepted only up to the
change in the expected value under a perturbation of a few ULPs, or on a sample that the report
marks as unresolved and whose gradient that perturbation also dominates.
"""

from dataclasses import replace

import torch
from hypothesis import currently_in_test_context, event
from torch import nn

# Spectral norms are accurate to 1e-5 and 1e-9, and a term contains two squared norms.
RTOL = {torch.float32: 1e-4, torch.float64: 5e-9}
ULP_COUNT = 16
TRIAL_COUNT = 12
EPS64 = torch.finfo(torch.float64).eps

_REPORT_FIELDS = ("lhs", "rhs", "constant", "input_grad_sq", "tightness")
_LAYER_FIELDS = ("weight_norm", "input_norm", "jacobian_norm", "product_norm")
_LAYER_FIELDS += ("weight_grad_sq", "bias_grad_sq", "weight_term", "bias_term")
_QUOTIENT_FIELDS = ("lhs", "constant", "tightness", "weight_term", "bias_term")
_NORM_MODULES = (nn.LayerNorm, nn.RMSNorm)
_CANCELLING_MODULES = (nn.Tanh, nn.Sigmoid, nn.GELU, *_NORM_MODULES)
_UNDERFLOWING_MODULES = (nn.Sigmoid, nn.Softplus, nn.SiLU, nn.Mish)


class ReportFields(dict):
    def __init__(self, fields, unresolved):
        super().__init__(fields)
        self.unresolved = unresolved


def extract_fields(report):
    """Return every computed field as a tensor `[n]`, keyed by `name` or `layer_index.name`."""
    fields = {name: getattr(report, name) for name in _REPORT_FIELDS}
    for layer_index, layer in enumerate(report.layers):
        for name in _LAYER_FIELDS:
            if (value := getattr(layer, name)) is not None:
                fields[f"{layer_index}.{name}"] = torch.zeros_like(report.lhs) + value
    return ReportFields(fields, report.unresolved)


def assert_fields_close(actual, expected, case, measure, extra_rtol=0.0, rounded_operand_count=1):
    """Assert that `actual` matches `expected`, within the sensitivity of `measure(case)`.

    `measure` returns the same keys as `expected`. Pass `rounded_operand_count=2` to compare two
    results of the library, whose rounding errors can have opposite signs.
    """
    errors = {name: (actual[name] - value).abs() for name, value in expected.items()}
    rtol = RTOL[case.x.dtype] + extra_rtol
    tolerances = {name: rtol * value.abs().nan_to_num(posinf=0) for name, value in expected.items()}
    mismatched_names = [name for name in expected if not (errors[name] <= tolerances[name]).all()]
    if not mismatched_names:
        return
    if currently_in_test_context():
        event("ill-conditioned: tolerance widened by the measured sensitivity")
    unperturbed = measure(case.to_float64())
    trials = [measure(perturb_case(case, seed)) for seed in range(TRIAL_COUNT)]
    sensitivities = {
        name: torch.stack([(trial[name] - value).abs() for trial in trials]).amax(0)
        for name, value in unperturbed.items()
    }

    def is_noise(name):
        return (sensitivities[name] != 0) & ~(sensitivities[name] < unperturbed[name].abs() / 2)

    for name in mismatched_names:
        sensitivity, is_indeterminate = sensitivities[name], False
        if name.endswith(_QUOTIENT_FIELDS):
            # ‖∇ₓf‖ and ‖J‖ are correlated under a perturbation, but are rounded independently.
            relative_sensitivity = (
                sensitivities["input_grad_sq"] / unperturbed["input_grad_sq"]
            ).nan_to_num(0, 0, 0)
            sensitivity = sensitivity + relative_sensitivity * unperturbed[name].abs()
            # A quotient of two rounding errors is indeterminate, as is 0/0.
            is_indeterminate = actual.unresolved & (is_noise(name) | is_noise("input_grad_sq"))
        is_close = (
            errors[name] <= tolerances[name] + rounded_operand_count * sensitivity
        ) | is_indeterminate
        assert is_close.all(), (
            f"{name} is {actual[name].tolist()}, expected {expected[name].tolist()}, "
            f"and rounding explains {sensitivity.tolist()}"
        )


def perturb_case(case, seed):
    """Return a float64 copy of `case`, perturbed by up to ULP_COUNT ULPs of its own dtype."""
    generator = torch.Generator().manual_seed(seed)
    perturbation_scale = ULP_COUNT * torch.finfo(case.x.dtype).eps

    def draw_noise(shape):
        return 2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1

    perturbed = case.to_float64()
    for parameter in perturbed.model.parameters():
        parameter.data *= 1 + perturbation_scale * draw_noise(parameter.shape)
    width = None
    for _, module in perturbed.model.named_modules(remove_duplicate=False):
        width = getattr(module, "out_features", width)
        if isinstance(module, _CANCELLING_MODULES):
            module.slope_error = ULP_COUNT * EPS64 * draw_noise(width)
            module.register_forward_hook(_add_slope_error)
        if isinstance(module, _UNDERFLOWING_MODULES) and case.x.dtype == torch.float32 and seed % 2:
            module.register_forward_hook(_flush_float32_underflow)
    return replace(
        perturbed, x=perturbed.x * (1 + perturbation_scale * draw_noise(perturbed.x.shape))
    )


def _flush_float32_underflow(module, arguments, output):
    """An output that underflows to 0 changes the derivative of a following ReLU from 1 to 0."""
    return output - output.detach() * (output.abs() < torch.finfo(torch.float32).tiny)


def _add_slope_error(module, arguments, output):
    """Add cancellation error: torch computes these slopes by a subtraction such as 1 - tanh²."""
    (z,) = arguments
    error = module.slope_error
    if isinstance(module, nn.GELU):  # Its value, z (1 + erf) / 2, cancels too.
        return output + error * z
    if isinstance(module, _NORM_MODULES):
        centred = z - z.mean(-1, keepdim=True) if isinstance(module, nn.LayerNorm) else z
        inverse_std = (centred.detach().square().mean(-1, keepdim=True) + module.eps).rsqrt()
        # LayerNorm's fused backward multiplies before it centres, so it loses |mean| / σ more.
        error = error * inverse_std * (1 + (z - centred).detach().abs() * inverse_std)
    return output + error * (z - z.detach())
