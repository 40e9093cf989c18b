"""Find the program's files that another process changes during a run.

inotify reports every change in a folder, but not who made it. We know each call of the program
beforehand, so an event that none of those calls accounts for is another process's.
"""

import ctypes
import glob
import os
import stat
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pytest_gpudet._files.states import look

CLOSED, MOVED_FROM, MOVED_TO, CREATED, DELETED = 0x8, 0x40, 0x80, 0x100, 0x200
# Writes are of no interest, but they keep the kernel from merging two closes into one event.
_WRITTEN, _MOVED_ITSELF, _OVERFLOW = 0x2, 0x800, 0x4000
_ADD = 0x20000000 | 0x1000000  # IN_MASK_ADD and IN_ONLYDIR
_EVENTS = CLOSED | MOVED_FROM | MOVED_TO | CREATED | DELETED | _WRITTEN | _MOVED_ITSELF
_GRACE = 0.05  # seconds for an `open` that we have let through to take place
_Entry = tuple[int, bytes]  # a folder's watch and a name in it, which outlast a move of the folder


class Others:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = self._checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self.changed: set[str] = set()
        self.moved: set[str] = set()  # folders with the program's files in them
        self.sizes: dict[tuple[int, int], int] = {}  # by inode, as the program closed each file
        self._paths: defaultdict[_Entry, set[str]] = defaultdict(set)
        self._expected: Counter[tuple[_Entry, int]] = Counter()
        self._folders: dict[int, str] = {}  # by their watches
        self._half_closed: dict[_Entry, float] = {}  # opened more often than closed, since when

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}")
        return result

    def reset(self) -> None:
        self.read()
        for known in self.changed, self.sizes, self._paths, self._expected, self._folders:
            known.clear()

    def _watch(self, folder: str, events: int) -> int:
        call = self._libc.inotify_add_watch
        watch = self._checked(call(self.descriptor, os.fsencode(folder), events | _ADD))
        if self._folders.get(watch) != folder:
            self._folders[watch] = folder
            for above in Path(folder).parents[:1]:
                with suppress(PermissionError):
                    self._watch(str(above), _MOVED_ITSELF)
        return watch

    def _entry(self, path: str) -> _Entry:
        return self._watch(os.path.dirname(path), _EVENTS), os.fsencode(os.path.basename(path))

    def expect(self, path: str, *events: int, becomes: str | None = None) -> None:
        """Watch a path, at which the program is about to cause these events."""
        entry, state = self._entry(path), look(path)
        self._paths[entry] |= {path, becomes or path}
        self._expected.update((entry, event) for event in events)
        self.sizes.pop(state.inode, None)
        if entry in self._half_closed:
            self._half_closed[entry] = time.monotonic()
        if MOVED_FROM in events and state.kind == stat.S_IFDIR:
            self._expected[(self._watch(path, _MOVED_ITSELF), b""), _MOVED_ITSELF] += 1

    def follow(self, source: str, target: str) -> None:
        """A file that is renamed while it is open will be closed under its new name."""
        is_open = self._expected[self._entry(source), CLOSED]
        self._expected[self._entry(target), CLOSED] += is_open

    def read(self) -> None:
        """Take the events that are waiting."""
        with suppress(BlockingIOError):
            while data := os.read(self.descriptor, 2**16):
                offset = 0
                while offset < len(data):
                    watch, mask, _, size = struct.unpack_from("iIII", data, offset)
                    name, offset = data[offset + 16 : offset + 16 + size], offset + 16 + size
                    self._note((watch, name.rstrip(b"\0")), mask)
        # Two consecutive closes arrive as one event. Drop the second, or it could mask another
        # process's.
        for entry in [x for x, at in self._half_closed.items() if time.monotonic() > at + _GRACE]:
            if not open_for_writing(self._paths[entry]):
                del self._expected[entry, CLOSED]
            del self._half_closed[entry]

    def _note(self, entry: _Entry, mask: int) -> None:
        event = mask & _EVENTS
        if mask & _OVERFLOW:  # events were dropped, so nothing is certain
            self.changed.update(*self._paths.values())
        elif self._expected[entry, event]:
            self._expected[entry, event] -= 1
            if event == CLOSED and self._expected[entry, event]:
                self._half_closed[entry] = time.monotonic()
            elif event == CLOSED and len(paths := self._paths[entry]) == 1:
                state = look(*paths)
                self.sizes[state.inode] = state.size
        elif event == _MOVED_ITSELF and entry[0] in self._folders:
            self.moved.add(self._folders[entry[0]])
            self.changed.update(*self._paths.values())
        elif event != _WRITTEN:
            self.changed.update(self._paths.get(entry, ()))


def open_for_writing(paths: Collection[str]) -> set[str]:
    """Return those of the paths that any process has open for writing."""
    found = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*") if paths else ():
        with suppress(OSError):
            if (path := os.readlink(link)) in paths and os.lstat(link).st_mode & stat.S_IWUSR:
                found.add(path)
    return found
