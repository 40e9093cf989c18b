"""Follow a difference between two traces back to the step where it began."""

from pytest_gpudet._tracing.alignment import Alignment
from pytest_gpudet._tracing.trace import Reading, Step, Trace


def origin_of(pairs: Alignment, number: int) -> int:
    """Follow a difference back, as long as an earlier step holds what it came from."""
    while (earlier := _came_from(pairs, number)) is not None and earlier < number:
        number = earlier
    return number


def _came_from(pairs: Alignment, number: int) -> int | None:
    one, other = pairs.pair(number)
    if one.is_op:
        if pairs.is_source(number):
            return None
        branches = [_branch(pairs, pairs.a, n) for n in one.makers if n not in pairs.in_b]
        branches += [_branch(pairs, pairs.b, n) for n in other.makers if n not in pairs.in_a]
        if branches or (line := line_of(pairs.a, number)) not in pairs.in_b:
            return min(filter(None, branches), default=None) or _fork(pairs, number)
        # It was given another number by its line, which may show where that came from.
        unequal = [pair for pair in pairs.unequal(line or 0) if not pair[0].is_array_or_seed]
    else:
        unequal = list(pairs.unequal(number))
    found = ((x, _first_with(pairs, x, y, number)) for x, y in unequal)
    # A line that only hands a number on is no better to blame than the one that uses it.
    earlier = [
        n for x, n in found if n is not None and (x.is_array_or_seed or pairs.a.steps[n].computes)
    ]
    return min(earlier) if earlier else _fork(pairs, number)


def _fork(pairs: Alignment, number: int) -> int | None:
    """Finds the branch that explains a step, if both runs took each of its ways, at other turns."""
    a, b, twins = pairs.a.steps, pairs.b.steps, pairs.in_b

    def stacks(steps: tuple[Step, ...]) -> list[tuple[str, ...]]:
        return [each.place.stack for each in steps]

    def line_after(steps: tuple[Step, ...], n: int) -> object:
        later = (steps[m] for m in range(n + 1, len(steps)))
        return next((each.place.stack for each in later if not each.is_op), None)

    def is_fork(n: int) -> bool:
        return a[n].hides and a[n].computes and line_after(a, n) != line_after(b, twins[n])

    fork = next((n for n in range(number - 1, -1, -1) if n in twins and is_fork(n)), None)
    if fork is None:
        return None
    line, twin = a[fork].place.stack, twins[number]
    if stacks(a).count(line) != stacks(b).count(line):  # a loop, perhaps one that only waits
        return None
    if stacks(a[:number]).count(line) != stacks(b[:twin]).count(line):
        return fork  # the step lies on one of the ways, and its twin is of another turn
    ways = range(fork + 1, number), range(twins[fork] + 1, twin)
    common = {a[n].place.stack for n in ways[0]} & {b[n].place.stack for n in ways[1]}
    for side, (steps, way) in enumerate(zip((a, b), ways, strict=True)):
        held = {pair[side].summary for pair in pairs.unequal(number) if pair[side].is_array_or_seed}
        for n in (n for n in way if steps[n].place.stack not in common):
            if n in steps[way.stop].makers or any(x.summary in held for x in steps[n].readings):
                return fork
    return None


def _first_with(pairs: Alignment, x: Reading, y: Reading, before: int) -> int | None:
    """Finds the first step that holds these two values, or the branch in which one was made."""
    for number, step in enumerate(pairs.a.steps[:before]):
        if not any(each.summary == x.summary for each in step.readings):
            continue
        if number in pairs.in_b:
            if (x.summary, y.summary) in ((p.summary, q.summary) for p, q in pairs.unequal(number)):
                return number
        elif x.is_array_or_seed:
            return _branch(pairs, pairs.a, number)
    for number, step in enumerate(pairs.b.steps[: pairs.in_b[before] if x.is_array_or_seed else 0]):
        if number not in pairs.in_a and any(each.summary == y.summary for each in step.readings):
            return _branch(pairs, pairs.b, number)
    return None


def _branch(pairs: Alignment, trace: Trace, number: int) -> int | None:
    """Finds the statement that both ran, and that chose a step which only one run took."""
    twins = {n: n for n in pairs.in_b} if trace is pairs.a else pairs.in_a
    if trace.steps[number].is_op and (line := line_of(trace, number)) in twins:
        return twins[line or 0]
    earlier = (n for n in range(number, -1, -1) if n in twins and not trace.steps[n].is_op)
    return next((twins[n] for n in earlier), None)


def line_of(trace: Trace, number: int) -> int | None:
    """Finds the statement in which an op ran, whose step comes after the op's."""
    later = range(number + 1, len(trace.steps))
    line = next((n for n in later if not trace.steps[n].is_op), None)
    same = line is not None and trace.steps[line].place.where == trace.steps[number].place.where
    return line if same else None
