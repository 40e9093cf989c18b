"""Architectures from `transformers` for text, speech and images."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.models import VOCABULARY, tiny
from tests.corpus.phases import BATCH, of_model
from tests.corpus.variant import program


class Text(nn.Module):
    tokens = 8

    def inputs(self):
        return torch.randint(3, VOCABULARY, (BATCH, self.tokens))

    def forward(self, ids):
        return self.net(ids).logits


class Converted(Text):
    """A checkpoint whose conversion got one of its family's settings wrong."""

    def __init__(self, v):
        super().__init__()
        family, settings = v.pick("family", "gpt_neox", "cohere", "olmo", "gemma3_text"), {}
        if family == "gpt_neox":
            serial = v.bug("serial_residual", at=r"post_attention_layernorm\(|\+ hidden_states")
            settings["use_parallel_residual"] = not serial
            settings["attention_bias"] = True
        if family == "cohere":
            settings["logit_scale"] = 0.25 * v.off("logit_scale", at="logit_scale")
        if family == "olmo":
            settings["clip_qkv"] = None if v.bug("not_clipped", at=r"clamp_?\(|_states") else 1.0
        if family == "gemma3_text":
            is_off = v.bug("query_scalar", at=r"\* scaling|scaled_dot_product_attention")
            settings["query_pre_attn_scalar"] = 9 if is_off else 8
        self.net = tiny(v, family, **settings)


class LongContext(Text):
    def __init__(self, v):
        super().__init__()
        self.v = v
        rope = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 512}
        rope["factor"] = 4.0
        rope["attention_factor"] = 1.14 * v.off("yarn_temperature", at="attention_scaling")
        if v.bug("linear_interpolation", at="inv_freq|deepcopy"):
            rope["beta_fast"], rope["beta_slow"] = 512, 256
        family = v.pick("family", "smollm3", "olmo2", "starcoder2")
        self.net = tiny(v, family, rope_parameters=rope, max_position_embeddings=2048)

    def forward(self, ids):
        positions = torch.arange(1500, 1508)[None]
        if self.v.bug("positions_clamped"):
            positions = positions.clamp(max=1506)
        if self.v.alt("own_head"):
            hidden = self.net.model(ids, position_ids=positions).last_hidden_state
            return torch.einsum("bth,vh->btv", hidden, self.net.lm_head.weight)
        return self.net(ids, position_ids=positions).logits


class SharedExperts(Text):
    def __init__(self, v):
        super().__init__()
        settings = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "num_key_value_heads": 4}
        settings["experts_implementation"] = "batched_mm" if v.alt("batched") else "eager"
        settings |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
        settings |= {"q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 1}
        settings |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8}
        scale = 2.5 * v.off("routed_scale", at="routed_scaling_factor")
        self.net = tiny(v, "deepseek_v3", routed_scaling_factor=scale, **settings)
        layer = self.net.model.layers[1]
        if v.bug("latent_norm_epsilon", at=r"variance_epsilon|kv_a_layernorm\("):
            layer.self_attn.kv_a_layernorm.variance_epsilon = 1e-3
        if v.bug("shared_activation", at=r"act_fn\("):
            layer.mlp.shared_experts.act_fn = nn.GELU()


