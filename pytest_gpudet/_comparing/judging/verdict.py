"""Judge one pair of results: do their exact values agree, and what could that have shown?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpudet._comparing.judging import elements, noise
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.results.pairs import Pair
from pytest_gpudet._libraries.sketches import LENGTH, gap, significand_bits
from pytest_gpudet._recording.graph import ERROR, Graph, Output
from pytest_gpudet._values import limits
from pytest_gpudet._values.limits import CLOSE, FLOAT64


@dataclass
class Judged:
    """What is known of two results whose bits differ. Distances are relative, or NaN if unknown."""

    pair: Pair
    distance: float = math.nan  # between the real values
    exact_distance: float = math.nan
    errors: tuple[float, float] = (0.0, 0.0)
    knows_errors: tuple[bool, bool] = (False, False)  # a run without exact values does not
    norm: float = 0.0
    limit: float = 0.0  # the exact distance that rounding explains
    precision: float = 0.0  # the unit of the coarsest rounding on their way
    dropped: float = 0.0  # the largest own error that went into the exact values
    resolution: float = 0.0
    has_exact_values: bool = False
    agrees: bool = False
    is_blurred: bool = False  # rounding had grown too large to judge by, before the runs differed
    outlier: tuple[int, ...] | None = None  # the index of a row or an element that stands out
    arrays: tuple[Any, Any] | None = None  # the exact elements, if those are at hand

    @property
    def least(self) -> float:
        """The exact distance under which even a certain change has left no trace."""
        left = max(CLOSE * min(max(self.errors), 1.0) ** 2, limits.MARGIN * self.dropped)
        return limits.tolerance(FLOAT64, left, limits.FEW)

    @property
    def is_faithful(self) -> bool:
        """Whether neither run alone is far from its exact values, as `x + 2**23 - 2**23` is."""
        most = max(self.precision**limits.FAULTY_LOSS, limits.MARGIN * min(self.errors))
        return bool(max(self.errors) < most)

    @property
    def has_strayed(self) -> bool:
        """Whether the real values agree, though a run's exact ones are far from them."""
        nearest = min(limits.MARGIN**2 * self.precision, self.exact_distance / limits.MARGIN**2)
        return self.distance <= nearest and not self.is_faithful

    @property
    def belies_bits(self) -> bool:
        """Whether the exact values count against equal bits."""
        return self.has_exact_values and self.is_faithful and not self.agrees


def judge(pair: Pair, pairing: Pairing, spreads: Sequence[float] = (0.0,)) -> Judged:
    """`spreads` has how far each result moved when its run's rounding was perturbed."""
    a, b, (node, other) = pairing.a, pairing.b, (pair.here.node, pair.there.node)
    if not pair.has_one_shape:
        return Judged(pair)
    found, arrays = _measured(pair, a.graph, b.graph)
    found.arrays, size = arrays, math.prod(pair.here.shape)
    left = max(_noise(a, pair.here), _noise(b, pair.there))
    found.has_exact_values = left < CLOSE and (a.graph.is_exact or left <= FLOAT64)
    found.knows_errors = _knows_error(a, pair.here), _knows_error(b, pair.there)
    found.has_exact_values &= all(found.knows_errors)
    if node is not None and other is not None:
        tight = noise.tolerance(a, node, b, other)
        found.precision = max(a.precision[node], b.precision[other])
        found.dropped = max(a.dropped[node], b.dropped[other])
    else:
        tight = limits.tolerance(left, max(a.escaped, b.escaped), size) if _rounds(pair) else 0.0
    found.limit = found.resolution = max(tight, limits.margin(size) * max(spreads), CLOSE)
    if not _rounds(pair):
        found.agrees, found.limit, found.resolution = _are_equal(found), 0.0, 0.0
    elif all(x.sketch and not any(x.sketch) for x in pair):  # only the zeros' signs differ
        found.agrees, found.exact_distance = True, 0.0
        return found
    elif min(spreads) > limits.BLIND and _is_residual(a, node) and _is_residual(b, other):
        found.agrees, found.exact_distance, found.resolution = True, 0.0, CLOSE
        return found
    elif found.exact_distance <= found.limit:
        if arrays is not None:
            own = max(found.errors) * found.norm / math.sqrt(size or 1)
            found.outlier = elements.outlier(*arrays, pair.here.shape, found.limit, CLOSE * own)
        is_changed = (
            node is not None and pairing.change[node] and found.exact_distance > found.least
        )
        found.agrees = found.outlier is None and not is_changed
    if node is not None and other is not None and pairing.agree(node, other):
        slack = pairing.slack[node]
        if found.agrees:
            found.resolution = min(found.resolution, max(slack, CLOSE))
        elif pairing.distance[node] > tight or not (slack or _is_swamped(pair)):
            found.agrees = pairing.distance[node] > 0
            found.resolution = max(slack, CLOSE)
    elif node is not None and not pairing.change[node]:
        found.is_blurred = pairing.slack[node] > 1 / limits.MARGIN
    return found


