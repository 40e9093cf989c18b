"""Stand in for a function, also where it was imported by name."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import BuiltinFunctionType, FrameType
from typing import Any, TypeAlias

from pytest_gpudet._patching.callers import Owner, owner

Handler: TypeAlias = Callable[..., Any]
"""Called with the caller's frame, the real function, and the arguments."""


class _StandIn:
    """One for each function, for good: code may keep it long after its patch has ended.

    An object and not a function, so that as a class attribute it does not become a method.
    """

    def __init__(self, real: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, real)
        self.real = real
        self._name = name
        self.handlers: list[Handler] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handlers := self.handlers[-1:]:
            frame: FrameType = sys._getframe(1)
            return handlers[0](frame, self.real, *args, **kwargs)
        return self.real(*args, **kwargs)

    def __eq__(self, other: object) -> bool:  # for `os.stat in os.supports_fd`
        return other is self or other == self.real

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> Any:
        # By name: the real function would be refused, since its name now leads to us.
        return pkgutil.resolve_name, (self._name,)


_stand_ins: dict[Callable[..., Any], _StandIn] = {}


def patch(stack: ExitStack, module: Any, name: str, handler: Handler) -> None:
    """Until `stack` closes. Nothing happens if this platform has no such function."""
    if (current := getattr(module, name, None)) is None:
        return
    stand_in = current if isinstance(current, _StandIn) else _stand_ins.get(current)
    if stand_in is None:
        stand_in = _stand_ins[current] = _StandIn(current, f"{module.__name__}:{name}")
    stand_in.handlers.append(handler)
    stack.callback(stand_in.handlers.remove, handler)
    copies = _imported_builtins(len(sys.modules)).get(id(stand_in.real), ())
    for namespace, alias in [(vars(module), name), *copies]:
        if namespace.get(alias) is stand_in.real:
            namespace[alias] = stand_in
            stack.callback(_restore, namespace, alias, stand_in)


def swap(stack: ExitStack, holder: object, name: str, value: object) -> None:
    """Set a class's own attribute until `stack` closes."""
    stack.callback(setattr, holder, name, vars(holder)[name])
    setattr(holder, name, value)


def _restore(namespace: dict[str, Any], alias: str, stand_in: _StandIn) -> None:
    if namespace.get(alias) is stand_in:  # else a wide fixture has mocked it since
        namespace[alias] = stand_in.real


@functools.lru_cache(maxsize=1)
def _imported_builtins(module_count: int) -> dict[int, list[tuple[dict[str, Any], str]]]:
    """Where `from time import time` and the like left copies. Stale once a module is imported."""
    found: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for module in list(sys.modules.values()):
        if type(module) is type(sys) and owner(vars(module)) in (Owner.USER, Owner.LIBRARY):
            for alias, value in list(vars(module).items()):
                real = value.real if type(value) is _StandIn else value
                if type(real) is BuiltinFunctionType:
                    found.setdefault(id(real), []).append((vars(module), alias))
    return found
