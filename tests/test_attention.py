"""Attention in linear memory equals torch's math attention."""

import copy
import weakref
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ineq
from ineq import op_rules
from ineq.autograd_nodes import find_ancestor_nodes, get_node_type, run_backward, to_node_type
from ineq.capture import captured_graph
from ineq.capture.function_modes import TracingMode
from ineq.op_rules import attention, attention_blocks
from ineq.op_rules.attention import MIN_TOKEN_COUNT, compute_attention
from ineq.pytree import flatten_tensors
from ineq.validation import derivatives
from tests import language_models
from tests.penalty_reference import assert_value_and_gradients_close, compute_reference_penalty

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-11)
use_math_kernel = partial(sdpa_kernel, SDPBackend.MATH)
FUSED_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"
MASKS = {
    "none": lambda shape: None,
    "boolean": lambda shape: torch.rand(shape) < 0.6,
    "boolean, empty row": lambda shape: fill_first_row(torch.rand(shape) < 0.6, False),
    "additive": torch.randn,
    "additive, empty row": lambda shape: fill_first_row(torch.randn(shape), -torch.inf),
    "additive, finite minimum": lambda shape: fill_first_row(torch.randn(shape), -1e30),
}


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "MIN_TOKEN_COUNT", 1)
    monkeypatch.setattr(attention_blocks, "BLOCK_QUERY_COUNT", 3)


def use_default_sizes():
    return patch.object(attention, "MIN_TOKEN_COUNT", MIN_TOKEN_COUNT)


def fill_first_row(mask, value):
    mask[..., 0, :] = value
    return mask


def compute_math_attention(*args, **options):
    with use_math_kernel():
        return F.scaled_dot_product_attention(*args, **options)


def get_node_types(tensor):
    return set(map(get_node_type, find_ancestor_nodes([tensor])))


def uses_blocks(tensor):
    return "IneqAttentionBackward" in get_node_types(tensor)


def make_operands(shape=(2, 2, 5, 4), dtype=torch.float64, device="cpu"):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for _ in range(3)]


def compute_derivatives(output, leaves, order=2):
    """The output, and at each order the gradients of a nonlinear function of the previous one."""
    results = previous = [output]
    for index in range(order):
        value = sum(t.double().sin().sum() for t in previous)
        options = {"create_graph": index < order - 1, "materialize_grads": True}
        previous = torch.autograd.grad(value, leaves, retain_graph=True, **options)
        results = [*results, *previous]
    return results


class AttentionModel(nn.Module):
    def __init__(self, attend=None, width=4):
        super().__init__()
        self.attend = attend or (lambda *qkv: F.scaled_dot_product_attention(*qkv))
        self.stem, self.qkv = nn.Linear(3, width), nn.Linear(width, 3 * width)
        self.out, self.head = nn.Linear(width, width), nn.Linear(width, 2)

    def forward(self, x):
        h = self.stem(x)
        q, k, v = self.qkv(h).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        h = h + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return self.head(h.tanh().mean(1))


def make_problem(attend=None, token_count=5):
    return AttentionModel(attend).double(), torch.randn(3, token_count, 3).double()


def compute_loss(output):
    return output.sin().sum(1)


def assert_penalty_matches_reference(model, x, kind):
    actual = ineq.penalty(model, x, f=compute_loss, kind=kind)
    assert uses_blocks(actual)
    with use_math_kernel():  # Also for a checkpoint's recomputation.
        expected = compute_reference_penalty(model, x, compute_loss, kind)
        assert_value_and_gradients_close(actual, expected, [*model.parameters()])


