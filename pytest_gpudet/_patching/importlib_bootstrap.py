"""Run code around each import.

A finder on `sys.meta_path` learns when an import starts but not when it ends, so this wraps the
function that every first import goes through. The file's name matters: `warnings` skips the frames
of files with both words in their name, so a module's `stacklevel=2` still finds its importer.
"""

import importlib._bootstrap
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_bootstrap: Any = importlib._bootstrap


class ImportHook:
    """While installed, each module that is not yet loaded is imported within `context(name)`."""

    def __init__(self, context: Callable[[str], AbstractContextManager[object]]) -> None:
        self._context = context
        self._original = _bootstrap._find_and_load

    def install(self) -> None:
        self._original, _bootstrap._find_and_load = _bootstrap._find_and_load, self

    def remove(self) -> None:
        _bootstrap._find_and_load = self._original

    def __call__(self, name: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if name in sys.modules:
            return self._original(name, *args, **kwargs)
        with self._context(name):
            return self._original(name, *args, **kwargs)
