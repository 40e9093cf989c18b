"""End a run's hold on its files, as the end of a process would."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Container
from contextlib import suppress

from pytest_gpudet._files.processes import open_for_writing

# What has more to write than a buffer holds, outermost first: the module, class and last call.
_WRITERS = (
    ("tensorboard.summary.writer.event_file_writer", "EventFileWriter", "flush"),
    ("tensorboardX.event_file_writer", "EventFileWriter", "flush"),
    ("logging.handlers", "MemoryHandler", "flush"),
    ("shelve", "Shelf", "close"),
    ("h5py", "File", "close"),
    ("sqlite3", "Connection", "close"),
    ("zipfile", "ZipFile", "close"),
    ("io", "TextIOWrapper", "flush"),
    ("io", "BufferedWriter", "flush"),
    ("gzip", "GzipFile", "close"),
    ("bz2", "BZ2File", "close"),
    ("lzma", "LZMAFile", "close"),
)


def release(paths: Container[str]) -> None:
    """Write out what a run left in buffers, and send what it still writes to `paths` nowhere."""

    def held() -> list[int]:
        return [number for number, path in open_for_writing("self") if number > 2 and path in paths]

    # Some open their files for each write, and only Linux lists what is open.
    reopens = any(each in sys.modules for each in (_WRITERS[0][0], "dbm.dumb"))
    if held() or reopens or sys.platform != "linux":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            _finish_writers()
    for number in held():
        with open(os.devnull, "r+b") as nowhere:
            os.dup2(nowhere.fileno(), number, inheritable=False)


def _finish_writers() -> None:
    rows = [(getattr(sys.modules.get(module), name, None), call) for module, name, call in _WRITERS]
    rows += [(io.BufferedWriter, "flush"), (io.BufferedRandom, "flush")]
    kinds = tuple(kind for kind, _ in rows if isinstance(kind, type))
    # By `type`, since `isinstance` would wake lazy proxies.
    writers = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    for kind, call in rows:
        for writer in writers:
            if isinstance(kind, type) and isinstance(writer, kind):
                with suppress(Exception):
                    if call == "flush" or not _only_reads(writer):
                        getattr(writer, call)()


def _only_reads(writer: object) -> bool:
    """The run's values may yet be read from it."""
    if isinstance(writer, io.IOBase):
        return not writer.writable()
    return getattr(writer, "mode", None) == "r"
