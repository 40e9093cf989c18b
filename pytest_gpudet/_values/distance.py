"""Measure how two arrays differ. They are read in chunks, so that this takes little memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._values import limits
from pytest_gpudet._values.flatten import LIST_OF
from pytest_gpudet._values.recorder import Leaf

_CHUNK_BYTES = 2**18
_CELLS = (16, 48)
_FLOATS = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8, "complex64": 4, "complex128": 8}
"""The bytes in a component of each type."""


class Distance(NamedTuple):
    pair: tuple[str, str]  # the first two elements that differ
    count: int  # type: ignore[assignment]
    first_index: tuple[int, ...]
    max_ulps: int | None
    max_abs: float | None
    max_rel: float | None
    rounding: bool
    cells: tuple[str, ...]


def measure(a: Leaf, b: Leaf) -> Distance:
    """Measure how two leaves differ. They must have the same type, and have kept their data."""
    dtype = a.dtype.removeprefix(LIST_OF)
    count, first, errors = 0, 0, _Errors(dtype)
    grid = _Grid(a.shape)
    for places, x, y in _unequal(a, b):
        grid.add(places)
        first = first if count else int(places[0])
        count += len(places)
        if is_numeric(dtype):
            errors.add(x, y)
    rows = [_rows(leaf)[first] for leaf in (a, b)]
    shown = [_show(dtype, row) for row in rows]
    if shown[0] == shown[1]:  # two NaNs
        shown = [f"{shown[0]} (0x{bytes(row)[::-1].hex()})" for row in rows]
    return Distance(
        (shown[0], shown[1]),
        count,
        tuple(int(index) for index in np.unravel_index(first, a.shape)) if a.shape else (),
        max(errors.ulps, default=None),
        max(errors.absolute, default=None),
        max(errors.relative, default=None),
        errors.are_rounding(a),
        grid.levels(),
    )


def is_numeric(dtype: str) -> bool:
    dtype = dtype.removeprefix(LIST_OF)
    return dtype in _FLOATS or dtype.removeprefix("u") in ("int8", "int16", "int32", "int64")


def numbers(leaf: Leaf) -> Iterator[Any]:
    """Return a numeric leaf's elements as float64, a chunk at a time. A complex one gives two."""
    for _, rows in _chunks(leaf):
        yield _as_float64(leaf.dtype.removeprefix(LIST_OF), rows)


def _rows(leaf: Leaf) -> Any:
    """Return the bytes of each element."""
    return np.frombuffer(leaf.data, np.uint8).reshape(math.prod(leaf.shape), -1)


