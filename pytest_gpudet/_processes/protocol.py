"""How we talk to a parent process: short packets on a socket, and pickles in its folder."""

import enum
import pickle
import struct
from pathlib import Path
from typing import Any

PACKET = struct.Struct("ii")  # a `Word`, and a number


class Word(enum.IntEnum):
    # To the parent:
    IMPORT = enum.auto()  # finish the imports that are in the folder
    RUN = enum.auto()  # with any descriptor that the run is to get
    KILL = enum.auto()  # all that is left of the run
    LEAVE = enum.auto()  # let that go on after we have ended
    END = enum.auto()
    # From the parent:
    HELLO = enum.auto()  # with the kernel's listener, or else the error number
    READY = enum.auto()  # with the number of imports after which it is safe to fork
    EXITED = enum.auto()  # with the exit status of the run
    IDLE = enum.auto()  # the run's children have ended too


def import_file(folder: Path, number: int) -> Path:
    return folder / f"import-{number}"


def write(path: Path, message: object) -> None:
    (draft := path.with_suffix(".draft")).write_bytes(pickle.dumps(message, protocol=5))
    draft.replace(path)


def read(path: Path) -> Any:
    return pickle.loads(path.read_bytes())
