"""`centralize`: step hooks that apply the projection P inside an existing optimizer.

Unlike a wrapper or a replaced `step`, hooks work with a scheduler that already holds the optimizer.
A subclass whose `step` calls `super().step()` runs them twice, so they are idempotent.
Pickles refer to `_rebuild`, and to `Centralization` and its fields, by name.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ineq.errors import IneqError
from ineq.optim.decay import DecayMode, infer_decay_mode
from ineq.optim.projection import (
    center_,
    is_centerable,
    make_empty_selection_error,
    make_sparse_gradient_error,
    sum_over_fan_in,
)

Target = Literal["gradient", "update"]
Tensors = Tensor | Iterable[Tensor]
ParamGroup = dict[str, Any]

_SETTINGS_ATTRIBUTE = "_ineq_centralization"


@dataclass
class Centralization:
    """An optimizer's settings. They are not in `param_groups`, which `load_state_dict` replaces."""

    conv_only: bool
    on: Target
    only: set[Tensor] | None
    exclude: set[Tensor]
    decay: DecayMode | None
    # A stack of `(weight, sums)` lists, because steps nest when the hooks run twice.
    sums_before_step: list[list[tuple[Tensor, Tensor]]] = field(default_factory=list)

    def select_weights(self, *groups: ParamGroup) -> list[Tensor]:
        weights = [w for g in groups for w in g["params"] if is_centerable(w, self.conv_only)]
        if self.only is not None:
            weights = [weight for weight in weights if weight in self.only]
        if self.exclude:
            weights = [weight for weight in weights if weight not in self.exclude]
        return weights

    def get_coupled_decay(self, optimizer: Optimizer, group: ParamGroup) -> float | Tensor | None:
        """Return λ if P must be applied to `g + λw`, otherwise None."""
        weight_decay = group.get("weight_decay")
        if not weight_decay or self.on == "update":
            return None
        decay_mode = infer_decay_mode(optimizer, group) or self.decay
        if decay_mode is None:
            raise IneqError(
                f"{type(optimizer).__name__} has weight_decay={weight_decay} and a custom step(), "
                "so it is unknown whether to apply the decay before the projection. Pass "
                "decay='coupled' to centralize if it adds λw to the gradient, or "
                "decay='decoupled' if it scales the weights directly."
            )
        return weight_decay if decay_mode == "coupled" else None


def centralize[AnyOptimizer: Optimizer](
    optimizer: AnyOptimizer,
    *,
    conv_only: bool = False,
    on: Target = "gradient",
    only: Tensors | None = None,
    exclude: Tensors = (),
    decay: DecayMode | None = None,
) -> AnyOptimizer:
    """Add gradient centralisation to `optimizer` in place, and return it.

    Parameters with `ndim >= 2` and a fan-in above 1 are centred, including those of groups added
    later. A second call replaces the settings of the first.

    Args:
        conv_only: Centre only parameters with `ndim >= 4`.
        on: With "gradient" the optimizer uses `P(g + λw)`, or `Pg` if its decay is decoupled, and
            `.grad` is modified in place. With "update" P is applied to the computed weight update,
            so any optimizer conserves each output unit's weight sum.
        only: Restrict centralisation to these parameters.
        exclude: Never centre these parameters.
        decay: How an optimizer with a custom `step` applies its `weight_decay`.

    >>> layer = nn.Linear(4, 1)
    >>> optimizer = centralize(torch.optim.SGD(layer.parameters(), lr=0.1))
    >>> layer(torch.tensor([[1.0, 2.0, 3.0, 6.0]])).sum().backward()
    >>> optimizer.step()
    >>> layer.weight.grad
    tensor([[-2., -1.,  0.,  3.]])
    """
    _validate_optimizer(optimizer)
    if on not in ("gradient", "update"):
        raise IneqError(f"on={on!r} is invalid. Pass 'gradient' or 'update'.")
    if decay not in (None, "coupled", "decoupled"):
        raise IneqError(f"decay={decay!r} is invalid. Pass 'coupled' or 'decoupled'.")
    settings = Centralization(
        conv_only,
        on,
        None if only is None else _parse_parameters(optimizer, only, "only"),
        _parse_parameters(optimizer, exclude, "exclude"),
        decay,
    )
    groups = [group for group in optimizer.param_groups if settings.select_weights(group)]
    if not groups:
        suffix = " after applying only= and exclude=" * (only is not None or bool(settings.exclude))
        raise make_empty_selection_error(f"{type(optimizer).__name__}{suffix}", conv_only)
    for group in groups:
        settings.get_coupled_decay(optimizer, group)  # Fail here instead of in the first step.
        actual_decay = infer_decay_mode(optimizer, group)
        if decay and actual_decay and decay != actual_decay:
            raise IneqError(
                f"decay={decay!r} contradicts {type(optimizer).__name__}, whose decay is "
                f"{actual_decay}. The option describes the optimizer and does not change it. "
                f"Omit decay, or use an optimizer with {decay} decay."
            )
    return _install_hooks(optimizer, settings)


