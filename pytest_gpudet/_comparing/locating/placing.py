"""Turn a finding in two graphs into a place that a person can go to."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_gpudet._comparing.judging.digits import Loss
from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side, distance
from pytest_gpudet._comparing.judging.pairing import Pairing, changed_arguments
from pytest_gpudet._comparing.judging.verdict import Judged
from pytest_gpudet._comparing.locating import reasons, views
from pytest_gpudet._comparing.locating.findings import Finding, lines_of
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH
from pytest_gpudet._comparing.parting import NOWHERE, Parting
from pytest_gpudet._comparing.results.pairs import Pair
from pytest_gpudet._libraries.digests import is_from_device
from pytest_gpudet._libraries.nodes import EARLIER, GENERATOR, deepest_line
from pytest_gpudet._libraries.sketches import gap, significand_bits
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.graph import ERROR, NO_DIGEST, Graph
from pytest_gpudet._values.limits import unit

_FARTHEST_USE = 100_000  # nodes after a weight is made, among which its module is sought
_UNTRACED = (
    "It reads an array that the other run does not have, and that no traced op made, such as a "
    "converted weight or what another thread computed."
)


def nodes_of(pairs: Sequence[Pair], pairing: Pairing) -> list[tuple[int, int]]:
    """Returns the nodes of some results. Where Python made those, the last numbers it was given."""
    nodes = [(x.node, y.node) for x, y in pairs if x.node is not None and y.node is not None]
    if nodes:
        return nodes
    numbers = [
        [n for n in range(len(x.graph)) if x.graph.site_of(n).role == "number"]
        for x in (pairing.a, pairing.b)
    ]
    return [each for each in zip(*numbers, strict=False) if not pairing.agree(*each)]


def placed(found: Parting, finding: Finding, pairing: Pairing, offsets: tuple[int, int]) -> Parting:
    here, there, is_change = pairing.a.graph, pairing.b.graph, found.verdict == "differs"
    finding, remarks = _to_moved_generator(finding, here, there) if is_change else (finding, ())
    place, other = place_of(here, finding, 0), place_of(there, finding, 1)
    if finding.here and finding.there and (name := here.site_of(finding.here[0]).generator):
        remarks = (f"The generator is {name}.", *remarks)
    remarks += reasons.of_rates(finding, here, there) if is_change else ()
    graph, nodes = (here, finding.here) if finding.here else (there, finding.there)
    if not finding.here:
        place = other._replace(where=None, stack=())
        if finding.ends and here.is_in_custom_backward(end := here.site_of(finding.ends[0]).place):
            place, finding = end, finding._replace(is_guess=True)  # it has left something out
    site = graph.site_of(nodes[-1])
    if place.module is None and place.phase == "forward" and len(nodes) <= 2:
        place = place._replace(module=_module_that_holds(graph, nodes[-1]))
    place = _editable(here, place._replace(op=None) if finding.reason else place)
    reader = finding.shows and finding.shows[graph is not here]
    shows = NOWHERE if reader is None else graph.site_of(reader).place
    place = place._replace(module=place.module or shows.module)
    through, user = finding.through, None
    if is_change and reader is None and not finding.here and (use := _first_use(pairing, finding)):
        user, shows, through = use[0], here.site_of(use[0]).place, here.input_name(*use)
    lines = dict.fromkeys(filter(None, (deepest_line(graph.site_of(x).place) for x in nodes)))
    position = finding.here[0] if finding.here else finding.ends[0] if finding.ends else 0
    is_repeated = all(finding[:2]) and len({graph.site_of(x).place for x in nodes}) == 1
    step = graph.step_of(nodes[0 if is_repeated else -1]) + offsets[graph is not here]
    earlier = [n for n in range(position) if here.site_of(n).role in ("op", "kernel", "line")]
    agreeing = [n for n in earlier if pairing.partner[n] != NONE]
    same = sum(here.digest[n] in there.latest for n in agreeing)
    found = replace(
        found,
        place=place,
        other=other,
        lines=tuple(lines) if len(lines) > 1 and len(nodes) <= LONGEST_STRETCH else (),
        views=(),
        shows=NOWHERE if deepest_line(shows) == deepest_line(place) else shows,
        shows_input=through,
        shows_own_code=user is not None and shows.where not in {x.place.where for x in there.sites},
        on=_weight_at_fault(graph, nodes[0], finding.input) if len(nodes) == 1 else "",
        rank=site.rank,
        step=step if graph.updates or site.place.phase else None,
        distance=_distance(finding, pairing, is_change),
        why=reasons.why(here, there, finding, is_rounding=not is_change),
        hint=reasons.of_sources(finding, pairing) if is_change else "",
        is_explained=is_change and is_explained(finding, pairing),
        is_confirmed=is_change and _is_plain(finding, here, there),
        same_ops=same,
        rounded_ops=len(agreeing) - same,
        position=step if found.axis == "step" else position,
        remarks=_with(found.remarks, *remarks),
    )
    if not is_change or is_certain(finding, pairing):
        return found
    if _reads_untraced(finding, pairing):
        found = replace(found, is_confirmed=False, remarks=_with(found.remarks, _UNTRACED))
    return views.placed(found, finding if user is None else finding._replace(here=(user,)), pairing)


def _weight_at_fault(graph: Graph, node: int, position: int | None) -> str:
    """An op is marked with its first weight, and it may be another that differs."""
    site = graph.site_of(node)
    if position is None or position >= len(site.names) or site.place.phase != "forward":
        return site.on
    module, dot, _ = site.on.rpartition(".")
    is_weight = graph.site_of(graph.inputs(node)[position]).role == "weight"
    return module + dot + site.names[position] if site.on and is_weight else site.on


def _with(remarks: tuple[str, ...], *more: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*remarks, *more)))


def _reads_untraced(finding: Finding, pairing: Pairing) -> bool:
    """Tells whether some ops read data that no op made, and that the other run does not have."""
    side, graph = pairing.a, pairing.a.graph
    given = {x for node in finding.here[:LONGEST_STRETCH] for x in graph.inputs(node)}
    lone = (x for x in given if pairing.partner[x] == NONE and not side.is_constant[x])
    is_named = finding.input is not None or finding.is_cut
    return not is_named and any(graph.site_of(each).role in ("given", "unseen") for each in lone)


def _editable(graph: Graph, place: Place) -> Place:
    """In a custom backward, names the op's own line and not that of the forward call."""
    is_custom = graph.is_in_custom_backward(place)
    return place._replace(where=deepest_line(place)) if is_custom else place