class FusedLayers(Text):
    """Projections that are merged or sharded, as an inference engine loads them."""

    def __init__(self, v):
        super().__init__()
        self.v = v
        self.net = tiny(v, v.pick("family", "stablelm", "helium", "ernie4_5"))
        layer = self.net.model.layers[v.pick("layer", 0, 1)]
        if v.alt("merged_mlp"):
            layer.mlp.register_forward_hook(self.merged_mlp)
        if v.alt("sharded_output"):
            layer.self_attn.o_proj.register_forward_hook(self.sharded_output)

    def merged_mlp(self, mlp, inputs, _):
        v = self.v
        both = F.linear(inputs[0], torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        if v.bug("read_as_interleaved", at=r"F\.silu\(gate\)"):
            gate, up = both[..., ::2], both[..., 1::2]
        else:
            gate, up = both.chunk(2, -1)
        if v.bug("gate_limited"):
            gate = gate.clamp(max=1.2)
        return mlp.down_proj(F.silu(gate) * up)

    def sharded_output(self, linear, inputs, _):
        v = self.v
        shards = zip(inputs[0].chunk(4, -1), linear.weight.chunk(4, -1), strict=True)
        parts = torch.stack([F.linear(x, weight) for x, weight in shards])
        if v.bug("one_shard_scaled"):
            parts = torch.cat([parts[:3], parts[3:] * v.factor])
        return parts.mean(0) if v.bug("shards_averaged") else parts.sum(0)


class Translation(Text):
    def __init__(self, v):
        super().__init__()
        self.v = v
        settings = {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 1}
        settings["relative_attention_num_buckets"] = 8
        far = 9 if v.bug("bucket_distance", at="max_distance|relative_position|_bias") else 32
        settings |= {"relative_attention_max_distance": far, "attn_implementation": "eager"}
        self.net = tiny(v, "t5", "AutoModelForSeq2SeqLM", **settings)

    def forward(self, ids):
        v = self.v
        previous = F.pad(ids[:, :-1], (1, 0), value=1 if v.bug("start_token") else 0)
        if not v.alt("encoder_apart"):
            return self.net(ids, decoder_input_ids=previous).logits
        memory = self.net.encoder(ids).last_hidden_state
        if v.bug("memory_truncated", at="encoder_outputs"):
            memory = memory[:, :-1]
        return self.net(encoder_outputs=(memory,), decoder_input_ids=previous).logits


class Alibi(Text):
    def __init__(self, v):
        super().__init__()
        self.v = v
        after = v.bug("residual_after_norm", at=r"residual \+")
        settings = {"apply_residual_connection_post_layernorm": after}
        self.net = tiny(v, "bloom", attn_implementation="eager", **settings)

    def forward(self, ids):
        v, table = self.v, self.net.transformer.word_embeddings
        if not v.alt("embedded_outside"):
            return self.net(ids).logits
        rows = table.weight.index_select(0, ids.flatten()).view(*ids.shape, -1)
        if v.bug("embedding_offset"):
            rows = rows + (v.factor - 1) * torch.linspace(0, 1, 32).to(rows.dtype)
        return self.net(inputs_embeds=rows).logits


class Speech(nn.Module):
    tokens = 6

    def __init__(self, v):
        super().__init__()
        self.v = v
        settings = {"encoder_layers": 1, "decoder_layers": 0, "encoder_ffn_dim": 48}
        settings |= {"num_mel_bins": 8, "max_source_positions": 6, "decoder_attention_heads": 4}
        settings |= {"init_std": 0.1, "num_hidden_layers": 1, "decoder_start_token_id": 1}
        self.net = tiny(v, "whisper", "AutoModel", **settings).encoder

    def inputs(self):
        return torch.rand(BATCH, 8, 12) ** 6 + 1e-4

    def forward(self, power):
        v = self.v
        level = power.log() / 2.302585092994046 if v.alt("natural_log") else power.log10()
        peak = level.amax() if v.bug("peak_of_batch") else level.amax((1, 2), keepdim=True)
        level = torch.maximum(level, peak - 3)
        return self.net((level + 4) / (4 * v.off("feature_scale"))).last_hidden_state


class Backbone(nn.Module):
    tokens = 4

    def __init__(self, v):
        super().__init__()
        self.v = v
        settings = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 2}
        settings |= {"layer_scale_init_value": 0.5, "attn_implementation": "eager"}
        if v.bug("relu_for_gelu", at=r"self\.act\("):
            settings["hidden_act"] = "relu"
        self.net = tiny(v, "convnext", "AutoModel", **settings)

    def inputs(self):
        return torch.randn(BATCH, 3, 11, 11)

    def forward(self, x):
        v = self.v
        start = 2 if v.bug("crop_rounds_up", at=r"x\[\.\.\., start|self\.net\(") else 1
        x = x[..., start : start + 8, start : start + 8]
        if v.alt("one_image_at_a_time"):
            maps = torch.cat([self.net(image).last_hidden_state for image in x.split(2)])
        else:
            maps = self.net(x).last_hidden_state
        return maps.flatten(2).mT


_MODELS = Converted, LongContext, SharedExperts, FusedLayers, Translation, Alibi, Speech, Backbone
PROGRAMS = [program(lambda v, model=model: of_model(v, model), model) for model in _MODELS]
