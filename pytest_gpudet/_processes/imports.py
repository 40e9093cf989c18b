"""Note the libraries that a test or a program imports, so that a parent can import them ahead."""

import gc
import importlib
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from os import getpid
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._patching.functions import search_modules
from pytest_gpudet._patching.importlib_bootstrap import hook_imports
from pytest_gpudet._patching.ownership import Owner, file_of, is_installed, is_own, owner

_Variables = Mapping[str, str | None]  # None stands for a variable that was removed
# Arrow's allocator would start a thread as pandas imports it.
_NO_THREADS = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
_SELDOM = 100_001  # new objects between two garbage collections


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
        self._thread, self._environ = _this_thread(), dict(os.environ)
        self._within: list[str] = []
        self._is_over = False
        stack.callback(hook_imports(self._importing))

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        __tracebackhide__ = True
        if self._is_over or _this_thread() != self._thread:
            yield
            return
        is_inner = any(map(_is_library, self._within[-1:]))
        environ, path = ({}, []) if is_inner else (dict(os.environ), list(sys.path))
        self._within.append(name)
        try:
            with collecting_seldom() if is_inner else nullcontext():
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
                with suppress(OSError):  # the parent is told of them again before its first run
                    self.listener(self.imports)


def _this_thread() -> tuple[int, int]:
    return getpid(), threading.get_ident()


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Look for garbage seldom, since that takes a quarter of the time to import PyTorch."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(usual and _SELDOM)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _SELDOM:  # or a module has set its own
            gc.set_threshold(usual)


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
    # Keep only the variables that the import has set. The user's code will set its own again.
    set_variables(changes(given, os.environ), environ)
    set_variables(changes(os.environ, environ), os.environ)
    sys.path[:] = [*path, *(each for each in sys.path if each not in wanted.path)]
    return _can_fork()


def spare_forks() -> None:
    """Save each fork some work on the libraries, by doing it here or turning it off."""
    with suppress(Exception):  # a run that needs the adapter will report the error
        for library in registry.loaded():
            library.watch_ops(OpTask(lambda: True))  # an empty task only loads the adapter's code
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
