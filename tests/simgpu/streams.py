"""When work runs. On the default stream, at once; on another, it may wait until it is needed.

In forward order it never waits, in reverse it waits as long as CUDA allows, and shuffled it is a
toss-up. So code that forgets to wait for a stream reads stale memory, as it may on a GPU.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from . import schedule

Work: TypeAlias = Callable[[], object]


@dataclass(eq=False)
class Stream:
    device: int
    default: bool = False
    non_blocking: bool = False  # the default stream does not wait for it
    queue: deque[Work] = field(default_factory=deque)
    started: int = 0
    captured: list[Work] | None = None  # the graph being captured

    def mark(self) -> Work:
        """What finishes the work that has been submitted so far."""
        count = self.started + len(self.queue)

        def finish() -> None:
            while self.started < count:
                self.step()

        return finish

    def step(self) -> None:
        self.started += 1
        self.queue.popleft()()


class Streams:
    def __init__(self) -> None:
        self._busy: dict[Stream, None] = {}

    def submit(self, stream: Stream, work: Work) -> None:
        if stream.captured is not None:
            stream.captured.append(work)
            return
        stream.queue.append(work)
        self._busy[stream] = None
        if stream.default or schedule.blocking() or schedule.choose(2) == 0:
            self.finish(stream)

    def finish(self, stream: Stream) -> None:
        if stream.default:
            self._drain(lambda other: other in self.ahead_of(stream))
        stream.mark()()

    def finish_device(self, device: int) -> None:
        self._drain(lambda stream: stream.device == device)

    def ahead_of(self, stream: Stream) -> list[Stream]:
        """The other streams with work that this one must wait for."""
        return [
            other
            for other in self._with_work()
            if stream.default
            and other.device == stream.device
            and not (other.default or other.non_blocking)
        ]

    def _drain(self, wanted: Callable[[Stream], bool]) -> None:
        while streams := list(filter(wanted, self._with_work())):
            streams[schedule.choose(len(streams))].step()

    def _with_work(self) -> list[Stream]:
        self._busy = {stream: None for stream in list(self._busy) if stream.queue}
        return list(self._busy)
