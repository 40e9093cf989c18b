"""The second interpreter's own side: it collects once, and runs each test that it is sent."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.names import Names
from pytest_gpudet._runs.serialize import Request


class Server:
    """A plugin. Its parent sends a request on the pipe, and waits for word that it is done."""

    def __init__(
        self, request: Request, waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`waiting` is entered for as long as the parent has its turn."""
        from multiprocessing.connection import Connection

        [descriptor] = request.descriptors
        os.set_inheritable(descriptor, False)
        self._pipe = Connection(descriptor)
        self._waiting = waiting
        self.request = request
        """The one that it is working on."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        names = Names(session.config)
        items = {names.of(item).stable: item for item in session.items}
        previous = None
        for request in self._requests():
            item = items.get(request.test)
            if previous is not None:
                # The parent has reported any error in a shared fixture's teardown.
                teardown = partial(compat.finish_teardown, previous, item)
                pytest.CallInfo.from_call(teardown, "teardown")
            if item is not None and request.runs and request.process:
                self.request, previous = request, item
                with pytest.MonkeyPatch.context() as patch:
                    for name, value in request.process.env.items():
                        patch.setenv(name, value)
                    # As its own successor, it keeps its shared fixtures until the next request.
                    session.config.hook.pytest_runtest_protocol(item=item, nextitem=item)
        return True

    def _requests(self) -> Iterator[Request]:
        with self._pipe, suppress(EOFError, ConnectionError):
            while True:
                with self._waiting():
                    self._pipe.send("ready")
                    request = self._pipe.recv()
                yield request
