"""Hold the exact values that an asynchronous collective is still sending."""

from collections import deque
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from pytest_gpudet._libraries.torch.ops.graph.memories import Memory
from pytest_gpudet._libraries.torch.ops.graph.shadows import Shadow

_MOST_FINISHED = 16  # that are kept apart, though their results may never be read
_GET_FUTURE: Any = dist.Work.get_future if dist.is_available() else None  # before it is patched


class Flight:
    """A collective on exact values, beside the real one. It keeps none of the user's tensors."""

    def __init__(self, work: Any, shadows: list[tuple[Memory, Shadow]]) -> None:
        """`work` is None if this rank's tensors do not change, as at the root of a broadcast."""
        self._work, self._shadows = work, shadows
        self._future: Any = None  # of the real collective, until that has finished

    def follow(self, real: Any) -> None:
        if self._work is not None:
            with suppress(RuntimeError):  # not every backend's work has a future
                self._future = _GET_FUTURE(dist.Work.unbox(real))

    def is_early(self) -> bool:
        if self._future is not None and self._future.done():
            self._future = None
        return self._future is not None

    def land(self) -> None:
        """Wait for the exact values, and give them to the memories that still expect them."""
        if self._work is not None:
            self._work.wait()
        for memory, shadow in self._shadows:
            if memory.arrival and memory.arrival.flight is self:
                memory.shadow = shadow
        self._work, self._shadows = None, []


def tidy(flights: deque[Flight]) -> None:
    """Let go of what the collectives that have finished hold."""
    finished = [each for each in flights if not each.is_early()]
    for each in finished[:-_MOST_FINISHED]:
        each.land()
        flights.remove(each)
