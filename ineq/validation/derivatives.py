"""Check that autograd's derivatives are correct where user code or a kernel may differ."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ineq import autograd_nodes, pytree, torch_private
from ineq.autograd_nodes import Node, compute_gradients, find_ancestor_nodes, get_edge, is_custom
from ineq.capture.forward_pass import run_isolated_forward
from ineq.capture.function_modes import reads_values
from ineq.capture.isolation import IsolatedModel
from ineq.capture.objective import Objective, ScalarObjective
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError
from ineq.op_rules import get_rule

_STEP = 1e-8  # Relative to the point. Few units then cross a kink, and eight digits remain.
_TOLERANCE = 1e-4


def check_derivatives(objective: Objective, nodes: Sequence[Node], order: int) -> None:
    """Check derivatives up to `order`, once for a model and a set of operators.

    `detach()` and straight-through estimators differ from finite differences on purpose.
    """
    forward_pass, node_types = objective.forward_pass, frozenset(map(type, nodes))
    has_hooks = bool(forward_pass.mode.hook_handles) or forward_pass.mode.has_node_hooks
    key = "derivatives", node_types, has_hooks, order, forward_pass.info.model.training
    if key in forward_pass.info.cache:
        return
    for node in nodes:
        if get_rule(node).wrong_order <= order and not get_rule(node).decompose:
            raise IneqError(
                f"The loss differentiates through {autograd_nodes.to_operator_name(node)}, whose "
                "third derivative torch computes incorrectly. Take that gradient with "
                "torch.autograd.grad inside the ineq.record block, where ineq corrects it."
            )
    # By name: whether the backward reads more than scalars that autograd does not track.
    unproven: dict[str, bool] = {}
    for node in filter(is_custom, nodes if order > 1 else ()):
        if (element_count := _count_untracked_elements(node)) > 0:
            name = autograd_nodes.to_operator_name(node)
            unproven[name] = unproven.get(name, False) or element_count > 1
    if has_hooks or unproven:
        function = objective.function if isinstance(objective, ScalarObjective) else None
        with forward_pass.isolate(function and function.f, is_eval=False) as model:
            _compare_with_finite_differences(model, objective, has_hooks, unproven)
    forward_pass.info.cache[key] = True


def check_backward(objective: Objective, nodes: Sequence[Node], values: Iterable[Tensor]) -> None:
    """Differentiate `values` once, so that a missing derivative does not fail in `backward()`."""
    forward_pass, roots = objective.forward_pass, [value for value in values if value.requires_grad]
    key = "backward", frozenset(map(type, nodes)), *(type(root.grad_fn) for root in roots)
    if not roots or key in forward_pass.info.cache:
        return
    ancestors = find_ancestor_nodes(roots, forward_pass.tracker.external)
    leaves = [(node, 0) for node in ancestors if autograd_nodes.get_leaf_tensor(node) is not None]
    try:
        with torch_private.suspend_fx_tracing():
            compute_gradients(torch.stack([root.sum() for root in roots]).sum(), leaves)
    except RuntimeError as error:
        if "memory" in str(error):
            raise
        custom = ", ".join(find_custom_functions(nodes))
        raise IneqError(
            f"A penalty needs a second derivative, which autograd could not compute: "
            f"{str(error).split('. Hint')[0].rstrip('.')}. "
            + (f"The model or the loss uses the custom function {custom}. " if custom else "")
            + "Write that operation with operators that torch can differentiate twice, or use "
            "kind='adversarial', which needs only first derivatives."
        ) from error
    forward_pass.info.cache[key] = True


class _UntrackedReadMode(TorchFunctionMode):
    """Finds the largest floating-point tensor that a backward function reads outside the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.element_count, self._constants = 0, dict[int, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [t for t in pytree.flatten_tensors((args, kwargs)) if t.is_floating_point()]
        result = func(*args, **kwargs or {})
        outputs, name = pytree.flatten_tensors(result), getattr(func, "__name__", "")
        floating = [output for output in outputs if output.is_floating_point()]
        if reads_values(func) and (floating or name in ("numpy", "item", "tolist", "data_ptr")):
            is_cut = not any(output.requires_grad for output in floating)
            for tensor in inputs:
                if is_cut if tensor.requires_grad else id(tensor) not in self._constants:
                    self.element_count = max(self.element_count, _count_varying_elements(tensor))
        self._constants.update((id(t), t) for t in floating if not t.requires_grad)
        return result


def _count_varying_elements(tensor: Tensor) -> int:
    """A mask is piecewise constant. A uniform one may come from zero weights, so it is a scalar."""
    is_mask = not tensor.requires_grad and ((tensor == 0) | (tensor.abs() == 1)).all()
    return int(len(tensor.unique()) == 1) if is_mask else tensor.numel()


@torch.enable_grad()
def _count_untracked_elements(node: Node) -> float:
    """0 proves that the backward of a custom function is differentiable in all that it reads."""
    mode = _UntrackedReadMode()
    try:
        with CleanupStack():
            outputs = autograd_nodes.get_output_metadata(node)
            ones = (torch.ones(t.shape, dtype=t.dtype, device=t.device) for t in outputs)
            cotangents = [t.requires_grad_().clone() if t.is_floating_point() else t for t in ones]
            torch_private.push_mode(mode)
            gradients = pytree.flatten_tensors(node.apply(*cotangents))
    except Exception:
        return torch.inf
    # A gradient with no graph comes from a kernel that the mode did not see, unless it is 0.
    is_opaque = any(not gradient.requires_grad and gradient.any() for gradient in gradients)
    return torch.inf if is_opaque else mode.element_count


def _compare_with_finite_differences(
    model: IsolatedModel, objective: Objective, has_hooks: bool, unproven: dict[str, bool]
) -> None:
    batch_size = objective.forward_pass.batch_size
    # A graph or a packed sequence runs only as a whole.
    for indices in [index % batch_size for index in range(4)], [*range(batch_size)]:
        try:
            refusal = _run_finite_differences(model, objective, indices, has_hooks, unproven)
            break
        except IneqError as error:
            cause = error
    else:
        culprit = f"the custom function {', '.join(unproven)}" if unproven else "a gradient hook"
        raise IneqError(
            f"The model uses {culprit}, and its derivatives could not be checked against finite "
            f"differences in float64 ({cause}). Replace it with ordinary torch operators. In "
            "training, kind='adversarial' needs only first derivatives."
        ) from cause
    if refusal:
        raise refusal


def _run_finite_differences(
    model: IsolatedModel,
    objective: Objective,
    indices: list[int],
    has_hooks: bool,
    unproven: dict[str, bool],
) -> IneqError | None:
    """Return the error for a wrong derivative. Raise one if the model cannot run on `indices`."""
    forward_pass, generator = objective.forward_pass, torch.Generator().manual_seed(0)
    batch = forward_pass.batch.select(indices).detach(copy=True)
    batch = batch.to(forward_pass.device, torch.float64)
    inputs = pytree.flatten_tensors(batch.arguments)
    theta = model.get_parameter_copies(torch.float64)

    def draw_like(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)

    # A layer that is initialized to zero would hide all layers before it.
    tensors = *theta.values(), *(inputs[index] for index in batch.x_leaf_indices)
    start = [tensor.detach() if tensor.any() else draw_like(tensor) / 100 for tensor in tensors]
    direction = [draw_like(tensor) * tensor.square().mean().sqrt() for tensor in start]

    def evaluate(step: float) -> tuple[Tensor, Callable[..., Tensor]]:
        """A scalar function of the output, and a function that computes its gradient."""
        point = [t.add(d, alpha=step) for t, d in zip(start, direction, strict=True)]
        leaves = {name: model.wrap_as_parameter(name, point[k]) for k, name in enumerate(theta)}
        x = {i: point[k].requires_grad_() for k, i in enumerate(batch.x_leaf_indices, len(theta))}
        new_inputs = (x.get(index, tensor) for index, tensor in enumerate(inputs))
        shifted = replace(batch, arguments=pytree.unflatten_tensors(batch.arguments, new_inputs))
        rerun = run_isolated_forward(model, shifted, torch.float64, leaves)
        generator.manual_seed(1)
        if isinstance(objective, ScalarObjective) and objective.function:
            y = pytree.select_samples(objective.y, indices, forward_pass.batch_size)
            value = objective.function.evaluate(rerun, rerun.output, y, rerun.batch_size).sum()
        else:
            outputs = [t for t in pytree.flatten_tensors(rerun.output) if t.requires_grad]
            value = torch.stack([(output * draw_like(output)).sum() for output in outputs]).sum()
        edges = [get_edge(tensor) for tensor in (*leaves.values(), *x.values())]

        def differentiate(root: Tensor, with_hooks: bool = False, **options: Any) -> Tensor:
            with nullcontext() if with_hooks else rerun.open_backward_scope([root], ()):
                gradients = compute_gradients(root, edges, **options)
            return torch.cat([gradient.flatten() for gradient in gradients])

        return value, differentiate

    v = torch.cat([part.flatten() for part in direction])
    value, differentiate = evaluate(0)
    neighbors = {step: evaluate(step) for step in (_STEP, -_STEP)}
    gradient = differentiate(value, create_graph=bool(unproven))
    quotients = [(other - value).item() / step for step, (other, _) in neighbors.items()]

    def compute_error(gradient: Tensor) -> float:
        return min(abs(gradient.dot(v).item() - quotient) for quotient in quotients)

    error = compute_error(gradient)
    is_first_correct = bool(error <= _TOLERANCE * (gradient * v).norm())
    suspects_hook = has_hooks and not is_first_correct
    if suspects_hook and compute_error(differentiate(value, with_hooks=True)) < error / 10:
        return IneqError(
            "The model's derivative comes from a gradient hook, as in an equilibrium layer, and "
            "ineq suspends all hooks. Unroll the solver, or move the hook into a custom function."
        )
    is_second_correct = False
    with suppress(IneqError):  # Autograd has no second derivative.
        product = differentiate(gradient.dot(v)) if gradient.requires_grad else 0 * v
        is_second_correct = bool(unproven) and any(
            matches_finite_difference(product, gradient, differentiate_other(other), step)
            for step, (other, differentiate_other) in neighbors.items()
        )
    # A function in a recorded loss cannot be run again.
    failed = unproven.keys() - find_custom_functions(find_ancestor_nodes([value]))
    if not is_second_correct:
        # A scalar beside a first derivative that differs on purpose is a coefficient, as in
        # gradient reversal.
        failed |= {n for n, reads_tensor in unproven.items() if reads_tensor or is_first_correct}
    return make_second_derivative_error(sorted(failed)) if failed else None


def find_custom_functions(nodes: Iterable[Node]) -> list[str]:
    return sorted({*map(autograd_nodes.to_operator_name, filter(is_custom, nodes))})


def matches_finite_difference(product: Tensor, before: Tensor, after: Tensor, step: float) -> bool:
    """Whether a Hessian-vector product is the difference quotient of two float64 gradients."""
    rounding = 100 * torch.finfo(before.dtype).eps * before.norm() / abs(step)
    error = ((after - before) / step - product).norm()
    return bool(error <= _TOLERANCE * product.norm() + rounding)


def make_second_derivative_error(custom: Collection[str]) -> IneqError:
    return IneqError(
        f"The model or f uses the custom function {', '.join(custom)}, whose second derivative "
        "could not be confirmed by finite differences. Compute its backward from saved inputs or "
        "outputs, with operators that torch can differentiate. In training, kind='adversarial' "
        "needs only first derivatives."
    )
