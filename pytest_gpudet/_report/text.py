"""The text under a failure in the terminal."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_gpudet._report import atomics, parting
from pytest_gpudet._report.result import BaselineCheck, FailedRun, Result, TraceCheck
from pytest_gpudet._report.words import footer, reproduce
from pytest_gpudet._values.phrases import counted

if TYPE_CHECKING:
    from pytest_gpudet._diagnosis.causes import Cause
    from pytest_gpudet._diagnosis.diagnosis import Diagnosis, Source

_SEEDS_SHOWN = 8
_FROM_RERUNS = "always-fails", "seed-dependent", "nondeterministic", "inconclusive"


def objection(result: Result) -> str | None:
    """Return why a test fails although none of its runs in this process raised."""
    run = result.failed_run
    if run is not None and (run.comparison or run.error is not None):
        return _failed_run(run, brief=result.culprit is not None)
    if (trace := result.trace) is not None and trace.fails and not trace.has_raised:
        return _against(trace)
    if result.baseline is not None and result.baseline.mismatches:
        return _baseline(result.baseline)
    if result.sanitizer_found_fault:
        return "The test passes, but compute-sanitizer found a fault in a kernel."
    if result.lacks_values:
        return (
            "The test has no values to compare, but --gpudet-values=required is set. "
            "Return or record what it computes."
        )
    return None


def _failed_run(run: FailedRun, *, brief: bool) -> str:
    subject = f"Run {run.number:,} of {run.total:,}"
    if run.reseeded:
        subject += ", with other seeds for the global generators,"
    elif run.hash_seed is not None:
        subject += f", in a fresh process with PYTHONHASHSEED={run.hash_seed},"
    if run.comparison is None:
        verb = "could not run" if run.void else "failed"
        return f"{subject} {verb}.\n\n{textwrap.indent(run.error or '', '  ')}"
    from pytest_gpudet._report.differences import describe

    where = (
        run.device if run.device == run.first_device else f"{run.first_device} then {run.device}"
    )
    seed = "" if run.reseeded else " at the same seed"
    headline = f"{subject} differs from run 1{seed}{f' ({where})' if where else ''}."
    return f"{headline}\n\n{describe(run.comparison, brief=brief)}"


def _baseline(check: BaselineCheck) -> str:
    if check.needs_all_values:
        return (
            f"The test gave no values to compare with {check.file}. That baseline was stored with "
            "--gpudet-values=all, so pass that flag here too."
        )
    changed = "changed:" if check.changes else "not changed."
    lines = [
        f"The values differ from the baseline in {check.file}.\n",
        *(f"  {line}" for line in check.mismatches),
        f"\nSince it was written, the environment has {changed}",
        *(f"  {line}" for line in check.changes),
        "If the new values are right, store them with --gpudet-baseline-update.",
        "To find where they diverge, run the old code with --gpudet-trace=DIR, and then the new "
        "code with --gpudet-against=DIR.",
    ]
    return "\n".join(lines)


def _against(trace: TraceCheck) -> str | None:
    if trace.problem or trace.parting is None:
        return trace.problem
    folder = f"the folder {trace.against}"
    heading = f"{parting.verdict(trace.parting)} The other run is stored in {folder}."
    beyond = parting.beyond(trace.parting, trace.tolerance, exact=trace.is_exact)
    lines = [*beyond, heading, "", *parting.place_lines(trace.parting)]
    if trace.status == 1 and not trace.has_raised:
        lines.append("If the change is intended, store the new run with --gpudet-trace.")
    return "\n".join(lines)


def explanation(result: Result) -> str:
    """Return gpudet's section of a failure report: the cause, and how to reproduce it."""
    return "\n".join(_explanation(result))


def _explanation(result: Result) -> Iterator[str]:
    if (run := result.failed_run) and run.number > 1 and not (run.comparison or run.error):
        where = f" on {run.device}" if run.device else ""
        earlier = "" if run.reseeded else " The runs before it passed, at the same seed."
        if run.number > run.total:
            yield "The seed is not the cause: it passes alone, and fails after other runs."
        else:
            yield f"This was run {run.number:,} of {run.total:,}{where}.{earlier}"
    for each in result.suite_seeded:
        depends = " The numbers that this test drew depend on earlier tests." * each.drew
        yield f"gpudet did not seed {each.generator}, since {each.by} seeds it.{depends}"
    if result.trace and result.trace.parting and result.trace.has_raised:
        yield f"{_against(result.trace)}\n"
    yield from _cause(result)
    yield from (each for each in result.remarks if each != result.halted)
    is_bare = result.diagnosis and not (result.diagnosis.evidence or result.parting)
    if result.cause == "always-fails" and is_bare:
        for consumer in result.base_seed_consumers:
            yield f"Reruns do not change what {consumer} drew. Try another --gpudet-seed."
    if result.reproduce is not None and result.forgot_to_seed:
        yield reproduce(result.reproduce)
    elif result.reproduce is not None:
        yield footer(result.seed, result.base_seed, result.reproduce)
    elif result.same_seed:
        yield "There is no reproduce command, since --gpudet-isolate=marked left the test unseeded."
    if (tries := result.verified) is not None:
        if tries.runs == 0:
            yield "  Not verified: no time was left to run this command."
        else:
            count = f"{tries.failures} of {counted(tries.runs, 'try', 'tries')}"
            verdict = "Verified" if tries.failures else "Not verified"
            yield f"  {verdict}: this command failed in {count}."


