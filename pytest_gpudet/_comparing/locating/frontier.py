"""Find where a difference in the results begins.

The search goes back from the results through the nodes that have no partner, to the first of them.
From there it goes forward in both runs until they apply the same ops again. What lies between the
last arrays that agree and that point is the change.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing, changed_arguments
from pytest_gpudet._comparing.locating import rows
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.sketches import gaps
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import GROWTH, MARGIN

_MOST_STARTS = 12  # that are followed, in each run
_RELATED = 0.01  # two arrays are hardly ever this near by chance
_UNRELATED = 0.8  # two arrays that are further apart may have nothing in common
_IN_STEP = 3  # ops that two runs must apply alike, to count as the same code again


class Finding(NamedTuple):
    """A change, as a stretch of nodes in each run. Most have one node, and the last is its end."""

    here: tuple[int, ...]
    there: tuple[int, ...]
    input: int | None = None  # the position of the input that differs, if that is the reason
    ends: tuple[int, int] | None = None  # the nodes that stand for each other after the change

    def swapped(self) -> "Finding":
        return Finding(self.there, self.here, self.input, self.ends and self.ends[::-1])


def findings(
    forward: Pairing, backward: Pairing, results: Sequence[tuple[int, int]], steps: tuple[int, int]
) -> list[Finding]:
    """Returns the changes that may have made some pairs of results differ, the likeliest first.

    `steps` has the optimizer step of each run from which on they are compared.
    """
    mine, theirs = map(list, rows.partners(forward, backward))
    for node, other in results:
        if forward.agree(node, other):  # too little of the change is left there
            mine[node] = theirs[other] = NONE
    a = Suspects(forward, mine, [node for node, _ in results], steps[0])
    b = Suspects(backward, theirs, [other for _, other in results], steps[1])
    ranked: list[Finding] = []
    for _ in range(LONGEST_STRETCH):
        ranked, pieces = _from_earliest(a, b)
        if not pieces or (ranked and _is_certain(ranked[0], a, b)):
            break
        for node, other in pieces:
            a.assume(node, other)
            b.assume(other, node)
    node, other = results[0]
    if ranked or (a.starts and b.starts) or a.assumed:
        return ranked
    found = _traced_back(a, node, b, other)  # one run has only left something out
    return [found] if found and (found.here or found.there) else []


def _from_earliest(a: Suspects, b: Suspects) -> tuple[list[Finding], list[tuple[int, int]]]:
    """Returns the changes, and the pairs that differ only since they hold other pieces of the data.

    Whatever follows the earliest stage that has a suspect may be only its consequence.
    """
    earliest = min((run.level(each) for run in (a, b) for each in run.starts), default=None)
    ranked: list[tuple[tuple[bool, int, int], Finding]] = []
    pieces = []
    for one, other in (a, b), (b, a):
        starts = [each for each in one.starts if one.level(each) == earliest]
        for rank, start in enumerate(starts[:_MOST_STARTS]):
            if (found := _from_start(one, start, other)) is None:
                continue
            found = found if one is a else found.swapped()
            if found.here or found.there:
                lines = max(1, *map(len, lines_of(found, a.graph, b.graph)))
                is_certain = _is_certain(found, a, b)  # of those, a recomputation comes second
                order = found.here[0] + found.there[0] if is_certain else rank
                ranked.append(((not is_certain, lines, order), found))
            elif found.ends and found.ends[one is b] not in one.assumed:
                pieces.append(found.ends)
    ranked.sort(key=lambda each: each[0])
    return list(dict.fromkeys(found for _, found in ranked)), pieces


def narrowed(found: Finding, forward: Pairing, backward: Pairing) -> Finding:
    """Where a formula stands for a fused op, keeps its first ops that match no part of that.

    The pairings must have those parts among their live nodes.
    """
    partners = rows.partners(forward, backward)
    sides = zip((forward, backward), partners, found[:2], found[1::-1], strict=True)
    stretches = []
    for pairing, partner, formula, fused in sides:
        graph, other = pairing.a.graph, pairing.b.graph
        places = {other.site_of(each).place for each in fused}
        if len(places) == 1 and any(x.role == "part" and x.place in places for x in other.sites):
            first = min(formula, default=0)
            sound = graph.ancestors([x for x in formula if partner[x] != NONE], first.__gt__)
            left = {each for each in formula if each not in sound}
            firsts = (
                x for x in sorted(left) if len(left & graph.ancestors([x], first.__gt__)) == 1
            )
            formula = tuple(firsts) or formula
        stretches.append(formula)
    return found._replace(here=stretches[0], there=stretches[1])


def _is_certain(found: Finding, a: Suspects, b: Suspects) -> bool:
    """Tells whether the same op, on inputs that agree, has another argument or another weight."""
    if len(found.here) != 1 or len(found.there) != 1:
        return False
    [node], [other] = found.here, found.there
    if found.input is None:
        has_partners = NONE not in (a.partner[node], b.partner[other])
        if has_partners and not a.pairing.agree(node, other):
            return False  # each is elsewhere in the other run, so they are two different calls
        return a.side.op[node] == b.side.op[other] and bool(
            changed_arguments(a.side, node, b.side, other)
        )
    x, y = a.source(a.graph.inputs(node)[found.input]), b.source(b.graph.inputs(other)[found.input])
    return a.partner[x] == b.partner[y] == NONE and a.graph.size[x] == b.graph.size[y]


def lines_of(found: Finding, here: Graph, there: Graph) -> list[set[str | None]]:
    """Returns the source lines of each run's stretch."""
    sides = (here, found.here), (there, found.there)
    return [{deepest_line(graph.site_of(node).place) for node in nodes} for graph, nodes in sides]


