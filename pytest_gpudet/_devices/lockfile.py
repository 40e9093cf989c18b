"""One lock file, which all the users of a machine share."""

import contextlib
import os
import stat
import weakref
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

_SAFELY = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_NOTE_AT, _NOTE_SIZE = 1, 1024  # on Windows, the lock makes the first byte unreadable


class LockFile:
    """An OS lock, which dies with its holder, and a note that says who that is.

    The file is never deleted: two processes could then each lock a file of that name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._writable = False
        self._held = False
        _instances.add(self)

    def try_lock(self) -> bool:
        descriptor = self._open()
        if not lock_descriptor(descriptor, blocking=False):
            return False
        self._held = True
        if self.is_intact():
            return True
        self.unlock()  # someone deleted the file, so others will be locking a new one
        self.close()
        return self.try_lock()

    def is_intact(self) -> bool:
        """Whether the path still leads to the file that we have open."""
        try:
            return os.path.samestat(os.fstat(self._open()), os.lstat(self.path))
        except FileNotFoundError:
            return False

    def is_taken(self) -> bool:
        """Whether someone else holds it."""
        free = self.try_lock()
        self.unlock()
        return not free

    def unlock(self) -> None:
        if self._held and self._descriptor is not None:
            unlock_descriptor(self._descriptor)
        self._held = False

    def read_note(self) -> str:
        descriptor = self._open()
        os.lseek(descriptor, _NOTE_AT, os.SEEK_SET)
        return os.read(descriptor, _NOTE_SIZE).partition(b"\0")[0].decode(errors="replace")

    def write_note(self, note: str) -> bool:
        """Record who holds the lock.

        Returns False if that fails, which does not affect the lock.
        """
        if not self._held or not self._writable:
            return False
        try:
            os.lseek(self._open(), _NOTE_AT, os.SEEK_SET)
            os.write(self._open(), note.encode(errors="replace")[: _NOTE_SIZE - 1] + b"\0")
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._held = None, False

    def _open(self) -> int:
        if self._descriptor is None:
            if self.path.is_symlink():
                raise OSError(f"{self.path} is a symbolic link; remove it")
            descriptor, self._writable = self._open_or_create()
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                os.close(descriptor)
                raise OSError(f"{self.path} is a hard link or a special file; remove it")
            self._descriptor = descriptor
        return self._descriptor

    def _open_or_create(self) -> tuple[int, bool]:
        try:
            # Without O_CREAT, which Linux refuses on another user's file in a sticky folder.
            return os.open(self.path, os.O_RDWR | _SAFELY), True
        except PermissionError:
            return os.open(self.path, os.O_RDONLY | _SAFELY), False
        except FileNotFoundError:
            _make_shared_folder(self.path.parent)
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _SAFELY, 0o666)
        except FileExistsError:
            return self._open_or_create()
        if hasattr(os, "fchmod"):
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, 0o666)  # whatever the umask
        return descriptor, True


def _make_shared_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return
    folder.chmod(0o1777)


def _close_inherited() -> None:
    """Close the lock files in a forked child, which would otherwise keep its parent's locks."""
    for each in list(_instances):
        each.close()


_instances: weakref.WeakSet[LockFile] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
