"""Find where a difference in the results begins.

The search needs two nodes that stand for each other and differ. The results are such a pair, and so
are two calls of one op on the same weight or at the same line. It steps back from each such pair,
and the change that follows the fewest unmatched ops is the first one.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing, changed_arguments
from pytest_gpudet._comparing.locating.findings import (
    Finding,
    Relation,
    lines_of,
    relation,
    traced_back,
)
from pytest_gpudet._comparing.locating.flow import FORWARD
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._libraries.sketches import gaps
from pytest_gpudet._values.limits import FEW

_MOST_PADDINGS = 8  # places at which only one run loses rows, and which are passed over
_MOST_USERS = 4
_IN_STEP = 3  # ops that two runs must apply alike, to count as the same code again
_NEAR = 0.25  # within which two arrays are worth trying as a pair
_RELATED = 0.01  # two unrelated arrays are hardly ever this near


class Search:
    def __init__(
        self,
        forward: Pairing,
        backward: Pairing,
        results: Sequence[tuple[int, int]],
        steps: tuple[int, int],
    ) -> None:
        """`steps` has the optimizer step of each run from which on they are compared."""
        self._results = results
        self.a = Suspects(_without(forward, results), [x for x, _ in results], steps[0])
        swapped = [each[::-1] for each in results]
        self.b = Suspects(_without(backward, swapped), [y for _, y in results], steps[1])
        self.a.is_cut = self.b.is_cut = self.a.is_cut or self.b.is_cut
        self.a.match()
        self.b.match()
        self.findings = self._findings()
        """The changes that may have made the results differ, the likeliest first."""

    def swapped(self) -> "Search":
        found = copy.copy(self)
        found.a, found.b, found.findings = self.b, self.a, [x.swapped() for x in self.findings]
        return found

    def excuse(self, finding: Finding) -> None:
        """Searches again, since the rows that differ after a change do not reach the results."""
        node, other = finding.shows or finding.ends or (NONE, NONE)
        self.a.excuse([node])
        self.b.excuse([other])
        self.findings = self._findings()

    def _findings(self) -> list[Finding]:
        a, b = self.a, self.b
        for _ in range(_MOST_PADDINGS * a.is_cut):
            if not self._excuse_padding():
                break
        pairs = [each for each in self.pairs(a.earliest(), b.earliest()) if self._correspond(*each)]
        visited: set[tuple[int, int]] = set()
        early = filter(None, [traced_back(a, x, b, y, visited) for x, y in sorted(pairs)])
        # The results are whole totals, and an earlier pair may have only one piece's share.
        found = {each for each in early if not self.is_total(each)}
        visited = visited if found else set()
        found.update(
            filter(None, (traced_back(a, x, b, y, visited) for x, y in self._results[:FEW]))
        )
        ranked = sorted(found, key=self._rank)
        return [self._narrowed(ranked[0]), *ranked[1:]]

    def _excuse_padding(self) -> bool:
        """Passes over the rows that only one run loses. Returns False if there are none.

        What follows a loss in the other run may lose rows too, unless that loss is the deeper one.
        """
        a, b = self.a, self.b
        (mine, after_mine), (theirs, after_theirs) = a.losses(b), b.losses(a)
        padded = a.padded(mine, b, ()), b.padded(theirs, a, ())
        if not any(padded) and (mine or theirs):
            least = min([a.height[each] for each in mine] + [b.height[each] for each in theirs])
            mine = [each for each in mine if a.height[each] == least]
            theirs = [each for each in theirs if b.height[each] == least]
            padded = a.padded(mine, b, after_theirs), b.padded(theirs, a, after_mine)
        a.excuse(padded[0])
        b.excuse(padded[1])
        if any(padded) and not (a.has_suspects or b.has_suspects):  # so they reach the results
            a.excuse(padded[0], undo=True)
            b.excuse(padded[1], undo=True)
            return False
        return any(padded)

    def _level(self, finding: Finding) -> tuple[int, int]:
        sides = list(zip((self.a, self.b), finding.shows or finding.ends or (), strict=True))
        levels = [run.level(node) for run, node in sides if node in run.depth]
        return min(levels, default=max(run.level(node) for run, node in sides))

    def _rank(self, finding: Finding) -> tuple[object, ...]:
        """Whatever follows a change may be its consequence, so the earliest comes first."""
        (step, phase), ends = self._level(finding), finding.shows or finding.ends or (0, 0)
        doubts = self._is_misaligned(finding), step, self.is_total(finding)
        return *doubts, phase, sum(ends), finding[:2], finding.ends

    def _is_misaligned(self, finding: Finding) -> bool:
        """Tells whether one run's end is a piece that has no wrong row."""
        sides = list(zip((self.a, self.b), finding.shows or finding.ends or (), strict=True))
        is_right = any(run.is_by_rows(x) and not run.rows.missing[x] for run, x in sides)
        return is_right and all(finding[:2]) and len({run.graph.size[x] for run, x in sides}) > 1

    def is_total(self, finding: Finding) -> bool:
        """Tells whether a change is in a sum over pieces. One piece's sum is never the whole's."""
        if not finding.is_cut or finding.shows or finding.ends is None or self.is_certain(finding):
            return False
        a, b, (node, other) = self.a, self.b, finding.ends
        if a.graph.size[node] != b.graph.size[other]:
            return False
        if a.graph.size[node] == 1:
            return True
        mine, theirs = (
            max((run.graph.size[x] for x in run.given_to(nodes) if run.is_by_rows(x)), default=0)
            for run, nodes in ((a, finding.here), (b, finding.there))
        )
        return min(mine, theirs) > 0 and mine != theirs and self._level(finding)[1] != FORWARD

    def is_certain(self, finding: Finding) -> bool:
        """Tells whether the same op, on inputs that agree, is given another number."""
        if len(finding.here) != 1 or len(finding.there) != 1 or finding.input is not None:
            return False
        a, b, [node], [other] = self.a.side, self.b.side, finding.here, finding.there
        return a.op[node] == b.op[other] and bool(changed_arguments(a, node, b, other))

    def _narrowed(self, finding: Finding) -> Finding:
        """Looks within a stretch of several lines, among its masks and constants too."""
        a, b = self.a, self.b
        if finding.ends is None or max(map(len, lines_of(finding, a.graph, b.graph))) <= 1:
            return finding
        here, there = finding.here[:LONGEST_STRETCH], finding.there[:LONGEST_STRETCH]
        for node, other in sorted(self.pairs(here, there)):
            is_within = node in here and other in there and (node, other) != finding.ends
            if is_within and self._correspond(node, other):
                found = self.within(finding, node, other)
                if not self.is_total(found) and not self._is_misaligned(found):
                    return found._replace(
                        shows=finding.shows, through=finding.through, is_cut=finding.is_cut
                    )
        return finding

    def detaches(self) -> Iterator[tuple[int, int]]:
        """Yields each line at which only one run detaches an array that its backward then reads.

        That comes as the run's number and a node, and only if the forward passes agree.
        """
        if self._level(self.findings[0])[1] == FORWARD:
            return
        mine, theirs = self.a.detaches(), self.b.detaches()
        yield from ((0, node) for line, node in mine.items() if line not in theirs)
        yield from ((1, node) for line, node in theirs.items() if line not in mine)

    def fused(self, finding: Finding) -> tuple[list[int], list[int]]:
        """Returns the ops of a stretch of several lines that the other run's stretch lacks."""
        a, b = self.a, self.b
        if max(map(len, lines_of(finding, a.graph, b.graph))) <= 1:
            return [], []
        here, there = finding.here[:LONGEST_STRETCH], finding.there[:LONGEST_STRETCH]
        common = {a.side.op[each] for each in here} & {b.side.op[each] for each in there}
        return [x for x in here if a.side.op[x] not in common], [
            x for x in there if b.side.op[x] not in common
        ]

    def fused_parts(self, finding: Finding) -> tuple[set[int], set[int]]:
        mine, theirs = self.fused(finding)
        return {x for each in mine for x in self.a.parts(each)}, {
            x for each in theirs for x in self.b.parts(each)
        }

    def parts(self, finding: Finding) -> tuple[list[int], list[int]]:
        """Returns each run's stretch, with the unmatched values inside its fused ops."""
        return self.a.with_parts(finding.here), self.b.with_parts(finding.there)

    def within(self, finding: Finding, node: int, other: int) -> Finding:
        """Returns what is left of a change if two nodes within it stand for each other."""
        a, b = self.a, self.b
        if "part" not in (a.graph.site_of(node).role, b.graph.site_of(other).role):
            return traced_back(a, node, b, other, set()) or finding
        return finding._replace(here=a.stretch(node), there=b.stretch(other), ends=(node, other))

    def likeliest(self, finding: Finding) -> Finding:
        """Guesses where two formulas diverge: at their first arrays that are near each other."""
        if max(map(len, lines_of(finding, self.a.graph, self.b.graph))) > 1:
            for node, other in self._near(*self.parts(finding))[:1]:
                roles = self.a.graph.site_of(node).role, self.b.graph.site_of(other).role
                if "part" in roles or self.distances([node], [other]) < _RELATED:
                    return self.within(finding, node, other)._replace(is_guess=True)
        return finding

    def pairs(self, here: Sequence[int], there: Sequence[int]) -> list[tuple[int, int]]:
        """Returns pairs that differ and may stand for each other, with a node from either list."""
        a, b = self.a, self.b
        found = [(x, y) for x in here for y in _counterparts(a, x, here, b, there)]
        found += [(x, y) for y in there for x in _counterparts(b, y, there, a, here)]
        found += self._near(here, there)
        return [each for each in dict.fromkeys(found) if self._differ(*each)]

    def _differ(self, node: int, other: int) -> bool:
        a, b = self.a, self.b
        if (found := relation(a, node, b, other)) is not Relation.UNKNOWN:
            return found is Relation.DIFFERS
        if a.spot(node) != b.spot(other):
            return False
        inputs = zip(a.graph.inputs(node), b.graph.inputs(other), strict=False)
        is_given_alike = all(relation(a, x, b, y) is Relation.EQUAL for x, y in inputs)
        return bool(changed_arguments(a.side, node, b.side, other)) or (
            is_given_alike and not (a.side.is_constant[node] or a.is_cut)
        )

    def _near(self, here: Sequence[int], there: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs each node with the one nearest to it, if that is no chance."""
        apart = self.distances(here, there)
        if not apart.size:
            return []
        nearest, nearest_back = apart.argmin(1), apart.argmin(0)
        return [
            (here[n], there[m])
            for n, m in enumerate(nearest.tolist())
            if nearest_back[m] == n and apart[n, m] < _NEAR
        ]

    def distances(self, here: Sequence[int], there: Sequence[int]) -> np.ndarray:
        """Returns the relative distance of each pair, which is infinite if their sizes differ."""
        a, b = self.a, self.b
        apart = gaps(a.graph.exact[[*here]][:, None], b.graph.exact[[*there]][None])
        norms = np.maximum.outer([a.side.norm[x] for x in here], [b.side.norm[y] for y in there])
        is_alike = np.equal.outer([a.graph.size[x] for x in here], [b.graph.size[y] for y in there])
        is_alike &= np.isfinite(apart) & (norms > 0)
        return np.where(is_alike, apart / np.where(is_alike, norms, 1), np.inf)

    def _correspond(self, node: int, other: int) -> bool:
        """Tells whether there is evidence that two nodes would be equal in two correct runs."""
        a, b = self.a, self.b
        if a.spot(node) == b.spot(other) and a.graph.site_of(node).place.stack:
            if a.in_turn(node, b) not in (None, other) and not a.is_cut:
                return False
            inputs = zip(a.graph.inputs(node), b.graph.inputs(other), strict=False)
            differs = any(relation(a, x, b, y) is Relation.DIFFERS for x, y in inputs)
            # Another number may make up for another input.
            return not (differs and changed_arguments(a.side, node, b.side, other))
        if (
            a.spot(node) in b.spots
            and b.spot(other) in a.spots
            and a.graph.site_of(node).place.stack
        ):
            return False  # each run has both lines, so these are two different calls
        if a.side.op[node] == b.side.op[other] and a.weights(node) & b.weights(other):
            return True
        mine, theirs = [*_following(a, node)], [*_following(b, other)]
        return mine == theirs and len(mine) == _IN_STEP


def _without(pairing: Pairing, results: Sequence[tuple[int, int]]) -> Pairing:
    """A change may be too diluted to show in the results' own nodes, which then seem to agree."""
    for node, other in results:
        if pairing.agree(node, other):
            pairing.partner[node] = NONE
    return pairing


def _following(run: Suspects, node: int) -> Iterator[object]:
    """Yields the first calls on the way from a node to the results."""
    for _ in range(_IN_STEP):
        users = (x for x in islice(run.users(node), LONGEST_STRETCH) if x in run.cone)
        if (node := min(users, default=NONE)) == NONE:
            return
        yield run.call(node), run.graph.detail_of(node).shape[-1:]


def _counterparts(
    a: Suspects, node: int, own: Sequence[int], b: Suspects, others: Sequence[int]
) -> Iterator[int]:
    """Yields the other run's calls of the same op: at the same line, or on the same input.

    Where there are several, as in a loop, the first goes with the first, and so on.
    """
    op, level = a.side.op[node], a.level(node)

    def in_its_turn(mine: Iterable[int], theirs: Iterable[int]) -> list[int]:
        turn = sum(each < node for each in mine)
        return sorted(theirs)[turn : turn + 1]

    def users(run: Suspects, arrays: Iterable[int]) -> set[int]:
        found = {x for each in arrays for x in run.users(run.source(each)) if run.side.op[x] == op}
        return {each for each in found if run.level(each) == level}

    spot = a.spot(node)
    if (other := a.in_turn(node, b)) is not None:
        yield other
    yield from in_its_turn(
        (x for x in own if a.spot(x) == spot), (x for x in others if b.spot(x) == spot)
    )
    for given in {x for each in a.graph.inputs(node) for x in (each, a.source(each))}:
        if a.partner[given] != NONE:
            theirs = b.twins[b.side.twin[a.partner[given]]][-LONGEST_STRETCH:]
            mine = a.twins[a.side.twin[given]][-LONGEST_STRETCH:]
            yield from in_its_turn(
                users(a, mine) & a.depth.keys(), users(b, theirs) & b.depth.keys()
            )
        elif a.is_matched[given]:
            lacking = (x for x in users(b, a.rows.holders(given)) if b.has_lost_rows(x))
            yield from sorted(lacking)[:_MOST_USERS]
