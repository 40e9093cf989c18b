"""Single out one line of a rewritten formula, by finding a small change that repairs its result.

Each attempt calls one function again with one array replaced: by an array of the other run, by the
op's own input, or by a multiple of itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pytest_gpudet._comparing.calls import Call, affordable
from pytest_gpudet._comparing.locating import candidates
from pytest_gpudet._comparing.locating.findings import Finding, lines_of
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import CLOSE

_MOST_CALLS = 64
_LEFT = 1e-3  # of the difference, at most, after a repair
_FITTING_STEPS = 10
_MOST_ROWS = 64  # of a piece, that are sought in the whole


class Repairs:
    def __init__(
        self, calls: Sequence[Call], again: Callable[..., Call | None], search: Search
    ) -> None:
        self._calls, self._again, self._search = calls, again, search
        self._runs = search.a, search.b
        self._calls_left = min(affordable(calls), _MOST_CALLS)
        self._values: list[dict[int, Any]] = []
        self._ends = 0, 0
        self._rows: list[Any] = [slice(None), slice(None)]  # of each end, that are compared
        self._first: list[Any] = []  # the elements of those rows, before any repair

    def narrowed(self, finding: Finding) -> Finding | None:
        """Returns a change within a stretch that has just one line, if an experiment finds one."""
        if finding.ends is None or max(map(len, finding[:2])) > LONGEST_STRETCH:
            return None
        self._ends = finding.ends
        if self._calls[0].graph.size[finding.ends[0]] < 2:  # too many changes could repair that
            return None
        nodes = self._search.parts(finding)
        for call, own, end in zip(self._calls, nodes, self._ends, strict=True):
            wanted = {*own, end, *(x for node in own for x in call.graph.inputs(node))}
            if (again := self._again(call, wanted=wanted, last=max(wanted))) is None:
                return None
            self._values.append(again.plan.values)
        if not self._align():
            return None
        is_one_line = len(lines_of(finding, self._calls[0].graph, self._calls[1].graph)[0]) <= 1
        pairs = [] if is_one_line else self._pairs(*nodes)
        near = [each for apart, each in pairs if apart < candidates.NEAR]
        attempts = (
            self._exchanged(finding, near),
            self._skipped(finding, self._inputs),
            self._rescaled(finding),
            self._exchanged(finding, [each for _, each in pairs if each not in near]),
            self._skipped(finding, self._earlier),
        )
        return next((found for attempt in attempts for found in attempt), None)

    def _align(self) -> bool:
        """Chooses the elements of the two ends that are compared.

        Where one end is a piece of the other, each of its rows goes with the nearest row of that.
        """
        ends = [x[end] for x, end in zip(self._values, self._ends, strict=True) if end in x]
        if len(ends) < 2 or not ends[1].size:
            return False
        if ends[0].size != ends[1].size:
            if ends[0].shape[-1:] != ends[1].shape[-1:]:
                return False
            side = int(ends[0].size > ends[1].size)
            piece, whole = (np.reshape(ends[n], (-1, ends[0].shape[-1])) for n in (side, 1 - side))
            chosen = np.arange(len(piece))[:: -(-len(piece) // _MOST_ROWS)]
            apart = np.square(whole).sum(1) - 2 * piece[chosen] @ whole.T
            self._rows[side], self._rows[1 - side] = chosen, apart.argmin(1)
        self._first = [self._compared(side, each) for side, each in enumerate(ends)]
        return bool(np.isfinite(self._first).all())

    def _compared(self, side: int, end: Any) -> Any:
        return (
            end.reshape(-1, end.shape[-1])[self._rows[side]]
            .astype(np.result_type(end, float))
            .ravel()
        )

    def _pairs(self, here: list[int], there: list[int]) -> list[tuple[float, tuple[int, int]]]:
        """Returns the pairs of one size with their distances, in this run's order."""
        apart = candidates.distances(*self._runs, here, there)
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
            side = int(self._calls[0].graph.site_of(node).role in ("part", "line"))
            value = self._values[not side].get((node, other)[not side])
            if self._is_repaired(side, self._with(side, (node, other)[side], value)):
                yield found

    def _skipped(
        self, finding: Finding, sources: Callable[[int, int], Iterable[int]]
    ) -> Iterator[Finding]:
        """Leaves out the ops that lead to a node from one of its `sources`."""
        for side, stretch in enumerate(finding[:2]):
            graph = self._calls[side].graph
            for node in stretch:
                for given in sources(side, node):
                    is_alike = graph.detail_of(given).shape == graph.detail_of(node).shape
                    value = self._values[side].get(given) if is_alike else None
                    if self._is_repaired(side, self._with(side, node, value)):
                        found = Finding(_between(graph, given, node, stretch), ())
                        found = found.swapped() if side else found
                        yield found._replace(ends=self._ends, is_cut=finding.is_cut)

    def _inputs(self, side: int, node: int) -> Iterable[int]:
        return dict.fromkeys(self._calls[side].graph.inputs(node))

    def _earlier(self, side: int, node: int) -> Iterable[int]:
        """Returns the arrays that both runs have, and that reach a node by several ops."""
        run = self._runs[side]
        made = sorted(run.graph.ancestors([node], run.is_matched.__getitem__))
        return [x for x in run.given_to(made) if x not in run.graph.inputs(node)]

    def _rescaled(self, finding: Finding) -> Iterator[Finding]:
        """Fits a factor or an offset to the ops that take numbers. Just one line must allow it."""
        graph = self._calls[0].graph
        found: dict[str | None, int] = {}
        for node in (x for x in finding.here if _takes_number(graph, x) and self._is_affine(x)):
            value, line = self._values[0][node], deepest_line(graph.site_of(node).place)
            offset = np.sqrt(np.square(value).mean())
            if line not in found and (self._fits(node, value) or self._fits(node, offset)):
                found[line] = node
        if len(found) == 1 and self._calls_left:
            yield finding._replace(here=(*found.values(),))

    def _is_affine(self, node: int) -> bool:
        """Tells whether an op merely scales or shifts an input."""
        values = self._values[0]
        if node not in values:
            return False
        given = [values[x] for x in self._calls[0].graph.inputs(node) if x in values]
        alike = [each.ravel() for each in given if each.shape == values[node].shape]
        # An input that is a view, or has just one number, cannot be checked.
        lines = (
            abs(np.corrcoef(each, values[node].ravel())[0, 1]) for each in alike if len(each) > 1
        )
        return all(not each < 1 - 1e-9 for each in lines)

    def _fits(self, node: int, direction: Any) -> bool:
        """Tells whether some multiple of an array, added to a node, repairs the end."""
        value, last, amount = self._values[0][node], 0.0, 1e-4
        residual = self._first[0] - self._first[1]
        for _ in range(_FITTING_STEPS):  # the secant method, in the least squares
            if (end := self._with(0, node, value + amount * direction)) is None:
                return False
            if self._is_repaired(0, end):
                return True
            before, residual = residual, end - self._first[1]
            slope = (residual - before) / (amount - last)
            if not 0 < (length := np.vdot(slope, slope).real) < np.inf:
                return False
            change = -np.vdot(slope, residual).real / length
            if not np.linalg.norm(residual + change * slope) < np.linalg.norm(residual) / 2:
                return False
            last, amount = amount, amount + change
        return False

    def _with(self, side: int, node: int, value: Any) -> Any:
        """Returns the end of one run's stretch, when a node has another value. None if untried."""
        call, end = self._calls[side], self._ends[side]
        is_op = call.graph.site_of(node).role in ("op", "kernel")
        if value is None or not is_op or not self._calls_left:
            return None
        kind = self._values[side].get(node, value).dtype.kind
        if {kind, value.dtype.kind} - {*"biu"} and kind != value.dtype.kind:
            return None  # only integers and booleans can stand for each other
        self._calls_left -= 1
        again = self._again(call, given={node: value}, wanted={end}, last=max(node, end))
        if again is None or end not in again.plan.values:
            return None
        if again.graph.site_of(end) != call.graph.site_of(end):  # the value has changed its course
            return None
        return self._compared(side, again.plan.values[end])

    def _is_repaired(self, side: int, end: Any) -> bool:
        if end is None:
            return False
        arrays = self._first[side], end, self._first[1 - side]
        # The runs may lay out their ends differently, and then only the sorted elements can agree.
        for first, last, goal in arrays, map(np.sort, arrays):
            before = np.linalg.norm(first - goal)
            if (
                CLOSE**2 * np.linalg.norm(goal) < before
                and np.linalg.norm(last - goal) < _LEFT * before
            ):
                return True
        return False


def _between(graph: Graph, first: int, last: int, stretch: Sequence[int]) -> tuple[int, ...]:
    """Returns the ops of a stretch that are left out if one node takes the place of a later one."""
    if first in graph.inputs(last):
        return (last,)
    made = graph.ancestors([last], lambda each: each <= first)
    return tuple(each for each in stretch if each in made)


def _takes_number(graph: Graph, node: int) -> bool:
    """Tells whether an op is given a number beside its arrays, other than a default of 0 or 1."""
    numbers = (x for name, x in graph.detail_of(node).arguments if name not in ("dim", "dim0"))
    return any(
        isinstance(each, int | float) and abs(each) not in (0, 1, np.inf) for each in numbers
    )
