"""The generators that users add through the `pytest_gpudet_random_sources` hook."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Source


class RandomSource(NamedTuple):
    """A generator to seed for each test and put back afterwards.

    `get_state()` returns a state that later draws leave unchanged, and `set_state` takes one.
    """

    name: str
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Custom(Library, Source):
    def __init__(self, given: RandomSource) -> None:
        super().__init__(None)
        self.source, self.name, self._given = self, given.name, given

    def seed(self, seed: int) -> None:
        self._given.seed(seed)

    def get_state(self) -> Any:
        return self._given.get_state()

    def set_state(self, state: Any) -> None:
        self._given.set_state(state)

    def position(self) -> object:
        from pytest_gpudet._values.recorder import Recorder, fingerprint

        # States often hold arrays, whose == gives no single answer.
        state, recorder = self.get_state(), Recorder(copy=False)
        recorder.offer("state", state, registry.loaded(), "")
        return state if recorder.skipped else fingerprint(recorder.values)
