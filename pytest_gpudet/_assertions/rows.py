"""Call a function on chosen rows of its arguments, and split its result into rows."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Parts, Raw, Unreadable
from pytest_gpudet._patching.callers import call_for_user
from pytest_gpudet._values.flatten import LIST_OF, TEXT, flatten
from pytest_gpudet._values.recorder import Key, Leaf, Values, comparable

Batch = tuple[int, ...]
"""The indices of a batch's rows, in order."""

_INDEX = re.compile(r"\[(\d+)\]")  # in a path, that of a list or tuple
_STRINGS = re.compile(r"<U\d+|\|S\d+")
_LABELS = (*TEXT, "None", "empty list", "empty mapping", "empty dataclass")


class _Refusals(Library):
    """Rejects the arrays that cannot be split into rows, and drops a table's column names."""

    def unpack(self, value: Any) -> Parts | None:
        is_tensor = hasattr(type(value), "to_sparse")
        if hasattr(type(value), "toarray") or (is_tensor and "sparse" in str(value.layout)):
            raise Unreadable("it is sparse. Have the function return it dense")
        if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
            raise Unreadable("it holds Python objects. Have the function return its tolist()")
        if hasattr(type(value), "iloc"):
            tables = (each.unpack(value) for each in registry.loaded())
            if isinstance(table := next(filter(None, tables), None), Parts):
                return Parts(x for x in table.parts if x[0] != ".columns")
        return None


class Rows:
    def __init__(self, fn: Callable[..., object], arrays: Sequence[Any], axis: int) -> None:
        __tracebackhide__ = True
        self.fn, self._arrays, self._axis = fn, arrays, axis
        self.count = _count(arrays, axis)
        self.result = self.call(tuple(range(self.count)))
        self._whole = _parts(self.result)
        # Not one row, which a function may squeeze away or refuse.
        other = (0, 1, 0) if self.count == 2 else (0, 1)
        found = _parts(self.call(other))
        lengths = _lengths(found)
        self._lists = [
            name
            for name, length in _lengths(self._whole).items()
            if (length, lengths.get(name)) == (self.count, len(other))
        ]
        listed = tuple(f"{name}[" for name in self._lists)
        self._lists = [name for name in self._lists if not name.startswith(listed)]
        self._axes = {
            name: self._axis_of(name, found.get(name), len(other))
            for name, raw in self._whole.items()
            if raw.dtype not in _LABELS and name not in self._lists and not name.startswith(listed)
            if not (
                name.endswith(".index") and _is_numbering(raw) and _is_numbering(found.get(name))
            )
        }
        if not (self._lists or self._axes):
            raise ValueError("assert_batch_invariant: the function returned no array")

    def arguments(self, batch: Batch) -> list[Any]:
        """Return new arguments for the batch, with the same memory layout for any batch."""
        index, arguments = np.array(batch), []
        for array in self._arrays:
            if hasattr(array, "index_select"):  # PyTorch's `take` is another function
                before = (slice(None),) * (self._axis % array.ndim)
                arguments.append(array[(*before, index)].contiguous())
            else:
                arguments.append(array.take(index, axis=self._axis))
        return arguments

    def are_all_equal(self) -> bool:
        """Whether every row of the arguments has the bits of the first."""
        first = comparable(self.arguments((0,)))
        if not isinstance(first, str):  # they have no digest, as with arrays of objects
            return False
        return all(comparable(self.arguments((n,))) == first for n in range(1, self.count))

    def call(self, batch: Batch) -> object:
        __tracebackhide__ = True
        return call_for_user(self.fn, self.arguments(batch))

    def of(self, batch: Batch) -> list[Values]:
        """Return the result for each row of the batch."""
        __tracebackhide__ = True
        found = _parts(self.call(batch))
        rows: list[Values] = [{} for _ in batch]
        for name, axis in self._axes.items():
            if len(batch) == 1 and name in found:
                found[name] = _unsqueezed(found[name], self._whole[name].shape, axis)
            if name not in found or found[name].shape[axis : axis + 1] != (len(batch),):
                raise _no_rows(name)
            for position, row in enumerate(rows):
                row[Key(name, 1)] = _leaf(_taken(found[name], position, axis))
        for name in self._lists:
            entries = list(_entries(found, name))
            if {position for position, _, _ in entries} != set(range(len(batch))):
                raise _no_rows(name)
            for position, rest, raw in entries:
                rows[position][Key(f"{name}[row]{rest}", 1)] = _leaf(raw)
        return rows

    def _axis_of(self, name: str, other: Raw | None, rows: int) -> int:
        """Return the result's batch axis, preferring that of the arguments."""
        __tracebackhide__ = True
        whole = self._whole[name]
        sizes = zip(whole.shape, other.shape if other else (), strict=False)
        fitting = [n for n, pair in enumerate(sizes) if pair == (self.count, rows)]
        if not fitting:
            raise _no_rows(name)
        given = self._axis % len(whole.shape)
        return given if given in fitting else fitting[0]


