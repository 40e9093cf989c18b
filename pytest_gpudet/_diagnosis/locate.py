"""Once the cause is known, find the lines and ops where it acts."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from pytest_gpudet._conditions.conditions import UNFILLED, Conditions, moved
from pytest_gpudet._conditions.draws import FORKED
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Lab, once
from pytest_gpudet._diagnosis.subsets import each_alone
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.callees import POOLS
from pytest_gpudet._recording.digests import Trace
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._tracing.divergence import Divergence
from pytest_gpudet._tracing.workers import WorkerDivergence
from pytest_gpudet._values.difference import Difference, differences

_FILL = 85  # makes ordinary numbers, where 255 would make NaNs
_MOST_SITES = 8
_KNOWN = {
    "address": (Fact.SET_OF_OBJECTS(),),
    "order": (Fact.REORDERS(),),
    "set": (Fact.GOES_THROUGH_SET(),),
    "hash": (Fact.CALLS_HASH(),),
    "line": (Fact.FIRST_SHOWS(),),
}
_REMEDIES = {"address": (Fact.KEEP_ORDER(),), "order": (Fact.FIX_ORDER(),)}


def filled(conditions: Conditions) -> Conditions:
    """Add one byte for all new memory to the conditions, so that runs agree on scratch memory."""
    byte = _FILL if conditions.host_fill is None else conditions.host_fill
    return conditions._replace(host_fill=byte, gpu_fill=byte, fill_ops=True)


def traced(conditions: Conditions, now: float | None = None) -> Conditions:
    """Add tracing to the conditions, and pin whatever could make two traces differ harmlessly."""
    entropy = 0 if conditions.entropy is None else conditions.entropy
    start = None if conditions.clock_shift else conditions.clock_start or now or time.time()
    malloc = UNFILLED if conditions.host_fill is None else conditions.malloc_fill  # to save time
    pinned = filled(conditions)._replace(entropy=entropy, clock_start=start, malloc_fill=malloc)
    return pinned.using(trace=True)


def _traces(a: Trial, b: Trial) -> list[Trace] | None:
    traces = [each.observed.trace for each in (a, b) if each.observed and each.observed.trace]
    return traces if len(traces) == 2 else None


def compared(a: Trial, b: Trial) -> Divergence | None:
    if a.result == b.result or not (traces := _traces(a, b)):
        return None
    one, other = (each.process and each.process.hash_seed for each in (a, b))
    return Divergence(*traces, same_hash_seed=one == other)


def sources(lab: Lab, comparison: Divergence | None) -> list[Source]:
    """Return where two traced runs diverge. If that cannot be seen, add a remark to the lab."""
    partings = comparison.suspects() if comparison else []
    if comparison and not partings and (unpaired := comparison.unpaired()):
        lab.remarks.append(Fact.UNPAIRED(steps=len(unpaired)))
    if lab.hidden_by and not (partings and partings[0].kind == "op"):
        if comparison is None and "torch.compile" in lab.hidden_by:
            lab.remarks.append(Fact.ONLY_COMPILED())
        elif "a CUDA graph" in lab.hidden_by:
            lab.remarks.append(Fact.IN_GRAPH())
            return []  # the first line to read the graph's output is not to blame
    return merged(
        Source(x.place, 0, _KNOWN.get(x.kind, ()), _REMEDIES.get(x.kind, ()), x.library)
        for x in partings
    )


def merged(found: Iterable[Source]) -> list[Source]:
    """Keep one source for each op and line, and count the other modules in which it was found."""
    groups: dict[object, list[Source]] = {}
    for source in found:
        groups.setdefault(source.place.key, []).append(source)
    return [
        group[0]._replace(alike=len({each.place.module for each in group}) - 1)
        for group in groups.values()
    ]


def between(
    lab: Lab, run: Callable[[int, Callable[[Conditions], Conditions]], Trial]
) -> list[Source]:
    """Trace two runs that are known to differ: `run(0, change)` and `run(1, change)`."""
    for change in _ways_to_trace(lab):
        if comparison := compared(run(0, change), run(1, change)):
            break
    return sources(lab, comparison)


def _ways_to_trace(lab: Lab) -> list[Callable[[Conditions], Conditions]]:
    """Return two ways to trace. The second pins nothing, in case pinning hid the fault."""
    return [partial(traced, now=lab.now), lambda conditions: conditions.using(trace=True)]


@once
def traced_by_chance(lab: Lab) -> Divergence | None:
    """Trace runs in this process until two of them differ, and compare those."""
    if not lab.control().changes:
        return None
    for change in _ways_to_trace(lab):
        sample = lab.sample(change(lab.base()), lab.afford(lab.runs_to_trust()))
        if sample.other is not None:
            return compared(sample.first, sample.other)
    return None


def by_chance(lab: Lab) -> list[Source]:
    return sources(lab, traced_by_chance(lab))


def within_workers(lab: Lab, found: list[Source]) -> list[Source]:
    """Trace a pool's threads, since the line that only collects results is not to blame."""
    if found and not POOLS.match(found[0].place.op or ""):
        return found
    conditions = traced(lab.base(), lab.now)._replace(serial=True)
    conditions = conditions.using(trace=False, trace_threads=True)
    traces = _traces(lab.run(conditions), lab.run(conditions))
    return sources(lab, WorkerDivergence(*traces) if traces else None)


