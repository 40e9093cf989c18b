"""Summarize an array in a few numbers, from which its distance to another can be estimated.

A sketch holds the L2 norm, a checksum of the elements that are not finite, the sum, and `SUMS` sums
under fixed weights. Each of those moves by about the norm of a difference, wherever that lies.
"""

import functools
import math
import re
import zlib
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pytest_gpudet._libraries.adapter import Raw

SUMS = 16
LENGTH, ODD, TOTAL, FIRST_SUM, COLUMNS = 0, 1, 2, 3, 3 + SUMS
WIDTH = 1021  # a prime, so that no array's own rows line up with ours
# So many rows at a time stay in the cache, and BLAS keeps to one thread and float32 to its digits.
_ROWS = 129  # just over 2**17 elements, so that a power of two leaves no small block at its end
_PERIOD = 1024  # of the rows' weights, in blocks of rows
_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_BITS |= {"complex32": 11, "complex64": 24, "complex128": 53}
_LARGEST = {"float16": 65000.0, "float64": 1e150, "complex128": 1e150}  # more stands for infinity
_PLAIN = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
ODD_PERIOD = 251  # of the weights in the checksum of the elements that are not finite
SAMPLES = 251  # elements from which the mean error is estimated
UNKNOWN = np.array([math.nan] + [0.0] * (COLUMNS - 1))  # the sketch of what cannot be read
NO_ROWS = np.zeros(0, np.uint32)
NO_KEY = 2**32 - 1  # of a row that is all zeros or not finite, and so could be any other such row


class Summary(NamedTuple):
    """All that a trace keeps of one array."""

    dtype: str
    shape: tuple[int, ...]
    digest: int
    sketch: Any
    exact: Any  # the sketch of its exact value
    mean_error: float = 0.0  # in L1, which a few flipped elements hardly move
    rows: Any = NO_ROWS  # a key for each row of its exact value, whatever batch that is in


def summarize(raw: Raw | None, exact: Any = None, *, is_wide: bool = True) -> Summary | None:
    """Summarizes an array on the host. `exact` is its exact value, as a flat NumPy array.

    Without one the real value stands in, and with `is_wide` is sketched in float64 too.
    """
    if raw is None:
        return None
    dtype, shape, digest, elements = raw.dtype, raw.shape, digest_of(raw), elements_of(raw)
    if elements is None:
        return Summary(dtype, shape, digest, UNKNOWN, UNKNOWN)
    kind, limit, error, rows = element_type(dtype), largest(dtype), 0.0, NO_ROWS
    with np.errstate(all="ignore"):  # unwritten memory may hold signalling NaNs
        if len(elements) <= WIDTH:
            elements, kind = floats(elements, kind).astype(np.float64, copy=False), ""
        real = wide = _sketch(elements, kind, limit)
        if exact is not None:
            step = len(exact) // SAMPLES | 1
            error = mean_error(floats(elements[::step], kind), exact[::step])
        elif is_wide:
            exact = floats(elements, kind).astype(np.float64, copy=False)
        if exact is not None and exact is not elements:
            wide = _sketch(exact, "", limit)
        if exact is not None and len(exact) and shape and significand_bits(dtype):
            # A row at a time, since BLAS would start its threads for a matrix.
            rows = row_keys((exact.reshape(-1, 1, shape[-1]) @ row_weights(shape[-1])).ravel())
    return Summary(dtype, shape, digest, real, wide, error, rows)


def mean_error(real: Any, exact: Any) -> float:
    """The caller silences NumPy's warnings."""
    error = float(np.add.reduce(np.abs(real - exact)) / np.add.reduce(np.abs(exact)))
    return error if error == error else 0.0


def row_keys(projections: Any) -> Any:
    """Hashes each row's weighted sum, rounded so that the noise of float64 plays no part."""
    sums = projections.astype(np.float32)
    keys = sums.view(np.uint32) * np.uint32(0x9E3779B1)
    keys[~np.isfinite(sums) | (sums == 0)] = NO_KEY
    return keys


@functools.cache
def element_type(dtype: str) -> str:
    """Returns the dtype of an array, or that of the numbers in a list."""
    return dtype.rpartition(" ")[2]


@functools.cache
def largest(dtype: str) -> float:
    """Returns the magnitude from which a number stands for infinity, as a mask's minimum does."""
    return _LARGEST.get(element_type(dtype), 1e37)


@functools.cache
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
def column_weights() -> Any:
    return _weights(SUMS * WIDTH, 1).reshape(SUMS, WIDTH)


@functools.cache
def block_weights(dtype: Any) -> Any:
    """Returns a row of weights for each block of rows."""
    weights = _weights(_PERIOD * _ROWS, 2).reshape(_PERIOD, _ROWS)
    weights[0, 0] = 1
    return weights.astype(dtype)


@functools.lru_cache(maxsize=256)
def row_weights(width: int) -> Any:
    return _weights(width, 3)


@functools.cache
def _ones(dtype: Any) -> Any:
    return np.ones(WIDTH, dtype)


