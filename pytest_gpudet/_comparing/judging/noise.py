"""Work out, for one of two runs, how much rounding is left in each node's exact value.

Where every op had a float64 equivalent, that is none. Rounding stays in a value that has passed
through code with no exact value, or that comes from an input which was rounded before the run.
"""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE, Index, value_keys
from pytest_gpudet._libraries.nodes import GENERATOR, INEXACT
from pytest_gpudet._libraries.sketches import LENGTH, gap
from pytest_gpudet._recording.graph import ERROR, NOISE, Graph
from pytest_gpudet._values import limits
from pytest_gpudet._values.limits import FLOAT64, MASK

_FLOAT32 = limits.unit("float32")


class Side:
    """One run of a comparison. Its lists have an entry for each node."""

    def __init__(self, graph: Graph, live: Collection[int] | None = None) -> None:
        """Only the `live` nodes can be partners of the other run's."""
        self.graph = graph
        self.keys = value_keys(graph)
        self.live = list(range(len(graph))) if live is None else sorted(live)
        self.first: dict[object, int] = {}  # by key
        for node in self.live:
            self.first.setdefault(self.keys[node], node)
        self.twin = [self.first.get(key, node) for node, key in enumerate(self.keys)]
        """The first node of this run that has the same exact value."""
        self.index = Index(graph, list(self.first.values()))
        norms = np.fmax(graph.sketch[:, LENGTH], graph.exact[:, LENGTH])
        self.norm: list[float] = np.nan_to_num(norms).tolist()
        self.error: list[float] = graph.measures[:, ERROR].tolist()
        self._units = _units(graph)
        self.unit: list[float] = self._units.tolist()
        ops = [
            ((x.place.op or "").rstrip("_") if x.role != "line" else x.form, x.output)
            for x in graph.sites
        ]
        by_site = [op if op[0] else x.role for op, x in zip(ops, graph.sites, strict=True)]
        self.op = [by_site[site] for site in graph.site]
        """Equal for two nodes that were computed in the same way."""

        # Filled in by `measure_against`:
        self.precision = [0.0] * len(graph)  # the unit of the coarsest rounding on its way
        self.noise = [FLOAT64] * len(graph)  # the same, of those that its exact value has had too
        self.dropped = [0.0] * len(graph)  # the largest own error that its exact value took over
        self.gain = [0.0] * len(graph)  # its own error in roundings: the run's sensitivity there
        self.escaped = 0.0  # the largest own error of a number that went to Python

    def measure_against(self, other: "Side") -> None:
        """A node that the other run has too, to the last bit, has no noise that could matter."""
        graph, units = self.graph, self._units
        error, own = graph.measures[:, [ERROR, NOISE]].astype(float).T
        is_lone = np.array([key not in other.first for key in self.keys], bool)
        is_inexact, into_lone = is_lone & (own == INEXACT), is_lone[graph.links[0]]
        # A number that leaves as its exact value, as in a steered run, has shed the run's rounding.
        has_shed = [x.role == "number" and not x.bits and graph.is_exact for x in graph.sites]
        is_shed = graph.by_site(has_shed, bool)
        is_rounded = (error != 0) | (own != 0)
        precision = graph.spread(np.where(is_rounded, units, 0.0), ~is_shed[graph.links[0]])
        dropped = np.where(is_inexact, np.maximum(self._summed(), graph.largest_input(error)), 0.0)
        self.precision = precision.tolist()
        self.gain = (error / np.where(precision > 0, precision, np.inf)).tolist()
        self.dropped = graph.spread(dropped, into_lone).tolist()

        own = np.where(is_inexact, np.maximum(precision, graph.largest_input(units)), own)
        noise = np.where(is_lone, np.maximum(own, FLOAT64), FLOAT64)
        is_source = is_lone & ~is_inexact & (graph.input_counts == 0)
        # These are taken in their order, since an input can only come from an earlier number.
        for node in np.flatnonzero(is_source | graph.has_role("number")).tolist():
            if is_source[node]:
                noise[node] = max(own[node], self._of_input(node, other))
            for each in graph.inputs(node)[:1]:
                left = self.error[node if is_shed[node] else each]
                self.escaped = max(self.escaped, left, self.dropped[each])
        self.noise = graph.spread(noise, into_lone).tolist()

    def _summed(self) -> Any:
        """Rounding errors add up as a random walk, if each element of a node is a sum of terms."""
        sizes = self.graph.sizes
        terms = self.graph.largest_input(sizes) / np.maximum(sizes, 1)
        return np.minimum(self._units, _FLOAT32) * np.sqrt(terms) / limits.MARGIN

    def _of_input(self, node: int, other: "Side") -> float:
        """Returns the noise of an input that the other run lacks, which it may have unrounded."""
        graph, unit = self.graph, self.unit[node]
        if not unit or not self.is_input[node] or self.error[node]:  # it has the other's value
            return FLOAT64
        if (same := other.graph.latest.get(graph.digest[node])) is not None:
            return max(unit, other.error[same])  # it was saved or passed on without its exact value
        row, size = graph.exact[node].tolist(), graph.size[node]
        near, apart = other.index.nearest(row, size, self.norm[node] / 2, node)
        if near != NONE and apart < self.norm[node] / 2:
            coarser = max(unit, other.unit[near])
            is_cast = unit != other.unit[near] or other.error[near] > 0
            if is_cast and apart <= coarser * self.norm[node]:
                return coarser
            if self.escaped and apart <= limits.MARGIN * self.escaped * self.norm[node]:
                return self.escaped  # Python may have made it of rounded numbers
            if apart > limits.CLOSE * self.norm[node]:
                return FLOAT64  # it is another array
        elif unit > min(other.input_units, default=1.0):  # cast, and laid out in another way
            return unit if unit not in other.input_units else FLOAT64
        return max(min(unit, _FLOAT32), FLOAT64)  # two formulas for a constant round differently

    @cached_property
    def is_input(self) -> list[bool]:
        """Whether each node was given to the run or drawn at random, as against computed."""
        graph = self.graph
        is_drawn = [any(name == GENERATOR for name, _ in x.arguments) for x in graph.details]
        is_source = graph.by_detail(is_drawn, bool) | graph.has_role("given", "weight", "unseen")
        return _flags(is_source & (graph.input_counts == 0))

    @cached_property
    def is_exact(self) -> list[bool]:
        """Whether each node's own error was measured all the way, in float32 at least."""
        graph, (readers, inputs) = self.graph, self.graph.links
        own, is_noisy = graph.measures[:, NOISE].astype(float), np.array(self.noise) > FLOAT64
        is_own_exact = np.where(own == INEXACT, self._units <= FLOAT64, own < limits.CLOSE)
        is_shared = ~is_noisy & (graph.measures[:, ERROR] > 0)
        is_lost = graph.spread(~is_own_exact & ~is_shared, ~is_shared[readers] & is_noisy[inputs])
        return _flags(~is_lost)

    @cached_property
    def input_units(self) -> set[float]:
        """The precisions of the inputs that hold most of the run's data."""
        sizes: dict[float, int] = {}
        for node in np.flatnonzero(self.is_input).tolist():
            sizes[self.unit[node]] = sizes.get(self.unit[node], 0) + self.graph.size[node]
        sizes.pop(0.0, None)
        return {unit for unit, size in sizes.items() if size * limits.MARGIN >= max(sizes.values())}

    @cached_property
    def is_constant(self) -> list[bool]:
        """Whether each node owes nothing to floating-point data, as a mask or a count does."""
        is_data = np.array(self.is_input, bool) & (self._units > 0) & (self.graph.sizes > 1)
        return _flags(~self.graph.spread(is_data))

    def is_swamped(self, node: int) -> bool:
        """Tells whether a mask has made a node so large that it hides the other elements."""
        graph = self.graph
        if (size := self.norm[node] / math.sqrt(graph.size[node] or 1)) <= MASK:
            return False
        sizes = (graph.root_mean_square(each) for each in graph.inputs(node) if self.unit[each])
        return any(0 < MASK * each < size for each in sizes)


