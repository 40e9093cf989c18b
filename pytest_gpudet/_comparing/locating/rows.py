"""Pair nodes by the rows that they hold, where two runs batch their data differently.

A row's exact value is the same in any batch. Each node keeps a key for some of its rows.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._recording.graph import Graph


def partners(forward: Pairing, backward: Pairing) -> tuple[list[int], list[int]]:
    """Returns each pairing's partners, with those that only the rows show added."""
    a, b = forward.a.graph, forward.b.graph
    if not (a.is_exact and b.is_exact):
        return forward.partner, backward.partner
    mine, theirs = _Found(forward), _Found(backward)
    return mine.partners(theirs), theirs.partners(mine)


class _Found:
    """Which rows of each unpaired node the other run has too, in an array of another size."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing, a, b = pairing, pairing.a, pairing.b
        self.owner = [NONE] * len(a.graph)  # the other run's first node with one of its rows
        self.lacks = [each == NONE for each in pairing.partner]
        """Whether it has a row that the other run lacks, and would have kept."""
        by_op, by_any = _owners_of_rows(a, b)
        largest, spots = _largest_keys(b.graph), {_spot(b, node) for node in b.live}
        for node in np.flatnonzero(self.lacks).tolist():
            part = slice(a.graph.row_starts[node], a.graph.row_starts[node + 1])
            is_comparable = a.graph.rows[part] <= largest.get(_width(a.graph, node), 2**32)
            self._try(node, by_op[part], is_comparable)
            if self.lacks[node] and len(is_comparable) and _spot(a, node) not in spots:
                self._try(node, by_any[part], is_comparable)  # as a bias added in one op or two
                self.lacks[node] &= bool(is_comparable.any())

    def _try(self, node: int, owners: Any, is_comparable: Any) -> None:
        a, b, found = self._pairing.a, self._pairing.b, owners[owners != NONE]
        if not len(found) or b.graph.size[owner := int(found[0])] == a.graph.size[node]:
            return
        lacks = bool((owners[is_comparable] == NONE).any())
        is_alike = self.owner[node] == NONE and a.op[node] == b.op[owner]
        if a.is_constant[node] == b.is_constant[owner] and (is_alike or not lacks):
            self.owner[node], self.lacks[node] = owner, lacks

    def partners(self, theirs: "_Found") -> list[int]:
        """Rows that the other run lacks are padding, if it has no row there that this one lacks."""
        graph, b, found = self._pairing.a.graph, self._pairing.b, [*self._pairing.partner]
        lacking = {_line(b, node) for node in b.live if theirs.lacks[node]}
        for node, owner in enumerate(self.owner):
            if found[node] != NONE:
                continue
            if owner == NONE:  # none of its rows were kept, so it goes with its inputs
                if not self.lacks[node] and all(found[x] != NONE for x in graph.inputs(node)):
                    found[node] = max((found[x] for x in graph.inputs(node)), default=NONE)
            elif not self.lacks[node] or (
                _line(b, owner) not in lacking and _holds(graph, node, b.graph, owner)
            ):
                found[node] = owner
        return found


def _owners_of_rows(a: Side, b: Side) -> tuple[Any, Any]:
    """Returns the other run's first node with each row: of the same op, and of any op."""
    numbers: dict[object, int] = {}
    own, others = _keys(a, numbers), _keys(b, numbers)
    owners = np.repeat(np.arange(len(b.graph)), np.diff(b.graph.row_starts))
    is_live = np.isin(owners, b.live)
    by_op = _owners(own, others[is_live], owners[is_live])
    sizes = np.repeat(a.graph.size, np.diff(a.graph.row_starts))
    if not ((by_op != NONE) & (np.array(b.graph.size)[by_op] != sizes)).any():
        return by_op, by_op  # both runs batch alike, so another op has merely moved some rows
    return by_op, _owners(a.graph.rows, b.graph.rows[is_live], owners[is_live])


def _line(side: Side, node: int) -> object:
    place = side.graph.site_of(node).place
    return side.op[node], place.module, place.phase, place.stack[-1:]


def _holds(graph: Graph, node: int, other: Graph, owner: int) -> bool:
    """Tells whether a node has all the rows of a smaller one, as far as it has kept its own."""
    mine, theirs = graph.rows_of(node), other.rows_of(owner)
    kept = theirs[theirs <= mine.max()] if len(mine) >= graph.most_rows else theirs
    return graph.size[node] > other.size[owner] and bool(np.isin(kept, mine).all())


def _keys(side: Side, numbers: dict[object, int]) -> Any:
    """Returns the key of each row, joined with a number for its op."""
    ops = np.array([numbers.setdefault(each, len(numbers)) for each in side.op], np.uint64)
    return np.repeat(ops << np.uint64(32), np.diff(side.graph.row_starts)) | side.graph.rows


def _owners(wanted: Any, keys: Any, owners: Any) -> Any:
    """Returns, for each wanted key, the first node that has it."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    distinct, first = np.unique(keys, return_index=True)
    at = np.minimum(np.searchsorted(distinct, wanted), len(distinct) - 1)
    return np.where(distinct[at] == wanted, owners[first[at]], NONE)


def _spot(side: Side, node: int) -> object:
    return side.op[node], side.graph.site_of(node).place.module, side.graph.detail_of(node).shape


def _width(graph: Graph, node: int) -> tuple[int, ...]:
    return graph.detail_of(node).shape[-1:]


def _largest_keys(graph: Graph) -> dict[tuple[int, ...], int]:
    """Returns, for each width, the key up to which every node has kept all of its rows."""
    found: dict[tuple[int, ...], int] = defaultdict(lambda: 2**32)
    for node in np.flatnonzero(np.diff(graph.row_starts) >= graph.most_rows).tolist():
        width = _width(graph, node)
        found[width] = min(found[width], int(graph.rows_of(node).max(initial=0)))
    return found
