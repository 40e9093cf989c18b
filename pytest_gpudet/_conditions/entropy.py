"""Derive OS entropy from a seed, and record the lines that read it."""

import hashlib
import itertools
import os
import random
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._conditions.draws import after_fork
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import find_caller
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._tracing.sites import Sites

_REPEATS = 1000  # identical draws before a new one, since code may loop until it gets one


def control(stack: ExitStack, conditions: Conditions, sites: Sites) -> Callable[[], None]:
    """Pin entropy, or only record its readers if `conditions.entropy` is None.

    Calling the result restarts the sequence of draws.
    """
    # Counted per call path, so that a draw made only in the first run does not shift the others.
    draws: Counter[str] = Counter()
    forks: list[int] = []  # that led to this process, so that it draws unlike its siblings

    def pinned(frame: FrameType, size: int, *, noted: bool = True) -> bytes | None:
        if (caller := find_caller(frame)) is None:
            return None
        if noted:
            sites.note(caller, frame)
        if conditions.entropy is None:
            return None
        draws[caller.route] += 1
        turn = draws[caller.route] // (_REPEATS if conditions.entropy_repeats else 1)
        odd = noted and caller.site in conditions.instruments.perturbed_lines
        key = f"{conditions.entropy} {caller.route} {turn} {odd} {forks}"
        return hashlib.shake_128(key.encode()).digest(size)

    def pinned_number(frame: FrameType, *, noted: bool = True) -> int | None:
        data = pinned(frame, 8, noted=noted)
        return None if data is None else int.from_bytes(data, "little")

    def urandom(frame: FrameType, real: Callable[..., bytes], size: int, *flags: int) -> bytes:
        return pinned(frame, len(real(size, *flags))) or real(size, *flags)

    stack.callback(patch(os, "urandom", urandom))  # uuid4, CuPy
    stack.callback(patch(os, "getrandom", urandom))
    stack.callback(patch(random, "_urandom", urandom))  # secrets, and so default_rng()

    # `random.Random()` gets its entropy in C.
    def seed_own(frame: FrameType, real: Any, self: Any, a: Any = None, version: int = 2) -> None:
        real(self, pinned_number(frame) if a is None else a, version)

    def seed(frame: FrameType, real: Callable[..., None], a: Any = None, version: int = 2) -> None:
        real(pinned_number(frame) if a is None else a, version)

    stack.callback(patch(random.Random, "seed", seed_own))
    stack.callback(patch(random, "seed", seed))

    def fork(frame: FrameType, real: Callable[[], int]) -> int:
        # A watched child reports the lines that draw, so the fork itself is not reported.
        number, child = pinned_number(frame, noted=not conditions.children), real()
        if child == 0 and number is not None:  # `random` has just reseeded itself from entropy
            random.seed(number)
            if conditions.children:
                after_fork(conditions, number, sites)
            # When lines are perturbed, the child's other draws must not depend on the fork's.
            turn = 0 if conditions.entropy_repeats else draws.total()
            forks.append(turn if conditions.instruments.describe_sites else number)
        return child

    def temporary_names(frame: FrameType, real: Callable[[], Iterator[str]]) -> Iterator[str]:
        """Pin only the first name that is tried, since an earlier run may have taken it."""
        data = pinned(frame, 4)
        return real() if data is None else itertools.chain([data.hex()], real())

    stack.callback(patch(os, "fork", fork))
    stack.callback(patch(tempfile, "_get_candidate_names", temporary_names))

    def pin_library(library: Library) -> Undo:
        def reseed(frame: FrameType, real: Callable[[], int]) -> int:
            if library.source is None or (number := pinned_number(frame)) is None:
                return real()
            library.source.seed(number)
            return number

        return together(*(patch(*each, reseed) for each in library.entropy_readers()))

    stack.enter_context(registry.overlay("pin the entropy of", pin_library))
    if conditions.seed_methods:
        pin_methods = partial(_pin_seed_method, pinned_number)
        stack.enter_context(registry.overlay("pin the generators of", pin_methods))
    return draws.clear


def _pin_seed_method(draw: Callable[[FrameType], int | None], library: Library) -> Undo | None:
    """Reseed from a profile function when `seed()` returns, since a C method cannot be patched."""
    if (found := library.self_seeding()) is None or sys.getprofile() or threading.getprofile():
        return None
    (kind, seed), is_over = found, False

    def on_event(frame: FrameType, event: str, method: Any) -> None:
        if is_over:  # in a thread that has outlived the run
            sys.setprofile(None)
        elif event == "c_return" and method.__name__ == "seed":
            generator = method.__self__
            if isinstance(generator, kind) and (number := draw(frame)) is not None:
                seed(generator, number)

    def undo() -> None:
        nonlocal is_over
        is_over = True  # and so this thread's next event ends it here
        if threading.getprofile() is on_event:
            threading.setprofile(None)

    threading.setprofile(on_event)
    sys.setprofile(on_event)
    return undo
