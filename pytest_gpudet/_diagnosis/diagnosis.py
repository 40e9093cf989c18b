"""The diagnosis of a failure, and the part of it that follows from reruns alone."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.evidence import Evidence, Fact
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import runs_to_see
from pytest_gpudet._runs.trials import Process

_MOST_REPEATS = 10_000  # in a reproduce command


class Recipe(NamedTuple):
    """What it takes to reproduce a failure, beyond the test's own schedule and seed."""

    repeats: int = 0
    processes: int = 0
    shake: tuple[str, ...] = ()
    process: Process | None = None


IN_PROCESSES = Recipe(processes=4)  # for a failure that comes only in some processes


class Source(NamedTuple):
    """An op or a line that gives different bits from identical inputs."""

    place: Place
    alike: int = 0  # further modules in which the same op and line vary
    evidence: tuple[Evidence, ...] = ()
    remedy: tuple[Evidence, ...] = ()  # if there is a better one than the cause's
    library: str = ""  # of the array that first differs
    text: str = ""  # the source of its line
    script: str | None = None  # the path of a script that runs the op alone


Probe: TypeAlias = Callable[[Any, Collection[object]], list[Source] | None]
"""See `probes`."""


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None = None
    sources: tuple[Source, ...] = ()  # the first to occur comes first
    earlier_test: str | None = None  # the one to blame, for `order-dependent`
    evidence: tuple[Evidence, ...] = ()
    recipe: Recipe = field(default_factory=Recipe)
    halted: str | None = None  # why the experiments ended early
    interrupted: bool = False
    probe: Probe | None = None  # what shows the same fault in another test
    like: str | None = None  # the test whose probe showed it in this one
    parting: Parting | None = None  # of the two sides of a check that always fails

    @property
    def replayed(self) -> bool:
        """Whether each source is an op that was seen to vary on equal inputs."""
        facts = ({each.fact for each in source.evidence} for source in self.sources)
        return bool(self.sources) and all(Fact.REPLAYED in each for each in facts)

    @property
    def culprit(self) -> str | None:
        return self.earlier_test or next((each.place.where for each in self.sources), None)


def from_runs(findings: Findings) -> Diagnosis:
    """Return the diagnosis that needs no experiment."""
    same, others = findings.same_seed, findings.other_seeds
    if findings.varies:
        repeats = 0
        if findings.last.process is None and same and same.failures:
            # The failure itself is one more sample. Two runs are the fewest that can differ.
            repeats = runs_to_see(same.failures + 1, same.runs + findings.runs) + 1
        return Diagnosis(Cause.NONDETERMINISTIC, recipe=Recipe(min(repeats, _MOST_REPEATS)))
    if not findings.reran:
        return Diagnosis()
    if not (same and same.failures and others):
        return Diagnosis(Cause.INCONCLUSIVE)
    everywhere = len(others.failing_seeds) == others.seeds
    return Diagnosis(Cause.ALWAYS_FAILS if everywhere else Cause.SEED_DEPENDENT)
