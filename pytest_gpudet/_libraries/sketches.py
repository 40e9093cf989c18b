"""Summarize an array in a few numbers, from which its distance to another can be estimated.

A sketch holds the L2 norm, a checksum of the elements that are not finite, the sum, and `SUMS` sums
under fixed weights. Each of those moves by about the norm of a difference, wherever that lies.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.digests import digest_of_bytes, element_type

SUMS = 16
LENGTH, ODD, TOTAL, FIRST_SUM, COLUMNS = 0, 1, 2, 3, 3 + SUMS
WIDTH = 1021  # a prime, so that an array's rows never line up with the rows of a sketch
# A block of this many rows fits the cache, keeps BLAS on one thread, and sums well in float32.
_ROWS = 129  # just over 2**17 elements, so that a power of two leaves no small block at its end
_PERIOD = 1024  # blocks, after which the weights of the rows repeat
_LARGEST_COPY = 2**13  # elements. An array up to this size is copied, and sketched in a batch
_MOST_KNOWN, _MOST_KNOWN_ROWS = 2**10, 2**23  # in all of `_known`, which so takes about 32 MB
_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_BITS |= {"complex32": 11, "complex64": 24, "complex128": 53}
_LARGEST = {"float16": 65000.0, "float64": 1e150, "complex128": 1e150}  # see `largest`
_PLAIN = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
ODD_PERIOD = 251  # of the weights in the checksum of the elements that are not finite
SAMPLES = 251  # elements from which the mean error is estimated
UNKNOWN = np.array([math.nan] + [0.0] * (COLUMNS - 1))  # the sketch of an unreadable array
NO_ROWS = np.zeros(0, np.uint32)
NO_KEY = 2**32 - 1  # the key of a row that is all zeros or not finite, which identifies nothing


class Summary(NamedTuple):
    """All that a trace keeps of one array."""

    dtype: str
    shape: tuple[int, ...]
    digest: int
    sketch: Any
    exact: Any  # the sketch of its exact value
    mean_error: float = 0.0  # in L1, which a few flipped elements hardly move
    rows: Any = NO_ROWS  # a key for each row of its exact value, which is the same in any batch
    copies: Any = None
    """A small array's real bytes, exact bytes and `is_wide`, kept until it is `measured`."""


class Measures(NamedTuple):
    """The sketches, the mean errors and the row keys of several arrays, with an entry for each."""

    sketch: Any
    exact: Any
    mean_error: Any
    rows: Any


# The summaries of large arrays that no op rounded. Each run of a model reads the same weights.
_known: dict[tuple[str, tuple[int, ...], int], Summary] = {}


def summarize(raw: Raw | None, exact: Any = None, *, is_wide: bool = True) -> Summary | None:
    """Summarize an array on the host. `exact` is its exact value, as a flat buffer of float64.

    If that is None, the real value is taken as exact, and with `is_wide` is also sketched in
    float64. The summary of a small array has only its digest until it is `measured`.
    """
    return raw and summarize_bytes(raw.dtype, raw.shape, raw.data, exact, is_wide)


def summarize_bytes(
    dtype: str, shape: tuple[int, ...], data: Any, exact: Any, is_wide: bool
) -> Summary:
    digest = digest_of_bytes(dtype, data)
    if _storage_type(dtype) is None:
        return Summary(dtype, shape, digest, UNKNOWN, UNKNOWN)
    if math.prod(shape) <= _LARGEST_COPY:
        copies = bytes(data), None if exact is None else bytes(exact), is_wide
        return Summary(dtype, shape, digest, None, None, 0.0, NO_ROWS, copies)
    is_input = exact is None and is_wide
    if is_input and (known := _known.get((dtype, shape, digest))):
        return known
    [real], [wide], [error], [rows] = _measure(dtype, shape, 1, data, exact, is_wide)
    found = Summary(dtype, shape, digest, real, wide, error, rows)
    if is_input and len(found.rows) <= _MOST_KNOWN_ROWS:
        held = sum(len(each.rows) for each in (found, *_known.values()))
        if len(_known) >= _MOST_KNOWN or held > _MOST_KNOWN_ROWS:
            _known.clear()
        _known[dtype, shape, digest] = found
    return found


