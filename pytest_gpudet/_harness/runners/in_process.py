"""The runner for this process: set-up, call and teardown, as often as asked, reporting nothing."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import synchronize
from pytest_gpudet._harness import compat, neighbours
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.session.isolation import Inheritance
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._runs.trials import Halt, Trial
from pytest_gpudet._values import checks
from pytest_gpudet._values.frames import digest_of_operands, release_frames
from pytest_gpudet._values.parameters import keep_contents
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.training import loaders
from pytest_gpudet._values.unasked import assertions

_NOTHING = nullcontext()


@dataclass
class Details:
    """What pytest would have reported of a run, and how it was seeded."""

    reports: list[pytest.TestReport] = field(default_factory=list)  # subtests among them
    count_subtests: Callable[[], object] = lambda: None
    inheritance: Inheritance = Inheritance()  # noqa: RUF009 (it is immutable)
    seeded: bool = True


class InProcess:
    def __init__(self, case: Case, nextitem: pytest.Item | None) -> None:
        self._case = case
        self._item = item = case.item
        self._nextitem = nextitem
        self._hooks: Any = compat.Hooks(item, case.session.retriers)
        self._rewind: list[Undo] = [compat.rewinder(item)]
        self._inherited: list[Undo] = []
        self._reraise: tuple[type[BaseException], ...] = (pytest.exit.Exception,)
        if not item.config.getoption("usepdb", False):
            self._reraise += (KeyboardInterrupt,)
        self._setup_only = item.config.getoption("setuponly", False)
        self._trial = Trial(Conditions(0))
        self._details = Details()
        # Making a report takes a fifth of a quick run, and that of a later run is rarely shown.
        self._has_plain_reports = compat.has_plain_reports(item, self._hooks)
        self._reports_can_wait = False
        self._unreported: list[pytest.CallInfo[None]] = []
        options = case.session.options
        self._may_return = bool(case.plan.overrides_suite or options.baseline or options.traces)
        is_function = isinstance(item, pytest.Function) and not case.is_hypothesis_test
        self._wraps = is_function and (self._may_return or case.takes_everything)
        self._failed_before = False
        self._setup_error: BaseException | None = None
        self._spare_folder: Path | None = None
        self._shared: dict[str, object] = {}
        self._memo: dict[object, Any] = {}
        everything = case.takes_everything
        self._scope = partial(trial_scope, memo=self._memo, copy=case.reruns, everything=everything)
        self.runs = 0
        self.halted: str | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Apply what lasts for all of a test's runs."""
        hooks, interact = self._hooks, self._hooks.pytest_exception_interact

        def interact_once(**arguments: Any) -> None:
            if not self._failed_before and self._trial.error is None:
                interact(**arguments)

        hooks.pytest_exception_interact = interact_once
        hooks.pytest_runtest_logreport = lambda report: self._keep(report, None)
        with ExitStack() as stack:
            stack.enter_context(compat.diverted(self._item, hooks))
            if self._case.compares:
                everything = self._case.takes_everything
                checks.watch(stack, assertions.take_operands, everything=everything)
            self._stack = stack
            stack.callback(self._case.session.isolation.end)
            stack.callback(self._memo.clear)
            yield

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        if self.halted:
            raise Halt(self.halted)
        case, item = self._case, self._item
        case.announce(conditions.seed)
        self.runs += 1
        self._details, self._unreported = Details(), []
        self._reports_can_wait = reference is not None and self._has_plain_reports
        self._make_as_new()
        given = self._respecting_suite(conditions)
        try:
            # Only the first run's warnings are shown, and no run's filters outlive it.
            with (
                warnings.catch_warnings(record=self.runs > 1),
                self._scope(given, case.devices, reference, seed=self._seed) as (trial, run),
            ):
                self._trial, trial.details, trial.conditions = trial, self._details, conditions
                is_watched = self.runs == 1 and case.compares and not case.requested
                with loaders.warning_of_shared_draws(run.draws) if is_watched else _NOTHING:
                    folder = self._run(trial, run, reference, last)
        finally:
            compat.close_request(item)
        case.first_seconds = case.first_seconds or trial.seconds
        if self._unreported and trial.fails(reference):
            self._catch_up()
        self._details.count_subtests = compat.take_failed_subtests(item)
        if self.runs > 1 and folder is not None:
            self._tidy(folder, wanted=trial.fails(reference) and case.stage == "run")
        if self.halted:
            raise Halt(self.halted)
        if trial.error is not None:
            self.halted = case.session.devices.broken
            if not (self._failed_before or trial.skipped):  # as after an xfail
                self._failed_before = True
                self._stack.enter_context(compat.without_formatting(item))
        return trial

    def wider_fixtures(self) -> dict[str, object]:
        """Return the values that the test's runs share, by name."""
        return self._shared

    def _make_as_new(self) -> None:
        if self.runs > 1:
            for undo in self._rewind:
                undo()
        elif self._case.reruns:
            self._rewind.append(keep_contents(compat.function_parameters(self._item)))
        compat.open_request(self._item)

    def _respecting_suite(self, conditions: Conditions) -> Conditions:
        """Give the conditions the thread count that the suite has fixed, if it has fixed one."""
        counts = self._case.session.start.thread_counts
        if conditions.threads and counts and not conditions.force_threads:
            fixed = counts.fixed_for(reversed(self._item.listchain()))
            return conditions._replace(threads=fixed or conditions.threads)
        return conditions

    def _seed(self, seed: int) -> Undo:
        case, isolation = self._case, self._case.session.isolation
        overrides_suite = case.plan.overrides_suite or self.runs > 1
        self._details.seeded = isolation.begin(self._item, seed, overrides_suite)
        if seed == case.seed:
            for go_back in self._inherited:
                go_back()
        # Later runs are all seeded alike, so the generators need not be put back between them.
        return isolation.end if self.runs == 1 else lambda: None

    def _run(self, trial: Trial, run: Run, reference: Trial | None, last: bool) -> Path | None:
        """Returns the run's `tmp_path`."""
        item, hooks, session = self._item, self._hooks, self._case.session

        def setup() -> None:
            __tracebackhide__ = True
            around, self._case.around_setup = self._case.around_setup, None
            with around(run) if around else _NOTHING:
                hooks.pytest_runtest_setup(item=item)

        def teardown() -> None:
            __tracebackhide__ = True
            # With the real next item, pytest would tear down the shared fixtures that further runs
            # need.
            final = last and not trial.fails(reference)
            nextitem = self._nextitem if final else item.parent
            try:
                hooks.pytest_runtest_teardown(item=item, nextitem=nextitem)
                synchronize(run.devices)
            except RuntimeError:
                if not session.devices.broken:  # which was reported once, and fails all later tests
                    raise
            finally:
                neighbourly.close()

        with ExitStack() as neighbourly:
            if self._case.is_hypothesis_test:
                with problems.contained("seed Hypothesis"):
                    neighbourly.callback(neighbours.seed_hypothesis(item, run.seed))
            session.timeouts.start(neighbourly, item)
            if self._phase("setup", setup) and not self._setup_only:
                self._phase("call", lambda: self._call(run))
            run.shared = session.fixture_values.of(item)
            run.hear_children()
            trial.values = run.values()
            if self.runs == 1:
                self._inherited = session.isolation.rewinds()
                self._details.inheritance = session.isolation.inheritance()
            if self.runs == 1 and session.options.diagnose:
                self._shared = compat.wider_fixtures(item)
            folder = compat.own_tmp_path(item)
            self._phase("teardown", teardown)
        return folder

    def _call(self, run: Run) -> None:
        __tracebackhide__ = True
        item, case = self._item, self._case
        unwrap = compat.wrap_test(item, self._wrapped) if self._wraps else None
        around, case.around_call = case.around_call, None
        try:
            with around(run) if around else _NOTHING:
                self._hooks.pytest_runtest_call(item=item)
        finally:
            if unwrap:
                unwrap()
        if not case.session.devices.broken:  # otherwise an earlier test broke it, and reported that
            synchronize(run.devices)

    def _wrapped(self, test: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a test so that what it returns, and perhaps what it holds, become its values."""
        if self._case.takes_everything:
            from pytest_gpudet._values.unasked.held import holding

            name = getattr(self._item, "originalname", self._item.name)
            test = holding(test, name, compat.wider_fixtures(self._item))
        return assertions.recording(test) if self._may_return else test

    def _phase(
        self, when: Literal["setup", "call", "teardown"], action: Callable[[], None]
    ) -> bool:
        """Run one phase, and return whether it passed."""
        item = self._item
        call = pytest.CallInfo.from_call(action, when, self._reraise)
        if self._reports_can_wait and call.excinfo is None and compat.passes_plainly(item):
            self._unreported.append(call)
            return True
        self._catch_up()
        report: pytest.TestReport = self._hooks.pytest_runtest_makereport(item=item, call=call)
        error = call.excinfo.value if call.excinfo else None
        if error is not None and compat.is_interactive(call, report):
            self._hooks.pytest_exception_interact(node=item, call=call, report=report)
        self._keep(report, error)
        if error is not None and not report.passed:
            self._case.session.devices.check(self._case.devices, item.nodeid)
            if when == "setup" and error is self._setup_error:
                self.halted = "A shared fixture failed, and pytest does not set it up twice."
            elif when == "setup":
                self._setup_error = error
            if when == "call" and (self._case.requested or self._case.session.options.diagnose):
                with problems.contained("look at the failed statement"):
                    self._trial.operands = digest_of_operands(error)
            if self._failed_before:  # the first failure's frames may serve a post-mortem
                release_frames(error)
        return report.passed

    def _catch_up(self) -> None:
        while self._unreported:
            call = self._unreported.pop(0)
            report = self._hooks.pytest_runtest_makereport(item=self._item, call=call)
            self._details.reports.append(report)

    def _keep(self, report: pytest.TestReport, error: BaseException | None) -> None:
        self._catch_up()  # before a subtest's
        trial, is_subtest = self._trial, hasattr(report, "context")
        self._details.reports.append(report)
        if report.passed:
            return
        xfailed = report.skipped and hasattr(report, "wasxfail")
        # A strict xfail that passes is reported as failed, but is judged over all the runs.
        xpassed = error is None and str(report.longrepr).startswith("[XPASS(strict)]")
        if report.skipped and not is_subtest:
            trial.skipped = compat.skip_reason(report)
        raised = (report.failed and not xpassed) or (xfailed and not is_subtest)
        if trial.error is None and raised:
            trial.error = type(error).__name__ if error is not None else "a failure"
            if error is not None and problems.is_shortage(error):
                trial.shortage = problems.headline(error)

    def _tidy(self, folder: Path, *, wanted: bool) -> None:
        """Keep the latest `tmp_path`, so that the next gets a new name, and that of the failure."""
        if self._spare_folder is not None:
            shutil.rmtree(self._spare_folder, ignore_errors=True)
        self._spare_folder = None if wanted else folder
