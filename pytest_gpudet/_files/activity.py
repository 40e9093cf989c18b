"""Record when a process of the program wrote, so that an unseen change can be laid at its door."""

import _thread
import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic  # bound now, since a run may simulate the clock

from pytest_gpudet._files.processes import bytes_written

_PERIOD = 0.025  # seconds between readings
_READINGS_IN_A_RECORD = 40


class Meter:
    """Reads the kernel's count of the bytes written, in a thread that `threading` does not list."""

    def __init__(self, record: Callable[..., None]) -> None:
        self._record, self._pid = record, os.getpid()
        self._stop, self._stopped = _thread.allocate_lock(), _thread.allocate_lock()
        self._stop.acquire()
        if (count := bytes_written()) is not None:
            self._stopped.acquire()
            _thread.start_new_thread(self._measure, (monotonic(), count))

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._stop.release()
            self._stopped.acquire()

    def _measure(self, since: float, count: int) -> None:
        bursts: list[tuple[float, float, int]] = []
        with suppress(Exception):
            ending = False
            while not ending:
                ending = self._stop.acquire(timeout=_PERIOD)
                began, latest = monotonic(), bytes_written() or count
                if latest > count:
                    bursts.append((since, monotonic(), latest - count))
                if bursts and (ending or len(bursts) == _READINGS_IN_A_RECORD):
                    self._record("wrote", bursts)
                    bursts = []
                since, count = began, latest
        self._stopped.release()
