"""FSDP2 on two gloo processes on loopback, compared with plain autograd on an unsharded model.

Starting the processes is the main cost, so one `torchrun` of this module runs many cases.
"""

import gc
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ineq
from ineq.capture import batch as batch_module
from ineq.capture.forward_pass import run_training_forward
from ineq.capture.model_info import inspect_model
from ineq.cleanup import CleanupStack
from tests.doc_pages import CODE_BLOCK_PATTERN, REPOSITORY_ROOT, read_page

RANKS = 0, 1
KINDS = "input", "parameter", "batch"
WEIGHT = 0.5
CASES = {"default": {}, "exhaustive": {}}
TIMEOUT_SECONDS = {"default": 300, "exhaustive": 900}
# Both workers are forked from one server, which imports the slow modules once.
TORCHRUN_SOURCE = f"""
import multiprocessing, torch.distributed.run
multiprocessing.set_forkserver_preload([{__name__!r}, "torch._dynamo", "ineq.api.record"])
torch.distributed.run.main()
"""


def add_cases(*variants, suite="default"):
    """Run the decorated function on both ranks, once for each dict of keyword arguments."""

    def register(function):
        for options in variants or [{}]:
            name = "-".join([function.__name__, *(f"{k}={v}" for k, v in options.items())])
            CASES[suite][name] = partial(function, **options)
        return function

    return register


def make_product(**choices):
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


class Cube(torch.autograd.Function):
    """Its backward reads a tensor outside the graph, so a guard runs the model again."""

    @staticmethod
    def forward(ctx, x, is_correct):
        ctx.save_for_backward(x)
        ctx.is_correct, ctx.scales = is_correct, torch.full_like(x, 0.3)
        return 0.1 * x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * ctx.scales * (x if ctx.is_correct else x.detach()) ** 2, None


class Block(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.norm, self.linear = variant, nn.LayerNorm(5), nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.rand(5))

    def compute_update(self, h):
        return self.linear(self.norm(h)).tanh()

    def forward(self, h, skip):
        if self.variant == "checkpoint inside":
            return h + checkpoint(self.compute_update, h, use_reentrant=False)
        update = self.compute_update(h)
        if self.variant in ("custom function", "wrong custom function"):
            update = Cube.apply(update, self.variant == "custom function")
        if self.variant == "no rules":  # Probes of the layout, and a backward pass for each sample.
            update = torch.special.erfcx(update) * torch.logaddexp(update, self.gain)
        return h + update * skip


