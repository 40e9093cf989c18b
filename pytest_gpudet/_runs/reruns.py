"""Rerun a failed test, to learn how often it fails and whether its seed is to blame."""

from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import SeedTally, Tally, runs_to_see
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import Halt, Runner
from pytest_gpudet._seeding.seeds import derive, nth_seed

_ENOUGH = 100  # reruns that all failed
_MOST_REPEATS = 10_000  # in a reproduce command


def rerun(run: Runner, schedule: Schedule, findings: Findings, limit: int) -> None:
    """Take turns between the failing seed and others, so that a halt leaves some of each."""
    same, others = Tally(), findings.other_seeds or SeedTally()
    swept_runs, swept_failures = others.runs, others.failures
    # A test that failed by differing can only fail again in a pair of runs.
    pattern = [findings.first, findings.last] if findings.differed else [findings.last]
    start = derive(findings.seed, "reruns")

    def at_same_seed() -> None:
        trial = run(schedule.conditions(findings.seed, findings.runs + same.runs), findings.first)
        if not trial.skipped:
            findings.varies |= trial.result != findings.first.result
        same.runs += 1
        same.failures += trial.fails(findings.first)

    def at_another_seed() -> None:
        seed, reference, failures = nth_seed(start, others.seeds), None, 0
        for model in pattern:
            trial = run(findings.at_seed(model, seed), reference)
            failures += trial.fails(reference)
            reference = reference or trial
        others.add(seed, len(pattern), failures)

    try:
        while (done := same.runs + (elsewhere := others.runs - swept_runs)) < limit:
            if done >= _ENOUGH and same.failures + others.failures - swept_failures == done:
                break
            if elsewhere < same.runs and done + len(pattern) <= limit:
                at_another_seed()
            else:
                at_same_seed()
    except Halt as halt:
        findings.halted = str(halt)
    except KeyboardInterrupt:
        findings.interrupt()

    findings.same_seed = same if same.runs else None
    findings.other_seeds = others if others.runs else None
    findings.cause = _cause(findings, same, others)
    if findings.varies and findings.last.process is None and same.runs:
        # The failure itself is one more sample. Two runs are the fewest that can differ.
        needed = runs_to_see(same.failures + 1, same.runs + findings.runs) + 1
        findings.recipe.repeats = min(needed, _MOST_REPEATS) if same.failures else 0


def _cause(findings: Findings, same: Tally, others: SeedTally) -> str:
    if findings.varies:
        return "nondeterministic"
    if not same.failures or not others.seeds:
        return "inconclusive"
    return "always-fails" if len(others.failing_seeds) == others.seeds else "seed-dependent"
