"""A file through which a test's child processes send messages to it."""

import atexit
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_gpudet._patching.attributes import Undo, lock, replace_variable

VARIABLE = "GPUDET_CHANNEL"  # the listener's process id, and the file's path


class _Listener:
    def __init__(self, folder: Path | None) -> None:
        import tempfile

        self.descriptor, self.path = tempfile.mkstemp(prefix="gpudet-", dir=folder)
        self.pid = os.getpid()
        self.unset = replace_variable(VARIABLE, f"{self.pid} {self.path}")


_listener: _Listener | None = None


def listen(folder: Path | None = None) -> Undo:
    """Collect the messages of children that start from now on. Return a function that stops."""
    global _listener
    with lock:
        if _listener is not None and _listener.pid == os.getpid():
            return lambda: None
        _listener = _Listener(folder)
    atexit.register(_stop)
    return _stop


def _stop() -> None:
    global _listener
    if (listener := _listener) is not None and listener.pid == os.getpid():
        _listener = None
        listener.unset()
        os.close(listener.descriptor)
        with suppress(OSError):
            os.unlink(listener.path)


def in_child() -> bool:
    """Return True if an ancestor process is listening for this one's messages."""
    return os.environ.get(VARIABLE, "").partition(" ")[0] not in ("", str(os.getpid()))


def send(topic: str, message: object) -> None:
    """Send a message from a child. It is written at once, since a child may end without warning."""
    from filelock import lock_descriptor

    data = pickle.dumps((topic, message), protocol=5)
    try:
        descriptor = os.open(os.environ[VARIABLE].partition(" ")[2], os.O_WRONLY | os.O_APPEND)
    except (KeyError, FileNotFoundError):  # the child has outlived its pytest
        return
    with open(descriptor, "ab") as file:
        lock_descriptor(descriptor)  # a large message takes several writes
        file.write(data)


def receive() -> Iterator[tuple[str, Any]]:
    """Yield the messages sent since the last call. A truncated one has the topic "lost"."""
    if _listener is None or not os.lseek(_listener.descriptor, 0, os.SEEK_END):
        return
    from filelock import lock_descriptor

    messages = []
    with open(_listener.path, "r+b") as file:
        lock_descriptor(file.fileno())
        try:
            while file.peek(1):
                messages.append(pickle.load(file))
        except Exception:
            messages.append(("lost", "the child ended while it was sending it"))
        file.truncate(0)
    yield from messages