class Network(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, has_tokens = variant, variant == "tied tokens"
        self.stem = nn.Embedding(3, 5) if has_tokens else nn.Linear(4, 5)
        self.blocks = nn.ModuleList([Block(variant), Block(variant)])
        self.head = nn.Linear(5, 40 if variant == "wide" else 3)
        self.unused = nn.Linear(2, 2)
        if has_tokens:
            self.head.weight = self.stem.weight
        if variant == "frozen":
            for part in self.stem, self.blocks[0], self.blocks[1].norm.weight:
                part.requires_grad_(False)

    def forward(self, x):
        h = skip = self.stem(x)
        for block in [*self.blocks] * (2 if self.variant == "repeated" else 1):
            if self.variant == "checkpoint outside":
                block = partial(checkpoint, block, use_reentrant=False)
            h = block(h, skip)
        return self.head(h)


def make_model(variant="plain", dtype=torch.float64):
    torch.manual_seed(0)
    return Network(variant).to(dtype)


def make_batch(rank, index=0, variant="plain", size=4):
    generator = torch.Generator().manual_seed(2 * index + rank)
    x = torch.randn(size, 4, dtype=torch.float64, generator=generator)
    y = torch.randint(3, (size,), generator=generator)
    return x[:, :3].argmax(1) if variant == "tied tokens" else x, y


@cache
def get_mesh(is_hybrid=False):
    if is_hybrid:
        return dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    return dist.init_device_mesh("cpu", (2,))


def shard_model(model, root=None, layout="nested", reshard=True, **options):
    options |= {"mesh": get_mesh(layout == "hybrid"), "reshard_after_forward": reshard}
    if layout == "grouped":
        fully_shard([*model.blocks], **options)
    elif layout != "root":
        for module in *model.blocks, model.unused:
            fully_shard(module, **options)
    if layout == "no root":
        fully_shard(model.stem, **options)
        fully_shard(model.head, **options)
    else:
        fully_shard(root or model, **options)
    return model


def compute_expected(model, x, y, kinds, at=None, parameters="", f=F.cross_entropy):
    """The loss plus the weighted penalties, from a loop over samples."""
    theta = [p for n, p in model.named_parameters() if p.requires_grad and n.startswith(parameters)]
    losses, input_sq, rows = [], [], []
    for sample, label in zip(x.split(1), y.split(1), strict=True):
        inputs = [sample.detach().requires_grad_(sample.is_floating_point())]

        def store_output(module, arguments, output, inputs=inputs):
            inputs.append(output if output.requires_grad else output.requires_grad_())

        with model.get_submodule(at).register_forward_hook(store_output) if at else nullcontext():
            losses.append(loss := f(model(inputs[0]), label))
        first, *rest = grad(loss, [inputs[-1], *theta], create_graph=True, materialize_grads=True)
        input_sq.append(first.square().sum())
        rows.append(torch.cat([gradient.flatten() for gradient in rest]))
    penalties = {
        "input": torch.stack(input_sq).mean(),
        "parameter": torch.stack(rows).square().sum(1).mean(),
        "batch": torch.stack(rows).mean(0).square().sum(),
    }
    return torch.stack(losses).mean() + WEIGHT * sum(penalties[kind] for kind in kinds)


def make_step(model, api, kinds, shard, at=None, parameters=None):
    """Return the sharded root, and a function from x and y to the total loss."""
    weights, root = dict.fromkeys(kinds, WEIGHT), model
    build = partial(ineq.Regularized, model, F.cross_entropy, at=at, parameters=parameters)
    if api in ("regularized before", "regularized root"):
        objective = build(**weights)
        root = objective if api == "regularized root" else model
    shard(model, root)
    if api == "regularized after":
        objective = build(**weights)

    def run_recorded(x, y):
        with ineq.record(model, at=at) as step:
            loss = F.cross_entropy(model(x), y)
        return loss + WEIGHT * sum(step.penalty(loss, kind=k, parameters=parameters) for k in kinds)

    def run_penalty(x, y):
        penalty = partial(ineq.penalty, model, x, y, f=F.cross_entropy, parameters=parameters)
        total = WEIGHT * sum(penalty(kind=kind, at=at) for kind in kinds)
        return total + F.cross_entropy(model(x), y)  # This frees the weights again.

    return root, {"record": run_recorded, "penalty": run_penalty}.get(api) or objective


def get_gradients(model):
    """Zeros stand for None, which autograd also gives for a gradient that is exactly 0."""
    gradients = {}
    for name, p in model.named_parameters():
        gradient = p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
        gradients[name] = torch.zeros(p.shape, dtype=p.dtype) if gradient is None else gradient
    return gradients


def assert_gradients_match(model, reference, compute_loss, tolerance=1e-10):
    """`compute_loss(rank)` is that rank's loss on `reference`."""
    reference.zero_grad()
    (sum(map(compute_loss, RANKS)) / len(RANKS)).backward()
    actual, expected = get_gradients(model), get_gradients(reference)
    scale = max(gradient.abs().max().item() for gradient in expected.values())
    assert_close(actual, expected, rtol=0, atol=tolerance * scale, check_dtype=False)


def assert_sharded(model):
    assert [n for n, p in model.named_parameters() if not isinstance(p, DTensor)] == []


@contextmanager
def count_collectives():
    """Yield a function that returns the numbers of all-gathers and of reductions."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module

    def spy(name):
        return mock.patch.object(module, name, wraps=getattr(module, name))

    with spy("foreach_all_gather") as gather, spy("foreach_reduce") as reduce:
        yield lambda: (gather.call_count, reduce.call_count)


@add_cases({})
def check_recipe():
    """It creates and destroys its own process group, so it is the first case."""
    blocks = CODE_BLOCK_PATTERN.findall(read_page(REPOSITORY_ROOT / "docs" / "large-models.md"))
    (source,), namespace = [b for b in blocks if "fully_shard" in b], {"__name__": "__main__"}
    exec(source, namespace)
    torch.manual_seed(0)
    reference = ineq.MLP([4, 16, 16, 3], "tanh")
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    generators = [torch.Generator().manual_seed(1 + rank) for rank in RANKS]
    for _ in range(3):
        optimizer.zero_grad()
        for generator in generators:
            x = torch.randn(8, 4, generator=generator).requires_grad_()
            loss = F.cross_entropy(reference(x), torch.randint(3, (8,), generator=generator))
            (gradient,) = grad(8 * loss, x, create_graph=True)
            ((loss + 0.1 * gradient.square().sum(1).mean()) / 2).backward()
        optimizer.step()
    expected = [p.chunk(2)[int(os.environ["RANK"])] for p in reference.parameters()]
    assert_close([p.to_local() for p in namespace["model"].parameters()], expected)


MAIN_APIS = "regularized after", "regularized root", "record"
APIS = *MAIN_APIS, "regularized before", "penalty"
VARIANTS = "frozen", "repeated", "checkpoint inside", "checkpoint outside", "custom function"


@add_cases(
    {"api": "regularized before", "accumulation": "no sync", "variant": "checkpoint outside"},
    {"api": "regularized root", "layout": "root", "variant": "custom function"},
    {"api": "record", "reshard": False, "variant": "tied tokens", "at": "stem"},
    {"api": "record", "variant": "frozen", "at": "blocks.0", "parameters": "head", "reshard": None},
)
@add_cases(
    *make_product(api=APIS, layout=["nested", "root", "grouped"], reshard=[True, False]),
    *make_product(api=["regularized root", "record"], layout=["nested", "hybrid"], reshard=[None]),
    *make_product(api=["regularized before", "record", "penalty"], layout=["no root"]),
    *make_product(kind=KINDS, api=MAIN_APIS),
    *make_product(api=MAIN_APIS, variant=[*VARIANTS, "no rules"]),
    *make_product(api=MAIN_APIS, accumulation=["sync", "no sync", "no reshard"]),
    *make_product(api=MAIN_APIS, variant=["tied tokens"], at=["stem"]),
    *make_product(api=MAIN_APIS, at=["blocks.0"], parameters=["blocks.1"], reshard=[True, False]),
    suite="exhaustive",
)
def check_training(
    kind=None, api="regularized after", variant="plain", accumulation=None, at=None, **options
):
    kinds, rank = [kind] if kind else KINDS, dist.get_rank()
    model, reference = make_model(variant), make_model(variant)
    parameters = options.pop("parameters", None)
    root, step = make_step(model, api, kinds, partial(shard_model, **options), at, parameters)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, reference)]
    batch_count = 2 if accumulation else 1
    for start in range(0, 2 * batch_count, batch_count):
        indices, value = range(start, start + batch_count), 0
        model.zero_grad()
        for index in indices:
            if accumulation in ("no sync", "no reshard"):
                root.set_requires_gradient_sync(index == indices[-1])
            if accumulation == "no reshard":
                root.set_reshard_after_backward(index == indices[-1])
            (total := step(*make_batch(rank, index, variant))).backward()
            value += total.detach()
        batches = [[make_batch(r, index, variant) for index in indices] for r in RANKS]
        compute = partial(compute_expected, reference, kinds=kinds, at=at)
        losses = [sum(compute(*b, parameters=parameters or "") for b in bs) for bs in batches]
        assert_gradients_match(model, reference, losses.__getitem__)
        assert_close(value, losses[rank].detach(), rtol=1e-10, atol=0)
        assert_sharded(model)
        for optimizer in optimizers:
            optimizer.step()


@add_cases({"api": "regularized after"})
@add_cases(*make_product(api=APIS, reshard=[True, False]), suite="exhaustive")
def check_mixed_precision(api, reshard=True):
    """With float64 weights, only the reduction rounds. bfloat16 has 8 significant bits."""
    for dtype, tolerance in (torch.float64, 1e-6), (torch.bfloat16, 16 * 2.0**-8):
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        model = make_model(dtype=torch.float32)
        reference = make_model(dtype=torch.float32).to(dtype).double()
        shard = partial(shard_model, mp_policy=policy, reshard=reshard)
        _, step = make_step(model, api, KINDS, shard)
        batches = [(x.bfloat16().float(), y) for x, y in map(make_batch, RANKS)]
        losses = [compute_expected(reference, x.double(), y, KINDS) for x, y in batches]
        step(*batches[dist.get_rank()]).backward()
        assert_gradients_match(model, reference, losses.__getitem__, tolerance)
        assert {p.grad.dtype for p in model.head.parameters()} == {torch.float32}


@add_cases({})
def check_ranks_with_different_guards():
    """Rank 1 has new shapes in each step, and so repeats the analyses that rank 0 has cached."""
    model, reference = make_model("no rules"), make_model("no rules")
    _, step = make_step(model, "record", KINDS, shard_model)
    for size in 1, 3, 4:  # They equal the number of classes, and of features.
        batches = [make_batch(0, size=2), make_batch(1, size=size)]
        model.zero_grad()
        step(*batches[dist.get_rank()]).backward()
        losses = [compute_expected(reference, *batch, KINDS) for batch in batches]
        assert_gradients_match(model, reference, losses.__getitem__)


@add_cases({"layout": "nested"})
@add_cases({"layout": "root"}, suite="exhaustive")
def check_critic_step(layout):
    """WGAN-GP's f is linear, and plain passes before and after the penalty free the weights."""

    def compute_total(critic, compute_penalty, rank):
        real, fake = make_batch(rank)[0], make_batch(rank, 1)[0]
        return -critic(real).mean() + compute_penalty((real + fake) / 2) + critic(fake).mean()

    def compute_by_hand(x):
        (gradient,) = grad(reference(x.requires_grad_()).sum(), x, create_graph=True)
        return (gradient.norm(dim=1) - 1).square().mean()

    model, reference = shard_model(make_model(), layout=layout), make_model()
    compute_penalty = partial(ineq.penalty, model, f=torch.sum, target=1.0)
    compute_total(model, compute_penalty, dist.get_rank()).backward()
    assert_gradients_match(model, reference, partial(compute_total, reference, compute_by_hand))


@add_cases({}, suite="exhaustive")
def check_jacobian_penalty_with_recomputation():
    """Over 32 components, the inner passes run again inside `backward()`."""

    def compute_by_hand(rank):
        output = reference(x := make_batch(rank)[0].requires_grad_())
        rows = [grad(component, x, create_graph=True)[0] for component in output.sum(0)]
        return torch.stack(rows).square().sum() / len(x)

    model, reference = shard_model(make_model("wide")), make_model("wide")
    ineq.penalty(model, make_batch(dist.get_rank())[0]).backward()
    assert_gradients_match(model, reference, compute_by_hand)


@add_cases({}, suite="exhaustive")
def check_loss_with_input_gradient():
    def compute_residual(network, x):
        value = network(x.requires_grad_())[:, 0]
        return grad(value.sum(), x, create_graph=True)[0][:, 0] + value

    def compute_by_hand(rank):
        residual = compute_residual(reference, x := make_batch(rank)[0])
        (gradient,) = grad(residual.sum(), x, create_graph=True)
        return residual.square().mean() + gradient.square().sum(1).mean()

    model, reference = (make_model() for _ in range(2))
    for block in (*model.blocks, *reference.blocks):
        block.norm = nn.Identity()  # torch's third derivative of LayerNorm is wrong.
    with ineq.record(shard_model(model)) as step:
        residual = compute_residual(model, make_batch(dist.get_rank())[0])
    (residual.square().mean() + step.penalty(residual)).backward()
    assert_gradients_match(model, reference, compute_by_hand)


@add_cases({}, suite="exhaustive")
def check_gradient_hook_applies_in_backward_only():
    def build(factor):
        def add_hook(module, arguments, output):
            output.register_hook(lambda gradient: factor * gradient)

        (model := make_model()).blocks[0].register_forward_hook(add_hook)
        return model

    x, y = make_batch(dist.get_rank())
    actual = ineq.penalty(shard_model(build(2)), x, y, f=F.cross_entropy)
    expected = compute_expected(build(1), x, y, ["input"]) - compute_expected(build(1), x, y, [])
    assert_close(WEIGHT * actual, expected)


@add_cases({"reshard": True, "gather_count": 11}, {"reshard": False, "gather_count": 5})
def check_collective_count(reshard, gather_count):
    """Three modules run, and a fourth is gathered for the inner and for the outer pass."""
    model = make_model()
    _, step = make_step(model, "regularized after", KINDS, partial(shard_model, reshard=reshard))
    patch = mock.patch("ineq.capture.forward_pass.isolate_model")
    with count_collectives() as get_counts, patch as isolate_model:
        total = step(*make_batch(dist.get_rank()))
        assert get_counts()[1] == 0
        total.backward()
    assert get_counts() == (gather_count, 3)
    isolate_model.assert_not_called()  # FSDP's hooks must not cause a float64 copy of the model.


@add_cases({})
def check_penalty_without_backward_leaves_no_stale_weights():
    model, reference = shard_model(make_model()), make_model()
    x, y = make_batch(dist.get_rank())
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            total = ineq.Regularized(model, F.cross_entropy, input=WEIGHT, batch=WEIGHT)(x, y)
        assert_close(total, compute_expected(reference, x, y, ["input", "batch"]))
        assert_sharded(model)
        with torch.no_grad():
            for parameter in (*model.parameters(), *reference.parameters()):
                parameter.mul_(0.9)


def get_fsdp_attributes(model):
    """Those of FSDP's own objects, with a copy of each list."""
    states = [m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)]
    groups = [group for state in states for group in state._fsdp_param_groups]
    return {
        (index, name): id(value) if isinstance(value, torch.Tensor) else copy_list(value)
        for index, owner in enumerate([*states, *groups, states[0]._state_ctx])
        for name, value in vars(owner).items()
    }


