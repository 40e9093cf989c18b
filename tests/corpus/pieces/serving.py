"""Models from `transformers` behind a cache, padded and packed."""

import torch
import transformers
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.corpus.models import VOCABULARY, tiny
from tests.corpus.variant import in_pieces

LENGTHS = 24, 19, 22


def prompts():
    return [torch.randint(3, VOCABULARY, (length,)) for length in LENGTHS]


def batch():
    return torch.randint(3, VOCABULARY, (3, 24))


def one_at_a_time(net, texts):
    return [net(text[None]).logits[0] for text in texts]


def decoding(v):
    net, ids = tiny(v, v.pick("family", "llama", "qwen3", "gemma", "olmo2")), batch()

    def generate():
        output = net(ids[:, :20], use_cache=True)
        cache, logits = output.past_key_values, [output.logits]
        if v.bug("last_token_fed_twice"):
            net(ids[:, 19:20], position_ids=torch.tensor([[19]]), past_key_values=cache)
        for t in range(20, 24):
            position = torch.tensor([[20 if v.bug("position_stuck") else t]])
            step = net(ids[:, t : t + 1], position_ids=position, past_key_values=cache)
            logits.append(step.logits)
        return torch.cat(logits, 1)

    return torch.no_grad()(generate if v.is_cut else lambda: net(ids).logits)


def speculation(v):
    net, ids, drafts = tiny(v, v.pick("family", "llama", "qwen2")), batch(), batch()

    def verify():
        cache = transformers.DynamicCache()
        logits = [net(ids[:, :18], past_key_values=cache).logits]
        for t in 18, 20, 22:
            proposed = torch.cat([ids[:, t : t + 2], drafts[:, t : t + 1]], 1)
            output = net(proposed, position_ids=torch.arange(t, t + 3)[None], past_key_values=cache)
            logits.append(output.logits[:, :2])
            if not v.bug("rejected_token_stays"):
                cache.crop(-1)
        return torch.cat(logits, 1)

    def reorder():
        order = torch.tensor([0, 2, 1])
        output = net(ids[order, :21], use_cache=True)
        if not v.bug("beams_not_reordered"):
            output.past_key_values.reorder_cache(order)
        rest = net(ids[:, 21:], past_key_values=output.past_key_values)
        return torch.cat([output.logits[order], rest.logits], 1)

    way = verify if v.pick("way", "drafts", "beams") == "drafts" else reorder
    return torch.no_grad()(way if v.is_cut else lambda: net(ids).logits)


def chunked_prefill(v):
    net, ids = tiny(v, v.pick("family", "mistral", "starcoder2"), sliding_window=16), batch()

    def evict(cache):
        for layer in cache.layers:
            kept = 14 if v.bug("evicts_one_too_many") else 15
            layer.keys, layer.values = layer.keys[:, :, -kept:], layer.values[:, :, -kept:]

    def prefill():
        cache, logits = transformers.DynamicCache(), []
        for start in range(0, 24, 8):
            positions = torch.arange(8) + (0 if v.bug("positions_restart") else start)
            chunk = ids[:, start : start + 8]
            logits.append(net(chunk, position_ids=positions[None], past_key_values=cache).logits)
            evict(cache)
        return torch.cat(logits, 1)

    return torch.no_grad()(prefill if v.is_cut else lambda: net(ids).logits)


def rollout(v):
    """The log-probabilities of the last four tokens, by a trainer and by a generation loop."""
    net, texts = tiny(v, v.pick("family", "llama", "qwen2", "mixtral")), prompts()

    def chosen(logits, ids):
        temperature = 1.0 if v.bug("sampler_has_no_temperature") else 0.9
        return (logits.float() / temperature).log_softmax(-1).gather(-1, ids[..., None])[..., 0]

    def score():
        pairs = zip(one_at_a_time(net, texts), texts, strict=True)
        return torch.stack([chosen(logits[-5:-1], text[-4:]) for logits, text in pairs])

    def generate():
        ids = pad_sequence(texts, batch_first=True, padding_side="left")
        mask = ids > 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = net(ids[:, :20], mask[:, :20], positions[:, :20], use_cache=True)
        logits = [output.logits[:, -1]]
        for t in range(20, 23):
            seen = None if v.bug("mask_only_in_prefill") else mask[:, : t + 1]
            position = torch.full((3, 1), t) if v.bug("counts_padding") else positions[:, t, None]
            output = net(ids[:, t, None], seen, position, output.past_key_values)
            logits.append(output.logits[:, -1])
        return chosen(torch.stack(logits, 1), ids[:, 20:])

    return torch.no_grad()(generate if v.is_cut else score)


