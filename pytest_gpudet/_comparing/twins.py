"""Hold the twins that one run's nodes have in another, look for more, and tell their noise."""

import math
from collections import Counter
from functools import cached_property

from pytest_gpudet._comparing.index import FAR, NEAR, NONE, Index
from pytest_gpudet._comparing.rounding import Rounding, allowed
from pytest_gpudet._comparing.sketches import distance

RELATED = 0.5  # two arrays that are further apart have nothing in common
FEW = 16  # elements, whose distance may be small by luck
_OTHER_TURN = 1e-4  # the most noise that we take on trust for another turn of a loop
_PATIENCE = 64  # searches for one size that fail in a row, after which most are skipped


class Twins:
    """Each list has an entry for each node of `a`, unless it says otherwise."""

    def __init__(self, a: Rounding, b: Rounding, skew: int) -> None:
        """`skew` is what to add to the number of a step of `a`, for the same step of `b`."""
        self.a, self.b, self.index, count = a, b, Index(b), len(a.graph)
        self.twin = [NONE] * count
        self.distance = [0.0] * count  # from the twin; for a node that has none, an input's
        self.noise = [0.0] * count
        self.is_met = [False] * count  # it has a twin, from which it differs only by rounding
        self.is_exact = [False] * count
        self.other_noise = [-1.0] * len(b.graph)  # for the nodes of `b`, once it is known
        self.claimed = [False] * len(b.graph)
        self.far_claims: dict[int, float] = {}  # the distance, for nodes of `b` with a far twin
        self.escaped_noise = 0.0  # the most in a number that Python has been given
        self.shared_noise = 0.0  # the same, of the numbers that it has been given in both runs
        self._skew = skew
        self._cursor = 0  # the last twin
        self._estimates: list[float] = []
        self._misses: Counter[int] = Counter()  # by size, and under NONE for any size

    @property
    def _is_lost(self) -> bool:
        """Whether so many searches have failed that the runs are unlikely to meet again."""
        return self._misses[NONE] > 4 * _PATIENCE

    def are_twins(self, node: int, other: int) -> bool:
        kin = self.index.kin
        return self.twin[node] != NONE and kin[self.twin[node]] == kin[other]

    def has_near_twin(self, other: int) -> bool:
        """Tells whether a node of `b` has a twin from which it differs only by rounding."""
        kin = self.index.kin[other]
        return self.claimed[kin] and kin not in self.far_claims

    def share_step(self, node: int, other: int) -> bool:
        mine, theirs = self.a.graph.step_of(node), self.b.graph.step_of(other)
        return mine + self._skew == theirs

    def _is_another_call(self, node: int, twin: int) -> bool:
        """Tells whether two unlike calls are no pair, since both runs make one of them."""
        a, b = self.a, self.b
        if a.graph.detail_of(node).arguments == b.graph.detail_of(twin).arguments:
            return False
        is_elsewhere = a.traits[node].spot != b.traits[twin].spot
        if is_elsewhere and (a.call(node) in b.calls or b.call(twin) in a.calls):
            return True
        return self._has_better_twin(twin, node)

    def _has_better_twin(self, twin: int, node: int) -> bool:
        """Tells whether another line gives the node's op and inputs the twin's own arguments."""
        graph, wanted = self.a.graph, self.b.graph.detail_of(twin).arguments
        if not graph.inputs(node) or self.b.graph.digest[twin] in self.index.repeated:
            return False
        inputs = [self._own_index.kin[each] for each in graph.inputs(node)]
        return any(
            graph.detail_of(each).arguments == wanted
            and graph.site_of(each).place.stack[-1:] != graph.site_of(node).place.stack[-1:]
            for each in self._own_index.made_alike(self.a, node, inputs, node)
        )

    @cached_property
    def _own_index(self) -> Index:
        return Index(self.a)

    def _around(self, node: int) -> int:
        """Returns the last twin if that is in the node's step, or else the like place in it."""
        a, b = self.a.graph, self.b.graph
        step = a.step_of(node)
        if self.share_step(node, self._cursor) or not 0 <= step + self._skew < len(b.ends):
            return self._cursor
        if step == len(a.ends):
            return b.ends[step + self._skew - 1] if step + self._skew else 0
        start = b.ends[step + self._skew - 1] if step + self._skew else 0
        return max(b.ends[step + self._skew] - (a.ends[step] - node), start)

    def _by_contents(self, node: int, row: list[float]) -> tuple[int, float, float]:
        size, found = self.a.graph.size[node], (NONE, math.inf, 0.0)
        if row[0] != row[0] or not self.index.has_size(size):
            return found
        self._misses[size] = misses = self._misses[size] + 1
        for reach in (NEAR, FAR) if misses < _PATIENCE or not misses % 16 else (NEAR,):
            twin = self.index.nearest(size, row, self._around(node), reach)
            if (apart := distance(row, self.b.graph.row(twin))) < RELATED:
                found = twin, apart, self._noise_of_match(node, twin)
                if apart <= 4 * found[2]:
                    break
        if found[1] <= allowed(found[2]) and found[0] != NONE:
            self._misses[size] = self._misses[NONE] = 0
        else:
            self._misses[NONE] += 1
        return found

    def _own_input(self, node: int, inputs: list[int], row: list[float], most: float) -> int:
        """Returns the twin of an input from which the node has moved by no more than `most`."""
        size = self.a.graph.size
        for each in inputs:
            is_alike = self.is_met[each] and size[each] == size[node]
            if is_alike and distance(row, self.b.graph.row(self.twin[each])) <= most:
                return self.twin[each]
        return NONE

    def _stand_in(self, node: int, inputs: list[int], best: int) -> int:
        """Finds an unclaimed node with the same op, or one that another op made of these inputs.

        It must score above `best`: 1 for its place, 2 for the inputs, 3 for the op and an input,
        or for another activation of its input.
        """
        if self._misses[NONE] > 16 * _PATIENCE:
            return NONE
        graph, kin, mine = self.b.graph, self.index.kin, self.a.traits[node]
        given = [NONE if self.twin[each] == NONE else kin[self.twin[each]] for each in inputs]
        found = NONE
        for other in self.index.neighbours(self.a.graph.size[node], self._around(node)):
            if self.claimed[kin[other]] or not self.share_step(node, other):
                continue
            theirs, traits = [kin[each] for each in graph.inputs(other)], self.b.traits[other]
            if traits.name == mine.name:
                score = 3 * any(map(int.__eq__, given, theirs)) + (traits.spot == mine.spot)
                if score == 1 and any(self.twin[each] == NONE for each in inputs):
                    score = int(not any(self.a.graph.inputs(each) for each in inputs))
            else:
                has_as_many = len({*self.a.graph.views_of(node)}) == len({*graph.views_of(other)})
                is_fed_alike = bool(given) and set(given) == set(theirs)
                is_fed_alike = is_fed_alike and (has_as_many or len(set(given)) > 1)
                score = is_fed_alike * (3 if mine.is_activation and traits.is_activation else 2)
            if score > best and not self._is_another_call(node, other):
                best, found = score, other
        return found

    def _pair(self, node: int, twin: int, apart: float, noise: float) -> None:
        self.twin[node], self.distance[node], self.noise[node] = twin, apart, noise
        self.other_noise[twin] = self.other_noise[self.index.kin[twin]] = noise
        self.claimed[self.index.kin[twin]], self._cursor = True, twin

    def _meet(self, node: int, twin: int, apart: float, noise: float) -> None:
        """Pairs two nodes that differ only by rounding. What is measured beats an estimate."""
        if apart != apart:  # one of them could not be read
            apart = max([self.distance[each] for each in self.a.graph.inputs(node)], default=0.0)
        elif not self.a.is_swamped(node):
            own = max(self.a.unit[node], self.b.unit[twin])
            noise = own if self.a.graph.size[node] >= FEW else min(noise, 8 * max(apart, own))
        self._pair(node, twin, apart, max(apart, noise))
        self.is_met[node] = True
        self.far_claims.pop(self.index.kin[twin], None)

    def _noise_of_pair(self, node: int, twin: int) -> float:
        mine, theirs = self.a.graph.scale[node], self.b.graph.scale[twin]
        errors = self.a.estimate(node, self.noise) * mine, self._other_noise(twin, True) * theirs
        return max(max(errors) / max(mine, theirs), self.a.unit[node], self.b.unit[twin])

    def _noise_of_match(self, node: int, twin: int) -> float:
        """Returns the noise of a pair that was not made by one op of twin inputs.

        The estimate for another turn of a loop has grown over many nodes with no twin, and would
        excuse any distance.
        """
        a, b, noise = self.a, self.b, self._noise_of_pair(node, twin)
        is_later_turn = b.graph.site_of(twin).role == "line" and twin not in b.graph.first_turns
        if self.share_step(node, twin) and not is_later_turn:
            return noise
        return min(noise, max(a.estimate(node, self.noise), b.unit[twin], _OTHER_TURN))

    def _other_noise(self, node: int, anew: bool = False) -> float:
        """Returns the noise of a node of `b`, for which it goes back to those that have twins."""
        noise, graph, kin = self.other_noise, self.b.graph, self.index.kin
        waiting = graph.inputs(node) if anew else [node]
        while waiting:
            if noise[last := waiting[-1]] >= 0:
                waiting.pop()
            elif noise[kin[last]] >= 0:
                noise[last] = max(noise[kin[last]], self.b.unit[last])
            elif unknown := [each for each in graph.inputs(last) if noise[each] < 0]:
                waiting += unknown
            else:
                noise[last] = self.b.estimate_unseen(last, noise)
        return self.b.estimate(node, noise) if anew else noise[node]

    def _noise_before(self, node: int) -> float:
        """Returns the noise that what was made out of our sight may have from the latest nodes."""
        latest = range(max(node - 32, 0), node)
        return min(max((self.distance[x] for x in latest if self.is_met[x]), default=0.0), 0.1)

    def noise_between(self, node: int | None, other: int | None) -> float:
        """Returns the noise of two nodes that are taken as twins. Either may be unknown."""
        sides = [(self.noise[node], self.a.graph.scale[node])] if node is not None else []
        if other is not None:
            sides.append((self._other_noise(other), self.b.graph.scale[other]))
        found = max((x * y for x, y in sides), default=0) / max((y for _, y in sides), default=1)
        if len(sides) == 2:
            return found
        return max(found, self.escaped_noise, self._noise_before(len(self.noise)))

    def noise_without_twins(self) -> list[float]:
        """Returns each node's noise if every op had rounded in another way, as a compiler's do."""
        while len(self._estimates) < len(self.noise):
            node = len(self._estimates)
            self._estimates.append(max(self.a.estimate(node, self._estimates), self.noise[node]))
        return self._estimates
