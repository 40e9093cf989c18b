"""Decide what each reading of the wall clock gives.

time-machine replaces the C functions themselves, so it also reaches a `datetime.now` or
`time.time` that was bound long before, as a dataclass's default factory is.
"""

import datetime
import time
from collections.abc import Callable

import time_machine

from pytest_gpudet._patching.attributes import Undo, lock

_ours: list[object] = []


def real_time_ns() -> int:
    if time_machine.escape_hatch.is_travelling():
        return time_machine.escape_hatch.time.time_ns()
    return time.time_ns()


def take_over(read: Callable[[], int | None]) -> Undo | None:
    """Until undone, the time in nanoseconds is `read()`, or the real one where that gives None.

    The reader's frame is two above `read`'s. Nothing is done if the suite has set the time itself.
    """
    travellers = time_machine.traveller_stack
    with lock:
        frozen = datetime.datetime.__name__ == "FakeDatetime"  # by freezegun
        if frozen or any(each not in _ours for each in travellers):
            return None
        travel = time_machine.travel(0)
        _ours.append(traveller := travel.start())
        vars(traveller)["time_ns"] = lambda: read() or real_time_ns()

    def undo() -> None:
        with lock:
            # `stop` ends the latest time travel, and a shared fixture may have started one since
            # ours.
            travellers.sort(key=lambda each: each is traveller)
            _ours.remove(traveller)
            travel.stop()

    return undo
