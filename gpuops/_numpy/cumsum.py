"""cumsum in NumPy, in the order that docs/gpuops.md fixes."""

import numpy as np

from gpuops._arrays import Array

_GROUP = 32  # blocks that are joined into one of the next size


def prefix_sums(x: Array, out: Array) -> None:
    length = x.shape[1]
    _accumulate_groups(x, out)
    size = _GROUP
    while size < length:
        # What each block gains is the last sum of the block before it, once that has its own gain.
        lasts = out[:, size - 1 : -1 : size]
        gains = np.empty(lasts.shape, x.dtype)
        _accumulate_groups(lasts, gains)
        gains[:, _GROUP - 1 :: _GROUP] = -0.0  # a group's first block stays as it is
        whole = length // size - 1
        blocks = _split(out[:, size:], whole, size)
        blocks += gains[:, :whole, None]
        if length % size:
            out[:, size + whole * size :] += gains[:, whole:]
        size *= _GROUP


def _accumulate_groups(x: Array, out: Array) -> None:
    """Write running sums, first to last, that start again with each group of elements."""
    whole = x.shape[1] // _GROUP
    np.add.accumulate(_split(x, whole, _GROUP), axis=2, out=_split(out, whole, _GROUP))
    np.add.accumulate(x[:, whole * _GROUP :], axis=1, out=out[:, whole * _GROUP :])


def _split(x: Array, count: int, size: int) -> Array:
    """Return a view of the first `count` blocks, as (outer, count, size, inner)."""
    return x[:, : count * size].reshape(len(x), count, size, x.shape[2])
