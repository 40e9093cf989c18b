"""The files that another pytest of ours has kept, and which of them are put back."""

import filecmp
import os
import stat
from collections.abc import Sequence

from pytest_gpudet._files.snapshot import Snapshot
from pytest_gpudet._files.states import State, look
from pytest_gpudet._files.store import Store

_MOST_COMPARED = 100  # files that one setup has replaced. With more, it has built a data set


class Kept:
    def __init__(self) -> None:
        self._store = Store.create(os.getcwd())
        self._setup = Snapshot(self._store, "originals")
        self._teardown = Snapshot(self._store, "before-teardown")
        self._backups: set[str] = set()

    @property
    def count(self) -> int:
        return len(self._setup.states) + len(self._teardown.states)

    def has(self, path: str) -> bool:
        return path in self._setup.states or path in self._teardown.states

    def add(self, paths: Sequence[str], *, is_setup: bool, source_changed: int) -> None:
        """`source_changed` is the time of a file that is to be copied or moved to the first.

        The first is a backup if its source has changed since it was made, which a template has not.
        """
        for path in paths:
            (self._setup if is_setup else self._teardown).add(path)
        if is_setup and source_changed and source_changed >= self._setup.states[paths[0]].mtime:
            self._backups.update(paths)

    def protect(self, state: State) -> None:
        self._setup.protect(state.inode)
        self._teardown.protect(state.inode)

    def find_backups(self) -> None:
        """Find those that were read and written by hand: one now has what another had."""
        files = {x: state for x, state in self._setup.states.items() if state.kind == stat.S_IFREG}
        for path in files if len(files) <= _MOST_COMPARED else ():
            now = look(path)
            others = (x for x, was in files.items() if x != path and was.size == now.size > 0)
            if any(filecmp.cmp(path, self._setup.contents(x), shallow=False) for x in others):
                self._backups.add(path)

    def put_back(self) -> str | None:
        failures = self._teardown.restore(self._teardown.states, self.protect)
        failures |= self._setup.restore(self._backups, self.protect)
        if not self._store.close(keep=bool(failures)):
            return None
        (path, why), folder = min(failures.items()), self._store.folder
        return f"gpudet: a fresh process changed {path}, and {why}. It is kept in {folder}."
