"""How long it takes to compare tokens that were decoded through a cache with a whole pass."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tests.benchmarks.row import Row, interleaved

PROMPT = 8


def rows(root: Path) -> Iterator[Row]:
    if not all(map(find_spec, ("torch", "transformers"))):
        yield Row("pieces", "", None, 0, "needs PyTorch and transformers")
        return
    model = _llama(256, 4096)
    for kind, is_faulty in ("sound", False), ("faulty", True):
        plain_calls, compare = _calls(model, 64, is_faulty)
        plain, ours = interleaved(plain_calls, compare, rounds=9)
        work, detail = f"comparing 64 decoded tokens, {kind}", f"{ours:.1f} s, {plain:.2f} s"
        yield Row(work, "the two plain calls", ours / plain, 10, detail)
        # The machine's speed drifts within a minute, so short runs come before and after it.
        before = _seconds(compare, 4)
        longer = _seconds(_calls(model, 640, is_faulty)[1], 1)
        short = (before + _seconds(compare, 4)) / 2
        work, detail = f"comparing 640 decoded tokens, {kind}", f"{longer:.1f} s, {short:.1f} s"
        yield Row(work, "64 tokens", longer / short, 12, detail)
    for width, vocabulary in (64, 1000), (768, 32000):
        plain, ours = interleaved(*_calls(_llama(width, vocabulary), 64, False), rounds=3)
        work, detail = f"comparing 64 decoded tokens, {width} wide", f"{ours:.1f} s, {plain:.2f} s"
        yield Row(work, "the two plain calls", ours / plain, 10, detail)


def _llama(width: int, vocabulary: int):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=12,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config).bfloat16().eval().requires_grad_(False)


def _seconds(function: Callable[[], object], rounds: int) -> float:
    [seconds] = interleaved(function, rounds=rounds)
    return seconds


def _calls(model, tokens: int, is_faulty: bool):
    """Return what runs both sides plainly, and what compares them."""
    import torch

    from pytest_gpudet import assert_equivalent

    ids = torch.randint(model.config.vocab_size, (1, PROMPT + tokens))

    def whole():
        return model(ids).logits

    def decoded():
        output = model(ids[:, :PROMPT], use_cache=True)
        cache, logits = output.past_key_values, [output.logits]
        for t in range(PROMPT, PROMPT + tokens):
            position = torch.tensor([[t + (is_faulty and t >= tokens // 2)]])
            output = model(ids[:, t : t + 1], position_ids=position, past_key_values=cache)
            logits.append(output.logits)
        return torch.cat(logits, 1)

    def compare():
        passed = False
        with suppress(AssertionError):
            assert_equivalent(whole, decoded)
            passed = True
        if passed == is_faulty:
            raise RuntimeError("the decoded tokens were misjudged")

    return lambda: (whole(), decoded()), compare