def _cause(result: Result) -> list[str]:
    """Return the cause, where it lies, the evidence for it, and what to do."""
    diagnosis, halted = result.diagnosis, [result.halted] if result.halted else []
    if diagnosis is None or (cause := diagnosis.cause) is None:
        return [*evidence(result), *halted]
    heading, sources = cause_and_culprit(result), diagnosis.sources
    if len(sources) > 1:
        noun = "op" if all(each.place.op for each in sources) else "place"
        heading = f"{cause}, in {counted(len(sources), noun)}"
    places = [line for each in sources for line in _source(each, alone=len(sources) == 1)]
    fixes = _fixes(cause, diagnosis)
    if diagnosis.parting and result.parting:
        places, fixes = [parting.of_sides(result.parting)], []
        if not result.parting.was_raised:  # otherwise the assertion's message has these lines
            places += parting.place_lines(result.parting)
    body = [
        meaning(cause, diagnosis),
        *(["", *places, ""] if places else [""]),
        *_titled("Evidence:", [*evidence(result, brief=True), *halted]),
        *_titled("What to do:", fixes),
    ]
    return [f"Cause: {heading}", *(line and f"  {line}" for line in body), ""]


def _titled(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _source(source: "Source", *, alone: bool) -> list[str]:
    place, details = source.place, [f"| {source.text}"] if source.text else []
    if place.module:
        others = f", and {counted(source.alike, 'more module')}" if source.alike else ""
        details.append(f"in {place.module}{others}")
    if len(place.stack) > 1:
        details.append(f"call stack: {' > '.join(place.stack)}")
    details += map(str, source.evidence)
    if alone and not (place.op or details):
        return []  # the heading already names the line
    return [source_heading(source), *(f"  {line}" for line in details)]


def _fixes(cause: "Cause", diagnosis: "Diagnosis") -> list[str]:
    """Return the advice. If the sources need different advice, each gets a heading."""
    general = [general_remedy(cause, diagnosis)]
    headings: dict[tuple[str, ...], list[str]] = {}
    for each in diagnosis.sources:
        advice = tuple(map(str, each.remedy or general))
        headings.setdefault(advice, []).append(source_heading(each))
    if len(headings) < 2:
        return list(next(iter(headings), general))
    shared = [line for line in next(iter(headings)) if all(line in each for each in headings)]
    lines = []
    for advice, names in headings.items():
        lines += _titled(f"For {' and '.join(names)}:", [x for x in advice if x not in shared])
    return [*lines, *_titled("For all of them:", shared)]


def source_heading(source: "Source") -> str:
    place = source.place
    if place.op is None or place.where is None:
        return place.op or place.where or ""
    if place.phase != "backward":
        return f"{place.op}, at {place.where}"
    return f"{place.op}, in the backward pass of {place.where}"


def remedy(source: "Source", result: Result) -> str:
    cause = result.diagnosis and result.diagnosis.cause
    return " ".join(map(str, source.remedy)) or (cause.remedy if cause else "")


def _is_provisional(cause: "Cause", diagnosis: "Diagnosis") -> bool:
    """Return True if the search ended before experiments could replace what reruns had shown."""
    return bool(diagnosis.halted) and cause in _FROM_RERUNS and not diagnosis.parting


def meaning(cause: "Cause", diagnosis: "Diagnosis") -> str:
    if cause == "always-fails" and _is_provisional(cause, diagnosis):
        return "It failed in every run that was made before the search ended."
    return cause.meaning


def general_remedy(cause: "Cause", diagnosis: "Diagnosis") -> str:
    if diagnosis.interrupted and _is_provisional(cause, diagnosis):
        return "Let the search finish before you debug this, since it may find another cause."
    if cause == "always-fails" and _is_provisional(cause, diagnosis):
        return (
            "Look for an ordinary bug first. The search ended early, so it may have missed a cause."
        )
    is_unexamined = cause == "nondeterministic" and not (diagnosis.evidence or diagnosis.halted)
    return "Add --gpudet-diagnose to find the cause." if is_unexamined else cause.remedy


def cause_and_culprit(result: Result) -> str:
    link = "after" if result.cause == "order-dependent" else "from"
    return f"{result.cause}, {link} {result.culprit}" if result.culprit else f"{result.cause}"


def evidence(result: Result, *, brief: bool = False) -> Iterator[str]:
    """Yield the evidence for the cause. `brief` omits failure rates that have no bearing on it."""
    if result.same_seed or result.other_seeds:
        yield from _rates(result, every=not brief or result.swept or result.cause in _FROM_RERUNS)
    yield from atomics.evidence(result)
    yield from map(str, result.diagnosis.evidence if result.diagnosis else ())


def _rates(result: Result, *, every: bool) -> Iterator[str]:
    from pytest_gpudet._runs.rates import describe_rate

    if (same := result.same_seed) and (every or 0 < same.failures < same.runs):
        rate, tried = describe_rate(same.failures, same.runs), counted(same.runs, "rerun")
        yield f"At this seed, {same.failures:,} of {tried} failed ({rate})."
    if (others := result.other_seeds) and every:
        failing = others.failing_seeds
        rate = describe_rate(len(failing), others.seeds)
        tried = counted(others.seeds, "further seed" if result.swept else "other seed")
        yield f"Of {tried}, {len(failing):,} failed ({rate})."
        if 0 < len(failing) < others.seeds:
            more = ", ..." if len(failing) > _SEEDS_SHOWN else ""
            shown = ", ".join(map(str, failing[:_SEEDS_SHOWN]))
            yield f"Failing seeds, for --gpudet-test-seed: {shown}{more}"
