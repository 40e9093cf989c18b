"""Further architectures from `transformers`."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.corpus.phases import BATCH, of_model
from tests.corpus.seen.language import SIZES, LanguageModel, build
from tests.corpus.variant import Unsuitable, program

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
}


def _attention(v):
    return {"attn_implementation": "sdpa" if v.alt("sdpa") else "eager"}


class Bert(LanguageModel):
    def __init__(self, v):
        super().__init__()
        self.v = v
        config = transformers.BertConfig(vocab_size=32, **ENCODER, **_attention(v))
        config.chunk_size_feed_forward = 4 if v.alt("chunked_feed_forward") else 0
        if v.bug("epsilon", at=r"LayerNorm\("):
            config.layer_norm_eps = 1e-5
        if v.bug("tanh_gelu", at=r"act_fn\("):
            config.hidden_act = "gelu_new"
        self.net = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids):
        v = self.v
        positions = torch.arange(self.tokens)[None]
        if v.bug("position_offset", at=r"position_embeddings\("):
            positions = positions + 2
        if v.alt("own_embedding"):
            words = F.one_hot(ids, 32).to(self.net.dtype) @ self.net.get_input_embeddings().weight
            return self.net(inputs_embeds=words, position_ids=positions).last_hidden_state
        return self.net(ids, position_ids=positions).last_hidden_state


class GPT2(LanguageModel):
    def __init__(self, v):
        super().__init__()
        config = transformers.GPT2Config(**SIZES, **_attention(v))
        config.activation_function = "gelu_pytorch_tanh" if v.alt("fused_gelu") else "gelu_new"
        if v.bug("quick_gelu", at=r"self\.act\("):
            config.activation_function = "quick_gelu"
        if v.bug("layer_scaling", at="scal(e|ing)"):
            config.scale_attn_by_inverse_layer_idx = True
        self.net = transformers.GPT2LMHeadModel(config)
        if v.bug("not_transposed", at=r"c_proj\("):
            weight = self.net.transformer.h[1].attn.c_proj.weight
            weight.data = weight.data.T.contiguous()


class Decoders(LanguageModel):
    """Options that one family has, and that ports of it have missed."""

    def __init__(self, v):
        super().__init__()
        family, settings = v.pick("family", "Gemma2", "Olmoe", "Granite", "Phi"), {}
        if family == "Gemma2":
            if v.alt("sdpa"):
                raise Unsuitable("fused attention has no soft cap")
            if v.bug("no_softcap", at="softcapping|tanh"):
                settings["final_logit_softcapping"] = None
        if family == "Olmoe":
            settings |= {"num_experts": 4, "num_experts_per_tok": 2}
            settings["experts_implementation"] = "batched_mm" if v.alt("batched") else "eager"
            settings["norm_topk_prob"] = v.bug("normalized_routing", at="router_top_value")
        if family == "Granite":
            settings["residual_multiplier"] = 0.5 * v.off("residual", at="residual_multiplier")
        self.net = build(v, family, **settings)
        if v.bug("rounded_frequencies", at="inv_freq"):
            rotary = self.net.model.rotary_emb
            rotary.inv_freq = rotary.inv_freq.round(decimals=3) + 1e-3


class ViT(nn.Module):
    tokens = 5

    def __init__(self, v):
        super().__init__()
        self.v = v
        config = transformers.ViTConfig(image_size=8, patch_size=4, **ENCODER, **_attention(v))
        self.net = transformers.ViTModel(config, add_pooling_layer=False)

    def inputs(self):
        return torch.randint(256, (BATCH, 3, 12, 12)).float()

    def forward(self, pixels):
        v = self.v
        if v.bug("channel_order"):
            pixels = pixels.flip(1)
        x = pixels.float() / (256 if v.bug("divided_by_256") else 255)
        x = F.interpolate(x, 8, mode="bilinear", antialias=not v.bug("no_antialias"))
        x = x * 2 - 1 if v.alt("folded_normalization") else (x - 0.5) / 0.5
        return self.net(x).last_hidden_state


class LoRA(LanguageModel):
    def __init__(self, v):
        super().__init__()
        self.v = v
        self.net = build(v, "Llama").requires_grad_(False)
        self.down = nn.Parameter(torch.randn(4, 32) / 6)
        self.up = nn.Parameter(torch.randn(32, 4) / 10)
        self.net.model.layers[1].self_attn.q_proj.register_forward_hook(self.adapt)

    def adapt(self, module, inputs, output):
        v, (x,) = self.v, inputs
        if v.alt("merged"):
            update = self.up @ self.down * (4 if v.bug("merged_twice") else 2)
            return F.linear(x, module.weight + update)
        low = F.linear(x, self.down)
        return output + F.linear(low, self.up) * (2 * v.off("alpha"))


PROGRAMS = [
    program(lambda v, model=model: of_model(v, model), model)
    for model in (Bert, GPT2, Decoders, ViT, LoRA)
]