def _units(graph: Graph) -> Any:
    """Returns the unit of each node's dtype, or of the fewer bits that its op computed with."""
    units = graph.by_detail([limits.unit(each.dtype) for each in graph.details], float)
    bits = graph.by_site([each.bits for each in graph.sites], float)
    return np.where((units > 0) & (bits > 0), 2.0**-bits, units)


def _flags(array: Any) -> list[bool]:
    found: list[bool] = array.tolist()
    return found


def sides_of(
    here: Graph, there: Graph, live: tuple[Collection[int], Collection[int]] | None = None
) -> tuple[Side, Side]:
    a, b = Side(here, live and live[0]), Side(there, live and live[1])
    a.measure_against(b)
    b.measure_against(a)
    return a, b


def distance(a: Side, node: int, b: Side, other: int) -> float:
    """Returns the relative distance between two nodes' exact values. NaN if it is not known."""
    if a.keys[node] == b.keys[other]:
        return 0.0
    if a.graph.size[node] != b.graph.size[other]:
        return math.nan
    apart = gap(a.graph.exact[node].tolist(), b.graph.exact[other].tolist())
    return apart / (max(a.norm[node], b.norm[other]) or 1.0)


def tolerance(a: Side, node: int, b: Side, other: int) -> float:
    """Returns the distance between two nodes' exact values that rounding explains."""
    if not (a.unit[node] or b.unit[other]):
        return limits.tolerance(FLOAT64, 0.0, a.graph.size[node])
    noise = max(a.noise[node], b.noise[other])
    error = max(noise * max(a.gain[node], b.gain[other]), a.dropped[node], b.dropped[other])
    return limits.tolerance(noise, error, a.graph.size[node])
