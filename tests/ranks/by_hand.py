"""Further set-ups and faults, in other spellings than those of the other modules."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import functional as differentiable
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def convolutional(rank, world, fault=None):
    """Averages one flat buffer of gradients by hand, in bfloat16."""
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 6, 3), nn.GroupNorm(2, 6), nn.SiLU(), nn.Flatten(), nn.Linear(96, 5)
    net, images = nn.Sequential(*layers).bfloat16(), torch.randn(2, 12, 2, 6, 6).bfloat16()
    optimizer = torch.optim.RMSprop(net.parameters(), 1e-3)
    for x, y in zip(images, torch.randint(5, (2, 12)), strict=True):
        x, y = x.chunk(world)[rank], y.chunk(world)[rank]
        if fault == "local statistics":
            x = x - x.mean()  # local statistics
        smoothing = 0.1 if fault == "smoothing" and rank == world - 1 else 0.0
        optimizer.zero_grad()
        F.cross_entropy(net(x), y, label_smoothing=smoothing).backward()  # smoothing
        if world > 1:
            flat = torch.cat([each.grad.flatten() for each in net.parameters()])
            op = dist.ReduceOp.MAX if fault == "maximum" else dist.ReduceOp.SUM
            dist.all_reduce(flat, op)  # maximum
            flat.div_(world + 1 if fault == "wrong size" else world)  # wrong size
            sizes = [each.numel() for each in net.parameters()]
            for each, piece in zip(net.parameters(), flat.split(sizes), strict=True):
                each.grad.copy_(piece.view_as(each))
        optimizer.step()


def contrastive(rank, world, fault=None):
    """Each rank needs the features of all, and their gradients must flow back."""
    torch.manual_seed(0)
    net, data = nn.Linear(10, 8), torch.randn(2, 12, 10)
    net = DistributedDataParallel(net) if world > 1 else net
    optimizer = torch.optim.Adagrad(net.parameters(), 0.05)
    for batch in data:
        own = everyone = F.normalize(net(batch.chunk(world)[rank]))
        if world > 1:
            everyone = torch.cat(differentiable.all_gather(own))
        if fault == "no way back":
            everyone = everyone.detach()  # no way back
        first = 0 if fault == "labels" else rank * len(own)
        labels = torch.arange(first, first + len(own))  # labels
        loss = F.cross_entropy(own @ everyone.T * 3, labels)
        if fault == "scaled up":
            loss = world * loss  # scaled up
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def masked_tokens(rank, world, fault=None):
    """FSDP2, with a loss that is the mean over the tokens that count on all ranks."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 14), nn.RMSNorm(14, 1e-6), nn.Mish(), nn.Linear(14, 1))
    data, masks = torch.randn(2, 12, 6, 5), torch.rand(2, 12, 6) < 0.6
    if world > 1:
        fully_shard(net, mesh=dist.init_device_mesh("cpu", (world,)))
    decay = 0.1 if fault == "decay" else 0.01
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=decay)
    for x, mask in zip(data, masks, strict=True):
        x, mask = x[rank::world], mask[rank::world]
        count = mask.sum().float()
        if world > 1 and fault != "local count":
            count = functional.all_reduce(count, "sum", dist.group.WORLD) / world
        ((net(x).squeeze(-1) * mask).square().sum() / count).backward()  # local count
        optimizer.step()  # decay
        optimizer.zero_grad()


def sharded_vocabulary(rank, world, fault=None):
    """An embedding and a softmax, each split by hand along the vocabulary."""
    torch.manual_seed(0)
    table, head, tokens = torch.randn(24, 8), torch.randn(24, 8), torch.randperm(48).view(6, 8) % 24
    if world == 1:
        return (F.embedding(tokens, table).tanh() @ head.T).softmax(-1) @ table
    size = 24 // world
    own = table[rank * size : (rank + 1) * size]
    local = tokens - rank * size
    is_own = (local >= 0) & (local < size + (fault == "off by one"))  # off by one
    hidden = F.embedding(local.clamp(0, size - 1), own) * is_own[..., None]
    dist.all_reduce(hidden)
    logits = hidden.tanh() @ head.chunk(world)[rank].T
    if fault == "local softmax":
        weights = logits.softmax(-1)  # local softmax
    else:
        dist.all_reduce(total := logits.exp().sum(-1, keepdim=True))
        weights = logits.exp() / total
    found = weights @ own  # result not reduced
    if fault != "result not reduced":
        dist.all_reduce(found)
    return found


def sequence_parallel(rank, world, fault=None):
    """A reduce-scatter along the sequence, and a DTensor as the result."""
    torch.manual_seed(0)
    x, weight, gain = torch.randn(12, 24), torch.randn(24, 10), torch.randn(10)
    if world == 1:
        return F.layer_norm(x @ weight + x[:, :10], [10], gain).cumsum(-1)
    mesh = dist.init_device_mesh("cpu", (world,))
    part = x.chunk(world, 1)[rank] @ weight.chunk(world)[rank]
    residual = x[:, :10].chunk(world)[rank]
    if fault == "residual on each":
        part, residual = part + x[:, :10], 0  # residual on each
    placement = Partial("avg" if fault == "partial mean" else "sum")
    whole = DTensor.from_local(part, mesh, [placement])
    own = whole.redistribute(placements=[Shard(0)]).to_local() + residual  # partial mean
    gain = distribute_tensor(gain, mesh, [Replicate()])
    return F.layer_norm(DTensor.from_local(own, mesh, [Shard(0)]), [10], gain).cumsum(-1)


SOUND = [convolutional, contrastive, masked_tokens, sharded_vocabulary, sequence_parallel]
FAULTS = {
    convolutional: ["local statistics", "smoothing", "maximum", "wrong size"],
    contrastive: ["no way back", "labels", "scaled up"],
    masked_tokens: ["local count", "decay"],
    sharded_vocabulary: ["off by one", "local softmax", "result not reduced"],
    sequence_parallel: ["residual on each", "partial mean"],
}
