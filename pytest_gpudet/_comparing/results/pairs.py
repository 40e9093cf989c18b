"""Two results that stand for each other, one from each run."""

from typing import NamedTuple

from pytest_gpudet._libraries.digests import element_type
from pytest_gpudet._recording.graph import Graph, Output


class Pair(NamedTuple):
    here: Output
    there: Output

    @property
    def name(self) -> str:
        return self.here.name

    @property
    def has_one_shape(self) -> bool:
        return self.here.shape == self.there.shape

    @property
    def is_same(self) -> bool:
        dtypes = {element_type(each.dtype) for each in self}
        return self.here.digest == self.there.digest and self.has_one_shape and len(dtypes) == 1

    def swapped(self) -> "Pair":
        return Pair(self.there, self.here)


def on_rank(name: str, rank: int) -> str:
    """Names one rank's copy of a result."""
    return f"{name} on rank {rank}" if rank else name


def output_at(graph: Graph, name: str, node: int) -> Output:
    dtype, shape, _ = graph.detail_of(node)
    return Output(name, dtype, shape, graph.digest[node], None, node=node)


def of_nodes(here: Graph, node: int, there: Graph, other: int, name: str) -> Pair:
    """A node's shape is that in which it was first seen, and so only its size counts."""
    mine, theirs = output_at(here, name, node), output_at(there, name, other)
    return Pair(
        mine, theirs._replace(shape=mine.shape) if here.size[node] == there.size[other] else theirs
    )


def is_made_after(graph: Graph, node: int | None, end: int) -> bool:
    """A view gets its node only when it is taken as a value, so its base decides."""
    while node is not None and graph.site_of(node).role == "view" and graph.inputs(node):
        node = max(graph.inputs(node))
    return node is not None and node >= end
