"""Differentiable gradient penalties: `penalty` and `Regularized`."""

__lazy_modules__ = ["ineq.api.compile"]  # It imports dynamo, which takes a second.

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from numbers import Real
from operator import attrgetter, is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ineq import pytree, torch_private
from ineq.api.compile import Compiler, Step
from ineq.api.entry_point import api_entry_point
from ineq.capture import batch as batches
from ineq.capture.batch import Batch, InputSelector, Kwargs, ModuleSelector, UnbatchedKwargs
from ineq.capture.dispatch_modes import clone_generators
from ineq.capture.forward_pass import run_training_forward
from ineq.capture.loss_function import Function, LossFunction, make_loss_function
from ineq.capture.loss_reduction import LossReduction
from ineq.capture.model_info import SEQUENCE_LAYERS, ModelInfo, inspect_model
from ineq.capture.model_state import ModelState, save_random_state
from ineq.capture.objective import Objective, ScalarObjective, evaluate_objective
from ineq.capture.perturbed_pass import RandomState, run_first_order_forward
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, wrap_user_errors
from ineq.execution import direct_step, penalty_driver, penalty_options
from ineq.execution.adversarial import compute_adversarial_penalty
from ineq.execution.penalty_groups import compute_second_order_penalties
from ineq.execution.penalty_options import KINDS, PenaltyConstant, PenaltyKind, PenaltyOptions

# The options that are attributes of `Regularized`.
_OPTION_NAMES = ["target", "radius", "norm", "one_sided", "projections", "loss_reduction"]
_OPTION_NAMES += ["constant", "rtol"]
_get_option_values = attrgetter(*_OPTION_NAMES)
_backends: list[Any] = []
_compilers = WeakKeyDictionary[nn.Module, dict[int, Any]]()  # Not an attribute, which is copied.


@api_entry_point
def penalty(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    f: Function | None = None,
    loss_reduction: LossReduction | None = None,
    kind: PenaltyKind = "input",
    target: float | Tensor | None = None,
    one_sided: bool = False,
    projections: int | None = None,
    radius: float | Tensor | None = None,
    norm: float = 2,
    reduction: penalty_options.PenaltyReduction = "mean",
    parameters: ModuleSelector = None,
    constant: PenaltyConstant = "published",
    rtol: float | None = None,
    wrt: InputSelector = None,
    at: ModuleSelector = None,
    shared: UnbatchedKwargs = None,
) -> Tensor:
    """A scalar to add to a loss, computed in the mode that the model is in.

    Args:
        f: As in `check`. Without it, squares are summed over the output's components.
        kind: "input" is mean ‖∇ₓf‖², "parameter" mean ‖∇_θ f‖², "bound" mean C·‖∇ₓf‖² with C held
            fixed, and "batch" ‖∇_θ mean f‖². θ is the parameters that require a gradient.
            "adversarial" is mean f(x + δ) - f(x), where δ follows each sample's gradient and is
            held fixed. It takes a second forward pass, and no second derivative.
        target: Makes "input" mean (‖∇ₓf‖ - target)², as in WGAN-GP.
        one_sided: Penalise only norms above the target.
        projections: With no f, an unbiased estimate from this many random directions of the
            output, in place of one backward pass for each component.
        radius: The norm of each sample's δ, in the units of x. By default, 0.05 times the root
            mean square distance of the batch's samples from their mean.
        norm: The norm that `radius` refers to, 2 or `math.inf`. For `math.inf`, the default radius
            is divided by the square root of the number of entries in a sample.
        reduction: "none" gives the value of each sample.
        loss_reduction, parameters, constant, rtol, wrt, at, shared: As in `check`.

    >>> import ineq
    >>> model, x = ineq.MLP([4, 16, 1], "tanh"), torch.randn(8, 4)
    >>> loss = model(x).square().mean() + 10 * ineq.penalty(model, x, target=1.0)
    >>> loss.backward()
    """
    options = PenaltyOptions([kind], target, one_sided, projections, parameters, constant, rtol)
    options = replace(
        options, reduction=reduction, loss_reduction=loss_reduction, radius=radius, norm=norm
    )
    options.validate(has_f=f is not None)
    info = inspect_model(model)
    batch = _prepare_batch(info, x, y, shared, wrt, at)
    objective, terms = _run_step(info, batch, make_loss_function(f, y), options)
    return penalty_driver.add_zero_dependency(terms[kind], objective.forward_pass)


