"""Real models from tiny configs: what only rounds passes, and a change on top of it is placed."""

import copy
import functools

import pytest

from tests.comparing.support import AGREES, both_ways, parting

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}


@functools.cache
def _built(family):
    torch.manual_seed(0)
    if family == "GPT2":
        sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    else:
        kind = getattr(transformers, f"{family}Config")
        config = kind(**SIZES, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.train(), torch.randint(50, (4, 10))


def run(family="Llama", way="plain", change=None, only=None):
    """Returns a function that gives the logits and the gradients."""
    model, tokens = copy.deepcopy(_built(family))
    if change:
        with torch.no_grad():
            change(model.model)
    if way == "fused":
        model.set_attn_implementation("sdpa")
    elif way in ("bfloat16", "float64"):
        model.to(getattr(torch, way))
    elif way == "checkpointed":
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)()

    def step():
        model.zero_grad()
        batches, logits = tokens.chunk(2 if way == "accumulated" else 1), []
        for batch in batches:
            with torch.autocast("cpu", enabled=way == "autocast"):
                output = model(batch, labels=batch, use_cache=False)
            (output.loss / len(batches)).backward()
            logits.append(output.logits.detach())
        gradients = {name: each.grad for name, each in model.named_parameters()}
        results = {"logits": torch.cat(logits), "loss": output.loss.item()}
        return results[only] if only else (results["logits"], gradients)

    return step


WAYS = ["fused", "bfloat16", "autocast", "checkpointed", "accumulated"]


@pytest.mark.parametrize("way", [*WAYS, "float64"])
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Qwen2"])
def test_another_way_to_compute_the_same_passes(family, way):
    for found in both_ways(run(family), run(family, way)):
        assert found.verdict in ({"same"} if way == "checkpointed" else AGREES)


def epsilon(model):
    model.layers[1].post_attention_layernorm.variance_epsilon = 1e-5


def activation(model):
    model.layers[1].mlp.act_fn = torch.nn.GELU()


def rotary_base(model):
    model.rotary_emb.inv_freq.pow_(1.2)


def scale(model):
    model.layers[1].self_attn.scaling *= 1.5


def weight(model):
    model.layers[1].mlp.up_proj.weight[3, 5] += 0.05


CHANGES = {
    epsilon: "model.layers.1.post_attention_layernorm ",
    activation: "model.layers.1.mlp.act_fn ",
    rotary_base: "model.rotary_emb ",
    scale: "model.layers.1.self_attn ",
    weight: "model.layers.1.mlp.up_proj ",
}


@pytest.mark.parametrize("way", ["plain", *WAYS])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_a_change_on_top_is_placed_in_its_layer(change, way):
    for found in both_ways(run(), run(way=way, change=change)):
        assert found.verdict == "differs"
        assert (found.place.module or "").startswith(CHANGES[change])


@pytest.mark.parametrize("only", ["logits", "loss"])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_a_change_that_is_diluted_below_the_noise_still_counts(change, only):
    found = parting(run(only=only), run(way="bfloat16", change=change, only=only))
    assert found.verdict == "differs"
    assert found.place.module.startswith(CHANGES[change])


def test_it_says_which_argument_differs():
    found = parting(run(), run(change=epsilon))
    assert found.why == "the inputs are equal, but its argument `other` is 1e-05, and was 1e-06"
    assert (found.place.op, found.place.phase, found.step) == ("aten.add", "forward", 0)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "rounding"), (1.02, "differs")])
def test_a_cache_against_the_whole_sequence(factor, verdict):
    whole, tokens = copy.deepcopy(_built("Llama"))
    cached = copy.deepcopy(whole.bfloat16())
    cached.model.layers[1].self_attn.scaling *= factor
    cached.set_attn_implementation("sdpa")

    def token_by_token():
        outputs = [cached(tokens[:, :8], use_cache=True)]
        for each in tokens[:, 8:].split(1, 1):
            outputs.append(cached(each, None, None, outputs[-1].past_key_values))
        return torch.cat([each.logits for each in outputs], 1)

    with torch.no_grad():
        found = parting(lambda: whole(tokens).logits, token_by_token)
    assert found.verdict == verdict
    assert verdict == "rounding" or found.module.startswith("model.layers.1.self_attn")


@pytest.mark.parametrize("family", ["bitnet", "camembert"])
def test_a_small_term_that_is_all_noise_in_bfloat16_is_no_lost_digits(family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    half = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
    full, ids = copy.deepcopy(half).float(), torch.randint(3, 64, (2, 8))

    def gradients(model):
        loss = model(ids, use_cache=False).logits.float().logsumexp(-1).mean()
        return torch.autograd.grad(loss, [*model.parameters()])

    assert parting(lambda: gradients(full), lambda: gradients(half)).verdict == "rounding"
