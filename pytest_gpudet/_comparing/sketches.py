"""Sketch an array in a few numbers, from which its distance to another can be told.

They are its length, its sum, a sum over its elements that are no ordinary numbers, and `SUMS` sums
under fixed weights. Each of those moves by about the length of a difference, wherever that lies.
"""

import functools
import math
import re
import zlib
from typing import Any

import numpy as np
import xxhash

from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._values.flatten import LIST_OF

SUMS = 16
LENGTH, ODD, TOTAL, FIRST_SUM, COLUMNS = 0, 1, 2, 3, 3 + SUMS
_WIDTH = 1021  # a prime, so that no array's own rows line up with ours
# So many rows at a time stay in the cache, and BLAS keeps to one thread and float32 to its digits.
_ROWS = 129  # just over 2**17 elements, so that a power of two leaves no small block at its end
_PERIOD = 1024  # of the rows' weights, in blocks of rows
_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_BITS |= {"complex32": 11, "complex64": 24, "complex128": 53}
_LARGEST = {"float16": 65000.0, "float64": 1e150, "complex128": 1e150}  # more stands for infinity
_PLAIN = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def element_type(dtype: str) -> str:
    return dtype.removeprefix(LIST_OF)


def significand_bits(dtype: str) -> int:
    """Returns the precision of a floating type, and 0 for any other."""
    if small := re.match(r"float[48]_e\dm(\d)", dtype):
        return int(small[1]) + 1
    return _BITS.get(element_type(dtype), 0)


def digest_of(raw: Raw) -> int:
    """Digests the dtype and the elements in their logical order, on any device and in any shape."""
    return xxhash.xxh3_128_intdigest(raw.data) % 2**64 ^ _salt(raw.dtype)


def digest_from(dtype: str, value_digest: str) -> int:
    """Returns what `digest_of` gives for an array that was taken as a value."""
    return int(value_digest[-16:], 16) ^ _salt(dtype)


@functools.cache
def _salt(dtype: str) -> int:
    return zlib.crc32(element_type(dtype).encode())


def _uniform(count: int, seed: int) -> Any:
    """Returns numbers in [0, 1). They are part of the stored format, so no library draws them."""
    bits = np.arange(seed << 32, (seed << 32) + count, dtype=np.uint64) + np.uint64(1)
    for mixer in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(29)) * np.uint64(mixer)
    return (bits >> np.uint64(48)) / 2.0**16


def _weights(count: int, seed: int) -> Any:
    """Their sizes vary around 1, so that two changes of one size do not cancel."""
    uniform = _uniform(count, seed) - 0.5
    return np.copysign(0.75, uniform) + uniform


@functools.cache
def _column_weights() -> Any:
    return _weights(SUMS * _WIDTH, 1).reshape(SUMS, _WIDTH)


@functools.cache
def _row_weights(dtype: Any) -> Any:
    """Returns a row of weights for each block of rows."""
    weights = _weights(_PERIOD * _ROWS, 2).reshape(_PERIOD, _ROWS)
    weights[0, 0] = 1
    return weights.astype(dtype)


@functools.cache
def _ones(dtype: Any) -> Any:
    return np.ones(_WIDTH, dtype)


@functools.lru_cache(maxsize=256)
def _for_short(count: int) -> Any:
    return np.vstack([np.zeros((2, count)), np.ones(count), _column_weights()[:, :count]])


@functools.cache
def _storage_type(dtype: str) -> Any:
    if dtype == "bfloat16":
        return np.uint16
    return np.zeros(0, dtype).real.dtype if _PLAIN.fullmatch(dtype) else None


