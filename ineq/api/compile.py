"""A training step of `Regularized` as one graph, for `torch.compile`.

A compiled graph has no double backward. So dynamo captures the model and the loss, and guards
their dependencies. The penalties then run once on that graph, and every kernel up to the final
gradients is traced for the user's backend. That trace is never differentiated, which would silently
treat saved outputs and LayerNorm's statistics as constants.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ineq import pytree, torch_private
from ineq.autograd_nodes import compute_gradients, get_edge
from ineq.capture.batch import Batch, Kwargs
from ineq.capture.dispatch_modes import clone_generators, get_default_generator
from ineq.capture.forward_pass import ForwardPass, run_isolated_forward
from ineq.capture.function_modes import TracingMode
from ineq.capture.input_tracker import InputTracker
from ineq.capture.isolation import isolate_model
from ineq.capture.loss_function import Function, LossFunction
from ineq.capture.model_info import ModelInfo
from ineq.capture.objective import ScalarObjective, evaluate_objective, wrap_loss
from ineq.capture.perturbed_pass import PerturbingTracker, RandomReplayMode
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError
from ineq.execution.adversarial import average_over_samples
from ineq.execution.penalty_groups import compute_second_order_penalties
from ineq.execution.penalty_options import PenaltyOptions
from ineq.execution.perturbation import check_spread, compute_perturbation
from ineq.validation.separability import resolve_reduction

type Tensors = tuple[Tensor, ...]

_MAX_GRAPH_COUNT = 6  # Each batch shape needs its own graph. Dynamo's recompile limit is 8.
_MAX_KERNELS_PER_OP = 100  # For each captured operation. More indicates a loop over samples.
_tagged_tensors: list[Tensor] = []


class _CompileFallback(Exception):
    """Raised to run this step eagerly."""


@dataclass
class Step:
    """The inputs of one call of `Regularized`, and its results `total` and `parts`."""

    info: ModelInfo
    batch: Batch
    loss: Function
    function: LossFunction
    y_for_f: Any
    options: PenaltyOptions
    weights: dict[str, float]
    total: Tensor | None = None
    parts: dict[str, Tensor] = field(default_factory=dict)


@torch.compiler.allow_in_graph
def _tag_outputs(*tensors: Tensor) -> Tensors:
    """Tag which tensors of a captured graph are the loss, f and the output."""
    _tagged_tensors[:] = [] if torch.compiler.is_compiling() else tensors
    return tuple(tensor.detach() for tensor in tensors)


def _run_model_and_loss(
    model: nn.Module, args: Any, keywords: Any, loss: Any, y: Any, f: Any, y_for_f: Any
) -> Any:
    if not torch.compiler.is_compiling():
        return None
    output = model(*args, **keywords)
    loss_value = loss(output) if y is None else loss(output, y)
    f_value = loss_value if f is None else f(output) if y_for_f is None else f(output, y_for_f)
    _, _, *leaves = _tag_outputs(loss_value, f_value, *pytree.flatten_tensors(output))
    return [pytree.unflatten_tensors(output, leaves)]


class Compiler:
    """Compiles and caches the steps of one `Regularized` for one backend."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self.backend, self.graph_count, self.has_failed = backend, 0, False
        self.step: Any = None
        # Dynamo caches graphs on the code object, so each compiler has its own copy.
        function = FunctionType(_run_model_and_loss.__code__.replace(), globals())
        self._capture = torch.compile(
            function, backend=self._compile_graph, fullgraph=True, dynamic=False
        )

    def run(self, step: Step) -> list[Any] | None:
        """Set the results of `step` and return `[output]`, or return None to run eagerly."""
        batch = step.batch
        device_type = next(iter(step.info.parameters.values())).device.type
        # A loss scale would apply too late for gradients that are computed in the forward pass.
        is_autocast = torch.is_autocast_enabled(device_type)
        is_scaled = is_autocast and torch.get_autocast_dtype(device_type) == torch.float16
        has_tensor_option = pytree.flatten_tensors((step.options.target, step.options.radius))
        is_dynamic = batch.y_requires_grad or has_tensor_option
        is_unsupported = batch.input_modules or "bound" in step.weights
        if self.has_failed or is_scaled or is_dynamic or is_unsupported:
            return None
        arguments = pytree.map_tensors(Tensor.clone, batch.arguments)
        step.batch = replace(batch, arguments=arguments)
        self.step = step
        *args, keywords = arguments if isinstance(arguments[-1], Kwargs) else (*arguments, {})
        call = step.info.model, args, {**keywords, **batch.unbatched_kwargs}
        f = None if step.function.f is step.loss else step.function.f
        try:
            with CleanupStack() as cleanup:
                if self.graph_count >= _MAX_GRAPH_COUNT:
                    cleanup.patch(torch_private.get_stance_patches("eager_on_recompile"))
                return self._capture(*call, step.loss, batch.y, f, step.y_for_f)
        except _CompileFallback:
            return None
        except Exception:
            if self.step is None:  # The capture succeeded, and the compiled graph raised.
                raise
            self.has_failed = True
            return None
        finally:
            self.step = None

    def _compile_graph(self, graph: GraphModule, _: Any) -> Callable[..., Any]:
        self.graph_count += 1
        return partial(self._run_graph, graph, {})

    def _run_graph(self, graph: GraphModule, cache: dict[Any, Any], *inputs: Tensor) -> Any:
        step, self.step = self.step, None
        options, is_adversarial = step.options, "adversarial" in step.weights
        radius = [options.radius] if is_adversarial and options.radius is not None else []
        # A CUDA graph can have no input on the CPU, and a copy from there would synchronize.
        device = next((tensor.device for tensor in inputs if tensor.is_cuda), "cpu")
        values = *step.weights.values(), *radius
        scalars = tuple(torch.full((), v, dtype=torch.float64, device=device) for v in values)
        constants = replace(options, kinds=(*options.kinds,), radius=len(radius), parameters=None)
        key = constants, step.batch.x_leaf_indices
        if key not in cache:
            cache[key] = None
            try:
                traced = _trace_step(step, graph, inputs, scalars)
            except Exception as error:  # In eager mode the step succeeds or raises its own error.
                raise _CompileFallback from error
            try:
                with torch.no_grad(), torch_private.DisableAutocast():
                    cache[key] = self.backend(traced, [t.detach() for t in (*inputs, *scalars)])
            except Exception as error:
                warnings.warn(f"The step runs uncompiled: {error}", stacklevel=1)
        if cache[key] is None:
            raise _CompileFallback
        with torch.no_grad(), torch_private.DisableAutocast():
            total, *results = cache[key](*(t.detach() for t in inputs), *scalars)
        if is_adversarial and not radius:  # In a compiled kernel, an error can abort the process.
            check_spread(results.pop())
        trainable = [t for t in inputs if t.requires_grad]
        step.parts = {name: results.pop(0) for name in ("loss", *step.weights)}
        step.total = _AttachGradients.apply(total, results[: len(trainable)], *trainable)
        return results[len(trainable) :]


