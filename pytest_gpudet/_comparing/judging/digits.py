"""Say where a run's own error arises, and whether the run loses digits that it need not lose."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.sketches import LENGTH, ODD
from pytest_gpudet._recording.graph import MEAN_ERROR, NOISE
from pytest_gpudet._values import limits
from pytest_gpudet._values.limits import FAULTY_LOSS, FEW, FLOAT64, MARGIN


class Loss(NamedTuple):
    """An op that magnifies rounding until most digits are gone, and the op that is to blame."""

    shows: int
    arises: int
    is_fault: bool = True  # or else any formula might lose as much


class Unmeasured(NamedTuple):
    """A result that has lost most of its digits, where the more precise run has no own error."""

    name: str
    is_here: bool  # this run is the one that has lost them
    unit: float  # of that run's precision
    other_unit: float
    shows_formula: bool  # or else an experiment finds only a part of what the other would lose


class Budget:
    """Divides the error of some nodes among the ops whose rounding made it.

    Each op keeps what its own rounding can have added, and passes the rest to its inputs in
    proportion to their squared errors. That is an estimate, which a rerun can put to the test.
    """

    def __init__(self, side: Side, weights: Mapping[int, float]) -> None:
        self._side, graph, error = side, side.graph, side.error
        self.through: dict[int, float] = defaultdict(float)  # the share that passes each node
        self.own: dict[int, float] = {}  # and the share that arises there
        for node, weight in weights.items():
            self.through[node] += weight / (sum(weights.values()) or 1.0)
        for node in range(max(weights, default=-1), -1, -1):
            if not (share := self.through.get(node)) or not error[node]:
                continue
            squares = {each: _passed_on(side, each, node) ** 2 for each in graph.inputs(node)}
            added = 1 - max(squares.values(), default=0.0) / error[node] ** 2
            most = (side.unit[node] / error[node]) ** 2 if any(squares.values()) else 1.0
            own = (
                1.0 if error[node] >= 2 and added > 0 else max(min(added, most), 0.0)
            )  # an overflow
            self.own[node] = share * own
            for each, square in squares.items():
                self.through[each] += share * (1 - own) * square / (sum(squares.values()) or 1.0)

    def lines(self) -> list[tuple[str, float]]:
        """Returns each line with its share, the largest first."""
        found: Counter[str] = Counter()
        for node, share in self.own.items():
            if line := deepest_line(self._side.graph.site_of(node).place):
                found[line] += share  # type: ignore[assignment]
        return [each for each in found.most_common() if each[1]]

    def costliest(self, line: str) -> int:
        site_of = self._side.graph.site_of
        return max(
            (x for x in self.own if deepest_line(site_of(x).place) == line),
            key=self.own.__getitem__,
        )


def _passed_on(side: Side, given: int, node: int) -> float:
    """Estimates the error that an input leaves in a node, which is less if it is a small term."""
    if side.error[given] <= side.error[node] or side.error[given] >= 2:
        return side.error[given]
    size, own = (side.norm[x] / math.sqrt(side.graph.size[x] or 1) for x in (given, node))
    return side.error[given] * size / own if size < own else side.error[given]


def loss(pairing: Pairing, results: Sequence[int], precision: float) -> Loss | None:
    """Finds an op at which one run loses most of its digits, where the other run does not.

    `precision` is the coarsest that either run uses. Only the first step counts, since training
    magnifies any rounding. The mean error decides, since a few flipped choices hardly move it.
    """
    side, other, graph = pairing.a, pairing.b, pairing.a.graph
    means = graph.measures[:, MEAN_ERROR].tolist()
    pairs = zip(side.error, means, strict=True)
    errors = [2.0 if x >= 2 or math.isinf(y) else min(y, 1.0) for x, y in pairs]  # 2: an overflow
    faulty = precision**FAULTY_LOSS
    is_mixed = max(other.precision, default=0.0) != max(side.precision, default=0.0)
    end, shares = (
        min(graph.ends[:1] or [len(graph)]),
        cache(partial(_shares, side, results, faulty)),
    )
    for node in sorted(each for each in graph.ancestors(results) if each < end):
        if (error := errors[node]) <= faulty or not side.unit[node]:
            continue
        if error < 2 and shares()[graph.site_of(node).place.origin] < 1 / MARGIN:
            continue  # it is a small term, as the mean of centred data is, and explains nothing
        if side.is_swamped(node) and not _has_accumulated(side, node, error):
            continue
        if graph.exact[node, LENGTH] < limits.CLOSE * side.norm[node]:  # it is zero, and all noise
            continue
        is_part = any(
            graph.size[each] > graph.size[node] or graph.site_of(each).role == "write"
            for each in graph.inputs(node)
        )
        if is_part and graph.site_of(node).place.phase == "optimizer":
            continue  # it reads one gradient out of a buffer, whose error says nothing of that part
        # Any sum may cancel by chance. A finer run of that sum loses as many digits, but has more.
        is_shared = all(pairing.partner[each] != NONE for each in graph.inputs(node))
        is_chance = (graph.size[node] < FEW and is_shared) or graph.site_of(
            node
        ).place.phase == "backward"
        if (partner := pairing.partner[node]) != NONE and MARGIN * other.error[
            partner
        ] > side.error[node]:
            continue
        has_jumped = _has_jumped(side, node, error, errors)
        has_jumped &= not (is_mixed and is_chance and error < 2)
        if not (has_jumped or _has_accumulated(side, node, error)):
            continue
        if graph.size[node] >= FEW or error >= 2 or error * _relative_norm(side, node) > faulty:
            return Loss(node, cause(pairing, node))
    return None


def gradual_loss(side: Side, node: int, gain: float) -> int | None:
    """If a result has lost most of its digits over several ops, returns the worst of those.

    The other run must show that the problem is not to blame: its `gain` must be far smaller. A few
    numbers may cancel by chance, training magnifies any rounding, and a flipped choice is no lost
    digit. A library's backward hides its choices, as ReLU's does.
    """
    graph = side.graph
    if not graph.measures[node, MEAN_ERROR] > side.precision[node] ** FAULTY_LOSS:
        return None
    if graph.size[node] < MARGIN or side.gain[node] < MARGIN**2 * gain or graph.step_of(node):
        return None
    made = graph.ancestors([node])
    if any(side.error[each] and not side.unit[each] for each in made):
        return None
    worst = max(_path(side, node), key=partial(_growth, side))
    is_gradient = any(graph.site_of(each).place.phase == "backward" for each in made)
    is_own = graph.size[node] >= FEW and graph.is_in_custom_backward(graph.site_of(worst).place)
    return worst if is_own or not is_gradient else None


def known_gain(side: Side, node: int | None) -> float | None:
    """Returns a result's own error in roundings. Float64 has none, and nor has unseen code."""
    if node is None or not side.is_exact[node]:
        return None
    return side.gain[node] if max(side.precision[node], side.unit[node]) > FLOAT64 else None


