"""Run one test under gpudet: lock its devices, make its runs, and send one set of reports."""

import os
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._devices.device import gpu_numbers
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.plan import Plan
from pytest_gpudet._harness.results import annotate
from pytest_gpudet._harness.results.judgement import Judgement, skip
from pytest_gpudet._harness.runners.case import PROGRAM, Case
from pytest_gpudet._harness.runners.conduct import conduct
from pytest_gpudet._harness.runners.fresh_process import Fresh
from pytest_gpudet._harness.runners.in_process import InProcess
from pytest_gpudet._harness.session.devices import TooFewDevices
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._report.result import Result
from pytest_gpudet._report.text import cause_and_culprit
from pytest_gpudet._report.words import footer
from pytest_gpudet._runs.findings import CTRL_C, Findings

_FALSE_DATES = "The command below sets the test's clock to past dates, so gpudet did not run it."


class _Refusal(NamedTuple):
    """Why a test is not run."""

    reason: str
    skips: bool = False


class _Ending(NamedTuple):
    reports: list[pytest.TestReport]
    result: Result
    interrupted: bool = False


def run_test(session: Session, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan) -> None:
    hooks: Any = compat.Hooks(item, session.retriers)
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    session.timeouts.stop(item)
    case = Case(session, item, plan)
    case.program = item.stash[PROGRAM](case) if case.is_program else None
    runner = case.program or InProcess(case, nextitem)
    case.fresh = case.program.fresh if case.program else Fresh(case)
    with closing(case.fresh), ExitStack() as lease:
        # Others may be waiting, so what needs no device is done before the lease or after it.
        with runner.session():
            refusal = _lease(case, lease)
            started = time.time()
            found = refusal or conduct(case, runner)
            # The reproduce command will be tried later.
            if not session.options.diagnose and compat.is_torn_down(item, nextitem):
                lease.close()
        ending = _refused(case, found) if isinstance(found, _Refusal) else _judged(case, *found)
        (*earlier, teardown), result, interrupted = ending
        if case.total > 1 or result.same_seed:  # so that --durations is correct
            main = earlier[-1]
            main.start, main.stop = started, time.time()
            main.duration = max(main.stop - started - teardown.duration, 0)
        for report in earlier:
            if report.failed:
                annotate.add_properties(report, result)
            hooks.pytest_runtest_logreport(report=report)
        stopping = interrupted or item.session.shouldfail or item.session.shouldstop
        following = None if stopping else nextitem
        try:
            result = _finish_teardown(case, following, teardown, result)
            if session.options.audit:
                from pytest_gpudet._harness.runners.second import follow_teardown

                follow_teardown(session, item, following)
        except KeyboardInterrupt:  # the reports must still get the result
            interrupted = True
    annotate.attach(teardown, result)
    hooks.pytest_runtest_logreport(report=teardown)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    if interrupted:
        raise KeyboardInterrupt


def _lease(case: Case, stack: ExitStack) -> _Refusal | None:
    plan, devices = case.plan, case.session.devices
    if compat.will_not_run(case.item):
        return None
    if plan.problem:
        return _Refusal(plan.problem)
    try:
        chosen = devices.choose(plan.devices)
    except TooFewDevices as error:
        return _Refusal(str(error), skips=True)
    if chosen and devices.pool:
        from pytest_gpudet._devices.leases import LeaseError

        try:
            stack.enter_context(devices.lease(chosen, case.item.nodeid, case.tell))
        except LeaseError as error:
            return _Refusal(str(error))
    history = case.session.history
    devices.check(chosen, f"{history[-1].nodeid} or before" if history else "collection")
    if devices.broken and gpu_numbers(chosen):
        return _Refusal(devices.broken)
    case.devices = chosen
    return None


def _refused(case: Case, refusal: _Refusal) -> _Ending:
    item = case.item
    setup, teardown = (
        pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(lambda: None, when))
        for when in ("setup", "teardown")
    )
    if refusal.skips:
        skip(item, setup, refusal.reason)
    else:
        setup.outcome, setup.longrepr = "failed", annotate.failure_text(item, refusal.reason)
    return _Ending([setup, teardown], Result(item.nodeid, case.session.base_seed, None, runs=0))


def _judged(case: Case, findings: Findings, diagnosis: Diagnosis) -> _Ending:
    judgement = Judgement(case, findings, diagnosis)
    result, interrupted = judgement.result(), findings.interrupted or diagnosis.interrupted
    wanted = case.session.options.diagnose and findings.failed and not findings.last.void
    # A launcher's command would start the other ranks too.
    wanted = wanted and not (case.is_program and (findings.first.error or "RANK" in os.environ))
    wanted = wanted and not (diagnosis.like or _was_seen_alone(case, diagnosis))
    if "clock" in diagnosis.recipe.shake and "clock" not in case.session.options.shake:
        wanted, result = False, replace(result, remarks=(*result.remarks, _FALSE_DATES))
    if wanted and not interrupted and judgement.command is not None:
        if result.cause:
            found = f"{case.title}: {cause_and_culprit(result)}"
            case.session.progress.say(f"{found}. Trying the reproduce command.")
        try:
            tries = case.fresh.verify(judgement.command, diagnosis, findings.seed)
            result = replace(result, verified=tries)
        except KeyboardInterrupt:  # it ends the search, but must not lose the failure
            result, interrupted = replace(result, halted=CTRL_C), True
    case.end_inquiry(diagnosis)
    return _Ending(judgement.reports(result), result, interrupted)


def _was_seen_alone(case: Case, diagnosis: Diagnosis) -> bool:
    """Whether an op varied on replay, or a plain bug showed, in a process with no other test.

    The reproduce command would only start such a process again.
    """
    session = case.session
    is_plain = diagnosis.replayed or bool(diagnosis.parting and diagnosis.parting.is_explained)
    return is_plain and not session.history and len(session.modules) <= 1


def _finish_teardown(
    case: Case, nextitem: pytest.Item | None, report: pytest.TestReport, result: Result
) -> Result:
    """Tear down the shared fixtures that were kept for further runs, as part of `report`."""
    item, session = case.item, case.session

    def finish() -> None:
        __tracebackhide__ = True
        with ExitStack() as stack:
            session.timeouts.start(stack, item)
            stack.callback(session.isolation.end)
            session.isolation.begin(item, case.seed, case.plan.overrides_suite)
            report.sections += compat.finish_teardown(item, nextitem)
            session.devices.check(case.devices, item.nodeid)

    if compat.is_torn_down(item, nextitem):
        return result
    reraise = (pytest.exit.Exception, KeyboardInterrupt)
    call = pytest.CallInfo.from_call(finish, "teardown", reraise)
    report.duration += call.duration
    if call.excinfo is None:
        return result
    failure = pytest.TestReport.from_item_and_call(item, call)
    if report.failed:
        annotate.add_text(report, f"A shared fixture then failed too:\n{failure.longreprtext}")
        return result
    report.outcome, report.longrepr = failure.outcome, failure.longrepr
    report.sections += failure.sections
    command = result.reproduce or str(session.commands.for_test(item))
    annotate.add_text(report, footer(case.seed, session.base_seed, command))
    return replace(result, reproduce=command)