def _parts(result: object) -> dict[str, Raw]:
    __tracebackhide__ = True
    libraries = [_Refusals(np), *registry.loaded()]
    try:
        return {x.path: x.raw.dense() for x in flatten("result", result, libraries)}
    except Unreadable as error:
        raise ValueError(f"assert_batch_invariant {error}") from None
    except TypeError as error:
        raise TypeError(
            f"assert_batch_invariant {error} Have the function leave that part out, as "
            "`lambda x: model(x).logits` does"
        ) from None


def _is_numbering(raw: Raw | None) -> bool:
    """Tell whether an array counts from 0, as the index of a table does anew in each batch."""
    if raw is None or raw.dtype != "int64":
        return False
    return bytes(raw.data) == np.arange(math.prod(raw.shape), dtype=np.int64).tobytes()


def _lengths(parts: dict[str, Raw]) -> dict[str, int]:
    """Return the length of each list and tuple, by its path."""
    lengths = {}
    for path, raw in parts.items():
        for index in _INDEX.finditer(path):
            lengths[path[: index.start()]] = int(index[1]) + 1
        if raw.dtype.startswith(LIST_OF):
            lengths[path] = raw.shape[0]
    return lengths


def _entries(parts: dict[str, Raw], name: str) -> Iterator[tuple[int, str, Raw]]:
    """Find the leaves in a list's entries, each with the entry's index and its remaining path."""
    for path, raw in parts.items():
        if path == name and raw.dtype.startswith(LIST_OF):
            raw = raw._replace(dtype=raw.dtype.removeprefix(LIST_OF))
            yield from ((n, "", _taken(raw, n, 0)) for n in range(raw.shape[0]))
        elif path == name:  # a single row's, squeezed
            yield 0, "", raw
        elif path.startswith(name) and (index := _INDEX.match(path, len(name))):
            yield int(index[1]), path[index.end() :], raw


def _taken(raw: Raw, position: int, axis: int) -> Raw:
    width = len(raw.data) // max(math.prod(raw.shape), 1)
    elements = np.frombuffer(raw.data, np.uint8).reshape(*raw.shape, width)
    shape = raw.shape[:axis] + raw.shape[axis + 1 :]
    return Raw(raw.dtype, shape, elements.take(position, axis).reshape(-1))


def _leaf(raw: Raw) -> Leaf:
    dtype, shape, data = raw.dtype, raw.shape, bytes(raw.data)
    # The width follows the longest string, which is not a leak.
    if data and _STRINGS.fullmatch(dtype):
        text = str(np.frombuffer(data, dtype).reshape(shape).tolist())
        dtype, shape, data = "str", (), text.encode("utf-8", "surrogatepass")
    return Leaf(dtype, shape, xxhash.xxh3_128_hexdigest(data), data)


def _unsqueezed(raw: Raw, whole: tuple[int, ...], axis: int) -> Raw:
    """Return the result for one row, restoring the batch axis if the function squeezed it."""
    shape = (*whole[:axis], 1, *whole[axis + 1 :])
    is_squeezed = [x for x in raw.shape if x != 1] == [x for x in shape if x != 1]
    return raw._replace(shape=shape) if is_squeezed else raw


def _no_rows(name: str) -> ValueError:
    return ValueError(
        f"assert_batch_invariant: {name} has no axis with an entry for each row of the batch. "
        "Have the function return only what has one"
    )


def _count(arrays: Sequence[Any], axis: int) -> int:
    __tracebackhide__ = True
    if not arrays:
        raise TypeError("assert_batch_invariant takes at least one array after the function")
    for number, array in enumerate(arrays, 1):
        if not (hasattr(array, "take") and hasattr(array, "shape")):
            raise TypeError(
                f"assert_batch_invariant: array {number} is of type {type(array).__name__}. "
                "Bind what is not batched to the function, as with a lambda"
            )
        if not -len(array.shape) <= axis < len(array.shape):
            raise ValueError(
                f"assert_batch_invariant: array {number}, of shape {tuple(array.shape)}, has no "
                f"axis {axis}"
            )
    counts = [int(array.shape[axis]) for array in arrays]
    if len(set(counts)) > 1:
        raise ValueError(f"assert_batch_invariant: the arrays have {counts} rows on axis {axis}")
    if counts[0] < 2:
        raise ValueError(f"assert_batch_invariant needs at least 2 rows, got {counts[0]}")
    return counts[0]
