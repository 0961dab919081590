"""The rule of each operator that ineq knows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ineq import torch_private
from ineq.autograd_nodes import ATTENTION_NODES, Node, get_saved, get_shape, to_signed
from ineq.op_rules import (
    attention,
    batch_dims,
    cancellation,
    decompositions,
    gradients,
    jacobians,
    normalization,
    replacements,
)
from ineq.op_rules.decompositions import get_loss_reduction, read_dims
from ineq.op_rules.replacements import stabilize_softmax
from ineq.op_rules.rule import Kind, MatmulSlots, OpRule

RECURRENCES = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_LP_POOLS = F.lp_pool1d, F.lp_pool2d, F.lp_pool3d


def _make_reader(names: str) -> Callable[[Node], dict[str, Any]]:
    return lambda node: {name: get_saved(node, name) for name in names.split()}


def _read_addition(node: Node, is_subtraction: bool = False) -> dict[str, Any]:
    alpha = get_saved(node, "alpha")
    return {"alpha": alpha, "is_plain_sum": alpha == 1 and not is_subtraction}


def _read_swap(node: Node, names: tuple[str, ...] = ()) -> dict[str, Any]:
    order = list(range(max(len(get_shape((node, 0))), 1)))
    a, b = [to_signed(get_saved(node, name)) for name in names] or (0, -1)
    order[a], order[b] = order[b], order[a]
    return {"permutation": tuple(order)}


def _read_permutation(node: Node) -> dict[str, Any]:
    dims = read_dims(node, "dims")["dims"]
    return {"permutation": tuple(dim % len(dims) for dim in dims)}


def _make_matmul_rule(operators: str, has_bias: bool, *saved_names: Any) -> OpRule:
    slots = MatmulSlots(0, 1, 2, saved_names) if has_bias else MatmulSlots(None, 0, 1, saved_names)
    return OpRule(
        operators,
        Kind.MATMUL,
        matmul=slots,
        read_attributes=_make_reader("alpha beta" if has_bias else ""),
        find_input_dim=batch_dims.map_through_matmul,
        select_gradient=gradients.select_matmul_gradient,
        build_jacobian=jacobians.build_matmul,
        cancellation=cancellation.make_matmul_rule(slots),
    )


# Each of these is `OpRule` with the defaults of a family of operators.
_linear = partial(OpRule, is_linear=True)
_reshape = partial(_linear, kind=Kind.RESHAPE, build_jacobian=jacobians.build_identity)
_transpose = partial(
    _linear, kind=Kind.TRANSPOSE, is_view=True, find_input_dim=batch_dims.map_through_permutation
)
_elementwise = partial(
    OpRule,
    kind=Kind.ELEMENTWISE,
    find_input_dim=batch_dims.map_through_broadcast,
    select_gradient=lambda *_: gradients.ParameterGradient,
    build_jacobian=jacobians.build_elementwise,
)
_addition = partial(
    _elementwise, kind=Kind.ADD, is_linear=True, cancellation=cancellation.SKIP_CONNECTION
)
_rectifier = partial(_elementwise, cancellation=cancellation.RECTIFIER)
_saturating = partial(_elementwise, cancellation=cancellation.SATURATION)
_along_dims = partial(
    OpRule, read_attributes=read_dims, find_input_dim=batch_dims.map_through_other_dims
)
_per_row = partial(OpRule, find_input_dim=batch_dims.map_through_first_dim)
_normalization = partial(
    _per_row, kind=Kind.NORMALIZATION, select_gradient=gradients.select_channel_gradient
)
_lookup = partial(
    OpRule,
    find_input_dim=batch_dims.map_through_lookup,
    select_gradient=gradients.select_lookup_gradient,
)
_loss = partial(_per_row, get_reduction=get_loss_reduction)  # A reduced loss has no dimension.
_elementwise_loss = partial(_loss, find_input_dim=batch_dims.map_through_broadcast)
_NORM_CANCELLATION = cancellation.PROJECTION._replace(compute_gain_sq=normalization.compute_gain_sq)

RULES = [
    _reshape("View UnsafeView ReshapeAlias Alias Unsqueeze Unsqueeze:1", is_view=True),
    _reshape("Squeeze Squeeze:1 Squeeze:2 Squeeze:3 Squeeze:4", is_view=True),
    _reshape("Clone ToCopy"),
    _transpose("T", read_attributes=_read_swap),
    _transpose("Transpose", read_attributes=partial(_read_swap, names=("dim0", "dim1"))),
    _transpose("Permute", read_attributes=_read_permutation),
    _elementwise(
        "Rsub Abs Pow Pow:1 Pow:2 Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1P Sin Cos Tan Atan Erf "
        "Sinh Cosh Clamp Clamp:1 ClampMin ClampMax Maximum Minimum Where MaskedFill Addcmul Lerp "
        "Lerp:1 NativeDropout Celu Celu:1 LogSigmoid Softshrink Hardswish Hardshrink Threshold "
        "Threshold:1 RreluWithNoise"
    ),
    _elementwise("Add:1 Sub:1 Rsub:1 Neg", is_linear=True),
    _addition("Add", read_attributes=_read_addition),
    _addition("Sub", read_attributes=partial(_read_addition, is_subtraction=True)),
    _elementwise("Mul", is_linear=True, exponent=1, cancellation=cancellation.PRODUCT),
    _elementwise("Div", is_linear=True, exponent=-1, cancellation=cancellation.QUOTIENT),
    _elementwise("Mul:1", is_linear=True, exponent=1),
    _elementwise("Div:1", is_linear=True, exponent=-1),
    _elementwise(
        "Expand",
        kind=Kind.EXPAND,
        is_view=True,
        select_gradient=lambda *_: gradients.BroadcastGradient,
    ),
    _rectifier("Relu LeakyRelu LeakyRelu:1 PreluKernel Elu Elu:1 Silu Softplus Hardtanh"),
    _rectifier("Mish", decompose=decompositions.decompose_mish, wrong_order=2),
    _saturating("Tanh"),
    _saturating("Gelu", stable_replacements={F.gelu: replacements.gelu}, modules=(nn.GELU,)),
    _elementwise("Sigmoid", cancellation=cancellation.SIGMOID),
    _elementwise(
        "Hardsigmoid",
        replacements={F.hardsigmoid: replacements.hardsigmoid},
        modules=(nn.Hardsigmoid,),
    ),
    _make_matmul_rule("Mm Bmm", False, "self", "mat2"),
    _make_matmul_rule("Mv", False, "self", "vec"),
    _make_matmul_rule("Addmm", True, "mat1", "mat2"),
    _make_matmul_rule("Baddbmm", True, "batch1", "batch2"),
    _make_matmul_rule("Addmv", True, "mat", "vec"),
    _along_dims("SafeSoftmax SplitWithSizes UnsafeSplit Cumsum Gather Amax Amin Max Min Var"),
    _along_dims("Split Unbind", is_view=True),
    _along_dims("Select", kind=Kind.SLICE, is_view=True),
    _along_dims("Slice", Kind.SLICE, is_view=True, find_input_dim=batch_dims.map_through_slice),
    _along_dims("Cat Stack", kind=Kind.JOIN, is_linear=True),
    _along_dims("IndexSelect", kind=Kind.GATHER),
    _along_dims(
        "Flip Roll",
        read_attributes=partial(read_dims, name="dims"),
        build_jacobian=jacobians.build_permutation,
    ),
    _along_dims(
        "ConstantPadNd",
        read_attributes=lambda node: {"dims": tuple(range(-len(get_saved(node, "pad")) // 2, 0))},
    ),
    _along_dims("Glu", cancellation=cancellation.SATURATION),
    _along_dims("Logsumexp", cancellation=cancellation.PROJECTION),
    _along_dims(
        "Softmax",
        cancellation=cancellation.SOFTMAX,
        stable_replacements=stabilize_softmax("softmax") | stabilize_softmax("softmin"),
        modules=(nn.Softmax, nn.Softmax2d, nn.Softmin),
    ),
    _along_dims(
        "LogSoftmax", stable_replacements=stabilize_softmax("log_softmax"), modules=(nn.LogSoftmax,)
    ),
    _along_dims("Sum:1", is_linear=True, get_reduction=lambda _: "sum"),
    _along_dims("Mean:1", is_linear=True, get_reduction=lambda _: "mean"),
    _linear("Sum Nansum", get_reduction=lambda _: "sum"),
    _linear("Mean", get_reduction=lambda _: "mean"),
    _along_dims("Std", decompose=decompositions.decompose_std, wrong_order=2),
    _along_dims(
        "LinalgVectorNorm", decompose=partial(decompositions.decompose_norm, "ord"), wrong_order=2
    ),
    OpRule("Norm:1", decompose=partial(decompositions.decompose_norm, "p"), wrong_order=2),
    OpRule("Dist", decompose=decompositions.decompose_dist, wrong_order=2),
    OpRule(
        "EuclideanDist",
        decompose=decompositions.decompose_euclidean_dist,
        wrong_order=2,
        replacements={torch.cdist: replacements.cdist},
    ),
    _per_row("MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveAvgPool2D AdaptiveMaxPool2D"),
    _per_row(
        "AvgPool2D AvgPool3D",
        replacements={pool: replacements.mask_zero_windows(pool) for pool in _LP_POOLS},
        modules=(nn.LPPool1d, nn.LPPool2d, nn.LPPool3d),
    ),
    _per_row(
        "Convolution",
        kind=Kind.CONVOLUTION,
        read_attributes=_make_reader("stride padding dilation transposed output_padding groups"),
        select_gradient=gradients.select_convolution_gradient,
    ),
    _normalization("NativeGroupNorm", cancellation=_NORM_CANCELLATION),
    _normalization(
        "NativeLayerNorm",
        read_attributes=normalization.read_layer_norm_attributes,
        find_input_dim=batch_dims.map_through_layer_norm,
        build_jacobian=normalization.build_layer_norm_jacobian,
        cancellation=_NORM_CANCELLATION,
        decompose=normalization.decompose_normalization,
        wrong_order=3,
        replacements={F.layer_norm: replacements.layer_norm},
    ),
    BATCH_NORM := _normalization(
        "NativeBatchNorm CudnnBatchNorm MiopenBatchNorm",
        read_attributes=_make_reader("training"),
        build_jacobian=jacobians.build_elementwise,
        decompose=normalization.decompose_normalization,
        wrong_order=3,
    ),
    # The backward operators of those two, which appear where the user's code takes a gradient.
    OpRule("NativeLayerNormBackward CudnnBatchNormBackward MiopenBatchNormBackward", wrong_order=2),
    OpRule("NativeBatchNormBackward", wrong_order=2),
    OpRule(
        "",
        replacements=dict.fromkeys((F.rms_norm, torch.rms_norm), replacements.rms_norm),
        modules=(nn.RMSNorm,),
    ),
    OpRule(
        "WeightNormInterface",
        decompose=decompositions.decompose_weight_norm,
        wrong_order=2,
        replacements={torch_private.fused_weight_norm: decompositions.weight_norm},
    ),
    _lookup(
        "Embedding",
        read_attributes=gradients.read_embedding_attributes,
        replacements={F.embedding_bag: replacements.embedding_bag},
        modules=(nn.EmbeddingBag,),
    ),
    _lookup("Index", kind=Kind.GATHER, read_attributes=gradients.read_index_attributes),
    OpRule(
        "IndexPut IndexPutImpl IndexAdd IndexCopy MaskedScatter Scatter ScatterAdd", Kind.SCATTER
    ),
    OpRule("CopySlices", Kind.JOIN),
    OpRule(
        "ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention "
        "ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention "
        + " ".join(ATTENTION_NODES),
        find_input_dim=batch_dims.map_through_attention,
        replacements=attention.make_replacements(),
        modules=(nn.MultiheadAttention,),
    ),
    OpRule(
        "",
        replacements={f: replacements.disable_fused_rnn(f) for f in RECURRENCES},
        modules=(nn.RNNBase,),
    ),
    _elementwise_loss("MseLoss SmoothL1Loss HuberLoss SoftMarginLoss BinaryCrossEntropy"),
    _loss("MultiMarginLoss", decompose=decompositions.decompose_multi_margin_loss, wrong_order=2),
    _elementwise_loss(
        "BinaryCrossEntropyWithLogits",
        stable_replacements={
            F.binary_cross_entropy_with_logits: replacements.binary_cross_entropy_with_logits
        },
    ),
    NLL_LOSS := _loss(
        "NllLoss NllLoss2D",
        replacements=replacements.make_linear_cross_entropy(F.cross_entropy),
        stable_replacements={F.cross_entropy: replacements.cross_entropy}
        | replacements.make_linear_cross_entropy(replacements.cross_entropy),
    ),
]
