"""Requirements for GPU support that can be tested on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import ineq
from ineq.capture.function_modes import TracingMode
from tests import oracle
from tests.model_cases import build_case
from tests.oracle import assert_close


class KernelRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.cudnn_flags = set(), set(), set()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **(kwargs or {}))
        self.names.add(kernel.overloadpacket.__name__)
        self.dtypes.add(getattr(result, "dtype", None))
        if kernel.overloadpacket.__name__ in ("addmm", "mm"):
            self.cudnn_flags.add(torch.backends.cudnn.enabled)
        return result


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_run_as_matmuls_without_cudnn(layer):
    rnn = layer(3, 4).eval()
    with KernelRecorder() as recorder, TracingMode():
        rnn(torch.randn(5, 2, 3))
    assert recorder.cudnn_flags == {False} and not any("rnn" in name for name in recorder.names)
    assert torch.backends.cudnn.enabled


def test_rms_norm_on_gpu_uses_no_fused_kernel():
    with FakeTensorMode():
        x, weight = torch.empty(5, 4, device="cuda"), torch.empty(4, device="cuda")
        with KernelRecorder() as recorder, TracingMode():
            assert F.rms_norm(x, (4,), weight).device.type == "cuda"
    assert "rsqrt" in recorder.names and not any("rms" in name for name in recorder.names)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("eps", [None, 0.1])
def test_unfused_rms_norm_matches_torch(dtype, eps):
    x, weight = 1e-3 * torch.randn(5, 3, 4).to(dtype), torch.randn(3, 4).to(dtype)
    with TracingMode():
        actual = F.rms_norm(x, (3, 4), weight, eps)
    torch.testing.assert_close(actual, F.rms_norm(x, (3, 4), weight, eps))


@pytest.mark.parametrize("options", [{"projections": 2}, {"kind": "parameter"}, {"kind": "batch"}])
def test_float32_penalty_creates_no_float64_tensor(options):
    model, x = ineq.MLP([4, 8, 5], norm="layer"), torch.randn(6, 4)
    with KernelRecorder() as recorder:
        ineq.penalty(model, x, **options).backward()
    assert torch.float32 in recorder.dtypes and torch.float64 not in recorder.dtypes


def test_data_parallel_is_measured_without_replicas(monkeypatch):
    case = build_case("plain")
    parallel_model = nn.DataParallel(case.model)
    monkeypatch.setattr(nn.DataParallel, "forward", None)
    assert_close(
        ineq.check(parallel_model, case.make_inputs()).rhs,
        oracle.compute_per_sample(case.model, case.make_inputs()).rhs,
    )


def test_attention_gradient_is_unchanged_under_default_device():
    case = build_case("attention_stem")
    x, expected = case.make_inputs(), ineq.penalty(case.model, case.make_inputs())
    with torch.device("cpu"):
        actual = ineq.penalty(case.model, x)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(value, case.model[2].weight)[0] for value in (actual, expected)
    )
    assert_close(actual_gradient, expected_gradient)
