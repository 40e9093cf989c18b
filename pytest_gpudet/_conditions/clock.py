"""Shift or simulate the clocks that a test reads, and record the lines that read them.

pytest and most of the standard library keep the real time, so waits and timeouts still work.
"""

import itertools
import math
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._conditions import file_times
from pytest_gpudet._conditions.conditions import DATE_STEP, Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import find_caller, frame_owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._patching.wall_clock import real_time_ns, take_over
from pytest_gpudet._seeding.seeds import derive
from pytest_gpudet._tracing.sites import Sites

# A simulated clock ticks at each reading, so that polling loops end. A tick is 2**-9 seconds, so
# that a duration has the same bits whenever it is measured.
_TICK_NS = 1_953_125
# After this many readings a tick shrinks to about what a reading really takes.
_LONG_TICKS, _SHORT_TICK = 2**13, 2**-7
# Ahead of the real time; any further, and the user's files might expire.
_MOST_LEAD_NS = 240 * 10**9
_ODD_LEAD = 61  # seconds for a perturbed line, if the date may not change
# Monotonic clocks continue from their real values, which code may have stored before the run.
_STOPWATCH_ORIGIN = int(real_time_ns() / 1e9 - time.monotonic())
_STOPWATCHES = ("monotonic", "perf_counter", "process_time", "thread_time")
# The parts of the standard library that record the time, or are given one by the test.
_STAMPERS = {"email.utils", "gzip", "http.cookiejar", "logging", "sched", "tarfile", "zipfile"}
_POLLS = 50  # a line that reads the clock this often is polling
_LONG_SLEEP = 30  # seconds; on a lagging clock, it is a wait for a time that an earlier run stored
# The first and last time that each recent simulated clock gave. The test may have stored one.
_spans: deque[list[float]] = deque(maxlen=64)


