"""The generators that users add through the `pytest_gpudet_random_sources` hook."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_gpudet._libraries.adapter import GlobalGenerator, Library


class RandomSource(NamedTuple):
    """A generator to seed for each test and put back afterwards.

    `get_state()` returns a state that later draws leave unchanged, and `set_state` takes one.
    """

    name: str
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Custom(Library, GlobalGenerator):
    def __init__(self, given: RandomSource, comparable: Callable[[Any], object]) -> None:
        """`comparable` makes a state fit for `==`, which gives no single answer for arrays."""
        super().__init__(None)
        self.source, self.name, self._given = self, given.name, given
        self._comparable = comparable

    def seed(self, seed: int) -> None:
        self._given.seed(seed)

    def get_state(self) -> Any:
        return self._given.get_state()

    def set_state(self, state: Any) -> None:
        self._given.set_state(state)

    def position(self) -> object:
        return self._comparable(self.get_state())
