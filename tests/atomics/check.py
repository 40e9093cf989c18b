"""Check the table of unordered ops against a real GPU. `python -m tests.hardware` runs this."""

import sys

import torch
import torch.nn.functional as F

from tests.atomics import uses
from tests.atomics.uses import i, r

RUNS = 12
AGREES, UNSEEN = "agrees", "kept one order at this size"


def _attention(**options):
    return F.scaled_dot_product_attention(*r(3, 2, 8, 2048, 64), **options)


# Small uses often keep one order on an idle GPU, and these would be too slow on the CPU.
LARGER = {
    "logcumsumexp": lambda: r(6_000_000).detach().logcumsumexp(0),
    "avg_pool3d": lambda: F.avg_pool3d(r(8, 32, 33, 33, 33), 3, 2),
    "bilinear, antialias": lambda: F.interpolate(
        r(4, 8, 200, 200), scale_factor=0.4, mode="bilinear", antialias=True
    ),
    "reflect 1d": lambda: F.pad(r(8, 64, 1000), (999, 999), "reflect"),
    "replicate 1d": lambda: F.pad(r(8, 64, 1000), (999, 999), "replicate"),
    "ctc_loss": lambda: F.ctc_loss(
        r(500, 32, 20).log_softmax(2), i(19, 32, 100) + 1, [500] * 32, [100] * 32
    ),
    "attention": _attention,
    "attention, dropout": lambda: _attention(dropout_p=0.1),
    "attention, causal": lambda: _attention(is_causal=True),
    "attention, mask": lambda: _attention(attn_mask=torch.arange(2048)[None] < 2000),
}


def verdict(name, card, larger=None):
    """Return how one use on the card compares with the table. `card` gives a run's context."""
    effect, use = (uses.SUMS | uses.WINNERS | uses.STEADY)[name]
    use = larger or use
    varies = uses.varies(uses.runs(use, card, RUNS))
    if varies and name in uses.STEADY:
        return "WRONG: it varies, and is emulated as steady"
    # A race need not fire, so only what did vary can show that the switch misses it.
    expected = uses.CURES if effect == uses.MISSES and not varies else effect
    if (seen := uses.under_switch(use, card, RUNS)) not in (effect, expected):
        return f"WRONG: the switch gives {seen!r}, where the table has {effect!r}"
    return AGREES if varies or name in uses.STEADY else UNSEEN


def main():
    verdicts = {
        name: verdict(name, lambda number: torch.device("cuda"), LARGER.get(name))
        for name in uses.SUMS | uses.WINNERS | uses.STEADY
    }
    agree = sum(each == AGREES for each in verdicts.values())
    print(f"{agree} of {len(verdicts)} uses agree with the table, on PyTorch {torch.__version__}")
    for name, each in verdicts.items():
        if each != AGREES:
            print(f"  {name}: {each}")
    return int(not set(verdicts.values()) <= {AGREES, UNSEEN})


if __name__ == "__main__":
    sys.exit(main())
