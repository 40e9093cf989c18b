"""Dropout in NumPy."""

import numpy as np

from gpuops._arrays import Array
from gpuops._backend import BFLOAT16, Mask
from gpuops._numpy.philox import words

_CHUNK = 2**16  # elements widened at a time


def apply_mask(x: Array, y: Array, mask: Mask) -> None:
    if y.dtype == BFLOAT16:
        _scale_bfloat16(x, y, mask.scale)
    else:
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


def _scale_bfloat16(x: Array, y: Array, scale: float) -> None:
    """Multiply in float32, and round to its upper 16 bits, with ties to even."""
    y[...] = x
    flat = y.reshape(-1).view(np.uint16)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        product = (part.astype(np.uint32) << 16).view(np.float32) * np.float32(scale)
        bits = product.view(np.uint32)
        part[...] = np.where(np.isnan(product), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
