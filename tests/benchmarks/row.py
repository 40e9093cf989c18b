"""One line of the benchmark's table, and the way its two sides are timed."""

import time
from collections.abc import Callable
from operator import truediv
from statistics import median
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
    """Each function's time in seconds. The default clock is this process's CPU time.

    A shared machine's speed drifts, so each is compared with the first within a round, and its
    time is the median of those ratios times the first one's median.
    """
    times: list[list[float]] = [[] for _ in functions]
    turns = list(zip(functions, times, strict=True))
    for _ in range(rounds):
        for function, taken in turns:
            start = clock()
            function()
            taken.append(clock() - start)
        turns.reverse()
    return [median(times[0]) * median(map(truediv, taken, times[0])) for taken in times]
