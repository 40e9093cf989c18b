"""Keep the files that another pytest of ours overwrites or deletes, so that they can be put back.

It repeats the imports, hooks and shared fixtures whose files its parent is still using. A fixture
that backs up a file would then overwrite the only backup. Python's audit events tell of each
change, since the kernel's reports would take `sudo` from the tests.
"""

import os
import pickle
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from os import getcwd, lstat  # under our own names, which a test's mocks do not reach
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from pytest_gpudet._files.states import below, look

if TYPE_CHECKING:
    from pytest_gpudet._files.snapshot import Snapshot

_JOURNAL = "overwritten"
_MOST_SAVED_SINGLY = 100  # paths, after which the journal is written only as each block ends
# The number of arguments that are paths, and the position of the first that is a `dir_fd`.
_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), (1, 1)),
    **dict.fromkeys(("open", "os.truncate"), (1, 3)),
    "os.mkdir": (1, 2),
    "os.rename": (2, 2),
}


class Overwrites:
    """Listens to this process for as long as it lives. What the process has created is not kept."""

    def __init__(self, scratch: Path) -> None:
        self._own = {scratch, PurePath("/dev"), PurePath("/proc")}
        self._journal, self._process = scratch, 0
        self._snapshot: Snapshot | None = None
        self._lock, self._is_busy, self._is_keeping = threading.RLock(), False, False
        if os.name == "posix":
            sys.addaudithook(self._hear)

    def begin(self, folder: Path) -> None:
        """Start keeping files, and leave in `folder` what `put_back` needs."""
        self._journal, self._process, self._is_keeping = folder / _JOURNAL, os.getpid(), True

    @contextmanager
    def handed_over(self) -> Iterator[None]:
        """Within the block, the parent calls `put_back`."""
        self.save()
        self._snapshot = None
        with self.keeping(False):
            yield

    @contextmanager
    def keeping(self, is_keeping: bool) -> Iterator[None]:
        previous, self._is_keeping = self._is_keeping, is_keeping
        try:
            yield
        finally:
            self._is_keeping = previous
            self.save()

    def save(self) -> None:
        if self._snapshot is not None and os.getpid() == self._process:
            with self._lock:
                (draft := self._journal.with_suffix(".draft")).write_bytes(
                    pickle.dumps(self._snapshot)
                )
                draft.replace(self._journal)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (
            event == "open" and not arguments[2] & (os.O_CREAT | os.O_TRUNC)
        ):
            return
        count, descriptors = _EVENTS[event]
        if any(each not in (None, -1) for each in arguments[descriptors:]):
            return  # as within `rmtree`, whose whole folder has been kept
        for given in arguments[:count]:
            try:
                path = PurePath(getcwd(), os.fsdecode(given))
            except (TypeError, OSError):  # a descriptor, or no working folder
                continue
            is_spared = event == "os.mkdir" or (event == "open" and not arguments[2] & os.O_TRUNC)
            self._note(path, event, is_spared)

    def _note(self, path: PurePath, event: str, is_spared: bool) -> None:
        if "__pycache__" in path.parts or not self._own.isdisjoint(path.parents):
            return
        try:
            lstat(path)
        except (OSError, ValueError):
            if not (self._snapshot and str(path) in self._snapshot.states):
                self._own.add(path)
            return
        if path in self._own:
            self._own -= {path} if event in ("os.remove", "os.rmdir") else set()
        elif self._is_keeping and not is_spared and os.getpid() == self._process:
            with self._lock:
                if not self._is_busy:
                    self._is_busy = True
                    try:
                        self._keep(path, event)
                    finally:
                        self._is_busy = False

    def _keep(self, given: PurePath, event: str) -> None:
        """An error here stops the change, which could not have been undone."""
        is_in_place = event in ("open", "os.truncate")
        state = look(path := os.path.realpath(given) if is_in_place else _direct(given))
        if is_in_place and not (state.kind == stat.S_IFREG and state.size):
            return  # `TemporaryFile` opens a folder
        if self._snapshot is None:
            from pytest_gpudet._files.snapshot import Snapshot  # filelock is slow to import
            from pytest_gpudet._files.store import Store

            self._snapshot = Snapshot(Store.create(getcwd()), "originals")
        self._snapshot.add(path)
        for each in below(path) if event in ("os.rename", "shutil.rmtree") else ():
            self._snapshot.add(each)
        if is_in_place:
            self._snapshot.protect(state.inode)
        if len(self._snapshot.states) <= _MOST_SAVED_SINGLY:
            self.save()


def _direct(path: PurePath) -> str:
    """A symbolic link is itself removed or renamed, but those above it are followed."""
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))


def put_back(folder: Path) -> str | None:
    """Restore what that process has kept so far. Return a sentence if some of it cannot be."""
    if not (journal := folder / _JOURNAL).exists():
        return None
    snapshot: Snapshot = pickle.loads(journal.read_bytes())
    failures = snapshot.restore(snapshot.states, lambda state: None)
    journal.unlink()
    if not snapshot.store.close(keep=bool(failures)):
        return None
    (path, why), kept = min(failures.items()), snapshot.store.folder
    return f"gpudet: a fresh process changed {path}, and {why}. The earlier version is in {kept}."
