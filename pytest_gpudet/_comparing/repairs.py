"""Single out one line of a rewritten formula, by finding a small change that repairs its result.

Each attempt calls one function again with one array replaced: by an array of the other run, by the
op's own input, or by a multiple of itself.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pytest_gpudet._comparing.calls import Call
from pytest_gpudet._comparing.locating.findings import Finding, lines_of
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.sketches import FIRST_SUM, gaps
from pytest_gpudet._recording.graph import Graph

_FEWEST_CALLS, _MOST_CALLS = 4, 64
_BUDGET = 40_000  # ops in all the calls together
_ELEMENTS_PER_OP = 2_000  # that take as long as recording one op does
_LEFT = 1e-3  # of the difference, at most, after a repair
_FITTING_STEPS = 5


class Repairs:
    def __init__(
        self, calls: Sequence[Call], again: Callable[..., Call | None], search: Search
    ) -> None:
        self._calls, self._again, self._search = calls, again, search
        self._runs = search.a, search.b
        work = max(len(x.graph) + sum(x.graph.size) // _ELEMENTS_PER_OP for x in calls)
        self._calls_left = min(max(_BUDGET // work, _FEWEST_CALLS), _MOST_CALLS)
        self._values: list[dict[int, Any]] = []
        self._ends = 0, 0

    def narrowed(self, finding: Finding) -> Finding | None:
        """Returns a change within a stretch that has just one line, if an experiment finds one."""
        if finding.ends is None or max(map(len, finding[:2])) > LONGEST_STRETCH:
            return None
        self._ends = finding.ends
        if self._calls[0].graph.size[finding.ends[0]] < 2:  # too many changes could repair that
            return None
        nodes = self._search.parts(finding)
        for call, own in zip(self._calls, nodes, strict=True):
            wanted = {*own, *(x for node in own for x in call.graph.inputs(node))}
            if (again := self._again(call, wanted=wanted)) is None:
                return None
            self._values.append(again.plan.values)
        is_one_line = len(lines_of(finding, self._calls[0].graph, self._calls[1].graph)[0]) <= 1
        pairs = [] if is_one_line else self._pairs(*nodes)
        near = [each for apart, each in pairs if apart < 1 / 4]
        attempts = (
            self._exchanged(finding, near),
            self._skipped(finding),
            self._rescaled(finding),
            self._exchanged(finding, [each for _, each in pairs if each not in near]),
        )
        return next((found for attempt in attempts for found in attempt), None)

    def _pairs(self, here: list[int], there: list[int]) -> list[tuple[float, tuple[int, int]]]:
        """Returns the pairs of one size with their distances, in this run's order."""
        apart = self._search.distances(here, there)
        return [
            (float(apart[n, m]), (node, there[m]))
            for n, node in enumerate(here)
            for m in np.argsort(apart[n], kind="stable").tolist()
            if apart[n, m] < np.inf and node != self._ends[0] and there[m] != self._ends[1]
        ]

    def _exchanged(self, finding: Finding, pairs: list[tuple[int, int]]) -> Iterator[Finding]:
        """Gives an op of one run an array of the other."""
        for node, other in pairs:
            found = self._search.within(finding, node, other)
            if len(lines_of(found, self._calls[0].graph, self._calls[1].graph)[0]) > 1:
                continue
            side = int(self._calls[0].graph.site_of(node).role == "part")
            value = self._values[not side].get((node, other)[not side])
            if self._is_repaired(side, self._with(side, (node, other)[side], value)):
                yield found

    def _skipped(self, finding: Finding) -> Iterator[Finding]:
        """Leaves out one op, whose input then takes the place of its output."""
        for side, stretch in enumerate(finding[:2]):
            graph = self._calls[side].graph
            for node in stretch:
                for given in dict.fromkeys(graph.inputs(node)):
                    is_alike = graph.detail_of(given).shape == graph.detail_of(node).shape
                    value = self._values[side].get(given) if is_alike else None
                    if self._is_repaired(side, self._with(side, node, value)):
                        found = Finding((node,), (), ends=self._ends, is_cut=finding.is_cut)
                        yield found._replace(here=(), there=(node,)) if side else found

    def _rescaled(self, finding: Finding) -> Iterator[Finding]:
        """Fits a factor or an offset to the ops that take numbers. Just one line must allow it."""
        graph, other = self._calls[0].graph, self._calls[1].graph
        if graph.size[self._ends[0]] != other.size[self._ends[1]]:
            return
        found: dict[str | None, int] = {}
        for node in (x for x in finding.here if _takes_number(graph, x) and x in self._values[0]):
            value, line = self._values[0][node], deepest_line(graph.site_of(node).place)
            offset = np.sqrt(np.square(value).mean())
            if line not in found and (self._fits(node, value) or self._fits(node, offset)):
                found[line] = node
        if len(found) == 1 and self._calls_left:
            yield finding._replace(here=(*found.values(),))

    def _fits(self, node: int, direction: Any) -> bool:
        """Tells whether some multiple of an array, added to a node, repairs the end."""
        value, (end, other) = self._values[0][node], self._ends
        target = self._calls[1].graph.exact[other, FIRST_SUM:]
        last, amount = 0.0, 1e-4
        residual = self._calls[0].graph.exact[end, FIRST_SUM:] - target
        for step in range(_FITTING_STEPS):  # the secant method, in the least squares
            if (graph := self._with(0, node, value + amount * direction)) is None:
                return False
            if self._is_repaired(0, graph):
                return True
            before, residual = residual, graph.exact[end, FIRST_SUM:] - target
            slope = (residual - before) / (amount - last)
            if not slope @ slope > 0:
                return False
            change = -(slope @ residual) / (slope @ slope)
            if (
                np.linalg.norm(residual + change * slope) > np.linalg.norm(residual) / 2
                and not step
            ):
                return False
            last, amount = amount, amount + change
        return False

    def _with(self, side: int, node: int, value: Any) -> Graph | None:
        call = self._calls[side]
        is_op = call.graph.site_of(node).role in ("op", "kernel")
        if value is None or not is_op or not self._calls_left:
            return None
        is_whole = not self._runs[side].side.unit[node]
        if is_whole != (value.dtype.kind in "biu"):
            return None
        self._calls_left -= 1
        again = self._again(call, given={node: value})
        return again.graph if again and len(again.graph) == len(call.graph) else None

    def _is_repaired(self, side: int, graph: Graph | None) -> bool:
        first, other = self._calls[side].graph, self._calls[not side].graph
        end, target = self._ends[side], self._ends[not side]
        if graph is None:
            return False
        if first.size[end] != other.size[target]:
            smaller, larger = sorted((graph.rows_of(end), other.rows_of(target)), key=len)
            return len(smaller) > 1 and bool(np.isin(smaller, larger).all())
        before, after = (gaps(x.exact[end], other.exact[target]) for x in (first, graph))
        return bool(after < _LEFT * min(before, self._runs[side].side.norm[end]))


def _takes_number(graph: Graph, node: int) -> bool:
    """Tells whether an op is given a number beside its arrays, other than a default of 0 or 1."""
    numbers = (x for name, x in graph.detail_of(node).arguments if name not in ("dim", "dim0"))
    return any(type(each) in (int, float) and each not in (0, 1) for each in numbers)
