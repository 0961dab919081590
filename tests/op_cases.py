"""One use of each operator that has an `OpRule`.

A case maps h of shape `[batch_size, 2, 4]` and a parameter p of shape `[2, 4]` to a tensor.
"""

import torch
import torch.nn.functional as F
from torch import nn

INDEX = torch.tensor([1, 0, 1])
MASK = torch.tensor([True, False, True, False])
UNARY = """
    abs exp expm1 sin cos tan atan erf sinh cosh neg tanh sigmoid clone relu
""".split()  # noqa: SIM905
ACTIVATIONS = """
    celu logsigmoid softshrink hardswish hardshrink leaky_relu elu silu softplus hardtanh mish gelu
    hardsigmoid rrelu glu celu_ elu_ leaky_relu_
""".split()  # noqa: SIM905
ALONG_LAST_DIM = "cumsum amax amin var std sum mean logsumexp softmax log_softmax nansum".split()  # noqa: SIM905


def apply_per_sample(function):
    return lambda h, p: torch.stack([function(row * p) for row in h])


def copy_into_slice(h, p):
    copy = h.clone()
    copy[:, 0] = h[:, 1] * p[0]
    return copy


def apply_weight_norm(h, p):
    return F.linear(h, torch._weight_norm(p, p[:, :1].exp(), 0))


