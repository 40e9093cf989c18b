"""Save the contents of a set of paths, and restore them."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pytest_gpudet._files.states import State, copy_bytes, is_direct, look, set_attributes
from pytest_gpudet._files.store import Store, has_room

_SMALL = 2**20  # bytes; a larger file is kept on its own disk
_MOST_RELEASED = 2**28  # bytes that are copied in one run only to give up their links


@dataclass
class _File:
    """A file is kept as a hard link, which is free. It is copied only before a write in place."""

    state: State
    contents: str  # the link or the copy, under the file's full path
    link: str | None = None  # to the file's own inode, to preserve its other hard links


class Snapshot:
    def __init__(self, store: Store, shelf: str) -> None:
        self._store, self._shelf = store, shelf
        self.states: dict[str, State] = {}
        self._files: dict[str, _File] = {}
        self._linked: dict[tuple[int, int], _File] = {}
        self._released = 0  # bytes

    def add(self, path: str) -> None:
        """Keep what is at `path`, unless it is kept already. Raises `OSError` if it cannot be."""
        if path in self.states:
            return
        if (state := look(path)).kind == stat.S_IFREG:
            self._files[path] = self._linked.get(state.inode) or self._keep(path, state)
            state = self._files[path].state  # it may have changed since, under another name
        self.states[path] = state

    def _keep(self, path: str, state: State) -> _File:
        is_small = state.size <= _SMALL and state.links == 1
        place = self._store.folder if is_small else self._store.on_disk_of(path)
        file = _File(state, f"{place}/{self._shelf}{path}")
        os.makedirs(os.path.dirname(file.contents), exist_ok=True)
        try:
            os.link(path, file.contents)
        except OSError:
            _copy(path, file.contents, state)
        else:
            file.link, self._linked[state.inode] = file.contents, file
        return file

    def contents(self, path: str) -> str:
        """Return where a regular file is kept."""
        return self._files[path].contents

    def protect(self, inode: tuple[int, int]) -> None:
        """Copy a file that is kept only as a link, since it is about to be written in place."""
        if (file := self._linked.get(inode)) and file.link == file.contents:
            link = f"{os.path.dirname(file.contents)}/.gpudet-inode-{inode[1]}"
            if not os.path.lexists(link):
                os.link(file.contents, link)
            _copy(link, file.contents, file.state)
            file.link = link

    def release(self, inode: tuple[int, int]) -> None:
        """Keep a file that the program can still see as a copy, since gzip refuses a linked one."""
        file = self._linked.get(inode)
        if not file or file.state.links > 1 or file.state.owner != (os.getuid(), os.getgid()):
            return  # a copy could not take its place
        if file.link == file.contents:
            if self._released + file.state.size > _MOST_RELEASED:
                return
            self._released += file.state.size
        with suppress(OSError):  # the link then still serves
            self.protect(inode)
            os.unlink(str(file.link))
            file.link = None
            del self._linked[inode]  # a new file may get its number

    def twins(self) -> Iterator[str]:
        """Yield a stable path for each file that has several hard links, some perhaps unknown."""
        for (_, number), file in self._linked.items():
            if file.link and file.state.links > 1:
                os.link(file.link, name := f"{self._store.on_disk_of(file.link)}/twin-{number}")
                yield name

    def restore(self, paths: Collection[str], protect: Callable[[State], None]) -> dict[str, str]:
        """Restore these paths, and return the reason for each failure. No folder is emptied."""
        failures, ordered = {}, sorted(paths, key=lambda path: path.split(os.sep))

        @contextmanager
        def trying(path: str) -> Iterator[None]:
            try:
                yield
            except OSError as error:
                failures[path] = f"it could not be restored ({error.strerror})"

        for path in filter(is_direct, ordered):
            if (now := look(path)).kind == stat.S_IFDIR and not os.access(path, os.W_OK | os.X_OK):
                set_attributes(path, now._replace(mode=now.mode | stat.S_IRWXU))
        for path in filter(is_direct, reversed(ordered)):
            with trying(path):
                _clear(path, self.states[path])
        for path in filter(is_direct, ordered):
            with trying(path):
                self._create(path, protect)
        for path in filter(is_direct, reversed(ordered)):
            if self.states[path].kind and path not in failures:
                with trying(path):
                    set_attributes(path, self.states[path])
        return failures

    def _create(self, path: str, protect: Callable[[State], None]) -> None:
        wanted, now = self.states[path], look(path)
        if file := self._files.get(path):
            inode = file.link or (path if now.inode == wanted.inode else None)
            if inode is None:
                return _copy(file.contents, path, wanted)
            if inode != file.contents:
                protect(wanted)
                copy_bytes(file.contents, inode)
            if now.inode != wanted.inode:
                with _replacing(path) as draft:
                    os.link(inode, draft)
        elif wanted.kind == stat.S_IFDIR:
            os.makedirs(path, exist_ok=True)
        elif wanted.target and not now.kind:
            os.symlink(wanted.target, path)
        elif wanted.kind and not now.kind:  # a named pipe or a socket
            os.mknod(path, wanted.mode)
        return None


def _clear(path: str, wanted: State) -> None:
    now = look(path)
    if now.kind == stat.S_IFDIR != wanted.kind:
        if wanted.kind or not os.listdir(path):
            os.rmdir(path)
    elif now.kind and (now.kind, now.target) != (wanted.kind, wanted.target):
        os.unlink(path)


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Yield a name to write to, which then replaces `path` atomically."""
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    draft = f"{folder}/.gpudet-draft-{os.getpid()}"
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _copy(source: str, path: str, state: State) -> None:
    with _replacing(path) as draft:
        if state.size > _SMALL and not has_room(
            os.path.dirname(path), os.stat(source).st_blocks * 512
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        copy_bytes(source, draft)
        set_attributes(draft, state)
