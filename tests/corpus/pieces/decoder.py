"""A decoder in plain PyTorch, with the caches and the experts of an inference engine."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.models import VOCABULARY
from tests.corpus.pieces.serving import batch
from tests.corpus.variant import in_pieces

WIDTH, HEADS, HEAD = 32, 4, 8


def rotate(x, positions):
    angles = positions[..., None, :, None] * 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD)
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, v):
        super().__init__()
        self.v, self.qkv, self.out = v, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, positions, mask, cache):
        q, k, values = self.qkv(x).unflatten(-1, (3 * HEADS, HEAD)).transpose(1, 2).chunk(3, 1)
        q, k = rotate(q, positions), rotate(k, positions)
        if cache:
            k, values = cache.update(positions, k, values)
        if self.v.alt("sdpa"):
            mixed = F.scaled_dot_product_attention(q, k, values, mask)
        else:
            scores = (q @ k.mT / HEAD**0.5).masked_fill(~mask, -torch.inf)
            mixed = scores.float().softmax(-1).to(q.dtype) @ values
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, v, mlp):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH, 1e-6), Attention(v)
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH, 1e-6), mlp

    def forward(self, x, positions, mask, cache=None):
        x = x + self.attention(self.attention_norm(x), positions, mask, cache)
        return x + self.mlp(self.mlp_norm(x))


def feed_forward(_=None):
    return nn.Sequential(nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH))


class Decoder(nn.Module):
    def __init__(self, v, mlp=feed_forward):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block(v, mlp(v)) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        v.convert(self)

    def forward(self, ids, positions, mask, caches=(None, None)):
        x = self.embedding(ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, positions, mask, cache)
        return self.head(x)

    def whole(self, ids, window=1000):
        positions = torch.arange(ids.shape[1])
        gaps = positions[:, None] - positions
        return self(ids, positions, (gaps >= 0) & (gaps < window))


def static_cache(v):
    net, ids = Decoder(v), batch()

    class Cache:
        def __init__(self):
            self.keys, self.values = torch.zeros(2, 3, HEADS, 32, HEAD, dtype=v.dtype)

        def update(self, positions, keys, values):
            if v.bug("values_quantized"):
                values = (values * 8).round() / 8
            self.keys[:, :, positions] = keys
            self.values[:, :, positions] = values
            return self.keys, self.values

    def mask_of(positions):
        rows = torch.arange(len(positions)) if v.bug("mask_aligned_top_left") else positions
        if v.bug("sees_empty_slot") and len(positions) == 1:
            rows = rows + 1
        return torch.arange(32) <= rows[:, None]

    def generate():
        caches, logits = [Cache(), Cache()], []
        for positions in torch.arange(24).split([12, 9, 1, 1, 1]):
            logits.append(net(ids[:, positions], positions, mask_of(positions), caches))
        return torch.cat(logits, 1)

    return torch.no_grad()(generate if v.is_cut else lambda: net.whole(ids))


def ring_buffer(v):
    net, ids, window = Decoder(v), batch()[:, :13], 8

    class Ring:
        def __init__(self):
            self.keys, self.values = torch.zeros(2, 3, HEADS, window, HEAD, dtype=v.dtype)

        def update(self, positions, keys, values):
            slots = positions.clamp(max=window - 1) if v.bug("never_wraps") else positions % window
            self.keys.index_copy_(2, slots, keys)
            self.values.index_copy_(2, slots, values)
            return self.keys, self.values

    def generate():
        caches, logits = [Ring(), Ring()], []
        for positions in torch.arange(13).split([8, 1, 1, 1, 1, 1]):
            mask = torch.arange(window) <= positions[:, None]
            logits.append(net(ids[:, positions], positions, mask, caches))
        return torch.cat(logits, 1)

    return torch.no_grad()(generate if v.is_cut else lambda: net.whole(ids, window))


def paged_cache(v):
    net, ids, page = Decoder(v), batch(), 4

    class Pages:
        def __init__(self, table):
            self.table = table
            self.keys, self.values = torch.zeros(2, 18 * page, HEADS, HEAD, dtype=v.dtype)

        def update(self, positions, keys, values):
            slots = (self.table[..., None] * page + torch.arange(page)).flatten(1)
            self.keys[slots[:, positions]] = keys.transpose(1, 2)
            self.values[slots[:, positions]] = values.transpose(1, 2)
            if v.bug("page_of_another_request"):
                slots[2, :page] = slots[1, :page]
            return self.keys[slots].transpose(1, 2), self.values[slots].transpose(1, 2)

    def generate():
        table = (torch.arange(18) * 7 % 18).view(3, 6)
        caches, logits = [Pages(table), Pages(table)], []
        for positions in torch.arange(24).split([21, 1, 1, 1]):
            mask = torch.arange(24) <= positions[:, None]
            logits.append(net(ids[:, positions], positions, mask, caches))
        return torch.cat(logits, 1)

    return torch.no_grad()(generate if v.is_cut else lambda: net.whole(ids))


class Experts(nn.Module):
    def __init__(self, v):
        super().__init__()
        self.v, self.router = v, nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(feed_forward() for _ in range(4))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).float().softmax(-1).topk(2)
        mix = self.routed if self.v.is_cut else self.dense
        return mix(rows, weights.to(x.dtype), chosen).view_as(x)

    def dense(self, rows, weights, chosen):
        gates = rows.new_zeros(len(rows), 4).scatter(1, chosen, weights)
        return sum(gates[:, n, None] * expert(rows) for n, expert in enumerate(self.experts))

    def routed(self, rows, weights, chosen):
        v, order = self.v, chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=4).tolist()
        if not v.bug("weights_not_sorted"):
            weights = weights.flatten()[order]
        total = torch.zeros_like(rows)
        groups = (order // 2).split(counts), weights.flatten().split(counts)
        for expert, tokens, gates in zip(self.experts, *groups, strict=True):
            if v.bug("over_capacity_dropped"):
                tokens, gates = tokens[:40], gates[:40]
            output = expert(rows[tokens]) * gates[:, None]
            total[tokens] = output if v.bug("second_expert_overwrites") else total[tokens] + output
        return total


def experts(v):
    net, ids = Decoder(v, Experts), batch()
    return torch.no_grad()(lambda: net.whole(ids))


PROGRAMS = [*map(in_pieces, [static_cache, ring_buffer, paged_cache]), in_pieces(experts, Experts)]
