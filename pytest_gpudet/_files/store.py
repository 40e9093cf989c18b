"""The folder in which one invocation keeps the files that it must restore."""

import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import filelock

from pytest_gpudet._files.states import is_within, look

RESERVE = 2**25  # bytes that our copies leave free on a disk
_README = """\
gpudet keeps files here while it runs a program in
{folder}

originals/    files as they were before the program changed them, each under its full path
after-run-1/  files as the program's first run left them
disk-*/       the same folders, for large files on another disk

If gpudet has ended, copy back what you want, and delete this folder and any that disk-* links to.
"""


def _homes() -> Iterator[str]:
    """Yield this user's folders for stores, the preferred one first."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    for home in f"{state}/gpudet", f"{tempfile.gettempdir()}/gpudet-files-{os.getuid()}":
        with suppress(OSError):
            os.makedirs(home, 0o700, exist_ok=True)
        if look(home := os.path.realpath(home)).owner[0] == os.getuid() and os.access(
            home, os.W_OK
        ):
            yield home


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.places = [folder, *map(os.path.realpath, glob.glob(f"{glob.escape(folder)}/disk-*"))]
        self.lock = filelock.FileLock(f"{folder}/lock", blocking=False)

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.folder,)  # its lock stays with this process

    @classmethod
    def create(cls, working_folder: str) -> "Store":
        """Make a store that is locked until this process ends. Raises `OSError` if none can be."""
        if (home := next(_homes(), None)) is None:
            raise PermissionError(errno.EACCES, "no folder can be written to keep files in")
        (store := cls(tempfile.mkdtemp(prefix="", dir=home))).lock.acquire()
        Path(store.folder, "README").write_bytes(os.fsencode(_README.format(folder=working_folder)))
        return store

    @classmethod
    def abandoned(cls, working_folder: str) -> Iterator["Store"]:
        """Yield the stores that dead invocations left for this folder, or above or below it."""
        for readme in sorted(each for home in _homes() for each in Path(home).glob("*/README")):
            with suppress(OSError, IndexError):  # among them, the timeout of a lock that is held
                theirs = os.fsdecode(readme.read_bytes()).split("\n")[1]
                if is_within(theirs, working_folder) or is_within(working_folder, theirs):
                    with (store := cls(str(readme.parent))).lock:
                        yield store

    def on_disk_of(self, path: str) -> str:
        """Return our folder on a file's own disk, as far above the file as we may write."""
        device = look(path).inode[0]
        if place := next((each for each in self.places if look(each).inode[0] == device), None):
            return place
        above = (each for each in reversed(Path(path).parents) if each.stat().st_dev == device)
        if (top := next((each for each in above if os.access(each, os.W_OK)), None)) is None:
            return self.folder
        if top == Path(path).parent and has_room(self.folder, 4 * look(path).size):
            return self.folder  # the program would find us among its own files
        os.mkdir(place := f"{top}/.gpudet-{os.path.basename(self.folder)}", 0o700)
        self.places.append(place)
        os.symlink(place, f"{self.folder}/disk-{device}")
        return place

    def clear(self, shelf: str) -> None:
        for place in self.places:
            shutil.rmtree(f"{place}/{shelf}", ignore_errors=True)

    def close(self, *, keep: bool) -> bool:
        """Delete the store, unless `keep` is set and it has the only copy of a file."""
        is_needed = False
        shelves = (each for place in self.places for each in Path(place).glob("*/"))
        for shelf in (each for each in shelves if not each.is_symlink()):
            for kept in filter(Path.is_file, shelf.rglob("*") if keep else ()):
                is_needed |= not look(str(kept)).is_like(look(f"/{kept.relative_to(shelf)}"))
        for place in () if is_needed else self.places:
            if place.endswith(os.path.basename(self.folder)):
                shutil.rmtree(place, ignore_errors=True)
        return is_needed


def has_room(folder: str, needed: int = 0) -> bool:
    return shutil.disk_usage(folder).free >= needed + RESERVE
