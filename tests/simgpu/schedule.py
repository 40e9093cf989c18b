"""The order of things that CUDA leaves unordered."""

import ctypes
import os

ORDERS = ("forward", "reverse", "shuffle")  # as in launch.h

_libc = ctypes.CDLL(None)


def order() -> str:
    """Read at each use, so that a test can change it."""
    return os.environ["SIMGPU_ORDER"]


def blocking() -> bool:
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def entropy() -> int:
    """Straight from the kernel: the plugin seeds Python's generators, and can pin `os.urandom`."""
    word = ctypes.c_uint64()
    _libc.getentropy(ctypes.byref(word), ctypes.c_size_t(ctypes.sizeof(word)))
    return word.value


def choose(count: int) -> int:
    """Which of `count` things comes next."""
    return {"forward": 0, "reverse": count - 1, "shuffle": entropy() % count}[order()]
