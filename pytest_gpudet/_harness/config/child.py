"""A fresh process's own side: a pytest that does what its parent asks, and leaves no mark."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Container, Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from pytest_gpudet import _no_rewrite
from pytest_gpudet._devices import environment
from pytest_gpudet._files.overwrites import Overwrites, Phase
from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import Options
from pytest_gpudet._harness.config.server import Server
from pytest_gpudet._harness.names import Names
from pytest_gpudet._patching.ownership import is_own
from pytest_gpudet._processes import imports, protocol
from pytest_gpudet._processes.forking import Forker
from pytest_gpudet._runs import serialize
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.start import begin_fixture, begin_process
from pytest_gpudet._runs.trials import Halt, Runner, Trial

# The parent's options that would spread the tests, stop early, prompt, or write over its files.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "debug", "maxfail"), None),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip"), False),
    **dict.fromkeys(("usepdb", "trace", "distload", "looponfail", "json_report"), False),
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "color": "no",
}


class Order(NamedTuple):
    """One pytest to run."""

    request: serialize.Request
    folder: Path  # through which it reports. It is removed however this process ends
    arguments: Sequence[str]
    variables: Mapping[str, str | None]  # None removes one
    is_typed: bool  # as the `pytest` command, which does not put the current folder on the path


orders: list[tuple[Order, Overwrites]] = []
"""Has this process's order, until its pytest takes that. One that a test starts gets none."""


def main(usual_path: list[str]) -> None:
    """The arguments are the parent's folder and, where processes can fork, a socket."""
    last: list[Callable[[], None]] = []
    atexit.register(lambda: [each() for each in last])  # first, so that it is called last
    folder, socket = Path(sys.argv[1]), sys.argv[2:]
    files = Overwrites(folder)  # before the imports, which may make temporary folders
    last.append(files.save)
    descriptors = Forker(folder, int(socket[0])).serve(_warm_up) if socket else []
    order: Order = protocol.read(folder / "order")
    request = order.request._replace(descriptors=descriptors)
    orders.append((order._replace(request=request), files))
    if request.first_run is None:  # a program's files have a guard of their own
        files.begin(order.folder)
    imports.set_variables(order.variables, os.environ)
    sys.argv[1:] = order.arguments
    if order.is_typed:
        sys.path[:] = usual_path
    inherited, status = set(sys.modules), pytest.main()
    if socket:  # under compute-sanitizer, CUDA must end as usual
        last.append(partial(_exit_early, status, inherited))
    sys.exit(status)


def _warm_up() -> None:
    """Load our own modules and search the libraries, which every run would otherwise do."""
    import_module("pytest_gpudet.plugin")
    import_module("pytest_gpudet._harness.protocol")
    import_module("pytest_gpudet._conditions.thread_counts").ThreadCounts().collected()


def _exit_early(status: int, inherited: Container[str]) -> None:
    """Finalize only the user's own modules, since the libraries take far longer."""
    for name, module in reversed(list(sys.modules.items())):
        if name not in inherited and type(module) is ModuleType and is_own(name):
            vars(module).clear()
    gc.collect()
    sys.stdout.flush()
    os._exit(status)


