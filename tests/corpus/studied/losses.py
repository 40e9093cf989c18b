"""Losses and estimators, with the faults that their rewrites have had."""

import torch
from torch.nn import functional as F

from tests.corpus.phases import of_function
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def contrastive(v):
    def loss(images, texts):
        if v.alt("cosine"):
            scores = F.cosine_similarity(images[:, None], texts, dim=-1).float()
        else:
            images = F.normalize(images, p=1 if v.bug("manhattan_norm") else 2)
            scores = (images @ F.normalize(texts).T).float()
        scores = scores / (0.3 * v.off("temperature"))
        by_image = -scores.log_softmax(1).diagonal()
        by_text = -scores.log_softmax(1 if v.bug("one_direction") else 0).diagonal()
        return (by_image + by_text) / 2

    return of_function(v, loss, v.randn(8, 16), v.randn(8, 16))


def distillation(v):
    def loss(student, teacher):
        mine = (student.float() / 2).log_softmax(-1)
        theirs = (teacher.float() / (1 if v.bug("teacher_not_softened") else 2)).log_softmax(-1)
        if v.alt("kl_div"):
            sides = (theirs, mine) if v.bug("reversed", at=r"F\.kl_div") else (mine, theirs)
            return 4 * F.kl_div(*sides, reduction="none", log_target=True).sum(-1)
        return 4 * (theirs.exp() * (theirs - mine)).sum(-1)

    return of_function(v, loss, v.randn(10, 24, scale=2), v.randn(10, 24, scale=2))


def preference(v):
    def loss(policy, reference):
        if v.loses("summed_in_half", at="totals"):
            totals = policy.sum(-1) - reference.sum(-1)
        elif v.alt("difference_first"):
            totals = (policy.float() - reference.float()).sum(-1)
        else:
            totals = (policy.float() + 3).sum(-1) - (reference.float() + 3).sum(-1)
        margin = 0.5 * (totals[0] - totals[1]).float()
        if v.bug("smoothed_labels"):
            return -0.99 * F.logsigmoid(margin) - 0.01 * F.logsigmoid(-margin)
        return F.softplus(-margin) if v.alt("softplus") else -F.logsigmoid(margin)

    policy, reference = v.coarse_randn(2, 2, 6, 200, scale=0.1, mean=-3)
    return of_function(v, loss, policy, reference)


def advantages(v):
    rewards, values, ends = v.randn(4, 10), v.randn(4, 11), torch.rand(4, 10) < 0.15

    def run():
        alive = (~ends).to(rewards.dtype)
        following = values[:, 1:]
        if not v.bug("bootstraps_past_end", at="errors = "):
            following = following * alive
        if v.alt("add_with_alpha"):
            errors = torch.add(rewards - values[:, :-1], following, alpha=0.99)
        else:
            errors = rewards + 0.99 * following - values[:, :-1]
        result, running = torch.empty_like(errors), 0
        for t in reversed(range(10)):
            carried = alive[:, t] * running
            running = errors[:, t] + (0.95 if v.bug("no_discount") else 0.99 * 0.95) * carried
            result[:, t] = running
        return result

    return run


def overlap(v):
    def iou(first, second):
        first, second = (torch.cat([x[:, :2], x[:, :2] + x[:, 2:]], 1) for x in (first, second))
        low = torch.maximum(first[:, None, :2], second[:, :2])
        sides = torch.minimum(first[:, None, 2:], second[:, 2:]) - low
        if not v.bug("negative_sides", at=r"shared = "):
            sides = sides.relu() if v.alt("relu") else sides.clamp(min=0)
        shared = sides.prod(-1) if v.alt("prod") else sides[..., 0] * sides[..., 1]
        one, other = ((x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (first, second))
        return shared / (one[:, None] + other - (0 if v.bug("overlap_counted_twice") else shared))

    def boxes(count):
        return torch.cat([v.randn(count, 2), v.randn(count, 2, scale=0.2, mean=2)], 1)

    return of_function(v, iou, boxes(6), boxes(7))


def chain_likelihood(v):
    def log_partition(emissions, transitions):
        emissions, transitions = emissions.float(), transitions.float()
        if v.bug("transitions_transposed", at=r"transitions[.)]"):
            transitions = transitions.T
        scores = emissions[:, 0]
        for emitted in emissions.unbind(1)[1:]:
            if v.alt("rescaled_product"):
                peak = scores.amax(-1, keepdim=True).detach()
                reached = ((scores - peak).exp()[..., None] * transitions.exp()).sum(1).log() + peak
            elif v.bug("best_path"):
                reached = (scores[..., None] + transitions).amax(1)
            else:
                reached = (scores[..., None] + transitions).logsumexp(1)
            scores = reached + emitted
        return scores.logsumexp(-1)

    return of_function(v, log_partition, v.randn(6, 5, 4), v.randn(4, 4))


def gradient_penalty(v):
    real, fake, first, second = v.randn(6, 8), v.randn(6, 8), v.randn(8, 12), v.randn(12)

    def run():
        weight = first.detach().requires_grad_()
        between = real.lerp(fake, 0.25) if v.alt("lerp") else 0.75 * real + 0.25 * fake
        between.requires_grad_()
        with v.autocast():
            critic = ((between @ weight / 3).tanh() * second).float().sum()
        (slope,) = torch.autograd.grad(critic, between, create_graph=True)
        lengths = slope.float().norm(dim=0 if v.bug("norm_over_batch") else 1)
        excess = (lengths - 2).relu() if v.bug("one_sided") else lengths - 2
        return torch.autograd.grad(excess.square().mean(), weight)

    return run


def survival(v):
    def log_survival(logits):
        chance = logits.sigmoid()
        if v.loses("one_minus_small"):
            return (1 - chance).log().sum(-1)
        if v.alt("log_sigmoid"):
            return F.logsigmoid(-logits).sum(-1)
        return (-chance).log1p().sum(-1)

    return of_function(v, log_survival, v.randn(8, 12, scale=0.5, mean=-7.5))


def retrieval(v):
    def shares(queries, passages):
        if v.loses("scores_in_half"):
            scores = (queries @ passages.T).float()
        elif v.alt("products"):
            scores = (queries.float()[:, None] * (passages.float() - 4)).sum(-1)
        else:
            scores = queries.float() @ (passages.float() - 4).T
        return scores.softmax(-1).to(queries.dtype)

    return of_function(v, shares, *(v.coarse_randn(8, 32, scale=0.05, mean=4) for _ in range(2)))


def fake_quantization(v):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            levels = (x * 4).floor() if v.bug("truncates") else (x * 4).round()
            return levels.clamp(-7 if v.bug("narrow_range") else -8, 7) / 4

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            if v.bug("gradient_not_masked", at=r"Rounded\.apply|x @ weight"):
                return gradient
            return gradient * ((x > -2) & (x < 1.75))

    def linear(x, weight):
        if v.alt("own_function"):
            weight = Rounded.apply(weight)
        else:
            clipped = torch.where((weight > -2) & (weight < 1.75), weight, weight.detach())
            weight = clipped - clipped.detach() + ((weight * 4).round().clamp(-8, 7) / 4).detach()
        return x @ weight

    return of_function(v, linear, v.randn(6, 16), v.randn(16, 8))


PROGRAMS = [
    *map(program, [contrastive, distillation, gradient_penalty, fake_quantization]),
    *(
        program(each, precisions=PLAIN)
        for each in (preference, advantages, overlap, chain_likelihood, survival, retrieval)
    ),
]
