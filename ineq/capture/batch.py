"""Convert what users pass as x and y to a validated `Batch`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ineq import pytree
from ineq.compatibility import get_signature
from ineq.errors import IneqError

type InputSelector = int | str | Sequence[int | str] | None
# Tensors and iterators are valid in `parameters=`, but not in `at=`.
type ModuleSelector = nn.Module | Tensor | str | Iterable[nn.Module | Tensor | str] | None
type UnbatchedKwargs = Mapping[str, Any] | None

_NOT_X_SUFFIXES = "mask", "label", "labels"


class Kwargs(dict[str, Any]):
    """As the last of a model's arguments: its keyword inputs."""


@dataclass(frozen=True)
class Batch:
    arguments: tuple[Any, ...]
    y: Any
    size: int
    # x is these leaves of `arguments`, and the outputs of these submodules.
    x_leaf_indices: tuple[int, ...]
    input_modules: Mapping[str, nn.Module] = field(default_factory=dict)
    unbatched_kwargs: Mapping[str, Any] = field(default_factory=dict)
    x_candidates: tuple[str, ...] = ()  # The inputs that could be x, if that is ambiguous.
    batch_dim: int = 0  # Of `arguments`.

    @property
    def has_x(self) -> bool:
        return bool(self.x_leaf_indices or self.input_modules)

    @property
    def y_requires_grad(self) -> bool:
        return any(t.requires_grad for t in pytree.flatten_tensors(self.y))

    def select(self, index: slice | list[int]) -> "Batch":
        def select(tensor: Tensor) -> Tensor:
            is_batched = tensor.shape[self.batch_dim :][:1] == (self.size,)
            return tensor[(slice(None),) * self.batch_dim + (index,)] if is_batched else tensor

        y = pytree.select_samples(self.y, index, self.size)
        size = len(range(self.size)[index] if isinstance(index, slice) else index)
        return replace(self, arguments=pytree.map_tensors(select, self.arguments), y=y, size=size)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        """Floating-point inputs are converted to `dtype`. Targets keep theirs."""
        return self._map(
            lambda t: t.to(device, dtype if t.is_floating_point() else None), lambda t: t.to(device)
        )

    def detach(self, copy: bool = False) -> "Batch":
        """A copy is an ordinary tensor even if the original was created in inference mode."""
        detach = (lambda t: t.detach().clone()) if copy else Tensor.detach
        return self._map(detach, detach)

    def _map(self, map_input: Callable[[Tensor], Tensor], map_y: Callable[[Tensor], Tensor]) -> Any:
        arguments = pytree.map_tensors(map_input, self.arguments)
        kwargs = self.unbatched_kwargs and pytree.map_tensors(map_input, self.unbatched_kwargs)
        changes: Any = {"arguments": arguments, "y": pytree.map_tensors(map_y, self.y)}
        return Batch(**vars(self) | changes | {"unbatched_kwargs": kwargs})


