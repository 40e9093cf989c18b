"""Find the parameters and buffers that two models have under one name, with other values."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_gpudet._comparing.locating import reasons
from pytest_gpudet._comparing.locating.findings import is_reordered
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import Suspects
from pytest_gpudet._values.phrases import some


class Weight(NamedTuple):
    name: str
    nodes: tuple[int, int]  # in this run, and in the other
    readers: tuple[int, int]  # the first op that each is given to
    is_reordered: bool  # as a port may rightly lay it out


def differing(search: Search) -> tuple[Weight, ...]:
    """Returns them in the order in which this run reads them."""
    a, b = search.a, search.b
    theirs, found = _by_name(b), []
    for name, (node, reader) in _by_name(a).items():
        if name in theirs and not a.pairing.agree(node, other := theirs[name][0]):
            readers = reader, theirs[name][1]
            is_moved = is_reordered(a.graph, node, b.graph, other)
            found.append(Weight(name, (node, other), readers, is_moved))
    return tuple(found)


def altered(weights: Sequence[Weight]) -> tuple[Weight, ...]:
    return tuple(each for each in weights if not each.is_reordered)


def remarks(weights: Sequence[Weight]) -> tuple[str, ...]:
    if not weights:
        return ()
    names = some([each.name for each in weights], reasons.MOST_NAMED)
    return (f"The models start with other values in {names}.",)


def why(search: Search, weight: Weight) -> str:
    label, (node, other) = f"its input `{weight.name.rpartition('.')[2]}`", weight.nodes
    if weight.is_reordered:
        return f"{label} has the same elements as in the other run, in another order"
    return reasons.of_arrays(label, search.a.graph, node, search.b.graph, other)


def _by_name(run: Suspects) -> dict[str, tuple[int, int]]:
    """Returns each one as the first forward pass reads it, and the op that does.

    A name that two share is left out, and so are those of ranks, which may hold only shards.
    """
    graph, found = run.graph, dict[str, dict[int, int]]()
    for node in sorted(run.side.live):
        site = graph.site_of(node)
        if not site.on or run.stage[node] != (0, None) or site.rank is not None:
            continue
        # An op is marked with the path of its first weight, and has the bare names of the others.
        module, dot, first = site.on.rpartition(".")
        is_its_own = module == (site.place.module or "").partition(" ")[0]
        for given, name in zip(graph.inputs(node), site.names, strict=False):
            role = graph.site_of(weight := run.source(given)).role
            is_first = name == first and role in ("weight", "given")
            if is_first or (role == "weight" and is_its_own):
                found.setdefault(module + dot + name, {}).setdefault(weight, node)
    return {name: min(nodes.items()) for name, nodes in found.items() if len(nodes) == 1}
