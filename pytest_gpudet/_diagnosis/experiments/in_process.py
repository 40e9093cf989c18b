"""The kinds of experiment that run in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import locate, probes, remedies
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Recipe, Source
from pytest_gpudet._diagnosis.evidence import Evidence, Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, follows

Change = dict[str, Any]
"""Fields of `Conditions`."""


@dataclass(frozen=True)
class Follows:
    """An experiment in which the result repeats under each option, but differs between two."""

    cause: Cause
    what: str
    options: Callable[[Lab], Sequence[Change]]
    shake: str | None = None  # what varies the same thing in a reproduce command
    reads: str | None = None  # the kind of site that is to blame
    steady_only: bool = False  # the control has one option already, so it cannot explain variation

    def __call__(self, lab: Lab) -> Conclusion | None:
        changes = self.options(lab)
        options = [lab.base()._replace(**change) for change in changes]
        if len(options) < 2 or (self.steady_only and lab.control().changes):
            return None

        if self.reads and not lab.may_follow(self.reads):
            return None

        def observe(conditions: Conditions) -> object:
            return lab.view([lab.run(conditions)])

        control = lab.control()
        if control.always_varies and lab.sample(options[0], 2).changes:
            return None
        times = 3 if control.always_varies else 10 if control.changes else 5
        if (pair := follows(observe, options, times)) is None:
            return None

        one, other = (tuple(changes[options.index(each)].items()) for each in pair)

        def sources() -> list[Source]:
            if self.reads == "memory":
                return locate.allocations(lab, *pair)
            if self.reads is not None:
                return locate.readers_here(lab, pair[0], self.reads)
            return locate.between(lab, lambda which, change: lab.run(change(pair[which])))

        recipe = Recipe(repeats=len(options), shake=(self.shake,)) if self.shake else Recipe()
        if self.shake == "clock" and control.always_varies:
            recipe = Recipe(repeats=len(options))  # every run differs without any date shift
        evidence = [Fact.FOLLOWS(what=self.what, times=times)]
        probe = probes.Reading(self.reads) if self.reads else probes.Parting((one, other))
        return Conclusion(self.cause, evidence, sources, recipe, steady=pair[0], probe=probe)


@dataclass(frozen=True)
class Cures:
    """An experiment in which the result varies, and stops varying under one change."""

    cause: Cause | None  # None: a race, or an unordered sum, by the size of the difference
    what: str
    change: Callable[[Lab], Change]
    reads: str | None = None  # the change means nothing unless the test has a site of this kind
    is_surveyed: bool = False  # the lab's survey makes this change too

    def __call__(self, lab: Lab) -> Conclusion | None:
        control, changed = lab.control(), lab.base()._replace(**self.change(lab))
        if not control.changes or changed == lab.base():
            return None
        if self.reads is not None and not self._is_used(lab, changed, self.reads):
            return None
        unchanged = lab.base()._replace(children=changed.children)
        if (runs := cured_runs(lab, changed, unchanged)) is None:
            return None
        evidence = [Fact.CURED(what=self.what, runs=runs, **control.counts)]
        if self.cause is None or self.reads is None:
            return _by_size_and_chance(lab, evidence)
        sources = partial(locate.readers_here, lab, changed, self.reads)
        probe = probes.Reading(self.reads)
        return Conclusion(self.cause, evidence, sources, steady=changed, probe=probe)

    def _is_used(self, lab: Lab, changed: Conditions, kind: str) -> bool:
        if self.is_surveyed and lab.survey():
            return lab.may_follow(kind)
        return lab.starts_threads() if changed.serial else bool(lab.run(changed).sites.get(kind))


def cured_runs(lab: Lab, changed: Conditions, unchanged: Conditions) -> int | None:
    """Return how many runs agree under a change, if enough do and runs without it still vary."""
    control, cured = lab.control(), lab.sample(changed, lab.runs_to_trust())
    raised_before = any(each and each.error for each in (control.first, control.other))
    if cured.changes or (cured.first.error and not raised_before):
        return None
    # Repeat the control, since a state may have settled, and a race's rate changes with load.
    return cured.runs if lab.sample(unchanged, 2 * lab.runs_to_trust()).changes else None


def _by_size_and_chance(lab: Lab, evidence: Sequence[Evidence]) -> Conclusion:
    difference = locate.difference(lab)
    return Conclusion(
        Cause.UNORDERED_SUM if difference and difference.rounding else Cause.RACE,
        evidence,
        lambda: remedies.for_unordered(lab, locate.by_chance(lab)),
        probe=probes.Parting(),
    )


def comes_with_contention(lab: Lab) -> Conclusion | None:
    """Test whether the result repeats on an idle device, and varies beside other work."""
    if lab.control().changes or lab.base().contention:
        return None
    if lab.control().first.error and not lab.varies:  # it fails without any
        return None
    busy = lab.base()._replace(contention=True)
    loaded = lab.sample(busy, lab.afford(lab.control().runs), events=3)
    if loaded.other is None or loaded.events < 3:
        return None
    quiet = lab.sample(lab.base(), 3 * loaded.runs)
    if quiet.changes:
        return None

    def sources() -> list[Source]:
        sample = lab.sample(locate.traced(loaded.first.conditions, lab.now), 4 * loaded.runs)
        return locate.sources(lab, locate.compared(sample.first, sample.other or sample.first))

    return Conclusion(
        Cause.RACE,
        [Fact.NEEDS_CONTENTION(changes=loaded.changes, runs=loaded.runs, control=quiet.runs)],
        sources,
        Recipe(repeats=4 * loaded.runs, shake=("contention",)),
    )


def by_elimination(lab: Lab) -> Conclusion | None:
    """Name the cause that is left once every other experiment has shown nothing."""
    findings = lab.findings
    if lab.halted or not (lab.control().changes or findings.differed):
        return None
    if findings.last.process and not lab.control().changes:
        return None
    if (difference := locate.difference(lab)) is None:
        return None
    if difference.rounding:
        fact = Fact.ROUNDING
    elif difference.from_gpu:
        fact = Fact.LARGE_ON_GPU
    elif lab.starts_threads():
        fact = Fact.LARGE_WITH_THREADS
    else:
        return None
    return _by_size_and_chance(lab, [fact(), Fact.RULED_OUT()])
