"""Networks for sequences, images and recommendation, in plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.phases import BATCH, CLASSES, of_model
from tests.corpus.variant import program


class Network(nn.Module):
    tokens = 8

    def __init__(self, v):
        super().__init__()
        self.v = v

    def inputs(self):
        return torch.randn(BATCH, self.tokens, CLASSES)


class Bidirectional(Network):
    tokens = 4

    def __init__(self, v):
        super().__init__(v)
        self.rnn = nn.RNN(CLASSES, 8, batch_first=True, bidirectional=True)

    def forward(self, x):
        if not self.v.alt("unrolled"):
            return self.rnn(x)[0]
        ahead, behind = self.rnn.all_weights
        back = self.unroll(x.flip(1), *behind)
        if not self.v.bug("not_flipped_back", at=r"torch\.cat\("):
            back = back.flip(1)
        return torch.cat([self.unroll(x, *ahead), back], -1)

    def unroll(self, x, of_input, of_state, bias, state_bias):
        v, states = self.v, []
        state = x.new_full((len(x), 8), 0.01 if v.bug("initial_state", at="of_state") else 0)
        for step in x.unbind(1):
            carried = F.linear(state, of_state, None if v.bug("one_bias") else state_bias)
            state = (F.linear(step, of_input, bias) + carried).tanh()
            states.append(state)
        return torch.stack(states, 1)


class Retention(Network):
    def __init__(self, v):
        super().__init__(v)
        self.project = nn.Linear(CLASSES, 3 * CLASSES)

    def forward(self, x):
        q, k, values = self.project(x).chunk(3, -1)
        q, k = F.elu(q) + 1, F.relu(k) if self.v.bug("feature_map") else F.elu(k) + 1
        mixed = self.in_chunks(q, k, values) if self.v.alt("chunks") else self.within(q, k, values)
        return mixed / 32

    def within(self, q, k, values):
        steps = torch.arange(q.shape[1])
        decay = (0.9 ** (steps[:, None] - steps)).tril(-1 if self.v.bug("no_diagonal") else 0)
        return (q @ k.mT * decay.to(q.dtype)) @ values

    def in_chunks(self, q, k, values):
        v, steps = self.v, torch.arange(4)[:, None]
        state, outputs = q.new_zeros(len(q), CLASSES, CLASSES), []
        for a, b, c in zip(q.chunk(2, 1), k.chunk(2, 1), values.chunk(2, 1), strict=True):
            since = 0.9 ** (steps if v.bug("decay_off_by_one") else steps + 1)
            outputs.append(self.within(a, b, c) + (a * since.to(a.dtype)) @ state)
            until = (0.9 * v.off("state_decay")) ** (3 - steps)
            state = state * 0.9**4 + (b * until.to(b.dtype)).mT @ c
        return torch.cat(outputs, 1)


class CrossAttention(Network):
    def __init__(self, v):
        super().__init__(v)
        self.attention = nn.MultiheadAttention(CLASSES, 4, batch_first=True)
        self.memory = nn.Parameter(torch.randn(5, CLASSES))
        nn.init.normal_(self.attention.in_proj_bias, std=0.2)

    def forward(self, x):
        v, module, memory = self.v, self.attention, self.memory.expand(len(x), -1, -1)
        if not v.alt("own_attention"):
            return x + module(x, memory, memory, need_weights=v.alt("need_weights"))[0]
        weights, biases = module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3)
        q = F.linear(x, weights[0], biases[0])
        k = F.linear(memory, weights[1], biases[1])
        values = F.linear(memory, weights[2], biases[1 if v.bug("bias_of_keys") else 2])
        q, k, values = (each.unflatten(-1, (4, 4)) for each in (q, k, values))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / (4 if v.bug("scaled_by_width") else 2)
        if v.bug("softmax_plus_one"):
            shares = F.pad(scores, (0, 1)).softmax(-1)[..., :-1]
        else:
            shares = scores.softmax(-1)
        return x + module.out_proj(torch.einsum("bhqk,bkhd->bqhd", shares, values).flatten(2))


class UNet(Network):
    tokens = 16

    def __init__(self, v):
        super().__init__(v)
        self.first, self.down = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 8, 3, 2)
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(8, CLASSES, 1)

    def inputs(self):
        return torch.randn(BATCH, 2, 4, 4)

    def forward(self, x):
        v = self.v
        skip = F.hardswish(self.first(x))
        low = self.down(F.pad(skip, (1, 0, 1, 0) if v.bug("padded_before") else (0, 1, 0, 1)))
        if v.alt("shuffled_upsampling"):
            kernel = self.up.weight.mT if v.bug("kernel_transposed") else self.up.weight
            high = F.pixel_shuffle(F.conv2d(low, kernel.flatten(1).T[..., None, None]), 2)
            high = high + self.up.bias[:, None, None]
        else:
            high = self.up(low)
        if v.alt("two_convolutions"):
            left, right = self.last.weight.chunk(2, 1)
            return (F.conv2d(high, left, self.last.bias) + F.conv2d(skip, right)).flatten(2).mT
        both = torch.cat([skip, high] if v.bug("skip_first") else [high, skip], 1)
        return self.last(both).flatten(2).mT


class ShiftedWindows(Network):
    def __init__(self, v):
        super().__init__(v)
        self.mix, self.table = nn.Linear(CLASSES, CLASSES), nn.Parameter(torch.randn(7) / 2)

    def forward(self, x):
        v, index = self.v, torch.arange(4)
        shifted = torch.cat([x[:, 1:], x[:, :1]], 1) if v.alt("sliced") else x.roll(-1, 1)
        windows = self.mix(shifted).unflatten(1, (2, 4))
        gaps = index - index[:, None] if v.bug("bias_mirrored") else index[:, None] - index
        scores = windows @ windows.mT / 4 + self.table[gaps + 3]
        mixed = (scores.softmax(-1) @ windows).flatten(1, 2)
        return x + mixed.roll(-1 if v.bug("rolled_the_same_way") else 1, 1)


class Modulated(Network):
    """A block of a diffusion transformer, with classifier-free guidance."""

    def __init__(self, v):
        super().__init__(v)
        self.modulation, self.linear = nn.Linear(4, 3 * CLASSES), nn.Linear(CLASSES, CLASSES)
        self.conditions = nn.Parameter(torch.randn(2, 1, 1, 4))

    def block(self, x, condition):
        v = self.v
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, -1)
        if v.bug("shift_and_scale_swapped", at=r"1 \+ scale"):
            shift, scale = scale, shift
        normal = F.layer_norm(x, x.shape[-2:] if v.bug("norm_over_tokens") else x.shape[-1:])
        if v.alt("addcmul"):
            return torch.addcmul(x, gate, self.linear(normal * (1 + scale) + shift))
        return x + gate * self.linear(normal * (1 + scale) + shift)

    def forward(self, x):
        v = self.v
        if v.alt("both_at_once"):
            free, guided = self.block(x.expand(2, *x.shape), self.conditions)
        else:
            free, guided = (self.block(x, each) for each in self.conditions)
        return (guided if v.bug("guided_base") else free) + 2 * v.off("guidance") * (guided - free)


class Recommender(Network):
    tokens = 3

    def __init__(self, v):
        super().__init__(v)
        self.table, self.top = nn.Embedding(20, 8), nn.Linear(11, CLASSES)

    def inputs(self):
        ids = torch.randint(1, 20, (BATCH, self.tokens, 4))
        return ids.masked_fill(torch.rand(ids.shape) < torch.tensor([0, 0.1, 0.3, 0.5]), 0)

    def forward(self, ids):
        v, weight = self.v, self.table.weight
        if v.alt("embedding_bag"):
            ignored = None if v.bug("padding_in_bag", at="F.embedding_bag") else 0
            bags = F.embedding_bag(ids.flatten(0, 1), weight, mode="mean", padding_idx=ignored)
            bags = bags.view(len(ids), 3, 8)
        else:
            present = (ids > 0)[..., None]
            count = present.sum(2) + (1 if v.bug("smoothed_count") else 0)
            bags = (self.table(ids) * present).sum(2) / count
        products = bags @ bags.mT
        return self.top(torch.cat([bags, products.triu() if v.bug("upper_half") else products], -1))


class Dilated(Network):
    def __init__(self, v):
        super().__init__(v)
        self.direction = nn.Parameter(torch.randn(2 * CLASSES, CLASSES, 2))
        self.length = nn.Parameter(torch.rand(2 * CLASSES, 1, 1) + 0.5)

    def forward(self, x):
        v = self.v
        if v.alt("normalize"):
            unit = F.normalize(self.direction.flatten(1)).view_as(self.direction)
        else:
            norm = self.direction.square().sum((1, 2), keepdim=True).sqrt()
            unit = self.direction / (norm.detach() if v.bug("norm_detached", at="sqrt") else norm)
        padded = F.pad(x.mT, (2, 0), mode="circular" if v.bug("wraps") else "constant")
        both = F.conv1d(padded, unit * self.length, dilation=2)
        if v.alt("glu"):
            return x + F.glu(both, 1).mT
        return x + (both[:, :CLASSES] * both[:, CLASSES:].sigmoid()).mT


_MODELS = Bidirectional, Retention, CrossAttention, UNet, ShiftedWindows, Modulated, Recommender
PROGRAMS = [program(lambda v, each=each: of_model(v, each), each) for each in (*_MODELS, Dilated)]