def _from_start(a: Suspects, start: int, b: Suspects) -> Finding | None:
    """Finds the other run's ops in a suspect's place, and follows both until they meet."""
    path, options = a.path(start), list[tuple[float, int, int]]()
    for other in _counterparts(a, start, b):
        others = b.path(other)
        if offsets := _in_step([*map(a.call, path)], [*map(b.call, others)]):
            options.append((sum(offsets), path[offsets[0]], others[offsets[1]]))
        if offsets := _near(a, path, b, others):  # which is weaker evidence
            options.append((sum(offsets) + _IN_STEP, path[offsets[0]], others[offsets[1]]))
        if len(path) < LONGEST_STRETCH > len(others):  # both reach the results
            options.append((2 * LONGEST_STRETCH, path[-1], others[-1]))
        if a.side.op[start] == b.side.op[other]:
            options.append((_IN_STEP + 0.5, start, other))
    if not options:
        return None
    _, node, other = min(options, key=lambda each: each[0])
    return _traced_back(a, node, b, other)


def _near(a: Suspects, mine: list[int], b: Suspects, theirs: list[int]) -> tuple[int, int] | None:
    """Returns the first positions in two paths whose arrays are about as near as any get."""
    apart = gaps(a.graph.exact[mine][:, None], b.graph.exact[theirs][None])
    norms = np.maximum.outer([a.side.norm[x] for x in mine], [b.side.norm[y] for y in theirs])
    is_alike = np.equal.outer([a.graph.size[x] for x in mine], [b.graph.size[y] for y in theirs])
    is_alike &= np.array([a.graph.size[x] >= MARGIN for x in mine])[:, None] & (norms > 0)
    apart = np.where(is_alike & np.isfinite(apart), apart / np.where(is_alike, norms, 1), np.inf)
    nearest = apart.min()  # later arrays dilute a difference, so an earlier pair may be further
    limit = max(MARGIN**2 * nearest, min(GROWTH * nearest, _RELATED))
    found = [
        (n, m)
        for n, m in np.argwhere(apart <= min(limit, _UNRELATED)).tolist()
        if apart[n, m] < 1 / MARGIN or a.call(mine[n]) == b.call(theirs[m])
    ]
    return min(found, key=sum, default=None)


def _counterparts(a: Suspects, start: int, b: Suspects) -> list[int]:
    """Returns the other run's ops that read what a suspect reads, the best first."""
    votes: dict[int, int] = defaultdict(int)
    for given in {x for each in a.graph.inputs(start) for x in (each, a.source(each))}:
        if (partner := a.partner[given]) != NONE:
            is_by_rows = partner != a.pairing.partner[given]
            pieces = b.pieces[b.graph.site[partner]][:LONGEST_STRETCH] if is_by_rows else [partner]
            twins = [x for each in pieces for x in b.twins[b.side.twin[each]][-LONGEST_STRETCH:]]
            for each in {x for twin in twins for x in b.users(b.source(twin)) if x in b.cone}:
                votes[each] += 1 + a.depth[given]
    if not votes:
        return [x for x in b.starts[:_MOST_STARTS] if b.side.op[x] == a.side.op[start]] or b.starts[
            :1
        ]
    alike = [each for each in votes if b.level(each) == a.level(start)] or votes
    return sorted(alike, key=lambda each: (-votes[each], each))[:_MOST_STARTS]


