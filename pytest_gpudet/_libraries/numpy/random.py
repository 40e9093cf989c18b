"""NumPy's global generator. Copying its state takes 100 us, so whole generators are swapped."""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from time import process_time_ns
from typing import Any

from pytest_gpudet._libraries.adapter import AroundDraw, GlobalGenerator, Library
from pytest_gpudet._patching.attributes import Undo

_MT19937_BYTES = 625 * 4  # the key and the position in it
_LONGEST_SEARCH = 2**27  # words; code that draws more is taken to have set the state


class _Lock(threading.local):
    """A lock substitute that enters `around` instead, which may take the real lock."""

    def __init__(self, around: AroundDraw) -> None:
        self._around = around
        self._entered: list[ExitStack] = []

    def __enter__(self) -> None:
        self._entered.append(stack := ExitStack())
        if len(self._entered) == 1:
            stack.enter_context(self._around(sys._getframe(1)))

    def __exit__(self, *exception: object) -> None:
        self._entered[-1].close()
        self._entered.pop()


class NumPyRandom(Library, GlobalGenerator):
    name = "numpy.random"
    needs = ("mtrand",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = self
        self._random = module.mtrand._rand
        self._get, self._set = module.get_bit_generator, module.set_bit_generator
        self._spares: list[Any] = []
        self._lent: Any = None  # the spare that was last swapped in
        self._seen: tuple[Any, Any, bytes] = (None, None, b"")  # a generator, its memory, a copy

    def generator_state(self, value: Any) -> object:
        if type(value) is self.module.Generator:
            return value.bit_generator.state
        return value.get_state(legacy=False) if type(value) is self.module.RandomState else None

    def upcoming(self, value: Any) -> Callable[[int], bytes] | None:
        value = self._random if value is self else value
        if type(value) not in (self.module.Generator, self.module.RandomState):
            return None
        copy = deepcopy(value._bit_generator)
        return lambda size: bytes(copy.random_raw(size // 8).tobytes())

    def keep(self, value: Any) -> Undo | None:
        if type(value) is self.module.Generator:
            # The pickled state also has the count of the generators that it has spawned.
            state = deepcopy(value.bit_generator.__getstate__())
            return lambda: value.bit_generator.__setstate__(deepcopy(state))
        if type(value) is self.module.RandomState and value is not self._random:
            return partial(value.set_state, value.get_state(legacy=False))
        return None

    def seed(self, seed: int) -> None:
        if not isinstance(self._get(), self.module.MT19937):
            self._set(self.module.MT19937(0))
        self._random.seed(seed)

    def get_state(self) -> Any:
        return self._get(), self._random.get_state(legacy=False)

    def set_state(self, state: Any) -> None:
        if type(self._get()) is not type(state[0]):
            self._set(state[0])
        self._random.set_state(state[1])

    def position(self) -> object:
        state = self._random.get_state(legacy=False)
        inner = state.pop("state")
        return state, {key: x.tobytes() if hasattr(x, "tobytes") else x for key, x in inner.items()}

    def guard_draws(self, around: AroundDraw) -> Undo | None:
        """Every draw holds its bit generator's lock, so swap in a copy that has ours."""
        outer, state = self.get_state()
        if not isinstance(outer, self.module.MT19937):
            return None
        guarded = type("MT19937", (self.module.MT19937,), {"lock": _Lock(around)})(0)
        self._set(guarded)
        self._random.set_state(state)

        def undo() -> None:
            if self._get() is guarded:
                state = self._random.get_state(legacy=False)
                self._set(outer)
                self._random.set_state(state)

        return undo

    def replace(self, seed: int) -> Undo:
        outer, state = self._get(), self._state_if_gaussian_cached()
        spare = self._lent = self._spares.pop() if self._spares else self.module.MT19937(0)
        self._set(spare)
        self._random.seed(seed)

        def undo() -> None:
            self._set(outer)
            if state is not None:
                self._random.set_state(state)
            self._spares.append(spare)

        return undo

    def replace_again(self, seed: int, undo: Undo) -> Undo:
        if self._get() is not self._lent:  # the test has set its own, which is not ours to seed
            undo()
            return self.replace(seed)
        self._random.seed(seed)
        return undo

    def _state_if_gaussian_cached(self) -> Any:
        """Return the state if a normal is waiting in it, since a swap would drop that one.

        Only a draw can add one, so a generator that had none and has not moved still has none.
        """
        generator, memory, copy = self._seen
        if generator is (current := self._get()) and memory.raw == copy:
            return None
        state = self._random.get_state(legacy=False)
        if state["has_gauss"]:
            return state
        if type(current) is self.module.MT19937:
            memory = (ctypes.c_char * _MT19937_BYTES).from_address(current.ctypes.state_address)
            self._seen = current, memory, memory.raw
        return None

    def shield(self, seed: int | None) -> tuple[Undo, Callable[[], bool]]:
        outer, state = self.get_state()
        if type(outer) is not self.module.MT19937:
            return super().shield(seed)
        self._set(self.module.MT19937(seed or 0))  # a new one, so that `outer` is not touched
        if seed is None:
            self._random.set_state(state)

        def undo() -> None:
            self._set(outer)
            self._random.set_state(state)

        return undo, self._watch_new_generator()

    def has_left(self, seed: int) -> bool:
        if type(self._get()) is not self.module.MT19937:
            return True
        return not self._continues(self.module.RandomState(seed).get_state(legacy=False), 2**20)

    def watch(self, seed: int) -> Callable[[], bool]:
        self._set(self.module.MT19937(seed))
        return self._watch_new_generator()

    def _watch_new_generator(self) -> Callable[[], bool]:
        generator, began = self._get(), process_time_ns()
        start = generator.state

        def reseeded() -> bool:
            # `numpy.random.seed(n)` clears the SeedSequence, but `set_state` leaves no trace.
            if self._get() is not generator or generator.seed_seq is None:
                return True
            most_drawn = 2**20 + process_time_ns() - began  # a word takes over a nanosecond
            return not self._continues(start, min(most_drawn, _LONGEST_SEARCH))

        return reseeded

    def _continues(self, start: Any, most_words: int) -> bool:
        """Whether the generator's next words are among those that follow the state `start`."""
        walker = self.module.MT19937(0)
        walker.state = self._get().state
        upcoming = walker.random_raw(4).tobytes()
        walker.state, searched, text = start, 0, b""
        while searched < most_words:
            searched += (count := min(searched + 16, 2**20))
            text = text[-len(upcoming) :] + walker.random_raw(count).tobytes()
            if upcoming in text:
                return True
        return False
