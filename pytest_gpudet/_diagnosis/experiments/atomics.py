"""Find the ops whose emulated order or refusal fails a test.

We know each op that was reordered, so one need not vary on replay to be tried.
"""

from collections.abc import Sequence
from functools import partial

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import cures, locate, probes
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.experiments import ops
from pytest_gpudet._diagnosis.lab import Conclusion, Lab
from pytest_gpudet._diagnosis.subsets import each_alone
from pytest_gpudet._tracing.watch import VaryingOp

_RUNS = 6


def emulated_ops(lab: Lab) -> Conclusion | None:
    """Blame emulated ops, if the test repeats and passes without the emulation."""
    shaken = lab.findings.last.conditions
    if shaken.atomics is None or not lab.subject.has_ops:
        return None
    plain = lab.sample(shaken._replace(atomics=None), _RUNS)
    if plain.changes or plain.first.error:
        return None
    observed = lab.run(locate.filled(shaken).using(replay=True)).observed
    if observed is None or observed.emulation is None:
        return None
    evidence = [Fact.PASSES_IN_OWN_ORDER(runs=plain.runs)]
    if observed.refused:
        refused = locate.merged(map(Source, observed.refused))
        find = partial(cures.with_cures, lab, refused, shaken, (), Fact.CURES_ON_CUDA)
        return Conclusion(Cause.UNORDERED_SUM, evidence, find)
    replayed = {each.place: each for each in observed.varying}
    every = [
        replayed.get(place) or VaryingOp(place, 0, 0, True, basis)
        for place, basis in observed.emulation.places.items()
    ]
    if not (found := _reaching(lab, shaken, every)):
        return None
    return Conclusion(
        ops.cause_of(found),
        evidence,
        lambda: ops.sources(lab, found, shaken, every),
        probe=probes.Replay() if all(each.replays for each in found) else None,
    )


def _reaching(lab: Lab, shaken: Conditions, every: Sequence[VaryingOp]) -> list[VaryingOp]:
    """Return the ops whose order makes the test raise or differ, with all others frozen."""
    keys, most = list(dict.fromkeys(each.place.key for each in every)), lab.afford(4 * _RUNS)

    def shows(reordered: Sequence[object], runs: int = most) -> bool:
        conditions = shaken.using(frozen_ops=frozenset(keys).difference(reordered))
        trials = (lab.run(conditions._replace(atomics=number)) for number in range(runs))
        first = next(trials)
        return first.error is not None or any(each.result != first.result for each in trials)

    if not keys or shows((), _RUNS):
        return []
    likely = {each.place.key for each in every if each.replays}
    suspects = [[key] for key in keys if key in likely] + [[x for x in keys if x not in likely]]
    found = (key for each in suspects for key in each_alone(each, shows))
    reaching = set(lab.while_there_is_time(found, len(keys)))
    return [each for each in every if each.place.key in reaching]
