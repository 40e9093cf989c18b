"""Gathers every test's record in the process that is in charge, and writes the files."""

from collections import Counter
from typing import Any

import pytest

from pytest_gpudet._harness.results import annotate
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._libraries import registry
from pytest_gpudet._report import crash_note as trail

FORMAT = 1
_WORST_FIRST = ("failed", "error", "xfailed", "xpassed", "skipped", "passed")


class Ledger:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._outcomes: dict[tuple[str, object], str] = {}
        self.records: dict[tuple[str, object], dict[str, Any]] = {}
        self.settings: dict[str, str] = {}  # as xdist's workers had them
        self.problems: list[str] = []

    def add(self, report: pytest.TestReport) -> None:
        record = getattr(report, annotate.RECORD, None)
        if record is None and report.outcome == "passed" and not hasattr(report, "wasxfail"):
            return
        key = report.nodeid, getattr(report, "worker_id", None)  # --dist=each runs a test on each
        outcomes = (self._outcomes.pop(key, "passed"), _outcome(report))
        outcome = min(outcomes, key=_WORST_FIRST.index)
        if record is not None:
            self.records[key] = {**record, "outcome": outcome}
        elif report.when != "teardown":
            self._outcomes[key] = outcome

    def add_crash(self, report: pytest.TestReport, worker: str) -> None:
        """Give the report of a dead xdist worker the seed and command of its last run."""
        session, crumb = self._session, None
        if session.trail_folder is not None:
            paths = session.trail_folder.glob(f"{session.run_id}-{worker}.*")
            crumb = next(filter(None, map(trail.take, paths)), None)
        record = annotate.new_record(report.nodeid, None)
        if crumb is not None and crumb.nodeid == report.nodeid:
            record |= {"seed": int(crumb.seed), "reproduce": crumb.command, "runs": None}
            during = f"It died in {crumb.status}.\n" if crumb.status else ""
            footer = annotate.footer(crumb.seed, crumb.base_seed, crumb.command)
            annotate.add_text(report, during + footer)
            annotate.add_properties(report, record)
        setattr(report, annotate.RECORD, record)

    def count(self, key: str) -> Counter[Any]:
        return Counter(record[key] for record in self.records.values() if record.get(key))

    def environment(self) -> dict[str, Any]:
        from pytest_gpudet._devices import environment as audit

        devices = self._session.devices
        used = {name for record in self.records.values() for name in record["devices"]}
        return {
            "devices": [str(device) for device in devices.pool] or sorted(used) or ["cpu:0"],
            **audit.machine(devices.discovery),
            "settings": self.settings or audit.settings(registry.loaded()),
        }

    def write_files(self) -> None:
        options = self._session.options
        if not (options.report or options.baseline_update):
            return
        from pytest_gpudet._harness.results import baselines
        from pytest_gpudet._values.baseline import BaselineError
        from pytest_gpudet._values.files import write_json

        environment, records = self.environment(), self.records.values()
        entries = dict(
            each["_entry"] for each in records if "_entry" in each and each["outcome"] == "passed"
        )
        if options.baseline_update and entries:
            stored = {name: value for name, value in environment.items() if name != "devices"}
            try:
                baselines.update(self._session, entries, stored)
            except (OSError, BaselineError) as error:
                self.problems.append(f"cannot write the baseline {options.baseline}: {error}")
        if options.report:
            tests = [{key: each[key] for key in each if key[0] != "_"} for each in records]
            seed = self._session.base_seed
            try:
                write_json(
                    options.report,
                    {"format": FORMAT, "seed": seed, "environment": environment, "tests": tests},
                )
            except OSError as error:
                self.problems.append(f"cannot write the report {options.report}: {error}")


def _outcome(report: pytest.TestReport) -> str:
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed"
    if hasattr(report, "context"):  # a subtest that skips does not skip its test
        return "passed"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return "skipped" if report.skipped else "passed"
