"""Give each later run the files that the first one found, and end with those that it left."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic  # bound now, since a run may simulate the clock
from typing import NamedTuple

from pytest_gpudet._files import handles, processes, states, watch
from pytest_gpudet._files.caches import Exempt
from pytest_gpudet._files.journal import Journal
from pytest_gpudet._files.review import SHARED, Review
from pytest_gpudet._files.scan import Scan
from pytest_gpudet._files.states import State, look
from pytest_gpudet._files.store import SMALL, Store, free_bytes, is_nearly_full

_MOST_SCANNED = 20_000
_MOST_SPARES, _LARGEST_SPARE, _SPARE_BYTES = 1000, 2**25, 2**27
_TORN = "the journal could not be written"


class CannotPutBackError(Exception):
    """No further run may be made. `paths` has the reason for each path at fault."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        super().__init__(paths)
        self.paths = dict(paths)


class Outcome(NamedTuple):
    """What the first run did to files, and what else the user should know."""

    written: list[str]
    deleted: list[str]
    unclaimed: list[str]  # changed meanwhile by something else, and left alone
    unrestored: dict[str, str]  # not as the first run left them, and why
    kept_in: str | None  # the store, if it has what is nowhere else


class Guard:
    """One process's charge of the files. A fresh process has its own, on its parent's journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._store = journal, journal.store
        with journal.locked():
            self._scan = Scan(Exempt(journal), _MOST_SCANNED)
        self._scan.take(journal.roots)
        self._watch = watch.Watch(journal)
        self._ended: dict[str, State] | None = None  # the changed paths, as the last run ended
        self._first: dict[str, State] = {}  # and as the first one did
        self._unclaimed: dict[str, None] = {}
        self._unsettled: tuple[int, dict[int, int | None]] | None = None
        self._has_put_back = self._was_cut_short = False

    @classmethod
    def begin(cls, arguments: Sequence[str], outputs: Iterable[str]) -> "Guard":
        """Take charge before a program's first run. `outputs` are ours, and are left alone."""
        folder = os.path.realpath(os.getcwd())
        journal = Journal(Store.create(folder))
        try:
            journal.create()
            with journal.locked():
                for root in dict.fromkeys([folder, *watch.paths_among(list(arguments), folder)]):
                    journal.add("root", root)
                for path in (*outputs, "/dev/stdout", "/dev/stderr"):
                    journal.add("ignored", os.path.realpath(path))
            guard = cls(journal)
            guard._keep_spares()
        except BaseException:
            journal.store.remove()
            raise
        return guard

    @property
    def folder(self) -> str:
        return self._store.folder

    def _keep_spares(self) -> None:
        """Copy what native code is likeliest to overwrite: the files named, and the newest."""
        known, roots, room = self._scan.states, set(self._journal.roots), _SPARE_BYTES
        files = [path for path, state in known.items() if state.kind == "file"]
        files.sort(key=lambda x: (x not in roots, os.path.dirname(x) not in roots, -known[x].mtime))
        for path in files[:_MOST_SPARES]:
            state = known[path]
            if state.size <= min(room, _LARGEST_SPARE) and os.access(path, os.W_OK):
                with suppress(OSError):
                    known[path] = state._replace(content=self._store.copy(path, state, "spares"))
                    room -= state.size

    @contextmanager
    def run(self, *, here: bool) -> Iterator[None]:
        """Make the block one run, in this process or in a fresh one that has its own guard."""
        journal = self._journal
        with _undisturbed(), journal.locked():
            if self._ended is not None:
                self._put_back()
            neighbours = processes.neighbours(journal.roots[0])
            self._unsettled = len(journal.records), neighbours
            journal.add("run")
            journal.add("began", monotonic())
        try:
            with ExitStack() as stack:
                if here:
                    watch.reach_children(stack)
                    stack.enter_context(self._watch.in_force())
                    stack.callback(self._release_handles)
                yield
        except KeyboardInterrupt:
            self._was_cut_short = journal.runs == 1
            raise
        finally:
            with _undisturbed(), journal.locked():
                self._settle()
        if journal.runs > 1:  # a change may have been refused, and then the run means nothing
            self._check()

    def _release_handles(self) -> None:
        with self._journal.locked():
            paths = set(self._journal.found)
        handles.release(paths)

    def _settle(self) -> None:
        if self._unsettled is None:
            return
        journal, (start, neighbours) = self._journal, self._unsettled
        self._unsettled = None
        review = Review(journal, self._scan, journal.records[start:], neighbours)
        try:
            review.settle()
        except OSError:
            journal.break_seal()
        self._unclaimed |= dict.fromkeys(review.unclaimed)
        self._ended = {path: look(path) for path in journal.found}
        if journal.runs == 1:
            self._first = self._ended
            with suppress(OSError):
                self._was_cut_short |= bool(journal.found) and is_nearly_full(journal.roots[0])

    def _check(self) -> None:
        if not self._journal.is_whole:
            raise CannotPutBackError({self.folder: _TORN} | self._journal.lost)
        if self._journal.lost:
            raise CannotPutBackError(self._journal.lost)

    def _notice_others(self) -> None:
        """What has changed since the last run ended is not the program's to take back."""
        for path, state in (self._ended or {}).items():
            now = look(path)
            if not (now.is_like(state) or now.kind == state.kind == "folder"):
                self._journal.add("theirs", path)
                self._journal.add("lost", path, SHARED)

    def _put_back(self) -> None:
        journal = self._journal
        self._notice_others()
        for path, state in journal.found.items():
            if state.kind == "file" and state.content and not look(state.content).is_copy_of(state):
                journal.add("lost", path, "native code or a child process wrote over our copy")
        self._check()
        if journal.runs == 1:
            self._keep_first()
            self._check()
        self._has_put_back = True
        failures = self._restore(journal.found, is_last=False)
        for path in journal.found:
            self._scan.update(path)
        self._ended = {path: look(path) for path in journal.found}
        for path, now in self._ended.items():
            if now.kind == "file" and now.links > 1:  # perhaps to our copy
                journal.add("linked", path, now.device, now.inode)
        for path, why in failures.items():
            journal.add("lost", path, why)
        self._check()

    def _keep_first(self) -> None:
        needed: Counter[int] = Counter()  # by disk: what the next run will write again
        for path, state in self._first.items():
            try:
                if state.size > SMALL and not state.is_copy_of(self._journal.found[path]):
                    needed[state.device] += state.size
                    if free_bytes(os.path.dirname(path)) < needed[state.device]:
                        self._journal.add("lost", path, "its disk has no room for a second run's")
                        continue
                self._journal.add("left", path, self._kept(path, state))
            except OSError as error:
                self._journal.add("lost", path, f"no copy of it could be kept ({error.strerror})")

    def _kept(self, path: str, state: State) -> State:
        """Return a state that the first run left, with its bytes in the store."""
        found = self._journal.found[path]
        if state.kind != "file":
            return state
        if not state.shares_inode(found):
            names = self._journal.by_inode.get((state.device, state.inode), ())
            is_new_name = any(x != path and look(x).shares_inode(state) for x in names)
            keep = self._store.copy if is_new_name else self._store.link
            return state._replace(content=keep(path, state, "after-run-1"))
        if not found.content or state.shares_inode(look(found.content)):
            return state._replace(content=found.content)
        if state.is_copy_of(found) and states.have_equal_bytes(path, found.content):
            return state._replace(content=found.content)
        # It will be put back in place, which would take the bytes from a link too.
        return state._replace(content=self._store.copy(path, state, "after-run-1"))

    def _restore(self, wanted: Mapping[str, State], *, is_last: bool) -> dict[str, str]:
        """Make the disk hold these states. Return the paths that could not be made to, and why."""
        journal, failures = self._journal, {}
        paths = sorted(wanted.keys() - journal.theirs, key=lambda path: path.split(os.sep))

        @contextmanager
        def trying(path: str) -> Iterator[None]:
            try:
                yield
            except OSError as error:
                failures[path] = f"it could not be written ({error.strerror})"

        for path in paths:
            if (now := look(path)).kind == "folder" and not os.access(path, os.W_OK):
                with suppress(OSError):
                    os.chmod(path, now.mode | 0o700)
        for path in filter(_is_direct, reversed(paths)):
            with trying(path):
                states.clear(path, wanted[path])
        for path in filter(_is_direct, paths):
            state = wanted[path]
            # What is written unseen must not be a link to our only copy.
            is_safe = state.size > SMALL and path not in journal.inferred
            with trying(path):
                states.create(path, state, may_link=is_last or is_safe or state.links > 1)
        for path in filter(_is_direct, reversed(paths)):
            if wanted[path].kind == "folder":
                with trying(path):
                    states.set_attributes(path, wanted[path])
        return failures

    def finish(self) -> Outcome:
        """Leave the disk as the first run did, and delete the store unless it is still needed."""
        journal, unrestored = self._journal, {}
        with _undisturbed():
            with journal.locked():
                self._settle()
                if self._has_put_back or journal.runs > 1:
                    self._notice_others()
                    # A later run may have written to a file under a name that is about to go.
                    twins = {
                        x: y for x, y in journal.found.items() if y.kind == "file" and y.links > 1
                    }
                    self._restore(twins, is_last=False)
                    unrestored = self._restore(journal.found | journal.left, is_last=True)
                    unrestored |= {x: SHARED for x in journal.theirs if x in journal.left}
            is_needed = bool(unrestored or self._was_cut_short) and self._store.prune()
            if is_needed:
                self._store.release()
            else:
                self._store.remove()
        changed = {
            path: state.kind
            for path, state in sorted(self._first.items())
            if not state.is_like(found := journal.found[path])
            and not state.kind == found.kind == "folder"
        }
        return Outcome(
            [path for path, kind in changed.items() if kind != "absent"],
            [path for path, kind in changed.items() if kind == "absent"],
            [path for path in self._unclaimed if path not in journal.lost],
            unrestored,
            self.folder if is_needed else None,
        )


def _is_direct(path: str) -> bool:
    """Where a folder has become a symbolic link, the paths below it lead to other files."""
    folder = os.path.dirname(path)
    return os.path.realpath(folder) == folder


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold back Ctrl-C and its kin until the block ends, so that files are never half put back."""
    heard: list[int] = []
    with ExitStack() as stack:
        stack.callback(lambda: signal.raise_signal(heard[0]) if heard else None)
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number is not None and signal.getsignal(number) is not None:
                    handler = signal.signal(number, lambda number, frame: heard.append(number))
                    stack.callback(signal.signal, number, handler)
        yield
