"""Each replacement equals the torch function that it replaces, on drawn arguments."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from ineq import op_rules
from ineq.capture.function_modes import TracingMode
from ineq.op_rules import attention

# Each builder takes `choose(*values)` and `tensor(*shape)`, and returns a call with no arguments.


def build_rms_norm(choose, tensor):
    x, shape = tensor(choose(0, 2), 3, 4), choose((4,), [3, 4])
    function, eps = choose(F.rms_norm, torch.rms_norm), choose(None, 0.1)
    weight = choose(None, tensor(*shape))
    return choose(
        lambda: function(x / 1000, shape, weight, eps),
        lambda: function(input=x / 1000, normalized_shape=shape, eps=eps, weight=weight),
    )


def build_layer_norm(choose, tensor):
    x, shape = tensor(2, 3, 4), choose((4,), [3, 4])
    weight, bias = choose(None, tensor(*shape)), choose(None, tensor(*shape))
    return lambda: torch.vmap(lambda row: F.layer_norm(row, shape, weight, bias, 0.1))(x)


def build_attention(choose, tensor):
    batch_size, query_count, head_count = choose(0, 2, 2), choose(0, 3, 3), choose(2, 4)
    query = tensor(batch_size, head_count, query_count, 4)
    key, value = tensor(batch_size, 2, 5, 4), tensor(batch_size, 2, 5, 4)
    additive = tensor(query_count, 5).detach()
    biases = causal_upper_left(query_count, 5), causal_lower_right(query_count, 5)
    mask = choose(None, additive, additive > 0.5, *biases)
    is_causal = mask is None and choose(False, True)
    options = {"scale": choose(None, 0.3), "enable_gqa": head_count == 4}
    function = F.scaled_dot_product_attention
    return choose(
        lambda: function(query, key, value, mask, 0.0, is_causal, **options),
        lambda: function(
            query, key=key, value=value, is_causal=is_causal, attn_mask=mask, **options
        ),
    )


def build_multi_head_attention(choose, tensor):
    x, batch_first = tensor(3, 3, 4), choose(False, True)
    layer = nn.MultiheadAttention(4, 2, add_bias_kv=choose(False, True), batch_first=batch_first)
    options = {
        "need_weights": choose(False, True),
        "attn_mask": choose(None, torch.ones(3, 3).triu(1).bool()),
        "key_padding_mask": choose(None, torch.tensor([[False, False, True]] * 3)),
    }
    return lambda: layer.to(x.dtype)(x, x, x, **options)[0]


def build_recurrence(choose, tensor):
    options = choose({}, {"bidirectional": True}, {"num_layers": 2, "batch_first": True})
    x, relu_rnn = tensor(3, 2, 4), nn.RNN(4, 3, nonlinearity="relu", **options)
    layer = choose(relu_rnn, *(cls(4, 3, **options) for cls in (nn.RNN, nn.GRU, nn.LSTM)))
    return lambda: layer.to(x.dtype)(x)[0]


def build_embedding_bag(choose, tensor):
    mode, weight = choose("sum", "mean", "max"), tensor(5, 3)
    ids, offsets = torch.tensor([[1, 4, 2], [0, 0, 3]]), choose(None, [0, 2, 2, 6], [0], [0, 6])
    options = {"mode": mode, "padding_idx": choose(None, 0, -1)}
    if offsets:
        ids, options["offsets"] = ids.flatten(), torch.tensor(offsets)
        options["include_last_offset"] = offsets[-1] == 6 and choose(False, True)
    if mode == "sum":
        options["per_sample_weights"] = choose(None, tensor(*ids.shape))
    return lambda: F.embedding_bag(ids, weight, **options)


def build_activation(choose, tensor):
    x = 3 * tensor(*choose((), (0, 3), (2, 5), (20,)))
    return choose(
        lambda: F.hardsigmoid(x),
        lambda: F.hardsigmoid(x.clone(), inplace=True),
        lambda: F.gelu(input=x),
        lambda: F.gelu(x, approximate="tanh"),
    )


def build_lp_pool(choose, tensor):
    rank, order, ceil_mode = choose(1, 2, 3), choose(1, 2, 4, 2.0), choose(False, True)
    x, pool = tensor(2, 2, *[3] * rank), getattr(F, f"lp_pool{rank}d")
    stride = choose(None, 1)
    return lambda: pool(x, order, 2, stride=stride, ceil_mode=ceil_mode)


def build_softmax(choose, tensor):
    x, name = tensor(*choose((3,), (2, 0), (2, 3), (2, 3, 4))), choose("softmax", "log_softmax")
    function = getattr(choose(F, torch, torch.special, torch.Tensor), name)
    dim, dtype = choose(0, -1), choose(None, torch.float64)
    return choose(
        lambda: function(x, dim),
        lambda: function(x, dim=dim, dtype=dtype),
        lambda: getattr(x, name)(axis=dim),
        lambda: getattr(torch, name)(input=x, dim=dim),
        lambda: getattr(F, name)(x),
        lambda: F.softmin(x, dim, dtype=dtype),
    )


def build_cross_entropy(choose, tensor):
    shape = choose((3,), (0, 3), (2, 3), (2, 3, 2))
    x, class_dim = tensor(*shape), int(len(shape) > 1)
    target = choose(x.detach().argmin(class_dim), x.detach().softmax(class_dim))
    options = {"reduction": choose("sum", "none"), "label_smoothing": choose(0.0, 0.1)}
    options["weight"] = choose(None, tensor(3).detach().abs())
    return lambda: F.cross_entropy(x, target, **options)


def build_linear_cross_entropy(choose, tensor):
    x, weight, bias = tensor(4, 3), tensor(5, 3), choose(None, tensor(5))
    options = {"reduction": choose("mean", "sum", "none"), "ignore_index": choose(None, 1)}
    options["options"] = choose(None, nn.LinearCrossEntropyOptions())
    return lambda: F.linear_cross_entropy(x, weight, torch.arange(4), linear_bias=bias, **options)


def build_binary_cross_entropy(choose, tensor):
    x = tensor(*choose((), (0, 3), (2, 3)))
    target, weights = tensor(*x.shape).detach(), tensor(*x.shape[1:]).detach().abs()
    options = {"weight": choose(None, weights), "pos_weight": choose(None, weights / 10)}
    options |= choose({"reduction": "none"}, {"reduction": "sum"}, {"size_average": False}, {})
    return lambda: F.binary_cross_entropy_with_logits(x, target, **options)


def build_cdist(choose, tensor):
    a, b = tensor(*choose((0,), (3,), (2, 3), (26,)), 4), tensor(*choose((2,), (1, 5)), 4)
    p, mode = choose(0.5, 1, 2, 3, torch.inf), choose((), ("donot_use_mm_for_euclid_dist",))
    return lambda: torch.cdist(a, b, p, *mode)


def build_weight_norm(choose, tensor):
    dim, v = choose(0, 1, 2), tensor(2, 3, 4)
    g = tensor(*(size if index == dim else 1 for index, size in enumerate(v.shape)))
    return choose(
        lambda: torch._weight_norm(v, g, dim), lambda: torch._weight_norm(v, g=g, dim=dim)
    )


BUILDERS = [value for name, value in dict(globals()).items() if name.startswith("build_")]


class TensorSubclass(torch.Tensor):
    pass


def compare_with_torch(build, data, replacements, dtype, has_autocast):
    leaves, subclass = [], data.draw(st.sampled_from([torch.Tensor, torch.Tensor, TensorSubclass]))

    def make_tensor(*shape):
        leaves.append(torch.randn(shape, dtype=dtype, requires_grad=True))
        return leaves[-1].as_subclass(subclass)

    def choose(*values):
        return values[data.draw(st.integers(0, len(values) - 1))]

    torch.manual_seed(data.draw(st.integers(0, 99)))
    call, mode = build(choose, make_tensor), TracingMode()
    mode.replacements = replacements
    is_attention = build in (build_attention, build_multi_head_attention)
    min_token_count = choose(1, 512) if is_attention else 512
    with torch.autocast("cpu", enabled=has_autocast):
        expected = call()
        with patch.object(attention, "MIN_TOKEN_COUNT", min_token_count), mode:
            actual = call()
    # bfloat16 has three significant digits, and a replacement rounds at other points.
    tolerance = 1e-10 if dtype == torch.float64 else 5e-2
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(actual, expected, **options)
    if dtype == torch.float64 and expected.numel():
        cotangent = torch.randn_like(expected)
        gradients = (
            torch.autograd.grad(result, leaves, cotangent, True, materialize_grads=True)
            for result in (actual, expected)
        )
        # torch's own slope for hardsigmoid is a float32 constant.
        torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-10)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("build", BUILDERS)
@settings(max_examples=max(60, settings().max_examples))
@given(st.data())
def test_replacement_equals_torch_in_float64(build, data):
    compare_with_torch(build, data, op_rules.STABLE_REPLACEMENTS, torch.float64, False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("build", BUILDERS)
@settings(max_examples=max(20, settings().max_examples))
@given(st.data(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_training_replacement_has_the_dtype_of_torch_under_autocast(build, data, dtype):
    compare_with_torch(build, data, op_rules.REPLACEMENTS, dtype, True)
