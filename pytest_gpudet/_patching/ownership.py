"""Whose code a file is. This is the one place that decides what is the user's own."""

import enum
import functools
import os
import re

_STDLIB = os.path.dirname(os.path.abspath(os.__file__)) + os.sep
_PLUGIN = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_BUNDLED = os.path.join(os.path.dirname(_PLUGIN), "gpuops", "")
_RUNNERS = {"_pytest", "coverage", "execnet", "filelock", "flaky", "hypothesis", "pluggy", "xdist"}
_INSTALLED = r"(?:^|[/\\])(?:site|dist)-packages(?:[/\\]|$)"
_own: dict[str, str] = {}  # installed packages that hold tests, each with the folder that it is in


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package
    STDLIB = enum.auto()
    IMPORTER = enum.auto()  # Python's import machinery, and our hook in it
    RUNNER = enum.auto()  # pytest and its plugins, this one included
    GENERATED = enum.auto()  # it has no file, like a dataclass's __init__


def is_installed(path: str) -> bool:
    return re.search(_INSTALLED, path) is not None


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
    if is_installed(file):
        package = re.split(r"[/\\.]", re.split(_INSTALLED, file)[-1])[0]
        return (
            Owner.RUNNER if package in _RUNNERS or package.startswith("pytest") else Owner.LIBRARY
        )
    if file.startswith(_STDLIB):
        return Owner.IMPORTER if file.startswith(f"{_STDLIB}importlib{os.sep}") else Owner.STDLIB
    return Owner.LIBRARY if file.startswith(_BUNDLED) else Owner.USER


def adopt(test_file: str) -> None:
    """Count the package that holds this file as the user's own, even if it is installed."""
    if not is_installed(test_file):
        return
    top, parent = test_file, os.path.dirname(test_file)
    while is_installed(os.path.dirname(parent)):
        top, parent = parent + os.sep, os.path.dirname(parent)
    if top not in _own:
        _own[top] = parent + os.sep
        owner.cache_clear()


def shorten(site: str, folder: str) -> str:
    """Spell a `file:line` from `folder` if it lies within, or else from its package's folder."""
    if is_installed(site.removeprefix(folder + os.sep)):
        return re.split(_INSTALLED, site)[-1]
    return site.removeprefix(folder + os.sep)


def adopted() -> list[str]:
    """Return what to give `adopt` in another process, for the same packages to be the user's."""
    return [f"{top}__init__.py" if top.endswith(os.sep) else top for top in _own]
