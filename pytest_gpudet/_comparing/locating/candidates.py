"""Propose pairs of nodes that differ, and that would be equal if both runs were correct."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import changed_arguments
from pytest_gpudet._comparing.locating.findings import (
    Relation,
    differs_in_weights,
    is_reordered,
    relation,
)
from pytest_gpudet._comparing.locating.rows import width
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._libraries.sketches import gaps

NEAR = 0.25  # a relative distance within which two arrays are worth trying as a pair
_MOST_USERS = 4
_IN_STEP = 3  # ops that two runs must apply alike, to count as the same code again


def pairs(
    a: Suspects, b: Suspects, here: Sequence[int], there: Sequence[int]
) -> list[tuple[int, int]]:
    """Returns pairs that differ and may stand for each other, with a node from either list."""
    found = [(x, y) for x in here for y in _counterparts(a, x, here, b, there)]
    found += [(x, y) for y in there for x in _counterparts(b, y, there, a, here)]
    found += near(a, b, here, there)
    return [each for each in dict.fromkeys(found) if _differ(a, b, *each)]


def _differ(a: Suspects, b: Suspects, node: int, other: int) -> bool:
    if (found := relation(a, node, b, other)) is not Relation.UNKNOWN:
        return found is Relation.DIFFERS and not _is_laid_out_anew(a, b, node, other)
    if a.spot(node) != b.spot(other):
        return False
    inputs = zip(a.graph.inputs(node), b.graph.inputs(other), strict=False)
    is_given_alike = all(relation(a, x, b, y) is Relation.EQUAL for x, y in inputs)
    return bool(changed_arguments(a.side, node, b.side, other)) or (
        is_given_alike and not (a.side.is_constant[node] or a.is_cut)
    )


def _is_laid_out_anew(a: Suspects, b: Suspects, node: int, other: int) -> bool:
    """Tells whether two different lines give the same elements, each in an order of its own."""
    return a.spot(node) != b.spot(other) and is_reordered(a.graph, node, b.graph, other)


def on_other_weights(a: Suspects, b: Suspects, here: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Pairs each node with the only call of its op that gives the same data another weight.

    That call may change nothing, as with a scale that was never loaded and is all ones.
    """
    for node in here if not a.is_cut else ():
        data = (x for x in a.graph.inputs(node) if a.graph.site_of(a.source(x)).role != "weight")
        partners = {a.partner[x] for each in data for x in (each, a.source(each))} - {NONE}
        arrays = {x for each in partners for x in b.twins[b.side.twin[each]][-LONGEST_STRETCH:]}
        users = {x for each in arrays for x in islice(b.users(each), LONGEST_STRETCH)}
        lone = (x for x in users if (x in b.cone and b.is_suspect(x)) or b.side.twin[x] != x)
        others = [x for x in lone if differs_in_weights(a, node, b, x)]
        if len(others) == 1 and not _is_laid_out_anew(a, b, node, others[0]):
            yield node, others[0]


def wrong_inputs(
    a: Suspects, b: Suspects, here: Sequence[int], there: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Yields the inputs of one op on one line, where none of the rows are in the other run.

    The op's outputs may have no rows that could be matched, as attention's scores have none.
    """
    theirs = {b.spot(each): each for each in there}
    for node in (each for each in here if a.spot(each) in theirs):
        for x, y in zip(a.graph.inputs(node), b.graph.inputs(theirs[a.spot(node)]), strict=False):
            is_data = not (a.side.is_constant[x] or b.side.is_constant[y])
            is_wrong = 1 in (a.rows.lost_share(x), b.rows.lost_share(y))
            # A cache has rows of its own too, if it joins slices of wider rows.
            is_same_code = a.spot(x) in b.spots and b.spot(y) in a.spots
            is_whole = width(a.graph, x) == width(b.graph, y) and not a.is_harmless[x]
            if is_data and is_wrong and is_same_code and is_whole:
                yield x, y


def near(
    a: Suspects, b: Suspects, here: Sequence[int], there: Sequence[int]
) -> list[tuple[int, int]]:
    """Pairs each node with the one nearest to it, if that is no chance."""
    apart = distances(a, b, here, there)
    if not apart.size:
        return []
    nearest, nearest_back = apart.argmin(1), apart.argmin(0)
    return [
        (here[n], there[m])
        for n, m in enumerate(nearest.tolist())
        if nearest_back[m] == n and apart[n, m] < NEAR
    ]


def distances(a: Suspects, b: Suspects, here: Sequence[int], there: Sequence[int]) -> np.ndarray:
    """Returns the relative distance of each pair, which is infinite if their sizes differ."""
    apart = gaps(a.graph.exact[[*here]][:, None], b.graph.exact[[*there]][None])
    norms = np.maximum.outer([a.side.norm[x] for x in here], [b.side.norm[y] for y in there])
    is_alike = np.equal.outer([a.graph.size[x] for x in here], [b.graph.size[y] for y in there])
    is_alike &= np.isfinite(apart) & (norms > 0)
    return np.where(is_alike, apart / np.where(is_alike, norms, 1), np.inf)


def correspond(a: Suspects, b: Suspects, node: int, other: int) -> bool:
    """Tells whether there is evidence that two nodes would be equal in two correct runs."""
    has_line = bool(a.graph.site_of(node).place.stack)
    if has_line and a.spot(node) == b.spot(other):
        if a.in_turn(node, b) not in (None, other) and not a.is_cut:
            return False
        if a.is_cut and (_is_one_term(a, node, b) or _is_one_term(b, other, a)):
            return False
        inputs = zip(a.graph.inputs(node), b.graph.inputs(other), strict=False)
        differs = any(relation(a, x, b, y) is Relation.DIFFERS for x, y in inputs)
        # Another number may make up for another input.
        return not (differs and changed_arguments(a.side, node, b.side, other))
    if has_line and a.spot(node) in b.spots and b.spot(other) in a.spots:
        return False  # each run has both lines, so these are two different calls
    if a.side.op[node] == b.side.op[other] and a.weights(node) & b.weights(other):
        return True
    mine, theirs = [*_following(a, node)], [*_following(b, other)]
    return mine == theirs and len(mine) == _IN_STEP


def _is_one_term(run: Suspects, node: int, other: Suspects) -> bool:
    """Tells whether a run goes on to combine a node with more data, on a line of its own.

    A chunk of a recurrence does so with the state that it carries, and until then cannot match.
    """
    graph = run.graph
    for user in islice(run.users(node), LONGEST_STRETCH):
        terms = [
            x for x in graph.inputs(user) if graph.size[x] == graph.size[user] == graph.size[node]
        ]
        is_combined = sum(not run.side.is_constant[x] for x in terms) > 1
        if is_combined and run.stage[user] == run.stage[node] and run.spot(user) not in other.spots:
            return True
    return False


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
