"""Pair the steps of two traces, and tell which of them differ."""

from collections import Counter
from collections.abc import Iterator

from pytest_gpudet._tracing.trace import UNREAD, Reading, Step, Summary, Trace


def keys(trace: Trace) -> list[object]:
    """Returns a key for each step, which its twin in another run has too."""
    counts: Counter[object] = Counter()
    found: list[object] = []
    for step in trace.steps:
        kind = step.anchors, step.is_op and step.place.op, step.place.phase, step.computes
        counts[kind] += 1
        found.append((kind, counts[kind]))
    return found


class Alignment:
    """Steps are paired by their place and turn, so those that only one run took shift no others.

    A pair goes by its step's number in `a`.
    """

    def __init__(self, a: Trace, b: Trace) -> None:
        self.a, self.b = a, b
        numbers = {key: number for number, key in enumerate(keys(b))}
        # For each step that has a twin, that one's number in the other trace:
        self.in_b = {n: numbers[key] for n, key in enumerate(keys(a)) if key in numbers}
        self.in_a = {twin: number for number, twin in self.in_b.items()}

    def unpaired(self) -> list[Step]:
        """Returns the steps that only one run took. A difference among them cannot be seen."""
        sides = (self.a, self.in_b), (self.b, self.in_a)
        return [x for trace, twins in sides for n, x in enumerate(trace.steps) if n not in twins]

    def same(self, one: Summary, other: Summary) -> bool:
        return one == other or UNREAD in (one, other)

    def pair(self, number: int) -> tuple[Step, Step]:
        return self.a.steps[number], self.b.steps[self.in_b[number]]

    def unequal(self, number: int) -> Iterator[tuple[Reading, Reading]]:
        one, other = self.pair(number)
        theirs = {each.name: each for each in other.readings}
        for mine in one.readings:
            if (twin := theirs.get(mine.name)) and not self.same(mine.summary, twin.summary):
                yield mine, twin

    def differs(self, number: int) -> bool:
        return next(self.unequal(number), None) is not None

    def differs_in_array(self, number: int) -> bool:
        readings = (mine for mine, _ in self.unequal(number))
        return self.a.steps[number].is_op or any(each.is_array_or_seed for each in readings)

    def is_source(self, number: int) -> bool:
        """Whether it is an op that was given the same in both runs."""
        one, other = self.pair(number)
        return (
            one.is_op
            and len(one.inputs) == len(other.inputs)
            and all(map(self.same, one.inputs, other.inputs))
            and tuple(map(self.in_b.get, one.makers)) == other.makers
            and not any(self._is_tainted(each) for each in one.makers)
        )

    def _is_tainted(self, number: int) -> bool:
        """Whether the memory that an op wrote to may differ, in the part that it wrote or not."""
        if self.differs(number):
            return True
        one, other = self.pair(number)
        return not one.readings and not (one.inputs == other.inputs and self.is_source(number))
