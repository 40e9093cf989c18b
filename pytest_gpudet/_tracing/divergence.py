"""Find the lines and ops at which two traced runs of the same code begin to differ."""

from typing import Literal, NamedTuple

from pytest_gpudet._patching.callers import Place
from pytest_gpudet._tracing.alignment import Alignment
from pytest_gpudet._tracing.idle_draws import idle_draws
from pytest_gpudet._tracing.orders import Orders
from pytest_gpudet._tracing.origins import origin_of
from pytest_gpudet._tracing.trace import Trace
from pytest_gpudet._values.difference import Difference, differences
from pytest_gpudet._values.recorder import Key


class Suspect(NamedTuple):
    place: Place
    library: str = ""  # of the array that first differs
    kind: Literal["op", "branch", "address", "order", "set", "line"] = "line"
    """What is known. Of a mere line, it is only that the difference first shows there."""


class Divergence(Alignment):
    def __init__(self, a: Trace, b: Trace, *, same_hash_seed: bool = False) -> None:
        super().__init__(a, b)
        self.same_hash_seed = same_hash_seed  # only addresses can then give a set another order

    def suspects(self) -> list[Suspect]:
        """Returns where the runs first differ, and each later op with a generator of its own.

        If there is none, the runs agree only as far as `unpaired` is empty.
        """
        differing = [number for number in self.in_b if self.differs(number)]
        if not differing:
            return []
        idle = idle_draws(self, differing)
        differing = [number for number in differing if number not in idle]
        start = next(filter(self.differs_in_array, differing), differing[0])
        library = next((x.library for x, _ in self.unequal(start) if x.library), "")
        origin = origin_of(self, start)
        found = [] if self.is_source(origin) else self._orders(differing, start)
        found = found or self._at(origin, library)
        later = (
            self.a.steps[n].place
            for n in differing
            if n > origin and self.a.steps[n].draws and self.is_source(n)
        )
        return found + [Suspect(place, kind="op") for place in later]

    def _at(self, number: int, library: str) -> list[Suspect]:
        step = self.a.steps[number]
        if not (step.computes and step.place.where):
            return []
        if self.is_source(number):
            return [Suspect(step.place, library, "op")]
        if not (step.is_op or self.differs(number)):
            return [Suspect(step.place._replace(op=None), library, "branch")]
        return [Suspect(step.place._replace(op=None) if step.is_op else step.place, library)]

    def _orders(self, differing: list[int], start: int) -> list[Suspect]:
        """Finds the lines whose order reaches the test's first value, or else its first array."""
        orders, steps = Orders(self), self.a.steps
        values = (n for n in differing if any(x.is_value for x, _ in self.unequal(n)))
        found = []
        behind = orders.behind(next(values, start)) or orders.behind(start)
        for number in behind or orders.within(start):
            if steps[number].by_address and self.same_hash_seed:
                found.append(Suspect(steps[number].place._replace(op=None), kind="address"))
            elif number in orders.reorders:
                found.append(Suspect(steps[number].place._replace(op=None), kind="order"))
            elif steps[number].has_set:
                found.append(Suspect(steps[number].place._replace(op=None), kind="set"))
            else:
                found.append(Suspect(steps[number].place))
        return list({each.place.where: each for each in found}.values())  # not each turn of a loop

    def difference(self) -> Difference | None:
        """Returns the difference of known size that is nearest to the test function."""
        numbers = sorted(self.in_b, key=lambda number: len(self.a.steps[number].place.stack))
        pairs = [pair for number in numbers for pair in self.unequal(number)]
        for x, y in sorted(pairs, key=lambda pair: not pair[0].is_array_or_seed):
            if x.summary in self.a.kept and y.summary in self.b.kept:
                key, one, other = Key(x.name, 1), self.a.kept[x.summary], self.b.kept[y.summary]
                if (found := next(differences({key: one}, {key: other}))).count is not None:
                    return found
        return None
