"""When work runs. On the default stream, at once; on another, it may wait until it is needed.

In forward order it never waits, in reverse it waits as long as CUDA allows, and shuffled it is a
toss-up. So code that forgets to wait for a stream reads stale memory, as it may on a GPU.

Slow work, which is a kernel that reads the clock, stalls its stream in every order: it and all
that must follow it run only when something waits for them.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from . import schedule
from .capture import Capture

Work: TypeAlias = Callable[[], object]
_QUERIES = 500  # that a stall outlasts; a loop that polls the stream must end


class Mark(NamedTuple):
    """The work that had been submitted to a stream at some moment."""

    stream: "Stream"
    count: int

    def finish(self) -> None:
        while self.stream.started < self.count:
            self.stream.step()

    @property
    def stalled(self) -> bool:
        return any(self.stream.started < end <= self.count for end in self.stream.stalls)


@dataclass(eq=False)
class Stream:
    device: int
    default: bool = False
    non_blocking: bool = False  # it and the default stream do not wait for each other
    queue: deque[Work] = field(default_factory=deque)
    started: int = 0
    stalls: list[int] = field(default_factory=list)  # the count of work up to each slow piece
    queries: int = 0
    capture: Capture | None = None

    def mark(self) -> Mark:
        return Mark(self, self.started + len(self.queue))

    def step(self) -> None:
        self.started += 1
        self.stalls = [end for end in self.stalls if end > self.started]
        self.queue.popleft()()

    def outlasts_query(self) -> bool:
        self.queries += 1
        return bool(self.stalls) and self.queries < _QUERIES


class Streams:
    def __init__(self) -> None:
        self._busy: dict[Stream, None] = {}

    def submit(self, stream: Stream, work: Work, *, slow: bool = False) -> None:
        if stream.capture is not None:
            stream.capture.add(work)
            return
        for other in self.ahead_of(stream):
            if other.default or other.stalls or stream.stalls or slow:
                self._append(stream, other.mark().finish, slow=bool(other.stalls))
        self._append(stream, work, slow=slow)
        eager = stream.default or schedule.choose(2) == 0
        if schedule.blocking() or (eager and not stream.stalls):
            self.finish(stream)

    def _append(self, stream: Stream, work: Work, *, slow: bool) -> None:
        stream.queue.append(work)
        self._busy[stream] = None
        if slow:
            stream.stalls.append(stream.mark().count)
            stream.queries = 0

    def finish(self, stream: Stream) -> None:
        if stream.default:
            self._drain(lambda other: other in self.ahead_of(stream))
        stream.mark().finish()

    def finish_device(self, device: int) -> None:
        self._drain(lambda stream: stream.device == device)

    def ahead_of(self, stream: Stream) -> list[Stream]:
        """The other streams with work that new work on this one must wait for."""
        return [
            other
            for other in self._with_work()
            if other.device == stream.device
            and other.default != stream.default
            and not (other.non_blocking or stream.non_blocking)
        ]

    def _drain(self, wanted: Callable[[Stream], bool]) -> None:
        while streams := list(filter(wanted, self._with_work())):
            streams = [each for each in streams if not each.stalls] or streams
            streams[schedule.choose(len(streams))].step()

    def _with_work(self) -> list[Stream]:
        self._busy = {stream: None for stream in list(self._busy) if stream.queue}
        return list(self._busy)
