"""`check` and `gradient_norms` have no side effects on the model or the process."""

import gc
import inspect
import random
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from itertools import product
from threading import Event

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ineq
from ineq import torch_private
from ineq.capture.isolation import enable_full_precision
from ineq.cleanup import CleanupStack
from ineq.linalg import onednn
from tests import oracle
from tests.model_cases import CASES, Net, build_case
from tests.oracle import assert_close
from tests.snapshots import snapshot_model, snapshot_torch_state


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.covering
def test_state_is_unchanged_after_success_or_failure(name, dtype):
    case = build_case(name, torch.float32)
    x = case.make_inputs()
    case.f(
        case.model.train()(*x) if isinstance(x, tuple) else case.model.train()(x.clone())
    ).sum().backward()
    case.model.to(dtype)
    initial_state = snapshot_model(case.model)
    ineq.check(case.model, x, f=case.f)
    with pytest.raises(ineq.IneqError):
        ineq.gradient_norms(case.model, x, f=lambda output: case.f(output)[:, 7])
    assert snapshot_model(case.model) == initial_state
    torch.testing.assert_close(
        x, case.make_inputs() if dtype == torch.float32 else x, rtol=0, atol=0
    )


def test_writes_to_model_state_are_reverted():
    def forward(m, x):
        m.calls += 1
        m.last = x
        m.log.append(x)
        m.total.add_(1)
        m.a.weight.data.clamp_(-0.1, 0.1)
        return m.a(x)

    model, x = Net(forward, a=nn.Linear(4, 3)), torch.randn(5, 4)
    model.register_buffer("calls", torch.zeros(()))
    vars(model).update(log=[], total=torch.zeros(()))
    initial_state = snapshot_model(model)
    report = ineq.check(model, x)
    assert snapshot_model(model) == initial_state and not model.log
    assert_close(
        report.input_grad_sq, model.a.weight.detach().clamp(-0.1, 0.1).square().sum(), 1e-6
    )


def test_model_is_measured_in_eval_mode():
    model, x = ineq.MLP([4, 8, 3], norm="batch", dropout=0.5), torch.randn(5, 4)
    assert torch.equal(ineq.check(model.train(), x).lhs, ineq.check(model.eval(), x).lhs)


def test_shuffling_loader_does_not_change_rng_state():
    model, loader = ineq.MLP([4, 8, 3]), DataLoader(torch.randn(9, 4), 2, shuffle=True)
    initial_state = snapshot_model(model)
    ineq.check(model, loader)
    assert snapshot_model(model) == initial_state


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_check_works_with_grad_mode_disabled(context):
    def compute_lhs():
        torch.manual_seed(0)
        model, loss = ineq.MLP([4, 8, 3], norm="batch"), nn.CrossEntropyLoss(torch.rand(3))
        return ineq.check(model, torch.randn(20, 4), torch.arange(20) % 3, f=loss).lhs

    expected = compute_lhs()
    with context():
        assert torch.equal(compute_lhs(), expected)
        assert not torch.is_grad_enabled()


def test_pending_backward_and_gradient_hooks_are_unaffected():
    model, x, hook_calls = ineq.MLP([4, 8, 3]), torch.randn(5, 4), []
    model[0].weight.register_hook(hook_calls.append)
    model[2].register_full_backward_hook(lambda *call: hook_calls.append(call))
    loss = F.mse_loss(model(x), x[:, :3])
    ineq.check(model, x)
    assert not hook_calls
    loss.backward()
    assert len(hook_calls) == 2


def test_model_may_set_requires_grad_on_its_input():
    def forward(m, x):
        x.requires_grad = True
        return m.a(x)

    layer, x = nn.Linear(4, 3), torch.randn(5, 4)
    assert torch.equal(ineq.check(Net(forward, a=layer), x).lhs, ineq.check(layer, x).lhs)
    assert not x.requires_grad


def test_nested_writes_are_reverted():
    class Meter:
        count = 0

    def forward(m, x):
        m.logs["sizes"][0].append(len(x))
        m.logs["seen"].add(len(x))
        m.logs["total"].add_(1)
        m.logs["array"] += 1
        m.meter.count += 1
        m.recent.append(x)
        return m.a(x) * m.logs["total"] * m.meter.count

    logs = {"sizes": ([],), "seen": set(), "total": torch.zeros(()), "array": np.zeros(1)}
    model = Net(forward, a=nn.Linear(4, 1), logs=logs, meter=Meter(), recent=deque(maxlen=2))
    report = ineq.check(model, torch.zeros(5, 4))
    assert logs == {"sizes": ([],), "seen": set(), "total": 0, "array": 0}
    assert not vars(model.meter) and not model.recent
    assert_close(report.rhs, 1)


