"""Rule out several experiments together, since each fresh process takes a second or more."""

from collections.abc import Iterator, Sequence
from itertools import chain

from pytest_gpudet._conditions.conditions import moved
from pytest_gpudet._conditions.memory import NO_SMALL_BLOCK_CACHE
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import from_runs
from pytest_gpudet._diagnosis.experiments.fresh_process import BLOCKING, WORKSPACE, ReadOnce
from pytest_gpudet._diagnosis.experiments.state import first_run_draws_more
from pytest_gpudet._diagnosis.lab import Conclusion, Experiment, Lab, once, results, varies
from pytest_gpudet._runs.schedule import FILLS
from pytest_gpudet._runs.trials import Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed

_PROCESSES = 4  # further ones, which must fail as this one does
_ENV = {**NO_SMALL_BLOCK_CACHE, **WORKSPACE, **BLOCKING}  # what the screened experiments set


def begin_imports(lab: Lab) -> None:
    """Start the imports of the fresh processes' parents, beside the experiments in this process.

    That is not done for an intermittent fault, since its rate may change with the load.
    """
    if lab.control().is_by_chance:
        return
    will_screen = lab.so_far(Lab.first_run_is_odd) and not first_run_draws_more(lab)
    lab.expect([lab.process(), lab.process(env=_ENV)] if will_screen else [lab.process()])


class Screened:
    """Experiments that run only if all of their changes together affect the result."""

    def __init__(self, *rows: Experiment, then: Sequence[Experiment]) -> None:
        """`then` are tried after `rows`. None is tried if every process fails alike."""
        self._rows, self._then = rows, then

    def __call__(self, lab: Lab) -> Conclusion | None:
        if not (lab.varies or passing_elsewhere(lab)):
            return None
        is_settled = lab.findings.last.process or lab.so_far(Lab.fresh_controls)
        if lab.varies and not (is_settled or first_run_draws_more(lab)):
            lab.expect([lab.process(), lab.process(env=_ENV)])
        if lab.forks and not _shows_in_forks(lab):
            lab.stop_forking()
        found = (row(lab) for row in chain(self._rows_to_try(lab), self._then))
        return next(filter(None, found), None)

    def _rows_to_try(self, lab: Lab) -> Iterator[Experiment]:
        is_steady = not any(map(varies, lab.fresh_controls()))
        # Entropy or a time that is read once would make two processes' sequences differ.
        a, b = map(results, lab.fresh_controls())
        if is_steady or a != b:
            yield from (row for row in self._rows if isinstance(row, ReadOnce))
        if is_steady or (not first_run_draws_more(lab) and self._is_cured(lab)):
            yield from (row for row in self._rows if not isinstance(row, ReadOnce))

    def _is_cured(self, lab: Lab) -> bool:
        control = max(lab.fresh_controls(), key=varies)
        runs = [lab.base()._replace(host_fill=FILLS[0])] * len(control)
        trials = lab.fresh(lab.process(env=_ENV), runs)
        return not varies(trials) or (varies(control[1:]) and not varies(trials[1:]))


def _shows_in_forks(lab: Lab) -> bool:
    """Return True if two forks disagree, or both vary just as this process did."""
    a, b = map(results, lab.fresh_controls())
    first, last = lab.findings.first.result, lab.findings.last.result
    return a != b or (first != last and a[0] == first and last in a)


@once
def passing_elsewhere(lab: Lab) -> Trial | None:
    """For a test that always fails in this process, return a passing run from another."""
    here, findings = lab.control().first, lab.findings

    def passing(trials: list[Trial]) -> Trial | None:
        return next((each for each in trials if lab.view([each]) != lab.view([here])), None)

    def changed(n: int) -> Process:
        start = moved(lab.simulated_clock()._replace(entropy=0), n)
        return lab.apart(hash_seed=hash_seed(findings.seed, n), env=_ENV, start=start)

    # If rounding or the seed explains the failure, one other interpreter that repeats it is enough.
    is_explained = lab.subject.is_rounding or from_runs(findings).cause == Cause.SEED_DEPENDENT
    if is_explained and lab.alone()[-1].result == here.result:
        return None
    # This comes before the others' imports, beside which a run with OpenMP threads would crawl.
    if found := passing(lab.alone()):
        return found
    lab.expect(processes := [changed(n + 1) for n in range(_PROCESSES)])
    runs = [lab.base()._replace(host_fill=byte) for byte in FILLS[:3]]
    elsewhere = (passing(lab.fresh(each, runs)) for each in processes)
    found = next(filter(None, elsewhere), None)
    lab.expect([])
    return found