def _rounds(pair: Pair) -> bool:
    return any(significand_bits(each.dtype) for each in pair)


def _is_residual(side: Side, node: int | None) -> bool:
    """Tells whether a result is no larger than the rounding of what it was made from."""
    given = () if node is None else side.graph.inputs(node)
    rounding = max((side.unit[each] * side.norm[each] for each in given), default=0.0)
    return node is not None and side.norm[node] <= limits.MARGIN**2 * rounding


def _is_swamped(pair: Pair) -> bool:
    return pair.here.unmasked is not None


def _noise(side: Side, output: Output) -> float:
    """A result that no node made may have been computed from any of them."""
    if output.node is not None:
        return side.noise[output.node]
    return max(limits.unit(output.dtype), FLOAT64)


def _knows_error(side: Side, output: Output) -> bool:
    return output.node is not None and side.is_exact[output.node]


def _are_equal(found: Judged) -> bool:
    """Integers and booleans agree only if they would be equal without rounding."""
    here, there = (each.real if each.exact is None else each.exact for each in found.pair)
    if here is not None and there is not None:
        return bool(np.array_equal(here, there))
    is_cast = found.pair.here.dtype != found.pair.there.dtype
    return found.exact_distance == 0 and (is_cast or any(found.errors))


def _measured(pair: Pair, here: Graph, there: Graph) -> tuple[Judged, tuple[Any, Any] | None]:
    """Takes each distance from the elements where those are at hand, and else from sketches."""
    x, y = pair
    (real, exact), (other_real, other_exact) = _sketches(here, x), _sketches(there, y)
    found = Judged(pair)
    if real is None or other_real is None:
        return found, None
    found.norm = norm = max(real[LENGTH], exact[LENGTH], other_real[LENGTH], other_exact[LENGTH])
    found.distance = gap(real, other_real) / (max(real[LENGTH], other_real[LENGTH]) or 1.0)
    found.exact_distance = gap(exact, other_exact) / (norm or 1.0)
    if x.unmasked and y.unmasked:
        unmasked = gap(x.unmasked, y.unmasked) / max(x.unmasked[LENGTH], y.unmasked[LENGTH])
        found.exact_distance = max(found.exact_distance, unmasked)
        found.distance = max(found.distance, unmasked)
    found.errors = _own_error(here, x), _own_error(there, y)
    if x.real is None or y.real is None:
        return found, None
    found.distance = _distance(x.real, x.dtype, y.real, y.dtype)
    one, other = _exact_elements(here, x), _exact_elements(there, y)
    if one is None or other is None:
        return found, None
    if (arrays := elements.comparable(one, x.dtype, other, y.dtype)) is None:
        found.exact_distance = math.inf
        return found, None
    largest = max(map(elements.norm, arrays))
    found.norm = largest if x.unmasked else max(largest, norm)
    found.exact_distance = elements.norm(arrays[0] - arrays[1]) / (found.norm or 1.0)
    return found, arrays


def _sketches(graph: Graph, output: Output) -> tuple[Any, Any]:
    if output.node is None:
        return output.sketch, output.sketch
    real = output.sketch or graph.sketch[output.node].tolist()
    return (
        (real, graph.exact[output.node].tolist()) if real[LENGTH] == real[LENGTH] else (None, None)
    )


def _exact_elements(graph: Graph, output: Output) -> Any:
    """The real elements are the exact ones, unless the node is known to have an error."""
    if output.exact is not None:
        return output.exact
    return None if output.node is not None and graph.measures[output.node, ERROR] else output.real


def _own_error(graph: Graph, output: Output) -> float:
    if output.exact is not None and output.real is not None:
        return _distance(output.real, output.dtype, output.exact, output.dtype)
    return 0.0 if output.node is None else float(graph.measures[output.node, ERROR])


def _distance(one: Any, dtype: str, other: Any, other_dtype: str) -> float:
    apart, norm = elements.gap_and_norm(one, dtype, other, other_dtype)
    return apart / (norm or 1.0)
