"""A run as a graph of arrays, held in columns, since it may have millions of nodes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from pytest_gpudet._libraries.nodes import INEXACT, Argument, Edge, Role, Site, Update, deepest_line
from pytest_gpudet._libraries.sketches import COLUMNS, LENGTH
from pytest_gpudet._patching.callers import Place

NO_DIGEST = 0  # of a node whose elements could not be read
ERROR, MEAN_ERROR, NOISE, MEASURES = range(4)
"""The columns of `Graph.measures`: a node's own error in L2 and in L1, and its exact value's."""

Ending: TypeAlias = Literal["returned", "failed", "stopped", "crashed"]
"""How a run ended. A check of its own may have failed, or `--steps` may have stopped it."""

Standing: TypeAlias = Literal["given", "checked", "held", "returned"]
"""The user gave a result, it was checked or saved, a variable held it, or a call returned it."""


class Detail(NamedTuple):
    """What may change from one iteration of a site to the next."""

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
    standing: Standing = "given"
    node: int | None = None
    unmasked: list[float] | None = None  # the exact sketch without a mask that swamps the rest

    # Flat NumPy arrays, which are never stored:
    real: Any = None
    exact: Any = None


class Chunk(NamedTuple):
    """Some consecutive nodes. Its sites follow those of earlier chunks; its details are its own."""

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
    exact: Any
    measures: Any
    row_counts: Any
    rows: Any


@dataclass(frozen=True)
class Graph:
    sites: Sequence[Site]
    details: Sequence[Detail]
    site: list[int]  # for each node
    detail: list[int]
    digest: list[int]
    sketch: Any
    exact: Any  # the sketches of the exact values
    measures: Any
    starts: list[int]  # of each node's entries in `edges` and `views`, and then their end
    edges: list[int]
    views: list[int]
    row_starts: list[int]
    rows: Any  # the smallest keys of each node's rows
    updates: Sequence[Update] = ()
    outputs: Sequence[Output] = ()
    is_exact: bool = True  # it was recorded with exact values
    most_rows: int = 0  # that a node keeps
    ending: Ending = "returned"
    hidden_by: frozenset[str] = frozenset()  # what ran ops out of our sight
    versions: Mapping[str, str] = field(default_factory=dict)  # of the libraries that it ran

    def __len__(self) -> int:
        return len(self.site)

    @property
    def is_cut_short(self) -> bool:
        return self.ending in ("stopped", "crashed")

    def inputs(self, node: int) -> list[int]:
        return self.edges[self.starts[node] : self.starts[node + 1]]

    def views_of(self, node: int) -> list[int]:
        return self.views[self.starts[node] : self.starts[node + 1]]

    def edges_of(self, node: int) -> list[Edge]:
        return list(zip(self.inputs(node), self.views_of(node), strict=True))

    def input_name(self, node: int, given: int) -> str:
        names = zip(self.inputs(node), self.site_of(node).names, strict=False)
        return next((name for each, name in names if each == given), "")

    def rows_of(self, node: int) -> Any:
        return self.rows[self.row_starts[node] : self.row_starts[node + 1]]

    def site_of(self, node: int) -> Site:
        return self.sites[self.site[node]]

    def detail_of(self, node: int) -> Detail:
        return self.details[self.detail[node]]

    def step_of(self, node: int) -> int:
        """Returns the number of optimizer steps that had ended when a node was made."""
        return bisect_right(self.ends, node)

    def root_mean_square(self, node: int) -> float:
        return float(self.sketch[node, LENGTH]) / math.sqrt(max(self.size[node], 1))

    def is_in_custom_backward(self, place: Place) -> bool:
        """Such an op's stack has the user's own lines below the forward line that it belongs to."""
        line = deepest_line(place)
        if place.phase != "backward" or place.where is None or line in (None, place.where):
            return False
        own = {(each.place.where or "").rpartition(":")[0] for each in self.sites}
        return str(line).rpartition(":")[0] in own

    def ancestors(
        self, nodes: Iterable[int], is_end: Callable[[int], object] | None = None
    ) -> set[int]:
        """Returns some nodes and all that they were made from, short of those that are ends."""
        waiting = list(reached := set(nodes))
        inputs = self.all_inputs
        for node in waiting:
            for each in inputs[node]:
                if each not in reached and not (is_end and is_end(each)):
                    reached.add(each)
                    waiting.append(each)
        return reached

    def has_role(self, *roles: Role) -> Any:
        """Returns an array with a flag for each node."""
        return self.by_site([each.role in roles for each in self.sites], bool)

    def by_site(self, values: Sequence[Any], dtype: type) -> Any:
        """Turns a value for each site into an array with an entry for each node."""
        return np.array(values, dtype)[self._numbers[0]]

    def by_detail(self, values: Sequence[Any], dtype: type) -> Any:
        return np.array(values, dtype)[self._numbers[1]]

    def largest_input(self, values: Any) -> Any:
        """Returns for each node the largest of its inputs' values, or 0 if that is larger."""
        found, (readers, inputs) = np.zeros_like(values), self.links
        np.maximum.at(found, readers, values[inputs])
        return found

    def spread(self, values: Any, along: Any = slice(None)) -> Any:
        """Returns for each node the largest of its own value and those of its ancestors.

        `along` selects the edges that count.
        """
        found, (readers, inputs) = values.tolist(), self.links
        if len(values) and values.min() < values.max():
            for node, each in zip(readers[along].tolist(), inputs[along].tolist(), strict=True):
                if found[each] > found[node]:
                    found[node] = found[each]
        return np.array(found, values.dtype)

    @cached_property
    def links(self) -> tuple[Any, Any]:
        """Two arrays with an entry for each edge: the node that reads, and the one that is read."""
        return np.repeat(np.arange(len(self)), self.input_counts), np.array(self.edges, int)

    @cached_property
    def call_site(self) -> list[int]:
        """A number for each node's site, whichever lines made the views that it reads."""
        numbers: dict[Site, int] = {}
        sites = [numbers.setdefault(x._replace(views=()), n) for n, x in enumerate(self.sites)]
        return [sites[each] for each in self.site]

    @cached_property
    def input_counts(self) -> Any:
        return np.diff(self.starts)

    @cached_property
    def all_inputs(self) -> list[tuple[int, ...]]:
        """The `inputs` of each node, for a loop over the whole run."""
        return _cut(self.edges, self.starts)

    @cached_property
    def readers(self) -> list[tuple[int, ...]]:
        readers, inputs = self.links
        links = np.sort(inputs * len(self) + readers)
        inputs, readers = np.divmod(links[np.diff(links, prepend=-1) > 0], len(self))
        return _cut(readers.tolist(), np.searchsorted(inputs, np.arange(len(self) + 1)).tolist())

    @cached_property
    def _numbers(self) -> tuple[Any, Any]:
        return np.array(self.site, int), np.array(self.detail, int)

    @cached_property
    def size(self) -> list[int]:
        """The number of elements of each node."""
        sizes = [math.prod(each.shape) for each in self.details]
        return [sizes[each] for each in self.detail]

    @cached_property
    def sizes(self) -> Any:
        """The same as an array of floats."""
        return self.by_detail([math.prod(each.shape) for each in self.details], float)

    @cached_property
    def latest(self) -> dict[int, int]:
        """The last node that has each digest."""
        found = dict(zip(self.digest, range(len(self)), strict=True))
        found.pop(NO_DIGEST, None)
        return found

    @cached_property
    def steps(self) -> Any:
        """An array with `step_of` each node."""
        return np.searchsorted(self.ends, np.arange(len(self)), "right")

    @cached_property
    def ends(self) -> list[int]:
        """The number of nodes at the end of each optimizer step."""
        return [each.end for each in self.updates]

    def without_exact_values(self) -> "Graph":
        """Returns the run as if only its real values had been recorded."""
        measures = np.zeros_like(self.measures)
        measures[~self.has_role("given", "weight"), NOISE] = INEXACT
        outputs = [x._replace(exact=None, unmasked=None) for x in self.outputs]
        return replace(self, exact=self.sketch, measures=measures, outputs=outputs, is_exact=False)

    def ancestry(self, outputs: Sequence[Output]) -> "Graph":
        """Returns the part of the run that some results were made from."""
        wanted = self.ancestors(x.node for x in outputs if x.node is not None)
        places = {self.site_of(node).place for node in wanted}
        for node in range(len(self)):
            if (
                (site := self.site_of(node)).role == "part"
                and site.place in places
                and wanted.issuperset(self.inputs(node))
            ):
                wanted.add(node)
        kept, before = (
            sorted(wanted),
            [*accumulate((n in wanted for n in range(len(self))), initial=0)],
        )

        def within(named: Mapping[str, int]) -> dict[str, int]:
            return {name: before[node] for name, node in named.items() if node in wanted}

        updates = [
            x._replace(
                before=within(x.before),
                state=within(x.state),
                after=within(x.after),
                gradients=within(x.gradients),
                end=before[x.end],
            )
            for x in self.updates
            if any(node in wanted for name, node in x.after.items() if node != x.before.get(name))
        ]
        edges = [[(before[x], view) for x, view in self.edges_of(n)] for n in kept]
        return replace(
            self.rebuilt(kept, edges, [self.rows_of(n) for n in kept]),
            updates=updates,
            outputs=[x if x.node is None else x._replace(node=before[x.node]) for x in outputs],
        )

    def rebuilt(self, nodes: list[int], edges: list[list[Edge]], rows: list[Any]) -> "Graph":
        """Returns a graph of some nodes in a new order, each with the given edges and rows."""
        return replace(
            self,
            site=[self.site[n] for n in nodes],
            detail=[self.detail[n] for n in nodes],
            digest=[self.digest[n] for n in nodes],
            sketch=self.sketch[nodes],
            exact=self.exact[nodes],
            measures=self.measures[nodes],
            starts=[0, *accumulate(map(len, edges))],
            edges=[node for each in edges for node, _ in each],
            views=[view for each in edges for _, view in each],
            row_starts=[0, *accumulate(map(len, rows))],
            rows=np.concatenate([self.rows[:0], *rows]),
        )


