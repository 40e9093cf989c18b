"""Give trace functions their events through `sys.monitoring`, which Python 3.12 added.

A trace function is called for every function, ours and the libraries' too. Here, code that is not
wanted runs at full speed after its first call.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

_api: Any = getattr(sys, "monitoring", None)
_TOOLS = (4, 3)  # the ids that are not reserved for a kind of tool


class Monitor:
    """Follows one thread. `enter(frame)` gives the trace function of each wanted call, or None."""

    def __init__(
        self, tool: int, is_wanted: Callable[[CodeType], bool], enter: Callable[[FrameType], Any]
    ) -> None:
        self._tool, self._is_wanted, self._enter = tool, is_wanted, enter
        self.thread = threading.get_ident()
        self.handlers: dict[FrameType, Any] = {}  # the trace functions of the running calls
        self._codes: dict[int, CodeType] = {}  # by id, those that have events of their own
        events = _api.events
        self._callbacks = {
            events.PY_START: self._on_call,
            events.PY_RESUME: self._on_call,
            events.PY_THROW: self._on_throw,
            events.LINE: self._on_line,
            events.JUMP: self._on_jump,
            events.PY_RETURN: self._on_return,
            events.PY_YIELD: self._on_return,
            events.PY_UNWIND: self._on_unwind,
        }
        for event, callback in self._callbacks.items():
            _api.register_callback(tool, event, callback)
        _api.restart_events()  # code that an earlier monitor did not want may be wanted now
        _api.set_events(
            tool, events.PY_START | events.PY_RESUME | events.PY_THROW | events.PY_UNWIND
        )

    @classmethod
    def start(
        cls, is_wanted: Callable[[CodeType], bool], enter: Callable[[FrameType], Any]
    ) -> "Monitor | None":
        """Return None if this Python has no such events, or if other tools have all the ids."""
        for tool in _TOOLS if _api else ():
            with suppress(ValueError):
                _api.use_tool_id(tool, "gpudet")
                return cls(tool, is_wanted, enter)
        return None

    def stop(self) -> None:
        _api.set_events(self._tool, 0)
        for code in list(self._codes.values()):
            _api.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            _api.register_callback(self._tool, event, None)
        _api.free_tool_id(self._tool)
        self.handlers.clear()

    def trace(self, frame: FrameType, handler: Any) -> None:
        """Give the further events of a running call to a trace function."""
        self.handlers[frame] = handler
        if id(code := frame.f_code) not in self._codes:
            self._codes[id(code)], events = code, _api.events
            lines = events.LINE | events.JUMP if self._is_wanted(code) else 0
            _api.set_local_events(self._tool, code, lines | events.PY_RETURN | events.PY_YIELD)

    def _on_call(self, code: CodeType, offset: int) -> object:
        if not self._is_wanted(code):
            return _api.DISABLE
        self._begin(sys._getframe(1))
        return None

    def _on_throw(self, code: CodeType, offset: int, error: BaseException) -> None:
        if self._is_wanted(code):
            self._begin(sys._getframe(1))

    def _begin(self, frame: FrameType) -> None:
        if threading.get_ident() == self.thread and (handler := self._enter(frame)) is not None:
            self.trace(frame, handler)

    def _on_line(self, code: CodeType, line: int) -> None:
        if (handler := self.handlers.get(frame := sys._getframe(1))) is not None:
            handler(frame, "line", None)

    def _on_jump(self, code: CodeType, offset: int, target: int) -> object:
        """A loop within one line has no event for its line."""
        frame = sys._getframe(1)
        if target > offset or _line_at(code, target) != frame.f_lineno:
            return _api.DISABLE
        if (handler := self.handlers.get(frame)) is not None:
            handler(frame, "line", None)
        return None

    def _on_return(self, code: CodeType, offset: int, result: object) -> None:
        if (handler := self.handlers.pop(frame := sys._getframe(1), None)) is not None:
            handler(frame, "return", result)

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        if (handler := self.handlers.pop(frame := sys._getframe(1), None)) is not None:
            handler(frame, "return", None)


@functools.lru_cache(maxsize=1024)
def _line_at(code: CodeType, offset: int) -> int | None:
    return next(line for start, end, line in code.co_lines() if start <= offset < end)