CASES = {
    **{name: lambda h, p, name=name: getattr(torch, name)(h * p) for name in UNARY},
    **{name: lambda h, p, name=name: getattr(F, name)(3 * h * p) for name in ACTIVATIONS},
    **{name: lambda h, p, name=name: getattr(torch, name)(h * p, -1) for name in ALONG_LAST_DIM},
    **{
        name: lambda h, p, name=name: getattr(torch, name)((h * p).exp())
        for name in ("sqrt", "rsqrt", "reciprocal", "log", "log1p")
    },
    **{
        name: lambda h, p, name=name: getattr(torch, name)(h, p.exp())
        for name in ("add", "sub", "rsub", "mul", "div", "maximum", "minimum", "clamp")
    },
    **{
        f"{name} of a scalar": lambda h, p, name=name: (
            getattr(torch.ops.aten, name).Scalar(h, 3) * p
        )
        for name in ("add", "sub", "rsub", "mul", "div")
    },
    "flip": lambda h, p: h.flip(2) * p,
    "flip of two dimensions": lambda h, p: h.flip(-1, 1) * p + h,
    "flip of time-first input": lambda h, p: h.transpose(0, 1).flip(0).transpose(0, 1) * p,
    "flip of a parameter": lambda h, p: h * p.flip(0),
    "roll": lambda h, p: h.roll(1, -1) * p + h,
    "roll of two dimensions": lambda h, p: h.roll((1, -1), (1, 2)) * p + h,
    "roll of flattened tokens": lambda h, p: h.view(-1, 4).roll(3, 1).view_as(h) * p + h,
    "roll and its inverse": lambda h, p: h.roll(3).tanh().roll(-3) * p,
    "scaled add": lambda h, p: torch.add(h.tanh(), h, alpha=3).add(p, alpha=2),
    "pow": lambda h, p: h**3 + h.exp() ** p + 2**h,
    "clamp to scalars": lambda h, p: (h.clamp(-0.2, 0.3) + h.clamp_min(0) + h.clamp_max(0)) * p,
    "where": lambda h, p: torch.where(MASK, h, p) + h.masked_fill(MASK, 2),
    "addcmul": lambda h, p: torch.addcmul(h, h, p, value=2),
    "lerp": lambda h, p: torch.lerp(h, p, 0.3) + torch.lerp(h, h.sin(), p),
    "dropout": lambda h, p: torch.native_dropout(h, 0.3, False)[0] * p,
    "threshold": lambda h, p: F.threshold(h, 0.1, 2) + F.threshold(h * p, 0.1, 2, inplace=True),
    "prelu": lambda h, p: F.prelu(h, p[:, 0]),
    "expand": lambda h, p: h * p.expand_as(h) + h[:, :1].expand_as(h),
    "squeeze": lambda h, p: (h[:, None].squeeze(1) * p)[:, None, None].squeeze((1, 2)),
    "squeeze in place": lambda h, p: (h * p).unsqueeze_(1).squeeze_(1)[..., None].squeeze(),
    "alias": lambda h, p: torch.ops.aten.alias(h).to(h.dtype, copy=True) * p,
    "permute": lambda h, p: h.permute(2, 0, 1).tanh().permute(1, 2, 0) * p,
    "matmul": lambda h, p: h @ p.T,
    "matmul by columns": lambda h, p: (p @ h[:, 0].T).T + h[:, 1, :2],
    "matrix-vector product": lambda h, p: h @ p[0] + torch.addmv(p[1, 0], h[:, 0], p[1])[:, None],
    "batched matmul": lambda h, p: torch.baddbmm(p[:, :2], h, h.mT, alpha=2) @ h,
    "split": lambda h, p: torch.cat([*h.split(2, 2)[::-1], *h.split([1, 3], 2)], 2) * p[0, 0],
    "unsafe split": lambda h, p: torch.mul(*torch.unsafe_split(h * p, 2, 2)),
    "unbind": lambda h, p: torch.stack(h.unbind(1)[::-1], 1) * p,
    "gather": lambda h, p: (h * p).gather(2, INDEX.expand(len(h), 2, 3)),
    "index_select": lambda h, p: (h * p).index_select(2, INDEX),
    "max and min": lambda h, p: (h * p).max(2).values * h.min(2).values,
    "pad": lambda h, p: F.pad(h * p, (1, 2)),
    "vector_norm": lambda h, p: torch.linalg.vector_norm(h * p, 3, 2),
    "norm": lambda h, p: torch.ops.aten.norm(h * p, 2, [2]),
    "dist": apply_per_sample(lambda row: torch.dist(row[0], row[1])),
    "cdist": lambda h, p: torch.cdist(h, p, 3),
    "cdist by matmul": lambda h, p: torch.cdist(h, p, compute_mode="use_mm_for_euclid_dist"),
    "full reductions": apply_per_sample(lambda row: row.sum() * row.sin().mean()),
    "pooling in 2D": lambda h, p: F.max_pool2d((h * p)[:, None], 2) * F.avg_pool2d(h[:, None], 2),
    "pooling in 3D": lambda h, p: (
        F.max_pool3d((h * p).view(-1, 1, 2, 2, 2), 2) * F.avg_pool3d(h.view(-1, 1, 2, 2, 2), 2)
    ),
    "adaptive pooling": lambda h, p: F.adaptive_avg_pool1d(h * p, 3) * F.adaptive_max_pool1d(h, 3),
    "lp_pool": lambda h, p: F.lp_pool1d(h * p, 2, 2),
    "convolution": lambda h, p: F.conv1d(h, p.view(2, 2, 2), p[:, 0], padding=1),
    "grouped convolution": lambda h, p: F.conv1d(h, p.view(4, 1, 2), groups=2),
    "transposed convolution": lambda h, p: F.conv_transpose1d(h, p.view(2, 2, 2), stride=2),
    "group_norm": lambda h, p: F.group_norm(h, 1, p[:, 0], p[:, 1]),
    "layer_norm": lambda h, p: F.layer_norm(h, (4,), p[0], p[1]),
    "rms_norm": lambda h, p: F.rms_norm(h, (2, 4), p, 1e-3),
    "batch_norm": lambda h, p: F.batch_norm(h, h.new_ones(2), h.new_full((2,), 3), *p[:, :2]),
    "weight_norm": apply_weight_norm,
    "embedding": lambda h, p: h * F.embedding((h[..., 0] > 0).long(), p, padding_idx=0),
    "embedding_bag": lambda h, p: h * F.embedding_bag((h[:, 0] > 0).long(), p)[:, None],
    "index": lambda h, p: h * p[(h[..., 0] > 0).long()],
    "scatter": lambda h, p: h.scatter(1, INDEX[:2, None].expand_as(h), h * p),
    "scatter_add": lambda h, p: h.scatter_add(1, INDEX[::2, None].expand_as(h), h * p),
    "index_add": lambda h, p: h.index_add(1, INDEX[:2], h * p).index_copy(1, INDEX[:1], h[:, :1]),
    "index_put": lambda h, p: h.index_put((torch.arange(len(h)),), h * p, accumulate=True),
    "masked_scatter": lambda h, p: h.masked_scatter(MASK, (h * p)[..., :2]),
    "copy into a slice": copy_into_slice,
    "attention": lambda h, p: F.scaled_dot_product_attention(*[(h * p)[:, None]] * 3),
    "lstm": lambda h, p: torch.lstm(
        h[..., :2], [h.new_zeros(1, len(h), 2)] * 2, [p.view(8, 1).repeat(1, 2)] * 2, *LSTM_OPTIONS
    )[0],
    **{
        name: lambda h, p, name=name: getattr(F, name)(
            (h * p).sigmoid(), torch.full_like(h, 0.3), reduction="none"
        )
        for name in (
            "mse_loss",
            "smooth_l1_loss",
            "huber_loss",
            "soft_margin_loss",
            "binary_cross_entropy",
            "binary_cross_entropy_with_logits",
        )
    },
    "nll_loss": lambda h, p: (
        F.cross_entropy(h * p, (h[:, 0] > 0).long(), reduction="none")
        * F.cross_entropy(h[:, 0], (h[:, 1, 0] > 0).long(), reduction="none")[:, None]
    ),
    "multi_margin_loss": lambda h, p: F.multi_margin_loss(
        (h * p).flatten(1), (h[:, 0, 0] > 0).long(), p=2, reduction="none"
    ),
}
# has_biases, num_layers, dropout, train, bidirectional, batch_first
LSTM_OPTIONS = False, 1, 0.0, False, False, True
# torch's own backward multiplies by 1/6 in float32, also for float64 inputs.
REFERENCE_FORMS = {"hardsigmoid": lambda h, p: (h * p / 2 + 0.5).clamp(0, 1)}
# Plain autograd has no second derivative for these, or a wrong one.
WITHOUT_DOUBLE_BACKWARD = {
    "attention",
    "embedding_bag",
    "multi_margin_loss",
    "weight_norm",
}


class OpModel(nn.Module):
    def __init__(self, apply_op):
        super().__init__()
        self.apply_op, self.first = apply_op, nn.Linear(3, 8)
        self.p = nn.Parameter(0.5 * torch.randn(2, 4))
        self.last = nn.Linear(apply_op(torch.randn(2, 2, 4), self.p).numel() // 2, 2)

    def forward(self, x):
        h = self.apply_op(self.first(x).view(-1, 2, 4), self.p)
        return self.last(h.reshape(len(x), -1)).tanh()
