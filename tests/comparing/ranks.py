"""A program for two ranks, which compares several ways to share a model with one process."""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

from pytest_gpudet import assert_equivalent

dist.init_process_group("gloo")
RANK, MESH = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).bfloat16()


def forward():
    return model()(X).detach()


def gradient(wrap=None):
    net = wrap(model()) if wrap else model()
    net(X.chunk(2)[RANK] if wrap else X).float().square().mean().backward()
    return [getattr(p.grad, "full_tensor", p.grad.detach)() for p in net.parameters()]


def summed(part):
    dist.all_reduce(part, async_op=True).wait()
    return part


def gathered(part):
    parts = [torch.empty_like(part) for _ in range(2)]
    dist.all_gather(parts, part)
    return parts[0] + parts[1]


def scattered(part):
    own, whole = torch.empty_like(part.chunk(2)[0]), torch.empty_like(part)
    dist.reduce_scatter_tensor(own, part)
    dist.all_gather_into_tensor(whole, own)
    return whole


def sent(part):
    other = torch.empty_like(part)
    for work in dist.isend(part, 1 - RANK), dist.irecv(other, 1 - RANK):
        work.wait()
    return part + other


@torch.no_grad()
def row_parallel(add, bias_on_each=False):
    (first, activation, last), own = model(), slice(16 * RANK, 16 * RANK + 16)
    hidden = activation(nn.functional.linear(X, first.weight[own], first.bias[own]))
    part = hidden @ last.weight[:, own].T
    return add(part + last.bias) if bias_on_each else add(part) + last.bias


def with_dtensors():
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model(), MESH, plan)(X).detach() + 0


PAIRS = {
    "DDP": (gradient, partial(gradient, nn.parallel.DistributedDataParallel)),
    "FSDP": (gradient, partial(gradient, partial(fully_shard, mesh=MESH))),
    "all_reduce": (forward, partial(row_parallel, summed)),
    "all_gather": (forward, partial(row_parallel, gathered)),
    "reduce_scatter": (forward, partial(row_parallel, scattered)),
    "functional": (forward, partial(row_parallel, lambda x: functional.all_reduce(x, "sum", MESH))),
    "DTensor": (forward, with_dtensors),
    "send": (forward, partial(row_parallel, sent)),
    "bias on each": (forward, partial(row_parallel, summed, bias_on_each=True)),
}

found = {}
for name, pair in PAIRS.items():
    parting = assert_equivalent(*pair, tolerance=1)  # so that it returns a difference too
    found[name] = parting.verdict, parting.exact_distance
with open(f"{sys.argv[1]}/{RANK}.json", "w") as file:
    json.dump(found, file)
dist.destroy_process_group()
