"""Sequences of different lengths on a GPU."""

import functools

import cupy
import numpy as np

from gpuops._arrays import Array, name_of
from gpuops._cuda.launch import THREADS, Kernel, Pointer, blocks_for

_AT_ONCE = 480
_LENGTHS = np.dtype([("item", "i8", _AT_ONCE)])
_STRIDED = np.dtype([("first", "u8"), ("strides", "i8", 3)])
_PUT = Kernel("lengths.cu", "put_lengths", [Pointer("i8"), _LENGTHS, "u8"])


def put_lengths(lengths: Array) -> Array:
    # As kernel arguments: a graph would replay a copy from host memory that has since been reused.
    target = cupy.empty(lengths.shape, "i8")
    for first in range(0, len(lengths), _AT_ONCE):
        part, struct = lengths[first : first + _AT_ONCE], np.zeros((), _LENGTHS)
        struct["item"][: len(part)] = part
        _PUT(blocks_for(len(part), THREADS), THREADS, target[first:], struct, len(part))
    return target


def copy_sequences(target: Array, source: Array, lengths: Array, reverse: bool) -> None:
    arrays = [(array.data.ptr, array.strides) for array in (target, source)]
    kernel = _copy_kernel(name_of(source.dtype))
    kernel(blocks_for(source.size, THREADS), THREADS, *arrays, lengths, reverse, *source.shape)


@functools.cache
def _copy_kernel(dtype: str) -> Kernel:
    parameters = [_STRIDED, _STRIDED, Pointer("i8"), "i4", "u8", "u8", "u8"]
    return Kernel("lengths.cu", f"copy_sequences_{dtype}", parameters)
