"""Vary the parallelism: resize native thread pools, or run Python threads one at a time."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import find_caller, frame_owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._tracing.sites import Sites

_POLL, _IDLE_POLLS, _LONGEST_TURN = 0.001, 5, 1.0


def limit(stack: ExitStack, count: int) -> None:
    sized = registry.overlay("size the thread pool of", lambda each: each.limit_threads(count))
    stack.callback(sized.close)
    stack.enter_context(native_pools().limit(limits=count))


def native_pools() -> Any:
    """Return threadpoolctl's controller of the BLAS and OpenMP pools that are loaded."""
    return _find_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _find_pools(module_count: int) -> Any:
    """Find the thread pools. That takes milliseconds, and is needed only after an import."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def serialize(stack: ExitStack, sites: Sites) -> None:
    """Make each new thread or pool task finish before the code that started it continues."""
    from concurrent.futures import ThreadPoolExecutor

    def start(frame: FrameType, real: Callable[..., None], thread: threading.Thread) -> None:
        real(thread)
        if caller := find_caller(frame):
            sites.note(caller, frame)
            _wait(lambda: not thread.is_alive(), [thread])

    def submit(frame: FrameType, real: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        future = real(pool, *args, **kwargs)
        if caller := find_caller(frame):
            sites.note(caller, frame)
            _wait(future.done, list(pool._threads))
        return future

    stack.callback(patch(threading.Thread, "start", start))
    stack.callback(patch(ThreadPoolExecutor, "submit", submit))


def _wait(done: Callable[[], bool], threads: list[threading.Thread]) -> None:
    """Give up on threads that are themselves waiting, perhaps for one that is yet to start."""
    deadline, idle = time.monotonic() + _LONGEST_TURN, 0
    while not done() and idle < _IDLE_POLLS and time.monotonic() < deadline:
        time.sleep(_POLL)
        frames = sys._current_frames()
        tops = [frames[each.ident] for each in threads if each.ident in frames]
        waiting = all(frame_owner(frame) is Owner.STDLIB for frame in tops)
        idle = idle + 1 if waiting else 0
