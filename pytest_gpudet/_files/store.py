"""The folder in which one invocation keeps its journal and the files that it must put back."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, Literal, TypeAlias, get_args

from pytest_gpudet._files.states import State, children, copy_whole, is_within, link_whole, look

Shelf: TypeAlias = Literal["originals", "spares", "named", "after-run-1"]

SMALL = 2**20  # bytes; a larger file is linked where that is safe
PREFIX = ".gpudet-"  # of what we put among the user's files
_RESERVE = 2**25  # bytes that our copies leave free for the program
_README = """\
gpudet keeps files here while it runs a program in
{folder}

originals/    files as they were before the program changed them, each under its full path
spares/       the same, for files that native code might have changed
named/        the same, for files that a child process was given
after-run-1/  files as the program's first run left them
disk-*/       the same folders, for large files on another disk

If gpudet has ended, copy back what you want, and delete this folder and any that disk-* links to.
"""


def lock(file: IO[Any], *, wait: bool = True) -> bool:
    """Lock an open file until it is closed. Return False if another process has the lock."""
    if sys.platform == "win32":
        return wait
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:  # held, or a file system without locks, where we cannot tell
        return wait
    return True


def unlock(file: IO[Any]) -> None:
    """Release the lock, even if a child that was forked meanwhile has the file open."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def homes() -> list[str]:
    """Return the folders in which stores are made, the preferred one first."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    user = getattr(os, "getuid", str)()
    found = [os.path.join(state, "gpudet"), f"{tempfile.gettempdir()}/gpudet-files-{user}"]
    return [os.path.realpath(each) for each in found if os.path.isabs(each)]


def _is_mine(folder: str) -> bool:
    return not hasattr(os, "getuid") or look(folder).user == os.getuid()


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._claim: IO[bytes] | None = None

    @classmethod
    def create(cls, working_folder: str) -> "Store":
        """Make a store that is this process's until it dies. Raises `OSError` if none can be."""
        problem: OSError = PermissionError(errno.EACCES, "No folder of this user's can be written")
        for home in homes():
            store = None
            try:
                os.makedirs(home, 0o700, exist_ok=True)
                if _is_mine(home):
                    store = cls(tempfile.mkdtemp(prefix="", dir=home))
                    store._begin(working_folder)
                    return store
            except OSError as error:
                problem = error
                if store:
                    store.remove()
        raise problem

    def _begin(self, working_folder: str) -> None:
        self._claim = open(self.path("README"), "wb")  # noqa: SIM115
        lock(self._claim)
        self._claim.write(os.fsencode(_README.format(folder=working_folder)))
        self._claim.flush()

    @classmethod
    def abandoned(cls, working_folder: str) -> Iterator["Store"]:
        """Yield the stores of ended invocations in this folder, or above or below it."""
        for home in filter(_is_mine, homes()):
            for folder in sorted(children(home)):
                with suppress(OSError, IndexError), open(f"{folder}/README", "r+b") as claim:
                    theirs = os.fsdecode(claim.read()).split("\n")[1]
                    near = is_within(theirs, working_folder) or is_within(working_folder, theirs)
                    if near and lock(claim, wait=False):
                        yield cls(folder)

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def copy(self, path: str, state: State, shelf: Shelf) -> str:
        """Keep a copy of a file, and return where. Raises `OSError` if there is no room."""
        places = [self.folder]
        if state.size > SMALL:  # a home folder is often small
            with suppress(OSError):
                places.insert(0, self._on_disk_of(path, state))
        for place in places[:-1]:
            with suppress(OSError):
                return copy_if_room(path, _place(place, shelf, path), state)
        return copy_if_room(path, _place(places[-1], shelf, path), state)

    def link(self, path: str, state: State, shelf: Shelf) -> str:
        """Keep a hard link to a file, or else a copy, and return where."""
        try:
            place = self._on_disk_of(path, state) if state.size > SMALL else self.folder
            link_whole(path, kept := _place(place, shelf, path))
        except OSError:
            return self.copy(path, state, shelf)
        return kept

    def _on_disk_of(self, path: str, state: State) -> str:
        """Return our folder on a file's own disk, as far above the file as we may write."""
        if look(self.folder).device == state.device:
            return self.folder
        pointer = self.path(f"disk-{state.device}")
        if look(pointer).kind != "link":
            highest = None
            while (parent := os.path.dirname(path)) != path and look(parent).device == state.device:
                path, highest = parent, parent if os.access(parent, os.W_OK) else highest
            if highest is None:
                raise PermissionError(errno.EACCES, "No folder on its disk can be written")
            folder = os.path.join(highest, PREFIX + os.path.basename(self.folder))
            os.mkdir(folder, 0o700)
            os.symlink(folder, pointer)
        return os.readlink(pointer)

    def _places(self) -> list[str]:
        pointers = (x for x in children(self.folder) if os.path.basename(x).startswith("disk-"))
        return [*(look(each).content for each in pointers), self.folder]

    def prune(self) -> bool:
        """Delete what is no different from the user's own file. Return whether any is left."""
        left = False
        for place in self._places():
            for shelf in get_args(Shelf):
                top = os.path.join(place, shelf)
                for folder, _, names in os.walk(top, topdown=False):
                    for kept in (os.path.join(folder, name) for name in names):
                        if look(kept).is_copy_of(look(kept.removeprefix(top))):
                            os.unlink(kept)
                        else:
                            left = True
                    with suppress(OSError):
                        os.rmdir(folder)
        return left

    def remove(self) -> None:
        self.release()
        for place in self._places():
            if os.path.basename(place).endswith(os.path.basename(self.folder)):
                shutil.rmtree(place, ignore_errors=True)

    def release(self) -> None:
        if self._claim:
            with suppress(OSError):
                self._claim.close()


def free_bytes(folder: str) -> int:
    return shutil.disk_usage(folder).free


def is_nearly_full(folder: str, needed: int = 0) -> bool:
    return free_bytes(folder) < needed + _RESERVE


def copy_if_room(source: str, kept: str, state: State) -> str:
    if is_nearly_full(os.path.dirname(kept), state.size):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    copy_whole(source, kept, state)
    return kept


def _place(root: str, shelf: Shelf, path: str) -> str:
    drive, rest = os.path.splitdrive(path)
    kept = os.path.join(root, shelf, drive.strip(":\\"), rest.lstrip(os.sep))
    os.makedirs(os.path.dirname(kept), exist_ok=True)
    return kept