class _Clock:
    def __init__(self, conditions: Conditions, sites: Sites) -> None:
        self._conditions = conditions
        self._sites = sites
        self._readings = itertools.count()
        self._ticks = 0.0
        self._has_slept = False
        self.own_readings = 0  # by lines of the user's code
        self._since_odd: Counter[str] | None = None
        self._caught_up = False
        self._lag_ends = time.monotonic() + conditions.clock_lags_for
        self._thread = threading.get_ident()
        self._earlier = list(_spans)
        self._span: list[float] = []
        self._has_skipped = False

    def read(self, frame: FrameType) -> int | None:
        """Return the time to give this caller, in nanoseconds, or None for the real time."""
        if frame_owner(frame) is Owner.STDLIB and frame.f_globals.get("__name__") not in _STAMPERS:
            return None
        if (caller := find_caller(frame)) is None:
            return None
        self._sites.note(caller, frame)
        start, shift = self._conditions.clock_start, self._conditions.clock_shift
        if start is None:
            shift = -self._conditions.clock_lag if time.monotonic() < self._lag_ends else shift
            return real_time_ns() + int(shift * 1e9) if shift else None
        self.own_readings += frame is caller.frame
        if self._is_ahead(caller.site):
            start += _ODD_LEAD if shift is None else -DATE_STEP
        now = int(start) * 10**9 + round(self._ticks * self._conditions.clock_rate * _TICK_NS)
        now = min(now + round(self._conditions.clock_phase * 1e9), real_time_ns() + _MOST_LEAD_NS)
        self._ticks += self._next_tick()
        if not self._span:
            self._span = [now / 1e9] * 2
            _spans.append(self._span)
        self._span[1] = now / 1e9
        return now

    def _next_tick(self) -> float:
        number, pattern = next(self._readings), self._conditions.clock_pattern
        length = 1 if number < _LONG_TICKS else _SHORT_TICK
        return length * (1 + derive(pattern, str(number)) % 64 / 64) if pattern else length

    def duration(
        self, frame: FrameType, real: Callable[..., float], *args: Any, **kwargs: Any
    ) -> float:
        """Give a simulated duration in place of one that a function measures by itself."""
        measured = real(*args, **kwargs)
        if (caller := find_caller(frame)) is None:
            return measured
        self._sites.note(caller, frame)
        seconds = 0.5 if caller.site in self._conditions.instruments.perturbed_lines else 0.25
        unevenness = self._next_tick() if self._conditions.clock_pattern else 1
        return seconds * unevenness * self._conditions.clock_rate

    def _is_ahead(self, site: str) -> bool:
        """Return True if this line gets the later time.

        The perturbed line does. So does a polling line, which may be waiting for a deadline that
        the perturbed line has set.
        """
        if site in self._conditions.instruments.perturbed_lines:
            self._since_odd = self._since_odd or Counter()
            return True
        if self._since_odd is not None:
            self._since_odd[site] += 1
            self._caught_up |= self._since_odd[site] > (2 if self._has_slept else _POLLS)
        return self._caught_up

    def stopwatch(self, frame: FrameType, real: Callable[..., Any], *clock_id: int) -> Any:
        if clock_id == (getattr(time, "CLOCK_REALTIME", None),):
            now = self.read(frame) or real_time_ns()
        else:
            now = self._read_stopwatch(frame)
        reading = real(*clock_id)
        return reading if not now else now if isinstance(reading, int) else now / 10**9

    def _read_stopwatch(self, frame: FrameType) -> int:
        """Return nanoseconds, or 0 for the real value. Each date shift adds one second."""
        if (now := self.read(frame)) is None:
            return 0
        dates = round((now - real_time_ns()) / 1e9 / DATE_STEP)
        return now + (dates - int(dates * DATE_STEP) - _STOPWATCH_ORIGIN) * 10**9

    def usage(self, frame: FrameType, real: Callable[..., Any], *who: int) -> Any:
        """Simulate `os.times` and `getrusage`, in whose results the floats are times."""
        measured, now = real(*who), self._read_stopwatch(frame) / 10**9
        return type(measured)(now if now and type(x) is float else x for x in measured)

    def as_text(self, frame: FrameType, real: Callable[..., str], when: Any = None) -> str:
        """Simulate `asctime` and `ctime`."""
        if when is not None or (now := self.read(frame)) is None:
            return real() if when is None else real(when)
        return time.asctime(time.localtime(now / 1e9))

    def sleep(self, frame: FrameType, real: Callable[[float], None], seconds: float) -> None:
        if self._conditions.clock_shift is not None and seconds > -DATE_STEP / 2:
            # It is waiting for a time that it stored under a later date, as a rate limiter does.
            seconds = max(seconds - round(seconds / DATE_STEP) * DATE_STEP, 0)
        elif self._conditions.clock_lags_for and seconds > _LONG_SLEEP:
            seconds = max(seconds - self._conditions.clock_lag, 0)
        if not self._waits_for_another_clock(seconds):
            real(seconds)
        elif not self._has_skipped:  # the clock stays as it was set, unless the test insists
            self._has_skipped = True
            return
        elif self._conditions.clock_start is None:
            real(seconds)
        if frame_owner(frame) in (Owner.USER, Owner.LIBRARY):
            self._ticks += math.ceil(seconds * 1e9 / _TICK_NS)
            self._has_slept = True

    def _waits_for_another_clock(self, seconds: float) -> bool:
        """Whether a sleep is too long for this test, and ends at a time that another run saw."""
        longest = self._conditions.longest_sleep
        if not 0 < longest < seconds or threading.get_ident() != self._thread:
            return False
        real = real_time_ns() / 1e9
        now = self._span[1] if self._span else real
        spans = (*self._earlier, [real - longest, real])
        later = (span for span in spans if span[1] > now + longest)
        return any(first - 1 <= now + seconds <= last + longest for first, last in later)


def control(stack: ExitStack, conditions: Conditions, sites: Sites) -> Callable[[], int]:
    """Shift or simulate the clocks until `stack` closes, and note the lines that read them.

    The result tells how often the user's own lines have read a simulated clock.
    """
    clock = _Clock(conditions, sites)
    lags = conditions.clock_lags_for and conditions.clock_start is None
    shift = -conditions.clock_lag if lags else conditions.clock_shift
    if shift or conditions.clock_start is not None or conditions.longest_sleep:
        stack.callback(patch(time, "sleep", clock.sleep))
    if shift is None and conditions.clock_start is None:
        return lambda: 0
    if (undo := take_over(lambda: clock.read(sys._getframe(2)))) is not None:
        stack.callback(undo)
        for name in ("asctime", "ctime"):
            stack.callback(patch(time, name, clock.as_text))
        if shift:
            file_times.shift(stack, shift)
    # Shifting a monotonic clock would only break the timers that are already running.
    if conditions.clock_start is not None:
        for name in (*_STOPWATCHES, "clock_gettime"):
            stack.callback(patch(time, name, clock.stopwatch))
            stack.callback(patch(time, f"{name}_ns", clock.stopwatch))
        stack.callback(patch(os, "times", clock.usage))
        if sys.platform != "win32":
            import resource

            stack.callback(patch(resource, "getrusage", clock.usage))

        def watch(library: Library) -> Undo:
            return together(*(patch(*each, clock.duration) for each in library.timers()))

        stack.enter_context(registry.overlay("simulate the timers of", watch))
        if timeit := sys.modules.get("timeit"):
            stack.callback(patch(timeit.Timer, "timeit", clock.duration))
            stack.callback(patch(timeit, "default_timer", clock.stopwatch))
    return lambda: clock.own_readings
