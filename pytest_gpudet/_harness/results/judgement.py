"""Turn the findings on a test into pytest's reports and our record."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import SHAKES
from pytest_gpudet._harness.results import annotate
from pytest_gpudet._harness.results.reproduce import Command
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._report import text as wording
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import Tally
from pytest_gpudet._runs.trials import Trial


def failure_text(item: pytest.Item, text: str) -> Any:
    """A `longrepr` without a traceback."""
    try:
        pytest.fail(text, pytrace=False)
    except pytest.fail.Exception as error:
        error.__suppress_context__ = True
        return pytest.Item.repr_failure(item, pytest.ExceptionInfo.from_current())


class Verdict:
    def __init__(self, case: Case, findings: Findings) -> None:
        self._case, self._findings, self._session = case, findings, case.session
        self.tries: Tally | None = None  # of the reproduce command
        last = findings.last
        shows_last = (findings.failed or last.skipped) and last.process is None
        self._details = (last if shows_last else findings.first).details
        self._left_alone = findings.first.details.left_alone
        self._baseline: str | None = None  # how the values stand to it
        self._objection = self._object()
        excused = self._objection is not None and compat.expected_failure(case.item) is not None
        raised = any(report.failed for report in self._details.reports)
        self._failed = not excused and (raised or self._objection is not None)

    def _device(self, trial: Trial) -> str | None:
        devices = self._case.devices
        return str(devices[trial.conditions.device]) if devices else None

    def _object(self) -> str | None:
        """Why a test fails though none of its runs in this process raised."""
        findings, case = self._findings, self._case
        if findings.differed or (findings.failed and findings.last.process):
            devices = self._device(findings.first), self._device(findings.last)
            return wording.objection(findings, case.total // case.plan.seeds, *devices)
        called = any(report.when == "call" for report in self._details.reports)  # --setup-only
        if findings.failed or findings.last.skipped or not called:
            return None
        if self._session.options.baseline is None or not self._details.seeded:
            return None
        from pytest_gpudet._harness.results import baselines

        self._baseline, objection = baselines.check(case, findings.first)
        return objection

    @cached_property
    def command(self) -> Command | None:
        if not self._failed or not self._details.seeded:
            return None
        case, recipe, options = self._case, self._findings.recipe, self._session.options
        scope = annotate.reproducing_scope(case.item, self._left_alone)
        env, before, after = {}, [], []
        if recipe.process is not None:
            env = {"PYTHONHASHSEED": str(recipe.process.hash_seed), **recipe.process.env}
            earlier = self._session.earlier()
            before = [earlier[name] for name in recipe.process.before]
            scope = case.item if before else scope
            # A module is named for its import, so it keeps its place and its tests may come late.
            order = self._session.as_imported([case.item, *before])
            later = order[order.index(case.item) :]
            after = [each for each in later if isinstance(each, pytest.Module)]
            before = [each for each in before if each not in after]
        # Repeating a test takes its generators from a suite that seeds itself.
        more_runs = recipe.repeats > case.plan.repeats and scope is case.item
        more_processes = recipe.processes > case.plan.processes
        if more_processes and not case.plan.repeated:
            more_runs, recipe.repeats = True, max(recipe.repeats, 1)
        shake = tuple(each for each in SHAKES if each in (*options.shake, *recipe.shake))
        self._session.commands.refresh()
        return self._session.commands.for_test(
            scope,
            before=before,
            after=after,
            env=env,
            test_seed=None if self._findings.seed == case.seed else self._findings.seed,
            repeat=recipe.repeats if more_runs else None,
            processes=recipe.processes if more_processes else None,
            shake=shake if recipe.shake else None,
        )

    def reports(self) -> list[pytest.TestReport]:
        """Those of the run that matters, the teardown's last."""
        item, reports = self._case.item, self._details.reports
        self._details.count_subtests()
        if self._objection is not None:
            call = reports[-2]
            call.longrepr = failure_text(item, self._objection)
            vars(call).pop("wasxfail", None)
            call.outcome = "failed" if self._failed else "skipped"
            if not self._failed:
                call.wasxfail = compat.expected_failure(item)
        if self._failed and (text := self._text()):
            annotate.add_text(next(each for each in reports if each.failed), text)
        return list(reports)

    def _text(self) -> str:
        findings, case, session = self._findings, self._case, self._session
        lines = []
        if findings.failed and self._objection is None and case.total > case.plan.seeds:
            total = case.total // case.plan.seeds
            lines.append(wording.raised_in(findings, total, self._device(findings.last)))
        lines += annotate.pin_notes(self._left_alone)
        lines += wording.inquiry(findings, self._culprit, case.plan.seeds > 1)
        if (broken := session.devices.broken) and broken != findings.halted:
            lines.append(broken)
        if findings.cause == "always-fails" and not findings.evidence:
            lines += (
                f"Other seeds do not change what {drawer} drew; --gpudet-seed does."
                for drawer in session.isolation.drawers(case.item)
            )
        if self.command is not None:
            lines.append(annotate.footer(findings.seed, session.base_seed, self.command))
        elif findings.same_seed:
            lines.append("--gpudet-isolate=marked left it unseeded, so no command reproduces it.")
        if self.tries is not None:
            lines.append(wording.verification(self.tries))
        return "\n".join(lines)

    @property
    def _culprit(self) -> str | None:
        findings, names = self._findings, self._session.names
        if findings.cause == "order-dependent":
            return findings.culprit and self._session.earlier()[findings.culprit].nodeid
        return findings.culprit and names.shorten(findings.culprit)

    def record(self) -> dict[str, Any]:
        case, findings, options = self._case, self._findings, self._session.options
        first, ran = findings.first, not findings.last.skipped or findings.failed
        record = annotate.new_record(
            case.item.nodeid, findings.seed if self._details.seeded else None
        )
        record |= {
            "devices": [str(device) for device in case.devices],
            "runs": findings.runs,
            "same_seed": findings.same_seed and asdict(findings.same_seed),
            "other_seeds": findings.other_seeds and asdict(findings.other_seeds),
            "reproduce": self.command and str(self.command),
            "_repeated": case.plan.repeated and ran,
            "_unswept": case.plan.seeds > 1 and bool(self._session.isolation.drawers(case.item)),
            "_compared": bool(first.values),
            "_skipped_values": first.details.skipped_values,
            "_where": self._session.devices.describe() if case.devices else None,
            "_baseline": self._baseline,
        }
        if self._failed:
            record |= {"cause": findings.cause, "culprit": self._culprit, "halted": findings.halted}
            record["verified"] = self.tries and asdict(self.tries)
        if options.report:
            record["values"] = [
                {**key._asdict(), "dtype": dtype, "shape": list(shape), "digest": digest}
                for key, (dtype, shape, digest, *_) in first.values.items()
            ]
        if findings.differed:
            record["difference"] = self._difference()
        if options.baseline_update and self._baseline is not None:
            from pytest_gpudet._values.baseline import entry_for

            record["_entry"] = [case.name.stable, entry_for(findings.seed, first.values)]
        return record

    def _difference(self) -> dict[str, Any]:
        from pytest_gpudet._values.difference import differences

        findings = self._findings
        first = next(differences(findings.first.values, findings.last.values))
        return {
            **first.key._asdict(),
            "run": findings.runs,
            "device": self._device(findings.last),
            "count": first.count,
            "first_index": None if first.first_index is None else list(first.first_index),
            "max_ulps": first.max_ulps,
        }
