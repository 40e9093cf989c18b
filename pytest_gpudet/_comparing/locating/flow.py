"""Follow the data flow of one run: through its copies, along its stages, and by source line."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._libraries.nodes import Role
from pytest_gpudet._libraries.sketches import LENGTH, TOTAL

FORWARD, BACKWARD, AFTERWARDS = range(3)
_MOVES: tuple[Role, ...] = ("copy", "view", "write", "number", "sent", "shard")


def _pairs(one: Any, other: Any) -> list[Any]:
    """Zips two arrays. Equal pairs share a tuple, which spares the garbage collector."""
    return list(map(cache(tuple), zip(one.tolist(), other.tolist(), strict=True)))


class Flow:
    def __init__(self, side: Side, step: int) -> None:
        """`step` is the first that the other run has too. What came before it is taken as given."""
        self.side, self.graph = side, side.graph
        self._step, self.first = step, self.graph.ends[step - 1] if step else 0

    @cached_property
    def stage(self) -> list[tuple[int, str | None]]:
        """The optimizer step of each node, and its phase unless that is the forward pass."""
        graph = self.graph
        phases = [x.place.phase if x.place.phase != "forward" else None for x in graph.sites]
        return _pairs(graph.steps, graph.by_site(phases, object))

    def level(self, node: int) -> tuple[int, int]:
        """Orders the stages of a run: by step, and then forward, backward and what follows."""
        return self._levels[node]

    @cached_property
    def _levels(self) -> list[tuple[int, int]]:
        graph, steps, (readers, inputs) = self.graph, self.graph.steps, self.graph.links
        phases = graph.by_site([each.place.phase for each in graph.sites], object)
        is_backward = phases == "backward"
        is_after = np.zeros(len(graph), bool)  # it reads backward, and only its own step
        is_after[readers[is_backward[inputs]]] = True
        is_after[readers[steps[inputs] != steps[readers]]] = False
        levels = np.where(is_after | (phases == "optimizer"), AFTERWARDS, FORWARD)
        levels[is_backward] = BACKWARD
        return _pairs(steps - self._step, levels)

    @cached_property
    def height(self) -> list[int]:
        """The longest chain of ops on floating-point data that leads to each node."""
        found, inputs, is_copy = [0] * len(self.graph), self.graph.all_inputs, self._copies
        for node in filter(self.side.unit.__getitem__, self.side.live):
            before = max(map(found.__getitem__, inputs[node])) if inputs[node] else 0
            found[node] = before + (not is_copy[node])
        return found

    def is_copy(self, node: int) -> bool:
        return self._copies[node]

    @cached_property
    def _copies(self) -> list[bool]:
        """An op that gives its only input back is a copy too, unless a number made it do so."""
        graph, twin, (readers, inputs) = self.graph, np.array(self.side.twin), self.graph.links
        found: list[bool] = graph.has_role(*_MOVES).tolist()
        repeats = readers[(graph.input_counts[readers] == 1) & (twin[readers] == twin[inputs])]
        for node in repeats.tolist():
            found[node] = found[node] or len(self.call(node)) == 1
        return found

    def source(self, node: int) -> int:
        """Returns the node of which this is a copy, a cast or a view."""
        while self.is_copy(node) and len(inputs := self.graph.inputs(node)) == 1:
            node = inputs[0]
        return node

    def users(self, node: int) -> Iterator[int]:
        """Yields the ops that read a node or a copy of it."""
        waiting = [node]
        for copy in waiting:
            for each in self.graph.readers[copy]:
                if self.is_copy(each):
                    waiting.append(each)
                elif self.graph.site_of(each).role != "part":
                    yield each

    def weights(self, node: int) -> set[object]:
        """Identifies the weights that an op reads, each with the part of it that is read.

        Weights that are equal, as those of new norms are, are told apart by their names.
        """
        graph, on, found = self.graph, self.graph.site_of(node).on, set[object]()
        for each, view in zip(graph.inputs(node), graph.views_of(node), strict=True):
            role = graph.site_of(weight := self.source(each)).role
            if role == "weight" or (role == "given" and on):
                is_flat = np.isclose(
                    graph.exact[weight, TOTAL] ** 2,
                    graph.size[weight] * graph.exact[weight, LENGTH] ** 2,
                    atol=0,
                )
                found.add((self.side.keys[weight], view, on if is_flat else ""))
        return found

    def written(self, node: int) -> list[int]:
        """Returns what an array holds after writes to its parts, without what they replaced."""
        parts: dict[int, int] = {}
        while self.graph.site_of(node).role == "write" and (inputs := self.graph.inputs(node)):
            parts.setdefault(self.graph.views_of(node)[-1], inputs[-1])
            node = inputs[0]
        return [*parts.values()]

    def parts(self, node: int) -> list[int]:
        """Returns the values that a fused op computed on its way, if those were recorded."""
        graph, place = self.graph, self.graph.site_of(node).place
        own = takewhile(lambda x: graph.site_of(x).place == place, range(node + 1, len(graph)))
        parts = (each for each in own if graph.site_of(each).role == "part")
        return [each for each in parts if graph.inputs(each) == graph.inputs(node)]

    @cached_property
    def twins(self) -> dict[int, tuple[int, ...]]:
        """The nodes that have each exact value, by the first of them."""
        found = defaultdict(list)
        for node in self.side.live:
            found[self.side.twin[node]].append(node)
        return defaultdict(tuple, zip(found, map(tuple, found.values()), strict=True))

    def call(self, node: int) -> tuple[object, ...]:
        """Returns a node's op, and the floating-point numbers that it was given."""
        numbers = (x for _, x in self.graph.detail_of(node).arguments if type(x) is float)
        return self.side.op[node], *numbers

    def spot(self, node: int) -> object:
        """Is equal for two nodes that the same source line makes with the same op, in any run."""
        place = self.graph.site_of(node).place
        return self.side.op[node], place.stack[-1:], place.module, place.phase

    def line(self, node: int) -> object:
        """Is like `spot`, for code that one run calls from a module and the other does not."""
        place = self.graph.site_of(node).place
        return self.side.op[node], place.stack[-1:], place.phase

    @cached_property
    def spots(self) -> dict[object, list[int]]:
        """The ops of each spot, in their order. An input has the place of its first reader."""
        found: dict[object, list[int]] = defaultdict(list)
        graph, by_site = self.graph, dict[int, list[int]]()
        is_given = graph.has_role("given", "weight").tolist()
        for node in self.side.live:
            if node >= self.first and not is_given[node]:
                if (site := graph.site[node]) not in by_site:
                    by_site[site] = found[self.spot(node)]
                by_site[site].append(node)
        return dict(found)

    def executes(self, spot: object) -> bool:
        """Tells whether a run has an op at a spot, even if it throws the result away."""
        return spot in self._executed

    @cached_property
    def _executed(self) -> set[object]:
        nodes = dict(zip(self.graph.site, range(len(self.graph)), strict=True)).values()
        return {
            self.spot(x) for x in nodes if self.graph.site_of(x).role not in ("given", "weight")
        }

    def in_turn(self, node: int, other: "Flow") -> int | None:
        """Returns the same execution of a node's op, if the other run executes that as often."""
        mine, theirs = (run.spots.get(self.spot(node), []) for run in (self, other))
        turn = bisect_left(mine, node)
        return (
            theirs[turn] if len(mine) == len(theirs) and mine[turn : turn + 1] == [node] else None
        )

    def detaches(self) -> dict[str | None, int]:
        """Returns the first `detach` of each line, unless it merely serves to log a value."""
        graph, found = self.graph, dict[str | None, int]()
        nodes = [x for x in range(self.first, len(graph)) if graph.site_of(x).role == "detach"]
        backward = (x for x in self.side.live if self.stage[x][1] == "backward")
        read = graph.ancestors(backward) if nodes else set()
        for node in nodes:
            later = (x for each in graph.inputs(node) for x in graph.readers[each] if x > node)
            if any(each in read and self.stage[each] == self.stage[node] for each in later):
                found.setdefault(graph.site_of(node).place.where, node)
        return found
