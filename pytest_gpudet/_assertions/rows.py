"""Call a function on chosen rows of its arguments, and take the rows of what it gives."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._patching.callers import call_for_user
from pytest_gpudet._values.flatten import TEXT, flatten
from pytest_gpudet._values.recorder import Key, Leaf, Values

Batch = tuple[int, ...]
"""Which rows, in order."""


class _Output(NamedTuple):
    raw: Raw
    axis: int

    def row(self, position: int) -> Leaf:
        shape = self.raw.shape
        width = len(self.raw.data) // max(math.prod(shape), 1)
        elements = np.frombuffer(self.raw.data, np.uint8).reshape(*shape, width)
        data = elements.take(position, self.axis).reshape(-1)
        rest = shape[: self.axis] + shape[self.axis + 1 :]
        return Leaf(self.raw.dtype, rest, xxhash.xxh3_128_hexdigest(data.tobytes()), data)


class Rows:
    def __init__(self, fn: Callable[..., object], arrays: Sequence[Any], axis: int) -> None:
        __tracebackhide__ = True
        self.fn, self._arrays, self._axis = fn, arrays, axis
        self.count = _count(arrays, axis)
        self.result = self.call(tuple(range(self.count)))
        self._whole = self._arrays_in(self.result)
        if not self._whole:
            raise ValueError("assert_batch_invariant: the function returned no array")
        # Not one row, which a function may squeeze away or refuse.
        other = (0, 1, 0) if self.count == 2 else (0, 1)
        found = self._arrays_in(self.call(other))
        self._axes = {
            name: self._axis_of(name, found.get(name), len(other)) for name in self._whole
        }

    def arguments(self, batch: Batch) -> list[Any]:
        """New ones, laid out alike whatever the batch."""
        index, arguments = np.array(batch), []
        for array in self._arrays:
            if hasattr(array, "index_select"):  # PyTorch's `take` is another function
                before = (slice(None),) * (self._axis % array.ndim)
                arguments.append(array[(*before, index)].contiguous())
            else:
                arguments.append(array.take(index, axis=self._axis))
        return arguments

    def call(self, batch: Batch) -> object:
        __tracebackhide__ = True
        return call_for_user(self.fn, self.arguments(batch))

    def of(self, batch: Batch) -> list[Values]:
        """What each row of the batch gives."""
        __tracebackhide__ = True
        found = self._arrays_in(self.call(batch))
        for name, axis in self._axes.items():
            if len(batch) == 1 and name in found:
                found[name] = _unsqueezed(found[name], self._whole[name].shape, axis)
            if name not in found or found[name].shape[axis : axis + 1] != (len(batch),):
                raise _no_rows(name)
        outputs = {Key(name, 1): _Output(found[name], axis) for name, axis in self._axes.items()}
        return [{key: x.row(n) for key, x in outputs.items()} for n in range(len(batch))]

    def _arrays_in(self, result: object) -> dict[str, Raw]:
        __tracebackhide__ = True
        pieces = flatten("result", result, registry.loaded())
        labels = (*TEXT, "None", "empty list", "empty mapping", "empty dataclass")
        return {x.path: x.raw for x in pieces if x.raw.dtype not in labels}

    def _axis_of(self, name: str, other: Raw | None, rows: int) -> int:
        """That of the arguments if it fits, and otherwise the one that follows the batch."""
        __tracebackhide__ = True
        whole = self._whole[name]
        sizes = zip(whole.shape, other.shape if other else (), strict=False)
        fitting = [n for n, pair in enumerate(sizes) if pair == (self.count, rows)]
        if not fitting:
            raise _no_rows(name)
        given = self._axis % len(whole.shape)
        return given if given in fitting else fitting[0]


def _unsqueezed(raw: Raw, whole: tuple[int, ...], axis: int) -> Raw:
    """The result for one row, with the batch's axis even if the function has dropped it."""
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
