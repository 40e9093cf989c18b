"""Delay streams so that a missing wait shows in every run, and find the line that lacks it."""

from bisect import bisect_left
from collections.abc import Callable

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Recipe, Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, once
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._libraries.cuda.stalls import Side

_SIDES: dict[Side, str] = {"others": "the other streams", "default": "the default stream"}
_FILLS = (85, 170)
_TIMES = 4
_MOST_TURNS = 2**20


def if_likely(lab: Lab) -> Conclusion | None:
    """Delay streams, unless the test repeats, in which case a race is not why it failed."""
    if not _uses_gpu(lab):
        return None
    return held_back(lab) if lab.findings.last.conditions.stall or lab.control().changes else None


@once
def held_back(lab: Lab) -> Conclusion | None:
    if not _uses_gpu(lab):
        return None
    failed = lab.findings.last.conditions
    filled = failed if failed.gpu_fill is not None else failed._replace(gpu_fill=_FILLS[0])
    sides = sorted(_SIDES, key=lambda side: side != (failed.stall or "others"))
    return next(filter(None, (_try(lab, filled._replace(stall=side)) for side in sides)), None)


def _uses_gpu(lab: Lab) -> bool:
    return lab.findings.first.used_gpu or driver.has_started()


def _try(lab: Lab, late: Conditions) -> Conclusion | None:
    first = lab.run(late)
    if not first.stalls:
        return None
    # No wait between the user's lines cures a race within one call of a library.
    for sound in late.using(wait_from=0), late._replace(stall="neither"):
        if (trial := lab.run(sound)).error is None and trial.result != first.result:
            break
    else:
        return None
    if sound.instruments.wait_from is None and first.error is not None and _reads_clock(lab, sound):
        return None  # it may only have been too slow

    def is_sound(conditions: Conditions) -> bool:
        return lab.run(conditions, trial).result == trial.result

    # A delay also changes which memory can be filled, so check that the fill plays no part.
    refilled = sound._replace(gpu_fill=_FILLS[late.gpu_fill == _FILLS[0]])
    for turn in range(2, 2 * _TIMES):
        is_late = turn.bit_count() % 2 == 0
        if is_sound(late if is_late else (sound, refilled)[turn % 2]) == is_late:
            return None
    fact = Fact.STALLED_INSIDE if sound.instruments.wait_from is None else Fact.STALLED
    return Conclusion(
        Cause.RACE,
        [fact(side=_SIDES[late.stall or "default"], times=_TIMES)],
        list if sound.instruments.wait_from is None else lambda: _sources(lab, late, is_sound),
        Recipe(repeats=4, shake=("streams",)),
    )


def _reads_clock(lab: Lab, conditions: Conditions) -> bool:
    return bool(lab.run(conditions._replace(clock_start=lab.now)).sites.get("clock"))


def _sources(lab: Lab, late: Conditions, is_sound: Callable[[Conditions], bool]) -> list[Source]:
    """Find the faulty line: the last one from which guarding the rest cures the test."""
    frees = is_sound(late.using(keep_from=0))

    def guarded(turn: int) -> Conditions:
        return late.using(keep_from=turn) if frees else late.using(wait_from=turn)

    low, high = 0, 1
    while high < _MOST_TURNS and is_sound(guarded(high)):
        low, high = high, 2 * high
    low += bisect_left(range(low + 1, high), True, key=lambda turn: not is_sound(guarded(turn)))
    seen, remedy = (Fact.FREED, Fact.KEEP) if frees else (Fact.TOO_EARLY, Fact.WAIT)
    places = lab.run(guarded(low)).sites.get("guard", {}).values()
    return [Source(place, evidence=(seen(),), remedy=(remedy(),)) for place in places]
