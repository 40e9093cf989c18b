"""Find where a difference in the results begins.

The search goes back from the results through the nodes that have no partner, to the first of them.
From there it goes forward in both runs until they apply the same ops again. What lies between the
last arrays that agree and that point is the change.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from pytest_gpudet._comparing import rows
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.limits import GROWTH, MARGIN
from pytest_gpudet._comparing.pairing import Pairing, changed_arguments
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.sketches import gaps
from pytest_gpudet._recording.graph import Graph

LONGEST_STRETCH = 64  # ops without a partner, beyond which their place says nothing
_MOST_STARTS = 12  # that are followed, in each run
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


class _Run:
    """One run's nodes that lead to the results which differ, and have no partner."""

    def __init__(
        self, pairing: Pairing, partner: list[int], results: Sequence[int], step: int
    ) -> None:
        """`step` is the first that the other run has too. What came before it is taken as given."""
        self.first = pairing.a.graph.ends[step - 1] if step else 0
        self.pairing, self.partner, self.side, self.graph = (
            pairing,
            partner,
            pairing.a,
            pairing.a.graph,
        )
        self.cone = self.graph.ancestors(results, lambda x: partner[x] != NONE or x < self.first)
        self.is_harmless = self._harmless()

    def _harmless(self) -> list[bool]:
        """Tells which nodes went only into arrays that agree, as the parts of a fused op do.

        Backward reads such nodes too, and so may a later layer, which is not held against them.
        """
        side, graph, found = self.side, self.graph, [False] * len(self.graph)

        def has_agreed(node: int) -> bool:
            is_data = side.unit[node] and side.norm[node] and not side.is_constant[node]
            return found[node] or bool(self.partner[node] != NONE and is_data)

        def use(node: int) -> object:
            return side.op[node], graph.site_of(node).place.stack[-1:]

        for node in range(len(graph) - 1, -1, -1):
            if self.partner[node] == NONE:
                readers = [x for x in graph.readers[node] if self._stage(x) == self._stage(node)]
                good = {use(each) for each in readers if has_agreed(each)}
                bad = (x for x in readers if x in self.cone and not has_agreed(x))
                found[node] = bool(good) and all(use(each) in good for each in bad)
        for node in range(len(graph)):  # what an op saves for backward goes with its result
            if (output := graph.site_of(node).output) and graph.site_of(
                node
            ).place.phase == "forward":
                is_saved = all(self._stage(x) != self._stage(node) for x in graph.readers[node])
                found[node] |= is_saved and (has_agreed(node - output) or graph.size[node] == 1)
        return found

    def _stage(self, node: int) -> object:
        place = self.graph.site_of(node).place
        return self.graph.step_of(node), place.phase == "backward", place.phase == "optimizer"

    def is_copy(self, node: int) -> bool:
        if self.graph.site_of(node).role in ("copy", "view", "write", "number"):
            return True
        twins = [self.side.twin[each] for each in self.graph.inputs(node)]
        return twins == [self.side.twin[node]] and len(self.call(node)) == 1

    def source(self, node: int) -> int:
        """Returns the node of which this is a copy, a cast or a view."""
        while self.is_copy(node) and len(inputs := self.graph.inputs(node)) == 1:
            node = inputs[0]
        return node

    def is_suspect(self, node: int) -> bool:
        is_computed = not (self.side.is_input[node] or self.side.is_constant[node])
        return (
            self.partner[node] == NONE
            and node >= self.first
            and is_computed
            and not self.is_harmless[node]
        )

    @cached_property
    def depth(self) -> list[int]:
        found: list[int] = []
        for node in range(len(self.graph)):
            found.append(1 + max([found[each] for each in self.graph.inputs(node)], default=0))
        return found

    @cached_property
    def starts(self) -> list[int]:
        """The suspects that no other suspect went into, by step and then deepest first."""
        follows: set[int] = set()
        found = []
        for node in sorted(self.cone):
            if not follows.isdisjoint(self.graph.inputs(node)):
                follows.add(node)
            elif self.is_suspect(node) and not self.is_copy(node):
                follows.add(node)
                found.append(node)
        return sorted(found, key=lambda each: (self.graph.step_of(each), -self.depth[each], each))

    @cached_property
    def twins(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for node, twin in enumerate(self.side.twin):
            found[twin].append(node)
        return found

    def users(self, node: int) -> Iterator[int]:
        """Yields the ops that read a node or a copy of it."""
        waiting = [node]
        while waiting:
            for each in self.graph.readers[waiting.pop(0)]:
                if self.is_copy(each):
                    waiting.append(each)
                else:
                    yield each

    def path(self, node: int) -> list[int]:
        """Returns a node and the ops that follow from it on the way to the results."""
        found = [node]
        while len(found) < LONGEST_STRETCH:
            following = min(
                (x for x in islice(self.users(found[-1]), LONGEST_STRETCH) if x in self.cone),
                default=NONE,
            )
            if following == NONE:
                break
            found.append(following)
        return found

    def call(self, node: int) -> tuple[object, ...]:
        numbers = (x for _, x in self.graph.detail_of(node).arguments if type(x) is float)
        return self.side.op[node], *numbers

    def has_parts(self, stretch: tuple[int, ...]) -> bool:
        """Tells whether a stretch is one fused op, whose parts were recorded."""
        places = {self.graph.site_of(each).place for each in stretch}
        return len(places) == 1 and any(
            x.role == "part" and x.place in places for x in self.graph.sites
        )

    def narrowed(self, stretch: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the first ops of a formula, which agreed with a fused op's parts till then."""
        within, reached = set(stretch), set[int]()
        for node in range(min(stretch, default=0), max(stretch, default=0) + 1):
            if any(each in within or each in reached for each in self.graph.inputs(node)):
                reached.add(node)
        return tuple(each for each in stretch if each not in reached)

    def stretch(self, node: int) -> tuple[int, ...]:
        """Returns the ops without a partner that made a node."""
        if self.partner[node] != NONE:
            return ()
        is_suspect = self.is_suspect(node)

        def is_end(each: int) -> bool:
            return not self.is_suspect(each) if is_suspect else self.partner[each] != NONE

        made = sorted(self.graph.ancestors([node], is_end))
        ops = [x for x in made if not self.is_copy(x) and not self.side.is_input[x]]
        return tuple(ops or made[-1:])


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
    a = _Run(forward, mine, [node for node, _ in results], steps[0])
    b = _Run(backward, theirs, [other for _, other in results], steps[1])
    ranked: list[tuple[tuple[object, ...], Finding]] = []
    for one, other in (a, b), (b, a):
        for rank, start in enumerate(one.starts[:_MOST_STARTS]):
            if (found := _from_start(one, start, other)) is not None:
                found = found if one is a else found.swapped()
                step = one.graph.step_of(start) - len(one.graph.updates)
                order = (
                    step,
                    not _is_certain(found, a, b),
                    max(map(len, lines_of(found, a.graph, b.graph))) > 1,
                    rank,
                )
                ranked.append((order, found))
    if not ranked and (found := _traced_back(a, results[0][0], b, results[0][1])):
        return [found]
    ranked.sort(key=lambda each: each[0])
    return list(dict.fromkeys(found for _, found in ranked))


def _is_certain(found: Finding, a: _Run, b: _Run) -> bool:
    """Tells whether the same op, on inputs that agree, has another argument or another weight."""
    if len(found.here) != 1 or len(found.there) != 1:
        return False
    [node], [other] = found.here, found.there
    if found.input is None:
        return a.side.op[node] == b.side.op[other] and bool(
            changed_arguments(a.side, node, b.side, other)
        )
    x, y = a.source(a.graph.inputs(node)[found.input]), b.source(b.graph.inputs(other)[found.input])
    return a.partner[x] == b.partner[y] == NONE and a.graph.size[x] == b.graph.size[y]


def lines_of(found: Finding, here: Graph, there: Graph) -> list[set[str | None]]:
    """Returns the source lines of each run's stretch."""
    sides = (here, found.here), (there, found.there)
    return [{deepest_line(graph.site_of(node).place) for node in nodes} for graph, nodes in sides]


def _from_start(a: _Run, start: int, b: _Run) -> Finding | None:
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


def _near(a: _Run, mine: list[int], b: _Run, theirs: list[int]) -> tuple[int, int] | None:
    """Returns the first positions in two paths whose arrays are about as near as any get."""
    apart = gaps(a.graph.exact[mine][:, None], b.graph.exact[theirs][None])
    norms = np.maximum.outer([a.side.norm[x] for x in mine], [b.side.norm[y] for y in theirs])
    is_alike = np.equal.outer([a.graph.size[x] for x in mine], [b.graph.size[y] for y in theirs])
    is_alike &= np.array([a.graph.size[x] >= MARGIN for x in mine])[:, None] & (norms > 0)
    apart = np.where(is_alike & np.isfinite(apart), apart / np.where(is_alike, norms, 1), np.inf)
    found = [
        (n, m)
        for n, m in np.argwhere(apart <= min(GROWTH * apart.min(), _UNRELATED)).tolist()
        if apart[n, m] < 1 / MARGIN or a.call(mine[n]) == b.call(theirs[m])
    ]
    return min(found, key=sum, default=None)


def _counterparts(a: _Run, start: int, b: _Run) -> list[int]:
    """Returns the other run's ops that read what a suspect reads, the best first."""
    votes: dict[int, int] = defaultdict(int)
    for given in set(a.graph.inputs(start)):
        partner = a.partner[given] if a.partner[given] != NONE else a.partner[a.source(given)]
        if partner != NONE:
            twins = b.twins[b.side.twin[partner]][-LONGEST_STRETCH:]
            for each in {x for twin in twins for x in b.users(b.source(twin)) if x in b.cone}:
                votes[each] += 1 + a.depth[given]
    if not votes:
        return [x for x in b.starts[:_MOST_STARTS] if b.side.op[x] == a.side.op[start]] or b.starts[
            :1
        ]
    return sorted(votes, key=lambda each: (-votes[each], each))[:_MOST_STARTS]


def _in_step(mine: list[object], theirs: list[object]) -> tuple[int, int] | None:
    """Returns the first positions from which two sequences of calls are alike, or both end."""
    windows = {tuple(theirs[n : n + _IN_STEP]): n for n in range(len(theirs), -1, -1)}
    found = [
        (n, windows[window])
        for n in range(len(mine))
        if (window := tuple(mine[n : n + _IN_STEP])) in windows
    ]
    return min(found, key=sum, default=None)


def _traced_back(a: _Run, node: int, b: _Run, other: int) -> Finding | None:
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
            here, there = (
                a.narrowed(here) if b.has_parts(there) else here,
                b.narrowed(there) if a.has_parts(here) else there,
            )
            return Finding(here, there, ends=(node, other)) if here or there else None
        inputs = list(zip(mine, theirs, strict=True))
        unlike = [n for n, (x, y) in enumerate(inputs) if not _agree(a, x, b, y)]
        if not unlike:
            return _of_one_call(a, node, b, other)
        position = min(unlike, key=lambda n: _priority(a, inputs[n][0], b, inputs[n][1]))
        if not _is_miscomputed(a, inputs[position][0], b, inputs[position][1]):
            wrong_array = Finding((node,), (other,), position, (node, other))
            return _other_count(a, inputs[position][0], b, inputs[position][1]) or wrong_array
        node, other = inputs[position]


def _other_count(a: _Run, node: int, b: _Run, other: int) -> Finding | None:
    """Two arrays that both runs have may come from one formula, of another position or count."""
    for _ in range(_MOST_STARTS):
        node, other = a.source(node), b.source(other)
        inputs = list(zip(a.graph.inputs(node), b.graph.inputs(other), strict=False))
        unlike = {(x, y): n for n, (x, y) in enumerate(inputs) if not _agree(a, x, b, y)}
        if a.side.op[node] != b.side.op[other] or not unlike:
            return None
        (x, y), position = next(iter(unlike.items()))
        if a.side.is_constant[x] and b.side.is_constant[y] and a.side.norm[x] and b.side.norm[y]:
            return Finding((node,), (other,), position, (node, other))
        node, other = x, y
    return None


def _extra(a: _Run, node: int, b: _Run, other: int) -> tuple[int, ...]:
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


def _is_miscomputed(a: _Run, node: int, b: _Run, other: int) -> bool:
    """Tells an input that was computed wrongly from one that is given, or is the wrong array."""
    x, y = a.source(node), b.source(other)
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


def _is_made(run: _Run, node: int) -> bool:
    return node >= run.first and run.graph.site_of(node).role not in ("given", "weight")


def _agree(a: _Run, node: int, b: _Run, other: int) -> bool:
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
    mine, theirs = a.graph.rows_of(node), b.graph.rows_of(other)
    is_sampled = len(mine) >= a.graph.most_rows or len(theirs) >= b.graph.most_rows
    return is_sampled or not (len(mine) and len(theirs)) or bool(np.isin(mine, theirs).any())


def _priority(a: _Run, node: int, b: _Run, other: int) -> tuple[bool, bool, bool]:
    """Of several inputs that differ, prefers one that may have done harm and has kept its size."""
    is_harmless = a.is_harmless[node] and b.is_harmless[other]
    is_suspect = a.is_suspect(node) or b.is_suspect(other)
    return is_harmless, not is_suspect, a.graph.size[node] != b.graph.size[other]


def _of_one_call(a: _Run, node: int, b: _Run, other: int) -> Finding | None:
    """Explains one op on inputs that agree. On other batches, it need not give the same."""
    found = Finding((node,), (other,), None, (node, other))
    if changed_arguments(a.side, node, b.side, other):
        return found
    inputs = list(zip(a.graph.inputs(node), b.graph.inputs(other), strict=True))
    if any(a.graph.size[a.source(x)] != b.graph.size[b.source(y)] for x, y in inputs):
        return None
    if a.graph.detail_of(node).arguments != b.graph.detail_of(other).arguments:
        return found
    views = zip(a.graph.views_of(node), b.graph.views_of(other), inputs, strict=True)
    unlike = (n for n, (x, y, pair) in enumerate(views) if x != y or not a.pairing.agree(*pair))
    position = next(unlike, None)
    is_piece = position is not None and a.graph.size[node] != b.graph.size[other]
    return None if is_piece else found._replace(input=position)
