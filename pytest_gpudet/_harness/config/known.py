"""The file of known offenders: a test's name on each line, and comments after `#`."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_gpudet._report.words import printable
from pytest_gpudet._values.files import updating, write_text

_HEAD = "# Tests whose runs are known to differ. --gpudet-known xfails them.\n"
_NAME = re.compile(r"[^\[\"']+::\w")


class KnownError(Exception):
    pass


class Known:
    def __init__(self, text: str = "") -> None:
        lines = re.split(r"\r\n|[\r\n]", text.replace("\ufeff", ""))
        self._names = {name for line in lines for name in _readings(line)}

    def __contains__(self, name: object) -> bool:
        return _normal(str(name)) in self._names


def read(path: Path) -> str:
    """Read the file with its line ends and byte order mark, which an update keeps."""
    try:
        text = path.read_bytes().decode("utf-8")
    except OSError as error:
        raise KnownError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise KnownError(f"{path} is not UTF-8 (at byte {error.start}); save it as that") from None
    if "\0" in text:
        raise KnownError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as that")
    return text


def check_is_list(path: Path, text: str) -> None:
    """Refuse to update a file that names no test, as a test module given by mistake does not."""
    lines = (each.strip() for each in text.replace("\ufeff", "").splitlines())
    entries = [each for each in lines if each and not each.startswith("#")]
    if entries and (path.suffix == ".py" or not any(_NAME.match(each) for each in entries)):
        raise KnownError(f"{path} is not a list of tests, so it was left as it is")


def update(path: Path, comments: Mapping[str, str]) -> int:
    """Append the tests that are not yet listed, and return their number."""
    with updating(path):
        text = read(path) if path.exists() else _HEAD
        known, newline = Known(text), (re.findall(r"\r\n|[\r\n]", text) or ["\n"])[0]
        lines = [
            printable(f"{name}  # {' '.join(comment.split())}{newline}")
            for name, comment in sorted(comments.items())
            if name not in known
        ]
        if lines or not path.exists():
            is_ended = text.endswith(("\n", "\r")) or not text.strip("\ufeff")
            write_text(path, "".join([text, newline * (not is_ended), *lines]))
    return len(lines)


def _readings(line: str) -> Iterator[str]:
    """Yield the names that a line may hold. A parameter's id may contain `#` too."""
    if not line.lstrip().startswith("#"):
        ends = [found.start() for found in re.finditer("#", line)]
        yield from (_normal(line[:end]) for end in (*ends, len(line)))


def _normal(name: str) -> str:
    path, colons, rest = unicodedata.normalize("NFC", printable(name)).strip().partition("::")
    return path.replace("\\", "/").removeprefix("./") + colons + rest
