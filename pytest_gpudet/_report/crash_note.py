"""What each process is running, in a file that outlives a segfault, `os._exit` or `kill -9`."""

import contextlib
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SIZE = 2**16
_BETWEEN = "\x1e"


class Crumb(NamedTuple):
    nodeid: str
    seed: str
    command: str
    status: str
    started: str  # when the test began, in milliseconds of `time.time()`
    base_seed: str


class Trail:
    """Mapped into memory, so that leaving a crumb costs no system call."""

    def __init__(self, folder: Path | None, name: str, base_seed: int) -> None:
        self._base_seed = str(base_seed)
        self._path = folder and folder / f"{name}.{os.getpid()}.{_host()}"
        self._map: mmap.mmap | None = None
        if self._path is not None:
            # Without a trail we lose only the word after a crash.
            with contextlib.suppress(OSError), self._path.open("xb+") as file:
                file.write(bytes(_SIZE))  # in full, since a full disk would be a SIGBUS later
                file.flush()
                self._map = mmap.mmap(file.fileno(), _SIZE)

    def crumb(
        self, nodeid: str, seed: int, command: str, status: str = "", started: float = 0
    ) -> bytes:
        fields = (nodeid, str(seed), command, status, str(int(started * 1000)), self._base_seed)
        return f"{_BETWEEN.join(fields)}\0".encode("utf-8", "replace")[:_SIZE]

    def leave(self, crumb: bytes) -> None:
        if self._map is not None:
            self._map[: len(crumb)] = crumb

    def clear(self) -> None:
        if self._map is not None:
            self._map[0] = 0

    def close(self) -> None:
        if self._map is not None:
            self._map.close()
            self._map = None
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()


def read(path: Path) -> Crumb | None:
    try:
        text = path.read_bytes().partition(b"\0")[0].decode("utf-8", "replace")
    except OSError:
        return None
    fields = text.split(_BETWEEN)
    if len(fields) != len(Crumb._fields) or not (fields[1] + fields[4]).isdecimal():
        return None
    return Crumb(*fields)


def take(path: Path) -> Crumb | None:
    """Read and remove. None if its process still has it open, as Windows would tell."""
    crumb = read(path)
    try:
        path.unlink()
    except OSError:
        return None
    return crumb


def abandoned(folder: Path) -> Iterator[Crumb]:
    """The last crumbs of this machine's processes that died."""
    for path in sorted(folder.glob(f"*.*.{_host()}")):
        pid = path.name.split(".")[1]
        if pid.isdecimal() and not _alive(int(pid)) and (crumb := take(path)):
            yield crumb


def _host() -> str:
    name = os.uname().nodename if sys.platform != "win32" else platform.node()
    return "".join(filter(str.isalnum, name)) or "host"


def _alive(pid: int) -> bool:
    if sys.platform == "win32":  # there, `os.kill` would kill it
        return False
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True
