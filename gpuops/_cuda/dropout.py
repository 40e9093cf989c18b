"""Dropout on a GPU."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from gpuops._arrays import Array, name_of
from gpuops._backend import BFLOAT16, Mask
from gpuops._cuda.arrays import assign
from gpuops._cuda.launch import THREADS, Kernel, Pointer, blocks_for

_PACKS = 8  # that a thread takes when the mask is shared
_AXES = np.dtype([("count", "u8"), ("axis", "u8", (48, 4))])  # as in shared_mask.cuh


def apply_mask(x: Array, y: Array, mask: Mask) -> None:
    if not x.flags.c_contiguous:
        assign(y, x)
        x = y
    arguments = [x, y, x.size, *mask.draw, mask.threshold, mask.scale]
    per_block = THREADS * max(4, 16 // x.itemsize)
    if shared := mask.shape != x.shape:
        arguments.append(_merged_axes(x.shape, mask.shape))
        per_block *= _PACKS
    _kernel(name_of(x.dtype), shared)(blocks_for(x.size, per_block), THREADS, *arguments)


@functools.cache
def _kernel(dtype: str, shared: bool) -> Kernel:
    scale = "f8" if dtype == "float64" else "f4"
    parameters = (Pointer(dtype), Pointer(dtype), "u8", "u8", "u8", "u4", scale)
    name = "bfloat16" if dtype == BFLOAT16 else dtype
    if shared:
        return Kernel("dropout.cu", f"dropout_shared_{name}", (*parameters, _AXES))
    return Kernel("dropout.cu", f"dropout_{name}", parameters)


@functools.lru_cache
def _merged_axes(shape: tuple[int, ...], mask_shape: tuple[int, ...]) -> Any:
    """Return the kernel's `Axes`."""
    merged, stride = [], 1
    innermost_first = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    for shared, axes in itertools.groupby(innermost_first, lambda axis: mask_shape[axis] == 1):
        size = math.prod(shape[axis] for axis in axes)
        merged.append((size, 0 if shared else stride, *_reciprocal(size)))
        stride *= 1 if shared else size
    struct = np.zeros((), _AXES)
    struct["count"] = len(merged)
    struct["axis"][: len(merged)] = np.array(merged, "u8")
    return struct


def _reciprocal(divisor: int) -> tuple[int, int]:
    """Return `(m, s)` with `i * m >> 64 >> s == i // divisor` for all i < 2**63, if divisor > 1.

    A GPU has no instruction for integer division. m is 2**(64 + s) / divisor rounded up, which
    adds less than 1 / divisor to the quotient.
    """
    shift = (divisor - 1).bit_length() - 1
    return -(-(1 << 64 + shift) // divisor), shift
