"""Find the numerical results in an object that the user did not record."""

import enum
import math
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from pytest_gpudet._libraries import registry
from pytest_gpudet._values.walk import CODE, TOOLS, is_array, package_of, parts

# Within these bounds, each float is a value of its own. The rest of a variable is searched
# afterwards, and its numbers are gathered into lists, which cost far less.
_NEAR_VISITS, _NEAR_DEPTH = 2000, 6
_MOST_VISITS, _DEEPEST = 200_000, 40
_MOST_ELEMENTS = 2**28
# A lone Python integer may be a count, a port or an address. It is kept only if its code matches.
_FROM_ARRAY = re.compile(r"\.item\(|\.tolist\(|\bint\(.*\b(sum|argmax|argmin|max|min)\(")
_NOT_RESULTS = (*TOOLS, "unittest", "torch", "hypothesis")
_TORCH_RECORDS = ("torch.distributions.", "torch.utils.data.dataset")  # the modules of its results
_FIELDS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")
_PLAIN = (bool, int, str, bytes, type(None))

_Found = Iterator[tuple[str, object]]


class _Part(NamedTuple):
    path: str
    value: Any
    depth: int
    numbers: (
        bool  # Python numbers count as results here. Among an object's attributes, they do not.
    )


def may_hold_results(value: object, code: str) -> bool:
    """Rule out, without a search, what most checks compare: strings, booleans and counts."""
    return type(value) not in _PLAIN or (type(value) is int and bool(_FROM_ARRAY.search(code)))


class Search:
    """Finds the arrays, models, gradients, floats and lists of integers in one variable.

    The checks use `type`, since even `isinstance` can run the code of a proxy object.
    """

    def __init__(self, left_out: dict[str, str], *, is_over: bool) -> None:
        """`left_out` collects what is skipped. `is_over` says that the code using it has ended."""
        self._left_out, self._is_over = left_out, is_over
        self._visited: dict[int, object] = {}
        self._later: list[Iterable[_Part]] | None = []  # This is None during the second pass.
        self._name = ""
        self._floats: list[float] = []
        self._integers: list[int] = []

    def results(self, name: str, value: object, code: str) -> _Found:
        """Yield each result with its path. `code` is the source text that made the value."""
        is_plain = type(value) in (int, list, tuple)
        if is_plain and _FROM_ARRAY.search(code) and _is_whole_numbers(value):
            yield name, value
            return
        self._name = name
        yield from self._within(_Part(name, value, 0, True))
        later, self._later = self._later, None
        for part in chain.from_iterable(later or ()):
            yield from self._within(part)
        if self._floats:
            yield f"{name} (further floats)", self._floats
        if self._integers:
            yield f"{name} (further integers)", self._integers

    def _within(self, part: _Part) -> _Found:
        path, value, depth, numbers = part
        kind = type(value)
        if kind in _PLAIN or id(value) in self._visited:
            return
        if kind in (float, complex):
            if numbers and self._later is None:
                self._floats += [value] if kind is float else [value.real, value.imag]
            elif numbers:
                yield path, value
            return
        if self._later is not None and (depth > _NEAR_DEPTH or len(self._visited) > _NEAR_VISITS):
            self._later.append([part])
            return
        if depth > _DEEPEST or len(self._visited) > _MOST_VISITS:
            self._left_out[self._name] = (
                f"searching it stopped at {_MOST_VISITS:,} objects, or {_DEEPEST} levels deep"
            )
            return
        self._visited[id(value)] = value  # Keeping the object prevents its id from being reused.
        if issubclass(kind, CODE):
            return
        if package_of(kind) == "_pytest" and kind.__name__.startswith("Approx"):
            yield from self._within(part._replace(value=value.expected))
        elif package_of(kind) == "numpy" and kind.__name__ == "ndarray" and value.dtype.kind == "O":
            yield from self._sequence(part._replace(value=value.flat[:_MOST_VISITS].tolist()))
        elif hasattr(kind, "named_parameters") or is_array(value):
            yield from self._array(path, value)
        elif issubclass(kind, list | tuple | deque):
            yield from self._sequence(part)
        elif issubclass(kind, dict):
            items = [each for each in list(dict.items(value)) if _is_spelled_alike(each[0])]
            yield from self._each(_Part(f"{path}[{k!r}]", x, depth + 1, numbers) for k, x in items)
        elif not issubclass(kind, set | frozenset):
            yield from self._object(part)

    def _object(self, part: _Part) -> _Found:
        """Only an object's arrays count, unless it is a record such as a dataclass."""
        path, value, depth, numbers = part
        kind = type(value)
        is_torchs = str(kind.__module__).startswith(_TORCH_RECORDS)
        is_record = is_torchs or issubclass(kind, Mapping) or any(hasattr(kind, x) for x in _FIELDS)
        if is_torchs or package_of(kind) not in _NOT_RESULTS:
            for suffix, x in parts(value, _MOST_VISITS):
                yield from self._within(_Part(path + suffix, x, depth + 1, numbers and is_record))

    def _sequence(self, part: _Part) -> _Found:
        path, value, depth, numbers = part
        kinds = set(map(type, value))
        is_integers = kinds == {int} and type(value) in (list, tuple, deque)
        if not (numbers and (is_integers or kinds == {float})):
            if not kinds.issubset(_PLAIN):
                items = (_Part(f"{path}[{n}]", x, depth + 1, numbers) for n, x in enumerate(value))
                yield from self._each(items)
        elif is_integers and not -(2**63) <= min(value) <= max(value) < 2**63:
            yield path, [each % 2**63 for each in value]
        elif self._later is not None:
            yield path, list(value)
        elif is_integers:
            self._integers += value
        else:
            self._floats += value

    def _each(self, parts: Iterator[_Part]) -> _Found:
        for part in islice(parts, None if self._later is None else _NEAR_VISITS):
            yield from self._within(part)
        if self._later is not None:
            self._later.append(parts)

    def _array(self, path: str, value: Any) -> _Found:
        if getattr(getattr(value, "dtype", None), "kind", "f") in "OT":  # Python's own objects
            return
        if type(value).__name__ == "memmap":
            self._left_out[path] = "it is a memory map, which may be far larger than memory"
        elif _size(value) > _MOST_ELEMENTS:
            self._left_out[path] = f"it has more than {_MOST_ELEMENTS:,} elements"
        elif self._is_over and _is_of_raw_pointer(value):
            self._left_out[path] = "it is a view of a raw pointer, whose memory may have been freed"
        else:
            yield path, value
            for library in registry.loaded():
                if (gradient := library.gradient(value)) is not None:
                    yield f"{path}.grad", gradient


def _is_whole_numbers(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_whole_numbers, value))
    return type(value) is int


def _is_of_raw_pointer(array: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if not (numpy and issubclass(type(array), numpy.ndarray)) or array.flags.owndata:
        return False
    from pytest_gpudet._libraries.numpy.views import is_of_raw_pointer

    return is_of_raw_pointer(array)


def _is_spelled_alike(key: object) -> bool:
    """Whether a key's `repr` is the same in every run."""
    if type(key) is tuple:
        return all(map(_is_spelled_alike, key))
    return type(key) in (*_PLAIN, float) or issubclass(type(key), enum.Enum)


def _size(array: Any) -> int:
    """Return the number of elements that reading it would touch."""
    if hasattr(array, "nnz") or "sparse" in str(getattr(array, "layout", "")):
        return 0
    try:
        return int(math.prod(getattr(array, "shape", ())))
    except (AttributeError, RuntimeError, TypeError):  # a nested tensor, or a symbolic one
        return 0
