"""Patch a method of a class that is written in C, and so rejects `setattr`.

A subclass under the same name would not work, since `type(x) is Class` would no longer hold.
"""

import ctypes
import functools
import gc
import sys
from typing import Any

from pytest_gpudet._patching.attributes import Undo, lock
from pytest_gpudet._patching.functions import Handler


def patch_method(kind: type, name: str, handler: Handler) -> Undo:
    """Until undone, Python's calls of the method go through `handler`."""
    [namespace] = gc.get_referents(vars(kind))  # the dictionary behind the read-only view
    real, has_ended = namespace[name], False

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if has_ended:
            return real(*args, **kwargs)
        return handler(sys._getframe(1), real, *args, **kwargs)

    def swap(old: object, new: object) -> None:
        with lock:
            if namespace[name] is old:
                namespace[name] = new
                _clear_caches(kind)

    def undo() -> None:
        nonlocal has_ended
        has_ended = True
        swap(method, real)

    swap(real, method)
    return undo


_clear_caches = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