@settings(max_examples=max(120, settings().max_examples))
@given(st.data())
def test_derivatives_match_math_attention_on_drawn_arguments(data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    query_dims, key_dims, has_groups = choose(
        ((2, 3), (2, 3), False),
        ((2, 4), (2, 2), True),
        ((2, 2), (1, 1), False),
        ((1, 2), (3, 2), False),
        ((2, 1, 2), (2, 2, 2), False),
        ((3,), (3,), False),
        ((), (), False),
    )
    query_count, key_count = choose(7, 1, 3), choose(7, 1, 4, 9)
    shapes = (*query_dims, query_count, 4), (*key_dims, key_count, 4)
    shapes += ((*key_dims, key_count, choose(4, 4, 3)),)
    operands = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    leaves = [operands[i].requires_grad_() for i in choose((0, 1, 2), (0, 1, 2), (0,), (1,), (2,))]
    mask_shape = choose((query_count, key_count), (1, key_count), (*shapes[0][:-1], key_count))
    mask = MASKS[choose(*MASKS)](mask_shape)
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    options = {"is_causal": mask is None and choose(True, False), "enable_gqa": has_groups}
    options["scale"] = choose(None, 0.3, -0.7)
    with patch.object(attention_blocks, "_CPU_BLOCK_ELEMENTS", choose(1, 50, 1000)):
        output, order = compute_attention(*operands, mask, **options), choose(2, 2, 3)
        actual = compute_derivatives(output, leaves, order)
    assert uses_blocks(output)
    expected = compute_math_attention(*operands, mask, **options)
    assert_close(actual, compute_derivatives(expected, leaves, order))


@pytest.mark.parametrize("mask_name", ["boolean", "additive"])
def test_mask_combines_with_is_causal(mask_name):
    operands, mask = make_operands(), MASKS[mask_name]((5, 5))
    future = torch.ones(5, 5).triu(1).bool()
    mask = mask if mask_name == "boolean" else mask.double()
    combined = mask & ~future if mask_name == "boolean" else mask.masked_fill(future, -torch.inf)
    actual = compute_derivatives(compute_attention(*operands, mask, is_causal=True), operands)
    assert_close(actual, compute_derivatives(compute_math_attention(*operands, combined), operands))


def test_one_tensor_as_all_operands_and_in_place_change_of_output():
    x = make_operands()[0]
    actual, expected = (
        compute_derivatives(attend(x, x, x).mul_(2), [x], order=4)
        for attend in (compute_attention, compute_math_attention)
    )
    assert_close(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("reason", ["short", "dropout", "learned mask"])
def test_unsupported_call_takes_math_path(reason):
    operands, results = make_operands(), []
    bias = torch.randn(5, 5, dtype=torch.float64, requires_grad=True)
    options = {"dropout": {"dropout_p": 0.3}, "learned mask": {"attn_mask": bias}}.get(reason, {})
    for attend in compute_attention, compute_math_attention:
        torch.manual_seed(1)
        with use_default_sizes() if reason == "short" else nullcontext():
            output = attend(*operands, **options)
        assert not uses_blocks(output)
        results.append(compute_derivatives(output, [*operands, bias]))
    assert_close(*results)


def test_invalid_arguments_raise():
    q, k, v = make_operands()
    for arguments, options in [
        ((q, k, torch.cat([v, v], 2)), {"is_causal": True}),
        ((q, k.float(), v), {}),
        ((q, k, v, torch.ones(4, 5).bool()), {}),
        ((q.repeat(1, 3, 1, 1)[:, :5], k, v), {"enable_gqa": True}),
    ]:
        with pytest.raises((RuntimeError, ValueError)):
            compute_attention(*arguments, **options)


@pytest.mark.parametrize("mask_name", ["none", "boolean, empty row", "additive"])
def test_autocast_is_as_accurate_as_bfloat16(mask_name):
    operands, mask = make_operands(dtype=torch.float32), MASKS[mask_name]((5, 5))
    with torch.autocast("cpu"):
        actual = compute_derivatives(compute_attention(*operands, mask), operands)
    assert actual[0].dtype == torch.bfloat16 and uses_blocks(actual[0])
    expected = compute_derivatives(compute_math_attention(*operands, mask), operands)
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).norm() < 0.03 * reference.norm()


def test_functional_transforms_match_math_attention():
    def differentiate(attend):
        hessian = torch.func.hessian(lambda x: attend(x, x, x).sin().sum())
        return torch.vmap(hessian)(x)

    x = torch.randn(2, 1, 1, 4, 2, dtype=torch.float64)
    assert_close(differentiate(compute_attention), differentiate(compute_math_attention))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("batching", ["vmap", "is_grads_batched"])
def test_batched_backward_pass_is_differentiable(batching, order):
    x, results = make_operands()[0], []
    cotangents = torch.randn(3, *x.shape, dtype=torch.float64)
    for attend in compute_attention, compute_math_attention:
        output = attend(x, x, x, is_causal=True)
        if order == 2:
            (output,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        compute_vjp = partial(torch.autograd.grad, output, x, create_graph=True)
        if batching == "vmap":
            (rows,) = torch.vmap(compute_vjp)(cotangents)
        else:
            (rows,) = compute_vjp(cotangents, is_grads_batched=True)
        results.append(compute_derivatives(rows, [x], order=1))
    assert_close(*results)


def test_backward_frees_the_private_graph():
    saved = []

    def pack(tensor):
        saved.append(weakref.ref(packed := tensor.detach()))
        return packed

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = compute_attention(*make_operands()).sum()
    assert all(reference() is not None for reference in saved) and len(saved) > 7
    loss.backward()
    assert all(reference() is None for reference in saved)


@pytest.mark.parametrize("kind", ["input", "parameter", "batch"])
def test_penalty_needs_no_probe_and_no_finite_differences(kind):
    mask = fill_first_row(torch.rand(5, 5) < 0.6, False)
    model, x = make_problem(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask))
    with (
        patch.object(captured_graph, "ScalingProbe") as probe,
        patch.object(derivatives, "_count_untracked_elements") as guard,
    ):
        assert_penalty_matches_reference(model, x, kind)
    assert (probe.call_count, guard.call_count) == (0, 0)


def test_probe_tolerates_a_nondeterministic_fused_backward():
    def run_noisy_backward(*args, **options):
        return tuple(g * (1 + 1e-13 * torch.randn_like(g)) for g in run_backward(*args, **options))

    model, x = make_problem(lambda *qkv: F.scaled_dot_product_attention(*qkv).tril())
    with patch.object(attention, "run_backward", side_effect=run_noisy_backward) as fused_backward:
        assert_penalty_matches_reference(model, x, "parameter")
    assert fused_backward.called


def test_penalty_through_checkpoint():
    def attend(*qkv):
        return checkpoint(F.scaled_dot_product_attention, *qkv, use_reentrant=False)

    assert_penalty_matches_reference(*make_problem(attend), "input")


def test_parameter_penalty_through_attention_between_parameters():
    class LatentModel(AttentionModel):
        def __init__(self):
            super().__init__()
            self.latents = nn.Parameter(torch.randn(1, 2, 5, 2))
            self.attend = self.attend_to_input

        def attend_to_input(self, q, k, v):
            latents = F.scaled_dot_product_attention(*[self.latents] * 3)
            return F.scaled_dot_product_attention(latents, k, v) + q

    assert_penalty_matches_reference(LatentModel().double(), make_problem()[1], "parameter")


def test_attention_across_samples_is_rejected():
    def attend(*qkv):
        return F.scaled_dot_product_attention(*(t.transpose(0, 2) for t in qkv)).transpose(0, 2)

    with pytest.raises(ineq.IneqError, match="mixes samples"):
        ineq.penalty(*make_problem(attend), kind="parameter")


@pytest.mark.parametrize("kind", ["input", "parameter"])
def test_penalty_on_a_loss_with_a_gradient_has_correct_third_derivative(kind):
    def compute_losses(x):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return gradient.square().sum((1, 2))

    model, x = make_problem()
    theta, expected = [*model.parameters()], 0
    with ineq.record(model) as step:
        losses = compute_losses(x.requires_grad_())
    with use_math_kernel():
        for loss in compute_losses(x):
            leaves = [x] if kind == "input" else theta
            gradients = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            expected = expected + sum(g.square().sum() for g in gradients) / len(x)
    assert uses_blocks(losses)
    assert_value_and_gradients_close(step.penalty(losses, kind=kind), expected, theta)


@pytest.mark.covering
@pytest.mark.parametrize("constant", ["published", "layerwise", "circuit", "optimal"])
def test_check_matches_math_path(constant):
    model, x = make_problem(token_count=2)
    actual = ineq.check(model, x, f=compute_loss, constant=constant)
    with use_default_sizes():
        expected = ineq.check(model, x, f=compute_loss, constant=constant)
    assert (expected.lhs > 0).all()
    assert_close((actual.lhs, actual.rhs), (expected.lhs, expected.rhs), rtol=1e-7)


@pytest.mark.parametrize("constant", ["published", "circuit"])
def test_bound_penalty_matches_math_path(constant):
    model, x = make_problem(token_count=2)
    compute = partial(ineq.penalty, model, x, f=compute_loss, kind="bound", constant=constant)
    with use_default_sizes():
        expected = compute()
    assert_value_and_gradients_close(compute(), expected, [*model.parameters()], rtol=1e-7)


def test_jacobian_norms_need_no_double_backward_formula():
    model, x = make_problem()
    model.head = nn.Linear(4, 40).double()
    with patch.dict(attention_blocks._FORMULAS, double_backward=None):
        actual = ineq.jacobian_norms(model, x)
    jacobians = torch.autograd.functional.jacobian(lambda x: model(x).sum(0), x)
    expected = torch.linalg.matrix_norm(jacobians.transpose(0, 1).flatten(2), 2)
    assert_close(actual, expected, rtol=1e-8)


@pytest.mark.parametrize("mask_name", ["none", "boolean, empty row", "additive, finite minimum"])
def test_gradient_norms_use_fused_kernel_only_where_it_is_correct(mask_name):
    mask = MASKS[mask_name]((5, 5))
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    model, x = make_problem(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask))
    with use_default_sizes(), KernelLog() as log:
        actual = ineq.gradient_norms(model, x, f=compute_loss).parameter_grad_sq.mean()
    assert (FUSED_BACKWARD in log.names) != mask_name.startswith("additive")
    with use_math_kernel():
        assert_close(actual, compute_reference_penalty(model, x, compute_loss, "parameter"))


