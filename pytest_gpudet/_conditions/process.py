"""Control what the user's lines learn about their process: its id, and the memory that it uses."""

import itertools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._patching.callers import find_caller
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._tracing.sites import Sites

_UNUSED = 2**22 + 1  # no process has an id this high, so a signal that is sent to it reaches none
_BYTES = 2**24  # in a simulated reading: few enough for a test's limit, and too many to round to 0


def pin_id(stack: ExitStack, conditions: Conditions, sites: Sites) -> None:
    """A library keeps the real id, by which it notices a fork."""

    def getpid(frame: FrameType, real: Callable[[], int]) -> int:
        if (caller := find_caller(frame)) is None or caller.frame is not frame:
            return real()
        sites.note(caller, frame)
        return _UNUSED + (caller.site in conditions.instruments.perturbed_lines)

    stack.callback(patch(os, "getpid", getpid))


def simulate_use(stack: ExitStack, scale: int, sites: Sites) -> None:
    """Make each reading of the memory in use grow, by `scale`. With 0, only record the lines."""
    readings = itertools.count(16)

    def handler(simulated: Callable[[Any, int], object]) -> Callable[..., object]:
        def read(frame: FrameType, real: Callable[..., object], *args: object) -> object:
            measured = real(*args)
            if (caller := find_caller(frame)) is None or caller.frame is not frame:
                return measured
            sites.note(caller, frame)
            return simulated(measured, scale * _BYTES * next(readings) // 16) if scale else measured

        return read

    def usage(real: Any, size: int) -> object:
        return type(real)((*real[:2], size // 1024, *real[3:]))

    if resource := sys.modules.get("resource"):
        stack.callback(patch(resource, "getrusage", handler(usage)))
    if tracemalloc := sys.modules.get("tracemalloc"):
        stack.callback(patch(tracemalloc, "get_traced_memory", handler(lambda _, n: (n, 2 * n))))
    if process := getattr(sys.modules.get("psutil"), "Process", None):
        stack.callback(
            patch(process, "memory_info", handler(lambda x, n: x._replace(rss=n, vms=n)))
        )
