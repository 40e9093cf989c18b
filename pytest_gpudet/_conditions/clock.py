"""Shift or simulate the clocks that a test reads, and note who reads them.

pytest and most of the standard library keep the real time, so waits and time-outs work as ever.
"""

import ctypes
import datetime
import gc
import itertools
import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._patching.callers import Owner, find_caller, note, owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._runs.schedule import CLOCK_STEP
from pytest_gpudet._runs.trials import Conditions

_TICK = 0.001  # a simulated clock moves at each reading, so that a loop that waits for it ends
_STOPWATCHES = ("monotonic", "perf_counter", "process_time")
# The parts of the standard library that write the time down, or are handed one by the test.
_STAMPERS = {"email.utils", "gzip", "http.cookiejar", "logging", "sched", "tarfile", "zipfile"}
_POLLS = 50  # readings by one line that show it to be waiting
_FILE_LAG = 0.02  # file systems stamp with a coarser clock
_real_time = time.time


class _Clock:
    def __init__(self, conditions: Conditions, sites: list[str]) -> None:
        self._conditions = conditions
        self._sites = sites
        self._readings = itertools.count()
        self._slept = 0.0
        self._since_odd: Counter[str] | None = None
        self._caught_up = False
        self._began = _real_time() - _FILE_LAG

    def read(self, frame: FrameType) -> float | None:
        """The time to give this caller. None: the real one."""
        names = frame.f_globals
        if owner(names) is Owner.STDLIB and names.get("__name__") not in _STAMPERS:
            return None
        if (caller := find_caller(frame)) is None:
            return None
        note(self._sites, caller)
        start, shift = self._conditions.clock_start, self._conditions.clock_shift
        if start is None:
            return _real_time() + shift if shift else None
        ahead = CLOCK_STEP * self._is_ahead(caller.site)
        return start + ahead + self._slept + next(self._readings) * _TICK

    def _is_ahead(self, site: str) -> bool:
        """The odd site is. If it has set a deadline, whoever waits for that must catch up."""
        if site == self._conditions.odd_site:
            self._since_odd = self._since_odd or Counter()
            return True
        if self._since_odd is not None:
            self._since_odd[site] += 1
            self._caught_up |= self._since_odd[site] > (2 if self._slept else _POLLS)
        return self._caught_up

    def seconds(self, frame: FrameType, real: Callable[[], float]) -> float:
        return real() if (now := self.read(frame)) is None else now

    def nanoseconds(self, frame: FrameType, real: Callable[[], int]) -> int:
        return real() if (now := self.read(frame)) is None else int(now * 1e9)

    def calendar(self, frame: FrameType, real: Callable[..., Any], when: Any = None) -> Any:
        return real(self.read(frame) if when is None else when)

    def strftime(self, frame: FrameType, real: Callable[..., str], form: str, *when: Any) -> str:
        return real(form, *(when or [time.localtime(self.seconds(frame, _real_time))]))

    def asctime(self, frame: FrameType, real: Callable[..., str], *when: Any) -> str:
        return real(*(when or [time.localtime(self.seconds(frame, _real_time))]))

    def by_id(self, frame: FrameType, real: Callable[[int], Any], clock: int) -> Any:
        """For `clock_gettime` and `clock_gettime_ns`."""
        reading = real(clock)
        if clock != time.CLOCK_REALTIME and self._conditions.clock_start is None:
            return reading
        read = self.nanoseconds if isinstance(reading, int) else self.seconds
        return read(frame, lambda: reading)

    def sleep(self, frame: FrameType, real: Callable[[float], None], seconds: float) -> None:
        real(seconds)
        if owner(frame.f_globals) in (Owner.USER, Owner.LIBRARY):
            self._slept += seconds

    def stat(self, frame: FrameType, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A file that was touched during the run bears the run's time."""
        status, real_now = real(*args, **kwargs), _real_time()
        touched = [
            (index, name)
            for index, name in enumerate(("st_atime", "st_mtime", "st_ctime"), stat.ST_ATIME)
            if self._began <= getattr(status, name) <= real_now
        ]
        if not touched or find_caller(frame) is None:
            return status
        shift = self._conditions.clock_shift or 0
        fields, named = list(status), status.__reduce__()[1][1]
        for index, name in touched:
            named[f"{name}_ns"] += int(shift * 1e9)
            fields[index], nanoseconds = divmod(named[f"{name}_ns"], 10**9)
            named[name] = fields[index] + 1e-9 * nanoseconds  # rounded just as os.stat does
        return os.stat_result(fields, named)


def control(stack: ExitStack, conditions: Conditions, sites: list[str]) -> None:
    """With neither a shift nor a start in `conditions`, it only takes notes."""
    clock = _Clock(conditions, sites)
    # Shifting a stopwatch would only break the ones that are already running.
    for name in ("time", *(_STOPWATCHES if conditions.clock_start is not None else ())):
        patch(stack, time, name, clock.seconds)
        patch(stack, time, f"{name}_ns", clock.nanoseconds)
    for name in ("localtime", "gmtime", "ctime"):
        patch(stack, time, name, clock.calendar)
    patch(stack, time, "strftime", clock.strftime)
    patch(stack, time, "asctime", clock.asctime)
    patch(stack, time, "clock_gettime", clock.by_id)
    patch(stack, time, "clock_gettime_ns", clock.by_id)
    patch(stack, time, "sleep", clock.sleep)
    if conditions.clock_shift:
        for name in ("stat", "lstat", "fstat"):
            patch(stack, os, name, clock.stat)
        real = vars(os.DirEntry)["stat"]

        def entry_stat(entry: Any, **options: Any) -> Any:
            return clock.stat(sys._getframe(1), real, entry, **options)

        _swap_builtin(stack, os.DirEntry, "stat", entry_stat)

    def now(cls: Any, tz: Any = None) -> Any:
        return cls.fromtimestamp(clock.seconds(sys._getframe(1), _real_time), tz)

    def utcnow(cls: Any) -> Any:
        moment = cls.fromtimestamp(clock.seconds(sys._getframe(1), _real_time), datetime.UTC)
        return moment.replace(tzinfo=None)

    def today(cls: Any) -> Any:
        return cls.fromtimestamp(clock.seconds(sys._getframe(1), _real_time))

    for cls, method in (_DATETIME, now), (_DATETIME, utcnow), (_DATE, today):
        _swap_builtin(stack, cls, method.__name__, classmethod(method))


_DATE, _DATETIME = datetime.date, datetime.datetime


def _swap_builtin(stack: ExitStack, cls: type, name: str, value: object) -> None:
    """A subclass in its place would miss earlier imports, and fail `type(x) is datetime`."""

    def put(value: object) -> None:
        gc.get_referents(vars(cls))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))

    stack.callback(put, vars(cls)[name])
    put(value)
