"""Shared prefixes, encoder memories, recurrent states, split keys and sorted batches."""

from itertools import pairwise

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.corpus.models import VOCABULARY, tiny
from tests.corpus.pieces.serving import LENGTHS, batch, prompts
from tests.corpus.variant import in_pieces


def shared_prefix(v):
    net, ids = tiny(v, v.pick("family", "gpt_neox", "cohere", "stablelm")), batch()
    ids[:, :17] = ids[0, :17]
    ids[2, 16] += 1 if ids[2, 16] < VOCABULARY - 1 else -1

    def reuse():
        shared = 17 if v.bug("prefix_one_too_long") else 16
        cache = transformers.DynamicCache()
        prefix = net(ids[:1, :shared], past_key_values=cache).logits
        cache.batch_repeat_interleave(3)
        positions = torch.arange(shared, 24) - (1 if v.bug("suffix_overlaps_prefix") else 0)
        suffix = net(ids[:, shared:], position_ids=positions[None], past_key_values=cache).logits
        return torch.cat([prefix.expand(3, -1, -1), suffix], 1)

    return torch.no_grad()(reuse if v.is_cut else lambda: net(ids).logits)


def translation(v):
    settings = {"decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    settings |= {"decoder_attention_heads": 4, "init_std": 0.1}
    net, sources = tiny(v, "bart", "AutoModelForSeq2SeqLM", **settings), prompts()
    targets = batch()[:, :6]

    def alone():
        pairs = zip(sources, targets, strict=True)
        return torch.cat([net(x[None], decoder_input_ids=y[None]).logits for x, y in pairs])

    def batched():
        ids = pad_sequence(sources, batch_first=True)
        mask = ids > 0
        if v.bug("mask_one_too_long"):
            mask = torch.arange(24) <= mask.sum(1, keepdim=True)
        memory = net.get_encoder()(ids, attention_mask=mask)
        seen = None if v.bug("cross_attention_unmasked") else mask
        return net(encoder_outputs=memory, attention_mask=seen, decoder_input_ids=targets).logits

    return torch.no_grad()(batched if v.is_cut else alone)


def rewards(v):
    net, texts = tiny(v, v.pick("family", "qwen2", "olmo"), "AutoModel"), prompts()

    def alone():
        return torch.cat([net(text[None]).last_hidden_state[:, -1] for text in texts])

    def sorted_by_length():
        lengths = torch.tensor(LENGTHS)
        order = lengths.argsort()
        ids = pad_sequence(texts, batch_first=True)[order]
        hidden = net(ids, attention_mask=ids > 0).last_hidden_state
        last = torch.full((3,), 23) if v.bug("reads_last_column") else lengths[order] - 1
        pooled = hidden[torch.arange(3), last]
        return pooled[order if v.bug("sorted_twice") else order.argsort()]

    return torch.no_grad()(sorted_by_length if v.is_cut else alone)


class Mixer(nn.Module):
    """A short convolution and a gated recurrence, which carry their state between calls."""

    def __init__(self, v):
        super().__init__()
        self.v, self.conv = v, nn.Conv1d(32, 32, 3, groups=32)
        self.gate, self.out = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x, state):
        v, (earlier, hidden) = self.v, state
        window = torch.cat([earlier, x], 1)
        mixed, keep, outputs = self.conv(window.mT).mT, self.gate(x).sigmoid(), []
        for t in range(x.shape[1]):
            hidden = keep[:, t] * hidden + (1 - keep[:, t]) * mixed[:, t]
            outputs.append(hidden)
        kept = window[:, -3:-1] if v.bug("window_one_behind") else window[:, -2:]
        if v.bug("state_decays_between_calls"):
            hidden = hidden * keep[:, -1]
        return x + self.out(torch.stack(outputs, 1)), (kept, hidden)


def streaming(v):
    layers, x = v.convert(nn.ModuleList([Mixer(v), Mixer(v)])), v.randn(2, 16, 32)

    def run():
        states, outputs = [(x.new_zeros(2, 2, 32), x.new_zeros(2, 32))] * 2, []
        for chunk in x.split(6 if v.is_cut else 16, 1):
            for n, layer in enumerate(layers):
                chunk, states[n] = layer(chunk, states[n])
            outputs.append(chunk)
        outputs = torch.cat(outputs, 1)
        return (
            F.layer_norm(outputs.float(), (32,)) if v.alt("wide") else F.layer_norm(outputs, (32,))
        )

    return torch.no_grad()(run)


class Ragged(nn.Module):
    """Attention over packed sequences, given their offsets, with the keys taken in blocks."""

    def __init__(self, v):
        super().__init__()
        self.v, self.qkv, self.out = v, nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, offsets):
        q, k, values = self.qkv(x).unflatten(-1, (12, 8)).transpose(0, 1).chunk(3)
        outputs = []
        for start, end in pairwise(offsets):
            stop = min(end, start + 22) if self.v.bug("keys_cut_at_maximum") else end
            attend = self.in_blocks if self.v.is_cut else F.scaled_dot_product_attention
            outputs.append(attend(q[:, start:end], k[:, start:stop], values[:, start:stop]))
        return x + self.out(torch.cat(outputs, 1).transpose(0, 1).flatten(1))

    def in_blocks(self, q, k, values):
        v, partial, totals = self.v, [], []
        for keys, block in zip(k.split(12, 1), values.split(12, 1), strict=True):
            scores = (q @ keys.mT).float() / 8**0.5
            partial.append(scores.softmax(-1) @ block.float())
            totals.append(scores.logsumexp(-1, keepdim=True))
        totals = torch.stack(totals)
        if v.bug("merged_in_base_two"):
            totals = totals * 0.6931
        return (torch.stack(partial) * totals.softmax(0)).sum(0).to(q.dtype)


def ragged(v):
    layers, x = v.convert(nn.ModuleList([Ragged(v), Ragged(v)])), v.randn(65, 32)

    def encode(x, offsets):
        for layer in layers:
            x = layer(x, offsets)
        return x

    def apart():
        return torch.cat([encode(each, [0, len(each)]) for each in x.split(LENGTHS)])

    return torch.no_grad()((lambda: encode(x, [0, 24, 43, 65])) if v.is_cut else apart)


def padded_experts(v):
    net, ids = tiny(v, "mixtral", num_local_experts=4), batch()

    def in_slots(experts, rows, chosen, weights):
        total = torch.zeros_like(rows)
        for expert in range(4):
            tokens, slot = torch.where(chosen == expert)
            gates = weights[tokens, slot]
            spare = -len(tokens) % 8
            tokens = F.pad(tokens, (0, spare), value=len(rows) - 1)
            gates = F.pad(gates, (0, spare), value=0.05 if v.bug("spare_slots_count") else 0)
            gate, up = F.linear(rows[tokens], experts.gate_up_proj[expert]).chunk(2, -1)
            down = experts.down_proj[2 if v.bug("neighbours_weights") and expert == 3 else expert]
            output = F.linear(F.silu(gate) * up, down) * gates[:, None]
            total.index_add_(0, tokens, output.to(total.dtype))
        return total

    if v.is_cut:
        experts = net.model.layers[1].mlp.experts
        experts.forward = lambda *inputs: in_slots(experts, *inputs)
    return torch.no_grad()(lambda: net(ids).logits)


PROGRAMS = [
    *map(in_pieces, [shared_prefix, translation, rewards, padded_experts]),
    in_pieces(streaming, Mixer),
    in_pieces(ragged, Ragged),
]
