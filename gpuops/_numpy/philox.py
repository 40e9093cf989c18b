"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), vectorized."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpuops._generator import Draw

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = np.uint64(0xFFFFFFFF)
_CHUNK = 16384  # blocks at a time, so that the working set stays in the L2 cache


def blocks(draw: Draw, first: int, count: int) -> NDArray[np.uint32]:
    """Return `count` blocks of four random words, from block `first` on, with shape (count, 4)."""
    # Each counter word is the low half of 64 bits, where a product has room to grow in place.
    # The high halves of words 0 and 2 are zero when they are multiplied; the others' are ignored.
    c0, c1, c2, c3 = np.empty((4, count), "<u8")
    index = np.arange(count, dtype=np.uint64) + np.uint64(first)
    c0[:], c1[:] = index & _LOW, index >> np.uint64(32)
    c3[:], c2[:] = divmod(draw.call, 2**32)
    k1, k0 = divmod(draw.seed, 2**32)
    for _ in range(10):
        _mix(c0, _MULTIPLIERS[0], c3, k1)
        _mix(c2, _MULTIPLIERS[1], c1, k0)
        c0, c1, c2, c3 = c1, c2, c3, c0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    out = np.empty((count, 4), np.uint32)
    out[:, 0], out[:, 1], out[:, 2], out[:, 3] = c0, c1, c2, c3
    return out


def _mix(
    word: NDArray[np.uint64], multiplier: np.uint64, into: NDArray[np.uint64], key: int
) -> None:
    """Multiply `word`, and xor the product's high half and the key into `into`."""
    word *= multiplier
    into.view("<u4")[:-1] ^= word.view("<u4")[1:]  # a view in place of a shift saves a pass
    into ^= np.uint64(key)
    into &= _LOW


def words(draw: Draw, count: int) -> Iterator[tuple[slice, NDArray[np.uint32]]]:
    """Yield the first `count` random words in chunks, each with the slice of indices it covers."""
    for start in range(0, count, 4 * _CHUNK):
        size = min(4 * _CHUNK, count - start)
        chunk = blocks(draw, start // 4, -(-size // 4))
        yield slice(start, start + size), chunk.reshape(-1)[:size]