def _cut(nodes: list[int], starts: list[int]) -> list[tuple[int, ...]]:
    """Returns tuples, since the garbage collector soon ignores those, and never a list."""
    whole = tuple(nodes)
    return [whole[start:end] for start, end in pairwise(starts)]


def joined(chunks: Iterable[Chunk]) -> Graph:
    sites: list[Site] = []
    numbers: dict[Detail, int] = {}
    updates: list[Update] = []
    empty, sketches = np.zeros(0, np.uint32), np.zeros((0, COLUMNS))
    measures = np.zeros((0, MEASURES), np.float32)
    columns = [(empty,) * 4 + (sketches, empty, empty, sketches, measures, empty, empty)]
    for chunk in chunks:
        sites += chunk.sites
        updates += chunk.updates
        own = np.array([numbers.setdefault(each, len(numbers)) for each in chunk.details], int)
        columns.append((chunk.site, own[chunk.detail], *chunk[5:]))
    whole = Chunk(sites, list(numbers), updates, *map(np.concatenate, zip(*columns, strict=True)))
    edges = np.repeat(np.arange(len(whole.site)), whole.counts) - whole.edges
    return Graph(
        sites,
        whole.details,
        whole.site.tolist(),
        whole.detail.tolist(),
        whole.digest.tolist(),
        whole.sketch,
        whole.exact,
        whole.measures,
        [0, *np.cumsum(whole.counts).tolist()],
        edges.tolist(),
        whole.views.tolist(),
        [0, *np.cumsum(whole.row_counts).tolist()],
        whole.rows,
        updates,
    )
