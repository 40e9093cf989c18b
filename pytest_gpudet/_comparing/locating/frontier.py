"""Find where a difference in the results begins.

The search needs two nodes that stand for each other and differ. The results are such a pair, and so
are two calls of one op on the same weight or at the same line. It steps back from each such pair,
and takes the earliest change that it reaches.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing, changed_arguments
from pytest_gpudet._comparing.locating import candidates
from pytest_gpudet._comparing.locating.findings import (
    Finding,
    lines_of,
    traced_back,
)
from pytest_gpudet._comparing.locating.flow import FORWARD
from pytest_gpudet._comparing.locating.selection import wrong_selection
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._values.limits import CLOSE, FEW

_MOST_PADDINGS = 8  # places at which only one run loses rows, and which are passed over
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
        if not self.a.is_cut:
            self.a.unpair_coincidences(self.b)
            self.b.unpair_coincidences(self.a)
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
        for node, other in self._results[:FEW] if a.is_cut else ():
            if found := wrong_selection(a, node, b, other):
                return [found]
            if found := wrong_selection(b, other, a, node):
                return [found.swapped()]
        for _ in range(_MOST_PADDINGS * a.is_cut):
            if not self._excuse_padding():
                break
        here, there = a.earliest(), b.earliest()
        pairs = {x for x in candidates.pairs(a, b, here, there) if candidates.correspond(a, b, *x)}
        pairs.update(candidates.on_other_weights(a, b, here))
        pairs.update(each[::-1] for each in candidates.on_other_weights(b, a, there))
        visited: set[tuple[int, int]] = set()
        early = filter(None, [traced_back(a, x, b, y, visited) for x, y in sorted(pairs)])
        # The results are whole totals, and an earlier pair may have only one piece's share.
        changes = {each for each in early if not self.is_total(each)}
        visited = visited if changes else set()
        changes.update(
            filter(None, (traced_back(a, x, b, y, visited) for x, y in self._results[:FEW]))
        )
        ranked = sorted((x for x in changes if not self._is_outdone(x, changes)), key=self._rank)
        first = next((x for x in ranked if self._is_before(x, ranked[0])), ranked[0])
        return [self._narrowed(first), *(each for each in ranked if each is not first)]

    def _is_outdone(self, finding: Finding, changes: set[Finding]) -> bool:
        """Tells whether a piece lacks only rows that are thrown away, and another lacks more."""
        if (ends := finding.ends) is None:
            return False
        for side, run in enumerate((self.a, self.b)):
            pieces = (
                x.ends[side] for x in changes if x.ends and x.ends[not side] == ends[not side]
            )
            if run.is_by_rows(ends[side]) and not all(run.is_matched[x] for x in pieces):
                return True
        return False

    def _is_before(self, finding: Finding, later: Finding) -> bool:
        """Tells whether a change in the forward pass lies within a stretch that ends after it."""
        if finding.ends is None or not self._level(finding)[1] == FORWARD < self._level(later)[1]:
            return False
        is_within = finding.ends[0] in later.here or finding.ends[1] in later.there
        return is_within and self._is_misaligned(finding) and not self.is_total(finding)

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
        doubts = (
            self._is_misaligned(finding) or self._is_skewed(finding),
            step,
            self.is_total(finding),
        )
        return *doubts, phase, sum(ends), finding[:2], finding.ends

    def _is_skewed(self, finding: Finding) -> bool:
        """Tells whether two runs of as many optimizer steps have their ends in different ones."""
        a, b = self.a, self.b
        if finding.ends is None or len(a.graph.updates) != len(b.graph.updates):
            return False
        return a.level(finding.ends[0])[0] != b.level(finding.ends[1])[0]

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
        mine, theirs = _batch_size(a, finding.here), _batch_size(b, finding.there)
        return min(mine, theirs) > 0 and mine != theirs and self._level(finding)[1] != FORWARD

    def has_several_lines(self, finding: Finding) -> bool:
        return max(map(len, lines_of(finding, self.a.graph, self.b.graph))) > 1

    def has_tiny_change(self, finding: Finding) -> bool:
        """Tells whether two stretches have arrays that only just fail to match."""
        here, there = finding.here[:LONGEST_STRETCH], finding.there[:LONGEST_STRETCH]
        apart = candidates.distances(self.a, self.b, here, there)
        return bool(((apart > 0) & (apart < CLOSE)).any())

    def is_certain(self, finding: Finding) -> bool:
        """Tells whether the same op, on inputs that agree, is given another number."""
        if len(finding.here) != 1 or len(finding.there) != 1 or finding.input is not None:
            return False
        a, b, [node], [other] = self.a.side, self.b.side, finding.here, finding.there
        return a.op[node] == b.op[other] and bool(changed_arguments(a, node, b, other))

    def _narrowed(self, finding: Finding) -> Finding:
        """Looks within a stretch of several lines, among its masks and constants too."""
        a, b = self.a, self.b
        if finding.ends is None or not self.has_several_lines(finding):
            return finding
        here: Sequence[int] = finding.here[:LONGEST_STRETCH]
        there: Sequence[int] = finding.there[:LONGEST_STRETCH]
        if not a.is_cut:  # or else counts differ for good reasons
            here, there = a.with_numbers(here), b.with_numbers(there)
        for node, other in sorted(candidates.pairs(a, b, here, there)):
            is_within = node in here and other in there and (node, other) != finding.ends
            if is_within and candidates.correspond(a, b, node, other):
                found = self.within(finding, node, other)
                if not self.is_total(found) and not self._is_misaligned(found):
                    return found._replace(
                        shows=finding.shows, through=finding.through, is_cut=finding.is_cut
                    )
        for node, other in candidates.wrong_inputs(a, b, here, there) if finding.is_cut else ():
            if earlier := traced_back(a, node, b, other, set()):
                return earlier._replace(is_cut=True)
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
        if not self.has_several_lines(finding):
            return [], []
        here, there = finding.here[:LONGEST_STRETCH], finding.there[:LONGEST_STRETCH]
        common = {a.side.op[each] for each in here} & {b.side.op[each] for each in there}
        mine = [each for each in here if a.side.op[each] not in common]
        return mine, [each for each in there if b.side.op[each] not in common]

    def fused_parts(self, finding: Finding) -> tuple[set[int], set[int]]:
        mine, theirs = self.fused(finding)
        found = {x for each in mine for x in self.a.parts(each)}
        return found, {x for each in theirs for x in self.b.parts(each)}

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
        a, b = self.a, self.b
        if self.has_several_lines(finding):
            near = candidates.near(a, b, *self.parts(finding))
            for node, other in [x for x in near if a.graph.size[x[0]] > 1][:1]:  # or else by chance
                roles = a.graph.site_of(node).role, b.graph.site_of(other).role
                if "part" in roles or candidates.distances(a, b, [node], [other]) < _RELATED:
                    return self.within(finding, node, other)._replace(is_guess=True)
        return finding


def _batch_size(run: Suspects, stretch: Sequence[int]) -> int:
    """Returns the size of the largest batch that some ops read. One op's pieces count together."""
    sizes = Counter[object]()
    for node in filter(run.is_by_rows, run.given_to(stretch)):
        sizes[run.spot(node)] += run.graph.size[node]
    return max(sizes.values(), default=0)


def _without(pairing: Pairing, results: Sequence[tuple[int, int]]) -> Pairing:
    """A change may be too diluted to show in the results' own nodes, which then seem to agree."""
    for node, other in results:
        if pairing.agree(node, other):
            pairing.partner[node] = NONE
    return pairing
