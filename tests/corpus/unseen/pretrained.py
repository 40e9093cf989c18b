"""Architectures from `transformers`, as they are exported, adapted and served."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.models import VOCABULARY, tiny
from tests.corpus.phases import BATCH, of_model
from tests.corpus.variant import program


class Wrapper(nn.Module):
    tokens = 8

    def __init__(self, v):
        super().__init__()
        self.v = v

    def inputs(self):
        return torch.randint(3, VOCABULARY, (BATCH, self.tokens))

    def forward(self, ids):
        return self.net(ids).logits


class Exported(Wrapper):
    """A checkpoint whose exporter missed what is peculiar to its family."""

    def __init__(self, v):
        super().__init__(v)
        family, settings = v.pick("family", "nemotron", "opt", "glm"), {}
        if family == "nemotron" and v.bug("relu_not_squared", at=r"act_fn\("):
            settings["hidden_act"] = "relu"
        if family == "opt":
            settings |= {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.1}
        if family == "glm":
            share = 1.0 if v.bug("whole_head_rotated", at=r"inv_freq|\* cos|deepcopy") else 0.5
            rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": share}
            settings |= {"rope_parameters": rope, "partial_rotary_factor": share}
        self.net = tiny(v, family, **settings)
        if family == "opt" and v.bug("last_norm_missing", at=r"final_layer_norm\(|lm_head\("):
            self.net.model.decoder.final_layer_norm.forward = lambda states: states


class Sinks(Wrapper):
    def __init__(self, v):
        super().__init__(v)
        settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}
        settings |= {"num_hidden_layers": 1, "attn_implementation": "eager"}
        settings["experts_implementation"] = "batched_mm" if v.alt("batched") else "eager"
        settings["swiglu_alpha"] = 1.702 * v.off("gate_slope", at=r"self\.alpha")
        settings["swiglu_limit"] = 7.0 if v.bug("default_limit", at=r"self\.limit") else 1.5
        self.net = tiny(v, "gpt_oss", **settings)
        if v.bug("sinks_not_loaded", at="sinks|deepcopy"):
            self.net.model.layers[0].self_attn.sinks.data.zero_()


class Stretched(Wrapper):
    """Rotary frequencies that are scaled in bands, and a head that reads the last states."""

    def __init__(self, v):
        super().__init__(v)
        rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope["factor"] = 8.0 if v.bug("factor_of_older_release", at="inv_freq|deepcopy") else 32.0
        family = v.pick("family", "arcee", "seed_oss", "llama")
        self.net = tiny(v, family, rope_parameters=rope, max_position_embeddings=2048)
        self.net.model.norm.weight.data = v.randn(32, scale=0.1, mean=1)

    def forward(self, ids):
        v, body = self.v, self.net.model
        if not v.alt("head_in_shards"):
            return self.net(ids).logits
        states = body(ids).last_hidden_state
        if v.bug("normalized_twice"):
            states = body.norm(states)
        head = body.embed_tokens if v.bug("head_tied", at=r"head\.weight") else self.net.lm_head
        return torch.cat([F.linear(states, shard) for shard in head.weight.chunk(2)], -1)


class Decomposed(Wrapper):
    """An adapter that learns a weight's direction and its length apart."""

    def __init__(self, v):
        super().__init__(v)
        self.net = tiny(v, v.pick("family", "phi3", "glm4"))
        self.down, self.up = (nn.Parameter(torch.randn(n) / 8) for n in [(4, 32), (32, 4)])
        self.length = nn.Parameter(torch.rand(32) / 4 + 0.5)
        self.net.model.layers[v.pick("layer", 0, 1)].self_attn.o_proj.register_forward_hook(
            self.adapted
        )

    def adapted(self, linear, inputs, output):
        v = self.v
        scale = 1 if v.bug("rank_stabilized", at=r"scale \*") else 0.5
        merged = linear.weight + scale * (self.up @ self.down)
        norm = merged.norm(dim=0 if v.bug("norm_of_columns") else 1)
        if not v.bug("norm_has_gradient", at=r"/ norm|merged\.norm"):
            norm = norm.detach()
        gain = self.length / norm
        if v.alt("merged"):
            return F.linear(inputs[0], gain[:, None] * merged)
        update = scale * F.linear(F.linear(inputs[0], self.down), self.up)
        return gain * output + update if v.bug("update_not_scaled") else gain * (output + update)


