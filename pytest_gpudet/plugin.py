"""The plugin's pytest hooks, which delegate to `_harness`. Nothing here is public."""

import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpudet import hookspecs
from pytest_gpudet._harness.config import marker, options
from pytest_gpudet._harness.config.plan import unknown_locks
from pytest_gpudet._harness.config.startup import startup
from pytest_gpudet._harness.results.ledger import Ledger
from pytest_gpudet._harness.session.state import SESSION, Orders, Session
from pytest_gpudet._harness.unmarked import UnmarkedTests
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._patching import ownership
from pytest_gpudet._report import crash_note
from pytest_gpudet._values import active

if TYPE_CHECKING:
    from pytest_gpudet._harness.fixture import Gpudet


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    startup(early_config)


@pytest.hookimpl(trylast=True)  # after the cache has been configured
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    session = config.stash[SESSION] = Session(config)
    config.pluginmanager.register(session.timeouts)
    ledger = None if hasattr(config, "workerinput") else Ledger(session)
    if ledger is not None:
        config.pluginmanager.register(_Reporting(session, ledger))
    config.pluginmanager.register(_Running(session, ledger))
    outside = active.As(None)  # this pytest may be running within a test
    outside.__enter__()
    config.add_cleanup(outside.__exit__)


@pytest.fixture
def gpudet(request: pytest.FixtureRequest) -> Iterator["Gpudet"]:
    """This run's `seed`, `rng`, `device`, `devices` and `xp`, and `record(name, value)`."""
    from pytest_gpudet._harness.fixture import Gpudet, lease_late

    session, run = request.config.stash[SESSION], active.run
    with ExitStack() as stack:
        if run is not None and "gpudet" in request.node.fixturenames:
            yield Gpudet(run.seed, run.devices)
        else:  # through getfixturevalue
            yield lease_late(stack, session, request.node)


class _Running:
    """The hooks that run in every process."""

    def __init__(self, session: Session, ledger: Ledger | None) -> None:
        self._session, self._ledger = session, ledger
        self._unmarked = UnmarkedTests(session)
        # Whether passing reports need our attention too. In most suites, they never do.
        has_workers = bool(getattr(session.config.option, "tx", None))
        self._attentive = session.options.lists_tests or has_workers

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._session.load_random_sources()
        return (yield)

    @pytest.hookimpl(tryfirst=True)  # before any test is deselected
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        session = self._session
        if session.options.lock:
            session.start.problems += unknown_locks(session.config, items, session.options.lock)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if isinstance(collector, pytest.Session):
            self._session.leave_to_conftests(collector)
        elif isinstance(collector, pytest.Module):
            self._session.modules.append(collector)
            ownership.adopt(str(collector.path))
        with self._session.isolation.collecting(collector):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._session.load_random_sources()  # again, for the conftests found since
        self._session.prepare(session.items)
        self._unmarked.prepare([item for item in session.items if item not in self._session.plans])
        self._session.show_problems()
        if self._session.plans:
            self._attentive = True
            # Of the plugins that ask to go first, pluggy calls the one registered last.
            session.config.pluginmanager.register(_Protocol(self._session))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        counts, isolation = self._session.start.thread_counts, self._session.isolation
        watching = counts.watching(request.node) if counts else nullcontext()
        with watching, isolation.wide_fixture(fixturedef, request):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        session, following = self._session, None
        if not session.history:
            session.leave_to_conftests(item.session)
            item.config.add_cleanup(session.start.seeding.detach())
            item.config.add_cleanup(session.isolation.end)
        if is_unmarked := item not in session.plans:
            self._unmarked.begin(item)
        try:
            result = yield
            following = None if item.session.shouldstop or item.session.shouldfail else nextitem
            return result
        finally:
            if is_unmarked:
                self._unmarked.end(following)
            session.note.clear()
            session.history.append(item)
            if session.start.problems:
                session.show_problems(item.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._attentive or report.outcome == "failed":
            self._attentive = True
            self._session.progress.erase()
            self._unmarked.annotate(report)
            if self._ledger is not None:
                self._ledger.add(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        given, output = self._session.options, getattr(session.config, "workeroutput", None)
        is_shown = given.lists_tests or given.baseline or session.config.option.verbose
        if output is not None and is_shown:
            from pytest_gpudet._devices import environment

            output["gpudet"] = environment.settings()
        self._session.show_problems()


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
    """The hooks of the process that shows the results, which under xdist is the controller."""

    def __init__(self, session: Session, ledger: Ledger) -> None:
        self._session, self._ledger = session, ledger
        self._header: list[str] = []
        self._crashes: list[crash_note.Note] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        session = self._session
        session.save_seed()
        session.reveal_on_a_terminal()
        if not session.config.option.collectonly and session.notes_folder:
            self._crashes = list(crash_note.abandoned(session.notes_folder))
        given = session.options
        writes = given.lists_tests or given.baseline_update or given.known_update
        if writes or getattr(session.config.option, "tx", None):
            session.catch_sigterm()

    def pytest_report_header(self) -> list[str]:
        self._header = self._session.header()
        return self._header

    def pytest_report_collectionfinish(self) -> list[str]:
        """Print the header lines that have become relevant since the header was shown."""
        return self._session.header()[len(self._header) :] if self._header else []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        session = self._session
        # Report it now, since this run may crash just as that one did.
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            for note in self._crashes:
                terminal.write_line(str(note), yellow=True)
        with ExitStack() as stack:
            stack.callback(session.progress.erase)
            if session.config.pluginmanager.has_plugin("dsession") and session.notes_folder:
                stack.callback(session.progress.follow(session.notes_folder, f"{session.run_id}-*"))
            return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        session = self._session
        folder = str(session.notes_folder) if session.notes_folder else None
        session.config.add_cleanup(session.forget_inquiries)
        node.workerinput["gpudet"] = tuple(Orders(session.base_seed, session.run_id, folder))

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
        with contained("write its summary"):
            for line in self._ledger.summary() if self._session.has_summary else ():
                terminalreporter.write_line(line)
        self._session.show_problems()

    def pytest_unconfigure(self) -> None:
        for problem in self._ledger.problems:
            print(f"ERROR: gpudet: {problem}", file=sys.stderr)
