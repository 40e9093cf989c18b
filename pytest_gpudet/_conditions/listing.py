"""Reorder directory listings, as another file system would."""

import glob
import os
import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from types import FrameType
from typing import Any

from pytest_gpudet._conditions.conditions import BACKWARDS, Conditions
from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._patching.callers import Caller, find_caller
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._tracing.sites import Sites


class Entries:
    """A replacement for what `os.scandir` returns."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "Entries":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def reorder(stack: ExitStack, conditions: Conditions, sites: Sites) -> None:
    """Reorder listings: order 0 is sorted, 1 is reversed, and any other is a shuffle.

    A perturbed line gets the next order.
    """

    def arrange(
        frame: FrameType, caller: Caller, given: Iterable[Any], key: Any = None
    ) -> list[Any]:
        sites.note(caller, frame)
        if conditions.listing == BACKWARDS:
            return list(given)[::-1]
        entries = sorted(given, key=key)
        order = (conditions.listing or 0) + (caller.site in conditions.instruments.perturbed_lines)
        if order > 1:
            random.Random(order).shuffle(entries)
        return entries[::-1] if order == 1 else entries

    def listdir(frame: FrameType, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names, caller = real(*args, **kwargs), find_caller(frame)
        return arrange(frame, caller, names) if caller else names

    def scanned(frame: FrameType, caller: Caller, entries: Iterable[Any]) -> Entries:
        return Entries(arrange(frame, caller, entries, attrgetter("name")))

    stack.callback(patch(os, "listdir", listdir))
    patch_scandir(stack, scanned)


def patch_scandir(
    stack: ExitStack, change: Callable[[FrameType, Caller, Iterable[Any]], Entries]
) -> None:
    """Until `stack` closes, what `os.scandir` lists for the test goes through `change`."""

    def scandir(frame: FrameType, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (caller := find_caller(frame)) is None:
            return real(*args, **kwargs)
        with real(*args, **kwargs) as entries:
            return change(frame, caller, entries)

    real_scandir = os.scandir
    stack.callback(patch(os, "scandir", scandir))
    globber = getattr(glob, "_StringGlobber", None)  # Python 3.13's Path.glob keeps its own copy
    if globber is not None and globber.scandir is real_scandir:
        stack.callback(replace(globber, "scandir", staticmethod(os.scandir)))
