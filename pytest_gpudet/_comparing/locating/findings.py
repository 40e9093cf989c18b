"""Step back from two nodes that stand for each other, to the ops at which they begin to differ."""

from enum import Enum, auto
from typing import NamedTuple

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import changed_arguments
from pytest_gpudet._comparing.locating import rows
from pytest_gpudet._comparing.locating.padding import is_reshaped
from pytest_gpudet._comparing.locating.suspects import Suspects
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.sketches import LENGTH, TOTAL, gap
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import CLOSE, FEW


class Finding(NamedTuple):
    """A change, as a stretch of ops in each run. Most have one op, and the last is its end."""

    here: tuple[int, ...]
    there: tuple[int, ...]
    input: int | None = None  # the position of the input that differs, if that is the reason
    ends: tuple[int, int] | None = None  # the nodes that stand for each other after the change
    shows: tuple[int, int] | None = None  # where a changed mask, position or count meets the data
    through: str = ""  # the name of that op's input
    is_cut: bool = False  # the runs batch their data differently there
    is_guess: bool = False  # its ends are merely near each other
    selects: bool = False  # it takes the wrong rows of an array that has the right ones too
    reason: str = ""  # in place of any that the op gives, which then only marks a line

    def swapped(self) -> "Finding":
        ends, shows = (each and each[::-1] for each in (self.ends, self.shows))
        return self._replace(here=self.there, there=self.here, ends=ends, shows=shows)


class Relation(Enum):
    EQUAL = auto()
    SAME_ROWS = auto()  # each has only rows that the other run has too
    UNKNOWN = auto()  # they have other shapes, and no rows that could be matched
    DIFFERS = auto()


class _Input(NamedTuple):
    position: int
    node: int
    other: int
    relation: Relation


def lines_of(found: Finding, here: Graph, there: Graph) -> list[set[str | None]]:
    """Returns the source lines of each run's stretch."""
    sides = (here, found.here), (there, found.there)
    return [{deepest_line(graph.site_of(node).place) for node in nodes} for graph, nodes in sides]


def is_reordered(here: Graph, node: int, there: Graph, other: int) -> bool:
    """Tells whether two nodes have the same elements in different orders."""
    mine, theirs = here.exact[node].tolist(), there.exact[other].tolist()
    apart = max(abs(mine[each] - theirs[each]) for each in (LENGTH, TOTAL))
    has_one_size = here.size[node] == there.size[other]
    return has_one_size and bool(apart < CLOSE**2 * mine[LENGTH] < CLOSE * gap(mine, theirs))


def relation(a: Suspects, node: int, b: Suspects, other: int) -> Relation:
    for x, y in (node, other), (a.source(node), b.source(other)):
        if a.pairing.agree(x, y) or b.pairing.agree(y, x):
            return Relation.EQUAL
    has_one_size = a.graph.size[node] == b.graph.size[other]
    are_matched = a.is_matched[node] and b.is_matched[other] and not a.side.is_constant[node]
    if are_matched and (not has_one_size or _are_rearranged(a, node, b, other)):
        return Relation.SAME_ROWS
    has_rows = a.side.unit[node] and a.graph.is_exact and not a.side.is_constant[node]
    has_one_width = rows.width(a.graph, node) == rows.width(b.graph, other)
    if has_one_width:
        return Relation.DIFFERS if has_one_size or has_rows else Relation.UNKNOWN
    is_comparable = has_one_size and (not a.is_cut or a.graph.size[node] == 1)
    return Relation.DIFFERS if is_comparable else Relation.UNKNOWN