@pytest.mark.parametrize("shift", [0, 9])  # The second needs a pass in float64.
def test_weight_merge_in_train_method_is_reverted(shift):
    class MergingLinear(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    model, x = nn.Sequential(MergingLinear(2, 1), nn.Tanh()), torch.rand(5, 2)
    model[0].bias.data += shift
    initial_state = snapshot_model(model)
    report = ineq.check(model, x)
    assert snapshot_model(model) == initial_state
    expected = oracle.compute_per_sample(model.eval().double(), x.double())
    assert_close(report.input_grad_sq, expected.input_grad_sq, 1e-5)


@pytest.mark.parametrize("name", ["plain", "weight_norm", "lstm_stem", "routed_experts"])
def test_tensors_are_freed_without_garbage_collection(name):
    case = build_case(name, torch.float32)

    def count_tensors_after_check():
        ineq.check(case.model, case.make_inputs(), f=case.f)
        return sum(type(obj) in (torch.Tensor, nn.Parameter) for obj in gc.get_objects())

    count_tensors_after_check()
    gc.collect()
    gc.disable()
    try:
        assert count_tensors_after_check() == count_tensors_after_check()
    finally:
        gc.enable()


@pytest.mark.parametrize("is_faster", [False, True])
def test_onednn_is_used_only_for_jacobian_products_and_only_if_enabled(monkeypatch, is_faster):
    monkeypatch.setattr(onednn, "IS_FASTER", is_faster)
    linear, calls = torch_private.onednn_linear, []
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *a: calls.append(1) or linear(*a))
    model, x = ineq.MLP([256, 256, 256, 2], "tanh"), torch.randn(256, 256)
    objective = ineq.Regularized(model, torch.sum, input=1.0, parameter=1.0)
    objective(x).backward()
    assert not calls and torch.equal(objective.output, model(x))
    expected = ineq.check(model, x).lhs
    assert bool(calls) == is_faster
    calls.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_close(ineq.check(model, x).lhs, expected, 4e-5)
    assert not calls


def test_inherited_precision_stays_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with CleanupStack() as cleanup:
        enable_full_precision(cleanup, is_cuda=True)
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert not torch.backends.cudnn.enabled
    torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none" and torch.backends.cudnn.enabled
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
    with CleanupStack() as cleanup:
        enable_full_precision(cleanup, is_cuda=True)
        with torch.backends.cudnn.flags(enabled=True):
            assert torch.backends.cudnn.enabled


def compute_recorded_penalty(model, x):
    with ineq.record(model, at="net.0") as step:
        loss = model(x).mean()
    return step.penalty(loss)


def run_perturbed_pass(model, x):
    with ineq.record(model, at="net.0") as step:
        loss = model(x).mean()
    with step.perturb(loss):
        model(x)


CALLS = {
    "perturb": run_perturbed_pass,
    "record": compute_recorded_penalty,
    "at": lambda model, x: ineq.gradient_norms(model, x, f=torch.sum, at="net.0"),
    "check": lambda model, x: ineq.check(model, x, f=lambda u: u.sum(1)),
    "penalty": lambda model, x: ineq.penalty(model, x, f=torch.sum, kind="parameter"),
    "landscape": lambda model, x: ineq.landscape.along_gradient(model, x, f=torch.sum, lr=0.1),
}


def assert_interrupts_restore_state(name, context, stride):
    model = Net(lambda m, x: m.net(m.rnn(x)[0][:, -1]), rnn=nn.RNN(2, 2, batch_first=True))
    model.net, x = ineq.MLP([2, 2, 2], "tanh", norm="layer"), torch.randn(3, 1, 2)
    model.net[0].weight.register_hook(torch.neg)

    def run_with_interrupt(event_index):
        """Interrupt at call or return event `event_index`, and return the number of events."""
        event_count = 0

        def count_event(frame, event, _):
            nonlocal event_count
            is_cleanup = frame.f_code.co_flags & inspect.CO_GENERATOR and event == "return"
            event_count += event in ("call", "c_return") and not is_cleanup
            if event_count == event_index:
                sys.setprofile(None)
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            sys.setprofile(count_event)
            CALLS[name](model, x)
            sys.setprofile(None)
        return event_count

    with context():
        run_with_interrupt(-1)
        initial_state, total_events = (
            (snapshot_model(model), snapshot_torch_state()),
            run_with_interrupt(-1),
        )
        boundary_indices = [*range(1, 150), *range(total_events - 250, total_events - 3)]
        boundary_indices = [*range(1, total_events - 3)] if name == "record" else boundary_indices
        event_indices = boundary_indices + random.Random(0).sample(range(1, total_events - 3), 250)
        for event_index in event_indices[::stride]:
            run_with_interrupt(event_index)
            assert (snapshot_model(model), snapshot_torch_state()) == initial_state, event_index
    assert len(model.net[0].weight._backward_hooks) == 1


