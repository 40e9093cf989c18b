"""Cheap experiments that tell whether a failure has the same cause and source as an earlier one.

A conclusion names the probe that suits it. Each probe makes a few runs of the new test, and gives
the sources that it sees there, or None if the cause is not at work.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions, moved
from pytest_gpudet._diagnosis import locate
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.lab import Lab, varies
from pytest_gpudet._runs.reruns import rerun
from pytest_gpudet._runs.trials import Trial

Change = tuple[tuple[str, Any], ...]
"""Fields of `Conditions`, with their values."""

_PINS: dict[str, dict[str, Any]] = {
    "entropy": {"entropy": 0, "children": True},
    "clock": {"children": True},
    "listing": {"listing": 0},
    "memory": {"gpu_fill": 255, "host_fill": 255, "fill_ops": True},
}
_RERUNS = 6


def _base(lab: Lab) -> Conditions:
    return lab.findings.last.conditions


@dataclass(frozen=True)
class Reading:
    """Probe: the test repeats when pinned, and changes only with the suspect lines' readings."""

    kind: str

    def __call__(self, lab: Lab, suspects: Collection[object]) -> list[Source] | None:
        pinned = _base(lab)._replace(**_PINS[self.kind])
        if self.kind == "memory":
            pinned = pinned.using(perturbed_fill=0)
        elif self.kind == "clock":
            pinned = moved(pinned._replace(clock_start=lab.now), 0)
        first = lab.run(pinned.using(describe_sites=True))
        places = first.sites.get(self.kind, {})

        def moves(*odd: str) -> bool:
            trial = lab.run(pinned.using(perturbed_lines=frozenset(odd)), first)
            return lab.view([trial]) != lab.view([first])

        found = [site for site, place in places.items() if place.origin in suspects and moves(site)]
        others = places.keys() - found
        if not found or moves(*others) or moves(*others):  # twice, in case it varies by chance
            return None
        return [Source(places[site]) for site in found]


@dataclass(frozen=True)
class Replay:
    """Probe: ops vary on replay, and the test repeats with those frozen."""

    def __call__(self, lab: Lab, suspects: Collection[object]) -> list[Source] | None:
        if not (lab.varies and lab.subject.has_ops):
            return None
        observed = lab.run(locate.filled(_base(lab)).using(replay=True)).observed
        places = [each.place for each in observed.varying] if observed else []
        if not places or any(each.origin not in suspects for each in places):
            return None
        if lab.sample(_base(lab).using(frozen_ops=frozenset(x.key for x in places)), 3).changes:
            return None
        return locate.merged(map(Source, places))


@dataclass(frozen=True)
class Parting:
    """Probe: two traced runs, with all else pinned, diverge at the suspect line."""

    changes: tuple[Change, Change] = ((), ())  # if these differ, the test must repeat under each
    others: frozenset[object] = frozenset()  # the diagnosed test's `other_suspects`
    exactly: bool = False  # those were never cleared, so a test with fewer may have a plainer cause

    def __call__(self, lab: Lab, suspects: Collection[object]) -> list[Source] | None:
        if not lab.varies or lab.findings.last.process:
            return None
        one, other = (locate.traced(_base(lab)._replace(**dict(x)), lab.now) for x in self.changes)
        if max(one.device, other.device) >= lab.subject.schedule.devices:
            return None
        others = other_suspects(lab)
        if not others <= self.others or (self.exactly and others != self.others):
            return None
        first = lab.run(one)
        if one != other and lab.run(one, first).result != first.result:
            return None
        return locate.sources(lab, locate.compared(first, lab.run(other, first))) or None


def other_suspects(lab: Lab) -> frozenset[object]:
    """Return the places where a second fault could lie, which two traced runs would not show."""
    pinned = locate.traced(_base(lab), lab.now)._replace(children=True)
    pinned = pinned.using(trace=False, describe_sites=True)
    trial = lab.run(pinned.using(perturbed_fill=0, replay=lab.subject.has_ops))
    places = [each.place for each in trial.observed.varying] if trial.observed else []
    for kind in _PINS:
        found = trial.sites.get(kind, {}).values()
        places += [each for each in found if kind != "memory" or "empty" in (each.op or "")]
    return frozenset(each.origin for each in places)


@dataclass(frozen=True)
class Hashing:
    """Probe: two fresh processes with different hash seeds diverge at the suspect line."""

    seeds: tuple[int, int]

    def __call__(self, lab: Lab, suspects: Collection[object]) -> list[Source] | None:
        if lab.findings.last.process is None:
            return None
        runs = [locate.traced(_base(lab), lab.now)] * 2
        a, b = (lab.fresh(lab.process(hash_seed=seed), runs) for seed in self.seeds)
        if varies(a) or varies(b):
            return None
        return locate.sources(lab, locate.compared(a[0], b[0])) or None


@dataclass(frozen=True)
class After:
    """Probe: in fresh processes, it raises after these tests and passes alone."""

    before: tuple[str, ...]

    def __call__(self, lab: Lab, suspects: Collection[object]) -> list[Source] | None:
        if lab.varies or not {*lab.subject.history, *lab.subject.modules} >= set(self.before):
            return None
        raises = _in_fresh_process(lab, self.before).error and not _in_fresh_process(lab).error
        return [] if raises else None


@dataclass(frozen=True)
class Always:
    """Probe: it raises the same error from the same line, at other seeds and in a fresh process."""

    crash: str

    def __call__(self, lab: Lab, suspects: Collection[object]) -> list[Source] | None:
        if lab.varies or lab.subject.crash != self.crash:
            return None
        seen = rerun(lab.run, lab.subject.schedule, lab.findings, _RERUNS)
        failures = sum(each.failures for each in (seen.same_seed, seen.other_seeds) if each)
        always = failures == _RERUNS and not seen.varies
        return [] if always and _in_fresh_process(lab).error else None


def _in_fresh_process(lab: Lab, before: tuple[str, ...] = ()) -> Trial:
    return lab.fresh(lab.process(before=before), [_base(lab)])[0]
