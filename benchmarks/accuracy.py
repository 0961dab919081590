"""The maximum relative error of the Jacobian norms, over all samples of the benchmark networks."""

import copy

import torch

import ineq
from benchmarks.checks import MAIN_PROBLEMS, OTHER_PROBLEMS
from examples.common import print_table


@torch.no_grad()
def compute_dense_norms(model, x):
    """Return the Jacobian norms in float64, at the activation derivatives of the model's dtype."""
    derivatives = []
    for layer, activation in zip(model[:-1:2], model[1::2], strict=True):
        x, vjp_fn = torch.func.vjp(activation, layer(x))
        derivatives.append(vjp_fn(torch.ones_like(x))[0].double())
    norms = []
    for indices in torch.arange(len(x)).split(16):
        J, chunk_norms = torch.eye(model[0].in_features, dtype=torch.float64), []
        for layer, derivative in zip(model[::2], derivatives, strict=False):
            J = derivative[indices, :, None] * (layer.weight.double() @ J)
            gram = J @ J.mT if J.shape[1] < J.shape[2] else J.mT @ J
            chunk_norms.append(torch.linalg.eigvalsh(gram)[:, -1].sqrt())
        norms.append(torch.stack(chunk_norms))
    return torch.cat(norms, 1)


def main():
    problems = MAIN_PROBLEMS | {
        name: OTHER_PROBLEMS[name] for name in OTHER_PROBLEMS if "orthogonal" in name
    }
    rows = []
    for name, (make_problem, _) in problems.items():
        model, x, y, f = make_problem()
        errors = []
        for dtype, rtols in (torch.float64, [None]), (torch.float32, [None, 0.01, 0.05]):
            model_copy = copy.deepcopy(model).to(dtype)
            expected = compute_dense_norms(model_copy, x.to(dtype))
            for rtol in rtols:
                layers = ineq.check(model_copy, x, y, f=f, rtol=rtol).layers[1:]
                actual = torch.stack([layer.jacobian_norm for layer in layers])
                error = (actual / expected - 1).abs()
                failure_count = f" ({int((error > rtol).sum())})" if rtol else ""
                errors.append(f"{error.max():.1e}{failure_count}")
        rows.append([name, f"{expected.numel():,}", *errors])
    print_table(["Network, samples", "Norms", "float64", "float32", "rtol=0.01", "rtol=0.05"], rows)
