"""Rerun a failed test, to learn how often it fails and whether its seed is to blame."""

from copy import deepcopy
from dataclasses import replace

from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import SeedTally, Tally
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import Halt, Runner
from pytest_gpudet._seeding.seeds import derive, nth_seed

_ENOUGH = 100  # reruns that all failed
_PLAIN = 5  # failures that give a rate to within a factor of about two
_IN_A_ROW = 3  # failures of a test that varies, after which it plainly fails most of the time


def rerun(
    run: Runner, schedule: Schedule, findings: Findings, limit: int, *, briefly: bool = False
) -> Findings:
    """Alternate between the failing seed and others, so that stopping early leaves some of each.

    `briefly` is for reruns that experiments will follow. They stop once it is clear that the test
    varies, and roughly how often. If it keeps failing in the same way at its own seed, only the
    other seeds continue.
    """
    same, others = Tally(), deepcopy(findings.other_seeds) or SeedTally()
    swept_runs, swept_failures, varies = others.runs, others.failures, findings.varies
    # A test that failed by differing can only fail again in a pair of runs.
    pattern = [findings.first, findings.last] if findings.differed else [findings.last]
    start = derive(findings.seed, "reruns")

    def at_same_seed() -> None:
        nonlocal varies
        trial = run(schedule.conditions(findings.seed, findings.runs + same.runs), findings.first)
        is_other_error = trial.process is None and trial.error != findings.first.error
        varies |= not trial.skipped and (trial.result != findings.first.result or is_other_error)
        same.runs += 1
        same.failures += trial.fails(findings.first)

    def at_another_seed() -> None:
        seed, reference, failures = nth_seed(start, others.seeds), None, 0
        for model in pattern:
            entropy = None if model.conditions.entropy is None else seed
            trial = run(model.conditions._replace(seed=seed, entropy=entropy), reference)
            failures += trial.fails(reference)
            reference = reference or trial
        others.add(seed, len(pattern), failures)

    def has_a_rate() -> bool:
        if findings.last.process and not same.failures:  # the experiments' control goes on looking
            return same.runs >= _PLAIN
        is_usual = same.failures == same.runs >= _IN_A_ROW
        return is_usual or same.failures >= _PLAIN or same.runs >= limit // 2

    try:
        while (done := same.runs + (elsewhere := others.runs - swept_runs)) < limit:
            if done >= _ENOUGH and same.failures + others.failures - swept_failures == done:
                break
            if briefly and varies and has_a_rate():
                break
            is_steady = briefly and not varies and same.failures == same.runs >= _PLAIN
            if is_steady and elsewhere >= limit // 2:
                break
            # Where one seed gives two results, other seeds cannot change the cause.
            lags = elsewhere < (min(same.runs, 1) if briefly and varies else same.runs)
            if (is_steady or lags) and done + len(pattern) <= limit:
                at_another_seed()
            else:
                at_same_seed()
    except Halt as halt:
        findings = replace(findings, halted=str(halt))
    except KeyboardInterrupt:
        findings = findings.interrupt()
    findings = replace(findings, varies=varies, reran=True, same_seed=same if same.runs else None)
    return replace(findings, other_seeds=others if others.runs else None)