def _first_use(pairing: Pairing, finding: Finding) -> tuple[int, int] | None:
    """Finds the op with which this run goes on where it lacks one, and the array that it reads."""
    graph = pairing.a.graph
    arrays = [finding.ends[0]] if finding.ends else []
    if arrays and pairing.partner[arrays[0]] == NONE:  # an experiment has looked within a stretch
        given = pairing.b.graph.inputs(finding.there[0])[:1]
        arrays = [n for n in range(arrays[0]) for x in given if pairing.agree(n, x)] or arrays
    for node in arrays:
        for each in graph.readers[node]:
            site = graph.site_of(each)
            if pairing.partner[each] == NONE and site.role != "copy" and site.place.op:
                return (each, node) if site.place.stack else None
    return None


def _distance(finding: Finding, pairing: Pairing, is_change: bool) -> float | None:
    if finding.ends is None:
        return None
    a, b, (node, other) = pairing.a, pairing.b, finding.ends
    apart = distance(a, node, b, other)
    if not is_change:
        rows = a.graph.sketch[node].tolist(), b.graph.sketch[other].tolist()
        apart = gap(*rows) / (a.norm[node] or 1.0)
    return apart if math.isfinite(apart) else None


def _is_plain(finding: Finding, here: Graph, there: Graph) -> bool:
    """Tells whether the runs differ in one line, with the same code before it and after it."""
    if finding.is_cut or finding.is_guess or finding.input is not None:
        return False
    sides = (here, finding.here), (there, finding.there)
    if any(graph.site_of(x).names == EARLIER for graph, nodes in sides for x in nodes):
        return False
    if is_lone_gradient(finding, here, there):
        return False
    if max(map(len, finding[:2])) > 1 and finding.ends and _is_sent(here, finding.ends[0]):
        return False  # one rank's part may be right, and the collective that takes it wrong
    is_resized = finding.ends and here.size[finding.ends[0]] != there.size[finding.ends[1]]
    if is_resized and not (finding.here and finding.there):
        return False  # the op may only pad or join its input, for a later op to take apart
    return max(map(len, lines_of(finding, here, there))) <= 1


