"""All five interfaces accept the same models and agree with a loop over samples."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ineq
from tests import oracle
from tests.model_cases import Net
from tests.oracle import assert_close

# From the outputs `[batch, steps, features]` of two heads, to the model's output.
LAYOUTS = {
    "batch first": lambda a, b: a * b,
    "steps first": lambda a, b: (a * b).transpose(0, 1),
    "batch last": lambda a, b: (a * b).movedim(0, -1),
    "ensemble": lambda a, b: torch.stack([a, b]),
    "flattened by sample": lambda a, b: (a * b).flatten(0, 1),
    "flattened by step": lambda a, b: (a * b).transpose(0, 1).flatten(0, 1),
    "pooled": lambda a, b: (a * b).mean(1),
}
FUNCTIONS = {
    "none": None,
    "mean": lambda u: u.sin().mean(),
    "sum": lambda u: u.sin().sum(),
    "scaled mean": lambda u: 0.3 * u.sin().mean(),
    "torch sum": lambda u: F.huber_loss(u, torch.ones_like(u), reduction="sum"),
    "mean by count": lambda u: u.sin().sum() / u.numel(),
}
SIZES = st.sampled_from([1, 2, 3, 4, 6])


@settings(max_examples=max(60, settings().max_examples))
@given(
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(list(FUNCTIONS)),
    st.tuples(SIZES, SIZES, SIZES, st.integers(1, 3)),
    st.sampled_from([None, "layer", "rms"]),
    st.integers(0, 99),
)
def test_interfaces_agree(layout, function_name, sizes, norm, seed):
    torch.manual_seed(seed)
    (batch_size, step_count, input_count, output_count), f = sizes, FUNCTIONS[function_name]
    heads = {name: ineq.MLP([input_count, 4, output_count], "tanh", norm=norm) for name in "ab"}
    model = Net(lambda m, x: LAYOUTS[layout](m.a(x), m.b(x)), **heads).double()
    x = torch.randn(batch_size, step_count, input_count, dtype=torch.float64)
    expected = oracle.compute_per_sample(model, x, f=f)
    report, norms = ineq.check(model, x, f=f), ineq.gradient_norms(model, x, f=f)
    with ineq.record(model) as step:
        output = model(x)
        loss = f(output) if f else None
    for kind, values, measured in (
        ("input", expected.input_grad_sq, (report.input_grad_sq, norms.input_grad_sq)),
        ("parameter", expected.rhs, (report.rhs, norms.parameter_grad_sq)),
    ):
        penalty = ineq.penalty(model, x, f=f, kind=kind, reduction="none")
        for actual in (*measured, penalty, step.penalty(loss, kind=kind, reduction="none")):
            assert_close(actual.detach(), values, 1e-8)
        if f:
            objective = ineq.Regularized(model, f, **{kind: 1.0})
            objective(x)
            assert_close(objective.parts[kind], values.mean(), 1e-8)
