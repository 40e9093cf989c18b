"""Turn what a test's runs showed into its result, and into the reports that pytest gets."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._diagnosis.diagnosis import IN_PROCESSES, Diagnosis
from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import SHAKES
from pytest_gpudet._harness.results import annotate, atomics
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.in_process import Details
from pytest_gpudet._harness.session.reproduce import Command
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._report import text
from pytest_gpudet._report.result import BaselineCheck, FailedRun, Result, SuiteSeeded, Value
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._values.difference import Comparison, Difference, compare

if TYPE_CHECKING:
    from pytest_gpudet._comparing.parting import Parting


class Judgement:
    def __init__(self, case: Case, findings: Findings, diagnosis: Diagnosis) -> None:
        self._case, self._session = case, case.session
        self._findings, self._diagnosis = findings, diagnosis
        last = findings.last
        shows_last = (findings.failed or last.skipped) and last.process is None
        self._shown: Details = (last if shows_last else findings.first).details
        self._first: Details = findings.first.details
        called = any(report.when == "call" for report in self._shown.reports)  # --setup-only
        self._passed = called and not (findings.failed or last.skipped)
        self._baseline = self._check_baseline()
        options = case.session.options
        required = options.values == "required" and bool(case.plan.repeated or options.baseline)
        self._lacks_values = required and self._passed and not findings.first.has_results
        self._fails_our_checks = bool(
            findings.differed
            or (findings.failed and last.process)
            or (self._baseline and self._baseline.mismatches)
            or (self._passed and case.trace_check and case.trace_check.fails)
            or self._lacks_values
            or (case.sanitizer_found_fault and not findings.failed)
        )
        """It fails gpudet's checks, although none of its runs in this process raised."""
        self._excuse = compat.expected_failure(case.item) if self._fails_our_checks else None
        has_changed = self._passed and case.trace_check and case.trace_check.status in (1, 3)
        if (findings.differed or has_changed) and case.is_known and self._excuse is None:
            self._excuse = "its runs are known to differ"
        raised = any(report.failed for report in self._shown.reports)
        self._failed = self._excuse is None and (raised or self._fails_our_checks)

    def _check_baseline(self) -> BaselineCheck | None:
        findings = self._findings
        if not self._passed or self._session.options.baseline is None or not self._shown.seeded:
            return None
        from pytest_gpudet._harness.runners import baselines

        return baselines.check(self._case, findings.first)

    @cached_property
    def command(self) -> Command | None:
        """Return the reproduce command: the runs' conditions, plus what the diagnosis added."""
        if not self._failed or not self._shown.seeded:
            return None
        case, recipe, session = self._case, self._diagnosis.recipe, self._session
        scope = self._first.inheritance.scope(case.item)
        env, before, after = {}, [], []
        if recipe.process is not None:
            env = {"PYTHONHASHSEED": str(recipe.process.hash_seed), **recipe.process.env}
            earlier = session.earlier()
            before = [earlier[name] for name in recipe.process.before]
            scope = case.item if before else scope
            # A module is listed for its import, so it keeps its position and its tests may come
            # later.
            order = session.as_imported([case.item, *before])
            later = order[order.index(case.item) :]
            after = [each for each in later if isinstance(each, pytest.Module)]
            before = [each for each in before if each not in after]
        alone = scope is case.item
        if alone and not before:
            env |= session.isolation.builds.variables(case.item)
        # Repeating a test would override the seeds of a suite that seeds itself.
        repeats = recipe.repeats if recipe.repeats > case.plan.repeats and alone else None
        processes = recipe.processes if recipe.processes > case.plan.processes else None
        if case.plan.second_interpreter and self._findings.last.process and not recipe.process:
            processes = processes or IN_PROCESSES.processes
        if processes and not case.plan.repeated:
            repeats = max(recipe.repeats, 1)
        shake = tuple(each for each in SHAKES if each in (*session.options.shake, *recipe.shake))
        session.commands.refresh()
        return session.commands.for_test(
            scope,
            before=before,
            after=after,
            env=env,
            test_seed=case.seed_flag(self._findings.seed) if alone else None,
            repeat=repeats,
            processes=processes,
            shake=shake if recipe.shake else None,
            steps=case.last_step,
        )

    def result(self) -> Result:
        case, findings, session = self._case, self._findings, self._session
        first = findings.first
        listed = first.values if session.options.report or case.is_program else {}
        result = Result(
            case.item.nodeid,
            session.base_seed,
            findings.seed if self._shown.seeded else None,
            name=case.name.stable,
            known=case.is_known,
            devices=tuple(map(str, case.devices)),
            machine=session.devices.describe() if case.devices else None,
            runs=findings.runs,
            repeated=case.plan.repeated and (findings.failed or not findings.last.skipped),
            swept=case.plan.seeds > 1,
            suite_seeded=tuple(SuiteSeeded(*each) for each in self._first.inheritance.described()),
            base_seed_consumers=tuple(session.isolation.base_seed_consumers(case.item)),
            compared=first.has_results,
            lacks_values=self._lacks_values,
            sanitized=case.was_sanitized or case.sanitizer_found_fault,
            sanitizer_found_fault=case.sanitizer_found_fault,
            values=tuple(Value(key.name, key.occurrence, *x.bits) for key, x in listed.items()),
            skipped_values=first.skipped_values,
            left_out=first.left_out | findings.last.left_out,
            emulated=atomics.emulated(case, findings),
            could_emulate=atomics.could_emulate(case, findings),
            not_run_elsewhere=case.not_run_elsewhere,
            baseline=self._baseline,
            margins=case.margins,
            trace=case.trace_check,
            parting=self._parting(),
            failed_run=self._failed_run() if findings.failed else None,
            same_seed=findings.same_seed,
            other_seeds=findings.other_seeds,
        )
        if not self._failed:
            return result
        halted = findings.halted or self._diagnosis.halted
        interrupted = findings.interrupted or self._diagnosis.interrupted
        diagnosis = replace(self._diagnosis, halted=halted, interrupted=interrupted)
        return replace(
            result,
            diagnosis=self._shortened(diagnosis),
            halted=halted,
            forgot_to_seed=bool(case.program and case.program.diagnosis),
            remarks=(*filter(None, [session.devices.broken]), *session.start.problems),
            reproduce=self.command and str(self.command),
        )

    def _parting(self) -> "Parting | None":
        if (check := self._case.trace_check) and check.against and (self._passed or check.parting):
            return check.parting
        found = self._diagnosis.parting or self._findings.last.parting
        return found and found.shortened(self._session.names.shorten)

    def _failed_run(self) -> FailedRun:
        findings, last = self._findings, self._findings.last
        return FailedRun(
            findings.runs,
            self._case.runs_at_a_seed,
            self._device(last),
            self._device(findings.first),
            hash_seed=last.process and last.process.hash_seed,
            error=last.error if last.process else None,
            void=last.void,
            reseeded=last.conditions.seed != findings.seed,
            comparison=self._comparison() if findings.differed else None,
        )

    def _comparison(self) -> Comparison:
        found = compare(self._findings.first.values, self._findings.last.values)

        def shortened(each: Difference) -> Difference:
            return replace(each, where=self._session.names.shorten(each.where))

        largest = found.largest and shortened(found.largest)
        return replace(found, first=tuple(map(shortened, found.first)), largest=largest)

    def _device(self, trial: Trial) -> str | None:
        devices = self._case.devices
        return str(devices[trial.conditions.device]) if devices else None

    def _shortened(self, diagnosis: Diagnosis) -> Diagnosis:
        """Return the diagnosis with relative paths, and with the source text of each line."""
        shorten, name = self._session.names.shorten, diagnosis.earlier_test
        sources = tuple(
            x._replace(place=x.place.shortened(shorten), text=source_line(x.place.where or ""))
            for x in diagnosis.sources
        )
        earlier = name and self._session.earlier()[name].nodeid
        return replace(diagnosis, sources=sources, earlier_test=earlier)

    def reports(self, result: Result) -> list[pytest.TestReport]:
        """Return the reports of the run that matters, with the teardown's last."""
        item, reports, last = self._case.item, self._shown.reports, self._findings.last
        self._shown.count_subtests()
        call = reports[-2]
        if self._fails_our_checks:
            objection = "Its values differ."
            with contained("describe the difference"):
                objection = text.objection(result) or objection
            call.longrepr = annotate.failure_text(item, objection)
            vars(call).pop("wasxfail", None)
            call.outcome = "failed" if self._failed else "skipped"
            if not self._failed:
                call.wasxfail = self._excuse or ""
        elif last.skipped and last.process:
            skip(item, call, f"in a fresh process: {last.skipped}")
        if self._failed:
            with contained("explain the failure"):
                failed = next(each for each in reports if each.failed)
                if explanation := text.explanation(result):
                    annotate.add_text(failed, explanation)
                if result.cause:
                    annotate.begin_short_line(failed, text.cause_and_culprit(result))
        return list(reports)


def skip(item: pytest.Item, report: pytest.TestReport, reason: str) -> None:
    path, line, _ = item.reportinfo()
    report.outcome, report.longrepr = "skipped", (str(path), (line or 0) + 1, f"Skipped: {reason}")
