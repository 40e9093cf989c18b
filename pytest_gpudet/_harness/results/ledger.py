"""Collect every test's result in the controlling process, for the summary and the files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpudet._harness.config.outputs import check_output
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._report import crash_note
from pytest_gpudet._values import secrets

if TYPE_CHECKING:
    from pytest_gpudet._report.result import Result

_WORST_FIRST = ("failed", "error", "xfailed", "xpassed", "skipped", "passed")


class Ledger:
    """Most suites give it no result, so it imports what it needs only when it gets one."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outcomes: dict[tuple[str, object], str] = {}
        self._results: dict[tuple[str, object], Result] = {}
        self._crashes: dict[tuple[str, object], tuple[str, str]] = {}
        self._passed: list[str] = []  # kept only if there is a baseline
        self._added: int | None = None  # to the known offenders
        self.settings: dict[str, str] = {}  # as xdist's workers had them
        self.problems: list[str] = []  # files that could not be written

    @property
    def results(self) -> "list[Result]":
        return list(self._results.values())

    def add(self, report: pytest.TestReport) -> None:
        packed = getattr(report, "gpudet", None)
        if self._session.baseline and report.when == "call" and _outcome(report) == "passed":
            self._passed.append(report.nodeid)
        if packed is None and report.outcome == "passed" and not hasattr(report, "wasxfail"):
            return
        key = report.nodeid, getattr(report, "worker_id", None)  # --dist=each runs a test on each
        outcomes = (self._outcomes.pop(key, "passed"), _outcome(report))
        outcome = min(outcomes, key=_WORST_FIRST.index)
        if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
            site = self._session.names.shorten(f"{crash.path}:{crash.lineno}")
            self._crashes.setdefault(key, (secrets.redact(crash.message, secrets.hidden()), site))
        if packed is not None:
            from pytest_gpudet._report.result import Result

            message, site = self._crashes.pop(key, ("", ""))
            self._results[key] = replace(
                Result.unpack(packed), outcome=outcome, message=message, raised_at=site
            )
        elif report.when != "teardown":
            self._outcomes[key] = outcome

    def add_crash(self, report: pytest.TestReport, worker: str) -> None:
        """Give the report of a dead xdist worker the seed and command of its last run."""
        from pytest_gpudet._harness.results import annotate
        from pytest_gpudet._report.result import Result
        from pytest_gpudet._report.text import explanation

        session, note = self._session, None
        if session.notes_folder is not None:
            paths = session.notes_folder.glob(f"{session.run_id}-{worker}.*")
            note = next(filter(None, map(crash_note.take, paths)), None)
        result = Result(report.nodeid, session.base_seed, None)
        if note is not None and note.nodeid == report.nodeid:
            remarks = (f"It died in {note.status}.",) if note.status else ()
            result = replace(
                result, seed=int(note.seed), runs=None, remarks=remarks, reproduce=note.command
            )
            annotate.add_text(report, explanation(result))
        annotate.attach(report, result)

    def environment(self) -> dict[str, Any]:
        from pytest_gpudet._devices import environment

        devices = self._session.devices
        used = {name for result in self.results for name in result.devices}
        return {
            "devices": [str(device) for device in devices.pool] or sorted(used) or ["cpu:0"],
            **environment.machine(devices.discovery),
            "settings": self.settings or self._session.program_settings or environment.settings(),
        }

    def summary(self) -> Iterator[str]:
        session, results = self._session, self.results
        config, options = session.config, session.options
        if results and (options.audit or options.values != "auto"):
            from pytest_gpudet._report.summary import coverage

            yield from coverage(results)
        if results or config.option.verbose < 0:  # -q hides the header
            with_jax = config.option.verbose < 0 and "jax" in sys.modules
            yield from session.header() if with_jax else session.header()[:1]
        verbose = config.option.verbose > 0 and not config.option.collectonly
        if not (results or verbose or options.baseline or options.sanitize):
            return
        from pytest_gpudet._report import atomics, summary
        from pytest_gpudet._report.groups import grouped

        yield from summary.counts(results, verbose=verbose)
        yield from atomics.summary(results, verbose=verbose)
        if options.sanitize and not any(each.devices for each in results):
            yield "gpudet: no test locked a GPU, so none was sanitized; add --gpudet-lock=all"
        if options.baseline is not None:
            updating = options.baseline_update
            written = updating and not self.problems
            yield from summary.baseline(results, updating=updating, written=written)
        if options.sweep:
            from pytest_gpudet._report import margins

            yield from margins.summary(results, asked=options.margins, verbose=verbose)
        yield from summary.known(results, self._added)
        groups = [each for each in grouped(results) if each.example.cause]
        if sum(len(each.results) for each in groups) > 1:
            yield from summary.failures(groups, verbose=verbose)
        hidden = config.getoption("showcapture", "all") != "all"
        if hidden or config.option.tbstyle in ("no", "line"):
            alike = {x.nodeid for each in groups if each.culprits for x in each.results}
            alike -= {each.example.nodeid for each in groups}
            yield from summary.commands([each for each in results if each.nodeid not in alike])
        if verbose:
            yield from summary.environment(self.environment())

    def write_files(self) -> None:
        options, seed, results = self._session.options, self._session.base_seed, self.results
        checks = (each.baseline for each in results if each.outcome == "passed")
        entries = dict(check.entry for check in checks if check and check.entry)
        if options.baseline and entries:
            with self._writing(f"the baseline {options.baseline}"):
                from pytest_gpudet._harness.runners import baselines

                described = self.environment()
                del described["devices"]
                baselines.update(options.baseline, seed, entries, described)
        if options.baseline and not options.baseline_update:
            from pytest_gpudet._harness.runners import baselines

            states = {each.baseline.state for each in results if each.baseline}
            if why := baselines.why_unused(self._session, states, self._passed):
                self.problems.append(f"no test was compared with {options.baseline}: {why}")
        if options.against:
            from pytest_gpudet._report.summary import has_compared_nothing

            if has_compared_nothing(results):
                self.problems.append(f"no test had values to compare with {options.against}")
        if options.report:
            with self._writing(f"the report {options.report}"):
                from pytest_gpudet._report import json_report
                from pytest_gpudet._values.files import write_json

                check_output("report", options.report)
                write_json(options.report, json_report.document(seed, self.environment(), results))
        if options.known and options.known_update:
            with self._writing(f"the known offenders {options.known}"):
                from pytest_gpudet._harness.config import known
                from pytest_gpudet._report.text import cause_and_culprit

                new = (each for each in results if each.differed and each.outcome == "failed")
                self._added = known.update(
                    options.known, {x.name: cause_and_culprit(x) for x in new}
                )
        if options.html:
            with self._writing(f"the page {options.html}"):
                from pytest_gpudet._report.html import page
                from pytest_gpudet._values.files import write_text

                check_output("html", options.html)
                write_text(options.html, page(seed, self.environment(), results))

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.problems.append(f"cannot write {what}: {error}")


def _outcome(report: pytest.TestReport) -> str:
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed"
    if hasattr(report, "context"):  # a subtest that skips does not skip its test
        return "passed"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return "skipped" if report.skipped else "passed"
