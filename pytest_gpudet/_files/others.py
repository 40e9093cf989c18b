"""Find the program's files that another process changes during a run.

inotify reports every change in a folder, but not who made it. We know each call of the program
beforehand, so an event that none of those calls accounts for is another process's.
"""

import ctypes
import glob
import os
import stat
import struct
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress

CLOSED, MOVED_FROM, MOVED_TO, CREATED, DELETED = 0x8, 0x40, 0x80, 0x100, 0x200
# Writes are of no interest, but they keep the kernel from merging two closes into one event.
_WRITTEN, _OVERFLOW = 0x2, 0x4000
_EVENTS = CLOSED | MOVED_FROM | MOVED_TO | CREATED | DELETED | _WRITTEN
_Entry = tuple[int, bytes]  # a folder's watch and a name in it, which outlast a move of the folder


class Others:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = self._checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self.changed: set[str] = set()
        self._paths: defaultdict[_Entry, set[str]] = defaultdict(set)
        self._expected: Counter[tuple[_Entry, int]] = Counter()

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}")
        return result

    def reset(self) -> None:
        self.read()
        for known in self.changed, self._paths, self._expected:
            known.clear()

    def _entry(self, path: str) -> _Entry:
        folder, name = os.path.split(os.fsencode(path))
        return self._checked(self._libc.inotify_add_watch(self.descriptor, folder, _EVENTS)), name

    def expect(self, path: str, *events: int, becomes: str | None = None) -> None:
        """Watch a path, at which the program is about to cause these events."""
        entry = self._entry(path)
        self._paths[entry] |= {path, becomes or path}
        self._expected.update((entry, event) for event in events)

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

    def _note(self, entry: _Entry, mask: int) -> None:
        if mask & _OVERFLOW:  # events were dropped, so nothing is certain
            self.changed.update(*self._paths.values())
        elif self._expected[entry, mask & _EVENTS]:
            self._expected[entry, mask & _EVENTS] -= 1
        elif not mask & _WRITTEN:
            self.changed.update(self._paths.get(entry, ()))


def open_for_writing(paths: Collection[str]) -> set[str]:
    """Return those of the paths that any process has open for writing."""
    found = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*") if paths else ():
        with suppress(OSError):
            if (path := os.readlink(link)) in paths and os.lstat(link).st_mode & stat.S_IWUSR:
                found.add(path)
    return found
