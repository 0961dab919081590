"""Read autograd's nodes, and run backward passes between their edges."""

import math
from collections.abc import Container, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, _engine_run_backward
from torch.utils import checkpoint

from ineq.errors import IneqError

type Node = Any  # torch's node classes are generated, and their saved attributes have no types.
type Edge = tuple[Node, int]  # One output of a node: a tensor's value before any in-place change.
type Shape = tuple[int, ...]
type Edges = Sequence[Edge]

_C: Any = torch._C
get_next_sequence_number = _C._autograd._get_sequence_nr
_MODULE_HOOK, DDP_SINK = "BackwardHookFunctionBackward", "_DDPSinkBackward"
_FSDP_HOOK = "RegisterPostBackwardFunctionBackward"
_MODULE_HOOKS = {_MODULE_HOOK, _FSDP_HOOK}  # Identity functions of a module's inputs or outputs.
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"
# The custom functions in `op_rules/attention.py`, which have rules and need no guard.
ATTENTION_NODES = "IneqAttentionBackward", "IneqAttentionVjpBackward"
_HALF, _INT8 = (torch.empty((), dtype=t, device="cpu") for t in (torch.float16, torch.int8))


def get_node_type(node: Node) -> str:
    return type(node).__name__


def to_node_type(operator: str) -> str:
    """`Mul` stands for `MulBackward0`, and `Mul:1` for the overload `MulBackward1`."""
    name, _, overload = operator.partition(":")
    return name if name in ("CopySlices", *ATTENTION_NODES) else f"{name}Backward{overload or 0}"


def to_operator_name(node: Node) -> str:
    return get_node_type(node).partition("Backward")[0]


def find_missing_node_types(node_types: Iterable[str]) -> list[str]:
    reentrant: Any = checkpoint.CheckpointFunction
    known = {*dir(_C._functions), reentrant._backward_cls.__name__, *ATTENTION_NODES}
    return sorted({*node_types, REENTRANT_CHECKPOINT} - known)


def get_saved(node: Node, name: str) -> Any:
    """There is no default, so a field that torch renames raises an error."""
    return getattr(node, f"_saved_{name}")


def get_saved_tensors(node: Node) -> list[Tensor]:
    values = (getattr(node, name) for name in dir(node) if name.startswith("_saved_"))
    items = (*values, *getattr(node, "saved_tensors", ()), *getattr(node, "__dict__", {}).values())
    groups = (item if isinstance(item, tuple | list) else [item] for item in items)
    return [value for group in groups for value in group if isinstance(value, Tensor)]


def get_saved_integers(node: Node) -> tuple[tuple[str, Any], ...]:
    """The dimensions, sizes and flags of any node, by name. No saved tensor is unpacked."""
    saved = {name: get_saved(node, name) for name in _list_saved_scalars(node.__class__)}
    items = (saved | getattr(node, "__dict__", {})).items()  # A custom function's `ctx`.
    return tuple((name, value) for name, value in items if _is_integral(value))


@cache
def _list_saved_scalars(node_type: Any) -> list[str]:
    names = [name.removeprefix("_saved_") for name in dir(node_type) if name.startswith("_saved_")]
    return [name for name in names if not hasattr(node_type, f"_raw_saved_{name}")]


def _is_integral(value: Any) -> bool:
    return all(map(_is_integral, value)) if isinstance(value, tuple) else isinstance(value, int)


def get_saved_constant(node: Node, slot: int) -> Tensor | float:
    """An operand of a multiplication or division. A Python number is returned as a number."""
    value = node._saved_other if slot else node._saved_self
    if isinstance(value, Tensor) and not value.ndim and value.is_cpu:
        # Only a wrapped number loses a type promotion to a narrower zero-dimensional tensor.
        narrower = {torch.float64: _HALF, torch.int64: _INT8}.get(value.dtype)
        with _C._DisableTorchDispatch():  # A dispatch mode would get the number, not a tensor.
            if narrower is not None and torch.result_type(value, narrower) != value.dtype:
                return value.item()
    return value


def to_signed(saved: int) -> int:
    """Autograd stores a negative integer as an unsigned one."""
    return saved - 2**64 if saved >= 2**63 else saved


def get_sequence_number(node: Node) -> int:
    return node._sequence_nr()


def get_output_metadata(node: Node) -> list[Any]:
    """The shape, dtype and device of each output of the forward operator."""
    return node._input_metadata


def get_shape(edge: Edge) -> Shape:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def get_dtype(edge: Edge) -> torch.dtype:
    return edge[0]._input_metadata[edge[1]].dtype


def get_numel(edge: Edge) -> int:
    return math.prod(get_shape(edge))


def get_leaf_tensor(node: Node) -> Tensor | None:
    return node.variable if get_node_type(node) == "AccumulateGrad" else None


