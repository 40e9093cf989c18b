"""The record of a program's changes, which all its processes share. Each is written beforehand."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pytest_gpudet._files.states import State
from pytest_gpudet._files.store import Store, lock, unlock

VARIABLE = "GPUDET_JOURNAL"  # the folder of the store


class Journal:
    """A file of JSON lines, and what they add up to. Read and add only within `locked`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._path, self._seal = store.path("journal"), store.path("journal-is-whole")
        self._offset = 0
        self.records: list[list[Any]] = []
        self.runs = 0
        self.roots: list[str] = []  # the working folder, and the paths among the arguments
        self.ignored: set[str] = set()  # our outputs, and libraries' temporary files
        self.found: dict[str, State] = {}  # each path that any run changed, as run 1 found it
        self.left: dict[str, State] = {}  # and as run 1 left it
        self.by_inode: dict[tuple[int, int], set[str]] = {}  # the files among those
        self.named: dict[str, State] = {}  # by a child's command, as they were before it ran
        self.named_lately: set[str] = set()  # in the latest run
        self.inferred: set[str] = set()  # changed unseen, at a time that points to the program
        self.lost: dict[str, str] = {}  # what cannot be put back, and why
        self.theirs: set[str] = set()  # what others have changed
        self.touched: set[str] = set()  # by the latest run

    def create(self) -> None:
        for path in (self._path, self._seal):
            open(path, "x").close()

    @property
    def is_whole(self) -> bool:
        return os.path.exists(self._seal)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take in what other threads and processes have added, and keep them waiting."""
        with open(self._path, "r+b", buffering=0) as file:
            lock(file)
            try:
                file.seek(self._offset)
                *lines, torn = file.readall().split(b"\n")
                for line in lines:
                    self._apply(json.loads(line))
                    self._offset += len(line) + 1
                if torn:  # its writer was killed, and so never made the change
                    file.truncate(self._offset)
                self._file = file
                yield
            finally:
                unlock(file)

    def add(self, *record: object) -> None:
        """Append a record. On a full disk it holds in this process only, and the seal breaks."""
        line = json.dumps(record).encode() + b"\n"
        self._apply(json.loads(line))
        with suppress(OSError):
            self._file.seek(self._offset)
            if self._file.write(line) == len(line):
                self._offset += len(line)
                return
        self.break_seal()

    def break_seal(self) -> None:
        """Tell every process that a change went unrecorded. This takes no room on the disk."""
        with suppress(OSError):
            os.unlink(self._seal)

    def _apply(self, record: list[Any]) -> None:
        self.records.append(record)
        match record:
            case ["run"]:
                self.runs, self.touched, self.named_lately = self.runs + 1, set(), set()
            case ["root", path]:
                self.roots.append(path)
            case ["named", path, fields]:
                self.named[path] = State(*fields)
                self.named_lately.add(path)
            case ["linked", path, device, inode]:
                self.by_inode.setdefault((device, inode), set()).add(path)
            case ["found" | "left" as kind, path, fields]:
                getattr(self, kind)[path] = state = State(*fields)
                if state.kind == "file":
                    self.by_inode.setdefault((state.device, state.inode), set()).add(path)
            case ["lost", path, why]:
                self.lost.setdefault(path, why)
            case ["ignored" | "inferred" | "theirs" | "touched" as kind, path]:
                getattr(self, kind).add(path)
