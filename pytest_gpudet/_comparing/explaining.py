"""Follow a change back to the op or line that brought it in, and say why that differs."""

import math
from functools import partial
from typing import NamedTuple

from pytest_gpudet._comparing.changes import Change, Way
from pytest_gpudet._comparing.graph import Graph
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.parting import NOWHERE
from pytest_gpudet._comparing.rounding import Rounding, allowed
from pytest_gpudet._comparing.sketches import LENGTH, ODD, distance
from pytest_gpudet._libraries.nodes import GENERATOR
from pytest_gpudet._patching.callers import Place

_LONGEST_STRETCH = 64  # ops without a twin, beyond which their place says nothing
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


def _is_met_by_chance(matching: Matching, node: int, other: int) -> bool:
    """Tells whether a node has its twin only as bits of another step, or as its own input's."""
    graph = matching.a.graph
    if not matching.is_met[node]:
        return False
    is_idle = graph.digest[node] in (graph.digest[each] for each in graph.inputs(node))
    is_idle = is_idle and not matching.has_near_twin(other)
    return is_idle or not matching.share_step(node, matching.twin[node])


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
    return Finding(here, there, Way.DISTANCE if here and there else Way.EXTRA, apart)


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
    while len(found) <= _LONGEST_STRETCH and (inputs := graph.inputs(found[-1])):
        if not (earlier := [x for x in inputs if is_open[x] and graph.site_of(x).role != "weight"]):
            break
        found.append(max(earlier, key=lambda each: (entry(each, _LONGEST_STRETCH), each)))
    return tuple(reversed(found))


def place_of(graph: Graph, stretch: tuple[int, ...]) -> Place:
    """Returns what the places of a stretch have in common. It has a line only if they share it."""
    if not stretch or len(stretch) > _LONGEST_STRETCH:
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


def why(here: Graph, there: Graph, finding: Finding, *, is_rounding: bool) -> str | None:
    """Says in one clause what differs. "Was" is of the other run."""
    if not finding.there:
        return f"only this run has {_ops(here, finding.here)}"
    if not finding.here:
        return f"only the other run has {_ops(there, finding.there)}"
    node, twin = finding.here[-1], finding.there[-1]
    mine, theirs = here.site_of(node), there.site_of(twin)
    if mine.role in ("weight", "given") and len(finding.here) == 1:
        name = mine.on or (mine.names[0] if mine.names else "")
        return f"{_sizes(f'its input {name}'.strip(), here, node, there, twin)}, and nothing " + (
            "that was traced made it"
        )
    is_alike = len(finding.here) == len(finding.there) == 1 and mine.form == theirs.form
    if not is_alike or (mine.place.op or "").rstrip("_") != (theirs.place.op or "").rstrip("_"):
        if max(len(finding.here), len(finding.there)) > _LONGEST_STRETCH:
            return None
        if mine.role == theirs.role == "line":
            does = "rounds in another way" if is_rounding else "so does its result"
            return f"its code differs, and {does}"
        return (
            f"this run has {_ops(here, finding.here)}, and the other {_ops(there, finding.there)}"
        )
    if finding.way is Way.MAGNIFIED:
        apart = distance(here.row(here.inputs(node)[-1]), there.row(there.inputs(twin)[-1]))
        return f"its angles are too large for their precision, which has moved them by {apart:.2g}"
    if finding.input is not None:
        return _input(here, node, there, twin, finding.input)
    return _same_op(here, node, there, twin, is_rounding)


def _ops(graph: Graph, stretch: tuple[int, ...]) -> str:
    sites = [graph.site_of(each) for each in stretch]
    if sites[0].role == "line":
        return f"new numbers from {'this line' if len(sites) == 1 else 'some further lines'}"
    names = list(dict.fromkeys(each.place.op or "an array" for each in sites))
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")


def _input(here: Graph, node: int, there: Graph, twin: int, position: int) -> str:
    names = here.site_of(node).names
    label = f"its input {names[position] if position < len(names) else position}"
    x, y = here.inputs(node)[position], there.inputs(twin)[position]
    views = here.views_of(node)[position], there.views_of(twin)[position]
    is_one_array = here.digest[x] == there.digest[y] or distance(here.row(x), there.row(y)) < 0.05
    if views[0] != views[1] and is_one_array:
        return f"{label} is another part of the same array, or is laid out in another order"
    if any(views) and here.size[x] != there.size[y]:  # the shapes of the views are not known
        return f"{label} differs"
    return _sizes(label, here, x, there, y)


def _sizes(label: str, here: Graph, node: int, there: Graph, twin: int) -> str:
    mine, theirs = here.row(node), there.row(twin)
    if here.size[node] != there.size[twin]:
        shapes = list(here.detail_of(node).shape), list(there.detail_of(twin).shape)
        return "{} has the shape {}, and had {}".format(label, *shapes)
    if mine[LENGTH] == 0 and theirs[LENGTH]:
        return f"{label} is all zeros here, and had a size of {there.scale[twin]:.2g}"
    if theirs[LENGTH] == 0 and mine[LENGTH]:
        return f"{label} has a size of {here.scale[node]:.2g} here, and was all zeros"
    apart = distance(mine, theirs)
    return f"{label} differs" + (f" by {apart:.2g}" if math.isfinite(apart) else "")


def _same_op(here: Graph, node: int, there: Graph, twin: int, is_rounding: bool) -> str:
    mine, theirs = here.detail_of(node), there.detail_of(twin)
    given = (
        [graph.digest[x] for x in graph.inputs(n)] for graph, n in ((here, node), (there, twin))
    )
    inputs = "equal inputs" if next(given) == next(given) else "inputs that agree but for rounding"
    clauses = []
    for (name, x), (other, y) in zip(mine.arguments, theirs.arguments, strict=False):
        if name == other == GENERATOR and x != y:
            return "its generator is in another state"
        if name == other and x != y and x == x:
            label = "a constant" if name == "constant" else f"its argument {name}"
            clauses.append(f"{label} is {_spelled(x)}, and was {_spelled(y)}")
    if mine.dtype != theirs.dtype:
        clauses.append(f"its dtype is {mine.dtype}, and was {theirs.dtype}")
    if here.size[node] != there.size[twin]:
        clauses.append(_sizes("its result", here, node, there, twin))
    elif here.row(node)[ODD] != there.row(twin)[ODD]:
        clauses.append("it gives NaNs or infinities in other places")
    if here.site_of(node).role == "received":
        clauses.append("what the other ranks send differs")
    if not clauses:
        what = "something else that it uses" if here.site_of(node).role == "line" else "its kernel"
        does = "rounds in another way" if is_rounding else "gives another result"
        clauses.append(f"its arguments are the same too, so {what} {does}")
    return "; ".join([inputs, *clauses[:3]] if here.inputs(node) else clauses[:3])


def _spelled(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    return value if isinstance(value, str) and value[:1] in "[(<" else repr(value)
