"""The plugin of the second pytest of relay.py: it runs the tests that it is asked for."""

import os
from contextlib import suppress
from multiprocessing.connection import Connection

import pytest

from . import running_machine

# Taken out of the environment, since a pytest that a test starts has nothing to do with the relay.
_SOCKET = int(os.environ.pop("SIMGPU_RELAY"))
del os.environ["PYTEST_PLUGINS"]

_reports: list[pytest.TestReport] = []


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    items = {item.nodeid: item for item in session.items}
    config, hook = session.config, session.config.hook
    with Connection(_SOCKET) as connection, suppress(EOFError):
        while True:
            nodeid, following = connection.recv()
            hook.pytest_runtest_protocol(item=items[nodeid], nextitem=items.get(following))
            sent = [hook.pytest_report_to_serializable(config=config, report=r) for r in _reports]
            _reports.clear()
            machine = running_machine()
            for device in range(
                int(os.environ["SIMGPU_GPUS"])
            ):  # what it left queued may yet fault
                machine.streams.finish_device(device)
            connection.send((sent, bool(machine.faults)))
    return True
