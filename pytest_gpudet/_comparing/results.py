"""Pair the results of two runs, and judge each pair."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_gpudet._comparing.changes import SURE, Way
from pytest_gpudet._comparing.graph import NO_DIGEST, Graph, Output
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.rounding import allowed, unit
from pytest_gpudet._comparing.sketches import distance, significand_bits


class Side(NamedTuple):
    """One run's result, with the node that made it if that is known."""

    output: Output
    node: int | None
    row: list[float] | None


class Pair(NamedTuple):
    here: Side
    there: Side

    @property
    def name(self) -> str:
        return self.here.output.name

    @property
    def has_one_shape(self) -> bool:
        mine, theirs = ([x for x in side.output.shape if x != 1] for side in self)
        return mine == theirs

    @property
    def is_same(self) -> bool:
        return self.here.output.digest == self.there.output.digest and self.has_one_shape

    @property
    def distance(self) -> float:
        """NaN if it cannot be told."""
        if self.here.row is None or self.there.row is None or not self.has_one_shape:
            return 0.0 if self.is_same else math.nan
        return distance(self.here.row, self.there.row)

    def swapped(self) -> "Pair":
        return Pair(self.there, self.here)

    def is_rounding(self, matching: Matching) -> bool:
        """Tells whether rounding explains the difference. `matching` follows the run `here`."""
        node, other, apart = self.here.node, self.there.node, self.distance
        if not self.has_one_shape or apart == math.inf:
            return False
        if matching.a.is_all_noise(node) and matching.b.is_all_noise(other):
            return True
        if node is not None and (cause := matching.cause[node]) != NONE:
            change = matching.changes[cause]
            # A stand-in for the result itself shows nothing, since its real twin is known.
            is_guess = cause == node and change.way is Way.DISTANCE
            is_nearer = matching.twin[node] != NONE and 4 * apart < matching.distance[node]
            is_guess |= is_nearer and change.way not in SURE
            is_guess = is_guess and other is not None and not matching.are_twins(node, other)
            if change.is_certain and not is_guess:
                return False
        elif node is not None and other is not None and matching.are_twins(node, other):
            if self.here.output.stands_for is None:
                return True
            return apart <= allowed(matching.noise_without_twins()[node])
        units = [unit(significand_bits(side.output.dtype)) for side in self]
        if not any(units) and (node is None or other is None):
            return False
        return apart <= allowed(max(matching.noise_between(node, other), *units))


def side_of(graph: Graph, output: Output) -> Side:
    node = graph.latest.get(output.stands_for or output.digest)
    return Side(output, node, output.sketch or (None if node is None else graph.row(node)))


def side_at(graph: Graph, name: str, node: int) -> Side:
    dtype, shape, _ = graph.detail_of(node)
    return Side(Output(name, dtype, shape, graph.digest[node], None), node, graph.row(node))


def parameters(here: Graph, there: Graph, step: int, other_step: int, when: str) -> Iterator[Pair]:
    """Pairs the parameters after a step of each run: by name, or else by their order."""
    mine, theirs = here.updates[step].after, there.updates[other_step].after
    names = {name: name for name in mine if name in theirs}
    if len(names) < len(mine) == len(theirs):
        names = dict(zip(mine, theirs, strict=True))
    for name, other in names.items():
        pair = Pair(side_at(here, name + when, mine[name]), side_at(there, other, theirs[other]))
        if all(side.output.digest != NO_DIGEST for side in pair):
            yield pair


def named(here: Graph, there: Graph, *, has_parameters: bool) -> tuple[list[Pair], list[str]]:
    """Pairs results by name, and also returns the names of those that only one run gave.

    What a variable merely held may be a setting, a time or a step on the way. So it counts only if
    it was computed from an array, and if there is no better result or it comes after the training.
    """
    theirs = {each.name: each for each in there.outputs}
    pairs = [
        Pair(side_of(here, each), side_of(there, theirs[each.name]))
        for each in here.outputs
        if each.name in theirs
    ]
    both = {each.name for each in pairs}
    given = (x for graph in (here, there) for x in graph.outputs if x.standing == "given")
    alone = [each.name for each in given if each.name not in both]
    asked = [each for each in pairs if each.here.output.standing == "given"]
    unasked = [
        x for x in pairs if x.here.output.standing != "given" and _is_computed(x, here, there)
    ]
    asked += [each for each in unasked if each.here.output.standing == "checked"]
    held = [each for each in unasked if each.here.output.standing == "held"]
    if has_parameters:
        late = [x for x in held if x.here.node is not None and x.here.node >= here.ends[-1]]
        return asked + [each for each in late if each.has_one_shape], alone
    return asked or held, alone


def _is_computed(pair: Pair, here: Graph, there: Graph) -> bool:
    """Tells an array, or a number that comes from one, from a setting or a time."""
    if pair.here.output.shape:
        return True
    return _comes_from_array(here, pair.here.node) or _comes_from_array(there, pair.there.node)


def _comes_from_array(graph: Graph, node: int | None) -> bool:
    waiting, visited = [] if node is None else [node], set()
    while waiting:
        if (node := waiting.pop()) not in visited:
            if graph.size[node] > 1 or graph.site_of(node).role in ("op", "number"):
                return True
            visited.add(node)
            waiting += graph.inputs(node)
    return False


def of_whole_run(
    pairs: Sequence[Pair], here: Graph, there: Graph, skipped: tuple[int, int]
) -> list[Pair]:
    """Leaves out the results of single steps, since a resumed run has `skipped` some of those."""

    def is_passing(pair: Pair) -> bool:
        """Tells whether a variable was held at a turn of a loop, or since before the resume."""
        side, graph = (pair.there, there) if skipped[0] else (pair.here, here)
        is_early = side.node is not None and side.node < graph.ends[max(skipped) - 1]
        return side.output.standing == "held" and (is_early or mine[stem(pair.name)] > 1)

    def stem(name: str) -> str:
        return re.sub(r" #\d+|\[\d+\]| \(step \d+\)", "", name)

    mine, theirs = (Counter(stem(each.name) for each in x.outputs) for x in (here, there))
    return [
        each
        for each in pairs
        if each.has_one_shape and mine[stem(each.name)] == theirs[stem(each.name)]
        if " (step " not in each.name and each.here.node is not None and each.here.output.shape
        if not is_passing(each)
    ]
