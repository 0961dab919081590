"""The driver of a measurement. It owns the chunks, the copy to the host and the float64 retry."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ineq import op_rules
from ineq.analysis.plan import Plan, PlanOptions
from ineq.analysis.terms import UncheckedClassifier
from ineq.capture import batch as batches
from ineq.capture.batch import Batch, make_batch
from ineq.capture.forward_pass import IsolatedPass, run_isolated_forward
from ineq.capture.isolation import IsolatedModel, isolate_model
from ineq.capture.loss_function import Function, LossFunction, make_loss_function
from ineq.capture.loss_reduction import check_loss_reduction
from ineq.capture.objective import ComputedLoss, Objective, evaluate_objective
from ineq.errors import IneqError, OutOfRangeError
from ineq.execution import chunking, optimal
from ineq.execution.context import ExecutionContext, get_plan
from ineq.execution.cotangents import normalize_objective
from ineq.execution.measurement import Array, Measurement, merge_measurements
from ineq.execution.quantities import GRADIENT_NORMS, JACOBIAN_NORM, OPTIMAL, Quantity
from ineq.options import SolverOptions
from ineq.report.data import ROUNDING
from ineq.validation import derivatives, independence, separability

# With assume_chain, a real violation may hide in the error of a fast result this close to 1.
_NEARLY_TIGHT = 1e-3
_EXACT_CHUNK_SIZE = 64
_MAX_ADVISED_OUTPUTS = 128  # Each takes a backward pass.


def measure(
    model: nn.Module,
    x: Any,
    y: Any,
    f: Function | None,
    quantity: Quantity,
    options: SolverOptions,
    *,
    parameters: Any = None,
    assume_chain: bool = False,
    loss_reduction: str | None = None,
    progress: bool = True,
    first_index: int = 0,
    at: Any = None,
    **batch_options: Any,
) -> Measurement:
    """`first_index` is the index that messages give the first sample of x."""
    function, is_loader = make_loss_function(f, y), isinstance(x, DataLoader)
    check_loss_reduction(loss_reduction, has_f=f is not None)
    if is_loader and y is not None:
        raise IneqError("y was given beside a DataLoader. Make the loader yield (x, y) instead.")
    with isolate_model(model, f) as isolated:
        info = isolated.info
        names = () if quantity is JACOBIAN_NORM else tuple(info.resolve_parameters(parameters))
        driver = _Driver(isolated, function, quantity, names, assume_chain, loss_reduction, options)
        convert: Any = partial(make_batch, at=info.resolve_modules(at), **batch_options)
        accepts_y = is_loader and function is not None and function.accepts_y
        stream = _iter_loader(x, convert, accepts_y) if is_loader else iter([convert(x, y)])
        if (first := next(stream, None)) is None:
            raise batches.make_empty_batch_error()
        batches.check_unambiguous_x(first)
        device, dtype = batches.get_device_and_dtype(model, first)
        isolated.dtype = torch.promote_types(isolated.dtype, dtype)
        if quantity is not GRADIENT_NORMS:
            batches.check_has_x(model, first)
        else:
            isolated.replacements = op_rules.FIRST_ORDER_REPLACEMENTS

        def choose_size(batch: Batch) -> int:
            is_simple = not is_loader and quantity is not OPTIMAL
            if is_simple and chunking.fits_in_one_chunk(isolated, batch, options):
                return batch.size
            select = lambda indices: batch.select(indices).detach().to(device, dtype)  # noqa: E731
            key = (
                quantity,
                options,
                device,
                isolated.configuration,
                chunking.describe_samples(batch),
            )
            cache = {} if quantity is OPTIMAL else info.cache  # That size depends on f too.
            if key not in cache:
                arguments = isolated, batch.size, select, driver.count_elements, options
                cache[key] = chunking.choose_chunk_size(*arguments)
            return cache[key]

        chunks = chunking.iter_chunks(chain([first], stream), choose_size)
        samples = x.sampler if is_loader else range(first.size)
        total = len(samples) if isinstance(samples, Sized) else None
        parts, count = list[tuple[Any, Measurement]](), 0
        for chunk in chunking.show_progress(chunks, total) if progress else chunks:
            batches.check_finite(chunk := chunk.detach().to(device, dtype), first_index + count)
            measurement = driver.measure_chunk(chunk, first_index + count)
            parts.append((slice(count, count := count + chunk.size), measurement))
    return parts[0][1] if len(parts) == 1 else merge_measurements(parts, count)


def _iter_loader(loader: Any, convert: Callable[..., Batch], accepts_y: bool) -> Iterator[Batch]:
    for item in chunking.iterate_with_private_rng(loader):
        items = item if isinstance(item, tuple | list) else (item,)
        if len(items) not in (1, 2):
            raise IneqError(
                f"The DataLoader yields {len(items)} items at a time, so x and y are ambiguous. "
                "Make it yield x or (x, y), with several inputs grouped as ((x1, x2), y)."
            )
        yield convert(items[0], items[1] if len(items) == 2 and accepts_y else None)


@dataclass(frozen=True)
class _Driver:
    model: IsolatedModel
    function: LossFunction | None
    quantity: Quantity
    parameter_names: tuple[str, ...]
    assume_chain: bool
    loss_reduction: str | None
    options: SolverOptions
    weight_norms_sq: dict[Any, Tensor] = field(default_factory=dict)

    def count_elements(self, forward_pass: IsolatedPass) -> int:
        count = chunking.count_activations(forward_pass)
        if self.quantity is not OPTIMAL:
            return count
        y = forward_pass.batch.y
        objective = evaluate_objective(forward_pass, self.function, y, torch.float64)
        return optimal.estimate_sample_elements(objective.component_count, count)

    @np.errstate(all="ignore")
    def measure_chunk(self, batch: Batch, first_index: int) -> Measurement:
        def recompute(driver: _Driver, mask: Array, chunk_size: int) -> Measurement:
            parts: list[tuple[Any, Measurement]] = [(slice(None), measurement)]
            # One other sample keeps the model on the control flow that it took for the chunk.
            selected, other = np.flatnonzero(mask), np.flatnonzero(~mask)[:1]
            for indices in np.split(selected, range(chunk_size, len(selected), chunk_size)):
                samples = np.concatenate([indices, other])
                subset = batch.select(samples.tolist())
                result = driver._measure(subset, first_index + samples, torch.float64)
                parts.append((indices, result))
            return merge_measurements(parts, batch.size)

        all_indices = first_index + np.arange(batch.size)
        measurement = self._measure(batch, all_indices, self.model.dtype, validate=True)
        if (mask := measurement.needs_float64 != 0).any():
            measurement = recompute(self, mask, batch.size)
        margin = -_NEARLY_TIGHT - (self.options.rtol or 0) if self.assume_chain else ROUNDING
        if self.quantity.classifier and (mask := measurement.find_violations(margin)).any():
            exact = replace(self, options=replace(self.options, method="exact"))
            measurement = recompute(exact, mask, _EXACT_CHUNK_SIZE)
        return measurement

    def _measure(
        self, batch: Batch, indices: Array, dtype: torch.dtype, validate: bool = False
    ) -> Measurement:
        if batch.size == 1:  # `squeeze()` would remove the batch dimension, and hide any mixing.
            pair = self._measure(batch.select([0, 0]), indices[[0, 0]], dtype, validate)
            return merge_measurements([(slice(1), pair)], 1)
        forward_pass = run_isolated_forward(self.model, batch, dtype)
        function = self.function and self.function.to_per_sample()
        objective = evaluate_objective(forward_pass, function, batch.y, torch.float64)
        with forward_pass.open_backward_scope(objective.roots) as nodes:
            if isinstance(objective, ComputedLoss):
                separability.check_loss_graph(objective, objective.batched_edges)
            graph = forward_pass.capture_graph(objective.batched_edges)
            independence.check_isolated_graph(forward_pass, graph)
            if validate and not self.model.info.has_only_builtin_modules:
                output_indices = objective.output_indices
                independence.check_batch_independence(forward_pass, graph, output_indices, indices)
                derivatives.check_derivatives(objective, nodes, order=1)
            classifier = UncheckedClassifier if self.assume_chain else self.quantity.classifier
            names, read_by_f = self.parameter_names, objective.parameter_names
            plan = get_plan(graph, PlanOptions(names, read_by_f, classifier, dtype=dtype))
            self._check_memory(plan, objective)
            scaled, scale, flags = normalize_objective(objective, forward_pass, self.loss_reduction)
            context = ExecutionContext(plan, graph, scaled, self.options, self.weight_norms_sq)
            with torch.no_grad():
                result = self.quantity.measure(context, scale)
                measurement = result.require_float64(flags).copy_to_host()
        if dtype == torch.float64 and measurement.needs_float64.any():
            row = int(measurement.needs_float64.argmax())
            raise _make_unmeasurable_error(objective, measurement, row, int(indices[row]))
        return replace(
            measurement,
            advice=self._suggest_constant(context, measurement),
            constant_name=self.quantity.name,
            assume_chain=self.assume_chain,
            parameter_names=self.parameter_names,
            has_x=batch.has_x,
            has_f=self.function is not None,
        )

    def _check_memory(self, plan: Plan, objective: Objective) -> None:
        sizes, limit = plan.materialized_sizes, self.options.max_sample_elements
        count = sum(sizes.values()) * (objective.component_count if self.quantity is OPTIMAL else 1)
        if count > limit:
            raise IneqError(
                f"The gradients of {max(sizes, key=sizes.__getitem__)!r} and the like have no "
                f"closed form and need {count:,} elements for each sample. The limit is "
                f"{limit:,}. Name the other parameters in parameters=."
            )

    def _suggest_constant(self, context: ExecutionContext, measurement: Measurement) -> str | None:
        has_terms = self.quantity.compute_contributions and measurement.by_parameter
        if self.assume_chain or not has_terms:
            return None
        plan, is_empty = context.plan, not any(measurement.iter_terms())
        has_exclusion = is_empty or any(call.exclusion_reason for call in plan.calls)
        if has_exclusion and plan.has_larger_circuit:
            return "circuit"
        is_small = is_empty and 1 < context.objective.component_count <= _MAX_ADVISED_OUTPUTS
        return "optimal" if is_small and plan.can_move_all_outputs else None


def _make_unmeasurable_error(
    objective: Objective, measurement: Measurement, row: int, sample: int
) -> IneqError:
    """Explain why a sample has no result even in float64."""
    of_layers = (value for layer in measurement.layers.values() for value in layer)
    arrays = measurement.input_grad_sq, *measurement.by_parameter.values(), *of_layers
    values = np.array([array[row] for array in arrays if isinstance(array, np.ndarray)])
    has_nan, is_f_finite = np.isnan(values).any(), np.isfinite(measurement.scale[row])
    if not all(t[row].isfinite().all() for t in objective.outputs) and (has_nan or not is_f_finite):
        names = [n for n, b in objective.forward_pass.info.model.named_buffers() if b.isnan().any()]
        hint = f"buffer {names[0]!r}, which has NaN" if names else "log, sqrt or a division"
        return IneqError(f"The model's output is NaN or infinite on sample {sample}. Check {hint}.")
    if not is_f_finite:
        return IneqError(
            f"f or its gradient is NaN or infinite on sample {sample}, where the output is finite. "
            "Look in f for log, sqrt or a division at 0, or remove that sample."
        )
    if has_nan and not np.isinf(values).any():
        return IneqError(
            f"A gradient is NaN on sample {sample}, so the model has no derivative there. Look in "
            "it for sqrt, a norm or a division at 0, and add a small epsilon or remove that sample."
        )
    return OutOfRangeError(
        f"On sample {sample} a squared norm is infinite or outside float64's range (1e-300 to "
        "1e300), so it cannot be reported. Rescale x or the weights, or check fewer layers."
    )
