"""All that is known about one test, growing as it is repeated, rerun and diagnosed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pytest_gpudet._runs.rates import SeedTally, Tally
from pytest_gpudet._runs.trials import Conditions, Process, Trial


@dataclass
class Recipe:
    """What it takes to bring a failure back, beyond the test's own schedule and seed."""

    repeats: int = 0
    processes: int = 0
    shake: tuple[str, ...] = ()
    process: Process | None = None


@dataclass
class Findings:
    first: Trial  # the first run at the seed that matters: the test's own, or the first to fail
    last: Trial  # where the runs at that seed ended
    runs: int
    failed: bool
    same_seed: Tally | None = None
    other_seeds: SeedTally | None = None
    varies: bool = False  # two runs at one seed have differed
    cause: str | None = None
    culprit: str | None = None
    evidence: list[str] = field(default_factory=list)
    recipe: Recipe = field(default_factory=Recipe)
    halted: str | None = None  # why reruns or experiments ended early
    interrupted: bool = False  # the session is to end, once this failure has been reported

    @property
    def seed(self) -> int:
        return self.first.conditions.seed

    @property
    def differed(self) -> bool:
        """It failed by giving other values, and not by raising."""
        return self.failed and self.last.error is None

    @property
    def seconds(self) -> float:
        """What a further run will take. The first may have spent most of its time compiling."""
        return max(min(self.first.seconds, self.last.seconds or math.inf), 1e-6)

    def interrupt(self) -> None:
        self.interrupted, self.halted = True, "Ctrl-C ended the search."

    @contextmanager
    def surviving_ctrl_c(self) -> Iterator[None]:
        """It ends the search, but must not lose the failure that began it."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt()

    def at_seed(self, trial: Trial, seed: int) -> Conditions:
        pinned = trial.conditions.entropy is not None
        return trial.conditions._replace(seed=seed, entropy=seed if pinned else None)
