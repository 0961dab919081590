"""Build an MLP without user code: from --widths, or from a state dict that is unambiguous."""

import re
from itertools import pairwise

import torch
from torch import Tensor, nn

from ineq.cli.checkpoint import Checkpoint, find_common_prefixes, get_memory_id, strip_wrappers
from ineq.cli.options import Options, check_random_element_count, parse_names, parse_sizes
from ineq.cli.terminal import format_names
from ineq.cli.weights import check_floating_point
from ineq.errors import IneqError
from ineq.mlp import ACTIVATIONS, MLP

_MODEL_HINT = "Pass the model's class or factory, as in `ineq check nets.py:Net --weights ...`."
_MAX_SEARCH_STATES = 10_000

LinearLayers = dict[str, nn.Linear]


def build_random_mlp(options: Options, notes: list[str]) -> nn.Sequential:
    widths = parse_sizes("--widths", options.widths or "")
    if len(widths) < 2:
        raise IneqError(f"--widths {widths[0]} needs an input and an output width, as in 784,10.")
    check_random_element_count("--widths", sum(a * b for a, b in pairwise(widths)))
    model = _build_mlp(options, widths, options.activation or "relu")
    notes.append(f"{_describe_mlp(model)} Random weights (seed {options.seed}).")
    return model


def infer_mlp(options: Options, checkpoint: Checkpoint, notes: list[str]) -> nn.Sequential:
    """Build the MLP that has exactly the tensors of `checkpoint`."""
    layers = _extract_linear_layers(checkpoint)
    prefix = find_common_prefixes(list(layers))[-1]
    order = _parse_layer_order(options.layers, layers, prefix) if options.layers else None
    order = order or _infer_layer_order(checkpoint, layers)
    if len(order) > 1 and options.activation is None:
        raise IneqError(
            f"{checkpoint.path} does not record the activations between its {len(order)} layers. "
            "Pass them, as in --activation relu, or pass the model as nets.py:Net."
        )
    widths = [layers[order[0]].in_features, *(layers[name].out_features for name in order)]
    with torch.device("meta"):  # Only the activations of this model are used.
        template = _build_mlp(options, widths, options.activation or "identity")
    if any(isinstance(module, nn.PReLU) for module in template):
        raise IneqError(f"prelu has learned slopes, which {checkpoint.path} lacks. {_MODEL_HINT}")
    # The report uses the checkpoint's layer names, and `add_module` rejects names with dots.
    modules, names = list(template), [name.removeprefix(prefix) for name in order]
    model = nn.Sequential()
    for i, (name, saved_name) in enumerate(zip(names, order, strict=True)):
        setattr(model, name, layers[saved_name])
        if 2 * i + 1 < len(modules):
            setattr(model, f"{name} activation", modules[2 * i + 1])
    notes.append(
        f"{_describe_mlp(model)} Assumed: the layers run in the order {', '.join(names)}, with no "
        "skip connection or other operation."
    )
    return model


def _build_mlp(options: Options, widths: list[int], activation: str) -> MLP:
    names = parse_names(activation)
    for name in filter(None, [*names, options.output_activation]):
        if name.lower() not in ACTIVATIONS:
            raise IneqError(
                f"Activation {name!r} is unknown. Choose from {', '.join(ACTIVATIONS)}. For any "
                "other activation, pass the model as nets.py:Net."
            )
    if len(names) not in (1, len(widths) - 2):
        raise IneqError(
            f"--activation has {len(names)} names for {len(widths) - 2} hidden layers. Pass one "
            "name, or one per hidden layer. Use --output-activation for the output layer."
        )
    hidden_activation = names[0] if len(names) == 1 else names
    return MLP(widths, hidden_activation, output_activation=options.output_activation)


def _describe_mlp(model: nn.Sequential) -> str:
    modules = list(model)
    linears = [module for module in modules if isinstance(module, nn.Linear)]
    widths = [linears[0].in_features, *(layer.out_features for layer in linears)]
    # The repr includes the activation's arguments, such as `negative_slope`.
    activations = [repr(module).removesuffix("()") for module in modules[1::2]]
    hidden, output = activations[: len(linears) - 1], activations[len(linears) - 1 :]
    hidden = hidden[:1] if len(set(hidden)) == 1 else hidden
    hidden_text = f"{', '.join(hidden)} between the layers and " if hidden else ""
    output_text = f"output activation {output[0]}" if output else "no output activation"
    return f"MLP {'-'.join(map(str, widths))}, with {hidden_text}{output_text}."


