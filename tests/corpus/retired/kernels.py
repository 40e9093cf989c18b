"""Losses, samplers, optimizers and numerical routines in PyTorch."""

import math

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.corpus.phases import of_function
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def chunked_loss(v):
    def loss(hidden, head, labels):
        if not v.alt("vocabulary_shards"):
            return F.cross_entropy((hidden @ head.T).float(), labels, reduction="none")
        shards = [(hidden @ part.T).float() for part in head.split(16)]
        if v.bug("padded_vocabulary"):
            shards[-1] = F.pad(shards[-1], (0, 8))
        total = torch.stack([shard.logsumexp(-1) for shard in shards]).logsumexp(0)
        return total - torch.cat(shards, -1).gather(1, labels[:, None])[:, 0]

    return of_function(v, loss, v.randn(12, 8), v.randn(40, 8), torch.randint(40, (12,)))


def policy_loss(v):
    def loss(new, old, rewards, mask):
        rewards = rewards.float()
        spread = rewards.std(correction=0 if v.bug("population_std") else 1)
        advantage = ((rewards - rewards.mean()) / (spread + 1e-4))[:, None]
        ratio = new.float().exp() / old.float().exp() if v.alt("quotient") else (new - old).exp()
        clipped = ratio.clamp(0.8, 1.28 if v.bug("upper_clip") else 1.2)
        if v.alt("maximum"):
            losses = torch.maximum(-ratio * advantage, -clipped * advantage)
        else:
            losses = -torch.minimum(ratio * advantage, clipped * advantage)
        return (losses * mask).sum(-1) / (mask.shape[1] if v.bug("length") else mask.sum(-1))

    mask = torch.arange(10) < torch.randint(4, 11, (6, 1))
    return of_function(
        v, loss, v.randn(6, 10, scale=0.2), v.randn(6, 10, scale=0.2), v.randn(6), mask
    )


def dropout(v):
    def block(x, weight):
        return F.dropout((x @ weight).tanh(), 0.25)

    def network(x, weight):
        if v.bug("extra_draw", at=r"F\.dropout"):
            torch.rand(3)
        if not v.alt("checkpoint"):
            return block(x, weight) @ weight
        keeps = not v.bug("generator_not_kept", at=r"F\.dropout|checkpoint\(")
        return checkpoint(block, x, weight, use_reentrant=True, preserve_rng_state=keeps) @ weight

    return of_function(v, network, v.randn(8, 16), v.randn(16, 16, scale=0.25))


