"""Gradients by micro-batches of unequal size, pipeline stages, tiles and shards of a vocabulary."""

import torch
from torch.nn import functional as F

from tests.corpus.models import tiny
from tests.corpus.pieces.training import descend, labelled, next_token_loss, with_gradients
from tests.corpus.variant import in_pieces


def uneven_batches(v):
    """A loss for each sequence, with micro-batches that are trimmed to their longest one."""
    net, (ids, labels) = tiny(v, v.pick("family", "phi", "granite")), labelled((24, 24, 23, 23))

    def per_sequence(x, y):
        losses = F.cross_entropy(net(x).logits[:, :-1].mT.float(), y[:, 1:], reduction="none")
        return losses.sum(1) / (y[:, 1:] >= 0).sum(1)

    def accumulate():
        total = 0
        for x, y in zip(ids.split(3), labels.split(3), strict=True):
            longest = (
                (y >= 0).sum(1).min() if v.bug("trimmed_to_shortest") else (y >= 0).sum(1).max()
            )
            losses = per_sequence(x[:, :longest], y[:, :longest])
            loss = losses.mean() / 2 if v.bug("batches_weigh_alike") else losses.sum() / 4
            total = total + descend(loss).detach()
        return total

    def whole():
        return descend(per_sequence(ids, labels).mean())

    return with_gradients(net, accumulate if v.is_cut else whole)


def vocabulary_shards(v):
    net, (ids, labels) = tiny(v, v.pick("family", "olmo2", "qwen3")), labelled()

    def sharded():
        hidden = net.model(ids).last_hidden_state[:, :-1].flatten(0, 1)
        targets = labels[:, 1:].flatten()
        totals, chosen = [], 0
        for start in 0, 32:
            logits = F.linear(hidden, net.lm_head.weight[start : start + 32]).float()
            peak = logits.amax(-1, keepdim=True).detach()
            summed = (logits - peak).exp().sum(-1)
            if v.bug("guard_in_each_shard"):
                summed = summed + 1e-2
            totals.append(summed.log() + peak[:, 0])
            lowest = start + 1 if v.bug("first_id_of_shard_missed") else start
            is_mine = (targets >= lowest) & (targets < start + 32)
            chosen = chosen + logits.gather(1, (targets % 32)[:, None])[:, 0] * is_mine
        losses = torch.stack(totals).logsumexp(0) - chosen
        return descend(losses[targets >= 0].mean())

    def whole():
        return descend(next_token_loss(net(ids).logits, labels))

    return with_gradients(net, sharded if v.is_cut else whole)


def two_stages(v):
    """The head runs backward chunk by chunk, and the trunk once, from the head's gradients."""
    net, (ids, labels) = tiny(v, v.pick("family", "mistral", "helium")), labelled()

    def staged():
        hidden = net.model(ids).last_hidden_state[:, :-1]
        targets, total, gradients = labels[:, 1:], 0, []
        for x, y in zip(hidden.detach().split(12, 1), targets.split(12, 1), strict=True):
            x.requires_grad_()
            if v.bug("head_cleared_for_each_chunk"):
                net.lm_head.zero_grad()
            summed = F.cross_entropy(net.lm_head(x).mT.float(), y, reduction="sum")
            total = total + descend(summed / (targets >= 0).sum()).detach()
            gradients.append(x.grad)
        if v.bug("gradients_in_reverse_order"):
            gradients.reverse()
        hidden.backward(torch.cat(gradients, 1))
        return total

    def whole():
        return descend(next_token_loss(net(ids).logits, labels))

    return with_gradients(net, staged if v.is_cut else whole)


def tiled_mlp(v):
    net, (ids, labels) = tiny(v, v.pick("family", "llama", "gemma")), labelled()
    mlp = net.model.layers[0].mlp
    plain = mlp.forward

    class Tiled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, *weights):
            context.save_for_backward(x)
            return torch.cat([plain(tile) for tile in x.split(10, 1)], 1)

        @staticmethod
        def backward(context, gradient):
            (x,), weights = context.saved_tensors, list(mlp.parameters())
            of_x, of_weights = [], [0] * len(weights)
            for tile, incoming in zip(x.split(10, 1), gradient.split(10, 1), strict=True):
                with torch.enable_grad():
                    tile = tile.detach().requires_grad_()
                    first, *rest = torch.autograd.grad(plain(tile), [tile, *weights], incoming)
                of_x.append(first)
                if not (v.bug("short_tile_gives_no_weight_gradient") and tile.shape[1] < 10):
                    of_weights = [old + new for old, new in zip(of_weights, rest, strict=True)]
            if v.bug("weight_gradients_averaged"):
                of_weights = [each / 3 for each in of_weights]
            return torch.cat(of_x, 1), *of_weights

    if v.is_cut:
        mlp.forward = lambda x: Tiled.apply(x, *mlp.parameters())
    return with_gradients(net, lambda: descend(net(ids, labels=labels).loss))


PROGRAMS = [
    in_pieces(each, row_dimensions=None)
    for each in (uneven_batches, vocabulary_shards, two_stages, tiled_mlp)
]
