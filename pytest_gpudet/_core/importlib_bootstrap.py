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

from pytest_gpudet._core.library import Undo

_bootstrap: Any = importlib._bootstrap


def around_imports(context: Callable[[str], AbstractContextManager[object]]) -> Undo:
    """Until undone, each module that is not yet loaded is imported within `context(name)`."""
    original = _bootstrap._find_and_load

    def find_and_load(name: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if name in sys.modules:
            return original(name, *args, **kwargs)
        with context(name):
            return original(name, *args, **kwargs)

    _bootstrap._find_and_load = find_and_load
    return lambda: setattr(_bootstrap, "_find_and_load", original)
