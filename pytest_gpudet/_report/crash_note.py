"""Record what each process is running, in a file that survives a segfault or `kill -9`."""

import contextlib
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._report.words import footer

_SIZE = 2**16
_BETWEEN = "\x1e"


class Note(NamedTuple):
    """Describes the run that a process had started."""

    nodeid: str
    seed: str
    command: str
    status: str
    started: str  # when the test began, in milliseconds of `time.time()`
    base_seed: str

    def __str__(self) -> str:
        during = f", in {self.status}" if self.status else ""
        command = footer(self.seed, self.base_seed, self.command)
        return f"gpudet: an earlier pytest died in {self.nodeid}{during}.\n{command}"


class NoteFile:
    """A memory-mapped file, so that writing a note costs no system call."""

    def __init__(self, folder: Path | None, name: str, base_seed: int) -> None:
        self._base_seed = str(base_seed)
        self._path = folder and folder / f"{name}.{os.getpid()}.{_host()}"
        self._map: mmap.mmap | None = None
        if self._path is not None:
            # Without the file, only the message after a crash is lost.
            with contextlib.suppress(OSError), self._path.open("xb+") as file:
                file.write(bytes(_SIZE))  # A sparse file could raise SIGBUS on a full disk.
                file.flush()
                self._map = mmap.mmap(file.fileno(), _SIZE)

    def encode(
        self, nodeid: str, seed: int, command: str, status: str = "", started: float = 0
    ) -> bytes:
        fields = (nodeid, str(seed), command, status, str(int(started * 1000)), self._base_seed)
        return f"{_BETWEEN.join(fields)}\0".encode("utf-8", "replace")[:_SIZE]

    def leave(self, note: bytes) -> None:
        if self._map is not None:
            self._map[: len(note)] = note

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


def read(path: Path) -> Note | None:
    try:
        text = path.read_bytes().partition(b"\0")[0].decode("utf-8", "replace")
    except OSError:
        return None
    fields = text.split(_BETWEEN)
    if len(fields) != len(Note._fields) or not (fields[1] + fields[4]).isdecimal():
        return None
    return Note(*fields)


def take(path: Path) -> Note | None:
    """Read and delete a note. Returns None if its process still has it open, on Windows."""
    note = read(path)
    try:
        path.unlink()
    except OSError:
        return None
    return note


def abandoned(folder: Path) -> Iterator[Note]:
    """Return the last notes of this machine's processes that died."""
    for path in sorted(folder.glob(f"*.*.{_host()}")):
        pid = path.name.split(".")[1]
        if pid.isdecimal() and not _alive(int(pid)) and (note := take(path)):
            yield note


def _host() -> str:
    name = os.uname().nodename if sys.platform != "win32" else platform.node()
    return "".join(filter(str.isalnum, name)) or "host"


def _alive(pid: int) -> bool:
    if sys.platform == "win32":  # On Windows, `os.kill(pid, 0)` would kill the process.
        return False
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True
