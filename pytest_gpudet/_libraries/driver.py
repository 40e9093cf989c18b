"""The few calls into the NVIDIA driver that no library offers."""

import ctypes
import functools
import sys

NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def load() -> ctypes.CDLL:
    """Raises OSError if there is none. Loading it does not start CUDA."""
    return ctypes.CDLL(NAME)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(load(), function)(*arguments):
        raise OSError(f"{function} gave status {status}")


def spare_captures() -> None:
    """From now on, this thread's waits do not break a graph capture on another thread."""
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))


def read(target: ctypes.Array[ctypes.c_char], address: int) -> None:
    """Copy from the current context's device, once that has finished its work."""
    _call("cuCtxSynchronize")
    _call("cuMemcpyDtoH_v2", target, ctypes.c_uint64(address), ctypes.c_size_t(len(target)))
