"""Find, among one run's nodes, those that may be the twin of another run's."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pytest_gpudet._comparing.graph import NO_DIGEST
from pytest_gpudet._comparing.rounding import Rounding
from pytest_gpudet._comparing.sketches import FIRST_SUM

NONE = -1
NEAR, FAR = 24, 768  # nodes of one size to each side of the last twin, among which we look


class Index:
    def __init__(self, rounding: Rounding) -> None:
        graph = self._graph = rounding.graph
        self.by_digest: dict[int, int] = {}
        self.repeated = {digest for digest, count in Counter(graph.digest).items() if count > 1}
        self.kin: list[int] = []
        """For each node, the first that has its bits, or of which it is a copy."""
        self.weights: dict[str, list[int]] = defaultdict(list)  # by name
        self._by_making: dict[object, list[int]] = {}
        self._by_size: dict[int, list[int]] = defaultdict(list)
        self._sums: dict[int, Any] = {}
        kin, by_digest, size = self.kin, self.by_digest, graph.size
        starts, edges, views = graph.starts, graph.edges, graph.views
        for node, (digest, source) in enumerate(zip(graph.digest, rounding.source, strict=True)):
            first = node if source == node else kin[source]
            if digest != NO_DIGEST:
                earlier = by_digest.setdefault(digest, first)
                first = earlier if source == node else first
            kin.append(first)
            if source == node:
                start, end = starts[node], starts[node + 1]
                inputs = [kin[each] for each in edges[start:end]]
                key = rounding.traits[node].name, size[node], *inputs, *views[start:end]
                self._by_making.setdefault(key, []).append(node)
                if digest != NO_DIGEST:
                    self._by_size[size[node]].append(node)
                if start == end and (site := graph.site_of(node)).role == "weight" and site.on:
                    self.weights[site.on].append(node)

    def has_size(self, size: int) -> bool:
        return size in self._by_size

    def made_alike(self, key: object, around: int) -> list[int]:
        """Returns the nodes that the same op made of the same inputs, or the nearest of many."""
        found = self._by_making.get(key, [])
        if len(found) <= 8:
            return found
        at = bisect_left(found, around)
        return found[max(at - 3, 0) : at + 5]

    def neighbours(self, size: int, around: int) -> Iterable[int]:
        """Returns the nodes of a size that follow one, and then those just before it."""
        nodes = self._by_size.get(size, [])
        at = bisect_left(nodes, around)
        return nodes[at : at + NEAR] + nodes[max(at - NEAR // 2, 0) : at][::-1]

    def nearest(self, size: int, row: list[float], around: int, reach: int) -> int:
        """Returns the node of a size whose sketch is nearest to a given one."""
        nodes = self._by_size[size]
        if (sums := self._sums.get(size)) is None:
            sums = self._sums[size] = self._graph.sketch[nodes, FIRST_SUM:]
        low = max((at := bisect_left(nodes, around)) - reach, 0)
        gaps = sums[low : at + reach] - row[FIRST_SUM:]
        return nodes[low + int(np.einsum("ij,ij->i", gaps, gaps).argmin())]
