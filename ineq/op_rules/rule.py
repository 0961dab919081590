"""`OpRule`: all that ineq knows about an operator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ineq.autograd_nodes import Node, Shape, get_saved
from ineq.graph import Op, Value
from ineq.layout import BatchLayout
from ineq.linalg.operators import LinearOperator

UNBATCHED = -1  # An input that has no batch dimension, such as a weight.

type BatchInputs = Mapping[int, Value]  # By slot: the inputs that depend on x.
# The node's differentiable operands, and its output as a function of them.
type Decomposition = tuple[list[Tensor | None], Callable[..., Tensor]]


class Kind(Enum):
    RESHAPE = auto()  # The same elements in the same order.
    TRANSPOSE = auto()
    EXPAND = auto()
    ADD = auto()
    ELEMENTWISE = auto()  # Each output element depends on the inputs at its own index.
    MATMUL = auto()
    CONVOLUTION = auto()
    NORMALIZATION = auto()
    SLICE = auto()  # It takes each element at most once.
    GATHER = auto()  # By an index tensor, as is SCATTER.
    SCATTER = auto()
    JOIN = auto()
    OTHER = auto()


class Cancellation(Enum):
    """How a backward formula can lose significant digits, or expose such a loss."""

    SATURATION = auto()  # It subtracts nearly equal numbers where the slope is small.
    PROJECTION = auto()  # It removes a component, as softmax and LayerNorm do.
    RATIO = auto()  # So does a product or quotient with x on both sides.
    RECTIFIER = auto()  # It can block all of a gradient except its rounding error.
    SUM = auto()  # It adds terms that may cancel.


class CancellationRule(NamedTuple):
    category: Cancellation
    # From the inputs, their common dominator and the batch size.
    applies: Callable[[BatchInputs, Value, int], bool] = lambda *_: True
    # What it multiplies a gradient's squared norm by without cancellation, for each sample.
    compute_gain_sq: Callable[[Node, BatchInputs, int, torch.dtype], Tensor | float] = lambda *_: 1
    follows_max_subtraction: bool = False


class MatmulSlots(NamedTuple):
    """The operands of `bias + left @ right`, and the names under which the last two are saved."""

    bias: int | None
    left: int
    right: int
    saved_names: tuple[str, str]

    def get_operand(self, node: Node, slot: int) -> Tensor:
        """A vector is one column. An operand is saved only if the other requires a gradient."""
        return as_matrix(get_saved(node, self.saved_names[slot - self.left]).to_dense())


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor[:, None] if tensor.ndim == 1 else tensor[0]


def _return_none(*_: Any) -> Any:
    return None


@dataclass(frozen=True, eq=False)
class OpRule:
    """Every default is safe: it selects a slower, general method. A wrong field is not."""

    operators: str  # Node types, in the notation of `to_node_type`.
    kind: Kind = Kind.OTHER
    is_view: bool = False
    matmul: MatmulSlots = None  # type: ignore[assignment]  # For `Kind.MATMUL`.
    # The node's saved scalars, which the other fields find in `Op.attributes`.
    read_attributes: Callable[[Node], dict[str, Any]] = lambda _: {}
    # (op, slot, input shape, output shape, output's batch dimension) -> the input's, or UNBATCHED.
    find_input_dim: Callable[[Op, int, Shape, Shape, int], int | None] = _return_none
    # (op, slot, layout) -> the `ParameterGradient` class of an unbatched input.
    select_gradient: Callable[[Op, int, BatchLayout], Any] = _return_none
    # (node, op, inputs, batch size, dtype, device) -> the factors of each input's Jacobian.
    build_jacobian: Callable[..., list[list[LinearOperator]] | None] = _return_none
    cancellation: CancellationRule | None = None
    # In a loss: "mean", "sum" or None. `exponent` is 1 for a product and -1 for a quotient.
    get_reduction: Callable[[Node], str | None] = _return_none
    is_linear: bool = False
    exponent: int = 0
    # A plain form of the node, for derivatives from `wrong_order` on, which torch gets wrong.
    # Without one, a penalty refuses the node.
    decompose: Callable[[Node], Decomposition | None] | None = None
    wrong_order: float = float("inf")
    # Torch functions to replace in every pass, and those to replace in a measurement.
    replacements: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    stable_replacements: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    modules: tuple[type, ...] = ()  # The `torch.nn` modules that call those functions.

    @property
    def is_opaque(self) -> bool:
        return self.find_input_dim is _return_none and self.kind is not Kind.RESHAPE
