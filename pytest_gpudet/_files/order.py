"""Keep files in the order of their ctimes, by which many scripts find their latest checkpoint.

Restoring a file gives it the present time, and a ctime cannot be set. So the files that were newer
get the present time too, one after another. That changes nothing else about them.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

from pytest_gpudet._files.states import State

_MOST = 1000  # files of one type in a folder, since each may have to wait for a tick of the clock
_TICK = 0.011  # seconds; the longest that one takes


class Order:
    def __init__(self) -> None:
        self._true: dict[tuple[str, int], int] = {}  # for a path and a ctime that we gave it

    def restore(self, wanted: Mapping[str, State]) -> None:
        """Order these paths, and those with the same extension beside them, as they were."""
        kinds = {(os.path.dirname(x), os.path.splitext(x)[1]) for x in wanted if wanted[x].kind}
        for folder, extension in kinds:
            with suppress(OSError):
                names = (x for x in os.listdir(folder) if os.path.splitext(x)[1] == extension)
                if len(paths := [os.path.join(folder, name) for name in names]) <= _MOST:
                    self._sort(paths, wanted)

    def _sort(self, paths: list[str], wanted: Mapping[str, State]) -> None:
        now = {path: os.lstat(path) for path in paths}
        ctimes = {x: wanted.get(x, State()).ctime or now[x].st_ctime_ns for x in paths}
        latest = previous = 0
        for true, path in sorted(
            (self._true.get(pair, pair[1]), pair[0]) for pair in ctimes.items()
        ):
            ctime, least = now[path].st_ctime_ns, latest + (true > previous)
            deadline = time.monotonic() + _TICK
            while ctime < least and time.monotonic() < deadline:
                os.chown(path, -1, -1, follow_symlinks=False)
                ctime = os.lstat(path).st_ctime_ns
            self._true[path, ctime], latest, previous = true, ctime, true
