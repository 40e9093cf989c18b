"""Compare two traces, to find where the runs part."""

from typing import NamedTuple

from pytest_gpudet._patching.callers import Place
from pytest_gpudet._tracing.idle_draws import idle_draws
from pytest_gpudet._tracing.origins import origin_of
from pytest_gpudet._tracing.pairs import Pairs
from pytest_gpudet._values.difference import Difference, differences
from pytest_gpudet._values.recorder import Key


class Parting(NamedTuple):
    place: Place
    is_op: bool = False  # an op that gave other bits from equal inputs
    library: str = ""  # of the array that first differs


class Comparison(Pairs):
    def partings(self) -> list[Parting]:
        """Where they first part, and then each further op that has a generator of its own."""
        differing = [number for number in self.in_b if self.differs(number)]
        if not differing:
            return []
        idle = idle_draws(self, differing)
        differing = [number for number in differing if number not in idle]
        start = next(filter(self.is_firm, differing), differing[0])
        library = next((x.library for x, _ in self.unequal(start) if x.library), "")
        first = self.a.steps[origin := origin_of(self, start)]
        found = []
        if first.computes and first.place.where:
            only_passes_on = first.is_op and not self.is_source(origin)
            is_branch = not first.is_op and not self.differs(origin)
            op = None if only_passes_on or is_branch else first.place.op
            found.append(
                Parting(first.place._replace(op=op), first.is_op and not only_passes_on, library)
            )
        later = (
            self.a.steps[n].place
            for n in differing
            if n > origin and self.a.steps[n].draws and self.is_source(n)
        )
        return found + [Parting(place, True) for place in later]

    def difference(self) -> Difference | None:
        """The first one whose size is known, as near to the test itself as there is one."""
        numbers = sorted(self.in_b, key=lambda number: len(self.a.steps[number].place.stack))
        pairs = [pair for number in numbers for pair in self.unequal(number)]
        for x, y in sorted(pairs, key=lambda pair: not pair[0].firm):
            if x.digest in self.a.kept and y.digest in self.b.kept:
                key = Key(x.name, 1)
                found = next(
                    differences({key: self.a.kept[x.digest]}, {key: self.b.kept[y.digest]})
                )
                if found.count is not None:
                    return found
        return None
