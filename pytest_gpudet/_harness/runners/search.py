"""Make a test's runs and, if it fails, the reruns and experiments that were asked for."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._devices.device import gpu_numbers, release_memory
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, from_runs
from pytest_gpudet._harness import compat
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.fresh_process import Fresh
from pytest_gpudet._harness.runners.in_process import InProcess
from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._runs.apart import Apart, carries_state, why_apart
from pytest_gpudet._runs.cut import Cut
from pytest_gpudet._runs.findings import CTRL_C, Findings
from pytest_gpudet._runs.repeats import sweep
from pytest_gpudet._runs.reruns import rerun
from pytest_gpudet._runs.sieve import Sieve
from pytest_gpudet._runs.trials import Halt
from pytest_gpudet._runs.watching import Unwatched
from pytest_gpudet._values.steps import first_difference

if TYPE_CHECKING:
    from pytest_gpudet._diagnosis.lab import Subject

_RERUNS_FOR_DIAGNOSIS = 60
# The share of the budget by which each stage ends. The rest is for trying the reproduce command.
_FOR_RERUNS, _FOR_EXPERIMENTS, _FOR_LOCATING = 0.3, 0.6, 0.85


def search(case: Case, runner: InProcess) -> tuple[Findings, Diagnosis]:
    if (child := case.session.start.child) is not None and case.requested:
        findings = child.run(runner)
        if not case.session.devices.broken:
            release_memory(case.devices)  # the second interpreter stays, beside its parent
        return findings, Diagnosis()
    findings, diagnosis = _search(case, runner)
    if program := _sanitizer_for(case, findings, diagnosis):
        from pytest_gpudet._harness.runners.sanitize import sanitized

        try:
            diagnosis = sanitized(case, findings, diagnosis, program)
        except KeyboardInterrupt:
            diagnosis = replace(diagnosis, halted=CTRL_C, interrupted=True)
    return findings, diagnosis


def _sanitizer_for(case: Case, findings: Findings, diagnosis: Diagnosis) -> str | None:
    """The program, if it was asked for or may tell where in a kernel a race is."""
    if case.session.options.sanitize:
        ran = any(report.when == "call" for report in findings.first.details.reports)
        wanted = ran and gpu_numbers(case.devices) and not findings.last.skipped
        wanted = wanted and not (findings.failed and _expected(case, findings))
    else:
        between_streams = "streams" in diagnosis.recipe.shake
        is_new_race = diagnosis.cause == "race" and not diagnosis.like
        wanted = is_new_race and not between_streams and driver.has_started()
    if not wanted or findings.interrupted or diagnosis.interrupted:
        return None
    from pytest_gpudet._devices import sanitizer

    return sanitizer.find()


def _search(case: Case, runner: InProcess) -> tuple[Findings, Diagnosis]:
    options, fresh = case.session.options, Fresh(case)
    seeds = 1 if case.plan.seeds == 1 or compat.will_not_run(case.item) else case.plan.seeds
    sieve = Sieve(Unwatched(runner), fresh, case.aside)
    is_all = options.baseline is None and not case.plan.second_interpreter
    findings = sweep(sieve.run, sieve.fresh, case.schedule, case.seed, seeds, last=is_all)
    if case.plan.second_interpreter and _has_passed(findings):
        from pytest_gpudet._harness.runners.second import with_second_run

        findings = with_second_run(case, sieve, findings)
    if case.is_program:
        sieve, findings = _apart_if_need_be(case, sieve, fresh, findings)
    if options.baseline and not findings.failed and _baseline_needs_sifting(case, findings):
        with suppress(Halt):
            sieve.sift(findings.first)
    case.dropped = sieve.dropped
    wanted = (options.rerun or options.diagnose) and not findings.interrupted
    if not (wanted and findings.failed) or findings.last.void or _expected(case, findings):
        return findings, from_runs(findings)
    case.begin_search()
    if (step := first_difference(findings.first.values, findings.last.values)) is None:
        return _look_into(case, runner, sieve, fresh, findings)
    cut, case.last_step = Cut(sieve.run, sieve.fresh, step), step
    case.allow(_FOR_RERUNS)
    case.begin_stage("experiment")
    try:
        short = cut.shortened(findings)
    except KeyboardInterrupt:
        return findings.interrupt(), from_runs(findings)
    short, diagnosis = _look_into(case, runner, Sieve(cut.run, cut.fresh), fresh, short)
    return replace(short, first=findings.first, last=findings.last), diagnosis


def _apart_if_need_be(
    case: Case, sieve: Sieve, fresh: Fresh, findings: Findings
) -> tuple[Sieve, Findings]:
    """Start over with a process for each run, if a program cannot run twice in one."""
    with case.aside("check that it can run twice in one process"):
        if not carries_state(sieve.fresh, fresh.hash_seed, findings):
            return sieve, findings
    problems.listener(why_apart(findings))
    dropped = sieve.dropped
    sieve = Sieve(Apart(fresh, fresh.hash_seed, findings.first), fresh, case.aside)
    sieve.dropped |= dropped
    case.begin_stage("run", case.schedule.runs + case.schedule.processes, done=1)
    with suppress(Halt):
        findings = sweep(sieve.run, sieve.fresh, case.schedule, findings.seed, 1)
    return sieve, findings


def _look_into(
    case: Case, runner: InProcess, sieve: Sieve, fresh: Fresh, findings: Findings
) -> tuple[Findings, Diagnosis]:
    """Make the reruns and experiments for a failure."""
    options = case.session.options
    if options.diagnose:
        case.allow(_FOR_RERUNS)
        try:  # an experiment must not take scratch memory or a time for the result
            sieve.sift(findings.first)
            findings.last.drop(sieve.dropped)
            like = _like_an_earlier(case, runner, sieve, fresh.hash_seed, findings)
        except Halt as halt:
            findings, like = replace(findings, halted=str(halt)), None
        except KeyboardInterrupt:
            return findings.interrupt(), from_runs(findings)
        if like is not None:
            return _rerun(case, sieve, findings) if options.rerun else findings, like
    case.allow(_FOR_RERUNS if options.diagnose else 1)
    findings = _rerun(case, sieve, findings)
    ended = runner.halted or findings.interrupted
    if options.diagnose and not ended and findings.first.details.seeded:
        findings = replace(findings, halted=None)  # only the reruns' share of the time ran out
        return findings, _diagnose(case, runner, sieve, fresh.hash_seed, findings)
    diagnosis = from_runs(findings)
    if diagnosis.cause == "inconclusive" and ended:
        return findings, Diagnosis()  # it was not for want of time
    return findings, diagnosis


def _has_passed(findings: Findings) -> bool:
    was_called = any(report.when == "call" for report in findings.first.details.reports)
    return was_called and not (findings.failed or findings.last.skipped or findings.halted)


def _baseline_needs_sifting(case: Case, findings: Findings) -> bool:
    """Whether the values differ from the stored ones, perhaps only in what is no result."""
    from pytest_gpudet._harness.runners import baselines

    return baselines.check(case, findings.first).state == "changed"


def _expected(case: Case, findings: Findings) -> bool:
    """Whether a failure needs no search."""
    if case.is_program and findings.first.error and not case.session.options.rerun:
        return True  # most likely a wrong argument or a plain bug, which its traceback shows
    if findings.differed and case.is_known:
        return True
    if findings.differed or findings.last.process:
        return compat.expected_failure(case.item) is not None
    return not any(report.failed for report in findings.last.details.reports)


def _rerun(case: Case, sieve: Sieve, findings: Findings) -> Findings:
    options = case.session.options
    affordable = int(case.budget / 10 / findings.seconds)  # the experiments need the rest
    limit = options.rerun or max(4, min(_RERUNS_FOR_DIAGNOSIS, affordable))
    case.begin_stage("rerun", limit)
    return rerun(sieve.run, case.schedule, findings, limit, briefly=not options.rerun)


def _like_an_earlier(
    case: Case, runner: InProcess, sieve: Sieve, hash_seed: int, findings: Findings
) -> Diagnosis | None:
    from pytest_gpudet._diagnosis.lab import Lab
    from pytest_gpudet._diagnosis.precedents import confirm

    if not (precedents := case.session.searches.precedents()) or not findings.first.details.seeded:
        return None
    case.begin_stage("experiment")
    with contained("compare the failure with earlier ones"), suppress(Halt):
        subject = _subject(case, runner, hash_seed, findings)
        return confirm(Lab(sieve.run, sieve.fresh, subject, findings), precedents)
    return None


def _diagnose(
    case: Case, runner: InProcess, sieve: Sieve, hash_seed: int, findings: Findings
) -> Diagnosis:
    from pytest_gpudet._diagnosis.procedure import diagnose

    case.begin_stage("experiment")
    case.allow(_FOR_EXPERIMENTS)
    return diagnose(sieve.run, sieve.fresh, _subject(case, runner, hash_seed, findings), findings)


def _subject(case: Case, runner: InProcess, hash_seed: int, findings: Findings) -> "Subject":
    from pytest_gpudet._diagnosis.lab import Subject

    session, item = case.session, case.item
    earlier = session.earlier().items()
    imported = {name: node.path for name, node in earlier if isinstance(node, pytest.Module)}
    crashes = (getattr(x.longrepr, "reprcrash", "") for x in findings.first.details.reports)
    return Subject(
        case.schedule,
        history=[name for name, node in earlier if isinstance(node, pytest.Item)],
        hash_seed=hash_seed,
        budget=case.budget,
        modules=[name for name, path in imported.items() if path != item.path],
        drawers=session.isolation.drawers(item),
        fixtures=runner.wider_fixtures(),
        has_ops=any(library.shows_ops for library in registry.loaded()),
        crash=str(next(filter(None, crashes), "")),
        extend_time=lambda: case.allow(_FOR_LOCATING),
    )
