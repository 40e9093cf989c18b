"""Make a test's runs and, if it fails, the reruns and experiments that were asked for."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._devices.device import gpu_numbers, release_memory
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, from_runs
from pytest_gpudet._harness import compat
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.program import FreshProcesses, SessionRunner
from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._runs.apart import Apart
from pytest_gpudet._runs.findings import CTRL_C, Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.repeats import sweep
from pytest_gpudet._runs.stall_guard import StallGuard
from pytest_gpudet._runs.trials import Halt, Runner, Trial
from pytest_gpudet._values.parameters import has_iterator
from pytest_gpudet._values.training.steps import first_difference

if TYPE_CHECKING:
    from pytest_gpudet._comparing.parting import Parting
    from pytest_gpudet._diagnosis.inquiry import Inquiry

_ITERATOR = "gpudet: a parameter is an iterator, so each further run had a fresh process."


def conduct(case: Case, runner: SessionRunner) -> tuple[Findings, Diagnosis]:
    if (child := case.session.start.child) is not None and case.requested:
        findings = child.run(runner)
        if not case.session.devices.broken:
            release_memory(case.devices)  # the second interpreter stays, beside its parent
        return findings, Diagnosis()
    findings, diagnosis = _run_and_inquire(case, runner)
    if program := _sanitizer_for(case, findings, diagnosis):
        from pytest_gpudet._harness.runners.sanitize import sanitized

        try:
            diagnosis = sanitized(case, findings, diagnosis, program)
        except KeyboardInterrupt:
            diagnosis = replace(diagnosis, halted=CTRL_C, interrupted=True)
    return findings, diagnosis


def _sanitizer_for(case: Case, findings: Findings, diagnosis: Diagnosis) -> str | None:
    """Find compute-sanitizer, if it was asked for or may tell where in a kernel a race is."""
    if case.session.options.sanitize:
        ran = any(report.when == "call" for report in findings.first.details.reports)
        wanted = ran and gpu_numbers(case.devices) and not findings.last.skipped
        wanted = wanted and not (findings.failed and _expected(case, findings))
    else:
        between_streams = "streams" in diagnosis.recipe.shake
        is_new_race = diagnosis.cause == "race" and not diagnosis.like
        wanted = is_new_race and not between_streams
        wanted = wanted and (findings.first.used_gpu or driver.has_started())
    if not wanted or findings.interrupted or diagnosis.interrupted:
        return None
    from pytest_gpudet._devices import sanitizer

    return sanitizer.find()


def _run_and_inquire(case: Case, runner: SessionRunner) -> tuple[Findings, Diagnosis]:
    options, fresh = case.session.options, case.fresh
    seeds = 1 if case.plan.seeds == 1 or compat.will_not_run(case.item) else case.plan.seeds
    noise = NoiseFilter(StallGuard(runner), fresh, case.aside, audits=options.audit)
    is_all = not (options.baseline or options.against or case.plan.second_interpreter)

    def planned_runs() -> Findings:
        if options.sweep:
            from pytest_gpudet._harness.runners.margins import measured_sweep

            return measured_sweep(case, noise, seeds, last=is_all)
        return sweep(noise.run, noise.fresh, case.schedule, case.seed, seeds, last=is_all)

    def make_runs() -> Findings:
        return case.program.audit(noise, planned_runs) if case.program else planned_runs()

    if options.traces:
        from pytest_gpudet._harness.runners.traces import with_trace

        findings = with_trace(case, noise, make_runs)
    else:
        findings = make_runs()
    if case.plan.second_interpreter and _has_passed(findings):
        from pytest_gpudet._harness.runners.second import with_second_run

        findings = with_second_run(case, noise, findings)
    if _uses_up_an_iterator(case, findings):
        problems.listener(_ITERATOR)
        noise, findings = _start_over_apart(case, noise, fresh, findings)
    if options.baseline and not findings.failed and _differs_from_baseline(case, findings):
        with suppress(Halt):
            noise.examine_all(findings.first)
    case.dropped = noise.dropped
    if case.program and case.program.diagnosis:
        return findings, case.program.diagnosis
    wanted = (options.rerun or options.diagnose) and not findings.interrupted
    if not (wanted and findings.failed) or findings.last.void or _expected(case, findings):
        return findings, from_runs(findings)
    case.begin_inquiry()
    case.last_step = first_difference(findings.first.values, findings.last.values)
    return _inquiry(case, runner, findings)(noise, findings)


def _uses_up_an_iterator(case: Case, findings: Findings) -> bool:
    """Return True if a failure may come only from running twice with the same parameters."""
    varies_here = findings.varies and not findings.last.process and findings.seed == case.seed
    return varies_here and has_iterator(compat.function_parameters(case.item))


def _start_over_apart(
    case: Case, noise: NoiseFilter, fresh: FreshProcesses, findings: Findings
) -> tuple[NoiseFilter, Findings]:
    """Make the planned runs after the first again, each in a process of its own."""
    dropped = noise.dropped
    apart = Apart(fresh, fresh.hash_seed, findings.first)
    noise = NoiseFilter(apart, fresh, case.aside, audits=case.session.options.audit)
    noise.dropped |= dropped
    case.begin_stage("run", case.schedule.runs + case.schedule.processes, done=1)
    with suppress(Halt):
        findings = sweep(noise.run, noise.fresh, case.schedule, findings.seed, 1)
    return noise, findings


def _has_passed(findings: Findings) -> bool:
    was_called = any(report.when == "call" for report in findings.first.details.reports)
    return was_called and not (findings.failed or findings.last.skipped or findings.halted)


def _differs_from_baseline(case: Case, findings: Findings) -> bool:
    """Return True if any value differs from the baseline, even if it is only a timing."""
    from pytest_gpudet._harness.runners import baselines

    return baselines.check(case, findings.first).state == "changed"


def _expected(case: Case, findings: Findings) -> bool:
    """Return True if a failure needs no diagnosis."""
    if case.is_program and findings.first.error and not case.session.options.rerun:
        return True  # most likely a wrong argument or a plain bug, which its traceback shows
    if findings.differed and case.is_known:
        return True
    if findings.differed or findings.last.process:
        return compat.expected_failure(case.item) is not None
    return not any(report.failed for report in findings.last.details.reports)


def _compare_sides(case: Case, run: Runner, failure: Trial) -> "Parting | None":
    """Trace a failing run, and find where the two sides of its check diverge."""
    if failure.parting is not None or failure.error != "AssertionError" or failure.process:
        return failure.parting if failure.parting and failure.parting.was_raised else None
    found = _trace_sides(case, run, failure, opens=False)
    if found is not None and found.verdict == "differs" and not found.is_confirmed:
        # The values within fused ops may narrow the place, but they are slow to record.
        with suppress(Halt):
            return _trace_sides(case, run, failure, opens=True) or found
    return found


def _trace_sides(case: Case, run: Runner, failure: Trial, *, opens: bool) -> "Parting | None":
    from pytest_gpudet._comparing.sides import Sides

    if case.is_program:
        from pytest_gpudet._program.run import comparing_sides

        case.around_call = partial(comparing_sides, opens=opens)
        return run(failure.conditions, failure).parting
    sides = Sides(partial(compat.unittest_failure, case.item), opens=opens)
    case.around_setup, case.around_call = sides.watching, sides.recording
    try:
        run(failure.conditions, failure)
    finally:
        case.around_setup = case.around_call = None
    return sides.parting()


def _inquiry(case: Case, runner: SessionRunner, findings: Findings) -> "Inquiry":
    from pytest_gpudet._diagnosis.inquiry import Inquiry
    from pytest_gpudet._diagnosis.lab import Subject

    session, item = case.session, case.item
    earlier = session.earlier().items()
    imported = {name: node.path for name, node in earlier if isinstance(node, pytest.Module)}
    has_ops = any(library.shows_ops for library in registry.loaded())
    crashes = (getattr(x.longrepr, "reprcrash", "") for x in findings.first.details.reports)
    subject = Subject(
        case.schedule,
        history=[name for name, node in earlier if isinstance(node, pytest.Item)],
        hash_seed=case.fresh.hash_seed,
        budget=case.budget,
        extract=session.options.extract,
        modules=[name for name, path in imported.items() if path != item.path],
        base_seed_consumers=session.isolation.base_seed_consumers(item),
        has_more_tests=len(session.plans) > 1,
        expect=case.fresh.expect,
        fixtures=runner.wider_fixtures(),
        has_ops=case.program.has_ops if case.program else has_ops,
        crash=str(next(filter(None, crashes), "")),
    )
    return Inquiry(
        subject,
        reruns=session.options.rerun,
        diagnose=session.options.diagnose,
        is_seeded=findings.first.details.seeded,
        precedents=session.inquiries.precedents(),
        last_step=case.last_step,
        compare_sides=partial(_compare_sides, case),
        allow=case.allow,
        begin_stage=case.begin_stage,
        can_run=lambda: not runner.halted,
    )
