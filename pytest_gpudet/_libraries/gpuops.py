"""The default generators of `gpuops`."""

from collections.abc import Callable
from typing import Any

from pytest_gpudet._libraries.adapter import GlobalGenerator, Library
from pytest_gpudet._patching.attributes import Undo


class GpuOps(Library, GlobalGenerator):
    name = "gpuops"
    needs = ("_generator",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = self
        self._defaults = module._generator.defaults

    def generator_state(self, value: Any) -> object:
        return value.state if isinstance(value, self.module.Generator) else None

    def seed(self, seed: int) -> None:
        self._defaults.set_state((seed, {}))

    def get_state(self) -> Any:
        return self._defaults.get_state()

    def set_state(self, state: Any) -> None:
        self._defaults.set_state(state)

    def shield(self, seed: int | None) -> tuple[Undo, Callable[[], bool]]:
        undo = self.checkpoint() if seed is None else self.replace(seed)
        seeds = self._seeds()
        return undo, lambda: self._seeds() != seeds

    def has_left(self, seed: int) -> bool:
        return self._seeds() != {seed}

    def watch(self, seed: int) -> Callable[[], bool]:
        return lambda: self._seeds() != {seed}

    def _seeds(self) -> set[int]:
        common, moved = self.get_state()
        return {common, *(state[0] for state in moved.values())}
