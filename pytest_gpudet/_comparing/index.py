"""Find, among one run's nodes, those that may be the twin of another run's."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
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
        self._rounding = rounding
        self.by_digest: dict[int, int] = {}
        self.repeated: set[int] = set()  # the digests that several nodes have
        self.kin: list[int] = []
        """For each node, the first that has its bits, or of which it is a copy."""
        self._sums: dict[int, Any] = {}
        self._made: dict[int, dict[object, list[int]]] = {}  # by the latest input, and then by key
        for node, (digest, source) in enumerate(zip(graph.digest, rounding.source, strict=True)):
            first = node if source == node else self.kin[source]
            if digest in self.by_digest:
                self.repeated.add(digest)
                first = self.by_digest[digest] if source == node else first
            elif digest != NO_DIGEST:
                self.by_digest[digest] = first
            self.kin.append(first)

    @cached_property
    def _originals(self) -> list[int]:
        return [node for node, source in enumerate(self._rounding.source) if node == source]

    @cached_property
    def _by_latest_input(self) -> tuple[Any, Any]:
        """The kin of each node's latest input, in rising order, and the nodes in that order."""
        graph, latest = self._graph, np.full(len(self._graph), NONE)
        readers = np.repeat(np.arange(len(graph)), np.diff(graph.starts))
        np.maximum.at(latest, readers, np.array(self.kin, int)[graph.edges])
        order = latest.argsort(kind="stable")
        return latest[order], order

    def _made_from(self, latest: int) -> dict[object, list[int]]:
        """Groups the nodes with one latest input. Most are never asked for."""
        if (found := self._made.get(latest)) is None:
            found = self._made[latest] = {}
            graph, side, (keys, nodes) = self._graph, self._rounding, self._by_latest_input
            for node in nodes[slice(*keys.searchsorted((latest, latest + 1)))].tolist():
                if side.source[node] == node:
                    inputs = map(self.kin.__getitem__, graph.inputs(node))
                    key = side.traits[node].name, graph.size[node], *inputs, *graph.views_of(node)
                    found.setdefault(key, []).append(node)
        return found

    @cached_property
    def _by_size(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for node in self._originals:
            if self._graph.digest[node] != NO_DIGEST:
                found.setdefault(self._graph.size[node], []).append(node)
        return found

    @cached_property
    def weights(self) -> dict[str, list[int]]:
        """The weights that no op made, by name."""
        graph = self._graph
        found: dict[str, list[int]] = {}
        names = {n: x.on for n, x in enumerate(graph.sites) if x.role == "weight" and x.on}
        for node in (n for n, site in enumerate(graph.site) if site in names):
            found.setdefault(names[graph.site[node]], []).append(node)
        return found

    def has_size(self, size: int) -> bool:
        return size in self._by_size

    def made_alike(self, other: Rounding, node: int, inputs: list[int], around: int) -> list[int]:
        """Returns the nodes that the same op made of the same inputs, or the nearest of many."""
        key = other.traits[node].name, other.graph.size[node], *inputs, *other.graph.views_of(node)
        found = self._made_from(max(inputs, default=NONE)).get(key, [])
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