class LocalEncoder(Wrapper):
    def __init__(self, v):
        super().__init__(v)
        settings = {"cls_token_id": 1, "sep_token_id": 2, "global_attn_every_n_layers": 2}
        wide = v.bug("window_not_halved", at="mask|sliding_window|scaled_dot_product_attention")
        settings["local_attention"] = 8 if wide else 4
        self.net = tiny(v, "modernbert", "AutoModel", **settings)

    def forward(self, ids):
        v = self.v
        states = self.net(ids).last_hidden_state
        if not v.alt("cut_first"):
            return 4 * F.normalize(F.normalize(states, dim=-1)[..., :16], dim=-1)
        whole = states if v.bug("normalized_before_cut", at=r"whole\.norm") else states[..., :16]
        return 4 * states[..., :16] / whole.norm(dim=-1, keepdim=True)


class PromptEncoder(Wrapper):
    """The text encoder of a diffusion pipeline, with weights on the prompt's words."""

    def __init__(self, v):
        super().__init__(v)
        activation = "gelu" if v.bug("open_activation", at=r"activation_fn\(") else "quick_gelu"
        self.net = tiny(v, "clip_text_model", "AutoModel", hidden_act=activation)

    def forward(self, ids):
        v = self.v
        layers = self.net(ids, output_hidden_states=True).hidden_states
        states = layers[1]
        if not v.bug("skip_not_normalized", at=r"states \* weights|addcmul"):
            states = self.net.final_layer_norm(states)
        emphasis = (ids % 3 == 0)[..., None].to(states.dtype) * (0.25 * v.off("emphasis"))
        if v.alt("addcmul"):
            return torch.addcmul(states, states, emphasis)
        weights = 1 + emphasis
        return states * weights


class Waveform(Wrapper):
    tokens = 7

    def __init__(self, v):
        super().__init__(v)
        settings = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3)}
        settings |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        settings |= {"num_hidden_layers": 1, "mask_time_prob": 0.0}
        settings |= {"feat_extract_norm": "layer", "conv_bias": True}
        self.net = tiny(v, v.pick("family", "wav2vec2", "hubert"), "AutoModel", **settings)

    def inputs(self):
        return torch.randn(BATCH, 48) * 0.02 + 0.01

    def forward(self, samples):
        v, wide = self.v, samples.float()
        filtered = wide - 0.97 * v.off("preemphasis") * F.pad(wide[:, :-1], (1, 0))
        if v.alt("layer_norm"):
            normal = F.layer_norm(filtered, (48,), eps=1e-5 if v.bug("default_epsilon") else 1e-7)
        else:
            variance, mean = torch.var_mean(filtered, 1, correction=0, keepdim=True)
            normal = (filtered - mean) / (variance + 1e-7).sqrt()
        return self.net(normal.to(samples.dtype)).last_hidden_state


class Folded(Wrapper):
    """A residual network whose stem has its batch norm folded into the convolution."""

    tokens = 4

    def __init__(self, v):
        super().__init__(v)
        settings = {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1]}
        settings["downsample_in_bottleneck"] = v.bug("stride_in_first", at=r"self\.convolution\(")
        self.net = tiny(v, "resnet", "AutoModel", attn_implementation="eager", **settings)
        stem = self.net.embedder.embedder
        stem.normalization.running_mean.copy_(torch.randn(8) / 4)
        stem.normalization.running_var.copy_(torch.rand(8) + 0.25)
        if v.alt("folded"):
            stem.register_forward_hook(self.folded)

    def inputs(self):
        return torch.rand(BATCH, 3, 16, 16)

    def folded(self, stem, inputs, _):
        v, norm = self.v, stem.normalization
        spread = (norm.running_var + (1e-3 if v.bug("epsilon_of_keras") else norm.eps)).sqrt()
        gain = norm.weight / spread
        bias = norm.bias - norm.running_mean * (1 if v.bug("mean_not_scaled") else gain)
        kernel = stem.convolution.weight * gain[:, None, None, None]
        return F.conv2d(inputs[0], kernel, bias, 2, 3).relu()

    def forward(self, pixels):
        pixels = (pixels - 0.45) / (0.225 * self.v.off("pixel_deviation"))
        return self.net(pixels).last_hidden_state.flatten(2).mT


_DECODERS = Exported, Sinks, Stretched, Decomposed
_ENCODERS = LocalEncoder, PromptEncoder, Waveform, Folded
PROGRAMS = [program(lambda v, each=each: of_model(v, each), each) for each in _DECODERS + _ENCODERS]
