"""Keep what is at a path, just before the program changes it."""

import enum
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from os import utime  # bound now, since a run may simulate the clock

from pytest_gpudet._files.caches import Exempt
from pytest_gpudet._files.journal import Journal
from pytest_gpudet._files.scan import Scan
from pytest_gpudet._files.states import ABSENT, State, children, draft_beside, look, set_attributes
from pytest_gpudet._files.store import SMALL, copy_if_room, free_bytes

STAND_IN_TIME = 2 * 10**9  # of the empty file that takes a large one's place, until it is written
_MOST_NAMED = 200  # paths, for one command
_NAMED_BYTES = 2**28


class Change(enum.Enum):
    OVERWRITE = enum.auto()  # the file is emptied, and then written
    EDIT = enum.auto()  # it is written in place
    TIMES = enum.auto()
    MODE = enum.auto()
    NAME = enum.auto()  # it comes or goes


class RefusedError(OSError):
    """A run after the first may not make a change that could not be taken back."""


class Keeper:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._store = journal, journal.store
        self.exempt = Exempt(journal)

    def before(self, path: str, change: Change) -> None:
        """Record a change that is about to be made to a path whose folders are resolved."""
        if path not in self.exempt:
            with self._journal.locked():
                self._note(path, change)

    def before_rename(self, source: str, target: str) -> None:
        with self._journal.locked():
            pending = [(source, target)]
            while pending:
                pair = pending.pop()
                watched = [each for each in pair if each not in self.exempt]
                for path in watched:
                    self._note(path, Change.NAME)
                if watched and look(pair[0]).kind == "folder":
                    pending += [(x, pair[1] + x.removeprefix(pair[0])) for x in children(pair[0])]

    def before_command(self, paths: Iterable[str]) -> None:
        """Keep spares of what a command names, since we will not see what it does to them."""
        scan, room = Scan(self.exempt, _MOST_NAMED), _NAMED_BYTES
        scan.take(paths)
        for folder in {os.path.dirname(each) for each in scan.states} - scan.states.keys():
            scan.states[folder] = look(folder)
        with self._journal.locked():
            for path, state in scan.states.items():
                if path in self._journal.named_lately:  # a command may have changed it since
                    continue
                known = self._journal.found.get(path) or self._journal.named.get(path, ABSENT)
                if path in self._journal.found or look(known.content).is_copy_of(state):
                    state = state._replace(content=known.content)
                elif state.kind == "file" and os.access(path, os.W_OK):
                    keep = self._store.copy if state.size <= room else self._store.link
                    room -= state.size if state.size <= room else 0
                    with suppress(OSError):
                        state = state._replace(content=keep(path, state, "named"))
                self._journal.add("named", path, state)

    def _note(self, path: str, change: Change) -> None:
        journal, now = self._journal, look(path)
        writes = change in (Change.OVERWRITE, Change.EDIT)
        if now.kind == "other" or (writes and now.kind == "folder") or path in journal.theirs:
            return
        if change is not Change.MODE:  # putting it back may change its folder's time
            parent = os.path.dirname(path)
            above = look(parent)
            if above.kind == "folder" and not above.mode & stat.S_ISVTX:  # not one such as /tmp
                self._note(parent, Change.MODE)
        if path not in journal.touched:
            journal.add("touched", path)
        try:
            if path not in journal.found:
                journal.add("found", path, self._keep(path, now))
            if now.kind == "file" and (writes or change is Change.TIMES):
                self._unshare(path, change)
        except OSError as error:
            journal.add("lost", path, f"no copy of it could be kept ({error.strerror})")
        if journal.runs > 1 and (path in journal.lost or not journal.is_whole):
            raise RefusedError(f"gpudet could not keep a copy of {path}")

    def _keep(self, path: str, now: State) -> State:
        if now.kind != "file":
            return now
        if now.links > 1 and (alias := alias_of(self._journal, now)):
            return alias
        if now.size <= SMALL and now.links == 1:
            with suppress(OSError):
                return now._replace(content=self._store.copy(path, now, "originals"))
        # A link would hold room that the program needs for the file's next version.
        is_tight = now.size > SMALL and free_bytes(os.path.dirname(path)) < now.size
        keep = self._store.copy if is_tight else self._store.link
        return now._replace(content=keep(path, now, "originals"))

    def _unshare(self, path: str, change: Change) -> None:
        """Keep a write from reaching the links that we hold to the same file."""
        journal, now = self._journal, look(path)
        if now.links == 1:
            return
        paths = journal.by_inode.get((now.device, now.inode), ())
        states = (table.get(x, ABSENT) for x in paths for table in (journal.found, journal.left))
        held = {each.content for each in states if look(each.content).shares_inode(now)}
        if held and change is Change.OVERWRITE and now.links == len(held) + 1:
            with suppress(OSError):
                _stand_in(path, now)
                return
        for kept in held:
            copy_if_room(path, kept, now)


def alias_of(journal: Journal, state: State) -> State | None:
    """Return what was found under another name of the same file, which may be changed by now."""
    others = (journal.found.get(x) for x in journal.by_inode.get((state.device, state.inode), ()))
    return next((x for x in others if x and x.links > 1 and x.shares_inode(state)), None)


def _stand_in(path: str, state: State) -> None:
    """Give the program an empty file to overwrite, so that the large one need not be copied."""
    if not os.access(path, os.W_OK):
        raise PermissionError
    draft = draft_beside(path)
    open(draft, "x").close()
    set_attributes(draft, state)
    utime(draft, ns=(STAND_IN_TIME, STAND_IN_TIME))
    os.replace(draft, path)
