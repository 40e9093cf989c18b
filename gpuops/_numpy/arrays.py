"""Making and moving NumPy arrays."""

from contextlib import AbstractContextManager

import numpy as np

from gpuops._arrays import Array


def using(device: str) -> AbstractContextManager[object]:
    # A GPU overflows in silence, so the CPU does too.
    return np.errstate(all="ignore")


def empty(shape: tuple[int, ...], dtype: str) -> Array:
    return np.empty(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: str) -> Array:
    return np.zeros(shape, dtype)


def assign(target: Array, source: Array) -> None:
    target[...] = source


def from_host(array: Array) -> Array:
    return np.array(array, array.dtype.name, order="C")


def wait() -> None:
    """NumPy's work is done when its call returns."""
