"""Join the graphs of a run's ranks into one, in which data flows through the collectives.

The ranks can then be treated like the micro-batches of one process, and a DTensor's shards like a
single array.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple, get_args

import numpy as np
import xxhash

from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.digests import digest_of
from pytest_gpudet._libraries.nodes import EXCHANGE, SHARDS, Edge, Update
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._libraries.sketches import LENGTH, ODD
from pytest_gpudet._recording.graph import ERROR, Detail, Ending, Graph, Output

TABLES = ("before", "state", "after", "gradients")  # the fields of `Update` that name nodes
LEFT_OUT = -1  # the number of a node that the joined graph omits


class Joined(NamedTuple):
    graph: Graph  # It has the nodes of all ranks, but its results are not selected yet.
    outputs: list[list[Output]]  # This list and the next two are indexed by rank.
    updates: list[list[Update]]
    numbers: list[Sequence[int]]  # These map a rank's own node numbers to those in `graph`.


def joined(graphs: Sequence[Graph]) -> Joined:
    [first, *others] = graphs
    if not others and all(site.role != "shard" for site in first.sites):
        return Joined(first, [list(first.outputs)], [list(first.updates)], [range(len(first))])
    return _Join(graphs).result()


def combined_digest(digests: Sequence[int]) -> int:
    return xxhash.xxh3_64_intdigest(np.array(digests, np.uint64).tobytes())


def combined_measures(graph: Graph, nodes: Sequence[int]) -> Any:
    """Return the rounding errors of a whole array, given the nodes of its shards."""
    found, norms = graph.measures[nodes].max(0), np.nan_to_num(graph.sketch[nodes, LENGTH])
    found[ERROR] = math.hypot(*graph.measures[nodes, ERROR] * norms) / (math.hypot(*norms) or 1.0)
    return found


class _Join:
    """Concatenates the ranks' graphs. `result` then sorts the nodes topologically."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._graphs, self._firsts = graphs, [0, *accumulate(map(len, graphs))]
        self._all = _side_by_side(graphs, self._firsts)
        self._edges: dict[int, list[Edge]] = {}  # These replace a node's recorded inputs.
        self._whole: dict[int, int] = {}  # This maps each shard to the node of its whole array.
        self._elements: dict[int, Output] = {}  # These are the merged arrays that are results.
        self._connect()
        self._merge_shards()

    def _edges_of(self, node: int) -> list[Edge]:
        return self._edges[node] if node in self._edges else self._all.edges_of(node)

    def _having(self, role: str) -> list[int]:
        has_role = np.array([site.role == role for site in self._all.sites], bool)
        nodes: list[int] = np.flatnonzero(has_role[self._all.site]).tolist()
        return nodes

    def _connect(self) -> None:
        graph, sent = self._all, defaultdict(list)
        for node in self._having("sent"):
            sent[graph.detail_of(node).arguments[0]].append((node, 0))
        for node in self._having("received"):
            if keys := graph.detail_of(node).arguments:  # a trace of format 1 has none
                kept = (x for x in self._edges_of(node) if graph.site_of(x[0]).role != "sent")
                self._edges[node] = [*kept, *chain.from_iterable(sent[key] for key in keys)]

    def _merge_shards(self) -> None:
        """Merge each array's shards into the first of them, provided that none is missing."""
        graph, groups = self._all, defaultdict[object, dict[int, Output | None]](dict)
        for first, own in zip(self._firsts, self._graphs, strict=False):
            for name, node, output in _named_nodes(own):
                if own.site_of(node).role == "shard":
                    groups[name, own.detail_of(node)][first + node] = output
        self._whole = dict.fromkeys(self._having("shard"), LEFT_OUT)
        for shards in groups.values():
            whole, *_ = nodes = list(shards)
            if len(nodes) != dict(graph.detail_of(whole).arguments)[SHARDS]:
                continue
            self._whole |= dict.fromkeys(nodes, whole)
            self._edges[whole] = [edge for each in nodes for edge in self._edges_of(each)]
            graph.measures[whole] = combined_measures(graph, nodes)
            for sketches in graph.sketch, graph.exact:
                norm = math.hypot(*sketches[nodes, LENGTH])
                sketches[whole] = sketches[nodes].sum(0)
                sketches[whole, [LENGTH, ODD]] = norm, sketches[whole, ODD] % 2**24
            if len(nodes) > 1:
                graph.digest[whole] = combined_digest([graph.digest[each] for each in nodes])
            if outputs := [x for x in shards.values() if x is not None and x.real is not None]:
                self._elements[whole] = _sum_of(outputs)
                graph.digest[whole] = self._elements[whole].digest

    def _order(self) -> tuple[list[int], list[int]]:
        """Return the nodes sorted by step and then topologically, and where each step ends."""
        positions, placed, ends = self._firsts[:-1], list[int](), []
        is_placed = [False] * len(self._all)

        def advance(rank: int, end: int, *, is_forced: bool = False) -> bool:
            """Place a rank's nodes up to its next collective, so that the ranks alternate."""
            start = node = positions[rank]
            while node < end and (node == start or node not in self._edges):
                if not all(is_placed[x] for x, _ in self._edges.get(node, ())):
                    if not is_forced:
                        break
                    self._edges[node] = [x for x in self._edges[node] if is_placed[x[0]]]
                if self._whole.get(node, node) == node:
                    placed.append(node)
                is_placed[node] = True
                node += 1
            positions[rank] = node
            return node > start

        steps = max(len(each.updates) for each in self._graphs)
        for step in range(steps + 1):
            limits = {
                rank: self._firsts[rank] + [*own.ends[step : step + 1], len(own)][0]
                for rank, own in enumerate(self._graphs)
            }
            due = [n for n, own in enumerate(self._graphs) if step < len(own.ends) or step == steps]
            while late := [rank for rank in due if positions[rank] < limits[rank]]:
                if not sum(advance(rank, end) for rank, end in limits.items()):
                    advance(late[0], limits[late[0]], is_forced=True)  # break a deadlock
            ends.append(len(placed))
        return placed, ends[:-1]

    def result(self) -> Joined:
        (order, ends), graph = self._order(), self._all
        places = np.full(len(graph), LEFT_OUT)
        places[order] = range(len(order))
        for shard, whole in self._whole.items():
            places[shard] = LEFT_OUT if whole == LEFT_OUT else places[whole]
        new = places.tolist()
        edges = [[(new[x], view) for x, view in self._edges_of(n) if new[x] >= 0] for n in order]
        rows = [graph.rows[:0] if n in self._whole else graph.rows_of(n) for n in order]
        sites = [x._replace(role="view") if x.role in ("sent", "shard") else x for x in graph.sites]
        details = list(map(_without_keys, graph.details))
        graph = replace(graph.rebuilt(order, edges, rows), sites=sites, details=details)
        found = Joined(graph, [], [], [])
        for first, own in zip(self._firsts, self._graphs, strict=False):
            found.numbers.append(numbers := new[first : first + len(own)])
            outputs = [self._output(each, first, numbers) for each in own.outputs]
            found.outputs.append([each for each in outputs if each.node != LEFT_OUT])
            found.updates.append(
                [_moved(*x, numbers) for x in zip(own.updates, ends, strict=False)]
            )
            if any(each.node == LEFT_OUT and each.standing == "given" for each in outputs):
                graph = replace(graph, hidden_by=graph.hidden_by | {UNFOLLOWED})
        return found._replace(graph=graph)

    def _output(self, output: Output, first: int, numbers: Sequence[int]) -> Output:
        if output.node is None:
            return output
        if (whole := self._whole.get(first + output.node, LEFT_OUT)) != LEFT_OUT:
            output = self._elements.get(whole, output)._replace(node=output.node, sketch=None)
            output = output._replace(digest=self._all.digest[whole])
        return output._replace(node=numbers[output.node or 0])