def call_model(model: nn.Module, arguments: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if not (arguments and isinstance(arguments[-1], Kwargs)):
        return model(*arguments, **kwargs)
    try:
        return model(*arguments[:-1], **arguments[-1], **kwargs)
    except TypeError as error:
        if accepts_arguments(model, *arguments[:-1], **arguments[-1], **kwargs):
            raise
        raise IneqError(
            f"x is a mapping, so {list(arguments[-1])} were passed as keywords, which the model "
            f"does not accept ({error}). Match its signature, or pass (x,) to give it the mapping."
        ) from error


def accepts_arguments(model: nn.Module, *args: Any, **kwargs: Any) -> bool:
    try:
        get_signature(type(model).forward).bind(model, *args, **kwargs)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # It has no signature.
    return True


def get_device_and_dtype(model: nn.Module, batch: Batch) -> tuple[torch.device, torch.dtype]:
    """Those that the model expects. A model with no weights uses those of x."""
    for tensors in model.parameters(), model.buffers(), pytree.flatten_tensors(batch.arguments):
        for tensor in filter(Tensor.is_floating_point, tensors):
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def make_batch(
    x: Any,
    y: Any,
    wrt: InputSelector = None,
    at: Mapping[str, nn.Module] | None = None,
    shared: UnbatchedKwargs = None,
) -> Batch:
    if _is_plain_input(x) and wrt is None and not at and shared is None:  # Most training steps.
        return Batch((x,), _to_targets(y, size := x.shape[0]), size, (0,))
    if isinstance(x, DataLoader):
        raise IneqError("x is a DataLoader, but this call takes one batch. Pass that batch.")
    if isinstance(x, list) and not any(_is_array(item) or isinstance(item, Mapping) for item in x):
        raise IneqError("x is a list of Python values. Convert it with torch.tensor(x).")
    if not isinstance(shared, Mapping | None):
        raise IneqError(f"shared is a {type(shared).__name__}. Pass a dict of keyword inputs.")
    single = Kwargs(x) if isinstance(x, Mapping) else x
    raw = tuple(x) if isinstance(x, tuple | list) else (single,)
    arguments, kwargs = pytree.map_leaves(lambda v: _to_tensor(v, "x"), (raw, dict(shared or {})))
    tensors = [(path[0], t) for path, t in _iter_tensor_paths(arguments) if t.ndim]
    if not tensors:
        raise IneqError(
            f"x ({type(x).__name__}) contains no array with a batch dimension. Pass a tensor or a "
            "NumPy array of shape [batch_size, ...], or a tuple or a mapping of them. A tokenizer "
            "needs return_tensors='pt'."
        )
    first, size = tensors[0][1], len(tensors[0][1])
    if len(tensors) == 1 and first.ndim == 1 and first.is_floating_point():
        raise IneqError(
            f"x has shape {list(first.shape)}, which could be one sample or many. "
            "Pass x[None] for one sample, or x[:, None] for samples of one feature."
        )
    if any(len(tensor) != size for _, tensor in tensors):
        raise IneqError(
            f"The tensors of x have different lengths, { {name: len(t) for name, t in tensors} }. "
            "Make dimension 0 the batch dimension of each, and pass one that has none in shared=. "
            "For a penalty on packed sequences or a batch of graphs, use ineq.record."
        )
    if size == 0:
        raise make_empty_batch_error()
    indices, candidates = select_x(arguments, wrt, bool(at), positional_are_x=True)
    return Batch(arguments, _to_targets(y, size), size, indices, at or {}, kwargs, candidates)


def _is_plain_input(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and x.ndim > 1 and x.numel() > 0


def make_empty_batch_error() -> IneqError:
    return IneqError("x has no samples, so there is nothing to measure. Pass at least one.")


def _iter_tensor_paths(value: Any, path: Any = None) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """A path is an argument's position or keyword, then the keys in any mappings."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            root = () if isinstance(item, Kwargs) else (index,)
            yield from _iter_tensor_paths(item, root if path is None else path)
    elif isinstance(value, Mapping) and pytree.flatten_tensors(value):
        for key, item in value.items():
            yield from _iter_tensor_paths(item, (*path, key))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _iter_tensor_paths({f.name: getattr(value, f.name) for f in fields(value)}, path)
    else:
        yield from ((path, tensor) for tensor in pytree.flatten_tensors(value))


def select_x(
    arguments: tuple[Any, ...], wrt: InputSelector, has_at: bool, positional_are_x: bool
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The leaf indices of x in `arguments`, or else the names of several inputs that could be x."""
    leaves = enumerate(_iter_tensor_paths(arguments))
    paths = {i: path for i, (path, t) in leaves if t.is_floating_point() and t.ndim and t.numel()}
    names = {index: ".".join(map(str, path)) for index, path in paths.items()}
    if wrt is None:
        indices = tuple(i for i in paths if not (has_at or names[i].endswith(_NOT_X_SUFFIXES)))
        candidates = tuple(dict.fromkeys(names[index] for index in indices))
        is_stated = positional_are_x and all(map(str.isdigit, candidates))
        return (indices, ()) if is_stated or len(candidates) < 2 else ((), candidates)
    selected = set()
    for name in (list(wrt) if isinstance(wrt, list | tuple | range) else [wrt]) or [None]:
        # An argument or a dotted path, or else the key of one nested tensor.
        matches = {index for index in paths if f"{names[index]}.".startswith(f"{name}.")}
        by_key = {index for index, path in paths.items() if path[-1] == name}
        if not matches and len({paths[index] for index in by_key}) != 1:
            valid = dict.fromkeys(names[i] if path[1:] else path[0] for i, path in paths.items())
            raise IneqError(
                f"wrt={wrt!r} does not identify floating-point inputs. Choose among {list(valid)}."
            )
        selected |= matches or by_key
    return tuple(sorted(selected)), ()


def check_unambiguous_x(batch: Batch) -> None:
    if batch.x_candidates:
        raise IneqError(
            f"The model has several floating-point inputs ({', '.join(batch.x_candidates)}), so "
            "it is unclear which are x. Name them in wrt=, by position, keyword or mapping key."
        )


def check_has_x(model: nn.Module, batch: Batch) -> None:
    check_unambiguous_x(batch)
    if not batch.has_x:
        classes = nn.Embedding, nn.EmbeddingBag
        tables = [name for name, module in model.named_modules() if isinstance(module, classes)]
        hint = "Convert pixels or counts with x.float(), or name a layer in at= to use its output."
        raise IneqError(
            "x has no floating-point entries other than labels and masks, so it has no gradient. "
            + (f"To use embeddings as x, name some of {tables[:12]} in at=." if tables else hint)
        )


def _to_targets(y: Any, batch_size: int) -> Any:
    def convert(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_floating_point() or tensor.dtype == torch.bool else tensor.long()

    is_labels = type(y) is Tensor and y.dtype == torch.int64 and y.layout == torch.strided
    if y is None or (is_labels and pytree.has_samples(y, batch_size)):
        return y
    if isinstance(y, list | tuple) and not any(map(_is_array, y)):
        y = np.asarray(y)
    targets = pytree.map_tensors(convert, pytree.map_leaves(lambda leaf: _to_tensor(leaf, "y"), y))
    for tensor in [t for t in pytree.flatten_tensors(targets) if t.ndim] or [torch.empty(())]:
        if not pytree.has_samples(tensor, batch_size):
            raise IneqError(
                f"x has {batch_size} samples, but y has shape {list(tensor.shape)}. "
                "Give y one entry for each sample."
            )
    return targets


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def _to_tensor(leaf: Any, name: str) -> Any:
    if isinstance(leaf, Tensor):
        if leaf.is_complex():
            raise IneqError(f"{name} is complex. Pass its real and imaginary parts as features.")
        return leaf if leaf.layout == torch.strided else leaf.to_dense()
    if not _is_array(leaf):
        return leaf
    if (array := np.asarray(leaf)).dtype.kind not in "biuf":
        raise IneqError(f"{name} has dtype {array.dtype}. Convert it to real numbers first.")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def check_finite(batch: Batch, first_index: int) -> None:
    # A sum is far faster than isfinite, and is finite unless it overflows.
    tensors = filter(Tensor.is_floating_point, pytree.flatten_tensors((batch.arguments, batch.y)))
    if math.isfinite(sum(tensor.sum() for tensor in tensors)):
        return
    for name, tree in ("x", batch.arguments), ("y", batch.y):
        for index, tensor in enumerate(pytree.flatten_tensors(tree)):
            may_be_mask = name == "x" and index not in batch.x_leaf_indices
            is_invalid = tensor.isnan() if may_be_mask else ~tensor.isfinite()
            if len(rows := torch.atleast_1d(is_invalid).nonzero()):
                raise IneqError(
                    f"{name} has NaN or infinity in sample {first_index + int(rows[0, 0])} (as "
                    f"{tensor.dtype}), so its gradients are undefined. Remove or impute it."
                )
