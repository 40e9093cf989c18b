"""Read what is at a path, and write a file's bytes and attributes."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_CHUNK = 2**17


class State(NamedTuple):
    """One path at one moment. The default is a path with nothing at it."""

    mode: int = 0
    size: int = 0
    mtime: int = 0
    target: str = ""  # of a symbolic link
    owner: tuple[int, int] = (0, 0)
    xattrs: tuple[tuple[str, bytes], ...] = ()
    inode: tuple[int, int] = (0, 0)  # with its device
    links: int = 0
    ctime: int = 0

    @property
    def kind(self) -> int:
        """Return one of the `S_IF*` constants, or 0 if there is nothing."""
        return stat.S_IFMT(self.mode)

    def is_like(self, other: "State") -> bool:
        """Return True if the path shows no change. A folder's entries are paths of their own."""
        return self[:4] == other[:4] or self.kind == other.kind == stat.S_IFDIR


def look(path: str) -> State:
    """Return what is at `path` now, without following any symbolic link."""
    try:
        found = os.lstat(path)
        target = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
    except OSError:
        return State()
    if not is_direct(path):
        return State()
    xattrs: tuple[tuple[str, bytes], ...] = ()
    with suppress(OSError, AttributeError):  # access control lists are among these
        xattrs = tuple((x, os.getxattr(path, x)) for x in ([] if target else os.listxattr(path)))
    owner, inode = (found.st_uid, found.st_gid), (found.st_dev, found.st_ino)
    content = found.st_mode, found.st_size, found.st_mtime_ns, target
    return State(*content, owner, xattrs, inode, found.st_nlink, found.st_ctime_ns)


def is_direct(path: str) -> bool:
    """Where a folder has become a symbolic link, the paths below it lead to other files."""
    return os.path.realpath(folder := os.path.dirname(path)) == folder


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def below(path: str) -> Iterator[str]:
    for folder, folders, files in () if os.path.islink(path) else os.walk(path):
        yield from (os.path.join(folder, name) for name in (*folders, *files))


def set_attributes(path: str, wanted: State) -> None:
    """Set the attributes that we are permitted to. Only a file's owner can set them."""
    now = look(path)
    with suppress(PermissionError):
        if now.owner != wanted.owner:
            os.chown(path, *wanted.owner, follow_symlinks=False)
    with suppress(PermissionError):
        for name in dict(now.xattrs).keys() - dict(wanted.xattrs).keys():
            os.removexattr(path, name)
        for name, value in set(wanted.xattrs) - set(now.xattrs):
            os.setxattr(path, name, value)
    with suppress(PermissionError):
        if now.mode != wanted.mode and not wanted.target:
            os.chmod(path, stat.S_IMODE(wanted.mode))
        if now.mtime != wanted.mtime:
            os.utime(path, ns=(os.lstat(path).st_atime_ns, wanted.mtime), follow_symlinks=False)


def copy_bytes(source: str, path: str) -> None:
    """Make `path` equal to `source` in place. Writing only what differs keeps a file sparse."""
    with suppress(OSError):
        if not (mode := os.lstat(path).st_mode) & stat.S_IWUSR:
            os.chmod(path, mode | stat.S_IWUSR)
    with open(source, "rb") as old, open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as new:
        size, offset, files = os.fstat(old.fileno()).st_size, 0, (old.fileno(), new.fileno())
        os.ftruncate(new.fileno(), size)
        while (offset := min(_next_data(each, offset, size) for each in files)) < size:
            wanted, present = (os.pread(each, _CHUNK, offset) for each in files)
            offset += _CHUNK if wanted == present else os.pwrite(new.fileno(), wanted, offset)


def _next_data(descriptor: int, offset: int, size: int) -> int:
    with suppress(OSError):  # only a hole follows
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    return size
