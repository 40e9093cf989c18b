"""Find the frame of a call, which keeps its variables after the call has ended.

A profile function sees the frame. It is removed as soon as it can be, so the code then runs at full
speed, and debuggers and coverage tools keep their trace function.
"""

import sys
from abc import ABC, abstractmethod
from types import CodeType, FrameType
from typing import Any


class FrameFinder(ABC):
    def __init__(self, events: int) -> None:
        """Start to look, for at most so many calls and returns."""
        self.frames: dict[CodeType, FrameType] = {}
        self.events_left = events
        self._previous = sys.getprofile()
        self.is_blocked = not (self._previous is None or callable(self._previous))  # by cProfile
        if not self.is_blocked:
            sys.setprofile(self)

    @abstractmethod
    def look(self, frame: FrameType, event: str) -> None:
        """Put the frame in `frames` if it is wanted, and update `events_left`."""

    def __call__(self, frame: FrameType, event: Any, argument: object) -> None:
        if self._previous is not None:
            self._previous(frame, event, argument)
        self.look(frame, event)
        if self.events_left <= 0:
            sys.setprofile(self._previous)

    def stop(self) -> list[FrameType]:
        """Stop looking, and hand over the frames that were found."""
        current: object = sys.getprofile()
        if current is self:
            sys.setprofile(self._previous)
        found, self.frames = self.frames, {}
        return list(found.values())
