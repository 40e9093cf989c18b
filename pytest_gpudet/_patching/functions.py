"""Stand in for a function or method, also where it was imported by name."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from pytest_gpudet._patching.attributes import Undo, lock, replace, together
from pytest_gpudet._patching.ownership import Owner, owner

Handler: TypeAlias = Callable[..., Any]
"""Called with the caller's frame, the real function, and the arguments."""


class _StandIn:
    """There is one for each function, for good: code may keep it long after its patch has ended.

    It is an object, so that a built-in function kept as a class attribute does not become a method.
    """

    def __init__(self, real: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, real)
        self.real = real
        self._name = name
        self.handlers: tuple[Handler, ...] = ()
        self.uninstall: list[Undo] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call = self.real
        for handler in self.handlers:
            call = functools.partial(handler, sys._getframe(1), call)
        return call(*args, **kwargs)

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.real), "__get__")
        return (
            MethodType(self, instance) if binds and not isinstance(self.real, MethodType) else self
        )

    def __eq__(self, other: object) -> bool:  # for `os.stat in os.supports_fd`
        return other is self or other == self.real

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> Any:
        # By name: the real function would be refused, since its name now leads to us.
        return pkgutil.resolve_name, (self._name,)


_stand_ins: dict[Callable[..., Any], _StandIn] = {}
_scanned: "WeakKeyDictionary[ModuleType, tuple[int, list[tuple[str, object]]]]"
_scanned = WeakKeyDictionary()  # each module's number of names, and its built-in functions


def patch(holder: Any, name: str, handler: Handler) -> Undo:
    """Until undone, calls of a module's function or a class's method go through `handler`.

    Nothing happens if this platform or version has no such function.
    """
    with lock:
        if (current := getattr(holder, name, None)) is None:
            return together()
        stand_in = current if isinstance(current, _StandIn) else _stand_in(holder, name, current)
        stand_in.handlers += (handler,)
        copies = _copies(stand_in.real) if isinstance(holder, ModuleType) else []
        for place, alias in [(holder, name), *copies]:
            if getattr(place, alias, None) is current is not stand_in:
                stand_in.uninstall.append(replace(place, alias, stand_in))

    def undo() -> None:
        with lock:
            handlers = list(stand_in.handlers)
            handlers.remove(handler)
            stand_in.handlers = tuple(handlers)
            while stand_in.uninstall and not handlers:
                stand_in.uninstall.pop()()

    return undo


def unpatched(value: object) -> Any:
    """Return the function that a stand-in stands for, or else the value itself."""
    return value.real if type(value) is _StandIn else value


def _stand_in(holder: Any, name: str, real: Callable[..., Any]) -> _StandIn:
    if real not in _stand_ins:
        if isinstance(holder, ModuleType):
            path = f"{holder.__name__}:{name}"
        else:
            path = f"{holder.__module__}:{holder.__qualname__}.{name}"
        _stand_ins[real] = _StandIn(real, path)
    return _stand_ins[real]


def search_modules() -> None:
    """Find the modules' copies of built-in functions now, so that `patch` will be quick."""
    _imported_builtins(len(sys.modules))


def _copies(real: object) -> list[tuple[ModuleType, str]]:
    if type(real) is not BuiltinFunctionType:
        return []
    return _imported_builtins(len(sys.modules)).get(id(real), [])


@functools.lru_cache(maxsize=1)
def _imported_builtins(module_count: int) -> dict[int, list[tuple[ModuleType, str]]]:
    """Find the copies that `from os import urandom` and the like have left in modules."""
    found: dict[int, list[tuple[ModuleType, str]]] = {}
    for module in list(sys.modules.values()):
        for alias, real in _builtins_in(module) if type(module) is ModuleType else ():
            found.setdefault(id(real), []).append((module, alias))
    return found


def _builtins_in(module: ModuleType) -> list[tuple[str, object]]:
    """A library is searched again only if it has gained names, since PyTorch alone has 100,000."""
    names = vars(module)
    file = names.get("__file__")
    kind = owner(file) if isinstance(file, str) else None
    if kind not in (Owner.USER, Owner.LIBRARY):
        return []
    if kind is Owner.USER or _scanned.get(module, (None,))[0] != len(names):
        values = ((alias, unpatched(value)) for alias, value in list(names.items()))
        _scanned[module] = len(names), [x for x in values if type(x[1]) is BuiltinFunctionType]
    return _scanned[module][1]
