"""After a run, record the changes that no event told of, and set aside those made by others."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from pytest_gpudet._files import processes
from pytest_gpudet._files.authors import Timeline
from pytest_gpudet._files.journal import Journal
from pytest_gpudet._files.keeper import STAND_IN_TIME, alias_of
from pytest_gpudet._files.scan import Scan
from pytest_gpudet._files.states import ABSENT, State, create, look

SHARED = "another process changes it too"
_PAUSE = 0.3  # seconds with no run, in which only others can change a file
_NO_COPY = "native code or a child process changed it, and no copy of it was kept"
_UNSURE = "we cannot tell whether the program changed it, or another job in this folder"
_CROWDED = "a child process changed this folder, which has too many files to check"


class Review:
    """Settles one run, or all those of one fresh process, while the journal is locked."""

    def __init__(
        self,
        journal: Journal,
        scan: Scan,
        records: Sequence[Sequence[Any]],
        neighbours: dict[int, int | None],
    ) -> None:
        """`records` are the run's, and `neighbours` are as they were when it began."""
        self._journal, self._scan, self._neighbours = journal, scan, neighbours
        self._timeline, self._is_first = Timeline(records), journal.runs == 1
        self._touched = {each[1] for each in records if each[0] == "touched"}
        self._new: set[str] = set()  # the paths that no earlier run had changed
        self._named: dict[str, State] = {}  # by a command, each in the earliest state known
        for kind, path, fields in (each for each in records if each[0] in ("found", "named")):
            if kind == "found":
                self._new.add(path)
            else:
                self._named.setdefault(
                    path, journal.found[path] if path in self._new else State(*fields)
                )
        self._inferred_in = {os.path.dirname(each) for each in journal.inferred}
        self._has_busy_neighbour: bool | None = None
        self.unclaimed: list[str] = []  # changed meanwhile, by nothing that we know of

    def settle(self) -> None:
        journal, scan = self._journal, self._scan
        for path, state in self._named.items():
            earlier = scan.earlier(path)
            if earlier is None or (earlier.is_like(state) and not earlier.content):
                scan.states[path] = state
        for path in sorted(self._touched):
            self._check_seen(path)
        everywhere = self._is_first or journal.inferred or self._timeline.lives
        changes = scan.changes(list(scan.states) if everywhere else journal.found)
        unseen = {x: changes[x] for x in sorted(changes.keys() - self._touched - journal.theirs)}
        held = processes.held_by_others(changes if self._is_first else unseen)
        ours = self._claim({path: pair for path, pair in unseen.items() if path not in held})
        for path, (before, now) in unseen.items():
            if path in ours:
                self._adopt(path, before, now)
            elif not before.kind == now.kind == "folder":
                self._set_aside(path, quietly=path in held)
        for path in held & self._touched:
            self._set_aside(path, quietly=True)
        for path in changes.keys() - journal.found.keys():
            scan.update(path)

    def _check_seen(self, path: str) -> None:
        """Correct the record of a path that had changed unseen by the time we saw it change."""
        journal, now = self._journal, look(path)
        if (found := journal.found.get(path)) is None:
            return
        if now.mtime == STAND_IN_TIME and not now.size and found.kind == "file":
            create(path, found, may_link=True)  # the program failed to open it after all
        if path not in self._new:
            return
        earlier = self._scan.earlier(path)
        if earlier is None:
            # Outside the scan, as when native code writes a draft that Python then renames.
            is_fresh = found.kind != "absent" and self._timeline.is_during_run(found)
            is_draft = is_fresh and now.kind == "absent" and self._points_to_us(ABSENT, found)
            self._scan.states[path] = earlier = ABSENT if is_draft else found
        if earlier.is_like(found):
            return
        is_ours = found.kind in ("absent", "folder") or self._points_to_us(earlier, found)
        if self._timeline.had_children and self._is_in_made_folder(path):
            is_ours |= self._timeline.is_during_run(found)
        if is_ours and (found.kind != "absent" or self._timeline.lives):
            self._adopt(path, earlier, found)

    def _points_to_us(self, before: State, now: State) -> bool:
        return self._timeline.child_ran(now) or self._timeline.was_writing(before, now)

    def _claim(self, unseen: dict[str, tuple[State, State]]) -> set[str]:
        """Return the paths that the program changed. Folders come before what they hold."""
        ours: set[str] = set()
        for path, (before, now) in unseen.items():
            if before.kind == now.kind == "folder":
                self._check_crowded(path, now)
            elif self._is_ours(path, before, now):
                ours.add(path)
        if self._is_first and ours:
            threading.Event().wait(_PAUSE)
            ours = {path for path in ours if look(path).is_like(unseen[path][1])}
        for path in list(ours):
            while (path := os.path.dirname(path)) in unseen and path not in ours:
                ours.add(path)
        return ours

    def _is_ours(self, path: str, before: State, now: State) -> bool:
        journal, timeline = self._journal, self._timeline
        if before.links > 1 and alias_of(journal, before):
            return True
        parent = os.path.dirname(path)
        in_our_folder = self._is_in_made_folder(path)
        if not (self._is_first or path in journal.found or path in self._named or in_our_folder):
            # A later run does much as the first did, though perhaps under a name with the time.
            is_like_first = before.kind == "absent" and self._was_inferred_near(parent)
            if not is_like_first and now.kind != "absent":
                return False
        if now.kind == "absent":  # the folder that it was in has the time
            while (now := look(parent)).kind == "absent":
                parent = os.path.dirname(parent)
            if parent in self._touched and (path in self._named or path in journal.inferred):
                return bool(timeline.lives)
            if parent in self._touched and timeline.lives:  # which has changed again since
                return not self._is_in_doubt(path)
        elif now.kind == "file" and timeline.was_writing(before, now):
            return True
        elif in_our_folder and (timeline.had_children or not now.size):
            # Forked children are not metered, and what is empty took no write.
            if self._is_first:
                return not self._is_in_doubt(path)
            if path in journal.found:
                return True
        if timeline.child_ran(now, briefly=True):
            return True
        is_expected = in_our_folder or path in self._named or path in journal.inferred
        return timeline.child_ran(now) and (is_expected or not self._is_in_doubt(path))

    def _is_in_made_folder(self, path: str) -> bool:
        while (parent := os.path.dirname(path)) != path:
            if found := self._journal.found.get(path := parent):
                return found.kind == "absent"
        return False

    def _was_inferred_near(self, folder: str) -> bool:
        while self._scan.earlier(folder) == ABSENT:
            folder = os.path.dirname(folder)
        return folder in self._inferred_in

    def _is_in_doubt(self, path: str) -> bool:
        """Tell whether another job could as well have made the change. If so, no run follows."""
        if self._has_busy_neighbour is None:
            now = processes.neighbours(self._journal.roots[0])
            self._has_busy_neighbour = any(self._neighbours.get(x) != now[x] for x in now)
        if self._has_busy_neighbour and self._is_first:
            self._journal.add("lost", path, _UNSURE)
        return self._has_busy_neighbour

    def _check_crowded(self, folder: str, now: State) -> None:
        is_unchecked = folder in self._scan.crowded and self._is_first
        if is_unchecked and self._timeline.child_ran(now):
            self._journal.add("lost", folder, _CROWDED)
        elif is_unchecked:
            self.unclaimed.append(folder)

    def _adopt(self, path: str, before: State, now: State) -> None:
        journal = self._journal
        if path not in journal.inferred and not before.kind == now.kind == "folder":
            journal.add("inferred", path)
        if path in journal.found and path not in self._new:
            return
        if before.kind == "file":
            before = (before.links > 1 and alias_of(journal, before)) or before
            has_copy = look(before.content).is_copy_of(before)
            if not has_copy and now.shares_inode(before) and now.is_copy_of(before):
                before = before._replace(content="")  # only its mode has changed
            elif not has_copy:
                journal.add("lost", path, _NO_COPY)
                return
        journal.add("found", path, before)
        parent = os.path.dirname(path)
        above = self._scan.states.get(parent, ABSENT)
        if parent not in journal.found and above.kind == "folder":  # for the sake of its time
            journal.add("found", parent, above)

    def _set_aside(self, path: str, *, quietly: bool) -> None:
        """Leave a path to whoever else changed it."""
        if path in self._journal.found:
            self._journal.add("theirs", path)
            self._journal.add("lost", path, SHARED)
        elif not quietly:
            self.unclaimed.append(path)
