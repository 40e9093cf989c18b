"""Small causal language models from `transformers`, with faults in settings, hooks and inputs."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.corpus.phases import BATCH, of_model
from tests.corpus.variant import program

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def build(v, family, **settings):
    settings["attn_implementation"] = "sdpa" if v.alt("sdpa") else "eager"
    if family == "Mixtral":
        # Grouped matrix products have no float64, so the batched ones stand for them there.
        grouped = "batched_mm" if v.exact else "grouped_mm"
        settings["experts_implementation"] = grouped if v.alt("grouped_experts") else "eager"
        settings["num_local_experts"] = 4
    config = getattr(transformers, f"{family}Config")(**SIZES, **settings)
    return getattr(transformers, f"{family}ForCausalLM")(config)


class LanguageModel(nn.Module):
    tokens = 8

    def inputs(self):
        return torch.randint(1, SIZES["vocab_size"], (BATCH, self.tokens))

    def forward(self, ids):
        return self.net(ids).logits


class Settings(LanguageModel):
    """A checkpoint that is loaded with a wrong configuration."""

    def __init__(self, v):
        super().__init__()
        family = v.pick("family", "Llama", "Mistral", "Qwen3", "Gemma", "Mixtral")
        settings = {"rms_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
        if v.bug("norm_epsilon", at=r"variance_epsilon|self\.eps"):
            settings["rms_norm_eps"] = 1e-5
        if v.bug("exact_gelu", at=r"act_fn\("):
            settings["hidden_act"] = "gelu"
        theta = 1e4 * v.off("rope_theta", at="inv_freq")
        settings["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
        if v.bug("sliding_window", at="mask|sliding_window|scaled_dot_product_attention"):
            settings["sliding_window"] = 6
        self.net = build(v, family, **settings)
        attention = self.net.model.layers[v.pick("layer", 0, 1)].self_attn
        attention.scaling *= v.off("attention_scale", at=r"\* scaling|scaled_dot_product_attention")
        if v.bug("one_weight", at=r"o_proj\(|deepcopy"):
            attention.o_proj.weight.data[3] *= 1.05


class Patched(LanguageModel):
    """A model with some modules replaced, as libraries of faster kernels do."""

    def __init__(self, v):
        super().__init__()
        self.v = v
        self.net = build(v, v.pick("family", "Llama", "Qwen2", "Mixtral"))
        layer = self.net.model.layers[v.pick("layer", 0, 1)]
        layer.self_attn.k_proj.register_forward_hook(self.keys)
        layer.mlp.register_forward_hook(self.mlp_output)
        if v.alt("own_norm"):
            layer.post_attention_layernorm.register_forward_hook(self.norm)
        if v.alt("own_rotary"):
            self.net.model.rotary_emb.register_forward_hook(self.rotary, with_kwargs=True)
        self.start = v.pick("start", 0, 3000)

    def forward(self, ids):
        return self.net(ids, position_ids=torch.arange(self.tokens)[None] + self.start).logits

    def keys(self, module, inputs, keys):
        if self.v.bug("scaled_keys"):
            keys = keys * self.v.factor
        if self.v.bug("gain_on_keys"):
            keys = keys * torch.linspace(0.97, 1.03, keys.shape[-1]).to(keys.dtype)
        return keys

    def mlp_output(self, module, inputs, output):
        if self.v.bug("one_element"):
            output = output.clone()
            output[-1, -1, -1] = 0
        if self.v.bug("clamped"):
            output = output.clamp(-0.5, 0.5)
        if self.v.bug("detached", at=r"residual \+|self\.mlp\("):
            output = output.detach()
        return output

    def norm(self, module, inputs, _):
        v, x, eps = self.v, inputs[0].float(), module.variance_epsilon
        if v.bug("centered_norm"):
            x = x - x.mean(-1, keepdim=True)
        square = x.square().sum(-1, keepdim=True) / (x.shape[-1] - v.bug("norm_count"))
        x = x / (square.sqrt() + eps if v.bug("epsilon_outside") else (square + eps).sqrt())
        return module.weight * x.to(inputs[0].dtype)

    def rotary(self, module, inputs, keywords, _):
        v, (x, positions) = self.v, (*inputs, *keywords.values())
        positions = positions[..., None]
        if v.loses("half_angles"):
            angles = positions.to(x.dtype) * module.inv_freq.to(x.dtype)
        elif v.loses("autocast_angles"):
            angles = positions.float() @ module.inv_freq[None]
        else:
            angles = positions.float() * module.inv_freq
        angles = angles.repeat_interleave(2, -1) if v.bug("interleaved") else angles.tile(2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Serving(LanguageModel):
    """The same tokens as a whole batch, through a cache, padded or packed."""

    def __init__(self, v):
        super().__init__()
        self.v = v
        self.net = build(v, v.pick("family", "Llama", "Qwen3", "Gemma", "Mixtral"))

    def forward(self, ids):
        way = self.v.pick("way", "cached", "padded", "packed")
        return getattr(self, way)(ids) if self.v.alt(way) else self.net(ids).logits

    def cached(self, ids):
        output = self.net(ids[:, :-2], use_cache=True)
        logits = [output.logits]
        for t in range(self.tokens - 2, self.tokens):
            position = torch.tensor([[t + self.v.bug("cache_position", at="position_ids|freq")]])
            output = self.net(ids[:, t : t + 1], None, position, output.past_key_values)
            logits.append(output.logits)
        return torch.cat(logits, 1)

    def padded(self, ids):
        ids = F.pad(ids, (3, 0))
        mask = ids > 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        if self.v.bug("padding_not_masked", at="_mask|scaled_dot_product_attention"):
            mask = torch.ones_like(mask)
        return self.net(ids, mask, positions).logits[:, 3:]

    def packed(self, ids):
        index = torch.arange(ids.numel())
        allowed = index[:, None] >= index
        if not self.v.bug("documents_attend", at="allowed|_mask|scaled_dot_product_attention"):
            allowed &= index[:, None] // self.tokens == index // self.tokens
        mask = torch.where(allowed, 0, -1e4).to(self.net.dtype)[None, None]
        logits = self.net(ids.view(1, -1), mask, index[None] % self.tokens).logits
        return logits.view(*ids.shape, -1)


PROGRAMS = [
    program(lambda v: of_model(v, Settings), Settings),
    program(lambda v: of_model(v, Patched), Patched),
    program(lambda v: of_model(v, Serving, phases=["forward"]), Serving),
]