@pytest.mark.parametrize("kernel", ["Flash", "Efficient", "Cudnn"])
def test_cuda_kernels_have_a_rule(kernel):
    node_type = to_node_type(f"ScaledDotProduct{kernel}Attention")
    assert hasattr(torch._C._functions, node_type) and node_type in op_rules.RULES_BY_TYPE


@pytest.mark.covering
@pytest.mark.parametrize("is_batched", [True, False])
@pytest.mark.parametrize("masks", ["none", "causal", "padding"])
@pytest.mark.parametrize("weights", ["none", "mean", "by head"])
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True, "add_zero_attn": True}])
def test_multi_head_attention_matches_torch(options, weights, masks, is_batched):
    layer = nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True, **options).double()
    x, memory = torch.randn(2, 5, 4).double(), torch.randn(2, 6, 3).double()
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    x, memory, padding = (t if is_batched else t[1] for t in (x, memory, padding))
    arguments = {
        "none": {},
        "causal": {"attn_mask": torch.ones(5, 6).triu(1).bool(), "is_causal": True},
        "padding": {"key_padding_mask": padding},
    }[masks] | {"need_weights": weights != "none", "average_attn_weights": weights == "mean"}
    with TracingMode():
        actual = flatten_tensors(layer(x, memory, memory, **arguments))
    with use_math_kernel():
        expected = flatten_tensors(layer(x, memory, memory, **arguments))
    assert uses_blocks(actual[0]) and "SoftmaxBackward0" not in get_node_types(actual[0])
    for results in zip(actual, expected, strict=True):
        assert_close(*(compute_derivatives(t, [*layer.parameters()]) for t in results))


