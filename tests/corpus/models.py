"""Real architectures from `transformers`, small and with random weights."""

import transformers

from tests.corpus.seen.language import SIZES

VOCABULARY = 64
_SIZES = SIZES | {"vocab_size": VOCABULARY}


def tiny(v, model_type, head="AutoModelForCausalLM", **settings):
    """Build a model in the variant's precision. Fused attention is one of its rewrites."""
    if "attn_implementation" not in settings:
        settings["attn_implementation"] = "sdpa" if v.alt("sdpa") else "eager"
    settings.setdefault("experts_implementation", "eager")
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    return v.convert(getattr(transformers, head).from_config(config)).eval()
