"""Networks for images, sequences, sets and physics, in plain PyTorch."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.phases import BATCH, CLASSES, of_model
from tests.corpus.variant import program


class Block(nn.Module):
    tokens = 6

    def __init__(self, v):
        super().__init__()
        self.v = v

    def inputs(self):
        return torch.randn(BATCH, self.tokens, CLASSES)


class Mobile(Block):
    """Grouped convolutions with a channel shuffle, and squeeze and excitation."""

    tokens = 9

    def __init__(self, v):
        super().__init__(v)
        self.expand = nn.Conv2d(4, 8, 3, padding=1, groups=2)
        self.excite, self.project = nn.Linear(8, 8), nn.Conv2d(8, CLASSES, 1, groups=2)

    def inputs(self):
        return torch.randn(BATCH, 4, 3, 3) * 5

    def forward(self, x):
        v = self.v
        maps = self.expand(x)
        maps = maps.relu() if v.bug("relu_not_capped") else F.relu6(maps)
        if v.alt("own_shuffle"):
            split = (4, 2) if v.bug("shuffle_inverted", at=r"unflatten\(1, split") else (2, 4)
            maps = maps.unflatten(1, split).transpose(1, 2).flatten(1, 2)
        else:
            maps = F.channel_shuffle(maps, 2)
        scores = self.excite(maps.mean((2, 3)))
        if v.alt("clamped_line"):
            gate = (scores * (0.2 if v.bug("slope_of_keras") else 1 / 6) + 0.5).clamp(0, 1)
        else:
            gate = F.relu6(scores + 3) / 6
        return self.project(maps * gate[..., None, None]).flatten(2).mT


class Macaron(Block):
    """A Conformer's half-step feed-forward layers around its depthwise convolution."""

    def __init__(self, v):
        super().__init__(v)
        self.before, self.after = nn.Linear(CLASSES, CLASSES), nn.Linear(CLASSES, CLASSES)
        self.depthwise = nn.Conv1d(CLASSES, CLASSES, 3, padding=1, groups=CLASSES)
        self.norm = nn.LayerNorm(CLASSES)

    def forward(self, x):
        v, conv = self.v, self.depthwise
        x = x + (1 if v.bug("whole_step") else 0.5) * F.silu(self.before(x))
        if v.alt("unfolded"):
            padded = F.pad(x.mT, (2, 0) if v.bug("causal_padding") else (1, 1))
            mixed = ((padded.unfold(-1, 3, 1) * conv.weight).sum(-1) + conv.bias[:, None]).mT
        else:
            mixed = conv(x.mT).mT
        x = x + F.silu(mixed)
        return self.norm(torch.add(x, F.silu(self.after(x)), alpha=0.5 * v.off("last_step")))


class DeltaRule(Block):
    tokens = 4

    def __init__(self, v):
        super().__init__(v)
        self.project = nn.Linear(CLASSES, 8 + 8 + CLASSES + 2)

    def forward(self, x):
        v = self.v
        q, k, values, rate, keep = self.project(x).split([8, 8, CLASSES, 1, 1], -1)
        if not v.bug("keys_not_normalized", at=r"key @|key\.mT"):
            k = F.normalize(k, dim=-1)
        rate, keep = rate.sigmoid(), (keep + 2).sigmoid()
        state, outputs = q.new_zeros(len(x), 8, CLASSES), []
        steps = zip(*(each.split(1, 1) for each in (q, k, values, rate, keep)), strict=True)
        for query, key, value, beta, gate in steps:
            decayed = state * gate
            error = value - key @ (state if v.bug("reads_before_decay") else decayed)
            if v.alt("baddbmm"):
                state = torch.baddbmm(decayed, key.mT, beta * error)
            else:
                state = decayed + (beta * key.mT) * error
            outputs.append(query @ (decayed if v.bug("output_before_write") else state))
        return torch.cat(outputs, 1)


class Differential(Block):
    """Attention that takes the difference of two softmax maps."""

    def __init__(self, v):
        super().__init__(v)
        self.queries, self.keys = nn.Linear(CLASSES, CLASSES), nn.Linear(CLASSES, CLASSES)
        self.values, self.shift = nn.Linear(CLASSES, CLASSES), nn.Parameter(torch.randn(1) / 10)

    def forward(self, x):
        v = self.v
        depth = 3 if v.bug("depth_from_one", at=r"\+ start|- start") else 2
        start = 0.8 - 0.6 * math.exp(-0.3 * depth)
        share = self.shift + start
        q, k = (f(x).unflatten(-1, (2, 8)).transpose(1, 2) for f in (self.queries, self.keys))
        values = self.values(x)
        if v.alt("two_fused_calls"):
            first = F.scaled_dot_product_attention(q[:, 0], k[:, 0], values, is_causal=True)
            second = F.scaled_dot_product_attention(
                q[:, 1], k[:, 1], values, is_causal=not v.bug("second_map_not_causal")
            )
            mixed = first - share * second
        else:
            future = torch.ones(6, 6, dtype=torch.bool).triu(1)
            maps = (q @ k.mT / 8**0.5).masked_fill(future, -math.inf).softmax(-1)
            mixed = (maps[:, 0] - share * maps[:, 1]) @ values
        normal = F.rms_norm(mixed, (CLASSES,), eps=1e-8 if v.bug("smaller_epsilon") else 1e-5)
        return x + (1 - start) * normal