def _trace_step(step: Step, graph: GraphModule, inputs: Tensors, scalars: Tensors) -> GraphModule:
    """Trace from `inputs` and `scalars` to the total, its parts, its gradients and the outputs.

    `scalars` is the weights, then the radius if it is given. Otherwise the last result of an
    adversarial step is the batch's spread.
    """
    if not torch_private.is_static_graph(graph):
        raise _CompileFallback
    info, batch, options = step.info, step.batch, step.options
    options.validate_model(info)
    is_adversarial = "adversarial" in options.kinds
    with isolate_model(info.model, step.function.f, is_eval=False) as model:
        eager_pass = run_isolated_forward(model, batch.detach(), model.dtype)
        objective = evaluate_objective(eager_pass, step.function, step.y_for_f)
        assert isinstance(objective, ScalarObjective)
        with eager_pass.open_backward_scope(objective.roots):
            objective = resolve_reduction(objective, options.loss_reduction, options.needs_plan)
    options = replace(options, loss_reduction=objective.reduction)
    if eager_pass.mode.hook_handles or eager_pass.mode.may_hook_nodes:
        raise _CompileFallback
    # The indices in `inputs` of the parameters, and of the batch's leaves.
    by_id = {id(tensor): index for index, tensor in enumerate(inputs)}
    parameter_indices = {name: by_id[id(p)] for name, p in info.trainable.items() if id(p) in by_id}
    batch_ids = [id(tensor) for tensor in pytree.flatten_tensors(batch.arguments)]
    x_ids = {batch_ids[index] for index in batch.x_leaf_indices}
    batch_indices = [by_id[key] for key in batch_ids if key in by_id]
    x_indices = tuple(i for i, index in enumerate(batch_indices) if id(inputs[index]) in x_ids)
    replay = RandomReplayMode()

    def call_graph(tracker: InputTracker, graph_batch: Batch, leaves: list[Tensor]) -> Tensors:
        copies = dict(zip(batch_indices, tracker.track_arguments(graph_batch)[0], strict=True))
        with replay if is_adversarial else nullcontext():
            return tracker.mode.call(graph, *(copies.get(i, t) for i, t in enumerate(leaves)))

    def run_step(*tensors: Tensor) -> list[Tensor]:
        pairs = zip(tensors, inputs, strict=False)
        leaves = [t.detach().requires_grad_(original.requires_grad) for t, original in pairs]
        graph_batch = Batch(tuple(leaves[i] for i in batch_indices), None, batch.size, x_indices)
        tracker = InputTracker(TracingMode(options.is_second_order), {})
        state = [t if t.requires_grad or not is_adversarial else t.clone() for t in leaves]
        versions = list(map(torch_private.get_version, state))
        outputs = call_graph(tracker, graph_batch, leaves)
        loss, f_value, *output_leaves = _tagged_tensors
        parameters = {name: leaves[i] for name, i in parameter_indices.items()}
        forward_pass = ForwardPass(info, graph_batch, output_leaves, parameters, tracker)
        names = tuple(name for name in options.select_parameters(info) if name in parameters)
        objective = wrap_loss(forward_pass, f_value)
        terms = compute_second_order_penalties(objective, options, names, None)
        # The model stores a tensor with a graph, or a zero gradient left the layout unverified.
        if any(t.requires_grad for t in outputs) or forward_pass.mode.has_unverified_layout:
            raise _CompileFallback
        spread = None
        if is_adversarial:
            if len(outputs) > len(output_leaves):  # The second pass would miss a stored tensor.
                raise _CompileFallback
            if versions != list(map(torch_private.get_version, state)):  # A parameter changed.
                raise _CompileFallback
            radius = None if options.radius is None else tensors[-1]
            deltas, spread = compute_perturbation(forward_pass, f_value, radius, options.norm)
            replay.is_replaying, mode = True, TracingMode(options.is_second_order)
            call_graph(PerturbingTracker(tracker, deltas, mode), graph_batch, state)
            increase, reduction = _tagged_tensors[1] - f_value, options.loss_reduction
            terms["adversarial"] = average_over_samples(increase, reduction, batch.size)
        weighted = map(torch.mul, tensors[len(inputs) :], terms.values())
        total = loss + reduce(torch.add, weighted).to(loss.dtype)
        gradients = compute_gradients(total, [get_edge(t) for t in leaves if t.requires_grad])
        results = total, loss, *terms.values(), *gradients, *outputs, spread
        return [t.detach() for t in results if t is not None]

    with CleanupStack() as cleanup:
        cleanup.callback(_tagged_tensors.clear)
        for device, generator in clone_generators(inputs).items():
            cleanup.callback(get_default_generator(device).set_state, generator.get_state())
        traced = make_fx(run_step)(*(t.detach().clone() for t in inputs), *scalars)
    traced.graph.eliminate_dead_code()
    if len(traced.graph.nodes) > _MAX_KERNELS_PER_OP * len(graph.graph.nodes):
        raise _CompileFallback
    traced.recompile()
    return traced


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise IneqError(
                "A compiled Regularized step has no double backward, so create_graph=True would "
                "treat its gradients as constants. Call the uncompiled module."
            )
        return None, None, *(gradient * scale for gradient in ctx.gradients)
