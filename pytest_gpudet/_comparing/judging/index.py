"""Find the node of a graph whose exact value is nearest to a sketch, in constant time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_gpudet._libraries.sketches import FIRST_SUM, LENGTH, ODD, gap, gaps
from pytest_gpudet._recording.graph import Graph

NONE = -1  # in place of a node
_MOST_CANDIDATES = 64
_DEVIATIONS = 6  # one sum of a sketch moves by the norm of a difference, times a normal variate


def value_keys(graph: Graph) -> list[object]:
    """Returns a key for each node, which is equal for nodes with identical exact values."""
    # Bytes are quicker to look up than tuples. Adding zero makes the two zeros alike.
    rows = np.column_stack([graph.sizes, graph.exact[:, [LENGTH, ODD, FIRST_SUM, -1]]]) + 0.0
    keys: list[object] = np.frombuffer(rows.tobytes(), f"V{rows.shape[1] * rows.itemsize}").tolist()
    for node in np.flatnonzero(np.isnan(graph.exact[:, LENGTH])).tolist():
        keys[node] = graph.digest[node] or object()
    return keys


def _by_size(graph: Graph, nodes: Any) -> Iterator[tuple[int, Any]]:
    """Yields each size, with an array of the nodes that have it."""
    sizes = graph.sizes[nodes]
    order = np.argsort(sizes, kind="stable")
    for same in np.split(nodes[order], np.flatnonzero(np.diff(sizes[order])) + 1):
        if len(same):
            yield graph.size[same[0]], same


class Index:
    def __init__(self, graph: Graph, nodes: list[int]) -> None:
        self._exact = graph.exact
        known = np.array(nodes, int)[~np.isnan(graph.exact[nodes, LENGTH])]
        self._in_order: dict[int, list[int]] = {}  # by size
        self._sorted: dict[int, tuple[list[float], list[int]]] = {}
        for size, same in _by_size(graph, known):
            sums = graph.exact[same, FIRST_SUM]
            order = np.argsort(sums, kind="stable")
            self._in_order[size] = same.tolist()
            self._sorted[size] = sums[order].tolist(), same[order].tolist()

    def least_radii(self, other: Graph) -> Any:
        """Returns, for each node of another run, a radius under which `nearest` finds nothing."""
        found = np.full(len(other), np.inf)
        for size, nodes in _by_size(other, np.arange(len(other))):
            if size in self._sorted:
                sums = np.array([-np.inf, *self._sorted[size][0], np.inf])
                centres = other.exact[nodes, FIRST_SUM]
                above = np.searchsorted(sums, centres).clip(1, len(sums) - 1)
                found[nodes] = np.minimum(sums[above] - centres, centres - sums[above - 1])
        return found / (2 * _DEVIATIONS)  # half of it, so that rounding cannot matter

    def nearest(self, row: Any, size: int, radius: float, around: int) -> tuple[int, float]:
        """Returns a node of that size and its gap, or `NONE` if none can be within the radius.

        Where many are that near, as a weight is at each step, it looks only around one position.
        """
        sums, nodes = self._sorted.get(size, ((), ()))
        centre, reach = row[FIRST_SUM], _DEVIATIONS * radius
        first, last = bisect_left(sums, centre - reach), bisect_right(sums, centre + reach)
        if first >= last:
            return NONE, 0.0
        if last - first == 1:
            return nodes[first], gap(row, self._exact[nodes[first]].tolist())
        candidates = list(nodes[first : min(last, first + _MOST_CANDIDATES)])
        if last - first > _MOST_CANDIDATES:
            half = _MOST_CANDIDATES // 2
            by_value, by_position = (
                bisect_left(sums, centre),
                bisect_left(self._in_order[size], around),
            )
            candidates = list(nodes[max(by_value - half, 0) : by_value + half])
            candidates += self._in_order[size][max(by_position - half, 0) : by_position + half]
        found = gaps(np.asarray(row), self._exact[candidates])
        return candidates[best := int(found.argmin())], float(found[best])
