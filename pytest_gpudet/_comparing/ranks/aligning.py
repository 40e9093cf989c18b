"""Pair the results of two runs by name, however each run shards them among its ranks.

Each rank's replica of a result is compared separately. An array that is sharded by hand counts as
one result. Only its norm and sum are compared, since the position of each shard is unknown.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from pytest_gpudet._comparing.ranks.joining import (
    TABLES,
    Joined,
    combined_digest,
    combined_measures,
)
from pytest_gpudet._comparing.results.pairs import is_made_after, on_rank, output_at
from pytest_gpudet._libraries.nodes import Site, Update
from pytest_gpudet._libraries.sketches import LENGTH, ODD, SUMS, TOTAL, significand_bits
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.graph import NO_DIGEST, Detail, Graph, Output
from pytest_gpudet._values.phrases import some

_Held: TypeAlias = list[tuple[int, Output]]  # each rank's replica or shard of one result
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")
_SHOWN = 3


def aligned(here: Joined, there: Joined) -> tuple[Graph, Graph, list[str]]:
    """Return both graphs with paired results, and remarks on what is not fully compared."""
    if len(here.outputs) == len(there.outputs) == 1:
        return rank_by_rank(here), rank_by_rank(there), []
    a, b = _Results(here), _Results(there)
    graphs, remarks = (a.against(b), b.against(a)), []
    if a.split:
        names = some(list(a.split), _SHOWN)
        remarks.append(f"Split among the ranks, and compared by norm and sum: {names}.")
    if left_out := a.left_out | b.left_out:
        names = some(list(left_out), _SHOWN)
        remarks.append(f"Different on each rank, and not compared: {names}.")
    return *graphs, remarks


def rank_by_rank(run: Joined) -> Graph:
    """Return the graph with each rank's results, to compare with a run on the same ranks."""
    outputs = [
        x._replace(name=on_rank(x.name, n)) for n, own in enumerate(run.outputs) for x in own
    ]
    updates = []
    for step in range(max(map(len, run.updates))):
        taken = _taken(run, step)
        tables: dict[str, Any] = {
            table: {on_rank(k, n): x for n, own in taken for k, x in getattr(own, table).items()}
            for table in TABLES
        }
        updates.append(taken[0][1]._replace(**tables))
    return replace(run.graph, outputs=outputs, updates=updates)


class _Results:
    """Selects one run's results. Both runs select symmetrically, so their names agree."""

    def __init__(self, run: Joined) -> None:
        self._run, self._graph = run, run.graph
        self._steps = max(map(len, run.updates))
        self._pools: list[tuple[list[int], int]] = []  # an array's shards, and its full size
        self.split: dict[str, None] = {}
        self.left_out: dict[str, None] = {}
        self._outputs: dict[str, _Held] = defaultdict(list)
        for rank, outputs in enumerate(run.outputs):
            for each in outputs:
                digest = each.digest or (each.node is not None and run.graph.digest[each.node])
                self._outputs[each.name].append((rank, each._replace(digest=digest)))

    def against(self, other: "_Results") -> Graph:
        outputs, updates = [], []
        for name, mine in self._outputs.items():
            if not self._is_local(mine, theirs := other._outputs.get(name, []), other):
                outputs += self._chosen(name, mine, theirs, is_padded=False)
        for step in range(self._steps):
            others = _taken(other._run, min(step, other._steps - 1))
            mine_by_table = self._tables(taken := _taken(self._run, step), others)
            theirs_by_table = other._tables(others, taken)
            tables: dict[str, Any] = {
                table: {
                    each.name: each.node
                    for name, mine in mine_by_table[table].items()
                    for each in self._chosen(
                        name, mine, theirs_by_table[table][name], is_padded=True
                    )
                }
                for table in TABLES
            }
            updates.append(taken[0][1]._replace(**tables))
        return replace(_with_pools(self._graph, self._pools), outputs=outputs, updates=updates)

    def _is_local(self, mine: _Held, theirs: _Held, other: "_Results") -> bool:
        """Return True for an unrecorded value that is only one rank's intermediate result."""
        if not theirs or mine[0][1].standing == "given" or _correspond(mine, theirs):
            return False
        # In training, the parameters are the result, and a value such as one rank's loss is not.
        if self._steps and other._steps:
            end, node = self._run.updates[0][-1].end, mine[0][1].node
            if mine[0][1].standing == "checked" or is_made_after(self._graph, node, end):
                self.left_out[mine[0][1].name] = None
            return True
        sides = (self, mine), (other, theirs)
        return any(x.node in run._sent for run, held in sides if _varies(held) for _, x in held)

    @cached_property
    def _sent(self) -> set[int]:
        """The nodes that contributed to the input of a collective."""
        graph = self._graph
        received = (n for n in range(len(graph)) if graph.site_of(n).role == "received")
        return graph.ancestors(each for node in received for each in graph.inputs(node))

    def _tables(
        self, taken: list[tuple[int, Update]], others: list[tuple[int, Update]]
    ) -> dict[str, dict[str, _Held]]:
        """Return the ranks' tensors in one step, by table and by a name that both runs use."""
        tables: dict[str, dict[str, _Held]] = {table: defaultdict(list) for table in TABLES}
        for rank, update in taken:
            rename = _naming(update, [x for _, x in taken], [x for _, x in others])
            for table, held in tables.items():
                for key, node in getattr(update, table).items():
                    what, of, parameter = key.rpartition(" of ")  # as in "gradient of weight"
                    name = what + of + rename(parameter)
                    held[name].append((rank, output_at(self._graph, name, node)))
        return tables

    def _chosen(self, name: str, mine: _Held, theirs: _Held, *, is_padded: bool) -> list[Output]:
        if theirs and (size := _size_of_whole(mine, theirs, is_padded)):
            self._pools.append((nodes := [x.node or 0 for _, x in mine], size))
            self.split |= {} if " of " in name else {name: None}
            node, first = len(self._graph) + len(self._pools) - 1, mine[0][1]
            digest = _digest(self._graph, nodes, size)
            return [Output(name, first.dtype, (size,), digest, None, first.standing, node)]
        ranks = [rank for rank, _ in max(mine, theirs, key=len)]
        return [
            mine[n % len(mine)][1]._replace(name=on_rank(name, n and rank))
            for n, rank in enumerate(ranks)
        ]


