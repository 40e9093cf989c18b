"""Lock devices for exclusive use, across all processes on the machine.

Devices are locked in the order of their keys, so requests cannot deadlock. Each device also has a
gate lock, held by the next process in line. A holder that wants the device again must pass the gate
too, so it cannot starve the others. If the next in line does not take a free device, as after
Ctrl-Z, the others bypass the gate.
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
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.attributes import replace_variable

LENT = "GPUDET_LEASES"  # tells child processes which locks their ancestors hold
_SHORTEST_NAP, _LONGEST_NAP = 0.00005, 0.02
_GRACE = 0.2  # seconds for the next in line to take a free device


class LeaseError(Exception):
    pass


def default_folder() -> Path:
    """Return the lock folder. It is not under TMPDIR, which differs between one machine's jobs."""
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
        self,
        devices: Mapping[str, str],
        holder: str,
        waiting: Callable[[str], None],
        hand_over: Callable[[], None] = lambda: None,
    ) -> Iterator[None]:
        """Lease `devices`, a mapping from key to name.

        `waiting` is told what the wait is for. `hand_over` is called before the lease ends, if
        another process is waiting by then.
        """
        with ExitStack() as stack:
            lent, held = _lent(), {}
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
                    held[devices[key]] = lock, gate
            except OSError as error:
                raise LeaseError(
                    f"Cannot use the lock folder {self._folder}: {error}. Name another with "
                    "--gpudet-lock-dir, or run without locks with --gpudet-lock=none."
                ) from None
            stack.callback(_finish, held, hand_over)
            stack.callback(replace_variable(LENT, json.dumps(lent)))
            yield

    def lent_keys(self) -> set[str]:
        """Return the devices that the process which started this one holds."""
        paths = [Path(path) for path in _lent()]
        return {path.stem for path in paths if path.parent == self._folder.resolve()}

    def close(self) -> None:
        for each in self._files.values():
            each.close()

    def _files_for(self, key: str, lent: Mapping[str, str]) -> tuple[LockFile, LockFile]:
        """Return a device's lock files.

        Children of a holder share a separate lock among themselves.
        """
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
                    overdue = now - since >= min(_GRACE, self._timeout)
                    if file is gate and overdue and lock.try_lock():
                        return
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


def _finish(held: Mapping[str, tuple[LockFile, LockFile]], hand_over: Callable[[], None]) -> None:
    with problems.contained("check the lock files"):
        for device, (lock, _) in held.items():
            if not lock.is_intact():
                problems.listener(
                    f"The lock on {device} was broken: {lock.path} was deleted or replaced while "
                    "it was held, so another process may have used the device meanwhile."
                )
        if any(gate.is_taken() for _, gate in held.values()):
            hand_over()


def _held_under(lock: LockFile, ticket: str | None) -> bool:
    """Return True if the ancestor with this ticket still holds its lock.

    It may have been killed.
    """
    return ticket is not None and lock.read_note().startswith(ticket) and lock.is_taken()


def _lent() -> dict[str, str]:
    try:
        return {str(path): str(ticket) for path, ticket in json.loads(os.environ[LENT]).items()}
    except (KeyError, ValueError, AttributeError):
        return {}
