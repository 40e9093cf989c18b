"""Whose code is calling: the user's, a library's, or the test runner's, which we leave alone."""

import enum
import functools
import sys
import sysconfig
from types import FrameType
from typing import Any, NamedTuple

_STDLIB = sysconfig.get_path("stdlib")
_RUNNERS = {"_pytest", "coverage", "execnet", "filelock", "flaky", "hypothesis", "pluggy", "xdist"}


class Owner(enum.Enum):
    STDLIB = enum.auto()
    RUNNER = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


class Caller(NamedTuple):
    site: str  # file:line, in the user's code if any is on the stack
    route: str  # the functions from there to the call, which do not move when a file is edited
    importing: bool  # a library made the call while it was being imported


def owner(namespace: dict[str, Any]) -> Owner:
    """Of the module with these globals."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    return _owner(str(name), str(file or ""), "@pytest_ar" in namespace)


@functools.cache
def _owner(name: str, file: str, rewritten: bool) -> Owner:
    package = name.partition(".")[0]
    installed = "site-packages" in file or "dist-packages" in file
    if package in sys.stdlib_module_names and (not file or file.startswith(_STDLIB)):
        return Owner.STDLIB
    if name.startswith(("pytest_gpudet._", "pytest_gpudet.plugin")):
        return Owner.RUNNER
    if installed and (package in _RUNNERS or package.startswith("pytest")):
        return Owner.USER if ".selfcheck" in name else Owner.RUNNER
    # pytest rewrites test modules and conftests, which may be installed ones.
    return Owner.LIBRARY if installed and not rewritten else Owner.USER


def find_caller(frame: FrameType | None) -> Caller | None:
    """None if the call is the test runner's own business, or the standard library's."""
    route: list[str] = []
    library, importing = None, False
    while frame is not None:
        kind, code = owner(frame.f_globals), frame.f_code
        if "importlib" in code.co_filename:
            importing = True
        elif kind is Owner.RUNNER:
            break
        else:
            route.append(code.co_name)
        if kind is Owner.USER:
            return Caller(site_of(frame), " ".join(route), importing)
        if kind is Owner.LIBRARY:
            library = library or site_of(frame)
        frame = frame.f_back
    return Caller(library, " ".join(route), importing) if library else None


def site_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def note(sites: list[str], caller: Caller) -> None:
    if not caller.importing and caller.site not in sites:
        sites.append(caller.site)
