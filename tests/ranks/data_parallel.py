"""Data-parallel training, sound and with planted faults. A fault's line ends in its name."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, STEPS = 23, 12, 3  # the ranks do not divide the vocabulary evenly


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.embed, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        eps = 1e-3 if self.fault == "epsilon" else 1e-5
        h = nn.functional.layer_norm(x, [WIDTH], self.norm.weight, self.norm.bias, eps)  # epsilon
        h = nn.functional.gelu(self.up(h))
        if self.fault == "one rank" and dist.get_rank() == 1:
            h = h * 1.01  # one rank
        return self.head(x + self.down(h))


def set_up(fault, dtype=torch.float32, batch=12):
    torch.manual_seed(0)
    data = torch.randint(WORDS, (STEPS, batch, 7))
    return Model(fault).to(dtype), data


def losses(model, tokens):
    logits = model(tokens[:, :-1]).float().flatten(0, 1)
    return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")


def ddp(rank, world, fault=None, dtype=torch.float32, **options):
    model, data = set_up(fault, dtype)
    model = DistributedDataParallel(model, **options) if world > 1 else model
    rate = 0.01 * world if fault == "rate" else 0.01
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for batch in data:
        loss = losses(model, batch[rank::world]).mean()
        if fault == "divided twice":
            loss = loss / world  # divided twice
        if fault == "loss of one rank" and rank == 1:
            loss = loss * 1.5  # loss of one rank
        loss.backward()
        for each in model.parameters() if fault == "reduced twice" else ():
            dist.all_reduce(each.grad)  # reduced twice
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()  # rate
        optimizer.zero_grad()


def ddp_in_bfloat16(rank, world):
    ddp(rank, world, dtype=torch.bfloat16, gradient_as_bucket_view=True, bucket_cap_mb=0.001)


def accumulated(rank, world, fault=None):
    model, data = set_up(fault, batch=24)
    model = DistributedDataParallel(model) if world > 1 else model
    optimizer, count = torch.optim.Adam(model.parameters(), 0.01), 2 if world > 1 else 1
    for batch in data:
        for number, piece in enumerate(batch.chunk(world)[rank].chunk(count)):
            is_last = number == count - 1 and fault != "never synced"
            with nullcontext() if is_last else model.no_sync():
                loss = losses(model, piece).mean()
                loss = loss / (count + 1 if fault == "count" else count)  # count
                loss.backward()  # never synced
        optimizer.step()
        optimizer.zero_grad()


def by_hand(rank, world, fault=None):
    model, data = set_up(fault)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in data:
        own = batch.chunk(world)[0 if fault == "same data" else rank]
        losses(model, own).mean().backward()
        for name, each in model.named_parameters() if world > 1 else ():
            if fault == "one not reduced" and name == "norm.weight":
                continue
            dist.all_reduce(each.grad)  # summed
            if fault != "summed":
                each.grad /= world
        optimizer.step()
        optimizer.zero_grad()


def uneven(rank, world, fault=None):
    """The ranks have different numbers of samples, so each weights its loss by its share."""
    model, data = set_up(fault, batch=7)
    model = DistributedDataParallel(model) if world > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in data:
        each = losses(model, batch.tensor_split(world)[rank])
        count = torch.tensor(len(each))
        if world > 1:
            dist.all_reduce(count)
        loss = each.sum() * world / count
        if fault == "mean of means":
            loss = each.mean()  # mean of means
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fsdp(rank, world, fault=None, mesh=None, **options):
    model, data = set_up(fault)
    if world > 1:
        mesh = mesh or dist.init_device_mesh("cpu", (world,))
        for each in model.up, model.down, model:
            fully_shard(each, mesh=mesh, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=True)
    for batch in data:
        losses(model, batch.chunk(world)[rank]).mean().backward()
        if fault == "local norm":
            shards = [each.grad.to_local() for each in model.parameters()]
            norm = nn.utils.get_total_norm(shards)  # local norm
            torch._foreach_mul_(shards, (0.1 / (norm + 1e-6)).clamp(max=1))
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def fsdp_in_bfloat16(rank, world):
    fsdp(rank, world, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def zero(rank, world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, data = set_up(None)
    if world > 1:
        model = DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in data:
        losses(model, batch.chunk(world)[rank]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


SOUND = [ddp, ddp_in_bfloat16, accumulated, by_hand, uneven, fsdp, fsdp_in_bfloat16, zero]
FAULTS = {
    ddp: ["divided twice", "reduced twice", "rate", "one rank", "loss of one rank"],
    accumulated: ["never synced", "count"],
    by_hand: ["summed", "one not reduced", "same data"],
    uneven: ["mean of means"],
    fsdp: ["epsilon", "local norm"],
}
