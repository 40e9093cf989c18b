"""The runner for this process: set-up, call and teardown, as often as asked, reporting nothing."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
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
from pytest_gpudet._values.frames import digest_of_operands, release_frames
from pytest_gpudet._values.parameters import keep_contents
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.unasked import assertions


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
        self._failed_before = False
        self._setup_error: BaseException | None = None
        self._spare_folder: Path | None = None
        self._shared: dict[str, object] = {}
        self._memo: dict[object, Any] = {}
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
                assertions.watch_libraries(stack)
            if self._case.takes_everything:
                from pytest_gpudet._values.unasked import checks

                checks.watch(stack)
            self._stack = stack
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
        self._details = Details()
        self._make_as_new()
        given, copy = self._respecting_suite(conditions), case.reruns
        try:
            # Only the first run's warnings are shown, and no run's filters outlive it.
            with (
                warnings.catch_warnings(record=self.runs > 1),
                trial_scope(
                    given,
                    case.devices,
                    reference,
                    seed=self._seed,
                    copy=copy,
                    everything=case.takes_everything,
                    memo=self._memo,
                ) as scope,
            ):
                trial, run = scope
                self._trial, trial.details, trial.conditions = trial, self._details, conditions
                folder = self._run(trial, run, reference, last)
        finally:
            compat.close_request(item)
        self._details.count_subtests = compat.take_failed_subtests(item)
        if self.runs > 1 and folder is not None:
            self._tidy(folder, wanted=trial.fails(reference) and case.stage == "run")
        if self.halted:
            raise Halt(self.halted)
        if trial.error is not None:
            self.halted = case.session.devices.broken
            if not self._failed_before:
                self._failed_before = True
                self._stack.enter_context(compat.without_formatting(item))
        return trial

    def wider_fixtures(self) -> dict[str, object]:
        """The values that the test's runs share, by name."""
        return self._shared

    def _make_as_new(self) -> None:
        if self.runs > 1:
            for undo in self._rewind:
                undo()
        elif self._case.reruns:
            self._rewind.append(keep_contents(compat.function_parameters(self._item)))
        compat.open_request(self._item)

    def _respecting_suite(self, conditions: Conditions) -> Conditions:
        """With the thread count that the suite has fixed, if it has."""
        counts = self._case.session.start.thread_counts
        if conditions.threads and counts:
            fixed = counts.fixed_for(reversed(self._item.listchain()))
            return conditions._replace(threads=fixed or conditions.threads)
        return conditions

    def _seed(self, seed: int) -> Undo:
        case, isolation = self._case, self._case.session.isolation
        self._details.seeded = isolation.begin(self._item, seed, case.plan.asks or self.runs > 1)
        if seed == case.seed:
            for go_back in self._inherited:
                go_back()
        return isolation.end

    def _run(self, trial: Trial, run: Run, reference: Trial | None, last: bool) -> Path | None:
        """Returns the run's `tmp_path`."""
        item, hooks, session = self._item, self._hooks, self._case.session

        def setup() -> None:
            __tracebackhide__ = True
            hooks.pytest_runtest_setup(item=item)

        def teardown() -> None:
            __tracebackhide__ = True
            # With the real next item, wider fixtures would go, and with them any further run.
            final = last and not trial.fails(reference)
            nextitem = self._nextitem if final else item.parent
            # A broken GPU was reported once. Whatever else is asked of it will fail too.
            with suppress(*[RuntimeError] * bool(session.devices.broken)), neighbourly:
                hooks.pytest_runtest_teardown(item=item, nextitem=nextitem)
                synchronize(run.devices)

        with ExitStack() as neighbourly:
            if self._case.is_hypothesis_test:
                with problems.contained("seed Hypothesis"):
                    neighbourly.callback(neighbours.seed_hypothesis(item, run.seed))
            session.timeouts.start(neighbourly, item)
            if self._phase("setup", setup).passed and not self._setup_only:
                self._phase("call", lambda: self._call(trial, run))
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

    def _call(self, trial: Trial, run: Run) -> None:
        __tracebackhide__ = True
        item, case = self._item, self._case
        with ExitStack() as stack:
            may_return = isinstance(item, pytest.Function) and not case.is_hypothesis_test
            if may_return and run.implicit is not None:
                from pytest_gpudet._values.unasked.held import holding

                name, shared = getattr(item, "originalname", item.name), compat.wider_fixtures(item)
                stack.callback(compat.wrap_test(item, lambda test: holding(test, name, shared)))
            if may_return and (case.plan.asks or case.session.options.baseline):
                stack.callback(compat.wrap_test(item, assertions.recording))
            self._hooks.pytest_runtest_call(item=item)
        if not case.session.devices.broken:  # else an earlier test did it, and has been told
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
                with problems.contained("look at the failed statement"):
                    self._trial.operands = digest_of_operands(error)
            if self._failed_before:  # the first failure's frames may serve a post-mortem
                release_frames(error)
        return report

    def _keep(self, report: pytest.TestReport, error: BaseException | None) -> None:
        trial, is_subtest = self._trial, hasattr(report, "context")
        self._details.reports.append(report)
        if report.passed:
            return
        xfailed = report.skipped and hasattr(report, "wasxfail")
        # A strict xfail that passes is reported as failed, but is judged over all the runs.
        xpassed = error is None and str(report.longrepr).startswith("[XPASS(strict)]")
        if report.skipped and not is_subtest:
            trial.skipped = compat.skip_reason(report)
        if trial.error is None and (
            (report.failed and not xpassed) or (xfailed and not is_subtest)
        ):
            trial.error = type(error).__name__ if error is not None else "a failure"
            if error is not None and problems.is_shortage(error):
                trial.shortage = problems.headline(error)

    def _tidy(self, folder: Path, *, wanted: bool) -> None:
        """Keep the latest `tmp_path`, so that the next gets a new name, and that of the failure."""
        if self._spare_folder is not None:
            shutil.rmtree(self._spare_folder, ignore_errors=True)
        self._spare_folder = None if wanted else folder
