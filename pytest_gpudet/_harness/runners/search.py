"""Make a test's runs and, if it fails, the reruns and experiments that were asked for."""

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.fresh_process import Fresh
from pytest_gpudet._harness.runners.in_process import InProcess
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.repeats import sweep
from pytest_gpudet._runs.reruns import rerun

_RERUNS_FOR_DIAGNOSIS = 60


def search(case: Case, runner: InProcess) -> Findings:
    options, child, fresh = case.session.options, case.session.start.child, Fresh(case)
    if child is not None and case.requested:
        return child.run(runner)
    seeds = 1 if case.plan.seeds == 1 or compat.will_not_run(case.item) else case.plan.seeds
    findings = sweep(runner, fresh, case.schedule, case.seed, seeds)
    wanted = (options.rerun or options.diagnose) and not findings.interrupted
    if wanted and findings.failed and not _expected(case, findings):
        case.start_budget()
        with findings.surviving_ctrl_c():
            _rerun(case, runner, findings)
            if options.diagnose and not findings.halted and findings.first.details.seeded:
                _diagnose(case, runner, fresh, findings)
    return findings


def _expected(case: Case, findings: Findings) -> bool:
    if findings.differed or findings.last.process:
        return compat.expected_failure(case.item) is not None
    return not any(report.failed for report in findings.last.details.reports)


def _rerun(case: Case, runner: InProcess, findings: Findings) -> None:
    options = case.session.options
    affordable = int(options.budget / 10 / findings.seconds)  # the experiments need the rest
    limit = options.rerun or max(4, min(_RERUNS_FOR_DIAGNOSIS, affordable))
    case.begin_stage("rerun", limit)
    rerun(runner, case.schedule, findings, limit)
    if findings.cause == "inconclusive" and (runner.halted or findings.interrupted):
        findings.cause = None  # it was not for want of time


def _diagnose(case: Case, runner: InProcess, fresh: Fresh, findings: Findings) -> None:
    from pytest_gpudet._diagnosis import Subject, diagnose

    session, item = case.session, case.item
    earlier = session.earlier().items()
    imported = {name: node.path for name, node in earlier if isinstance(node, pytest.Module)}
    subject = Subject(
        case.schedule,
        history=[name for name, node in earlier if isinstance(node, pytest.Item)],
        hash_seed=fresh.hash_seed,
        budget=session.options.budget,
        modules=[name for name, path in imported.items() if path != item.path],
        drawers=session.isolation.drawers(item),
    )
    case.begin_stage("experiment")
    diagnose(runner, fresh, subject, findings)
