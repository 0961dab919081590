"""Repeat a forward pass at x + δ, from the state that the first pass started from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ineq import pytree, torch_private
from ineq.autograd_nodes import Edge
from ineq.capture.batch import Batch, call_model
from ineq.capture.dispatch_modes import Generators, get_default_generator
from ineq.capture.forward_pass import ForwardPass
from ineq.capture.function_modes import TracingMode
from ineq.capture.input_tracker import InputTracker, select_layer_outputs
from ineq.capture.model_info import ModelInfo
from ineq.capture.model_state import ModelState, save_random_state
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, wrap_user_errors

type Deltas = Mapping[Edge, Tensor]  # By the edges of x in the first pass.

# These kernels read at most the shape of their tensor argument.
_INPUT_INDEPENDENT_DRAWS = {"bernoulli_", "uniform_", "normal_", "exponential_", "randperm"}
_INPUT_INDEPENDENT_DRAWS |= {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like"}


class PerturbingTracker(InputTracker):
    """Adds δ to each tensor of x that `first` tracked."""

    def __init__(self, first: InputTracker, deltas: Deltas, mode: TracingMode) -> None:
        super().__init__(mode, first.input_modules)
        self.pending, self._deltas = list(first.sources), deltas

    def track_x(self, original: Tensor, copy: bool = True) -> Tensor:
        return self._add_delta(None, original)

    def _track_output(self, name: str, output: Any, inputs: Any, versions: dict[int, int]) -> Any:
        tensors = select_layer_outputs(output)
        copies = {id(tensor): self._add_delta(name, tensor) for tensor in tensors}
        for tensor in tensors:
            self._add_alias(tensor, copies[id(tensor)], versions)
        return pytree.map_tensors(lambda t: copies.get(id(t), t), output)

    def _add_delta(self, layer: str | None, tensor: Tensor) -> Tensor:
        if layer not in (layers := [source.layer for source in self.pending]):
            raise make_mismatch_error(f"{_describe_x(layer)} occurs more often")
        source = self.pending.pop(layers.index(layer))
        if tensor.shape != source.value.shape:
            shapes = f"{list(tensor.shape)}, not {list(source.value.shape)}"
            raise make_mismatch_error(f"{_describe_x(layer)} has shape {shapes}")
        copy = tensor.clone()  # It has the strides of the first pass, on which dropout depends.
        return copy.add_(self._deltas[source.edge]) if source.edge in self._deltas else copy

    def check_complete(self) -> None:
        for source in self.pending:
            raise make_mismatch_error(f"{_describe_x(source.layer)} does not occur")


def _describe_x(layer: str | None) -> str:
    return "the input x" if layer is None else f"the output of layer {layer!r}"


def make_mismatch_error(difference: str) -> IneqError:
    return IneqError(
        f"The perturbed pass differs from the first pass: {difference}. "
        "Call the model once in each pass, with the same arguments."
    )


class RandomState(NamedTuple):
    """Of the global generators."""

    generators: Generators
    restore_others: Callable[[], None] | None  # Python's and NumPy's, if the pass can use them.

    def restore(self) -> None:
        for device, generator in self.generators.items():
            get_default_generator(device).set_state(generator.get_state())
        if self.restore_others:
            self.restore_others()


def prepare_repeat(cleanup: CleanupStack, state: ModelState, random_state: RandomState) -> None:
    """Return to these states. When `cleanup` exits, the current ones apply again."""
    for generator in map(get_default_generator, random_state.generators):
        cleanup.callback(generator.set_state, generator.get_state())
    if random_state.restore_others:
        cleanup.callback(save_random_state())
    state.install(cleanup)
    random_state.restore()
    cleanup.patch(torch_private.get_stance_patches())


def run_first_order_forward(info: ModelInfo, batch: Batch) -> ForwardPass:
    """In the model's current mode, with torch's own kernels and with checkpointing."""
    tracker = InputTracker(TracingMode(is_second_order=False), batch.input_modules)
    with CleanupStack() as cleanup:
        cleanup.patch(torch_private.get_stance_patches())
        output = _call_tracked(cleanup, info, batch, tracker, info.requires_tracing_mode(batch))
    tracker.finish(info, output)
    return ForwardPass(info, batch, output, info.trainable, tracker)


def run_perturbed_forward(cleanup: CleanupStack, first: ForwardPass, deltas: Deltas) -> ForwardPass:
    """Call `prepare_repeat` first."""
    info, batch, is_second_order = first.info, first.batch, first.mode.is_second_order
    tracker = PerturbingTracker(first.tracker, deltas, TracingMode(is_second_order))
    # A replacement may draw other dropout masks than the fused kernel.
    uses_mode = first.tracker.has_aliases or (is_second_order and not info.has_no_replaced_ops)
    output = _call_tracked(cleanup, info, batch, tracker, uses_mode)
    tracker.check_complete()
    return ForwardPass(info, batch, tracker.mode.resolve_aliases(output), info.trainable, tracker)


def _call_tracked(
    cleanup: CleanupStack, info: ModelInfo, batch: Batch, tracker: InputTracker, uses_mode: bool
) -> Any:
    tracker.patch_modules(cleanup)
    call = partial(tracker.mode.call, call_model) if uses_mode else call_model
    with wrap_user_errors("The model failed on x", "Check that model(x) runs."):
        return call(info.model, *tracker.track_arguments(batch))


class RandomReplayMode(torch_private.DispatchMode):
    """Makes a second pass reuse the draws of the first, in a trace, which has no random state."""

    def __init__(self) -> None:
        super().__init__()
        self.is_replaying, self._draws = False, list[Any]()

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        run: Callable[[], Any] = partial(kernel, *args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded not in kernel.tags:
            return run()
        name, tensors = kernel.overloadpacket.__name__, pytree.flatten_tensors(args)
        if name in _INPUT_INDEPENDENT_DRAWS and len(tensors) < 2:
            if not self.is_replaying:
                self._draws.append((result := run()).clone())
                return result
            draw = self._draws.pop(0)
            return args[0].copy_(draw) if name.endswith("_") else draw
        if name == "native_dropout" and args[1] < 1 and args[2] is not False:
            if not self.is_replaying:
                self._draws.append((result := run())[1])
                return result
            mask = self._draws.pop(0)
            return args[0] * mask / (1 - args[1]), mask.clone()
        generator = get_default_generator(tensors[0].device if tensors else torch.device("cpu"))
        with torch_private.suspend_fx_tracing():
            state = generator.get_state()
        result = run()  # Attention draws nothing without dropout.
        with torch_private.suspend_fx_tracing():
            if not torch.equal(state, generator.get_state()):
                raise NotImplementedError(f"The random numbers of {name} cannot be replayed.")
        return result
