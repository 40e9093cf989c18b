"""A failure that looks like one already diagnosed needs only that one's probe."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_gpudet._diagnosis import cures
from pytest_gpudet._diagnosis.diagnosis import IN_PROCESSES, Diagnosis, Probe, Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Lab
from pytest_gpudet._diagnosis.probes import After, Always, Hashing


class Precedent(NamedTuple):
    test: str
    diagnosis: Diagnosis


def confirm(lab: Lab, precedents: Sequence[Precedent]) -> Diagnosis | None:
    """Return a precedent's diagnosis, if a probe of this test shows the same sources."""
    by_probe: dict[Probe, list[Precedent]] = {}
    for each in precedents:
        if each.diagnosis.probe is not None:
            by_probe.setdefault(each.diagnosis.probe, []).append(each)
    for probe in sorted(by_probe, key=lambda x: isinstance(x, After | Always | Hashing)):
        alike = by_probe[probe]
        found = probe(lab, {x for each in alike for x in _origins(each.diagnosis.sources)})
        for each in alike if found is not None else ():
            sources = each.diagnosis.sources
            if _origins(found or ()) == _origins(sources) and cures.holds_here(lab, sources):
                return _like(each, found or [])
    return None


def _origins(sources: Iterable[Source]) -> set[object]:
    return {each.place.origin for each in sources}


def _like(precedent: Precedent, found: Sequence[Source]) -> Diagnosis:
    known = precedent.diagnosis
    theirs = {each.place.origin: each for each in known.sources}
    pairs = ((each, theirs[each.place.origin]) for each in found)
    sources = tuple(ours._replace(remedy=x.remedy, script=x.script) for ours, x in pairs)
    evidence = [Fact.CONFIRMED(test=precedent.test)]
    if any(each.remedy for each in sources):
        evidence.append(Fact.TRIED_THERE())
    if isinstance(known.probe, Hashing):  # the hash seeds that show it follow from each test's seed
        known = replace(known, recipe=IN_PROCESSES)
    return replace(known, sources=sources, evidence=tuple(evidence), like=precedent.test)
