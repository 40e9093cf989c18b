"""Pair what two runs record, check, hold or discard, and leave out what is no result."""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence

import numpy as np

from pytest_gpudet._comparing.results.checks import paired, without_number
from pytest_gpudet._comparing.results.pairs import Pair, is_made_after, of_nodes
from pytest_gpudet._libraries.nodes import UNTOUCHED, deepest_line
from pytest_gpudet._libraries.sketches import LENGTH, gaps
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.graph import NO_DIGEST, Graph, Output
from pytest_gpudet._values.limits import CLOSE


def named(here: Graph, there: Graph, *, has_parameters: bool) -> tuple[list[Pair], list[str]]:
    """Pairs results by name, and also returns the names of those that only one run gave.

    What a variable merely held may be a setting, a time or an intermediate value. So it counts only
    if it was computed from an array, and if no other result stands for it.
    """
    pairs = paired(here, there)
    both = {each.name for each in pairs}
    lone = [x for graph in (here, there) for x in graph.outputs if x.name not in both]
    alone = [each.name for each in lone if each.standing == "given"]
    found = {
        standing: [
            x
            for x in pairs
            if x.here.standing == standing and (standing == "given" or _is_computed(x, here, there))
        ]
        for standing in ("given", "checked", "held", "returned")
    }
    asked, held = found["given"] + found["checked"], found["held"]
    if has_parameters:
        late = [x for x in held if is_made_after(here, x.here.node, here.ends[-1])]
        return asked + [x for x in (*late, *_buffers(held, here)) if x.has_one_shape], alone
    alone += [each.name for each in lone if _is_gradient(each, both)]
    further = [*_summarized(found["checked"], held, here, there)]
    if not found["given"]:
        further += _unchecked([*held, *_renamed(here, there, both)], asked, here, there)
        if not asked:
            further += held
        elif all(x.here.node is None and "int" in x.here.dtype for x in asked):  # such as shapes
            further += (x for x in held if x.here.node is None)  # as the columns of a table are
    return asked + further + list(_discarded(found["returned"], here, there)), alone


def _is_gradient(output: Output, arrays: Container[str]) -> bool:
    """Tells whether it is the `grad` of an array that both runs hold, and not all zeros."""
    name, _, last = output.name.rpartition(".")
    is_held = output.standing == "held" and last == "grad" and name in arrays
    return is_held and any(output.sketch or ())


def _buffers(held: Sequence[Pair], graph: Graph) -> Iterator[Pair]:
    """Yields what a trained model holds beside its parameters, such as running statistics."""
    trained = {name for each in graph.updates[-1:] for name in each.after}
    parts = [(each, *each.name.partition(".")[::2]) for each in held]
    models = {variable for _, variable, path in parts if path in trained}
    for pair, variable, path in parts:
        if variable in models and path not in trained and not path.endswith(".grad"):
            yield pair


def _summarized(
    checked: Sequence[Pair], held: Sequence[Pair], here: Graph, there: Graph
) -> Iterator[Pair]:
    """Yields the arrays of which a test checks only a part or a statistic, as in `y.max() < 1`."""
    mine, theirs = ({x[side].node: x for x in held if x[side].shape} for side in (0, 1))
    checks = [
        (x.name, _sources(here, [x.here.node], mine), _sources(there, [x.there.node], theirs))
        for x in checked
    ]
    checks.append(("a condition", _tested(here, there, mine), _tested(there, here, theirs)))
    for name, sources, others in checks:
        yield from (mine[node] for node in sources if node in mine)
        unnamed = [x for x in sources if x not in mine], [x for x in others if x not in theirs]
        if [here.size[x] for x in unnamed[0]] == [there.size[x] for x in unnamed[1]]:
            for node, other in zip(*unnamed, strict=True):
                # The largest of some errors may be that of another call in each run.
                if not _are_exchanged(here, node, there, other):
                    yield of_nodes(here, node, there, other, f"the array behind {name}")


def _are_exchanged(here: Graph, node: int, there: Graph, other: int) -> bool:
    """Tells whether two arrays differ, though each run has both."""
    mine, theirs = here.exact[node], there.exact[other]
    limit = CLOSE * max(mine[LENGTH], theirs[LENGTH])
    if not gaps(mine, theirs) > limit:
        return False
    nearest = np.nanmin(gaps(there.exact, mine)), np.nanmin(gaps(here.exact, theirs))
    return bool(max(nearest) < limit)


def _tested(graph: Graph, other: Graph, variables: Container[int | None]) -> list[int]:
    """Returns the arrays that reach no value, and only a condition such as `mask(x).any()`."""
    is_boolean = graph.by_detail([x.dtype == "bool" for x in graph.details], bool)
    conditions = np.flatnonzero(is_boolean & (graph.sizes == 1)).tolist()
    used = graph.ancestors(x.node for x in graph.outputs if x.node is not None)
    return _from_data(graph, other, {*_sources(graph, conditions, variables)} - used)