def left_padding(v):
    net, texts = tiny(v, "gpt2"), prompts()
    texts[2][15] = 2  # The end of a turn, whose token also pads.

    def padded():
        ids = pad_sequence(texts, batch_first=True, padding_value=2, padding_side="left")
        mask = torch.arange(24) >= 24 - torch.tensor(LENGTHS)[:, None]
        # ndif-team/nnsight#673
        positions = None if v.bug("no_position_ids") else (mask.cumsum(1) - 1).clamp(min=0)
        if v.bug("mask_from_pad_id"):
            mask = ids != 2
        logits = net(ids, attention_mask=mask, position_ids=positions).logits
        return [row[-length:] for row, length in zip(logits, LENGTHS, strict=True)]

    return torch.no_grad()(padded if v.is_cut else lambda: one_at_a_time(net, texts))


def recurrent_padding(v):
    net, texts = tiny(v, "lfm2", layer_types=["conv", "full_attention"]), prompts()
    net.model.embed_tokens.weight.data[0] = v.randn(32, scale=0.1)

    def padded():
        ids = pad_sequence(texts, batch_first=True, padding_side="left")
        mask = (ids > 0).long()
        embedded = net.model.embed_tokens(ids)
        # huggingface/transformers#32677: padding reaches a convolution unless it is zeroed.
        if not v.bug("padding_enters_convolution", at=r"conv|in_proj"):
            embedded = embedded * mask[..., None]
        allowed = (torch.ones(24, 24).tril() * mask[:, None, None]).bool() | torch.eye(24).bool()
        bias = torch.where(allowed, 0, -1e4).to(embedded.dtype)
        masks = {"full_attention": bias, "conv": None}
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = net(inputs_embeds=embedded, attention_mask=masks, position_ids=positions).logits
        return [row[-length:] for row, length in zip(logits, LENGTHS, strict=True)]

    return torch.no_grad()(padded if v.is_cut else lambda: one_at_a_time(net, texts))


def sentence_embeddings(v):
    net, texts = tiny(v, v.pick("family", "bert", "electra"), "AutoModel"), prompts()

    def alone():
        return torch.stack([net(text[None]).last_hidden_state[0].mean(0) for text in texts])

    def pool(hidden, mask):
        total = (hidden if v.bug("pools_padding") else hidden * mask[..., None]).sum(1)
        return total / mask.sum(1, keepdim=True)

    def padded():
        ids = pad_sequence(texts, batch_first=True)
        mask = ids > 0
        hidden = net(ids, None if v.bug("no_attention_mask") else mask).last_hidden_state
        return pool(hidden, mask)

    return torch.no_grad()(padded if v.is_cut else alone)


def packing(v):
    net, texts = tiny(v, v.pick("family", "llama", "qwen3", "gpt2", "phi")), prompts()

    def packed():
        ids, lengths = torch.cat(texts), torch.tensor(LENGTHS)
        document = torch.arange(3).repeat_interleave(lengths)
        starts = F.pad(lengths.cumsum(0), (1, -1))
        positions = torch.arange(len(ids)) - (0 if v.bug("positions_run_on") else starts[document])
        allowed = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
        # alex-hh/profam#495
        if not v.bug("documents_attend"):
            allowed &= document[:, None] == document
        if v.bug("sees_previous_separator"):
            allowed[starts[2] :, starts[2] - 1] = True
        mask = torch.where(allowed, 0, -1e4).to(net.dtype)[None, None]
        return net(ids[None], attention_mask=mask, position_ids=positions[None]).logits[0]

    return torch.no_grad()(packed if v.is_cut else lambda: torch.cat(one_at_a_time(net, texts)))


PROGRAMS = [
    *map(in_pieces, [decoding, speculation, chunked_prefill, left_padding, recurrent_padding]),
    *map(in_pieces, [sentence_embeddings, packing]),
    in_pieces(rollout, row_dimensions=0),
]