def centralized_tensors(optimizer: Optimizer, model: nn.Module | None = None) -> dict[str, Tensor]:
    """Return the parameters that `optimizer` centres, by name. Empty if it is not centralised.

    Names come from `model` if given, then from an optimizer built on `named_parameters()`.
    Otherwise a name is the parameter's index in `param_groups`.

    >>> model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 2))
    >>> list(centralized_tensors(centralize(torch.optim.Adam(model.parameters())), model))
    ['2.weight']
    """
    settings = getattr(optimizer, _SETTINGS_ATTRIBUTE, None)
    if settings is None:
        return {}
    names = _get_parameter_names(optimizer)
    if model is not None:
        names.update((weight, name) for name, weight in model.named_parameters())
    weights = settings.select_weights(*optimizer.param_groups)
    weights_by_name = {names[weight]: weight for weight in weights}
    if len(weights_by_name) < len(set(weights)):
        duplicate = next(names[w] for w in weights if weights_by_name[names[w]] is not w)
        raise IneqError(
            f"Two parameters of optimizer have the same name {duplicate!r}. Pass a model that "
            "contains them all, such as an nn.ModuleDict of your models."
        )
    return weights_by_name


def _get_parameter_names(optimizer: Optimizer) -> dict[Tensor, str]:
    return {
        weight: group["param_names"][j]
        if "param_names" in group
        else f"param_groups[{i}]['params'][{j}]"
        for i, group in enumerate(optimizer.param_groups)
        for j, weight in enumerate(group["params"])
    }


def _validate_optimizer(optimizer: object) -> None:
    type_name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise IneqError(
            f"optimizer is a {type_name}, not a torch.optim.Optimizer. Pass an instance, as in "
            "centralize(torch.optim.SGD(model.parameters(), lr=0.1))."
        )
    if not getattr(type(optimizer).step, "hooked", False):
        raise IneqError(
            f"optimizer is a {type_name}, whose step() does not run torch's step hooks. "
            "If it is a wrapper, pass the wrapped optimizer."
        )
    if optimizer.defaults.get("differentiable"):
        raise IneqError(
            f"optimizer ({type_name}) has differentiable=True, but autograd does not record the "
            "projection, so derivatives through step() would be wrong. Use differentiable=False."
        )
    for weight, name in _get_parameter_names(optimizer).items():
        if nn.parameter.is_lazy(weight):
            raise IneqError(f"{name} is an uninitialised lazy parameter. Run a forward pass first.")


def _parse_parameters(optimizer: Optimizer, tensors: Tensors, argument: str) -> set[Tensor]:
    is_collection = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor | str)
    items: list[Any] = list(tensors) if is_collection else [tensors]
    optimizer_parameters = _get_parameter_names(optimizer)
    for item in items:
        if not isinstance(item, Tensor):
            raise IneqError(
                f"{argument}= contains a {type(item).__name__}, not a parameter. "
                "Pass, for example, [layer.weight] or layer.parameters()."
            )
        if item not in optimizer_parameters:
            raise IneqError(
                f"{argument}= contains a tensor of shape {tuple(item.shape)} that is not in "
                "optimizer.param_groups. Add the parameter to a group, and pass it without copying."
            )
    return set(items)


