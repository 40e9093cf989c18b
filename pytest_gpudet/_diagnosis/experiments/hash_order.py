"""Test whether the result depends on PYTHONHASHSEED.

Each process here has its own interpreter. Forks of one parent share its addresses as well as its
hash seed, so their agreement would not distinguish the two.
"""

import functools

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import locate, probes
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Recipe, Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.experiments.screen import passing_elsewhere
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, processes_to_trust
from pytest_gpudet._runs.trials import Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed

_MOST_SEEDS = 16
_DIRECT = Fact.GOES_THROUGH_SET, Fact.REORDERS, Fact.CALLS_HASH


def if_likely(lab: Lab) -> Conclusion | None:
    """Test for hash order before all else, if only a process with another hash seed failed."""
    last, same = lab.findings.last, lab.findings.same_seed
    if last.process is None or (same and same.failures):
        return None
    # Compare with the hash seed that the reproduce command will use, whose result we need anyway.
    if (seed := hash_seed(lab.findings.seed, 0)) == _seed(last):
        seed = lab.subject.hash_seed
    process = lab.process(hash_seed=seed)
    lab.expect([process, _again(lab, last), lab.apart(hash_seed=seed)])
    [other] = lab.fresh(process, [last.conditions])
    return _confirm(lab, other, last) if other.result != last.result else None


def by_search(lab: Lab) -> Conclusion | None:
    """Look for a hash seed whose result differs from the control's."""
    findings = lab.findings
    if lab.control().changes or lab.processes_differ or (lab.varies and not findings.last.process):
        return None
    seeds = [hash_seed(findings.seed, n) for n in range(_MOST_SEEDS)]
    if findings.last.process is None:
        if (other := passing_elsewhere(lab)) is None:
            return None
        if (seed := _seed(other)) != lab.subject.hash_seed:
            seeds = [seed]  # other things differed there too, so test this seed alone
    control = lab.alone()[0]
    lab.expect(processes := [lab.apart(hash_seed=each) for each in seeds])
    trials = (lab.fresh(each, [control.conditions])[0] for each in processes)
    other = next((each for each in trials if each.result != control.result), None)
    return _confirm(lab, control, other) if other else None


def _seed(trial: Trial) -> int:
    assert trial.process is not None
    return trial.process.hash_seed


def _again(lab: Lab, trial: Trial) -> Process:
    """Describe a process that has a trial's hash seed, but does not share its interpreter."""
    assert trial.process is not None
    return (lab.apart if trial.process.parent == 0 else lab.process)(hash_seed=_seed(trial))


def _confirm(lab: Lab, a: Trial, b: Trial) -> Conclusion | None:
    """Conclude hash order if further processes give each of these results at its hash seed."""
    pair, conditions = (_seed(a), _seed(b)), a.conditions
    first = dict(zip(pair, (a, b), strict=True))
    made = {(_seed(each), conditions): each for each in (a, b)}
    most = processes_to_trust([lab.findings.first, a, b])
    further = [lab.apart(n, hash_seed=each) for n in range(2, most) for each in pair]

    def run(process: Process, *runs: Conditions) -> Trial:
        trials = lab.fresh(process, runs)
        made.update(((process.hash_seed, x), y) for x, y in zip(runs, trials, strict=False))
        return trials[0]

    def agree(some: list[Process], *more: Conditions) -> bool:
        lab.expect(some)
        return all(run(x, conditions, *more).result == first[x.hash_seed].result for x in some)

    def at(seed: int, given: Conditions) -> Trial:
        return made.get((seed, given)) or run(lab.apart(hash_seed=seed), given)

    @functools.cache
    def sources() -> list[Source]:
        return locate.between(lab, lambda which, change: at(pair[which], change(conditions)))

    is_confirmed = agree([_again(lab, a), _again(lab, b)], locate.traced(conditions, lab.now))
    # Chance is ruled out if the traces first differ at a line that uses a set or calls hash().
    is_seen = is_confirmed and any(x.fact in _DIRECT for y in sources()[:1] for x in y.evidence)
    is_confirmed = is_seen or (is_confirmed and agree(further))
    lab.expect([])
    if not is_confirmed:
        return None
    if raising := next((trial for trial in (a, b) if trial.error), None):
        recipe = Recipe(process=lab.process(hash_seed=_seed(raising)))
    else:  # the reproduce command needs a hash seed that disagrees with its fresh process
        result = at(hash_seed(lab.findings.seed, 0), conditions).result
        recipe = Recipe(processes=1, process=lab.process(hash_seed=pair[a.result == result]))
    evidence = [Fact.FOLLOWS_HASH(one=pair[0], other=pair[1], times=2 if is_seen else most)]
    return Conclusion(Cause.HASH_ORDER, evidence, sources, recipe, probe=probes.Hashing(pair))
