"""Recurrent, state-space, graph and image networks in plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.phases import BATCH, CLASSES, of_model
from tests.corpus.variant import program


class Sequence(nn.Module):
    tokens = 6

    def inputs(self):
        return torch.randn(BATCH, self.tokens, CLASSES)


class Recurrent(Sequence):
    def __init__(self, v):
        super().__init__()
        self.v, self.gru = v, nn.GRU(CLASSES, CLASSES, batch_first=True)

    def forward(self, x):
        v, gru = self.v, self.gru
        if not v.alt("own_cell"):
            return gru(x)[0]
        state, states = torch.zeros_like(x[:, 0]), []
        for projected in F.linear(x, gru.weight_ih_l0, gru.bias_ih_l0).unbind(1):
            if v.bug("state_detached"):
                state = state.detach()
            r, z, n = projected.chunk(3, -1)
            hr, hz, hn = F.linear(state, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, -1)
            reset = F.hardsigmoid(r + hr) if v.bug("hard_sigmoid") else (r + hr).sigmoid()
            keep = (z + hz + (1 if v.bug("forget_bias") else 0)).sigmoid()
            new = (reset * (n + hn) if v.bug("reset_placement") else n + reset * hn).tanh()
            state = (1 - keep) * new + keep * state
            states.append(state)
        return torch.stack(states, 1)


class StateSpace(Sequence):
    def __init__(self, v):
        super().__init__()
        self.v = v
        self.conv = nn.Conv1d(CLASSES, CLASSES, 3, groups=CLASSES)
        self.rate = nn.Linear(CLASSES, CLASSES)

    def forward(self, x):
        v = self.v
        padded = F.pad(x.mT, (1, 1) if v.bug("sees_future") else (2, 0))
        if v.alt("windows"):
            taps = self.conv.weight.flip(-1) if v.bug("taps_reversed") else self.conv.weight
            x = ((padded.unfold(-1, 3, 1) * taps).sum(-1) + self.conv.bias[:, None]).mT
        else:
            x = self.conv(padded).mT
        rate = F.softplus(self.rate(x).float(), threshold=1 if v.bug("threshold") else 20)
        if v.alt("parallel_scan"):
            total = rate.cumsum(1)
            return (x * total.exp()).cumsum(1) * (-total).exp()
        state, states = 0, []
        for t in range(self.tokens):
            decay = 1 / (1 + rate[:, t]) if v.bug("euler_step") else (-rate[:, t]).exp()
            state = state * decay + x[:, t]
            states.append(state)
        return torch.stack(states, 1)


class GroupedQueries(Sequence):
    def __init__(self, v):
        super().__init__()
        self.v, self.project = v, nn.Linear(CLASSES, 32)

    def forward(self, x):
        v = self.v
        q, k, values = self.project(x).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        index = torch.arange(self.tokens)
        gaps = index[:, None] - index
        slopes = 2.0 ** -(torch.arange(4) + (0 if v.bug("alibi_slopes") else 1))
        outside = (gaps < 0) | (gaps > 3 if v.bug("window_off_by_one") else gaps >= 3)
        bias = (-slopes[:, None, None] * gaps).masked_fill(outside, -8 if v.bug("weak") else -1e4)
        if v.alt("repeated_heads"):
            k = k.repeat(1, 2, 1, 1) if v.bug("heads_tiled") else k.repeat_interleave(2, 1)
            weights = (q @ k.mT / 2 + bias).softmax(-1).to(q.dtype)
            mixed = weights @ values.repeat_interleave(2, 1)
        else:
            mixed = F.scaled_dot_product_attention(q, k, values, bias.to(q.dtype), enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)


class Graph(Sequence):
    def __init__(self, v):
        super().__init__()
        self.v, self.linear = v, nn.Linear(CLASSES, CLASSES)
        self.register_buffer("edges", torch.randint(self.tokens, (2, 14)))

    def forward(self, x):
        v, (source, target) = self.v, self.edges
        degree = torch.bincount(source if v.bug("out_degree") else target, minlength=self.tokens)
        x = self.linear(x)
        if v.alt("adjacency"):
            matrix, ones = x.new_zeros(self.tokens, self.tokens), x.new_ones(len(source))
            matrix.index_put_((target, source), ones, accumulate=not v.bug("duplicate_edges"))
            total = matrix @ x
        else:
            total = torch.zeros_like(x).index_add(1, target, x[:, source])
        if not v.bug("no_self_loops"):
            total = total + x
        return F.elu(total / (degree[:, None] + 1))


class Upsampler(nn.Module):
    tokens = 16

    def __init__(self, v):
        super().__init__()
        self.v, self.conv = v, nn.Conv2d(3, 4 * CLASSES, 3, padding=1)

    def inputs(self):
        return torch.randn(BATCH, 3, 4, 4)

    def forward(self, x):
        v = self.v
        x = F.max_pool2d(x, 2) if v.bug("max_pool") else F.avg_pool2d(x, 2)
        if v.alt("im2col"):
            columns = F.unfold(x, 3, padding=1)
            x = (self.conv.weight.flatten(1) @ columns + self.conv.bias[:, None]).unflatten(
                2, (2, 2)
            )
        else:
            x = self.conv(x)
        if v.alt("instance_norm"):
            groups = x.reshape(len(x), 4, -1)
            x = F.instance_norm(groups, eps=1e-5).view(x.shape)
        else:
            x = F.group_norm(x, 8 if v.bug("groups") else 4, eps=1e-6 if v.bug("epsilon") else 1e-5)
        return F.pixel_shuffle(F.mish(x), 2).flatten(2).mT


PROGRAMS = [
    program(lambda v, model=model: of_model(v, model), model)
    for model in (Recurrent, StateSpace, GroupedQueries, Graph, Upsampler)
]
