"""Pick the numerical results out of something that the user never offered as a value."""

import enum
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.statements import attributes

_MOST_VISITS, _DEEPEST = 2000, 6
_MOST_ELEMENTS = 2**28  # more is likely a view or a file, which reading would make real
# A Python integer is as likely a count, a port or an address, unless it comes from such code.
_FROM_ARRAY = re.compile(r"\.item\(|\.tolist\(|\bint\(.*\b(sum|argmax|argmin|max|min)\(")
_NOT_RESULTS = ("_pytest", "pluggy", "pytest_gpudet", "logging", "unittest", "torch", "hypothesis")
_ARRAY_PACKAGES = ("numpy", "scipy", "cupyx", "pandas")
_PLAIN = (bool, int, str, bytes, type(None))


def results(name: str, value: object, code: str = "") -> Iterator[tuple[str, object]]:
    """The arrays, models, gradients and floats in a value, each with its path.

    `code` is the source text that made the value.
    """
    if type(value) in _PLAIN or type(value) in (list, tuple):
        if _FROM_ARRAY.search(code) and _is_whole_numbers(value):
            return iter([(name, value)])
        if type(value) in _PLAIN:
            return iter(())
    return _Search().within(name, value, 0, floats=True)


def _is_whole_numbers(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_whole_numbers, value))
    return type(value) is int


class _Search:
    def __init__(self) -> None:
        self._visited: dict[int, object] = {}

    def within(
        self, path: str, value: Any, depth: int, *, floats: bool
    ) -> Iterator[tuple[str, object]]:
        kind = type(value)
        if kind in _PLAIN:
            return
        if kind in (float, complex):
            yield from [(path, value)] * floats
            return
        if id(value) in self._visited or depth > _DEEPEST or len(self._visited) > _MOST_VISITS:
            return
        self._visited[id(value)] = value  # held, so that no other object gets its id
        if isinstance(value, type | ModuleType | FunctionType):
            return
        if kind.__module__.startswith("_pytest") and kind.__name__.startswith("Approx"):
            yield from self.within(path, value.expected, depth, floats=floats)
        elif hasattr(kind, "named_parameters") or _is_array(value):
            yield from _array(path, value)
        elif isinstance(value, list | tuple | deque):
            if floats and value and all(type(each) is float for each in value):
                yield path, list(value)
                return
            for index, part in enumerate(islice(value, _MOST_VISITS)):
                yield from self.within(f"{path}[{index}]", part, depth + 1, floats=floats)
        elif isinstance(value, dict):
            for key, part in islice(dict.items(value), _MOST_VISITS):
                if _is_spelled_alike(key):
                    yield from self.within(f"{path}[{key!r}]", part, depth + 1, floats=floats)
        elif kind.__module__.partition(".")[0] not in _NOT_RESULTS:
            # Of another object's attributes only arrays count, unless it is a mere record.
            is_record = floats and (
                hasattr(kind, "__dataclass_fields__") or isinstance(value, Mapping)
            )
            for name, part in list(attributes(value).items()):
                yield from self.within(f"{path}.{name}", part, depth + 1, floats=is_record)


def _is_array(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
        return True
    packages = (each.__module__.partition(".")[0] for each in kind.__mro__)
    return hasattr(kind, "shape") and any(each in _ARRAY_PACKAGES for each in packages)


def _is_spelled_alike(key: object) -> bool:
    """Whether a key's `repr` is the same in every run."""
    if type(key) is tuple:
        return all(map(_is_spelled_alike, key))
    return type(key) in (*_PLAIN, float) or isinstance(key, enum.Enum)


def _array(path: str, value: Any) -> Iterator[tuple[str, object]]:
    if getattr(getattr(value, "dtype", None), "kind", "f") in "OSUTMm":  # text, times, objects
        return
    try:
        size = math.prod(getattr(value, "shape", ())) if not hasattr(value, "nnz") else 0
    except (RuntimeError, TypeError):  # a nested tensor, or a symbolic one
        size = 0
    is_huge = size > _MOST_ELEMENTS and "sparse" not in str(getattr(value, "layout", ""))
    if is_huge or type(value).__name__ == "memmap":
        return
    yield path, value
    for library in registry.loaded():
        if (gradient := library.gradient(value)) is not None:
            yield f"{path}.grad", gradient
