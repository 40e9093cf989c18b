"""One line of the benchmark's table, and the way its two sides are timed."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    beside: str
    ratio: float | None  # ours over theirs; None if it was not measured
    target: float
    detail: str
    at_least: bool = False  # the target is a floor, not a ceiling


def interleaved(
    *functions: Callable[[], object], rounds: int, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """Each function's best time in seconds, taking turns so that a busy spell hits them alike.

    The default clock is this process's CPU time, which leaves out children and waiting.
    """
    best = [math.inf] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start = clock()
            function()
            best[index] = min(best[index], clock() - start)
    return best
