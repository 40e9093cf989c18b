"""Comparisons that every rank makes within one call. Each rank writes down its verdicts."""

import json
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, parallel

from pytest_gpudet import assert_equivalent
from pytest_gpudet._assertions.equivalence import compared
from pytest_gpudet._libraries.torch import ranks
from tests.ranks.launching import on_ranks

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


def mesh():
    return dist.init_device_mesh("cpu", (2,))


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 15)).bfloat16()


def forward():
    return model()(X).detach()


@cache
def sharded():
    return fully_shard(model(), mesh=mesh())


def gradient(wrap=None):
    return gradient_of(wrap(model()) if wrap else model(), is_parallel=bool(wrap))


def gradient_of(net, is_parallel):
    net.zero_grad()
    net(X.chunk(2)[dist.get_rank()] if is_parallel else X).float().square().mean().backward()
    return [each.grad for each in net.parameters()]


def summed(part):
    dist.all_reduce(part, async_op=True).wait()
    return part


def summed_in_slices(part):
    works = [dist.all_reduce(each, async_op=True) for each in part.chunk(2)]
    for work in works:
        work.wait()
    return part


def summed_meanwhile(part):
    """Rank 1 joins the reduction only after rank 0 has gone on from it."""
    if dist.get_rank():
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(part, async_op=True)
    if not dist.get_rank():
        dist.send(torch.zeros(1), 1)
    work.wait()
    return part


def summed_and_reshaped(part):
    return summed(part.t().contiguous()).t_()


def read_at_the_root(part):
    """The root of a broadcast has its value already."""
    part = summed(part)
    if dist.get_rank():
        dist.recv(torch.zeros(1), 0)
    work = dist.broadcast(part, 0, async_op=True)
    if not dist.get_rank():
        part = part * 1
        dist.send(torch.zeros(1), 1)
    work.wait()
    return part


def read_early(part):
    if dist.get_rank():
        dist.recv(torch.zeros(1), 0)
        return summed(part)
    work = dist.all_reduce(part, async_op=True)
    early = part * 1  # early
    dist.send(torch.zeros(1), 1)
    work.wait()
    return early


def gathered(part):
    parts = [torch.empty_like(part) for _ in range(2)]
    dist.all_gather(parts, part)
    return parts[0] + parts[1]


def scattered(part):
    own, whole = torch.empty_like(part.chunk(2)[0]), torch.empty_like(part)
    dist.reduce_scatter(own, list(part.chunk(2)))
    dist.all_gather(list(whole.chunk(2)), own)
    return whole


def through_rank_0(part):
    dist.reduce(part, 0)
    dist.broadcast(part, 0)
    return part


def exchanged(part):
    others = part.new_empty(16, 15)
    dist.all_to_all_single(others, torch.cat([part, part]))
    return others[:8] + others[8:]


def sent(part):
    other, peer = torch.empty_like(part), 1 - dist.get_rank()
    for work in dist.isend(part, peer), dist.irecv(other, peer):
        work.wait()
    return part + other


def functionally(part):
    return functional.all_reduce(part, "sum", mesh())


@torch.no_grad()
def row_parallel(add, scale=1.0):
    first, activation, last = model()
    own = slice(16 * dist.get_rank(), 16 * dist.get_rank() + 16)
    hidden = activation(nn.functional.linear(X, first.weight[own], first.bias[own]))
    if scale != 1 and dist.get_rank() == 1:
        hidden = hidden * scale  # local fault
    return add(hidden @ last.weight[:, own].T) + last.bias


def with_dtensors():
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model(), mesh(), plan)(X)


def distributed(swapped=False):
    local = distribute_tensor(X, mesh(), [Shard(1)]).to_local()
    if swapped:
        local = X.chunk(2, 1)[1 - dist.get_rank()].contiguous()
    return DTensor.from_local(local, mesh(), [Shard(1)]).tanh()


def partial_sums():
    local = X.chunk(2, 1)[dist.get_rank()]
    return DTensor.from_local(local @ local.T, mesh(), [Partial()])


def only_rank_1_differs():
    result = forward()
    return result + 1 if dist.get_rank() else result  # local fault


WAYS = summed, summed_in_slices, gathered, scattered, through_rank_0, exchanged, sent, functionally
PAIRS = {
    "DDP": (gradient, partial(gradient, nn.parallel.DistributedDataParallel)),
    "FSDP": (gradient, partial(gradient, lambda net: fully_shard(net, mesh=mesh()))),
    "FSDP, made beforehand": (gradient, lambda: gradient_of(sharded(), is_parallel=True)),
    **{
        each.__name__: (forward, partial(row_parallel, each))
        for each in (summed_meanwhile, summed_and_reshaped, read_at_the_root)
    },
    "read early": (forward, partial(row_parallel, read_early)),
    "DTensor": (forward, with_dtensors),
    "partial sums": (lambda: X @ X.T, partial_sums),
    **{each.__name__: (forward, partial(row_parallel, each)) for each in WAYS},
    **{
        f"before {x.__name__}": (partial(row_parallel, x), partial(row_parallel, x, 2))
        for x in WAYS
    },
    "shards": (X.tanh, distributed),
    "swapped shards": (X.tanh, partial(distributed, swapped=True)),
    "no reduction": (forward, partial(row_parallel, lambda part: part)),
    "no collective": (forward, only_rank_1_differs),
}


def work(folder, rank):
    found = {}
    ranks.BRIEFLY = 0.1
    if rank == 0:
        found["alone"] = {"verdict": assert_equivalent(forward, forward).verdict}
    ranks.BRIEFLY = 60
    with pytest.raises(ZeroDivisionError if rank else RuntimeError):
        assert_equivalent(forward, lambda: 1 / (1 - rank))
    sharded()
    for name, pair in PAIRS.items():
        parting = compared(*pair)[0]
        keys = "verdict", "exact_distance", "rank", "why", "is_confirmed"
        found[name] = {key: getattr(parting, key) for key in keys}
        found[name]["mark"] = parting.text.partition("# ")[2]
    Path(folder, f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    on_ranks(sys.argv[1], 2, partial(work, sys.argv[1]))