@pytest.mark.parametrize("kind", ["input", "parameter"])
def test_transformer_encoder_layer_matches_reference(kind):
    block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model = nn.Sequential(nn.Linear(3, 4), block, nn.Flatten(), nn.Linear(20, 2)).double()
    assert_penalty_matches_reference(model, make_problem()[1], kind)


def build_hugging_face_problem(name):
    if name != "vit":
        return language_models.build_model(name), dict(language_models.make_batch(name, [7, 4]))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12}
    sizes |= {"num_hidden_layers": 2, "image_size": 4, "patch_size": 2, "initializer_range": 0.3}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    return model.double().eval(), {"pixel_values": torch.randn(2, 3, 4, 4).double()}


@pytest.mark.covering
@pytest.mark.parametrize("kind", ["input", "parameter"])
@pytest.mark.parametrize("name", ["llama", "bert", "vit"])
def test_hugging_face_model_matches_hand_written_penalty(name, kind):
    def compute_losses():
        return model(**batch).logits.flatten(1).sin().sum(1)

    model, batch = build_hugging_face_problem(name)
    theta, embeddings, x = [*model.parameters()], model.get_input_embeddings(), []
    with ineq.record(model, at=embeddings) as step:
        losses = compute_losses()
    actual, expected = step.penalty(losses, kind=kind), 0
    with use_math_kernel(), embeddings.register_forward_hook(lambda *call: x.append(call[2])):
        for loss in compute_losses():
            gradients = torch.autograd.grad(loss, x if kind == "input" else theta, None, True, True)
            expected = expected + sum(g.square().sum() for g in gradients) / len(losses)
    assert uses_blocks(actual)
    # Llama's normalization computes in float32.
    assert_value_and_gradients_close(actual, expected, theta, 1e-5 if name == "llama" else 1e-8)