def quantized(v):
    packed, zeros = torch.randint(256, (16, 8), dtype=torch.uint8), torch.randint(6, 10, (16, 1))

    def linear(x, scales):
        low, high = (packed % 16, packed // 16) if v.alt("division") else (packed & 15, packed >> 4)
        codes = torch.stack([high, low] if v.bug("nibble_order") else [low, high], -1).flatten(1)
        centered = (codes - (zeros + 1 if v.bug("zero_point") else zeros)).to(x.dtype)
        if v.alt("scale_outputs"):
            return (x @ centered.T) * scales
        return x @ (centered * scales[:, None]).T

    return of_function(v, linear, v.randn(6, 16), v.randn(16, scale=0.01, mean=0.05))


def sampler(v):
    start, weight = v.randn(4, 8), v.randn(8, 8, scale=0.3)

    def run():
        betas = torch.linspace(1e-4, 0.02 * v.off("last_beta"), 1000)
        if v.loses("half_schedule"):
            kept = (1 - betas.to(start.dtype)).cumprod(0).float()
        else:
            kept = (
                (-betas).log1p().cumsum(0).exp() if v.alt("logarithms") else (1 - betas).cumprod(0)
            )
        x = start.float()
        for t in range(200, 0, -40):
            now, then = kept[t], kept[t - 40 + v.bug("previous_step", at=r"then\.sqrt")]
            with v.autocast():
                noise = (x.to(weight.dtype) @ weight).tanh().float()
            clean = (x - (1 - now).sqrt() * noise) / now.sqrt()
            x = then.sqrt() * clean + (1 - then).sqrt() * noise
        return x

    return run


def own_optimizer(v):
    x, y, start = v.randn(16, 8), v.randn(16, 4), torch.randn(8, 4) / 3

    def run():
        weight = start.to(torch.promote_types(x.dtype, start.dtype), copy=True).requires_grad_()
        optimizer = torch.optim.RMSprop([weight], 0.01, alpha=0.9, eps=1e-3)
        square, scale = torch.zeros_like(weight), 128 if v.alt("loss_scaling") else 1
        for _ in range(5):
            weight.grad = None
            with v.autocast():
                loss = F.huber_loss((x @ weight.to(x.dtype)).float(), y.float())
            (loss * scale).backward()
            if not v.bug("not_unscaled", at=r"loss \* scale"):
                weight.grad /= scale
            if not v.alt("own_update"):
                optimizer.step()
                continue
            with torch.no_grad():
                square.lerp_(weight.grad.square(), 0.1 * v.off("decay"))
                root = (square + 1e-3).sqrt() if v.bug("epsilon_inside") else square.sqrt() + 1e-3
                weight -= 0.01 * weight.grad / root
        return weight.detach()

    return run


def moving_average(v):
    weights = v.randn(120, 16, scale=0.1, mean=2)

    def run():
        dtype = weights.dtype if v.loses("stalls", at=r"average\.(lerp|mul)_") else torch.float32
        average = torch.ones(16, dtype=dtype)
        for weight in weights.to(dtype):
            if v.alt("lerp"):
                average.lerp_(weight, 0.003)
            else:
                average.mul_(0.997).add_(weight, alpha=0.003 * v.off("rate"))
        return average

    return run


def distances(v):
    def pairwise(x, y):
        x, y = x.float(), y.float()
        if v.loses("expanded_square"):
            squares = x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T
        elif v.alt("cdist"):
            return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
        else:
            squares = (x[:, None] - y).square().sum(-1)
        return (squares + 1e-3 if v.bug("smoothed") else squares).clamp(min=1e-12).sqrt()

    return of_function(v, pairwise, v.offset_randn(6, 8), v.offset_randn(9, 8))


def timestep_embedding(v):
    steps, weight = torch.randint(1000, (6,)), v.randn(16, 8, scale=0.3)

    def run():
        rates = (-math.log(1e4) * torch.arange(8) / (7 if v.bug("frequency_shift") else 8)).exp()
        times = steps.to(weight.dtype if v.loses("half_timesteps") else torch.float32)
        angles = torch.outer(times.float(), rates)
        if v.alt("complex"):
            waves = torch.view_as_real(torch.polar(torch.ones_like(angles), angles)).mT.flatten(1)
        else:
            waves = torch.cat([angles.cos(), angles.sin()][:: -1 if v.bug("flipped") else 1], -1)
        return waves.to(weight.dtype) @ weight

    return run


def long_convolution(v):
    def convolve(x, taps):
        if not v.alt("fft"):
            return F.conv1d(F.pad(x, (15, 0))[:, None], taps.flip(0)[None, None])[:, 0]
        size = 16 if v.bug("wraps_around", at="rfft") else 32
        spectrum = torch.fft.rfft(x.float(), size) * torch.fft.rfft(taps.float(), size)
        return torch.fft.irfft(spectrum, size)[:, :16].to(x.dtype)

    return of_function(v, convolve, v.randn(4, 16), v.randn(16, scale=0.3))


def nucleus(v):
    logits = v.randn(8, 20, scale=2)

    def run():
        ordered, order = logits.float().softmax(-1).sort(descending=True, stable=True)
        if v.alt("triangle"):
            before = ordered @ torch.ones(20, 20).triu(1)
        else:
            before = ordered.cumsum(-1) - (0 if v.bug("drops_boundary_token") else ordered)
        kept = torch.zeros_like(ordered).scatter(1, order, ordered * (before < 0.9))
        return kept / kept.sum(-1, keepdim=True)

    return run


def binary_loss(v):
    def loss(logits, targets):
        if v.loses("sigmoid_saturates"):
            p = logits.sigmoid()
            return -torch.where(targets, p, 1 - p).clamp(min=1e-30).log()
        if v.alt("softplus"):
            return F.softplus(torch.where(targets, -logits, logits), threshold=50)
        return F.binary_cross_entropy_with_logits(
            logits, targets.to(logits.dtype), reduction="none"
        )

    return of_function(v, loss, v.randn(8, 8, scale=6), torch.rand(8, 8) < 0.5)


PROGRAMS = [
    *map(program, [chunked_loss, policy_loss, dropout, quantized, sampler, own_optimizer]),
    program(long_convolution),
    *(
        program(each, precisions=PLAIN)
        for each in (moving_average, distances, timestep_embedding, nucleus, binary_loss)
    ),
]
