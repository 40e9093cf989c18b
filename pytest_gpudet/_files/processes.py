"""What Linux tells of the processes on this machine. Other systems tell nothing."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from pytest_gpudet._files.states import children, is_within, look


def bytes_written(process: int | str = "self") -> int | None:
    with suppress(OSError, IndexError), open(f"/proc/{process}/io", "rb", buffering=0) as file:
        return int(file.read().split()[3])
    return None


def open_for_writing(process: int | str) -> Iterator[tuple[int, str]]:
    """Yield each descriptor that a process can write to, with its path."""
    for entry in list(children(f"/proc/{process}/fd")):
        if (link := look(entry)).mode & 0o200:
            yield int(os.path.basename(entry)), link.content


def held_by_others(paths: Collection[str]) -> set[str]:
    """Return those of `paths` that a process which is not the program's is writing."""
    if not paths:
        return set()
    return {path for pid in _others() for _, path in open_for_writing(pid) if path in paths}


def neighbours(folder: str) -> dict[int, int | None]:
    """Return how much each process has written that works in `folder` and is not the program's."""
    near = (x for x in _others() if is_within(look(f"/proc/{x}/cwd").content, folder))
    return {pid: bytes_written(pid) for pid in near}


def _others() -> list[int]:
    parents = {}
    for entry in children("/proc"):
        with suppress(OSError, IndexError, ValueError):
            pid = int(os.path.basename(entry))
            with open(f"{entry}/stat", "rb") as file:
                parents[pid] = int(file.read().rpartition(b")")[2].split()[1])

    def is_ours(pid: int) -> bool:
        for _ in parents:
            if pid in (0, os.getpid()):
                break
            pid = parents.get(pid, 0)
        return pid == os.getpid()

    return [pid for pid in parents if not is_ours(pid)]
