"""Sums whose bits do not depend on the device or on timing."""

import math

from gpuops._arrays import Array, device_of, float_dtype, require
from gpuops._dispatch import backend_for

_DTYPES = ("float32", "float64")


def index_add(x: Array, index: Array, values: Array) -> Array:
    """Return a copy of `x` with `values[i]` added to row `index[i]`.

    Each element is its exact sum, rounded once, so the order of the pairs does not matter. A
    negative index counts from the end, and a pair whose index is out of range is left out.
    """
    device = device_of("x", x)
    dtype = float_dtype("x", x, _DTYPES)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got shape ()")
    if (found := device_of("index", index)) != device:
        raise ValueError(f"index must be on {device}, got an array on {found}")
    if index.dtype.kind not in "iu":
        raise TypeError(f"index must have an integer dtype, got {index.dtype}")
    if index.ndim != 1:
        raise ValueError(f"index must have one dimension, got shape {index.shape}")
    require("values", values, (len(index), *x.shape[1:]), dtype, device)

    backend, width = backend_for(device), math.prod(x.shape[1:])
    with backend.using(device):
        out = backend.copy(x)
        if out.size and index.size:
            rows = backend.plain(values).reshape(-1, width)
            backend.add_rows(out.reshape(-1, width), index, rows)
    return out
