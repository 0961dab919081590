"""The modules and parameters of a model, from one traversal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ineq import pytree, torch_private
from ineq.capture.batch import Batch
from ineq.capture.sharding import Sharding, find_sharding
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError
from ineq.op_rules import REPLACED_MODULES

SEQUENCE_LAYERS = nn.RNNBase, nn.MultiheadAttention
_MAX_CACHE_SIZE = 1024
_caches = WeakKeyDictionary[nn.Module, dict[Any, Any]]()
# A parametrized module has a class of its own, which refers to it.
_class_flags = WeakKeyDictionary[type, tuple[bool, bool, bool]]()


@dataclass(frozen=True, eq=False)
class ModelInfo:
    model: nn.Module
    modules: list[tuple[str, nn.Module]]
    parameters: dict[str, Tensor]  # The floating-point and complex ones, under their first names.
    trainable: dict[str, Tensor]
    batch_norm: str | None  # A description of the first layer that uses batch statistics.
    # Unmodified `torch.nn` modules write to no weight, and hide nothing from autograd.
    has_only_builtin_modules: bool
    has_no_replaced_ops: bool
    sharding: Sharding | None  # Under FSDP2, where `parameters` may be shards.

    def gather_weights(self, cleanup: CleanupStack) -> "ModelInfo":
        """After a forward pass: this model with the full parameters that its graph refers to."""
        if not self.sharding:
            return self
        self.sharding.gather_weights(cleanup)
        parameters: dict[str, Tensor] = {n: self.model.get_parameter(n) for n in self.parameters}
        trainable = {name: parameters[name] for name in self.trainable}
        return replace(self, parameters=parameters, trainable=trainable)

    def check_unsharded(self, feature: str) -> None:
        if self.sharding and not self.sharding.is_local:
            raise IneqError(
                f"{describe_module('', self.model)} is sharded with FSDP, which {feature} does not "
                "support. Load its full state dict into an unsharded copy, or use the 'input', "
                "'adversarial', 'parameter' or 'batch' penalty."
            )

    @property
    def cache(self) -> dict[Any, Any]:
        """The outcomes of guards and analyses on this model, by the structure that they concern."""
        if len(cache := _caches.setdefault(self.model, {})) > _MAX_CACHE_SIZE:
            cache.clear()
        return cache

    def requires_tracing_mode(self, batch: Batch) -> bool:
        """The mode adds about 10% on small models, so it is skipped when it has nothing to do."""
        x, *others = pytree.flatten_tensors(batch.arguments)
        is_plain = not others and x.is_floating_point() and x.numel()
        return not (is_plain and self.has_no_replaced_ops)

    def find_modules(self, classes: Any) -> list[tuple[str, Any]]:
        return [(name, module) for name, module in self.modules if isinstance(module, classes)]

    def resolve_modules(self, at: Any) -> dict[str, nn.Module]:
        submodules = {}
        for item in [] if at is None else at if isinstance(at, list | tuple) else [at]:
            name, module = self._find_module(item)
            if module is None:
                raise IneqError(
                    f"at= has {_format_selector(item)}, which is no submodule of the model. Pass "
                    "one, or its name from model.named_modules(), such as "
                    f"{[n for n, _ in self.modules[1:5]]}."
                )
            submodules[name] = module
        return submodules

    def resolve_parameters(self, selector: Any) -> dict[str, Tensor]:
        """A tied parameter is returned under the first of its names."""
        if selector is None:
            return self.parameters
        get_id = self.sharding.make_id_function() if self.sharding else id
        is_single = isinstance(selector, str | nn.Module | Tensor)
        items = list(selector) if isinstance(selector, Iterable) and not is_single else [selector]
        if isinstance(selector, Iterator):  # A penalty resolves its selector more than once.
            items = vars(self).setdefault("_items_by_iterator", {}).setdefault(selector, items)
        aliases, ids = dict(self.model.named_parameters(remove_duplicate=False)), set[int]()
        model_ids = set(map(get_id, aliases.values()))
        hint = (
            f"Pass parameters of the model, their names, such as {list(aliases)[:4]}, or "
            "submodules that have some."
        )
        if not items:
            cause = ", and an iterator can be read only once" * isinstance(selector, Iterator)
            raise IneqError(f"parameters= has nothing{cause}. {hint}")
        for index, item in enumerate(items):
            if isinstance(item, Tensor):
                if get_id(item) not in model_ids:
                    raise IneqError(
                        f"parameters= has {_format_selector(item)} of shape {list(item.shape)} at "
                        f"index {index}, which is not in model.parameters(). It may be a copy, or "
                        f"belong to another model. {hint}"
                    )
                ids.add(get_id(item))
                continue
            _, module = self._find_module(item)
            matches = [] if module is None else [*module.parameters()]
            matches += [aliases[item]] if isinstance(item, str) and item in aliases else []
            if not matches:
                raise IneqError(f"parameters= has {_format_selector(item)}. {hint}")
            ids.update(map(get_id, matches))
        return {name: p for name, p in self.parameters.items() if get_id(p) in ids}

    def _find_module(self, item: Any) -> tuple[str, nn.Module | None]:
        if isinstance(item, str):
            item = dict(self.model.named_modules(remove_duplicate=False)).get(item)
        return next((pair for pair in self.modules if pair[1] is item), ("", None))


def inspect_model(model: nn.Module) -> ModelInfo:
    check_is_module(model)
    modules, parameters, ids = list(model.named_modules()), dict[str, Tensor](), set[int]()
    trainable: dict[str, Tensor] = {}
    batch_norm, is_builtin, is_plain, is_distributed = None, True, True, False
    for name, module in modules:
        is_builtin_class, has_replaced_ops, is_batch_norm = classify_module(module.__class__)
        is_builtin &= is_builtin_class
        is_plain &= not has_replaced_ops
        if is_batch_norm and (module.training or module.running_mean is None):
            batch_norm = batch_norm or describe_module(name, module)
        if torch_private.is_customized(module):
            is_builtin &= _is_unmodified(module)
            is_plain &= not _is_wrapped(module)
            is_distributed |= torch_private.is_sharded(module)
        for key, p in torch_private.get_direct_parameters(module).items():
            if p is None or id(p) in ids:
                continue
            if (is_real := p.is_floating_point()) or p.is_complex():
                ids.add(id(p))
                parameters[key := f"{name}.{key}" if name else key] = p
                is_distributed |= type(p) is not nn.Parameter and torch_private.is_dtensor(p)
                if is_real and p.requires_grad:
                    trainable[key] = p
    sharding = find_sharding(model.modules(), parameters) if is_distributed else None
    flags = is_builtin, is_builtin and is_plain
    return ModelInfo(model, modules, parameters, trainable, batch_norm, *flags, sharding)


def check_is_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise IneqError(
            f"model is a {type(model).__name__}, not a torch.nn.Module, so it has no parameters. "
            "Wrap a function in a module, or convert scikit-learn with ineq.MLP.from_sklearn."
        )


def describe_module(name: str, module: nn.Module) -> str:
    class_name = type(module).__name__
    return f"Layer {name!r} ({class_name})" if name else f"The model ({class_name})"


def _format_selector(item: Any) -> str:
    return repr(item) if isinstance(item, str) else f"a {type(item).__name__}"


def _is_unmodified(module: nn.Module) -> bool:
    is_patched = torch_private.has_forward_hooks(module) or "forward" in vars(module)
    return not is_patched and vars(module).get("max_norm") is None


def _is_wrapped(module: nn.Module) -> bool:
    is_compiled = vars(module).get(torch_private.CALL_OVERRIDE) is not None
    return is_compiled or torch_private.has_backward_hooks(module)


def classify_module(cls: Any) -> tuple[bool, bool, bool]:
    """Whether the class is built in, calls a replaced function, and is a BatchNorm."""
    if (flags := _class_flags.get(cls)) is None:
        is_builtin = cls.__module__.startswith(("torch.nn.modules.", "ineq.mlp"))
        is_builtin &= not cls.__name__.startswith(("Fractional", "Transformer"))
        is_replaced = cls.__name__ == "TwoProbabilities" or issubclass(cls, REPLACED_MODULES)
        flags = _class_flags[cls] = (
            is_builtin,
            is_replaced,
            issubclass(cls, torch_private.BatchNorm),
        )
    return flags
