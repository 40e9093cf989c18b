"""Keep another pytest of ours from losing the files of the one that started it.

It repeats imports, hooks and shared fixtures whose files are still in use. What those write as they
set up may stay, since it is what the first process wrote, unless it takes the place of a backup.
What they overwrite or delete as they tear down is put back. Python's audit events tell of each
change, since the kernel's reports would take `sudo` from the tests.
"""

import enum
import os
import pickle
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedWriter, FileIO
from os import getcwd, lstat, replace  # under our own names, which a test's mocks do not reach
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from pytest_gpudet._files.states import below, look

if TYPE_CHECKING:
    from pytest_gpudet._files.kept import Kept

_JOURNAL = "overwritten"
_MOST_SAVED_SINGLY = 100  # paths, after which the journal is written only as each phase ends
# The number of arguments that are paths, and the position of the first that is a `dir_fd`.
_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), (1, 1)),
    **dict.fromkeys(("open", "os.truncate"), (1, 3)),
    **dict.fromkeys(("os.rename", "shutil.copyfile"), (2, 2)),
    "os.mkdir": (1, 2),
}
_IN_PLACE = "open", "os.truncate", "shutil.copyfile"


class Phase(enum.Enum):
    TEST = enum.auto()  # whose changes stay, as they do when it repeats
    SETUP = enum.auto()
    TEARDOWN = enum.auto()


class Overwrites:
    """Listens to this process for as long as it lives. What the process has created is not kept."""

    def __init__(self, scratch: Path) -> None:
        self._ignored = {scratch, PurePath("/dev"), PurePath("/proc")}
        self._own: set[PurePath] = set()
        self._journal, self._process, self.phase = scratch, 0, Phase.TEST
        self._kept: Kept | None = None
        self._lock, self._is_busy = threading.RLock(), False
        if os.name == "posix":
            sys.addaudithook(self._hear)

    def begin(self, folder: Path) -> None:
        """Start keeping files, and leave in `folder` what `put_back` needs."""
        self._journal, self._process, self.phase = folder / _JOURNAL, os.getpid(), Phase.SETUP

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        previous, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.save()
            self.phase = previous

    @contextmanager
    def handed_over(self) -> Iterator[None]:
        """Within the block, the parent calls `put_back`, and may take over some of our paths."""
        self.save()
        self._kept, before = None, {each: _identity(each) for each in list(self._own)}
        with self.during(Phase.TEST):
            yield
        self._own -= {path for path, was in before.items() if not was or _identity(path) != was}

    def save(self) -> None:
        if self._kept is not None and os.getpid() == self._process:
            with self._lock:
                if self.phase is Phase.SETUP and not self._is_busy:
                    self._kept.find_backups()
                with BufferedWriter(FileIO(draft := f"{self._journal}.draft", "w")) as file:
                    pickle.dump(self._kept, file)
                replace(draft, self._journal)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:  # even `id()` is one
            return
        flags = arguments[2] if event == "open" else os.O_TRUNC
        if not flags & (os.O_CREAT | os.O_TRUNC):
            return
        count, descriptors = _EVENTS[event]
        if any(each not in (None, -1) for each in arguments[descriptors:]):
            return  # as within `rmtree`, whose whole folder has been kept
        try:
            *sources, path = (PurePath(getcwd(), os.fsdecode(x)) for x in arguments[:count])
        except (TypeError, OSError):  # a descriptor, or no working folder
            return
        if sources and not _identity(sources[0]):
            return  # the call will fail
        is_copy = any(not self._is_own(each) for each in sources)
        changed = self._last_change(sources[0]) if is_copy else 0
        if event == "os.rename" and is_copy:
            self._keep(sources[0], event)
        if self._is_own(path):
            self._own -= {path} if event in ("os.remove", "os.rmdir") else set()
        elif not _identity(path) and not (self._kept and self._kept.has(_direct(path))):
            self._own |= {path} if sources or event in ("open", "os.mkdir") else set()
        elif event != "os.mkdir" and flags & os.O_TRUNC:
            self._keep(path, event, changed)

    def _is_own(self, path: PurePath) -> bool:
        if "__pycache__" in path.parts or path in self._own:
            return True
        return any(each in self._own or each in self._ignored for each in path.parents)

    def _last_change(self, source: PurePath) -> int:
        """Return when another process last changed a file, or 0 if this one has replaced it."""
        is_replaced = self._kept and self._kept.has(_direct(source))
        return 0 if is_replaced else lstat(source).st_ctime_ns

    def _keep(self, given: PurePath, event: str, source_changed: int = 0) -> None:
        """An error here stops the change, which could not have been undone."""
        if self.phase is Phase.TEST or os.getpid() != self._process:
            return
        with self._lock:
            state = look(path := os.path.realpath(given) if event in _IN_PLACE else _direct(given))
            # `TemporaryFile` opens a folder, and a lock file is empty.
            is_harmless = state.kind and not (state.kind == stat.S_IFREG and state.size)
            if self._is_busy or (event in _IN_PLACE and is_harmless):
                return
            self._is_busy = True
            try:
                from pytest_gpudet._files.kept import Kept  # filelock is slow to import

                kept = self._kept = self._kept or Kept()
                paths = [path, *(below(path) if event in ("os.rename", "shutil.rmtree") else ())]
                kept.add(paths, is_setup=self.phase is Phase.SETUP, source_changed=source_changed)
                if event in _IN_PLACE:
                    kept.protect(state)
                if kept.count <= _MOST_SAVED_SINGLY:
                    self.save()
            finally:
                self._is_busy = False


def _identity(path: PurePath) -> tuple[int, int] | None:
    """Return what changes if another process replaces or rewrites it. None: there is nothing."""
    try:
        found = lstat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, 0 if stat.S_ISDIR(found.st_mode) else found.st_mtime_ns


def _direct(path: PurePath) -> str:
    """A symbolic link is itself removed or renamed, but those above it are followed."""
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))


def put_back(folder: Path) -> str | None:
    """Restore what that process has kept so far. Return a sentence if some of it cannot be."""
    if not (journal := folder / _JOURNAL).exists():
        return None
    kept: Kept = pickle.loads(journal.read_bytes())
    problem = kept.put_back()
    journal.unlink()
    return problem
