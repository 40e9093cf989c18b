"""Put an op's arguments, other than its tensors, in the form that a trace keeps."""

import zlib
from typing import Any

from pytest_gpudet._libraries.nodes import Argument

_MOST_LISTED = 8  # items of a list that is an argument
_NUMBERS = frozenset({bool, int, float})


def shown(name: str, value: Any, is_aten: bool) -> tuple[Argument, ...]:
    """Return the argument, or nothing if it does not say what is computed."""
    kind = type(value)
    if kind in _NUMBERS or value is None:
        return () if name == "non_blocking" else ((name, value),)
    if kind is str:  # a custom op may be given any text, including a secret
        return ((name, value if is_aten else _hidden(value)),)
    if kind is complex:
        return ((name, repr(value)),)
    if kind in (list, tuple) and _NUMBERS.issuperset(map(type, value)):
        return ((name, repr(value) if len(value) <= _MOST_LISTED else _hidden(repr(value))),)
    return ()


def _hidden(text: str) -> str:
    return f"<{zlib.crc32(text.encode('utf-8', 'replace')) % 2**16:04x}>"