class Slots(Block):
    tokens = 3

    def __init__(self, v):
        super().__init__(v)
        self.slots = nn.Parameter(torch.randn(3, CLASSES))
        self.keys, self.update = nn.Linear(CLASSES, CLASSES), nn.Linear(CLASSES, CLASSES)

    def inputs(self):
        return torch.randn(BATCH, 7, CLASSES)

    def forward(self, x):
        v, keys, slots = self.v, self.keys(x), self.slots.expand(len(x), -1, -1)
        for _ in range(2):
            scores = slots @ keys.mT / 4
            shares = scores.softmax(2 if v.bug("softmax_over_inputs") else 1)
            if v.alt("divided_last"):
                means = shares @ x / (7 / 3 if v.bug("uniform_count") else shares.sum(2, True))
            else:
                means = F.normalize(shares, p=1, dim=2) @ x
            slots = slots + self.update(means).tanh()
        return slots


class Spectral(Block):
    """A layer of a Fourier neural operator."""

    tokens = 8

    def __init__(self, v):
        super().__init__(v)
        self.modes = nn.Parameter(torch.randn(3, CLASSES, 2) / 2)
        self.local = nn.Linear(CLASSES + 1, CLASSES)

    def forward(self, x):
        v = self.v
        grid = torch.arange(8) / 8 if v.bug("grid_without_end") else torch.linspace(0, 1, 8)
        local = self.local(torch.cat([x, grid.to(x.dtype).expand(len(x), 8)[..., None]], -1))
        weights = torch.view_as_complex(self.modes.float())
        if v.alt("orthonormal"):
            spectrum = torch.fft.rfft(x.float(), dim=1, norm="ortho")[:, :3] * weights
            norm = None if v.bug("norms_differ", at="irfft") else "ortho"
            smooth = torch.fft.irfft(spectrum, 8, dim=1, norm=norm)
        else:
            spectrum = torch.fft.rfft(x.float(), dim=1)[:, :3] * weights
            smooth = torch.fft.irfft(spectrum, 8, dim=1)
        return F.gelu(local + smooth.to(local.dtype))


class Molecule(Block):
    """Continuous filters over the distances between atoms."""

    tokens = 5

    def __init__(self, v):
        super().__init__(v)
        self.filters, self.embed = nn.Linear(6, CLASSES), nn.Linear(4, CLASSES)

    def inputs(self):
        return torch.randn(BATCH, 5, 3 + 4)

    def forward(self, atoms):
        v, places, features = self.v, atoms[..., :3], self.embed(atoms[..., 3:])
        apart = (places[:, :, None] - places[:, None]).norm(dim=-1, keepdim=True)
        basis = (-2 * v.off("basis_width") * (apart - torch.arange(6) / 2).square()).exp()
        envelope = ((apart * (math.pi / 3)).cos() + 1) / 2
        if not v.bug("no_cutoff", at=r"\* envelope|envelope \*"):
            envelope = envelope * (apart < 3)
        if not v.bug("talks_to_itself", at=r"\* envelope"):
            envelope = envelope * (apart > 0)
        filters = self.filters(basis.to(atoms.dtype)) * envelope
        if v.alt("einsum"):
            messages = torch.einsum("bijc,bjc->bic", filters, features)
        else:
            messages = (filters * features[:, None]).sum(2)
        return features + F.softplus(messages) - math.log(2)


class Coupling(Block):
    """Two affine couplings of a normalizing flow, with the log-determinant added to each score."""

    def __init__(self, v):
        super().__init__(v)
        self.layers = nn.ModuleList(nn.Linear(8, CLASSES) for _ in range(2))

    def forward(self, x):
        v, volume = self.v, 0
        kept, moved = x.chunk(2, -1)
        for layer in self.layers:
            raw, shift = layer(kept).chunk(2, -1)
            bounded = 2 * (2 * raw).sigmoid() - 1 if v.alt("sigmoid") else raw.tanh()
            if v.bug("shifted_first"):
                moved = (moved + shift) * bounded.exp()
            else:
                moved = moved * bounded.exp() + shift
            volume = volume + (raw if v.bug("volume_before_bound") else bounded).sum(-1, True)
            kept, moved = moved, kept
        return torch.cat([kept, moved], -1) + volume / 8


_MODELS = Mobile, Macaron, DeltaRule, Differential, Slots, Spectral, Molecule, Coupling
PROGRAMS = [program(lambda v, each=each: of_model(v, each), each) for each in _MODELS]