def measured(summaries: Sequence[Summary]) -> Iterator[tuple[list[int], Measures]]:
    """Yield the positions of the summaries that are alike, with their measures.

    Small arrays are sketched in batches, since a NumPy call takes longer than their arithmetic.
    """
    complete, small = defaultdict(list), defaultdict(list)
    for index, each in enumerate(summaries):
        if each.copies is None:
            complete[len(each.rows)].append(index)
        else:
            real, exact, is_wide = each.copies
            shape = each.shape[-1:]  # the rest makes no difference
            small[each.dtype, shape, len(real), exact is not None, is_wide].append(index)
    for indices in complete.values():
        chosen = map(summaries.__getitem__, indices)
        fields = [(x.sketch, x.exact, x.mean_error, x.rows) for x in chosen]
        yield indices, Measures(*map(np.array, zip(*fields, strict=True)))
    for (dtype, shape, _, has_exact, is_wide), indices in small.items():
        reals, exacts, _ = zip(*[summaries[index].copies for index in indices], strict=True)
        joined = b"".join(reals), b"".join(exacts) if has_exact else None
        yield indices, _measure(dtype, shape, len(indices), *joined, is_wide)


def has_error(summary: Summary) -> bool:
    """Tell whether an array's real value differs from its exact one."""
    [(_, measures)] = measured([summary])
    return bool(measures.mean_error[0])


def _measure(
    dtype: str, shape: tuple[int, ...], count: int, data: Any, exact: Any, is_wide: bool
) -> Measures:
    """Return both sketches, the mean error and the row keys of `count` consecutive arrays.

    Every product has a vector on one side. An array then gets the same bits in any batch, and BLAS
    starts no threads.
    """
    elements = np.frombuffer(data, _storage_type(dtype)).reshape(count, -1)
    kind, limit, size = element_type(dtype), largest(dtype), elements.shape[1]
    errors, rows = np.zeros(count), np.zeros((count, 0), np.uint32)
    with np.errstate(all="ignore"):  # unwritten memory may hold signalling NaNs
        if size <= WIDTH:
            elements, kind = floats(elements, kind).astype(np.float64, copy=False), ""
        real = wide = _sketches(elements, kind, limit)
        if exact is not None:
            exact, step = np.frombuffer(exact, np.float64).reshape(count, -1), size // SAMPLES | 1
            errors = mean_error(floats(elements[:, ::step], kind), exact[:, ::step])
            kind = ""
        elif is_wide:
            exact = elements
        if exact is not None and (exact is not elements or exact.dtype != np.float64):
            wide = _sketches(exact, kind, limit, is_wide=True)
        if exact is not None and size and shape and significand_bits(dtype):
            rows = row_keys(_row_sums(exact.reshape(-1, shape[-1]), kind).reshape(count, -1))
    return Measures(real, wide, errors, rows)


def _row_sums(rows: Any, dtype: str) -> Any:
    """Return the weighted sums in float64, to which only a block is copied at a time."""
    weights, step = row_weights(rows.shape[1]), max(_ROWS * WIDTH // rows.shape[1], 1)
    if rows.dtype == np.float64:
        return rows[:, None] @ weights
    blocks = (floats(rows[start : start + step], dtype) for start in range(0, len(rows), step))
    return np.concatenate([each.astype(np.float64)[:, None] @ weights for each in blocks])


def mean_error(real: Any, exact: Any) -> Any:
    """Return the relative L1 error along the last axis. The caller silences NumPy's warnings."""
    scratch = real - exact
    error = np.add.reduce(np.abs(scratch, out=scratch), -1)
    error = error / np.add.reduce(np.abs(exact, out=scratch), -1)
    return np.where(error == error, error, 0.0)


def row_keys(projections: Any) -> Any:
    """Hash each row's weighted sum, rounded so that the noise of float64 plays no part."""
    sums = projections.astype(np.float32)
    keys = sums.view(np.uint32) * np.uint32(0x9E3779B1)
    keys[~np.isfinite(sums) | (sums == 0)] = NO_KEY
    return keys


@functools.cache
def largest(dtype: str) -> float:
    """Return the magnitude from which a number stands for infinity, as a mask's minimum does."""
    return _LARGEST.get(element_type(dtype), 1e37)


@functools.cache
def significand_bits(dtype: str) -> int:
    """Return the precision of a floating type, and 0 for any other."""
    if small := re.match(r"float[48]_e\dm(\d)", dtype):
        return int(small[1]) + 1
    return _BITS.get(element_type(dtype), 0)


def _uniform(count: int, seed: int) -> Any:
    """Return numbers in [0, 1). They are part of the stored format, so no library draws them."""
    bits = np.arange(seed << 32, (seed << 32) + count, dtype=np.uint64) + np.uint64(1)
    for mixer in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(29)) * np.uint64(mixer)
    return (bits >> np.uint64(48)) / 2.0**16


