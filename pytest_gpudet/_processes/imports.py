"""Note the libraries that a test or a program imports, so that a parent can import them ahead."""

import importlib
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._patching.functions import search_modules
from pytest_gpudet._patching.importlib_bootstrap import hook_imports
from pytest_gpudet._patching.ownership import Owner, file_of, is_installed, is_own, owner

_Variables = Mapping[str, str | None]  # None stands for a variable that was removed
# Arrow's allocator would start a thread as pandas imports it.
_NO_THREADS = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


class Import(NamedTuple):
    """A library's module, and what the user's code had set up by the time it imported that."""

    name: str
    variables: _Variables
    path: Sequence[str]


class Recorder:
    def __init__(self, stack: ExitStack) -> None:
        """Record the outermost imports of libraries in this thread, until `stack` closes."""
        self.imports: list[Import] = []
        self.listener: Callable[[Sequence[Import]], object] | None = None
        self._thread, self._environ = threading.get_ident(), dict(os.environ)
        self._within: list[str] = []
        self._is_over = False
        stack.callback(hook_imports(self._importing))

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        __tracebackhide__ = True
        if self._is_over or threading.get_ident() != self._thread:
            yield
            return
        is_inner = any(map(_is_library, self._within[-1:]))
        environ, path = ({}, []) if is_inner else (dict(os.environ), list(sys.path))
        self._within.append(name)
        try:
            yield
        finally:
            self._within.pop()
        if is_own(name):
            # The user's code must run in every run, and so must a library that imports it.
            self._is_over = any(map(_is_library, self._within))
        elif _is_library(name) and not (is_inner or self._is_over):
            self.imports.append(Import(name, changes(self._environ, environ), path))
            set_variables(changes(environ, os.environ), self._environ)
            if self.listener is not None:
                self.listener(self.imports)


def _is_library(module: str) -> bool:
    loader = getattr(sys.modules.get(module), "__dict__", {}).get("__loader__")
    if owner(file_of(type(loader).__module__)) is Owner.RUNNER:  # pytest has rewritten its asserts
        return False
    kind = owner(file := file_of(module))
    return kind in (Owner.STDLIB, Owner.RUNNER) or (kind is Owner.LIBRARY and is_installed(file))


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> _Variables:
    return {x: after.get(x) for x in {*before, *after} if before.get(x) != after.get(x)}


def set_variables(variables: _Variables, environ: MutableMapping[str, str]) -> None:
    for name, value in variables.items():
        environ.pop(name, None)
        environ.update({} if value is None else {name: value})


def replay(wanted: Import) -> bool:
    """Make an import. Return True if it succeeded, and left this process safe to fork."""
    if wanted.name in sys.modules:
        return True
    environ, path = dict(os.environ), list(sys.path)
    set_variables({**_NO_THREADS, **wanted.variables}, os.environ)
    given, sys.path[:] = dict(os.environ), wanted.path
    try:
        importlib.import_module(wanted.name)
    except BaseException:
        return False
    # What the import has set stays. The user's code will set the rest again.
    set_variables(changes(given, os.environ), environ)
    set_variables(changes(os.environ, environ), os.environ)
    sys.path[:] = [*path, *(each for each in sys.path if each not in wanted.path)]
    return _can_fork()


def spare_forks() -> None:
    """Do once, or not at all, what each fork would otherwise do for the libraries."""
    search_modules()
    # At exit, PyTorch unregisters its ops one by one, which is a third of a short run.
    for finalizer, entry in list(getattr(weakref.finalize, "_registry", {}).items()):
        if getattr(entry.func, "__module__", None) == "torch.library":
            finalizer.atexit = False


def _can_fork() -> bool:
    """Return True if this process has no thread, child, CUDA or open output file to share."""
    for link in Path("/proc/self/fd").iterdir():
        if int(link.name) > 2 and link.is_file() and link.lstat().st_mode & stat.S_IWUSR:
            return False
    if len(os.listdir("/proc/self/task")) > 1:  # OpenBLAS ends its threads before a fork
        os.waitpid(os.fork() or os._exit(0), 0)
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return False
    return len(os.listdir("/proc/self/task")) == 1 and not driver.is_initialized()
