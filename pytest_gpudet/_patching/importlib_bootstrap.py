"""Run code around each import.

A finder on `sys.meta_path` learns when an import starts but not when it ends, so this wraps the
function that every first import goes through. The file's name matters: `warnings` skips the frames
of files with both words in their name, so a module's `stacklevel=2` still finds its importer.
"""

import importlib._bootstrap
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from pytest_gpudet._patching.attributes import Undo, lock, replace

_bootstrap: Any = importlib._bootstrap
_OUR_FRAMES = 2  # what the wrapper adds to the depth of recursion, for each import in a chain
_BENEATH = "gpudet_beneath"  # the attribute of a wrapper that has ended, with what it wrapped


def hook_imports(context: Callable[[str], AbstractContextManager[object]]) -> Undo:
    """Until undone, each module that is not yet loaded is imported within `context(name)`."""
    original, active = _bootstrap._find_and_load, True

    def find_and_load(name: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not active or name in sys.modules:
            return original(name, *args, **kwargs)
        _headroom.add()
        try:
            with context(name):
                return original(name, *args, **kwargs)
        finally:
            _headroom.take_back()

    put_back = replace(_bootstrap, "_find_and_load", find_and_load)

    def undo() -> None:
        nonlocal active
        with lock:
            active, vars(find_and_load)[_BENEATH] = False, original
            put_back()
            # Hooks may end in any order. Those that were left in place would pile up.
            while beneath := getattr(_bootstrap._find_and_load, "__dict__", {}).get(_BENEATH):
                _bootstrap._find_and_load = beneath

    return undo


class _Headroom:
    """Raises the recursion limit by our frames, so that a long chain of imports still fits."""

    def __init__(self) -> None:
        self._added = 0
        self._limit = 0  # as we left it

    def add(self) -> None:
        self._move(_OUR_FRAMES)

    def take_back(self) -> None:
        self._move(-_OUR_FRAMES)

    def _move(self, frames: int) -> None:
        with lock, suppress(RecursionError, OverflowError):
            if sys.getrecursionlimit() != self._limit:  # a module has set its own, which stands
                self._added = 0
            frames = max(frames, -self._added)
            sys.setrecursionlimit(sys.getrecursionlimit() + frames)
            self._added, self._limit = self._added + frames, sys.getrecursionlimit()


_headroom = _Headroom()
