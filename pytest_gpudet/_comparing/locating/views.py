"""Find the lines that slice or reorder what a change reads. They run no op, and have no node."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.graph import Graph


class _Read(NamedTuple):
    node: int
    views: tuple[int, ...]  # the digests of the ways in which it is viewed, through any copies
    places: tuple[Place, ...]


def placed(found: Parting, finding: Finding, pairing: Pairing) -> Parting:
    """Adds the views that a change reads, unless the other run reads the same ones."""
    here, theirs = pairing.a.graph, list(_reads(pairing.b.graph, finding.there, None))
    places = {
        place.where: place
        for read in _reads(here, finding.here, finding.input)
        if not any(x.views == read.views and pairing.agree(read.node, x.node) for x in theirs)
        for place in read.places
    }
    places |= {place.where: place for place in _on_the_way(here, finding)}
    for node in finding.here:
        places.pop(here.site_of(node).place.where, None)
    if len(places) == 1 and (moved := _at_view(found, finding, pairing, *places.values())):
        return moved
    return replace(found, views=tuple(map(str, places)), is_confirmed=False) if places else found


def _on_the_way(graph: Graph, finding: Finding) -> Iterator[Place]:
    """Yields the views through which a mask or a cache reaches the op where its effect shows."""
    if finding.shows and finding.here and finding.is_cut:
        node, reached = finding.here[-1], graph.ancestors(finding.shows[:1])
        for reader in (each for each in graph.readers[node] if each in reached):
            places = _read(graph, reader, graph.inputs(reader).index(node)).places
            yield from (each for each in places if each.where != graph.site_of(reader).place.where)


def _at_view(found: Parting, finding: Finding, pairing: Pairing, view: Place) -> Parting | None:
    """Moves the place to a view, if the other run reads that array and never views it so.

    If it does, as with the parts of a `chunk`, the view may be right and the choice of it wrong.
    """
    if finding.input is None or finding.is_cut:
        return None
    here, there, node = pairing.a.graph, pairing.b.graph, finding.here[-1]
    if here.size[node] != there.size[finding.there[-1]]:  # one run computes only a part
        return None
    mine = _read(here, node, finding.input)
    theirs = _read(there, finding.there[-1], finding.input)
    twin = pairing.b.twin
    edges = zip(there.edges, there.views, strict=True)
    taken = {view for each, view in edges if twin[each] == twin[theirs.node]}
    is_new = bool(mine.views) and mine.views[0] not in taken
    if not (is_new and pairing.agree(mine.node, theirs.node)):
        return None
    return replace(
        found,
        place=view,
        other=(found.other, *theirs.places)[-1],
        shows=found.place,
        shows_input=here.input_name(node, here.inputs(node)[finding.input]),
        why="it takes another part of the same array, or lays that out in another order",
    )


def _reads(graph: Graph, nodes: Sequence[int], position: int | None) -> Iterator[_Read]:
    for node in nodes[:LONGEST_STRETCH]:
        for number in range(len(graph.inputs(node))):
            if position in (None, number):
                yield _read(graph, node, number)


def _read(graph: Graph, reader: int, position: int) -> _Read:
    """Follows one input of an op back through its copies."""
    views: tuple[int, ...] = ()
    places: tuple[Place, ...] = ()
    for _ in range(LONGEST_STRETCH):
        node, view = graph.edges_of(reader)[position]
        views = (view, *views) if view else views
        places = *(x for number, x in graph.site_of(reader).views if number == position), *places
        if (site := graph.site_of(node)).role != "copy" or len(graph.inputs(node)) != 1:
            break
        is_cast = graph.detail_of(node).dtype != graph.detail_of(*graph.inputs(node)).dtype
        if site.place.stack[-1:] == (site.place.where,) and not is_cast:
            places = site.place, *places  # as `reshape` copies a tensor that it cannot view
        reader, position = node, 0
    return _Read(node, views, places)
