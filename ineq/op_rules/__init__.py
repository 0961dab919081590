"""The registry of operator rules."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ineq.autograd_nodes import Node, compute_vjp, get_edge, to_node_type
from ineq.cleanup import CleanupStack
from ineq.errors import wrap_user_errors
from ineq.op_rules import attention
from ineq.op_rules.rule import OpRule
from ineq.op_rules.table import RULES

UNKNOWN = OpRule("")
RULES_BY_TYPE = {to_node_type(name): rule for rule in RULES for name in rule.operators.split()}
REPLACEMENTS = {key: value for rule in RULES for key, value in rule.replacements.items()}
STABLE_REPLACEMENTS = REPLACEMENTS | {k: v for r in RULES for k, v in r.stable_replacements.items()}
# For passes that take no second derivative.
FIRST_ORDER_REPLACEMENTS = STABLE_REPLACEMENTS | attention.make_replacements(is_first_order=True)
REPLACED_MODULES = tuple(module for rule in RULES for module in rule.modules)


def get_rule(node: Node) -> OpRule:
    return RULES_BY_TYPE.get(type(node).__name__, UNKNOWN)


@lru_cache(256)
def has_special_nodes(node_types: frozenset[type]) -> bool:
    """Whether any is written in Python, or has a second derivative that needs correction."""
    orders = (RULES_BY_TYPE.get(cls.__name__, UNKNOWN).wrong_order for cls in node_types)
    return min(orders, default=3) <= 2 or any(issubclass(t, BackwardCFunction) for t in node_types)


def describe_nodes(nodes: Iterable[Node]) -> tuple[Any, ...]:
    """A cache key of their types and attributes."""
    with wrap_user_errors("The graph cannot be read", "Call ineq before backward().", RuntimeError):
        return tuple((type(node), *get_rule(node).read_attributes(node).values()) for node in nodes)


def install_decompositions(cleanup: CleanupStack, nodes: Iterable[Node], order: int) -> None:
    """Correct the derivatives of `nodes` up to `order`, until `cleanup` exits.

    Unlike a replacement, a hook leaves the forward pass unchanged and covers every function that
    creates the node.
    """
    for node in nodes:
        if (rule := get_rule(node)).wrong_order <= order and rule.decompose:
            hook = partial(_replace_gradients, partial(rule.decompose, node))
            cleanup.callback(node.register_hook(hook).remove)


def _replace_gradients(decompose: Any, gradients: Any, cotangents: Any) -> Any:
    is_needed = torch.is_grad_enabled() and cotangents[0] is not None
    if not (is_needed and (decomposition := decompose())):
        return None
    # The views stop this backward pass before the operands' own history.
    operands = [None if t is None else t.view_as(t) for t in decomposition[0]]
    pairs = enumerate(zip(operands, gradients, strict=False))
    edges = {slot: get_edge(t) for slot, (t, g) in pairs if t is not None and g is not None}
    if not edges:
        return None
    output = decomposition[1](*operands)
    cotangent = cotangents[0].reshape(output.shape).to(output.dtype)
    values = iter(compute_vjp([get_edge(output)], [cotangent], [*edges.values()], True))
    return tuple(next(values) if slot in edges else g for slot, g in enumerate(gradients))
