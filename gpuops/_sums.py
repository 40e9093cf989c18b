"""Sums whose bits do not depend on the device or on timing."""

import math

from gpuops import _checks
from gpuops._arrays import Array, device_of, float_dtype, require
from gpuops._dispatch import backend_for

_DTYPES = ("float32", "float64")


def index_add(x: Array, index: Array, values: Array) -> Array:
    """Return a copy of `x` with `values[i]` added to row `index[i]`.

    Each element is its exact sum, rounded once, so the order of the pairs does not matter. A
    negative index counts from the end. An index that is out of range raises `IndexError` on the
    CPU. On a GPU, where raising would mean waiting for the device, the whole result is NaN.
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
    if index.size and not len(x):  # no element could show a NaN, and no wait is needed to tell
        raise IndexError("every index is out of range, since x has no rows")
    if index.size and device == "cpu":
        for extreme in int(index.min()), int(index.max()):
            if not -len(x) <= extreme < len(x):
                raise IndexError(f"index {extreme} is out of range, since x has {len(x)} rows")

    backend, width = backend_for(device), math.prod(x.shape[1:])
    with backend.using(device):
        out = backend.copy(x)
        if out.size and index.size:
            rows = backend.plain(values).reshape(-1, width)
            backend.add_rows(out.reshape(-1, width), index, rows)
    return out


def cumsum(x: Array, axis: int | None = None) -> Array:
    """Return the running sums along `axis`, or those of the flattened array, as `numpy.cumsum`.

    The order of the additions is fixed, and a prefix of `x` gives a prefix of the result.
    """
    device = device_of("x", x)
    dtype = float_dtype("x", x, _DTYPES)
    shape = x.shape if axis is not None and x.ndim else (x.size,)
    axis = 0 if axis is None else _checks.integer("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {_checks.shown(axis)}, but x has {x.ndim} dimensions")
    axis %= len(shape)
    around_axis = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    backend = backend_for(device)
    with backend.using(device):
        out = backend.empty(shape, dtype)
        if out.size:
            backend.prefix_sums(backend.plain(x).reshape(around_axis), out.reshape(around_axis))
    return out
