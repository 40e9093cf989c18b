"""Match an array that is divided among ranks or micro-batches with the other run's array.

The outputs of one op on all ranks are treated as one array. If they are partial sums, their
sketches add up to the sketch of the whole, since sketches are linear. If they are slices along any
axis, their sums and squared norms add up. A match may be off by a constant factor, as a gradient is
until it has been averaged.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._libraries.sketches import FIRST_SUM, LENGTH, TOTAL
from pytest_gpudet._values.limits import CLOSE

Kind: TypeAlias = Literal["copy", "slices", "partial"]
# This tolerance is far above float64's rounding, and too tight for two arrays to meet by chance.
AGREE = CLOSE**1.5
_MOST_CANDIDATES = 64


class Match(NamedTuple):
    kind: Kind
    factor: float  # this run's array divided by the other run's
    other: int  # the matching node in the other run


class _Whole(NamedTuple):
    """One way to combine some nodes into an array: as replicas, slices or partial sums."""

    kind: Kind
    node: int
    size: int
    norm: float  # NaN for partial sums
    total: float
    sums: Any  # None for slices

    @property
    def keys(self) -> Iterator[tuple[bool, float]]:
        """Scale-invariant lookup keys. Only the first depends on the order of the elements."""
        if self.sums is not None and self.sums.any():
            yield True, float(self.sums[0] / np.linalg.norm(self.sums))
        if self.norm > 0:
            yield False, self.total / self.norm / math.sqrt(self.size)


def is_equal(x: float, y: float) -> bool:
    return math.isclose(x, y, rel_tol=CLOSE)


def factor_between(sums: Any, others: Any) -> float | None:
    """Return the factor that scales `others` to `sums`, or None if they are not proportional."""
    factor = float(sums @ others) / (float(others @ others) or math.nan)
    is_parallel = np.linalg.norm(sums - factor * others) <= AGREE * np.linalg.norm(sums)
    return factor if factor and is_parallel else None


class Pieces:
    """The arrays of one run. Set `other` to the other run's before calling `match`."""

    other: "Pieces"

    def __init__(self, side: Side) -> None:
        self.side, self.graph = side, side.graph
        numbers: dict[object, int] = {}
        alike = (each._replace(rank=None, views=()) for each in self.graph.sites)
        sites = [numbers.setdefault(each, len(numbers)) for each in alike]
        turns = Counter[object]()
        calls, loops = (defaultdict[object, list[int]](list) for _ in range(2))
        self.peers: list[list[int]] = []
        """For each node, the outputs of the same call on all ranks."""
        self._loops: list[list[int]] = []
        """For each node, the outputs of all calls from the same place during its step."""
        for node, site in enumerate(self.graph.site):
            step = self.graph.step_of(node)
            turns[step, site] += 1
            self.peers.append(calls[step, sites[site], turns[step, site]])
            self._loops.append(loops[step, sites[site]])
            self.peers[node].append(node)
            self._loops[node].append(node)
        for group in calls.values():
            group.sort(key=lambda each: self.graph.site_of(each).rank or 0)
        self._matches: dict[tuple[int, int], Match | None] = {}
        self._indexes: dict[int, dict[object, list[tuple[float, int, _Whole]]]] = {}

    def sums(self, nodes: Sequence[int]) -> Any:
        return self.graph.exact[[*nodes], FIRST_SUM:].sum(0)

    def distinct(self, nodes: Sequence[int]) -> list[int]:
        """Return the nodes without the replicas that other ranks hold."""
        return list({self.side.twin[each]: each for each in reversed(nodes)}.values())[::-1]

    def scale_of(self, node: int) -> float | None:
        """Return an op's factor if it only multiplies one array by a number."""
        graph, side, inputs = self.graph, self.side, self.graph.inputs(node)
        arrays = [x for x in inputs if graph.size[x] > 1 or not side.is_constant[x]] or inputs[:1]
        if graph.site_of(node).role != "op" or len(arrays) != 1 or not side.norm[arrays[0]]:
            return None
        if graph.size[node] == graph.size[arrays[0]]:
            return factor_between(self.sums([node]), self.sums(arrays))
        norm, (other,) = graph.exact[node, LENGTH], graph.exact[arrays, LENGTH]
        is_expanded = graph.size[arrays[0]] == 1 and other and side.is_constant[node]
        return float(norm / other / math.sqrt(graph.size[node] or 1)) if is_expanded else None

    def _wholes(self, group: Sequence[int]) -> Iterator[_Whole]:
        graph = self.graph
        for nodes in {tuple(self.distinct(group)): 0, tuple(group): 0}:  # slices may be equal
            sizes, exact = [graph.size[each] for each in nodes], graph.exact[[*nodes]]
            norm, total = math.hypot(*exact[:, LENGTH]), float(exact[:, TOTAL].sum())
            if len(nodes) == 1:
                yield _Whole("copy", nodes[0], sizes[0], norm, total, self.sums(nodes))
            elif norm == norm:
                yield _Whole("slices", nodes[0], sum(sizes), norm, total, None)
                if len(set(sizes)) == 1 < len(self.distinct(nodes)):
                    yield _Whole("partial", nodes[0], sizes[0], math.nan, total, self.sums(nodes))

    def _index(self, step: int) -> dict[object, list[tuple[float, int, _Whole]]]:
        if step not in self._indexes:
            index = self._indexes[step] = defaultdict(list)
            ends = [0, *self.graph.ends, len(self.graph)][step : step + 2]
            nodes = range(*ends) if len(ends) == 2 else ()
            groups = {(x[0], len(x)): x for n in nodes for x in (self.peers[n], self._loops[n])}
            for whole in (each for group in groups.values() for each in self._wholes(group)):
                for has_order, key in whole.keys:
                    entries = index[has_order, whole.size]
                    entries.append((key, len(entries), whole))
            for entries in index.values():
                entries.sort()
        return self._indexes[step]

    @cached_property
    def _is_noise(self) -> Any:
        """Whether each node is zero, or would be without rounding."""
        return self.graph.exact[:, LENGTH] <= CLOSE * self.graph.sketch[:, LENGTH]

    def match(self, node: int) -> Match | None:
        """Find the other run's array of which this node is a replica, a slice or a partial sum."""
        twin = self.other.side.first.get(self.side.keys[node], NONE)
        if twin != NONE and not self._repeats_one_piece(node, twin):
            return Match("copy", 1.0, twin)
        for group in self.peers[node], self._loops[node]:
            if (key := (group[0], len(group))) not in self._matches:
                self._matches[key] = self._best(group)
            if found := self._matches[key]:
                return found
        return Match("copy", 1.0, NONE) if self._is_noise[node] and self.side.norm[node] else None

    def _repeats_one_piece(self, node: int, twin: int) -> bool:
        """Return True if every rank computes the same shard, while the other run's ranks differ."""
        if len(self.peers[node]) == 1 or self.side.is_constant[node]:
            return False
        return (
            len(self.distinct(self.peers[node]))
            == 1
            < len(self.other.distinct(self.other.peers[twin]))
        )

    def _best(self, group: Sequence[int]) -> Match | None:
        node, theirs = group[0], self.other.side
        index, found = self.other._index(self.graph.step_of(node)), []
        for whole in self._wholes(group):
            for has_order, key in whole.keys:
                entries = index.get((has_order, whole.size), [])
                start = bisect_left(entries, (key - AGREE,))
                for its_key, _, other in entries[start : start + _MOST_CANDIDATES]:
                    if its_key > key + AGREE:
                        break
                    if factor := self._factor(whole, other, has_order):
                        found.append(
                            Match(whole.kind if has_order else "slices", factor, other.node)
                        )

        def rank(each: Match) -> tuple[bool, bool]:
            return not is_equal(each.factor, 1), theirs.op[each.other] != self.side.op[node]

        return min(found, key=rank, default=None)

    def _factor(self, whole: _Whole, other: _Whole, has_order: bool) -> float | None:
        """Return the factor between two arrays, or None if they do not match.

        Scalars and constants can be proportional by chance. They match only at a factor that their
        inputs or the number of ranks explain.
        """
        if has_order:
            factor, is_telling = factor_between(whole.sums, other.sums), whole.size > 1
        elif "slices" in (whole.kind, other.kind) and not self._is_gathered(whole.node):
            mean = abs(whole.total) / whole.norm / math.sqrt(whole.size)
            factor, is_telling = whole.norm / other.norm, CLOSE < mean < 1 - CLOSE
        else:
            return None
        if factor is None or (is_telling and not self.side.is_constant[whole.node]):
            return factor
        given = (self._known(each) for each in self.graph.inputs(whole.node))
        expected = [1.0, *(each.factor for each in given if each)]
        expected += [len(self.peers[whole.node])] * (whole.kind == "partial")
        return factor if any(math.isclose(factor, x, rel_tol=AGREE) for x in expected) else None

    def _is_gathered(self, node: int) -> bool:
        """Return True for an array that was gathered from all ranks, where order must match."""
        roles = [self.graph.site_of(each).role for each in self.graph.inputs(node)]
        return "received" in roles and len(self.distinct(self.peers[node])) == 1

    def _known(self, node: int) -> Match | None:
        """Return a node's match if it is already cached, which avoids a deep recursion."""
        groups = self.peers[node], self._loops[node]
        return next(filter(None, (self._matches.get((x[0], len(x))) for x in groups)), None)
