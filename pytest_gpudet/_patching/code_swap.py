"""See the calls of a Python function, under whatever names it has been imported."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pytest_gpudet._patching.attributes import Undo, lock, replace, together


def _trampoline(*args: Any, _gpudet_detour: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _gpudet_detour(args, kwargs)


def intercept(
    function: Callable[..., Any], detour: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
) -> Undo | None:
    """Until undone, a call goes to `detour(real, args, kwargs)`. It swaps the function's code."""
    target = inspect.unwrap(function)
    if not isinstance(target, FunctionType) or target.__closure__:
        return None
    with lock:
        if target.__code__ is _trampoline.__code__:  # by a pytest that started this one
            return None
        real = FunctionType(
            target.__code__, target.__globals__, target.__name__, target.__defaults__
        )
        real.__kwdefaults__ = target.__kwdefaults__
        keywords = {
            **(real.__kwdefaults__ or {}),
            "_gpudet_detour": functools.partial(detour, real),
        }
        return together(
            replace(target, "__signature__", _signature(target)),
            replace(target, "__kwdefaults__", keywords),
            replace(target, "__code__", _trampoline.__code__),
        )


_signature = functools.cache(inspect.signature)