def copy_list(value):
    return [*value] if isinstance(value, list) else value


@add_cases({"error": "RuntimeError"})
@add_cases({"error": None}, {"error": "KeyboardInterrupt"}, suite="exhaustive")
def check_state_is_restored(error):
    def unpack(tensor):
        if torch._C._current_graph_task_id() != -1:  # Inside a backward pass.
            is_multithreaded.append(torch.autograd.is_multithreading_enabled())
            if error and len(is_multithreaded) == 10:  # Inside the last block.
                raise {"RuntimeError": RuntimeError, "KeyboardInterrupt": KeyboardInterrupt}[error]
        return tensor

    model, reference, is_multithreaded = shard_model(make_model()), make_model(), []
    model.blocks[1].set_requires_gradient_sync(False)
    x, y = make_batch(dist.get_rank())
    model(x)  # FSDP initializes itself.
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack), ineq.record(model) as step:
        loss = F.cross_entropy(model(x), y)
    attributes = get_fsdp_attributes(model)
    with pytest.raises((ineq.IneqError, KeyboardInterrupt)) if error else nullcontext():
        step.penalty(loss, kind="batch")
    assert is_multithreaded and not any(is_multithreaded)
    assert torch.autograd.is_multithreading_enabled()
    after = get_fsdp_attributes(model)
    assert after == attributes, [key for key in after if after[key] != attributes.get(key)]
    assert_sharded(model)
    model.set_requires_gradient_sync(True)
    ineq.Regularized(model, F.cross_entropy, input=WEIGHT)(x, y).backward()
    assert_gradients_match(
        model, reference, lambda rank: compute_expected(reference, *make_batch(rank), ["input"])
    )


