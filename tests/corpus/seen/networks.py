"""Small networks in plain PyTorch, and the faults of a training loop."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.corpus import phases
from tests.corpus.phases import BATCH, CLASSES, of_model
from tests.corpus.variant import program


class Decoder(nn.Module):
    tokens = 6

    def __init__(self, v):
        super().__init__()
        self.v = v
        self.embedding = nn.Embedding(CLASSES, 16)
        self.norm = nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.head = nn.Linear(16, CLASSES)

    def inputs(self):
        return torch.randint(CLASSES, (BATCH, self.tokens))

    def forward(self, ids):
        x = self.embedding(ids)
        for _ in range(self.v.pick("layers", 1, 2)):
            if self.v.alt("checkpoint"):
                x = checkpoint(self.block, x, use_reentrant=False)
            else:
                x = self.block(x)
        return self.head(x)

    def block(self, x):
        normal = self.normalize(x)
        x = (normal if self.v.bug("residual_after_norm") else x) + self.out(self.attend(normal))
        return x + self.down(self.activate(self.up(x)))

    def normalize(self, x):
        v = self.v
        if not v.alt("own_norm"):
            return self.norm(x)
        wide = x.float()
        centered = wide - wide.mean(-1, keepdim=True)
        variance = wide.var(-1, keepdim=True, correction=int(v.bug("unbiased_variance")))
        normal = centered * torch.rsqrt(variance + (1e-3 if v.bug("epsilon") else 1e-5))
        return normal.to(x.dtype) * self.norm.weight + self.norm.bias

    def attend(self, x):
        v = self.v
        if v.alt("three_projections"):
            parts = zip(self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True)
            projected = [F.linear(x, weight, bias) for weight, bias in parts]
        else:
            projected = self.qkv(x).chunk(3, -1)
        q, k, values = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in projected)
        if v.alt("own_attention"):
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
            scores = scores / (math.sqrt(8) * v.off("attention_scale"))
            future = torch.ones(6, 6).triu(1 + v.bug("sees_next_token", at="masked_fill")).bool()
            scores = scores.masked_fill(future, -math.inf)
            mixed = scores.softmax(-2 if v.bug("softmax_axis") else -1) @ values
        else:
            mixed = F.scaled_dot_product_attention(q, k, values, is_causal=not v.bug("not_causal"))
        if not v.bug("heads_mixed", at=r"mixed\.reshape|self\.out\("):
            mixed = mixed.transpose(1, 2)
        return mixed.reshape(x.shape)

    def activate(self, x):
        v = self.v
        if not v.alt("gelu_formula"):
            return F.gelu(x, approximate="none" if v.bug("gelu_kind") else "tanh")
        inner = x + (0.04715 if v.bug("gelu_constant") else 0.044715) * x**3
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * inner))


class ConvNet(nn.Module):
    tokens = 16

    def __init__(self, v):
        super().__init__()
        self.v = v
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.head = nn.Conv2d(8, CLASSES, 1)
        self.norm.running_mean.normal_(0, 0.2)
        self.norm.running_var.uniform_(0.2, 1)

    def inputs(self):
        return torch.randn(BATCH, 3, 6, 6)

    def forward(self, x):
        v = self.v
        if v.alt("channels_last"):
            x = x.contiguous(memory_format=torch.channels_last)
        x = F.pad(x, (1, 1, 1, 1), mode="replicate" if v.bug("padding_mode") else "constant")
        x = self.folded(x) if v.alt("folded_norm") else self.norm(self.conv(x))
        x = F.leaky_relu(x, 0.1 * v.off("slope"))
        x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=v.bug("pool_counts_padding"))
        x = F.interpolate(x, size=4, mode="bilinear", align_corners=v.bug("align_corners"))
        if v.alt("linear_head"):
            return F.linear(x.flatten(2).mT, self.head.weight.flatten(1), self.head.bias)
        return self.head(x).flatten(2).mT

    def folded(self, x):
        v, conv, norm = self.v, self.conv, self.norm
        gain = norm.weight / (norm.running_var + (0 if v.bug("no_epsilon") else norm.eps)).sqrt()
        bias = ((0 if v.bug("bias_dropped") else conv.bias) - norm.running_mean) * gain + norm.bias
        return F.conv2d(x, conv.weight * gain.view(-1, 1, 1, 1), bias)


class Experts(nn.Module):
    tokens = 5

    def __init__(self, v):
        super().__init__()
        self.v = v
        self.router = nn.Linear(12, 4)
        self.experts = nn.Parameter(torch.randn(4, 12, CLASSES) / 3)

    def inputs(self):
        return torch.randn(BATCH, self.tokens, 12)

    def forward(self, x):
        v, rows = self.v, x.flatten(0, 1)
        weights, chosen = self.router(rows).float().softmax(-1).topk(2)
        if not v.bug("weights_not_normalized"):
            weights = weights / weights.sum(-1, keepdim=True)
        if v.alt("dense"):
            gates = torch.zeros(len(rows), 4).scatter(1, chosen, weights)
            outputs = torch.einsum("ti,eio->teo", rows, self.experts).tanh()
            return (outputs * gates[..., None]).sum(1).view(len(x), self.tokens, -1)
        total = torch.zeros(len(rows), CLASSES)
        for expert, matrix in enumerate(self.experts):
            token, slot = torch.where(chosen == expert)
            output = (rows[token] @ matrix).tanh()
            output = output * weights[token, 0 if v.bug("first_weight") else slot, None]
            if v.bug("overwrites"):
                total = total.index_copy(0, token, output)
            else:
                total = total.index_add(0, token, output)
        return total.view(len(x), self.tokens, -1)


def training(v):
    model_class = {"Decoder": Decoder, "ConvNet": ConvNet, "Experts": Experts}
    chosen = model_class[v.pick("model", *model_class)]
    return of_model(v, chosen, phases=["backward", "training", "training"])


PROGRAMS = [
    program(lambda v: of_model(v, Decoder), Decoder),
    program(lambda v: of_model(v, ConvNet), ConvNet),
    program(lambda v: of_model(v, Experts), Experts),
    program(training, training, phases.accumulate, phases.train, phases.make_optimizer),
]
