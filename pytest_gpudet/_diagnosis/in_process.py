"""The kinds of experiment that run in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_gpudet._diagnosis.lab import Lab, Verdict, follows, line_of, odd_site_out
from pytest_gpudet._report.text import counted
from pytest_gpudet._runs.findings import Recipe
from pytest_gpudet._runs.schedule import CLOCK_STEP
from pytest_gpudet._runs.trials import Conditions, Trial

Change = dict[str, Any]
"""Fields of `Conditions`."""


@dataclass(frozen=True)
class Follows:
    """The result is steady under each option, and differs between two."""

    cause: str
    what: str
    options: Callable[[Lab], Sequence[Change]]
    shake: str | None = None  # what varies the same thing in a reproduce command
    reads: str | None = None  # the kind of site that is to blame
    steady_only: bool = False  # the control has one option already, so it cannot explain variation

    def __call__(self, lab: Lab) -> Verdict | None:
        options = [lab.base._replace(**change) for change in self.options(lab)]
        if len(options) < 2 or (self.steady_only and lab.control.changes):
            return None
        times = 10 if lab.control.changes else 5
        pair = follows(lambda conditions: lab.view([lab.run(conditions)]), options, times)
        if pair is None:
            return None

        def culprit() -> str | None:
            if self.reads is not None:
                return _reading_site(lab, pair[0], self.reads)
            return line_of(*(lab.run(conditions._replace(trace=True)) for conditions in pair))

        return Verdict(
            self.cause,
            f"The result follows {self.what}: two choices gave two results, {times} runs out of "
            f"{times} each.",
            culprit,
            Recipe(repeats=len(options), shake=(self.shake,)) if self.shake else Recipe(),
        )


@dataclass(frozen=True)
class Cures:
    """The result varies, and stops varying under one change."""

    cause: str | None  # None: a race, or an unordered sum, by the size of the difference
    what: str
    change: Callable[[Lab], Change]
    reads: str | None = None  # the change means nothing unless the test has a site of this kind

    def __call__(self, lab: Lab) -> Verdict | None:
        control, changed = lab.control, lab.base._replace(**self.change(lab))
        if not control.changes or changed == lab.base:
            return None
        if self.reads is not None and not lab.run(changed).sites.get(self.reads):
            return None
        cured = lab.sample(changed, lab.runs_to_trust)
        raised_before = any(each and each.error for each in (control.first, control.other))
        if cured.changes or (cured.first.error and not raised_before):
            return None
        # The control again: a state may have settled meanwhile, and a race's rate moves with load.
        if not lab.sample(lab.base, 2 * lab.runs_to_trust).changes:
            return None
        evidence = f"With {self.what}, {cured.runs:,} runs agree. Without, {control}."
        if self.cause is not None and self.reads is not None:
            reads = self.reads
            return Verdict(self.cause, evidence, lambda: _reading_site(lab, changed, reads))
        rounding = lab.difference is not None and lab.difference.rounding
        return Verdict("unordered-sum" if rounding else "race", evidence, lab.parting_by_chance)


def _reading_site(lab: Lab, pinned: Conditions, kind: str) -> str | None:
    def run(attempt: int, site: str | None) -> list[Trial]:
        return [lab.run(moved(pinned, attempt)._replace(odd_site=site))]

    return odd_site_out(lab, lab.run(pinned).sites[kind], run, lab.afford(lab.runs_to_trust))


def moved(pinned: Conditions, steps: int) -> Conditions:
    """The same things pinned, to other values."""
    entropy, start = pinned.entropy, pinned.clock_start
    return pinned._replace(
        entropy=None if entropy is None else entropy + steps,
        clock_start=None if start is None else start + steps % 8 * CLOCK_STEP,
    )


def comes_with_contention(lab: Lab) -> Verdict | None:
    if lab.control.changes or lab.base.contention:
        return None
    loaded = lab.sample(lab.base._replace(contention=True), lab.afford(lab.control.runs), events=3)
    if loaded.other is None or loaded.events < 3:
        return None
    quiet = lab.sample(lab.base, 3 * loaded.runs)
    if quiet.changes:
        return None
    pair = loaded.first, loaded.other
    return Verdict(
        "race",
        f"Under contention, {loaded}. Without, {quiet.runs:,} runs agree.",
        lambda: line_of(*pair),
        Recipe(repeats=4 * loaded.runs, shake=("contention",)),
    )


def by_size(lab: Lab) -> Verdict | None:
    """What is left once every other experiment has been made, and has shown nothing."""
    findings = lab.findings
    if findings.halted or not (lab.control.changes or findings.differed):
        return None
    if (findings.last.process and not lab.control.changes) or lab.difference is None:
        return None
    ruled_out = "Memory fill, OS entropy, the clock and fresh processes explain nothing"
    if lab.difference.rounding:
        evidence = f"The differences are of rounding size.\n{ruled_out}."
        return Verdict("unordered-sum", evidence, lab.parting_by_chance)
    if lab.difference.leaf.from_gpu:
        where = "it arises on the GPU"
    elif threads := lab.run(lab.base._replace(serial=True)).sites["threads"]:
        where = f"the test starts threads in {counted(len(threads), 'place')}"
    else:
        return None
    evidence = f"The difference is too large for rounding, and {where}.\n{ruled_out}."
    return Verdict("race", evidence, lab.parting_by_chance)
