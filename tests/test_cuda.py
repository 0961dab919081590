"""On a GPU, results equal those on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import ineq
from ineq.pytree import map_tensors
from tests.model_cases import CASES, Net, build_case
from tests.oracle import assert_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("constant", ["published", "layerwise", "circuit", "optimal"])
def test_model_cases_match_cpu(name, constant):
    case, cuda_case = build_case(name), build_case(name)
    report = ineq.check(cuda_case.model.cuda(), case.make_inputs(), f=case.f, constant=constant)
    expected = ineq.check(case.model, case.make_inputs(), f=case.f, constant=constant)
    assert_close(report.lhs, expected.lhs, 1e-7)
    assert_close(report.rhs, expected.rhs)


def test_tf32_and_autocast_do_not_affect_iterative_result(monkeypatch):
    model, x = ineq.MLP([784, 512, 512, 10], "tanh"), torch.randn(600, 784)
    expected = ineq.check(model, x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    rng_state = torch.cuda.get_rng_state()
    with torch.autocast("cuda"):
        report = ineq.check(model.cuda(), x)
    assert_close(report.lhs, expected.lhs, 4e-5)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)


@pytest.mark.parametrize("kind", ["input", "parameter", "batch", "bound"])
def test_penalty_gradients_match_cpu(kind):
    model = ineq.MLP([8, 16, 16, 3], "gelu", norm="layer").double()
    cuda_model, batch = copy.deepcopy(model).cuda(), (torch.randn(9, 8), torch.arange(9) % 3)
    ineq.penalty(model, *batch, f=F.cross_entropy, kind=kind).backward()
    ineq.penalty(
        cuda_model, *map_tensors(torch.Tensor.cuda, batch), f=F.cross_entropy, kind=kind
    ).backward()
    for actual, expected in zip(cuda_model.parameters(), model.parameters(), strict=True):
        assert_close(actual.grad.cpu(), expected.grad, 1e-7, atol=1e-12)


def make_step(interface, kind, model):
    def compute_recorded_loss(x, y):
        with ineq.record(model) as step:
            loss = F.cross_entropy(model(x), y)
        return loss + 0.1 * step.penalty(loss, kind=kind)

    objective = ineq.Regularized(model, F.cross_entropy, **{kind: 0.1})
    return compute_recorded_loss if interface == "record" else objective


def make_cuda_batch():
    return torch.randn(16, 8, device="cuda"), torch.randint(3, (16,), device="cuda")


def assert_gradients_match_eager(model, kind, batch):
    total = make_step("Regularized", kind, model)(*batch)
    expected = torch.autograd.grad(total, list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("interface", ["Regularized", "record"])
@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
def test_step_replays_from_a_cuda_graph(interface, kind):
    model = ineq.MLP([8, 16, 16, 3], "gelu", norm="layer").cuda()
    step, batch, stream = make_step(interface, kind, model), make_cuda_batch(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*batch).backward()
    torch.cuda.current_stream().wait_stream(stream)
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step(*batch).backward()
    for tensor, values in zip(batch, make_cuda_batch(), strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_gradients_match_eager(model, kind, batch)


@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
def test_step_compiles_with_reduce_overhead(kind):
    model = ineq.MLP([8, 16, 16, 3], "gelu", norm="layer").cuda()
    step = torch.compile(make_step("Regularized", kind, model), mode="reduce-overhead")
    counters["inductor"].clear()
    for _ in range(4):
        model.zero_grad()
        step(*(batch := make_cuda_batch())).backward()
        assert_gradients_match_eager(model, kind, batch)
    assert not counters["inductor"]["cudagraph_skips"]


def test_module_that_a_custom_backward_calls_is_isolated():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.save_for_backward(x)
            ctx.module = module
            return module(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(ctx.module(x), x, gradient)[0], None

    def forward(m, x):
        return Recompute.apply(m.a(x), m.block)

    block = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout(0.5))
    model, x = Net(forward, a=torch.nn.Linear(4, 4), block=block), torch.randn(6, 4)
    expected = ineq.gradient_norms(model, x).input_grad_sq
    assert_close(ineq.gradient_norms(model.cuda(), x).input_grad_sq, expected, 1e-5)
