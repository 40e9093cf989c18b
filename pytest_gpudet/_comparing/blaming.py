"""Choose the one change to blame for the results that differ."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import compress

from pytest_gpudet._comparing import pieces
from pytest_gpudet._comparing.changes import SURE, Change, Way
from pytest_gpudet._comparing.explaining import Finding, explained, traced_back
from pytest_gpudet._comparing.extras import Extras
from pytest_gpudet._comparing.graph import NO_DIGEST
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.results import Pair
from pytest_gpudet._comparing.rounding import Rounding
from pytest_gpudet._comparing.runs import Runs


def earliest_change(runs: Runs, changed: list[Pair]) -> Finding | None:
    """Finds the earliest change that reaches a result, from whichever side shows it best."""
    if not changed:
        return None
    found = [] if runs.offsets[1] else _findings(runs.forward, changed)
    if runs.backward is not None:
        swapped = [each.swapped() for each in changed]
        found += [each.swapped() for each in _findings(runs.backward, swapped)]
    found = [each for each in found if each.here or each.there]
    reached = _ancestors(runs, changed)
    found += [Finding((x,), (y,), Way.ARGUMENT, math.nan) for x, y in _spread(runs, reached)]
    if pieces.is_in_pieces(runs.forward):
        changes = (x for x in runs.forward.changes.values() if x.node in reached)
        sure = [traced_back(runs.forward, x) for x in changes if x.way is Way.WEIGHT]
        sure += [each for each in found if each.way in SURE or _is_between_twins(runs, each)]
        sure += pieces.sure_changes(runs.here, runs.there)
        return min(sure, key=partial(rank, runs), default=None)
    found = [each for each in found if not _is_closed(runs, each)] or found
    best = min(found, key=partial(rank, runs), default=None)
    return best and (_escaped_draw(runs, best) or best)


def hidden_extra(runs: Runs, unequal: list[Pair]) -> tuple[list[Pair], Finding | None]:
    """Finds an op of one run alone, and the results in which its effect passes for rounding."""
    for matching in filter(None, (None if runs.offsets[1] else runs.forward, runs.backward)):
        extras, is_forward = Extras(matching), matching.a.graph is runs.here
        sides = (each if is_forward else each.swapped() for each in unequal)
        changes = [extras.change_of(each.here.node, each.there.node) for each in sides]
        if any(changes):
            found = traced_back(matching, min(filter(None, changes)))
            return list(compress(unequal, changes)), found if is_forward else found.swapped()
    return [], None


def first_bit(runs: Runs, unequal: list[Pair]) -> Finding | None:
    """Finds the first node that differs at all, among those that the results were made from."""
    matching, graph, reached = runs.forward, runs.here, _ancestors(runs, unequal)
    unequal_nodes = [x for x in sorted(reached) if not matching.is_exact[x]]
    node = None
    for each in unequal_nodes:
        cause = matching.cause[each]
        if cause not in (NONE, each) and not matching.is_constant[cause]:  # it fades later on
            return traced_back(matching, matching.changes[cause])
        is_paired = matching.twin[each] != NONE and graph.digest[each] != NO_DIGEST
        if not is_paired or not (matching.is_met[each] or matching.distance[each] < 0.01):
            continue
        # A mask, or a constant that merely has another dtype, is named for want of any other.
        if not matching.is_constant[each] or 0 < matching.distance[each] < 0.01:
            node = each
            break
        node = each if node is None else node
    if node is None:
        return None
    apart = matching.distance[node] or matching.noise[node]
    if matching.a.source[node] != node:  # a cast
        return Finding((node,), (), Way.EXTRA, apart)
    if node in matching.changes:
        return traced_back(matching, matching.changes[node])
    return Finding((node,), (matching.twin[node],), Way.KERNEL, apart)


def rank(runs: Runs, finding: Finding) -> tuple[int, bool, int]:
    """Orders findings: by their position in this run first, and then the more exact ones."""
    if finding.here:
        position = finding.here[-1]
    else:  # what this run has of the inputs of the other's op
        twins = runs.backward.twin if runs.backward else [NONE] * len(runs.there)
        position = max((twins[x] for x in runs.there.inputs(finding.there[0])), default=0)
    return position, finding.way is Way.DISTANCE, len(finding.here) + len(finding.there)


def _is_closed(runs: Runs, finding: Finding) -> bool:
    """Tells whether the runs met again after a change."""
    sides = (runs.forward, finding.here), (runs.backward, finding.there)
    return any(x is not None and nodes and x.is_closed[nodes[-1]] for x, nodes in sides)


def _is_between_twins(runs: Runs, finding: Finding) -> bool:
    """Tells whether a change is one step, on arrays that neither run has in pieces."""
    sides = (runs.forward, finding.here), (runs.backward or runs.reversed, finding.there)
    return not _is_closed(runs, finding) and all(
        len(nodes) == 1 and pieces.is_whole(matching, *nodes) for matching, nodes in sides if nodes
    )


def _escaped_draw(runs: Runs, finding: Finding) -> Finding | None:
    """Finds a draw that chose the data, whose numbers went through Python to get there."""
    if finding.way is not Way.DISTANCE or not finding.here:
        return None
    node, graph = finding.here[-1], runs.here
    if finding.input is None and graph.site_of(finding.here[0]).role != "given":
        return None
    step = graph.step_of(node)
    used = set(graph.edges)
    draws = [
        each
        for each in runs.forward.changes.values()
        if each.way is Way.DRAW and each.node < node and each.node not in used
        if graph.step_of(each.node) == step
    ]
    return traced_back(runs.forward, draws[-1]) if draws else None


def _spread(runs: Runs, reached: set[int]) -> Iterator[tuple[int, int]]:
    """Yields the ops that make another size of the same arrays, as a wrong broadcast does."""
    matching, kin = runs.forward, runs.forward.index.kin

    def call(side: Rounding, node: int, inputs: Iterable[int]) -> object:
        return side.call(node), *inputs, *side.graph.views_of(node)

    theirs = {
        call(matching.b, node, (kin[each] for each in inputs)): node
        for node in range(len(runs.there))
        if not matching.has_near_twin(node) and len(inputs := runs.there.inputs(node)) > 1
    }
    for node in reached:
        inputs = runs.here.inputs(node)
        if not matching.is_constant[node] and all(matching.is_met[each] for each in inputs):
            twin = theirs.get(call(matching.a, node, (kin[matching.twin[x]] for x in inputs)))
            if twin is not None and runs.here.size[node] != runs.there.size[twin]:
                yield node, twin


def _ancestors(runs: Runs, pairs: list[Pair]) -> set[int]:
    """Returns the nodes that some results were made from, back to those with equal bits."""
    nodes = (each.here.node for each in pairs if each.here.node is not None)
    return runs.here.ancestors(nodes, runs.forward.is_exact)


def _findings(matching: Matching, changed: list[Pair]) -> list[Finding]:
    linked = [(x.here.node, x.there.node) for x in changed if x.here.node is not None]
    if causes := {matching.cause[node] for node, _ in linked} - {NONE}:
        return [explained(matching, matching.changes[matching.first_of(causes)])]
    if both := [(node, other) for node, other in linked if other is not None]:
        return [explained(matching, Change(*min(both), Way.DISTANCE, math.nan, 0.0))]
    graph = matching.a.graph  # Python made the results, perhaps of numbers that a change reached
    numbers = (n for n, site in enumerate(graph.site) if graph.sites[site].role == "number")
    causes = {matching.cause[node] for node in numbers} - {NONE}
    return [traced_back(matching, matching.changes[min(causes)])] if causes else []
