"""The optimal constant: the largest c for which K - c AAᵀ is positive semidefinite."""

import torch
from torch import Tensor

from ineq.capture.objective import ScalarObjective, concatenate_rows
from ineq.errors import IneqError
from ineq.execution import parameter_gradients
from ineq.execution.context import ExecutionContext
from ineq.execution.norms import compute_gram

MAX_OUTPUTS = 1024
# Directions of the output that vary this little, relative to its components, count as null.
_NULL_SQ = 1e-12
# Below this, float32 gradients no longer determine the constant to 1e-4.
_WELL_CONDITIONED = 1e-5


def estimate_sample_elements(output_count: int, activation_count: int) -> int:
    """Raise if `output_count` exceeds `MAX_OUTPUTS`."""
    if output_count > MAX_OUTPUTS:
        raise IneqError(
            f"The output has {output_count:,} components, and constant='optimal' takes at most "
            f"{MAX_OUTPUTS:,}, since it solves an eigenproblem of that size for each sample. "
            "Use constant='circuit', or make the model return only what f reads."
        )
    return output_count * (activation_count + 16 * output_count)


def compute_constant(context: ExecutionContext, rhs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's constant, its relative error for this f, and whether float32 is too coarse."""
    objective, batch_size = context.objective, context.batch_size
    # Where f reads a parameter, its gradient there is not the model's alone.
    context = context.exclude_parameters(context.plan.options.read_by_f)
    basis, x = list(objective.iter_components()), context.dataflow.x
    passes = [context.compute_vjp(v, x + context.plan.gradients.delta_values) for v in basis]
    edges = map(context.graph.get_edge, x)
    rows = ([deltas[edge].reshape(batch_size, -1) for deltas in passes] for edge in edges)
    input_gram = torch.stack([compute_gram(*gradients) for gradients in rows]).sum(0)
    grams = parameter_gradients.reduce_reparametrized(context, passes, compute_gram)
    grams |= parameter_gradients.reduce_fallback(context, basis, compute_gram)
    kernel = sum(grams.values(), torch.zeros_like(input_gram))
    kernel = kernel + parameter_gradients.compute_closed_form_gram(context, passes)
    constant, conditioning, is_unresolved = compute_largest_multiple(kernel, input_gram)
    diagonal, error = kernel.diagonal(dim1=1, dim2=2), is_unresolved.double()
    sizes = torch.cat([diagonal, input_gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)], 1)
    is_safe = (conditioning > _WELL_CONDITIONED) & ((sizes > 1e-30) & (sizes < 1e30)).all(1)
    if isinstance(objective, ScalarObjective):
        # K - c AAᵀ is semidefinite only down to the null directions, which f may emphasize.
        v = concatenate_rows(next(objective.iter_vjp_inputs()).cotangents, batch_size)
        error += (_NULL_SQ * (v.square() * diagonal).sum(1) / rhs).nan_to_num()
    return constant, error, ~is_safe


def compute_largest_multiple(kernel: Tensor, input_gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The constant for batches `[n, k, k]` of K and G = AAᵀ, how far K is from singular, and
    whether it is so near that float64 cannot tell the constant from 0.

    With both at unit trace, μ = max vᵀGv / vᵀ(K + G)v gives c = (1 - μ) / μ. Whitening by K + G
    drops the null space that they share, and gives μ = 1 where G's range leaves K's.
    """
    tiny = torch.finfo(kernel.dtype).tiny
    K_trace, G_trace = (m.diagonal(dim1=1, dim2=2).sum(1) for m in (kernel, input_gram))
    K = (kernel / K_trace.clamp_min(tiny)[:, None, None]).nan_to_num(0, 0, 0)
    G = (input_gram / G_trace.clamp_min(tiny)[:, None, None]).nan_to_num(0, 0, 0)
    total = K + G
    # The constant ignores the scale of each output, and softmax outputs span many decades.
    size_sq = total.diagonal(dim1=1, dim2=2)
    unit = torch.where(size_sq > 1e-290, size_sq.rsqrt(), 0)
    values, vectors = torch.linalg.eigh(total * unit[:, :, None] * unit[:, None, :])
    is_kept = values > _NULL_SQ
    whitening = unit[:, :, None] * vectors * torch.where(is_kept, values.rsqrt(), 0)[:, None, :]
    # K's fraction 1 - μ of each kept direction. A dropped one gets 1, which is never the minimum.
    fractions = whitening.mT @ K @ whitening + torch.diag_embed((~is_kept).to(K.dtype))
    minimum = torch.linalg.eigvalsh(fractions)[:, 0]
    conditioning = torch.where(is_kept, values, 1).amin(1)
    minimum = torch.where(minimum * conditioning > 1e-14, minimum, 0)
    constant = torch.where(G_trace == 0, 0, minimum / (1 - minimum) * K_trace / G_trace)
    return constant, values[:, 0] * minimum, (minimum == 0) & (conditioning < 1e-6)
