"""Find the changes that no event told of, by looking at folders before and after."""

import itertools
import os
from collections import deque
from collections.abc import Iterable

from pytest_gpudet._files.caches import Exempt
from pytest_gpudet._files.states import ABSENT, State, children, look

_MOST_IN_A_FOLDER = 5000
_TOOLS = {".git", ".hg", ".idea", ".vscode", ".mypy_cache", ".ruff_cache", "node_modules"}
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


class Scan:
    """The states of at most so many paths. Shallow and small folders come first."""

    def __init__(self, exempt: Exempt, most: int) -> None:
        self._exempt, self._room = exempt, most
        self.states: dict[str, State] = {}
        self._listed: set[str] = set()  # the folders of which we know every entry
        self.crowded: set[str] = set()  # those that had too many

    def take(self, roots: Iterable[str]) -> None:
        roots = [each for each in roots if each not in self._exempt]
        self.states |= {each: look(each) for each in roots}
        pending = deque((x, True) for x in roots if self.states[x].kind == "folder")
        while pending:
            folder, is_root = pending.popleft()
            if folder in self._listed or folder in self.crowded:
                continue
            # One data set must leave room for the folders beside it.
            share = min(_MOST_IN_A_FOLDER, self._room // 2)
            paths = list(itertools.islice(children(folder), share + 1)) if share else []
            if not is_root and any(os.path.basename(x) in _ENVIRONMENTS for x in paths):
                continue
            self._room -= len(paths) // 8 if len(paths) > share else len(paths)
            if len(paths) > share or not share:
                self.crowded.add(folder)
                if not is_root:
                    continue
            else:
                self._listed.add(folder)
            for path in filter(self._is_wanted, paths):
                state = self.states[path] = look(path)
                if state.kind == "link" and is_root:  # as in `outputs -> /scratch/outputs`
                    path = os.path.realpath(path)
                    if path in self._exempt:
                        continue
                    state = self.states[path] = look(path)
                if state.kind == "folder":
                    pending.append((path, False))

    def _is_wanted(self, path: str) -> bool:
        return os.path.basename(path) not in _TOOLS and path not in self._exempt

    def earlier(self, path: str) -> State | None:
        """Return what was at a path when we last looked, or None if we did not look there."""
        if path in self.states:
            return self.states[path]
        parent = os.path.dirname(path)
        if parent in self._listed:
            return ABSENT if self._is_wanted(path) else None
        above = self.earlier(parent) if parent != path else None
        return ABSENT if above and above.kind == "absent" else None

    def changes(self, among: Iterable[str]) -> dict[str, tuple[State, State]]:
        """Return the old and new states of the paths that differ, and of what is new in them."""
        found, pending = {}, list(among)
        while pending:
            path = pending.pop()
            before, now = self.states.get(path, ABSENT), look(path)
            if not before.is_like(now):
                found[path] = before, now
            if now.kind == "folder" and (path in self._listed or before.kind != "folder"):
                new = (each for each in children(path) if each not in self.states)
                pending += filter(self._is_wanted, new)
        return found

    def update(self, path: str) -> None:
        """Take what is at a path now as the state from which to measure changes."""
        before, now = self.states.get(path, ABSENT), look(path)
        if now.kind == "folder" != before.kind:
            self._listed.add(path)
        if not before.is_like(now):
            self.states[path] = now