class AdversarialStep(nn.Module):
    """Two forward passes, and between them the first derivative with respect to x."""

    def __init__(self, model, open_scope=nullcontext):
        super().__init__()
        self.model, self.open_scope = model, open_scope

    def forward(self, x, y):
        loss = F.cross_entropy(self.model(x := x.detach().requires_grad_()), y)
        with self.open_scope():
            (gradient,) = grad(loss, x, retain_graph=True)
        return loss + F.cross_entropy(self.model(x.detach() + 0.1 * gradient.sign()), y)


@add_cases({"variant": "checkpoint outside", "is_root": True})
@add_cases(
    *make_product(
        variant=["plain", "repeated", "checkpoint inside", "checkpoint outside"],
        is_root=[False, True],
        layout=["nested", "root", "grouped"],
    ),
    *make_product(variant=["checkpoint outside"], is_root=[False, True], reshard=[False]),
    suite="exhaustive",
)
def check_first_order_pass(variant, is_root, layout="nested", reshard=True):
    def find_gathered_blocks():
        return [not isinstance(block.linear.weight, DTensor) for block in model.blocks]

    @contextmanager
    def open_scope():
        types, during = [*map(type, model.parameters())], []
        hook = hidden[-1].register_hook(lambda _: during.append(find_gathered_blocks()))
        with hook, count_collectives() as get_counts, CleanupStack() as cleanup:
            inspect_model(model).sharding.suspend_reduction(cleanup)
            yield
        assert get_counts()[1] == 0
        assert [*map(type, model.parameters())] == types
        if reshard and layout == "nested":
            assert during == [[False, False]]  # The pass has left both blocks.

    model, reference, hidden = make_model(variant), make_model(variant), []
    model.stem.register_forward_hook(lambda module, arguments, output: hidden.append(output))
    step, expected_step = AdversarialStep(model, open_scope), AdversarialStep(reference)
    shard_model(model, root := step if is_root else model, layout, reshard)
    for index in range(2):  # The second inner pass finds gradients that are not yet reduced.
        root.set_requires_gradient_sync(index == 1)
        step(*make_batch(dist.get_rank(), index)).backward()
    assert_sharded(model)
    assert_gradients_match(
        model, reference, lambda rank: sum(expected_step(*make_batch(rank, i)) for i in range(2))
    )


