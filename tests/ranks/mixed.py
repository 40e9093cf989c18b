"""Sound set-ups that combine ways to share a model. The first two need four ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.ranks.data_parallel import fsdp, losses, set_up


def train(model, batches, loss=losses, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
    for batch in batches:
        loss(model, batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def hybrid(rank, world):
    names = "replicate", "shard"
    mesh = world > 1 and dist.init_device_mesh("cpu", (2, world // 2), mesh_dim_names=names)
    fsdp(rank, world, mesh=mesh)


def fsdp_and_dtensor(rank, world):
    model, data = set_up(None)
    if world > 1:
        mesh = dist.init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("data", "model"))
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["model"], plan)
        fully_shard(model, mesh=mesh["data"])
        data = data.chunk(world // 2, 1)[rank // 2]
    train(model, data, foreach=False)


def vocabulary_parallel(rank, world):
    model, data = set_up(None)
    if world > 1:
        plan = {"embed": parallel.RowwiseParallel(input_layouts=Replicate())}
        plan["head"] = parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        parallel.parallelize_module(model, dist.init_device_mesh("cpu", (world,)), plan)
    with parallel.loss_parallel():
        train(model, data, foreach=False)


def compressed(rank, world):
    model, data = set_up(None)
    if world > 1:
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, data.chunk(world, 1)[rank])


def unused_and_tied(rank, world):
    model, data = set_up(None)
    model.head.weight, model.spare = model.embed.weight, nn.Linear(3, 3)
    model.norm.requires_grad_(False)
    if world > 1:
        model = DistributedDataParallel(model, find_unused_parameters=True)
    train(model, data.chunk(world, 1)[rank], fused=True)


def fsdp_accumulated(rank, world):
    model, data = set_up(None, batch=24)
    if world > 1:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in data:
        pieces = batch.chunk(world)[rank].chunk(3)
        for piece in pieces:
            if world > 1:
                model.set_requires_gradient_sync(piece is pieces[-1])
            (checkpoint(losses, model, piece, use_reentrant=False).mean() / 3).backward()
        optimizer.step()
        optimizer.zero_grad()


def pipeline(rank, world):
    torch.manual_seed(0)
    stages, data = (
        [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)],
        torch.randn(3, 6, 8),
    )
    model = nn.Sequential(*stages[4 // world * rank : 4 // world * (rank + 1)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in data:
        if rank:
            dist.recv(x := torch.empty(6, 8), rank - 1)
        y = model(x.requires_grad_() if rank else x)
        if rank == world - 1:
            y.square().mean().backward()
        else:
            dist.send(y.detach(), rank + 1)
            dist.recv(gradient := torch.empty(6, 8), rank + 1)
            y.backward(gradient)
        if rank:
            dist.send(x.grad, rank - 1)
        optimizer.step()
        optimizer.zero_grad()


SOUND = [hybrid, fsdp_and_dtensor, vocabulary_parallel, compressed, unused_and_tied]
SOUND += [fsdp_accumulated, pipeline]
FAULTS = {}
