"""pytest's hooks. Each is a few lines that hand over; none of this module is public."""

import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpudet import hookspecs
from pytest_gpudet._harness.config import marker, options
from pytest_gpudet._harness.config.startup import startup
from pytest_gpudet._harness.results.ledger import Ledger
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._harness.unmarked import PlainTests
from pytest_gpudet._libraries import registry
from pytest_gpudet._report import crash_note as trail
from pytest_gpudet._report import summary
from pytest_gpudet._values import active

if TYPE_CHECKING:
    from pytest_gpudet._harness.fixture import Gpudet

_SESSION = pytest.StashKey[Session]()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    startup(early_config)


@pytest.hookimpl(trylast=True)  # after the cache is there
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    session = config.stash[_SESSION] = Session(config)
    config.pluginmanager.register(session.timeouts)
    ledger = None if hasattr(config, "workerinput") else Ledger(session)
    if ledger is not None:
        config.pluginmanager.register(_Reporting(session, ledger))
    config.pluginmanager.register(_Running(session, ledger))


@pytest.fixture
def gpudet(request: pytest.FixtureRequest) -> Iterator["Gpudet"]:
    """This run's `seed`, `rng`, `device`, `devices` and `xp`, and `record(name, value)`."""
    from pytest_gpudet._harness.fixture import Gpudet, lease_late

    session, run = request.config.stash[_SESSION], active.run
    with ExitStack() as stack:
        if run is not None and "gpudet" in request.node.fixturenames:
            yield Gpudet(run.seed, run.devices)
        else:  # through getfixturevalue
            yield lease_late(stack, session, request.node)


class _Running:
    """In every process."""

    def __init__(self, session: Session, ledger: Ledger | None) -> None:
        self._session, self._ledger = session, ledger
        self._plain = PlainTests(session)
        # Whether even a passed report may concern us. In most suites, none ever does.
        self._attentive = bool(session.options.report or getattr(session.config.option, "tx", None))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._session.load_random_sources()
        with self._session.thread_counts.watching(None):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if isinstance(collector, pytest.Session):
            self._session.leave_to_conftests(collector)
        elif isinstance(collector, pytest.Module):
            self._session.modules.append(collector)
        with self._session.isolation.collecting(collector):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._session.load_random_sources()  # again, for the conftests found since
        self._session.prepare(session.items)
        self._plain.prepare([item for item in session.items if item not in self._session.plans])
        if self._session.plans:
            self._attentive = True
            # Of the plugins that ask to go first, pluggy calls the one registered last.
            session.config.pluginmanager.register(_Protocol(self._session))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        counts, isolation = self._session.thread_counts, self._session.isolation
        with counts.watching(request.node), isolation.wide_fixture(fixturedef, request):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        session = self._session
        if not session.history:
            session.leave_to_conftests(item.session)
            item.config.add_cleanup(session.start.streams.detach())
        if is_plain := item not in session.plans:
            self._plain.begin(item)
        try:
            return (yield)
        finally:
            if is_plain:
                self._plain.end()
            session.trail.clear()
            session.history.append(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._attentive or report.outcome == "failed":
            self._attentive = True
            self._session.progress.erase()
            self._plain.annotate(report)
            if self._ledger is not None:
                self._ledger.add(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        given, output = self._session.options, getattr(session.config, "workeroutput", None)
        if output is not None and (given.report or given.baseline or session.config.option.verbose):
            from pytest_gpudet._devices import environment as audit

            output["gpudet"] = audit.settings(registry.loaded())


class _Protocol:
    def __init__(self, session: Session) -> None:
        self._session = session

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if (plan := self._session.plans.get(item)) is None:
            return None
        from pytest_gpudet._harness.protocol import run_test

        run_test(self._session, item, nextitem, plan)
        return True


class _Reporting:
    """In the one process that shows the results: xdist's controller, if there is one."""

    def __init__(self, session: Session, ledger: Ledger) -> None:
        self._session, self._ledger = session, ledger
        self._crashes: list[trail.Crumb] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        session = self._session
        session.save_seed()
        if not session.config.option.collectonly and session.trail_folder:
            self._crashes = list(trail.abandoned(session.trail_folder))

    def pytest_report_header(self) -> str:
        return summary.header(self._session)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        session = self._session
        # Now and not at the end, since this run may die as that one did.
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            for line in summary.crashes(self._crashes):
                terminal.write_line(line, yellow=True)
        with ExitStack() as stack:
            stack.callback(session.progress.erase)
            if session.config.pluginmanager.has_plugin("dsession") and session.trail_folder:
                stack.callback(session.progress.follow(session.trail_folder, f"{session.run_id}-*"))
            return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        session = self._session
        trails = session.trail_folder and str(session.trail_folder)
        node.workerinput["gpudet"] = {
            "seed": session.base_seed,
            "run": session.run_id,
            "trails": trails,
        }

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._ledger.settings |= getattr(node, "workeroutput", {}).get("gpudet", {})

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, report: Any) -> None:
        self._ledger.add_crash(report, report.node.gateway.id)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not session.config.option.collectonly:
            self._ledger.write_files()
        if self._ledger.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in summary.summary(self._session, self._ledger):
            terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        for problem in self._ledger.problems:
            print(f"ERROR: gpudet: {problem}", file=sys.stderr)
