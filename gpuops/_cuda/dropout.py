"""Dropout on a GPU."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from gpuops._arrays import Array, name_of
from gpuops._backend import Mask
from gpuops._cuda.arrays import assign
from gpuops._cuda.launch import THREADS, Kernel, Pointer, blocks_for

_MAX_RUNS = 32  # NumPy allows 64 axes, and every other one can start a run
_SHARED_AXES = np.dtype([("count", "u8"), ("outer", "u8", _MAX_RUNS), ("inner", "u8", _MAX_RUNS)])


def apply_mask(x: Array, y: Array, mask: Mask) -> None:
    if not x.flags.c_contiguous:
        assign(y, x)
        x = y
    arguments = [x, y, x.size, *mask.draw, mask.threshold, mask.scale]
    if shared := mask.shape != x.shape:
        arguments.append(_shared_axes(x.shape, mask.shape))
    per_thread = 1 if shared else max(4, 16 // x.itemsize)
    _kernel(name_of(x.dtype), shared)(blocks_for(x.size, per_thread * THREADS), THREADS, *arguments)


@functools.cache
def _kernel(dtype: str, shared: bool) -> Kernel:
    scale = "f8" if dtype == "float64" else "f4"
    parameters = (Pointer(dtype), Pointer(dtype), "u8", "u8", "u8", "u4", scale)
    if shared:
        return Kernel("dropout.cu", f"dropout_shared_{dtype}", (*parameters, _SHARED_AXES))
    return Kernel("dropout.cu", f"dropout_{dtype}", parameters)


def _shared_axes(shape: tuple[int, ...], mask_shape: tuple[int, ...]) -> Any:
    """The kernel's `SharedAxes`."""
    axes = np.zeros((), _SHARED_AXES)
    for shared, run in itertools.groupby(range(len(shape)), lambda axis: mask_shape[axis] == 1):
        if shared:
            members = list(run)
            axes["outer"][axes["count"]] = math.prod(shape[members[0] :])
            axes["inner"][axes["count"]] = math.prod(shape[members[-1] + 1 :])
            axes["count"] += 1
    return axes
