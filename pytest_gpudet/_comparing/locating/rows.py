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
    """Which rows of each unpaired node the other run makes with the same op, in other batches."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing, a, b = pairing, pairing.a, pairing.b
        graph, other = a.graph, b.graph
        numbers: dict[object, int] = {}
        own, others = _keys(a, numbers), _keys(b, numbers)
        owners = np.repeat(np.arange(len(other)), np.diff(other.row_starts))
        is_live = np.isin(owners, b.live)
        others, rows, owners = others[is_live], other.rows[is_live], owners[is_live]
        # The same op first, and else any: a bias may be added in one op or in two.
        by_op, by_any = _owners(own, others, owners), _owners(graph.rows, rows, owners)
        largest, shapes = _largest_keys(other), {_spot(b, node) for node in b.live}
        sizes = np.repeat(graph.size, np.diff(graph.row_starts))
        if not ((by_op != NONE) & (np.array(other.size)[by_op] != sizes)).any():
            by_any = by_op  # both runs batch alike, so an op has merely moved some rows
        self.owner = [NONE] * len(graph)  # the first node of the other run to have one of its rows
        self.lacks = [True] * len(
            graph
        )  # it has a row that the other run lacks, and would have kept
        for node, partner in enumerate(pairing.partner):
            part = slice(graph.row_starts[node], graph.row_starts[node + 1])
            if partner != NONE or part.start == part.stop:
                self.lacks[node] = partner == NONE
                continue
            is_comparable = graph.rows[part] <= largest.get(_width(graph, node), 2**32)
            for found in (by_op[part], by_any[part])[: 1 if _spot(a, node) in shapes else 2]:
                lacks, found = bool((found[is_comparable] == NONE).any()), found[found != NONE]
                if (
                    len(found)
                    and a.is_constant[node] == b.is_constant[found[0]]
                    and other.size[found[0]] != graph.size[node]
                    and (not lacks or (self.owner[node] == NONE and a.op[node] == b.op[found[0]]))
                ):
                    self.owner[node], self.lacks[node] = int(found[0]), lacks
                    if not lacks:
                        break
            if not is_comparable.any() and _spot(a, node) not in shapes:
                self.lacks[node] = False

    def partners(self, theirs: "_Found") -> list[int]:
        """Rows that the other run lacks are padding, if it has no row there that this one lacks."""
        graph, other, found = self._pairing.a.graph, self._pairing.b.graph, [*self._pairing.partner]
        lacking = {other.site[node] for node, lacks in enumerate(theirs.lacks) if lacks}
        for node, owner in enumerate(self.owner):
            if found[node] != NONE:
                continue
            is_padded = owner != NONE and graph.size[node] > other.size[owner]
            if owner != NONE and (
                not self.lacks[node] or (is_padded and other.site[owner] not in lacking)
            ):
                found[node] = owner
            elif not self.lacks[node] and all(found[each] != NONE for each in graph.inputs(node)):
                found[node] = max((found[x] for x in graph.inputs(node)), default=NONE)  # untested
        return found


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
