"""Counts and lists of names, as messages give them."""

from collections.abc import Iterable


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def generators(names: Iterable[str]) -> str:
    """List generators. The bare name `random` would read as an adjective."""
    return " and ".join("Python's `random` module" if x == "random" else x for x in names)


def some(names: list[str], most: int | None) -> str:
    shown = names[:most]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
