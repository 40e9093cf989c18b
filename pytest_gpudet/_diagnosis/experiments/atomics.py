"""Find the ops whose emulated order, or emulated refusal, makes a test fail in every run."""

from pytest_gpudet._diagnosis import locate, remedies
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.experiments import ops
from pytest_gpudet._diagnosis.lab import Conclusion, Lab

_RUNS = 6


def only_when_emulated(lab: Lab) -> Conclusion | None:
    """Blame the emulated ops, if the test passes in the CPU's own order and not in others."""
    shaken = lab.findings.last.conditions
    if shaken.atomics is None or not lab.subject.has_ops or lab.findings.last.error is None:
        return None
    plain = lab.sample(shaken._replace(atomics=None), _RUNS)
    if plain.changes or plain.first.error:
        return None
    if (observed := lab.run(locate.filled(shaken).using(replay=True)).observed) is None:
        return None
    evidence = [Fact.PASSES_IN_OWN_ORDER(runs=plain.runs)]
    if observed.refused:
        refused = [Source(each, remedy=(Fact.REFUSED_ON_CUDA(),)) for each in observed.refused]
        return Conclusion(
            Cause.UNORDERED_SUM,
            evidence,
            lambda: list(map(remedies.with_replacement, locate.merged(refused))),
            direct=True,
        )
    varying = [each for each in observed.varying if each.emulated]
    keys = frozenset(each.place.key for each in varying)

    def fails_but_for(frozen: frozenset[object], runs: int) -> bool:
        turns = (shaken._replace(atomics=n).using(frozen_ops=frozen) for n in range(runs))
        return any(lab.run(each).error for each in turns)

    if not keys or fails_but_for(keys, _RUNS):
        return None
    runs = lab.afford(4 * _RUNS)
    if not (reaching := {key for key in keys if fails_but_for(keys - {key}, runs)}):
        return None
    found = [each for each in varying if each.place.key in reaching]
    return Conclusion(
        ops.cause_of(found), evidence, lambda: ops.sources(lab, found, shaken, varying), direct=True
    )