# Python reports and ignores an interrupt raised while it finalizes a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("name", "context", "stride"),
    [
        ("record", nullcontext, 1),
        ("at", nullcontext, 13),
        ("check", torch.inference_mode, 13),
        ("penalty", torch.inference_mode, 13),
        ("landscape", nullcontext, 13),
        *(
            pytest.param(name, context, 1, marks=pytest.mark.exhaustive)
            for name, context in product(CALLS, [nullcontext, torch.inference_mode])
            if (name, context) != ("record", nullcontext)
        ),
    ],
)
def test_state_is_restored_after_interrupt_at_any_call(name, context, stride):
    assert_interrupts_restore_state(name, context, stride)


def test_other_threads_keep_their_rng_stream_and_original_model():
    model, x, draws = ineq.MLP([4, 8, 3], dropout=0.5), torch.randn(6, 4), []

    def use_model_and_rng():
        draws.append(torch.rand(1))
        model(x).sum().backward()

    def f(u):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(use_model_and_rng).result()
        return u.sum(1)

    torch.manual_seed(1)
    ineq.check(model, DataLoader(x, 2, shuffle=True), f=f)
    actual = torch.cat([*draws, torch.rand(1)]), model[0].weight.grad
    draw_count, model[0].weight.grad = len(draws), None
    draws.clear()
    torch.manual_seed(1)
    for _ in range(draw_count):
        use_model_and_rng()
    torch.testing.assert_close(actual, (torch.cat([*draws, torch.rand(1)]), model[0].weight.grad))


def test_concurrent_checks_and_penalties_match_oracle():
    model, x = ineq.MLP([8, 30, 3], "tanh"), torch.randn(20, 8)
    slow_model = Net(lambda m, x: time.sleep(0.002) or m.net(x), net=model)
    calls = [
        lambda: ineq.check(slow_model, x).rhs.mean(),
        lambda: ineq.penalty(slow_model, x, kind="parameter"),
    ]
    initial_state = snapshot_model(slow_model)
    with ThreadPoolExecutor(3) as pool:
        values = [future.result().item() for future in [pool.submit(call) for call in calls * 8]]
    assert snapshot_model(slow_model) == initial_state
    assert_close(values, oracle.compute_per_sample(model, x).rhs.mean(), 1e-5)


def test_record_does_not_block_other_threads_and_may_exit_in_any_order():
    model, x = ineq.MLP([4, 5, 1], "tanh").double(), torch.randn(6, 4).double()
    expected, initial_state = (
        oracle.compute_per_sample(model, x).input_grad_sq.mean(),
        snapshot_model(model),
    )
    has_entered, has_exited = Event(), Event()

    def record_in_worker():
        assert_close(ineq.check(model, x).input_grad_sq.mean(), expected)
        with ineq.record(model) as step:
            has_entered.set()
            assert has_exited.wait(20)
            model(x)
        return step.penalty()

    with ThreadPoolExecutor(1) as pool:
        with ineq.record(model) as step:
            future = pool.submit(record_in_worker)
            assert has_entered.wait(20)
            model(x)
        has_exited.set()
        assert_close(torch.stack([step.penalty(), future.result()]).detach(), expected)
    assert snapshot_model(model) == initial_state


def test_record_works_in_an_exit_stack():
    model, x = ineq.MLP([4, 5, 1], "tanh"), torch.randn(6, 4)
    initial_state = snapshot_model(model), snapshot_torch_state()
    with ExitStack() as stack:
        step = stack.enter_context(ineq.record(model))
        model(x)
    assert (snapshot_model(model), snapshot_torch_state()) == initial_state
    assert_close(
        step.penalty().detach(), oracle.compute_per_sample(model, x).input_grad_sq.mean(), 1e-5
    )
