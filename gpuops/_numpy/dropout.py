"""Dropout in NumPy."""

import numpy as np

from gpuops._arrays import Array
from gpuops._backend import Mask
from gpuops._numpy.philox import words


def apply_mask(x: Array, y: Array, mask: Mask) -> None:
    wide = np.float64 if y.itemsize == 8 else np.float32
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
