"""The default generators of `gpuops`."""

from collections.abc import Callable
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Source


class GpuOps(Library, Source):
    name = "gpuops"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = self
        self._defaults = module._generator.defaults

    def seed(self, seed: int) -> None:
        self._defaults.set_state((seed, {}))

    def get_state(self) -> Any:
        return self._defaults.get_state()

    def set_state(self, state: Any) -> None:
        self._defaults.set_state(state)

    def watch(self, seed: int) -> Callable[[], bool]:
        def reseeded() -> bool:
            common, moved = self.get_state()
            return {common, *(state[0] for state in moved.values())} != {seed}

        return reseeded
