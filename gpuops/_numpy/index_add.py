"""index_add in NumPy."""

import numpy as np

from gpuops._arrays import Array
from gpuops._numpy.exact_sum import ExactSums

# These keep the work in the cache, and change no result.
_OUTPUTS = 2**13  # summed together
_TERMS = 2**15  # added together


def add_rows(out: Array, index: Array, values: Array) -> None:
    rows = index.astype(np.intp)
    width = min(out.shape[1], _OUTPUTS)
    height = _OUTPUTS // width

    # Number the rows that have pairs, cut them into tiles, and list the pairs tile by tile.
    numbers = np.zeros(len(out), np.intp)
    numbers[rows] = 1
    touched = np.flatnonzero(numbers)
    numbers[touched] = np.arange(len(touched))
    tiles, targets = np.divmod(numbers[rows], height)
    counts = np.bincount(tiles)
    order = np.argsort(tiles.astype(np.min_scalar_type(len(counts))), kind="stable")  # by radix

    for tile, end in enumerate(np.cumsum(counts)):
        members = order[end - counts[tile] : end]
        tile_rows = touched[tile * height : (tile + 1) * height]
        for column in range(0, out.shape[1], width):
            columns = slice(column, column + width)
            out[tile_rows, columns] = _sum_tile(
                out[tile_rows, columns], targets[members], values[:, columns], members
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