def is_same_formula(pairing: Pairing, node: int, theirs: int) -> bool:
    """Tells whether the other run computes each array that a result's error comes through."""
    return _shared(pairing, node, theirs).issuperset(_path(pairing.a, node))


def shows_formula(pairing: Pairing, node: int, theirs: int) -> bool:
    """Tells whether the other run makes a result within the call, and only by ops that we see."""
    side, graph = pairing.a, pairing.b.graph
    if any(graph.measures[each, NOISE] for each in graph.ancestors([theirs])):
        return False
    shared = _shared(pairing, node, theirs)
    return any(side.unit[each] and not pairing.agree(each, theirs) for each in shared)


def _shared(pairing: Pairing, node: int, theirs: int) -> set[int]:
    """Returns the nodes on the way to a result that are on the other run's way too."""
    partner, twin = pairing.partner, pairing.b.twin
    used = {twin[each] for each in pairing.b.graph.ancestors([theirs])}
    made = pairing.a.graph.ancestors([node])
    return {each for each in made if partner[each] != NONE and twin[partner[each]] in used}


def _path(side: Side, node: int) -> list[int]:
    """Returns the nodes through which more than a trifle of a node's error comes."""
    shares = Budget(side, {node: 1.0}).through
    return [each for each, share in shares.items() if share > 1 / MARGIN**2]


