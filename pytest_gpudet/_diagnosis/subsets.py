"""Find which of many lines, ops or tests matter, with few runs. `shows` tries a subset."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

_Item = TypeVar("_Item")
Numbers: TypeAlias = tuple[int, ...]


def each_alone(items: Sequence[_Item], shows: Callable[[Sequence[_Item]], bool]) -> Iterator[_Item]:
    """Yield each item that shows the fault by itself."""
    if items and shows(items):
        if len(items) == 1:
            yield items[0]
        else:
            yield from each_alone(items[: len(items) // 2], shows)
            yield from each_alone(items[len(items) // 2 :], shows)


def smallest(items: Numbers, shows: Callable[[Numbers], bool]) -> Numbers:
    """Return a minimal subset that still shows the fault."""
    # Mostly one is enough. If it is not in the later half, the earlier needs no try.
    suspects = items
    while half := len(suspects) // 2:
        suspects = suspects[half:] if shows(suspects[half:]) else suspects[:half]
    return suspects if shows(suspects) else _narrow((), items, shows)


def _narrow(kept: Numbers, items: Numbers, shows: Callable[[Numbers], bool]) -> Numbers:
    """Narrow `items` down, given that `kept` shows the fault with them and not without."""
    if len(items) == 1:
        return items
    early, late = items[: len(items) // 2], items[len(items) // 2 :]
    for half in late, early:
        if shows(tuple(sorted(kept + half))):
            return _narrow(kept, half, shows)
    early = _narrow(kept + late, early, shows)
    return early + _narrow(kept + early, late, shows)