def sketch(raw: Raw, out: Any) -> None:
    """Fills a row of `COLUMNS` numbers. Its length is NaN if the elements are no numbers."""
    dtype = element_type(raw.dtype)
    if (kind := _storage_type(dtype)) is None:
        out[:] = 0
        out[LENGTH] = math.nan
        return
    elements = np.frombuffer(raw.data, kind)
    largest = _LARGEST.get(dtype, 1e37)
    if len(elements) <= _WIDTH:
        numbers = _floats(elements, dtype).astype(np.float64)
        squares = float(np.vdot(numbers, numbers))  # unlike `dot`, it never warns
        if squares < largest * largest:
            np.dot(_for_short(len(numbers)), numbers, out=out)
            out[LENGTH] = math.sqrt(squares)
            return
    with np.errstate(all="ignore"):
        _sketch_long(elements, dtype, largest, out)


def _floats(elements: Any, dtype: str) -> Any:
    if dtype == "bfloat16":
        return np.left_shift(elements, 16, dtype=np.uint32).view(np.float32)
    if elements.dtype.char in "fd":
        return elements
    return elements.astype(np.float32 if dtype == "float16" else np.float64)


def _sketch_long(elements: Any, dtype: str, largest: float, out: Any) -> None:
    folded, squares, odd, total = np.zeros(_WIDTH), 0.0, 0.0, 0.0
    block = _ROWS * _WIDTH
    for start in range(0, len(elements), block):
        numbers = _floats(elements[start : start + block], dtype)
        part = _squares(numbers)
        if not 1e-30 < part < largest * largest and numbers.any():  # or float32 cannot hold them
            numbers = numbers.astype(np.float64)
            is_odd = ~(np.abs(numbers) < largest)
            kinds = np.nan_to_num(np.sign(numbers[is_odd]), nan=3.0) + 2
            odd += float(kinds @ (1 + (np.flatnonzero(is_odd) + start) % 251))
            numbers[is_odd] = 0
            part = _squares(numbers)
        squares += part
        total += _fold(numbers, start // block % _PERIOD, folded)
    out[LENGTH], out[ODD], out[TOTAL] = math.sqrt(squares), odd % 2**24, total
    out[FIRST_SUM:] = _column_weights() @ folded


def _fold(numbers: Any, block: int, folded: Any) -> float:
    """Adds the weighted rows of a block to `folded`, and returns the plain sum of its numbers.

    Each product has a vector on one side, since BLAS first copies the operands of any other.
    """
    weights, ones = _row_weights(numbers.dtype)[block], _ones(numbers.dtype)
    count, rest = divmod(len(numbers), _WIDTH)
    total = 0.0
    if count:
        rows = numbers[: count * _WIDTH].reshape(count, _WIDTH)
        folded += weights[:count].dot(rows)
        total += sum(rows.dot(ones).tolist())
    if rest:
        last = numbers[-rest:]
        folded[:rest] += weights[count] * last
        total += float(last.dot(ones[:rest]))
    return total


def _squares(numbers: Any) -> float:
    if numbers.dtype.char == "f":
        return float(np.vdot(numbers, numbers))
    return float(np.einsum("i,i", numbers, numbers))  # BLAS would start its threads for this


def distance(one: list[float], other: list[float]) -> float:
    """Returns the length of the difference, as a share of the longer array's. NaN if unknown."""
    if one[ODD] != other[ODD]:
        return math.inf
    if not (scale := max(one[LENGTH], other[LENGTH])):
        return 0.0
    if math.isnan(one[LENGTH] + other[LENGTH]):
        return math.nan
    return math.dist(one[FIRST_SUM:], other[FIRST_SUM:]) / (scale * math.sqrt(SUMS))


def distances(one: Any, other: Any) -> list[float]:
    """Returns `distance` for each pair of rows, or NaN where that has a special case."""
    with np.errstate(all="ignore"):
        gaps = one[:, FIRST_SUM:] - other[:, FIRST_SUM:]
        gaps /= np.maximum(one[:, LENGTH], other[:, LENGTH])[:, None]
        apart = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) / SUMS)
    found: list[float] = np.where(one[:, ODD] == other[:, ODD], apart, math.nan).tolist()
    return found
