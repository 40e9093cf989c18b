"""Match the rows of two runs by their exact values, however each run batches them.

A row is the last axis of an array, such as one token's hidden state. Its exact value is the same in
any batch. A node keeps a key for each of its rows, or in a stored trace for a sample of them.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._libraries.sketches import NO_KEY, NO_ROWS
from pytest_gpudet._recording.graph import Graph

_MOST_HOLDERS = 16


class Rows:
    """Tells which rows of one run the other run has too."""

    def __init__(self, side: Side, other: Side) -> None:
        self.graph, theirs = side.graph, other.graph
        is_kept = _rows_among(theirs, other.live) & (theirs.rows != NO_KEY)
        is_kept &= self.graph.is_exact and theirs.is_exact
        # A key and its node are sorted as one number, which is far quicker than `argsort`.
        packed = np.sort(theirs.rows[is_kept].astype(np.uint64) << 32 | _owners(theirs)[is_kept])
        self._their_keys, self._their_nodes = (
            (packed >> 32).astype(np.uint32),
            packed.astype(np.uint32),
        )
        self._is_shared = are_among(self.graph.rows, self._their_keys)
        self._is_missing = ~self._is_shared & (self.graph.rows < _bounds(side, other))
        self.shared, self.missing = self._counts(self._is_shared), self._counts(self._is_missing)

    def _counts(self, flags: Any) -> list[int]:
        totals = np.concatenate([[0], np.cumsum(flags)])
        counts: list[int] = np.diff(totals[self.graph.row_starts]).tolist()
        return counts

    def has_moved(self, node: int) -> bool:
        """Tells whether all of a node's missing rows are rows of its inputs."""
        inputs = [self.graph.rows_of(x) for x in self.graph.inputs(node) if self.missing[x]]
        own = self.graph.rows_of(node)[self.is_missing(node)]
        return bool(inputs) and bool(np.isin(own, np.concatenate(inputs)).all())

    def is_rearranged(self, node: int) -> bool:
        """Tells whether a node has any row of its inputs, as one that only moves rows does."""
        return any(have_common(self.graph, node, self.graph, x) for x in self.graph.inputs(node))

    def has_displaced(self, node: int, others: Any) -> bool:
        """Tells whether any row that a node shares with another array is in another place."""
        own = self.graph.rows_of(node)
        if len(own) != len(others) or not is_complete(self.graph, node):
            return False
        is_common = np.isin(own, others) & (own != NO_KEY)
        return bool((is_common & (own != others)).any())

    def _part(self, node: int) -> slice:
        return slice(self.graph.row_starts[node], self.graph.row_starts[node + 1])

    def is_missing(self, node: int) -> Any:
        """Returns a flag for each row of a node."""
        return self._is_missing[self._part(node)]

    def is_shared(self, node: int) -> Any:
        return self._is_shared[self._part(node)]

    def shared_keys(self, nodes: Iterable[int]) -> Any:
        """Returns the keys of the rows that some nodes share with the other run, sorted."""
        keys = (
            self.graph.rows_of(each)[self.is_shared(each)]
            for each in set(nodes)
            if self.shared[each]
        )
        return np.sort(np.concatenate([NO_ROWS, *keys]))

    def lost_share(self, node: int) -> float:
        """Returns the fraction of a node's rows that the other run does not have."""
        return self.missing[node] / (self.missing[node] + self.shared[node] or 1)

    def has_lost_at_most(self, node: int, share: float) -> bool:
        """Allows for chance, where only a sample of the rows could be matched."""
        lost, known = self.lost_share(node), self.missing[node] + self.shared[node]
        error = 0.0 if is_complete(self.graph, node) else 1 / math.sqrt(known)
        return lost <= share + 1e-9 or lost < min(share + error, 1)

    def holders(self, node: int) -> list[int]:
        """Returns the other run's nodes that have this node's first or last shared row."""
        keys = self.graph.rows_of(node)[self.is_shared(node)]
        found: list[int] = []
        for key in (keys[0], keys[-1]) if len(keys) else ():
            start, end = (np.searchsorted(self._their_keys, key, x) for x in ("left", "right"))
            found += np.unique(self._their_nodes[start:end])[:_MOST_HOLDERS].tolist()
        return list(dict.fromkeys(found))


def count(graph: Graph, node: int) -> int:
    return math.prod(graph.detail_of(node).shape[:-1])


def width(graph: Graph, node: int) -> tuple[int, ...]:
    return graph.detail_of(node).shape[-1:]


def is_complete(graph: Graph, node: int) -> bool:
    """Tells whether a node has a key for each of its rows. They are then in order."""
    return len(graph.rows_of(node)) == count(graph, node)


def have_common(here: Graph, node: int, there: Graph, other: int) -> bool:
    mine = here.rows_of(node)
    return bool(np.isin(mine[mine != NO_KEY], there.rows_of(other)).any())


def are_among(keys: Any, ordered: Any) -> Any:
    """Returns what `np.isin` does, which would sort the second array again."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys


def _rows_among(graph: Graph, nodes: list[int]) -> Any:
    """Returns a flag for each row, which is set if it belongs to one of some nodes."""
    flags = np.zeros(len(graph), bool)
    flags[nodes] = True
    return np.repeat(flags, np.diff(graph.row_starts))


def _owners(graph: Graph) -> Any:
    """Returns the node of each row."""
    return np.repeat(np.arange(len(graph), dtype=np.uint64), np.diff(graph.row_starts))


def _bounds(side: Side, other: Side) -> Any:
    """Returns, for each row, the key below which the other run has kept all rows like it.

    Those are the rows of its width that the same op makes, or else that any op makes.
    """
    graph, theirs = side.graph, other.graph
    sampled = np.flatnonzero(np.diff(theirs.row_starts) >= theirs.most_rows).tolist()
    bounds: dict[object, int] = {}
    for node in (x for x in sampled if not (is_complete(theirs, x) or other.is_input[x])):
        largest = int(theirs.rows_of(node).max(initial=0))
        for kind in width(theirs, node), (width(theirs, node), other.op[node]):
            bounds[kind] = min(bounds.get(kind, NO_KEY), largest)
    if not bounds:
        return NO_KEY
    ops = set(other.op)
    kinds = (
        (width(graph, n), op) if op in ops else width(graph, n) for n, op in enumerate(side.op)
    )
    return np.repeat([bounds.get(each, NO_KEY) for each in kinds], np.diff(graph.row_starts))
