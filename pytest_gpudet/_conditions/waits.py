"""From some turn of the user's lines on, undo a race: wait for the GPU, or free nothing."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import Place, own_stack, site_of
from pytest_gpudet._patching.following import follow
from pytest_gpudet._recording.contents import contents
from pytest_gpudet._values.walk import is_array

_MOST_KEPT = 10_000


def guard_lines(
    stack: ExitStack,
    given: Conditions,
    gpu: int | None,
    is_paused: Callable[[], bool],
    sites: dict[str, Place],
) -> None:
    """Make the user's lines wait for the GPU, or keep their arrays. `sites` gets the first line."""
    wait_from = given.instruments.wait_from
    first = given.instruments.keep_from if wait_from is None else wait_from
    turns, kept = itertools.count(), dict[int, object]()

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and first is not None and (turn := next(turns)) >= first:
            if turn == first:
                sites[site_of(frame)] = Place(site_of(frame), own_stack(frame))
            with suppress(Exception):  # an error of the device's will reach the test by itself
                _keep(frame, kept) if wait_from is None else _wait(gpu)
        return on_event

    stack.callback(kept.clear)
    stack.callback(follow(lambda frame: on_event, is_paused))


def _wait(gpu: int | None) -> None:
    if not registry.capturing():
        for library in registry.loaded():
            library.synchronize(() if gpu is None else [gpu])


def _keep(frame: FrameType, kept: dict[int, object]) -> None:
    for name, value in frame.f_locals.items() if len(kept) < _MOST_KEPT else ():
        kept |= {id(x): x for _, x in contents(name, value) if is_array(x)}
