"""DistributedDataParallel on two gloo processes on loopback."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import ineq

KINDS = ["input", "parameter", "batch", "bound"]
STYLES = ["objective inside", "model inside", "penalty only", "unused parameters allowed"]


def make_problem():
    torch.manual_seed(0)
    model = ineq.MLP([4, 8, 8, 3], norm="layer").double()
    return model, torch.randn(12, 4, dtype=torch.float64), torch.arange(12) % 3


def make_objective(model, style, kind, wrap):
    def make_regularized(model):
        return ineq.Regularized(model, F.cross_entropy, **{kind: 0.5})

    if style == "objective inside":
        return wrap(make_regularized(model))
    if style == "model inside":
        return make_regularized(wrap(model))
    ddp_model = wrap(model, find_unused_parameters=style != "penalty only")
    # This penalty does not depend on the last bias.
    return lambda x, y: ineq.penalty(ddp_model, x, f=lambda u: u[:, 0], kind=kind)


def run_training(style, kind, wrap, shards):
    model, x, y = make_problem()
    objective = make_objective(model, style, kind, wrap)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (sum(objective(x[shard], y[shard]) for shard in shards) / len(shards)).backward()
        optimizer.step()
    return [p.grad for p in model.parameters()]


def run_worker(rank, output_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{output_directory}/store", rank=rank, world_size=2)
    results = {
        f"{style} {kind}": run_training(
            style, kind, DistributedDataParallel, [slice(rank, None, 2)]
        )
        for style in STYLES
        for kind in KINDS
    }
    model, x, _ = make_problem()
    ddp_model = DistributedDataParallel(model)
    if rank == 0:  # Only rank 0 calls `check`, so it must not communicate.
        results["check"] = ineq.check(ddp_model, x).lhs
    with pytest.raises(ineq.IneqError, match="static_graph=True"):
        ineq.penalty(DistributedDataParallel(make_problem()[0], static_graph=True), x)
    torch.save(results, output_directory / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_worker, (output_directory,), nprocs=2)
    return [torch.load(output_directory / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_gradients_match_single_process(results_by_rank):
    for style in STYLES:
        for kind in KINDS:
            # Each rank penalises its own batch's gradient, and the ranks' penalties are averaged.
            shards = [slice(0, None, 2), slice(1, None, 2)] if kind == "batch" else [slice(None)]
            expected = run_training(style, kind, lambda module, **_: module, shards)
            for results in results_by_rank:
                torch.testing.assert_close(
                    results[f"{style} {kind}"], expected, rtol=1e-8, atol=1e-12
                )


def test_one_rank_can_check_ddp_model(results_by_rank):
    model, x, _ = make_problem()
    torch.testing.assert_close(results_by_rank[0]["check"], ineq.check(model, x).lhs)
