"""`OpRule.find_input_dim`: how the batch dimension passes through an operator."""

from ineq.autograd_nodes import Shape
from ineq.graph import Op
from ineq.op_rules.rule import UNBATCHED


def map_through_broadcast(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int:
    input_dim = dim - len(output) + len(input)
    return input_dim if input_dim >= 0 and input[input_dim] != 1 else UNBATCHED


def map_through_permutation(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int:
    return op.attributes["permutation"][dim]


def map_through_matmul(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int:
    if slot == op.rule.matmul.bias:
        return map_through_broadcast(op, slot, input, output, dim)
    is_row = len(output) == 1 or dim == len(output) - 2
    is_shared = dim >= len(output) - 2 and is_row == (slot == op.rule.matmul.right)
    return UNBATCHED if is_shared else dim


def map_through_first_dim(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int | None:
    """For an operator that treats each index of its first input's dimension 0 separately."""
    return None if dim or op.attributes.get("training") else UNBATCHED if slot else 0


def map_through_attention(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int | None:
    """The dimensions before the tokens are independent. A learned mask may be broadcast."""
    return map_through_broadcast(op, slot, input, output, dim) if dim < len(output) - 2 else None


def map_through_other_dims(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int | None:
    """For an operator that acts only along `op.attributes["dims"]`. Empty means all."""
    ndim = max(len(input), len(output))
    dims = {index % ndim for index in op.attributes["dims"] or range(ndim)}
    if len(output) < ndim:
        return [index for index in range(ndim) if index not in dims][dim]
    return None if dim in dims else dim - (len(input) < ndim and dim > min(dims))


def map_through_slice(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int | None:
    return dim if input == output else map_through_other_dims(op, slot, input, output, dim)


def map_through_layer_norm(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int | None:
    return None if dim - len(output) in op.attributes["dims"] else UNBATCHED if slot else dim


def map_through_lookup(op: Op, slot: int, input: Shape, output: Shape, dim: int) -> int | None:
    if dim < op.attributes.get("kept_ndim", 0):
        return dim
    return UNBATCHED if dim < op.attributes.get("index_ndim", 0) else None
