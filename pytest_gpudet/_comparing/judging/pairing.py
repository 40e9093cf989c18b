"""Pair each node of one run with the node of another that has the same exact value.

Nodes are paired by their contents, so the two runs may be any code. Where both apply the same op to
arrays that agree, the outputs agree too, even if that op magnifies what little rounding is left.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side, distance, tolerance
from pytest_gpudet._libraries.nodes import Argument
from pytest_gpudet._values import limits
from pytest_gpudet._values.limits import BLIND, CLOSE, FLOAT64, GROWTH, MARGIN

_MOST_ALIKE = 8  # nodes that one op made of the same inputs, which are tried in turn


class Pairing:
    """Its lists have an entry for each node of `a`."""

    def __init__(self, a: Side, b: Side, floor: float = 0.0) -> None:
        """Nodes within `floor` of each other agree, whatever rounding explains."""
        self.a, self.b, self._floor = a, b, floor
        count = len(a.graph)
        self.partner = [NONE] * count
        self.distance = [0.0] * count  # from its partner, or else the largest among its inputs
        self.slack = [0.0] * count  # the largest change on its way that would have gone unseen
        self.change = [0.0] * count  # the size of a certain change on its way that is not undone
        self._made = _calls_of(b)
        self._position = 0  # in `b`, of the latest partner
        self._most_noise = max(b.noise, default=0.0)
        self._least_radius = b.index.least_radii(a.graph).tolist()
        for node, inputs in enumerate(a.graph.all_inputs):
            self._visit(node, inputs)
        self._made.clear()  # or the garbage collector would go through a list for each node

    def agree(self, node: int, other: int) -> bool:
        partner = self.partner[node]
        return partner != NONE and self.b.twin[partner] == self.b.twin[other]

    def _visit(self, node: int, inputs: Sequence[int]) -> None:
        a = self.a
        if (same := self.b.first.get(a.keys[node])) is not None:
            self.partner[node] = same
            return
        has_partners = self._inherit(node, inputs)
        if has_partners and self._pair_by_op(node, inputs):
            return
        radius = (
            max(self._widest(node), MARGIN**2 * self.distance[node], self._floor) * a.norm[node]
        )
        if radius < self._least_radius[node]:
            return
        is_swamped = a.is_swamped(node)
        if not is_swamped or all(self.partner[x] != NONE or a.is_constant[x] for x in inputs):
            self._pair_by_contents(node, inputs, radius, is_swamped)

    def _widest(self, node: int) -> float:
        """Returns the tolerance that a node could have against any node of the other run."""
        a = self.a
        noise = max(a.noise[node], self._most_noise) if a.unit[node] else FLOAT64
        error = max(noise * a.gain[node], a.dropped[node])
        return limits.tolerance(noise, error, a.graph.size[node])

    def _inherit(self, node: int, inputs: Sequence[int]) -> bool:
        """Gives a node the largest figures of its inputs, and tells whether all have partners."""
        distance, slack, change, has_partners = self.distance, self.slack, self.change, True
        for each in inputs:
            if distance[each] > distance[node]:
                distance[node] = distance[each]
            if slack[each] > slack[node]:
                slack[node] = slack[each]
            if change[each] > change[node]:
                change[node] = change[each]
            if self.partner[each] == NONE:
                has_partners = False
        return has_partners

    def _limit(self, node: int, other: int) -> float:
        """Before a node is paired, its `distance` is that of its inputs."""
        is_exact = max(self.a.noise[node], self.b.noise[other]) <= FLOAT64
        growth = (MARGIN**2 if is_exact else MARGIN) if self.a.unit[node] else 0
        inherited = growth * self.distance[node]
        return max(tolerance(self.a, node, self.b, other), inherited, self._floor)

    def _pair(self, node: int, other: int, apart: float, is_swamped: bool) -> None:
        self.partner[node], self.change[node], self._position = other, 0.0, other
        if apart == apart and not is_swamped:
            self.distance[node] = apart

    def _pair_by_op(self, node: int, inputs: Sequence[int]) -> bool:
        """Looks for what the other run's same op made of the partners of the inputs."""
        a, b = self.a, self.b
        partners = (b.twin[self.partner[each]] for each in inputs)
        alike = self._made.get((a.op[node], *partners, *a.graph.views_of(node)), [])
        if len(alike) > _MOST_ALIKE:
            start = max(bisect_left(alike, self._position) - _MOST_ALIKE // 2, 0)
            alike = alike[start : start + _MOST_ALIKE]
        changes = []
        for apart, other in sorted((distance(a, node, b, each), each) for each in alike):
            if changed_arguments(a, node, b, other):
                changes.append(apart if apart == apart else 1.0)
                continue
            is_same_call = a.graph.detail_of(node)[1:] == b.graph.detail_of(other)[1:]
            is_unread = apart != apart and not (a.norm[node] and b.norm[other])
            if apart <= self._limit(node, other) or (
                is_same_call and (is_unread or self._is_magnified(node, inputs, other, apart))
            ):
                self._pair(node, other, apart, a.is_swamped(node))
                return True
        # A call whose numbers differ only in their last digits may be this one's counterpart.
        if inputs and len(changes) == len(alike) > 0 and min(changes) > self._floor:
            self.change[node] = min(*changes, 1.0)
        return False

    def _is_magnified(self, node: int, inputs: Sequence[int], other: int, apart: float) -> bool:
        """Tells whether the difference between two calls' inputs explains that of their outputs."""
        a, given = self.a, self.distance[node]
        mine, theirs = a.graph.site_of(node), self.b.graph.site_of(other)
        if mine.role == "line" and mine.place.op != theirs.place.op:
            return False  # the same line calls another function
        size = max(a.norm[node], self.b.norm[other])
        if apart > BLIND and size < MARGIN * self._rounding_of_inputs(node, inputs):
            return True  # it is a residual, and all rounding
        if not given or not apart < math.inf:
            return False
        if apart <= GROWTH * given:
            return True
        if max(a.noise[node], self.b.noise[other]) <= FLOAT64 and a.precision[node] > FLOAT64:
            return False  # its own error has shown how sensitive it is
        if mine.role == "op" or not a.unit[node]:  # it may round, divide or choose
            return True
        return apart * a.norm[node] <= GROWTH * max(self.distance[x] * a.norm[x] for x in inputs)

    def _rounding_of_inputs(self, node: int, inputs: Sequence[int]) -> float:
        """Returns the absolute error that a line is given, since it reads the real values."""
        a, theirs = self.a, self.b.graph.digest
        if a.graph.site_of(node).role != "line":
            return 0.0
        unequal = (x for x in inputs if a.graph.digest[x] != theirs[self.partner[x]])
        errors = (max(a.error[x], a.unit[x], self.distance[x]) * a.norm[x] for x in unequal)
        return max(errors, default=0.0)

    def _pair_by_contents(
        self, node: int, inputs: Sequence[int], radius: float, is_swamped: bool
    ) -> None:
        a, b, size = self.a, self.b, self.a.graph.size[node]
        other, _ = b.index.nearest(a.graph.exact[node].tolist(), size, radius, self._position)
        if other == NONE:
            return
        apart, limit = distance(a, node, b, other), self._limit(node, other)
        if not apart <= min(limit, 1 / MARGIN):
            if a.is_input[node] and b.is_input[other] and apart < 1 / MARGIN:
                self.change[node] = apart
            return
        change = self.change[node] or self._change_of_input(node, inputs, other)
        is_undone = apart <= max(change / MARGIN**2, self._floor) and self._share_step(node, other)
        if change and not is_undone:
            self.change[node] = change
            return
        self._pair(node, other, apart, is_swamped)
        self.slack[node] = max(self.slack[node], limit)

    def _share_step(self, node: int, other: int) -> bool:
        """A weight may by chance be what the other run's is a step later. Either may be resumed."""
        here, there = self.a.graph, self.b.graph
        skew = here.step_of(node) - there.step_of(other)
        return skew in (0, len(here.updates) - len(there.updates)) or not (here.ends and there.ends)

    def _change_of_input(self, node: int, inputs: Sequence[int], other: int) -> float:
        """Measures the one input that differs between two calls of an op, before noise hides it."""
        a, b, theirs = self.a, self.b, self.b.graph.inputs(other)
        if a.op[node] != b.op[other] or len(inputs) != len(theirs):
            return 0.0
        unlike = [(x, y) for x, y in zip(inputs, theirs, strict=True) if not self.agree(x, y)]
        if len(unlike) != 1 or a.is_constant[x := unlike[0][0]]:
            return 0.0
        apart, limit = distance(a, x, b, y := unlike[0][1]), max(tolerance(a, x, b, y), CLOSE)
        return min(apart, 1.0) if apart > max(limit, MARGIN * self.distance[x]) else 0.0


def _calls_of(side: Side) -> dict[object, list[int]]:
    """Returns a run's live nodes by their op, the twins of their inputs, and the views of those."""
    graph = side.graph
    found: dict[object, list[int]] = defaultdict(list)
    twins = [side.twin[each] for each in graph.edges]
    for node in side.live:
        start, end = graph.starts[node], graph.starts[node + 1]
        found[side.op[node], *twins[start:end], *graph.views[start:end]].append(node)
    return found


def changed_arguments(a: Side, node: int, b: Side, other: int) -> list[tuple[Argument, Argument]]:
    """Returns the arguments that surely make two calls of an op differ: numbers, modes and seeds.

    Whole numbers and lists are left out, since axes and sizes can be written in several ways.
    """
    mine, theirs = a.graph.detail_of(node).arguments, b.graph.detail_of(other).arguments
    if mine == theirs:
        return []
    followed = a.graph.site_of(node).names  # numbers that came from arrays are inputs
    pairs = by_name(mine, theirs)
    return [(x, y) for x, y in pairs if x[0] not in followed and _differ(x[1], y[1])]


def by_name(
    mine: Sequence[Argument], theirs: Sequence[Argument]
) -> Iterator[tuple[Argument, Argument]]:
    """Pairs two calls' arguments. One call may lack some, as where its mask is a tensor."""
    left = list(theirs)
    for argument in mine:
        if other := next((each for each in left if each[0] == argument[0]), None):
            left.remove(other)
            yield argument, other


def _differ(x: object, y: object) -> bool:
    if isinstance(x, str) and isinstance(y, str):
        return x != y and x.isalnum()
    if isinstance(x, int | float) and isinstance(y, int | float) and float in (type(x), type(y)):
        return x == x and not math.isclose(x, y, rel_tol=CLOSE)
    return False
