"""What is at a path, and how to make that be there again."""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from os import lstat, scandir, utime  # bound now, since a run may simulate clocks and listings
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["absent", "file", "folder", "link", "other"]

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_FICLONE = 0x40049409
_CHUNK = 2**20


class State(NamedTuple):
    """One path at one moment. Times are in nanoseconds."""

    kind: Kind = "absent"
    mode: int = 0
    size: int = 0
    mtime: int = 0
    ctime: int = 0
    device: int = 0
    inode: int = 0
    links: int = 0
    user: int = 0
    group: int = 0
    content: str = ""  # a symbolic link's target, or where a file's bytes are kept

    def is_like(self, other: "State") -> bool:
        """Tell whether nothing seems to have changed between the two."""
        return self[:4] == other[:4] and (self.kind != "file" or self.shares_inode(other))

    def shares_inode(self, other: "State") -> bool:
        mine, theirs = (self.device, self.inode), (other.device, other.inode)
        return self.kind == other.kind == "file" and mine == theirs

    def is_copy_of(self, other: "State") -> bool:
        mine, theirs = (self.size, self.mtime), (other.size, other.mtime)
        return self.kind == other.kind == "file" and mine == theirs


ABSENT = State()


def look(path: str) -> State:
    """Return what is at `path` now, without following a symbolic link."""
    try:
        status = lstat(path)
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
        target = os.readlink(path) if kind == "link" else ""
    except (OSError, ValueError):
        return ABSENT
    return State(
        kind,
        stat.S_IMODE(status.st_mode),
        0 if kind == "folder" else status.st_size,
        *(status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino, status.st_nlink),
        *(status.st_uid, status.st_gid, target),
    )


def children(folder: str) -> Iterator[str]:
    """Yield the paths in a folder, or none if it cannot be listed."""
    with suppress(OSError), scandir(folder) as entries:
        for entry in entries:
            yield entry.path


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def draft_beside(path: str) -> str:
    """Return a free name in the same folder, from which a rename replaces `path` at once."""
    draft = os.path.join(os.path.dirname(path), f".gpudet-draft-{os.getpid()}")
    with suppress(FileNotFoundError):
        os.unlink(draft)
    return draft


def copy_whole(source: str, path: str, like: State) -> None:
    """Replace `path` by a copy of `source` with the attributes of `like`, or change nothing."""
    draft = draft_beside(path)
    try:
        with open(draft, "xb"):
            os.chmod(draft, 0o600)
        _copy_bytes(source, draft)
        with suppress(AttributeError, OSError):  # access lists are among these
            for name in os.listxattr(source):
                os.setxattr(draft, name, os.getxattr(source, name))
        set_attributes(draft, like)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def link_whole(source: str, path: str) -> None:
    """Replace `path` by a hard link to `source`, which takes no time and no room."""
    if not look(source).shares_inode(look(path)):
        os.link(source, draft := draft_beside(path))
        os.replace(draft, path)


def set_attributes(path: str, like: State) -> None:
    now = look(path)
    if (now.user, now.group) != (like.user, like.group):
        with suppress(AttributeError, OSError):
            os.chown(path, like.user, like.group, follow_symlinks=False)
    # Only its owner may do these, and others may write to it all the same.
    with suppress(PermissionError, NotImplementedError):
        if like.kind != "link" and now.mode != like.mode:
            os.chmod(path, like.mode)
        if now.mtime != like.mtime:
            utime(path, ns=(lstat(path).st_atime_ns, like.mtime), follow_symlinks=False)


def clear(path: str, wanted: State) -> None:
    """Remove what is at `path` if it is of the wrong kind. A folder that is not empty stays."""
    now = look(path)
    if now.kind == "folder" != wanted.kind:
        try:
            os.rmdir(path)
        except OSError as error:
            if wanted.kind != "absent" or error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    elif now.kind != "absent" and (
        now.kind != wanted.kind or (now.kind == "link" and now.content != wanted.content)
    ):
        os.unlink(path)


def create(path: str, wanted: State, *, may_link: bool) -> None:
    """Put `wanted` at a path that has been cleared. A folder's attributes are left for later."""
    now = look(path)
    if wanted.kind in ("folder", "link", "file"):
        os.makedirs(path if wanted.kind == "folder" else os.path.dirname(path), exist_ok=True)
    if wanted.kind == "link":
        if now.kind == "absent":
            os.symlink(wanted.content, path)
        set_attributes(path, wanted)
    elif wanted.kind == "file":
        _create_file(path, now, wanted, may_link)
        set_attributes(path, wanted)


def _create_file(path: str, now: State, wanted: State, may_link: bool) -> None:
    if not wanted.content or now.shares_inode(look(wanted.content)):
        return
    if now.shares_inode(wanted):  # in place, so that its other names and its readers follow
        # A write through a memory map need not change the time.
        if not (now.is_copy_of(wanted) and have_equal_bytes(path, wanted.content)):
            with suppress(OSError):
                os.chmod(path, now.mode | stat.S_IWUSR)
            _copy_bytes(wanted.content, path)
        return
    if may_link:
        with suppress(OSError):
            link_whole(wanted.content, path)
            return
    copy_whole(wanted.content, path, wanted)


def _copy_bytes(source: str, path: str) -> None:
    """Write over the file's own blocks, so that a full disk has room for what it held before."""
    with open(source, "rb") as old, open(path, "r+b") as new:
        if sys.platform == "linux" and not lstat(path).st_size:
            import fcntl

            with suppress(OSError):  # some file systems can share the blocks
                fcntl.ioctl(new, _FICLONE, old.fileno())
                return
        while chunk := old.read(_CHUNK):
            new.write(chunk)
        new.truncate()


def have_equal_bytes(first: str, second: str) -> bool:
    with open(first, "rb") as one, open(second, "rb") as other:
        while chunk := one.read(_CHUNK):
            if chunk != other.read(_CHUNK):
                return False
    return True
