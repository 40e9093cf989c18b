"""Name the parameters and buffers that two models have under one name, with other values."""

from pytest_gpudet._comparing.locating.findings import is_reordered
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import Suspects
from pytest_gpudet._values.phrases import some

_MOST_NAMED = 3


def of_weights(search: Search) -> tuple[str, ...]:
    """Returns a sentence if some differ. A port may rightly lay them out in another order."""
    a, b = search.a, search.b
    mine, theirs = _by_name(a), _by_name(b)
    pairs = ((name, node, theirs[name]) for name, node in mine.items() if name in theirs)
    names = [
        name
        for name, node, other in pairs
        if not (a.pairing.agree(node, other) or is_reordered(a.graph, node, b.graph, other))
    ]
    return (f"The models start with other values in {some(names, _MOST_NAMED)}.",) if names else ()


def _by_name(run: Suspects) -> dict[str, int]:
    """Returns each one as the first forward pass reads it.

    A name that two share is left out, and so are those of ranks, which may hold only shards.
    """
    graph, found = run.graph, dict[str, set[int]]()
    for node in run.side.live:
        site = graph.site_of(node)
        if not site.on or run.stage[node] != (0, None) or site.rank is not None:
            continue
        for given, name in zip(graph.inputs(node), site.names, strict=False):
            is_input = graph.site_of(weight := run.source(given)).role in ("weight", "given")
            if is_input and name == site.on.rpartition(".")[2]:
                found.setdefault(site.on, set()).add(weight)
    return {name: min(nodes) for name, nodes in found.items() if len(nodes) == 1}
