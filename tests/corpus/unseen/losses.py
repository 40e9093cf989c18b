"""Losses and metrics for detection, speech, generative models and reinforcement learning."""

import torch
from torch.nn import functional as F

from tests.corpus.phases import of_function
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def focal(v):
    is_object = torch.rand(12, 6) < 0.3

    def loss(logits):
        logits = logits.float()
        if v.alt("from_entropy"):
            entropy = F.binary_cross_entropy_with_logits(logits, 1.0 * is_object, reduction="none")
            missed = -(-entropy).expm1()
        else:
            signed = torch.where(is_object, logits, -logits)
            entropy, missed = -F.logsigmoid(signed), (-signed).sigmoid()
        if v.bug("modulation_detached", at="missed"):
            missed = missed.detach()
        balance = torch.where(is_object, 0.25, 0.25 if v.bug("one_alpha") else 0.75)
        return (balance * missed.square() * entropy).sum(-1)

    return of_function(v, loss, v.randn(12, 6, scale=2))


def dice(v):
    labels = torch.randint(3, (4, 36))

    def loss(logits):
        chances, truth = logits.float().softmax(-1), F.one_hot(labels, 3).float()
        if v.alt("einsum"):
            shared = torch.einsum("bpc,bpc->bc", chances, truth).float()
        else:
            shared = (chances * truth).sum(1)
        total = (chances.square() if v.bug("squared_denominator") else chances).sum(1)
        above = 2 * (shared + 1) if v.bug("smoothing_doubled") else 2 * shared + 1
        return 1 - above / (total + truth.sum(1) + 1)

    return of_function(v, loss, v.randn(4, 36, 3, scale=2))


def evidence_bound(v):
    noise = v.randn(6, 4)

    def loss(x, encoder, decoder):
        mean, log_variance = (x @ encoder).float().chunk(2, -1)
        spread = (log_variance if v.bug("variance_for_deviation") else log_variance / 2).exp()
        rebuilt = (mean + spread * noise).to(x.dtype) @ decoder
        if v.alt("distributions"):
            posterior = torch.distributions.Normal(mean, spread)
            divergence = torch.distributions.kl_divergence(
                posterior, torch.distributions.Normal(0.0, 1.0)
            )
        else:
            divergence = (mean.square() + log_variance.exp() - 1 - log_variance) / 2
        divergence = divergence.mean(-1) if v.bug("averaged_over_latents") else divergence.sum(-1)
        return (rebuilt.float() - x).square().sum(-1) + 0.5 * v.off("beta") * divergence

    return of_function(
        v, loss, v.randn(6, 10), v.randn(10, 8, scale=0.2), v.randn(4, 10, scale=0.3)
    )


def alignment(v):
    targets = torch.tensor([[1, 2, 2], [3, 1, 4], [4, 4, 2]])

    def loss(logits):
        scores = logits.float().log_softmax(-1)
        if not v.alt("own_recursion"):
            return F.ctc_loss(scores, targets, [7] * 3, [3] * 3, reduction="none")
        path = F.pad(torch.stack([0 * targets, targets], -1).flatten(1), (0, 1))
        skips = path > 0
        if not v.bug("skips_between_repeats", at=r"skips, "):
            skips = skips & (path != F.pad(path, (2, 0))[:, :-2])
        emitted = scores.gather(2, path.expand(7, -1, -1))
        reached = F.pad(emitted[0, :, :2], (0, 5), value=-1e4)
        for step in emitted[1:]:
            padded = F.pad(reached, (2, 0), value=-1e4)
            ways = [reached, padded[:, 1:-1], torch.where(skips, padded[:, :-2], -1e4)]
            reached = torch.stack(ways).logsumexp(0) + step
        return -reached[:, -1] if v.bug("must_end_in_blank") else -reached[:, -2:].logsumexp(-1)

    return of_function(v, loss, v.randn(7, 3, 5))


