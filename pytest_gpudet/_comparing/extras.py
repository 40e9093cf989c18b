"""Follow an op that one run alone has, where half precision hides its effect on the results.

A scale of 1.05 on a layer's keys moves the results no further than bfloat16 does. So we ask
instead whether anything could have made up for it: another op that only one run has, or an op that
ignores such a change, as a norm does.
"""

from typing import NamedTuple

from pytest_gpudet._comparing.changes import Change, Way
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.rounding import HALF, Effect, Rounding, allowed
from pytest_gpudet._comparing.twins import FEW, RELATED

_LONGEST_CHAIN = 4  # of extra ops, one after the other
# These pass a scale on as a scale. A logarithm would make it a shift, which a softmax ignores.
_LINEAR_EFFECTS = (Effect.ADDS, Effect.SUMS, Effect.AVERAGES, Effect.MULTIPLIES)
_LINEAR_OPS = {(name, 0) for name in ("mul", "div", "neg", "masked_fill", "where")}


class _Trail(NamedTuple):
    """What an extra op has done to a node."""

    change: Change
    is_scale: bool
    distance: float
    is_lasting: bool = False  # it is too small to be seen by now, and nothing has undone it


class Extras:
    """Knows the extra ops of the run that a matching follows, and the nodes that they reach."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._a, self._b = matching, matching.a, matching.b
        self._trails: dict[int, _Trail] = {}
        self._noise = list(matching.noise)  # as it would be without the extra ops
        is_half = any(max(side.unit, default=0) > HALF for side in (self._a, self._b))
        self._lone = self._lone_ops() if is_half else set()
        if self._lone:
            self._follow()

    def change_of(self, node: int | None, other: int | None) -> Change | None:
        """Returns the extra op whose effect is in a pair of results."""
        if not self._trails or node is None or other is None:
            return None
        trail = self._trails.get(self._a.origin[node])
        return trail.change if trail and self._matching.are_twins(node, other) else None

    def _lone_ops(self) -> set[int]:
        """Returns the ops that work on one array alone, in a call that the other run lacks."""
        a, graph = self._a, self._a.graph
        if not (calls := a.calls - self._b.calls):
            return set()
        return {
            node
            for node in range(len(graph))
            if len(graph.inputs(node)) == 1 and a.call(node) in calls and a.origin[node] == node
            if graph.site_of(node).role == "op" and not self._matching.is_constant[node]
        }

    def _follow(self) -> None:
        graph, origin, trails = self._a.graph, self._a.origin, self._trails
        for node in (n for n in range(min(self._lone), len(graph)) if origin[n] == n):
            inputs = [origin[each] for each in graph.inputs(node)]
            reaching = {each: trails[each] for each in inputs if each in trails}
            if lasting := [each for each in reaching.values() if each.is_lasting]:
                trails[node] = min(lasting)
            elif reaching or not self._lone.isdisjoint(inputs):
                self._visit(node, inputs, reaching)

    def _visit(self, node: int, inputs: list[int], reaching: dict[int, _Trail]) -> None:
        """Carries a trail on, or begins one, if the other run has the node's op in its place."""
        matching, a, b = self._matching, self._a, self._b
        if (twin := matching.twin[node]) == NONE or _signature(a, node) != _signature(b, twin):
            return
        operands = list(zip(inputs, (b.origin[x] for x in b.graph.inputs(twin)), strict=True))
        chains = {x: chain for x, y in operands if (chain := self._chain(x, y))}
        is_alike = all(x in chains or matching.are_twins(x, y) for x, y in operands)
        firsts = {each[0] for each in chains.values()} | {x.change.node for x in reaching.values()}
        if not is_alike or (chains and len(firsts) > 1):
            return  # one difference may make up for the other
        for last, chain in chains.items():
            self._noise[last] = self._noise[a.origin[a.graph.inputs(chain[0])[0]]]
        for each in a.graph.inputs(node):
            self._noise[each] = max(self._noise[a.origin[each]], a.unit[each])
        self._noise[node] = max(a.estimate(node, self._noise), b.unit[twin])
        for last, chain in chains.items():
            if begun := self._begin(node, chain):
                reaching[last] = begun
        if reaching and (trail := self._carried(node, inputs, reaching)):
            self._trails[node] = trail

    def _chain(self, node: int, other: int) -> list[int]:
        """Returns the lone ops that made a node of the array which the other run uses as it is."""
        chain: list[int] = []
        while len(chain) < _LONGEST_CHAIN and node in self._lone:
            chain.insert(0, node)
            node = self._a.origin[self._a.graph.inputs(node)[0]]
            if self._matching.is_met[node] and self._matching.are_twins(node, other):
                return chain
        return []

    def _begin(self, node: int, chain: list[int]) -> _Trail | None:
        """Tells how far extra ops have moved an input of a node, if that is more than rounding."""
        a, noise = self._a, self._noise[node]
        if (factor := _factor(a, chain)) is None:
            moved, least = self._matching.distance[node], allowed(noise)
        else:
            moved = abs(factor - 1) / max(abs(factor), 1)
            least = 4 * max(4 * a.unit[node], *(self._noise[each] for each in a.graph.inputs(node)))
        if noise <= HALF or not least < moved < RELATED or a.graph.size[node] < FEW:
            return None
        change = Change(chain[0], self._matching.twin[node], Way.EXTRA, moved, noise)
        return _Trail(change, factor is not None, moved)

    def _carried(self, node: int, inputs: list[int], reaching: dict[int, _Trail]) -> _Trail | None:
        """Returns what an op that both runs have leaves of the trails in its inputs."""
        trail, given = min(reaching.values()), min(x.distance for x in reaching.values())
        apart, traits = self._matching.distance[node], self._a.traits[node]
        if self._a.is_swamped(node):
            return trail
        is_single = len({each.change.node for each in reaching.values()}) == 1
        is_single = is_single and all(x in reaching or self._matching.is_met[x] for x in inputs)
        scores = inputs[:2]  # attention passes a scale of its values on, as it is
        is_softened = traits.has_softmax and not reaching.keys().isdisjoint(scores)
        is_clear = all(x in reaching or self._noise[x] < given / 4 for x in scores)
        if trail.is_scale and is_softened and is_single and is_clear:
            return trail._replace(is_lasting=True)
        if apart > given / 2 or apart > max(4 * self._noise[node], given / 8):
            is_linear = traits.effect in _LINEAR_EFFECTS or traits.name in _LINEAR_OPS
            return _Trail(trail.change, trail.is_scale and is_linear, apart)
        is_diluted = traits.effect is Effect.ADDS and is_single and len(reaching) == 1
        return trail._replace(is_lasting=True) if is_diluted else None


def _signature(side: Rounding, node: int) -> object:
    graph = side.graph
    return side.traits[node].name, graph.detail_of(node).arguments, len(graph.inputs(node))


def _factor(side: Rounding, chain: list[int]) -> float | None:
    """Returns the number by which some ops multiply an array, if that is all they do."""
    factor = 1.0
    for node in chain:
        arguments = dict(side.graph.detail_of(node).arguments)
        number, name = arguments.get("other"), side.traits[node].name
        if name not in (("mul", 0), ("div", 0)) or arguments.get("rounding_mode"):
            return None
        if not isinstance(number, int | float) or not number:
            return None
        factor *= number if name == ("mul", 0) else 1 / number
    return factor
