"""A run as a graph of arrays, held in columns, since it may have millions of nodes."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np

from pytest_gpudet._comparing.sketches import COLUMNS, LENGTH
from pytest_gpudet._libraries.nodes import Argument, Site, Update

NO_DIGEST = 0  # of a node whose elements could not be read
_READ_WITHIN = 64  # nodes after one, among which its readers are sought


class Detail(NamedTuple):
    """What may change from one turn of a site to the next."""

    dtype: str
    shape: tuple[int, ...]
    arguments: tuple[Argument, ...]


class Output(NamedTuple):
    """A result of the run. The verdict comes from these."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: int
    sketch: list[float] | None  # None if only its digest was kept
    # Whether the user gave it, it was checked or saved, or a variable merely held it.
    standing: Literal["given", "checked", "held"] = "given"
    stands_for: int | None = None  # if it is from an untraced call, the traced result's digest


class Chunk(NamedTuple):
    """Some nodes in a row. Its sites follow those of earlier chunks; its details are its own."""

    sites: list[Site]
    details: list[Detail]
    updates: list[Update]
    site: Any  # an array, with an entry for each node
    detail: Any
    digest: Any
    counts: Any  # of each node's edges
    sketch: Any
    edges: Any  # each as the distance back from its node
    views: Any


@dataclass(frozen=True)
class Graph:
    sites: Sequence[Site]
    details: Sequence[Detail]
    site: list[int]  # for each node
    detail: list[int]
    digest: list[int]
    sketch: Any
    starts: list[int]  # of each node's entries in `edges` and `views`, and then their end
    edges: list[int]
    views: list[int]
    updates: Sequence[Update] = ()
    outputs: Sequence[Output] = ()
    is_cut_short: bool = False  # the run did not reach its end, or its file does not
    hidden_by: frozenset[str] = field(default_factory=frozenset)  # what ran ops out of our sight

    def __len__(self) -> int:
        return len(self.site)

    def inputs(self, node: int) -> list[int]:
        return self.edges[self.starts[node] : self.starts[node + 1]]

    def views_of(self, node: int) -> list[int]:
        return self.views[self.starts[node] : self.starts[node + 1]]

    def readers(self, node: int) -> list[int]:
        """Returns the nodes that read one soon after it was made."""
        later = range(node + 1, min(node + _READ_WITHIN, len(self)))
        return [each for each in later if node in self.inputs(each)]

    def ancestors(self, nodes: Iterable[int], is_end: Sequence[bool], first: int = 0) -> set[int]:
        """Returns some nodes and all that they were made from, short of those that are ends.

        The inputs of nodes before `first` are not followed.
        """
        reached, starts, edges = set(nodes), self.starts, self.edges
        for node in range(max(reached, default=0), max(first, 0) - 1, -1):
            if node in reached:
                for each in edges[starts[node] : starts[node + 1]]:
                    if not is_end[each]:
                        reached.add(each)
        return reached

    def site_of(self, node: int) -> Site:
        return self.sites[self.site[node]]

    def detail_of(self, node: int) -> Detail:
        return self.details[self.detail[node]]

    def step_of(self, node: int) -> int:
        """Returns the number of optimizer steps that had ended when a node was made."""
        return bisect_right(self.ends, node)

    def row(self, node: int) -> list[float]:
        found: list[float] = self.sketch[node].tolist()
        return found

    @cached_property
    def size(self) -> list[int]:
        """The number of elements of each node."""
        sizes = [math.prod(each.shape) for each in self.details]
        return [sizes[each] for each in self.detail]

    @cached_property
    def scale(self) -> list[float]:
        """The root mean square of each node's elements, and 1 where that is not known."""
        found = self.sketch[:, LENGTH] / np.sqrt(np.maximum(np.array(self.size, float), 1))
        scales: list[float] = np.maximum(np.nan_to_num(found, nan=1.0), 1e-150).tolist()
        return scales

    @cached_property
    def latest(self) -> dict[int, int]:
        """The last node that has each digest."""
        found = dict(zip(self.digest, range(len(self)), strict=True))
        found.pop(NO_DIGEST, None)
        return found

    @cached_property
    def first_turns(self) -> set[int]:
        """The first node of each site."""
        return set(np.unique(self.site, return_index=True)[1].tolist())

    @cached_property
    def ends(self) -> list[int]:
        """The number of nodes at the end of each optimizer step."""
        return [each.end for each in self.updates]

    def ancestry(self, outputs: Sequence[Output]) -> "Graph":
        """Returns the part of the run that some results were made from."""
        wanted = bytearray(len(self))
        for node in (self.latest.get(each.digest) for each in outputs):
            if node is not None:
                wanted[node] = True
        for node in range(len(self) - 1, -1, -1):
            if wanted[node]:
                for each in self.inputs(node):
                    wanted[each] = True
        kept, before = [n for n, x in enumerate(wanted) if x], [0, *accumulate(wanted)]

        def within(named: Any) -> dict[str, int]:
            return {name: before[node] for name, node in named.items() if wanted[node]}

        updates = [
            x._replace(
                before=within(x.before),
                state=within(x.state),
                after=within(x.after),
                end=before[x.end],
            )
            for x in self.updates
            if any(wanted[node] for name, node in x.after.items() if node != x.before.get(name))
        ]
        return Graph(
            self.sites,
            self.details,
            [self.site[n] for n in kept],
            [self.detail[n] for n in kept],
            [self.digest[n] for n in kept],
            self.sketch[kept],
            starts=[0, *accumulate(self.starts[n + 1] - self.starts[n] for n in kept)],
            edges=[before[each] for n in kept for each in self.inputs(n)],
            views=[each for n in kept for each in self.views_of(n)],
            updates=updates,
            outputs=outputs,
            hidden_by=self.hidden_by,
        )


def joined(chunks: Iterable[Chunk]) -> Graph:
    sites: list[Site] = []
    numbers: dict[Detail, int] = {}
    updates: list[Update] = []
    empty = np.zeros(0, np.uint32)
    columns = [(empty, empty, empty, empty, np.zeros((0, COLUMNS)), empty, empty)]
    for chunk in chunks:
        sites += chunk.sites
        updates += chunk.updates
        own = np.array([numbers.setdefault(each, len(numbers)) for each in chunk.details], int)
        columns.append((chunk.site, own[chunk.detail], *chunk[5:]))
    site, detail, digest, counts, sketch, back, views = map(
        np.concatenate, zip(*columns, strict=True)
    )
    edges = np.repeat(np.arange(len(site)), counts) - back
    return Graph(
        sites,
        list(numbers),
        site.tolist(),
        detail.tolist(),
        digest.tolist(),
        sketch,
        [0, *np.cumsum(counts).tolist()],
        edges.tolist(),
        views.tolist(),
        updates,
    )
