"""index_add in NumPy."""

import numpy as np

from gpuops._arrays import Array
from gpuops._numpy.exact_sum import ExactSums

# These bound the scratch memory, and change no result.
_OUTPUTS = 2**13  # summed together
_TERMS = 2**15  # added together


def add_rows(out: Array, index: Array, values: Array) -> None:
    pairs = np.flatnonzero((index >= -len(out)) & (index < len(out)))
    rows = index[pairs].astype(np.int64) % len(out)
    order = np.argsort(rows)
    pairs, rows = pairs[order], rows[order]
    starts = np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows))

    width = min(out.shape[1], _OUTPUTS)
    height = _OUTPUTS // width
    for first in range(0, len(starts) - 1, height):
        bounds = starts[first : first + height + 1]
        touched = rows[bounds[:-1]]
        targets = np.repeat(np.arange(len(touched)), np.diff(bounds))
        for column in range(0, out.shape[1], width):
            columns = slice(column, column + width)
            out[touched, columns] = _sum_tile(
                out[touched, columns], targets, values[:, columns], pairs[bounds[0] : bounds[-1]]
            )


def _sum_tile(tile: Array, targets: Array, values: Array, pairs: Array) -> Array:
    """Return `tile` with `values[pairs[i]]` added to row `targets[i]`."""
    sums, numbers = ExactSums(tile.size, tile.dtype), np.arange(tile.size).reshape(tile.shape)
    sums.add(numbers.ravel(), tile.ravel())
    step = _TERMS // tile.shape[1]
    for first in range(0, len(pairs), step):
        part = slice(first, first + step)
        sums.add(numbers[targets[part]].ravel(), values[pairs[part]].ravel())
    return sums.rounded().reshape(tile.shape)