def _growth(side: Side, node: int) -> float:
    """Returns how many times an op magnifies the rounding of its inputs, or its own."""
    given = max([side.unit[node], *(side.error[each] for each in side.graph.inputs(node))])
    return side.error[node] / given if given else 0.0


def cause(pairing: Pairing, node: int) -> int:
    """Blames the rounding that an op magnifies, unless the other run rounds as much unharmed."""
    side, other = pairing.a, pairing.b
    rounded = [(x, pairing.partner[x]) for x in side.graph.inputs(node) if side.error[x]]
    if all(y != NONE and MARGIN**2 * other.error[y] > side.error[x] for x, y in rounded):
        return node
    budget = Budget(side, {node: 1.0})
    lines = budget.lines()
    return budget.costliest(lines[0][0]) if lines else node


def _shares(side: Side, results: Sequence[int], faulty: float) -> Counter[object]:
    """Returns the share of the error that passes the faulty calls of each op.

    It is the share in all the results together, or in the worst one if that is larger.
    """
    found: Counter[object] = Counter()
    for nodes in results, [max(results, key=side.error.__getitem__)]:
        own: Counter[object] = Counter()
        for node, share in Budget(side, {x: side.error[x] ** 2 for x in nodes}).through.items():
            if side.graph.measures[node, MEAN_ERROR] > faulty:
                own[side.graph.site_of(node).place.origin] += share  # type: ignore[assignment]
        found |= own
    return found


def overflow(side: Side, results: Sequence[int]) -> Loss | None:
    """Finds where results stop being finite though their exact values are, whatever the op."""
    graph = side.graph
    is_lost = graph.sketch[:, ODD] != graph.exact[:, ODD]
    lost = [each for each in results if is_lost[each]]
    first = min(graph.ancestors(lost, lambda each: not is_lost[each]), default=None)
    return None if first is None else Loss(first, first)


def _has_jumped(side: Side, node: int, error: float, errors: list[float]) -> bool:
    given = [errors[x] for x in side.graph.inputs(node)]
    return error > MARGIN**2 * max([side.unit[node] / MARGIN, *given]) or error >= 2 > max(
        given, default=0
    )


def _relative_norm(side: Side, node: int) -> float:
    """Returns a running total's norm over the root mean square of its turns, and else 1.

    A total of a few numbers passes near zero by chance, and is none the worse for it.
    """
    graph, line = side.graph, side.graph.site_of(node).place.stack
    made = graph.ancestors([node], lambda each: graph.site_of(each).place.stack != line)
    norms = [side.norm[each] for each in made if graph.call_site[each] == graph.call_site[node]]
    return side.norm[node] * math.sqrt(len(norms)) / (math.hypot(*norms) or 1.0)


def _has_accumulated(side: Side, node: int, error: float) -> bool:
    """Tells whether one line has rounded a running total often enough to explain its error."""
    graph, count = side.graph, 0
    line, shape = graph.site_of(node).place.stack, graph.detail_of(node).shape
    while side.error[node] > MARGIN * side.unit[node] and (inputs := graph.inputs(node)):
        node = max(inputs, key=side.error.__getitem__)
        if (graph.site_of(node).place.stack, graph.detail_of(node).shape) != (line, shape):
            return False
        count += 1
    return count >= FEW and error <= count * side.unit[node] and error < 2
