"""Where the kernel cannot report changes, find out whether a run may have made any."""

import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytest_gpudet._files.states import State, look

_STARTS = ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.spawn", "os.exec")
# Python's audit events that change paths, each with the positions of those among its arguments.
_CHANGES = {
    **dict.fromkeys(("open", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "shutil.rmtree", "sqlite3.connect"), (0,)),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
}


class Unwatched:
    """Listens to this process for as long as it lives."""

    def __init__(self) -> None:
        self._before: dict[str, State] = {}
        self._started_a_child = False
        sys.dont_write_bytecode = True
        tempfile.gettempdir()  # which writes a file, the first time
        self._printed, self._counts = 0, _counts()
        for stream in sys.stdout.buffer, sys.stderr.buffer:
            file: Any = getattr(stream, "raw", stream)
            file.write = partial(self._print, file.write)
        sys.addaudithook(self._hear)

    def _print(self, write: Any, data: bytes) -> int | None:
        count: int | None = write(data)
        self._printed += count or 0
        return count

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        self._started_a_child |= event in _STARTS
        if event not in _CHANGES or (
            event == "open" and not arguments[2] & (os.O_RDWR | os.O_WRONLY)
        ):
            return
        for given in (arguments[position] for position in _CHANGES[event]):
            with suppress(TypeError, ValueError):  # a descriptor, whose opening has been heard
                path = os.path.realpath(os.fsdecode(given))
                self._before.setdefault(path, look(path))

    def evidence(self, ignored: tuple[str, ...]) -> str | None:
        """Say how the run may have changed files, if it may have."""
        for path, before in self._before.items():
            if not (look(path).is_like(before) or f"{path}/".startswith(("/dev/", *ignored))):
                return f"wrote {path}"
        if self._started_a_child:
            return "started a child process"
        written, to_disk = (now - then for now, then in zip(_counts(), self._counts, strict=True))
        return "wrote a file from native code" if to_disk > 0 and written > self._printed else None


def _counts() -> tuple[int, int]:
    """Return the bytes that this process has written, and those that are bound for a disk."""
    with suppress(OSError, IndexError):
        counts = [int(each) for each in Path("/proc/self/io").read_text().split()[1::2]]
        return counts[1], counts[5] - counts[6]
    return 0, 0