class Child:
    def __init__(
        self, config: pytest.Config, order: Order, files: Overwrites, problems: list[str]
    ) -> None:
        """`problems` gets the errors in our own work, which the parent is to show."""
        _no_rewrite.unmark()  # we were imported before pytest had marked us
        self.folder, self._request, self._problems = order.folder, order.request, problems
        self._process = self._request.process
        self._server: Server | None = None
        if self._process and self._request.descriptors:
            self._server = Server(self._request, files.handed_over)
            config.pluginmanager.register(self._server)
        self._files = files
        self._target: pytest.Item | None = None
        config.add_cleanup((stack := ExitStack()).close)
        self._imports = imports.Recorder(stack).imports if self._request.runs else []
        self._sites = begin_process(stack, self._process) if self._process else {}
        config.pluginmanager.register(self)

    @property
    def request(self) -> serialize.Request:
        return self._server.request if self._server else self._request

    @property
    def has_runs(self) -> bool:
        """Whether it has runs to make. Otherwise it tries a reproduce command just as printed."""
        return self._process is not None

    def restrain(self, options: Options) -> None:
        """Turn off the options that would search further, or write the parent's files."""
        options.rerun, options.diagnose, options.report = 0, False, None
        options.html, options.known, options.known_update = None, None, False
        options.sanitize &= not self.has_runs
        options.trace, options.against = None, None if self.has_runs else options.against
        if self.has_runs or options.baseline_update:
            options.baseline, options.baseline_update = None, False

    def is_target(self, stable_name: str) -> bool:
        return self.has_runs and stable_name == self.request.test

    def run(self, runner: Runner) -> Findings:
        """Make the requested runs, whatever their outcomes."""
        (self.folder / serialize.STARTED).touch()
        settings = {} if self._server else environment.settings()  # that takes milliseconds
        digests = self.request.digests
        first: Trial | None = None
        for conditions in self.request.runs:
            try:
                trial = runner(conditions, first)
            except Halt as halt:
                trial = Trial(conditions, error=str(halt))
            first = first or trial
            if trial.error is not None and trial.details:
                failure = next((each for each in trial.details.reports if not each.passed), None)
                trial.error = (failure and failure.longreprtext) or trial.error
                trial.void = bool(self._server and failure and failure.when == "setup")
            trial.settings, trial.problems = settings, tuple(self._problems)
            for kind, places in self._sites.items():
                trial.sites[kind] = places or trial.sites.get(kind, {})
            differing = {
                key
                for key, leaf in trial.values.items()
                if digests and digests.get(key) != leaf.digest
            }
            serialize.append_trial(self.folder, trial, differing)
            digests = None if differing else digests
        if self._imports:
            protocol.write(self.folder / serialize.IMPORTS, self._imports)
        assert first is not None
        return Findings(first, first, 1, first.fails(None))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        option = vars(config.option)
        option.update({name: value for name, value in _OVERRIDES.items() if name in option})
        option.update(basetemp=self.folder / "temp", log_file=str(self.folder / "log"))
        if self.has_runs and not self._server:
            config.args = list(self.request.files)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        names = Names(config)
        found = {names.of(item).stable: item for item in items}
        self._target = found.get(self.request.test)
        if self._process is not None and not self._server:
            wanted = (*self._process.before, self.request.test)
            items[:] = [found[name] for name in dict.fromkeys(wanted) if name in found]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            with imports.collecting_seldom():
                return (yield)
        finally:
            self._files.save()
            self._files.phase = Phase.TEARDOWN  # for whatever happens outside a test from now on

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._files.during(Phase.TEST):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        """Guard the files of a shared fixture that the parent has too."""
        __tracebackhide__ = True
        is_in_parent = self._server or (self._target and request.node in self._target.listchain())
        if request.scope == "function" or not is_in_parent:
            return (yield)
        fixturedef.addfinalizer((teardown := ExitStack()).close)  # finalizers run last to first
        try:
            with self._files.during(Phase.SETUP), ExitStack() as stack:
                if self._process:
                    begin_fixture(stack, self._process, self._sites)
                return (yield)
        finally:
            phase = self._files.during(Phase.TEARDOWN)
            fixturedef.addfinalizer(partial(teardown.enter_context, phase))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:  # perhaps the test's own module
            reason = compat.skip_reason(report)
            (self.folder / serialize.SKIPPED).write_text(reason, "ascii", "backslashreplace")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and self._target and report.nodeid == self._target.nodeid:
            (self.folder / serialize.FAILED).touch()

    def pytest_sessionfinish(self) -> None:
        gc.freeze()  # pytest collects five times as it ends, which takes a second with PyTorch