@add_cases(
    *make_product(target=["objective", "root objective", "blocks"], layout=["nested", "root"]),
    suite="exhaustive",
)
def check_compile(target, layout):
    torch.compiler.reset()
    model, reference = make_model(), make_model()
    for block in model.blocks if target == "blocks" else ():
        block.compile(backend="aot_eager")
    api = "regularized root" if target == "root objective" else "regularized after"
    _, step = make_step(model, api, KINDS, partial(shard_model, layout=layout))
    step = step if target == "blocks" else torch.compile(step, backend="aot_eager")
    for index in range(2):
        model.zero_grad()
        step(*make_batch(dist.get_rank(), index)).backward()
        losses = [compute_expected(reference, *make_batch(r, index), KINDS) for r in RANKS]
        assert_gradients_match(model, reference, losses.__getitem__)


@add_cases({"api": "regularized root"})
@add_cases(
    *make_product(api=["regularized", "regularized root", "record"], input_weight=[0, WEIGHT]),
    suite="exhaustive",
)
def check_adversarial_penalty(api, input_weight=0):
    def compute_by_hand(rank):
        x, y = make_batch(rank)
        loss = F.cross_entropy(reference(x.requires_grad_()), y)
        (gradient,) = grad(loss, x, retain_graph=True)
        perturbed_loss = F.cross_entropy(reference(x.detach() + 0.1 * gradient.sign()), y)
        total = compute_expected(reference, x, y, ["input"] if input_weight else [])
        return total + perturbed_loss - loss

    model, reference = make_model("checkpoint outside"), make_model()
    options = {"radius": 0.1, "norm": torch.inf}
    step = ineq.Regularized(model, F.cross_entropy, adversarial=1.0, input=input_weight, **options)
    shard_model(model, step if api == "regularized root" else model)
    x, y = make_batch(dist.get_rank())
    if api == "record":
        with ineq.record(model, second_order=bool(input_weight)) as recording:
            loss = F.cross_entropy(model(x), y)
        with recording.perturb(loss, **options):
            total = F.cross_entropy(model(x), y)
        total = total + input_weight * recording.penalty(loss) if input_weight else total
    else:
        total = step(x, y)
    total.backward()
    assert_gradients_match(model, reference, compute_by_hand)
    assert_sharded(model)


