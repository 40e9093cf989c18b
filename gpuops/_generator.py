"""Counter-based generators: the whole state is a seed and a count of calls."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuops import _checks

# One lock for all generators: it guards two integers, and leaves generators free to be copied.
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Draw(NamedTuple):
    """Identifies the random numbers of one call. Each is computed from these and its index."""

    seed: int
    call: int


class Generator:
    """A source of random numbers for dropout and initial weights. Thread-safe."""

    def __init__(self, seed: int) -> None:
        self._state = (_checks.uint64("seed", seed), 0)

    @property
    def state(self) -> tuple[int, int]:
        """`(seed, calls)`. Assign an earlier state to resume from it."""
        return self._state

    @state.setter
    def state(self, state: tuple[int, int]) -> None:
        seed, calls = _checks.pair("state", state, "(seed, calls)")
        checked = (_checks.uint64("seed", seed), _checks.uint64("calls", calls))
        with _lock:
            self._state = checked

    def __repr__(self) -> str:
        return "<gpuops.Generator seed={} calls={}>".format(*self._state)


def _next_draw(generator: Generator) -> Draw:
    """Advance the generator by one call, and return that call's draw."""
    with _lock:
        seed, calls = generator._state
        generator._state = (seed, (calls + 1) % 2**64)
    return Draw(seed, calls)


class _Defaults:
    """The default generator of each device, made when it is first asked for."""

    def __init__(self) -> None:
        self.generators: dict[str, Generator] = {}
        self.seed = int.from_bytes(os.urandom(8), "little")

    def get_state(self) -> tuple[int, dict[str, tuple[int, int]]]:
        """Return the common seed, and the state of each generator that is not at its start."""
        with _lock:
            states = ((name, each._state) for name, each in self.generators.items())
            return self.seed, {name: state for name, state in states if state != (self.seed, 0)}

    def set_state(self, state: tuple[int, dict[str, tuple[int, int]]]) -> None:
        """Restore what `get_state` returned."""
        with _lock:
            self.seed, moved = state
            for name, each in self.generators.items():
                each._state = moved.get(name, (self.seed, 0))


defaults = _Defaults()


def default_generator(device: object) -> Generator:
    """Return the generator that ops on `device`, "cpu" or "cuda:N", use when given none."""
    name = _checks.device_name(device)
    with _lock:
        if name not in defaults.generators:
            defaults.generators[name] = Generator(defaults.seed)
        return defaults.generators[name]


def seed(s: int, device: object = None) -> None:
    """Seed every device's default generator alike, or that of `device` alone. Touches no GPU."""
    s = _checks.uint64("seed", s)
    if device is None:
        defaults.set_state((s, {}))
    else:
        default_generator(device).state = (s, 0)


def draws_from(generator: object, device: str) -> Callable[[], Draw]:
    """Check an op's `generator` argument, and return a function that takes its next draw."""
    if generator is None:
        generator = defaults.generators.get(device) or default_generator(device)
    if not isinstance(generator, Generator):
        raise TypeError(f"generator must be a gpuops.Generator or None, got {generator!r}")
    return lambda: _next_draw(generator)
