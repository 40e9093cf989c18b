"""The few calls into the NVIDIA driver that no library offers."""

import ctypes
import functools
import sys
from contextlib import suppress

NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CLOCK_RATE = 13  # CU_DEVICE_ATTRIBUTE_CLOCK_RATE
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


@functools.cache
def load() -> ctypes.CDLL:
    """Raises OSError if there is none. Loading it does not start CUDA."""
    return ctypes.CDLL(NAME)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(load(), function)(*arguments):
        raise OSError(f"{function} gave status {status}")


def spare_captures() -> None:
    """Keep this thread's synchronizations from breaking a graph capture on another thread."""
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))


def is_initialized() -> bool:
    """Return True if `cuInit` has been called, after which a forked child cannot use CUDA."""
    with suppress(OSError):
        _call("cuDeviceGetCount", ctypes.byref(ctypes.c_int()))
        return True
    return False


def has_started() -> bool:
    """Whether this process has a context on a GPU. Asking does not start CUDA."""
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    with suppress(OSError):
        _call("cuDeviceGetCount", ctypes.byref(count))
        for gpu in range(count.value):
            _call("cuDevicePrimaryCtxGetState", gpu, ctypes.byref(flags), ctypes.byref(active))
            if active.value:
                return True
    return False


def clock_khz(gpu: int) -> int:
    _call("cuDeviceGetAttribute", ctypes.byref(rate := ctypes.c_int()), _CLOCK_RATE, gpu)
    return rate.value


def create_stream(gpu: int) -> int:
    """Return the handle of a new non-blocking stream, which is never destroyed."""
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    return stream.value or 0


def fill(address: int, byte: int, size: int) -> None:
    """Fill memory on the current context's device."""
    _call("cuMemsetD8_v2", ctypes.c_uint64(address), ctypes.c_ubyte(byte), ctypes.c_size_t(size))


def read(target: ctypes.Array[ctypes.c_char], address: int) -> None:
    """Copy from the current context's device, once that has finished its work."""
    _call("cuCtxSynchronize")
    _call("cuMemcpyDtoH_v2", target, ctypes.c_uint64(address), ctypes.c_size_t(len(target)))