def is_lone_gradient(finding: Finding, here: Graph, there: Graph) -> bool:
    """Tells whether only one run has some of autograd's ops. Its forward pass is then the cause."""
    graph, nodes = (here, finding.here) if finding.here else (there, finding.there)
    place = graph.site_of(nodes[-1]).place
    is_autograds = place.phase == "backward" and not graph.is_in_custom_backward(place)
    return is_autograds and not (finding.here and finding.there)


def _is_sent(graph: Graph, node: int) -> bool:
    near = (node, *graph.readers[node], *(x for y in graph.readers[node] for x in graph.readers[y]))
    return any(graph.site_of(each).role == "received" for each in near)


def is_explained(finding: Finding, pairing: Pairing) -> bool:
    """Tells a change in the code from one that a set's order or a kernel's state may have made."""
    if len(finding.here) != 1 or len(finding.there) != 1:
        return True
    a, b, node, other = pairing.a, pairing.b, finding.here[0], finding.there[0]
    mine, theirs = a.graph.detail_of(node), b.graph.detail_of(other)
    return a.op[node] != b.op[other] or mine.arguments != theirs.arguments


def _draws(graph: Graph, name: str) -> Iterator[tuple[int, object]]:
    for node in range(len(graph)):
        site, state = graph.site_of(node), dict(graph.detail_of(node).arguments).get(GENERATOR)
        if state is not None and site.generator == name and not site.output:
            yield node, state


def _to_moved_generator(
    finding: Finding, here: Graph, there: Graph
) -> tuple[Finding, tuple[str, ...]]:
    """A draw from another state is innocent if an earlier draw took other amounts."""
    if len(finding.here) != 1 or len(finding.there) != 1:
        return finding, ()
    [node], [other] = finding.here, finding.there
    mine, theirs = (dict(x.detail_of(n).arguments) for x, n in ((here, node), (there, other)))
    if mine.get(GENERATOR) == theirs.get(GENERATOR):
        return finding, ()
    name, last = here.site_of(node).generator, None
    for (x, state), (y, other_state) in zip(_draws(here, name), _draws(there, name), strict=False):
        if state != other_state or x > node or y > other:
            break
        last = x, y
    if last is None or last == (node, other):
        return finding, ()
    if last[0] == node or last[1] == other:
        graph, extra, who = (
            (there, last[1], "the other") if last[0] == node else (here, last[0], "this")
        )
        where = graph.site_of(extra).place.where
        return finding, (
            f"Before it, only {who} run draws from that generator at {where}.",
        ) if where else ()
    if here.size[last[0]] == there.size[last[1]]:
        return finding, ()
    remark = "That leaves the generator in another state, so every later draw differs too."
    return Finding((last[0],), (last[1],)), (remark,)


