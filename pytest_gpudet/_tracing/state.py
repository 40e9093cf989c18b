"""A digest of all that an object holds, to tell whether a test has changed it."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from pytest_gpudet._patching.statements import attributes
from pytest_gpudet._tracing.trace import Trace, generator_state, is_array

_MOST_PARTS = 100_000


def state_of(value: object) -> list[object]:
    return list(islice(_parts(value), _MOST_PARTS))


def _parts(root: object) -> Iterator[object]:
    trace, visited = Trace(), set()
    waiting: deque[Any] = deque([root])
    while waiting:
        value = waiting.popleft()
        kind = type(value)  # `isinstance` would run the code of a proxy object
        if issubclass(kind, bool | int | float | str | bytes):
            yield value if value == value else "NaN"
        elif id(value) in visited or issubclass(kind, type | ModuleType | FunctionType):
            continue
        elif is_array(value):
            digest = trace.measure(value)
            yield digest() if callable(digest) else digest
            waiting += [value.grad] if getattr(value, "is_leaf", False) else []
        elif (state := generator_state(value)) is not None:
            yield state
        elif issubclass(kind, dict | list | tuple | set | deque):
            yield len(value)
            waiting += islice(value.values() if isinstance(value, dict) else value, _MOST_PARTS)
        elif not type(value).__module__.startswith(("_pytest", "pathlib", "logging")):
            waiting += attributes(value).values()
        visited.add(id(value))
