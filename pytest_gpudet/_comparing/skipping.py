"""Find an op that only one run has, and without which the results agree.

The op is left out wherever it runs, so this works however differently the runs batch their data.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from pytest_gpudet._comparing.calls import Call, affordable, overall
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import Suspects
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._values.limits import CLOSE

_MOST_ATTEMPTS = 6


def cured_by_skipping(
    calls: Sequence[Call], again: Callable[..., Call | None], search: Search
) -> Finding | None:
    """Returns the ops of a change that an experiment shows to be the whole difference."""
    sides = _OwnOps(search.a, search.b), _OwnOps(search.b, search.a)
    before = overall(calls[0].exact, calls[1].exact)
    most = min(affordable(calls), _MOST_ATTEMPTS)
    for found, position in islice(_attempts(sides, search.findings[0]), most):
        results = []
        for call, own, nodes in zip(calls, sides, found[:2], strict=True):
            skips = dict.fromkeys(own.places_like(nodes), position)
            changed = again(call, skips=skips) if skips else call
            if skips and changed and changed.plan.has_escapes:  # as when a router chooses otherwise
                changed = again(call, skips=skips, steers=True)
            if changed is None:
                return None
            results.append(changed.exact)
        if results[0].keys() == results[1].keys() and overall(*results) < CLOSE * before:
            return found
    return None


class _OwnOps:
    """The forward ops of one run that the other does not have on that line, in that module."""

    def __init__(self, run: Suspects, other: Suspects) -> None:
        self._run = run
        lacking = (nodes for spot, nodes in run.spots.items() if not other.executes(spot))
        self._places = {x: run.graph.site_of(x).place for nodes in lacking for x in nodes}

    def sources(self, node: int) -> int:
        """Counts the inputs that could stand in for an op's result. A view hides its size."""
        graph, site = self._run.graph, self._run.graph.site_of(node)
        if node not in self._places or site.role != "op" or site.place.phase != "forward":
            return 0
        floats = [(x, view) for x, view in graph.edges_of(node) if self._run.side.unit[x]]
        surplus = [(graph.size[x] - graph.size[node], view) for x, view in floats]
        return sum(each == 0 or bool(view and each > 0) for each, view in surplus)

    def near(self, stretch: Sequence[int]) -> tuple[int, ...]:
        """Returns those that can be left out, of a stretch and of the ops that it reads."""
        return tuple(filter(self.sources, sorted({*stretch, *self._run.given_to(stretch)})))

    def line(self, node: int) -> object:
        return self._places[node].stack[-1:], self._places[node].module

    def on_line(self, line: object, stretch: Sequence[int]) -> tuple[int, ...]:
        """Returns the line's ops within a stretch, or else its first one in the run."""
        nodes = [x for x in self._places if self.line(x) == line and self.sources(x)]
        return tuple([x for x in stretch if x in nodes] or nodes[:1])

    def places_like(self, nodes: Sequence[int]) -> set[Place]:
        """Returns the places of the same ops on the same lines, in every module."""
        chosen = {(self._places[x].op, self._places[x].stack[-1:]) for x in nodes}
        return {each for each in self._places.values() if (each.op, each.stack[-1:]) in chosen}


def _attempts(sides: Sequence[_OwnOps], finding: Finding) -> Iterator[tuple[Finding, int]]:
    """Yields the ops of each line, and then all those of each run, with the input to pass on.

    Both runs lose an op only if those are on one line. Otherwise each may have its own way to apply
    a mask, and they would agree without it wherever it had gone wrong.
    """
    here, there = sides[0].near(finding.here), sides[1].near(finding.there)
    lines = dict.fromkeys([*map(sides[0].line, here[::-1]), *map(sides[1].line, there[::-1])])
    groups = [(sides[0].on_line(x, here), sides[1].on_line(x, there)) for x in lines]
    for group in filter(any, dict.fromkeys([*groups, (here, ()), ((), there)])):
        yield Finding(*group), 0
        if any(own.sources(x) > 1 for own, nodes in zip(sides, group, strict=True) for x in nodes):
            yield Finding(*group), -1
