"""Trace the calls of the user's own code, beside any coverage tool or debugger."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any

from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import COMPREHENSIONS
from pytest_gpudet._patching.monitoring import Monitor
from pytest_gpudet._patching.ownership import Owner, owner

TRACING_SLOWS_ALL = sys.version_info < (3, 12)
"""Our own work is then twice as fast with no trace function. From 3.12, a monitor is used."""

_monitors: list[Monitor] = []


def follow(
    enter: Callable[[FrameType], Any], is_paused: Callable[[], bool], *, new_threads: bool = False
) -> Undo:
    """Until undone, `enter(frame)` gives the trace function for each call of the user's code.

    That is in this thread, or else in new ones. A coverage tool or a debugger that was tracing
    goes on meanwhile, except in new threads.
    """
    if not new_threads and (
        monitor := Monitor.start(_is_users, lambda frame: None if is_paused() else enter(frame))
    ):
        _monitors.append(monitor)
        return together(monitor.stop, partial(_monitors.remove, monitor))
    hooks: Any = threading if new_threads else sys
    previous, user = hooks.gettrace(), Owner.USER

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code  # `_is_users` is written out here, since this runs for every call
        if owner(code.co_filename) is not user or code.co_name in COMPREHENSIONS:
            return None
        return None if is_paused() else enter(frame)

    def beside_previous(frame: FrameType, event: str, argument: object) -> Any:
        theirs = previous(frame, event, argument)
        sys.settrace(beside_previous)  # coverage.py's C tracer puts itself back when it is called
        return _both(theirs, on_call(frame, event, argument))

    hooks.settrace(on_call if previous is None or new_threads else beside_previous)
    return lambda: hooks.settrace(previous)


def _is_users(code: CodeType) -> bool:
    return owner(code.co_filename) is Owner.USER and code.co_name not in COMPREHENSIONS


def on_return(frame: FrameType, callback: Callable[[object], None]) -> None:
    """While this thread is followed, tell `callback` what a running call of any code returns."""
    monitor = next((x for x in _monitors[::-1] if x.thread == threading.get_ident()), None)
    inner = frame.f_trace if monitor is None else monitor.handlers.get(frame)

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        if inner is not None:
            inner(frame, event, argument)
        if event == "return":
            callback(argument)
        return on_event

    if monitor is None:
        frame.f_trace = on_event
    else:
        monitor.trace(frame, on_event)


def _both(theirs: Any, ours: Any) -> Any:
    """Joins two trace functions for one frame, either of which may be None."""
    if theirs is None or ours is None:
        return theirs or ours

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        theirs(frame, event, argument)
        ours(frame, event, argument)
        frame.f_trace_lines = True
        return on_event

    return on_event