def _chunks(leaf: Leaf) -> Iterator[tuple[int, Any]]:
    rows = _rows(leaf)
    step = max(_CHUNK_BYTES // rows.shape[1], 1)
    return ((start, rows[start : start + step]) for start in range(0, len(rows), step))


def _unequal(a: Leaf, b: Leaf) -> Iterator[tuple[Any, Any, Any]]:
    """For each chunk, yield the flat indices of the unequal elements, and both sides' bytes."""
    for (start, x), (_, y) in zip(_chunks(a), _chunks(b), strict=True):
        word = f"u{math.gcd(x.shape[1], 8)}"
        if len(places := np.flatnonzero((x.view(word) != y.view(word)).any(axis=1))):
            yield start + places, x[places], y[places]


class _Grid:
    """Counts differing elements in the cells of a small picture. The last axis runs across."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._size = math.prod(shape[:-1]), shape[-1] if shape else 1
        self._counts = np.zeros(np.minimum(self._size, _CELLS), np.int64)

    def add(self, places: Any) -> None:
        (rows, columns), high, wide = self._size, len(self._counts), len(self._counts[0])
        cells = places // columns * high // rows * wide + places % columns * wide // columns
        self._counts += np.bincount(cells, minlength=high * wide).reshape(high, wide)

    def levels(self) -> tuple[str, ...]:
        """Return a digit for each cell: the share that differs, in quarters and rounded up."""
        pairs = zip(self._size, self._counts.shape, strict=True)
        sides = [np.diff(-(-np.arange(cells + 1) * size // cells)) for size, cells in pairs]
        quarters = -(-4 * self._counts // np.outer(*sides))
        return tuple("".join(map(str, row)) for row in quarters.tolist())


class _Errors:
    """The largest error of each kind in each chunk, among the elements that differ."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self.ulps: list[int] = []
        self.absolute: list[float] = []
        self.relative: list[float] = []
        self._finite = self._whole = self._single = True
        self._largest = 0.0
        # For each unit roundoff, this has the largest error among elements that nearly agree.
        self._noise = dict.fromkeys((limits.unit(dtype), limits.unit("float32")), 0.0)

    def add(self, x: Any, y: Any) -> None:
        with np.errstate(all="ignore"):
            a, b = _as_float64(self._dtype, x), _as_float64(self._dtype, y)
            if self._dtype in _FLOATS:
                self.ulps += _max_ulps(_FLOATS[self._dtype], x, y, ~(np.isnan(a) | np.isnan(b)))
            error, size = np.abs(a - b), np.maximum(np.abs(a), np.abs(b))
            if self._dtype not in _FLOATS:  # large integers lose their last digits as floats
                i, j = _decode(self._dtype, x), _decode(self._dtype, y)
                error = (np.maximum(i, j) - np.minimum(i, j)).view(f"u{i.itemsize}").astype(float)
            finite, both = np.isfinite(error), np.concatenate([a, b])
            if finite.any():
                self.absolute.append(float(error[finite].max()))
                relative = (error / size).max(where=finite & (size > 0), initial=0)
                self.relative.append(float(relative))
            self._finite &= bool(finite.all())
            self._whole &= bool((both == np.rint(both)).all())
            self._single &= bool((both.astype(np.float32) == both).all())
            self._largest = max(self._largest, float(size.max()))
            for unit, noise in self._noise.items():
                agree = error <= size * unit**limits.FAULTY_LOSS
                self._noise[unit] = float(error.max(where=agree, initial=noise))

    def are_rounding(self, whole: Leaf) -> bool:
        """Return True if a different order of summation could explain the differences.

        Elements that agree in half of their digits give the level of rounding noise. Any other
        element must be a sum that nearly cancels, which rounding alone can move by millions of
        ULPs. Its error must be close to that noise, or tiny compared with the largest element.
        """
        if self._dtype not in _FLOATS or not self._finite:
            return False
        unit, error = limits.unit(self._dtype), max(self.absolute)
        if self._single:  # The numbers fit in float32, as they do after x.item().
            unit = max(self._noise)
        if self._whole and self._largest < 1 / unit:
            return error == 0  # sums of whole numbers are exact in any order
        scale = max(np.abs(x).max(where=np.isfinite(x), initial=0) for x in numbers(whole))
        scale = max(float(scale), self._largest)
        # A sum of half-precision numbers is accumulated in float32, and then rounded once.
        inside = min(unit, limits.unit("float32"))
        allowed = max(unit, limits.tolerance(inside, self._noise[unit] / scale, limits.FEW))
        return error / scale <= min(allowed, float(unit**limits.FAULTY_LOSS))


def _decode(dtype: str, rows: Any) -> Any:
    if dtype == "bfloat16":
        return (rows.reshape(-1).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.reshape(-1).view(dtype)


def _as_float64(dtype: str, rows: Any) -> Any:
    decoded = _decode(dtype, rows)
    with np.errstate(all="ignore"):
        return decoded.view(decoded.real.dtype).astype(np.float64)


def _show(dtype: str, row: Any) -> str:
    try:
        return str(_decode(dtype, row)[0])
    except (TypeError, ValueError):  # a dtype that NumPy lacks
        return "0x" + bytes(row)[::-1].hex()


def _max_ulps(width: int, x: Any, y: Any, are_numbers: Any) -> list[int]:
    """Return the largest distance between pairs of numbers, if any. A NaN has no distance."""
    if not are_numbers.any():
        return []
    sign = np.uint64(1 << (8 * width - 1))
    i, j = (rows.reshape(-1).view(f"u{width}")[are_numbers].astype(np.uint64) for rows in (x, y))
    low, high = np.minimum(i & ~sign, j & ~sign), np.maximum(i & ~sign, j & ~sign)
    return [int(np.where((i ^ j) & sign, high + low, high - low).max())]
