"""Follow the distance between two runs along their steps or their ops, and say how it grows."""

import math

from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.parting import Point
from pytest_gpudet._comparing.rounding import allowed

_MOST_POINTS = 200
_FEWEST_STEPS = 4  # for a curve by the step
_GROWTH = 100  # less is not worth a word


def is_by_step(matching: Matching) -> bool:
    return len(matching.a.graph.updates) >= _FEWEST_STEPS


def curve(matching: Matching, offset: int) -> tuple[Point, ...]:
    """Returns the largest distance in each stretch of the run. Its steps begin at `offset`."""
    graph, points = matching.a.graph, []
    if is_by_step(matching):
        for step, update in enumerate(graph.updates, offset):
            nodes = [each for each in update.after.values() if matching.twin[each] != NONE]
            weights = [graph.scale[each] ** 2 * graph.size[each] for each in nodes]
            if nodes:  # all the parameters, as one array
                apart, noise = (
                    math.sqrt(
                        sum(min(x[n], 2) ** 2 * w for n, w in zip(nodes, weights, strict=True))
                    )
                    / math.sqrt(sum(weights))
                    for x in (matching.distance, matching.noise)
                )
                points.append(Point(step, apart, min(allowed(noise), 2)))
    else:
        nodes = [n for n, x in enumerate(matching.twin) if x != NONE and matching.a.unit[n]]
        width = -(-len(nodes) // _MOST_POINTS) or 1
        for start in range(0, len(nodes), width):
            node = max(nodes[start : start + width], key=matching.distance.__getitem__)
            limit = allowed(matching.noise[node])
            points.append(Point(node, min(matching.distance[node], 2), min(limit, 2)))
    width = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[start : start + width] for start in range(0, len(points), width))
    return tuple(max(group, key=lambda each: each.distance) for group in groups)


def growth(points: tuple[Point, ...], axis: str) -> str | None:
    """Says how fast rounding grew, from where it first showed to where it was largest."""
    if not (moved := [each for each in points if each.distance]):
        return None
    first, top = moved[0], max(moved, key=lambda each: each.distance)
    peak = next(each for each in moved if each.distance >= top.distance / 4)
    if peak.distance < _GROWTH * first.distance or moved[-1].distance < peak.distance / _GROWTH:
        return None
    doubling = (peak.position - first.position) / math.log2(peak.distance / first.distance)
    return (
        f"It grew from {first.distance:.1g} at {axis} {first.position:,} to {peak.distance:.1g} at "
        f"{axis} {peak.position:,}, doubling about every {doubling:.3g} {axis}s."
    )