def _extract_linear_layers(checkpoint: Checkpoint) -> LinearLayers:
    unused = dict(checkpoint.state_dict)
    layers: LinearLayers = {}
    keys_by_memory_id: dict[object, str] = {}
    for weight_key, weight in checkpoint.state_dict.items():
        name = strip_wrappers(weight_key).rpartition(".")[0] or "linear"
        is_matrix = isinstance(weight, Tensor) and weight.ndim == 2
        if weight_key.rpartition(".")[2] != "weight" or not is_matrix or name in layers:
            continue
        bias_key = weight_key.removesuffix("weight") + "bias"
        has_bias = getattr(unused.get(bias_key), "shape", None) == weight.shape[:1]
        layers[name] = layer = nn.Linear(weight.shape[1], len(weight), has_bias, device="meta")
        for attribute, key in {"weight": weight_key, "bias": bias_key}.items():
            if getattr(layer, attribute) is None:
                continue
            tensor = unused.pop(key)
            check_floating_point(checkpoint, key, tensor)
            if (first_key := keys_by_memory_id.setdefault(get_memory_id(tensor), key)) != key:
                raise IneqError(
                    f"{checkpoint.path} is not an MLP: {first_key!r} and {key!r} are tied. "
                    + _MODEL_HINT
                )
            setattr(layer, attribute, nn.Parameter(tensor.detach().clone()))
    if unused:
        raise IneqError(
            f"{checkpoint.path} is not an MLP: no linear layer matches {format_names(unused)}. "
            f"{_MODEL_HINT} {checkpoint.weights_key_hint}"
        )
    return layers


def _parse_layer_order(text: str, layers: LinearLayers, prefix: str) -> list[str]:
    order = [strip_wrappers(name) for name in parse_names(text)]
    order = [name if name in layers else prefix + name for name in order]
    if sorted(order) != sorted(layers):
        raise IneqError(f"--layers is {text!r}. List each layer once: {_format_widths(layers)}.")
    for first, second in pairwise(order):
        if layers[first].out_features != layers[second].in_features:
            raise IneqError(
                f"{second!r} cannot follow {first!r}: the widths are {_format_widths(layers)}. "
                "Correct --layers."
            )
    return order


def _infer_layer_order(checkpoint: Checkpoint, layers: LinearLayers) -> list[str]:
    """Infer execution order from indices and widths. Key order does not imply it."""
    groups: dict[str, list[str]] = {}  # Names that differ only in their indices.
    for name in sorted(layers, key=_parse_indices):
        groups.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    orders = _find_valid_orders(list(groups.values()), layers)
    if not orders:
        raise IneqError(
            f"The layer widths in {checkpoint.path} do not match in index order: "
            f"{_format_widths(layers)}. {_MODEL_HINT} For another order, pass --layers."
        )
    if len(orders) > 1:
        raise IneqError(
            f"The layer order in {checkpoint.path} is ambiguous: {_format_widths(layers)}. "
            "Pass the order as --layers NAME,NAME,..., or pass the model as nets.py:Net."
        )
    for pattern, names in groups.items():
        if pattern.rpartition(".")[2] == "0" and pattern.count("0") == 1:
            _check_activation_indices(checkpoint, names, is_sequential=pattern == "0")
    return orders[0]


def _parse_indices(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _find_valid_orders(groups: list[list[str]], layers: LinearLayers) -> list[list[str]]:
    """Return up to two interleavings of `groups` in which consecutive widths match."""
    # A state is (layers used per group, output width). It determines the valid continuations.
    states: dict[tuple[tuple[int, ...], int], list[list[str]]] = {((0,) * len(groups), 0): [[]]}
    for _ in layers:
        previous_states, states = states, {}
        for (counts, width), orders in previous_states.items():
            for i, names in enumerate(groups):
                for name in names[counts[i] : counts[i] + 1]:
                    if width in (0, layers[name].in_features):
                        next_counts = (*counts[:i], counts[i] + 1, *counts[i + 1 :])
                        extended = states.setdefault((next_counts, layers[name].out_features), [])
                        extended += [[*order, name] for order in orders[: 2 - len(extended)]]
        if len(states) > _MAX_SEARCH_STATES:
            break  # Several partial orders remain, so the caller reports an ambiguity.
    return [order for orders in states.values() for order in orders][:2]


def _check_activation_indices(
    checkpoint: Checkpoint, names: list[str], is_sequential: bool
) -> None:
    """Reject consecutive indices, unless `names` could be an `nn.ModuleList` of linear layers."""
    indices = {name: _parse_indices(name)[0] for name in names}
    adjacent = [(a, b) for a, b in pairwise(names) if indices[b] == indices[a] + 1]
    if adjacent and (is_sequential or len(adjacent) < len(names) - 1):
        first, second = adjacent[0]
        raise IneqError(
            f"{checkpoint.path} has no free index for an activation between {first!r} and "
            f"{second!r}. Confirm the order with --layers {','.join(names)}. For a hidden layer "
            "without an activation, use identity in --activation."
        )


def _format_widths(layers: LinearLayers) -> str:
    return ", ".join(
        f"{name} ({layers[name].in_features} to {layers[name].out_features})"
        for name in sorted(layers, key=_parse_indices)
    )
