"""Graph capture, and the calls that break one."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .errors import Status, cuda_error

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # cudaStreamCaptureMode


@dataclass(eq=False)
class Capture:
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    graph: list[Callable[[], object]] = field(default_factory=list)
    broken_by: str | None = None

    def add(self, work: Callable[[], object]) -> None:
        self.check()
        self.graph.append(work)

    def check(self) -> None:
        if self.broken_by:
            raise cuda_error(Status.CAPTURE_INVALIDATED, f"{self.broken_by} broke the capture")

    def forbids_unsafe_calls(self, thread_mode: int) -> bool:
        """Whether this thread may not now wait for another stream, query one or allocate."""
        if RELAXED in (self.mode, thread_mode):
            return False
        return self.thread == threading.get_ident() or self.mode == thread_mode == GLOBAL


def refuse(caller: str, captures: Iterable[Capture]) -> None:
    """If there are captures that forbid a call, the call fails and so do they."""
    if broken := list(captures):
        for each in broken:
            each.broken_by = each.broken_by or caller
        raise cuda_error(Status.NOT_WHILE_CAPTURING, caller)
