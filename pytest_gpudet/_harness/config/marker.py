"""The `deterministic` mark."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Protocol, TypeVar, cast, overload

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import MAX_DEVICES, MAX_PROCESSES, MAX_REPEATS
from pytest_gpudet._seeding.seeds import MAX_SEED

NAME = "deterministic"
HELP = (
    f"{NAME}(repeats=3, devices=1, across_devices=True, seed=None, processes=0): "
    "run the test several times from one seed, and require the same bits each time."
)
_RANGES = {
    "repeats": (1, MAX_REPEATS),
    "devices": (0, MAX_DEVICES),
    "seed": (0, MAX_SEED),
    "processes": (0, MAX_PROCESSES),
}
_Test = TypeVar("_Test", bound=Callable[..., object])


class _Deterministic(Protocol):
    @overload
    def __call__(self, test: _Test, /) -> _Test: ...

    @overload
    def __call__(
        self,
        *,
        repeats: int = 3,
        devices: int = 1,
        across_devices: bool = True,
        seed: int | None = None,
        processes: int = 0,
    ) -> pytest.MarkDecorator: ...


deterministic = cast(_Deterministic, compat.mark(NAME))


class MarkError(Exception):
    pass


def arguments(item: pytest.Item) -> dict[str, Any] | None:
    """Return the checked arguments of the test's closest mark, or None if it has no mark."""
    if NAME not in item.keywords:
        return None
    # One case's `pytest.param(marks=...)` is closer than the function's decorator.
    cases = getattr(getattr(item, "callspec", None), "marks", [])
    marks = [mark for mark in cases if mark.name == NAME]
    if (mark := marks[-1] if marks else item.get_closest_marker(NAME)) is None:
        return None
    if mark.args:
        raise MarkError(f"{NAME} takes keyword arguments only, such as repeats={mark.args[0]!r}")
    return {name: _checked(name, value) for name, value in mark.kwargs.items()}


def _checked(name: str, value: Any) -> object:
    if name == "across_devices":
        if not isinstance(value, bool):
            raise MarkError(f"{NAME}: across_devices takes True or False, got {value!r}")
        return value
    if name not in _RANGES:
        known = ", ".join([*_RANGES, "across_devices"])
        raise MarkError(f"{NAME} has no argument {name!r}; it takes {known}")
    if name == "seed" and value is None:
        return None
    low, high = _RANGES[name]
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise MarkError(f"{NAME}: {name} takes a whole number from {low} to {high}, got {value!r}")
    return int(value)
