"""Observe the checks that have no Python function to patch: comparisons, `approx`, `isclose`.

Instrumented modules import this one, so it stays light. Outside a measured run it does nothing.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinMethodType
from typing import Any

from pytest_gpudet._patching.attributes import Undo, replace, together
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._values.checks import announce, is_being_compiled

_MATH = {"a": None, "b": None, "rel_tol": 1e-9, "abs_tol": 0.0}
_ARRAYS = {"rtol": 1e-5, "atol": 1e-8, "equal_nan": False}
_FUNCTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("math", "isclose"): _MATH,
    ("cmath", "isclose"): _MATH,
    ("torch", "isclose"): {"input": None, "other": None, **_ARRAYS},
    ("jax.numpy", "isclose"): {"a": None, "b": None, **_ARRAYS},
    ("jax.numpy", "allclose"): {"a": None, "b": None, **_ARRAYS},
}
_thread: int | None = None  # that of the measured run
_earlier: dict[int, object] = {}  # by the id of a frame, the left side of its comparison
_in_approx = False


@contextmanager
def enabled() -> Iterator[None]:
    """Announce the checks that this thread makes within the block."""
    global _thread
    previous, _thread = _thread, threading.get_ident()
    try:
        yield
    finally:
        _thread = previous
        _earlier.clear()


def is_enabled() -> bool:
    return _thread is not None


def see(value: Any, role: str) -> Any:
    """Return `value`, which instrumented code is about to compare or to call.

    `role` is "call", or for an operand its relation to the one before, "<" or ">", if it has
    one, and then "," if another follows.
    """
    if is_being_compiled() or _thread != threading.get_ident():
        return value
    if role == "call":
        return _announcing(value)
    frame = sys._getframe(1)
    left = _earlier.pop(id(frame), None)
    if role[0] != ",":
        small, large = (left, value) if role[0] == "<" else (value, left)
        announce("comparison", "assert", {"small": small, "large": large}, frame)
    if role[-1] == ",":
        _earlier[id(frame)] = value
    return value


def _announcing(function: Any) -> Any:
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    is_method = type(function) is BuiltinMethodType and isinstance(function.__self__, tensor)
    if is_method and function.__name__ == "isclose":
        return functools.partial(_announcing(sys.modules["torch"].isclose), function.__self__)
    for (module, name), defaults in _FUNCTIONS.items():
        if function is getattr(sys.modules.get(module), name, _FUNCTIONS):
            return functools.partial(_call, function, f"{module}.{name}", defaults)
    return function


def _call(function: Any, name: str, defaults: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    announce("comparison", name, arguments, sys._getframe(1))
    return function(*args, **kwargs)


def watch_approx(classes: list[type]) -> Undo:
    """Until undone, announce each comparison for equality with one of `pytest.approx`'s objects."""
    return together(*(replace(each, "__eq__", _announcing_eq(each.__eq__)) for each in classes))


def _announcing_eq(equals: Callable[..., Any]) -> Callable[..., Any]:
    def __eq__(self: Any, actual: object) -> Any:
        __tracebackhide__ = True
        global _in_approx
        if _in_approx or _thread != threading.get_ident():
            return equals(self, actual)
        # pytest itself compares for `!=`, and to explain a failure.
        if frame_owner(caller := sys._getframe(1)) is not Owner.RUNNER:
            given = {"actual": actual, "expected": self.expected, "rel": self.rel, "abs": self.abs}
            announce("comparison", "pytest.approx", given, caller)
        _in_approx = True
        try:
            return equals(self, actual)
        finally:
            _in_approx = False

    return __eq__
