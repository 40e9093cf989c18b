"""Find the user's line at which a block first advances a generator."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from pytest_gpudet._patching.callers import frame_owner, nearest, site_of
from pytest_gpudet._patching.ownership import Owner

_MOST_LINES = 5000  # reading every generator's state takes some 50 microseconds a line


class FirstDraw:
    """Calls `has_moved` after each of the user's lines, until it returns True."""

    def __init__(self, has_moved: Callable[[], object]) -> None:
        self._has_moved = has_moved
        self._line: str | None = None  # the one that is running
        self._count = 0
        self.where: str | None = None
        self.why_unknown = "The draw was not in your own code on this thread."

    @contextmanager
    def watching(self, frame: FrameType) -> Iterator[None]:
        """Trace the block, which runs in `frame`."""
        __tracebackhide__ = True
        if sys.gettrace() is not None:
            self.why_unknown = "The line cannot be found under coverage or a debugger."
            yield
            return
        frame.f_trace = self._on_event
        sys.settrace(self._on_event)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_event:
                sys.settrace(None)
                if self._has_moved():
                    self.where = self._line
            if frame.f_trace == self._on_event:
                frame.f_trace = None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if frame_owner(frame) is not Owner.USER or sys.gettrace() != self._on_event:
            return None
        self._count += 1
        if self._has_moved():
            self.where = self._line
        elif self._count > _MOST_LINES:
            self.why_unknown = (
                f"The draw came after the first {_MOST_LINES:,} lines that the block ran."
            )
        else:
            own = nearest(frame.f_back if event == "return" else frame, Owner.USER)
            self._line = site_of(own) if own else None
            return self._on_event
        sys.settrace(None)
        return None
