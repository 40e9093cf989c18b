"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), vectorized."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpuops._generator import Stream

_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
_ROUNDS = np.arange(10, dtype=np.uint64).reshape(10, 1, 1)
_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_CHUNK = 8192  # blocks at a time, so that the working set stays in the L2 cache


def blocks(stream: Stream, first: int, count: int) -> NDArray[np.uint32]:
    """Blocks `first` to `first + count` of the stream, as an array of shape (count, 4)."""
    key = np.array([[stream.seed % 2**32], [stream.seed >> 32]], np.uint64)
    index = np.arange(count, dtype=np.uint64) + np.uint64(first)
    # Counter words 0 and 2 are multiplied; 1 and 3 are not. Only the low half of `odd` counts.
    even, odd, product = np.empty((3, 2, count), np.uint64)
    even[0], even[1] = index & _LOW, stream.call % 2**32
    odd[0], odd[1] = index >> _HALF, stream.call >> 32
    for round_key in key + _ROUNDS * _KEY_STEPS:
        np.multiply(even[::-1], _MULTIPLIERS[::-1], out=product)
        np.right_shift(product, _HALF, out=even)
        even ^= odd
        even ^= round_key
        even &= _LOW
        odd, product = product, odd
    out = np.empty((count, 4), np.uint32)
    out[:, 0], out[:, 1], out[:, 2], out[:, 3] = even[0], odd[0], even[1], odd[1]
    return out


def words(stream: Stream, count: int) -> Iterator[tuple[slice, NDArray[np.uint32]]]:
    """The stream's first `count` words in chunks, each with the slice of indices that it covers."""
    for start in range(0, count, 4 * _CHUNK):
        size = min(4 * _CHUNK, count - start)
        chunk = blocks(stream, start // 4, -(-size // 4))
        yield slice(start, start + size), chunk.reshape(-1)[:size]
