"""Python's `random`."""

import random
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from pytest_gpudet._libraries.adapter import AroundDraw, GlobalGenerator, Library
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.functions import patch

_SEARCHES = (2**14, 2**22)  # bytes; code that draws more than the last is taken to have seeded


class Random(Library, GlobalGenerator):
    name = "random"
    needs = ("_inst",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = self
        # Bound now, so that a test that mocks `random.seed` never sees us call it.
        self._generator = module._inst

    def generator_state(self, value: Any) -> object:
        return hash(value.getstate()[1]) if type(value) is random.Random else None

    def upcoming(self, value: Any) -> Callable[[int], bytes] | None:
        generator = self._generator if value is self else value
        return _drawing(generator.getstate()) if type(generator) is random.Random else None

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def get_state(self) -> Any:
        return self._generator.getstate()

    def set_state(self, state: Any) -> None:
        self._generator.setstate(state)

    def guard_draws(self, around: AroundDraw) -> Undo:
        def draw(frame: FrameType, real: Callable[..., Any], *args: Any) -> Any:
            with around(frame):
                return real(*args)

        def method(real: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: draw(sys._getframe(1), real, *args)

        # Every other function of the module draws through these two methods.
        undos: list[Undo] = []
        generator = self._generator
        for name in ("random", "getrandbits"):
            undos.append(patch(random, name, draw))
            setattr(generator, name, method(getattr(generator, name)))
            undos.append(partial(vars(generator).pop, name, None))
        return together(*undos)

    def shield(self, seed: int | None) -> tuple[Undo, Callable[[], bool]]:
        undo = self.checkpoint() if seed is None else self.replace(seed)
        return undo, partial(self._seeded_since, self.get_state())

    def has_left(self, seed: int) -> bool:
        return self._seeded_since(random.Random(seed).getstate())

    def watch(self, seed: int) -> Callable[[], bool]:
        self.seed(seed + (0x9E3779B9 << 32))  # far from any seed that a user would pick
        return partial(self._seeded_since, self.get_state())

    def _seeded_since(self, start: Any) -> bool:
        """The state keeps no trace of a seeding, so look for its next draw in the old sequence."""
        if (state := self.get_state()) == start:
            return False
        upcoming = _drawing(state)(16)
        return not any(upcoming in _drawing(start)(size) for size in _SEARCHES)


def _drawing(state: Any) -> Callable[[int], bytes]:
    generator = random.Random(0)
    generator.setstate(state)
    return generator.randbytes