def _from_data(graph: Graph, other: Graph, nodes: Collection[int]) -> list[int]:
    """Returns the nodes that come from a model or from data that both runs have, unlike times.

    Nor may they come from a `torch.empty` that the test itself gives as an input.
    """
    is_garbage = [x.names == UNTOUCHED and _is_own(x.place) for x in graph.sites]
    is_spoilt = graph.spread(graph.by_site(is_garbage, bool))
    is_from_data: list[bool] = []
    for node in range(max(nodes, default=-1) + 1):
        is_shared = graph.size[node] > 1 and graph.digest[node] in other.latest
        is_start = is_shared or graph.site_of(node).place.module is not None
        is_from_data.append(is_start or any(is_from_data[x] for x in graph.inputs(node)))
    return [each for each in sorted(nodes) if is_from_data[each] and not is_spoilt[each]]


def _sources(
    graph: Graph, checked: Sequence[int | None], variables: Container[int | None]
) -> list[int]:
    """Returns the larger arrays from which the test's own lines computed some values."""

    def is_source(node: int) -> bool:
        site = graph.site_of(node)
        return node in variables or not (site.role in ("view", "number") or _is_own(site.place))

    ends = [each for each in checked if each is not None and not is_source(each)]
    size = max((graph.size[each] for each in ends), default=0)
    given = {x for node in graph.ancestors(ends, is_source) for x in graph.inputs(node)}
    larger = (x for x in sorted(given) if is_source(x) and graph.size[x] > size)
    return [each for each in larger if graph.digest[each] != NO_DIGEST]


def _is_own(place: Place) -> bool:
    """Tells whether the test's own line runs an op, and not a function that it calls."""
    return place.stack[:1] == (deepest_line(place),)


def _renamed(here: Graph, there: Graph, known: Container[str]) -> Iterator[Pair]:
    """Pairs the arrays in variables that only one run has, if as many of them have one shape."""
    groups: dict[object, tuple[list[Output], list[Output]]] = {}
    for side, graph in enumerate((here, there)):
        held = [x for x in graph.outputs if x.standing == "held" and x.node is not None and x.shape]
        used = graph.ancestors(x for each in held for x in graph.inputs(each.node or 0))
        for each in held:
            if each.name not in known and each.node not in used:
                groups.setdefault(each.shape, ([], []))[side].append(each)
    for mine, theirs in groups.values():
        if len(mine) == len(theirs):
            yield from (x for x in map(Pair, mine, theirs) if _is_computed(x, here, there))


def _unchecked(
    held: Sequence[Pair], asked: Sequence[Pair], here: Graph, there: Graph
) -> Iterator[Pair]:
    """Yields the arrays that a test computed and then did not use, except to check a shape."""
    checked = here.ancestors(x.here.node for x in asked if x.here.node is not None)
    arrays = {x.here.node: x for x in held if x.here.node is not None and x.here.shape}
    used = here.ancestors(x for node in arrays for x in here.inputs(node))
    return (arrays[each] for each in _from_data(here, there, arrays.keys() - checked - used))


def _discarded(pairs: Sequence[Pair], here: Graph, there: Graph) -> Iterator[Pair]:
    """Yields what calls returned that no other result was made from, if both runs made as many."""
    calls = [
        Counter(without_number(x.name) for x in graph.outputs if x.standing == "returned")
        for graph in (here, there)
    ]
    used = here.ancestors(
        x.node for x in here.outputs if x.node is not None and x.standing in ("given", "checked")
    )
    unused = {x.here.node for x in pairs if x.here.node is not None} - used
    wanted = set(_from_data(here, there, unused))
    for mine, theirs in pairs:
        name = without_number(mine.name)
        if mine.node in wanted and theirs.node is not None and calls[0][name] == calls[1][name]:
            digests = here.digest[mine.node], there.digest[theirs.node]
            yield Pair(mine._replace(digest=digests[0]), theirs._replace(digest=digests[1]))


def _is_computed(pair: Pair, here: Graph, there: Graph) -> bool:
    """Tells an array, or a number that comes from one, from a setting, a time or garbage."""
    sides = (here, pair.here.node), (there, pair.there.node)
    if all(node is not None and x.site_of(node).names == UNTOUCHED for x, node in sides):
        return False
    if pair.here.shape:
        return True
    return _comes_from_array(here, pair.here.node) or _comes_from_array(there, pair.there.node)


def _comes_from_array(graph: Graph, node: int | None) -> bool:
    waiting, visited = [] if node is None else [node], set()
    while waiting:
        if (node := waiting.pop()) not in visited:
            if graph.size[node] > 1 or graph.site_of(node).role == "op":
                return True
            visited.add(node)
            waiting += graph.inputs(node)
    return False
