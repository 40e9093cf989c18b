"""Set an attribute temporarily. Every patch goes through here, and follows one rule.

A name is restored only if it still holds our replacement. Otherwise someone has replaced it since,
perhaps a shared fixture with a mock, and theirs stays. They may restore ours later, so a
replacement must pass calls through once its patch has ended.
"""

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

Undo: TypeAlias = Callable[[], Any]

lock = threading.RLock()
"""Held while state that all threads share is patched, seeded or restored."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

_ABSENT = object()


def replace(holder: object, name: str, value: object) -> Undo:
    """Set `holder.name` until the result is called."""
    with lock:
        previous = _own(holder, name)
        setattr(holder, name, value)

    def undo() -> None:
        with lock:
            if _own(holder, name) is not value:
                return
            if previous is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, previous)

    return undo


def _own(holder: object, name: str) -> object:
    """Read an attribute without inheritance or binding, so that a class gets back what it had."""
    if isinstance(holder, type | ModuleType):
        return vars(holder).get(name, _ABSENT)
    return getattr(holder, name, _ABSENT)


def replace_variable(name: str, value: str) -> Undo:
    """Set an environment variable until the result is called."""
    with lock:
        previous, os.environ[name] = os.environ.get(name), value

    def undo() -> None:
        with lock:
            if os.environ.get(name) != value:
                return
            if previous is None:
                del os.environ[name]
            else:
                os.environ[name] = previous

    return undo


def together(*undos: Undo | None) -> Undo:
    """Join several undos into one, which calls them last to first."""
    return lambda: [undo() for undo in reversed(undos) if undo]