def place_of(graph: Graph, finding: Finding, side: int) -> Place:
    """Returns what the ops of one run's stretch have in common: a line only if they share it."""
    stretch, others = (finding.there, finding.here) if side else (finding.here, finding.there)
    if not stretch or len(stretch) > LONGEST_STRETCH:
        return NOWHERE
    places = [graph.site_of(each).place for each in stretch]
    if len(places) == 1:
        is_given = graph.site_of(stretch[0]).role == "given" and places[0].phase is None
        return places[0]._replace(op=None) if is_given else places[0]
    if len({(each.origin, each.module) for each in places}) == 1:
        return places[0]  # it has run several times, as for each piece of the data
    has_one_line = len(set(map(deepest_line, places))) == 1
    if not has_one_line and not others:  # all of them are the change, which begins with the first
        last = graph.step_of(stretch[-1])  # what is left from an earlier step does no harm till now
        return graph.site_of(next(x for x in stretch if graph.step_of(x) == last)).place
    if not has_one_line and (
        graph.is_in_custom_backward(places[-1]) or (finding.is_cut and _is_one_function(places))
    ):
        return places[-1]
    stack = []
    for lines in zip(*(each.stack for each in places), strict=False):
        if len(set(lines)) > 1:
            break
        stack.append(lines[0])
    where, op, phase = (_common([x[n] for x in places]) for n in (0, 2, 3))
    modules = {each.module or "" for each in places}
    path = (outer := min(modules, key=len)).partition(" ")[0]
    is_within = all(each == outer or each.startswith(f"{path}.") for each in modules)
    return Place(
        where if has_one_line else None,
        tuple(stack),
        op,
        phase,
        outer if outer and is_within else None,
    )


def _is_one_function(places: Sequence[Place]) -> bool:
    def callers(place: Place) -> tuple[str, ...]:
        line = deepest_line(place)
        return place.stack[: place.stack.index(line)] if line else ()

    return len({*map(callers, places)}) == 1


def _common(values: list[object]) -> str | None:
    return str(values[0]) if len(set(values)) == 1 and values[0] is not None else None


def _module_that_holds(graph: Graph, node: int) -> str | None:
    """Returns the module that has as a weight what an op outside any module has made."""
    reached = {node}
    for later in range(node + 1, min(node + _FARTHEST_USE, len(graph))):
        if not reached.isdisjoint(graph.inputs(later)):
            if (site := graph.site_of(later)).place.module:
                positions = (n for n, each in enumerate(graph.inputs(later)) if each in reached)
                names = {site.names[n] for n in positions if n < len(site.names)}
                return site.place.module if names & {"weight", site.on.rpartition(".")[2]} else None
            reached.add(later)
    return None


def first_bit(pairing: Pairing, unequal: Sequence[Pair]) -> Finding | None:
    """Finds the first node whose bits differ at all, among those that the results come from."""
    here, there = pairing.a.graph, pairing.b.graph
    nodes = (each.here.node for each in unequal if each.here.node is not None)
    reached = here.ancestors(nodes, lambda each: here.digest[each] in there.latest)
    paired = [
        x for x in sorted(reached) if pairing.partner[x] != NONE and here.digest[x] != NO_DIGEST
    ]
    # A mask, or a constant that merely has another dtype, is named for want of any other.
    node = next(
        (each for each in paired if not pairing.a.is_constant[each]), next(iter(paired), None)
    )
    if node is None:
        return None
    other = pairing.partner[node]
    if is_from_device(here.digest[node]) != is_from_device(there.digest[other]):
        return None  # their digests would differ even if their bits did not
    source = node
    while here.site_of(source).role in ("copy", "view") and here.inputs(source):
        source = here.inputs(source)[0]
    if here.site_of(source).role == "received":  # a sum over ranks has another order
        return Finding((source,), (other,), ends=(node, other))
    is_cast = here.site_of(node).role == "copy" and there.site_of(other).role != "copy"
    return Finding((node,), () if is_cast else (other,), ends=(node, other))


