"""Follow a change back to the op or line that brought it in."""

import math
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from pytest_gpudet._comparing.changes import Change, Way
from pytest_gpudet._comparing.graph import Graph
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.parting import NOWHERE
from pytest_gpudet._comparing.rounding import Rounding, allowed
from pytest_gpudet._comparing.sketches import distance
from pytest_gpudet._libraries.nodes import GENERATOR
from pytest_gpudet._patching.callers import Place

LONGEST_STRETCH = 64  # ops without a twin, beyond which their place says nothing
_DEEPEST = 10_000


class Finding(NamedTuple):
    """A change, as a stretch of nodes in each run. Most have one node, and the last is its end."""

    here: tuple[int, ...]
    there: tuple[int, ...]
    way: Way
    distance: float
    input: int | None = None  # the position of the input that differs, if that is the reason

    def swapped(self) -> "Finding":
        return self._replace(here=self.there, there=self.here)


class _Operand(NamedTuple):
    node: int
    view: int | None  # None for a view of a copy of a view, which has no digest


def traced_back(matching: Matching, change: Change) -> Finding:
    """Steps back through the ops that both runs have, for as long as an input differs."""
    a, b = matching.a, matching.b
    node, twin = a.source[change.node], b.source[change.twin]
    if change.way is Way.EXTRA:
        return Finding(_before_write(a.graph, node), (), change.way, change.distance)
    if change.way is not Way.DISTANCE:
        return Finding((node,), (twin,), change.way, change.distance)
    for _ in range(_DEEPEST):
        apart = distance(a.graph.row(node), b.graph.row(twin))
        mine, theirs = a.graph.inputs(node), b.graph.inputs(twin)
        if a.traits[node].name != b.traits[twin].name or len(mine) != len(theirs):
            break
        given = zip(_operands(a, node), _operands(b, twin), strict=True)
        operands = [_past_lone_copy(matching, x, y) for x, y in given]
        unlike = [n for n, (x, y) in enumerate(operands) if _differ(matching, x.node, y.node)]
        if not unlike:
            is_alike = a.graph.detail_of(node).arguments == b.graph.detail_of(twin).arguments
            views = (
                is_alike if None in (x.view, y.view) else x.view != y.view for x, y in operands
            )
            position = next((n for n, differs in enumerate(views) if differs), None)
            return Finding((node,), (twin,), Way.DISTANCE, apart, position)
        position = unlike[0]
        x, y = (each.node for each in operands[position])
        if a.graph.size[x] != b.graph.size[y] and (extra := _extra_on_part(matching, x, y, apart)):
            return extra
        if _has_other_numbers(matching, x, y):
            return Finding((x,), (y,), Way.ARGUMENT, distance(a.graph.row(x), b.graph.row(y)))
        is_like = a.traits[x][:2] == b.traits[y][:2] and matching.share_step(x, y)
        if is_like and _is_met_by_chance(matching, x, y):
            node, twin = x, y
            continue
        is_made = bool(a.graph.inputs(x) or b.graph.inputs(y))
        is_known = matching.is_met[x] and matching.has_near_twin(y)
        is_stale = matching.is_met[x] and not a.graph.inputs(x)
        if not is_made or is_known or is_stale or a.graph.size[x] != b.graph.size[y]:
            if not is_made and not matching.is_met[x] and _are_factories(a.graph, x, b.graph, y):
                node, twin = x, y
                continue
            return Finding((node,), (twin,), Way.DISTANCE, apart, position)
        if matching.is_met[x]:
            if _is_next_to(matching, y, x):
                return _unpaired(matching, x, y, distance(a.graph.row(x), b.graph.row(y)))
            return Finding((node,), (twin,), Way.DISTANCE, apart, position)
        node, twin = x, y
    return _unpaired(matching, node, twin, apart)


def explained(matching: Matching, change: Change) -> Finding:
    """Returns the one op that a run has put in on the way to a change, or else `traced_back`."""
    found = traced_back(matching, change)
    if change.way not in (Way.EXTRA, Way.DISTANCE, Way.ACTIVATION):
        return found
    starts = [_first_change_before(matching, change.node)] if change.way is Way.DISTANCE else []
    starts += found.here[:1] if found.input is None else ()
    inserted = (_inserted(matching, each) for each in starts)
    return next(filter(None, inserted), found)


def _first_change_before(matching: Matching, node: int) -> int:
    """Goes back to where the runs last met. A large change may have left no twins to follow."""
    reached = matching.a.graph.ancestors([node], matching.is_met, first=node - _DEEPEST + 1)
    changed = reached & matching.changes.keys()
    is_open = (x for x in changed if not matching.is_closed[x] and not matching.is_constant[x])
    return min(is_open, default=node)