class Regularized(nn.Module):
    """`loss(model(x), y)` plus weighted penalties, which share its forward pass.

    The weights, and the options other than `parameters`, are attributes that a schedule can change.
    After each call `output` holds the model's output on x, and `parts` the loss and each penalty
    before its weight, all detached.

    Args:
        input, parameter, batch, bound, adversarial: The weights of the kinds of `penalty`. With a
            mean loss, `adversarial=w` gives (1 - w) loss(x) + w loss(x + δ). Start with 0.5.
        projections: Makes `input` the squared Jacobian norm of the model's output, estimated from
            this many random directions. The other kinds still differentiate the loss.
        f: What the penalties differentiate, if not the loss. It gets y if it takes two arguments.
        loss_reduction, target, one_sided, radius, norm, parameters, constant, rtol, wrt, at: As in
            `penalty`.

    >>> import ineq
    >>> objective = ineq.Regularized(ineq.MLP([4, 16, 3]), nn.CrossEntropyLoss(), input=0.1)
    >>> objective(torch.randn(8, 4), torch.randint(3, (8,))).backward()
    >>> list(objective.parts)
    ['loss', 'input']
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Function,
        *,
        input: float = 0.0,
        parameter: float = 0.0,
        batch: float = 0.0,
        bound: float = 0.0,
        adversarial: float = 0.0,
        f: Function | None = None,
        loss_reduction: LossReduction | None = None,
        target: float | Tensor | None = None,
        one_sided: bool = False,
        projections: int | None = None,
        radius: float | Tensor | None = None,
        norm: float = 2,
        parameters: ModuleSelector = None,
        constant: PenaltyConstant = "published",
        rtol: float | None = None,
        wrt: InputSelector = None,
        at: ModuleSelector = None,
    ) -> None:
        super().__init__()
        info = inspect_model(model)
        self.model, self.loss, self.f = model, loss, f
        self.input, self.parameter, self.batch, self.bound = input, parameter, batch, bound
        self.adversarial, self.radius, self.target, self.wrt = adversarial, radius, target, wrt
        # By name, or the state dict would have those layers twice.
        self.at = list(info.resolve_modules(at))
        names = None if parameters is None else list(info.resolve_parameters(parameters))
        self.norm, self.one_sided, self.projections = norm, one_sided, projections
        self.loss_reduction, self.constant, self.rtol = loss_reduction, constant, rtol
        self._options = PenaltyOptions(KINDS, parameters=names)
        self._validate_options()
        self._get_weights()
        self._function = LossFunction(loss if f is None else f)
        self._last: dict[str, Any] = {"output": None, "parts": {}, "direct_key": None}

    @property
    def output(self) -> Any:
        return self._last["output"]

    @property
    def parts(self) -> dict[str, Tensor]:
        return self._last["parts"]

    def forward(self, x: Any, y: Any = None, *, shared: UnbatchedKwargs = None) -> Tensor:
        if torch.compiler.is_compiling():  # Dynamo must not see the weights, which may change.
            return torch.compiler.disable(self._compute_total)(x, y, shared, _register_backend())
        return self._compute_total(x, y, shared, None)

    def _compute_total(self, x: Any, y: Any, shared: Any, backend: int | None) -> Tensor:
        weights = self._get_weights()
        if weights:
            self._update_options([*weights])
            is_simple = backend is None and shared is None and self._is_input_penalty_of_loss()
            key = direct_step.describe_step(self.model, self._function, x, y) if is_simple else None
            if key and key == self._last["direct_key"]:
                arguments = self.model, self._function, x, y, self._options
                output, loss, term = direct_step.run_direct_step(*arguments)
                parts = {"loss": loss, "input": term}
                total = torch.add(loss, term, alpha=weights["input"])
            else:
                output, total, parts = self._run_with_penalties(x, y, shared, weights, backend, key)
        else:
            output, total = self._run_without_penalties(x, y, shared or {}, backend)
            parts = {"loss": total}
        self._last["output"] = pytree.map_tensors(Tensor.detach, output)
        self._last["parts"] = {name: value.detach() for name, value in parts.items()}
        return total

    def extra_repr(self) -> str:
        return ", ".join(f"{kind}={weight:g}" for kind, weight in self._get_weights().items())

    @api_entry_point
    def _run_with_penalties(
        self, x: Any, y: Any, shared: Any, weights: dict[str, float], backend: int | None, key: Any
    ) -> tuple[Any, Tensor, dict[str, Tensor]]:
        info, options = inspect_model(self.model), self._options
        batch = _prepare_batch(info, x, y, shared, self.wrt, self.at)
        f_batch = batch if self.f is None or self._function.accepts_y else replace(batch, y=None)
        if backend is not None and torch.is_grad_enabled() and info.parameters:
            tracked = _select_tracked_inputs(info, batch, options)
            compilers = _compilers.setdefault(self, {})
            if backend not in compilers:
                compilers[backend] = Compiler(_backends[backend])
            step = Step(info, tracked, self.loss, self._function, f_batch.y, options, weights)
            if (outputs := compilers[backend].run(step)) and step.total is not None:
                return outputs[0], step.total, step.parts
        objective, terms = _run_step(info, f_batch, self._function, options)
        if key and direct_step.can_run_directly(objective, x, y):
            self._last["direct_key"] = key
        output, (loss,) = objective.forward_pass.output, objective.roots
        if self.f is not None or batch.y_requires_grad:
            with wrap_user_errors("The loss failed", "It is called as loss(output, y)."):
                loss = self.loss(output) if batch.y is None else self.loss(output, batch.y)
        total = loss if torch.is_grad_enabled() else loss.detach()
        for kind, weight in weights.items():
            total = torch.add(total, terms[kind], alpha=weight)
        return output, total, {"loss": loss, **terms}

    def _run_without_penalties(self, x: Any, y: Any, shared: Any, backend: int | None) -> Any:
        """Return the output and the loss. x needs no batch dimension and may be any model input."""
        arguments = (x,)
        if isinstance(x, Mapping) and batches.accepts_arguments(self.model, **x, **shared):
            arguments = (Kwargs(x),)
        elif type(x) in (tuple, list) and batches.accepts_arguments(self.model, *x, **shared):
            arguments = tuple(x)
        with suppress(IneqError):
            batch = _prepare_batch(inspect_model(self.model), arguments, y, shared)
            arguments = pytree.map_tensors(Tensor.clone, batch.arguments)
            y, shared = batch.y, batch.unbatched_kwargs
        run = _run_plain_step if backend is None else _compile_plain_step(backend)
        with wrap_user_errors("The model or the loss failed", "Check that loss(model(x), y) runs."):
            return run(self.model, arguments, shared, self.loss, y)

    def _update_options(self, kinds: list[str]) -> None:
        """A schedule may have changed any public attribute."""
        if self._function.f is not (f := self.loss if self.f is None else self.f):
            self._function = LossFunction(f)
        if not all(map(is_, _get_option_values(self), _get_option_values(self._options))):
            if self.loss_reduction != self._options.loss_reduction:
                self._last["direct_key"] = None
            self._validate_options()
        if self._options.kinds != kinds:
            self._options = replace(self._options, kinds=kinds)

    def _is_input_penalty_of_loss(self) -> bool:
        has_other_x = self.wrt is not None or self.at or self._options.projections
        return self._options.kinds == ["input"] and self.f is None and not has_other_x

    def _validate_options(self) -> None:
        values = {name: getattr(self, name) for name in _OPTION_NAMES}
        options = replace(self._options, kinds=KINDS, **values)
        options.validate(has_f=True, can_project=self.f is None)
        self._options = options

    def _get_weights(self) -> dict[str, float]:
        weights = {}
        for kind in KINDS:
            if type(weight := getattr(self, kind)) is float and weight == 0:
                continue
            if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.requires_grad:
                weight = weight.item()
            if not (isinstance(weight, (float, Real)) and 0 <= float(weight) < math.inf):
                raise IneqError(f"The weight {kind}={weight!r} must be a finite number, 0 or more.")
            if weight:
                weights[kind] = float(weight)
        return weights


def _run_plain_step(model: nn.Module, arguments: Any, shared: Any, loss: Function, y: Any) -> Any:
    output = batches.call_model(model, arguments, shared)
    return output, loss(output) if y is None else loss(output, y)


@cache
def _compile_plain_step(backend: int) -> Any:
    return torch.compile(_run_plain_step, backend=_backends[backend])


@torch_private.assume_constant_result
def _register_backend() -> int:
    """Dynamo calls this while it traces, and stores the result as a constant."""
    backend = torch_private.get_current_backend()
    if backend not in _backends:
        _backends.append(backend)
    return _backends.index(backend)


def _select_tracked_inputs(info: ModelInfo, batch: Batch, options: PenaltyOptions) -> Batch:
    """x requires a gradient if the penalty needs it, or to detect mixing before the first layer."""
    if options.needs_x:
        batches.check_has_x(info.model, batch)
        return batch
    starts_with_linear = isinstance(info.modules[:2][-1][1], nn.Linear)
    # Before a linear layer, the tracing mode detects where x enters, at less cost.
    is_traced = info.requires_tracing_mode(batch) and info.has_only_builtin_modules
    may_mix = "parameter" in options.kinds and not (starts_with_linear and is_traced)
    requires_grad = may_mix or info.find_modules(SEQUENCE_LAYERS)
    return batch if requires_grad else replace(batch, x_leaf_indices=())


def _run_step(
    info: ModelInfo, batch: Batch, function: LossFunction | None, options: PenaltyOptions
) -> tuple[Objective, dict[str, Tensor]]:
    """The forward pass, f on it, and the penalties. They need a graph even under `no_grad`."""
    options.validate_model(info)
    batch = _select_tracked_inputs(info, batch, options)
    is_differentiable = torch.is_grad_enabled()
    with CleanupStack() as cleanup:
        cleanup.enable_grad()
        is_adversarial = "adversarial" in options.kinds
        generators = None
        if is_adversarial or "bound" in options.kinds:  # They repeat the pass.
            inputs = pytree.flatten_tensors(batch.arguments)
            generators = clone_generators([*info.parameters.values(), *inputs])
        if is_adversarial:
            f = None if function is None or function.is_torch_loss else function.f
            is_builtin = f is None and info.has_only_builtin_modules
            state, restore_others = ModelState(info, f), None if is_builtin else save_random_state()
            state.track_checkpoints(cleanup)
            state.discard_updates(cleanup)
        batch = batch if is_differentiable else batch.detach(copy=True)
        if options.is_second_order:
            forward_pass = run_training_forward(info, batch, options.needs_x)
        else:
            forward_pass = run_first_order_forward(info, batch)
        if info.sharding and options.is_second_order:
            info = info.gather_weights(cleanup)
            forward_pass = replace(forward_pass, info=info, parameters=info.trainable)
        y = pytree.map_tensors(Tensor.detach, batch.y)
        objective = evaluate_objective(forward_pass, function, y)
        torch.set_grad_enabled(is_differentiable)
        names = options.select_parameters(info)
        terms = compute_second_order_penalties(objective, options, names, generators)
        if is_adversarial:
            assert isinstance(objective, ScalarObjective) and generators
            torch.set_grad_enabled(True)  # Both passes must select the same kernels.
            random_state = RandomState(generators, restore_others)
            value = compute_adversarial_penalty(objective, options, state, random_state)
            if info.sharding and options.is_second_order:  # FSDP did not see the second pass.
                info.sharding.gather_in_backward([value])
            terms["adversarial"] = value if is_differentiable else value.detach()
        return objective, terms


def _prepare_batch(
    info: ModelInfo, x: Any, y: Any, shared: Any, wrt: Any = None, at: Any = None
) -> Batch:
    """Validate the inputs, and convert them to the model's device and dtype."""
    batch = batches.make_batch(x, y, wrt, info.resolve_modules(at), shared)
    first = next((p for p in info.parameters.values() if p.is_floating_point()), None)
    # FSDP converts inputs itself, and its shards may have another device and dtype.
    return batch if first is None or info.sharding else batch.to(first.device, first.dtype)
