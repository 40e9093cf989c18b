"""The life of a test that we run ourselves: its lease, its runs, and one set of reports."""

import time
from contextlib import ExitStack
from typing import Any

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.plan import Plan
from pytest_gpudet._harness.results import annotate
from pytest_gpudet._harness.results.judgement import Verdict, failure_text
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.fresh_process import Fresh
from pytest_gpudet._harness.runners.in_process import InProcess
from pytest_gpudet._harness.runners.search import search
from pytest_gpudet._harness.session.devices import TooFewDevices, gpu_number
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._runs.findings import Findings

_Result = tuple[list[pytest.TestReport], dict[str, Any]]  # and the record


def run_test(session: Session, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan) -> None:
    hooks: Any = compat.Hooks(item, session.retriers)
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    session.timeouts.stop(item)
    case = Case(session, item, plan)
    runner = InProcess(case, nextitem)
    with ExitStack() as lease:
        # Others may be waiting, so what needs no device is done before the lease or after it.
        with runner.session():
            refusal = _lease(case, lease)
            started = time.time()
            found = refusal or search(case, runner)
            # Diagnosis will yet try the reproduce command.
            if not session.options.diagnose and compat.is_torn_down(item, nextitem):
                lease.close()
        reports, record = (
            _judged(case, found) if isinstance(found, Findings) else _refused(case, *found)
        )
        *earlier, teardown = reports
        main = earlier[-1]
        if case.total > 1 or record["same_seed"]:  # so that --durations tells the truth
            main.start, main.stop = started, time.time()
            main.duration = max(main.stop - started - teardown.duration, 0)
        for report in earlier:
            if report.failed:
                annotate.add_properties(report, record)
            hooks.pytest_runtest_logreport(report=report)
        interrupted = isinstance(found, Findings) and found.interrupted
        stopping = interrupted or item.session.shouldfail or item.session.shouldstop
        _finish_teardown(case, None if stopping else nextitem, teardown, record)
    annotate.add_properties(teardown, record)
    setattr(teardown, annotate.RECORD, record)
    hooks.pytest_runtest_logreport(report=teardown)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    if interrupted:
        raise KeyboardInterrupt


def _lease(case: Case, stack: ExitStack) -> tuple[str, str] | None:
    """Returns the outcome and the reason, if the test cannot run."""
    plan, devices = case.plan, case.session.devices
    if compat.will_not_run(case.item):
        return None
    if plan.problem:
        return "failed", plan.problem
    try:
        chosen = devices.choose(plan.devices)
    except TooFewDevices as error:
        return "skipped", str(error)
    if chosen and devices.pool:
        from pytest_gpudet._devices.leases import LeaseError

        try:
            stack.enter_context(devices.lease(chosen, case.item.nodeid, case.tell))
        except LeaseError as error:
            return "failed", str(error)
    if chosen and gpu_number(chosen[0]) is not None:
        history = case.session.history
        devices.check(chosen, f"{history[-1].nodeid} or before" if history else "collection")
        if devices.broken:
            return "failed", devices.broken
    case.devices = chosen
    return None


def _refused(case: Case, outcome: str, reason: str) -> _Result:
    item = case.item
    setup, teardown = (
        pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(lambda: None, when))
        for when in ("setup", "teardown")
    )
    if outcome == "skipped":
        path, line, _ = item.reportinfo()
        setup.outcome, setup.longrepr = (
            "skipped",
            (str(path), (line or 0) + 1, f"Skipped: {reason}"),
        )
    else:
        setup.outcome, setup.longrepr = "failed", failure_text(item, reason)
    return [setup, teardown], annotate.new_record(item.nodeid, None) | {"runs": 0}


def _judged(case: Case, findings: Findings) -> _Result:
    verdict = Verdict(case, findings)
    verifying = case.session.options.diagnose and findings.failed and not findings.interrupted
    if verifying and verdict.command is not None:
        with findings.surviving_ctrl_c():
            verdict.tries = Fresh(case).verify(verdict.command, findings)
    return verdict.reports(), verdict.record()


def _finish_teardown(
    case: Case, nextitem: pytest.Item | None, report: pytest.TestReport, record: dict[str, Any]
) -> None:
    """Tear down the wide fixtures that were kept for further runs, as part of `report`."""
    item, session = case.item, case.session

    def finish() -> None:
        __tracebackhide__ = True
        with ExitStack() as stack:
            session.timeouts.start(stack, item)
            stack.callback(session.isolation.end)
            session.isolation.begin(item, case.seed, case.plan.asks)
            report.sections += compat.finish_teardown(item, nextitem)
            session.devices.check(case.devices, item.nodeid)

    if compat.is_torn_down(item, nextitem):
        return
    reraise = (pytest.exit.Exception, KeyboardInterrupt)
    call = pytest.CallInfo.from_call(finish, "teardown", reraise)
    report.duration += call.duration
    if call.excinfo is None:
        return
    failure = pytest.TestReport.from_item_and_call(item, call)
    if report.failed:
        annotate.add_text(report, f"Then a wider fixture failed too:\n{failure.longreprtext}")
        return
    report.outcome, report.longrepr = failure.outcome, failure.longrepr
    report.sections += failure.sections
    record["reproduce"] = record["reproduce"] or str(session.commands.for_test(item))
    annotate.add_text(report, annotate.footer(case.seed, session.base_seed, record["reproduce"]))