@add_cases(*make_product(name=["bert", "gpt2", "llama"], kind=KINDS), suite="exhaustive")
def check_language_model(name, kind):
    """The expected values are ineq's own on one process, which test_language_models.py checks."""
    from tests import language_models

    def build():
        torch.manual_seed(0)
        return language_models.build_model(name)

    def compute_total(network, rank):
        with ineq.record(network, at=network.get_input_embeddings()) as step:
            loss = network(**language_models.make_batch(name, [[5, 3, 4], [2, 3, 3]][rank])).loss
        return loss + step.penalty(loss, kind=kind)

    model, reference = build(), build()
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    for module in *blocks, model:
        fully_shard(module, mesh=get_mesh())
    compute_total(model, dist.get_rank()).backward()
    assert_gradients_match(model, reference, partial(compute_total, reference))


@add_cases({"is_gathered": False}, {"is_gathered": True})
def check_measurements_and_bound_are_refused(is_gathered):
    model, (x, y) = shard_model(make_model(), layout="root"), make_batch(0)
    if is_gathered:
        model.unshard()
    f = F.cross_entropy
    calls = [
        ("ineq.check", partial(function, model, x, y, f=f))
        for function in (
            *(ineq.check, ineq.gradient_norms, ineq.batchnorm.check),
            *(ineq.landscape.hessian_extremes, partial(ineq.landscape.along_gradient, lr=0.1)),
        )
    ]
    calls.append(("ineq.check", partial(ineq.jacobian_norms, model, x)))
    calls.append(("reference.check", partial(ineq.reference.check, model, x)))
    calls.append(("'bound'", partial(ineq.penalty, model, x, kind="bound")))
    calls.append(("'bound'", partial(ineq.Regularized(model, f, bound=1.0), x, y)))
    with count_collectives() as get_counts:
        for feature, call in calls:
            with pytest.raises(ineq.IneqError, match=f"sharded with FSDP, which .*{feature}"):
                call()
    assert get_counts() == (0, 0)  # So a call on one rank does not hang either.
    with ineq.record(model) as step:
        loss = f(model(x), y)
    with pytest.raises(ineq.IneqError, match="sharded with FSDP, which the 'bound'"):
        step.penalty(loss, kind="bound")


