"""The kinds of experiment that run in fresh processes."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_gpudet._conditions.conditions import BACKWARDS, SHARED_LISTING, Conditions, moved
from pytest_gpudet._conditions.memory import NO_SMALL_BLOCK_CACHE
from pytest_gpudet._diagnosis import locate, remedies
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import IN_PROCESSES, Recipe, Source, from_runs
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, follows, processes_to_trust, varies
from pytest_gpudet._runs.schedule import FILLS
from pytest_gpudet._runs.trials import Trial

WORKSPACE = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
BLOCKING = {"CUDA_LAUNCH_BLOCKING": "1"}
_BASE_SEEDS = 6
_LISTING_TIMES = 5


def _times(lab: Lab) -> int:
    seen = [lab.findings.first, *(trials[0] for trials in lab.fresh_controls())]
    return processes_to_trust([*seen, lab.findings.last] if lab.findings.last.process else seen)


def small_blocks(lab: Lab) -> Conclusion | None:
    """Test for reads of the small unwritten blocks that C code gets from malloc."""
    process = lab.process(env=NO_SMALL_BLOCK_CACHE)
    order = [0, *(turn.bit_count() % 2 for turn in range(lab.afford(20, least=12)))]
    runs = [lab.base()._replace(host_fill=FILLS[which]) for which in order]
    trials = lab.fresh(process, runs)[1:]  # the first run may be odd for reasons of its own
    groups = [[each for each in trials if each.conditions.host_fill == byte] for byte in FILLS[:2]]
    is_steady = all(groups) and not any(map(varies, groups))
    if not is_steady or lab.view(groups[0][:1]) == lab.view(groups[1][:1]):
        return None

    def sources() -> list[Source]:
        # Only what comes straight from malloc gets the other byte.
        usual = locate.traced(runs[0], lab.now)
        _, a, b = lab.fresh(process, [usual, usual, usual._replace(malloc_fill=FILLS[1])])
        return locate.sources(lab, locate.compared(a, b))

    evidence = [Fact.FOLLOWS_MALLOC(runs=len(trials))]
    recipe = Recipe(repeats=6, shake=("memory",), process=process)
    return Conclusion(Cause.UNINITIALIZED_MEMORY, evidence, sources, recipe)


@dataclass(frozen=True)
class CuredBy:
    """An environment variable stops the variation, or makes a failing test pass."""

    cause: Cause
    env: Mapping[str, str]

    def __call__(self, lab: Lab) -> Conclusion | None:
        controls, changed = lab.fresh_controls(), lab.process(env=self.env)
        setting = " ".join(f"{name}={value}" for name, value in self.env.items())
        if all(map(varies, controls)):
            raised = any(trial.error for trial in controls[0])
            for _ in range(2):
                trials = lab.fresh(changed, [lab.base()] * len(controls[0]))
                if varies(trials) or (trials[0].error and not raised):
                    return None
            evidence = [Fact.CURED_IN_FRESH(setting=setting, runs=len(trials))]
            return Conclusion(self.cause, evidence, lambda: locate.by_chance(lab))
        if not all(trial.error for trials in controls for trial in trials):
            return None

        def passes(cured: bool) -> bool:
            return lab.fresh(changed if cured else lab.process(), [lab.base()])[0].error is None

        # With the controls and the first try, that makes 5 passing and 6 failing processes.
        if not passes(True) or not follows(passes, [False, True], 4):
            return None
        return Conclusion(self.cause, [Fact.PASSES_WITH(setting=setting)])


@dataclass(frozen=True)
class ReadOnce:
    """Entropy or the time is read at import or on first use, before a run could pin it."""

    cause: Cause
    what: str
    reads: str

    def __call__(self, lab: Lab) -> Conclusion | None:
        if not (sites := lab.fresh_controls()[0][-1].sites.get(self.reads)):
            return None
        pinned = lab.simulated_clock() if self.reads == "clock" else Conditions(0, entropy=0)
        count = min(lab.runs_to_show(), 30) if lab.control().is_by_chance else 2

        def run(steps: int, odd: frozenset[str] = frozenset()) -> list[Trial]:
            process = lab.process(start=moved(pinned, steps).using(perturbed_lines=odd))
            return lab.fresh(process, [lab.base()] * count)

        if not follows(lambda steps: lab.view(run(steps)), range(3), times := _times(lab)):
            return None
        steady = not lab.control().changes
        return Conclusion(
            self.cause,
            [Fact.FOLLOWS_READING(what=self.what, times=times)],
            lambda: locate.readers(lab, list(sites.values()), run, 2),
            IN_PROCESSES if steady else None,
        )


def shared_listing(lab: Lab) -> Conclusion | None:
    """Test whether the result follows the order in which a shared fixture has listed a folder."""
    last = lab.findings.last
    if last.process is None or not last.sites.get(SHARED_LISTING):
        return None

    def run(order: int, odd: frozenset[str] = frozenset()) -> list[Trial]:
        listing = Conditions(0, listing=order).using(perturbed_lines=odd)
        return lab.fresh(lab.process(listing=listing), [last.conditions])

    if not follows(lambda order: lab.view(run(order)), (0, 1, BACKWARDS), _LISTING_TIMES):
        return None

    def sources() -> list[Source]:
        return locate.readers(lab, list(run(0)[0].sites[SHARED_LISTING].values()), run, 2)

    what = "the order of a shared fixture's directory listings"
    evidence = [Fact.FOLLOWS(what=what, times=_LISTING_TIMES)]
    return Conclusion(Cause.LISTING_ORDER, evidence, sources, Recipe(processes=1))


def process_dependent(lab: Lab) -> Conclusion | None:
    """Test whether the result repeats within a process, but differs between two identical ones."""
    if lab.control().changes or any(map(varies, lab.fresh_controls())):
        return None

    def two_that_differ(conditions: Conditions, most: int) -> list[Trial]:
        trials: list[Trial] = []
        while len(trials) < most and not varies(trials):
            trials += lab.fresh(lab.process(), [conditions])
        return trials[-2:]

    if lab.processes_differ is None and lab.findings.last.process is not None:
        two_that_differ(lab.base(), 6)
    if lab.processes_differ is None:
        return None

    def sources() -> list[Source]:
        comparison = locate.compared(*two_that_differ(locate.traced(lab.base(), lab.now), 6))
        return remedies.for_processes(lab, locate.sources(lab, comparison))

    evidence = [Fact.PROCESSES_DIFFER(runs=len(lab.fresh_controls()[0]))]
    return Conclusion(Cause.PROCESS_DEPENDENT, evidence, sources, IN_PROCESSES)


def base_seed(lab: Lab) -> Conclusion | None:
    """Test whether the failure follows the base seed, through data drawn before the test ran."""
    always_fails = from_runs(lab.findings).cause == Cause.ALWAYS_FAILS and not lab.varies
    if not (always_fails and lab.subject.base_seed_consumers):
        return None

    def passes(seed: int | None) -> bool:
        return lab.fresh(lab.process(base_seed=seed), [lab.base()])[0].error is None

    if (lucky := next(filter(passes, range(1, _BASE_SEEDS + 1)), None)) is None:
        lab.remarks.append(Fact.OTHER_BASE_SEEDS(seeds=_BASE_SEEDS))
        return None
    if not passes(lucky) or passes(None):
        return None
    consumers = " and ".join(lab.subject.base_seed_consumers)
    evidence = [Fact.LUCKY_BASE_SEED(seed=lucky, consumers=consumers)]
    return Conclusion(Cause.SEED_DEPENDENT, evidence)
