"""Share the diagnoses of failures, and the time that they took, among xdist's workers."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._diagnosis.precedents import Precedent


class _Inquiry(NamedTuple):
    seconds: float
    precedent: Precedent | None


class Inquiries:
    def __init__(self, folder: Path | None) -> None:
        """Workers share a file in `folder` for each diagnosis. Without a folder, none is shared."""
        self._folder = folder
        self._known: dict[str, _Inquiry] = {}

    def add(self, seconds: float, precedent: Precedent | None) -> None:
        name = f"{os.getpid()}-{len(self._known)}.search"
        self._known[name] = search = _Inquiry(seconds, precedent)
        if self._folder is not None:
            with suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                (draft := self._folder / f"{name}.draft").write_bytes(pickle.dumps(search))
                draft.replace(self._folder / name)

    def seconds(self) -> float:
        return sum(each.seconds for each in self._all())

    def precedents(self) -> list[Precedent]:
        return [each.precedent for each in self._all() if each.precedent]

    def _all(self) -> list[_Inquiry]:
        with suppress(OSError):
            for path in self._folder.glob("*.search") if self._folder else ():
                if path.name not in self._known:
                    self._known[path.name] = pickle.loads(path.read_bytes())
        return list(self._known.values())
