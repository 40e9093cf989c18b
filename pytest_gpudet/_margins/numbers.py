"""Read a check's operand as numbers on the host, without running any of the user's code."""

import sys
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Raw

_DOUBLE, _BFLOAT = 2.0**-52, 2.0**-7
_EPSILONS = {"e": 2.0**-10, "f": 2.0**-23, "F": 2.0**-23}  # by NumPy's letter for a dtype


class Numbers(NamedTuple):
    data: Any  # a float, or a NumPy array of floating-point or complex numbers
    epsilon: float  # of the type that they had; 0 for integers
    dtype: Any = None  # that type, if `data` has been widened from it


def read(value: Any) -> Numbers:
    """Return a value's numbers. Raises `TypeError` if it is no number, array or list of those."""
    kind = type(value)
    if kind is float:
        return Numbers(value, _DOUBLE)
    if kind is int:
        return Numbers(float(value), 0.0)
    if kind is np.ndarray or issubclass(kind, np.generic):
        return _of_array(value)
    if kind is complex or kind in (list, tuple, range):
        return _of_array(np.array(value)) if _is_flat(value) else _stacked(value)
    if issubclass(kind, np.ndarray):
        numbers = _of_array(np.asarray(value))
        if hasattr(kind, "mask"):
            return numbers._replace(data=np.where(np.ma.getmaskarray(value), np.nan, numbers.data))
        return numbers
    pandas = sys.modules.get("pandas")
    if pandas and issubclass(kind, pandas.Series | pandas.DataFrame | pandas.Index):
        return _of_array(value.to_numpy())
    if (torch := sys.modules.get("torch")) and torch.jit.is_tracing():  # it would warn of us
        raise TypeError(kind)
    with registry.unobserved():
        for library in registry.loaded():
            if isinstance(raw := library.unpack(value), Raw):
                return _of_bytes(raw.dense())
    raise TypeError(kind)


def _is_flat(value: Any) -> bool:
    return type(value) is complex or set(map(type, value)) <= {float, int, complex}


def _stacked(values: Any) -> Numbers:
    parts = [read(each) for each in values]
    epsilon = max(each.epsilon for each in parts)
    dtype = np.result_type(*{each.dtype or np.asarray(each.data).dtype for each in parts})
    return Numbers(np.array([each.data for each in parts]), epsilon, dtype)


def _of_bytes(raw: Raw) -> Numbers:
    if raw.dtype == "bfloat16":
        widened = np.frombuffer(raw.data, "<u2").astype("<u4") << 16
        return _of_array(widened.view("<f4").reshape(raw.shape))._replace(epsilon=_BFLOAT)
    return _of_array(np.frombuffer(raw.data, raw.dtype).reshape(raw.shape))


def _of_array(array: Any) -> Numbers:
    dtype = array.dtype
    if dtype.kind not in "fciub":
        raise TypeError(dtype)
    epsilon = _EPSILONS.get(dtype.char, _DOUBLE) if dtype.kind in "fc" else 0.0
    if not array.ndim and dtype.kind != "c" and dtype.itemsize <= 8:
        return Numbers(float(array), epsilon, dtype)
    if not epsilon or dtype.char == "e":
        array = array.astype(np.float32 if epsilon else np.float64)
    return Numbers(array, epsilon, dtype)