def _taken(run: Joined, step: int) -> list[tuple[int, Update]]:
    return [(rank, own[step]) for rank, own in enumerate(run.updates) if 0 <= step < len(own)]


def _naming(own: Update, mine: Sequence[Update], theirs: Sequence[Update]) -> Callable[[str], str]:
    """Return a function that gives each parameter a name that both runs share.

    Parameters are paired by name if possible, and otherwise by order. If their counts differ, they
    are all treated as one array.
    """
    names = [list(dict.fromkeys(_bare(n) for x in run for n in x.after)) for run in (mine, theirs)]
    if not theirs or set(names[0]) == set(names[1]):
        return _bare
    if len({len(each.after) for each in (*mine, *theirs)}) > 1:
        return lambda _: "all the parameters"
    lists = (list(map(_bare, run[0].after)) for run in (mine, theirs))
    best = min(lists, key=lambda x: (sum(name.startswith("parameter ") for name in x), x))
    by_order = dict(zip(own.after, best, strict=True))
    return lambda name: by_order.get(name, name)


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _varies(held: _Held) -> bool:
    return len({each.digest for _, each in held}) > 1


def _shapes(held: _Held) -> list[tuple[int, ...]]:
    return [each.shape for _, each in held]


def _correspond(mine: _Held, theirs: _Held) -> bool:
    """Return True if both runs replicate an array, or both shard it in the same way."""
    if _varies(mine) or _varies(theirs):
        return _varies(mine) and _varies(theirs) and _shapes(mine) == _shapes(theirs)
    return mine[0][1].shape == theirs[0][1].shape


def _size_of_whole(mine: _Held, theirs: _Held, is_padded: bool) -> int:
    """Return the size of the array that the ranks hold shards of, or 0 if they hold replicas."""
    sizes = [list(map(math.prod, _shapes(held))) for held in (mine, theirs)]
    has_pieces = len({*sizes[0], *sizes[1]}) > 1 or (_varies(mine) and _varies(theirs))
    has_several = any(len({rank for rank, _ in held}) < len(held) for held in (mine, theirs))
    if not has_several and (not has_pieces or _correspond(mine, theirs)):
        return 0
    size = min(map(sum, sizes))
    fits = max(map(max, sizes)) <= size and not max(map(sum, sizes)) % (size or 1)
    are_known = all(x.node is not None and x.digest != NO_DIGEST for _, x in (*mine, *theirs))
    return size if are_known and (fits or is_padded) else 0


def _pooled(graph: Graph, sketches: Any, nodes: list[int], size: int) -> list[float]:
    """Return a sketch of several shards that does not depend on the order of their elements."""
    copies = round(sum(graph.size[each] for each in nodes) / size)
    norm = math.hypot(*sketches[nodes, LENGTH]) / math.sqrt(copies)
    total = float(sketches[nodes, TOTAL].sum()) / copies
    # The asinh keeps a large sum from being more sensitive to rounding than the norm is.
    bounded = norm * math.asinh(total / (norm or 1.0))
    return [norm, float(sketches[nodes, ODD].any()), total, *[norm, bounded] * (SUMS // 2)]


def _digest(graph: Graph, nodes: list[int], size: int) -> int:
    """Return a digest for a sharded array.

    Integers are compared by digest, so theirs uses the norm and the sum, which do not depend on how
    the array is sharded.
    """
    if significand_bits(graph.detail_of(nodes[0]).dtype):
        return combined_digest([graph.digest[each] for each in nodes])
    norm, _, total, *_ = _pooled(graph, graph.sketch, nodes, size)
    return hash((float(np.float32(norm)), float(np.float32(total)))) % 2**64


def _with_pools(graph: Graph, pools: Sequence[tuple[list[int], int]]) -> Graph:
    """Return the graph with an extra node for each sharded array, whose inputs are the shards."""
    if not pools:
        return graph
    details = [Detail(graph.detail_of(nodes[0]).dtype, (size,), ()) for nodes, size in pools]
    edges = [node for nodes, _ in pools for node in nodes]
    ends = graph.starts[-1] + np.cumsum([len(nodes) for nodes, _ in pools])
    return replace(
        graph,
        sites=[*graph.sites, Site(Place(None), "view")],
        details=[*graph.details, *details],
        site=graph.site + [len(graph.sites)] * len(pools),
        detail=[*graph.detail, *range(len(graph.details), len(graph.details) + len(pools))],
        digest=graph.digest + [_digest(graph, *each) for each in pools],
        sketch=np.vstack([graph.sketch, *(_pooled(graph, graph.sketch, *x) for x in pools)]),
        exact=np.vstack([graph.exact, *(_pooled(graph, graph.exact, *x) for x in pools)]),
        measures=np.vstack([graph.measures, *(combined_measures(graph, x) for x, _ in pools)]),
        starts=graph.starts + ends.tolist(),
        edges=graph.edges + edges,
        views=graph.views + [0] * len(edges),
        row_starts=graph.row_starts + graph.row_starts[-1:] * len(pools),
    )