def _inserted(matching: Matching, node: int) -> Finding | None:
    """Tells which run has put an op in before one that both have, where a node has no twin.

    The run that lacks it goes on sooner, so that its next op looks like an extra one too.
    """
    a, b = matching.a, matching.b
    for given in filter(matching.is_met.__getitem__, a.graph.inputs(node)):
        twin = matching.twin[given]
        for other in filterfalse(matching.has_near_twin, b.graph.readers(twin)):
            is_here = b.use(other, twin) in a.uses(node)
            is_there = a.use(node, given) in b.uses(other)
            if is_here == is_there or not matching.share_step(node, other):
                continue
            if is_here and not _has_sequence(b, a.call(given), a.call(node)):
                return Finding((node,), (), Way.EXTRA, _moved(a.graph, given, node))
            if is_there and not _has_sequence(a, b.call(twin), b.call(other)):
                return Finding((), (other,), Way.EXTRA, _moved(b.graph, twin, other))
    return None


def _moved(graph: Graph, given: int, node: int) -> float:
    """Returns how far an op has moved its input, or NaN if it took only a part of that."""
    is_whole = graph.size[given] == graph.size[node]
    return distance(graph.row(given), graph.row(node)) if is_whole else math.nan


def _has_sequence(side: Rounding, first: object, second: object) -> bool:
    """Tells whether one call reads another's result anywhere, as at another turn of a loop."""
    later = (node for node in range(len(side.graph)) if side.call(node) == second)
    return any(side.call(each) == first for node in later for each in side.graph.inputs(node))


def _is_met_by_chance(matching: Matching, node: int, other: int) -> bool:
    """Tells whether a node has a twin only since it repeats another step, or an earlier node."""
    if not matching.is_met[node]:
        return False
    twin = matching.twin[node]
    is_repeat = matching.twin.index(twin) < node and not matching.has_near_twin(other)
    return is_repeat or not matching.share_step(node, twin)


def _operands(side: Rounding, node: int) -> list[_Operand]:
    inputs = (side.source[each] for each in side.graph.inputs(node))
    return list(map(_Operand, inputs, side.graph.views_of(node)))


def _past_lone_copy(matching: Matching, x: _Operand, y: _Operand) -> tuple[_Operand, _Operand]:
    """Where only one run has copied a view, as `contiguous` does, gives the view in its place."""
    a, b = matching.a, matching.b
    if a.copies_view(x.node) == b.copies_view(y.node) or not _differ(matching, x.node, y.node):
        return x, y

    def copied(side: Rounding, copy: _Operand) -> _Operand:
        if not side.copies_view(copy.node):
            return copy
        [original] = _operands(side, copy.node)
        return original._replace(view=None) if copy.view else original

    return copied(a, x), copied(b, y)


def _extra_on_part(matching: Matching, node: int, twin: int, apart: float) -> Finding | None:
    """Finds the ops that one run alone applies to a part of an array, where the other reads it."""
    found = _unpaired(matching, node, twin, apart)
    pairs = [(x, twin) for each in found.here for x in matching.a.graph.inputs(each)]
    pairs += [(node, y) for each in found.there for y in matching.b.graph.inputs(each)]
    is_on_part = any(matching.is_met[x] and matching.are_twins(x, y) for x, y in pairs)
    return found if is_on_part and found.way is Way.EXTRA else None


def _unpaired(matching: Matching, node: int, twin: int, apart: float) -> Finding:
    """Returns the ops without a twin that lead to two nodes."""
    a, b = matching.a, matching.b
    is_open = [not each for each in matching.is_met]
    is_unclaimed = [not matching.has_near_twin(each) for each in range(len(b.graph))]
    if matching.twin[node] == twin or matching.twin[node] == NONE:
        is_unclaimed[twin] = is_unclaimed[twin] or not matching.is_met[node]
    here, there = _stretch(a.graph, node, is_open), _stretch(b.graph, twin, is_unclaimed)
    given = (x for each in here for x in a.graph.inputs(each) if matching.is_met[x])
    if any(matching.are_twins(each, twin) for each in given):  # this run has it too, and goes on
        there = ()
    only_copies = all(map(a.copies_view, here)), all(map(b.copies_view, there))
    if here and there and only_copies[0] == only_copies[1]:
        return Finding(here, there, Way.DISTANCE, apart)
    if not there or (here and only_copies[1]):
        return Finding(_from_entry(a.graph, here, is_open), (), Way.EXTRA, apart)
    return Finding((), _from_entry(b.graph, there, is_unclaimed), Way.EXTRA, apart)


