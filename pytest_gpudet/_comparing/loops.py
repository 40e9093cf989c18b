"""Find a resume in runs that have no optimizer of PyTorch's, by taking iterations as steps.

A resumed run loads an array that the whole run made in a loop. Each change of that array is a step.
"""

from dataclasses import replace

from pytest_gpudet._libraries.nodes import Site, Update
from pytest_gpudet._recording.graph import NO_DIGEST, Graph


def with_iterations_as_steps(here: Graph, there: Graph) -> tuple[Graph, Graph] | None:
    """Returns both runs with an update for each iteration, if one of them resumes the other."""
    if here.updates or there.updates:
        return None
    if found := _stepped(here, there):
        return found
    found = _stepped(there, here)
    return found and (found[1], found[0])


def _stepped(resumed: Graph, whole: Graph) -> tuple[Graph, Graph] | None:
    loaded = _first_nodes(resumed)
    shared = [
        (node, loaded[digest])
        for digest, node in _first_nodes(whole).items()
        if digest in loaded and _is_loaded(resumed, loaded[digest]) and whole.inputs(node)
    ]
    if not shared:
        return None
    made, start = max(shared)
    site, shape = whole.site_of(made), whole.detail_of(made).shape
    mine, theirs = _iterations(resumed, site, shape), _iterations(whole, site, shape)
    if not mine or mine[0] < start or made == theirs[-1]:
        return None
    if resumed.digest[mine[0]] == whole.digest[theirs[0]]:  # it starts over
        return None
    name = site.on or f"the array of {site.place.where}"
    return _with_updates(resumed, name, start, mine), _with_updates(whole, name, None, theirs)


def _first_nodes(graph: Graph) -> dict[int, int]:
    """Returns the first node that has each digest."""
    found = dict(zip(reversed(graph.digest), reversed(range(len(graph))), strict=True))
    found.pop(NO_DIGEST, None)
    return found


def _is_loaded(graph: Graph, node: int) -> bool:
    is_read = graph.starts[node] == graph.starts[node + 1] and graph.site_of(node).role not in (
        "op",
        "copy",
    )
    return is_read and graph.size[node] > 1


def _iterations(graph: Graph, site: Site, shape: tuple[int, ...]) -> list[int]:
    """Returns the nodes of one shape that an op or a line made. Its site may be the other run's."""

    def key(each: Site) -> object:
        return each.role, each.place.op, each.output, each.on, each.form or each.place.where

    wanted = {number for number, each in enumerate(graph.sites) if key(each) == key(site)}
    nodes = (node for node, number in enumerate(graph.site) if number in wanted)
    return [each for each in nodes if graph.detail_of(each).shape == shape]


def _with_updates(graph: Graph, name: str, start: int | None, steps: list[int]) -> Graph:
    updates = [
        Update(0, {} if before is None else {name: before}, {}, {name: after}, (), after + 1)
        for before, after in zip([start, *steps], steps, strict=False)
    ]
    return replace(graph, updates=updates)
