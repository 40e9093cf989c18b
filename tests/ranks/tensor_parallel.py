"""Tensor-parallel training, sound and with planted faults. A fault's line ends in its name."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, parallel

WIDTH, HIDDEN, HEADS, STEPS = 16, 48, 12, 2


class Enter(torch.autograd.Function):
    """Megatron's f: each rank has the whole input, and a part of its gradient."""

    @staticmethod
    def forward(context, x, fault):
        context.fault = fault
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()  # backward not reduced
        if context.fault != "backward not reduced":
            dist.all_reduce(gradient)
        return gradient, None


class Leave(torch.autograd.Function):
    """Megatron's g: each rank has a part of the output, and its whole gradient."""

    @staticmethod
    def forward(context, x, fault):
        context.fault = fault
        x = x.clone()
        if fault == "averaged":
            dist.all_reduce(x, dist.ReduceOp.AVG)  # averaged
            return x
        dist.all_reduce(x)
        if fault == "forward reduced twice":
            dist.all_reduce(x)  # forward reduced twice
        return x

    @staticmethod
    def backward(context, gradient):
        if context.fault == "backward reduced":
            dist.all_reduce(gradient := gradient.clone())  # backward reduced
        return gradient, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.value = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.out = nn.Linear(HIDDEN, WIDTH)

    def mixed(self, x, fault=None):
        query = self.query(x).unflatten(-1, (-1, HIDDEN // HEADS)).transpose(1, 2)
        value = self.value(x).unflatten(-1, (-1, HIDDEN // HEADS)).transpose(1, 2)
        size = query.shape[1] * query.shape[-1] if fault == "local size" else HIDDEN
        scores = query @ query.mT
        scores = scores / size**0.5  # local size
        mixed = scores.softmax(-1) @ value
        if fault == "activation":
            mixed = nn.functional.gelu(mixed, approximate="tanh")  # activation
        else:
            mixed = nn.functional.gelu(mixed)
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x):
        return x + self.out(self.mixed(self.norm(x)))


class SplitBlock(Block):
    def split(self, rank, world, fault):
        self.fault, sizes = fault, [HIDDEN // world] * world
        if fault == "uneven":
            sizes[0], sizes[-1] = sizes[0] + 4, sizes[-1] - 4
        for layer in self.query, self.value:
            layer.weight = nn.Parameter(layer.weight.detach().split(sizes)[rank].clone())
            layer.bias = nn.Parameter(layer.bias.detach().split(sizes)[rank].clone())
        self.out.weight = nn.Parameter(self.out.weight.detach().split(sizes, 1)[rank].clone())

    def forward(self, x):
        hidden = self.mixed(Enter.apply(self.norm(x), self.fault), self.fault)
        if self.fault == "bias on each":
            part = self.out(hidden)  # bias on each
            return x + Leave.apply(part, None)
        part = hidden @ self.out.weight.T  # forward not reduced
        if self.fault != "forward not reduced":
            part = Leave.apply(part, self.fault)
        return x + (part + self.out.bias)


def set_up(block):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, WIDTH), block(), block(), nn.Linear(WIDTH, 3))
    return model, torch.randn(STEPS, 4, 5, 6)


def train(model, data):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    for batch in data:
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def megatron(rank, world, fault=None):
    model, data = set_up(SplitBlock if world > 1 else Block)
    for block in model[1:3] if world > 1 else ():
        block.split(rank, world, fault)
    train(model, data)


def megatron_uneven(rank, world):
    megatron(rank, world, "uneven")


def dtensor(rank, world, fault=None):
    model, data = set_up(Block)
    mesh = dist.init_device_mesh("cpu", (world,)) if world > 1 else None
    plan = {"query": parallel.ColwiseParallel(), "value": parallel.ColwiseParallel()}
    plan["out"] = parallel.RowwiseParallel()
    for block in model[1:3] if world > 1 else ():
        parallel.parallelize_module(block, mesh, plan)
    train(model, data)


def row_parallel(rank, world, fault=None):
    """Inference through the functional collectives and `from_local`, with a recorded result."""
    torch.manual_seed(0)
    x, first, second = (
        torch.randn(6, WIDTH),
        torch.randn(WIDTH, HIDDEN),
        torch.randn(HIDDEN, HIDDEN),
    )
    if world == 1:
        return ((x @ first).tanh() @ second).relu() @ first.T
    mesh = dist.init_device_mesh("cpu", (world,))
    hidden = (x @ first.chunk(world, 1)[rank]).tanh()
    pieces = functional.all_gather_tensor(hidden, 0, mesh).chunk(world)
    if fault == "order":
        pieces = pieces[::-1]
    hidden = torch.cat(pieces, 1)  # order
    hidden = (hidden @ second.chunk(world, 1)[rank]).relu()
    part = hidden @ first.chunk(world, 1)[rank].T  # placement
    placement = Replicate() if fault == "placement" else Partial()
    return DTensor.from_local(part, mesh, [placement]).redistribute(placements=[Replicate()])


SOUND = [megatron, megatron_uneven, dtensor, row_parallel]
FAULTS = {
    megatron: [
        *("bias on each", "forward not reduced", "forward reduced twice", "averaged"),
        *("backward not reduced", "backward reduced", "local size", "activation"),
    ],
    row_parallel: ["order", "placement"],
}
