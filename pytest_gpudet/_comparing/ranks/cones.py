"""Find the first ops of a run whose outputs match no array of the other run, whole or sharded."""

import math
from collections.abc import Iterator, Sequence

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.ranks.pieces import Pieces, is_equal
from pytest_gpudet._libraries.sketches import LENGTH
from pytest_gpudet._recording.graph import NOISE

_MOVES = ("copy", "view", "write", "number", "received")
_LONGEST_FORMULA = 8  # the most ops that may correspond to a single op of the other run


class Cone:
    """The unmatched nodes of one run from which its differing results were computed."""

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
        calls = (run.peers[each] for each in firsts if later.isdisjoint(run.peers[each]))
        self.starts = [next(x for x in peers if self.matches[x] is None) for peers in calls]
        """The earliest suspects: those that depend on no other suspect, on any rank."""
        self.first_wrong = min(self.starts, default=len(self.graph))

    def is_move(self, node: int) -> bool:
        is_unread = not self.side.norm[node]
        return self.graph.site_of(node).role in _MOVES or is_unread or node in self._buffers

    def _find_buffers(self) -> set[int]:
        """Find the flat buffers that pack several arrays for one collective, and scaled copies."""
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
        """Find the unmatched nodes whose readers all give arrays that match.

        The backward ops that read a forward node are ignored.
        """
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
        """Whether the first suspect's exact value contains rounding, which may prevent a match."""
        graph = self.graph
        made = graph.ancestors(self.starts[:1], lambda x: self.matches[x])
        return any(graph.measures[each, NOISE] and self.side.unit[each] for each in made)

    def given(self, node: int) -> Iterator[int]:
        """Yield the arrays that an op reads, following copies back as far as a collective."""
        waiting = [*self.graph.inputs(node)]
        for each in waiting:
            is_copy = self.is_move(each) and self.graph.site_of(each).role != "received"
            if self.matches[each] is None and is_copy and self.graph.inputs(each):
                waiting += (x for x in self.graph.inputs(each) if x not in waiting)
            else:
                yield each

    def received(self, node: int) -> list[int]:
        """Return the outputs of collectives that an op reads and that have no match."""
        given = (each for each in self.given(node) if self.matches[each] is None)
        return [each for each in given if self.graph.site_of(each).role == "received"]

    def formula(self, node: int) -> list[int]:
        """Return a node and the next few on its rank that lead to the differing results."""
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

    def sizes(self, node: int) -> list[int]:
        """Return the size of each distinct array that the ranks get from one call."""
        return [self.graph.size[each] for each in self.run.distinct(self.run.peers[node])]

    def ops(self, node: int) -> list[object]:
        return [self.side.op[each] for each in self.formula(node) if not self.is_move(each)]
