"""What a failure says. Pure functions from findings to text."""

import textwrap

from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import Tally, describe_rate

REMEDIES = {
    "always-fails": "Its seed plays no part. Debug it as any other failure.",
    "seed-dependent": "Some inputs break it: they reach a bug, or a tolerance is too tight.",
    "nondeterministic": "Something other than the seed reaches the result.",
    "order-dependent": "Have the earlier test put back what it changes, best with a fixture.",
    "unseeded-entropy": "Give that generator a seed, such as gpudet.seed.",
    "clock": "Pass the time in, or keep it out of seeds and results.",
    "hidden-state": "A generator or cache outlives the seeding. Reset it, or use a seeded one.",
    "first-run": "Something is set up on first use. Do that before seeding, or draw nothing in it.",
    "hash-order": "Sort the set before using its order, and keep hash() out of seeds.",
    "process-dependent": "Usually autotuning or addresses. Fix the choice, or sort by a real key.",
    "uninitialized-memory": "It reads memory that it never wrote. Write all of it, or use zeros.",
    "unordered-sum": "Usually float atomics. Sum in a fixed order: sort, then reduce by segment.",
    "race": "Add the missing wait, barrier or lock; compute-sanitizer can check a kernel.",
    "cublas-workspace": "Set CUBLAS_WORKSPACE_CONFIG=:4096:8 before CUDA starts.",
    "device-dependent": "Seed every device alike, and look for state that is kept for each device.",
    "thread-count": "Reduce in chunks of a fixed size, or fix the number of threads.",
    "listing-order": "Sort the folder's listing.",
    "inconclusive": "Allow more reruns, or more time with --gpudet-budget.",
}
_SEEDS_SHOWN = 8


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def objection(findings: Findings, total: int, first_device: str | None, device: str | None) -> str:
    """For a run that gave other values, or that failed in a fresh process."""
    last = findings.last
    run = f"Run {findings.runs:,} of {total:,}"
    if last.process is not None:
        run += f", in a fresh process with PYTHONHASHSEED={last.process.hash_seed},"
    if last.error is not None:
        return f"{run} failed.\n\n{textwrap.indent(last.error, '  ')}"
    from pytest_gpudet._values.difference import describe

    where = device if device == first_device else f"{first_device} then {device}"
    headline = f"{run} differs from run 1 at the same seed{f' ({where})' if where else ''}."
    return f"{headline}\n\n{describe(findings.first.values, last.values)}"


def raised_in(findings: Findings, total: int, device: str | None) -> str:
    where = f" on {device}" if device else ""
    earlier = " The runs before it passed, at the same seed." * (findings.runs > 1)
    return f"This was run {findings.runs:,} of {total:,}{where}.{earlier}"


def inquiry(findings: Findings, culprit: str | None, swept: bool) -> list[str]:
    """The cause, its evidence and its remedy."""
    same, others, lines = findings.same_seed, findings.other_seeds, []
    if same:
        rate, tried = describe_rate(same.failures, same.runs), counted(same.runs, "rerun")
        lines.append(f"At this seed, {same.failures:,} of {tried} failed ({rate}).")
    if others:
        failing = others.failing_seeds
        rate = describe_rate(len(failing), others.seeds)
        tried = counted(others.seeds, "further seed" if swept else "other seed")
        lines.append(f"Of {tried}, {len(failing):,} failed ({rate}).")
        if 0 < len(failing) < others.seeds:
            more = ", ..." * (len(failing) > _SEEDS_SHOWN)
            lines.append(f"Failing seeds: {', '.join(map(str, failing[:_SEEDS_SHOWN]))}{more}")
    lines += findings.evidence
    lines += filter(None, [findings.halted])
    if findings.cause is None:
        return lines
    remedy = REMEDIES[findings.cause]
    if findings.cause == "nondeterministic" and not findings.evidence:
        remedy += " --gpudet-diagnose looks for what."
    origin = f", {'after' if findings.cause == 'order-dependent' else 'from'} {culprit}"
    heading = f"Cause: {findings.cause}{origin if culprit else ''}"
    return [heading, *(f"  {line}" for line in [*lines, remedy]), ""]


def verification(tries: Tally) -> str:
    if tries.runs == 0:
        return "  Not verified: no time was left to try it."
    count = f"{tries.failures} of {tries.runs} {'try' if tries.runs == 1 else 'tries'}"
    return f"  {'Verified' if tries.failures else 'Not verified'}: it failed in {count}."
