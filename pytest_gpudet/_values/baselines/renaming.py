"""Match the values whose names have changed since a baseline was stored.

The values of --gpudet-values=all are named after variables and expressions in the source, so a
rename changes their keys. A name that both entries have is always compared with itself.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from pytest_gpudet._values.baselines.migration import by_name

_Lines = dict[str, list[str]]  # for each name, the type and digest of each occurrence


def renamed(stored: Mapping[str, Any], entry: Mapping[str, Any]) -> Iterator[str]:
    """Yield the stored keys whose bits this run has under a new name.

    The renamed values must keep their order. Otherwise two values could trade places unnoticed.
    """
    before, now = _lines(stored), _lines(entry)
    lost = {name: lines for name, lines in before.items() if name not in now}
    gained = [now[name] for name in entry.get("order", ()) if name not in before]
    keys = by_name(stored.get("all", {}))
    if isinstance(order := stored.get("order"), list):
        for name in (each for each in map(str, order) if each in lost):
            if lost[name] in gained:
                del gained[: gained.index(lost[name]) + 1]
                yield from keys[name]
        return
    # An older release stored no order, so a swap can be ruled out only by the types.
    for name, lines in lost.items():
        alike = (each for each in lost.values() if _types(each) == _types(lines))
        if lines in gained and all(each == lines for each in alike):
            gained.remove(lines)
            yield from keys[name]


def why_absent(key: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Explain a stored key that this run lacks, and that `renamed` did not accept."""
    for name, line in new.items():
        if name not in old and line == old[key]:
            return f"{name} has those bits now, but it may be another value and not a new name"
    return "no new name has those bits, so it was removed, or it was renamed and has changed"


def _lines(entry: Mapping[str, Any]) -> _Lines:
    part = entry.get("all", {})
    return {name: [part[key] for key in keys] for name, keys in by_name(part).items()}


def _types(lines: list[str]) -> list[str]:
    return [each.rpartition(" ")[0] for each in lines]
