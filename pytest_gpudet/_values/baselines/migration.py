"""Bring an entry that an older release stored in a baseline to the present form.

The first release took fewer values, and its entries have no part "more". It numbered the values
from other threads as they arrived. The next gave an assertion's first operand a name of its own,
such as `assert_close(actual)`, if it was of a kind that the first had not taken.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any

_FIRST_OPERAND = re.compile(r"^(assert\w*)\((actual|x|a)\)")


def migrated(
    stored: dict[str, Any], entry: Mapping[str, Any], unordered: Container[str]
) -> dict[str, Any]:
    """Return `stored` under the keys that its values have now, as in this run's `entry`."""
    is_oldest = "more" not in stored
    old, new = (each["values"] | each.get("more", {}) for each in (stored, entry))
    if not (is_oldest or any(map(_FIRST_OPERAND.match, old))):
        return stored
    old_keys: dict[str, list[str]] = {}
    for name, keys in by_name(old).items():
        old_keys.setdefault(_FIRST_OPERAND.sub(r"\1", name), []).extend(keys)
    new_keys, renamed, values = by_name(new), dict[str, str](), dict[str, str]()
    for name in new_keys.keys() | old_keys.keys():
        before, now = old_keys.get(name, []), new_keys.get(name, [])
        lines, present = Counter(map(old.get, before)), Counter(map(new.get, now))
        if is_oldest:  # A value that the first release did not collect is not a change.
            has_gained = not before or (name.startswith("assert") and len(now) > len(before))
            holds = (has_gained or name in unordered) and lines <= present
        else:  # two names have become one, and their order is not known
            holds = any(map(_FIRST_OPERAND.match, before)) and lines == present
        if holds:
            values |= {key: new[key] for key in now}
        else:
            has_moved = name.startswith("assert") and len(now) == len(before)
            renamed |= dict(zip(before, now if has_moved else before, strict=True))
    values |= {renamed[key]: old[key] for key in renamed}
    numbers = stored["numbers"] if isinstance(stored.get("numbers"), dict) else {}
    numbers = {renamed.get(key, key): each for key, each in numbers.items()}
    return {**stored, "values": values, "more": {}, "numbers": numbers}


def by_name(keys: Iterable[str]) -> dict[str, list[str]]:
    """Return the keys of each name, in the order of their occurrence."""
    groups: dict[str, list[str]] = {}
    for key in sorted(keys, key=lambda key: (len(key), key)):
        groups.setdefault(name_of(key), []).append(key)
    return groups


def name_of(key: str) -> str:
    return re.sub(r" #\d+$", "", key)
