"""Run a test as its schedule says: at one seed, or at many."""

from collections.abc import Callable
from dataclasses import replace

from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import SeedTally, Tally
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Runner, Trial
from pytest_gpudet._seeding.seeds import hash_seed, nth_seed


def repeat(
    run: Runner, fresh: FreshRunner, schedule: Schedule, seed: int, *, last: bool = False
) -> Findings:
    """Stop at the first run that fails, differs or skips."""
    total = schedule.runs + schedule.processes

    def attempt(index: int, reference: Trial | None) -> Trial:
        if index < schedule.runs:
            is_last = last and index == total - 1
            conditions = schedule.conditions(seed, index)
            if reference is not None and schedule.has_lag(index):
                from pytest_gpudet._runs.lag import run_lagging

                return run_lagging(run, conditions, reference, last=is_last)
            return run(conditions, reference, last=is_last)
        process = Process(hash_seed(seed, index - schedule.runs), listing=schedule.shared_listing)
        conditions = schedule.conditions(seed, 0)
        try:
            return fresh(process, [conditions], reference)[0]
        except Halt as halt:  # a run that proves nothing must not pass
            return Trial(conditions, error=str(halt), void=True, process=process)

    first = trial = attempt(0, None)
    runs, failed = 1, first.fails(None)
    differed = None
    while runs < total and not failed and not trial.skipped:
        trial = attempt(runs, first)
        runs, failed = runs + 1, trial.fails(first)
        if failed and trial.error is None and schedule.may_differ:
            differed, failed = differed or (trial, runs), False
    if differed and not failed:
        (trial, runs), failed = differed, True
    return Findings(first, trial, runs, failed, varies=failed and runs > 1 and not trial.void)


def sweep(
    run: Runner,
    fresh: FreshRunner,
    schedule: Schedule,
    seed: int,
    count: int,
    *,
    last: bool = True,
    goes_on: Callable[[SeedTally], bool] = lambda tally: True,
) -> Findings:
    """Try `count` seeds, the test's own first. The findings are those of the first that fails.

    `last`: if all of these runs pass, no other will follow. `goes_on` is asked before each further
    seed, and is given the tally of the further seeds so far.
    """
    findings = repeat(run, fresh, schedule, seed, last=last and count == 1)
    if count == 1:
        return findings
    tally, unexpected = SeedTally(), SeedTally()

    def weight(found: Findings) -> int:
        """An xfail must not hide a failure at another seed, nor a difference an error."""
        is_excused = found.differed and schedule.may_differ
        return 0 if not found.failed else 1 if found.xfailed else 2 if is_excused else 3

    try:
        for n in range(1, count):
            if not goes_on(tally):
                break
            other = repeat(run, fresh, schedule, nth_seed(seed, n))
            tally.add(other.seed, other.runs, other.failed)
            unexpected.add(other.seed, other.runs, other.failed and not other.xfailed)
            own, findings = findings, max(findings, other, key=weight)
            is_first_error = not (own.failed or other.xfailed) and other.first.error
            if is_first_error and (again := _not_of_seed(run, fresh, own, other.first, tally.runs)):
                return again
    except Halt as halt:
        findings = replace(findings, halted=str(halt))
    except KeyboardInterrupt:
        if not findings.failed:
            raise
        findings = findings.interrupt()
    tally = tally if findings.xfailed else unexpected
    return replace(findings, other_seeds=tally if tally.runs else None)


def _not_of_seed(
    run: Runner, fresh: FreshRunner, passed: Findings, failure: Trial, since: int
) -> Findings | None:
    """Blame earlier runs if a seed that had passed now fails, and the failing one passes alone."""
    if run(conditions := passed.first.conditions, passed.first).error != failure.error:
        return None
    try:
        if fresh(Process(hash_seed(passed.seed, 0)), [failure.conditions])[0].error:
            return None  # its failure may have spoiled a shared fixture
    except Halt:
        return None
    last = replace(failure, conditions=conditions)  # only a first failure has a traceback
    runs, same = passed.runs + since, Tally(runs=1, failures=1)
    return Findings(passed.first, last, runs, failed=True, varies=True, same_seed=same)
