"""What a test's repeats, sweep and reruns have shown."""

import math
from dataclasses import dataclass, replace

from pytest_gpudet._runs.rates import SeedTally, Tally
from pytest_gpudet._runs.trials import Trial

CTRL_C = "The search was interrupted, so run it again to finish it."


@dataclass(frozen=True)
class Findings:
    first: Trial  # the first run at the seed that matters: the test's own, or the first to fail
    last: Trial  # where the runs at that seed ended
    runs: int
    failed: bool
    varies: bool = False  # two runs at one seed have differed
    reran: bool = False  # reruns were asked for, though there may have been no time for any
    same_seed: Tally | None = None
    other_seeds: SeedTally | None = None
    halted: str | None = None  # why the runs ended early
    interrupted: bool = False  # the session is to end, once this failure has been reported

    @property
    def seed(self) -> int:
        return self.first.conditions.seed

    @property
    def differed(self) -> bool:
        """Whether the test failed by giving different values, rather than by raising."""
        return self.failed and self.last.error is None

    @property
    def xfailed(self) -> bool:
        return bool(self.last.error and self.last.skipped)

    @property
    def seconds(self) -> float:
        """What a further run will take. The first may have spent most of its time compiling."""
        return max(min(self.first.seconds, self.last.seconds or math.inf), 1e-6)

    def interrupt(self) -> "Findings":
        return replace(self, interrupted=True, halted=CTRL_C)