def _in_step(mine: list[object], theirs: list[object]) -> tuple[int, int] | None:
    """Returns the first positions from which two sequences of calls are alike, or both end."""
    windows = {tuple(theirs[n : n + _IN_STEP]): n for n in range(len(theirs), -1, -1)}
    found = [
        (n, windows[window])
        for n in range(len(mine))
        if (window := tuple(mine[n : n + _IN_STEP])) in windows
    ]
    return min(found, key=sum, default=None)


def _traced_back(a: Suspects, node: int, b: Suspects, other: int) -> Finding | None:
    """Steps back from two nodes through the ops that both runs have, while an input differs."""
    while True:
        if extra := _extra(a, node, b, other):
            return Finding(extra, (), ends=(node, other))
        if extra := _extra(b, other, a, node):
            return Finding((), extra, ends=(node, other))
        if a.side.op[node] != b.side.op[other] or a.is_copy(node) != b.is_copy(other):
            node, other = a.source(node), b.source(other)
        mine, theirs = a.graph.inputs(node), b.graph.inputs(other)
        if a.side.op[node] != b.side.op[other] or len(mine) != len(theirs):
            here, there = a.stretch(node), b.stretch(other)

            return Finding(here, there, ends=(node, other)) if here or there else None
        inputs = list(zip(mine, theirs, strict=True))
        unlike = [n for n, (x, y) in enumerate(inputs) if not _agree(a, x, b, y)]
        if not unlike:
            return _of_one_call(a, node, b, other)
        position = min(unlike, key=lambda n: _priority(a, inputs[n][0], b, inputs[n][1]))
        if not _is_miscomputed(a, inputs[position][0], b, inputs[position][1]):
            modules = {x.graph.site_of(n).place.module for x, n in ((a, node), (b, other))}
            is_one_op = len(modules) == 1 or a.graph.size[node] == b.graph.size[other]
            wrong_array = Finding((node,), (other,), position, (node, other)) if is_one_op else None
            return _other_count(a, inputs[position][0], b, inputs[position][1]) or wrong_array
        node, other = inputs[position]


def _other_count(a: Suspects, node: int, b: Suspects, other: int) -> Finding | None:
    """Two arrays that both runs have may come from one formula, of another position or count."""
    for _ in range(_MOST_STARTS):
        node, other = a.source(node), b.source(other)
        inputs = list(zip(a.graph.inputs(node), b.graph.inputs(other), strict=False))
        unlike = {(x, y): n for n, (x, y) in enumerate(inputs) if not _agree(a, x, b, y)}
        if a.side.op[node] != b.side.op[other] or not unlike:
            return None
        if _widths_differ(a.graph, node, b.graph, other):
            return None
        (x, y), position = next(iter(unlike.items()))
        if a.side.is_constant[x] and b.side.is_constant[y] and a.side.norm[x] and b.side.norm[y]:
            return Finding((node,), (other,), position, (node, other))
        node, other = x, y
    return None


def _extra(a: Suspects, node: int, b: Suspects, other: int) -> tuple[int, ...]:
    """Returns the ops by which one run goes on from an array that the other uses as it is."""
    if b.partner[other] == NONE:
        other = b.source(other)
    if a.partner[node] != NONE or b.partner[other] == NONE:
        return ()
    inputs = zip(a.graph.inputs(node), b.graph.inputs(other), strict=False)
    if a.side.op[node] == b.side.op[other] and any(_agree(a, x, b, y) for x, y in inputs):
        return ()  # the other run has this op too, where it changes nothing
    made = a.graph.ancestors([node], lambda each: a.partner[each] != NONE)
    given = {x for each in made for x in a.graph.inputs(each) if a.partner[x] != NONE}
    return a.stretch(node) if any(_agree(a, each, b, other) for each in given) else ()


