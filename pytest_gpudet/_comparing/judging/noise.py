"""Work out, for one of two runs, how much rounding is left in each node's exact value.

Where every op had a float64 equivalent, that is none. Rounding stays in a value that has passed
through code with no exact value, or that comes from an input which was rounded before the run.
"""

import math
from collections.abc import Container
from functools import cached_property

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

    def __init__(self, graph: Graph, live: Container[int] | None = None) -> None:
        """Only the `live` nodes can be partners of the other run's."""
        self.graph = graph
        self.keys = value_keys(graph)
        self.first: dict[object, int] = {}  # by key
        self.live = [node for node in range(len(graph)) if live is None or node in live]
        for node in self.live:
            self.first.setdefault(self.keys[node], node)
        self.twin = [self.first.get(key, node) for node, key in enumerate(self.keys)]
        """The first node of this run that has the same exact value."""
        self.index = Index(graph, list(self.first.values()))
        norms = np.fmax(graph.sketch[:, LENGTH], graph.exact[:, LENGTH])
        self.norm: list[float] = np.nan_to_num(norms).tolist()
        self.error: list[float] = graph.measures[:, ERROR].tolist()
        pairs = list(zip(graph.site, graph.detail, strict=True))
        units = {
            x: limits.unit(graph.details[x[1]].dtype, graph.sites[x[0]].bits) for x in set(pairs)
        }
        self.unit = [units[each] for each in pairs]
        ops = [
            ((x.place.op or "").rstrip("_") if x.role != "line" else x.form, x.output)
            for x in graph.sites
        ]
        self.op = [ops[site] if ops[site][0] else graph.sites[site].role for site in graph.site]
        """Equal for two nodes that were computed in the same way."""

        # Filled in by `measure_against`:
        self.precision = [0.0] * len(graph)  # the unit of the coarsest rounding on its way
        self.noise = [FLOAT64] * len(graph)  # the same, of those that its exact value has had too
        self.dropped = [0.0] * len(graph)  # the largest own error that its exact value took over
        self.escaped = 0.0  # the largest own error of a number that went to Python

    def measure_against(self, other: "Side") -> None:
        """A node that the other run has too, to the last bit, has no noise that could matter."""
        graph, unit, error = self.graph, self.unit, self.error
        precision, noise, dropped = self.precision, self.noise, self.dropped
        for node, own in enumerate(graph.measures[:, NOISE].tolist()):
            inputs = graph.inputs(node)
            coarsest = max([precision[each] for each in inputs], default=0.0)
            precision[node] = max(coarsest, unit[node]) if error[node] or own else coarsest
            if graph.site_of(node).role == "number" and inputs:
                self.escaped = max(self.escaped, error[inputs[0]], dropped[inputs[0]])
            if self.keys[node] in other.first:
                continue
            if not inputs and own != INEXACT:
                noise[node] = max(own, self._of_input(node, other))
                continue
            noise[node] = max([FLOAT64, own, *(noise[each] for each in inputs)])
            dropped[node] = max([dropped[each] for each in inputs], default=0.0)
            if own == INEXACT:
                noise[node] = max([noise[node], precision[node], *(unit[each] for each in inputs)])
                # Rounding errors add up as a random walk, in a sum of so many terms.
                terms = max([graph.size[each] for each in inputs], default=0) / max(
                    graph.size[node], 1
                )
                summed = min(unit[node], _FLOAT32) * math.sqrt(terms) / limits.MARGIN
                dropped[node] = max([dropped[node], summed, *(error[each] for each in inputs)])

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
        is_given = [x.role in ("given", "weight", "unseen") for x in graph.sites]
        return [
            (is_drawn[graph.detail[n]] or is_given[graph.site[n]]) and not graph.inputs(n)
            for n in range(len(graph))
        ]

    @cached_property
    def is_exact(self) -> list[bool]:
        """Whether each node's own error was measured all the way, in float32 at least."""
        found: list[bool] = []
        for node, own in enumerate(self.graph.measures[:, NOISE].tolist()):
            noise = self.unit[node] if own == INEXACT else own
            is_own_exact = noise <= FLOAT64 or (own != INEXACT and noise < limits.CLOSE)
            is_shared = self.noise[node] <= FLOAT64 and self.error[node] > 0
            found.append(
                is_shared
                or (
                    is_own_exact
                    and all(found[x] or self.noise[x] <= FLOAT64 for x in self.graph.inputs(node))
                )
            )
        return found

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
        found: list[bool] = []
        for node in range(len(self.graph)):
            is_data = self.is_input[node] and self.unit[node] > 0 and self.graph.size[node] > 1
            found.append(not is_data and all(found[each] for each in self.graph.inputs(node)))
        return found

    def is_swamped(self, node: int) -> bool:
        """Tells whether a mask has made a node so large that it hides the other elements."""
        graph = self.graph
        if (size := self.norm[node] / math.sqrt(graph.size[node] or 1)) <= MASK:
            return False
        sizes = (graph.root_mean_square(each) for each in graph.inputs(node) if self.unit[each])
        return any(0 < MASK * each < size for each in sizes)

    def gain(self, node: int) -> float:
        """Returns its own error in units of one rounding: the run's sensitivity there."""
        return self.error[node] / self.precision[node] if self.precision[node] else 0.0


def sides_of(
    here: Graph, there: Graph, live: tuple[Container[int], Container[int]] | None = None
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
    error = max(noise * max(a.gain(node), b.gain(other)), a.dropped[node], b.dropped[other])
    return limits.tolerance(noise, error, a.graph.size[node])