def of_loss(found: Parting, loss: Loss, side: Side, is_here: bool) -> Parting:
    graph = side.graph
    site, shown = graph.site_of(loss.arises), graph.site_of(loss.shows).place
    what = "overflows" if side.error[loss.shows] >= 2 else "loses most of its digits"
    # A cast from float8 gets the blame, since no error is measured of such an array itself.
    cast = graph.inputs(loss.arises) if site.role == "copy" else ()
    dtype = max((graph.detail_of(x).dtype for x in (loss.arises, *cast)), key=unit)
    why = f"{'this' if is_here else 'the other'} run {what} in {dtype}"
    is_given_errors = any(side.error[each] for each in graph.inputs(loss.shows))
    if deepest_line(shown) != deepest_line(site.place):
        why += f": {shown.op} then magnifies the rounding to {side.error[loss.shows]:.2g}"
    elif loss.shows == loss.arises and side.error[loss.shows] < 2 and is_given_errors:
        why += f", as this op magnifies the rounding of its inputs to {side.error[loss.shows]:.2g}"
    blamed = _editable(graph, site.place)
    nowhere = blamed._replace(where=None, stack=())
    place, other = (blamed, NOWHERE) if is_here else (nowhere, blamed)
    return replace(found, place=place, other=other, on=site.on, step=0, why=why, is_explained=True)


def _spot(graph: Graph, node: int) -> str:
    place = graph.site_of(node).place
    words = [f"in {place.op}" if place.op else "", f"at {place.where}" if place.where else ""]
    return ", ".join(filter(None, words))


def _first_flip(graph: Graph, nodes: Sequence[int]) -> int | None:
    """Returns the first integer or boolean on the way to some nodes that rounding has changed."""
    rounded = (each for each in graph.ancestors(nodes) if graph.measures[each, ERROR])
    return min((x for x in rounded if not significand_bits(graph.detail_of(x).dtype)), default=None)


def tie(here: Graph, there: Graph, before: tuple[int, int] | None = None) -> str | None:
    """Says where rounding first decided a choice that the exact values could not follow."""
    for graph, end in zip((here, there), before or (len(here), len(there)), strict=True):
        if any(each.role == "tie" for each in graph.sites):
            for node in (each for each in range(end) if graph.site_of(each).role == "tie"):
                return _spot(graph, _first_flip(graph, [node]) or node)
    return None


def is_certain(finding: Finding, pairing: Pairing) -> bool:
    """Tells whether one op has other arguments, which no near tie can explain."""
    if len(finding.here) != 1 or len(finding.there) != 1:
        return False
    return bool(changed_arguments(pairing.a, finding.here[0], pairing.b, finding.there[0]))


def near_tie(pairing: Pairing, judged: Sequence[Judged]) -> str | None:
    """Says where rounding decided a choice, if integers or booleans differ through that."""
    a, b, chosen = pairing.a, pairing.b, [x.pair for x in judged if not x.limit and x.distance]
    mine, theirs = ([n for x in chosen if (n := x[side].node) is not None] for side in (0, 1))
    # Without exact values, it is the first whose partner has another value.
    unequal = (x for x in a.graph.ancestors(mine) if not a.unit[x] and a.keys[x] not in b.first)
    for graph, node in (
        (a.graph, _first_flip(a.graph, mine)),
        (b.graph, _first_flip(b.graph, theirs)),
        (a.graph, min(unequal, default=None)),
    ):
        if node is not None:
            return f"Rounding decided a near tie {_spot(graph, node)}."
    return None


def of_result(changed: Sequence[Judged]) -> str | None:
    """Describes a difference that a distance does not show."""
    for each in changed:
        if not each.pair.has_one_shape:
            shapes = (list(output.shape) for output in each.pair)
            return "The shape of `{}` is {}, and was {}.".format(each.pair.name, *shapes)
        if each.outlier:
            return f"In {each.pair.name}, the element at {list(each.outlier)} stands out."
    return None
