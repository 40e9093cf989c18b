"""Checks of array arguments: their type, device, dtype and shape."""

import functools
import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. CuPy ships no types."""


def device_of(name: str, array: object) -> str:
    """Return "cpu" or "cuda:N", without importing CuPy."""
    if isinstance(array, np.ndarray) and not hasattr(array, "mask"):
        return "cpu"
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return f"cuda:{array.data.device_id}"
    raise TypeError(f"{name} must be a NumPy or CuPy array, got {type(array).__name__}")


@functools.lru_cache
def name_of(dtype: Any) -> str:
    """Return `dtype.name`, which NumPy takes microseconds to work out at each use."""
    return str(dtype.name)


def float_dtype(name: str, array: Array, allowed: tuple[str, ...]) -> str:
    """Return the name of the array's dtype, which must be one of `allowed`."""
    if (dtype := name_of(array.dtype)) not in allowed:
        choices = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise TypeError(f"{name} must have dtype {choices}, got {dtype}")
    return dtype


def require(name: str, array: Array, shape: tuple[int, ...], dtype: str, device: str) -> None:
    """Raise unless `array` has this shape, dtype and device."""
    if (found := device_of(name, array)) != device:
        raise ValueError(f"{name} must be on {device}, got an array on {found}")
    if name_of(array.dtype) != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {array.dtype.name}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
