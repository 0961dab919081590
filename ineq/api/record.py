"""`record`: penalties on the user's own forward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from numbers import Integral
from threading import get_ident
from typing import Any, Self

import torch
from torch import Tensor, nn

from ineq import cleanup, pytree, torch_private
from ineq.api.entry_point import api_entry_point
from ineq.autograd_nodes import get_edge
from ineq.capture.batch import Batch, InputSelector, Kwargs, ModuleSelector, check_has_x, select_x
from ineq.capture.dispatch_modes import clone_generators, get_default_generator
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.function_modes import TracingMode
from ineq.capture.input_tracker import InputTracker
from ineq.capture.loss_reduction import LossReduction
from ineq.capture.model_info import inspect_model
from ineq.capture.model_state import ModelState, save_random_state
from ineq.capture.objective import wrap_loss
from ineq.capture.perturbed_pass import (
    PerturbingTracker,
    RandomState,
    make_mismatch_error,
    prepare_repeat,
)
from ineq.capture.recorded_batch import infer_batch_layout
from ineq.capture.recording_mode import RecordingMode
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, make_disconnected_error
from ineq.execution import penalty_driver, penalty_options
from ineq.execution.penalty_options import PenaltyConstant, PenaltyKind, PenaltyOptions
from ineq.execution.perturbation import check_spread, compute_perturbation

type Arguments = tuple[Any, ...]  # The last item is the `Kwargs`.


def record(
    model: nn.Module,
    *,
    at: ModuleSelector = None,
    wrt: InputSelector = None,
    batch_size: int | None = None,
    second_order: bool = True,
) -> "Recording":
    """A context manager around one call of the model, and the loss that is computed from it.

    Args:
        at, wrt: What x is, as in `check`. Of several floating-point arguments, `wrt` must name it.
        batch_size: The number of samples, if x and the output do not show it.
        second_order: False keeps fused kernels and activation checkpointing in the block. The
            recording then supports `perturb`, but not `penalty`.

    >>> import ineq
    >>> model, x = ineq.MLP([4, 16, 1], "tanh"), torch.randn(8, 4)
    >>> with ineq.record(model) as step:
    ...     loss = model(x).square().mean()
    >>> (loss + 0.1 * step.penalty(loss)).backward()
    """
    if not (batch_size is None or (isinstance(batch_size, Integral) and batch_size > 0)):
        raise IneqError(f"batch_size is {batch_size!r}. Give a positive integer, or None.")
    return Recording(model, at, wrt, batch_size and int(batch_size), second_order)


class Recording:
    def __init__(
        self,
        model: nn.Module,
        at: ModuleSelector,
        wrt: InputSelector,
        batch_size: int | None,
        is_second_order: bool,
    ) -> None:
        self._info = cleanup.restore_state_on_interrupt(inspect_model)(model)
        self._at = self._info.resolve_modules(at)
        self._wrt, self._batch_size, self._is_second_order = wrt, batch_size, is_second_order
        self._x_versions: list[tuple[Tensor, int]] = []  # Before the call.
        self._batch: Batch | None = None
        self._output: Any = None
        self._paths: list[list[pytree.Path]] = []  # Of the call's tensors, before and after it.
        self._constant_x: list[Tensor] = []  # The parts of x that the model got copies of.
        self.cleanup, self._is_used = CleanupStack(), False

    def __enter__(self) -> Self:
        if self._is_used:
            raise IneqError("This recording has been used. Call ineq.record once for each step.")
        try:
            self._start()
            return self
        except BaseException:
            self.cleanup.__exit__()
            raise

    __exit__ = cleanup.InterruptSafeExit()

    def _start(self) -> None:
        self._is_used, self._is_differentiable = True, torch.is_grad_enabled()
        parameters = self._info.parameters.values()
        self._mode = RecordingMode(parameters, self._is_second_order, bool(self._info.sharding))
        is_capturing = (
            any(p.is_cuda for p in parameters) and torch.cuda.is_current_stream_capturing()
        )
        self._generators = {} if is_capturing else clone_generators(parameters)
        self.cleanup.__enter__().enable_grad()
        # The random state at the start of the block, and at the start of the model's call.
        self._block_state = self._call_state = RandomState(self._generators, save_random_state())
        if not is_capturing:
            self._model_state = cleanup.restore_state_on_interrupt(ModelState)(self._info)
            self._model_state.track_checkpoints(self.cleanup)
        if self._info.sharding:  # The block may call `autograd.grad` with `create_graph`.
            self._info.sharding.use_one_thread(self.cleanup)
        self._tracker = InputTracker(self._mode, self._at)
        self._patch_model(self.cleanup, self._tracker, self._record_call)
        torch_private.push_mode(self._mode)

    def _patch_model(self, stack: CleanupStack, tracker: InputTracker, handler: Any) -> None:
        """Until `stack` exits, `handler` runs this thread's outermost calls of the model."""
        model = self._info.model
        with CleanupStack() as setup:
            setup.acquire_lock()  # A check in another thread swaps the model's attributes.
            tracker.patch_modules(stack)
            # `model(...)` includes the hooks, and `model.forward(...)` bypasses them.
            calls = {torch_private.CALL_OVERRIDE: torch_private.get_call_with_hooks(model)}
            calls["forward"] = model.forward
            for name, call in calls.items():
                stack.patch([(model, name, self._intercept(call, tracker, handler))])
            stack.patch(torch_private.get_stance_patches())

    def _intercept(self, call: Any, tracker: InputTracker, handler: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if get_ident() not in tracker.threads or self._mode.is_in_model:
                return call(*args, **kwargs)
            with CleanupStack() as stack:
                stack.acquire_lock()
                stack.patch([(self._mode, "is_in_model", True)])
                return handler(call, (*args, Kwargs(kwargs)), stack)

        return wraps(call)(cleanup.with_deepcopy_target(run, call))

    def _record_call(self, call: Any, arguments: Arguments, stack: CleanupStack) -> Any:
        if self._batch:
            raise IneqError(
                "The model ran twice inside ineq.record, so x is unclear. Record the call that "
                "the penalty is about, and make the other outside the block."
            )
        with torch_private.DisableTorchFunction():
            *positional, keywords = self._track(arguments, stack)
        self._generators = {d: get_default_generator(d).clone_state() for d in self._generators}
        restore_others = None if self._info.has_only_builtin_modules else save_random_state()
        self._call_state = RandomState(self._generators, restore_others)
        self._paths = [pytree.list_tensor_paths(arguments)]
        self._output = call(*positional, **keywords)
        # The model may have written to the containers.
        self._paths.append(pytree.list_tensor_paths(arguments))
        return self._output

    def _track(self, arguments: Arguments, stack: CleanupStack) -> Arguments:
        """The arguments with a differentiable x, in the caller's own containers."""
        tracker, originals = self._tracker, pytree.flatten_tensors(arguments)
        indices, candidates = select_x(arguments, self._wrt, bool(self._at), False)
        # The model may write to the caller's containers.
        snapshot = pytree.unflatten_tensors(arguments, originals)
        self._batch = Batch(snapshot, None, 0, indices, self._at, x_candidates=candidates)
        tensors = list(originals)
        for index, original in enumerate(originals):
            if index in indices:
                tensors[index] = tracker.track_x(original, copy=False)
                self._x_versions.append((original, torch_private.get_version(original)))
                self._constant_x += [] if original.requires_grad else [original]
            elif original.requires_grad:
                tensors[index] = tracker.track_other(original)
            if (copy := tensors[index]) is not original:
                stack.callback(_copy_back, original, copy, torch_private.get_version(copy))
        if not self._batch.has_x:
            self._mode.non_differentiable_inputs.update((id(t), t) for t in tensors[:1])
        tracked = pytree.unflatten_tensors(arguments, tensors)
        return pytree.substitute_in_place(arguments, tracked, stack)

    @api_entry_point
    def penalty(
        self,
        loss: Tensor | None = None,
        *,
        kind: PenaltyKind = "input",
        loss_reduction: LossReduction | None = None,
        target: float | Tensor | None = None,
        one_sided: bool = False,
        projections: int | None = None,
        reduction: penalty_options.PenaltyReduction = "mean",
        parameters: ModuleSelector = None,
        constant: PenaltyConstant = "published",
        rtol: float | None = None,
    ) -> Tensor:
        """As `ineq.penalty`, where f is `loss`: a value for each sample, or their mean or sum.

        Without a loss, squares are summed over the components of the model's output.
        """
        if kind == "adversarial":
            raise IneqError(
                "kind='adversarial' needs a second forward pass, which a recording cannot run. "
                "Compute the loss again inside `with step.perturb(loss):`."
            )
        if not self._is_second_order:
            raise IneqError(
                f"kind={kind!r} needs a second derivative, but the pass was recorded with "
                "second_order=False. Remove that option, or use step.perturb(loss)."
            )
        options = PenaltyOptions([kind], target, one_sided, projections, parameters, constant, rtol)
        options = replace(options, reduction=reduction, loss_reduction=loss_reduction)
        options.validate(has_f=loss is not None)
        is_differentiable = self._is_used and self._is_differentiable and torch.is_grad_enabled()
        with CleanupStack() as stack:
            forward_pass = self._build_forward_pass(stack, loss, options)
            objective, names = wrap_loss(forward_pass, loss), options.select_parameters(self._info)
            torch.set_grad_enabled(is_differentiable)
            terms = penalty_driver.compute_penalties(objective, options, names, self._generators)
            return penalty_driver.add_zero_dependency(terms[kind], forward_pass)

    @api_entry_point
    def perturb(
        self, loss: Tensor, *, radius: float | Tensor | None = None, norm: float = 2
    ) -> AbstractContextManager[None]:
        """A context manager around a second call of the model, in which x is x + δ.

        δ is the perturbation that increases `loss` most, to first order, and is held fixed. The
        block starts from the model's state and the random state that the recorded block started
        from, and its changes to both are discarded.

        Args:
            loss: From the recorded call: a value for each sample, or any scalar.
            radius, norm: As in `ineq.penalty`.

        >>> import ineq
        >>> model, x = ineq.MLP([4, 16, 1], "tanh"), torch.randn(8, 4)
        >>> with ineq.record(model) as step:
        ...     loss = model(x).square().mean()
        >>> with step.perturb(loss):
        ...     perturbed_loss = model(x).square().mean()
        >>> (0.5 * loss + 0.5 * perturbed_loss).backward()
        """
        options = PenaltyOptions(["adversarial"], radius=radius, norm=norm)
        options.validate(has_f=True)
        if self._is_used and not self._generators:
            raise IneqError(
                "step.perturb repeats the random state of the recorded call, which cannot be read "
                "while a CUDA graph is captured. Run this step outside torch.cuda.graph."
            )
        if loss is None:
            raise IneqError("The loss is None. Pass the loss that δ should increase.")
        if self._is_used and self._tracker.threads:
            raise IneqError("step.perturb was called inside the ineq.record block. Call it after.")
        if radius is None and any(torch_private.get_version(t) != v for t, v in self._x_versions):
            raise IneqError(
                "x was changed in place during or after the recorded call, so its spread is "
                "unknown. Pass radius=, or remove the in-place operation."
            )
        with CleanupStack() as stack:
            if self._is_used:
                self._model_state.discard_updates(stack)
            forward_pass = self._build_forward_pass(stack, loss, options)
            deltas, spread = compute_perturbation(forward_pass, loss, radius, norm)
        check_spread(spread)
        # A replacement may draw other dropout masks than the fused kernel.
        mode = TracingMode(self._mode.has_replaced_ops and self._has_drawn_random_numbers())
        tracker = PerturbingTracker(self._tracker, deltas, mode)
        return cleanup.InterruptSafeBlock(
            partial(self._start_perturbed_block, tracker), tracker.check_complete
        )

    def _has_drawn_random_numbers(self) -> bool:
        pairs = ((g, get_default_generator(device)) for device, g in self._generators.items())
        return any(not torch.equal(old.get_state(), new.get_state()) for old, new in pairs)

    def _start_perturbed_block(self, tracker: PerturbingTracker, stack: CleanupStack) -> None:
        self._patch_model(stack, tracker, partial(self._call_perturbed, tracker))
        prepare_repeat(stack, self._model_state, self._block_state)
        if tracker.mode.is_second_order or self._tracker.has_aliases:
            torch_private.push_mode(tracker.mode)

    def _call_perturbed(
        self, tracker: PerturbingTracker, call: Any, arguments: Arguments, stack: CleanupStack
    ) -> Any:
        if self._batch and self._batch.x_leaf_indices:
            recorded, keywords = self._batch.arguments, arguments[-1]
            if len(arguments) != len(recorded) or keywords.keys() != recorded[-1].keys():
                raise make_mismatch_error("the model has other positional or keyword arguments")
            paths = pytree.list_tensor_paths(arguments)
            if {*paths} not in map(set, self._paths):
                names = sorted(".".join(map(str, p)) for p in {*paths} ^ {*self._paths[0]})
                raise make_mismatch_error(f"only one call has a tensor at the paths {names}")
            tensors = dict(zip(paths, pytree.flatten_tensors(arguments), strict=True))
            for path in (self._paths[0][index] for index in self._batch.x_leaf_indices):
                if path not in tensors:
                    raise make_mismatch_error("the model removed x from its container")
                tensors[path] = tracker.track_x(tensors[path])
            perturbed = pytree.unflatten_tensors(arguments, tensors.values())
            arguments = pytree.substitute_in_place(arguments, perturbed, stack)
        self._call_state.restore()
        return call(*arguments[:-1], **arguments[-1])

    def _build_forward_pass(
        self, stack: CleanupStack, loss: Tensor | None, options: PenaltyOptions
    ) -> ForwardPass:
        """Validate `loss`, and suspend the recording until `stack` exits."""
        hint = "Pass a tensor with a value for each sample, or their mean or sum."
        if not isinstance(loss, Tensor | None):
            raise IneqError(f"The loss is a {type(loss).__name__}. {hint}")
        if loss is not None and loss.numel() not in (1, *loss.shape[:1]):
            raise IneqError(f"The loss has shape {list(loss.shape)}. {hint}")
        if self._batch is None and not (self._is_used and self._at):
            raise IneqError(
                "The model did not run inside `with ineq.record(model)`. Call it there, or name in "
                "at= the layer that another of its methods runs."
            )
        tracker, info = self._tracker, self._info
        torch_private.remove_mode(self._mode)  # It is still active inside the block.
        stack.enable_grad()
        # A guard may run the model again, and another loss may read more of x.
        stack.patch([(tracker, "threads", set()), (tracker, "x", tracker.x)])
        tracker.finish(info, (self._output, loss))
        options.validate_model(info)
        info = info.gather_weights(stack) if options.is_second_order else info
        batch = self._batch or Batch((), None, 0, (), self._at)
        if options.needs_x:
            check_has_x(info.model, batch)
        if loss is not None and not loss.requires_grad:
            raise make_disconnected_error()
        forward_pass = ForwardPass(info, batch, self._output, info.trainable, tracker)
        batch_size, batch_dim = infer_batch_layout(forward_pass, loss, self._batch_size)
        if loss is not None and loss.numel() not in (1, batch_size):
            raise IneqError(
                f"The loss has {len(loss)} values, but the batch has {batch_size} samples. "
                "Pass a value for each sample, their mean or sum, or batch_size= to record."
            )
        batch = replace(batch, size=batch_size, batch_dim=batch_dim)
        forward_pass = replace(forward_pass, batch=batch)
        tracker.check_batch_dim(batch, may_be_ragged=True)
        if loss is not None and options.needs_x:
            outputs = [get_edge(t) for t in forward_pass.output_leaves if t.requires_grad]
            inputs = forward_pass.inputs
            self._mode.check_no_untracked_path(self._constant_x, loss, outputs, inputs)
        return forward_pass


def _copy_back(original: Tensor, copy: Tensor, version: int) -> None:
    """Apply the model's in-place changes to the caller's tensor."""
    with torch_private.DisableTorchFunction():
        if torch_private.get_version(copy) != version:
            original.copy_(copy if original.requires_grad else copy.detach())
