"""Decide whether a file belongs to the user, a library or the test runner."""

import enum
import functools
import glob
import linecache
import os
import re
import sys
from contextlib import suppress

_STDLIB = os.path.dirname(os.path.abspath(os.__file__)) + os.sep
_PLUGIN = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_BUNDLED = os.path.join(os.path.dirname(_PLUGIN), "gpuops", "")
_RUNNERS = {"_pytest", "coverage", "execnet", "filelock", "flaky", "hypothesis", "pluggy", "xdist"}
_INSTALLED = r"(?:^|[/\\])(?:site|dist)-packages(?:[/\\]|$)"
_own: dict[str, str] = {}  # installed packages that hold tests, each with the folder that it is in
_projects: set[str] = set()  # the entries of temporary and cache folders that hold tests


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package
    STDLIB = enum.auto()
    IMPORTER = enum.auto()  # Python's import machinery, and our hook in it
    RUNNER = enum.auto()  # pytest and its plugins, this one included
    GENERATED = enum.auto()  # by a library, with no file or with a temporary one


def is_installed(path: str) -> bool:
    return _within_installation(path) is not None


def _within_installation(path: str) -> str | None:
    """Return the path relative to the folder where its package is installed, if there is one."""
    if re.search(_INSTALLED, path):
        return re.split(_INSTALLED, path)[-1]
    folder = path
    while os.path.isabs(folder) and (split := os.path.split(folder))[1]:
        folder, top = split
        if top.partition(":")[0] in _installed_in(folder):
            return os.path.relpath(path, folder)
    return None


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the packages that an installer has put in a folder, as `pip install --target` does."""
    found: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
            found.update(re.split("[/,]", line)[0] for line in lines)
    return frozenset(found)


@functools.cache
def owner(file: str) -> Owner:
    if file.startswith("<"):
        if file.startswith("<frozen "):
            return Owner.IMPORTER if file.startswith("<frozen importlib") else Owner.STDLIB
        return Owner.USER if file.startswith("<doctest ") else Owner.GENERATED
    if file.startswith(_PLUGIN + os.sep):
        if file.startswith(os.path.join(_PLUGIN, "selfcheck")):
            return Owner.USER
        return Owner.IMPORTER if file.endswith("importlib_bootstrap.py") else Owner.RUNNER
    if file.startswith(tuple(_own)):
        return Owner.USER
    if (inner := _within_installation(file)) is not None:
        package = re.split(r"[/\\.]", inner)[0]
        is_runner = package in _RUNNERS or package.startswith("pytest")
        return Owner.RUNNER if is_runner else Owner.LIBRARY
    if file.startswith(_STDLIB):
        return Owner.IMPORTER if file.startswith(f"{_STDLIB}importlib{os.sep}") else Owner.STDLIB
    if file.startswith(_BUNDLED):
        return Owner.LIBRARY
    return Owner.GENERATED if _is_generated(file) else Owner.USER


def _is_generated(file: str) -> bool:
    """Whether a file is in a cache or was made by `tempfile`, and is no part of a project there.

    Libraries write code to such places, and load it by its path.
    """
    if (top := _scratch_entry(file)) is None or top in _projects:
        return False
    with suppress(OSError):
        if top == _scratch_entry(os.getcwd()) or not _is_librarys(top):
            return False
    entry = linecache.cache.get(file, ())
    if len(entry) > 1 and entry[1] is None:  # a notebook's cell, which is not on the disk
        return False
    parts = os.path.splitext(file)[0].removesuffix(f"{os.sep}__init__").split(os.sep)
    names = ["__main__", "__mp_main__", *(".".join(parts[n:]) for n in range(len(parts)))]
    return not any(file_of(name) == file for name in names)


def _is_librarys(entry: str) -> bool:
    """Return True if an entry of a scratch folder is a cache, or is private like `tempfile`'s."""
    folder, name = os.path.split(entry)
    if folder == _cache_folder() or name.startswith("torchinductor_"):
        return True
    # What is in pytest's `tmp_path` was put there by the test.
    return not (name.startswith("pytest-of-") or os.stat(entry).st_mode & 0o077)


def _cache_folder() -> str:
    return os.path.normpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def _scratch_entry(path: str) -> str | None:
    """Return the entry of a temporary or cache folder that holds this path, if there is one."""
    # Not `tempfile.gettempdir`, which reads entropy under a lock, and so may be our caller.
    folders = _cache_folder(), *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp"
    for folder in (os.path.join(each, "") for each in folders if each):
        if path.startswith(folder):
            return folder + path.removeprefix(folder).partition(os.sep)[0]
    return None


def file_of(module: str) -> str:
    """Return the file of the module of that name, without running a lazy module's code."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else "<no file>"


def is_own(module: str) -> bool:
    return owner(file_of(module)) is Owner.USER


def adopt(test_file: str) -> None:
    """Count the package that holds this file as the user's own, even if installed or temporary."""
    if (project := _scratch_entry(test_file)) and project not in _projects:
        _projects.add(project)
        owner.cache_clear()
    if (inner := _within_installation(test_file)) is None:
        return
    package, slash, _ = inner.partition(os.sep)
    if (top := test_file.removesuffix(inner) + package + slash) not in _own:
        _own[top] = test_file.removesuffix(inner)
        owner.cache_clear()


def shorten(site: str, folder: str) -> str:
    """Make a `file:line` relative to `folder` if it is inside, or else to its package's folder."""
    inner, own = _within_installation(site), site.removeprefix(folder + os.sep)
    return own if inner is None or len(own) < len(inner) else inner


def adopted() -> list[str]:
    """Return what to give `adopt` in another process, for the same packages to be the user's."""
    return [*_projects, *(f"{top}__init__.py" if top.endswith(os.sep) else top for top in _own)]