@add_cases({"with_fsdp": False}, {"with_fsdp": True})
def check_tensor_parallelism_is_refused(with_fsdp):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(ineq.MLP([4, 8, 2]), mesh["tensor"], {"0": ColwiseParallel()})
    if with_fsdp:
        fully_shard(model, mesh=mesh["data"])
    for function in ineq.penalty, ineq.check:
        with pytest.raises(ineq.IneqError, match=r"'0\.weight' is a DTensor of tensor parallelism"):
            function(model, torch.randn(3, 4))


@add_cases({})
def check_fsdp1_is_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"))
    for function in ineq.penalty, ineq.check:
        with pytest.raises(ineq.IneqError, match="FSDP1"):
            function(model, make_batch(0)[0])


@add_cases({})
def check_guard_refuses_wrong_derivative():
    model = shard_model(make_model("wrong custom function"))
    with pytest.raises(ineq.IneqError, match="custom function Cube, whose second derivative"):
        ineq.penalty(model, make_batch(dist.get_rank())[0], f=torch.sum)
    assert_sharded(model)


@add_cases({})
def check_guard_does_not_gather():
    info = inspect_model(model := shard_model(make_model()))
    forward_pass = run_training_forward(info, batch_module.make_batch(make_batch(0)[0], None), True)
    output, (x,) = forward_pass.output, forward_pass.tracker.tensors
    refusal = pytest.raises(ineq.IneqError, match="other ranks would not join")
    with count_collectives() as get_counts, refusal, forward_pass.open_backward_scope([output]):
        grad(output.sum(), x)
    assert get_counts() == (0, 0)
    assert_sharded(model)


