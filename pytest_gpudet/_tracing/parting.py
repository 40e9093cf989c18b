"""Compare two traces, to find where the runs part."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpudet._patching.callers import Place
from pytest_gpudet._tracing.trace import Seen, Step, Trace, keys
from pytest_gpudet._values.difference import Difference, differences
from pytest_gpudet._values.recorder import Key

_DRAWS = re.compile(r"\brandom\.|\.rvs$")
_SEEDS = re.compile(r"(default_rng|Generator|Random|RandomState)$")
_MOST_PASSED_OVER = 16  # draws, each with one stack


class Parting(NamedTuple):
    place: Place
    is_op: bool = False  # an op that gave other bits from equal inputs
    library: str = ""  # of the array that first differs


class Comparison:
    """Steps are paired by their place and turn, so those that only one run took shift no others."""

    def __init__(self, a: Trace, b: Trace) -> None:
        self._a, self._b = a, b
        numbers = {key: number for number, key in enumerate(keys(b))}
        self._twins = {n: numbers[key] for n, key in enumerate(keys(a)) if key in numbers}
        self._twins_in_b = {twin: number for number, twin in self._twins.items()}

    def partings(self) -> list[Parting]:
        """Where they first part, and then each further op that has a generator of its own."""
        differing = [number for number in self._twins if self._differs(number)]
        if not differing:
            return []
        idle = self._idle_draws(differing)
        differing = [number for number in differing if number not in idle]
        start = next(filter(self._is_firm, differing), differing[0])
        library = next((x.library for x, _ in self._unequal(start) if x.library), "")
        first = self._a.steps[origin := self._origin(start)]
        found = []
        if first.computes and first.place.where:
            only_passes_on = first.is_op and not self._is_source(origin)
            is_branch = not first.is_op and not self._differs(origin)
            op = None if only_passes_on or is_branch else first.place.op
            found.append(
                Parting(first.place._replace(op=op), first.is_op and not only_passes_on, library)
            )
        later = (
            self._a.steps[n].place
            for n in differing
            if n > origin and self._a.steps[n].draws and self._is_source(n)
        )
        return found + [Parting(place, True) for place in later]

    def difference(self) -> Difference | None:
        """The first one whose size is known, as near to the test itself as there is one."""
        numbers = sorted(self._twins, key=lambda number: len(self._a.steps[number].place.stack))
        pairs = [pair for number in numbers for pair in self._unequal(number)]
        for x, y in sorted(pairs, key=lambda pair: not pair[0].firm):
            if x.digest in self._a.kept and y.digest in self._b.kept:
                key = Key(x.name, 1)
                found = next(
                    differences({key: self._a.kept[x.digest]}, {key: self._b.kept[y.digest]})
                )
                if found.count is not None:
                    return found
        return None

    def same(self, one: object, other: object) -> bool:
        """Whether two measures agree. One that could not be taken agrees with any."""
        return one == other or "" in (one, other)

    def _pair(self, number: int) -> tuple[Step, Step]:
        return self._a.steps[number], self._b.steps[self._twins[number]]

    def _unequal(self, number: int) -> Iterator[tuple[Seen, Seen]]:
        one, other = self._pair(number)
        theirs = {each.name: each for each in other.seen}
        for mine in one.seen:
            if (twin := theirs.get(mine.name)) and not self.same(mine.digest, twin.digest):
                yield mine, twin

    def _differs(self, number: int) -> bool:
        return next(self._unequal(number), None) is not None

    def _is_firm(self, number: int) -> bool:
        return self._a.steps[number].is_op or any(x.firm for x, _ in self._unequal(number))

    def _is_draw(self, number: int) -> bool:
        step = self._a.steps[number]
        if step.is_op:
            return step.draws and self._is_source(number)
        return self._differs(number) and bool(_DRAWS.search(step.place.op or ""))

    def _idle_draws(self, differing: list[int]) -> set[int]:
        """The steps of first draws that go nowhere, as when they are only printed.

        A trace does not hold all of the data flow, so they count only if the next difference is a
        draw too. Anything else might have come from them by a way that we cannot see.
        """
        idle: set[int] = set()
        if self._a.is_full or not len(self._a.steps) == len(self._b.steps) == len(self._twins):
            return idle
        for _ in range(_MOST_PASSED_OVER):
            start = next((n for n in differing if n not in idle and self._is_firm(n)), None)
            if start is None or (origin := self._origin(start)) in idle:
                break
            if not self._is_draw(origin):
                break
            if (reached := self._reach(origin)) is None:
                return idle
            idle |= reached
        return set()

    def _reach(self, draw: int) -> set[int] | None:
        """The steps that a draw may affect, at any of its turns. None if it goes out of sight."""
        place, reached = self._a.steps[draw].place, set[int]()
        is_new: dict[object, bool] = {}  # for each pair of unequal digests, whether it is from them
        names: set[str] = set()  # that held one, since `x = 2 * x` shows only the new x
        busy: set[object] = set()  # lines in progress, one of whose ops was reached
        for number in range(len(self._a.steps)):
            one, other = self._pair(number)
            pairs = [(x.name, (x.digest, y.digest)) for x, y in self._unequal(number)]
            if one.is_op:
                inputs = zip(one.inputs, other.inputs, strict=False)
                is_fed = not reached.isdisjoint(one.makers) or any(map(is_new.get, inputs))
                # It may have been given a number, or a tensor that lies where we cannot look.
                is_fed |= one.place.where in busy and not self._is_source(number)
            else:
                is_fed = one.place.where in busy
                is_fed |= any(is_new.get(pair) or _last_part(x) in names for x, pair in pairs)
                busy.discard(one.place.where)
            is_fed |= number >= draw and one.place == place
            for name, pair in pairs:
                if is_new.setdefault(pair, is_fed) and not (
                    one.is_op or _last_part(name) == "return"
                ):
                    names.add(_last_part(name))
            if is_fed:
                if one.hides or (one.place != place and _SEEDS.search(one.place.op or "")):
                    return None
                reached.add(number)
                busy |= {one.place.where} if one.is_op else set()
        return reached

    def _is_source(self, number: int) -> bool:
        """Whether it is an op that was given the same in both runs."""
        one, other = self._pair(number)
        return (
            one.is_op
            and len(one.inputs) == len(other.inputs)
            and all(map(self.same, one.inputs, other.inputs))
            and {self._twins.get(each) for each in one.makers} == set(other.makers)
            and not any(self._is_tainted(each) for each in one.makers)
        )

    def _is_tainted(self, number: int) -> bool:
        """Whether the memory that an op wrote to may differ, in the part that it wrote or not."""
        if self._differs(number):
            return True
        one, other = self._pair(number)
        return not one.seen and not (one.inputs == other.inputs and self._is_source(number))

    def _origin(self, number: int) -> int:
        """Follow a difference back, as long as an earlier step holds what it came from."""
        while (earlier := self._came_from(number)) is not None and earlier < number:
            number = earlier
        return number

    def _came_from(self, number: int) -> int | None:
        one, other = self._pair(number)
        if one.is_op:
            if self._is_source(number):
                return None
            branches = [self._branch(self._a, n) for n in one.makers if n not in self._twins]
            branches += [
                self._branch(self._b, n) for n in other.makers if n not in self._twins_in_b
            ]
            if branches or (line := self._line_of(self._a, number)) not in self._twins:
                return min(filter(None, branches), default=None) or self._fork(number)
            # It was given another number by its line, which may show where that came from.
            pairs = [pair for pair in self._unequal(line or 0) if not pair[0].firm]
        else:
            pairs = list(self._unequal(number))
        found = ((x, self._first_with(x, y, number)) for x, y in pairs)
        # A line that only hands a number on is no better to blame than the one that uses it.
        earlier = [n for x, n in found if n is not None and (x.firm or self._a.steps[n].computes)]
        return min(earlier) if earlier else self._fork(number)

    def _fork(self, number: int) -> int | None:
        """The branch that explains a step, if both runs took each of its ways, at other turns."""
        a, b, twins = self._a.steps, self._b.steps, self._twins

        def stacks(steps: list[Step]) -> list[tuple[str, ...]]:
            return [each.place.stack for each in steps]

        def line_after(steps: list[Step], n: int) -> object:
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
            held = {pair[side].digest for pair in self._unequal(number) if pair[side].firm}
            for n in (n for n in way if steps[n].place.stack not in common):
                if n in steps[way.stop].makers or any(x.digest in held for x in steps[n].seen):
                    return fork
        return None

    def _first_with(self, x: Seen, y: Seen, before: int) -> int | None:
        """The first step that holds these two values, or the branch in which one was made."""
        for number, step in enumerate(self._a.steps[:before]):
            if any(each.digest == x.digest for each in step.seen):
                if number not in self._twins:
                    if x.firm:
                        return self._branch(self._a, number)
                elif any(
                    (p.digest, q.digest) == (x.digest, y.digest) for p, q in self._unequal(number)
                ):
                    return number
        for number, step in enumerate(self._b.steps[: self._twins[before]] if x.firm else ()):
            if number not in self._twins_in_b and any(
                each.digest == y.digest for each in step.seen
            ):
                return self._branch(self._b, number)
        return None

    def _branch(self, trace: Trace, number: int) -> int | None:
        """For a step that only one run took, the statement that both ran and that chose it."""
        twins = {n: n for n in self._twins} if trace is self._a else self._twins_in_b
        if trace.steps[number].is_op and (line := self._line_of(trace, number)) in twins:
            return twins[line or 0]
        earlier = (n for n in range(number, -1, -1) if n in twins and not trace.steps[n].is_op)
        return next((twins[n] for n in earlier), None)

    @staticmethod
    def _line_of(trace: Trace, number: int) -> int | None:
        """The statement in which an op ran, whose step comes after the op's."""
        later = range(number + 1, len(trace.steps))
        line = next((n for n in later if not trace.steps[n].is_op), None)
        same = line is not None and trace.steps[line].place.where == trace.steps[number].place.where
        return line if same else None


def _last_part(name: str) -> str:
    """The same for `self.weights` and `model.weights[0]`."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
