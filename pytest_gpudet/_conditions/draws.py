"""Record which lines draw from the global generators, and give them separate random streams."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import GlobalGenerator, Library
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.callers import find_caller
from pytest_gpudet._seeding.seeds import derive
from pytest_gpudet._tracing.sites import Sites

FORKED = "draws in a forked process"
"""The kind of the sites that `after_fork` notes."""
IN_THREAD, BESIDE_THREAD = "draws in a thread from ", "draws beside a thread from "
"""With a generator's name, the kinds of the sites that `by_thread` notes."""


class _Streams:
    """Switches a generator to another random stream for one draw at a time."""

    def __init__(self, source: GlobalGenerator) -> None:
        self._source = source
        self._states: dict[object, Any] = {}

    @contextmanager
    def drawing(self, stream: object, seed: int) -> Iterator[None]:
        """Make the block draw from a stream that began at `seed`, and leave the usual one alone."""
        source = self._source
        usual = source.get_state()
        if stream in self._states:
            source.set_state(self._states[stream])
        else:
            source.seed(seed)
        try:
            yield
        finally:
            self._states[stream] = source.get_state()
            source.set_state(usual)


def by_thread(stack: ExitStack, conditions: Conditions, noting: Callable[[str], Sites]) -> None:
    """Note the lines that draw in other threads, and those that draw while a new thread runs."""
    main, earlier = threading.current_thread(), set(threading.enumerate())

    def guard(library: Library) -> Undo | None:
        if (source := library.source) is None:
            return None
        lock, streams = threading.RLock(), _Streams(source)
        inside, beside = noting(IN_THREAD + source.name), noting(BESIDE_THREAD + source.name)

        @contextmanager
        def around(frame: FrameType) -> Iterator[None]:
            thread, caller = threading.current_thread(), find_caller(frame)
            with lock, ExitStack() as diversion:
                if caller and thread is not main:
                    inside.note(caller, frame)
                    if conditions.thread_streams:
                        diversion.enter_context(streams.drawing(thread, conditions.seed))
                elif caller and not earlier.issuperset(threading.enumerate()):
                    beside.note(caller, frame)
                yield

        return source.guard_draws(around)

    stack.enter_context(registry.overlay("watch the draws from", guard))


def after_fork(conditions: Conditions, seed: int, sites: Sites) -> None:
    """In a forked process, count each line that draws from `random` as a reader of entropy.

    Python seeds that generator from entropy at each fork. Each such line gets a stream of its own
    from `seed`, until the process seeds the generator itself.
    """
    source = next(x.source for x in registry.loaded() if x.source and x.source.name == "random")
    streams, start, lock = _Streams(source), source.position(), threading.RLock()
    forked = Sites(FORKED, {}, describe=False)

    @contextmanager
    def around(frame: FrameType) -> Iterator[None]:
        with lock, ExitStack() as diversion:
            if source.position() == start and (caller := find_caller(frame)):
                sites.note(caller, frame)
                forked.note(caller, frame)
                odd = caller.site in conditions.instruments.perturbed_lines
                own = derive(seed, f"{caller.site} {odd}")
                diversion.enter_context(streams.drawing(caller.site, own))
            yield

    source.guard_draws(around)
