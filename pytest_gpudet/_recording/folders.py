"""A folder of stored traces: one file for each test or rank, and one that marks it as ours."""

import json
import os
import re
from itertools import count, takewhile
from pathlib import Path

import xxhash

from pytest_gpudet._recording.store import (
    FORMAT,
    TraceError,
    read_header,
    refuse_pointer,
    require_format,
)

MARKER = "gpudet-traces.json"
_SUFFIX = ".trace"


class Folder:
    def __init__(self, path: Path, base_seed: int) -> None:
        self.path, self.base_seed = path, base_seed

    @classmethod
    def open(cls, path: Path) -> "Folder":
        """Raises `TraceError` unless it is one that we have written."""
        marker = path / MARKER
        if not path.is_dir():
            raise TraceError(f"there is no folder {path}")
        if not marker.is_file():
            raise TraceError(f"{path} holds no traces: it has no {MARKER}")
        try:
            refuse_pointer(text := marker.read_bytes(), marker)
            fields = json.loads(text)
            require_format(fields["format"], marker)
            if type(seed := fields["seed"]) is not int or not 0 <= seed < 2**32:
                raise ValueError
        except OSError as error:
            raise TraceError(f"cannot read {marker}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise TraceError(f"{marker} is damaged") from None
        return cls(path, seed)

    @classmethod
    def claim(cls, path: Path, base_seed: int | None) -> "Folder":
        """Makes the folder, or takes one that is empty or ours. Ranks may all do this at once.

        Without a seed, it keeps the one that it has. A new one gets 0, so that two can be compared.
        """
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = [each for each in os.listdir(path) if not each.startswith(f".{MARKER}.")]
            if MARKER in names:
                found = cls.open(path)
                if base_seed in (None, found.base_seed):
                    return found
            elif names and not (path / MARKER).exists():
                raise TraceError(f"{path} has other files, and no {MARKER}. Name a new folder")
            draft = path / f".{MARKER}.{os.urandom(6).hex()}"
            draft.write_text(json.dumps({"format": FORMAT, "seed": base_seed or 0}) + "\n")
            draft.replace(path / MARKER)
        except OSError as error:
            raise TraceError(f"cannot write to {path}: {error.strerror}") from None
        return cls(path, base_seed or 0)

    def file_for(self, name: str) -> Path:
        """Names a test's file. Only a digest of its parameters is in that name."""
        words = re.sub(r"[^A-Za-z0-9_]+", "-", name.partition("[")[0])[-80:].strip("-")
        digest = xxhash.xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))
        return self.path / f"{words}.{digest}{_SUFFIX}"

    def files(self) -> list[Path]:
        """Returns what `file_for` gives for each test that has a trace."""
        names = (each.name for each in self.path.iterdir() if each.suffix == _SUFFIX)
        return sorted({self.path / re.sub(r"\.rank\d+\.", ".", name) for name in names})


def file_of_rank(file: Path, rank: int) -> Path:
    """Rank 0 has the test's own file, whose header says how many ranks there are."""
    return file.with_suffix(f".rank{rank}{_SUFFIX}") if rank else file


def files_of_ranks(file: Path) -> list[Path]:
    """Returns the traces of all the ranks of a test, which are none if it has no trace."""
    if not file.exists():  # in format 1, the file of rank 0 has a number too
        files = (file.with_suffix(f".rank{rank}{_SUFFIX}") for rank in count())
        return list(takewhile(Path.exists, files))
    found = [file]
    for rank in range(1, ranks := read_header(file).ranks):
        found.append(other := file_of_rank(file, rank))
        if not other.exists() or read_header(other).ranks != ranks:
            raise TraceError(f"{file.parent} lacks the trace of rank {rank}, of {ranks} ranks")
    return found
