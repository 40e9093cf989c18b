"""Making and moving CuPy arrays."""

from contextlib import AbstractContextManager, nullcontext

import cupy
import numpy as np

from gpuops._arrays import Array

_ALREADY_CURRENT = nullcontext()


def using(device: str) -> AbstractContextManager[object]:
    number = int(device.removeprefix("cuda:"))
    if number == cupy.cuda.runtime.getDevice():
        return _ALREADY_CURRENT
    if number >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise ValueError(f"device must be one of the {count} visible GPUs, got {device}")
    context: AbstractContextManager[object] = cupy.cuda.Device(number)
    return context


def is_capturing() -> bool:
    return bool(cupy.cuda.get_current_stream().is_capturing())


def empty(shape: tuple[int, ...], dtype: str) -> Array:
    return cupy.empty(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: str) -> Array:
    return cupy.zeros(shape, dtype)


def copy(x: Array) -> Array:
    y = cupy.empty(x.shape, x.dtype)
    assign(y, x)
    return y


def plain(x: Array) -> Array:
    return x if x.flags.c_contiguous else copy(x)


def assign(target: Array, source: Array) -> None:
    if target.flags.c_contiguous and source.flags.c_contiguous:
        target.data.copy_from_device_async(source.data, source.nbytes)
    else:
        # As integers, so that no float instruction gets the chance to flush a subnormal.
        bits = f"u{source.itemsize}"
        cupy.copyto(target.view(bits), source.view(bits))


def from_host(array: Array) -> Array:
    return cupy.asarray(np.ascontiguousarray(array, array.dtype.name))


def wait() -> None:
    cupy.cuda.get_current_stream().synchronize()