def _weights(count: int, seed: int) -> Any:
    """Return weights whose sizes vary around 1, so that two equal changes do not cancel."""
    uniform = _uniform(count, seed) - 0.5
    return np.copysign(0.75, uniform) + uniform


@functools.cache
def column_weights() -> Any:
    return _weights(SUMS * WIDTH, 1).reshape(SUMS, WIDTH)


@functools.cache
def block_weights(dtype: Any) -> Any:
    """Return a row of weights for each block of rows."""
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
    """Return the weights of each column of a sketch, for an array of up to `WIDTH` elements."""
    return np.vstack([np.zeros((2, WIDTH)), np.ones(WIDTH), column_weights()])


@functools.cache
def _storage_type(dtype: str) -> Any:
    if (kind := element_type(dtype)) == "bfloat16":
        return np.uint16
    return np.zeros(0, kind).real.dtype if _PLAIN.fullmatch(kind) else None


def elements_of(raw: Raw) -> Any:
    """Return a flat NumPy view, with bfloat16 as its bits. None if they are not numbers."""
    kind = _storage_type(raw.dtype)
    return None if kind is None else np.frombuffer(raw.data, kind)


def sketch(raw: Raw) -> Any:
    """Return `COLUMNS` numbers. The norm is NaN if the elements are not numbers."""
    if (elements := elements_of(raw)) is None:
        return UNKNOWN
    with np.errstate(all="ignore"):
        return _sketches(elements[None], element_type(raw.dtype), largest(raw.dtype))[0]


def _sketches(arrays: Any, dtype: str, largest: float, *, is_wide: bool = False) -> Any:
    """Return a sketch for each row of a matrix. With `is_wide`, all sums are taken in float64."""
    if arrays.shape[1] > WIDTH:
        return _sketch_long(arrays, dtype, largest, is_wide)
    numbers = floats(arrays, dtype).astype(np.float64, copy=False)
    squares = _dot_itself(numbers)
    found = (_for_short()[:, : arrays.shape[1]] @ numbers[:, :, None])[:, :, 0]
    found[:, LENGTH] = np.sqrt(squares)
    for index in np.flatnonzero(~(squares < largest * largest)):
        found[index] = _sketch_long(arrays[index, None], dtype, largest)
    return found


def floats(elements: Any, dtype: str) -> Any:
    if dtype.endswith("bfloat16"):
        return np.left_shift(elements, 16, dtype=np.uint32).view(np.float32)
    if elements.dtype.char in "fd":
        return elements
    return elements.astype(np.float32 if dtype == "float16" else np.float64)


