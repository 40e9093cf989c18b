"""Carry each change along the nodes that it reaches, until something undoes it."""

from collections.abc import Iterable

from pytest_gpudet._comparing.changes import SURE, Change, Way
from pytest_gpudet._comparing.index import NEAR, NONE
from pytest_gpudet._comparing.rounding import HALF, Effect, Rounding, allowed, unit
from pytest_gpudet._comparing.sketches import LENGTH, distance
from pytest_gpudet._comparing.twins import FEW, RELATED, Twins

DROP = 8  # a change has been undone if the distance falls by so much, to the level of rounding
_REWRITE = 64  # nodes. A change that is undone only later may just have faded
_MADE_UP_WITHIN = 512  # nodes after an extra op, among which the other run's like one is sought


class Causes(Twins):
    def __init__(self, a: Rounding, b: Rounding, skew: int) -> None:
        super().__init__(a, b, skew)
        self.cause = [NONE] * len(a.graph)  # the earliest node whose change reaches each
        self.changes: dict[int, Change] = {}
        self.is_constant = [False] * len(a.graph)  # it was made from no floating-point data
        self._confirmed: set[int] = set()  # changes after which both runs go on alike
        self.is_closed = [False] * len(a.graph)  # the runs have met again after it

    def first_of(self, causes: Iterable[int]) -> int:
        """Returns the earliest change, but first those after which the runs never met again.

        A backward pass reads what a sound rewrite left on the way, and so does not undo it again.
        """
        return min(causes, key=lambda each: (self.is_closed[each], each), default=NONE)

    def _close(self, node: int, inputs: list[int]) -> None:
        """Takes note that the runs have met at a node, whatever changes its inputs had."""
        graph = self.a.graph
        is_telling = graph.size[node] >= FEW and self.a.unit[node] and graph.sketch[node, LENGTH]
        if not is_telling or graph.site_of(node).output:
            return  # too little of the inputs is in it
        waiting, phase = list(inputs), graph.site_of(node).place.phase
        while waiting:
            each = waiting.pop()
            is_recent = node - each <= _REWRITE and graph.site_of(each).place.phase == phase
            if is_recent and not self.is_met[each] and not self.is_closed[each]:
                self.is_closed[each] = True
                waiting += graph.inputs(each)

    def _depart(self, node: int, inputs: list[int], change: Change, is_alike: bool) -> None:
        """Pairs two nodes that differ by more. The change is new unless an input has one."""
        apart = change.distance
        if apart != apart or self.a.is_swamped(node):
            apart = max([self.distance[each] for each in inputs], default=0.0)
        if not self.claimed[kin := self.index.kin[change.twin]] or kin in self.far_claims:
            self.far_claims[kin] = min(apart, self.far_claims.get(kin, apart))
        self._pair(node, change.twin, apart, change.noise)
        if is_alike:
            self._confirmed.update(self.cause[each] for each in inputs)
        self.cause[node] = self._inherited(node, inputs)
        if (cause := self.cause[node]) != NONE and not self.a.is_swamped(node):
            # Whatever makes the noise grow does the same to the change.
            first, own = self.changes[cause], max(self.a.unit[node], self.b.unit[change.twin])
            share = first.noise / first.distance if first.distance > 0 else 1.0
            noise = min(change.noise, max(8 * own, 8 * min(share, 1.0) * min(apart, 2.0)))
            self._pair(node, change.twin, apart, noise)
        if self.cause[node] == NONE or change.way is Way.DRAW:
            self.changes[node] = change
            if change.way not in (Way.DISTANCE, Way.EXTRA):
                self._confirmed.add(node)
        if self.cause[node] == NONE:
            self.cause[node] = node

    def _leave_open(self, node: int, inputs: list[int]) -> None:
        self.noise[node] = self.a.estimate_unseen(node, self.noise)
        self.cause[node] = self._inherited(node, inputs)
        carried = [self.distance[each] for each in inputs if self.cause[each] != NONE]
        self.distance[node] = max(carried, default=0.0)

    def _inherited(self, node: int, inputs: list[int]) -> int:
        """Returns the first confirmed change among a node's inputs.

        Two runs may build their masks in other ways, so such a change counts only for a twin.
        """
        takes_masks = self.twin[node] != NONE or self.is_constant[node]
        causes = (self.cause[each] for each in inputs if takes_masks or not self.is_constant[each])
        return self.first_of(each for each in causes if each != NONE and each in self._confirmed)

    def _keeps_change(self, node: int, inputs: list[int], apart: float, noise: float) -> bool:
        """Tells whether an op that both runs have carries an input's change on."""
        changed = [each for each in inputs if self.cause[each] != NONE]
        if not changed or apart > allowed(noise):
            return bool(changed) and (apart < RELATED or self._is_lost)
        effect = self.a.traits[node].effect
        is_each_far = all(self.distance[each] > DROP * max(apart, noise) for each in changed)
        causes = {self.cause[each] for each in changed}
        if effect is Effect.MULTIPLIES and is_each_far and len(causes) > 1:
            return False  # one factor has made up for the other
        is_diluted = effect is Effect.ADDS and len(changed) == 1
        is_diluted = is_diluted and self._carries_change(changed[0])
        if max(apart, noise) > 8 * unit(24):  # here a change that is merely diluted looks undone
            is_diluted |= any(self._is_lasting(each, max(apart, noise)) for each in changed)
        return is_diluted or self.a.is_swamped(node) or not self._undoes(inputs, apart, noise)

    def _is_lasting(self, node: int, apart: float) -> bool:
        """Tells whether a node has a sure change, and no mask's, that has not plainly vanished."""
        change, scale = self.changes[self.cause[node]], self.a.graph.scale
        is_mask = (
            max(scale[change.node], self.b.graph.scale[change.twin]) > 1e3 and scale[node] > 1e3
        )
        return change.way in SURE and not is_mask and self.distance[node] < 1000 * apart

    def _carries_change(self, node: int) -> bool:
        if (cause := self.cause[node]) == NONE:
            return False
        return self.changes[cause].is_certain or self.distance[node] > allowed(self.noise[node])

    def _undoes(
        self, inputs: list[int], apart: float, noise: float, *, is_other_op: bool = False
    ) -> bool:
        """Tells whether a distance has fallen too far for a change to have been merely diluted.

        Half precision leaves little room to fall, so less will do where the runs' ops differ.
        """
        if not (changed := list(filter(self._carries_change, inputs))):
            return True
        changes = [self.changes[self.cause[each]] for each in changed]
        # The noise that is estimated along a changed path may have grown without bound.
        limit = allowed(1000 * max(each.noise for each in changes))
        is_small = apart <= max(limit, allowed(unit(24)))
        is_open = is_other_op and all(x.way not in SURE and x.noise > HALF for x in changes)
        drop = 3 if is_open else DROP
        return is_small and drop * max(apart, noise) < max(self.distance[x] for x in changed)

    def _met_again(
        self, node: int, inputs: list[int], row: list[float], twin: int, apart: float
    ) -> tuple[int, float, float] | None:
        """Returns a twin, its distance and its noise, if an extra op has been made up for.

        The node's own op may ignore a scale or a shift. Or the other run has the op only later.
        """
        a, b, size = self.a, self.b, self.a.graph.size[node]
        changed = [each for each in inputs if self.cause[each] != NONE]
        changes = [self.changes[self.cause[each]] for each in changed]
        is_open = (
            x.way in (Way.EXTRA, Way.DISTANCE) and node - x.node < _MADE_UP_WITHIN for x in changes
        )
        if not changes or not all(is_open) or not self.index.has_size(size):
            return None
        noise = max(a.unit[node], b.unit[twin], *(each.noise for each in changes))
        if not row[LENGTH] and not apart:  # both are all zeros
            return twin, apart, noise
        if noise > HALF and size < FEW:  # it may be near by luck
            return None
        has_fallen = a.traits[node].rescales and 4 * apart < max(self.distance[x] for x in changed)
        if has_fallen and apart <= max(3 * noise, min(self._noise_of_pair(node, twin), 16 * noise)):
            return twin, apart, noise
        other = self.index.nearest(size, row, twin, NEAR)
        near = distance(row, b.graph.row(other))
        # In half precision, the noise that is left may be most of the distance.
        drop = 1.5 if noise > HALF and twin in b.graph.inputs(other) else 4
        if not drop * near < apart or self.has_near_twin(other) or not self.share_step(node, other):
            return None
        own = self._noise_of_match(node, other)
        return (other, near, own) if near <= min(4 * own, allowed(1000 * noise), RELATED) else None
