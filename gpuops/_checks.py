"""Checks of the scalar arguments that the ops share."""

import contextlib
import numbers
import operator
import re
import reprlib
from typing import Any

import numpy as np


def shown(value: object) -> str:
    """Return a short `repr` for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a number too long to print"


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):  # int is quicker
        raise TypeError(f"{name} must be an integer, got {shown(value)}")
    return operator.index(value)


def positive(name: str, value: object) -> int:
    number = integer(name, value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {shown(number)}")
    return number


def uint64(name: str, value: object) -> int:
    number = integer(name, value)
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} must be from 0 to 2**64 - 1, got {shown(number)}")
    return number


def probability(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):  # float is quicker
        raise TypeError(f"{name} must be a number from 0 to 1, got {shown(value)}")
    number: Any = value
    if not 0 <= number <= 1:  # before float(), which overflows on a huge integer or fraction
        raise ValueError(f"{name} must be from 0 to 1, got {shown(value)}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {shown(value)}")
    return bool(value)


def pair(name: str, value: object, parts: str) -> list[Any]:
    kind = type(value).__name__
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a pair {parts}, got {kind}")
    if len(value) != 2:
        raise TypeError(f"{name} must be a pair {parts}, got a {kind} of {len(value)}")
    return list(value)


def dtype_name(dtype: Any, allowed: tuple[str, ...]) -> str:
    with contextlib.suppress(TypeError, ValueError):
        if dtype is not None and (name := str(np.dtype(dtype).name)) in allowed:
            return name
    raise ValueError(f"dtype must be {' or '.join(allowed)}, got {dtype!r}")


def device_name(device: object) -> str:
    """Return "cpu" or "cuda:N". Anything that prints as a device will do, and CPUs are all one."""
    text = str(device)
    if re.fullmatch(r"cpu(:[0-9]+)?", text):
        return "cpu"
    if match := re.fullmatch(r"cuda:([0-9]+)|<CUDA Device ([0-9]+)>", text):
        return f"cuda:{int(match[1] or match[2])}"
    raise ValueError(f'device must be "cpu" or "cuda:N", got {device!r}')