def _are_rearranged(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells rows in another order from rows that stay in their places, and of which some differ."""
    if not a.is_by_rows(node) or not (a.rows.missing[node] or b.rows.missing[other]):
        return a.is_by_rows(node)
    return a.rows.has_displaced(node, b.graph.rows_of(other))


def traced_back(
    a: Suspects, node: int, b: Suspects, other: int, visited: set[tuple[int, int]]
) -> Finding | None:
    """Steps back through the ops that both runs have, for as long as an input differs.

    Returns None on reaching a pair that is in `visited`, to which it adds those that it passes.
    """
    shows, through, is_cut = None, "", False
    while (node, other) not in visited:
        visited.add((node, other))
        step = _step(a, node, b, other)
        if isinstance(step, Finding):
            return step._replace(shows=shows, through=through, is_cut=is_cut or step.is_cut)
        if a.side.is_constant[step[0]] and not a.side.is_constant[node]:
            shows, is_cut = (node, other), _is_cut(a, node, b, other)
            through = a.graph.input_name(node, step[0])
        node, other = step
    return None


def _is_cut(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells whether two nodes were made from data that the runs batch differently."""
    if not a.is_cut or a.graph.size[node] != b.graph.size[other]:
        return a.is_cut

    def has_pieces(run: Suspects, end: int) -> bool:
        is_shallow = run.depth.get(end, 0) <= FEW
        given = run.given_to(run.stretch(end) if is_shallow else [end])
        return any(run.is_by_rows(x) or is_reshaped(run, run.pairing, x) for x in given)

    return has_pieces(a, node) or has_pieces(b, other)


def _step(a: Suspects, node: int, b: Suspects, other: int) -> Finding | tuple[int, int]:
    """Returns what sets two nodes apart, or else the inputs of theirs that already differ."""
    if extra := _extra(a, node, b, other):
        moves = _reordering(b, other, a, node)
        return Finding(extra, moves, ends=(node, other), is_cut=b.is_by_rows(other))
    if extra := _extra(b, other, a, node):
        moves = _reordering(a, node, b, other)
        return Finding(moves, extra, ends=(node, other), is_cut=a.is_by_rows(node))
    if a.side.op[node] != b.side.op[other] or a.is_copy(node) != b.is_copy(other):
        node, other = _sources(a, node, b, other)
    inputs = _paired_inputs(a, node, b, other)
    return _stretches(a, node, b, other) if inputs is None else _of_op(a, node, b, other, inputs)


def _sources(a: Suspects, node: int, b: Suspects, other: int) -> tuple[int, int]:
    """Passes over copies. An op that changes nothing in one run only, as `x / 1`, is no copy."""
    if a.spot(node) == b.spot(other) and a.is_copy(node) != b.is_copy(other):
        return node, other
    return a.source(node), b.source(other)


def _of_op(
    a: Suspects, node: int, b: Suspects, other: int, inputs: list[_Input]
) -> Finding | tuple[int, int]:
    """Does the same for two calls of one op."""
    is_cut, is_changed = _is_cut(a, node, b, other), _has_other_arguments(a, node, b, other)
    unequal = [each for each in inputs if each.relation is not Relation.EQUAL]
    # In pieces, or beside another argument, an input counts only if it is known to differ.
    differing = [x for x in unequal if x.relation is Relation.DIFFERS or not (is_cut or is_changed)]
    harmful = [x for x in differing if not (a.is_harmless[x.node] or b.is_harmless[x.other])]
    is_same_code = a.spot(node) == b.spot(other) or a.graph.site_of(node).role == "line"
    changes = len({(each.node, each.other) for each in harmful}) + is_changed
    if changes > 1 and not (is_same_code or (not is_changed and _are_weights(a, b, harmful))):
        return _stretches(a, node, b, other)  # two formulas merely end in the same op
    found = Finding((node,), (other,), ends=(node, other), is_cut=is_cut)
    if causes := harmful if is_cut else differing:
        first = min(causes, key=lambda each: _priority(a, each.node, b, each.other))
        if _is_miscomputed(a, first.node, b, first.other):
            return first.node, first.other
        return found._replace(input=first.position)
    if unequal and not is_changed:
        return _stretches(a, node, b, other)
    if a.graph.detail_of(node).arguments != b.graph.detail_of(other).arguments:
        return found
    edges = zip(a.graph.edges_of(node), b.graph.edges_of(other), strict=True)
    # Other views of one array are a surer sign than other views of two copies of it.
    ranked = sorted(enumerate(edges), key=lambda x: not a.pairing.agree(x[1][0][0], x[1][1][0]))
    for position, ((x, view), (y, other_view)) in ranked:
        if view != other_view:
            return found._replace(input=position)
        if not a.pairing.agree(x, y):
            moves = _reordering(a, x, b, y), _reordering(b, y, a, x)
            return Finding(*moves, ends=(x, y)) if any(moves) else found._replace(input=position)
    return found


def differs_in_weights(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells whether two calls of one op are given the same data, and other weights."""
    inputs = _paired_inputs(a, node, b, other) or ()
    unequal = [each for each in inputs if each.relation is not Relation.EQUAL]
    return 0 < len(unequal) < len(inputs) and _are_weights(a, b, unequal)


def _are_weights(a: Suspects, b: Suspects, inputs: list[_Input]) -> bool:
    """Tells whether each pair is of two given arrays of one size."""
    return all(
        a.graph.size[x.node] == b.graph.size[x.other] > 1
        and not (_is_made(a, a.source(x.node)) or _is_made(b, b.source(x.other)))
        for x in inputs
    )


def _reordering(a: Suspects, node: int, b: Suspects, other: int) -> tuple[int, ...]:
    """Returns the copy by which a node has the elements of another, and not their order."""
    if a.is_cut or not is_reordered(a.graph, node, b.graph, other):
        return ()
    while a.is_copy(node) and len(inputs := a.graph.inputs(node)) == 1:
        if a.side.twin[node] != a.side.twin[inputs[0]] and a.graph.site_of(node).place.stack:
            return (node,)
        node = inputs[0]
    return ()


def _stretches(a: Suspects, node: int, b: Suspects, other: int) -> Finding:
    is_cut = _is_cut(a, node, b, other)
    here = a.stretch(node, with_constants=not is_cut)
    there = b.stretch(other, with_constants=not is_cut)
    return Finding(here, there, ends=(node, other), is_cut=is_cut)


def _paired_inputs(a: Suspects, node: int, b: Suspects, other: int) -> list[_Input] | None:
    """Returns None unless both nodes come from the same op, with as many inputs."""
    mine, theirs = a.graph.inputs(node), b.graph.inputs(other)
    if a.side.op[node] != b.side.op[other] or len(mine) != len(theirs):
        return None

    def paired(others: list[int]) -> list[_Input]:
        pairs = enumerate(zip(mine, others, strict=True))
        return [_Input(n, x, y, relation(a, x, b, y)) for n, (x, y) in pairs]

    def agreeing(inputs: list[_Input]) -> int:
        return sum(is_same(a, each.node, b, each.other) for each in inputs)

    found = paired(theirs)
    return max(found, paired(theirs[::-1]), key=agreeing) if len(mine) == 2 else found


def _has_other_arguments(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Sizes and axes count only where the arrays have the same shapes."""
    if changed_arguments(a.side, node, b.side, other):
        return True
    mine, theirs = a.graph.detail_of(node), b.graph.detail_of(other)
    flags = zip(mine.arguments, theirs.arguments, strict=False)
    return (
        a.spot(node) == b.spot(other)
        and mine.shape == theirs.shape
        and any(x != y and type(x[1]) in (int, bool) for x, y in flags)
    )


def _priority(a: Suspects, node: int, b: Suspects, other: int) -> tuple[bool, bool, object]:
    """Of several inputs that differ, prefers data that may have done harm, and did so first."""
    sides = (a, node), (b, other)
    levels = [(run.level(each), run.depth[each]) for run, each in sides if each in run.depth]
    is_harmless = all(run.is_harmless[each] or run.is_matched[each] for run, each in sides)
    is_harmless &= any(run.is_harmless[each] for run, each in sides)
    return is_harmless, not levels, min(levels, default=None)


def _extra(a: Suspects, node: int, b: Suspects, other: int) -> tuple[int, ...]:
    """Returns the ops by which one run goes on from an array that the other uses as it is."""
    if not b.is_matched[other]:
        other = b.source(other)
    if a.partner[node] != NONE or not b.is_matched[other]:
        return ()
    node = a.source(node) if a.is_by_rows(a.source(node)) else node
    inputs = _paired_inputs(a, node, b, other) or ()
    is_another_call = a.spot(node) != b.spot(other) and b.spot(other) in a.spots
    if not is_another_call and any(is_same(a, each.node, b, each.other) for each in inputs):
        return ()  # the other run has this op too, where it changes nothing
    made = a.graph.ancestors([node], a.is_matched.__getitem__)
    given = {x for each in made for x in a.graph.inputs(each) if a.is_matched[x]}
    is_from_it = any(is_same(a, each, b, other) for each in given)
    if not is_from_it:
        return ()
    # The other run may compute a whole branch too, and only fail to use it.
    stretch = a.stretch(node, with_constants=False)
    used = (x for x in stretch[:-1] if a.spot(x) in b.spots or not b.executes(a.spot(x)))
    return *used, *stretch[-1:]


def is_same(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells whether two nodes are equal, or are pieces of one array."""
    found = relation(a, node, b, other)
    if found is Relation.SAME_ROWS:
        is_one_op = a.side.op[a.source(node)] == b.side.op[b.source(other)]
        return is_one_op and rows.have_common(a.graph, node, b.graph, other)
    return found is Relation.EQUAL


def _is_miscomputed(a: Suspects, node: int, b: Suspects, other: int) -> bool:
    """Tells an input that was computed wrongly from one that is given, or is the wrong array."""
    x, y = _sources(a, node, b, other)
    if x < a.first or y < b.first or not (_is_made(a, x) or _is_made(b, y)):
        return False
    if not (_is_used(a, x, b) or _is_used(b, y, a)):
        return True
    if _extra(a, node, b, other) or _extra(b, other, a, node):
        return True
    if a.side.is_constant[x] and b.side.is_constant[y]:
        return bool(a.side.norm[x] and b.side.norm[y]) or a.side.op[x] == b.side.op[y]
    if a.side.op[x] != b.side.op[y]:
        return False
    is_changed = a.spot(x) == b.spot(y) and bool(changed_arguments(a.side, x, b.side, y))
    return is_changed or NONE in (a.partner[x], b.partner[y])


def _is_used(a: Suspects, node: int, b: Suspects) -> bool:
    """Tells whether the other run has a node as an array of its own, outside any fused op.

    Data that has come out as zeros matches any other zeros, which proves nothing.
    """
    if a.partner[node] == NONE or not (a.side.norm[node] or a.side.is_constant[node]):
        return False
    return b.graph.site_of(a.partner[node]).role != "part"


def _is_made(run: Suspects, node: int) -> bool:
    return run.graph.site_of(node).role not in ("given", "weight")
