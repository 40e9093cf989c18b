"""Under a shifted clock, show the files that a run touches with the shifted time."""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._conditions.listing import Entries, patch_scandir
from pytest_gpudet._patching.callers import find_caller
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.wall_clock import real_time_ns

_LAG = 0.02  # seconds; file systems stamp with a coarser clock
_TIMES = tuple(enumerate(("st_atime", "st_mtime", "st_ctime"), stat.ST_ATIME))


class _Entry:
    """A proxy for `os.DirEntry`, whose methods cannot be replaced."""

    def __init__(self, entry: Any, shifted: Callable[[os.stat_result], os.stat_result]) -> None:
        self._entry, self._shifted = entry, shifted

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return os.DirEntry

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_entry"), name)

    def __fspath__(self) -> Any:
        return self._entry.path

    def __repr__(self) -> str:
        return repr(self._entry)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._shifted(self._entry.stat(follow_symlinks=follow_symlinks))


def shift(stack: ExitStack, seconds: float) -> None:
    began = real_time_ns() / 1e9 - _LAG

    def shifted(status: os.stat_result) -> os.stat_result:
        now = real_time_ns() / 1e9
        fields: list[Any] = list(status)
        named: Any = status.__reduce__()[1][1]
        for index, name in _TIMES:
            if began <= getattr(status, name) <= now:
                named[f"{name}_ns"] += int(seconds * 1e9)
                fields[index], nanoseconds = divmod(named[f"{name}_ns"], 10**9)
                named[name] = fields[index] + 1e-9 * nanoseconds  # rounded just as os.stat does
        return os.stat_result(fields, named)

    def status_of(frame: FrameType, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        status = real(*args, **kwargs)
        return shifted(status) if find_caller(frame) else status

    def set_times(frame: FrameType, real: Any, path: Any, times: Any = None, **more: Any) -> None:
        """Keep shifted dates off the disk, where a later plain run would find the file expired."""
        now = real_time_ns() / 1e9

        def real_time(given: int) -> int:
            is_false = began <= given / 1e9 - seconds <= now + _LAG
            return given - int(seconds * 1e9) if is_false else given

        if isinstance(times, tuple) and "ns" not in more:
            more["ns"], times = tuple(round(each * 1e9) for each in times), None
        if isinstance(more.get("ns"), tuple):
            more["ns"] = tuple(map(real_time, more["ns"]))
        real(path, times, **more)

    stack.callback(patch(os, "utime", set_times))
    for name in ("stat", "lstat", "fstat"):
        stack.callback(patch(os, name, status_of))
    patch_scandir(stack, lambda frame, caller, found: Entries([_Entry(x, shifted) for x in found]))
