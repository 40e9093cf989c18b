"""Write a file atomically."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def write_json(path: Path, document: object, *, sort_keys: bool = False) -> None:
    write_text(path, json.dumps(document, indent=2, sort_keys=sort_keys, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which must not be replaced
        path.write_text(text, "utf-8")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """Keep other invocations from reading and rewriting this file meanwhile.

    The lock is on its folder, since each write replaces the file itself.
    """
    from filelock import lock_descriptor

    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Windows and NFS do not lock folders
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            lock_descriptor(descriptor)
        yield
