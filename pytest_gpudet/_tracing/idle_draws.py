"""Find the draws that differ between two traces and go nowhere, so that they get no blame."""

import re

from pytest_gpudet._tracing.alignment import Alignment
from pytest_gpudet._tracing.origins import origin_of

_DRAWS = re.compile(r"\brandom\.|\.rvs$")
_SEEDS = re.compile(r"(default_rng|Generator|Random|RandomState)$")
_MOST_PASSED_OVER = 16  # draws, each with one stack


def idle_draws(pairs: Alignment, differing: list[int]) -> set[int]:
    """Finds the steps of first draws that go nowhere, as when they are only printed.

    A trace does not hold all of the data flow, so they count only if the next difference is a
    draw too. Anything else might have come from them by a way that we cannot see.
    """
    idle: set[int] = set()
    if pairs.a.is_cut_short or pairs.unpaired():
        return idle
    for _ in range(_MOST_PASSED_OVER):
        start = next((n for n in differing if n not in idle and pairs.differs_in_array(n)), None)
        if start is None or (origin := origin_of(pairs, start)) in idle:
            break
        if not _is_draw(pairs, origin):
            break
        if (reached := _reach(pairs, origin)) is None:
            return idle
        idle |= reached
    return set()


def _is_draw(pairs: Alignment, number: int) -> bool:
    step = pairs.a.steps[number]
    if step.is_op:
        return step.draws and pairs.is_source(number)
    return pairs.differs(number) and bool(_DRAWS.search(step.place.op or ""))


def _reach(pairs: Alignment, draw: int) -> set[int] | None:
    """Finds the steps that a draw may affect at any turn, or None if it goes out of sight."""
    place, reached = pairs.a.steps[draw].place, set[int]()
    is_new: dict[object, bool] = {}  # for each pair of unequal digests, whether it is from them
    names: set[str] = set()  # that held one, since `x = 2 * x` shows only the new x
    busy: set[object] = set()  # lines in progress, one of whose ops was reached
    for number in range(len(pairs.a.steps)):
        one, other = pairs.pair(number)
        unequal = [(x.name, (x.summary, y.summary)) for x, y in pairs.unequal(number)]
        if one.is_op:
            inputs = zip(one.inputs, other.inputs, strict=False)
            is_fed = not reached.isdisjoint(one.makers) or any(map(is_new.get, inputs))
            # It may have been given a number, or a tensor that lies where we cannot look.
            is_fed |= one.place.where in busy and not pairs.is_source(number)
        else:
            is_fed = one.place.where in busy
            is_fed |= any(is_new.get(pair) or _last_part(x) in names for x, pair in unequal)
            busy.discard(one.place.where)
        is_fed |= number >= draw and one.place == place
        for name, pair in unequal:
            if is_new.setdefault(pair, is_fed) and not (one.is_op or _last_part(name) == "return"):
                names.add(_last_part(name))
        if is_fed:
            if one.hides or (one.place != place and _SEEDS.search(one.place.op or "")):
                return None
            reached.add(number)
            busy |= {one.place.where} if one.is_op else set()
    return reached


def _last_part(name: str) -> str:
    """Gives one name for `self.weights` and `model.weights[0]`."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
