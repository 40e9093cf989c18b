"""Real architectures from `transformers`, small and with random weights."""

import transformers

VOCABULARY = 64
_SIZES = {
    "vocab_size": VOCABULARY,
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


def tiny(v, model_type, head="AutoModelForCausalLM", **settings):
    """Build a model in the variant's precision. Fused attention is one of its rewrites."""
    if "attn_implementation" not in settings:
        settings["attn_implementation"] = "sdpa" if v.alt("sdpa") else "eager"
    settings.setdefault("experts_implementation", "eager")
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    return v.convert(getattr(transformers, head).from_config(config)).eval()