def angular_margin(v):
    labels = torch.randint(6, (10,))

    def loss(faces, centers):
        cosines = F.linear(F.normalize(faces), F.normalize(centers)).float()
        own = cosines.gather(1, labels[:, None])
        margin = torch.tensor(0.5 * v.off("margin", at=r"\+ margin|margin\.(cos|sin)"))
        if v.alt("angle_sum"):
            sine = (1 - (own if v.bug("cosine_not_squared") else own.square())).sqrt()
            shifted = own * margin.cos() - sine * margin.sin()
        else:
            shifted = (own.acos() + margin).cos()
        logits = 8 * cosines.scatter(1, labels[:, None], shifted)
        return F.cross_entropy(logits, labels, reduction="none")

    return of_function(v, loss, v.randn(10, 16), v.randn(6, 16))


def structural_similarity(v):
    def blur(image):
        taps = torch.tensor([0.25, 0.5, 0.25])
        if v.alt("separable"):
            return F.conv2d(F.conv2d(image, taps.view(1, 1, 3, 1)), taps.view(1, 1, 1, 3))
        return F.conv2d(image, torch.outer(taps, taps)[None, None])

    def similarity(x, y):
        x, y = x.float(), y.float()
        one, other = blur(x), blur(y)
        spreads = blur(x * x + y * y) - one.square() - other.square()
        together = blur(x * y) - one * other
        light = (2 * one * other + 1e-4) / (one.square() + other.square() + 1e-4)
        floor = (0.06 if v.bug("data_range", at=r"\+ floor") else 0.03) ** 2
        contrast = (2 * together + floor) / (spreads + floor)
        if v.bug("negative_clipped"):
            contrast = contrast.relu()
        return (light * contrast).mean((1, 2, 3))

    image = torch.rand(4, 1, 8, 8)
    return of_function(
        v, similarity, v.cast(image), v.cast(image * 0.4 + torch.rand(4, 1, 8, 8) / 2)
    )


def proportional_hazards(v):
    times, died = torch.randperm(14), torch.rand(14) < 0.7

    def loss(features, weight):
        risks = (features @ weight).float()
        if v.alt("sorted"):
            order = times.argsort(descending=not v.bug("sorted_ascending"))
            pooled = risks[order].logcumsumexp(0)[order.argsort()]
        else:
            pooled = risks.expand(14, 14).masked_fill(times < times[:, None], -1e4).logsumexp(1)
        return (pooled - risks) * died / (14 if v.bug("counts_censored") else died.sum())

    return of_function(v, loss, v.randn(14, 6), v.randn(6, scale=0.5))


def divergence_estimate(v):
    def penalty(policy, reference):
        gap = reference.float() - policy.float()
        if v.bug("ratio_inverted"):
            gap = -gap
        if v.loses("exponential_in_half"):
            excess = gap.to(policy.dtype).exp() - 1 - gap
        elif v.alt("half_gap"):
            excess = (gap / 2).expm1() * ((gap / 2).exp() + 1) - gap
        else:
            excess = gap.expm1() - gap
        return excess.mean(-1).to(policy.dtype)

    return of_function(v, penalty, *v.coarse_randn(2, 6, 12, scale=0.04, mean=-0.5))


def redundancy(v):
    def correlations(first, second):
        if v.loses("centered_after_product"):
            products = (first.T @ second).float() / 32
            return products - torch.outer(first.float().mean(0), second.float().mean(0))
        first, second = (x.float() - x.float().mean(0) for x in (first, second))
        if v.alt("outer_products"):
            return (first[:, :, None] * second[:, None]).mean(0)
        return first.T @ second / (31 if v.bug("sample_covariance") else 32)

    def loss(first, second):
        return (correlations(first, second) * (1 - torch.eye(6))).to(first.dtype)

    return of_function(v, loss, *v.coarse_randn(2, 32, 6, scale=0.5, mean=4))


_PLAIN = focal, alignment, structural_similarity, divergence_estimate, redundancy
PROGRAMS = [
    *map(program, [dice, evidence_bound, angular_margin, proportional_hazards]),
    *(program(each, precisions=PLAIN) for each in _PLAIN),
]