@functools.cache
def _for_short() -> Any:
    """Returns the weights of each column of a sketch, for an array of up to `WIDTH` elements."""
    return np.vstack([np.zeros((2, WIDTH)), np.ones(WIDTH), column_weights()])


@functools.cache
def _storage_type(dtype: str) -> Any:
    if dtype == "bfloat16":
        return np.uint16
    return np.zeros(0, dtype).real.dtype if _PLAIN.fullmatch(dtype) else None


def elements_of(raw: Raw) -> Any:
    """Returns a flat NumPy view, with bfloat16 as its bits. None if they are not numbers."""
    kind = _storage_type(element_type(raw.dtype))
    return None if kind is None else np.frombuffer(raw.data, kind)


def sketch(raw: Raw) -> Any:
    """Returns `COLUMNS` numbers. The norm is NaN if the elements are not numbers."""
    if (elements := elements_of(raw)) is None:
        return UNKNOWN
    with np.errstate(all="ignore"):
        return _sketch(elements, element_type(raw.dtype), largest(raw.dtype))


def _sketch(elements: Any, dtype: str, largest: float) -> Any:
    if len(elements) <= WIDTH:
        numbers = floats(elements, dtype).astype(np.float64, copy=False)
        squares = float(numbers.dot(numbers))
        if squares < largest * largest:
            out = _for_short()[:, : len(numbers)] @ numbers
            out[LENGTH] = math.sqrt(squares)
            return out
    return _sketch_long(elements, dtype, largest)


def floats(elements: Any, dtype: str) -> Any:
    if dtype.endswith("bfloat16"):
        return np.left_shift(elements, 16, dtype=np.uint32).view(np.float32)
    if elements.dtype.char in "fd":
        return elements
    return elements.astype(np.float32 if dtype == "float16" else np.float64)


def _sketch_long(elements: Any, dtype: str, largest: float) -> Any:
    folded, squares, odd, total = np.zeros(WIDTH), 0.0, 0.0, 0.0
    block = _ROWS * WIDTH
    for start in range(0, len(elements), block):
        numbers = floats(elements[start : start + block], dtype)
        part = _squares(numbers)
        if not 1e-30 < part < largest * largest and numbers.any():  # or float32 cannot hold them
            numbers = numbers.astype(np.float64)
            is_odd = ~(np.abs(numbers) < largest)
            kinds = np.nan_to_num(np.sign(numbers[is_odd]), nan=3.0) + 2
            odd += float(kinds @ (1 + (np.flatnonzero(is_odd) + start) % ODD_PERIOD))
            numbers[is_odd] = 0
            part = _squares(numbers)
        squares += part
        total += _fold(numbers, start // block % _PERIOD, folded)
    return from_folded(squares, odd, total, folded)


def from_folded(squares: float, odd: float, total: float, folded: Any) -> Any:
    """Finishes a sketch from the weighted sum of an array's rows of `WIDTH` elements."""
    found = _for_short().dot(folded)
    found[:FIRST_SUM] = math.sqrt(squares), odd % 2**24, total
    return found


def _fold(numbers: Any, block: int, folded: Any) -> float:
    """Adds the weighted rows of a block to `folded`, and returns the plain sum of its numbers.

    Each product has a vector on one side, since BLAS first copies the operands of any other.
    """
    weights, ones = block_weights(numbers.dtype)[block], _ones(numbers.dtype)
    count, rest = divmod(len(numbers), WIDTH)
    total = 0.0
    if count:
        rows = numbers[: count * WIDTH].reshape(count, WIDTH)
        folded += weights[:count].dot(rows)
        total += sum(rows.dot(ones).tolist())
    if rest:
        last = numbers[-rest:]
        folded[:rest] += weights[count] * last
        total += float(last.dot(ones[:rest]))
    return total


def _squares(numbers: Any) -> float:
    """Sums float64 a row at a time, since BLAS would start its threads for a long vector."""
    if numbers.dtype.char == "f" or len(numbers) <= 8 * WIDTH:
        return float(numbers.dot(numbers))
    count = len(numbers) // WIDTH
    rows, rest = numbers[: count * WIDTH].reshape(count, 1, WIDTH), numbers[count * WIDTH :]
    return float(np.add.reduce(rows @ rows.swapaxes(1, 2), None) + rest.dot(rest))


def gaps(one: Any, other: Any) -> Any:
    """Estimates the norm of the difference, for sketches along the last axis. NaN if unknown."""
    with np.errstate(all="ignore"):
        sums = one[..., FIRST_SUM:] - other[..., FIRST_SUM:]
        found = np.sqrt(np.einsum("...i,...i", sums, sums) / SUMS)
        found = found + 0 * (one[..., LENGTH] + other[..., LENGTH])
    return np.where(one[..., ODD] == other[..., ODD], found, math.inf)


def gap(one: list[float], other: list[float]) -> float:
    """Returns what `gaps` does for one pair, far sooner."""
    if one[ODD] != other[ODD]:
        return math.inf
    found = math.dist(one[FIRST_SUM:], other[FIRST_SUM:]) / math.sqrt(SUMS)
    return found + 0 * (one[LENGTH] + other[LENGTH])
