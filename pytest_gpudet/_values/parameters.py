"""Restore a test's `parametrize` values after each run, since all runs share them."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.attributes import Undo

_DEEPEST = 20


def keep_contents(values: Iterable[object]) -> Undo:
    """Return a function that restores the current contents of these values.

    It works in place, since a test may check a value's identity. What cannot be restored stays as
    the test leaves it.
    """
    seen: dict[int, object] = {}
    undos: list[Undo] = []
    for value in values:
        with suppress(Exception):
            undos += _keep(value, seen, 0)

    def put_back() -> None:
        for undo in undos:
            with suppress(Exception):
                undo()

    return put_back


def has_iterator(values: Iterable[object], depth: int = 0) -> bool:
    """Return True if any of these values holds an iterator, which cannot be restored."""
    return depth < 3 and any(
        hasattr(type(each), "__next__") or has_iterator(_parts(each), depth + 1) for each in values
    )


def _keep(value: Any, seen: dict[int, object], depth: int) -> Iterator[Undo]:
    if isinstance(value, int | float | str) or id(value) in seen or depth > _DEEPEST:
        return
    seen[id(value)] = value  # Keeping the object prevents its id from being reused.
    if type(value) in (list, bytearray, deque):
        yield _refill(value, type(value).extend)
    elif type(value) in (dict, set, OrderedDict, defaultdict, Counter):
        yield _refill(value, type(value).update)
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())
    elif not isinstance(value, tuple):
        yield from filter(None, (library.keep(value) for library in registry.loaded()))
    for part in _parts(value):
        yield from _keep(part, seen, depth + 1)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    fields = getattr(type(value), "__dataclass_fields__", ())
    if fields and hasattr(value, "__dict__"):
        return [vars(value)]
    return [getattr(value, name, None) for name in fields]


def _refill(container: Any, fill: Callable[[Any, Any], object]) -> Undo:
    copy, members = container.copy(), _members(container)

    def undo() -> None:
        if _members(container) != members:  # refilling a set could change its order
            container.clear()
            fill(container, copy)

    return undo


def _members(container: Any) -> object:
    if isinstance(container, bytearray):
        return bytes(container)
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]