@pytest.mark.exhaustive
@pytest.mark.timeout(600)  # Inductor starts with an empty cache.
@pytest.mark.parametrize(
    ("mask_name", "backend"), [("none", "inductor"), ("additive", "aot_eager")]
)
def test_compiled_step_keeps_blocks_and_matches_eager(mask_name, backend):
    def compile_graph(graph, inputs):
        targets.update(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    mask, targets = MASKS[mask_name]((5, 5)), set()
    mask = None if mask is None else mask.double()
    model, x = make_problem(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask))
    objective = ineq.Regularized(model, lambda u: u.sin().mean(), input=0.5, parameter=0.5)
    compiled = torch.compile(objective, backend=compile_graph)
    for batch in x, torch.randn_like(x):
        assert_value_and_gradients_close(compiled(batch), objective(batch), [*model.parameters()])
    assert attention_blocks.evaluate_blockwise in targets


class KernelLog(TorchDispatchMode):
    """Also inside ineq's blockwise operator."""

    def __init__(self):
        super().__init__()
        self.names, self.max_element_count = set(), 0

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.names.add(kernel.overloadpacket.__name__)
        if kernel is attention_blocks.evaluate_blockwise:
            with self:
                return attention_blocks._evaluate_blocks(*args)
        result = kernel(*args, **kwargs or {})
        sizes = (t.untyped_storage().nbytes() // t.itemsize for t in flatten_tensors(result))
        self.max_element_count = max([self.max_element_count, *sizes])
        return result


@pytest.mark.parametrize("kind", ["input", "parameter"])
def test_long_sequence_has_no_quadratic_tensor_and_no_host_read(kind, monkeypatch):
    monkeypatch.undo()
    model, x = AttentionModel(), torch.randn(2, MIN_TOKEN_COUNT + 8, 3)
    objective = ineq.Regularized(model, lambda u: u.sin().mean(), **{kind: 1.0})
    objective(x)
    with KernelLog() as log:
        objective(x).backward()
    assert log.max_element_count < x.shape[1] ** 2
    assert FUSED_BACKWARD in log.names
    assert log.names.isdisjoint(["_local_scalar_dense", "nonzero", "equal"])


@needs_cuda
@pytest.mark.parametrize("mask_name", [*MASKS, "causal"])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        (SDPBackend.MATH, torch.float64, 1e-9),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 1e-4),
        (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 5e-2),
        (SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 5e-2),
    ],
)
def test_cuda_derivatives_match_cpu(backend, dtype, tolerance, mask_name, monkeypatch):
    monkeypatch.undo()
    operands, is_causal = make_operands((2, 2, 523, 32), dtype, "cuda"), mask_name == "causal"
    mask = None if is_causal else MASKS[mask_name]((523, 523))
    cuda_mask = mask
    if mask is not None:
        cuda_mask = mask.to("cuda", dtype if mask.is_floating_point() else None)
        mask = cuda_mask.to("cpu", torch.float64 if mask.is_floating_point() else None)
    with sdpa_kernel([backend, SDPBackend.MATH]):
        output = compute_attention(*operands, cuda_mask, is_causal=is_causal)
    leaves = [t.detach().cpu().double().requires_grad_() for t in operands]
    expected = compute_derivatives(compute_math_attention(*leaves, mask, 0.0, is_causal), leaves)
    for value, reference in zip(compute_derivatives(output, operands), expected, strict=True):
        assert (value.cpu() - reference).norm() < tolerance * reference.norm()


@needs_cuda
@pytest.mark.parametrize("kind", ["input", "parameter", "batch", "bound"])
def test_cuda_penalty_gradients_match_cpu(kind, monkeypatch):
    monkeypatch.undo()
    model, x = AttentionModel(width=16), torch.randn(3, 523, 3)
    cuda_model = copy.deepcopy(model).cuda()
    ineq.penalty(model.double(), x.double(), f=compute_loss, kind=kind).backward()
    ineq.penalty(cuda_model, x.cuda(), f=compute_loss, kind=kind).backward()
    for actual, expected in zip(cuda_model.parameters(), model.parameters(), strict=True):
        assert (actual.grad.cpu() - expected.grad).norm() < 1e-3 * expected.grad.norm()


@needs_cuda
def test_cuda_gradient_norms_need_no_probe():
    model, x = AttentionModel(width=16), torch.randn(3, 37, 3)
    expected = ineq.gradient_norms(model, x, f=compute_loss).parameter_grad_sq
    with use_default_sizes(), patch.object(captured_graph, "ScalingProbe") as probe:
        actual = ineq.gradient_norms(model.cuda(), x, f=compute_loss).parameter_grad_sq
    assert probe.call_count == 0
    assert_close(actual.cpu(), expected, rtol=1e-4)
