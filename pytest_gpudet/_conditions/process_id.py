"""Give the user's lines a constant process id, and record the lines that ask for it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._patching.callers import find_caller
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._tracing.sites import Sites

_UNUSED = 2**22 + 1  # no process has an id this high, so a signal that is sent to it reaches none


def control(stack: ExitStack, conditions: Conditions, sites: Sites) -> None:
    """A library keeps the real id, by which it notices a fork."""

    def getpid(frame: FrameType, real: Callable[[], int]) -> int:
        if (caller := find_caller(frame)) is None or caller.frame is not frame:
            return real()
        sites.note(caller, frame)
        return _UNUSED + (caller.site in conditions.instruments.perturbed_lines)

    stack.callback(patch(os, "getpid", getpid))
