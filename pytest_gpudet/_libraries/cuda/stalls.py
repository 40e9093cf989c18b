"""Decide when to delay ("stall") a stream. The adapters launch the kernel that does it."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._patching.callers import caller_of_ours, find_caller
from pytest_gpudet._patching.wall_clock import real_time_ns

Side: TypeAlias = Literal["default", "others", "neither"]

_NANOSECONDS = 10_000_000  # that one stall takes
_MOST, _MOST_FOR_A_LINE = 100, 2  # in one run
_MOST_ALONE = 4  # for a test that has used only the default stream
DEFAULT_HANDLES = (0, 1, 2)  # the null, legacy and per-thread streams
_USUAL_KHZ = 2_000_000


class Stalls:
    """Decides, during one run, before which work a stream is delayed."""

    def __init__(self, side: Side, memo: dict[object, Any]) -> None:
        """`memo` is shared by a test's runs."""
        self.count = 0
        self.sees_ops = False  # a library has changed how it runs ops, so that we see them
        self._side, self._memo = side, memo
        self._by_line: Counter[object] = Counter()
        self._latest: dict[object, tuple[int, Callable[[], bool]]] = {}  # its end, and if it ended

    def note_overlap(self) -> None:
        """Notes that the test has work that may overlap with the default stream's."""
        self._memo[Stalls] = True

    def before_work(self, gpu: int, stream: int, spin: Callable[[int], Callable[[], bool]]) -> None:
        """Delay a stream, if it is one of those selected and is not already delayed.

        `spin(cycles)` launches the kernel, and returns a way to query whether it has finished.
        """
        if stream not in DEFAULT_HANDLES:
            self.note_overlap()
        if self._side != ("default" if stream in DEFAULT_HANDLES else "others"):
            return
        if self.count >= (_MOST if Stalls in self._memo else _MOST_ALONE):
            return
        try:
            if self._by_line[line := _line(), stream] >= _MOST_FOR_A_LINE or registry.capturing():
                return
            now, (end, has_ended) = real_time_ns(), self._latest.get((gpu, stream), (0, bool))
            if end - now > _NANOSECONDS // 2 and not has_ended():
                return
            self._latest[gpu, stream] = now + _NANOSECONDS, spin(cycles(gpu, _NANOSECONDS))
            self._by_line[line, stream] += 1
            self.count += 1
        except Exception as error:
            self._side = "neither"
            if not problems.is_cuda_error(error):  # the test will hit that error by itself
                problems.note("hold a stream back", error)


@functools.cache
def cycles(gpu: int, nanoseconds: int) -> int:
    """Return the number of that GPU's clock cycles in this time."""
    try:
        return driver.clock_khz(gpu) * nanoseconds // 10**6
    except OSError:
        return _USUAL_KHZ * nanoseconds // 10**6


def _line() -> str | None:
    caller = find_caller(caller_of_ours(sys._getframe()))
    return caller and caller.site
