"""The generators that users add through the `pytest_gpudet_random_sources` hook."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_gpudet._libraries.adapter import GlobalGenerator, Library


class RandomSource(NamedTuple):
    """A generator of your own, which gpudet seeds for each test and restores afterwards.

    Return it from the `pytest_gpudet_random_sources` hook. `seed(n)` seeds it, `get_state()`
    returns a state that later draws do not modify, and `set_state(state)` restores one.
    """

    name: str
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Custom(Library, GlobalGenerator):
    def __init__(self, given: RandomSource, comparable: Callable[[Any], object]) -> None:
        """`comparable` converts a state for `==`, which is ambiguous for arrays."""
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
