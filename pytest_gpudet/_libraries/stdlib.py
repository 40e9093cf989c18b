"""Python's `random`."""

import _random
import random
import struct
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Source, Undo

_seed_twister = _random.Random.seed  # what `random.seed` comes to for an integer
_SEARCHES = (2**14, 2**22)  # bytes; code that draws more than the last is taken to have seeded


def _memory_of(generator: Any) -> Any:
    """The twister's state in place, which copies in 0.2 us where `getstate` and back take 15.

    None unless the bytes there are just what `getstate` says that they should be.
    """
    import ctypes

    *key, position = generator.getstate()[1]
    expected, header = struct.pack(f"i{len(key)}I", position, *key), object.__basicsize__
    if sys.implementation.name != "cpython" or sys.getsizeof(generator) < header + len(expected):
        return None
    memory = (ctypes.c_char * len(expected)).from_address(id(generator) + header)
    return memory if memory.raw == expected else None


class Random(Library, Source):
    name = "random"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = self
        # Bound now, so that a test that mocks `random.seed` never sees us call it.
        self._generator = module._inst

    @cached_property
    def _memory(self) -> Any:
        return _memory_of(self._generator)

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def get_state(self) -> Any:
        return self._generator.getstate()

    def set_state(self, state: Any) -> None:
        self._generator.setstate(state)

    def replace(self, seed: int) -> Undo:
        # To import ctypes for this would cost as much as 200 tests save.
        generator, memory = self._generator, self._memory if sys.modules.get("ctypes") else None
        if memory is None:
            return super().replace(seed)
        state, gaussian = memory.raw, generator.gauss_next
        _seed_twister(generator, seed)
        generator.gauss_next = None

        def undo() -> None:
            memory.raw, generator.gauss_next = state, gaussian

        return undo

    def watch(self, seed: int) -> Callable[[], bool]:
        # Far from any seed that a user would pick.
        seed += 0x9E3779B9 << 32
        self.seed(seed)
        start = self.get_state()

        def reseeded() -> bool:
            """The state keeps no trace of a seeding, so look for its next draw in our stream."""
            if (state := self.get_state()) == start:
                return False
            copy = random.Random(0)
            copy.setstate(state)
            upcoming = copy.randbytes(16)
            return not any(upcoming in random.Random(seed).randbytes(n) for n in _SEARCHES)

        return reseeded