def _sketch_long(arrays: Any, dtype: str, largest: float, is_wide: bool = False) -> Any:
    """Sketch each row of a matrix, a block of its elements at a time."""
    sums, block = np.zeros((len(arrays), FIRST_SUM + WIDTH)), _ROWS * WIDTH
    for start in range(0, arrays.shape[1], block):
        numbers = floats(arrays[:, start : start + block], dtype)
        numbers = numbers.astype(np.float64, copy=False) if is_wide else numbers
        squares = _squares(numbers)
        unusual = [n for n, x in enumerate(squares.tolist()) if not 1e-30 < x < largest * largest]
        if unusual and numbers[unusual].any():  # float32 fails on these
            if len(arrays) > 1:
                return np.vstack([_sketch_long(x[None], dtype, largest, is_wide) for x in arrays])
            numbers = numbers.astype(np.float64)
            sums[0, ODD] += _remove_odd(numbers[0], start, largest)
            squares = _squares(numbers)
        sums[:, LENGTH] += squares
        sums[:, TOTAL] += _fold(numbers, start // block % _PERIOD, sums[:, FIRST_SUM:])
    return from_folded(sums)


def _remove_odd(numbers: Any, start: int, largest: float) -> float:
    """Set the numbers that are not finite to zero, and return their checksum."""
    is_odd = ~(np.abs(numbers) < largest)
    kinds = np.nan_to_num(np.sign(numbers[is_odd]), nan=3.0) + 2
    numbers[is_odd] = 0
    return float(kinds @ (1 + (np.flatnonzero(is_odd) + start) % ODD_PERIOD))


def from_folded(sums: Any) -> Any:
    """Finish a sketch from each row of a matrix.

    A row has an array's sum of squares, its checksum, its sum, and then the weighted sum of its
    rows of `WIDTH` elements.
    """
    found = (_for_short() @ sums[:, FIRST_SUM:, None])[:, :, 0]
    found[:, LENGTH] = np.sqrt(sums[:, LENGTH])
    found[:, ODD] = sums[:, ODD] % 2**24
    found[:, TOTAL] = sums[:, TOTAL]
    return found


def _fold(numbers: Any, block: int, folded: Any) -> Any:
    """Add the weighted rows of each array's block to `folded`, and return the plain sums.

    Each product has a vector on one side, since BLAS first copies the operands of any other.
    """
    weights, ones = block_weights(numbers.dtype)[block], _ones(numbers.dtype)
    rows, rest = _in_rows(numbers)
    totals = np.zeros(len(numbers))
    if count := rows.shape[1]:
        folded += weights[:count] @ rows
        totals += np.add.accumulate(rows @ ones, 1, np.float64)[:, -1]
    if width := rest.shape[1]:
        folded[:, :width] += weights[count] * rest
        totals += (rest[:, None] @ ones[:width])[:, 0]
    return totals


def _in_rows(numbers: Any) -> tuple[Any, Any]:
    """Cut each of several arrays into rows of `WIDTH` elements, and what is left over."""
    count = numbers.shape[1] // WIDTH
    rows = numbers[:, : count * WIDTH].reshape(len(numbers), count, WIDTH)
    return rows, numbers[:, count * WIDTH :]


def _squares(numbers: Any) -> Any:
    """Sum float64 a row at a time, since BLAS would start its threads for a long vector."""
    if numbers.dtype.char == "f" or numbers.shape[1] <= 8 * WIDTH:
        return _dot_itself(numbers).astype(np.float64, copy=False)
    rows, rest = _in_rows(numbers)
    return np.add.reduce(_dot_itself(rows), 1) + _dot_itself(rest)


def _dot_itself(vectors: Any) -> Any:
    return (vectors[..., None, :] @ vectors[..., None])[..., 0, 0]


def gaps(one: Any, other: Any) -> Any:
    """Estimate the norm of the difference, for sketches along the last axis. NaN if unknown."""
    with np.errstate(all="ignore"):
        sums = one[..., FIRST_SUM:] - other[..., FIRST_SUM:]
        found = np.sqrt(np.einsum("...i,...i", sums, sums) / SUMS)
        found = found + 0 * (one[..., LENGTH] + other[..., LENGTH])
    return np.where(one[..., ODD] == other[..., ODD], found, math.inf)


def gap(one: list[float], other: list[float]) -> float:
    """Return what `gaps` does for one pair, without NumPy's overhead."""
    if one[ODD] != other[ODD]:
        return math.inf
    found = math.dist(one[FIRST_SUM:], other[FIRST_SUM:]) / math.sqrt(SUMS)
    return found + 0 * (one[LENGTH] + other[LENGTH])