def _from_entry(graph: Graph, stretch: tuple[int, ...], is_open: list[bool]) -> tuple[int, ...]:
    """Leaves out the ops that only prepare a constant, before an array of both runs comes in."""
    entries = (
        n for n, each in enumerate(stretch) if not all(is_open[x] for x in graph.inputs(each))
    )
    return stretch[next(entries, 0) :]


def _has_other_numbers(matching: Matching, node: int, twin: int) -> bool:
    """Tells whether one op made two nodes of inputs that agree, but with other arguments."""
    a, b = matching.a, matching.b
    mine, theirs = a.graph.inputs(node), b.graph.inputs(twin)
    if a.traits[node][:2] != b.traits[twin][:2] or len(mine) != len(theirs) or not mine:
        return False
    arguments = a.graph.detail_of(node).arguments, b.graph.detail_of(twin).arguments
    has_draw = GENERATOR in dict(arguments[0])
    return (
        arguments[0] != arguments[1]
        and not has_draw
        and not any(map(partial(_differ, matching), mine, theirs))
    )


def _are_factories(a: Graph, node: int, b: Graph, twin: int) -> bool:
    return a.site_of(node).role in ("op", "line") and b.site_of(twin).role in ("op", "line")


def _is_next_to(matching: Matching, other: int, node: int) -> bool:
    """Tells whether the other run made a node from this one's twin, with an op or two more."""
    inputs = matching.b.graph.inputs
    earlier = [*inputs(other), *(x for each in inputs(other) for x in inputs(each))]
    return any(matching.are_twins(node, each) for each in earlier)


def _differ(matching: Matching, node: int, other: int) -> bool:
    a, b = matching.a.graph, matching.b.graph
    if matching.is_met[node] and matching.are_twins(node, other):
        return False
    noise = matching.noise_between(node, other)
    is_near = distance(a.row(node), b.row(other)) <= allowed(noise)
    return a.size[node] != b.size[other] or not is_near


def _before_write(graph: Graph, node: int) -> tuple[int, ...]:
    """A write to a part of an array is known by the op that made the part."""
    while (
        graph.site_of(node).role == "write" and graph.site_of(graph.inputs(node)[0]).role == "write"
    ):
        if (
            graph.site_of(earlier := graph.inputs(node)[0]).place.where
            != graph.site_of(node).place.where
        ):
            break
        node = earlier
    return (graph.inputs(node)[-1] if graph.site_of(node).role == "write" else node,)


def _stretch(graph: Graph, node: int, is_open: list[bool]) -> tuple[int, ...]:
    """Returns the way back from a node to the last that has a twin, past masks and constants."""
    if not is_open[node]:
        return ()
    entries: dict[int, int] = {}

    def entry(each: int, depth: int) -> int:
        """Finds the latest node with a twin from which this one was made."""
        if not is_open[each] or not depth:
            return each
        if each not in entries:
            entries[each] = max((entry(x, depth - 1) for x in graph.inputs(each)), default=NONE)
        return entries[each]

    found = [node]
    while len(found) <= LONGEST_STRETCH and (inputs := graph.inputs(found[-1])):
        if not (earlier := [x for x in inputs if is_open[x] and graph.site_of(x).role != "weight"]):
            break
        found.append(max(earlier, key=lambda each: (entry(each, LONGEST_STRETCH), each)))
    return tuple(reversed(found))


def place_of(graph: Graph, stretch: tuple[int, ...]) -> Place:
    """Returns what the places of a stretch have in common. It has a line only if they share it."""
    if not stretch or len(stretch) > LONGEST_STRETCH:
        return NOWHERE
    places = [graph.site_of(each).place for each in stretch]
    if len(places) == 1:
        is_given = graph.site_of(stretch[0]).role == "given" and places[0].phase is None
        return places[0]._replace(op=None) if is_given else places[0]
    stack = []
    for lines in zip(*(each.stack for each in places), strict=False):
        if len(set(lines)) > 1:
            break
        stack.append(lines[0])
    where, op, phase = (_common([x[n] for x in places]) for n in (0, 2, 3))
    modules = {each.module or "" for each in places}
    path = (outer := min(modules, key=len)).partition(" ")[0]
    is_within = all(each == outer or each.startswith(f"{path}.") for each in modules)
    return Place(where, tuple(stack), op, phase, outer if outer and is_within else None)


def _common(values: list[object]) -> str | None:
    return str(values[0]) if len(set(values)) == 1 and values[0] is not None else None
