"""Dropout's primitives in NumPy."""

import numpy as np

from gpuops._arrays import Array
from gpuops._backend import Mask
from gpuops._numpy.philox import words


def copy(x: Array) -> Array:
    return np.array(x, x.dtype.name, order="C")


def zeros_like(x: Array) -> Array:
    return np.zeros(x.shape, x.dtype.name)


def apply_mask(x: Array, mask: Mask) -> Array:
    y = np.empty(x.shape, x.dtype.name)
    wide = np.float64 if y.itemsize == 8 else np.float32
    with np.errstate(all="ignore"):
        np.multiply(np.asarray(x), wide(mask.scale), out=y, dtype=wide)
    # Dropping by an integer product gives +0, where a float product would keep signs and NaNs.
    bits = y.view(f"u{y.itemsize}")
    threshold = np.uint32(mask.threshold)
    if mask.shape == y.shape:
        flat = bits.reshape(-1)
        for where, chunk in words(mask.draw, y.size):
            flat[where] *= chunk >= threshold
    else:
        keep = np.empty(mask.shape, bool)
        for where, chunk in words(mask.draw, keep.size):
            keep.reshape(-1)[where] = chunk >= threshold
        bits *= keep
    return y