def _side_by_side(graphs: Sequence[Graph], firsts: Sequence[int]) -> Graph:
    sites = [0, *accumulate(len(each.sites) for each in graphs)]
    details = [0, *accumulate(len(each.details) for each in graphs)]

    def shifted(column: str, offsets: Sequence[int]) -> list[int]:
        return [
            n + x for own, n in zip(graphs, offsets, strict=False) for x in getattr(own, column)
        ]

    def starts(column: str) -> list[int]:
        counts = np.concatenate([np.diff(getattr(own, column)) for own in graphs])
        return [0, *np.cumsum(counts).tolist()]

    return replace(
        graphs[0],
        sites=[x._replace(rank=rank) for rank, own in enumerate(graphs) for x in own.sites],
        details=[x for own in graphs for x in own.details],
        site=shifted("site", sites),
        detail=shifted("detail", details),
        digest=[x for own in graphs for x in own.digest],
        sketch=np.concatenate([own.sketch for own in graphs]),
        exact=np.concatenate([own.exact for own in graphs]),
        measures=np.concatenate([own.measures for own in graphs]),
        starts=starts("starts"),
        edges=shifted("edges", firsts),
        views=[x for own in graphs for x in own.views],
        row_starts=starts("row_starts"),
        rows=np.concatenate([own.rows for own in graphs]),
        updates=(),
        outputs=(),
        is_exact=all(own.is_exact for own in graphs),
        ending=max((own.ending for own in graphs), key=get_args(Ending).index),
        hidden_by=frozenset(x for own in graphs for x in own.hidden_by),
    )


def _named_nodes(graph: Graph) -> Iterator[tuple[object, int, Output | None]]:
    """Yield the nodes that may be results, each with a name that is the same on every rank."""
    yield from ((x.name, x.node, x) for x in graph.outputs if x.node is not None)
    for step, update in enumerate(graph.updates):
        for table in TABLES:
            yield from (
                ((step, table, name), x, None) for name, x in getattr(update, table).items()
            )


def _sum_of(shards: Sequence[Output]) -> Output:
    first = shards[0]
    real, exact = first.real.copy(), first.exact.copy()
    for each in shards[1:]:
        real += each.real
        exact += each.exact
    bits = (real.view(np.uint32) >> 16).astype(np.uint16) if first.dtype == "bfloat16" else real
    return first._replace(real=real, exact=exact, digest=digest_of(Raw(first.dtype, (), bits)))


def _without_keys(detail: Detail) -> Detail:
    is_for_joining = detail.arguments and detail.arguments[0][0] in (EXCHANGE, SHARDS)
    return detail._replace(arguments=()) if is_for_joining else detail


def _moved(update: Update, end: int, numbers: Sequence[int]) -> Update:
    def moved(table: Mapping[str, int]) -> Any:
        return {name: numbers[x] for name, x in table.items() if numbers[x] != LEFT_OUT}

    return update._replace(end=end, **{name: moved(getattr(update, name)) for name in TABLES})
