"""See the calls of a Python function, under whatever names it has been imported."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pytest_gpudet._libraries.adapter import Undo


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
    code, keywords = target.__code__, target.__kwdefaults__
    real = FunctionType(code, target.__globals__, target.__name__, target.__defaults__)
    real.__kwdefaults__ = keywords

    def take_detour(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        return detour(real, args, kwargs)

    def undo() -> None:
        target.__code__, target.__kwdefaults__ = code, keywords
        del vars(target)["__signature__"]

    if "__signature__" in vars(target):  # intercepted already, by a pytest that started this one
        return None
    vars(target)["__signature__"] = _signature(code, real)
    target.__code__, target.__kwdefaults__ = _trampoline.__code__, {"_gpudet_detour": take_detour}
    return undo


_signatures: dict[object, inspect.Signature] = {}


def _signature(code: object, function: Callable[..., Any]) -> inspect.Signature:
    if code not in _signatures:
        _signatures[code] = inspect.signature(function)
    return _signatures[code]
