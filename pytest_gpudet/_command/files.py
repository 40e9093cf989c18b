"""Decide whether another run is safe, and tell the user what happened to their files."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from pytest_gpudet._files.kernel import Change
from pytest_gpudet._files.states import is_within
from pytest_gpudet._program.messages import Outcome
from pytest_gpudet._values.phrases import some

if TYPE_CHECKING:
    from pytest_gpudet._files.guard import Guard

_MOST_SHOWN = 4
_LARGEST_READ = 2**26  # bytes in a file that each run has written
_WAY_OUT = "Pass --keep-files to run anyway, without restoring files between runs."


class CannotRun(Exception):
    """No further run is safe. The message says why, and what the user can do."""


class Files:
    """Guards the program's files during one audit."""

    def __init__(self, outputs: Iterable[str], *, keep: bool, undo_all: bool) -> None:
        """`outputs` are as `Guard` takes them. With `undo_all`, the first run is undone too."""
        self._outputs, self.keep, self.undoes_all = list(outputs), keep, undo_all
        self._folder = os.path.realpath(os.getcwd())
        self.guard: Guard | None = None
        self.unwatched: str | None = None  # why changes cannot be reported
        self._obstacle: str | None = None  # why no further run is safe
        self._runs = 0
        self._undo_first = self._keep_originals = self._has_refused = False

    def abandoned(self) -> Iterator[str]:
        if sys.platform == "linux":
            from pytest_gpudet._files.store import Store

            for store in Store.abandoned(self._folder):
                if store.close(keep=True):
                    yield (
                        "gpudet: an earlier audit here was interrupted. The files that its "
                        f"program changed are in {store.folder}; see the README there."
                    )

    def watch(self, refusal: str | None) -> None:
        """Start watching for changes, before the first run.

        If the kernel cannot report changes, `refusal` gives the reason.
        """
        if self.keep:
            return
        try:
            if refusal is None:
                from pytest_gpudet._files.guard import Guard

                self.guard = Guard(self._outputs, undo_all=self.undoes_all)
        except OSError as error:
            refusal = error.strerror
        self.unwatched = refusal and f"this system cannot report changes to files ({refusal})"
        if self.unwatched and self.undoes_all:
            raise CannotRun(
                f"{self.unwatched}, so a run that --steps ends early could leave a partly trained "
                f"checkpoint in place of yours.\n{_WAY_OUT}"
            )

    def allows(self, change: Change) -> bool:
        is_allowed = self.guard is None or self.guard.allows(change)
        self._has_refused |= not is_allowed
        return is_allowed

    def keep_up(self) -> None:
        if self.guard is not None:
            self.guard.others.read()

    def forbid_runs(self, why: str) -> None:
        self._obstacle = None if self.keep else f"{why}\n{_WAY_OUT}"

    def begin_run(self) -> None:
        """Restore the files that the first run found, or raise `CannotRun`."""
        if self._obstacle:
            raise CannotRun(self._obstacle)
        if self.guard is not None and self._runs:
            self.guard.begin_run()
            self._check(self.guard)

    def end_run(self, outcome: Outcome | None, *, was_interrupted: bool) -> None:
        """Undo the run, unless it is the first. Raises `CannotRun` if its outcome is unusable."""
        self._runs += 1
        is_first, guard = self._runs == 1, self.guard
        if is_first and self.unwatched:
            change = outcome.unwatched_change if outcome else "ended abruptly"
            if change:
                self.forbid_runs(f"the first run {change}, and {self.unwatched}.")
        if guard is None:
            return
        if is_first and outcome and not guard.caches:
            guard.caches, guard.results = outcome.caches, set(outcome.saved.values())
        if outcome:
            unsaved = (x for x in guard.written() if os.path.basename(x) not in guard.results)
            outcome.written = {self._name(x): digest for x in unsaved if (digest := _digest(x))}
        holds_files, is_full = guard.holds_files(), guard.is_short_of_room()
        guard.end_run()
        self._keep_originals |= is_first and (was_interrupted or is_full) and not self.undoes_all
        if self._has_refused or not is_first:
            self._check(guard)
        if was_interrupted or (outcome and outcome.trial.error is None):
            return
        is_full |= "No space left on device" in (outcome.traceback if outcome else "")
        if is_full and (holds_files or not is_first):
            self._undo_first = is_first
            raise CannotRun(
                "the program failed as the disk filled up. To restore files between runs, gpudet "
                "holds on to those that the program deletes or replaces, which takes space.\n"
                f"Free some space and try again. {_WAY_OUT}"
            )
        if occupied := guard.occupied():
            raise CannotRun(
                f"the program failed in a later run, where {self._list(occupied)} was still there, "
                "since another process has put files in it."
            )

    def _check(self, guard: "Guard") -> None:
        if guard.problems:
            reasons = self._reasons(guard.problems)
            raise CannotRun(f"the program's files cannot be restored.\n{reasons}\n{_WAY_OUT}")

    def finish(self) -> Iterator[str]:
        """Put the files in their final state, and describe what changed."""
        if (guard := self.guard) is None:
            return
        kept_in = guard.finish(undo=self._undo_first, keep_originals=self._keep_originals)
        deeds = {
            verb: [path for path, kind in guard.changes.items() if bool(kind) == (verb == "wrote")]
            for verb in ("wrote", "deleted")
        }
        if done := [f"{verb} {self._list(paths)}" for verb, paths in deeds.items() if paths]:
            ending = " The files are as its first run left them." if self._runs > 1 else ""
            if self._undo_first or self.undoes_all:
                ending = f" That was undone{', because of --steps' * self.undoes_all}."
            yield f"gpudet: the program {', and '.join(done)}.{'' if guard.problems else ending}"
        if guard.problems:
            yield f"gpudet: these files were left as they are now.\n{self._reasons(guard.problems)}"
        if kept_in:
            yield f"gpudet: the earlier versions are in {kept_in}; see the README there."

    def _reasons(self, paths: Mapping[str, str]) -> str:
        by_reason: dict[str, list[str]] = {}
        for path, why in paths.items():
            by_reason.setdefault(why, []).append(path)
        return "\n".join(f"  {self._list(alike)}: {why}." for why, alike in by_reason.items())

    def _list(self, paths: list[str]) -> str:
        """List the paths relative to the working folder, omitting what listed folders contain."""
        everything = set(paths)
        folders = {os.path.dirname(each) for each in paths}
        names = [
            self._name(path) + (os.sep if path in folders else "")
            for path in paths
            if os.path.dirname(path) not in everything
        ]
        return some(names, _MOST_SHOWN)

    def _name(self, path: str) -> str:
        name = os.path.relpath(path, self._folder) if is_within(path, self._folder) else path
        return name if name.isprintable() else ascii(name)


def _digest(path: str) -> str | None:
    with suppress(OSError):
        if os.path.getsize(path) <= _LARGEST_READ:
            return xxhash.xxh3_128_hexdigest(Path(path).read_bytes())
    return None
