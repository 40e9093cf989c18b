"""Fail a block that advances a generator, and find the user's line at which it first did."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.callers import frame_owner, nearest, site_of, source_line
from pytest_gpudet._patching.ownership import Owner, shorten
from pytest_gpudet._seeding.generators import positions
from pytest_gpudet._values.phrases import generators

_MOST_LINES = 5000  # reading every generator's state takes some 50 microseconds a line


class NoDraws(ContextDecorator):
    """This is a class, since a generator's failure would show contextlib's frame."""

    def __enter__(self) -> None:
        self._before: dict[str, object] = {}
        # An import's draws may still be undone, so they are checked only after it ends.
        depth = registry.import_depth
        self._first = _FirstDraw(lambda: registry.import_depth == depth and self._moved())
        self._stack = ExitStack()
        self._stack.enter_context(registry.overlay("read the state of", self._note))
        self._stack.enter_context(self._first.watching(sys._getframe(1)))

    def __exit__(self, error_type: object, *_: object) -> None:
        __tracebackhide__ = True
        self._stack.close()
        if error_type is None and (names := self._moved()):
            line = self._first.why_unknown
            if site := self._first.where:
                line = f"It first did so at {shorten(site, os.getcwd())}:\n    {source_line(site)}"
            raise AssertionError(f"The block drew from {generators(names)}, or seeded it. {line}")

    def _note(self, library: Library) -> None:
        if library.source:
            self._before[library.source.name] = library.source.position()

    def _moved(self) -> list[str]:
        return [name for name, now in positions().items() if now != self._before.get(name, now)]


class _FirstDraw:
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
        if sys.gettrace() is not None:
            self.why_unknown = "The line cannot be found under coverage or a debugger."
            yield
            return
        frame.f_trace, self._line = self._on_event, site_of(frame)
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
