"""Split any number of samples into chunks that fit in memory."""

__lazy_modules__ = ["tqdm.auto"]

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ineq import pytree, torch_private
from ineq.autograd_nodes import get_edge, get_numel, get_saved, get_shape
from ineq.capture.batch import Batch
from ineq.capture.dispatch_modes import AllocationLimitError, Generators, PrivateRngMode
from ineq.capture.forward_pass import IsolatedPass, run_isolated_forward
from ineq.capture.isolation import IsolatedModel
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError, make_cross_sample_error
from ineq.graph import Graph
from ineq.op_rules import get_rule
from ineq.op_rules.rule import Kind
from ineq.options import SolverOptions, get_tuning

_MIN_EFFICIENT_ROWS = 512  # For a matmul, even if the activations then exceed the cache.
_PROGRESS_DELAY_SECONDS = 2


def iterate_with_private_rng(items: Iterable[Any]) -> Iterator[Any]:
    """A loader's items, shuffled and augmented without changing the global random state."""
    generators: Generators = {}
    iterator, remaining = None, 2  # The mode is slow, so it ends after items that draw nothing.
    while True:
        with CleanupStack():
            mode = PrivateRngMode(generators)
            if remaining:
                torch_private.push_mode(mode)
            iterator = iter(items) if iterator is None else iterator
            if not (fetched := list(islice(iterator, 1))):  # An item may itself be None.
                return
        yield fetched[0]
        remaining = max(remaining - 1, bool(mode.random_tensors))


def iter_chunks(batches: Iterable[Batch], choose_size: Callable[[Batch], int]) -> Iterator[Batch]:
    """The same samples in the same order, in chunks of about `choose_size(batch)`."""
    pending: list[Batch] = []
    count, size, max_elements = 0, 0, -1.0
    for batch in batches:
        if pending and (count >= size or _get_signature(pending[0]) != _get_signature(batch)):
            yield from _rebatch(pending, size)
            pending, count = [], 0
        element_count = sum(t.numel() for t in pytree.flatten_tensors(batch.arguments)) / batch.size
        if element_count > 1.25 * max_elements:  # Longer sequences need smaller chunks.
            size, max_elements = choose_size(batch), element_count
        pending.append(batch)
        count += batch.size
    yield from _rebatch(pending, size)


def _get_signature(batch: Batch) -> Any:
    tree = batch.arguments, batch.y
    return pytree.map_tensors(lambda t: (t.shape[1:], t.dtype) if t.ndim else t.item(), tree)


def describe_samples(batch: Batch) -> str:
    """All but the count and the values of the samples, as a cache key."""
    shared = pytree.map_tensors(Tensor.size, batch.unbatched_kwargs)
    return repr((_get_signature(batch), shared, batch.x_leaf_indices, list(batch.input_modules)))


def _rebatch(batches: list[Batch], size: int) -> Iterator[Batch]:
    batch = batches[0]
    if len(batches) > 1:
        columns = zip(*(pytree.flatten_tensors((b.arguments, b.y)) for b in batches), strict=True)
        tensors = [torch.cat(column) if column[0].ndim else column[0] for column in columns]
        arguments, y = pytree.unflatten_tensors((batch.arguments, batch.y), tensors)
        batch = replace(batch, arguments=arguments, y=y, size=sum(b.size for b in batches))
    count = max(1, round(batch.size / size))
    for index in range(count):
        samples = slice(index * batch.size // count, (index + 1) * batch.size // count)
        yield batch.select(samples) if count > 1 else batch


def fits_in_one_chunk(model: IsolatedModel, batch: Batch, options: SolverOptions) -> bool:
    """Whether the layer widths alone show it, which saves a trial pass."""
    arguments, parameters = pytree.flatten_tensors(batch.arguments), model.parameters.values()
    is_flat = all(t.ndim <= 2 and t.is_floating_point() for t in (*arguments, *parameters))
    width = sum(len(p) for p in parameters if p.ndim)
    count = sum(t.numel() for t in arguments) + batch.size * width
    limit = min(get_tuning(model.device).activation_block_elements, options.max_chunk_elements)
    return is_flat and model.info.has_only_builtin_modules and count <= limit


def choose_chunk_size(
    model: IsolatedModel,
    batch_size: int,
    select: Callable[[list[int]], Batch],
    count_elements: Callable[[IsolatedPass], int],
    options: SolverOptions,
) -> int:
    """From a trial pass on two samples."""
    tuning = get_tuning(model.device)
    parameter_count = sum(map(torch.numel, model.parameters.values()))
    # Each chunk reads all weights, so a smaller one would be bound by memory.
    budget = max(tuning.memory_multiplier * options.max_chunk_elements, parameter_count)
    limit = options.max_sample_elements
    max_elements = 2 * limit + 4 * parameter_count
    try:  # A pass that is far too large stops before it allocates.
        pair = run_isolated_forward(model, select([0, 0]), model.dtype, None, max_elements)
        count = count_elements(pair)
    except AllocationLimitError:
        count = limit + 1
    except IneqError as error:
        if error.__cause__ and 2 < batch_size <= 2**16:  # The model itself failed.
            with suppress(IneqError):
                run_isolated_forward(model, select([*range(batch_size)]), model.dtype, None, budget)
                cause = "It runs on the whole batch and fails on a part, as on a graph"
                error = make_cross_sample_error(cause)
        raise error from error.__cause__
    if count > limit:
        raise IneqError(
            f"One sample needs too many elements for its activations: the limit is {limit:,}. "
            "Reduce the input size, or pass a submodule as the model."
        )
    efficient_size = max(_MIN_EFFICIENT_ROWS, tuning.activation_block_elements // count)
    return max(2, min(efficient_size, budget // count))


def count_activations(forward_pass: IsolatedPass) -> int:
    """The elements that one sample needs. Views and operations on weights alone add none."""
    graph, count = Graph([get_edge(t) for t in forward_pass.output_leaves if t.requires_grad]), 0
    for edge in graph.find_descendants(forward_pass.inputs.sources):
        count += 0 if (rule := get_rule(edge[0])).is_view else get_numel(edge)
        if rule.kind is Kind.CONVOLUTION:  # Its gradient factors, roughly.
            (rows, channels, *positions), weight = get_shape(edge), get_saved(edge[0], "weight")
            count += rows * weight.numel() * min(2 * math.prod(positions), channels) // channels
    return max(1, count // forward_pass.batch_size)


def show_progress(chunks: Iterator[Batch], total: int | None) -> Iterator[Batch]:
    """Show a bar in a terminal or notebook, once the run has taken a few seconds."""
    start, count = time.monotonic(), 0
    for chunk in chunks:
        is_long = time.monotonic() - start > _PROGRESS_DELAY_SECONDS
        if is_long and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            with tqdm(total=total, initial=count, unit="sample", desc="ineq", leave=False) as bar:
                for remaining in chain([chunk], chunks):
                    yield remaining
                    bar.update(remaining.size)
            return
        yield chunk
        count += chunk.size
