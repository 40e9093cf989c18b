"""The kinds of experiment that run in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_gpudet._conditions.conditions import CLOCK_STEP, Conditions
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Recipe
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, follows, line_of, odd_site_out
from pytest_gpudet._runs.trials import Trial

Change = dict[str, Any]
"""Fields of `Conditions`."""


@dataclass(frozen=True)
class Follows:
    """The result is steady under each option, and differs between two."""

    cause: Cause
    what: str
    options: Callable[[Lab], Sequence[Change]]
    shake: str | None = None  # what varies the same thing in a reproduce command
    reads: str | None = None  # the kind of site that is to blame
    steady_only: bool = False  # the control has one option already, so it cannot explain variation

    def __call__(self, lab: Lab) -> Conclusion | None:
        options = [lab.base()._replace(**change) for change in self.options(lab)]
        if len(options) < 2 or (self.steady_only and lab.control().changes):
            return None
        times = 10 if lab.control().changes else 5
        pair = follows(lambda conditions: lab.view([lab.run(conditions)]), options, times)
        if pair is None:
            return None

        def culprit() -> str | None:
            if self.reads is not None:
                return _reading_site(lab, pair[0], self.reads)
            return line_of(*(lab.run(conditions._replace(trace=True)) for conditions in pair))

        return Conclusion(
            self.cause,
            [Fact.FOLLOWS(what=self.what, times=times)],
            culprit,
            Recipe(repeats=len(options), shake=(self.shake,)) if self.shake else Recipe(),
        )


@dataclass(frozen=True)
class Cures:
    """The result varies, and stops varying under one change."""

    cause: Cause | None  # None: a race, or an unordered sum, by the size of the difference
    what: str
    change: Callable[[Lab], Change]
    reads: str | None = None  # the change means nothing unless the test has a site of this kind

    def __call__(self, lab: Lab) -> Conclusion | None:
        control, changed = lab.control(), lab.base()._replace(**self.change(lab))
        if not control.changes or changed == lab.base():
            return None
        if self.reads is not None and not lab.run(changed).sites.get(self.reads):
            return None
        cured = lab.sample(changed, lab.runs_to_trust())
        raised_before = any(each and each.error for each in (control.first, control.other))
        if cured.changes or (cured.first.error and not raised_before):
            return None
        # The control again: a state may have settled meanwhile, and a race's rate moves with load.
        if not lab.sample(lab.base(), 2 * lab.runs_to_trust()).changes:
            return None
        evidence = [
            Fact.CURED(
                what=self.what, runs=cured.runs, changes=control.changes, control=control.runs
            )
        ]
        if self.cause is not None and (reads := self.reads) is not None:
            return Conclusion(self.cause, evidence, lambda: _reading_site(lab, changed, reads))
        return Conclusion(self.cause or _by_size(lab), evidence, lab.parting_by_chance)


def _by_size(lab: Lab) -> Cause:
    difference = lab.difference()
    return Cause.UNORDERED_SUM if difference and difference.rounding else Cause.RACE


def _reading_site(lab: Lab, pinned: Conditions, kind: str) -> str | None:
    def run(attempt: int, site: str | None) -> list[Trial]:
        return [lab.run(moved(pinned, attempt)._replace(odd_site=site))]

    return odd_site_out(lab, lab.run(pinned).sites[kind], run, lab.afford(lab.runs_to_trust()))


def moved(pinned: Conditions, steps: int) -> Conditions:
    """The same things pinned, to other values."""
    entropy, start = pinned.entropy, pinned.clock_start
    return pinned._replace(
        entropy=None if entropy is None else entropy + steps,
        clock_start=None if start is None else start + steps % 8 * CLOCK_STEP,
    )


def comes_with_contention(lab: Lab) -> Conclusion | None:
    """The result is steady on a quiet device, and varies beside other work."""
    if lab.control().changes or lab.base().contention:
        return None
    loaded = lab.sample(
        lab.base()._replace(contention=True), lab.afford(lab.control().runs), events=3
    )
    if loaded.other is None or loaded.events < 3:
        return None
    quiet = lab.sample(lab.base(), 3 * loaded.runs)
    if quiet.changes:
        return None
    pair = loaded.first, loaded.other
    return Conclusion(
        Cause.RACE,
        [Fact.NEEDS_CONTENTION(changes=loaded.changes, runs=loaded.runs, control=quiet.runs)],
        lambda: line_of(*pair),
        Recipe(repeats=4 * loaded.runs, shake=("contention",)),
    )


def by_elimination(lab: Lab) -> Conclusion | None:
    """What is left once every other experiment has been made, and has shown nothing."""
    findings = lab.findings
    if lab.halted or not (lab.control().changes or findings.differed):
        return None
    if findings.last.process and not lab.control().changes:
        return None
    if (difference := lab.difference()) is None:
        return None
    if difference.rounding:
        fact = Fact.ROUNDING
    elif difference.from_gpu:
        fact = Fact.LARGE_ON_GPU
    elif lab.run(lab.base()._replace(serial=True)).sites["threads"]:
        fact = Fact.LARGE_WITH_THREADS
    else:
        return None
    return Conclusion(_by_size(lab), [fact(), Fact.RULED_OUT()], lab.parting_by_chance)
