"""Judge whether a change that we did not see was the program's, by when it was made."""

import bisect
import itertools
import math
from collections.abc import Sequence
from time import monotonic  # bound now, since a run may simulate the clock
from typing import Any

from pytest_gpudet._files.states import State
from pytest_gpudet._patching.wall_clock import real_time_ns

_LAG = 0.012  # seconds; file systems stamp with a coarser clock
_BRIEF = 2.0  # a child that lived longer says little about who made a change
_ENOUGH = 4096  # bytes written at the right moment, which account for a file of any size
_TO_FINISH = 0.1  # between a file's last write and the bulk of it


class Timeline:
    """When the program's processes were writing, and when it had children that we cannot watch."""

    def __init__(self, records: Sequence[Sequence[Any]]) -> None:
        self._epoch = real_time_ns() / 1e9 - monotonic()
        self._began = math.inf
        bursts, started, lives = [], {}, []
        watched = {each[1] for each in records if each[0] == "watched"}
        self.had_children = bool(watched)
        for record in records:
            match record:
                case ["wrote", more]:
                    bursts += more
                case ["started", child, time] if child not in watched:
                    started[child] = time
                case ["ended", child, time] if child in started:
                    lives.append((started.pop(child), time))
                case ["began", time]:
                    self._began = min(self._began, time)
                case ["forked"]:
                    self.had_children = True
        self.lives = [*lives, *((time, math.inf) for time in started.values())]
        self._bursts = sorted(bursts)
        self._latest_end = list(itertools.accumulate((each[1] for each in self._bursts), max))

    def _moments(self, state: State) -> list[float]:
        return [each / 1e9 - self._epoch for each in (state.mtime, state.ctime)]

    def is_during_run(self, state: State) -> bool:
        return min(self._moments(state)) > self._began

    def child_ran(self, state: State, *, briefly: bool = False) -> bool:
        """Tell whether an unwatched child was alive when this state came about."""
        return any(
            start - _LAG <= moment <= end and not (briefly and end - start > _BRIEF)
            for moment in self._moments(state)
            for start, end in self.lives
        )

    def was_writing(self, before: State, now: State) -> bool:
        """Tell whether the program was writing when a file changed, and wrote enough for it."""
        grew = now.size > before.size and now.shares_inode(before)
        needed = min(now.size - before.size if grew else now.size, _ENOUGH)
        return any(
            self._written(moment, moment + _LAG)
            and self._written(moment - _TO_FINISH, moment + _TO_FINISH) >= needed
            for moment in self._moments(now)
        )

    def _written(self, start: float, end: float) -> int:
        first = bisect.bisect_left(self._latest_end, start)
        last = bisect.bisect_right(self._bursts, end, key=lambda burst: burst[0])
        return sum(count for _, until, count in self._bursts[first:last] if until >= start)
