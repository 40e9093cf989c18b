"""Exclusive use of devices, across every process on the machine.

Devices are taken in the order of their keys, so requests cannot deadlock. Each device has a gate,
held by whoever is next in line: a holder that wants the device again must pass the gate too, so
it cannot starve the others.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pytest_gpudet._devices.lockfile import LockFile

LENT = "GPUDET_LEASES"  # tells child processes which locks their ancestors hold
_SHORTEST_NAP, _LONGEST_NAP = 0.00005, 0.02


class LeaseError(Exception):
    pass


def default_folder() -> Path:
    """Not under TMPDIR, which differs between the CI jobs of one machine."""
    root = os.environ.get("PROGRAMDATA", "C:/ProgramData") if sys.platform == "win32" else "/tmp"
    return Path(root, "pytest-gpudet-locks")


class Leases:
    def __init__(self, folder: Path | None, timeout: float) -> None:
        self._folder = folder or default_folder()
        self._shared = folder is None
        self._timeout = timeout
        self._files: dict[str, LockFile] = {}
        self._tickets = itertools.count()

    @contextmanager
    def hold(
        self, devices: Mapping[str, str], holder: str, waiting: Callable[[str], None]
    ) -> Iterator[None]:
        """Lease `devices`, a mapping from key to name. `waiting` is told what the wait is for."""
        with ExitStack() as stack:
            lent = _lent()
            ticket = f"{os.getpid()}.{time.time_ns()}.{next(self._tickets)}"
            try:
                if self._shared and self._folder.is_symlink():
                    raise OSError("it is a symbolic link")
                for key in sorted(devices):
                    lock, gate = self._files_for(key, lent)
                    stack.callback(lock.unlock)
                    self._take(lock, gate, devices[key], waiting)
                    noted = lock.write_note(f"{ticket} process {os.getpid()}, running {holder}")
                    stack.callback(lock.write_note, "")
                    lent[str(lock.path)] = ticket if noted else ""
            except OSError as error:
                raise LeaseError(
                    f"Cannot use the lock folder {self._folder}: {error}. Name another with "
                    "--gpudet-lock-dir, or run without locks with --gpudet-lock=none."
                ) from None
            stack.callback(_set_lent, os.environ.get(LENT))
            _set_lent(json.dumps(lent))
            yield

    def lent_keys(self) -> set[str]:
        """The devices that the process which started this one holds."""
        paths = [Path(path) for path in _lent()]
        return {path.stem for path in paths if path.parent == self._folder.resolve()}

    def close(self) -> None:
        for each in self._files.values():
            each.close()

    def _files_for(self, key: str, lent: Mapping[str, str]) -> tuple[LockFile, LockFile]:
        """Borrowers take turns on a lock of their own, one level down from their lender's."""
        while _held_under(lock := self._file(f"{key}.lock"), lent.get(str(lock.path))):
            key += ".lent"
        return lock, self._file(f"{key}.gate")

    def _file(self, name: str) -> LockFile:
        if name not in self._files:
            self._files[name] = LockFile(self._folder.resolve() / name)
        return self._files[name]

    def _take(
        self, lock: LockFile, gate: LockFile, device: str, waiting: Callable[[str], None]
    ) -> None:
        note, since = None, time.monotonic()
        try:
            for file in (gate, lock):
                while not file.try_lock():
                    now = time.monotonic()
                    if note != (note := lock.read_note()):
                        since = now
                    holder = note.partition(" ")[2] or "another process"
                    if now - since >= self._timeout:
                        raise LeaseError(
                            f"Timed out after {self._timeout:g} s waiting for {device}, which is "
                            f"held by {holder}. --gpudet-lock-timeout sets the limit."
                        )
                    waiting(f"waiting for {device}, held by {holder}")
                    time.sleep(min(max((now - since) / 100, _SHORTEST_NAP), _LONGEST_NAP))
        finally:
            gate.unlock()


def _held_under(lock: LockFile, ticket: str | None) -> bool:
    """Whether the lease that an ancestor took with this ticket still stands."""
    if ticket is None or not lock.read_note().startswith(ticket):
        return False
    if lock.try_lock():  # the ancestor was killed
        lock.unlock()
        return False
    return True


def _lent() -> dict[str, str]:
    try:
        return {str(path): str(ticket) for path, ticket in json.loads(os.environ[LENT]).items()}
    except (KeyError, ValueError, AttributeError):
        return {}


def _set_lent(value: str | None) -> None:
    if value is None:
        os.environ.pop(LENT, None)
    else:
        os.environ[LENT] = value
