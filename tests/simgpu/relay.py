"""Run some of a session's tests in a second pytest, which is on the simulator.

The first pytest selects and reports them one by one as it does any other, so `-k`, `-x`, `--lf`,
xdist and JUnit XML all work, and its other tests never see a simulated GPU.
"""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from . import simulator_command

_PATIENCE = 30  # seconds to exit


class Relay:
    """The plugin of the first pytest."""

    def __init__(self, items: Sequence[pytest.Item]) -> None:
        self._items = dict.fromkeys(items)
        self._server: _Server | None = None
        for item in items:  # else pytest-gpudet would annotate a failure once in each process
            if not item.get_closest_marker("deterministic"):
                item.add_marker(pytest.mark.deterministic(repeats=1, devices=0))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if item not in self._items:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports: list[pytest.TestReport] = []
        call = pytest.CallInfo.from_call(
            lambda: reports.extend(self._run(item, nextitem)), "call", reraise=KeyboardInterrupt
        )
        if call.excinfo:  # the second pytest could not start, or died
            reports.append(pytest.TestReport.from_item_and_call(item, call))
            self._stop()
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._server:
            self._server.stop()
        self._server = None

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        # The test before left set up what it shares with this one, which the next may not share.
        item.session._setupstate.teardown_exact(nextitem)
        files = sorted({each.path for each in self._items})
        self._server = self._server or _Server(item.config, files)
        following = nextitem.nodeid if nextitem and nextitem in self._items else None
        reports, faulted = self._server.run(item.nodeid, following)
        if faulted:  # CUDA is unusable there now
            self._stop()
        hook = item.config.hook
        return [
            hook.pytest_report_from_serializable(config=item.config, data=data) for data in reports
        ]


class _Server:
    """The second pytest, as the first sees it."""

    def __init__(self, config: pytest.Config, files: Sequence[Path]) -> None:
        simulator = simulator_command()
        self._stack = ExitStack()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="simgpu-")))
        self._log = folder / "log"
        ours, theirs = socket.socketpair()
        self._connection = self._stack.enter_context(Connection(ours.detach()))
        # In the environment, so that they stay out of reproduce commands.
        private = [f"--basetemp={folder}/tmp", "-o", f"cache_dir={folder}/cache"]
        private += ["-o", f"gpudet_lock_dir={folder}/locks"]  # its GPUs are its own
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
            "PYTEST_ADDOPTS": shlex.join(private),
            "PYTEST_PLUGINS": "tests.simgpu.relayed",
            "SIMGPU_RELAY": str(theirs.fileno()),
        }
        with theirs, open(self._log, "w") as log:
            self._process = subprocess.Popen(
                [*simulator, sys.executable, "-m", "pytest", *_inherited_options(config), *files],
                cwd=config.rootpath,
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def run(self, nodeid: str, following: str | None) -> tuple[list[object], bool]:
        """The test's reports, and whether a kernel has faulted."""
        with suppress(EOFError, OSError):
            self._connection.send((nodeid, following))
            reports, faulted = self._connection.recv()
            return reports, faulted
        status = self._process.wait()
        pytest.fail(f"the simulator's pytest exited with {status}:\n{self._log.read_text()}", False)

    def stop(self) -> None:
        with self._stack:
            self._connection.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_PATIENCE)
            self._process.kill()
            self._process.wait()


def _inherited_options(config: pytest.Config) -> list[str]:
    """The base seed, and the flags that say how often to run a test and how to show a failure."""
    from pytest_gpudet._harness.session.state import SESSION

    options = [f"--gpudet-seed={config.stash[SESSION].base_seed}", f"--tb={config.option.tbstyle}"]
    options += ["--showlocals"] * config.option.showlocals + ["-v"] * config.option.verbose
    for name in ("repeat", "test-seed", "sweep", "rerun", "budget", "processes", "shake"):
        if (value := config.getoption(f"--gpudet-{name}")) is not None:
            options.append(f"--gpudet-{name}={value}")
    return options + ["--gpudet-diagnose"] * bool(config.getoption("--gpudet-diagnose"))
