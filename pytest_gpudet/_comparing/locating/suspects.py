"""Find the nodes of one run at which a difference may begin: those that the other run lacks."""

from collections.abc import Collection, Container, Sequence
from typing import Any

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.locating import padding, rows
from pytest_gpudet._comparing.locating.flow import Flow

LONGEST_STRETCH = 64  # ops without a match, beyond which their place says nothing


class Suspects(Flow):
    """One run's nodes that lead to the results which differ, and that have no match."""

    is_matched: list[bool]  # the other run has it too: whole, or row by row apart from padding
    is_harmless: list[bool]  # it went only into arrays that match, as the parts of a fused op do
    cone: set[int]  # the results, and the unmatched nodes that they come from
    suspects: list[int]  # those of them that are computed from data, and are not harmless
    depth: dict[int, int]  # of the suspects and all that follows: the longest chain of them

    def __init__(self, pairing: Pairing, results: Sequence[int], step: int) -> None:
        super().__init__(pairing.a, step)
        self.pairing, self.partner = pairing, pairing.partner
        self.rows = rows.Rows(pairing.a, pairing.b)
        self.is_cut = padding.is_cut(self, self.rows, pairing)
        """Whether the runs batch their data differently, so that nodes are matched by rows too."""
        self._results, self._excused = results, set[int]()

    def excuse(self, nodes: Collection[int], *, undo: bool = False) -> None:
        """Takes the rows that these nodes alone have for padding."""
        if nodes:
            self._excused = self._excused - {*nodes} if undo else self._excused | {*nodes}
            self.match()

    def unpair_coincidences(self, other: "Suspects") -> None:
        """Takes back the matches that prove nothing.

        An op may give an old value again where the other run's gives another. And data that has
        come out as zeros matches any other zeros, whatever op made those.
        """
        side = self.side
        zeroing = {other.side.op[x] for x in other.side.live if not other.side.norm[x]}
        for node in side.live:
            if self.partner[node] == NONE or side.is_constant[node] or side.is_input[node]:
                continue
            is_repeat, is_zero = side.twin[node] != node, side.unit[node] and not side.norm[node]
            if not (is_repeat or is_zero) or self.graph.site_of(node).role not in ("op", "line"):
                continue
            if (turn := self.in_turn(node, other)) is not None:
                is_chance = not self.pairing.agree(node, turn)
            else:
                is_chance = bool(is_zero) and side.op[node] not in zeroing
            if is_chance:
                self.partner[node] = NONE

    def match(self) -> None:
        graph = self.graph
        self.is_matched = [each != NONE for each in self.partner]
        if self.is_cut:
            self.is_matched = padding.matched(self, self.rows, self.partner, self._excused)
            for node in self._results:  # no row of a result is padding
                self.is_matched[node] &= not self.rows.missing[node]
        self.cone = graph.ancestors(self._results, lambda x: self.is_matched[x] or x < self.first)
        self.is_harmless = self._harmless()
        self.suspects, self.depth = [], {}
        for node in sorted(self.cone):
            before = max([self.depth.get(each, 0) for each in graph.all_inputs[node]], default=0)
            if self.is_suspect(node):
                self.suspects.append(node)
                self.depth[node] = before + (not self.is_copy(node))
            elif before:
                self.depth[node] = before

    def _harmless(self) -> list[bool]:
        """Backward reads such nodes too, and so may a later layer, which does not count."""
        side, graph, stage, found = self.side, self.graph, self.stage, [False] * len(self.graph)

        def is_right(node: int) -> bool:
            is_data = side.unit[node] and side.norm[node] and not side.is_constant[node]
            is_count = graph.size[node] == 1 and graph.site_of(node).output > 0
            return found[node] or bool(self.is_matched[node] and is_data and not is_count)

        def use(node: int) -> object:
            return side.op[node], graph.site_of(node).place.stack[-1:]

        unmatched = [node for node in side.live if not self.is_matched[node]]
        for node in reversed(unmatched):
            if not any(map(is_right, graph.readers[node])):
                continue
            readers = [
                x
                for x in graph.readers[node]
                if stage[x] == stage[node] and graph.site_of(x).role != "part"
            ]
            if good := {use(each) for each in readers if is_right(each)}:
                bad = (x for x in readers if x in self.cone and not is_right(x))
                found[node] = all(use(x) in good and not self.rows.shared[node] for x in bad)
        for node in unmatched:  # what an op saves for backward goes with its result
            site = graph.site_of(node)
            if 0 < site.output <= node and site.place.phase == "forward":
                is_saved = all(stage[each] != stage[node] for each in graph.readers[node])
                found[node] |= is_saved and (is_right(node - site.output) or graph.size[node] == 1)
        return found

    def is_suspect(self, node: int) -> bool:
        is_computed = not (self.side.is_input[node] or self.side.is_constant[node])
        is_cleared = self.is_matched[node] or self.is_harmless[node]
        return is_computed and not is_cleared and node >= self.first

    @property
    def has_suspects(self) -> bool:
        return any(self.rows.missing[node] for node in self.suspects)

    def is_by_rows(self, node: int) -> bool:
        return self.is_matched[node] and self.partner[node] == NONE

    def has_lost_rows(self, node: int) -> bool:
        """Tells whether a node leads to the results that differ, with rows that may be wrong."""
        if self.is_matched[node]:
            return bool(self.rows.missing[node])
        return node in self.depth and not self.is_harmless[node]

    def earliest(self) -> list[int]:
        """Returns the first suspects of each site, those that follow the fewest others first."""
        ops = (x for x in self.suspects if not self.is_copy(x))
        found: dict[object, int] = {}
        for node in sorted(ops, key=lambda each: (self.level(each), self.depth[each], each)):
            found.setdefault((self.graph.call_site[node], self.depth[node]), node)
            if len(found) == LONGEST_STRETCH:
                break
        return [*found.values()]

    def losses(self, other: "Suspects") -> tuple[list[int], set[int]]:
        """Returns the first nodes that share only some rows with pieces of the other run.

        Also returns all that follow from those.
        """
        graph, firsts, later = self.graph, [], set[int]()
        lost: set[int] = set()
        for node in sorted(each for each in self.cone if not self.is_matched[each]):
            if not lost.isdisjoint(graph.inputs(node)):
                lost.add(node)
                later.add(node)
            elif self.rows.shared[node] and not self.side.is_constant[node]:
                pieces = (
                    x for x in self.rows.holders(node) if other.graph.size[x] != graph.size[node]
                )
                if self._kind(node) in map(other._kind, pieces):
                    lost.add(node)
                    firsts.append(node)
        return firsts, later

    def _kind(self, node: int) -> object:
        return self.side.op[node], rows.width(self.graph, node), self.graph.site_of(node).role

    def padded(self, firsts: list[int], other: "Suspects", left_out: Container[int]) -> set[int]:
        """Returns those of some nodes for whose data the other run has no suspect.

        That run has no use for their missing rows, which are padding or work that is thrown away.
        """
        if not firsts:
            return set()
        lost = other._rows_given_to([x for x in other.suspects if x not in left_out])
        given = {each: self._rows_given_to(self.stretch(each)) for each in firsts}
        return {each for each, keys in given.items() if not rows.are_among(keys, lost).any()}

    def _rows_given_to(self, nodes: Sequence[int]) -> Any:
        """Returns the sorted keys of the rows of data that some ops read.

        Masked scores have none.
        """
        given = self.given_to(nodes)
        keyless = [x for x in given if not self.rows.shared[x] and not self.rows.missing[x]]
        read = *nodes[:-1], *given, *self.given_to(keyless)
        return self.rows.shared_keys(
            x for x in read if self.partner[x] == NONE and not self.side.is_constant[x]
        )

    def stretch(self, node: int, *, with_constants: bool = True) -> tuple[int, ...]:
        """Returns the ops that made a node, back to the arrays that the other run has too."""
        graph, side = self.graph, self.side
        keeps_harmless = self.is_harmless[node] or self.is_matched[node]

        def is_end(each: int) -> bool:
            if self.is_matched[each] or each < self.first:
                return True
            if self.is_harmless[each] and not keeps_harmless:
                return True
            is_kept = side.is_constant[node] or (with_constants and graph.size[each] > 1)
            return side.is_constant[each] and not is_kept

        made = sorted(graph.ancestors([node], is_end))
        ops = [x for x in made if not self.is_copy(x) and not side.is_input[x]]
        local = [each for each in ops if graph.site_of(each).role != "received"]
        return tuple(local or ops or made[-1:])

    def with_numbers(self, stretch: Sequence[int]) -> list[int]:
        """Adds to a stretch the single numbers that go into it, if the other run lacks them."""

        def is_end(node: int) -> bool:
            is_number = self.side.is_constant[node] and self.graph.size[node] == 1
            return self.is_matched[node] or node < self.first or not is_number

        return sorted(self.graph.ancestors(stretch, is_end))

    def with_parts(self, stretch: Sequence[int]) -> list[int]:
        """Adds to a stretch the unmatched values that its fused ops compute on their way."""
        found = (x for node in stretch[:LONGEST_STRETCH] for x in (*self.parts(node), node))
        return [x for x in dict.fromkeys(found) if x in stretch or not self.is_matched[x]]

    def given_to(self, stretch: Sequence[int]) -> list[int]:
        """Returns the arrays that a stretch of ops reads and does not make, in their order."""
        graph, found, visited = self.graph, [], set(stretch)
        waiting = [each for node in stretch for each in graph.inputs(node)][::-1]
        while waiting:
            if (node := waiting.pop()) in visited:
                continue
            visited.add(node)
            if graph.site_of(node).role == "write":
                waiting += self.written(node)
            elif self.is_copy(node) and not (self.is_matched[node] or self.side.is_constant[node]):
                waiting += graph.inputs(node)
            else:
                found.append(node)
        return found
