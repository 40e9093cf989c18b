"""Check the table of unordered ops against a real GPU. `python -m tests.hardware` runs this."""

import sys

import torch

from tests.atomics import uses

RUNS = 12
AGREES, UNSEEN = "agrees", "kept one order at this size"


def verdict(name, card):
    """Return how one use on the card compares with the table. `card` gives a run's context."""
    effect, use = (uses.SUMS | uses.WINNERS | uses.STEADY)[name]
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
        name: verdict(name, lambda number: torch.device("cuda"))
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
