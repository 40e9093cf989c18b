"""The runner for this process: set-up, call and teardown, as often as asked, reporting nothing."""

import inspect
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

from pytest_gpudet import _conditions as vary
from pytest_gpudet._harness import compat, neighbours
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.parameters import keep_parameters
from pytest_gpudet._harness.session.devices import gpu_number, synchronize
from pytest_gpudet._harness.session.isolation import Pin
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Undo
from pytest_gpudet._runs.trials import Conditions, Halt, Trial
from pytest_gpudet._tracing.lines import tracing
from pytest_gpudet._values import active, capture
from pytest_gpudet._values.frames import operands, release_frames
from pytest_gpudet._values.recorder import Recorder, fingerprint


@dataclass
class Details:
    """What pytest would have reported of a run."""

    reports: list[pytest.TestReport] = field(default_factory=list)  # subtests among them
    count_subtests: Callable[[], object] = lambda: None
    skipped_values: int = 0
    left_alone: dict[str, tuple[Pin, bool]] = field(default_factory=dict)
    seeded: bool = True


class InProcess:
    def __init__(self, case: Case, nextitem: pytest.Item | None) -> None:
        self._case = case
        self._item = item = case.item
        self._nextitem = nextitem
        self._hooks: Any = compat.Hooks(item, case.session.retriers)
        self._rewind: list[Undo] = [compat.rewinder(item)]
        self._inherited: list[Undo] = []
        self._hypothesis = neighbours.is_hypothesis_test(item)
        self._reraise: tuple[type[BaseException], ...] = (pytest.exit.Exception,)
        if not item.config.getoption("usepdb", False):
            self._reraise += (KeyboardInterrupt,)
        self._setup_only = item.config.getoption("setuponly", False)
        self._trial = Trial(Conditions(0))
        self._failed_before = False
        self._setup_error: BaseException | None = None
        self._spare_folder: Path | None = None
        self.runs = 0
        self.halted: str | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Around all of a test's runs."""
        hooks, interact = self._hooks, self._hooks.pytest_exception_interact

        def interact_once(**arguments: Any) -> None:
            if not self._failed_before and self._trial.error is None:
                interact(**arguments)

        hooks.pytest_exception_interact = interact_once
        hooks.pytest_runtest_logreport = lambda report: self._keep(report, None)
        with ExitStack() as stack:
            stack.enter_context(compat.diverted(self._item, hooks))
            if self._case.compares:
                stack.enter_context(registry.overlay(capture.watch_assertions))
            self._stack = stack
            yield

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        if self.halted:
            raise Halt(self.halted)
        case, started = self._case, time.perf_counter()
        case.announce(conditions.seed)
        trial = self._trial = Trial(conditions, details=Details())
        devices = (*case.devices[conditions.device :], *case.devices[: conditions.device])
        known = reference.values if reference else None
        recorders = (Recorder(known, copy=case.reruns) for _ in range(2))
        run = active.Run(conditions.seed, devices, *recorders)
        self.runs += 1
        outer, active.run = active.run, run
        try:
            self._run(trial, run, reference, last)
        finally:
            active.run = outer
            compat.close_request(self._item)
        trial.seconds = time.perf_counter() - started
        if trial.error is not None:
            self.halted = self.halted or case.session.devices.broken
            if not self._failed_before:
                self._failed_before = True
                self._stack.enter_context(compat.without_formatting(self._item))
        return trial

    def _run(self, trial: Trial, run: active.Run, reference: Trial | None, last: bool) -> None:
        item, hooks = self._item, self._hooks
        begun = False  # other plugins' teardown hooks fail unless their set-up hooks have run
        with ExitStack() as whole_run, ExitStack() as conditions:

            def setup() -> None:
                __tracebackhide__ = True
                nonlocal begun
                self._prepare(whole_run, conditions, trial, run)
                begun = True
                hooks.pytest_runtest_setup(item=item)

            def teardown() -> None:
                __tracebackhide__ = True
                # With the real next item, wide fixtures would go, and with them any further run.
                final = last and not trial.fails(reference)
                nextitem = self._nextitem if final else item.parent
                # A broken GPU was reported once. Whatever else is asked of it will fail too.
                broken = [RuntimeError] if self._case.session.devices.broken else []
                with suppress(*broken), conditions:
                    if begun:
                        hooks.pytest_runtest_teardown(item=item, nextitem=nextitem)
                    synchronize(run.devices)

            if self._phase("setup", setup).passed and not self._setup_only:
                self._phase("call", lambda: self._call(trial, run))
            trial.values = run.recorder.values or run.asserted.values
            if self.runs == 1:
                isolation = self._case.session.isolation
                self._inherited = isolation.inherited()
                trial.details.left_alone = isolation.left_alone()
            folder = compat.own_tmp_path(item)
            self._phase("teardown", teardown)
        trial.values = run.recorder.values or run.asserted.values
        trial.details.skipped_values = 0 if run.recorder.values else run.asserted.skipped
        trial.details.count_subtests = compat.take_failed_subtests(item)
        if self.runs > 1 and folder is not None:
            self._tidy(folder, wanted=trial.fails(reference) and self._case.stage == "run")
        if self.halted:
            raise Halt(self.halted)

    def _prepare(
        self, whole_run: ExitStack, conditions: ExitStack, trial: Trial, run: active.Run
    ) -> None:
        item, case, session = self._item, self._case, self._case.session
        first = self.runs == 1
        if not first:
            for undo in self._rewind:
                undo()
        elif case.reruns:
            self._rewind.append(keep_parameters(item))
        compat.open_request(item)
        # Only the first run's warnings are shown, and no run's filters outlive it.
        whole_run.enter_context(warnings.catch_warnings(record=not first))
        whole_run.callback(session.isolation.end)
        trial.details.seeded = session.isolation.begin(item, run.seed, case.plan.asks or not first)
        if run.seed == case.seed:
            for go_back in self._inherited:
                go_back()
        if self._hypothesis:
            whole_run.callback(neighbours.seed_hypothesis(item, run.seed))
        gpu = gpu_number(conditions.enter_context(run.devices[0])) if run.devices else None
        session.timeouts.start(conditions, item)
        given = trial.conditions
        if given.threads and (fixed := session.thread_counts.fixed_for(item)):
            given = given._replace(threads=fixed)
        vary.apply(conditions, given, registry, gpu, trial.sites)

    def _call(self, trial: Trial, run: active.Run) -> None:
        __tracebackhide__ = True
        item = self._item
        with ExitStack() as stack:
            if isinstance(item, pytest.Function) and not self._hypothesis:
                code = trial.conditions.trace and getattr(
                    inspect.unwrap(item.obj), "__code__", None
                )
                if code:
                    trace = Recorder()
                    trial.trace = trace.values
                    stack.enter_context(tracing(code, registry, trace))
                if self._case.plan.asks or self._case.session.options.baseline:
                    capture.record_return(stack, item)
            self._hooks.pytest_runtest_call(item=item)
        synchronize(run.devices)

    def _phase(
        self, when: Literal["setup", "call", "teardown"], action: Callable[[], None]
    ) -> pytest.TestReport:
        item = self._item
        call = pytest.CallInfo.from_call(action, when, self._reraise)
        report: pytest.TestReport = self._hooks.pytest_runtest_makereport(item=item, call=call)
        error = call.excinfo.value if call.excinfo else None
        if error is not None and compat.is_interactive(call, report):
            self._hooks.pytest_exception_interact(node=item, call=call, report=report)
        self._keep(report, error)
        if error is not None and not report.passed:
            self._case.session.devices.check(self._case.devices, item.nodeid)
            if when == "setup" and error is self._setup_error:
                self.halted = "A wider fixture failed, and pytest does not set it up twice."
            elif when == "setup":
                self._setup_error = error
            if when == "call" and (self._case.requested or self._case.session.options.diagnose):
                self._trial.operands = _digest_of_numbers(operands(error))
            if self._failed_before:  # the first failure's frames may serve a post-mortem
                release_frames(error)
        return report

    def _keep(self, report: pytest.TestReport, error: BaseException | None) -> None:
        trial, is_subtest = self._trial, hasattr(report, "context")
        trial.details.reports.append(report)
        xfailed = report.skipped and hasattr(report, "wasxfail")
        # A strict xfail that passes is reported as failed, but is judged over all the runs.
        xpassed = error is None and str(report.longrepr).startswith("[XPASS(strict)]")
        if report.skipped and not is_subtest:
            trial.skipped = True
        if trial.error is None and (
            (report.failed and not xpassed) or (xfailed and not is_subtest)
        ):
            trial.error = type(error).__name__ if error is not None else "a failure"

    def _tidy(self, folder: Path, *, wanted: bool) -> None:
        """Keep the latest `tmp_path`, so that the next gets a new name, and that of the failure."""
        if self._spare_folder is not None:
            shutil.rmtree(self._spare_folder, ignore_errors=True)
        self._spare_folder = None if wanted else folder


def _digest_of_numbers(variables: dict[str, object]) -> str:
    """By this, diagnosis tells apart the runs of a bare `assert` that fails every time."""
    recorder = Recorder(copy=False)
    for name, value in variables.items():
        parts = value if isinstance(value, list | tuple) else [value]
        # Not strings, which are as likely to be temporary paths.
        if all(isinstance(each, int | float) or hasattr(type(each), "dtype") for each in parts):
            recorder.offer(name, value, registry.loaded(), "")
    return fingerprint(recorder.values) if recorder.values else ""