def _install_hooks[AnyOptimizer: Optimizer](
    optimizer: AnyOptimizer, settings: Centralization
) -> AnyOptimizer:
    if not hasattr(optimizer, _SETTINGS_ATTRIBUTE):
        optimizer.register_step_pre_hook(_step_pre_hook)
        optimizer.register_step_post_hook(_step_post_hook)
    setattr(optimizer, _SETTINGS_ATTRIBUTE, settings)
    # torch drops hooks on deepcopy and pickle, so the copy would silently train without P.
    # A weak reference avoids a cycle, so deleting the optimizer frees its state immediately.
    vars(optimizer)["__reduce_ex__"] = partial(_reduce_optimizer, weakref.ref(optimizer))
    return optimizer


def _reduce_optimizer(optimizer_ref: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    optimizer = optimizer_ref()
    settings = getattr(optimizer, _SETTINGS_ATTRIBUTE)
    return _rebuild, (type(optimizer), optimizer.__getstate__(), settings)


def _rebuild(cls: type[Optimizer], state: dict[str, Any], settings: Centralization) -> Optimizer:
    optimizer = cls.__new__(cls)
    optimizer.__setstate__(state)
    return _install_hooks(optimizer, settings)


def _step_pre_hook(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # A closure computes the gradients inside `step`, and L-BFGS calls it many times.
    if kwargs.get("closure") is not None:
        kwargs = {**kwargs, "closure": _wrap_closure(kwargs["closure"], optimizer)}
    elif len(args) > 1 and callable(args[1]):  # args[0] is the optimizer.
        args = (args[0], _wrap_closure(args[1], optimizer), *args[2:])
    else:
        _prepare_gradients(optimizer)

    settings = getattr(optimizer, _SETTINGS_ATTRIBUTE)
    if settings.on == "update":
        weights = settings.select_weights(*optimizer.param_groups)
        settings.sums_before_step.append([(w, sum_over_fan_in(w.detach())) for w in weights])
    return args, kwargs


def _step_post_hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    settings = getattr(optimizer, _SETTINGS_ATTRIBUTE)
    if settings.on == "update":
        # w + PΔw equals w + Δw shifted to the row sums of w, so the weights need not be copied.
        for weight, sums in settings.sums_before_step.pop():
            # Skip frozen tensors: they were not updated, and a mask can have infinite sums.
            if weight.requires_grad or weight.grad is not None:
                center_(weight.detach(), sums)


def _wrap_closure(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    def run_closure_and_center(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _prepare_gradients(optimizer)
        return loss

    return run_closure_and_center


def _prepare_gradients(optimizer: Optimizer) -> None:
    """Validate all selected gradients, then centre them in place if `on` is "gradient"."""
    settings = getattr(optimizer, _SETTINGS_ATTRIBUTE)
    pending = []
    for group in optimizer.param_groups:
        weights = settings.select_weights(group)
        weight_decay = settings.get_coupled_decay(optimizer, group) if weights else None
        if weight_decay is not None and group.get("maximize"):
            weight_decay = -weight_decay  # torch computes -g + λw, which is -(g - λw).
        for weight in weights:
            grad = weight.grad
            if grad is None:
                continue
            if grad.layout is not torch.strided:
                hint = "pass the parameter to centralize in exclude="
                raise make_sparse_gradient_error(_get_parameter_names(optimizer)[weight], hint)
            pending.append((weight, grad.detach() if grad.requires_grad else grad, weight_decay))
    if settings.on == "update":
        return

    # With a fused optimizer, GradScaler leaves the gradients multiplied by `grad_scale`.
    grad_scale = getattr(optimizer, "grad_scale", None)
    for weight, grad, weight_decay in pending:
        if weight_decay is None:
            center_(grad)
            continue
        # The optimizer adds λw, so set `.grad` to P(g + λw) - λw, which has the row sums of -λw.
        sums = sum_over_fan_in(weight.detach()).mul_(-weight_decay)
        center_(grad, sums if grad_scale is None else sums.mul_(grad_scale.to(sums.device)))