@once
def difference(lab: Lab) -> Difference | None:
    """Return the first difference that has a size: in the values, or else in the variables."""
    control, findings = lab.control(), lab.findings
    a, b = (control.first, control.other) if control.other else (findings.first, findings.last)
    found = next((each for each in differences(a.values, b.values) if each.count), None)
    if found is None and (comparison := traced_by_chance(lab)):
        return comparison.difference()
    return found


def readers(
    lab: Lab,
    places: Sequence[Place],
    run: Callable[[int, frozenset[str]], list[Trial]],
    tries: int,
) -> list[Source]:
    """Find the lines whose reading of entropy, a clock or a listing affects the result.

    `run(attempt, odd)` gives the lines in `odd` a different reading from their usual one.
    """
    for attempt in range(tries if len(places) > 1 else 0):
        usual = lab.view(run(attempt, frozenset()))

        def reaches(place: Place, attempt: int = attempt, usual: object = usual) -> bool:
            trials = run(attempt, frozenset([place.where or ""]))
            # Moving one end of a stopwatch may trip an assertion that has nothing to do with it.
            tripped = lab.findings.differed and any(trial.error for trial in trials)
            return lab.view(trials) != usual and not tripped

        if found := list(lab.while_there_is_time(filter(reaches, places), _MOST_SITES)):
            return [Source(place) for place in found]
    return [Source(place) for place in places] if len(places) == 1 else []


def readers_here(lab: Lab, pinned: Conditions, kind: str) -> list[Source]:
    pinned = pinned.using(describe_sites=True)

    def run(attempt: int, odd: frozenset[str]) -> list[Trial]:
        return [lab.run(moved(pinned, attempt).using(perturbed_lines=odd))]

    sites = lab.run(pinned).sites
    found = readers(lab, list(sites[kind].values()), run, lab.afford(lab.runs_to_trust()))
    forked, remedy = sites.get(FORKED, {}), (Fact.SEED_WORKER(),)
    return [x._replace(remedy=remedy) if x.place.where in forked else x for x in found]


def allocations(lab: Lab, usual: Conditions, other: Conditions) -> list[Source]:
    """Find the lines whose new memory is read uninitialized, by changing only their fill byte."""
    by_site = usual.using(perturbed_fill=other.host_fill)
    first = lab.run(by_site.using(describe_sites=True))
    places, expected = first.sites.get("memory", {}), lab.view([first])

    def shows(sites: Sequence[str]) -> bool:
        return lab.view([lab.run(by_site.using(perturbed_lines=frozenset(sites)))]) != expected

    if found := list(lab.while_there_is_time(each_alone(list(places), shows), _MOST_SITES)):
        return [Source(places[site]) for site in found]
    # C code allocated it. Give only malloc the other byte, and see where that first shows.
    options = usual, usual._replace(malloc_fill=other.host_fill)
    return between(lab, lambda which, change: lab.run(change(options[which])))
