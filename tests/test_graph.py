"""`Graph`, `BatchAxis` and `BatchLayout`, on hand-written inputs."""

import pytest
import torch

from ineq.graph import Graph, Op, Value
from ineq.layout import BatchAxis, BatchLayout, find_batch_dim
from ineq.op_rules import UNKNOWN

# out = head(join(left(stem(x, w)), right(stem(x, w))))
OPERANDS = {
    "out": ["join"],
    "join": ["left", "right"],
    "left": ["stem"],
    "right": ["stem"],
    "stem": ["x", "w"],
}


def build_graph(stop_edges=()):
    def get_inputs(node):
        return [(slot, (name, 0)) for slot, name in enumerate(OPERANDS.get(node, ()))]

    return Graph([("out", 0)], stop_edges, get_inputs)


def get_names(edges):
    return {name for name, _ in edges}


def test_order_lists_consumers_before_their_operands():
    order = build_graph().order
    assert len(order) == 7
    assert all(order.index(n) < order.index(o) for n, names in OPERANDS.items() for o in names)


def test_stop_edge_is_included_but_not_expanded():
    graph = build_graph({("stem", 0)})
    assert get_names(graph.consumers) == {"out", "join", "left", "right", "stem"}
    assert "stem" not in graph.order


def test_use_counts_include_the_root():
    graph = build_graph()
    assert get_names(e for e in graph.consumers if not graph.has_one_use(e)) == {"stem"}


def test_descendants_exclude_parallel_branch():
    assert get_names(build_graph().find_descendants([("left", 0)])) == {"left", "join", "out"}


def test_merge_is_dominated_by_the_fork():
    tree = build_graph().find_dominators(("x", 0), [("x", 0)])
    parents = {edge[0]: parent[0] for edge, (parent, _) in tree.items()}
    expected = {"stem": "x", "left": "stem", "right": "stem", "join": "stem", "out": "join"}
    assert parents == expected | {"x": "x"}


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 5), BatchAxis(0)),
        ((4, 3, 5), BatchAxis(1)),
        ((6, 5), BatchAxis(0, inner=2)),  # [batch × time, features]
        ((6, 5), BatchAxis(0)),  # [time × batch, features]
        ((5, 3), BatchAxis(1)),
    ],
)
def test_layout_groups_elements_by_sample(shape, axis):
    positions = torch.meshgrid(*map(torch.arange, shape), indexing="ij")[axis.dim]
    sample_indices, tensor = positions // axis.inner % 3, torch.randn(shape)
    value = Value(Op(0, UNKNOWN, (shape,), (tensor.dtype,), {}), 0)
    layout = BatchLayout(3, {value: axis.get_stride(shape)})
    expected = torch.stack([tensor[sample_indices == index] for index in range(3)])
    assert layout.get_batch_dim(value) == axis.dim
    assert torch.equal(layout.flatten(value, tensor), expected)
    assert torch.equal(layout.split(value, tensor).flatten(1), expected)
    assert torch.equal(layout.unflatten(value, expected), tensor)
    assert torch.equal(axis.from_rows(axis.to_rows(tensor, 3)), tensor)


def test_samples_that_span_two_dimensions_have_no_batch_dim():
    assert find_batch_dim((2, 6), stride=4, batch_size=3) is None
