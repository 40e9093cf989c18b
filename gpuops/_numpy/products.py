"""Matrix products in the one order of summation that docs/gpuops.md fixes."""

import contextlib
from collections.abc import Iterator

import numpy as np

from gpuops._arrays import Array

_RUN = 64  # terms that are summed on their own before they join the total

# These affect only the speed, never a result.
_TILE_BYTES = 1 << 16  # of outputs summed together
_BATCH_BYTES = 1 << 19  # of terms multiplied together, to fit in the L2 cache
_LONG_ROW = 256


def product(a: Array, b: Array, plus: Array | None = None) -> Array:
    out = np.zeros((len(a), b.shape[1]), a.dtype)
    # NumPy is fastest along long rows.
    left, right, total = (b, a.T, out.T) if len(a) > b.shape[1] else (a.T, b, out)
    width = max(1, min(total.shape[1], _TILE_BYTES // out.itemsize))
    height = _TILE_BYTES // out.itemsize // width
    with _unbuffered():
        for column in range(0, total.shape[1], width):
            columns = np.ascontiguousarray(right[:, column : column + width])
            for row in range(0, len(total), height):
                tile = total[row : row + height, column : column + width]
                tile[...] = _tile(left[:, row : row + height], columns)
    if plus is not None:
        out += plus
    return out


def column_sums(a: Array) -> Array:
    return product(np.ones((1, len(a)), a.dtype), a)[0]


def _tile(left: Array, right: Array) -> Array:
    """Return the sum over k of the outer products of left[k] and right[k]."""
    total, run = np.zeros((2, left.shape[1], right.shape[1]), left.dtype)
    batch = max(1, min(_BATCH_BYTES // total.nbytes, _RUN, len(left)))
    scratch = np.empty((batch, *total.shape), left.dtype)
    terms = list(scratch)
    left, right = left[:, :, None], right[:, None, :]
    for first in range(0, len(left), _RUN):
        last = min(first + _RUN, len(left))
        run.fill(0)
        for start in range(first, last, batch):
            stop = min(start + batch, last)
            np.multiply(left[start:stop], right[start:stop], scratch[: stop - start])
            for term in terms[: stop - start]:  # np.sum would choose its own order
                np.add(run, term, run)
        total += run
    return total


@contextlib.contextmanager
def _unbuffered() -> Iterator[None]:
    """Stop NumPy from copying long rows into a buffer, which doubles an outer product's time."""
    before = np.setbufsize(_LONG_ROW)
    try:
        yield
    finally:
        np.setbufsize(before)
