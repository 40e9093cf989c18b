"""Undo each run's changes to files, and finally restore those of the first run."""

import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from pytest_gpudet._files import others
from pytest_gpudet._files.kernel import Change
from pytest_gpudet._files.order import Order
from pytest_gpudet._files.snapshot import Snapshot
from pytest_gpudet._files.states import State, below, is_within, look, set_attributes
from pytest_gpudet._files.store import Store, has_room

SHARED = "another process changed it too"
_SEMAPHORES = "/dev/shm/sem."  # they are never stored data, and are closed at no fixed time
_NO_REPLACE, _EXCHANGE = 1, 2
_EVENTS = {"create": (others.CREATED,), "remove": (others.DELETED,), "attributes": ()}


class Guard:
    """Is told of each change before the program makes it.

    The first run's changes stay until a second run is needed. Later runs are undone as they end.
    Once `problems` has an entry, no further run is safe.
    """

    def __init__(self, ignored: Iterable[str], *, undo_all: bool) -> None:
        """The paths of our own outputs begin with `ignored`.

        With `undo_all`, the disk ends as it was found.
        """
        self.store, self.others = Store.create(os.getcwd()), others.Others()
        self._ignored = *ignored, "/proc/", "/sys/", _SEMAPHORES
        # Our output may go to files. The first run shares those, and must not have them undone.
        self._streams = {os.path.realpath(each) for each in ("/dev/stdout", "/dev/stderr")}
        self.held_open = set(self._streams)  # by us, or by the audit that has started this one
        self._undo_all = undo_all
        self._found = Snapshot(self.store, "originals")  # of the run in progress
        self._first = Snapshot(self.store, "after-run-1")
        self._start: dict[str, State] = {}  # the first run's paths, as each later run finds them
        self._cached = Snapshot(self.store, "originals")  # the first run's additions to caches
        self._folders: dict[str, int] = {}  # the times of the folders that the run changed
        self._first_folders: dict[str, int] = {}
        self._order = Order()
        self.is_first = True  # nothing has been undone yet
        self.caches: tuple[str, ...] = ()
        self.results: Collection[
            str
        ] = ()  # the names of files that are in no cache, wherever they are
        self.problems: dict[str, str] = {}  # why a path could not be kept or restored
        self.changes: dict[str, int] = {}  # what the first run changed, and the kind that it left

    def allows(self, change: Change) -> bool:
        """Save what a call would change. If that fails, allow only a first run that is kept."""
        if change.kind == "unknown":
            self.problems["a child process"] = "its system calls could not be read"
        elif any(is_within(x, place) for x in change.paths for place in self.store.places):
            self.problems[change.paths[0]] = "the program tried to change our copies"
            return False
        elif not all(self._is_ignored(path, change) for path in change.paths):
            try:
                self.others.read()
                self._record(change)
            except (FileNotFoundError, NotADirectoryError):
                pass  # the call will fail for the same reason
            except OSError as error:
                self.problems[change.paths[0]] = f"no copy could be kept ({error.strerror})"
            shared = self.others.changed.intersection(change.paths)
            self.problems |= {path: SHARED for path in shared if self._is_in_conflict(path)}
        return not self.problems or (self.is_first and not self._undo_all)

    def _is_ignored(self, path: str, change: Change) -> bool:
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        # Bytecode counts only where the program copies or deletes it, as part of a folder.
        folder, is_bytecode, _ = f"{path}/".partition("/__pycache__/")
        if is_bytecode and change.kind != "remove" and folder not in self._found.states:
            return True
        is_shared = self.is_first and path in self._streams
        return is_device or is_shared or f"{path}/".startswith(self._ignored)

    def _record(self, change: Change) -> None:
        """Skip a call that is sure to fail, or we might undo another process's change."""
        kind, (path, *rest), flags = change
        state, events = look(path), _EVENTS.get(kind, ())
        if kind in ("move", "link"):
            return self._record_pair(kind == "move", path, rest[0], flags)
        creates = kind == "create" or (kind == "write" and flags & os.O_CREAT)
        is_exclusive = kind == "create" or (creates and flags & os.O_EXCL)
        will_fail = is_exclusive if state.kind else not creates
        if kind == "write":
            will_fail = will_fail or state.kind not in (0, stat.S_IFREG)
            is_opened = flags & (os.O_WRONLY | os.O_RDWR)
            events = (others.CREATED,) * bool(creates) + (others.CLOSED,) * bool(is_opened)
        # Another thread may yet change a path that is the program's, so that the call succeeds.
        if not will_fail or path in self._found.states:
            self._add(path, *events)
            if kind == "write":
                self._protect(state)
                self._found.release(state.inode)
        return None

    def _record_pair(self, moves: bool, source: str, target: str, flags: int) -> None:
        is_taken = os.path.lexists(target) and (flags & _NO_REPLACE or not moves)
        if is_taken or (moves and not os.path.lexists(source)):
            return
        if not moves:
            self._add(source)  # which may now be written under its new name
            self._add(target, others.CREATED)
        elif os.lstat(source).st_dev == os.stat(os.path.dirname(target)).st_dev:
            for old, new in [(source, target), (target, source)][: 1 + bool(flags & _EXCHANGE)]:
                self._add(old, others.MOVED_FROM)
                self._add(new, others.MOVED_TO)
                self.others.follow(old, new)
                for path in below(old):
                    self.others.expect(path, becomes=(moved := new + path.removeprefix(old)))
                    self._found.add(path)
                    self._found.add(moved)
                self._found.release(look(old).inode)

    def _add(self, path: str, *events: int) -> None:
        self.others.expect(path, *events)
        if (folder := os.path.dirname(path)) not in self._found.states:
            self._folders.setdefault(folder, os.stat(folder).st_mtime_ns)
        self._found.add(path)

    def _protect(self, state: State) -> None:
        self._found.protect(state.inode)
        self._first.protect(state.inode)
        self._first.release(state.inode)

    def _find_conflicts(self) -> None:
        self.others.read()
        self.problems |= {x: SHARED for x in self.others.changed if self._is_in_conflict(x)}
        self.problems |= dict.fromkeys(self.others.moved, "another process moved it")

    def _is_in_conflict(self, path: str) -> bool:
        """Jobs share caches and lock files, so changes to those are not conflicts."""
        found = self._found.states.get(path)
        return not (found is None or look(path).is_like(found) or self._is_cached(path))

    def _is_cached(self, path: str) -> bool:
        """Return True for a path in a cache, and for the folders that lead to one."""
        if os.path.basename(path) in self.results:
            return False
        path = os.path.join(path, "")
        return path.startswith(self.caches) or any(x.startswith(path) for x in self.caches)

    def end_run(self) -> None:
        """Call this once every process of the run has ended."""
        changed = {x: now for x, y in self._found.states.items() if not y.is_like(now := look(x))}
        self.others.changed |= others.open_for_writing(changed.keys() - self.held_open)
        # inotify does not report a write from another machine, or under another name.
        sizes = self.others.sizes
        self.others.changed |= {
            x for x, y in changed.items() if sizes.get(y.inode, y.size) != y.size
        }
        self._find_conflicts()
        if self.is_first:
            results = (x for x in changed if not self._is_cached(x))
            self.changes = {path: changed[path].kind for path in sorted(results)}
            self._start = {x: look(x) for x in (*self._found.states, *self._found.twins())}
        else:
            self._undo()

    def begin_run(self) -> None:
        """Restore the files that the first run found, or add to `problems`."""
        self.problems |= dict.fromkeys(self._changed_since(), SHARED)
        if self.is_first and not self.problems:
            self._keep_first()
            self._find_conflicts()  # copying may have taken a while
        if self.is_first and not self.problems:
            self._undo_first()
        self.others.reset()

    def _changed_since(self) -> list[str]:
        changed = (path for path, state in self._start.items() if not look(path).is_like(state))
        return [x for x in changed if not (self._is_cached(x) or self._is_occupied(x))]

    def _is_occupied(self, path: str) -> bool:
        is_made = not self.is_first and self.changes.get(path) == stat.S_IFDIR
        return is_made and look(path).kind == stat.S_IFDIR

    def _keep_first(self) -> None:
        needed: Counter[int] = Counter()  # by disk, the bytes that a later run will write
        for path, state in () if self._undo_all else self._start.items():
            try:
                self._first.add(path)
                if path in self.changes and state.kind == stat.S_IFREG:
                    needed[state.inode[0]] += os.stat(path).st_blocks * 512
                    if (size := needed[state.inode[0]]) > 2**20 and not has_room(path, size):
                        self.problems[path] = "its disk has no room for a second run's copy"
            except OSError as error:
                self.problems[path] = f"no copy could be kept ({error.strerror})"
        self._first_folders = {path: look(path).mtime for path in self._folders}

    def _undo_first(self) -> None:
        self.is_first = False
        new = (path for path, state in self._found.states.items() if not state.kind)
        self._cached.states = {path: State() for path in new if self._is_cached(path)}
        self._undo(self._cached.states)
        self._start = {path: look(path) for path in self._start}

    def _undo(self, spared: Collection[str] = ()) -> None:
        paths = self._found.states.keys() - spared - self.others.changed - self.problems.keys()
        self.problems |= self._found.restore(paths, self._protect)
        _set_times(self._folders)
        if not self.problems:
            self.store.clear("originals")
        self._order.restore({path: self._found.states[path] for path in paths})
        self._found, self._folders = Snapshot(self.store, "originals"), {}

    def empty_caches(self) -> bool:
        """Undo the first run's additions to caches too, and return whether there were any."""
        paths = [path for path in self._cached.states if look(path).kind]
        self.problems |= self._cached.restore(paths, self._protect)
        self._start |= {path: look(path) for path in paths}
        self._cached.states.clear()
        return bool(paths)

    def written(self) -> Iterator[str]:
        """Yield the files that the run in progress has written, outside caches."""
        for path, found in self._found.states.items():
            is_file = (now := look(path)).kind == stat.S_IFREG
            if is_file and not (now.is_like(found) or self._is_cached(path)):
                yield path

    def holds_files(self) -> bool:
        return any(state.kind == stat.S_IFREG for state in self._found.states.values())

    def is_short_of_room(self) -> bool:
        return not all(has_room(folder) for folder in self._folders if os.path.isdir(folder))

    def occupied(self) -> list[str]:
        """Return the program's folders that remain because they contain other processes' files."""
        return [x for x in self.changes if self._is_occupied(x) and not self._is_cached(x)]

    def finish(self, *, undo: bool = False, keep_originals: bool = False) -> str | None:
        """Leave the disk as the first run did.

        Return the store if it has the only copy of a file.
        """
        edited, left = self._changed_since(), self._first.states
        if self.is_first and (undo or self._undo_all):
            self.others.changed.update(edited)
            self._undo_first()
        elif self.is_first:  # the disk is as a plain run left it
            self.problems.clear()
            left = {path: state for path, state in self._start.items() if path not in edited}
        else:
            self.problems |= dict.fromkeys(edited, SHARED)
            paths = [
                path
                for path in self._first.states.keys() - self.problems.keys()
                if look(path).is_like(self._start[path]) or self._is_occupied(path)
            ]
            self.problems |= self._first.restore(paths, self._protect)
            _set_times(self._first_folders if self._first.states else {})
        os.close(self.others.descriptor)
        is_kept = self.store.close(keep=keep_originals or bool(self.problems))
        self._order.restore({x: state for x, state in left.items() if x not in self.problems})
        return self.store.folder if is_kept else None


def _set_times(folders: dict[str, int]) -> None:
    """A program may pick its latest checkpoint by the time of its folder."""
    for folder, time in folders.items():
        if (now := look(folder)).kind == stat.S_IFDIR:
            with suppress(OSError):
                set_attributes(folder, now._replace(mtime=time))
