"""`cupy.random`'s global generators."""

from collections.abc import Callable
from typing import Any

from pytest_gpudet._libraries.adapter import GlobalGenerator
from pytest_gpudet._patching.attributes import Undo


class CuPyRandom(GlobalGenerator):
    """CuPy keeps a dict of one RandomState for each device. They can be swapped but not copied."""

    name = "cupy.random"

    def __init__(self, random: Any) -> None:
        self._module = random._generator
        self._plain = random.RandomState
        counting = self._counting = _counting(random.RandomState)

        class Seeded(dict[int, Any]):
            """Makes a device's state when it is first asked for, so seeding calls no CUDA."""

            seed = 0

            def get(self, device: int, default: Any = None) -> Any:
                if device not in self:
                    state = counting(self.seed)
                    state.seedings = state.reads = 0
                    self.setdefault(device, state)
                return self[device]

        self._seeded = Seeded

    def seed(self, seed: int) -> None:
        states = self._seeded()
        states.seed = seed
        self.set_state(states)

    def get_state(self) -> Any:
        return self._module._random_states

    def set_state(self, state: Any) -> None:
        self._module._random_states = state

    def shield(self, seed: int | None) -> tuple[Undo, Callable[[], bool]]:
        if seed is None:  # the present state cannot be copied
            seed = getattr(self.get_state(), "seed", 0)
        return self.replace(seed), self.watch(seed)

    def position(self) -> object:
        for state in self.get_state().values():
            if type(state) is self._plain:
                state.__class__ = self._counting
                state.reads = 1  # it may have drawn already
        reads = ((device, getattr(state, "reads", 0)) for device, state in self.get_state().items())
        return {device: count for device, count in reads if count}

    def watch(self, seed: int) -> Callable[[], bool]:
        states = self.get_state()
        return lambda: (
            self.get_state() is not states
            or any(getattr(state, "seedings", 1) for state in states.values())
        )


def _counting(base: Any) -> Any:
    class RandomState(base):  # type: ignore[misc]
        """Counts its uses, since cuRAND will not show its state."""

        seedings = reads = 0

        def seed(self, seed: object = None) -> None:
            super().seed(seed)
            self.seedings += 1

        def __getattribute__(self, name: str) -> Any:
            if name in ("_generator", "_rk_seed"):  # every draw needs one of the two
                self.reads += 1
            return super().__getattribute__(name)

    return RandomState
