"""Find where two runs diverge that divide their arrays among ranks in different ways.

The search goes back from the results, through the arrays that the other run has in no form. The
first of those is the cause, unless it is given an array that still needs a reduction or a factor.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._comparing.judging.pairing import changed_arguments
from pytest_gpudet._comparing.ranks import reductions
from pytest_gpudet._comparing.ranks.pieces import Match, Pieces, factor_between, is_equal
from pytest_gpudet._comparing.ranks.reductions import Cause
from pytest_gpudet._comparing.results import is_made_after
from pytest_gpudet._libraries.sketches import LENGTH
from pytest_gpudet._recording.graph import NOISE

_MOVES = ("copy", "view", "write", "number", "received")
_LONGEST_FORMULA = 8  # ops that one run may have for one of the other's


def cause(a: Side, b: Side, results: Sequence[tuple[int, int]]) -> Cause | None:
    """Returns None if the ranks play no part in the difference, or if it cannot be followed."""
    if not (a.graph.is_exact and results) or not (_spread(a) or _spread(b)):
        return None
    if _spread(b) > _spread(a):
        found = cause(b, a, [each[::-1] for each in results])
        return found and found.swapped()
    mine, theirs = Pieces(a), Pieces(b)
    mine.other, theirs.other = theirs, mine
    here, there = _Cone(mine, [x for x, _ in results]), _Cone(theirs, [y for _, y in results])
    for node, other in sorted(results):
        if not is_made_after(a.graph, node, here.first_wrong) and (
            match := _of_result(mine, node, other)
        ):
            return reductions.of_match(mine, node, match)
    if not here.starts or here.has_noise:
        return None
    return _at_start(here, there)


def _spread(side: Side) -> tuple[int, ...]:
    """Orders runs by how far they are distributed. It is empty for one process."""
    ranks = {site.rank for site in side.graph.sites} - {None}
    return (any(x.role == "received" for x in side.graph.sites), len(ranks)) if ranks else ()


def _of_result(run: Pieces, node: int, other: int) -> Match | None:
    """Tells whether a result is right but for a reduction or a factor."""
    nodes, theirs = run.distinct(run.peers[node]), run.other.sums([other])
    if len({run.graph.size[x] for x in nodes}) > 1:
        return None
    if run.graph.size[node] > 1 and (factor := factor_between(run.sums([node]), theirs)):
        return Match("copy", factor, other)
    factor = factor_between(run.sums(nodes), theirs) or 0.0
    count = len(run.peers[node])
    if run.graph.size[node] == 1 and not any(is_equal(factor, x) for x in (1, count, 1 / count)):
        return None  # any two numbers differ by some factor
    return Match("partial" if len(nodes) > 1 else "copy", factor, other) if factor else None


class _Cone:
    """The nodes of one run that lead to the results which differ, and that have no match."""

    def __init__(self, run: Pieces, results: Sequence[int]) -> None:
        self.run, self.side, self.graph = run, run.side, run.graph
        self.matches = [run.match(node) for node in range(len(self.graph))]
        unmatched = (each for each in results if self.matches[each] is None)
        self.nodes = self.graph.ancestors(unmatched, lambda x: self.matches[x])
        self._buffers = self._find_buffers()
        self._harmless = self._find_harmless()
        follows: set[int] = set()
        firsts = []
        for node in sorted(self.nodes):
            if not follows.isdisjoint(self.graph.inputs(node)):
                follows.add(node)
            elif self._is_suspect(node):
                follows.add(node)
                firsts.append(node)
        later = follows.difference(firsts)
        self.starts = [run.peers[x][0] for x in firsts if later.isdisjoint(run.peers[x])]
        """The first suspects, which follow no other on any rank."""
        self.first_wrong = min(self.starts, default=len(self.graph))

    def is_move(self, node: int) -> bool:
        is_unread = not self.side.norm[node]
        return self.graph.site_of(node).role in _MOVES or is_unread or node in self._buffers

    def _find_buffers(self) -> set[int]:
        """Finds the flat buffers that hold several arrays for one collective, scaled or not."""
        graph, sent, found = self.graph, set[int](), set[int]()

        def passes_on(node: int) -> bool:
            return graph.site_of(node).role in _MOVES or self.run.scale_of(node) is not None

        for node in sorted(self.nodes, reverse=True):
            if graph.site_of(node).role == "received" or (node in sent and passes_on(node)):
                sent.update(graph.inputs(node))
        for node in sorted(self.nodes):
            inputs = graph.inputs(node)
            norm = math.hypot(*graph.exact[inputs, LENGTH])
            is_packed = len(inputs) > 1 and is_equal(graph.exact[node, LENGTH], norm)
            is_packed |= graph.site_of(node).role == "write"
            if (node in sent and is_packed) or (not found.isdisjoint(inputs) and passes_on(node)):
                found.add(node)
        return found

    def _is_suspect(self, node: int) -> bool:
        return not (self.is_move(node) or self.side.is_constant[node] or node in self._harmless)

    def _find_harmless(self) -> set[int]:
        """Finds the nodes that went only into arrays that match, though backward reads them too."""
        graph, found = self.graph, set[int]()

        def is_backward(node: int) -> bool:
            return graph.site_of(node).place.phase == "backward"

        def is_right(node: int) -> bool:
            is_data = (
                self.side.unit[node] and self.side.norm[node] and not self.side.is_constant[node]
            )
            is_count = graph.size[node] == 1 and graph.site_of(node).output > 0
            return node in found or bool(self.matches[node] and is_data and not is_count)

        for node in (x for x in reversed(range(len(graph))) if self.matches[x] is None):
            readers = [x for x in graph.readers[node] if is_backward(x) <= is_backward(node)]
            if any(map(is_right, readers)) and all(is_right(x) for x in readers if x in self.nodes):
                found.add(node)
        return found

    @property
    def has_noise(self) -> bool:
        """Whether rounding is left in the first suspect, which may be why it has no match."""
        graph = self.graph
        made = graph.ancestors(self.starts[:1], lambda x: self.matches[x])
        return any(graph.measures[each, NOISE] and self.side.unit[each] for each in made)

    def given(self, node: int) -> Iterator[int]:
        """Yields the arrays that an op reads, looking through copies as far as a collective."""
        waiting = [*self.graph.inputs(node)]
        for each in waiting:
            is_copy = self.is_move(each) and self.graph.site_of(each).role != "received"
            if self.matches[each] is None and is_copy and self.graph.inputs(each):
                waiting += (x for x in self.graph.inputs(each) if x not in waiting)
            else:
                yield each

    def formula(self, node: int) -> list[int]:
        """Returns a node and those that follow it on its rank, on the way to the results."""
        found, rank = [node], self.graph.site_of(node).rank
        while sum(not self.is_move(each) for each in found) < _LONGEST_FORMULA:
            readers = (x for x in self.graph.readers[found[-1]] if x in self.nodes)
            following = min(
                (x for x in readers if self.graph.site_of(x).rank == rank), default=NONE
            )
            if following == NONE:
                break
            found.append(following)
        return found

    def ops(self, node: int) -> list[object]:
        return [self.side.op[each] for each in self.formula(node) if not self.is_move(each)]


def _at_start(here: _Cone, there: _Cone) -> Cause | None:
    node = here.starts[0]
    step = here.graph.step_of(node)
    others = [x for x in there.starts if there.graph.step_of(x) == step]
    other = next((x for x in others if there.side.op[x] == here.side.op[node]), [*others, NONE][0])
    given = [(x, match) for x in here.given(node) if (match := here.matches[x])]
    given = [each for each in given if not here.side.is_constant[each[0]]]
    if found := _of_inputs(here, node, given):
        return found
    if other != NONE and (found := _of_formula(here, node, there, other)):
        return found
    is_whole = all(x.kind == "copy" and is_equal(x.factor, 1) for _, x in given)
    is_whole &= all(
        here.graph.site_of(x).role != "received" or here.matches[x] for x in here.given(node)
    )
    is_whole &= here.side.keys[node] not in there.side.first
    if is_whole and (other == NONE or here.graph.size[node] == there.graph.size[other]):
        return None  # both runs have these arrays in one piece, as any two runs may
    if other == NONE or here.ops(node)[1:3] == there.ops(other)[:2]:
        return Cause(node, NONE, is_certain=other != NONE)
    if here.ops(node)[:2] == there.ops(other)[1:3]:
        return Cause(NONE, other, is_certain=True)
    if here.side.op[node] != there.side.op[other]:
        return Cause(_wrong_peer(here, node, other), other)
    for peer in here.run.peers[node]:
        if changes := changed_arguments(here.side, peer, there.side, other):
            (name, mine), (_, theirs) = changes[0]
            return Cause(peer, other, f"its argument {name} is {mine!r}, and was {theirs!r}", True)
    return _of_same_op(here, _wrong_peer(here, node, other), there, other)


def _of_inputs(here: _Cone, node: int, given: Sequence[tuple[int, Match]]) -> Cause | None:
    """Blames an input that is right but for a reduction or a factor, if the op needs it whole."""
    run, graph = here.run, here.graph
    for each, match in given:
        if match.kind == "partial" and len(run.peers[node]) >= len(run.peers[each]) > 1:
            return reductions.of_match(run, each, match, user=node)
    factors = [(each, match) for each, match in given if not is_equal(match.factor, 1)]
    if graph.site_of(node).place.phase == "backward":  # which any common factor passes through
        gradients = [x for x in given if graph.site_of(x[0]).place.phase == "backward"]
        if len(gradients) < 2 or is_equal(gradients[0][1].factor, gradients[-1][1].factor):
            return None
        (_, usual), *_, (last, match) = sorted(gradients)
        factors = [(last, match._replace(factor=match.factor / usual.factor))]
    return reductions.of_match(run, *factors[0]) if factors else None


def _of_formula(here: _Cone, node: int, there: _Cone, other: int) -> Cause | None:
    """Tries whether a reduction or a factor in a sum of terms would give the other run's array.

    That array may have no node for the one term, as when a bias is added within a product.
    """
    run, size = here.run, here.graph.size[node]
    mine = [each for each in here.formula(node) if here.graph.size[each] == size > 1]
    theirs = [each for each in there.formula(other) if there.graph.size[each] == size]
    for position, end in enumerate(mine):
        for lacking in (there.run.sums([each]) - run.sums([end]) for each in theirs):
            for term in reversed(mine[: position + 1]):
                own, peers = run.sums([term]), run.distinct(run.peers[term])
                if is_equal(factor_between(run.sums(peers) - own, lacking) or 0, 1):
                    return reductions.of_match(run, term, Match("partial", 1.0, NONE), user=end)
                is_received = here.graph.site_of(term).role == "received"
                if is_received and (more := factor_between(lacking, own)):
                    return reductions.of_match(run, term, Match("copy", 1 / (1 + more), NONE))
    return None


def _of_same_op(here: _Cone, node: int, there: _Cone, other: int) -> Cause:
    """Explains two calls of one op with the same arguments, on data that matches."""
    side, graph, peers = here.side, here.graph, here.run.peers[node]
    size = sum(there.graph.size[each] for each in there.run.distinct(there.run.peers[other]))
    if len(here.run.distinct(peers)) == 1 < len(peers) and graph.size[node] < size:
        return Cause(node, other, "every rank computes the same part of this array")
    for each in here.given(node):
        is_made = side.is_constant[each] and graph.inputs(each) and not side.is_input[each]
        if is_made and here.matches[each] is None:
            where = graph.site_of(node).place
            return Cause(
                here.run.peers[each][0],
                NONE,
                f"it gives {where.op} another mask, position or count",
            )
    if side.is_input[node]:
        return Cause(node, other, "its numbers are not those of the other run, in any order")
    return Cause(node, other, "what the ranks compute does not make up the other run's array")


def _wrong_peer(here: _Cone, node: int, other: int) -> int:
    """Returns the first rank's node that has none of the rows of the other run's."""
    theirs = here.run.other.graph.rows_of(other)
    peers = (x for x in here.run.peers[node] if not np.isin(here.graph.rows_of(x), theirs).any())
    return next(peers, node)
