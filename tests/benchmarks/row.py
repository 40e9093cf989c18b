"""One line of the benchmark's table, and the way its two sides are timed."""

import os
import time
from collections.abc import Callable
from functools import partial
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


def whole_processes(
    work: str,
    beside: str,
    target: float,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    *,
    rounds: int,
) -> Row:
    """Compare two functions that each wait for a process, by wall time. CPU time is a detail."""
    cpu = {ours: 0.0, theirs: 0.0}

    def counted(function: Callable[[], object]) -> None:
        cpu[function] -= sum(os.times()[2:4])
        function()
        cpu[function] += sum(os.times()[2:4])

    sides = (partial(counted, each) for each in cpu)
    a, b = interleaved(*sides, rounds=rounds, clock=time.perf_counter)
    detail = f"{a:.1f} s, {b:.1f} s; {cpu[ours] / cpu[theirs]:.2f} in CPU time"
    return Row(work, beside, a / b, target, detail)
