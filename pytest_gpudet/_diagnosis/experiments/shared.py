"""Faults within one process that need no device: a shared generator, and a set of objects."""

from pytest_gpudet._conditions.draws import BESIDE_THREAD, IN_THREAD
from pytest_gpudet._diagnosis import locate, probes
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.experiments.in_process import cured_runs
from pytest_gpudet._diagnosis.lab import Conclusion, Lab
from pytest_gpudet._runs.trials import Trial

_WATCHED_RUNS = 3  # since a thread may end before a line that it usually races with


def shared_generator(lab: Lab) -> Conclusion | None:
    """Test whether threads race for a global generator, by giving each a stream of its own."""
    if not (lab.control().changes and lab.starts_threads()):
        return None
    apart, shared = (lab.base()._replace(thread_streams=each) for each in (True, False))
    trials = [lab.run(apart.using(describe_sites=True)) for _ in range(_WATCHED_RUNS)]
    kinds = (kind for trial in trials for kind, places in trial.sites.items() if places)
    names = sorted({x.removeprefix(IN_THREAD) for x in kinds if x.startswith(IN_THREAD)})
    if not names or (runs := cured_runs(lab, apart, shared)) is None:
        return None
    what = f"a separate {' and '.join(names)} generator for each thread"
    evidence = [Fact.CURED(what=what, runs=runs, **lab.control().counts)]
    sources = [each for name in names for each in _draws(trials, name)]
    return Conclusion(Cause.RACE, evidence, lambda: sources, steady=apart)


def _draws(trials: list[Trial], name: str) -> list[Source]:
    found: dict[str, Source] = {}
    kinds = (
        (IN_THREAD, Fact.DRAWS_IN_THREAD(name=name), Fact.OWN_GENERATOR()),
        (BESIDE_THREAD, Fact.DRAWS_BESIDE_THREAD(name=name), Fact.MAY_STAY()),
    )
    for kind, seen, remedy in kinds:
        for trial in trials:
            for line, place in trial.sites.get(kind + name, {}).items():
                if not (place.op or "").endswith(("seed", "state")):  # these hold NumPy's lock too
                    found.setdefault(line, Source(place, evidence=(seen,), remedy=(remedy,)))
    return list(found.values())


def set_by_address(lab: Lab) -> Conclusion | None:
    """Test whether runs in this process first differ where a line goes through a set of objects."""
    comparison = locate.traced_by_chance(lab)
    if comparison is None or not any(each.kind == "address" for each in comparison.suspects()[:1]):
        return None
    control = lab.control()
    evidence = [Fact.VARIES_HERE(changes=control.changes, runs=control.runs)]
    found = Conclusion(Cause.HASH_ORDER, evidence, lambda: locate.by_chance(lab))
    return found._replace(probe=probes.Parting())
