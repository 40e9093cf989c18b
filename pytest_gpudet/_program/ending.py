"""End a program early, as `sys.exit(0)` would, so that its `finally` blocks still run."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from pytest_gpudet._patching.callers import frame_owner, walk_stack
from pytest_gpudet._patching.ownership import Owner

_SIGNAL = getattr(signal, "SIGURG", signal.SIGABRT)  # never sent: only its handler is called


class LastStep(SystemExit):
    """The program has taken as many optimizer steps as were asked for."""

    def __init__(self) -> None:
        super().__init__(0)


class Ending:
    """Is created in the main thread, and can end the program from any thread."""

    def __init__(self) -> None:
        self._is_open = True
        self._untrace: Callable[[], object] | None = None
        self._handler = signal.signal(_SIGNAL, self._interrupt)

    def soon(self) -> None:
        """End it at its next line, which may be in an `except` that has caught us before."""
        if self._is_open:
            _thread.interrupt_main(_SIGNAL)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if not self._is_open:
            return
        self._untrace = self._untrace or partial(sys.settrace, sys.gettrace())
        for each, kind in walk_stack(frame):
            each.f_trace = _raise_in_users_code if kind is Owner.USER else None
        sys.settrace(_raise_in_users_code)

    def close(self) -> None:
        self._is_open = False
        if self._untrace is not None:
            self._untrace()
        if signal.getsignal(_SIGNAL) == self._interrupt:
            signal.signal(_SIGNAL, self._handler or signal.SIG_DFL)


def _raise_in_users_code(frame: FrameType, event: str, argument: object) -> Any:
    __tracebackhide__ = True
    if frame_owner(frame) is not Owner.USER:
        return None
    if event == "line":
        raise LastStep
    return _raise_in_users_code


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
