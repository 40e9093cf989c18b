"""Python's `random`."""

import random
from collections.abc import Callable
from typing import Any

from pytest_gpudet._core.library import Library, Source, Undo

_SEARCHES = (2**14, 2**22)  # bytes; code that draws more than the last is taken to have seeded


class Random(Library, Source):
    name = "random"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = self
        # Bound now, so that a test that mocks `random.seed` never sees us call it.
        self._generator: random.Random = module._inst

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def get_state(self) -> Any:
        return self._generator.getstate()

    def set_state(self, state: Any) -> None:
        self._generator.setstate(state)

    def replace(self, seed: int) -> Undo:
        generator = self._generator
        state = generator.getstate()
        generator.seed(seed)
        return lambda: generator.setstate(state)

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
