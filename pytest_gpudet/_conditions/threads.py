"""Vary how much runs at once: pool sizes, Python threads one by one, and other work alongside."""

import concurrent.futures
import functools
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pytest_gpudet._libraries.loading import Registry
from pytest_gpudet._patching.callers import Owner, find_caller, note, owner
from pytest_gpudet._patching.functions import swap

_SWITCH_INTERVAL = 1e-6
_POLL, _IDLE_POLLS, _LONGEST_TURN = 0.001, 5, 1.0


def limit(stack: ExitStack, registry: Registry, count: int) -> None:
    stack.enter_context(registry.overlay(lambda library: library.limit_threads(count)))
    stack.enter_context(_pools(len(sys.modules)).limit(limits=count))


def watch_count(registry: Registry) -> Callable[[], int | None]:
    """The result gives the size that someone has since chosen for a pool, if anyone has."""
    before = {each: each.thread_counts() for each in registry.loaded()}
    pools = {each: each.num_threads for each in _pools(len(sys.modules)).lib_controllers}

    def chosen() -> int | None:
        pairs = [(count, each.num_threads) for each, count in pools.items()]
        for library in registry.loaded():
            if now := library.thread_counts():
                then = before.get(library)
                pairs.insert(0, (then[1] if then else now[0], now[1]))
        return next((now for then, now in pairs if now != then), None)

    return chosen


@functools.lru_cache(maxsize=1)
def _pools(module_count: int) -> Any:
    """Finding them takes milliseconds. New ones come with new modules."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def contend(stack: ExitStack, registry: Registry, gpu: int | None) -> None:
    """Make Python threads switch often, and keep the GPU busy with work that is not the test's."""
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(_SWITCH_INTERVAL)
    if gpu is None:
        return
    if (
        work := next(filter(None, (each.busywork(gpu) for each in registry.loaded())), None)
    ) is None:
        return
    stop = threading.Event()

    def keep_busy() -> None:
        try:
            while not stop.wait(_POLL / 10):
                work()
        except RuntimeError:  # the test broke the device, and will be told so itself
            return

    thread = threading.Thread(target=keep_busy, name="gpudet contention", daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(stop.set)


def serialize(stack: ExitStack, sites: list[str]) -> None:
    """Let each new thread, and each task given to a pool, finish before its starter goes on."""
    executor = concurrent.futures.ThreadPoolExecutor
    real_start, real_submit = threading.Thread.start, executor.submit

    def start(self: threading.Thread) -> None:
        real_start(self)
        if caller := find_caller(sys._getframe(1)):
            note(sites, caller)
            _wait(lambda: not self.is_alive(), [self])

    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        future = real_submit(self, fn, *args, **kwargs)
        if caller := find_caller(sys._getframe(1)):
            note(sites, caller)
            _wait(future.done, list(self._threads))
        return future

    swap(stack, threading.Thread, "start", start)
    swap(stack, executor, "submit", submit)


def _wait(done: Callable[[], bool], threads: list[threading.Thread]) -> None:
    """Give up on threads that are themselves waiting, perhaps for one that is yet to start."""
    deadline, idle = time.monotonic() + _LONGEST_TURN, 0
    while not done() and idle < _IDLE_POLLS and time.monotonic() < deadline:
        time.sleep(_POLL)
        frames = sys._current_frames()
        tops = [frames[each.ident] for each in threads if each.ident in frames]
        waiting = all(owner(frame.f_globals) is Owner.STDLIB for frame in tops)
        idle = idle + 1 if waiting else 0
