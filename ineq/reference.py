"""Reference implementation of the published inequality in `torch.func`: slow, but easy to review.

It shares no numerical code with `ineq.check`, and does not verify that the model is a chain.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacfwd, jacrev, vmap
from torch.overrides import TorchFunctionMode

from ineq import torch_private
from ineq.capture.batch import check_finite, check_has_x, get_device_and_dtype, make_batch
from ineq.capture.loss_function import make_loss_function
from ineq.capture.model_info import inspect_model
from ineq.cleanup import CleanupStack, restore_state_on_interrupt
from ineq.errors import IneqError
from ineq.pytree import flatten_tensors, map_tensors
from ineq.report import Report
from ineq.report.data import Layer, Verdict


@restore_state_on_interrupt
def check(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Callable[..., Tensor] | None = None,
    layers: Sequence[str] | None = None,
) -> Report:
    """Compute both sides in float64 over every call of each `nn.Linear`, or of those in `layers`.

    >>> import ineq
    >>> ineq.reference.check(ineq.MLP([3, 8, 2]), torch.randn(4, 3)).verdict
    'holds'
    """
    inspect_model(model).check_unsharded("ineq.reference.check")
    make_loss_function(f, y)
    batch = make_batch(x, y)
    if not all(isinstance(argument, Tensor) for argument in batch.arguments):
        raise IneqError("x is nested or a mapping. Give the reference a tensor or a flat tuple.")
    check_has_x(model, batch)
    batch = batch.detach().to(*get_device_and_dtype(model, batch))
    check_finite(batch, 0)
    theta = {name: parameter.detach().double() for name, parameter in model.named_parameters()}
    inputs = [_upcast_tensor(tensor) for tensor in batch.arguments]
    if isinstance(f, nn.CrossEntropyLoss | nn.NLLLoss) and f.reduction == "mean":
        f = copy.copy(f)
        f.reduction = "none"  # The weighted mean of one sample would cancel its class weight.

    def run_model(theta: dict[str, Tensor], x: list[Tensor], sample: list[Tensor]) -> Any:
        x_iterator = iter(x)
        arguments = [next(x_iterator) if t.is_floating_point() else t for t in sample]
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        calls.clear()
        with _Float64Mode():
            return functional_call(model, (theta, buffers), tuple(t[None] + 0 for t in arguments))

    def compute_f(theta: dict[str, Tensor], x: list[Tensor], sample: list[Tensor], y: Any) -> Any:
        output = run_model(theta, x, sample)
        if f is None:
            return torch.cat([tensor.flatten() for tensor in flatten_tensors(output)])
        with _Float64Mode():
            targets = map_tensors(lambda tensor: tensor[None], y)
            return (f(output, targets) if batch.y is not None else f(output)).mean()

    def compute_layer_inputs(x: list[Tensor], sample: list[Tensor]) -> list[Tensor]:
        run_model(theta, x, sample)
        return [h.flatten() for _, _, h in calls]

    def compute_norms(sample: list[Tensor], y: Any) -> tuple[Any, ...]:
        x = [tensor for tensor in sample if tensor.is_floating_point()]
        theta_grad, x_grad = jacrev(compute_f, argnums=(0, 1))(theta, x, sample, y)
        h = compute_layer_inputs(x, sample)
        jacobian = jacfwd if sum(tensor.numel() for tensor in x) < sum(map(len, h)) else jacrev
        blocks = jacobian(compute_layer_inputs)(x, sample) if h else []
        J = [torch.cat([block.reshape(len(block), -1) for block in row], 1) for row in blocks]
        return (
            sum(gradient.square().sum() for gradient in x_grad),
            {name: gradient.square().sum() for name, gradient in theta_grad.items()},
            [torch.linalg.vector_norm(h_t) for h_t in h],
            [torch.linalg.matrix_norm(J_t, ord=2) for J_t in J],
        )

    with CleanupStack() as cleanup:
        calls = _record_linear_calls(model, layers, cleanup)
        cleanup.enable_grad()  # This exits inference mode.
        torch.set_grad_enabled(False)
        y = inputs[0] if batch.y is None else batch.y
        input_grad_sq, grad_sq, h_norms, J_norms = vmap(compute_norms, chunk_size=8)(inputs, y)
        sample = [tensor[0] for tensor in inputs]  # Record each W again, outside `vmap`.
        run_model(theta, [tensor for tensor in sample if tensor.is_floating_point()], sample)

    norms_sq: dict[Any, Tensor] = {p: grad_sq[name] for name, p in model.named_parameters()}
    constant, rows = torch.zeros_like(input_grad_sq), []
    for (name, W, _), h_norm, J_norm in zip(calls, h_norms, J_norms, strict=True):
        parameters = dict(model.get_submodule(name).named_parameters(recurse=False))
        W_norm = torch.linalg.matrix_norm(W.double(), ord=2).item()
        gain = W_norm * J_norm
        weight_contribution = torch.where(gain > 0, (h_norm / gain) ** 2, 0)
        bias_contribution = torch.where(gain > 0, ("bias" in parameters) / gain**2, 0)
        constant = constant + weight_contribution + bias_contribution
        fields: dict[str, Any] = {
            "weight_grad_sq": norms_sq.get(parameters.get("weight")),
            "bias_grad_sq": norms_sq.get(parameters.get("bias")),
            "weight_term": weight_contribution * input_grad_sq,
            "bias_term": bias_contribution * input_grad_sq,
        }
        rows.append(Layer(name, None, W_norm, input_norm=h_norm, jacobian_norm=J_norm, **fields))
    lhs, rhs = constant * input_grad_sq, sum(grad_sq.values(), torch.zeros_like(constant))
    if not (lhs + rhs).isfinite().all():
        raise IneqError("lhs or rhs is NaN or infinite. Run ineq.check, which reports the cause.")
    verdict: Verdict = "holds" if (lhs <= rhs * (1 + 1e-9)).all() else "violated"
    series = lhs, rhs, constant, input_grad_sq, torch.where(lhs == 0, 0, lhs / rhs)
    report = Report(verdict if rows else "vacuous", *series, tuple(rows), has_f=f is not None)
    return map_tensors(Tensor.cpu, report)


def _record_linear_calls(model: nn.Module, layers: Any, cleanup: CleanupStack) -> list[Any]:
    """Until `cleanup` exits, set eval mode and collect (name, W, h) for each call of `layers`."""
    names = {m: name for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    choices = list(names.values())
    if unknown := [name for name in layers or [] if name not in choices]:
        raise IneqError(f"layers= has {unknown[0]!r}, which is not an nn.Linear in {choices}.")
    calls = []

    def record_call(module: Any, arguments: tuple[Tensor, ...], _: Tensor) -> None:
        calls.append((names[module], module.weight.detach(), arguments[0].clone()))

    for module in model.modules():
        cleanup.callback(vars(module).update, dict(vars(module)))
        module.training = False
        if module in names and (layers is None or names[module] in layers):
            cleanup.callback(torch_private.remove_forward_hook, module, record_call)
            module.register_forward_hook(record_call)
    return calls


def _upcast_tensor(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


class _Float64Mode(TorchFunctionMode):
    """Casts every floating-point operand to float64, including constants of the model or of `f`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(_upcast_tensor, (args, kwargs or {}))
        if func is torch.prelu:  # Nested vmap does not support its backward pass.
            z, slope = args
            return torch.where(z > 0, z, z * slope.view(-1, *[1] * (z.ndim - 2)))
        result = func(*args, **kwargs)
        return _upcast_tensor(result) if isinstance(result, Tensor) else result
