"""Failure rates, and how many runs it takes to trust one."""

import math
from dataclasses import dataclass, field

_Z = 1.959964  # 95%


@dataclass
class Tally:
    runs: int = 0
    failures: int = 0


@dataclass
class SeedTally(Tally):
    seeds: int = 0
    failing_seeds: list[int] = field(default_factory=list)

    def add(self, seed: int, runs: int, failures: int) -> None:
        self.seeds += 1
        self.runs += runs
        self.failures += failures
        if failures:
            self.failing_seeds.append(seed)


def interval(failures: int, runs: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which is valid at 0 of n and n of n too."""
    centre = failures + _Z**2 / 2
    spread = _Z * math.sqrt(failures * (runs - failures) / runs + _Z**2 / 4)
    low, high = (centre - spread) / (runs + _Z**2), (centre + spread) / (runs + _Z**2)
    return (low if failures else 0.0), (high if failures < runs else 1.0)


def describe_rate(failures: int, runs: int) -> str:
    """Describe a rate, as in "0.6%; 95% interval 0.2% to 1.7%"."""
    low, high = interval(failures, runs)
    return f"{_percent(failures / runs)}; 95% interval {_percent(low)} to {_percent(high)}"


def _percent(share: float) -> str:
    if 0.99 < share < 1:
        return f"{math.floor(1000 * share) / 10}%"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"


def runs_to_see(failures: int, runs: int) -> int:
    """Return the runs needed to see a fault 99 times in 100, at the lowest plausible rate."""
    rate = interval(max(failures, 1), max(runs, 1))[0]
    return math.ceil(math.log(0.01) / math.log1p(-rate))