def get_edge(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return _skip_module_hooks((tensor.grad_fn, tensor.output_nr))
    if not torch.is_grad_enabled():
        return torch.enable_grad()(get_edge)(tensor)
    return tensor.view_as(tensor).grad_fn.next_functions[0]  # type: ignore[union-attr]


def get_inputs(node: Node) -> list[tuple[int, Edge]]:
    """The slot and the edge of each input that requires a gradient."""
    edges = enumerate(node.next_functions)
    return [(slot, _skip_module_hooks(edge)) for slot, edge in edges if edge[0] is not None]


def _skip_module_hooks(edge: Edge) -> Edge:
    while type(edge[0]).__name__ in _MODULE_HOOKS:
        edge = edge[0].next_functions[edge[1]]
    return edge


def is_custom(node: Node) -> bool:
    """Whether the node belongs to a `torch.autograd.Function` that may compute anything."""
    is_known = get_node_type(node) in (*_MODULE_HOOKS, DDP_SINK, *ATTENTION_NODES)
    return isinstance(node, BackwardCFunction) and not is_known


def is_gradient_needed(node: Node, slot: int) -> bool:
    """In the running backward pass. `needs_input_grad` ignores the `inputs` of that pass."""
    if (source := node.next_functions[slot][0]) is None:
        return False
    return get_leaf_tensor(source) is not None or _C._will_engine_execute_node(source)


def find_fsdp_groups(nodes: Iterable[Node]) -> list[Any]:
    return [node.param_group for node in nodes if get_node_type(node) == _FSDP_HOOK]


def get_tensor_hook_dicts(tensors: Iterable[Tensor]) -> list[Any]:
    return [tensor._backward_hooks for tensor in tensors]


def get_node_hook_dicts(nodes: Iterable[Node]) -> list[Any]:
    dicts = []
    for register in (r for node in nodes for r in (node.register_hook, node.register_prehook)):
        with register(lambda *_: None) as handle:
            dicts.append(handle.hooks_dict_ref())
    return dicts


def find_ancestor_nodes(tensors: Iterable[Tensor], stop_edges: Iterable[Edge] = ()) -> list[Node]:
    """Every node behind `tensors`, in no particular order."""
    nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    visited = {None, *nodes, *(node for node, _ in stop_edges)}
    for node in nodes:
        for source, _ in node.next_functions:
            if source not in visited:
                visited.add(source)
                nodes.append(source)  # type: ignore[arg-type]
    return nodes


def check_no_reentrant_checkpoint(nodes: Iterable[Node]) -> None:
    """The parameters inside one would appear to have a zero gradient."""
    if REENTRANT_CHECKPOINT in map(get_node_type, nodes):
        raise IneqError(
            "The model uses reentrant checkpointing, which hides its layers from autograd. "
            "Pass use_reentrant=False to torch.utils.checkpoint.checkpoint."
        )


def depends_on(edge: Edge, sources: Container[Edge], stop_edges: Container[Edge]) -> bool:
    pending, visited = [edge], set()
    while pending:
        if (edge := pending.pop()) in sources:
            return True
        if edge not in stop_edges and edge[0] not in visited:
            visited.add(edge[0])
            pending += (source for _, source in get_inputs(edge[0]))
    return False


def run_backward(
    outputs: Sequence[Any], cotangents: Sequence[Tensor], inputs: Sequence[Any], create_graph: bool
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` on tensors or edges, without its checks, which import sympy."""
    roots = tuple(GradientEdge(*t) if type(t) is tuple else t for t in outputs)
    targets = tuple(GradientEdge(*t) if type(t) is tuple else t for t in inputs)
    return _engine_run_backward(
        roots, tuple(cotangents), True, create_graph, targets, True, accumulate_grad=False
    )


class Gradients(dict[Edge, Tensor]):
    """The gradients at the edges that a backward pass reached. Any other edge reads as zeros."""

    device: torch.device

    def __missing__(self, edge: Edge) -> Tensor:
        return torch.zeros(get_shape(edge), dtype=get_dtype(edge), device=self.device)


def compute_vjp_by_edge(
    outputs: Edges, cotangents: Sequence[Tensor], inputs: Iterable[Edge], create_graph: bool = False
) -> Gradients:
    """One backward pass that retains the graph."""
    edges = list(dict.fromkeys(inputs))
    values = run_backward(outputs, cotangents, edges, create_graph) if edges else ()
    gradients = Gradients({e: g for e, g in zip(edges, values, strict=True) if g is not None})
    gradients.device = cotangents[0].device
    return gradients


def compute_vjp(
    outputs: Edges, cotangents: Sequence[Tensor], inputs: Edges, create_graph: bool = False
) -> list[Tensor]:
    gradients = compute_vjp_by_edge(outputs, cotangents, inputs, create_graph)
    return [gradients[edge] for edge in inputs]


def compute_gradients(value: Tensor, inputs: Edges, create_graph: bool = False) -> list[Tensor]:
    """The dense gradients of `value.sum()`."""
    value = value if value.requires_grad else value.detach().requires_grad_()
    gradients = compute_vjp([get_edge(value)], [torch.ones_like(value)], inputs, create_graph)
    return [gradient.to_dense() for gradient in gradients]


def make_random_cotangents(edges: Edges, device: torch.device) -> list[Tensor]:
    """The same values in every call. The global random state does not change."""
    options: Any = {"generator": torch.Generator(device).manual_seed(0), "dtype": torch.float32}
    return [torch.randn(get_shape(e), device=device, **options).to(get_dtype(e)) for e in edges]