def _is_miscomputed(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells an input that was computed wrongly from one that is given, or is the wrong array."""
    x, y = a.source(node), b.source(other)
    if a.side.is_constant[x] and _widths_differ(a.graph, x, b.graph, y):
        return False  # masks for other lengths differ all the way back, which says nothing
    if x < a.first or y < b.first or not (_is_made(a, x) or _is_made(b, y)):
        return False
    if NONE in (a.partner[x], b.partner[y]) and a.call(x) == b.call(y) and a.graph.inputs(x):
        return True
    if (
        a.partner[x] == b.partner[y] == NONE
        or _extra(a, node, b, other)
        or _extra(b, other, a, node)
    ):
        return True
    is_constant = (
        a.side.is_constant[x] and b.side.is_constant[y] and a.side.norm[x] and b.side.norm[y]
    )
    return bool(
        is_constant or (a.side.op[x] == b.side.op[y] and changed_arguments(a.side, x, b.side, y))
    )


def _widths_differ(here: Graph, node: int, there: Graph, other: int) -> bool:
    shapes = here.detail_of(node).shape, there.detail_of(other).shape
    return min(map(len, shapes)) > 1 and shapes[0][-1] != shapes[1][-1]


def _is_made(run: Suspects, node: int) -> bool:
    return node >= run.first and run.graph.site_of(node).role not in ("given", "weight")


def _agree(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells whether two inputs have one value, or hold the same rows in other batches."""
    if a.pairing.agree(node, other) or b.pairing.agree(other, node):
        return True
    node, other = a.source(node), b.source(other)
    if a.pairing.agree(node, other) or b.pairing.agree(other, node):
        return True
    is_by_rows = (
        a.partner[node] != a.pairing.partner[node] or b.partner[other] != b.pairing.partner[other]
    )
    if not is_by_rows or NONE in (a.partner[node], b.partner[other]):
        return False
    if node in a.assumed or other in b.assumed:
        return True
    mine, theirs = a.graph.rows_of(node), b.graph.rows_of(other)
    is_sampled = len(mine) >= a.graph.most_rows or len(theirs) >= b.graph.most_rows
    return is_sampled or not (len(mine) and len(theirs)) or bool(np.isin(mine, theirs).any())


def _priority(a: Suspects, node: int, b: Suspects, other: int) -> tuple[bool, bool, bool]:
    """Of several inputs that differ, prefers one that may have done harm and has kept its size."""
    is_harmless = a.is_harmless[node] and b.is_harmless[other]
    is_suspect = a.is_suspect(node) or b.is_suspect(other)
    return is_harmless, not is_suspect, a.graph.size[node] != b.graph.size[other]


def _of_one_call(a: Suspects, node: int, b: Suspects, other: int) -> Finding:
    """Explains one op on inputs that agree. The finding has no ops if only its pieces differ."""
    found, pieces = (
        Finding((node,), (other,), None, (node, other)),
        Finding((), (), None, (node, other)),
    )
    mine, theirs = a.graph.detail_of(node), b.graph.detail_of(other)
    arguments = zip(mine.arguments, theirs.arguments, strict=False)
    if any(x != y and not str(x[1]).startswith(("[", "(", "<")) for x, y in arguments):  # not sizes
        return found
    inputs = list(zip(a.graph.inputs(node), b.graph.inputs(other), strict=True))
    if any(a.graph.size[a.source(x)] != b.graph.size[b.source(y)] for x, y in inputs):
        is_assumed = any(a.source(x) in a.assumed or b.source(y) in b.assumed for x, y in inputs)
        has_rows = (
            a.side.unit[node]
            and mine.shape[-1:] == theirs.shape[-1:]
            and mine.shape != theirs.shape
        )
        return (
            found._replace(input=_rearranged(a, b, inputs))
            if has_rows and not is_assumed
            else pieces
        )
    if mine.arguments != theirs.arguments:
        return found
    views = zip(a.graph.views_of(node), b.graph.views_of(other), inputs, strict=True)
    unlike = (n for n, (x, y, pair) in enumerate(views) if x != y or not a.pairing.agree(*pair))
    position = next(unlike, None)
    is_piece = position is not None and a.graph.size[node] != b.graph.size[other]
    return pieces if is_piece else found._replace(input=position)


def _rearranged(a: Suspects, b: Suspects, inputs: list[tuple[int, int]]) -> int:
    """Returns the position of the input whose rows are likeliest to be put together otherwise."""
    return max(
        range(len(inputs)), key=lambda n: a.graph.size[inputs[n][0]] != b.graph.size[inputs[n][1]]
    )