@add_cases({})
def check_untracked_path_is_refused():
    model, x = shard_model(make_model("frozen"), layout="no root"), make_batch(0)[0]
    with ineq.record(model) as step:
        loss = model(x).sum(1) * model.stem(x).sum(1)
    with pytest.raises(ineq.IneqError, match="outside the recorded call"):
        step.penalty(loss)


@add_cases({})
def check_other_thread_is_refused():
    with ineq.record(model := shard_model(make_model())) as step:
        loss = model(make_batch(0)[0]).sum()
    with ThreadPoolExecutor(1) as executor, pytest.raises(ineq.IneqError, match="same thread"):
        executor.submit(step.penalty, loss).result()


@add_cases({}, suite="exhaustive")
def check_second_sharded_model():
    """It may compute x, but the loss may not pass through it."""

    def build():
        torch.manual_seed(1)
        return nn.ModuleList([nn.Linear(4, 4), make_model()]).double()

    def compute_by_hand(rank):
        x = reference[0](make_batch(rank)[0])
        return grad(reference[1](x).sum(), x, create_graph=True)[0].square().sum(1).mean()

    (generator, critic), reference = (pair := build()), build()
    fully_shard(generator, mesh=get_mesh())
    shard_model(critic)
    x = make_batch(dist.get_rank())[0]
    ineq.penalty(critic, generator(x), f=torch.sum).backward()
    assert_gradients_match(pair, reference, compute_by_hand)
    with pytest.raises(ineq.IneqError, match="sharded with FSDP and is not part of the model"):
        ineq.penalty(reference[0], x, f=lambda output: critic(output).sum())


def run_worker(suite, output_directory):
    rank, results = int(os.environ["RANK"]), {}
    for name, case in CASES[suite].items():
        if name != "check_recipe" and not dist.is_initialized():
            store, timeout = f"file://{output_directory}/store", timedelta(seconds=30)
            dist.init_process_group("gloo", store, timeout, len(RANKS), rank)
            gc.freeze()
        try:
            case()
            results[name] = "passed"
        except BaseException:  # pytest's failures are not Exceptions.
            results[name] = traceback.format_exc()
        (output_directory / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def run_suite(tmp_path_factory):
    @cache
    def run(suite):
        output_directory = tmp_path_factory.mktemp(suite)
        command = [sys.executable, "-c", TORCHRUN_SOURCE, "--nproc-per-node=2"]
        command += "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        command += "--start-method=forkserver", "--run-path", __file__, suite, str(output_directory)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        log_path = output_directory / "log"
        with log_path.open("w") as log:
            process = subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=environment, stderr=log)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS[suite])
        finally:
            process.terminate()  # Unlike SIGKILL, this lets torchrun stop the workers.
        paths = (output_directory / f"{rank}.json" for rank in RANKS)
        results = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
        return process.wait(), log_path.read_text()[-4000:], results

    return run


@pytest.mark.timeout(max(TIMEOUT_SECONDS.values()) + 60)
@pytest.mark.parametrize(
    ("suite", "name"),
    [
        pytest.param(suite, name, marks=[pytest.mark.exhaustive] if suite == "exhaustive" else [])
        for suite, cases in CASES.items()
        for name in cases
    ],
)
def test_case_passes_on_every_rank(run_suite, suite, name):
    status, log, results_by_rank = run_suite(suite)
    for results in results_by_rank:
        outcome = results.get(name, log)
        assert outcome == "passed", outcome
    assert status == 0, log


if __name__ == "__main__":
    run_worker(sys.argv[1], Path(sys.argv[2]))
