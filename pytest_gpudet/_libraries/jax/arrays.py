"""Read JAX's arrays on the host, and keep facts about them for as long as they live."""

import functools
import weakref
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from pytest_gpudet._libraries import sketches
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.numpy import unpack_array

_Fact = TypeVar("_Fact")


class ById(Generic[_Fact]):
    """A weak mapping for arrays, which cannot be hashed."""

    def __init__(self) -> None:
        self._facts: dict[int, tuple[weakref.ref[Any], _Fact]] = {}

    def get(self, array: Any) -> _Fact | None:
        found = self._facts.get(id(array))
        return found and found[1]

    def set(self, array: Any, fact: _Fact) -> None:
        key, facts = id(array), self._facts
        facts[key] = weakref.ref(array, lambda _: facts.pop(key, None)), fact


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


@functools.cache
def is_float(dtype: Any) -> bool:
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, np.inexact))


def holds_floats(value: Any) -> bool:
    return is_float(getattr(value, "dtype", None))


@functools.cache
def widened(dtype: Any) -> Any:
    if not is_float(dtype):
        return dtype
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)


def on_host(value: Any) -> Any:
    """Return a NumPy array, or None for what has no elements, such as a token or a reference."""
    if is_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    elif not (
        is_array(value) or isinstance(value, np.ndarray | np.generic | int | float | complex)
    ):
        return None
    array = np.asarray(value, getattr(value, "dtype", None))
    return None if array.dtype == jax.dtypes.float0 else array


def flat(array: Any) -> Any:
    """Return the elements in the form that a sketch takes: a complex one is two numbers."""
    array = np.ascontiguousarray(array, widened(array.dtype)).reshape(-1)
    return array.view(np.float64) if array.dtype.kind == "c" else array


def summary_of(real: Any, exact: Any, *, is_wide: bool) -> sketches.Summary | None:
    if (array := on_host(real)) is None:
        return None
    raw = unpack_array(array, borrowed=True)
    elements = None if exact is None else flat(exact).astype(np.float64, copy=False)
    return sketches.summarize(raw, elements, is_wide=is_wide) if isinstance(raw, Raw) else None
