"""Making and moving NumPy arrays."""

from contextlib import AbstractContextManager

import numpy as np

from gpuops._arrays import Array


def using(device: str) -> AbstractContextManager[object]:
    # A GPU gives no floating-point warnings, so neither does this backend.
    return np.errstate(all="ignore")


def is_capturing() -> bool:
    return False


def empty(shape: tuple[int, ...], dtype: str) -> Array:
    return np.empty(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: str) -> Array:
    return np.zeros(shape, dtype)


def copy(x: Array) -> Array:
    return np.array(x, x.dtype.name, order="C")


def plain(x: Array) -> Array:
    return np.asarray(x, x.dtype.name, order="C")


def assign(target: Array, source: Array) -> None:
    target[...] = source


from_host = copy


def wait() -> None:
    """Do nothing: NumPy has finished its work when a call returns."""
