"""Undo what a run did to its parametrize values, which all runs share."""

from collections.abc import Iterator
from typing import Any

import pytest

from pytest_gpudet._core.library import Undo
from pytest_gpudet._libraries import registry

_DEEPEST = 20


def keep_parameters(item: pytest.Item) -> list[Undo]:
    """Contents are put back in place, not copied, since a test may check a value's identity."""
    callspec: Any = getattr(item, "callspec", None)
    seen: set[int] = set()
    values = callspec.params.values() if callspec else ()
    return [undo for value in values for undo in _keep(value, seen, 0)]


def _keep(value: Any, seen: set[int], depth: int) -> Iterator[Undo]:
    if isinstance(value, int | float | str) or id(value) in seen or depth > _DEEPEST:
        return
    seen.add(id(value))
    if type(value) in (list, bytearray):
        items = value.copy()
        yield lambda: value.__setitem__(slice(None), items)
    elif type(value) in (dict, set):
        yield _refill(value)
    elif not isinstance(value, tuple):
        yield from filter(None, (library.keep(value) for library in registry.loaded()))
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _keep(part, seen, depth + 1)


def _refill(container: Any) -> Undo:
    copy, members = container.copy(), _members(container)

    def undo() -> None:
        if _members(container) != members:  # refilling a set could change its order
            container.clear()
            container.update(copy)

    return undo


def _members(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if type(container) is dict else ())]
