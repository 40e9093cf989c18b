"""How we talk to a parent process: short packets on a socket, and pickles in its folder."""

import enum
import struct
from io import BufferedWriter, FileIO
from os import replace
from pathlib import Path
from pickle import dumps, loads
from typing import Any

PACKET = struct.Struct("ii")  # a `Word`, and a number


class Word(enum.IntEnum):
    # To the parent:
    IMPORT = enum.auto()  # finish the imports that are listed in the folder
    RUN = enum.auto()  # fork a run, and give it the descriptors that come with this word
    KILL = enum.auto()  # kill the processes of the run
    LEAVE = enum.auto()  # let those processes go on after we have ended
    END = enum.auto()
    # From the parent:
    HELLO = enum.auto()  # with the listener for file changes, or else an error number
    READY = enum.auto()  # with the number of imports after which it is safe to fork
    EXITED = enum.auto()  # with the exit status of the run
    IDLE = enum.auto()  # the run's children have ended too


def import_file(folder: Path, number: int) -> Path:
    return folder / f"import-{number}"


def write(path: Path, message: object) -> None:
    """Write a file whole. Our own names for the functions bypass a running test's mocks."""
    with BufferedWriter(FileIO(draft := path.with_suffix(".draft"), "w")) as file:
        file.write(dumps(message, protocol=5))
    replace(draft, path)


def read(path: Path) -> Any:
    return loads(path.read_bytes())
