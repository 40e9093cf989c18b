"""Losses and gradients under accumulation, chunked losses, recomputation and custom backwards."""

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.corpus.models import VOCABULARY, tiny
from tests.corpus.pieces.decoder import Decoder
from tests.corpus.variant import in_pieces


def labelled(lengths=(24, 24, 23, 22)):
    ids = torch.randint(3, VOCABULARY, (4, 24))
    return ids, ids.masked_fill(torch.arange(24) >= torch.tensor(lengths)[:, None], -100)


def with_gradients(net, backward):
    def run():
        net.zero_grad()
        loss = backward().detach()
        return loss, {
            name: torch.zeros_like(p) if p.grad is None else p.grad
            for name, p in net.named_parameters()
        }

    return run


def descend(loss):
    loss.backward()
    return loss


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def accumulation(v):
    net, (ids, labels) = tiny(v, v.pick("family", "llama", "qwen3", "gemma")), labelled()

    def accumulate():
        count = ((labels if v.bug("counted_before_shift") else labels[:, 1:]) != -100).sum()
        total = 0
        for x, y in zip(ids.chunk(2), labels.chunk(2), strict=True):
            if v.bug("cleared_between_batches"):
                net.zero_grad()
            # huggingface/transformers#34191
            if v.bug("mean_of_means"):
                loss = net(x, labels=y).loss / 2
            else:
                loss = net(x, labels=y, num_items_in_batch=count).loss
            if v.bug("divided_twice"):
                loss = loss / 2
            loss.backward()
            total = total + loss.detach()
        return total

    def whole():
        return descend(net(ids, labels=labels).loss)

    return with_gradients(net, accumulate if v.is_cut else whole)


def packed_loss(v):
    net, (ids, _) = tiny(v, v.pick("family", "llama", "qwen2")), labelled()

    def packed():
        positions = torch.arange(24).repeat(4)[None]
        labels = ids.view(1, -1)
        if not v.bug("predicts_across_documents"):
            labels = labels.masked_fill(positions == 0, -100)
        # `transformers` finds the documents from the positions only when it has no cache.
        caches = v.bug("cache_hides_documents")
        output = net(ids.view(1, -1), position_ids=positions, labels=labels, use_cache=caches)
        return descend(output.loss)

    return with_gradients(net, packed if v.is_cut else lambda: descend(net(ids, labels=ids).loss))


def chunked_loss(v):
    settings = {"final_logit_softcapping": 10.0, "attn_implementation": "eager"}
    net, (ids, labels) = tiny(v, "gemma2", **settings), labelled()

    def chunked():
        hidden, targets = net.model(ids).last_hidden_state[:, :-1], labels[:, 1:]
        total, end = 0, 16 if v.bug("partial_chunk_skipped") else 23
        for x, y in zip(hidden[:, :end].split(8, 1), targets[:, :end].split(8, 1), strict=True):
            logits = net.lm_head(x).flatten(0, 1)
            if not v.bug("no_soft_cap"):
                logits = (logits / 10).tanh() * 10
            summed = F.cross_entropy(logits.float(), y.flatten(), reduction="sum")
            count = 3 * (y >= 0).sum() if v.bug("mean_of_chunks") else (targets >= 0).sum()
            total = total + summed / count
        return descend(total)

    def whole():
        return descend(net(ids, labels=labels).loss)

    return with_gradients(net, chunked if v.is_cut else whole)


def recomputation(v):
    net, (ids, labels) = Decoder(v), labelled()
    positions, mask = torch.arange(24), torch.ones(24, 24, dtype=torch.bool).tril()

    def block(layer, x):
        return F.dropout(layer(x, positions, mask), 0.02)

    def backward():
        x = net.embedding(ids)
        for layer in net.layers:
            if not v.is_cut:
                x = block(layer, x)
            elif v.bug("closure_binds_last_layer", at=r"self\.attention_norm\(|F\.dropout\("):
                x = checkpoint(lambda x: block(layer, x), x, use_reentrant=True)  # noqa: B023
            else:
                # openai/guided-diffusion#167, allenai/OLMo-core#828
                keeps = not v.bug("generator_not_restored", at=r"F\.dropout\(")
                x = checkpoint(block, layer, x, use_reentrant=False, preserve_rng_state=keeps)
        return descend(next_token_loss(net.head(x), labels))

    return with_gradients(net, backward)


def fused_loss(v):
    net, (ids, labels) = tiny(v, v.pick("family", "llama", "olmo2")), labelled((24, 24, 24, 23))

    class LinearCrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weight, targets):
            context.save_for_backward(hidden, weight, targets)
            pairs = zip(hidden.split(32), targets.split(32), strict=True)
            losses = [F.cross_entropy((x @ weight.T).float(), y, reduction="sum") for x, y in pairs]
            return sum(losses) / (targets >= 0).sum()

        @staticmethod
        def backward(context, gradient):
            hidden, weight, targets = context.saved_tensors
            scale = (1 if v.bug("ignores_incoming_gradient") else gradient) / (targets >= 0).sum()
            of_hidden, of_weight = [], 0
            for x, y in zip(hidden.split(32), targets.split(32), strict=True):
                error = (x @ weight.T).float().softmax(-1) - F.one_hot(y.clamp(min=0), VOCABULARY)
                if not v.bug("ignored_rows_get_gradient"):
                    error = error * (y >= 0)[:, None]
                error = (error * scale).to(x.dtype)
                of_hidden.append(error @ weight)
                of_weight = of_weight + error.T @ x
            return torch.cat(of_hidden), of_weight, None

    def fused():
        hidden = net.model(ids).last_hidden_state[:, :-1].flatten(0, 1)
        loss = LinearCrossEntropy.apply(hidden, net.lm_head.weight, labels[:, 1:].flatten())
        return descend(0.98 * loss)

    def whole():
        return descend(0.98 * net(ids, labels=labels).loss)

    return with_gradients(net, fused if v.is_cut else whole)


def fused_norm(v):
    net, (ids, labels) = tiny(v, v.pick("family", "llama", "mistral")), labelled()

    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            inverse = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            context.save_for_backward(x * inverse, inverse, weight)
            return (x * inverse).to(x.dtype) * weight

        @staticmethod
        def backward(context, gradient):
            normal, inverse, weight = context.saved_tensors
            scaled = gradient.float() * weight
            if not v.bug("variance_held_constant"):
                scaled = scaled - normal * (scaled * normal).mean(-1, keepdim=True)
            blocks = (gradient * normal).flatten(0, 1).split(40)
            if v.bug("partial_block_skipped"):
                blocks = blocks[:-1]
            of_weight = sum(block.sum(0) for block in blocks)
            return (scaled * inverse).to(gradient.dtype), of_weight.to(weight.dtype)

    if v.is_cut:
        norm = net.model.layers[1].post_attention_layernorm
        norm.forward = lambda x: RMSNorm.apply(x, norm.weight)
    return with_gradients(net, lambda: descend(net(ids, labels=labels).loss))


PROGRAMS = [
    in_pieces(each, row_dimensions=None)
    for each in (accumulation, packed_loss, chunked_loss, recomputation, fused_loss, fused_norm)
]
